/* The progress engine: who makes passes, and how they sleep.
 *
 * The thread that makes passes is the driver. One that waits drives the engine itself, so a result
 * reaches it with no hand-over. Further waiters follow on a condition variable. The background
 * thread drives when nobody waits; a waiter takes over by removing events_fd from that thread's
 * epoll set, which does not wake it.
 *
 * Handing the engine back costs several system calls, more than a round trip over shared memory.
 * A caller that will soon be back may keep it on a lease, which the background thread ends when a
 * whole period has gone by without a pass.
 *
 * Invariant: whenever the lock is free, a thread is awake and about to pass, or the pollers are
 * armed, or wake_fd is readable, or a lease is running. */
#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "src/base/interrupt.h"
#include "src/base/thread.h"
#include "src/runtime/internal.h"

/* How long a driver looks for more work before it yields its core between passes, and before it
 * sleeps. */
#define GREEDY_NS (3 * SV_NS_PER_US)
#define SPIN_NS (100 * SV_NS_PER_US)

/* A node with a core of its own looks for this long, as long as work has been coming that often. */
#define LONG_SPIN_NS (2 * SV_NS_PER_MS)

/* A yield that returns this soon has run no other thread, so the next one can wait a while. */
#define IDLE_YIELD_NS (2 * SV_NS_PER_US)
#define ALONE_NS (15 * SV_NS_PER_US)

#define LEASE_NS SV_NS_PER_MS

/* The lock is held for microseconds, and sleeping on it costs tens of them. A driver on another
 * core gives it up sooner than a yield returns. */
#define LOCK_SPIN_NS SV_NS_PER_US
#define LOCK_TRIES 64

static void take_lock(struct sv_engine *engine)
{
    for (int tries = 0; tries < LOCK_TRIES; tries++) {
        sched_yield();
        if (pthread_mutex_trylock(&engine->mutex) == 0)
            return;
    }
    pthread_mutex_lock(&engine->mutex);
}

static bool pass(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    const struct sv_poller *poller;
    sv_assert(!engine->in_pass); /* no callback waits or unlocks */
    engine->wake_at_ns = SV_NEVER;
    engine->awake_until_ns = 0;
    engine->visited = engine->in_pass = true;
    bool worked = false;
    LL_FOREACH(runtime->pollers, poller)
        worked |= poller->ops->receive != NULL && poller->ops->receive(poller->context);
    worked |= sv_fences_poll(runtime);
    LL_FOREACH(runtime->pollers, poller)
        worked |= poller->ops->work != NULL && poller->ops->work(poller->context);
    worked |= sv_reducings_poll(runtime, worked);
    LL_FOREACH(runtime->pollers, poller)
        worked |= poller->ops->send != NULL && poller->ops->send(poller->context);
    engine->in_pass = false;
    if (worked && engine->followers > 0)
        pthread_cond_broadcast(&engine->passed);
    return worked;
}

static void wake(struct sv_engine *engine)
{
    if (!engine->woken)
        eventfd_write(engine->wake_fd, 1);
    engine->woken = true;
}

/* Prepare for sleep, straight after a pass that found nothing. False if there is work after all. */
static bool arm(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    engine->recent_ns = 0;
    bool poked = atomic_load(&engine->poked) && atomic_exchange(&engine->poked, false);
    if (engine->woken || poked) {
        eventfd_t count = 0, own = engine->woken;
        eventfd_read(engine->wake_fd, &count);
        engine->woken = false;
        if (count > own) /* a poke, which may have come after the pass */
            return false;
    }
    uint64_t timer_ns = sv_clock_to_monotonic_ns(engine->wake_at_ns);
    if (engine->timer_ns != timer_ns) {
        struct itimerspec timer = { 0 };
        if (timer_ns != SV_NEVER)
            timer.it_value = sv_timespec(sv_max(timer_ns, 1));
        timerfd_settime(engine->timer_fd, TFD_TIMER_ABSTIME, &timer, NULL);
        engine->timer_ns = timer_ns;
    }
    const struct sv_poller *poller;
    LL_FOREACH(runtime->pollers, poller)
        if (poller->ops->arm != NULL && !poller->ops->arm(poller->context))
            return false;
    return true;
}

/* Take events_fd out of the background thread's sight, or put it back. */
static void set_detached(struct sv_engine *engine, bool detached)
{
    struct epoll_event event = { .events = detached ? 0 : EPOLLIN };
    if (engine->detached != detached)
        epoll_ctl(engine->background_fd, EPOLL_CTL_MOD, engine->events_fd, &event);
    engine->detached = detached;
}

