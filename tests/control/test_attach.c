/* Groups of workers that attach to a job. */
#include <signal.h>

#include "ps/control/client/client.h"
#include "ps/control/wire/wire.h"
#include "tests/control/rig.h"

static struct sv_node_opts opts, group;
static struct sv_scheduler *scheduler;
static struct member *own[3], *readers[2]; /* own: two workers and a server */

static void prepare(void)
{
    group = opts = rig_opts(2, 1);
    group.attach = "readers";
    group.servers = SV_UNSET;
}

static void start(void)
{
    scheduler = rig_scheduler(&opts);
    members_join(&opts, own);
}

static void stop(void)
{
    rig_finish(scheduler, own, 3);
}

static void begin_attach(struct member **members)
{
    for (int rank = 0; rank < group.workers; rank++)
        members[rank] = member_start(&group, SV_ROLE_WORKER, rank);
}

static void finish_attach(struct member **members, int world)
{
    for (int rank = 0; rank < group.workers; rank++) {
        assert_ok(member_finish(members[rank]));
        const struct sv_job_roster *roster = sv_control_roster(members[rank]->control);
        ck_assert_int_eq(roster->world, world);
        ck_assert_int_eq(roster->rank, rank);
        ck_assert_int_eq(roster->workers, group.workers);
        ck_assert(roster->job_workers == 2 && roster->servers == 1);
    }
}

static void attach(struct member **members, int world)
{
    begin_attach(members);
    finish_attach(members, world);
}

/* After a round trip, it has heard all that the scheduler said before. */
static int heard(struct member *member)
{
    assert_ok(sv_control_put(member->control, "trip", NULL, 0));
    return member->gone_count;
}

static struct sv_connection *connection;

static int get_by_connection(struct member *member)
{
    (void)member;
    return sv_connection_call(
        connection, json_pack("{ss so}", "type", "get", "key", sv_wire_from_text("k")), 0, NULL);
}

START_TEST(a_group_may_come_first_and_does_not_start_the_clock)
{
    prepare();
    struct sv_node_opts hasty = opts;
    hasty.timeout_ms = 1500;
    scheduler = rig_scheduler(&hasty);
    group.workers = 1;
    readers[0] = member_start(&group, SV_ROLE_WORKER, SV_UNSET);
    await_attached(scheduler, 1);
    assert_refused(&group, SV_UNSET, SV_EMISMATCH, "one too many");
    sleep_ms(1600);
    ck_assert(!readers[0]->returned);
    members_join(&opts, own);
    finish_attach(readers, 1);
    json_t *const *peer_infos = sv_control_roster(readers[0]->control)->peer_infos;
    ck_assert(json_equal(json_array_get(peer_infos[SV_ROLE_WORKER], 0), readers[0]->peer_info));
    ck_assert(json_equal(json_array_get(peer_infos[SV_ROLE_SERVER], 0), own[2]->peer_info));
    const struct sv_job_roster *roster = sv_control_roster(own[2]->control);
    ck_assert(roster->world == 0 && roster->workers == 2 && roster->job_workers == 2);
    member_close(readers[0]);
    stop();
}
END_TEST

START_TEST(barriers_are_apart_and_the_table_and_claims_are_shared)
{
    prepare();
    start();
    attach(readers, 1);
    member_begin(own[0], member_barrier);
    for (int round = 0; round < 2; round++) {
        member_begin(readers[0], member_barrier);
        assert_ok(member_barrier(readers[1]));
        assert_ok(member_finish(readers[0]));
    }
    ck_assert(!own[0]->returned);
    assert_ok(member_barrier(own[1]));
    assert_ok(member_finish(own[0]));
    readers[0]->settings.timeout_ms = 50;
    assert_fails(member_barrier(readers[0]), SV_ETIMEDOUT,
                 "barrier 3: after 0.05 s, attached worker 1 had not");

    char value[2];
    assert_ok(sv_control_put(own[0]->control, "k", "v", 2));
    assert_ok(sv_control_get(readers[1]->control, "k", value, sizeof(value), NULL));
    ck_assert_str_eq(value, "v");
    struct sv_claim claim = { .name = "w", .definition = "this" };
    struct sv_grant early, grant;
    assert_ok(sv_control_claim(readers[1]->control, &claim, &early));
    assert_ok(sv_control_claim(own[0]->control, &claim, &grant));
    ck_assert_uint_eq(grant.id, early.id);
    claim.definition = "that";
    assert_fails(sv_control_claim(readers[0]->control, &claim, &grant), SV_EMISMATCH,
                 "but worker 0 opened it as this");
    members_close(readers, 2);
    stop();
}
END_TEST

