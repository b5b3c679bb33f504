/* Wrong arguments get a message that names the cause, and leave the channel usable. The argument
 * names the van. */
#include "tests/channel/ends.h"

static char bytes[2 * SMALL_REQUEST_BYTES];

static void open_badly(struct worker *worker)
{
    struct sv_channel *channel = NULL;
    const struct sv_channel_opts good = small_opts(1);
    struct sv_channel_opts opts = good;
#define REFUSED(field, value, status, words)                                                       \
    opts.field = value;                                                                            \
    assert_fails(sv_channel_open(worker->node, "x", &opts, &channel), status, words);              \
    opts = good
    REFUSED(size, 0, SV_EINVAL, "SV_CHANNEL_OPTS_INIT");
    REFUSED(depth, -1, SV_EINVAL, "depth");
    REFUSED(depth, SV_MAX_DEPTH + 1, SV_EINVAL, "256");
    REFUSED(request_bytes, UINT64_MAX, SV_EINVAL, "the limit is");
    REFUSED(answer_bytes, UINT64_MAX - 300, SV_EINVAL, "the limit is");
    REFUSED(trace_calls, SIZE_MAX, SV_EINVAL, "trace_calls");
    REFUSED(worker_count, 1, SV_EINVAL, "worker_count is 1");
    REFUSED(memory, (enum sv_memory)9, SV_EINVAL, "memory");
    REFUSED(memory, SV_MEMORY_GPU, SV_ENODEV, "SHARDVAN_GPU");
    opts.worker_count = 2;
    REFUSED(workers, ((const int[]){ 0, 0 }), SV_EINVAL, "twice");
    opts.server_count = 1;
    REFUSED(servers, &(int){ 1 }, SV_EINVAL, "rank 1");
    opts.place_count = 1;
    REFUSED(places, (&(struct sv_place){ 1, 0, bytes, 8 }), SV_EINVAL, "places");
#undef REFUSED
    assert_fails(sv_channel_open(worker->node, NULL, &good, &channel), SV_EINVAL, "name");
    ck_assert_ptr_null(channel);
    assert_ok(sv_channel_close(NULL));

    channel = worker_channel(worker, "x", good);
    struct sv_channel *twin;
    assert_fails(sv_channel_open(worker->node, "x", &good, &twin), SV_EINVAL, "open already");
    ping(channel, 0);
    assert_ok(sv_channel_close(channel));
}

static void open_with_bad_places(struct server *server)
{
    struct sv_channel *channel = NULL;
    struct sv_channel_opts opts = small_opts(1);
    opts.place_count = 2;
    assert_fails(sv_server_channel_open(server->server, "x", &opts, &channel), SV_EINVAL,
                 "place_count");
    void *eight_bytes;
    assert_ok(sv_server_alloc(server->server, SV_MEMORY_HOST, 8, &eight_bytes));
    const struct sv_place good = { 2, 0, bytes + 100, 100 };
    struct sv_place places[] = { { 1, SV_EVERY, bytes, 100 }, good };
    opts.places = places;
#define REFUSED(field, value, words)                                                               \
    places[1].field = value;                                                                       \
    assert_fails(sv_server_channel_open(server->server, "x", &opts, &channel), SV_EINVAL, words);  \
    places[1] = good
    REFUSED(key, 1, "key 1");
    REFUSED(peer, 1, "worker 1");
    REFUSED(data, NULL, "NULL");
    REFUSED(data, eight_bytes, "only 8");
#undef REFUSED
    ck_assert_ptr_null(channel);
    assert_ok(sv_server_free(server->server, eight_bytes));
    channel = server_channel(server, "x", opts);
    pong(channel, 0);
    close_after_workers(channel);
}

START_TEST(wrong_options_are_refused)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = open_with_bad_places },
            open_badly);
}
END_TEST

static void assert_both_definitions(int status)
{
    assert_fails(status, SV_EMISMATCH, "1000");
    assert_error_says("4321");
}

