/* A worker's tasks, and the operations that they consist of.
 *
 * A task has one operation for each of its items. What an operation does is in the ops table of its
 * kind. This folder decides when it may run, sends its requests, and ends it exactly once:
 *
 *     NEW -> WAITING -> RUNNING -> ENDED
 *
 * It waits for the caller's stream, for its task's buffers to be registered, for earlier operations
 * that use the same memory, for its turn in a queue, and for its parent. Operations that need none
 * of these from each other run side by side, which is what makes the order of posting free.
 *
 * A parent is an extra operation that does something for several items at once, before and after
 * they run, such as committing the version that they push. A parent and its children fail together.
 *
 * Invariants:
 * - An operation ends only when each of its requests has been answered or its link is down, and its
 *   kind says that it is not busy. So nothing touches an ended task's buffers.
 * - After a failure its kind is told once, and is not advanced again.
 *
 * Threads: everything is called, and calls back, with the runtime's lock, unless it says otherwise.
 */
#ifndef SV_PS_OP_OP_H
#define SV_PS_OP_OP_H

#include <shardvan/task.h>

#include "ps/peer/peer.h"

struct sv_tasks;
struct sv_operation;

/* --- Kinds of operation --- */

/* What a request has come to. If there is an error, the operation fails after its kind has seen it,
 * unless that returns SV_EAGAIN. */
struct sv_answer {
    struct sv_peer *peer;
    const struct sv_error *error;
    const void *payload;
    size_t bytes;
    const void *note; /* the copy of what was given with the request */
};

/* What timeouts and `shardvan status` say of an operation. It starts zeroed. */
struct sv_operation_facts {
    const char *kind, *name;  /* such as "push", and the tensor's */
    struct sv_round_id round; /* the number is 0 until it is known */
    /* What it waits for, where only its kind knows: */
    const char *delay; /* a clause that begins with "; " */
    struct sv_peer *holder;
    bool is_relayed; /* its oldest request goes on to the holder, so both are asked */
    const struct sv_operation *blocker;
    const struct sv_task *inner;
};

/* Where a stream can wait for an operation that is enqueued on another. A stream that waits for an
 * event keeps its process's time slice, and one that waits at a flag does not. */
struct sv_end {
    void *event;
    uint32_t *flag; /* if not NULL, in place of the event: pinned, and to reach the value */
    uint32_t value;
};

int sv_stream_await_end(struct sv_gpu *gpu, void *stream, const struct sv_end *end); /* no lock */

/* Only bytes and advance are required. A parent's first child describes and names it. */
struct sv_operation_ops {
    size_t bytes; /* of the kind's struct, which begins with an sv_operation and starts zeroed */
    size_t note_bytes; /* of what it keeps with each request */
    /* The task has been accepted. This runs in the order of posting. */
    void (*start)(struct sv_operation *operation);
    /* Take the next step. It runs when the operation has no request or running child, and is not
     * busy. Returns: SV_OK to be called again then; SV_EAGAIN to sleep until woken; an error to
     * fail. */
    int (*advance)(struct sv_operation *operation);
    /* Whether work of its own still uses the buffers, also after a failure. It may do some. */
    bool (*is_busy)(struct sv_operation *operation);
    int (*take_answer)(struct sv_operation *operation, const struct sv_answer *answer);
    /* It has failed: tell the peers that would wait for it. */
    void (*fail)(struct sv_operation *operation, const struct sv_error *why);
    void (*cancel)(struct sv_operation *operation); /* in place of failing it */
    /* Prefix the error with what the operation is. */
    void (*describe)(const struct sv_operation *operation, struct sv_error *error);
    void (*inspect)(const struct sv_operation *operation, struct sv_operation_facts *facts);
    /* Append why it waits, where that takes more than a constant `delay`; blame those at fault. */
    void (*explain)(const struct sv_operation *operation, struct sv_error *finding);
    bool (*needs_gpu)(const struct sv_operation *operation); /* it may make another CUDA call */
    /* For a task's only item or its parent, if that is enqueued on a stream: the event that follows
     * it there, or NULL until that has been recorded. */
    void *(*end_event)(const struct sv_operation *operation);
    struct sv_end (*end)(const struct sv_operation *operation); /* optional, once there is one */
    /* For the same: whether it is known that its stream has yet to pass it. */
    bool (*is_ahead)(const struct sv_operation *operation);
    /* For a task's only item or its parent: sv_task_wait_stream, once that has checked the stream.
     * It runs without the lock, also after the task has ended. */
    int (*wait_stream)(struct sv_operation *operation, void *stream);
    /* Close what it has opened, once it and its parent have ended, or if its task never starts. */
    void (*release)(struct sv_operation *operation);
    void (*free)(struct sv_operation *operation); /* with its task */
};

