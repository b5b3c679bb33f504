/* Ends that are late, close, cancel, die or stop. The argument names the van. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/channel/ends.h"
#include "tests/support/stop.h"

/* A short deadline must still leave time to join and to connect. */
static uint64_t short_ms(void)
{
    return in_guest() ? 3000 : 1000;
}

/* The wait fails for this peer, and so does all that follows. */
static void assert_wait_fails(struct sv_channel *channel, int slot, int status, enum sv_role role,
                              int rank)
{
    char peer[32];
    snprintf(peer, sizeof(peer), "%s %d", sv_role_name(role), rank);
    assert_fails(sv_channel_wait(channel, slot, SV_WAIT_DEFAULT), status, peer);
    assert_blames(role, rank);
    assert_fails(sv_channel_status(channel), status, peer);
    assert_blames(role, rank);
}

/* A call may hear of the failure before its wait does. */
static void assert_call_fails(struct sv_channel *channel, int status, enum sv_role role, int rank)
{
    int called = call_with(channel, 0, "ping");
    ck_assert_msg(called == SV_OK || called == status, "%s", sv_last_error());
    assert_wait_fails(channel, 0, status, role, rank);
    assert_fails(call_with(channel, 0, "ping"), status, "");
    assert_blames(role, rank);
}

static void open_too_early(struct worker *worker)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    assert_fails(sv_channel_open(worker->node, "late", &opts, &channel), SV_ETIMEDOUT, "server 0");
    assert_error_says("late");
    assert_blames(SV_ROLE_SERVER, 0);
    job_meet(worker, 2);
    /* Once this is open, the server has heard that the first try is over. */
    assert_ok(sv_channel_close(worker_channel(worker, "between", opts)));
    channel = worker_channel(worker, "late", opts);
    ping(channel, 0);
    assert_ok(sv_channel_close(channel));
}

static void open_late(struct server *server)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    assert_fails(sv_server_channel_open(server->server, "lonely", &opts, &channel), SV_ETIMEDOUT,
                 "worker 0");
    assert_blames(SV_ROLE_WORKER, 0);
    job_meet(server, 2);
    close_after_workers(server_channel(server, "between", opts));
    channel = server_channel(server, "late", opts);
    pong(channel, 0);
    close_after_workers(channel);
}

START_TEST(an_end_that_never_opens_is_named_and_opening_can_be_repeated)
{
    job_run(
        (struct job_plan){
            .workers = 1, .servers = 1, .serve = open_late, .timeout_ms = short_ms() },
        open_too_early);
}
END_TEST

static void open_with_a_dead_server(struct worker *worker)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    job_meet(worker, 2);
    assert_fails(sv_channel_open(worker->node, "x", &opts, &channel), SV_EPEERLOST, "server 0");
    assert_blames(SV_ROLE_SERVER, 0);
}

static void die_before_opening(struct server *server)
{
    job_meet(server, 2);
    usleep(20000);
    raise(SIGKILL);
}

START_TEST(an_end_that_dies_before_it_opens_is_named)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = die_before_opening },
            open_with_a_dead_server);
}
END_TEST

/* The other role never opens its ends, and stays until the test is over. */
static void miss_a_fellow_worker(struct worker *worker)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    job_meet(worker, 4);
    if (worker->rank == 1)
        raise(SIGKILL);
    assert_fails(sv_channel_open(worker->node, "x", &opts, &channel), SV_EPEERLOST, "worker 1");
    assert_blames(SV_ROLE_WORKER, 1);
    job_meet(worker, 3);
}

static void stand_by_as_a_server(struct server *server)
{
    job_meet(server, 4);
    job_meet(server, 3);
}

static void miss_a_fellow_server(struct server *server)
{
    struct sv_channel_opts opts = small_opts(1);
    struct sv_channel *channel;
    job_meet(server, 4);
    if (server->rank == 1)
        raise(SIGKILL);
    assert_fails(sv_server_channel_open(server->server, "x", &opts, &channel), SV_EPEERLOST,
                 "server 1");
    assert_blames(SV_ROLE_SERVER, 1);
    job_meet(server, 3);
}

static void stand_by_as_a_worker(struct worker *worker)
{
    job_meet(worker, 4);
    job_meet(worker, 3);
}

