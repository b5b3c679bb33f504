/* A channel's latest calls as a Chrome trace. */
#include <errno.h>

#include "ps/channel/internal.h"

/* In the trace, this end is the process, and each of its mailboxes is a thread. */
static int thread_of(const struct sv_channel *channel, int slot, int rank)
{
    enum sv_role role = sv_peer_role(channel->peers[0].id);
    return slot * channel->peer_count +
           (int)(sv_channel_find_peer(channel, sv_peer(role, rank)) - channel->peers);
}

static bool add_name(json_t *events, json_int_t process, const char *kind, int thread, json_t *name)
{
    return json_array_append_new(events,
                                 json_pack("{ss ss sI si s{so}}", "ph", "M", "name", kind, "pid",
                                           process, "tid", thread, "args", "name", name)) == 0;
}

static bool add_names(const struct sv_channel *channel, json_t *events, json_int_t process)
{
    bool added = add_name(events, process, "process_name", 0,
                          json_sprintf(SV_PEER_FORMAT, SV_PEER_ARGS((sv_peer_id)process)));
    for (int i = 0; added && i < channel->depth * channel->peer_count; i++) {
        sv_peer_id peer = channel->peers[i % channel->peer_count].id;
        added = add_name(
            events, process, "thread_name", i,
            json_sprintf("slot %d, " SV_PEER_FORMAT, i / channel->peer_count, SV_PEER_ARGS(peer)));
    }
    return added;
}

/* A worker draws the server's stages in the middle of the round trip, having no common clock. */
static bool add_call(const struct sv_channel *channel, json_t *events, json_int_t process,
                     const struct sv_timing *timing)
{
    bool is_server = channel->is_server;
    uint64_t arrived_ns =
        is_server ? timing->arrived_ns : timing->started_ns + timing->network_ns / 2;
    uint64_t taken_ns = arrived_ns + timing->queue_ns, answered_ns = taken_ns + timing->server_ns;
    const struct {
        const char *name;
        uint64_t from_ns, to_ns;
        bool is_drawn;
    } stages[] = {
        { "stream", timing->called_ns, timing->started_ns,
          !is_server && timing->started_ns > timing->called_ns },
        { "request", timing->started_ns, arrived_ns, !is_server },
        { "queue", arrived_ns, taken_ns, true },
        { "server", taken_ns, answered_ns, true },
        { "answer", answered_ns, timing->returned_ns, !is_server },
    };
    int thread = thread_of(channel, timing->slot, is_server ? timing->worker : timing->server);
    for (size_t i = 0; i < SV_COUNT_OF(stages); i++) {
        if (!stages[i].is_drawn)
            continue;
        json_t *event =
            json_pack("{ss ss sI si sf sf s{sI si si si}}", "ph", "X", "name", stages[i].name,
                      "pid", process, "tid", thread, "ts", (double)stages[i].from_ns / 1000, "dur",
                      (double)sv_ns_between(stages[i].from_ns, stages[i].to_ns) / 1000, "args",
                      "call", (json_int_t)timing->call, "slot", timing->slot, "worker",
                      timing->worker, "server", timing->server);
        if (json_array_append_new(events, event) != 0)
            return false;
    }
    return true;
}

static int save_trace(struct sv_channel *channel, const char *path)
{
    if (path == NULL)
        return sv_fail(SV_EINVAL, "the path of the trace is NULL");
    if (channel->trace == NULL)
        return sv_fail(SV_EINVAL, "it keeps no trace; set trace_calls when you open it");
    struct sv_timing *calls;
    SV_TRY(sv_calloc(&calls, channel->trace_capacity));
    sv_runtime_lock(channel->runtime);
    uint64_t count = sv_min(channel->traced, channel->trace_capacity);
    for (uint64_t i = 0; i < count; i++)
        calls[i] = channel->trace[(channel->traced - count + i) % channel->trace_capacity];
    sv_runtime_unlock(channel->runtime);

    json_int_t process = channel->member->self;
    json_t *events = json_array();
    bool added = add_names(channel, events, process);
    for (uint64_t i = 0; added && i < count; i++)
        added = add_call(channel, events, process, &calls[i]);
    free(calls);
    json_auto_t *trace = json_pack("{so ss}", "traceEvents", events, "displayTimeUnit", "ns");
    if (!added || trace == NULL)
        return sv_fail_memory();
    if (json_dump_file(trace, path, JSON_COMPACT) != 0)
        return sv_fail_errno(errno, "cannot write the trace to %s", path);
    return SV_OK;
}

int sv_channel_save_trace(struct sv_channel *channel, const char *path)
{
    return sv_channel_describe(channel, SV_NO_SLOT, save_trace(channel, path));
}
