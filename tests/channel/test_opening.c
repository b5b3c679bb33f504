/* Ends that open late or never. The argument names the van. */
#include <signal.h>
#include <unistd.h>

#include "tests/channel/ends.h"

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

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("opening", an_end_that_never_opens_is_named_and_opening_can_be_repeated,
                     an_end_that_dies_before_it_opens_is_named,
                     opening_fails_when_an_end_of_the_same_role_is_gone);
}
