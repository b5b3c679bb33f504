/* Stored versions: which one a pull gets, and that it is never a mix. The argument names the van.
 */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/job.h"
#include "tests/support/stop.h"

enum {
    COUNT = 100000
}; /* spreads over every server */

static int32_t values[COUNT];

/* Written by worker 0 alone. */
static struct sv_tensor *open_weights(struct worker *worker, int keep)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = SV_INT32;
    opts.axes = 1;
    opts.shape = &(uint64_t){ COUNT };
    opts.keep = keep;
    opts.writers = &(int){ 0 };
    opts.writer_count = 1;
    struct sv_tensor *tensor;
    assert_ok(sv_tensor_open(worker->node, "weights", &opts, &tensor));
    return tensor;
}

static void fill(int32_t value)
{
    for (int i = 0; i < COUNT; i++)
        values[i] = value;
}

static void publish(struct sv_tensor *tensor, int32_t value)
{
    fill(value);
    struct sv_task *task;
    assert_ok(sv_push(tensor, values, sizeof(values), &task));
    assert_ok(sv_task_finish(task));
}

static struct sv_task *start_pull(struct worker *worker, struct sv_tensor *tensor, uint64_t version)
{
    struct sv_item item = job_item(tensor, values);
    item.action = SV_PULL;
    item.version = version;
    fill(-1);
    return job_post(worker, &item);
}

/* The value that every element has. */
static int32_t uniform_value(void)
{
    int at = 1;
    while (at < COUNT && values[at] == values[0])
        at++;
    ck_assert_msg(at == COUNT, "element %d is not %d like the first", at, values[0]);
    return values[0];
}

static int32_t pull(struct worker *worker, struct sv_tensor *tensor, uint64_t version)
{
    assert_ok(sv_task_finish(start_pull(worker, tensor, version)));
    return uniform_value();
}

static void keep_two(struct worker *worker)
{
    struct sv_tensor *tensor = open_weights(worker, 2);
    for (int32_t version = 1; worker->rank == 0 && version <= 4; version++)
        publish(tensor, 10 * version);
    assert_ok(sv_node_barrier(worker->node));
    ck_assert_int_eq(pull(worker, tensor, SV_VERSION_DEFAULT), 40);
    ck_assert_int_eq(pull(worker, tensor, SV_VERSION_NEWEST), 40);
    ck_assert_int_eq(pull(worker, tensor, 3), 30);
    assert_fails(sv_task_finish(start_pull(worker, tensor, 2)), SV_EVERSION, "versions 3 to 4");
    assert_error_says("pull of \"weights\" (version 2)");
    ck_assert_int_eq(uniform_value(), -1);
}

START_TEST(servers_keep_the_last_versions_and_name_them)
{
    job_run((struct job_plan){ .workers = 2, .servers = 3 }, keep_two);
}
END_TEST

static void pull_early(struct worker *worker)
{
    struct sv_tensor *tensor = open_weights(worker, 2);
    if (worker->rank == 0) {
        job_meet(worker, 3);
        publish(tensor, 7);
        publish(tensor, 8);
        return;
    }
    struct sv_task *task = start_pull(worker, tensor, worker->rank == 1 ? 2 : SV_VERSION_DEFAULT);
    job_await_reason(task, "committed by worker 0");
    assert_blames(SV_ROLE_WORKER, 0);
    job_meet(worker, 3);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    ck_assert_int_eq(uniform_value(), worker->rank == 1 ? 8 : 6 + (int)sv_task_version(task, 0));
    sv_task_free(task);
    assert_fails(sv_task_finish(start_pull(worker, tensor, 3)), SV_EPEERLOST, "never be written");
    ck_assert_int_eq(pull(worker, tensor, SV_VERSION_NEWEST), 8);
}

START_TEST(a_pull_waits_for_its_version_while_the_writers_live)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2 }, pull_early);
}
END_TEST

static void race_the_writer(struct worker *worker)
{
    enum {
        LAST = 150
    };
    struct sv_tensor *tensor = open_weights(worker, 1);
    for (int32_t version = 1; worker->rank == 0 && version <= LAST; version++)
        publish(tensor, version);
    for (int32_t seen = 0; worker->rank > 0 && seen < LAST;) {
        struct sv_task *task = start_pull(worker, tensor, SV_VERSION_NEWEST);
        assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
        ck_assert_int_ge(uniform_value(), seen);
        seen = values[0];
        ck_assert_uint_eq(sv_task_version(task, 0), seen);
        sv_task_free(task);
    }
}

START_TEST(readers_that_race_a_writer_never_see_a_mix)
{
    job_run((struct job_plan){ .workers = 3, .servers = 3 }, race_the_writer);
}
END_TEST

static void pull_behind_own_push(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_INT32, 1, 1);
    int32_t in[3] = { 1, 2, 3 }, out[3] = { 0 };
    struct sv_task *tasks[3][2];
    for (int i = 0; i < 3; i++) {
        assert_ok(sv_push(tensor, &in[i], sizeof(in[i]), &tasks[i][0]));
        assert_ok(sv_pull(tensor, &out[i], sizeof(out[i]), &tasks[i][1]));
    }
    for (int i = 0; i < 3; i++) {
        assert_ok(sv_task_finish(tasks[i][1]));
        assert_ok(sv_task_finish(tasks[i][0]));
        ck_assert_int_eq(out[i], 2L * in[i]);
    }
}

START_TEST(a_pull_gets_the_push_that_was_posted_before_it)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, pull_behind_own_push);
}
END_TEST

