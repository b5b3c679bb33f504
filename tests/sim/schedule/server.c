/* A server's process: the store, and a channel whose answer is the request plus the server's rank.
 */
#include <pthread.h>

#include "tests/sim/schedule/schedule.h"

#define REOPEN_NS (20 * SV_NS_PER_MS)

struct server {
    struct sv_server *server;
    bool is_ending;
};

struct sv_channel_opts channel_opts(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = CHANNEL_DEPTH;
    opts.request_bytes = opts.answer_bytes = CHANNEL_FLOATS * sizeof(float);
    opts.spin_us = 50;
    return opts;
}

static int is_ending(void *server)
{
    return ((const struct server *)server)->is_ending;
}

static int answer_batch(struct sv_server *server, struct sv_channel *channel, int slot)
{
    int status = sv_channel_wait(channel, slot, SV_WAIT_DEFAULT);
    for (int worker = 0; worker < job.workers && status == SV_OK; worker++) {
        const struct sv_parcel *request;
        size_t count;
        status = sv_channel_received(channel, slot, worker, &request, &count);
        if (status != SV_OK)
            break;
        struct sv_parcel answer = *request;
        for (uint64_t i = 0; i < answer.shape[0]; i++)
            ((float *)answer.data)[i] += (float)sv_server_rank(server);
        status = sv_channel_answer(channel, slot, worker, &answer, 1, NULL);
    }
    return status;
}

static void *serve_channels(void *argument)
{
    const struct server *server = argument;
    struct sv_channel_opts opts = channel_opts();
    sv_set_interrupt(is_ending, argument);
    while (!server->is_ending) {
        struct sv_channel *channel = NULL;
        int status = sv_server_channel_open(server->server, "calls", &opts, &channel);
        for (int slot = 0; status == SV_OK; slot = (slot + 1) % CHANNEL_DEPTH)
            status = answer_batch(server->server, channel, slot);
        sim_note("ends its channel with %s: %s", sv_status_name(status), sv_last_error());
        sv_channel_close(channel);
        sim_sleep(sim_random(REOPEN_NS));
    }
    return NULL;
}

bool server_run(int rank)
{
    struct server server = { 0 };
    struct sv_node_opts opts = member_opts(rank);
    pthread_t thread = 0;
    opts.timeout_ms /= 3; /* one that is cut off waits so long for workers, who await its restart */
    job.server_starts++;
    if (vet_joining(sv_server_open(&opts, &server.server)) != SV_OK)
        return false;
    sim_note("has joined");
    if (job.has_channel)
        pthread_create(&thread, NULL, serve_channels, &server);
    int status = vet(sv_server_wait(server.server), "serving");
    server.is_ending = true;
    if (job.has_channel)
        pthread_join(thread, NULL);
    sv_server_close(server.server);
    return status == SV_OK && job.has_finished;
}
