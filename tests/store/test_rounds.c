/* Rounds give the right bits, however they are posted. The argument names the van. */
#include <pthread.h>

#include "tests/support/trial.h"

static void run_drawn_trials(struct worker *worker)
{
    struct trial trials[60];
    size_t count = strcmp(job_van, "rdma") == 0 ? 12 : SV_COUNT_OF(trials); /* the guest is slow */
    for (size_t i = 0; i < count; i++)
        trials[i] = trial_draw(worker, i + 100 * (uint64_t)worker->workers, 400000, false);
    trials_run(worker, trials, count);
}

START_TEST(any_shape_type_memory_and_posting_order_gives_the_rank_order_bits)
{
    job_run((struct job_plan){ .workers = 4, .servers = 2 }, run_drawn_trials);
    job_run((struct job_plan){ .workers = 3, .servers = 5, .threads = 3 }, run_drawn_trials);
    job_run((struct job_plan){ .workers = 1, .servers = 1 }, run_drawn_trials);
}
END_TEST

static void run_large_and_empty(struct worker *worker)
{
    enum trial_memory memory = worker->rank == 0 ? TRIAL_PLAIN : TRIAL_SHARED;
    struct trial trials[] = {
        { .seed = 1, .axes = 2, .shape = { 3, 3000017 }, .keep = 1, .memory = memory },
        { .seed = 2, .axes = 2, .shape = { 0, 7 }, .keep = 1, .memory = memory },
        { .seed = 3, .axes = 8, .shape = { 2, 3, 2, 5, 7, 3, 11, 13 }, .memory = memory },
    };
    if (strcmp(job_van, "rdma") == 0)
        trials[0].shape[1] /= 10;
    trials_run(worker, trials, SV_COUNT_OF(trials));
}

START_TEST(tensors_of_several_blocks_and_of_none_are_exact)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .threads = 2 }, run_large_and_empty);
}
END_TEST

static void sum_bfloat16(struct worker *worker)
{
    uint16_t value = worker->rank == 0 ? 0x4380 : 0x3f80; /* 256 and 1 */
    struct sv_item item = job_item(job_tensor(worker, "x", SV_BFLOAT16, 1, 0), &value);
    assert_ok(sv_task_finish(job_post(worker, &item)));
    ck_assert_uint_eq(value, 0x4382); /* 260 */
}

START_TEST(sixteen_bit_sums_round_once)
{
    job_run((struct job_plan){ .workers = 5, .servers = 1 }, sum_bfloat16);
}
END_TEST

/* Each writer has its own value, where all should have one. */
static void push_copies_that_differ(struct worker *worker)
{
    static int32_t values[100000]; /* a block for each server */
    struct sv_layout *layouts[3] = { NULL };
    struct sv_layout_box whole = SV_LAYOUT_BOX_INIT;
    whole.start = (const uint64_t[]){ 0 };
    whole.shape = (const uint64_t[]){ SV_COUNT_OF(values) };
    assert_ok(sv_layout_boxes(1, &whole, 1, SV_OP_COPY, &layouts[1]));
    assert_ok(sv_layout_parse("2,0,1:R", &layouts[2]));
    struct sv_item item =
        job_item(job_tensor(worker, "x", SV_INT32, SV_COUNT_OF(values), 1), values);
    for (int i = 0; i < 3; i++) {
        for (size_t at = 0; at < SV_COUNT_OF(values); at++)
            values[at] = worker->rank;
        item.in_layout = layouts[i];
        struct sv_task *task;
        item.op = SV_OP_MAX;
        if (i > 0)
            assert_fails(sv_post(worker->node, &item, 1, NULL, &task), SV_EINVAL,
                         "op is max, but the layout");
        item.op = SV_OP_COPY;
        assert_ok(sv_task_finish(job_post(worker, &item)));
        size_t others = 0;
        for (size_t at = 0; at < SV_COUNT_OF(values); at++)
            others += values[at] != (i == 2 ? 2 : 0);
        ck_assert_uint_eq(others, 0);
        sv_layout_free(layouts[i]);
    }
}

START_TEST(a_copy_takes_all_from_the_first_writer_and_no_other_op)
{
    job_run((struct job_plan){ .workers = 3, .servers = 3 }, push_copies_that_differ);
}
END_TEST

static void pipeline_rounds(struct worker *worker)
{
    enum {
        ROUNDS = 50,
        COUNT = 5000
    };
    static int32_t values[ROUNDS][COUNT];
    for (int keep = 0; keep < 2; keep++) {
        struct sv_tensor *tensor =
            job_tensor(worker, keep ? "stored" : "transient", SV_INT32, COUNT, keep);
        struct sv_task *tasks[ROUNDS];
        for (int round = 0; round < ROUNDS; round++) {
            values[round][COUNT - 1] = round * (worker->rank + 1);
            assert_ok(sv_push_pull(tensor, values[round], values[round], sizeof(values[0]),
                                   &tasks[round]));
        }
        for (int round = ROUNDS; round-- > 0;) {
            assert_ok(sv_task_wait(tasks[round], SV_WAIT_DEFAULT));
            assert_ok(sv_task_test(tasks[round]));
            ck_assert_uint_eq(sv_task_version(tasks[round], 0), round + 1);
            ck_assert_int_eq(values[round][COUNT - 1], 6L * round);
            sv_task_free(tasks[round]);
        }
    }
}