static void disagree(struct worker *worker)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    opts.request_bytes = 4321;
    assert_both_definitions(sv_channel_open(worker->node, "x", &opts, &channel));
    assert_error_says("server 0");
    opts = small_opts(2);
    assert_fails(sv_channel_open(worker->node, "y", &opts, &channel), SV_EMISMATCH, "depth 2");
    channel = worker_channel(worker, "x", small_opts(1));
    ping(channel, 0);
    assert_ok(sv_channel_close(channel));
}

static void serve_in_disagreement(struct server *server)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    assert_both_definitions(sv_server_channel_open(server->server, "x", &opts, &channel));
    assert_error_says("worker 0");
    assert_fails(sv_server_channel_open(server->server, "y", &opts, &channel), SV_EMISMATCH,
                 "depth 2");
    channel = server_channel(server, "x", opts);
    pong(channel, 0);
    close_after_workers(channel);
}

START_TEST(ends_that_disagree_see_both_definitions_and_can_try_again)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = serve_in_disagreement },
            disagree);
}
END_TEST

/* What is wrong in a request is wrong in an answer. send has the parcels go to peer 0 and 1. */
static void send_bad_parcels(struct sv_channel *channel, uint64_t capacity,
                             int (*send)(struct sv_channel *, const struct sv_parcel *, size_t))
{
    const struct sv_parcel good = byte_parcel(2, 1, bytes, 8);
    struct sv_parcel parcels[SV_MAX_PARCELS + 1] = { byte_parcel(1, SV_EVERY, bytes, 100), good };
#define REFUSED(field, value, words)                                                               \
    parcels[1].field = value;                                                                      \
    assert_fails(send(channel, parcels, 2), SV_EINVAL, words);                                     \
    parcels[1] = good
    REFUSED(shape[0], capacity + 1, "capacity");
    REFUSED(shape[0], capacity - 99, "capacity");
    REFUSED(shape[0], UINT64_MAX - 50, "overflows");
    REFUSED(key, 1, "twice");
    REFUSED(peer, 2, "2 is not in the channel");
    REFUSED(peer, -2, "-2 is not in the channel");
    REFUSED(dtype, (enum sv_dtype)99, "99 is not a dtype");
    REFUSED(axes, SV_MAX_AXES + 1, "axes");
    REFUSED(axes, -1, "axes");
    REFUSED(data, NULL, "NULL");
    parcels[1].dtype = SV_INT64;
    REFUSED(shape[0], UINT64_C(1) << 61, "overflows");
    parcels[1].axes = 2;
    parcels[1].shape[0] = UINT64_C(1) << 32;
    REFUSED(shape[1], UINT64_C(1) << 32, "overflows");
#undef REFUSED
    assert_fails(send(channel, NULL, 1), SV_EINVAL, "NULL");
    for (int i = 0; i <= SV_MAX_PARCELS; i++)
        parcels[i] = byte_parcel((uint64_t)i, 1, bytes, 1);
    assert_fails(send(channel, parcels, SV_MAX_PARCELS + 1), SV_EINVAL, "64");
}

static void look_badly(struct sv_channel *channel)
{
    const struct sv_parcel *got;
    size_t count;
    struct sv_timing timing = { .size = sizeof(timing) };
    for (int slot = -1; slot <= 2; slot += 3) {
        assert_fails(sv_channel_wait(channel, slot, 1), SV_EINVAL, "no such slot");
        assert_fails(sv_channel_received(channel, slot, 0, &got, &count), SV_EINVAL,
                     "no such slot");
        assert_fails(sv_channel_timing(channel, slot, 0, &timing), SV_EINVAL, "no such slot");
    }
    assert_fails(sv_channel_received(channel, 0, 2, &got, &count), SV_EINVAL, "2 is not in");
    assert_fails(sv_channel_received(channel, 0, SV_EVERY, &got, &count), SV_EINVAL, "one peer");
    assert_fails(sv_channel_received(channel, 1, 0, &got, &count), SV_EINVAL, "waited for");
    assert_fails(sv_channel_timing(channel, 0, 2, &timing), SV_EINVAL, "2 is not in");
    assert_fails(sv_channel_timing(channel, 1, 0, &timing), SV_EINVAL, "no call");
    assert_fails(sv_channel_wait_stream(channel, 0, NULL), SV_EINVAL, "GPU");
    assert_ok(sv_channel_status(channel));
}

