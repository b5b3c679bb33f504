/* Tagging the job's output.
 *
 * A line is held back until it is whole, so lines never mix. Two kinds go out unfinished: a huge
 * one, and a progress bar, which redraws itself with carriage returns. If another process writes
 * meanwhile, such a line is ended, and continues behind a new tag. */
#include "cli/launch/output.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/buffer.h"
#include "src/base/thread.h"
#include "src/base/util.h"

enum {
    CHUNK_BYTES = 65536,
    LONGEST_HELD_BYTES = 64 << 20,
};

struct destination {
    int fd, errnum;
    const struct stream *unfinished; /* whose line is open */
    size_t used;
    char buffer[CHUNK_BYTES];
};

struct stream {
    char tag[32];
    struct destination *destination;
    struct sv_buffer held;
};

struct sv_tagger {
    struct destination destinations[2];
    struct stream *streams; /* the first is the launcher's own; its end means that all is written */
    struct pollfd *pipes;
    size_t count;
    int say_fd;
    pthread_t thread;
    bool started;
};

static void flush(struct destination *to)
{
    for (size_t done = 0; done < to->used && to->errnum == 0;) {
        ssize_t written = write(to->fd, to->buffer + done, to->used - done);
        if (written >= 0) {
            done += (size_t)written;
        } else if (errno == EAGAIN || errno == EINTR) {
            poll(&(struct pollfd){ .fd = to->fd, .events = POLLOUT }, 1, -1);
        } else {
            to->errnum = errno;
            kill(getpid(), SIGPIPE);
        }
    }
    to->used = 0;
}

static void put(struct destination *to, const char *data, size_t bytes)
{
    while (bytes > 0) {
        size_t part = sv_min(bytes, sizeof(to->buffer) - to->used);
        memcpy(to->buffer + to->used, data, part);
        to->used += part;
        data += part;
        bytes -= part;
        if (to->used == sizeof(to->buffer))
            flush(to);
    }
}

/* Write what is held, and then data, which is not empty and has no newline before its end. */
static void emit(struct stream *stream, const char *data, size_t bytes)
{
    struct destination *to = stream->destination;
    if (to->unfinished != NULL && to->unfinished != stream)
        put(to, "\n", 1);
    if (to->unfinished != stream)
        put(to, stream->tag, strlen(stream->tag));
    put(to, sv_buffer_data(&stream->held), sv_buffer_bytes(&stream->held));
    put(to, data, bytes);
    sv_buffer_consume(&stream->held, sv_buffer_bytes(&stream->held));
    to->unfinished = data[bytes - 1] == '\n' ? NULL : stream;
}

static bool hold(struct stream *stream, const char *data, size_t bytes)
{
    return sv_buffer_bytes(&stream->held) + bytes <= LONGEST_HELD_BYTES &&
           sv_buffer_append(&stream->held, data, bytes) == SV_OK;
}

static void take(struct stream *stream, const char *data, size_t bytes)
{
    const char *end = data + bytes;
    for (const char *newline; (newline = memchr(data, '\n', (size_t)(end - data))) != NULL;) {
        emit(stream, data, (size_t)(newline + 1 - data));
        data = newline + 1;
    }
    size_t rest = (size_t)(end - data);
    bool redraws =
        rest > 0 && sv_buffer_bytes(&stream->held) == 0 && (data[0] == '\r' || end[-1] == '\r');
    if (rest > 0 && (redraws || !hold(stream, data, rest)))
        emit(stream, data, rest);
}

static void end_stream(struct sv_tagger *tagger, size_t index)
{
    struct stream *stream = &tagger->streams[index];
    if (sv_buffer_bytes(&stream->held) > 0 || stream->destination->unfinished == stream)
        emit(stream, "\n", 1);
    flush(stream->destination);
    if (tagger->pipes[index].fd >= 0)
        close(tagger->pipes[index].fd);
    tagger->pipes[index].fd = -1;
}

