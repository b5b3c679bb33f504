/* What a call may carry, and where it lands, in host memory. The argument names the van. */
#include "tests/channel/ends.h"

enum {
    SLICE_BYTES = 300,
    IN_KEY = 1,
    OUT_KEY = 2,
};

/* Of what a worker and a server send each other. Only worker 0 and server 0 fill their slices. */
static uint64_t length_between(int worker, int server)
{
    return SLICE_BYTES - 67 * (uint64_t)worker - 13 * (uint64_t)server;
}

static void assert_slice(const char *slice, uint64_t bytes, uint64_t seed)
{
    ck_assert_uint_eq(pattern_match(slice, bytes, seed), bytes);
    assert_poisoned(slice + bytes, SLICE_BYTES - bytes);
}

/* Slot 0 uses memory from sv_alloc, and slot 1 the stack. */
static void call_into_slices(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "slices", small_opts(2));
    char plain[3 * SLICE_BYTES], requests[2][SLICE_BYTES];
    void *buffers[2] = { NULL, plain };
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, sizeof(plain), &buffers[0]));
    for (int slot = 0; slot < 2; slot++) {
        char *answers = memset(buffers[slot], POISON, sizeof(plain));
        struct sv_parcel parcels[2];
        for (int server = 0; server < 2; server++) {
            uint64_t bytes = length_between(worker->rank, server);
            pattern_write(requests[server], bytes, bytes + (uint64_t)slot);
            parcels[server] = byte_parcel(IN_KEY, server, requests[server], bytes);
        }
        struct sv_place place = { OUT_KEY, SV_EVERY, answers, SLICE_BYTES };
        assert_ok(sv_channel_call(channel, slot, parcels, 2, &place, 1, NULL));
        memset(parcels, 0, sizeof(parcels)); /* the arrays were copied */
        memset(&place, 0, sizeof(place));
        assert_ok(sv_channel_wait(channel, slot, SV_WAIT_FOREVER));
        for (int server = 0; server < 2; server++) {
            uint64_t bytes = length_between(worker->rank, server);
            assert_slice(answers + server * SLICE_BYTES, bytes, bytes + (uint64_t)slot);
        }
        assert_poisoned(answers + 2 * SLICE_BYTES, SLICE_BYTES);
    }
    assert_ok(sv_channel_close(channel));
}

static void echo_from_slices(struct server *server)
{
    ck_assert_int_eq(sv_server_rank(server->server), server->rank);
    ck_assert_int_eq(sv_server_workers(server->server), 3);
    ck_assert_int_eq(sv_server_servers(server->server), 2);
    char plain[4 * SLICE_BYTES];
    struct sv_place places[2] = { { IN_KEY, SV_EVERY, NULL, SLICE_BYTES },
                                  { IN_KEY, SV_EVERY, plain, SLICE_BYTES } };
    assert_ok(sv_server_alloc(server->server, SV_MEMORY_HOST, sizeof(plain), &places[0].data));
    for (int slot = 0; slot < 2; slot++)
        memset(places[slot].data, POISON, sizeof(plain));
    struct sv_channel_opts opts = small_opts(2);
    opts.places = places;
    opts.place_count = 1;
    struct sv_channel *channel = server_channel(server, "slices", opts);
    for (int slot = 0; slot < 2; slot++) {
        assert_ok(sv_channel_wait(channel, slot, SV_WAIT_FOREVER));
        char *batch = places[slot].data;
        struct sv_parcel parcels[3];
        for (int worker = 0; worker < 3; worker++) {
            uint64_t bytes = length_between(worker, server->rank);
            assert_slice(batch + worker * SLICE_BYTES, bytes, bytes + (uint64_t)slot);
            parcels[worker] = byte_parcel(OUT_KEY, worker, batch + worker * SLICE_BYTES, bytes);
        }
        assert_poisoned(batch + 3 * SLICE_BYTES, SLICE_BYTES);
        assert_ok(sv_channel_answer(channel, slot, SV_EVERY, parcels, 3, NULL));
    }
    close_after_workers(channel);
}

START_TEST(batches_and_answers_land_in_slices_and_short_ones_leave_the_rest)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2, .serve = echo_from_slices },
            call_into_slices);
}
END_TEST

static struct sv_channel_opts widest_opts(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = SV_MAX_DEPTH;
    opts.request_bytes = opts.answer_bytes = SV_MAX_PARCELS;
    return opts;
}

