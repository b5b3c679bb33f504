/* Ends that are late, die or stop. The argument names the van. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/channel/ends.h"
#include "tests/support/stop.h"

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

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("failures", a_timeout_names_who_is_missing_and_the_wait_can_be_repeated,
                     a_killed_server_is_named_by_all,
                     a_killed_worker_is_named_by_all_who_need_its_batch,
                     a_stopped_server_is_named_and_its_place_is_taken_back,
                     a_buffer_that_is_taken_back_from_a_stopped_server_leaves_other_channels_whole,
                     a_stopped_worker_is_named);
}