static void start_lease(struct sv_engine *engine)
{
    struct itimerspec timer = { .it_value = sv_timespec(LEASE_NS) };
    timerfd_settime(engine->lease_fd, 0, &timer, NULL);
    engine->leased = true;
    engine->visited = false;
}

static void review_lease(struct sv_engine *engine)
{
    uint64_t ticks;
    sv_assert(engine->detached || engine->waiter == SV_WAITER_NONE);
    if (!engine->leased || read(engine->lease_fd, &ticks, sizeof(ticks)) < 0)
        return;
    engine->leased = false;
    if (engine->waiter != SV_WAITER_NONE || !engine->detached)
        return;
    if (engine->visited)
        start_lease(engine);
    else
        set_detached(engine, false);
}

static bool is_kept_awake(const struct sv_engine *engine)
{
    return engine->awake_until_ns != 0 && engine->awake_until_ns > sv_now_ns();
}

/* Restore the invariant before this thread stops making passes. */
static void hand_over(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    bool worked = pass(runtime);
    if (engine->waiter != SV_WAITER_NONE) {
        if (engine->waiter == SV_WAITER_SLEEPS)
            wake(engine);
        return;
    }
    if (!engine->background_awake &&
        ((worked && pass(runtime)) || is_kept_awake(engine) || !arm(runtime)))
        wake(engine);
    set_detached(engine, false);
}

struct driver {
    uint64_t now_ns, busy_at_ns;
};

static void note_work(struct sv_runtime *runtime, uint64_t now_ns)
{
    struct sv_engine *engine = &runtime->engine;
    uint64_t pause_ns = now_ns - engine->worked_at_ns;
    if (pause_ns > SPIN_NS)
        engine->spins_long = runtime->budget.has_own_core && pause_ns < LONG_SPIN_NS;
    engine->worked_at_ns = now_ns;
}

/* Spin or yield after a driver's pass. True if it has armed, and the caller should sleep. */
static bool pace(struct sv_runtime *runtime, struct driver *driver, bool worked)
{
    struct sv_engine *engine = &runtime->engine;
    driver->now_ns = engine->recent_ns = sv_now_ns();
    if (worked) {
        note_work(runtime, driver->now_ns);
        driver->busy_at_ns = driver->now_ns;
    }
    uint64_t idle_ns = driver->now_ns - driver->busy_at_ns;
    if (idle_ns > (engine->spins_long ? LONG_SPIN_NS : SPIN_NS) &&
        driver->now_ns > engine->awake_until_ns)
        return arm(runtime);
    if ((idle_ns > GREEDY_NS && (driver->now_ns > engine->yield_at_ns || engine->followers > 0)) ||
        atomic_load_explicit(&engine->contenders, memory_order_relaxed) > 0) {
        pthread_mutex_unlock(&engine->mutex);
        take_lock(engine);
        bool alone = sv_now_ns() - driver->now_ns < IDLE_YIELD_NS;
        engine->yield_at_ns = alone ? driver->now_ns + ALONE_NS : 0;
    }
    return false;
}

void *sv_engine_run(void *argument)
{
    struct sv_runtime *runtime = argument;
    struct sv_engine *engine = &runtime->engine;
    pthread_mutex_lock(&engine->mutex);
    while (engine->state == SV_ENGINE_RUNNING) {
        struct driver driver = { .busy_at_ns = sv_now_ns() };
        review_lease(engine);
        engine->background_awake = true;
        while (engine->state == SV_ENGINE_RUNNING && !engine->detached &&
               !pace(runtime, &driver, pass(runtime)))
            continue;
        engine->background_awake = false;
        pthread_mutex_unlock(&engine->mutex);
        struct epoll_event event;
        epoll_wait(engine->background_fd, &event, 1, -1);
        sv_runtime_lock(runtime);
    }
    pthread_mutex_unlock(&engine->mutex);
    return NULL;
}

static void sleep_as_waiter(struct sv_engine *engine, uint64_t timeout_ns)
{
    struct pollfd events = { .fd = engine->events_fd, .events = POLLIN };
    struct timespec timeout = sv_timespec(timeout_ns);
    engine->waiter = SV_WAITER_SLEEPS;
    pthread_mutex_unlock(&engine->mutex);
    ppoll(&events, 1, &timeout, NULL);
    pthread_mutex_lock(&engine->mutex);
    sv_assert(engine->waiter == SV_WAITER_SLEEPS && engine->detached);
    engine->waiter = SV_WAITER_DRIVES;
}

