/* What the files of ps/op share. */
#ifndef SV_PS_OP_INTERNAL_H
#define SV_PS_OP_INTERNAL_H

#include <utlist.h>

#include "ps/op/op.h"

struct sv_operation_request {
    struct sv_request request;
    struct sv_operation *operation;
    struct sv_operation_request *prev, *next;
    _Alignas(8) char note[];
};

struct sv_task {
    struct sv_tasks *tasks;
    size_t count, item_bytes;
    size_t unended;  /* items and parents */
    uint64_t bytes;  /* of its items' buffers, counting the larger of each */
    uint64_t ticket; /* the latest of its items', so that they all post at once */
    uint64_t since_ns;
    uint64_t pauses; /* how many had begun when it started */
    const struct sv_error *error;
    const struct sv_peer *borrower; /* one that has stopped, and still has its buffers mapped */
    bool awaits_stream, is_inner, is_unwatched, is_captured;
    bool frees_itself;          /* see sv_task_start_within */
    struct sv_operation *outer; /* likewise, or its bundle; or NULL */
    struct sv_task **handle_p;
    struct sv_fence fence;
    union sv_doorbell *doorbell; /* that streams wait at, if any */
    struct sv_callback *callbacks;
    struct sv_task *prev, *next;
    _Alignas(8) char items[];
};

struct sv_tasks {
    struct sv_module module;
    const struct sv_member *member;
    struct sv_task *running, *ended; /* oldest first */
    uint64_t done_count, failed_count;
    uint64_t progress_ns; /* 0 before the first */
    uint64_t left_ns;     /* when a caller last left a small task to peers that need this worker */
    bool waits_promptly;  /* and then came straight back to wait */
    size_t writers;       /* operations that write */

    /* Lists of operations. */
    struct sv_operation *runnable, *unlinked, *paused, *unregistered;
    uint64_t served_ticket; /* the registration cache's, as of the last pass */
    bool has_held;          /* some list in `held` may have one */

    struct sv_operation *pauser;
    enum sv_pause pause;
    uint64_t pauses;
    size_t queued, queued_earlier; /* operations in queues; those of tasks before the last pause */

    struct sv_interval *reads, *writes; /* the memory in use: see order.c */
    struct sv_task *unlisted;           /* a running task that those two lack, or NULL */

    struct sv_operation *held[]; /* by server: those that wait for room on its link */
};

/* The operation after this one, or for NULL the first. A parent comes just before its first child.
 */
static inline struct sv_operation *sv_task_next(const struct sv_task *task,
                                                const struct sv_operation *operation)
{
    if (operation != NULL && operation->children != NULL)
        return operation->children;
    const char *at = operation != NULL ? (const char *)operation + task->item_bytes : task->items;
    if (at == task->items + task->count * task->item_bytes)
        return NULL;
    struct sv_operation *item = (void *)at;
    return item->parent != NULL && item->parent->children == item ? item->parent : item;
}

#define SV_EACH_OPERATION(operation, task)                                                         \
    for (struct sv_operation *operation = sv_task_next(task, NULL); (operation) != NULL;           \
         (operation) = sv_task_next(task, operation))

/* operation.c */
void sv_operation_begin(struct sv_operation *operation);
void sv_operation_enlist(struct sv_operation *operation, struct sv_operation **list); /* or NULL */
void sv_operations_wake(struct sv_operation **list);
bool sv_operations_run(struct sv_tasks *tasks); /* all that are runnable */
void sv_operation_describe(const struct sv_operation *operation, struct sv_error *error);
struct sv_operation_facts sv_operation_inspect(const struct sv_operation *operation);

/* request.c */
void sv_operation_cancel_requests(struct sv_operation *operation, const struct sv_error *why);
bool sv_operations_release_held(struct sv_tasks *tasks);

/* scope.c */
void sv_scope_count(const struct sv_operation *operation, int change);

/* queue.c */
bool sv_queue_is_paused_for(const struct sv_operation *operation);
void sv_queues_resume(struct sv_tasks *tasks);

/* order.c. Beginning puts a task's operations behind those that they must wait for, and one for
 * which there is no memory fails. Ending a failed operation fails those that read its output. */
void sv_ordering_begin(struct sv_task *task);
void sv_ordering_end(struct sv_operation *operation);
bool sv_ordering_waits(const struct sv_operation *operation); /* it is woken when that ends */
/* The oldest in the chain of those that hold up an operation that waits. */
const struct sv_operation *sv_ordering_blocker(const struct sv_operation *operation);
/* Call visit for those that it waits for directly, until that returns false. Returns the last. */
bool sv_ordering_visit(const struct sv_operation *operation,
                       bool (*visit)(const struct sv_operation *earlier, void *context),
                       void *context);

/* task.c */
void sv_task_destroy(struct sv_task *task);    /* one that is in no list */
void sv_task_tell_outer(struct sv_task *task); /* that it has ended */
void sv_task_end(struct sv_task *task);        /* its last operation has */
bool sv_task_has_ended(void *task);            /* for sv_runtime_wait */
void sv_task_free_locked(struct sv_task *task);

/* tasks.c */
void sv_tasks_note_wait(struct sv_tasks *tasks); /* the program begins to wait for a task */

/* stream.c */
bool sv_tasks_cancel_overdue(struct sv_tasks *tasks);

/* explain.c. The first returns why the task has not ended, or its result if it ends while the peers
 * are asked. After the second, the tasks may be gone. */
int sv_task_explain_timeout(struct sv_task *task, uint64_t waited_ms);
void sv_tasks_report_waits(const struct sv_task *const *tasks, size_t count, struct sv_waits *waits,
                           uint64_t now_ns);

#endif
