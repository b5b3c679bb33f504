/* Peers that are late, cancel, die or stop. The argument names the van. */
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "tests/support/stop.h"
#include "tests/support/trial.h"

static struct trial open_trial(struct worker *worker, uint64_t seed, enum trial_memory memory)
{
    struct trial trial = { .seed = seed, .axes = 1, .shape = { 500000 }, .memory = memory };
    trial_open(worker, &trial);
    return trial;
}

static void post_in_opposite_orders(struct worker *worker)
{
    struct trial trials[] = { open_trial(worker, 0, TRIAL_PLAIN),
                              open_trial(worker, 1, TRIAL_PLAIN) };
    int first = worker->rank == 2;
    struct sv_task *task = job_post(worker, &trials[first].item);
    job_await_reason(task, first ? "by workers 0, 1; worker" : "by worker 2; worker");
    job_meet(worker, 3);
    assert_fails(sv_task_wait(task, 1000), SV_ETIMEDOUT, "(round 1): timed out after 1 s");
    if (worker->rank == 2) {
        assert_error_says("not been posted by workers 0, 1");
        assert_error_says("has posted round 1 of \"trial 0\" instead");
    } else {
        assert_blames(SV_ROLE_WORKER, 2);
        assert_error_says("worker 2 has posted round 1 of \"trial 1\" instead");
    }
    ck_assert_int_eq(sv_task_test(task), SV_EAGAIN);
    job_meet(worker, 3);
    assert_ok(sv_task_finish(job_post(worker, &trials[!first].item)));
    assert_ok(sv_task_finish(task));
    for (int i = 0; i < 2; i++) {
        trial_check(worker, &trials[i], 1);
        trial_close(worker, &trials[i]);
    }
}

START_TEST(a_timeout_names_the_missing_and_their_posts_and_does_not_end_the_task)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2 }, post_in_opposite_orders);
}
END_TEST

static void cancel_then_go_on(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, TRIAL_PLAIN);
    /* The first is cancelled before it has links, and the second after it has been posted. */
    for (uint64_t round = 1; round <= 2; round++) {
        if (worker->rank == 1) {
            struct sv_task *task = job_post(worker, &trial.item);
            sv_task_cancel(task);
            assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 1 cancelled it");
        }
        job_meet(worker, 2);
        if (worker->rank == 0) {
            assert_fails(sv_task_finish(job_post(worker, &trial.item)), SV_ECANCELED, "worker 1");
            assert_blames(SV_ROLE_WORKER, 1);
        }
    }
    trial_run(worker, &trial, 3);
    trial_close(worker, &trial);
}

START_TEST(a_cancelled_push_fails_that_round_for_all_and_no_other)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, cancel_then_go_on);
}
END_TEST

static void cancel_at_random(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, (enum trial_memory)(worker->rank % 2));
    uint64_t state = (uint64_t)worker->rank;
    uint64_t rounds = strcmp(job_van, "rdma") == 0 ? 8 : 40; /* the guest is slow */
    for (uint64_t round = 1; round <= rounds; round++) {
        trial_fill(worker, &trial, round);
        job_meet(worker, worker->workers);
        struct sv_task *task = job_post(worker, &trial.item);
        if (random_next(&state) % 3 == 0) {
            usleep((useconds_t)(random_next(&state) % 3000));
            sv_task_cancel(task);
        }
        int status = sv_task_finish(task);
        int32_t successes = status == SV_OK;
        struct sv_item tally = job_item(job_tensor(worker, "tally", SV_INT32, 1, 0), &successes);
        assert_ok(sv_task_finish(job_post(worker, &tally)));
        ck_assert_int_eq(successes, status == SV_OK ? worker->workers : 0);
        if (status == SV_OK) {
            trial_check(worker, &trial, round);
            continue;
        }
        ck_assert_int_eq(status, SV_ECANCELED);
        unsigned char *out = memset(trial.item.out, 1, trial.item.out_bytes);
        usleep(2000);
        ck_assert_msg(memcmp(out, out + 1, trial.item.out_bytes - 1) == 0, "a late write landed");
    }
    trial_run(worker, &trial, rounds + 1);
    trial_close(worker, &trial);
}

START_TEST(a_cancel_at_any_moment_has_one_outcome_and_no_late_write)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2 }, cancel_at_random);
}
END_TEST

static void lose_a_worker(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, (enum trial_memory)(worker->rank % 2));
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.writers = (const int[]){ 1, 0 };
    opts.writer_count = 2;
    struct sv_tensor *pair;
    assert_ok(sv_tensor_open(worker->node, "pair", &opts, &pair));
    trial_run(worker, &trial, 1);
    job_meet(worker, 3);
    struct sv_task *task = job_post(worker, &trial.item);
    if (worker->rank == 2)
        raise(SIGKILL);
    int status = sv_task_finish(task);
    if (status == SV_OK) /* it was quicker than the signal */
        status = sv_task_finish(job_post(worker, &trial.item));
    assert_fails(status, SV_EPEERLOST, "worker 2");
    assert_blames(SV_ROLE_WORKER, 2);
    float value = 2;
    assert_ok(sv_push_pull(pair, &value, &value, sizeof(value), &task));
    assert_ok(sv_task_finish(task));
    ck_assert_float_eq(value, 4);
    trial_close(worker, &trial);
}

START_TEST(a_killed_worker_is_named_and_rounds_without_it_go_on)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2 }, lose_a_worker);
}
END_TEST

static void leave_at_once(struct worker *worker)
{
    if (worker->rank == 1)
        return;
    struct trial trial = open_trial(worker, 0, TRIAL_PLAIN);
    assert_fails(sv_task_finish(job_post(worker, &trial.item)), SV_EPEERLOST, "worker 1 left");
    trial_close(worker, &trial);
}

