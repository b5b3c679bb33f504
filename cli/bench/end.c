/* One end of the exchange benchmark's channel.
 *
 * Every end begins a round in a slot, and finishes it when that slot comes up again. A worker calls
 * and then waits; a server has nothing to begin, and then waits and answers. An end on streams puts
 * its whole part on the slot's stream, and then waits for that. */
#include "cli/bench/end.h"

#include <inttypes.h>
#include <shardvan/task.h>
#include <stdlib.h>

#include "cli/bench/payload.h"
#include "src/base/util.h"
#include "src/device/gpu.h"

enum {
    KEY = 1,
    SLOT_ALIGNMENT = 256,
    KERNEL_FLOATS = 64,
    TRACED_CALLS = 1000,
};

static char *payload(const struct sv_bench_payloads *payloads, int slot, int peer)
{
    return payloads->data + (uint64_t)slot * payloads->slot_stride +
           (uint64_t)peer * payloads->bytes;
}

static uint64_t seed_out(const struct sv_bench_end *end, uint64_t round, int peer)
{
    return end->serves ? sv_bench_seed(round, peer, end->rank)
                       : sv_bench_seed(round, end->rank, SV_EVERY);
}

static uint64_t seed_in(const struct sv_bench_end *end, uint64_t round, int peer)
{
    return end->serves ? sv_bench_seed(round, peer, SV_EVERY)
                       : sv_bench_seed(round, end->rank, peer);
}

static void note_wrong(struct sv_bench_end *end, uint64_t round, int peer, struct sv_error *what)
{
    sv_error_prefix(what, "%s %d, in the %s of %s %d in round %" PRIu64,
                    end->serves ? "server" : "worker", end->rank,
                    end->serves ? "request" : "answer", end->serves ? "worker" : "server", peer,
                    round);
    sv_error_keep(&end->wrong, what);
}

static int compare(struct sv_bench_end *end, int slot, uint64_t round, int peer)
{
    uint64_t right;
    int rc = sv_bench_compare_payload(&end->memory, seed_in(end, round, peer),
                                      payload(&end->in, slot, peer), end->in.bytes, &right);
    if (rc == SV_OK && right < end->in.bytes)
        note_wrong(end, round, peer,
                   sv_error_new(SV_EMISMATCH, "byte %" PRIu64 " is wrong", right));
    return rc;
}

static int write_payloads(struct sv_bench_end *end, int slot, uint64_t round, bool whole)
{
    int rc = SV_OK;
    for (int peer = 0; rc == SV_OK && peer < end->out.count; peer++) {
        uint64_t seed = seed_out(end, round, peer);
        char *data = payload(&end->out, slot, peer);
        if (whole)
            rc = sv_bench_write_payload(&end->memory, seed, data, end->out.bytes);
        else if (end->memory.gpu == NULL)
            sv_bench_stamp(seed, data, end->out.bytes);
    }
    return rc;
}

static int read_payloads(struct sv_bench_end *end, int slot, uint64_t round, bool whole)
{
    int rc = SV_OK;
    for (int peer = 0; rc == SV_OK && peer < end->in.count; peer++) {
        if (whole) {
            rc = compare(end, slot, round, peer);
        } else if (end->memory.gpu == NULL &&
                   !sv_bench_is_stamped(seed_in(end, round, peer), payload(&end->in, slot, peer),
                                        end->in.bytes)) {
            note_wrong(end, round, peer,
                       sv_error_new(SV_EMISMATCH, "the stamp in the first or last word is wrong"));
        }
    }
    return rc;
}

/* Stands for a layer's work: the thread is busy, and makes no call that could move data. */
static void compute(int us)
{
    uint64_t end_ns = sv_now_ns() + (uint64_t)us * SV_NS_PER_US;
    while (sv_now_ns() < end_ns)
        continue;
}

static int send_payloads(struct sv_bench_end *end, int slot, void *stream)
{
    if (end->options->compute_us > 0)
        compute(end->options->compute_us);
    size_t count = (size_t)end->out.count;
    const struct sv_parcel *parcels = &end->parcels[(size_t)slot * count];
    return end->serves
               ? sv_channel_answer(end->channel, slot, SV_EVERY, parcels, count, stream)
               : sv_channel_call(end->channel, slot, parcels, count, &end->places[slot], 1, stream);
}

static int run_kernel(struct sv_bench_end *end, void *stream)
{
    struct sv_operand in = { end->operands, 0, SV_FLOAT32 };
    struct sv_operand out = { (float *)end->operands + KERNEL_FLOATS, 0, SV_FLOAT32 };
    return end->memory.gpu->ops->reduce(end->memory.gpu, stream,
                                        &(struct sv_reduction){ .dtype = SV_FLOAT32,
                                                                .op = SV_OP_SUM,
                                                                .rows = 1,
                                                                .run = KERNEL_FLOATS,
                                                                .in_count = 1,
                                                                .out_count = 1,
                                                                .in = &in,
                                                                .out = &out });
}