static void lose_a_worker(int signal_number)
{
    prepare();
    if (signal_number == SIGSTOP)
        group.heartbeat_ms = 1000;
    pid_t victim = rig_fork(&group, SV_ROLE_WORKER, 1);
    group.heartbeat_ms = RIG_LONG_MS;
    start();
    struct member *survivor = member_start(&group, SV_ROLE_WORKER, 0);
    assert_ok(member_finish(survivor));
    attach(readers, 2); /* the name is free already */
    member_begin(own[0], member_barrier);
    member_begin(survivor, member_barrier);
    ck_assert_int_eq(kill(victim, signal_number), 0);
    assert_fails(member_finish(survivor), SV_EPEERLOST, "attached worker 1 (pid ");
    assert_error_says(signal_number == SIGSTOP ? "was silent" : "died");
    rig_kill(victim);
    ck_assert(!member_await_gone(survivor, sv_world_worker(1, 1))->in_order);
    ck_assert(!member_await_gone(own[2], sv_world_worker(1, 1))->in_order);
    member_close(survivor);
    ck_assert(member_await_gone(own[2], sv_world_worker(1, 0))->in_order);
    ck_assert_int_eq(heard(own[1]) + heard(readers[0]), 0);
    assert_ok(member_barrier(own[1]));
    assert_ok(member_finish(own[0]));
    await_attached(scheduler, 2);
    ck_assert_int_eq(sv_scheduler_progress(scheduler).groups, 1);
    members_close(readers, 2);
    await_attached(scheduler, 0);
    ck_assert_int_eq(sv_scheduler_progress(scheduler).groups, 0);
    stop();
}

START_TEST(a_death_concerns_the_servers_and_its_group_alone)
{
    lose_a_worker(SIGKILL);
}
END_TEST

START_TEST(so_does_a_silence)
{
    lose_a_worker(SIGSTOP);
}
END_TEST

START_TEST(a_worker_that_goes_leaves_no_rank_or_request_behind)
{
    prepare();
    group.workers = 1;
    pid_t victim = rig_fork(&group, SV_ROLE_WORKER, 0);
    scheduler = rig_scheduler(&opts);
    await_attached(scheduler, 1);
    rig_kill(victim);
    await_attached(scheduler, 0);
    members_join(&opts, own);
    attach(readers, 1);

    /* By a bare connection, which can leave while its get waits. */
    assert_ok(sv_connection_open(&readers[0]->settings, NULL, NULL, &connection));
    assert_ok(sv_connection_call(
        connection,
        json_pack("{ss si si si si si so ss si s{}}", "type", "join", "version", SV_WIRE_VERSION,
                  "role", SV_ROLE_WORKER, "rank", 0, "workers", 1, "servers", 1, "attach",
                  sv_wire_from_text("bare"), "host", "", "heartbeat_ms", RIG_LONG_MS, "card"),
        0, NULL));
    json_t *find = json_pack("{ss si ss}", "type", "find", "kind", SV_CLAIM_GROUP + 1, "name", "");
    assert_fails(sv_connection_call(connection, find, 0, NULL), SV_EPROTO, "no kind of claim");
    member_begin(readers[0], get_by_connection);
    sleep_ms(50);
    assert_ok(sv_connection_call(connection, json_pack("{ss}", "type", "leave"), 0, NULL));
    assert_ok(sv_control_put(own[0]->control, "k", "v", 1));
    stop();
    ck_assert_int_eq(member_finish(readers[0]), SV_EPEERLOST);
    sv_connection_close(connection);
    member_close(readers[0]);
}
END_TEST