static int send_request(struct sv_channel *channel, const struct sv_parcel *parcels, size_t count)
{
    return sv_channel_call(channel, 0, parcels, count, NULL, 0, NULL);
}

static void call_with_bad_places(struct sv_channel *channel, void *eight_bytes)
{
    const struct sv_place good = { 2, 1, bytes + 200, 100 };
    struct sv_place places[SV_MAX_PARCELS + 1] = { { 1, SV_EVERY, bytes, 100 }, good };
#define REFUSED(field, value, words)                                                               \
    places[1].field = value;                                                                       \
    assert_fails(sv_channel_call(channel, 0, NULL, 0, places, 2, NULL), SV_EINVAL, words);         \
    places[1] = good
    REFUSED(key, 1, "key 1");
    REFUSED(peer, 2, "server 2");
    REFUSED(data, NULL, "NULL");
    REFUSED(data, eight_bytes, "only 8");
    places[1].peer = SV_EVERY;
    REFUSED(bytes, UINT64_C(1) << 63, "the limit is");
#undef REFUSED
    assert_fails(sv_channel_call(channel, 0, NULL, 0, NULL, 1, NULL), SV_EINVAL, "NULL");
    for (int i = 0; i <= SV_MAX_PARCELS; i++)
        places[i] = (struct sv_place){ (uint64_t)i, 1, &bytes[i], 1 };
    assert_fails(sv_channel_call(channel, 0, NULL, 0, places, SV_MAX_PARCELS + 1, NULL), SV_EINVAL,
                 "64");
}

static void call_badly(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(2));
    send_bad_parcels(channel, SMALL_REQUEST_BYTES, send_request);
    void *eight_bytes;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, 8, &eight_bytes));
    call_with_bad_places(channel, eight_bytes);
    struct sv_parcel parcel = byte_parcel(1, SV_EVERY, eight_bytes, 9);
    assert_fails(send_request(channel, &parcel, 1), SV_EINVAL, "only 8");
    parcel = byte_parcel(3, SV_EVERY, bytes, 11);
    assert_fails(send_request(channel, &parcel, 1), SV_EINVAL, "server 1");
    assert_error_says("place of 10");
    assert_ok(sv_free(worker->node, eight_bytes));

    assert_fails(call_with(channel, -1, "no"), SV_EINVAL, "slot -1");
    assert_fails(call_with(channel, 2, "no"), SV_EINVAL, "slot 2");
    assert_fails(answer_with(channel, 0, 0, "no"), SV_EINVAL, "cannot answer");
    int slot, peer;
    assert_fails(sv_channel_wait_any(channel, 1, &slot, &peer), SV_EINVAL, "server");
    assert_fails(sv_channel_wait(channel, 0, 1), SV_EINVAL, "no call");
    for (int i = 0; i < 2; i++) {
        ping(channel, i);
        look_badly(channel);
    }
    assert_ok(sv_channel_close(channel));
}

static int send_answer(struct sv_channel *channel, const struct sv_parcel *parcels, size_t count)
{
    return sv_channel_answer(channel, 0, SV_EVERY, parcels, count, NULL);
}