static int put_on_stream(struct sv_bench_end *end, int slot)
{
    void *stream = end->streams[slot];
    int rc = end->serves ? sv_channel_wait_stream(end->channel, slot, stream) : SV_OK;
    if (rc == SV_OK && end->options->kernel)
        rc = run_kernel(end, stream);
    if (rc == SV_OK)
        rc = send_payloads(end, slot, stream);
    return rc == SV_OK && !end->serves ? sv_channel_wait_stream(end->channel, slot, stream) : rc;
}

static int begin_round(struct sv_bench_end *end, int slot, uint64_t round, bool whole)
{
    if (end->serves && !end->on_streams)
        return SV_OK;
    int rc = write_payloads(end, slot, round, whole);
    if (rc != SV_OK)
        return rc;
    if (!end->on_streams)
        return send_payloads(end, slot, SV_NO_STREAM);
    struct sv_gpu *gpu = end->memory.gpu;
    return end->graphs[slot] != NULL
               ? gpu->ops->graph_launch(gpu, end->graphs[slot], end->streams[slot])
               : put_on_stream(end, slot);
}

static int wait_for_peers(struct sv_bench_end *end, int slot)
{
    if (!end->on_streams)
        return sv_channel_wait(end->channel, slot, SV_WAIT_DEFAULT);
    int rc = end->memory.gpu->ops->stream_sync(end->memory.gpu, end->streams[slot]);
    return rc == SV_OK ? sv_channel_status(end->channel) : rc;
}

static int finish_round(struct sv_bench_end *end, int slot, uint64_t round, bool whole)
{
    int rc = wait_for_peers(end, slot);
    if (rc == SV_OK)
        rc = read_payloads(end, slot, round, whole);
    if (rc != SV_OK || !end->serves || end->on_streams)
        return rc;
    rc = write_payloads(end, slot, round, whole);
    return rc == SV_OK ? send_payloads(end, slot, SV_NO_STREAM) : rc;
}

/* One reading of the clock ends a round and starts the next in its slot. */
static int run_rounds(struct sv_bench_end *end, int rounds, bool whole, uint64_t *times_ns,
                      struct sv_timing *stages)
{
    int depth = end->options->depth, rc = SV_OK;
    uint64_t first = end->rounds;
    end->rounds += (uint64_t)rounds;
    for (int slot = 0; rc == SV_OK && slot < depth && slot < rounds; slot++) {
        if (times_ns != NULL)
            times_ns[slot] = sv_now_ns();
        rc = begin_round(end, slot, first + (uint64_t)slot, whole);
    }
    for (int i = 0, slot = 0; rc == SV_OK && i < rounds; i++) {
        int next = i + depth;
        rc = finish_round(end, slot, first + (uint64_t)i, whole);
        if (times_ns != NULL) {
            uint64_t now_ns = sv_now_ns();
            times_ns[i] = now_ns - times_ns[i];
            if (next < rounds)
                times_ns[next] = now_ns;
        }
        if (rc == SV_OK && stages != NULL) {
            stages[i].size = sizeof *stages;
            rc = sv_channel_timing(end->channel, slot, SV_EVERY, &stages[i]);
        }
        if (rc == SV_OK && next < rounds)
            rc = begin_round(end, slot, first + (uint64_t)next, whole);
        slot = slot + 1 < depth ? slot + 1 : 0;
    }
    return rc;
}

int sv_bench_end_run(struct sv_bench_end *end, int rounds, uint64_t *times_ns,
                     struct sv_timing *stages)
{
    return run_rounds(end, rounds, false, times_ns, stages);
}

int sv_bench_end_check(struct sv_bench_end *end)
{
    return run_rounds(end, end->options->depth, true, NULL, NULL);
}

static int allocate(struct sv_bench_end *end, uint64_t bytes, int count,
                    struct sv_bench_payloads *payloads)
{
    uint64_t stride = sv_round_up(sv_max(bytes * (uint64_t)count, 1), SLOT_ALIGNMENT);
    void *data = NULL;
    int rc = sv_bench_alloc(&end->memory, stride * (uint64_t)end->options->depth, &data);
    *payloads = (struct sv_bench_payloads){ data, bytes, stride, count };
    return rc;
}