static void fail_the_second_round(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "x", SV_INT32, COUNT, 1);
    publish(tensor, 1);
    struct sv_item item = job_item(tensor, values);
    item.op = worker->rank == 0 ? SV_OP_SUM : SV_OP_MAX;
    assert_fails(sv_task_finish(job_post(worker, &item)), SV_EMISMATCH, "worker 1 posted the max");
    assert_error_says("worker 0 posted the sum");
    assert_error_says("\"x\" (round 2)");
    ck_assert_int_eq(pull(worker, tensor, SV_VERSION_DEFAULT), 2);
    ck_assert_int_eq(pull(worker, tensor, SV_VERSION_NEWEST), 2);
    publish(tensor, 5);
    ck_assert_int_eq(pull(worker, tensor, 3), 10);
    assert_fails(sv_task_finish(start_pull(worker, tensor, 2)), SV_EVERSION, "never committed");
}

START_TEST(a_failed_round_leaves_the_last_version_and_the_next_round_works)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, fail_the_second_round);
}
END_TEST

static void cancel_a_pull(struct worker *worker)
{
    struct sv_tensor *tensor = open_weights(worker, 2);
    for (uint64_t version = 0; worker->rank == 1 && version < 2; version++) {
        struct sv_task *task = start_pull(worker, tensor, version);
        ck_assert_int_eq(sv_task_wait(task, 50), SV_ETIMEDOUT);
        sv_task_cancel(task);
        assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 1 cancelled");
    }
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 0)
        publish(tensor, 7);
    assert_ok(sv_node_barrier(worker->node));
    ck_assert_int_eq(uniform_value(), worker->rank == 0 ? 7 : -1);
}

START_TEST(a_cancelled_pull_leaves_its_buffer_alone)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, cancel_a_pull);
}
END_TEST

/* The reader pins version 1 on server 0, and cannot go on while server 1 is stopped. */
static void outlast_the_lease(struct worker *worker)
{
    struct sv_tensor *tensor = open_weights(worker, 1);
    if (worker->rank == 0)
        publish(tensor, 1);
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 1) {
        ck_assert_int_eq(pull(worker, tensor, 1), 1);
        stop_process(worker->pids->servers[1]);
        struct sv_task *task = start_pull(worker, tensor, SV_VERSION_NEWEST);
        job_await_reason(task, "server 1 does not answer");
        job_meet(worker, 2);
        raise(SIGSTOP);
        int status = sv_task_finish(task);
        if (status != SV_EVERSION) {
            assert_ok(status);
            ck_assert_int_eq(uniform_value(), 3);
        }
        return;
    }
    job_meet(worker, 2);
    await_stop(worker->pids->workers[1]);
    kill(worker->pids->servers[1], SIGCONT);
    publish(tensor, 2);
    fill(3);
    struct sv_task *task;
    assert_ok(sv_push(tensor, values, sizeof(values), &task));
    job_await_reason(task, "waits for readers");
    assert_ok(sv_task_finish(task));
    kill(worker->pids->workers[1], SIGCONT);
}

static void shorten_the_lease(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)rank;
    if (role == SV_ROLE_SERVER)
        opts->timeout_ms = 6000; /* the lease is half of it */
}

START_TEST(a_writer_waits_for_a_stuck_reader_for_one_lease)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .configure = shorten_the_lease },
            outlast_the_lease);
}
END_TEST

static void *die_later(void *delay_us)
{
    usleep(*(useconds_t *)delay_us);
    kill(getpid(), SIGKILL);
    return NULL;
}

static useconds_t incarnation_us;

/* With many tensors in flight, some commit has reached one server and not the other. */
static void die_while_committing(struct worker *worker)
{
    enum {
        TENSORS = 200,
        BYTES = 128 << 10
    };
    static struct sv_item items[TENSORS];
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = opts.keep = opts.writer_count = 1;
    opts.shape = &(uint64_t){ BYTES / 4 };
    opts.writers = &(int){ 0 };
    for (int i = 0; i < TENSORS; i++) {
        char name[16];
        snprintf(name, sizeof(name), "%d", i);
        struct sv_tensor *tensor;
        assert_ok(sv_tensor_open(worker->node, name, &opts, &tensor));
        items[i] = job_item(tensor, values);
        items[i].action = worker->rank == 0 ? SV_PUSH : SV_PULL;
    }
    struct sv_task *task;
    for (int round = 0; worker->rank == 0 && round < 10000; round++) {
        assert_ok(sv_post(worker->node, items, TENSORS, NULL, &task));
        assert_ok(sv_task_finish(task));
        pthread_t thread;
        if (round == 0)
            ck_assert_int_eq(pthread_create(&thread, NULL, die_later, &incarnation_us), 0);
    }
    ck_assert_int_eq(sv_node_barrier(worker->node), SV_EPEERLOST);
    assert_ok(sv_post(worker->node, items, TENSORS, NULL, &task));
    assert_ok(sv_task_finish(task));
}

START_TEST(a_writer_that_dies_at_any_moment_leaves_a_readable_version)
{
    int runs = strcmp(job_van, "rdma") == 0 ? 1 : 6; /* an emulated NIC is slow */
    for (int run = 0; run < runs; run++) {
        incarnation_us = 20000 + 7001 * (useconds_t)run;
        job_run((struct job_plan){ .workers = 2, .servers = 2 }, die_while_committing);
    }
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN(
        "versions", servers_keep_the_last_versions_and_name_them,
        a_pull_waits_for_its_version_while_the_writers_live,
        readers_that_race_a_writer_never_see_a_mix, a_pull_gets_the_push_that_was_posted_before_it,
        a_failed_round_leaves_the_last_version_and_the_next_round_works,
        a_cancelled_pull_leaves_its_buffer_alone, a_writer_waits_for_a_stuck_reader_for_one_lease,
        a_writer_that_dies_at_any_moment_leaves_a_readable_version);
}
