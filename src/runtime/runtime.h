/* The runtime of one member: the lock, passes over its pollers, timers, compute threads, and the
 * points at which GPU streams meet the host. It knows nothing of links or tensors.
 *
 * All progress is made in passes, by one thread at a time: one that waits, or else the background
 * thread. A pass polls in this order: every poller's `receive`, the fences, every `work`, the
 * queued reductions, every `send`. It never changes the calling thread's last error.
 *
 * Threads: one lock guards the runtime and whatever its pollers touch. Everything but open, start,
 * stop, close, lock and poke is called with it held. Callbacks run with it held, never inside the
 * call that asked for them, and may call anything but wait and unlock. */
#ifndef SV_RUNTIME_RUNTIME_H
#define SV_RUNTIME_RUNTIME_H

#include "src/base/settings.h"
#include "src/base/util.h"
#include "src/device/gpu.h"
#include "src/kernels/reducers.h"

struct sv_runtime;

/* The settings and the GPU, which may be NULL, outlive the runtime. The caller closes *runtime_p
 * even after a failure. */
int sv_runtime_open(const struct sv_settings *settings, struct sv_gpu *gpu,
                    struct sv_runtime **runtime_p);

/* Start the background thread, on the cores that the settings ask for. nic names the device that
 * "near" refers to, or is empty. */
int sv_runtime_start(struct sv_runtime *runtime, const char *nic);

/* End the background thread. From then on only a wait makes passes. */
void sv_runtime_stop(struct sv_runtime *runtime);
void sv_runtime_close(struct sv_runtime *runtime); /* stops it first; ignores NULL */

/* --- The lock, and waiting --- */

void sv_runtime_lock(struct sv_runtime *runtime);

/* Make one pass, so that what the caller queued is on its way, and unlock. */
void sv_runtime_unlock(struct sv_runtime *runtime);

/* Unlock with no pass, for a caller that has queued nothing, or only what a poller is looking for
 * anyway. It has not waited since it took the lock. */
void sv_runtime_unlock_quietly(struct sv_runtime *runtime);

/* Hold the lock until the end of the enclosing block. */
#define SV_LOCK_GUARD(runtime)                                                                     \
    struct sv_runtime *guarded __attribute__((cleanup(sv_lock_guard_end))) = (runtime);            \
    sv_runtime_lock(guarded)

static inline void sv_lock_guard_end(struct sv_runtime *const *runtime_p)
{
    sv_runtime_unlock(*runtime_p);
}

/* Unlock with no system call, for a caller that will soon be back and needs no pass until then.
 * What it queued goes at once, but what arrives may be left for up to 2 ms. */
void sv_runtime_unlock_briefly(struct sv_runtime *runtime);

/* Make passes until ready(argument), or until deadline_ns or an interrupt and then return false. */
bool sv_runtime_wait(struct sv_runtime *runtime, bool (*ready)(void *), void *argument,
                     uint64_t deadline_ns);

bool sv_runtime_is_awaited(const struct sv_runtime *runtime); /* a thread is in that wait */

/* Have a pass made soon. It needs no lock, and never waits. */
void sv_runtime_poke(struct sv_runtime *runtime);

/* --- Pollers and timers --- */

/* Each is optional. The first three return whether they did anything. */
struct sv_poller_ops {
    bool (*receive)(void *context);
    bool (*work)(void *context);
    bool (*send)(void *context);
    /* Prepare for a sleep on the watched descriptors. Returns false if a pass should come first. */
    bool (*arm)(void *context);
    /* Send what is queued, outside a pass. Returns false if something is left that needs one. */
    bool (*flush)(void *context);
};

struct sv_poller {
    const struct sv_poller_ops *ops;
    void *context;
    struct sv_poller *next;
};

/* Before the start. Pollers run in the order of adding, for as long as passes are made. */
void sv_poller_add(struct sv_runtime *runtime, struct sv_poller *poller,
                   const struct sv_poller_ops *ops, void *context);

/* End a sleep whenever fd is readable. */
int sv_runtime_watch(struct sv_runtime *runtime, int fd);

/* Have a pass made no later than when_ns. A pass forgets this, so a poller asks again in each. */
void sv_runtime_wake_at(struct sv_runtime *runtime, uint64_t when_ns);

/* Keep making passes until then, in place of sleeping. A pass forgets this too. */
void sv_runtime_stay_awake(struct sv_runtime *runtime, uint64_t until_ns);

/* The time as of the last pass, or now if the runtime has slept since. */
uint64_t sv_runtime_recent_ns(struct sv_runtime *runtime);

/* --- The program's callbacks ---
 *
 * One thread runs them in the order of firing, without the lock. */

struct sv_callback;

