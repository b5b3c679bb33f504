/* Opening, starting, stopping and closing a runtime. */
#include <errno.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include "src/base/descriptors.h"
#include "src/base/thread.h"
#include "src/runtime/internal.h"
#include "src/topo/nic.h"

int sv_runtime_open(const struct sv_settings *settings, struct sv_gpu *gpu,
                    struct sv_runtime **runtime_p)
{
    SV_TRY(sv_calloc(runtime_p, 1));
    struct sv_runtime *runtime = *runtime_p;
    *runtime = (struct sv_runtime){ .settings = settings, .gpu = gpu };
    sv_runtime_count_gpu(runtime, 1);
    pthread_mutex_init(&runtime->callbacks.mutex, NULL);
    pthread_cond_init(&runtime->callbacks.changed, NULL);
    pthread_mutex_init(&runtime->launcher.mutex, NULL);
    pthread_cond_init(&runtime->launcher.changed, NULL);

    struct sv_engine *engine = &runtime->engine;
    pthread_mutex_init(&engine->mutex, NULL);
    pthread_cond_init(&engine->passed, NULL);
    engine->wake_at_ns = engine->timer_ns = SV_NEVER;
    engine->events_fd = epoll_create1(EPOLL_CLOEXEC);
    engine->background_fd = epoll_create1(EPOLL_CLOEXEC);
    engine->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    engine->timer_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    engine->lease_fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (!sv_epoll_add(engine->background_fd, engine->lease_fd, NULL) ||
        !sv_epoll_add(engine->events_fd, engine->wake_fd, NULL) ||
        !sv_epoll_add(engine->events_fd, engine->timer_fd, NULL) ||
        !sv_epoll_add(engine->background_fd, engine->stop_fd, NULL) ||
        !sv_epoll_add(engine->background_fd, engine->events_fd, NULL))
        return sv_fail_errno(errno, "cannot make the engine's descriptors (see ulimit -n)");
    return SV_OK;
}

int sv_runtime_watch(struct sv_runtime *runtime, int fd)
{
    bool added = sv_epoll_add(runtime->engine.events_fd, fd, NULL);
    return added ? SV_OK : sv_fail_errno(errno, "cannot watch a descriptor");
}

static int pin_engine(struct sv_runtime *runtime, const char *nic)
{
    const struct sv_settings *settings = runtime->settings;
    cpu_set_t cores = settings->cores;
    if (settings->cores_near)
        SV_TRY(sv_cores_near(settings->sysfs, nic,
                             runtime->gpu != NULL ? runtime->gpu->bus_id : NULL, &cores));
    if (CPU_COUNT(&cores) > 0 &&
        pthread_setaffinity_np(runtime->engine.thread, sizeof(cores), &cores) != 0)
        return sv_fail(SV_EINVAL, "this process may run on none of the cores that SHARDVAN_CORES "
                                  "or the option cores asks for");
    return SV_OK;
}

int sv_runtime_start(struct sv_runtime *runtime, const char *nic)
{
    struct sv_engine *engine = &runtime->engine;
    pthread_mutex_lock(&engine->mutex);
    sv_assert(engine->state == SV_ENGINE_NEW);
    int status = sv_thread_start(&engine->thread, "sv-engine", sv_engine_run, runtime);
    if (status == SV_OK) {
        engine->state = SV_ENGINE_RUNNING;
        engine->background_awake = true;
        sv_debug(&runtime->settings->log, "engine: running");
    }
    pthread_mutex_unlock(&engine->mutex);
    SV_TRY(status);
    status = pin_engine(runtime, nic);
    if (status == SV_OK || !runtime->settings->cores_near)
        return status;
    sv_log(&runtime->settings->log, SV_LOG_WARN, "the engine is not pinned: %s", sv_last_error());
    return SV_OK;
}

void sv_runtime_stop(struct sv_runtime *runtime)
{
    struct sv_engine *engine = &runtime->engine;
    sv_runtime_lock(runtime);
    bool was_running = engine->state == SV_ENGINE_RUNNING;
    engine->state = SV_ENGINE_STOPPED;
    pthread_mutex_unlock(&engine->mutex);
    if (was_running) {
        eventfd_write(engine->stop_fd, 1);
        pthread_join(engine->thread, NULL);
        sv_debug(&runtime->settings->log, "engine: stopped");
    }
}

void sv_runtime_drain(struct sv_runtime *runtime)
{
    if (runtime->fences != NULL)
        sv_runtime_sync_streams(runtime);
    while (sv_reducings_poll(runtime, false))
        continue;
}

void sv_runtime_close(struct sv_runtime *runtime)
{
    if (runtime == NULL)
        return;
    sv_runtime_stop(runtime);
    sv_assert(runtime->reducings == NULL && !runtime->callbacks.running);
    sv_streams_close(runtime);
    sv_doorbells_close(runtime);
    sv_reducers_close(runtime->reducers);
    struct sv_engine *engine = &runtime->engine;
    sv_assert(engine->waiter == SV_WAITER_NONE && engine->followers == 0);
    const int fds[] = { engine->background_fd, engine->events_fd, engine->wake_fd,
                        engine->stop_fd,       engine->timer_fd,  engine->lease_fd };
    for (size_t i = 0; i < SV_COUNT_OF(fds); i++)
        sv_close_fd(fds[i]);
    pthread_cond_destroy(&engine->passed);
    pthread_mutex_destroy(&engine->mutex);
    sv_runtime_count_gpu(runtime, -1);
    free(runtime);
}