START_TEST(opening_fails_when_an_end_of_the_same_role_is_gone)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = miss_a_fellow_server },
            stand_by_as_a_worker);
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = stand_by_as_a_server },
            miss_a_fellow_worker);
}
END_TEST

/* Time out until the others' messages have come, and only this peer is blamed. */
static void time_out_on(struct sv_channel *channel, enum sv_role role, int rank)
{
    do
        assert_fails(sv_channel_wait(channel, 0, 20), SV_ETIMEDOUT, sv_role_name(role));
    while (sv_last_error_ranks(role, &(int){ 0 }, 1) > 1);
    assert_blames(role, rank);
    assert_ok(sv_channel_status(channel));
}

static void call_late(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    if (worker->rank == 0)
        assert_ok(call_with(channel, 0, "ping"));
    job_meet(worker, 4);
    if (worker->rank == 1)
        assert_ok(call_with(channel, 0, "ping"));
    time_out_on(channel, SV_ROLE_SERVER, 1);
    assert_error_says("server 1");
    job_meet(worker, 4);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    for (int server = 0; server < 2; server++)
        assert_got(channel, 0, server, "pong");
    assert_ok(sv_channel_close(channel));
}

static void answer_late(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    time_out_on(channel, SV_ROLE_WORKER, 1);
    assert_error_says("worker 1");
    job_meet(server, 4);
    if (server->rank == 0)
        pong(channel, 0);
    job_meet(server, 4);
    if (server->rank == 1)
        pong(channel, 0);
    close_after_workers(channel);
}

START_TEST(a_timeout_names_who_is_missing_and_the_wait_can_be_repeated)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = answer_late }, call_late);
}
END_TEST

static void lose_a_server(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    ping(channel, 1);
    job_meet(worker, 4);
    assert_call_fails(channel, SV_EPEERLOST, SV_ROLE_SERVER, 1);
    job_meet(worker, 3);
    assert_ok(sv_channel_close(channel));
}

/* Server 0 needs only the workers, so it is they who tell it. */
static void die_with_a_batch(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    pong(channel, 0);
    job_meet(server, 4);
    int status = sv_channel_wait(channel, 0, SV_WAIT_DEFAULT);
    if (server->rank == 1)
        raise(SIGKILL);
    if (status == SV_OK)
        answer_with(channel, 0, SV_EVERY, "pong"); /* which may come too late */
    assert_wait_fails(channel, 0, SV_EPEERLOST, SV_ROLE_SERVER, 1);
    job_meet(server, 3);
    assert_ok(sv_channel_close(channel));
}

START_TEST(a_killed_server_is_named_by_all)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = die_with_a_batch },
            lose_a_server);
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

static void lose_a_worker(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    ping(channel, 0);
    job_meet(worker, 4);
    if (worker->rank == 1)
        raise(SIGKILL);
    assert_call_fails(channel, SV_EPEERLOST, SV_ROLE_WORKER, 1);
    job_meet(worker, 3);
    assert_ok(sv_channel_close(channel));
}

static void miss_a_worker(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    pong(channel, 1);
    job_meet(server, 4);
    assert_wait_fails(channel, 0, SV_EPEERLOST, SV_ROLE_WORKER, 1);
    job_meet(server, 3);
    assert_ok(sv_channel_close(channel));
}

START_TEST(a_killed_worker_is_named_by_all_who_need_its_batch)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = miss_a_worker }, lose_a_worker);
}
END_TEST

static void stop_the_server(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(1));
    struct sv_place place = { WORD_KEY, 0, NULL, 8 };
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, place.bytes, &place.data));
    ping(channel, 0);
    assert_ok(sv_channel_call(channel, 0, NULL, 0, &place, 1, NULL));
    job_meet(worker, 2);
    stop_process(worker->pids->servers[0]);
    assert_wait_fails(channel, 0, SV_EPEERLOST, SV_ROLE_SERVER, 0);
    assert_error_says("silent");
    /* A forked child maps the place as the server does over shm, and is sure to write it late. */
    uint64_t *word = place.data;
    pid_t writer = fork();
    if (writer == 0) {
        raise(SIGSTOP);
        *word = 2;
        _exit(0);
    }
    await_stop(writer);
    assert_ok(sv_channel_close(channel));
    *word = 1;
    kill(writer, strcmp(job_van, "shm") == 0 ? SIGCONT : SIGKILL);
    waitpid(writer, NULL, 0);
    ck_assert_uint_eq(*word, 1);
    kill(worker->pids->servers[0], SIGKILL);
}

