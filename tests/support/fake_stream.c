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
    struct work *prev, *next;
};

struct graph {
    struct work *works;
    bool sets_going;
};

struct stream {
    struct work *queue;
    struct graph *capture;
    bool going, closing;
    pthread_t thread; /* if it is going */
    struct stream *next;
};

struct event {
    struct stream *stream;
    uint64_t number;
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
    pthread_mutex_unlock(&mutex);
    pthread_cond_broadcast(&changed);
    if (closed->going)
        pthread_join(closed->thread, NULL);
    free(closed);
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
    not_capturing(stream, "capture_begin")->capture = must(calloc(1, sizeof(struct graph)));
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
    on->capture = NULL;
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_graph_launch(struct sv_gpu *gpu, void *graph, void *stream)
{
    (void)gpu;
    const struct graph *launched = graph;
    const struct work *work;
    DL_FOREACH(launched->works, work) {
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
    *(struct event *)event =
        (struct event){ not_capturing(stream_of(stream), "event_record"), last_number };
    pthread_mutex_unlock(&mutex);
    return SV_OK;
}

int fake_event_test(struct sv_gpu *gpu, void *event)
{
    (void)gpu;
    const struct event *recorded = event;
    fake_gpu_await_driver();
    pthread_mutex_lock(&mutex);
    bool done = recorded->stream == NULL || step(recorded->stream, recorded->number) == FINISHED;
    pthread_mutex_unlock(&mutex);
    return done ? SV_OK : SV_EAGAIN;
}
