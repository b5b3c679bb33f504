/* The stand-in GPU's queues of work: streams, graphs and events. */
#include "tests/support/fake_stream.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "src/base/error.h"
#include "src/base/thread.h"
#include "tests/support/fake_gpu.h"

enum {
    BLOCKED_SLEEP_US = 50,
};

struct work {
    bool (*run)(void *argument);
    void *argument;
    size_t bytes;
    uint64_t number; /* counts the work of all streams */
    /* In a graph, in place of the rest: what its launch does with an event. */
    struct event *awaited, *recorded;
    struct work *prev, *next;
};

/* The work of all the streams that have joined its capture, in the order of enqueuing. */
struct graph {
    uint64_t id;
    struct work *works;
    bool sets_going;
};

struct stream {
    struct work *queue;
    struct graph *capture;
    bool is_loose; /* it has captured work that no event has recorded */
    bool going, closing;
    pthread_t thread; /* if it is going */
    struct stream *next;
};

struct event {
    struct stream *stream;
    uint64_t number;
    uint64_t capture; /* the id of the one that it was recorded in, or 0 */
};

enum progress {
    FINISHED,
    ADVANCED,
    BLOCKED,
};

/* Like a driver, this is one per process. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct stream default_stream, *streams = &default_stream;
static struct stream *closed_streams; /* they stay, since events may point to them */
static uint64_t last_number;
static pthread_mutex_t driver_mutex = PTHREAD_MUTEX_INITIALIZER; /* taken before the other */

void fake_gpu_await_driver(void)
{
    pthread_mutex_lock(&driver_mutex);
    pthread_mutex_unlock(&driver_mutex);
}

void fake_gpu_abort(const char *format, ...)
{
    char text[200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof(text), format, arguments);
    va_end(arguments);
    fprintf(stderr, "the fake GPU of process %d: %s\n", getpid(), text);
    abort();
}

static struct stream *stream_of(void *stream)
{
    return stream != NULL ? stream : &default_stream;
}

static struct stream *not_capturing(struct stream *stream, const char *op)
{
    if (stream->capture != NULL)
        fake_gpu_abort("%s spoils a capture", op);
    return stream;
}

void fake_gpu_enqueue(void *stream, bool (*run)(void *argument), const void *argument, size_t bytes)
{
    fake_gpu_await_driver();
    struct stream *on = stream_of(stream);
    struct work *work = must(malloc(sizeof(*work)));
    *work = (struct work){ .run = run, .argument = must(malloc(bytes)), .bytes = bytes };
    memcpy(work->argument, argument, bytes);
    pthread_mutex_lock(&mutex);
    work->number = ++last_number;
    struct work **list = on->capture != NULL ? &on->capture->works : &on->queue;
    DL_APPEND(*list, work);
    on->is_loose = on->capture != NULL;
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
}

static void drop_first(struct work **list)
{
    struct work *work = *list;
    DL_DELETE(*list, work);
    free(work->argument);
    free(work);
}

/* Try the stream's next work, unless it came after `number`. The mutex is held. */
static enum progress step(struct stream *stream, uint64_t number)
{
    struct work *work = stream->queue;
    if (work == NULL || work->number > number)
        return FINISHED;
    if (!work->run(work->argument))
        return BLOCKED;
    drop_first(&stream->queue);
    return ADVANCED;
}

/* Let other threads in between two steps. */
static void pause_after(enum progress progress)
{
    pthread_mutex_unlock(&mutex);
    if (progress == BLOCKED)
        usleep(BLOCKED_SLEEP_US);
    pthread_mutex_lock(&mutex);
}

static void *keep_going(void *argument)
{
    struct stream *stream = argument;
    pthread_mutex_lock(&mutex);
    while (!stream->closing) {
        enum progress progress = step(stream, UINT64_MAX);
        if (progress == FINISHED)
            pthread_cond_wait(&changed, &mutex);
        else
            pause_after(progress);
    }
    pthread_mutex_unlock(&mutex);
    return NULL;
}