/* The capacity counts the tensors' own bytes, however the channel aligns them. */
static void call_at_the_limits(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "wide", widest_opts());
    char out[SV_MAX_PARCELS], back[SV_MAX_PARCELS];
    struct sv_parcel parcels[SV_MAX_PARCELS];
    struct sv_place places[SV_MAX_PARCELS];
    pattern_write(out, sizeof(out), 1);
    for (int i = 0; i < SV_MAX_PARCELS; i++) {
        parcels[i] = (struct sv_parcel){ (uint64_t)i, SV_EVERY, SV_INT8, .data = &out[i] };
        places[SV_MAX_PARCELS - 1 - i] = (struct sv_place){ (uint64_t)i, 0, &back[i], 1 };
    }
    assert_ok(sv_channel_call(channel, SV_MAX_DEPTH - 1, parcels, SV_MAX_PARCELS, places,
                              SV_MAX_PARCELS, NULL));
    assert_ok(sv_channel_wait(channel, SV_MAX_DEPTH - 1, SV_WAIT_DEFAULT));
    ck_assert_mem_eq(back, out, sizeof(out));
    assert_ok(sv_channel_close(channel));

    channel = worker_channel(worker, "empty", (struct sv_channel_opts)SV_CHANNEL_OPTS_INIT);
    assert_ok(sv_channel_call(channel, 0, NULL, 0, NULL, 0, NULL));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    const struct sv_parcel *got;
    size_t count;
    assert_ok(sv_channel_received(channel, 0, 0, &got, &count));
    ck_assert_uint_eq(count, 1);
    ck_assert(got->key == OUT_KEY && got->axes == 2 && got->shape[0] == 0 && got->shape[1] == 7168);
    assert_ok(sv_channel_close(channel));
}

static void serve_at_the_limits(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "wide", widest_opts());
    const struct sv_parcel *got;
    size_t count;
    assert_ok(sv_channel_wait(channel, SV_MAX_DEPTH - 1, SV_WAIT_DEFAULT));
    assert_ok(sv_channel_received(channel, SV_MAX_DEPTH - 1, 0, &got, &count));
    assert_ok(sv_channel_answer(channel, SV_MAX_DEPTH - 1, 0, got, count, NULL));
    close_after_workers(channel);

    channel = server_channel(server, "empty", (struct sv_channel_opts)SV_CHANNEL_OPTS_INIT);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_ok(sv_channel_received(channel, 0, 0, &got, &count));
    ck_assert_uint_eq(count, 0);
    struct sv_parcel no_tokens = { OUT_KEY, SV_EVERY, SV_BFLOAT16, 2, { 0, 7168 }, NULL };
    assert_ok(sv_channel_answer(channel, 0, SV_EVERY, &no_tokens, 1, NULL));
    close_after_workers(channel);
}

START_TEST(the_most_slots_and_tensors_and_the_fewest_pass)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = serve_at_the_limits },
            call_at_the_limits);
}
END_TEST

static const char *const names[] = { "zero", "one", "two" };

/* Workers 0 and 2 with servers 1 and 2, which each end lists in an order of its own. */
static struct sv_channel_opts subset_opts(int rank)
{
    static const int workers[] = { 2, 0, 2 }, servers[] = { 2, 1, 2 };
    struct sv_channel_opts opts = small_opts(1);
    opts.workers = workers + rank / 2;
    opts.servers = servers + rank / 2;
    opts.worker_count = opts.server_count = 2;
    return opts;
}

static void call_a_subset(struct worker *worker)
{
    struct sv_channel_opts opts = subset_opts(worker->rank);
    struct sv_channel *channel;
    if (worker->rank == 1) {
        assert_fails(sv_channel_open(worker->node, "some", &opts, &channel), SV_EINVAL, "worker 1");
        return;
    }
    channel = worker_channel(worker, "some", opts);
    char answers[2][8];
    struct sv_place place = { WORD_KEY, SV_EVERY, answers, sizeof(answers[0]) };
    const char *name = names[worker->rank];
    struct sv_parcel parcel = byte_parcel(WORD_KEY, 0, name, strlen(name) + 1);
    assert_fails(sv_channel_call(channel, 0, &parcel, 1, &place, 1, NULL), SV_EINVAL, "server 0");
    parcel.peer = SV_EVERY;
    assert_ok(sv_channel_call(channel, 0, &parcel, 1, &place, 1, NULL));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    for (int server = 1; server <= 2; server++) {
        assert_got(channel, 0, server, names[server]);
        ck_assert_str_eq(answers[server - 1], names[server]);
    }
    assert_ok(sv_channel_close(channel));
}

static void serve_a_subset(struct server *server)
{
    if (server->rank == 0)
        return;
    char requests[2][8];
    struct sv_channel_opts opts = subset_opts(server->rank);
    opts.places = &(struct sv_place){ WORD_KEY, SV_EVERY, requests, sizeof(requests[0]) };
    opts.place_count = 1;
    struct sv_channel *channel = server_channel(server, "some", opts);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_fails(answer_with(channel, 0, 1, "no"), SV_EINVAL, "worker 1");
    for (int worker = 0; worker <= 2; worker += 2) {
        assert_got(channel, 0, worker, names[worker]);
        ck_assert_str_eq(requests[worker / 2], names[worker]);
        assert_ok(answer_with(channel, 0, worker, names[server->rank]));
    }
    close_after_workers(channel);
}

START_TEST(a_channel_of_some_members_names_them_by_their_ranks_in_the_job)
{
    job_run((struct job_plan){ .workers = 3, .servers = 3, .serve = serve_a_subset },
            call_a_subset);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("calls", batches_and_answers_land_in_slices_and_short_ones_leave_the_rest,
                     the_most_slots_and_tensors_and_the_fewest_pass,
                     a_channel_of_some_members_names_them_by_their_ranks_in_the_job);
}
