/* Workers and servers that are restarted under their ranks. The argument names the van. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ps/node/internal.h"
#include "ps/store/client/internal.h"
#include "tests/checkpoint/rig.h"
#include "tests/support/commits.h"
#include "tests/support/learner.h"
#include "tests/support/stop.h"

enum {
    COUNT = 60000 /* spreads over every server */
};

static float values[COUNT];

static int move(struct worker *worker, struct sv_tensor *tensor, enum sv_action action, float value)
{
    for (int i = 0; i < COUNT; i++)
        values[i] = value;
    return learner_move(worker, tensor, action, NULL, values, sizeof(values));
}

static void assert_values(float value)
{
    int at = 0;
    while (at < COUNT && values[at] == value)
        at++;
    ck_assert_msg(at == COUNT, "element %d is %g, not %g", at, (double)values[at % COUNT],
                  (double)value);
}

static int sum_ranks(struct worker *worker, struct sv_group *group)
{
    int32_t sum = worker->rank + 1;
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.dtype = SV_INT32;
    collective.count = 1;
    collective.in = collective.out = &sum;
    struct sv_task *task;
    int status = sv_group_post(group, &collective, &task);
    if (status == SV_OK && (status = sv_task_finish(task)) == SV_OK)
        ck_assert_int_eq(sum, worker->workers * (worker->workers + 1) / 2);
    return status;
}

static void lose_a_worker(struct worker *worker)
{
    struct learner *learners = learners_open(worker, "");
    struct sv_tensor *sum = job_tensor(worker, "sum", SV_FLOAT32, COUNT, 0);
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    ck_assert_int_eq(sv_node_restarted(worker->node), worker->restart);
    if (worker->restart > 0) {
        learners_replay(learners, worker->workers, 2);
        assert_fails(move(worker, sum, SV_PUSH_PULL, 1), SV_EPEERLOST, "call sv_node_recover");
    } else {
        learners_assign(worker, learners);
        learners_train(worker, learners, 2);
        assert_ok(sum_ranks(worker, group));
        assert_ok(sv_node_barrier(worker->node));
        job_meet(worker, worker->workers);
        if (worker->rank == 1)
            raise(SIGKILL);
        /* The survivors' counts of rounds drift apart. */
        for (int i = 0; i <= worker->rank; i++) {
            assert_fails(move(worker, sum, SV_PUSH_PULL, 1), SV_EPEERLOST, "worker ");
            assert_fails(sum_ranks(worker, group), SV_EPEERLOST, "worker ");
        }
    }
    learners_check(worker, learners);
    assert_ok(sv_node_recover(worker->node));
    learners_train(worker, learners, 2);
    learners_check(worker, learners);
    assert_ok(move(worker, sum, SV_PUSH_PULL, 2));
    assert_values(6);
    assert_ok(sum_ranks(worker, group));
    struct sv_task *task;
    assert_ok(sv_node_save(worker->node, "last", NULL, &task));
    assert_ok(sv_task_finish(task));
    assert_ok(sv_node_barrier(worker->node));
    learners_free(learners);
}

START_TEST(a_restarted_worker_finds_the_tensors_and_trains_on_with_the_others)
{
    enter_scratch();
    job_run((struct job_plan){ .workers = 3, .servers = 2, .revives = true }, lose_a_worker);
}
END_TEST

static void meet_at_a_barrier(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_FLOAT32, COUNT, 1);
    if (worker->restart == 0) {
        assert_ok(move(worker, tensor, SV_PUSH, 1));
        job_meet(worker, 2);
    }
    if (worker->rank == 1 && worker->restart == 0)
        raise(SIGKILL);
    if (worker->rank == 1) {
        assert_ok(move(worker, tensor, SV_PULL, 0));
        assert_values(2);
        assert_ok(sv_node_put(worker->node, "back", "", 0));
    } else {
        assert_ok(sv_node_get(worker->node, "back", NULL, 0, NULL));
        assert_fails(move(worker, tensor, SV_PUSH, 1), SV_EPEERLOST,
                     "worker 1 has been restarted; call sv_node_recover");
        assert_blames(SV_ROLE_WORKER, 1);
    }
    assert_ok(sv_node_barrier(worker->node));
    struct sv_item item = job_item(tensor, values);
    struct sv_task *task = job_post(worker, &item);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    ck_assert_uint_eq(sv_task_version(task, 0), 1000000000001);
    assert_values(3);
    assert_ok(sv_node_barrier(worker->node));
}