void fake_stream_set_going(void *stream)
{
    struct stream *on = stream_of(stream);
    pthread_mutex_lock(&mutex);
    if (on->capture != NULL) {
        on->capture->sets_going = true;
    } else if (!on->going) {
        on->going = true;
        if (sv_thread_start(&on->thread, "fake-stream", keep_going, on) != SV_OK)
            fake_gpu_abort("%s", sv_last_error());
    }
    pthread_mutex_unlock(&mutex);
}

int fake_stream_open(struct sv_gpu *gpu, void **stream_p)
{
    (void)gpu;
    fake_gpu_await_driver();
    struct stream *stream = must(calloc(1, sizeof(*stream)));
    pthread_mutex_lock(&mutex);
    LL_PREPEND(streams, stream);
    pthread_mutex_unlock(&mutex);
    *stream_p = stream;
    return SV_OK;
}

/* Finish the work that one stream has now, or with NULL that of all. Unless op is NULL, it
 * would spoil a capture. */
static void finish(const struct stream *only, const char *op)
{
    pthread_mutex_lock(&mutex);
    const uint64_t number = last_number;
    for (;;) {
        enum progress all = FINISHED;
        struct stream *stream;
        LL_FOREACH(streams, stream) {
            if (only != NULL && stream != only)
                continue;
            enum progress one = step(op != NULL ? not_capturing(stream, op) : stream, number);
            if (one == ADVANCED || all == FINISHED)
                all = one;
        }
        if (all == FINISHED)
            break;
        pause_after(all);
    }
    pthread_mutex_unlock(&mutex);
}

int fake_stream_sync(struct sv_gpu *gpu, void *stream)
{
    (void)gpu;
    finish(stream_of(stream), "stream_sync");
    return SV_OK;
}

int fake_sync(struct sv_gpu *gpu)
{
    (void)gpu;
    finish(NULL, "sync");
    return SV_OK;
}

void fake_gpu_stall(void)
{
    pthread_mutex_lock(&driver_mutex);
    finish(NULL, NULL);
    pthread_mutex_unlock(&driver_mutex);
}

void fake_stream_close(struct sv_gpu *gpu, void *stream)
{
    (void)gpu;
    struct stream *closed = stream;
    if (closed == NULL)
        return;
    finish(closed, "stream_close");
    pthread_mutex_lock(&mutex);
    closed->closing = true;
    LL_DELETE(streams, closed);
    LL_PREPEND(closed_streams, closed);
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
    if (closed->going)
        pthread_join(closed->thread, NULL);
}

int fake_stream_captures(struct sv_gpu *gpu, void *stream, bool *captures_p)
{
    (void)gpu;
    *captures_p = stream_of(stream)->capture != NULL;
    return SV_OK;
}