/* Had any refused call sent something, the first request would not be a ping. */
static void answer_badly(struct server *server)
{
    char small_places[2][2][10];
    struct sv_channel_opts opts = small_opts(2);
    opts.places = (const struct sv_place[]){ { 3, SV_EVERY, small_places[0], 10 },
                                             { 3, SV_EVERY, small_places[1], 10 } };
    opts.place_count = (size_t)server->rank;
    struct sv_channel *channel = server_channel(server, "x", opts);
    assert_fails(call_with(channel, 0, "no"), SV_EINVAL, "cannot call");
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    for (int worker = 0; worker < 2; worker++)
        assert_got(channel, 0, worker, "ping");
    assert_fails(sv_channel_wait(channel, 0, 1), SV_EINVAL, "yet to be answered");
    send_bad_parcels(channel, SMALL_ANSWER_BYTES, send_answer);
    assert_fails(answer_with(channel, 2, 0, "no"), SV_EINVAL, "slot 2");
    assert_fails(answer_with(channel, 0, 2, "no"), SV_EINVAL, "worker 2");
    assert_fails(answer_with(channel, 1, 0, "to nobody"), SV_EINVAL, "request");
    assert_fails(answer_with(channel, 1, SV_EVERY, "to nobody"), SV_EINVAL, "request");
    struct sv_parcel for_another = byte_parcel(WORD_KEY, 1, "no", 3);
    assert_fails(sv_channel_answer(channel, 0, 0, &for_another, 1, NULL), SV_EINVAL, "worker 1");

    assert_ok(answer_with(channel, 0, 1, "pong"));
    assert_fails(answer_with(channel, 0, 1, "twice"), SV_EINVAL, "worker 1");
    assert_ok(answer_with(channel, 0, 0, "pong"));
    assert_fails(answer_with(channel, 0, SV_EVERY, "twice"), SV_EINVAL, "request");
    look_badly(channel);
    pong(channel, 1);
    close_after_workers(channel);
}

START_TEST(wrong_calls_and_answers_send_nothing)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = answer_badly }, call_badly);
}
END_TEST

/* Worker 1 has the smaller place, so an answer to all is refused after worker 0's has passed. */
static void call_with_a_small_place(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    char answer[64];
    memset(answer, POISON, sizeof(answer));
    struct sv_place place = { WORD_KEY, 0, answer, worker->rank == 0 ? sizeof(answer) : 5 };
    assert_ok(sv_channel_call(channel, 0, NULL, 0, &place, 1, NULL));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_got(channel, 0, 0, "fits");
    assert_poisoned(answer + 5, sizeof(answer) - 5);
    assert_ok(sv_channel_close(channel));
}

static void answer_with_misfits(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_fails(answer_with(channel, 0, SV_EVERY, "too long"), SV_EINVAL, "worker 1");
    assert_error_says("9 bytes");
    assert_error_says("place of 5");
    struct sv_parcel other = byte_parcel(WORD_KEY + 1, SV_EVERY, "no", 3);
    assert_fails(send_answer(channel, &other, 1), SV_EINVAL, "key 7");
    assert_fails(sv_channel_answer(channel, 0, 0, NULL, 0, NULL), SV_EINVAL, "key 7");
    assert_ok(answer_with(channel, 0, SV_EVERY, "fits"));
    close_after_workers(channel);
}

START_TEST(an_answer_that_does_not_fit_its_places_can_be_given_again)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .serve = answer_with_misfits },
            call_with_a_small_place);
}
END_TEST

/* Key 1 has places at both ends, and the word has none. */
static void call_in_place(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    char words[2][5] = { "zero", "one" };
    const struct sv_place place = { 1, SV_EVERY, words, sizeof(words[0]) };
    struct sv_parcel parcels[] = { byte_parcel(1, SV_EVERY, words[0], sizeof(words[0])),
                                   byte_parcel(1, 1, words[1], sizeof(words[1])),
                                   byte_parcel(WORD_KEY, SV_EVERY, "ping", 5) };
    assert_fails(sv_channel_call(channel, 0, parcels, 1, &place, 1, NULL), SV_EINVAL,
                 "server 0 writes");
    parcels[0].peer = 0;
    assert_ok(sv_channel_call(channel, 0, parcels, 3, &place, 1, NULL));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    ck_assert_str_eq(words[0], "Zero");
    ck_assert_str_eq(words[1], "One");
    assert_ok(sv_channel_close(channel));
}

