/* The runtime's GPU streams, and callbacks for work that finishes on any stream. */

#include "src/runtime/internal.h"

/* A GPU cannot wake a sleeping thread cheaply, so the engine looks this often while one works. */
#define POLL_NS (50 * SV_NS_PER_US)

int sv_runtime_stream(struct sv_runtime *runtime, enum sv_stream_kind kind, void **stream_p)
{
    struct sv_gpu *gpu = runtime->gpu;
    if (runtime->streams[kind] == NULL)
        SV_TRY(gpu->ops->stream_open(gpu, &runtime->streams[kind]));
    *stream_p = runtime->streams[kind];
    return SV_OK;
}

void sv_runtime_sync_streams(struct sv_runtime *runtime)
{
    /* A failure here reaches whoever waits for the work, through its fence. */
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++)
        if (runtime->streams[kind] != NULL)
            runtime->gpu->ops->stream_sync(runtime->gpu, runtime->streams[kind]);
}

static void *take_spare_event(struct sv_runtime *runtime)
{
    if (sv_buffer_bytes(&runtime->spare_events) == 0)
        return NULL;
    void *event = *(void **)sv_buffer_data(&runtime->spare_events);
    sv_buffer_consume(&runtime->spare_events, sizeof(event));
    return event;
}

static void spare_event(struct sv_runtime *runtime, void *event)
{
    if (sv_buffer_append(&runtime->spare_events, &event, sizeof(event)) != SV_OK)
        runtime->gpu->ops->event_close(runtime->gpu, event);
}

void sv_streams_close(struct sv_runtime *runtime)
{
    struct sv_gpu *gpu = runtime->gpu;
    sv_runtime_sync_streams(runtime);
    for (void *event; (event = take_spare_event(runtime)) != NULL;)
        gpu->ops->event_close(gpu, event);
    sv_buffer_free(&runtime->spare_events);
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++)
        if (runtime->streams[kind] != NULL)
            gpu->ops->stream_close(gpu, runtime->streams[kind]);
}

int sv_fence_start(struct sv_runtime *runtime, struct sv_fence *fence, void *stream,
                   sv_fence_done *done)
{
    struct sv_gpu *gpu = runtime->gpu;
    fence->stream = stream;
    fence->event = take_spare_event(runtime);
    if (fence->event == NULL)
        SV_TRY(gpu->ops->event_open(gpu, &fence->event));
    int status = gpu->ops->event_record(gpu, fence->event, stream);
    if (status != SV_OK) {
        gpu->ops->event_close(gpu, fence->event);
        return status;
    }
    fence->done = done;
    DL_APPEND(runtime->fences, fence);
    sv_runtime_note_launch(runtime);
    sv_runtime_wake_at(runtime, sv_now_ns() + POLL_NS);
    return SV_OK;
}

void sv_fence_cancel(struct sv_runtime *runtime, struct sv_fence *fence)
{
    sv_assert(fence->done != NULL); /* it is pending */
    fence->done = NULL;
    DL_DELETE(runtime->fences, fence);
    spare_event(runtime, fence->event);
}

/* Work on a stream finishes in order, so a fence behind a pending one is not asked. */
static struct sv_fence *first_finished(struct sv_runtime *runtime, int *status_p)
{
    struct sv_gpu *gpu = runtime->gpu;
    void *busy[SV_STREAM_COUNT + 4];
    size_t busy_count = 0;
    struct sv_fence *fence;
    DL_FOREACH(runtime->fences, fence) {
        size_t i = 0;
        while (i < busy_count && busy[i] != fence->stream)
            i++;
        if (i < busy_count)
            continue;
        *status_p = gpu->ops->event_test(gpu, fence->event);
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
