/* Ends that close or cancel while others go on. The argument names the van. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/channel/ends.h"

static void collect_from_the_closed(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    assert_ok(call_with(channel, 0, "ping"));
    job_meet(worker, 2);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_got(channel, 0, 0, "pong");
    assert_call_fails(channel, SV_ECLOSED, SV_ROLE_SERVER, 0);
    assert_ok(sv_channel_close(channel));
}

static void answer_and_close(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    pong(channel, 0);
    assert_ok(sv_channel_close(channel));
    job_meet(server, 2);
}

START_TEST(the_last_answer_of_a_server_that_closes_arrives_and_the_next_call_fails)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = answer_and_close },
            collect_from_the_closed);
}
END_TEST

/* In each incarnation of the channel, one end closes at a random moment while the other goes on. */
enum {
    BUSY_BYTES = 200000
};

static int busy_lives(void)
{
    return in_guest() ? 4 : 32;
}

struct busy {
    char *out, *in; /* with a part for each of two slots */
    bool closes;
    int operations; /* before it closes */
    struct sv_channel_opts opts;
};

static struct busy busy_incarnation(int incarnation, enum sv_role role, char *shared, char *plain)
{
    uint64_t state = (uint64_t)incarnation;
    char *memory = incarnation / 2 % 2 == 0 ? shared : plain;
    memset(memory, 1, 4 * BUSY_BYTES);
    struct busy busy = { memory, memory + 2 * BUSY_BYTES, incarnation % 2 == (int)role,
                         (int)(1 + random_next(&state) % 5), small_opts(2) };
    busy.opts.request_bytes = busy.opts.answer_bytes = BUSY_BYTES;
    return busy;
}

/* Once closed, the buffers are the caller's: nothing writes them, and nobody gets what is there. */
static void close_and_poison(struct sv_channel *channel, const struct busy *busy, int status)
{
    if (!busy->closes)
        ck_assert_msg(status == SV_ECLOSED, "%s: %s", sv_status_name(status), sv_last_error());
    else
        assert_ok(status);
    assert_ok(sv_channel_close(channel));
    memset(busy->out, POISON, 4 * BUSY_BYTES);
}

static int wait_for_ones(struct sv_channel *channel, const struct busy *busy, int slot)
{
    int status = sv_channel_wait(channel, slot, SV_WAIT_DEFAULT);
    if (status == SV_OK)
        ck_assert_ptr_null(memchr(busy->in + slot * BUSY_BYTES, POISON, BUSY_BYTES));
    return status;
}

static void close_while_calling(struct worker *worker)
{
    void *shared, *plain = malloc(4 * BUSY_BYTES);
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, 4 * BUSY_BYTES, &shared));
    for (int incarnation = 0; incarnation < busy_lives(); incarnation++) {
        struct busy busy = busy_incarnation(incarnation, SV_ROLE_WORKER, shared, plain);
        struct sv_channel *channel = worker_channel(worker, "busy", busy.opts);
        int status = SV_OK;
        for (int i = 0; status == SV_OK && (!busy.closes || i < busy.operations); i++) {
            int slot = i % 2;
            struct sv_parcel parcel = byte_parcel(1, 0, busy.out + slot * BUSY_BYTES, BUSY_BYTES);
            struct sv_place place = { 1, 0, busy.in + slot * BUSY_BYTES, BUSY_BYTES };
            if (i >= 2)
                status = wait_for_ones(channel, &busy, slot);
            if (status == SV_OK)
                status = sv_channel_call(channel, slot, &parcel, 1, &place, 1, NULL);
        }
        close_and_poison(channel, &busy, status);
        job_meet(worker, 2);
        assert_poisoned(busy.out, 4 * BUSY_BYTES);
    }
    assert_ok(sv_free(worker->node, shared));
    free(plain);
}

static void close_while_serving(struct server *server)
{
    void *shared, *plain = malloc(4 * BUSY_BYTES);
    assert_ok(sv_server_alloc(server->server, SV_MEMORY_HOST, 4 * BUSY_BYTES, &shared));
    for (int incarnation = 0; incarnation < busy_lives(); incarnation++) {
        struct busy busy = busy_incarnation(incarnation, SV_ROLE_SERVER, shared, plain);
        busy.opts.places = (const struct sv_place[]){ { 1, 0, busy.in, BUSY_BYTES },
                                                      { 1, 0, busy.in + BUSY_BYTES, BUSY_BYTES } };
        busy.opts.place_count = 1;
        struct sv_channel *channel = server_channel(server, "busy", busy.opts);
        int status = SV_OK;
        for (int i = 0; status == SV_OK && (!busy.closes || i < busy.operations); i++) {
            int slot = i % 2;
            struct sv_parcel parcel = byte_parcel(1, 0, busy.out + slot * BUSY_BYTES, BUSY_BYTES);
            status = wait_for_ones(channel, &busy, slot);
            if (status == SV_OK)
                status = sv_channel_answer(channel, slot, 0, &parcel, 1, NULL);
        }
        close_and_poison(channel, &busy, status);
        job_meet(server, 2);
        assert_poisoned(busy.out, 4 * BUSY_BYTES);
    }
    assert_ok(sv_server_free(server->server, shared));
    free(plain);
}

