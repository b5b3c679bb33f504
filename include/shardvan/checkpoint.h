/* Checkpoints: the store's tensors with their optimizers, in a folder that the first worker and
 * every server can reach. They load onto any number of workers and servers. */
#ifndef SHARDVAN_CHECKPOINT_H
#define SHARDVAN_CHECKPOINT_H

#include <shardvan/node.h>
#include <shardvan/store.h>
#include <shardvan/task.h>

SV_BEGIN_DECLS

#define SV_MAX_METADATA_BYTES (16 << 20)
#define SV_MAX_WINDOWS 32767

/* A save or load that takes several calls, so that the servers hold only a window of it at a time.
 * Each call names stored tensors that stand for pieces of the checkpoint's tensors. A save replaces
 * the folder's checkpoint in its last call, and the last call has the metadata. A call that fails
 * ends the windows. */
struct sv_windows;

/* Every worker opens its own, with the same count of calls. */
int sv_windows_open(int count, struct sv_windows **windows_p);

/* A save that has not had its last call is given up, and its files are removed. A call that is
 * running goes on. NULL is ignored. */
void sv_windows_close(struct sv_windows *windows);

/* A stored tensor without an optimizer, as a run of a saved tensor's elements in row-major order.
 * A save's pieces hold each element once. In a load, a call whose pieces all have a NULL tensor
 * only checks that the files have the named tensors undamaged. */
struct sv_checkpoint_piece {
    struct sv_tensor *tensor;
    const char *name; /* of the saved tensor */
    int axes;
    const uint64_t *shape; /* of the saved tensor */
    uint64_t first;        /* the element at which the run begins */
};

/* Start from SV_CHECKPOINT_OPTS_INIT. Strings and pieces are copied. */
struct sv_checkpoint_opts {
    size_t size;          /* sizeof this struct as the caller compiled it */
    const char *prefix;   /* only the tensors whose names begin so; their saved names lack it */
    const char *metadata; /* for a save: a JSON object. The first worker's is kept */
    uint64_t generation;  /* for a load: unless 0, fail if the checkpoint has another */
    struct sv_windows *windows;               /* NULL unless this call is one window */
    const struct sv_checkpoint_piece *pieces; /* with windows: this call's, in place of a prefix */
    size_t piece_count;
};
#define SV_CHECKPOINT_OPTS_INIT                                                                    \
    {                                                                                              \
        SV_FIELD(size, sizeof(struct sv_checkpoint_opts)), SV_FIELD(prefix, NULL),                 \
            SV_FIELD(metadata, NULL), SV_FIELD(generation, 0), SV_FIELD(windows, NULL),            \
            SV_FIELD(pieces, NULL), SV_FIELD(piece_count, 0)                                       \
    }

/* Start saving every stored tensor that any worker has opened, as it is after the pushes posted so
 * far. Later pushes wait for the save. All of the job's workers call this; opts may be NULL.
 * Completion: the checkpoint is on disk, in place of the folder's last. After a failure or a crash
 *             the folder holds one of the two, whole. It fails with SV_EVERSION if a tensor has no
 *             value and the last checkpoint has one for it.
 * While a save or load runs, the node's default deadline counts from its last progress. */
int sv_node_save(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p);

/* Start loading every stored tensor that any worker has opened; the checkpoint may have more. Later
 * pulls wait for the load, and pushes are refused until it has ended. All workers call this.
 * Completion: each tensor has a new version, and the saved optimizer's state, steps and
 *             hyperparameters. The version has its saved number, unless the tensor has already used
 *             that. If the checkpoint is at fault, nothing has changed. */
int sv_node_load(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p);

/* The metadata of a load that has succeeded, as a JSON object; else NULL.
 * Ownership: valid until the task is freed. */
const char *sv_task_metadata(struct sv_task *task);

/* What `shardvan checkpoint show --json` prints. It needs no job. Free the text with free(). */
int sv_checkpoint_describe(const char *folder, char **json_p);

SV_END_DECLS

#endif