START_TEST(an_ordinary_barrier_takes_a_restarted_worker_in_too)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .revives = true }, meet_at_a_barrier);
}
END_TEST

/* Worker 2 does none of the sending, and nothing of the others' fails when it dies. */
static void send_across_a_barrier(struct worker *worker)
{
    struct sv_task *task = NULL;
    struct sv_group *pair;
    struct sv_collective send = SV_COLLECTIVE_INIT;
    float value = 1;
    send.kind = SV_SEND;
    send.peer = 1;
    send.count = 1;
    send.in = &value;
    if (worker->rank == 0) {
        assert_ok(sv_group_open(worker->node, (int[]){ 0, 1 }, 2, &pair));
        assert_ok(sv_group_post(pair, &send, &task));
    }
    if (worker->rank == 2 && worker->restart == 0)
        raise(SIGKILL);
    if (worker->rank == 2)
        assert_ok(sv_node_put(worker->node, "back", "", 0));
    assert_ok(sv_node_get(worker->node, "back", NULL, 0, NULL));
    /* Having been told once is enough for worker 1, which has nothing in flight. */
    for (int i = 0; i < 2 - worker->rank; i++)
        assert_fails(sv_node_barrier(worker->node), SV_EPEERLOST,
                     "worker 2 has been restarted; call sv_node_recover");
    assert_ok(worker->rank == 0 ? sv_node_recover(worker->node) : sv_node_barrier(worker->node));
    if (task != NULL)
        ck_assert_int_eq(sv_task_finish(task), SV_EPEERLOST);
}

START_TEST(no_worker_enters_an_epoch_unawares_or_with_a_push_in_flight)
{
    job_run((struct job_plan){ .workers = 3, .servers = 1, .revives = true },
            send_across_a_barrier);
}
END_TEST

/* Worker 1 keeps the job going, and writes nothing. */
static void lose_a_tensor_without_trace(struct worker *worker)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.writers = &(int){ 0 };
    opts.writer_count = 1;
    struct sv_tensor *lost, *new;
    struct sv_task *task;
    assert_ok(sv_tensor_open(worker->node, "lost", &opts, &lost));
    assert_ok(sv_tensor_open(worker->node, "new", &opts, &new));
    if (worker->rank == 0 && worker->restart == 0) {
        assert_ok(learner_move(worker, lost, SV_PUSH, NULL, values, sizeof(float)));
        kill(worker->pids->servers[0], SIGKILL);
        while (learner_move(worker, lost, SV_PULL, NULL, values, sizeof(float)) != SV_EVERSION)
            usleep(1000);
        raise(SIGKILL);
    }
    if (worker->rank == 0)
        assert_ok(sv_node_put(worker->node, "back", "", 0));
    assert_ok(sv_node_get(worker->node, "back", NULL, 0, NULL));
    assert_ok(sv_node_recover(worker->node));
    if (worker->rank == 0)
        assert_ok(learner_move(worker, new, SV_PUSH, NULL, values, sizeof(float)));
    assert_ok(sv_node_save(worker->node, "last", NULL, &task));
    assert_fails(sv_task_finish(task), SV_EVERSION,
                 "\"lost\" has no value, and its writers and a server have been restarted");
    job_meet(worker, 2);
}

START_TEST(a_tensor_that_nobody_remembers_is_not_saved_as_empty)
{
    enter_scratch();
    job_run((struct job_plan){ .workers = 2, .servers = 1, .revives = true },
            lose_a_tensor_without_trace);
}
END_TEST