START_TEST(a_group_hears_of_the_jobs_members_and_does_not_prolong_the_job)
{
    prepare();
    start();
    member_close(own[1]);
    attach(readers, 1);
    ck_assert_int_eq(readers[0]->gone_count, 1);
    ck_assert(member_await_gone(readers[0], sv_peer(SV_ROLE_WORKER, 1))->in_order);
    member_close(own[2]);
    member_await_gone(readers[0], sv_peer(SV_ROLE_SERVER, 0));
    struct member *late[2];
    attach(late, 2);
    ck_assert_int_eq(late[1]->gone_count, 2);
    member_await_gone(late[1], sv_peer(SV_ROLE_SERVER, 0));
    members_close(late, 2);

    struct member *half = member_start(&group, SV_ROLE_WORKER, 0);
    await_attached(scheduler, 3);
    member_close(own[0]);
    assert_ok(sv_scheduler_wait(scheduler));
    assert_fails(member_finish(half), SV_EPEERLOST, "the job is over");
    member_close(half);
    assert_refused(&group, 0, SV_EPEERLOST, "the job is over");
    sv_scheduler_close(scheduler);
    member_await_gone(readers[0], sv_peer(SV_ROLE_SCHEDULER, 0));
    ck_assert_int_eq(readers[0]->gone_count, 4);
    members_close(readers, 2);
}
END_TEST

START_TEST(wrong_workers_are_refused_and_the_group_goes_on)
{
    prepare();
    start();
    struct sv_node_opts wrong = group;
    wrong.workers = 4;
    wrong.timeout_ms = 1000;
    assert_refused(&wrong, 1, SV_ETIMEDOUT,
                   "attached worker 1 of \"readers\" cannot join the job: after 1 s, attached "
                   "workers 0, 2, 3 had not joined");
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "0 2 3");
    readers[0] = member_start(&group, SV_ROLE_WORKER, 0);
    await_attached(scheduler, 1);
    assert_refused(&group, 0, SV_EMISMATCH, "rank 0 is taken twice: by this attached worker (pid ");
    assert_refused(&wrong, 1, SV_EMISMATCH, "counts 4 workers, but the first of its group (pid ");
    wrong.attach = "others";
    wrong.servers = 3;
    assert_refused(&wrong, 1, SV_EMISMATCH, "counts 3 servers, but the scheduler (pid ");
    readers[1] = member_start(&group, SV_ROLE_WORKER, 1);
    finish_attach(readers, 1);
    ck_assert_int_eq(sv_scheduler_progress(scheduler).groups, 1);
    ck_assert_int_eq(heard(own[2]), 0);
    members_close(readers, 2);
    stop();
}
END_TEST

START_TEST(a_group_is_told_when_the_job_does_not_form)
{
    prepare();
    struct sv_node_opts hasty = opts;
    hasty.timeout_ms = 200;
    scheduler = rig_scheduler(&hasty);
    group.workers = 1;
    hasty = group;
    hasty.timeout_ms = 1000;
    assert_refused(&hasty, 0, SV_ETIMEDOUT,
                   "the job itself had not formed: workers 0, 1 and server 0 had not joined");
    begin_attach(readers);
    await_attached(scheduler, 1);
    assert_refused(&opts, 0, SV_ETIMEDOUT, "worker 1 and server 0 had not joined");
    assert_fails(member_finish(readers[0]), SV_ETIMEDOUT, "has given up: the job did not form");
    member_close(readers[0]);
    sv_scheduler_close(scheduler);
}
END_TEST

int main(void)
{
    return SUITE_RUN("attach", a_group_may_come_first_and_does_not_start_the_clock,
                     barriers_are_apart_and_the_table_and_claims_are_shared,
                     a_death_concerns_the_servers_and_its_group_alone, so_does_a_silence,
                     a_worker_that_goes_leaves_no_rank_or_request_behind,
                     a_group_hears_of_the_jobs_members_and_does_not_prolong_the_job,
                     wrong_workers_are_refused_and_the_group_goes_on,
                     a_group_is_told_when_the_job_does_not_form);
}