static bool wait_until(struct sv_runtime *runtime, bool (*ready)(void *), void *argument,
                       uint64_t deadline_ns)
{
    struct sv_engine *engine = &runtime->engine;
    while (engine->waiter != SV_WAITER_NONE && !ready(argument)) {
        wake(engine); /* for what this thread queued */
        engine->followers++;
        bool in_time = sv_cond_wait_until(&engine->passed, &engine->mutex, deadline_ns);
        engine->followers--;
        if (!in_time)
            return ready(argument);
    }
    if (ready(argument))
        return true;

    set_detached(engine, true);
    engine->waiter = SV_WAITER_DRIVES;
    struct driver driver;
    driver.now_ns = driver.busy_at_ns = sv_now_ns();
    while (!ready(argument) && driver.now_ns < deadline_ns) {
        bool worked = pass(runtime);
        if (!ready(argument) && pace(runtime, &driver, worked) && driver.now_ns < deadline_ns)
            sleep_as_waiter(engine, deadline_ns - driver.now_ns);
    }
    engine->waiter = SV_WAITER_NONE;
    if (engine->followers > 0)
        pthread_cond_broadcast(&engine->passed);
    return ready(argument);
}

bool sv_runtime_wait(struct sv_runtime *runtime, bool (*ready)(void *), void *argument,
                     uint64_t deadline_ns)
{
    SV_KEEP_LAST_ERROR;
    for (;;) {
        uint64_t pause_ns = sv_interrupt_pause_ns(deadline_ns);
        bool is_ready = wait_until(runtime, ready, argument, pause_ns);
        if (is_ready || pause_ns == deadline_ns)
            return is_ready;
        sv_runtime_unlock(runtime);
        bool interrupted = sv_interrupted();
        sv_runtime_lock(runtime);
        if (interrupted)
            return ready(argument);
    }
}

void sv_runtime_lock(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    if (pthread_mutex_trylock(&engine->mutex) == 0)
        return;
    atomic_fetch_add_explicit(&engine->contenders, 1, memory_order_relaxed);
    bool taken = false;
    for (uint64_t until_ns = sv_now_ns() + LOCK_SPIN_NS; !taken && sv_now_ns() < until_ns;)
        taken = pthread_mutex_trylock(&engine->mutex) == 0;
    if (!taken)
        take_lock(engine);
    atomic_fetch_sub_explicit(&engine->contenders, 1, memory_order_relaxed);
}

void sv_runtime_unlock(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    if (engine->state == SV_ENGINE_RUNNING) {
        SV_KEEP_LAST_ERROR;
        hand_over(runtime);
        if (engine->followers > 0)
            pthread_cond_broadcast(&engine->passed);
    }
    pthread_mutex_unlock(&engine->mutex);
}

void sv_runtime_unlock_quietly(struct sv_runtime *runtime)
{
    pthread_mutex_unlock(&runtime->engine.mutex);
}

bool sv_runtime_is_awaited(const struct sv_runtime *runtime)
{
    return runtime->engine.waiter != SV_WAITER_NONE;
}

void sv_runtime_unlock_briefly(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    SV_KEEP_LAST_ERROR;
    bool flushed = true;
    const struct sv_poller *poller;
    LL_FOREACH(runtime->pollers, poller)
        flushed &= poller->ops->flush == NULL || poller->ops->flush(poller->context);
    if (!flushed || engine->state != SV_ENGINE_RUNNING || engine->waiter != SV_WAITER_NONE ||
        engine->followers > 0 || engine->background_awake || runtime->fences != NULL ||
        runtime->reducings != NULL) {
        sv_runtime_unlock(runtime);
        return;
    }
    set_detached(engine, true);
    if (!engine->leased)
        start_lease(engine);
    pthread_mutex_unlock(&engine->mutex);
}

void sv_runtime_poke(struct sv_runtime *runtime)
{
    eventfd_write(runtime->engine.wake_fd, 1);
    atomic_store(&runtime->engine.poked, true);
}

void sv_runtime_stay_awake(struct sv_runtime *runtime, uint64_t until_ns)
{
    runtime->engine.awake_until_ns = sv_max(runtime->engine.awake_until_ns, until_ns);
}

uint64_t sv_runtime_recent_ns(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    if (engine->recent_ns == 0)
        engine->recent_ns = sv_now_ns();
    return engine->recent_ns;
}

void sv_runtime_wake_at(struct sv_runtime *runtime, uint64_t when_ns)
{
    runtime->engine.wake_at_ns = sv_min(runtime->engine.wake_at_ns, when_ns);
}

void sv_poller_add(struct sv_runtime *runtime, struct sv_poller *poller,
                   const struct sv_poller_ops *ops, void *context)
{
    sv_assert(runtime->engine.state == SV_ENGINE_NEW);
    *poller = (struct sv_poller){ .ops = ops, .context = context };
    LL_APPEND(runtime->pollers, poller);
}