/* The operations on one tensor, set or group, which can be awaited or cancelled together. Its owner
 * embeds it, zeroed. */
struct sv_scope {
    struct sv_scope *outer; /* which includes these operations too */
    size_t operations, writers;
    uint64_t timeout_ms; /* or 0 for the node's */
    /* A failure that has released a stream, so that the program has not heard of it. The next task
     * in this scope returns it, unless the workers have recovered since. */
    const struct sv_error *unreported;
    uint64_t unreported_epoch;
};

/* Operations that take turns, in the order of joining. Its owner embeds it, zeroed. */
struct sv_queue {
    struct sv_operation *first;
};

/* How an operation is ordered among those of its scope, apart from its buffers. */
enum sv_scope_order {
    SV_ORDER_FREE,
    SV_ORDER_COLLECTIVE, /* it follows earlier barriers */
    SV_ORDER_BARRIER,    /* it follows earlier barriers and collectives */
};

struct sv_address_range {
    uintptr_t start, end;
};

/* What an operation uses. Zeroed, that is nothing. */
struct sv_operation_uses {
    struct sv_address_range in, out;
    uint64_t ticket; /* the latest from sv_region_cache for those */
    struct sv_scope *scope;
    enum sv_scope_order order;
    bool on_gpu; /* so it waits for the caller's stream */
    bool writes; /* it changes what servers hold, or counts in a round */
};

enum sv_operation_state {
    SV_OPERATION_NEW,
    SV_OPERATION_WAITING,
    SV_OPERATION_RUNNING,
    SV_OPERATION_ENDED,
};

/* Only this folder touches these. */
struct sv_operation {
    const struct sv_operation_ops *ops;
    struct sv_task *task;
    struct sv_operation_uses uses;
    enum sv_operation_state state;
    bool has_failed, has_finished;
    bool is_left_to_peers, is_unattended;
    bool has_started_children;
    uint32_t unended_children, inner_tasks;
    struct sv_operation *parent, *children, *prev_child, *next_child;
    struct sv_operation_request *requests;
    struct sv_ordering *ordering;
    struct sv_queue *queue;
    struct sv_operation *prev_in_queue, *next_in_queue;
    struct sv_operation **list; /* of those that are runnable, or sleep for one reason; or NULL */
    struct sv_operation *prev, *next;
    struct sv_peer *awaited_peer; /* whose link it sleeps for */
};

/* --- A worker's tasks. These three are called without the lock. --- */

int sv_tasks_open(const struct sv_member *member, struct sv_tasks **tasks_p); /* after joining */
void sv_tasks_stop(
    struct sv_tasks *tasks); /* frees every task, so that free() takes it; ignores NULL */

/* Unlock after starting or awaiting a task, as cheaply as the worker's other work allows. */
void sv_tasks_unlock(struct sv_tasks *tasks);

/* For a poller that has woken operations: advance them now, and not in the next pass. */
void sv_tasks_advance(struct sv_tasks *tasks);

/* Cancel every task, and wait until all have ended. */
void sv_tasks_cancel(struct sv_tasks *tasks);

bool sv_tasks_have_writers(const struct sv_tasks *tasks);
bool sv_tasks_await_registration(const struct sv_tasks *tasks); /* whether any does */

/* Slow work has advanced, such as a server's writing of a file. Default waits count from then.
 * It is ignored unless the queues are paused. */
void sv_tasks_note_progress(struct sv_tasks *tasks);
uint64_t sv_tasks_idle_ms(const struct sv_tasks *tasks);

/* --- One task --- */

/* A task of count items of one kind, for the caller to define. NULL without memory. It needs no
 * lock. */
struct sv_task *sv_task_new(struct sv_tasks *tasks, const struct sv_operation_ops *ops,
                            size_t count);
void *sv_task_item(const struct sv_task *task, size_t index);

/* status is that of defining it. Items on the GPU follow the work that is now on the stream. On an
 * error the task is freed. */
int sv_task_start(struct sv_task *task, int status, void *stream, struct sv_task **task_p);