static void lose_a_server(struct worker *worker)
{
    struct learner *learners = learners_open(worker, "");
    struct sv_task *task;
    learners_assign(worker, learners);
    learners_train(worker, learners, 2);
    assert_ok(sv_node_save(worker->node, "last", NULL, &task));
    assert_ok(sv_task_finish(task));
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_FLOAT32, COUNT, 0), *state;
    job_meet(worker, 2);
    if (worker->rank == 0)
        kill(worker->pids->servers[1], SIGKILL);
    job_meet(worker, 2);
    int status;
    while ((status = move(worker, tensor, SV_PUSH_PULL, 1)) == SV_OK)
        continue;
    ck_assert_int_eq(status, SV_EPEERLOST);
    /* The first time, the scheduler may not have heard of the death. */
    do
        assert_ok(sv_node_recover(worker->node));
    while (move(worker, tensor, SV_PUSH_PULL, 1) != SV_OK);

    static float whole[LEARNER_ELEMENTS];
    assert_ok(sv_tensor_state(learners[0].tensor, "exp_avg", &state));
    assert_fails(learner_move(worker, learners[0].tensor, SV_PULL, NULL, whole, sizeof(whole)),
                 SV_EVERSION, "server 1 has been restarted since; load");
    assert_fails(learner_move(worker, state, SV_PULL, NULL, whole, sizeof(whole)), SV_EVERSION,
                 "server 1 has been restarted, and has no \"exp_avg\"");
    struct sv_item newest = job_item(learners[0].tensor, whole);
    newest.action = SV_PULL;
    newest.version = SV_VERSION_NEWEST;
    assert_fails(sv_task_finish(job_post(worker, &newest)), SV_EVERSION,
                 "server 1 has been restarted since");
    job_meet(worker, 2);
    assert_ok(learner_move(worker, learners[0].tensor, SV_ASSIGN, NULL, whole, sizeof(whole)));
    assert_fails(learner_move(worker, state, SV_PULL, NULL, whole, sizeof(whole)), SV_EVERSION,
                 "has no \"exp_avg\"");
    assert_ok(sv_node_save(worker->node, "last",
                           &(struct sv_checkpoint_opts){ .size = sizeof(struct sv_checkpoint_opts),
                                                         .prefix = "embedding" },
                           &task));
    assert_fails(sv_task_finish(task), SV_EVERSION, "has no \"exp_avg\"");
    assert_fails(learner_move(worker, learners[0].tensor, SV_PUSH, NULL, whole, sizeof(whole)),
                 SV_EVERSION, "server 1 has been restarted, and has no");
    assert_ok(sv_node_load(worker->node, "last", NULL, &task));
    assert_ok(sv_task_finish(task));
    learners_train(worker, learners, 2);
    learners_check(worker, learners);
    learners_free(learners);
}

START_TEST(a_restarted_server_gives_no_zeros_and_is_restored_by_a_load)
{
    enter_scratch();
    job_run((struct job_plan){ .workers = 2, .servers = 3, .revives = true }, lose_a_server);
}
END_TEST

static void step_apart_after_a_restart(struct worker *worker)
{
    static float whole[LEARNER_ELEMENTS];
    struct learner *learners = learners_open(worker, "");
    struct sv_tensor *sum = job_tensor(worker, "sum", SV_FLOAT32, COUNT, 0);
    learners_assign(worker, learners);
    learners_train(worker, learners, 2);
    job_meet(worker, 2);
    if (worker->rank == 0)
        kill(worker->pids->servers[0], SIGKILL);
    while (move(worker, sum, SV_PUSH_PULL, 1) == SV_OK)
        continue;
    do
        assert_ok(sv_node_recover(worker->node));
    while (move(worker, sum, SV_PUSH_PULL, 1) != SV_OK);
    /* As if the server had died between its answers to the two workers' last step. */
    learners[0].tensor->steps -= (uint64_t)worker->rank;
    assert_fails(learner_move(worker, learners[0].tensor, SV_PUSH, NULL, whole, sizeof(whole)),
                 SV_EVERSION, "server 0 has no weights to step");
    learners_free(learners);
}

START_TEST(writers_that_a_restart_has_left_a_step_apart_are_told_to_load)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .revives = true },
            step_apart_after_a_restart);
}
END_TEST

static void wait_for_returns(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)role, (void)rank;
    opts->rejoin_ms = 0; /* the default, which the rig overrides */
}

static void commit_on_server_0_alone(struct worker *worker, struct sv_tensor *tensor)
{
    struct sv_item item = job_item(tensor, values);
    die_after_commits(worker, &item, 1);
}

static void lose_all_workers(struct worker *worker)
{
    struct sv_optimizer sgd = SV_SGD_INIT;
    sgd.lr = 1;
    sgd.momentum = 0.5;
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = 1;
    opts.shape = &(uint64_t){ COUNT };
    opts.optimizer = &sgd;
    struct sv_tensor *tensor;
    assert_ok(sv_tensor_open(worker->node, "w", &opts, &tensor));
    if (worker->restart == 0) {
        assert_ok(move(worker, tensor, SV_ASSIGN, 4));
        sgd.lr = 2;
        assert_ok(sv_tensor_tune(tensor, &sgd));
        commit_on_server_0_alone(worker, tensor);
    }
    uint64_t steps;
    assert_ok(sv_tensor_steps(tensor, &steps));
    ck_assert_uint_eq(steps, 1);
    assert_ok(move(worker, tensor, SV_PUSH_PULL, 1));
    assert_values(4 - 2 * 4 - 2 * 3);
}