/* A worker sends the same to every server, and a server something else to each worker. */
static int open_buffers(struct sv_bench_end *end, int peers)
{
    const struct sv_bench_options *options = end->options;
    uint64_t in_bytes = end->serves ? options->send_bytes : options->recv_bytes;
    uint64_t out_bytes = end->serves ? options->recv_bytes : options->send_bytes;
    int outs = end->serves ? peers : 1;
    int rc = allocate(end, in_bytes, peers, &end->in);
    if (rc == SV_OK)
        rc = allocate(end, out_bytes, outs, &end->out);
    if (rc != SV_OK)
        return rc;
    end->parcels = calloc((size_t)options->depth * (size_t)outs, sizeof *end->parcels);
    if (end->parcels == NULL)
        return sv_fail_memory();
    struct sv_parcel *parcel = end->parcels;
    for (int slot = 0; slot < options->depth; slot++) {
        end->places[slot] =
            (struct sv_place){ KEY, SV_EVERY, payload(&end->in, slot, 0), in_bytes };
        for (int peer = 0; peer < outs; peer++)
            *parcel++ = (struct sv_parcel){ .key = KEY,
                                            .peer = end->serves ? peer : SV_EVERY,
                                            .dtype = SV_UINT8,
                                            .axes = 1,
                                            .shape = { out_bytes },
                                            .data = payload(&end->out, slot, peer) };
    }
    return SV_OK;
}

int sv_bench_end_channel(const struct sv_bench_end *end, const char *name,
                         const struct sv_channel_opts *opts, struct sv_channel **channel_p)
{
    int rc = end->serves ? sv_server_channel_open(end->memory.server, name, opts, channel_p)
                         : sv_channel_open(end->memory.node, name, opts, channel_p);
    if (rc == SV_ETIMEDOUT || rc == SV_EMISMATCH)
        return sv_fail_with(sv_error_append(
            sv_error_caught(),
            "; every worker and server must run bench exchange with the same options"));
    return rc;
}

static int open_channel(struct sv_bench_end *end)
{
    const struct sv_bench_options *options = end->options;
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = options->depth;
    opts.request_bytes = options->send_bytes;
    opts.answer_bytes = options->recv_bytes;
    opts.memory = end->memory.kind;
    if (end->serves) {
        opts.places = end->places;
        opts.place_count = 1;
    } else if (options->trace != NULL && end->rank == 0) {
        opts.trace_calls = TRACED_CALLS;
    }
    return sv_bench_end_channel(end, "bench/rounds", &opts, &end->channel);
}

static int capture(struct sv_bench_end *end, int slot)
{
    struct sv_gpu *gpu = end->memory.gpu;
    int rc = gpu->ops->capture_begin(gpu, end->streams[slot]);
    if (rc != SV_OK)
        return rc;
    const struct sv_error *error = sv_error_of(put_on_stream(end, slot));
    rc = gpu->ops->capture_end(gpu, end->streams[slot], &end->graphs[slot]);
    return error != NULL ? sv_fail_with(error) : rc;
}

static int open_streams(struct sv_bench_end *end)
{
    struct sv_gpu *gpu = end->memory.gpu;
    int rc = end->options->kernel ? gpu->ops->load_kernels(gpu) : SV_OK;
    if (rc == SV_OK && end->options->kernel)
        rc = sv_bench_alloc(&end->memory, sizeof(float) * 2 * KERNEL_FLOATS, &end->operands);
    for (int slot = 0; rc == SV_OK && slot < end->options->depth; slot++) {
        rc = gpu->ops->stream_open(gpu, &end->streams[slot]);
        if (rc == SV_OK && end->options->graph)
            rc = capture(end, slot);
    }
    return rc;
}

int sv_bench_end_open(const struct sv_bench_options *options, struct sv_node *node,
                      struct sv_server *server, struct sv_bench_end *end)
{
    bool serves = server != NULL;
    *end = (struct sv_bench_end){
        .options = options,
        .serves = serves,
        .on_streams = serves ? options->kernel : options->on_gpu,
        .rank = serves ? sv_server_rank(server) : sv_node_rank(node),
    };
    int rc = sv_bench_memory_open(options, node, server, &end->memory);
    if (rc == SV_OK)
        rc = open_buffers(end, serves ? sv_server_workers(server) : sv_node_servers(node));
    if (rc == SV_OK)
        rc = open_channel(end);
    return rc == SV_OK && end->on_streams ? open_streams(end) : rc;
}

int sv_bench_end_close(struct sv_bench_end *end)
{
    struct sv_gpu *gpu = end->memory.gpu;
    int rc = sv_channel_close(end->channel);
    for (int slot = 0; slot < end->options->depth; slot++) {
        if (end->graphs[slot] != NULL)
            gpu->ops->graph_close(gpu, end->graphs[slot]);
        if (end->streams[slot] != NULL)
            gpu->ops->stream_close(gpu, end->streams[slot]);
    }
    sv_bench_free(&end->memory, end->operands);
    if (rc == SV_OK) { /* otherwise a peer may still use the buffers */
        sv_bench_free(&end->memory, end->out.data);
        sv_bench_free(&end->memory, end->in.data);
    }
    free(end->parcels);
    sv_error_free(end->wrong);
    sv_bench_memory_close(&end->memory);
    return rc;
}