/* Start a task that the library made for itself, wait for it as sv_task_wait does, and free it. */
int sv_task_run_and_unlock(struct sv_task *task, int status, uint64_t timeout_ms);

/* Start a task as a step of an operation, which fails with it, is not idle until it has ended, and
 * speaks for it in errors. The task is freed at its end. Until then *task_p points to it, and then
 * it is NULL; task_p may be NULL itself. Its items are in host memory and in no scope. With no
 * outer operation, only the task's own kinds hear of its end. */
int sv_task_start_within(struct sv_task *task, int status, struct sv_operation *outer,
                         struct sv_task **task_p);

/* An item of a task that has succeeded, if it is of this kind; else NULL. It takes the lock. */
void *sv_task_outcome(struct sv_task *task, size_t index, const struct sv_operation_ops *ops);

/* Wait for as long as a task takes that is a step of another, which speaks for it in reports. */
void sv_task_await_inner(struct sv_task *task);

/* Start a task that needs no fence, and whose caller has checked its scope. That cannot fail. */
void sv_task_start_enqueued(struct sv_task *task);

/* For a started task of one item that its caller is about to enqueue: unlock, and have the
 * stream follow the earlier operations that the item must. It waits on the host, for up to the
 * node's timeout, for those that are on no stream. */
int sv_task_follow_and_unlock(struct sv_task *task, void *stream, bool needs_pass);
bool sv_task_may_follow(const struct sv_task *task); /* without waiting on the host */

/* Wait until ready(argument), which holds once the task has ended, for up to the node's timeout.
 * Returns: the task's result if it has ended; SV_ETIMEDOUT, as from sv_task_wait; else SV_OK. */
int sv_task_await(struct sv_task *task, bool (*ready)(void *), void *argument);

/* Cancel a task that a stream has waited for as long as the node's timeout. */
void sv_task_cancel_overdue(struct sv_task *task);

/* A stream waits for the task in the program's place, so its scope's next task tells of a failure.
 */
void sv_task_note_unwatched(struct sv_task *task);

/* Without the lock: a task that has ended, for a call that has only been captured in a graph. */
int sv_task_of_capture(struct sv_tasks *tasks, struct sv_task **task_p);
void sv_task_note_captured(struct sv_task *task); /* the same of a new task of any kind */

/* For a pass, which cannot wait: ask the peers why a running task has not ended. The inquiry needs
 * the task no longer. NULL, as without memory, stands for one that has found nothing. */
struct sv_inquiry *sv_inquiry_begin(const struct sv_task *task);
bool sv_inquiry_is_settled(const struct sv_inquiry *inquiry); /* within a second */
/* Append its finding to the error, unless that is NULL, and free it. */
void sv_inquiry_end(struct sv_inquiry **inquiry_p, struct sv_error *error);

/* Without the lock: one task in place of several that have started, whose first error it takes.
 * Unless this fails, it takes over the parts and their array, which is from malloc. */
int sv_task_bundle(struct sv_tasks *tasks, struct sv_task **parts, size_t count,
                   struct sv_task **task_p);

void sv_task_fail(struct sv_task *task, const struct sv_error *why);
void sv_task_cancel_locked(struct sv_task *task);

/* --- One operation --- */

/* Before the task starts: say what it uses, and give it a parent, which is new or has other
 * children in the same task. The first gives NULL without memory. */
void sv_operation_define(struct sv_operation *operation, const struct sv_operation_uses *uses);
void *sv_operation_new_parent(struct sv_operation *child, const struct sv_operation_ops *ops);
void sv_operation_adopt(struct sv_operation *parent, struct sv_operation *child);

/* A parent that only has its children start and fail together. */
extern const struct sv_operation_ops sv_plain_parent_ops;

/* The kind's struct of the parent, of the first child, or of the child after this; or NULL. */
void *sv_operation_parent(const struct sv_operation *operation);
void *sv_operation_first_child(const struct sv_operation *parent);
void *sv_operation_next_child(const struct sv_operation *child);

bool sv_operation_is(const struct sv_operation *operation, const struct sv_operation_ops *ops);
uint64_t sv_operation_task_bytes(const struct sv_operation *operation); /* of all the items */

/* Both return SV_OK, for `advance` to return. */
int sv_operation_start_children(struct sv_operation *parent);
int sv_operation_finish(struct sv_operation *operation);

/* A running operation needs its buffers no more, so later ones need not wait for its end. */
void sv_operation_let_go_of_buffers(struct sv_operation *operation);

