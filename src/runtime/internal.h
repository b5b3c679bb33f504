/* What the runtime's own files share. */
#ifndef SV_RUNTIME_INTERNAL_H
#define SV_RUNTIME_INTERNAL_H

#include <pthread.h>
#include <stdatomic.h>
#include <utlist.h>

#include "src/base/buffer.h"
#include "src/runtime/runtime.h"

enum sv_engine_state {
    SV_ENGINE_NEW,
    SV_ENGINE_RUNNING, /* the background thread exists, and an unlock makes a pass */
    SV_ENGINE_STOPPED,
};

/* What the one waiter that makes passes is doing. */
enum sv_waiter_state {
    SV_WAITER_NONE,
    SV_WAITER_DRIVES,
    SV_WAITER_SLEEPS,
};

struct sv_engine {
    pthread_mutex_t mutex;
    atomic_int contenders; /* threads that want the mutex, to which a driver gives way */
    pthread_cond_t passed; /* signalled after work, for the followers */
    int followers;         /* waiters that leave the passes to another */
    enum sv_engine_state state;
    enum sv_waiter_state waiter;
    pthread_t thread; /* the background thread */
    bool background_awake;
    bool in_pass;
    bool spins_long; /* see LONG_SPIN_NS */

    int events_fd;     /* epoll: the watched descriptors, wake_fd and timer_fd */
    int background_fd; /* epoll: stop_fd, lease_fd, and events_fd unless it is detached */
    int wake_fd, timer_fd, stop_fd, lease_fd;
    bool woken;        /* wake_fd has been written under the lock */
    atomic_bool poked; /* wake_fd has been written without it */
    bool detached;     /* events_fd does not wake the background thread */
    bool leased;       /* lease_fd is ticking */
    bool visited;      /* a pass has been made since the lease was last renewed */

    uint64_t wake_at_ns, awake_until_ns; /* what the pollers have asked for since this pass began */
    uint64_t timer_ns;                   /* the monotonic time that timer_fd is set to */
    uint64_t yield_at_ns;                /* an idle driver keeps its core until then */
    uint64_t worked_at_ns;               /* when a driver last found work */
    uint64_t recent_ns; /* a driver's last look at the clock; 0 once it may be asleep */
};

/* The mutex is taken after the runtime's lock, and guards the fields that follow it. */
struct sv_callback_queue {
    bool running; /* the thread exists */
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct sv_callback *due;
    size_t unreturned; /* callbacks that have been added, and have not returned yet */
    bool ending;       /* the thread ends once there are none */
};

/* Its mutex is taken after the runtime's lock. */
struct sv_launcher {
    bool running; /* the thread exists */
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t changed;
    struct sv_errand *queue; /* the first stays in it while it runs */
    bool ending;
};

struct sv_runtime {
    const struct sv_settings *settings;
    struct sv_gpu *gpu;
    struct sv_engine engine;
    struct sv_poller *pollers;
    struct sv_callback_queue callbacks;
    struct sv_thread_budget budget;
    struct sv_reducers *reducers; /* NULL without a budget */
    struct sv_reducing *reducings;
    uint32_t busy_passes; /* that had other work while reducings were queued */
    void *streams[SV_STREAM_COUNT];
    struct sv_fence *fences;
    struct sv_launcher launcher;
    struct sv_buffer spare_events;
    struct sv_doorbell_pool *pool; /* of those that are lent; NULL until the first is */
    int parked[SV_PARKED_YES + 1]; /* how many doorbells are in each state but SV_PARKED_NO */
    int gpu_demands;
    bool serves_on_gpu; /* it is a server's, and has launched GPU work */
};

/* engine.c. The background thread; its argument is the runtime. */
void *sv_engine_run(void *argument);

/* compute.c. Works on the queued reductions, ends the finished, and says if there were any.
 * is_busy: this pass has had other work. */
bool sv_reducings_poll(struct sv_runtime *runtime, bool is_busy);

/* fence.c */
void sv_streams_close(struct sv_runtime *runtime);

/* launcher.c. Launch the work, and record *event_p after it, which is opened if it is NULL. After
 * an error none of the work is still under way. */
int sv_gpu_work_enqueue(struct sv_gpu *gpu, void *stream, const struct sv_gpu_work *work,
                        void **event_p);

bool sv_launcher_is_idle(struct sv_runtime *runtime);
void sv_launcher_flush(struct sv_runtime *runtime); /* wait until it has nothing queued */
void sv_launcher_stop(struct sv_runtime *runtime);

/* An errand has the fence's event until its end. work is NULL if that has been recorded. A test
 * answers as the event's last one did, and asks for the next. */
int sv_errand_start(struct sv_runtime *runtime, struct sv_fence *fence,
                    const struct sv_gpu_work *work);
int sv_errand_test(struct sv_runtime *runtime, struct sv_fence *fence);
void sv_errand_end(struct sv_runtime *runtime, struct sv_fence *fence);

/* doorbell.c */
void sv_doorbells_close(struct sv_runtime *runtime);

/* parking.c */
void sv_runtime_count_gpu(const struct sv_runtime *runtime, int change); /* 1, or -1 */
void sv_runtime_note_launch(struct sv_runtime *runtime);

#endif
