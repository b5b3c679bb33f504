/* The transport's GPU streams, and callbacks for work that finishes on any stream. */
#include <string.h>

#include "transport/internal.h"

/* A GPU cannot wake a sleeping thread cheaply, so the engine looks this often while one works. */
#define POLL_NS (50 * SV_NS_PER_US)

int sv_stream_get(struct sv_transport *transport, enum sv_stream_kind kind, void **stream_p)
{
    struct sv_gpu *gpu = transport->config.gpu;
    if (transport->streams[kind] == NULL) {
        int status = gpu->ops->stream_open(gpu, &transport->streams[kind]);
        if (status != SV_OK)
            return status;
    }
    *stream_p = transport->streams[kind];
    return SV_OK;
}

int sv_transport_stream(struct sv_transport *transport, void **stream_p)
{
    return sv_stream_get(transport, SV_STREAM_OWNER, stream_p);
}

int sv_transport_stream_aside(struct sv_transport *transport, void **stream_p)
{
    return sv_stream_get(transport, SV_STREAM_ASIDE, stream_p);
}

void sv_streams_drain(struct sv_transport *transport)
{
    /* A failure here reaches whoever waits for the work, through its fence. */
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++)
        if (transport->streams[kind] != NULL)
            transport->config.gpu->ops->stream_sync(transport->config.gpu,
                                                    transport->streams[kind]);
}

static void *take_spare_event(struct sv_transport *transport)
{
    void *event = NULL;
    if (sv_buffer_bytes(&transport->spare_events) > 0) {
        memcpy(&event, sv_buffer_data(&transport->spare_events), sizeof(event));
        sv_buffer_consume(&transport->spare_events, sizeof(event));
    }
    return event;
}

static void spare_event(struct sv_transport *transport, void *event)
{
    void **place = sv_buffer_grow(&transport->spare_events, sizeof(event));
    if (place != NULL)
        *place = event;
    else
        transport->config.gpu->ops->event_close(transport->config.gpu, event);
}

void sv_streams_close(struct sv_transport *transport)
{
    struct sv_gpu *gpu = transport->config.gpu;
    sv_streams_drain(transport);
    for (void *event; (event = take_spare_event(transport)) != NULL;)
        gpu->ops->event_close(gpu, event);
    sv_buffer_free(&transport->spare_events);
    for (int kind = 0; kind < SV_STREAM_COUNT; kind++) {
        if (transport->streams[kind] != NULL)
            gpu->ops->stream_close(gpu, transport->streams[kind]);
        transport->streams[kind] = NULL;
    }
}

int sv_fence_start(struct sv_transport *transport, struct sv_fence *fence, void *stream)
{
    struct sv_gpu *gpu = transport->config.gpu;
    fence->stream = stream;
    fence->event = take_spare_event(transport);
    int status = fence->event != NULL ? SV_OK : gpu->ops->event_open(gpu, &fence->event);
    if (status != SV_OK)
        return status;
    status = gpu->ops->event_record(gpu, fence->event, stream);
    if (status != SV_OK) {
        gpu->ops->event_close(gpu, fence->event);
        return status;
    }
    DL_APPEND(transport->fences, fence);
    sv_transport_note_launch(transport);
    sv_transport_wake_at(transport, sv_now_ns() + POLL_NS);
    return SV_OK;
}

void sv_fence_cancel(struct sv_transport *transport, struct sv_fence *fence)
{
    DL_DELETE(transport->fences, fence);
    spare_event(transport, fence->event);
}

/* Work on a stream finishes in order, so a fence behind a pending one is not asked. */
static struct sv_fence *first_finished(struct sv_transport *transport, int *status_p)
{
    struct sv_gpu *gpu = transport->config.gpu;
    void *busy[SV_STREAM_COUNT + 4];
    size_t busy_count = 0;
    struct sv_fence *fence;
    DL_FOREACH(transport->fences, fence) {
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

bool sv_fences_poll(struct sv_transport *transport)
{
    bool worked = false;
    int status;
    for (struct sv_fence *fence; (fence = first_finished(transport, &status)) != NULL;) {
        sv_fence_cancel(transport, fence);
        fence->done(fence, status);
        worked = true;
    }
    if (transport->fences != NULL)
        sv_transport_wake_at(transport, sv_now_ns() + POLL_NS);
    return worked;
}