START_TEST(a_worker_that_leaves_without_pushing_is_named)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, leave_at_once);
}
END_TEST

static void lose_a_server(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, (enum trial_memory)worker->rank);
    trial_run(worker, &trial, 1);
    job_meet(worker, 2);
    if (worker->rank == 0)
        kill(worker->pids->servers[1], SIGKILL);
    job_meet(worker, 2);
    for (int i = 0; i < 2; i++) {
        assert_fails(sv_task_finish(job_post(worker, &trial.item)), SV_EPEERLOST, "server 1");
        assert_blames(SV_ROLE_SERVER, 1);
    }
    trial_close(worker, &trial);
}

START_TEST(a_killed_server_is_named)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, lose_a_server);
}
END_TEST

static void stop_the_server(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, TRIAL_SHARED);
    trial_run(worker, &trial, 1);
    stop_process(worker->pids->servers[0]);
    assert_fails(sv_task_finish(job_post(worker, &trial.item)), SV_EPEERLOST,
                 "server 0 was silent");
    bool mapped = strcmp(job_van, "shm") == 0;
    char *lent = trial.buffers[0];
    trial_close(worker, &trial);
    trial = open_trial(worker, 0, TRIAL_SHARED);
    ck_assert_int_eq(trial.buffers[0] != lent && trial.buffers[1] != lent, mapped);
    kill(worker->pids->servers[0], SIGKILL);
}

START_TEST(a_stopped_server_is_cut_off_and_what_it_maps_is_not_reused)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .heartbeat_ms = 2000 }, stop_the_server);
}
END_TEST

static void stop_a_worker(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, TRIAL_PLAIN);
    trial_run(worker, &trial, 1);
    if (worker->rank == 1) {
        struct sv_task *task = job_post(worker, &trial.item);
        ck_assert_int_eq(sv_task_wait(task, 50), SV_ETIMEDOUT);
        job_meet(worker, 2);
        raise(SIGSTOP);
        return;
    }
    job_meet(worker, 2);
    await_stop(worker->pids->workers[1]);
    int status = sv_task_finish(job_post(worker, &trial.item));
    if (status == SV_OK) /* a NIC serves the memory of a stopped process */
        status = sv_task_finish(job_post(worker, &trial.item));
    assert_fails(status, SV_EPEERLOST, "worker 1 was silent");
    kill(worker->pids->workers[1], SIGKILL);
    trial_close(worker, &trial);
}

START_TEST(a_worker_that_stops_in_a_round_is_named)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .heartbeat_ms = 2000 }, stop_a_worker);
}
END_TEST

/* The input needs the server's ring, which the worker has no descriptor left to map. */
static void run_out_of_descriptors(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, TRIAL_SHARED);
    trial_run(worker, &trial, 1);
    struct sv_item item = trial.item;
    item.in = calloc(1, item.in_bytes);
    struct rlimit before;
    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &before), 0);
    struct rlimit none = { .rlim_cur = 8, .rlim_max = before.rlim_max };
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &none), 0);
    int status = sv_task_finish(job_post(worker, &item));
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &before), 0);
    if (strcmp(job_van, "shm") == 0) {
        assert_fails(status, SV_ESYSTEM, "Too many open files");
        assert_blames(SV_ROLE_WORKER, 0);
    }
    trial_run(worker, &trial, 3);
    free((void *)item.in);
    trial_close(worker, &trial);
}

START_TEST(a_worker_without_descriptors_is_named_and_keeps_its_link)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1 }, run_out_of_descriptors);
}
END_TEST

static void lose_the_scheduler(struct worker *worker)
{
    struct trial trial = open_trial(worker, 0, TRIAL_SHARED);
    job_meet(worker, 2);
    if (worker->rank == 0)
        kill(worker->pids->scheduler, SIGKILL);
    job_meet(worker, 2);
    assert_fails(sv_node_barrier(worker->node), SV_EPEERLOST, "scheduler");
    trial_run(worker, &trial, 1);
    trial_close(worker, &trial);
}

START_TEST(rounds_survive_the_scheduler)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .server_status = SV_EPEERLOST },
            lose_the_scheduler);
}
END_TEST

static void close_with_a_task(struct worker *worker)
{
    static float value;
    struct sv_item item = job_item(job_tensor(worker, "x", SV_FLOAT32, 1, 2), &value);
    if (worker->rank == 0) {
        job_post(worker, &item);
        job_post(worker, &item);
        sv_node_close(worker->node);
        worker->node = NULL;
    }
    job_meet(worker, 2);
    if (worker->rank == 1) {
        int status = sv_task_finish(job_post(worker, &item));
        ck_assert(status == SV_ECANCELED || status == SV_EPEERLOST);
        assert_blames(SV_ROLE_WORKER, 0);
    }
}

START_TEST(closing_a_node_cancels_its_tasks)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, close_with_a_task);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("failures",
                     a_timeout_names_the_missing_and_their_posts_and_does_not_end_the_task,
                     a_cancelled_push_fails_that_round_for_all_and_no_other,
                     a_cancel_at_any_moment_has_one_outcome_and_no_late_write,
                     a_killed_worker_is_named_and_rounds_without_it_go_on,
                     a_worker_that_leaves_without_pushing_is_named, a_killed_server_is_named,
                     a_stopped_server_is_cut_off_and_what_it_maps_is_not_reused,
                     a_worker_that_stops_in_a_round_is_named,
                     a_worker_without_descriptors_is_named_and_keeps_its_link,
                     rounds_survive_the_scheduler, closing_a_node_cancels_its_tasks);
}