START_TEST(servers_can_outlast_all_workers_and_a_half_committed_step_is_completed)
{
    job_run(
        (struct job_plan){
            .workers = 1, .servers = 2, .revives = true, .configure = wait_for_returns },
        lose_all_workers);
}
END_TEST

static uint64_t short_heartbeat_ms(void)
{
    return strcmp(job_van, "rdma") == 0 ? 5000 : 1500;
}

static void *recover(void *node)
{
    assert_ok(sv_node_recover(node));
    return NULL;
}

static void wake_up_replaced(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_FLOAT32, COUNT, 1);
    if (worker->rank == 1) {
        job_meet(worker, 2);
        raise(SIGSTOP);
        /* It has never had a link, and so its posts get as far as the servers. */
        ck_assert_int_ne(move(worker, tensor, SV_PUSH, 100), SV_OK);
        job_meet(worker, 2);
        return;
    }
    job_meet(worker, 2);
    pid_t first = worker->pids->workers[1];
    await_stop(first);
    assert_fails(sv_node_barrier(worker->node), SV_EPEERLOST, "was silent");
    struct sv_node_opts opts = worker->opts;
    struct worker successor = { .rank = 1, .workers = 2 };
    opts.rank = SV_UNSET;
    assert_ok(sv_node_open(&opts, &successor.node));
    ck_assert_int_eq(sv_node_rank(successor.node), 1);
    struct sv_tensor *same = job_tensor(&successor, "x", SV_FLOAT32, COUNT, 1);
    kill(first, SIGCONT);
    job_meet(worker, 2);

    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, recover, successor.node), 0);
    recover(worker->node);
    pthread_join(thread, NULL);
    static float ones[COUNT] = { 1 };
    struct sv_task *task;
    assert_ok(sv_push(same, ones, sizeof(ones), &task));
    assert_ok(move(worker, tensor, SV_PUSH_PULL, 2));
    assert_ok(sv_task_finish(task));
    ck_assert(values[0] == 3 && values[COUNT - 1] == 2);
    sv_node_close(successor.node);
}

START_TEST(an_earlier_incarnation_that_wakes_up_is_refused_and_disturbs_nobody)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .heartbeat_ms = short_heartbeat_ms() },
            wake_up_replaced);
}
END_TEST

static void give_up(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_FLOAT32, COUNT, 1);
    if (worker->rank == 1)
        assert_fails(move(worker, tensor, SV_PUSH, 1), SV_EPEERLOST,
                     "worker 0 is recovering from a failure");
    assert_ok(sv_node_recover(worker->node));
    assert_ok(move(worker, tensor, SV_PUSH_PULL, 1));
    assert_values(2);
}

static struct sv_channel_opts small_channel(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = 8;
    return opts;
}

/* No server ever opens it. */
static void give_up_a_channel(struct worker *worker)
{
    struct sv_channel_opts opts = small_channel();
    struct sv_channel *channel;
    for (int i = 0; worker->rank == 1 && i < 2; i++)
        assert_fails(sv_channel_open(worker->node, "c", &opts, &channel), SV_EPEERLOST,
                     "worker 0 is recovering from a failure");
    assert_ok(sv_node_recover(worker->node));
}

static void open_in_vain(struct server *server)
{
    struct sv_channel_opts opts = small_channel();
    struct sv_channel *channel;
    assert_fails(sv_server_channel_open(server->server, "c", &opts, &channel), SV_EPEERLOST,
                 "is recovering");
    job_meet(server, 3);
}

/* Worker 1 has not opened it yet. */
static void call_and_give_up(struct worker *worker)
{
    struct sv_channel_opts opts = small_channel();
    struct sv_channel *channel;
    if (worker->rank == 0) {
        assert_ok(sv_channel_open(worker->node, "c", &opts, &channel));
        assert_ok(sv_channel_call(channel, 0, NULL, 0, NULL, 0, NULL));
    }
    assert_ok(sv_node_barrier(worker->node));
    assert_ok(sv_node_recover(worker->node));
    job_meet(worker, 3);
}

START_TEST(a_request_from_before_a_recovery_joins_no_later_batch)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .serve = open_in_vain },
            call_and_give_up);
}
END_TEST

