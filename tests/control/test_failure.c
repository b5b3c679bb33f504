/* Members and schedulers that are killed, stopped or closed. */
#include <signal.h>
#include <sys/resource.h>

#include "tests/control/rig.h"

#define SCHEDULER sv_peer(SV_ROLE_SCHEDULER, 0)
#define SHORT_HEARTBEAT_MS 1000

/* Signal worker 1 while worker 0 waits for it, and check what everyone is told. */
static void lose_worker(int signal_number, uint64_t heartbeat_ms, const char *words)
{
    struct sv_node_opts opts = rig_opts(2, 1), victims = opts;
    victims.heartbeat_ms = heartbeat_ms;
    pid_t victim = rig_fork(&victims, SV_ROLE_WORKER, 1);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct member *members[] = { member_start(&opts, SV_ROLE_WORKER, 0),
                                 member_start(&opts, SV_ROLE_SERVER, 0) };
    assert_ok(member_finish(members[0]));
    assert_ok(member_finish(members[1]));

    member_begin(members[0], member_barrier);
    kill(victim, signal_number);
    assert_fails(member_finish(members[0]), SV_EPEERLOST, words);
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "1");
    for (int i = 0; i < 2; i++) {
        const struct gone *gone = member_await_gone(members[i], sv_peer(SV_ROLE_WORKER, 1));
        ck_assert(!gone->in_order);
        ck_assert_ptr_nonnull(strstr(gone->how, words));
    }
    rig_kill(victim);
    assert_ok(sv_control_put(members[0]->control, "still", "here", 4));
    ck_assert_int_eq(members[0]->gone_count, 1);
    members_close(members, 2);
    assert_fails(sv_scheduler_wait(scheduler), SV_EPEERLOST, words);
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "1");
    sv_scheduler_close(scheduler);
}

START_TEST(a_killed_worker_is_noticed_without_heartbeats)
{
    lose_worker(SIGKILL, RIG_LONG_MS, "died");
}
END_TEST

START_TEST(a_stopped_worker_is_noticed_by_its_silence)
{
    lose_worker(SIGSTOP, SHORT_HEARTBEAT_MS, "was silent for 1 s");
}
END_TEST

START_TEST(a_worker_that_dies_before_the_job_forms_frees_its_rank)
{
    struct sv_node_opts opts = rig_opts(2, 0);
    pid_t victim = rig_fork(&opts, SV_ROLE_WORKER, 1);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    await_joined(scheduler, SV_ROLE_WORKER, 1);
    rig_kill(victim);
    await_joined(scheduler, SV_ROLE_WORKER, 0);
    struct member *members[2];
    members_join(&opts, members);
    rig_finish(scheduler, members, 2);
}
END_TEST

static void lose_scheduler(int signal_number, uint64_t heartbeat_ms, const char *words)
{
    struct sv_node_opts opts = rig_opts(2, 0);
    opts.heartbeat_ms = heartbeat_ms;
    pid_t scheduler = rig_fork(&opts, SV_ROLE_SCHEDULER, SV_UNSET);
    struct member *members[2];
    members_join(&opts, members);
    member_begin(members[0], member_barrier);
    kill(scheduler, signal_number);
    assert_fails(member_finish(members[0]), SV_EPEERLOST, words);
    ck_assert(!member_await_gone(members[1], SCHEDULER)->in_order);
    assert_fails(sv_control_put(members[1]->control, "k", "v", 1), SV_EPEERLOST, opts.scheduler);
    members_close(members, 2);
    rig_kill(scheduler);
}

START_TEST(a_killed_scheduler_fails_every_call)
{
    lose_scheduler(SIGKILL, RIG_LONG_MS, "died");
}
END_TEST

START_TEST(a_stopped_scheduler_is_noticed_by_its_silence)
{
    lose_scheduler(SIGSTOP, SHORT_HEARTBEAT_MS, "was silent for 1 s");
}
END_TEST

START_TEST(a_closed_scheduler_says_goodbye)
{
    struct sv_node_opts opts = rig_opts(1, 0);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct member *member;
    members_join(&opts, &member);
    sv_scheduler_close(scheduler);
    ck_assert(member_await_gone(member, SCHEDULER)->in_order);
    assert_fails(member_barrier(member), SV_EPEERLOST, "was closed");
    member_close(member);
}
END_TEST

START_TEST(a_pause_of_the_whole_machine_kills_nobody)
{
    struct sv_node_opts opts = rig_opts(2, 0), patient = opts;
    opts.heartbeat_ms = SHORT_HEARTBEAT_MS;
    pid_t paused[] = { rig_fork(&patient, SV_ROLE_SCHEDULER, SV_UNSET),
                       rig_fork(&opts, SV_ROLE_WORKER, 1) };
    struct member *witness = member_start(&patient, SV_ROLE_WORKER, 0);
    assert_ok(member_finish(witness));
    /* Whichever wakes first finds that the other has long been silent. */
    for (int first = 0; first < 2; first++) {
        kill(paused[0], SIGSTOP);
        kill(paused[1], SIGSTOP);
        sleep_ms(SHORT_HEARTBEAT_MS * 3 / 2);
        kill(paused[first], SIGCONT);
        sleep_ms(SHORT_HEARTBEAT_MS / 20);
        kill(paused[!first], SIGCONT);
        sleep_ms(SHORT_HEARTBEAT_MS / 2);
    }
    assert_ok(sv_control_put(witness->control, "k", "v", 1));
    ck_assert_int_eq(witness->gone_count, 0);
    member_close(witness);
    rig_kill(paused[0]);
    rig_kill(paused[1]);
}
END_TEST

START_TEST(an_idle_job_sleeps)
{
    struct sv_node_opts opts = rig_opts(4, 2);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct member *members[6];
    members_join(&opts, members);
    struct rusage before, after;
    clock_t cpu_before = clock();
    getrusage(RUSAGE_SELF, &before);
    sleep_ms(1000);
    getrusage(RUSAGE_SELF, &after);
    ck_assert_int_lt(after.ru_nvcsw - before.ru_nvcsw, 100);
    ck_assert_int_lt(clock() - cpu_before, CLOCKS_PER_SEC / 10);
    members_close(members, 6);
    sv_scheduler_close(scheduler);
}
END_TEST

int main(void)
{
    return SUITE_RUN("failure", a_killed_worker_is_noticed_without_heartbeats,
                     a_stopped_worker_is_noticed_by_its_silence,
                     a_worker_that_dies_before_the_job_forms_frees_its_rank,
                     a_killed_scheduler_fails_every_call,
                     a_stopped_scheduler_is_noticed_by_its_silence, a_closed_scheduler_says_goodbye,
                     a_pause_of_the_whole_machine_kills_nobody, an_idle_job_sleeps);
}
