/* The program's entry, and its server: the store, and a channel that adds the server's rank.
 * Usage: chaos_member [FOLDER], where a worker has the folder to save to. With --probe it only
 * prints why it cannot open a GPU, if that is so. */
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "tests/chaos/chaos.h"

static atomic_bool ending;

void say(const char *word, const char *format, ...)
{
    char rest[2200];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(rest, sizeof(rest), format, arguments);
    va_end(arguments);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    dprintf(STDOUT_FILENO, "%lld.%09ld %s %s\n", (long long)now.tv_sec, now.tv_nsec, word, rest);
}

void wrong(const char *what, const char *detail)
{
    say("wrong", "%s: %s", what, detail);
    _exit(3);
}

struct sv_channel_opts chaos_channel(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = MESSAGE_FLOATS * sizeof(float);
    opts.spin_us = 50;
    return opts;
}

static int answer_batch(struct sv_server *server, struct sv_channel *channel)
{
    int status = sv_channel_wait(channel, 0, SV_WAIT_FOREVER);
    for (int worker = 0; worker < sv_server_workers(server) && status == SV_OK; worker++) {
        const struct sv_parcel *request;
        size_t count;
        status = sv_channel_received(channel, 0, worker, &request, &count);
        if (status != SV_OK)
            break;
        struct sv_parcel answer = *request;
        for (size_t i = 0; i < MESSAGE_FLOATS; i++)
            ((float *)answer.data)[i] += (float)sv_server_rank(server);
        status = sv_channel_answer(channel, 0, worker, &answer, 1, NULL);
    }
    return status;
}

static void *serve_channels(void *server)
{
    struct sv_channel_opts opts = chaos_channel();
    while (!ending) {
        struct sv_channel *channel = NULL;
        int status = sv_server_channel_open(server, "messages", &opts, &channel);
        while (status == SV_OK)
            status = answer_batch(server, channel);
        sv_channel_close(channel);
        usleep(2000);
    }
    return NULL;
}

static int serve(void)
{
    struct sv_server *server;
    pthread_t thread;
    if (sv_server_open(NULL, &server) != SV_OK) {
        say("refused", "%s", sv_last_error());
        return 1;
    }
    say("joined", "%s", "");
    if (pthread_create(&thread, NULL, serve_channels, server) != 0)
        wrong("pthread_create", "it failed");
    sv_server_wait(server);
    ending = true;
    pthread_join(thread, NULL);
    sv_server_close(server);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--probe") == 0)
        return chaos_gpu != NULL && chaos_gpu->probe() != SV_OK && puts(sv_last_error()) < 0;
    return argc > 1 ? chaos_work(argv[1]) : serve();
}