START_TEST(a_worker_that_recovers_takes_the_others_along)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, give_up_a_channel);
    job_run((struct job_plan){ .workers = 2, .servers = 1, .local_reduce = "on" }, give_up);
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, give_up);
}
END_TEST

static void hold_the_engine(struct worker *worker)
{
    if (worker->rank == 0)
        sv_runtime_lock(worker->node->member.runtime);
    job_meet(worker, 2);
    if (worker->rank == 1)
        raise(SIGKILL);
    usleep((useconds_t)worker->opts.heartbeat_ms * 1500);
    sv_runtime_unlock(worker->node->member.runtime);
    assert_ok(sv_node_put(worker->node, "alive", "", 0));
}

START_TEST(news_that_finds_the_engine_busy_does_not_stop_the_heartbeats)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .heartbeat_ms = short_heartbeat_ms() },
            hold_the_engine);
}
END_TEST

static void wait_in_vain(struct worker *worker)
{
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 1)
        raise(SIGKILL);
    worker->node->member.settings.timeout_ms = 500;
    int status = sv_node_recover(worker->node);
    for (int tries = 0; tries < 20 && strstr(sv_last_error(), "restarted") == NULL; tries++)
        status = sv_node_recover(worker->node);
    assert_fails(status, SV_ETIMEDOUT, "worker 1 had not been restarted");
    assert_blames(SV_ROLE_WORKER, 1);
}

START_TEST(a_recovery_that_times_out_names_who_is_missing)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, wait_in_vain);
}
END_TEST

static char fixed_port[16];

static void fix_the_servers_port(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)rank;
    opts->ports = role == SV_ROLE_SERVER ? fixed_port : NULL;
}

static void fork_and_die(struct server *server)
{
    if (server->server->member.incarnation > 0)
        return;
    job_meet(server, 2);
    if (fork() != 0)
        raise(SIGKILL);
    while (kill(server->pids->scheduler, 0) == 0)
        usleep(10000);
    _exit(0);
}

static void outlive_the_server(struct worker *worker)
{
    struct sv_tensor *sum = job_tensor(worker, "sum", SV_FLOAT32, COUNT, 0);
    assert_ok(move(worker, sum, SV_PUSH_PULL, 1));
    job_meet(worker, 2);
    int status = SV_OK;
    while (status == SV_OK)
        status = move(worker, sum, SV_PUSH_PULL, 2);
    assert_fails(status, SV_EPEERLOST, "server 0");
    while ((status = sv_node_recover(worker->node)) == SV_EPEERLOST ||
           (status == SV_OK &&
            sv_peer_info(sv_member_server(&worker->node->member, 0))->incarnation == 0))
        continue;
    assert_ok(status);
    assert_ok(move(worker, sum, SV_PUSH_PULL, 3));
    assert_values(3);
}

START_TEST(a_server_that_has_forked_is_missed_without_heartbeats_and_restarts_on_its_port)
{
    int port = 20000 + getpid() % 10000; /* below those that the kernel hands out */
    snprintf(fixed_port, sizeof(fixed_port), "%d-%d", port, port);
    job_run((struct job_plan){ .workers = 1,
                               .servers = 1,
                               .revives = true,
                               .heartbeat_ms = 900000,
                               .serve = fork_and_die,
                               .configure = fix_the_servers_port },
            outlive_the_server);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN(
        "rejoin", a_restarted_worker_finds_the_tensors_and_trains_on_with_the_others,
        an_ordinary_barrier_takes_a_restarted_worker_in_too,
        no_worker_enters_an_epoch_unawares_or_with_a_push_in_flight,
        a_tensor_that_nobody_remembers_is_not_saved_as_empty,
        a_restarted_server_gives_no_zeros_and_is_restored_by_a_load,
        writers_that_a_restart_has_left_a_step_apart_are_told_to_load,
        servers_can_outlast_all_workers_and_a_half_committed_step_is_completed,
        an_earlier_incarnation_that_wakes_up_is_refused_and_disturbs_nobody,
        a_worker_that_recovers_takes_the_others_along,
        a_request_from_before_a_recovery_joins_no_later_batch,
        news_that_finds_the_engine_busy_does_not_stop_the_heartbeats,
        a_recovery_that_times_out_names_who_is_missing,
        a_server_that_has_forked_is_missed_without_heartbeats_and_restarts_on_its_port);
}
