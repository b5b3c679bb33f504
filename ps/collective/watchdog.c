/* A captured pipeline's watchdog, which ends a deadlock that the engine cannot.
 *
 * Passes leave launches to another thread while a graph may replay, but they still allocate, pin
 * and map memory themselves. A free holds those calls up until the replay has ended, and a replay
 * between hosts ends only through the passes. So this thread, which never takes the lock, fails a
 * call in the stream when there has been no pass for SHARDVAN_HEARTBEAT. */
#include "ps/collective/pipeline.h"
#include "src/base/thread.h"

/* It counts its looks rather than the time, which also passes while the process is stopped. */
#define LOOKS 4
#define LEAST_PATIENCE_MS 1000 /* far more than lies between two polls of an idle pipeline */

/* Returns false once it is to end. */
static bool await_look(struct sv_watchdog *watchdog)
{
    struct timespec until =
        sv_timespec(sv_clock_to_monotonic_ns(sv_deadline_ns(watchdog->look_ms)));
    return sem_clockwait(&watchdog->ending, CLOCK_MONOTONIC, &until) != 0;
}

static void release_stream(struct sv_pipeline *pipeline, uint64_t call)
{
    sv_peer_id self = pipeline->member->self;
    const struct sv_error *why = sv_error_blaming(
        self, SV_ECANCELED,
        SV_PEER_FORMAT " could not serve it, since a free or a kernel's first launch held up its "
                       "engine's CUDA calls; synchronise with replays before those",
        SV_PEER_ARGS(self));
    sv_board_raise(pipeline->board, call, pipeline->seat, why);
    sv_seat_release(pipeline->seat);
    if (pipeline->comm != NULL)
        sv_comm_abort(pipeline->comm, why);
}

static void *run(void *argument)
{
    struct sv_pipeline *pipeline = argument;
    struct sv_watchdog *watchdog = &pipeline->watchdog;
    const struct sv_program_report *report = &pipeline->seat->report;
    for (int misses = 0; await_look(watchdog);) {
        uint64_t ended = sv_board_read(&report->ended);
        bool was_polled = atomic_exchange(&watchdog->was_polled, false);
        misses = !was_polled && sv_board_read(&report->begun) > ended ? misses + 1 : 0;
        if (misses == LOOKS)
            release_stream(pipeline, ended + 1);
    }
    return NULL;
}

int sv_watchdog_start(struct sv_pipeline *pipeline)
{
    struct sv_watchdog *watchdog = &pipeline->watchdog;
    if (watchdog->is_running)
        return SV_OK;
    watchdog->look_ms = sv_max(pipeline->member->settings.heartbeat_ms, LEAST_PATIENCE_MS) / LOOKS;
    sem_init(&watchdog->ending, 0, 0);
    SV_TRY(sv_thread_start(&watchdog->thread, "sv-watchdog", run, pipeline));
    watchdog->is_running = true;
    return SV_OK;
}

void sv_watchdog_stop(struct sv_pipeline *pipeline)
{
    struct sv_watchdog *watchdog = &pipeline->watchdog;
    if (!watchdog->is_running)
        return;
    sem_post(&watchdog->ending);
    pthread_join(watchdog->thread, NULL);
    sem_destroy(&watchdog->ending);
    watchdog->is_running = false;
}
