/* Checkpoints: the store's tensors with their optimizers, in a folder that the first worker and
 * every server can reach. They load onto any number of workers and servers. */
#ifndef SHARDVAN_CHECKPOINT_H
#define SHARDVAN_CHECKPOINT_H

#include <shardvan/node.h>
#include <shardvan/task.h>

SV_BEGIN_DECLS

#define SV_MAX_METADATA_BYTES (16 << 20)

/* Start from SV_CHECKPOINT_OPTS_INIT. Strings are copied. */
struct sv_checkpoint_opts {
    size_t size;          /* sizeof this struct as the caller compiled it */
    const char *prefix;   /* only the tensors whose names begin so; their saved names lack it */
    const char *metadata; /* for a save: a JSON object. The first worker's is kept */
};
#define SV_CHECKPOINT_OPTS_INIT                                                                    \
    {                                                                                              \
        sizeof(struct sv_checkpoint_opts), NULL, NULL                                              \
    }

/* Start saving every stored tensor that any worker has opened, as it is after the pushes posted so
 * far. Later pushes wait for the save. All of the job's workers call this; opts may be NULL.
 * Completion: the checkpoint is on disk, in place of the folder's last. After a failure or a crash
 *             the folder holds one of the two, whole. */
int sv_node_save(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p);

/* Start loading every stored tensor that any worker has opened; the checkpoint may have more. Later
 * pulls wait for the load, and pushes are refused until it has ended. All workers call this.
 * Completion: each tensor has a new version, with the saved number unless it has used that one, and
 *             the saved optimizer's state, steps and numbers. If the checkpoint is at fault,
 *             nothing has changed. */
int sv_node_load(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p);

/* The metadata of a load that has succeeded, as a JSON object; else NULL.
 * Ownership: valid until the task is freed. */
const char *sv_task_metadata(struct sv_task *task);

/* What `shardvan checkpoint show --json` prints. It needs no job. Free the text with free(). */
int sv_checkpoint_describe(const char *folder, char **json_p);

SV_END_DECLS

#endif