/* Append one to the caller's list, which starts as NULL and must be fired some time. */
int sv_callback_add(struct sv_runtime *runtime, struct sv_callback **list_p,
                    void (*run)(void *context, int status), void *context);

/* Empty the list. Each then runs once, with the error's status and with it as the last error. */
void sv_callbacks_fire(struct sv_runtime *runtime, struct sv_callback **list_p,
                       const struct sv_error *error);

bool sv_callbacks_run_here(const struct sv_runtime *runtime); /* on the calling thread */

/* Give up the lock until every callback has returned, and end their thread. Meanwhile only they may
 * add more, and the background thread must run if some are yet to be fired. Closing needs this. */
void sv_callbacks_await(struct sv_runtime *runtime);

/* --- Reductions in host memory --- */

/* What a member may take of its host's cores. Both counts include the thread that makes passes. */
struct sv_thread_budget {
    int threads;        /* for work during which the peers on this host only wait */
    int shared_threads; /* for work that overlaps theirs, such as copies */
    bool has_own_core;  /* so it takes none from them by polling */
};

/* Optional, before the start. Without it the member has one thread, and no core of its own. */
int sv_runtime_start_threads(struct sv_runtime *runtime, const struct sv_thread_budget *budget);
bool sv_runtime_has_own_core(const struct sv_runtime *runtime);

/* Reduce now: on the budget's shared threads if it overlaps the peers' work, or else on all. */
void sv_runtime_reduce(struct sv_runtime *runtime, const struct sv_reduction *reduction,
                       bool overlaps);

/* A reduction that runs on all the threads while passes go on, in no order with any other. */
struct sv_reducing {
    struct sv_reduce_job job;
    void (*done)(struct sv_reducing *reducing);
    bool keeps_pace;
    struct sv_reducing *prev, *next;
};

/* Needs sv_runtime_start_threads. The operands, which may be a link's mapped memory, stay until it
 * is done. With keeps_pace, passes stay frequent meanwhile, as a NIC needs, even with one thread.
 * Returns SV_OK if it is done, or SV_EAGAIN if `done` will say so. */
int sv_reducing_start(struct sv_runtime *runtime, struct sv_reducing *reducing,
                      const struct sv_reduction *reduction, bool keeps_pace,
                      void (*done)(struct sv_reducing *reducing));

/* Whether those that have been started keep the threads busy until the next pass. */
bool sv_reducings_suffice(const struct sv_runtime *runtime);

/* --- GPU work --- */

/* The runtime's own streams, for work that may use a link's mapped memory. */
enum sv_stream_kind {
    SV_STREAM_MAIN,
    SV_STREAM_ASIDE,   /* for work that needs no order with that on the main one */
    SV_STREAM_TO_HOST, /* copies have one for each direction, since PCIe carries both at once */
    SV_STREAM_TO_GPU,
    SV_STREAM_COUNT,
};

/* For work without a fence. It follows all that has been launched. */
int sv_runtime_stream(struct sv_runtime *runtime, enum sv_stream_kind kind, void **stream_p);
void sv_runtime_sync_streams(struct sv_runtime *runtime); /* wait for all of them */

/* Events are used again, oldest first. Taking makes no CUDA call, and gives NULL if none is spare.
 * Sparing ignores NULL. */
void *sv_runtime_take_event(struct sv_runtime *runtime);
void sv_runtime_spare_event(struct sv_runtime *runtime, void *event);

/* A callback for when the work now on a stream has finished. */
struct sv_fence;
typedef void sv_fence_done(struct sv_fence *fence, const struct sv_error *error);
struct sv_fence {
    sv_fence_done *done;
    void *event, *stream;
    struct sv_errand *errand; /* while the launcher makes its CUDA calls */
    struct sv_fence *prev, *next;
};

/* On an error `done` does not run. */
int sv_fence_start(struct sv_runtime *runtime, struct sv_fence *fence, void *stream,
                   sv_fence_done *done);

/* GPU work: copies, a reduction, or what a function enqueues. That may run later, on another thread
 * and without the lock. */
struct sv_gpu_work {
    const struct sv_gpu_copy *copies;
    size_t copy_count;
    const struct sv_reduction *reduction;
    int (*enqueue)(void *argument);
    void *argument;
};

/* Put work on one of the runtime's streams, with a fence after it. Its description may be reused on
 * return. After an error `done` does not run, and none of the work is under way. */
int sv_gpu_work_start(struct sv_runtime *runtime, enum sv_stream_kind kind,
                      const struct sv_gpu_work *work, struct sv_fence *fence, sv_fence_done *done);

/* The same on another stream of the library's. Only `enqueue` knows what is under way after its own
 * error. */
int sv_gpu_work_start_on(struct sv_runtime *runtime, void *stream, const struct sv_gpu_work *work,
                         struct sv_fence *fence, sv_fence_done *done);

