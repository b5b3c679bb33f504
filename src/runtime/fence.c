/* The runtime's GPU streams, and callbacks for work that finishes on any stream. */

#include "src/runtime/internal.h"

/* A GPU cannot wake a sleeping thread cheaply, so the engine looks this often while one works. */
#define POLL_NS (50 * SV_NS_PER_US)

static bool may_replay(const struct sv_runtime *runtime)
{
    return runtime->parked[SV_PARKED_MAYBE] > 0;
}

static int test(struct sv_runtime *runtime, struct sv_fence *fence)
{
    if (fence->errand != NULL)
        return sv_errand_test(runtime, fence);
    /* Without memory or a thread for the errand, testing here is better than never. */
    if (may_replay(runtime) && sv_errand_start(runtime, fence, NULL) == SV_OK)
        return SV_EAGAIN;
    return runtime->gpu->ops->event_test(runtime->gpu, fence->event);
}

static int open_stream(struct sv_runtime *runtime, enum sv_stream_kind kind)
{
    struct sv_gpu *gpu = runtime->gpu;
    return runtime->streams[kind] == NULL ? gpu->ops->stream_open(gpu, &runtime->streams[kind])
                                          : SV_OK;
}

int sv_runtime_stream(struct sv_runtime *runtime, enum sv_stream_kind kind, void **stream_p)
{
    sv_launcher_flush(runtime);
    SV_TRY(open_stream(runtime, kind));
    *stream_p = runtime->streams[kind];
    return SV_OK;
}

void sv_runtime_sync_streams(struct sv_runtime *runtime)
{
    sv_launcher_flush(runtime);
    /* A failure here reaches whoever waits for the work, through its fence. */
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++)
        if (runtime->streams[kind] != NULL)
            runtime->gpu->ops->stream_sync(runtime->gpu, runtime->streams[kind]);
    /* The next poll is to find their fences finished, so the launcher looks at them now. */
    struct sv_fence *fence;
    DL_FOREACH(runtime->fences, fence)
        if (fence->errand != NULL || may_replay(runtime))
            (void)test(runtime, fence);
    sv_launcher_flush(runtime);
}

void *sv_runtime_take_event(struct sv_runtime *runtime)
{
    if (sv_buffer_bytes(&runtime->spare_events) == 0)
        return NULL;
    void *event = *(void **)sv_buffer_data(&runtime->spare_events);
    sv_buffer_consume(&runtime->spare_events, sizeof(event));
    return event;
}

void sv_runtime_spare_event(struct sv_runtime *runtime, void *event)
{
    if (event != NULL && sv_buffer_append(&runtime->spare_events, &event, sizeof(event)) != SV_OK)
        runtime->gpu->ops->event_close(runtime->gpu, event);
}

void sv_streams_close(struct sv_runtime *runtime)
{
    struct sv_gpu *gpu = runtime->gpu;
    sv_runtime_sync_streams(runtime);
    sv_launcher_stop(runtime);
    for (void *event; (event = sv_runtime_take_event(runtime)) != NULL;)
        gpu->ops->event_close(gpu, event);
    sv_buffer_free(&runtime->spare_events);
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++)
        if (runtime->streams[kind] != NULL)
            gpu->ops->stream_close(gpu, runtime->streams[kind]);
}

static int start(struct sv_runtime *runtime, struct sv_fence *fence, void *stream,
                 const struct sv_gpu_work *work, bool is_errand, sv_fence_done *done)
{
    fence->stream = stream;
    fence->event = sv_runtime_take_event(runtime);
    fence->errand = NULL;
    int status = is_errand ? sv_errand_start(runtime, fence, work)
                           : sv_gpu_work_enqueue(runtime->gpu, stream, work, &fence->event);
    if (status != SV_OK) {
        sv_runtime_spare_event(runtime, fence->event);
        return status;
    }
    fence->done = done;
    DL_APPEND(runtime->fences, fence);
    sv_runtime_note_launch(runtime);
    sv_runtime_wake_at(runtime, sv_now_ns() + POLL_NS);
    return SV_OK;
}

/* Beside a graph, the streams for the work that follows are opened here, where the program waits
 * for its post, rather than in a later pass. */
int sv_fence_start(struct sv_runtime *runtime, struct sv_fence *fence, void *stream,
                   sv_fence_done *done)
{
    for (int kind = 0; kind < SV_STREAM_COUNT && may_replay(runtime); kind++)
        SV_TRY(open_stream(runtime, (enum sv_stream_kind)kind));
    return start(runtime, fence, stream, &(struct sv_gpu_work){ 0 }, false, done);
}

int sv_gpu_work_start_on(struct sv_runtime *runtime, void *stream, const struct sv_gpu_work *work,
                         struct sv_fence *fence, sv_fence_done *done)
{
    bool is_errand = may_replay(runtime) || !sv_launcher_is_idle(runtime); /* to keep the order */
    return start(runtime, fence, stream, work, is_errand, done);
}

int sv_gpu_work_start(struct sv_runtime *runtime, enum sv_stream_kind kind,
                      const struct sv_gpu_work *work, struct sv_fence *fence, sv_fence_done *done)
{
    SV_TRY(open_stream(runtime, kind));
    return sv_gpu_work_start_on(runtime, runtime->streams[kind], work, fence, done);
}

void sv_fence_cancel(struct sv_runtime *runtime, struct sv_fence *fence)
{
    sv_assert(fence->done != NULL); /* it is pending */
    fence->done = NULL;
    DL_DELETE(runtime->fences, fence);
    if (fence->errand != NULL)
        sv_errand_end(runtime, fence);
    sv_runtime_spare_event(runtime, fence->event);
}

/* Work on a stream finishes in order, so a fence behind a pending one is not asked. */
static struct sv_fence *first_finished(struct sv_runtime *runtime, int *status_p)
{
    void *busy[SV_STREAM_COUNT + 4];
    size_t busy_count = 0;
    struct sv_fence *fence;
    DL_FOREACH(runtime->fences, fence) {
        size_t i = 0;
        while (i < busy_count && busy[i] != fence->stream)
            i++;
        if (i < busy_count)
            continue;
        *status_p = test(runtime, fence);
        if (*status_p != SV_EAGAIN)
            return fence;
        if (busy_count < SV_COUNT_OF(busy))
            busy[busy_count++] = fence->stream;
    }
    return NULL;
}

bool sv_fences_poll(struct sv_runtime *runtime)
{
    bool worked = false;
    int status;
    for (struct sv_fence *fence; (fence = first_finished(runtime, &status)) != NULL;) {
        const struct sv_error *error = sv_error_of(status);
        sv_fence_done *done = fence->done;
        sv_fence_cancel(runtime, fence);
        done(fence, error);
        worked = true;
    }
    if (runtime->fences != NULL)
        sv_runtime_wake_at(runtime, sv_now_ns() + POLL_NS);
    return worked;
}
