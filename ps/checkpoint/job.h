/* A chore: a save or a load. It is a task without flights, whose thread takes the job's workers
 * through a few collectives, while the first worker sends the servers their errands.
 *
 * A worker that cannot go on abandons the next collective, and so all the others get its error.
 * Every chore begins at a round number of its own, so that one that has failed does not put the
 * next out of step. */
#ifndef SV_PS_CHECKPOINT_JOB_H
#define SV_PS_CHECKPOINT_JOB_H

#include <limits.h>
#include <pthread.h>

#include "ps/checkpoint/windows.h"
#include "ps/collective/group.h"

/* What all workers must agree on. */
struct sv_subject {
    uint32_t loads, window, windows;
    char folder[PATH_MAX], prefix[SV_MAX_NAME_BYTES + 1];
};

/* What the writers know of a tensor, or a checkpoint does. No number is negative, so the highest of
 * those of all workers can be found as of integers. */
struct sv_row {
    uint64_t rounds, version, steps;
    struct sv_hyper hyper;
    uint64_t has_state;   /* in the job: some has been assigned */
    uint64_t has_witness; /* a writer that would know if it had had a value */
};

/* Where a stored tensor lies in the checkpoint. */
struct sv_saved_place {
    char *name;            /* of the saved tensor */
    struct sv_shape shape; /* of the saved tensor */
    uint64_t first;        /* element */
};

struct sv_chore {
    struct sv_node *node;
    struct sv_task *task;
    struct sv_subject subject;
    char *path;                     /* the folder's, from the root */
    char *metadata;                 /* the caller's, or the checkpoint's */
    const struct sv_error *refusal; /* of this worker's arguments, which the others must hear of */
    uint64_t generation;            /* that a load expects, or 0 */
    bool has_pieces;                /* the caller has listed the tensors */
    bool only_checks;               /* a load whose tensors are all NULL */
    pthread_t thread;
    /* The thread's own. The arrays have count entries. */
    struct sv_windows *windows;
    struct sv_tensor **tensors;
    struct sv_saved_place *places;
    struct sv_row *rows;
    size_t count;
    bool all_know; /* of its failure */
    /* Under the lock. */
    struct sv_task *inner; /* that the thread waits for */
    const char *doing;
    bool cancelled, irrevocable;
};

static inline bool sv_chore_loads(const struct sv_chore *chore)
{
    return chore != NULL && chore->subject.loads;
}

static inline bool sv_chore_delays(const struct sv_flight *flight)
{
    return flight->is_late && flight->has_turn &&
           (sv_chore_loads(flight->task->node->chore) || (flight->action & SV_PUSH));
}

/* chore.c, with the lock. Describing prefixes the last error. Freeing ignores NULL. */
void sv_chore_cancel(struct sv_chore *chore);
void sv_chore_describe(const struct sv_chore *chore);
void sv_chore_free(struct sv_chore *chore);

/* A server's word that a save or load has advanced; with the lock. */
int sv_chore_take_progress(struct sv_node *node);

/* The rest is for its thread. */

/* chore.c. Both fail if it has been cancelled. Awaiting frees the task. */
int sv_chore_begin(struct sv_chore *chore, const char *doing);
int sv_chore_await(struct sv_chore *chore, struct sv_task *inner);
/* Give all workers the first one's data, or the highest of each of their 64-bit integers. */
int sv_chore_share(struct sv_chore *chore, enum sv_collective_kind kind, void *data, size_t bytes);

/* pieces.c. The first is for the caller's thread, before the chore starts. */
int sv_chore_read_pieces(struct sv_chore *chore, const struct sv_checkpoint_opts *opts);
int sv_chore_list_tensors(struct sv_chore *chore); /* those of the prefix */
void sv_chore_free_tensors(struct sv_chore *chore);

/* checkpoint.c */
int sv_chore_save(struct sv_chore *chore);
int sv_chore_load(struct sv_chore *chore);

/* errands.c. Tensors whose rows have a version take part. replies is by server, or NULL. */
int sv_errands_run(struct sv_chore *chore, enum sv_errand_kind kind, uint64_t generation,
                   struct sv_buffer *replies);
/* Have a server tell all workers that this one has advanced. It fits sv_draft_watch. */
void sv_errands_report(void *chore);

#endif
