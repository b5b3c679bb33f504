/* What the runtime's own files share. */
#ifndef SV_RUNTIME_INTERNAL_H
#define SV_RUNTIME_INTERNAL_H

#include <pthread.h>
#include <stdatomic.h>
#include <utlist.h>

#include "src/base/buffer.h"
#include "src/runtime/runtime.h"

struct sv_engine {
    pthread_mutex_t mutex;
    pthread_cond_t passed; /* for waiters that do not drive */
    atomic_int contenders;
    int events_fd;     /* epoll: the watched descriptors, wake_fd and timer_fd */
    int background_fd; /* epoll: stop_fd, lease_fd, and events_fd unless it is detached */
    int wake_fd, timer_fd, stop_fd, lease_fd;
    uint64_t wake_at_ns, timer_ns, awake_until_ns, yield_at_ns;
    uint64_t worked_at_ns, spin_ns; /* when a driver last found work; how long it looks for more */
    uint64_t recent_ns;             /* a driver's last look at the clock; 0 once it may be asleep */
    int followers;
    bool running, stopping, waiter_drives, waiter_sleeps, background_awake, woken;
    atomic_bool poked; /* wake_fd has been written without the lock */
    bool detached, leased, visited;
    pthread_t thread;
};

struct sv_runtime {
    const struct sv_settings *settings;
    struct sv_gpu *gpu;
    struct sv_engine engine;
    struct sv_poller *pollers;
    struct sv_callback_queue *callbacks; /* NULL until the first is added */
    struct sv_thread_budget budget;
    struct sv_reducers *reducers; /* NULL without a budget */
    struct sv_reducing *reducings;
    void *streams[SV_STREAM_COUNT];
    struct sv_fence *fences;
    struct sv_buffer spare_events;
    struct sv_parking *parkings;
    struct sv_doorbell_pool *pool; /* of those that are lent; NULL until the first is */
    int parked[SV_PARKED_YES + 1]; /* how many doorbells are in each state but SV_PARKED_NO */
    bool serves_on_gpu;            /* it is a server's, and has launched GPU work */
};

/* engine.c */
int sv_engine_open(struct sv_engine *engine);
int sv_engine_start(struct sv_runtime *runtime);
void sv_engine_close(struct sv_engine *engine);

/* callback.c */
void sv_callbacks_close(struct sv_runtime *runtime);

/* compute.c. Helps with those under way, and ends the finished. Returns whether there were any. */
bool sv_reducings_poll(struct sv_runtime *runtime);

/* fence.c */
void sv_streams_close(struct sv_runtime *runtime);

/* doorbell.c */
void sv_doorbells_close(struct sv_runtime *runtime);
void sv_runtime_count_gpu(const struct sv_runtime *runtime, int change); /* 1, or -1 */
void sv_runtime_note_launch(struct sv_runtime *runtime);

#endif
