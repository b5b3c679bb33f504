/* Checkpoints: their files, and the modules with which workers (job.h) and servers (server.h) save
 * and load them. The calls on files know nothing of jobs.
 *
 * A checkpoint on disk is a folder with manifest.json and safetensors files from the servers that
 * saved it. docs/checkpoints.md has the format.
 *
 * Each save has a generation, which its files carry in their names, so it never touches the last
 * checkpoint's. It appears when its manifest is renamed into place, after everything is on disk. */
#ifndef SV_PS_CHECKPOINT_CHECKPOINT_H
#define SV_PS_CHECKPOINT_CHECKPOINT_H

#include <jansson.h>
#include <limits.h>
#include <shardvan/checkpoint.h>
#include <sys/uio.h>

#include "src/base/optimizer.h"
#include "src/base/util.h"
#include "src/layout/box.h"

struct sv_groups;
struct sv_member;
struct sv_store;
struct sv_store_server;
struct sv_tasks;

#define SV_MANIFEST_NAME "manifest.json"

/* What a checkpoint says of a tensor. It has every part that sv_part_name names, unless its version
 * is 0: then it has none, since it had no value. */
struct sv_saved {
    const char *name;
    enum sv_dtype dtype;
    struct sv_shape shape;
    uint64_t version, steps;
    struct sv_rule rule;
};

/* Adjacent elements of one part of a tensor, and where they lie in memory. It is not empty. */
struct sv_slice {
    const struct sv_saved *tensor; /* of which the name, dtype, shape and rule are read */
    int part;
    struct sv_range range;
    void *data;
};

/* How the bytes of slices are reached. Zeroed, they are in host memory and nothing stops the work.
 * NULL stands for a zeroed one. */
struct sv_access {
    /* For memory that only this can touch: copy between it and a buffer of the callee's, in pieces
     * of a few MiB. */
    int (*copy)(void *context, void *to, const void *from, uint64_t bytes);
    /* Called at least every few MiB with the bytes done since the last call. An error ends the
     * work. */
    int (*progress)(void *context, uint64_t bytes);
    void *context;
    /* Called just before bytes of a slice are filled. */
    void (*prepare)(void *to, uint64_t bytes);
};

/* --- Saving. One process opens a draft, each server writes a shard, and the first commits. --- */

/* A draft's errors leave naming the folder to the caller. */
struct sv_draft;

/* Make the folder if need be, and lock it against other saves. The files of a crashed save go.
 * Returns: an error if its manifest.json is another program's, or of a newer format. */
int sv_draft_open(const char *folder, struct sv_draft **draft_p);
uint64_t sv_draft_generation(const struct sv_draft *draft);

/* Returns: SV_EVERSION if the tensor has no value, and the folder's checkpoint has one for it. */
int sv_draft_check_tensor(const struct sv_draft *draft, const struct sv_saved *tensor);

/* Until it is closed, the draft calls `progress` after each file that it finds or removes. */
void sv_draft_watch(struct sv_draft *draft, void (*progress)(void *context), void *context);

/* Write shard `index` of `count`, and have it on disk. Its receipt says what it holds; it may
 * travel as JSON text. After a failed write, whose error names the file and the tensor, the file is
 * gone. */
int sv_shard_write(const char *folder, uint64_t generation, int index, int count,
                   const struct sv_slice *slices, size_t slice_count,
                   const struct sv_access *access, json_t **receipt_p);

/* Check that this process sees the shards, and that they hold each element of each part once; then
 * replace the manifest, and remove the last checkpoint's files. receipts is an array, by index;
 * metadata is an object or NULL. */
int sv_draft_commit(struct sv_draft *draft, const struct sv_saved *tensors, size_t count,
                    json_t *receipts, json_t *metadata);

/* Unlock, and remove the draft's files unless it has committed. It cannot fail. Ignores NULL. */
void sv_draft_close(struct sv_draft *draft);

/* --- Loading --- */

struct sv_checkpoint;

/* Read and check the manifest, and open no shard yet. */
int sv_checkpoint_open(const char *folder, struct sv_checkpoint **checkpoint_p);
void sv_checkpoint_close(struct sv_checkpoint *checkpoint); /* ignores NULL */

/* Until it is closed, saves that replace it leave its shards for a later save to remove. This does
 * nothing if they are gone already, or if the file system has no locks. */
void sv_checkpoint_protect(struct sv_checkpoint *checkpoint);

/* These belong to the checkpoint. Finding gives NULL if it lacks the name. */
json_t *sv_checkpoint_metadata(const struct sv_checkpoint *checkpoint); /* an object */
const struct sv_saved *sv_checkpoint_tensors(const struct sv_checkpoint *checkpoint,
                                             size_t *count_p);
const struct sv_saved *sv_checkpoint_find(const struct sv_checkpoint *checkpoint, const char *name);

/* Fill slices of the checkpoint's own tensors, reading only the segments that they touch, and
 * checking those. An error names the file and the tensor, and leaves the slices unspecified.
 * A slice whose data is NULL is only checked. One thread at a time may read a checkpoint. */
int sv_checkpoint_read(struct sv_checkpoint *checkpoint, const struct sv_slice *slices,
                       size_t count, const struct sv_access *access);

/* A shard, as the manifest lists it. */
struct sv_shard {
    const char *name; /* in the checkpoint's folder */
    uint64_t bytes, header_sum;
};

const struct sv_shard *sv_checkpoint_shards(const struct sv_checkpoint *checkpoint,
                                            size_t *count_p);

/* Read and check every byte of the shard with this index. */
int sv_checkpoint_verify(struct sv_checkpoint *checkpoint, size_t shard,
                         const struct sv_access *access);

/* The name of a part that a saved tensor has, else NULL; and the part's size, else 0. */
const char *sv_saved_part(const struct sv_saved *tensor, int part);
uint64_t sv_saved_bytes(const struct sv_saved *tensor, int part);

/* --- Files in a folder, for the commands that read and write checkpoints --- */

int sv_path_join(const char *folder, const char *name, char path[PATH_MAX]);

/* Fails unless the name, which some file has given, is that of an entry of the same folder. */
int sv_file_check_name(const char *name);

/* Open a regular file, through any links; and fill buffers from it, which alters their list. Errors
 * leave naming the file to the caller. */
int sv_file_open(const char *path, int *fd_p, uint64_t *bytes_p);
int sv_file_read(int fd, uint64_t offset, struct iovec *buffers, int count);

/* --- The module that does a server's share of saves and loads --- */

struct sv_checkpoint_server;

int sv_checkpoint_server_open(const struct sv_member *member, struct sv_store_server *store,
                              struct sv_checkpoint_server **server_p);

/* After leaving, and before any other module of the member is freed: it waits for a thread, which
 * may make one more pass. Ignores NULL. */
void sv_checkpoint_server_close(struct sv_checkpoint_server *server);

/* --- The module for a worker's side, whose calls take the lock themselves; see job.h --- */

struct sv_checkpoint_client;

int sv_checkpoint_client_open(const struct sv_member *member, struct sv_tasks *tasks,
                              struct sv_store *store, struct sv_groups *groups,
                              struct sv_checkpoint_client **client_p); /* free() takes it */

/* As sv_node_save or sv_node_load. */
int sv_checkpoint_client_post(struct sv_checkpoint_client *client, bool loads, const char *folder,
                              const struct sv_checkpoint_opts *opts, struct sv_task **task_p);

#endif