/* Withdraw a fence whose `done` has not run. */
void sv_fence_cancel(struct sv_runtime *runtime, struct sv_fence *fence);

/* Run `done` of the fences that have finished, as a pass does. Returns whether there were any. */
bool sv_fences_poll(struct sv_runtime *runtime);

/* Before memory is unmapped or freed: wait for the work on the runtime's own streams that has a
 * fence, and end the queued reductions, with their callbacks. */
void sv_runtime_drain(struct sv_runtime *runtime);

/* A copy between any two kinds of memory that this process addresses. */
struct sv_copy {
    struct sv_gpu_copy what;
    bool to_gpu, from_gpu;
    bool to_cold;   /* the destination is not read again before it has left the cache */
    bool by_kernel; /* its runs are short, and the GPU can address both sides */
};

/* Returns SV_OK if it is done, or SV_EAGAIN if `done` will say so. */
int sv_copy_start(struct sv_runtime *runtime, const struct sv_copy *copy, struct sv_fence *fence,
                  sv_fence_done *done);

/* --- Doorbells ---
 *
 * A doorbell is a word of pinned host memory at which a stream meets the host, with no kernel and
 * no CUDA call on the host's side. The host opens it for a stream that waits; a stream rings it
 * with a number, which also closes it. Waits and rings use constants only, so a graph can replay
 * them. It starts zeroed, which is closed. None of these calls needs the lock. */

union sv_doorbell {
    uint64_t word;
    struct {
        uint32_t signal; /* SV_DOORBELL_OPEN, or twice the number that was rung */
        uint32_t failed; /* a half of its own, so that a ring cannot undo it */
    };
};

#define SV_DOORBELL_OPEN 1U
#define SV_DOORBELL_OPEN_SLOTS (SV_DOORBELL_OPEN | SV_DOORBELL_OPEN << SV_SLOT_SIGNAL_BITS)

/* Put a wait on the stream, until the doorbell is open or has failed. A stream whose queue is full
 * blocks these two until passes have done more, so call them without the lock. */
int sv_doorbell_await(struct sv_runtime *runtime, union sv_doorbell *bell, void *stream);

/* Put a ring on the stream. The host then sees the stream's earlier writes. 0 only closes it. */
int sv_doorbell_ring(struct sv_runtime *runtime, union sv_doorbell *bell, void *stream,
                     uint32_t number);

/* Streams that pass see the host's earlier writes. */
static inline void sv_doorbell_open(union sv_doorbell *bell)
{
    __atomic_store_n(&bell->signal, SV_DOORBELL_OPEN, __ATOMIC_RELEASE);
}

/* The same for both slots of a program's; see sv_slotted. */
static inline void sv_doorbell_open_slots(union sv_doorbell *bell)
{
    __atomic_store_n(&bell->signal, SV_DOORBELL_OPEN_SLOTS, __ATOMIC_RELEASE);
}

/* Close it, and clear a ring. */
static inline void sv_doorbell_close(union sv_doorbell *bell)
{
    __atomic_store_n(&bell->signal, 0, __ATOMIC_RELEASE);
}

/* Close one that a program has signalled, or return false. */
static inline bool sv_doorbell_take(union sv_doorbell *bell)
{
    bool is_open = __atomic_load_n(&bell->signal, __ATOMIC_ACQUIRE) != 0;
    if (is_open)
        sv_doorbell_close(bell);
    return is_open;
}

/* For a program: first[i * stride] for each bit i of the mask. */
static inline struct sv_bell_set sv_doorbell_set(union sv_doorbell *first, uint64_t mask,
                                                 uint32_t stride)
{
    struct sv_bell_set bells = { &first->word, mask, stride, SV_DOORBELL_OPEN };
    return bells;
}

/* In place of a stream that could not be given the ring. */
static inline void sv_doorbell_ring_from_host(union sv_doorbell *bell, uint32_t number)
{
    __atomic_store_n(&bell->signal, number << 1, __ATOMIC_RELEASE);
}

/* Let every wait pass, for ever. */
static inline void sv_doorbell_fail(union sv_doorbell *bell)
{
    __atomic_store_n(&bell->failed, 1, __ATOMIC_RELEASE);
}

/* The number that was rung, or 0. */
static inline uint32_t sv_doorbell_rung(const union sv_doorbell *bell)
{
    return __atomic_load_n(&bell->signal, __ATOMIC_ACQUIRE) >> 1;
}

/* Whether it has neither a ring nor a failure. A failure that came before a close is seen. */
static inline bool sv_doorbell_quiet(const union sv_doorbell *bell)
{
    return sv_doorbell_rung(bell) == 0 && __atomic_load_n(&bell->failed, __ATOMIC_ACQUIRE) == 0;
}