static void answer_in_place(struct server *server)
{
    char words[2][5];
    struct sv_channel_opts opts = small_opts(1);
    opts.places = &(struct sv_place){ 1, SV_EVERY, words, sizeof(words[0]) };
    opts.place_count = 1;
    struct sv_channel *channel = server_channel(server, "x", opts);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    const struct sv_parcel *got;
    size_t count;
    assert_ok(sv_channel_received(channel, 0, 1, &got, &count));
    ck_assert_uint_eq(count, 2);
    for (size_t i = 0; i < count; i++) {
        struct sv_parcel echo = byte_parcel(1, SV_EVERY, got[i].data, got[i].shape[0]);
        assert_fails(send_answer(channel, &echo, 1), SV_EINVAL, "worker 1 writes");
        echo.peer = 0;
        assert_fails(send_answer(channel, &echo, 1), SV_EINVAL, "worker 1 writes");
        assert_fails(sv_channel_answer(channel, 0, 0, &echo, 1, NULL), SV_EINVAL,
                     "worker 1 writes");
    }
    struct sv_parcel parcels[2];
    for (int worker = 0; worker < 2; worker++) {
        words[worker][0] += 'A' - 'a';
        parcels[worker] = byte_parcel(1, worker, words[worker], sizeof(words[0]));
    }
    assert_ok(send_answer(channel, parcels, 2));
    close_after_workers(channel);
}

START_TEST(a_tensor_goes_from_where_a_peer_writes_to_that_peer_and_to_no_other)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = answer_in_place },
            call_in_place);
}
END_TEST

static void free_too_soon(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    void *request, *answer;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, 8, &request));
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, 8, &answer));
    struct sv_parcel parcel = byte_parcel(WORD_KEY, 0, memcpy(request, "ping", 5), 5);
    struct sv_place place = { WORD_KEY, 0, answer, 8 };
    assert_ok(sv_channel_call(channel, 0, &parcel, 1, &place, 1, NULL));
    assert_fails(sv_free(worker->node, answer), SV_EINVAL, "use");
    job_meet(worker, 2);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    ck_assert_str_eq(answer, "pong");
    assert_ok(sv_free(worker->node, request));
    assert_ok(sv_free(worker->node, answer));
    ping(channel, 0);
    assert_ok(sv_channel_close(channel));
}

static void free_a_servers_place(struct server *server)
{
    struct sv_place place = { WORD_KEY, 0, NULL, 8 };
    assert_ok(sv_server_alloc(server->server, SV_MEMORY_HOST, 8, &place.data));
    struct sv_channel_opts opts = small_opts(1);
    opts.places = &place;
    opts.place_count = 1;
    struct sv_channel *channel = server_channel(server, "x", opts);
    assert_fails(sv_server_free(server->server, place.data), SV_EINVAL, "use");
    assert_fails(sv_server_free(server->server, bytes), SV_EINVAL, "alloc");
    job_meet(server, 2);
    pong(channel, 0);
    pong(channel, 0);
    close_after_workers(channel);
    assert_ok(sv_server_free(server->server, place.data));
}

START_TEST(a_place_cannot_be_freed_while_it_is_in_use)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = free_a_servers_place },
            free_too_soon);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("input", wrong_options_are_refused,
                     ends_that_disagree_see_both_definitions_and_can_try_again,
                     wrong_calls_and_answers_send_nothing,
                     an_answer_that_does_not_fit_its_places_can_be_given_again,
                     a_tensor_goes_from_where_a_peer_writes_to_that_peer_and_to_no_other,
                     a_place_cannot_be_freed_while_it_is_in_use);
}
