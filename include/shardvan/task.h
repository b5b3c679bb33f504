/* Tasks: operations in flight.
 *
 * A worker's tasks take effect in the order of posting wherever their buffers overlap and one of
 * them writes, and so do the items of one call. One whose input is the output of a task that fails
 * meanwhile fails too. The others run side by side.
 *
 * A task ends exactly once, and from then on nothing touches its buffers. After a failure the
 * output is unspecified, and so is the input of an in-place call.
 *
 * Host pages that are mapped by a server that has stopped without dying are detached from it first.
 * CUDA cannot take back GPU memory that another process has mapped: the error then says that the
 * buffers are on loan, and sv_free never reuses them. */
#ifndef SHARDVAN_TASK_H
#define SHARDVAN_TASK_H

#include <shardvan/types.h>

SV_BEGIN_DECLS

struct sv_task;

#define SV_WAIT_DEFAULT 0 /* the node's timeout_ms */
#define SV_WAIT_FOREVER UINT64_MAX

/* Look at the task without waiting.
 * Returns: SV_EAGAIN while the task runs; then its result. */
int sv_task_test(struct sv_task *task);

/* Wait for the task's result, for timeout_ms or one of the two values above.
 * Returns: the result; or SV_ETIMEDOUT, which does not end the task. Its text says who is
 *          missing and what they have posted instead. */
int sv_task_wait(struct sv_task *task, uint64_t timeout_ms);

/* Make later work on a CUDA stream follow the task's end. For a task that its post has enqueued
 * (group.h, store.h) this returns at once. For any other it waits on the host, as sv_task_wait
 * does, for as long as the process has GPU work to launch, for any task or for a server of its own.
 * If nothing is left to launch before the task ends, the stream waits in the host's place.
 * Then the node's next post of GPU memory waits for the task, and the node's timeout cancels it. A
 * failure releases the stream, and the next post to that group or tensor returns it.
 * Returns: the task's error, if it has failed by then; SV_ETIMEDOUT, which does not end the task;
 *          SV_EINVAL if the stream is being captured, and the task was not. */
int sv_task_wait_stream(struct sv_task *task, void *stream);

/* Have callback run exactly once when the task has ended, or soon if it has already. It gets the
 * task's result, and after a failure sv_last_error says why. A task may have several.
 * Ownership:  the task stays the caller's. Freeing it does not withdraw the callback, and the
 *             callback may free it. context must last until the callback has run.
 * Threads:    one thread of the node runs all its callbacks, in the order in which they become due,
 *             with no lock held. A wait for the task may return before them. One that blocks holds
 *             up the later callbacks, and nothing else. It may post, wait and call anything but
 *             sv_node_leave and sv_node_close, which there only log an error. Elsewhere those two
 *             wait for all callbacks, which must then call nothing on the node but sv_task_free.
 * Returns:    an error if the callback will not run. */
int sv_task_on_end(struct sv_task *task, void (*callback)(void *context, int status),
                   void *context);

/* Ask the task to end soon, with SV_ECANCELED. A cancelled push fails that round for the other
 * writers too. What the servers have finished by then succeeds, for all. */
void sv_task_cancel(struct sv_task *task);

/* Free the task. One that still runs is cancelled and waited for first. NULL is ignored.
 * Threads: no other call on the task may be running. */
void sv_task_free(struct sv_task *task);

/* Wait with the node's deadline, then free the task whatever the result. So a timeout cancels it.
 * Threads: as for sv_task_free. */
int sv_task_finish(struct sv_task *task);

/* Have this thread's waits call check every 100 ms, with no lock held; NULL for none. If it returns
 * other than 0 the wait ends as if its deadline had passed, which is how a program answers Ctrl-C.
 * Waits with SV_WAIT_FOREVER, and those that make a buffer safe to reuse, do not call it. */
void sv_set_interrupt(int (*check)(void *context), void *context);

SV_END_DECLS

#endif