START_TEST(nothing_touches_the_buffers_of_an_end_that_closes_with_calls_in_flight)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = close_while_serving },
            close_while_calling);
}
END_TEST

/* Looks that come often must not keep the engine from its work. It has fallen asleep by the call.
 */
static void look_until_it_fails(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    usleep(20000);
    assert_ok(call_with(channel, 0, "ping"));
    uint64_t deadline_ns = sv_deadline_ns(20 * short_ms());
    while (sv_channel_status(channel) == SV_OK)
        if (sv_now_ns() > deadline_ns)
            ck_abort_msg("the server's cancel went unnoticed");
    assert_fails(sv_channel_status(channel), SV_ECANCELED, "server 0");
    assert_ok(sv_channel_close(channel));
    job_meet(worker, 2);
}

static void cancel_a_request(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    usleep(50000);
    sv_channel_cancel(channel);
    job_meet(server, 2);
}

START_TEST(a_worker_that_only_asks_for_the_status_hears_of_a_failure)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = cancel_a_request },
            look_until_it_fails);
}
END_TEST

static void *cancel_soon(void *channel)
{
    usleep(30000); /* by when the waiter has gone to sleep */
    sv_channel_cancel(channel);
    return NULL;
}

static void wait_until_cancelled(struct sv_channel *channel)
{
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, cancel_soon, channel), 0);
    assert_fails(sv_channel_wait(channel, 0, SV_WAIT_FOREVER), SV_ECANCELED, "cancel");
    pthread_join(thread, NULL);
    sv_channel_cancel(channel);
    assert_fails(sv_channel_status(channel), SV_ECANCELED, "cancel");
}

/* No slot gets a whole batch. First worker 0 cancels, and then the server. */
static void cancel_a_call(struct worker *worker)
{
    for (int incarnation = 0; incarnation < 2; incarnation++) {
        struct sv_channel *channel = worker_channel(worker, "x", small_opts(2));
        assert_ok(call_with(channel, worker->rank, "ping"));
        job_meet(worker, 3);
        if (incarnation == 0 && worker->rank == 0)
            wait_until_cancelled(channel);
        else
            assert_wait_fails(channel, worker->rank, SV_ECANCELED,
                              incarnation == 0 ? SV_ROLE_WORKER : SV_ROLE_SERVER, 0);
        job_meet(worker, 3);
        assert_ok(sv_channel_close(channel));
    }
}

static void cancel_a_batch(struct server *server)
{
    for (int incarnation = 0; incarnation < 2; incarnation++) {
        struct sv_channel *channel = server_channel(server, "x", small_opts(2));
        job_meet(server, 3);
        if (incarnation == 0)
            assert_wait_fails(channel, 1, SV_ECANCELED, SV_ROLE_WORKER, 0);
        else
            wait_until_cancelled(channel);
        job_meet(server, 3);
        assert_ok(sv_channel_close(channel));
    }
}

START_TEST(a_cancel_from_another_thread_releases_every_wait)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .serve = cancel_a_batch },
            cancel_a_call);
}
END_TEST

/* Worker 0 leaves the job with two channels open, and then the server does. */
static void close_the_node(struct worker *worker)
{
    struct sv_channel *a = worker_channel(worker, "a", small_opts(1));
    struct sv_channel *b = worker_channel(worker, "b", small_opts(1));
    if (worker->rank == 0) {
        assert_ok(call_with(b, 0, "ping"));
        job_meet(worker, 3);
        return;
    }
    job_meet(worker, 3);
    assert_call_fails(a, SV_ECLOSED, SV_ROLE_WORKER, 0);
    assert_call_fails(b, SV_ECLOSED, SV_ROLE_SERVER, 0);
}

static void close_the_server(struct server *server)
{
    struct sv_channel *a = server_channel(server, "a", small_opts(1));
    server_channel(server, "b", small_opts(1));
    job_meet(server, 3);
    assert_wait_fails(a, 0, SV_ECLOSED, SV_ROLE_WORKER, 0);
    sv_server_close(server->server);
    server->server = NULL;
}

START_TEST(closing_a_node_or_a_server_closes_its_channels)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .serve = close_the_server },
            close_the_node);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("closing",
                     the_last_answer_of_a_server_that_closes_arrives_and_the_next_call_fails,
                     nothing_touches_the_buffers_of_an_end_that_closes_with_calls_in_flight,
                     a_worker_that_only_asks_for_the_status_hears_of_a_failure,
                     a_cancel_from_another_thread_releases_every_wait,
                     closing_a_node_or_a_server_closes_its_channels);
}