/* A ring wakes no thread. So a poller that expects one calls this in every pass, to have the next
 * made soon: the sooner, the more recent active_ns is. */
void sv_doorbell_expect(struct sv_runtime *runtime, uint64_t now_ns, uint64_t active_ns);

/* For an event that happens once, the runtime lends a doorbell, and counts it as parked. This makes
 * the stream wait at *bell_p, borrowing one if that is NULL. It unlocks, also on an error. Such a
 * wait cannot be captured. */
int sv_doorbell_hold_and_unlock(struct sv_runtime *runtime, union sv_doorbell **bell_p,
                                void *stream);

/* Pin those doorbells now, so that lending the first takes no CUDA call with the lock held. */
int sv_doorbells_prepare(struct sv_runtime *runtime);

/* Let its streams go, give it back and set *bell_p to NULL. One that is NULL is ignored. */
void sv_doorbell_release(struct sv_runtime *runtime, union sv_doorbell **bell_p);

/* For a poller: true, once, when some are lent and none was lent or released for the node's
 * timeout. */
bool sv_doorbells_overdue(struct sv_runtime *runtime);

/* --- Writing programs ---
 *
 * A writer collects the actions of program.h, and launches them when it must. It is used without
 * the lock, since a full stream blocks a launch. After an error it ignores all but the flush. */

enum sv_waiting {
    SV_WAIT_IN_KERNEL,
    /* By stream memory operations, for a GPU that another process shares. A kernel that waited
     * would use up its time slice, of some 2 ms, before that process could go on. */
    SV_WAIT_ON_STREAM,
    /* The writer's thread waits, and the stream is never parked. This cannot be captured. */
    SV_WAIT_ON_HOST,
};

struct sv_writer_spec {
    struct sv_gpu *gpu;
    void *stream;
    enum sv_waiting waiting;
    /* As in sv_program. */
    void *state;
    struct sv_program_report *report;
    const uint64_t *alarm;
    uint32_t max_blocks;
    uint64_t slot_bytes;
};

/* Only src/runtime touches its fields. */
struct sv_writer {
    struct sv_writer_spec spec;
    int status;
    struct sv_program program;
};

void sv_writer_start(struct sv_writer *writer, const struct sv_writer_spec *spec);

/* Append an action, unless it would move no bytes or signal nobody. A launch that goes on with a
 * call first looks at the alarm. Waits on the stream and on the host end only at doorbells, so
 * whoever raises the alarm has those failed too. */
void sv_writer_add(struct sv_writer *writer, const struct sv_program_action *action);

#define SV_WRITE(writer, what, ...)                                                                \
    sv_writer_add(writer, &(struct sv_program_action){ .kind = SV_ACTION_##what, __VA_ARGS__ })

/* Launch what it has, so that other work can follow on the stream. Returns its first error. */
int sv_writer_flush(struct sv_writer *writer);

/* --- Parked streams ---
 *
 * A stream is parked while it waits at a doorbell that a pass opens. Freeing, unmapping or
 * unpinning memory and loading a kernel all wait for that stream, and meanwhile hold up the CUDA
 * calls of other threads. So a pass that made a CUDA call then might never open the doorbell. */

enum sv_parked {
    SV_PARKED_NO,
    SV_PARKED_MAYBE, /* a graph has such a wait, and nothing tells when it is launched */
    SV_PARKED_YES,
};

/* Say what the streams at one of the caller's own doorbells are. The caller keeps *state, which
 * starts and must end as SV_PARKED_NO, and changes it only through this call. */
void sv_parked_set(struct sv_runtime *runtime, enum sv_parked *state, enum sv_parked parked);

/* The worst state of any doorbell. No pass releases GPU memory unless it is SV_PARKED_NO. */
enum sv_parked sv_runtime_parked(const struct sv_runtime *runtime);

/* Before giving the runtime GPU work: wait while a stream is parked, for the node's timeout. */
int sv_runtime_await_streams(struct sv_runtime *runtime);

/* Count a demand, by 1 or -1, for passes that may make CUDA calls, such as an open channel on the
 * GPU. A caller of sv_runtime_await_streams is one. Whoever can do without parking then should. */
void sv_runtime_count_gpu_demand(struct sv_runtime *runtime, int change);
bool sv_runtime_has_gpu_demand(const struct sv_runtime *runtime);

/* A parked stream endangers the process's other runtimes too. These need no lock. */
bool sv_process_has_one_gpu_member(void);
bool sv_process_has_several_gpu_workers(void);
bool sv_process_serves_on_gpu(void); /* a server has launched GPU work, and may again */

/* A server has nothing left that a peer could ask GPU work for. This one needs the lock. */
void sv_runtime_note_idle_server(struct sv_runtime *runtime);

#endif