static void *copy(void *argument)
{
    struct sv_tagger *tagger = argument;
    char chunk[CHUNK_BYTES];
    while (poll(tagger->pipes, tagger->count, tagger->pipes[0].fd >= 0 ? -1 : 0) > 0) {
        /* The launcher's own line comes last, because it comments on the others. */
        for (size_t turn = 1; turn <= tagger->count; turn++) {
            size_t i = turn % tagger->count;
            if (tagger->pipes[i].revents == 0)
                continue;
            ssize_t bytes = read(tagger->pipes[i].fd, chunk, sizeof(chunk));
            if (bytes > 0)
                take(&tagger->streams[i], chunk, (size_t)bytes);
            /* A pipe that has no writer gives all it has at once, so its last line ends now. */
            if (bytes <= 0 || (bytes < CHUNK_BYTES && (tagger->pipes[i].revents & POLLHUP) != 0))
                end_stream(tagger, i);
            flush(tagger->streams[i].destination);
        }
    }
    return NULL;
}

int sv_tagger_add(struct sv_tagger *tagger, const char *tag, int destination, int *write_fd_p)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return sv_fail_errno(errno, "cannot make a pipe (each process needs two; see ulimit -n)");
    struct stream *stream = &tagger->streams[tagger->count];
    snprintf(stream->tag, sizeof(stream->tag), "%s", tag);
    stream->destination = &tagger->destinations[destination == STDERR_FILENO];
    tagger->pipes[tagger->count++] = (struct pollfd){ .fd = ends[0], .events = POLLIN };
    *write_fd_p = ends[1];
    return SV_OK;
}

static void tagger_free(struct sv_tagger *tagger)
{
    for (size_t i = 0; i < tagger->count; i++)
        sv_buffer_free(&tagger->streams[i].held);
    free(tagger->streams);
    free(tagger->pipes);
    free(tagger);
}

int sv_tagger_open(size_t capacity, struct sv_tagger **tagger_p)
{
    struct sv_tagger *tagger = calloc(1, sizeof(*tagger));
    if (tagger == NULL)
        return sv_fail_memory();
    tagger->destinations[0].fd = STDOUT_FILENO;
    tagger->destinations[1].fd = STDERR_FILENO;
    tagger->streams = calloc(capacity + 1, sizeof(*tagger->streams));
    tagger->pipes = calloc(capacity + 1, sizeof(*tagger->pipes));
    int rc = tagger->streams == NULL || tagger->pipes == NULL
                 ? sv_fail_memory()
                 : sv_tagger_add(tagger, "shardvan launch: ", STDERR_FILENO, &tagger->say_fd);
    if (rc != SV_OK) {
        tagger_free(tagger);
        return rc;
    }
    fcntl(tagger->say_fd, F_SETFL, O_NONBLOCK);
    *tagger_p = tagger;
    return SV_OK;
}

int sv_tagger_start(struct sv_tagger *tagger)
{
    int rc = sv_thread_start(&tagger->thread, "sv-output", copy, tagger);
    tagger->started = rc == SV_OK;
    return rc;
}

void sv_tagger_say(struct sv_tagger *tagger, const char *format, ...)
{
    char text[SV_ERROR_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    dprintf(tagger->say_fd, "%s\n", text);
}

int sv_tagger_close(struct sv_tagger *tagger)
{
    close(tagger->say_fd);
    if (tagger->started)
        pthread_join(tagger->thread, NULL);
    else
        copy(tagger);
    for (size_t i = 0; i < tagger->count; i++)
        end_stream(tagger, i);
    int stdout_errnum = tagger->destinations[0].errnum;
    int stderr_errnum = tagger->destinations[1].errnum;
    tagger_free(tagger);
    if (stdout_errnum != 0)
        return sv_fail_errno(stdout_errnum, "cannot write to standard output");
    if (stderr_errnum != 0)
        return sv_fail_errno(stderr_errnum, "cannot write to standard error");
    return SV_OK;
}