START_TEST(many_rounds_of_one_tensor_can_be_in_flight)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2 }, pipeline_rounds);
}
END_TEST

static void count_bytes(struct worker *worker)
{
    struct trial trial = { .axes = 1,
                           .shape = { 300000 },
                           .memory = (enum trial_memory)worker->rank };
    trial_open(worker, &trial);
    trial.item.action = worker->rank == 0 ? SV_PUSH_PULL : SV_PUSH;
    assert_ok(sv_task_finish(job_post(worker, &trial.item)));
    struct sv_stats stats = job_stats(worker);
    ck_assert_uint_eq(stats.pushed_bytes, 1200000);
    ck_assert_uint_eq(stats.pulled_bytes, worker->rank == 0 ? 1200000 : 0);
    bool copied = trial.memory == TRIAL_PLAIN && strcmp(job_van, "shm") == 0;
    ck_assert_uint_eq(stats.staged_bytes, copied ? 2400000 : 0);
    ck_assert_str_eq(sv_node_van(worker->node, 1), job_van);
    ck_assert_ptr_null(sv_node_van(worker->node, 2));
    if (worker->rank == 0)
        trial_check(worker, &trial, 1);
    trial_close(worker, &trial);
}

START_TEST(counters_show_each_byte_once_and_only_plain_memory_is_copied)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, count_bytes);
}
END_TEST

static void poll_without_waiting(struct worker *worker)
{
    struct trial trial = { .axes = 1, .shape = { 1000000 }, .memory = TRIAL_PLAIN };
    trial_open(worker, &trial);
    struct sv_task *task = job_post(worker, &trial.item);
    if (worker->rank == 0)
        assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    job_meet(worker, 2); /* so worker 1 has made no call while its bytes were needed */
    assert_ok(sv_task_finish(task));
    trial_check(worker, &trial, 1);
    trial_close(worker, &trial);
}

START_TEST(a_task_advances_while_its_worker_does_something_else)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, poll_without_waiting);
}
END_TEST

struct caller {
    struct worker *worker;
    int index;
    int64_t total;
    pthread_t thread;
};

static void *call_repeatedly(void *argument)
{
    struct caller *caller = argument;
    char name[] = { (char)('a' + caller->index), '\0' };
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = SV_INT64;
    opts.keep = caller->index % 2;
    struct sv_tensor *tensor;
    int status = sv_tensor_open(caller->worker->node, name, &opts, &tensor);
    for (int64_t round = 0; round < 100 && status == SV_OK; round++) {
        int64_t value = round + caller->index;
        struct sv_task *task;
        status = sv_push_pull(tensor, &value, &value, sizeof(value), &task);
        if (status == SV_OK && (status = sv_task_finish(task)) == SV_OK)
            caller->total += value;
    }
    return NULL;
}

static void call_from_threads(struct worker *worker)
{
    struct caller callers[4];
    for (int i = 0; i < 4; i++) {
        callers[i] = (struct caller){ .worker = worker, .index = i };
        ck_assert_int_eq(pthread_create(&callers[i].thread, NULL, call_repeatedly, &callers[i]), 0);
    }
    for (int i = 0; i < 4; i++) {
        pthread_join(callers[i].thread, NULL);
        ck_assert_int_eq(callers[i].total, 2 * (4950 + 100L * i));
    }
}

START_TEST(threads_share_a_node)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, call_from_threads);
}
END_TEST

static void *open_server(void *opts)
{
    struct sv_server *server = NULL;
    sv_server_open(opts, &server);
    return server;
}

START_TEST(one_process_can_be_the_whole_job)
{
    struct sv_node_opts opts;
    struct sv_scheduler *scheduler = job_scheduler_here(&opts);
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, open_server, &opts), 0);
    struct worker worker = { .workers = 1 };
    assert_ok(sv_node_open(&opts, &worker.node));
    void *server;
    pthread_join(thread, &server);
    ck_assert_ptr_nonnull(server);
    run_drawn_trials(&worker);
    sv_node_close(worker.node);
    assert_ok(sv_server_wait(server));
    sv_server_close(server);
    assert_ok(sv_scheduler_wait(scheduler));
    sv_scheduler_close(scheduler);
}
END_TEST

static void check_vans_by_host(struct worker *worker)
{
    bool remote = worker->rank == 1;
    ck_assert_int_eq(strcmp(sv_node_van(worker->node, 0), "shm") != 0, remote);
    run_drawn_trials(worker);
}

static void choose_automatically(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)role, (void)rank;
    opts->van = "auto";
}

START_TEST(one_round_mixes_vans_by_host)
{
    job_run(
        (struct job_plan){
            .workers = 3, .servers = 2, .hosts = "SAS", .configure = choose_automatically },
        check_vans_by_host);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("rounds", any_shape_type_memory_and_posting_order_gives_the_rank_order_bits,
                     tensors_of_several_blocks_and_of_none_are_exact, sixteen_bit_sums_round_once,
                     a_copy_takes_all_from_the_first_writer_and_no_other_op,
                     many_rounds_of_one_tensor_can_be_in_flight,
                     counters_show_each_byte_once_and_only_plain_memory_is_copied,
                     a_task_advances_while_its_worker_does_something_else, threads_share_a_node,
                     one_process_can_be_the_whole_job, one_round_mixes_vans_by_host);
}