int fake_capture_begin(struct sv_gpu *gpu, void *stream)
{
    (void)gpu;
    if (stream == NULL)
        return sv_fail(SV_EDEVICE, "the default stream cannot be captured");
    pthread_mutex_lock(&mutex);
    struct graph *graph = must(calloc(1, sizeof(*graph)));
    graph->id = ++last_number;
    not_capturing(stream, "capture_begin")->capture = graph;
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_capture_end(struct sv_gpu *gpu, void *stream, void **graph_p)
{
    (void)gpu;
    struct stream *on = stream_of(stream);
    if (on->capture == NULL)
        return sv_fail(SV_EDEVICE, "the stream is not being captured");
    pthread_mutex_lock(&mutex);
    *graph_p = on->capture;
    struct stream *joined;
    LL_FOREACH(streams, joined) {
        if (joined->capture == *graph_p && joined != on && joined->is_loose)
            fake_gpu_abort("a capture ends with work of another stream that it has not joined");
        if (joined->capture == *graph_p)
            joined->capture = NULL;
    }
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_graph_launch(struct sv_gpu *gpu, void *graph, void *stream)
{
    const struct graph *launched = graph;
    const struct work *work;
    DL_FOREACH(launched->works, work) {
        if (work->awaited != NULL)
            fake_stream_wait_event(gpu, stream, work->awaited);
        else if (work->recorded != NULL)
            fake_event_record(gpu, work->recorded, stream);
        else
            fake_gpu_enqueue(stream, work->run, work->argument, work->bytes);
    }
    if (launched->sets_going)
        fake_stream_set_going(stream);
    return SV_OK;
}

void fake_graph_close(struct sv_gpu *gpu, void *graph)
{
    (void)gpu;
    struct graph *closed = graph;
    while (closed != NULL && closed->works != NULL)
        drop_first(&closed->works);
    free(closed);
}

static struct graph *capture_of(void *stream)
{
    if (stream_of(stream)->capture == NULL)
        fake_gpu_abort("the stream is not being captured");
    return stream_of(stream)->capture;
}

int fake_capture_id(struct sv_gpu *gpu, void *stream, uint64_t *id_p)
{
    (void)gpu;
    *id_p = capture_of(stream)->id;
    return SV_OK;
}

static int capture_event(void *stream, struct event *awaited, struct event *recorded)
{
    struct work *work = must(malloc(sizeof(*work)));
    *work = (struct work){ .awaited = awaited, .recorded = recorded };
    pthread_mutex_lock(&mutex);
    DL_APPEND(capture_of(stream)->works, work);
    stream_of(stream)->is_loose = true;
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_capture_wait(struct sv_gpu *gpu, void *stream, void *event)
{
    (void)gpu;
    return capture_event(stream, event, NULL);
}

int fake_capture_record(struct sv_gpu *gpu, void *event, void *stream, void **node_p)
{
    (void)gpu, (void)node_p;
    return capture_event(stream, NULL, event);
}

/* The mutex is held. */
static bool is_reached(void *argument)
{
    const struct event *recorded = argument;
    if (recorded->capture != 0)
        fake_gpu_abort("an event that was captured is used outside its capture");
    return recorded->stream == NULL || step(recorded->stream, recorded->number) == FINISHED;
}

int fake_stream_wait_event(struct sv_gpu *gpu, void *stream, void *event)
{
    (void)gpu;
    struct stream *on = stream_of(stream);
    pthread_mutex_lock(&mutex);
    struct event recorded = *(struct event *)event;
    struct graph *capture = recorded.capture != 0 ? recorded.stream->capture : NULL;
    if ((capture != NULL ? capture->id : 0) != recorded.capture ||
        (on->capture != NULL && on->capture != capture))
        fake_gpu_abort("a stream waits for an event across the edge of a capture");
    on->capture = capture;
    pthread_mutex_unlock(&mutex);
    if (capture == NULL)
        fake_gpu_enqueue(stream, is_reached, &recorded, sizeof(recorded));
    return SV_OK;
}

int fake_event_open(struct sv_gpu *gpu, void **event_p)
{
    (void)gpu;
    fake_gpu_await_driver();
    *event_p = must(calloc(1, sizeof(struct event)));
    return SV_OK;
}

void fake_event_close(struct sv_gpu *gpu, void *event)
{
    (void)gpu;
    free(event);
}

int fake_event_record(struct sv_gpu *gpu, void *event, void *stream)
{
    (void)gpu;
    fake_gpu_await_driver();
    pthread_mutex_lock(&mutex);
    struct stream *on = stream_of(stream);
    *(struct event *)event =
        (struct event){ on, last_number, on->capture != NULL ? on->capture->id : 0 };
    on->is_loose = false;
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_event_test(struct sv_gpu *gpu, void *event)
{
    (void)gpu;
    fake_gpu_await_driver();
    pthread_mutex_lock(&mutex);
    bool done = is_reached(event);
    pthread_mutex_unlock(&mutex);
    return done ? SV_OK : SV_EAGAIN;
}