void sv_operation_wake(struct sv_operation *operation);
void sv_operation_fail(struct sv_operation *operation, const struct sv_error *why);
void sv_operation_cancel(struct sv_operation *operation, const struct sv_error *why);

/* From now on the peers' answers decide, so that all writers get one outcome: a cancel only hurries
 * them. is_unattended says that the peers need nothing more of this worker for it. */
void sv_operation_leave_to_peers(struct sv_operation *operation, bool is_unattended);

/* A stopped peer keeps its GPU buffers mapped, which the task's error will say. */
void sv_operation_note_borrower(struct sv_operation *operation, const struct sv_peer *peer);

/* --- An operation's requests --- */

struct sv_request_spec {
    uint32_t type;
    const void *record; /* it begins with room for the id */
    size_t bytes;
    size_t answer_bytes; /* or SV_ANY_BYTES */
    const void *note;
};

/* id_p may be NULL. */
int sv_operation_request(struct sv_operation *operation, struct sv_peer *peer,
                         const struct sv_request_spec *spec, uint64_t *id_p);

/* As sv_request_note_relayed, for the request that it has just sent. */
void sv_operation_note_relayed(struct sv_operation *operation);

/* The note of its oldest request that has no answer, or NULL. */
const void *sv_operation_oldest_note(const struct sv_operation *operation);

/* Whether every peer that has yet to answer has said that it has this GPU region mapped. */
bool sv_operation_peers_map(const struct sv_operation *operation, const struct sv_region *region);

/* Sleep until a link has come up or failed. Returns SV_EAGAIN. */
int sv_operation_await_link(struct sv_operation *operation, struct sv_peer *peer);

/* If the link to this server has a backlog, sleep until it has room, and return true. */
bool sv_operation_await_room(struct sv_operation *operation, int server);

/* --- Scopes --- */

void sv_scope_nest(struct sv_scope *scope, struct sv_scope *outer);
void sv_scope_close(struct sv_scope *scope); /* it has no operations */

/* The timeout of its tasks' default waits. A NULL scope has the node's. */
void sv_scope_set_timeout(struct sv_scope *scope, uint64_t timeout_ms);
uint64_t sv_scope_timeout_ms(const struct sv_tasks *tasks, const struct sv_scope *scope);
uint64_t sv_task_timeout_ms(const struct sv_task *task); /* that of its first item's */

/* Have its next task return a failure that the program has not heard of. */
void sv_scope_note_failure(const struct sv_tasks *tasks, struct sv_scope *scope,
                           const struct sv_error *error);

/* Return that failure, once, for a task that is not started with sv_task_start. */
int sv_scope_check(const struct sv_tasks *tasks, struct sv_scope *scope);

/* Wait until it has no operations, or none that writes. Returns false at the deadline. */
bool sv_scope_await(struct sv_tasks *tasks, const struct sv_scope *scope, bool only_writers,
                    uint64_t deadline_ns);

/* Call visit for each item in the scope, or for NULL in any, until it and its parent have ended. */
typedef void sv_operation_visitor(struct sv_operation *operation, const struct sv_error *why);
void sv_scope_visit(struct sv_tasks *tasks, const struct sv_scope *scope,
                    sv_operation_visitor *visit, const struct sv_error *why);

/* --- Queues --- */

/* An operation that joins one before it runs waits until it is the first. It is in at most one, and
 * leaves at its end, if not before. Leaving wakes the next. */
void sv_queue_join(struct sv_queue *queue, struct sv_operation *operation);
void sv_queue_leave(struct sv_operation *operation);
struct sv_operation *sv_queue_first(const struct sv_queue *queue); /* NULL if it is empty */

enum sv_pause {
    SV_PAUSE_NONE,
    SV_PAUSE_WRITERS,
    SV_PAUSE_ALL,
};

/* Pause all of a worker's queues, for operations of later tasks, until this operation ends. There
 * is one pause at a time. */
void sv_queues_pause(struct sv_operation *operation, enum sv_pause pause);
enum sv_pause sv_queues_paused(const struct sv_tasks *tasks);

/* Whether the operations of the tasks before the pause have all left their queues. */
bool sv_queues_have_drained(const struct sv_tasks *tasks);

/* Wait until there is no pause. Returns false at the deadline. */
bool sv_queues_await_resume(struct sv_tasks *tasks, uint64_t deadline_ns);

#endif