static void hold_a_request(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    pong(channel, 0);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    job_meet(server, 2);
    pause();
}

START_TEST(a_stopped_server_is_named_and_its_place_is_taken_back)
{
    job_run(
        (struct job_plan){
            .workers = 1, .servers = 1, .serve = hold_a_request, .heartbeat_ms = short_ms() },
        stop_the_server);
}
END_TEST

#define TEN_TIMES(text) text text text text text text text text text text
#define LONG_WORD TEN_TIMES("too long to travel inside a record; ")

/* The channel is with server 1. Its receive area follows a buffer that server 0 has mapped. */
static void detach_beside_a_channel(struct worker *worker)
{
    struct sv_item item = job_item(job_tensor(worker, "first", SV_INT32, 200, 0), NULL);
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, item.out_bytes, &item.out));
    item.in = memset(item.out, 0, item.out_bytes);
    struct sv_channel_opts opts = small_opts(1);
    opts.servers = &(int){ 1 };
    opts.server_count = 1;
    struct sv_channel *channel = worker_channel(worker, "x", opts);
    assert_ok(sv_task_finish(job_post(worker, &item)));
    stop_process(worker->pids->servers[0]);
    assert_fails(sv_task_finish(job_post(worker, &item)), SV_EPEERLOST, "server 0");
    assert_ok(call_with(channel, 0, "ping"));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_got(channel, 0, 1, LONG_WORD);
    assert_ok(sv_channel_close(channel));
    kill(worker->pids->servers[0], SIGKILL);
}

static void answer_at_length(struct server *server)
{
    if (server->rank == 0)
        return;
    struct sv_channel_opts opts = small_opts(1);
    opts.servers = &server->rank;
    opts.server_count = 1;
    struct sv_channel *channel = server_channel(server, "x", opts);
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_ok(answer_with(channel, 0, 0, LONG_WORD));
    close_after_workers(channel);
}

START_TEST(a_buffer_that_is_taken_back_from_a_stopped_server_leaves_other_channels_whole)
{
    struct job_plan plan = {
        .workers = 1, .servers = 2, .serve = answer_at_length, .heartbeat_ms = 2 * short_ms()
    };
    job_run(plan, detach_beside_a_channel);
}
END_TEST

static void be_stopped(struct worker *worker)
{
    ping(worker_channel(worker, "x", small_opts(1)), 0);
    job_meet(worker, 2);
    pause();
}

static void stop_the_worker(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(1));
    pong(channel, 0);
    job_meet(server, 2);
    stop_process(server->pids->workers[0]);
    assert_wait_fails(channel, 0, SV_EPEERLOST, SV_ROLE_WORKER, 0);
    assert_error_says("silent");
    kill(server->pids->workers[0], SIGKILL);
    sv_channel_close(channel); /* whether the loan is over by now is a race */
}

START_TEST(a_stopped_worker_is_named)
{
    job_run(
        (struct job_plan){
            .workers = 1, .servers = 1, .serve = stop_the_worker, .heartbeat_ms = short_ms() },
        be_stopped);
}
END_TEST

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
    return SUITE_RUN(
        "failures", an_end_that_never_opens_is_named_and_opening_can_be_repeated,
        an_end_that_dies_before_it_opens_is_named,
        opening_fails_when_an_end_of_the_same_role_is_gone,
        a_timeout_names_who_is_missing_and_the_wait_can_be_repeated,
        a_killed_server_is_named_by_all, a_worker_that_only_asks_for_the_status_hears_of_a_failure,
        a_killed_worker_is_named_by_all_who_need_its_batch,
        a_stopped_server_is_named_and_its_place_is_taken_back, a_stopped_worker_is_named,
        a_buffer_that_is_taken_back_from_a_stopped_server_leaves_other_channels_whole,
        the_last_answer_of_a_server_that_closes_arrives_and_the_next_call_fails,
        nothing_touches_the_buffers_of_an_end_that_closes_with_calls_in_flight,
        a_cancel_from_another_thread_releases_every_wait,
        closing_a_node_or_a_server_closes_its_channels);
}
