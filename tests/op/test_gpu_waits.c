/* Waits on a GPU end, whatever else the program asks of the driver meanwhile. This file is built
 * twice: for a real GPU, and with the stand-ins. */
#include <signal.h>
#include <unistd.h>

#include "ps/peer/peer.h"
#include "tests/device/rig.h"
#include "tests/support/job.h"

enum {
    COUNT = 300001,
    MANY_BLOCKS_COUNT = 40000000,
    LATE_US = 100000,
    HANG_S = 30, /* after which a worker ends the test */
};

__typeof__(sv_request_send) __real_sv_request_send, __wrap_sv_request_send;
__typeof__(sv_region_flush) __real_sv_region_flush, __wrap_sv_region_flush;

static _Atomic bool refuses_commits;
static _Atomic int flushes;

int __wrap_sv_request_send(struct sv_request *request, struct sv_peer *peer, uint32_t type,
                           const void *record, size_t bytes, size_t answer_bytes,
                           sv_request_done *done)
{
    if (type == SV_RECORD_COMMIT && refuses_commits)
        return sv_fail(SV_ENOMEM, "no room for a commit");
    return __real_sv_request_send(request, peer, type, record, bytes, answer_bytes, done);
}

int __wrap_sv_region_flush(struct sv_transport *transport, struct sv_region *region)
{
    flushes++;
    return __real_sv_region_flush(transport, region);
}

/* A sum in place, of ordinary GPU memory: an all-reduce, or a round on the servers. */
struct sum {
    struct sv_node *node;
    struct sv_tensor *tensor;
    struct sv_group *group;
    struct sv_collective collective;
    struct sv_task *task;
};

static bool sums_on_servers;

static int sum_try_post(struct sum *sum)
{
    if (sum->tensor == NULL)
        return sv_group_post(sum->group, &sum->collective, &sum->task);
    struct sv_item item = job_item(sum->tensor, sum->collective.out);
    item.memory = SV_MEMORY_GPU;
    return sv_post(sum->node, &item, 1, sum->collective.stream, &sum->task);
}

static void sum_post(struct sum *sum)
{
    assert_ok(sum_try_post(sum));
}

static void sum_check(struct worker *worker, const struct sum *sum, float expected)
{
    float ends[2];
    const float *data = sum->collective.out;
    job_copy(worker, true, &ends[0], data, sizeof(float));
    job_copy(worker, true, &ends[1], data + COUNT - 1, sizeof(float));
    ck_assert_float_eq(ends[0], expected);
    ck_assert_float_eq(ends[1], expected);
}

/* It has run once on two ranks' ones, so that links and mappings exist, and holds 2. */
static struct sum sum_open(struct worker *worker, uint64_t count)
{
    alarm(HANG_S);
    static char name[] = "sum 0";
    struct sum sum = { .node = worker->node, .collective = SV_COLLECTIVE_INIT };
    name[strlen(name) - 1]++;
    if (sums_on_servers)
        sum.tensor = job_tensor(worker, name, SV_FLOAT32, count, 0);
    else
        assert_ok(sv_group_open(worker->node, NULL, 0, &sum.group));
    assert_ok(worker->gpu->ops->alloc(worker->gpu, count * sizeof(float), &sum.collective.out));
    static float ones[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        ones[i] = 1;
    job_copy(worker, true, sum.collective.out, ones, sizeof(ones));
    sum.collective.in = sum.collective.out;
    sum.collective.count = COUNT;
    sum.collective.memory = SV_MEMORY_GPU;
    sum.collective.stream = worker->stream;
    sum_post(&sum);
    assert_ok(sv_task_finish(sum.task));
    sum.collective.count = count;
    return sum;
}

static void *spare_memory(struct worker *worker)
{
    void *spare;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, 4 * SV_MIB, &spare));
    return spare;
}

static struct job_plan parking_plan(void)
{
    return (
        struct job_plan){ .workers = 2, .servers = 1, .worker_gpus = true, .server_gpus = true };
}

static void post_and_free_after_waiting(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT), next = sum_open(worker, COUNT);
    for (int turn = 0; turn < 2; turn++) {
        void *spare = spare_memory(worker);
        job_meet(worker, 2);
        if (worker->rank == turn)
            usleep(LATE_US);
        sum_post(&sum);
        assert_ok(sv_task_wait_stream(sum.task, worker->stream));
        sum_post(&next);
        worker->gpu->ops->free(worker->gpu, spare);
        sum_check(worker, &sum, (float)(4 << turn));
        assert_ok(sv_task_finish(sum.task));
        assert_ok(sv_task_finish(next.task));
        sum_check(worker, &next, (float)(4 << turn));
    }
}

static void free_straight_after_waiting(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT);
    void *spare = spare_memory(worker);
    job_meet(worker, 2);
    if (worker->rank == 1)
        usleep(LATE_US);
    sum_post(&sum);
    assert_ok(sv_task_wait_stream(sum.task, worker->stream));
    worker->gpu->ops->free(worker->gpu, spare);
    sum_check(worker, &sum, 4);
    assert_ok(sv_task_finish(sum.task));
    post_and_free_after_waiting(worker);
}

START_TEST(a_free_may_follow_a_streams_wait_for_a_late_peer)
{
    for (int on_servers = 0; on_servers < 2; on_servers++) {
        struct job_plan plan = parking_plan();
        sums_on_servers = on_servers;
        job_run(plan, free_straight_after_waiting);
        plan.server_gpus = false; /* so the workers stage */
        job_run(plan, free_straight_after_waiting);
        plan.local_reduce = "on";
        job_run(plan, free_straight_after_waiting);
        job_run(
            (struct job_plan){ .workers = 2, .servers = 2, .worker_gpus = true, .embeds = true },
            free_straight_after_waiting);
    }
}
END_TEST

static void lose_the_server_while_parked(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT);
    void *spare = spare_memory(worker);
    if (worker->rank == 0) {
        sum_post(&sum);
        assert_ok(sv_task_wait_stream(sum.task, worker->stream));
    }
    job_meet(worker, 2);
    if (worker->rank == 1) {
        usleep(LATE_US);
        ck_assert_int_eq(kill(worker->pids->servers[0], SIGKILL), 0);
        return;
    }
    worker->gpu->ops->free(worker->gpu, spare);
    assert_fails(sv_task_finish(sum.task), SV_EPEERLOST, "server 0");
}

START_TEST(a_servers_death_releases_a_stream_that_a_free_waits_for)
{
    sums_on_servers = true;
    job_run(parking_plan(), lose_the_server_while_parked);
}
END_TEST

static void park_in_vain(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT);
    if (worker->rank == 0) {
        sum_post(&sum);
        assert_ok(sv_task_wait_stream(sum.task, worker->stream));
        assert_ok(worker->gpu->ops->stream_sync(worker->gpu, worker->stream));
        assert_fails(sv_task_finish(sum.task), SV_ECANCELED, "its stream had waited");
        assert_fails(sum_try_post(&sum), SV_ECANCELED,
                     "an earlier call failed while a stream waited");
    }
    job_meet(worker, 2);
    for (int round = 0; worker->rank == 1 && round < 2; round++) {
        sum_post(&sum);
        assert_fails(sv_task_finish(sum.task), SV_ECANCELED, "worker 0");
    }
    job_meet(worker, 2);
    sum_post(&sum);
    assert_ok(sv_task_finish(sum.task));
    sum_check(worker, &sum, 4);
}

START_TEST(a_stream_that_waits_in_vain_is_released_and_the_next_post_says_so)
{
    struct job_plan plan = parking_plan();
    plan.timeout_ms = 3000;
    sums_on_servers = true;
    job_run(plan, park_in_vain);
}
END_TEST

static void fail_a_commit_under_a_stream(struct worker *worker)
{
    alarm(HANG_S);
    struct sv_item item =
        job_item(job_tensor(worker, "w", SV_FLOAT32, COUNT, 1), spare_memory(worker));
    item.memory = SV_MEMORY_GPU;
    assert_ok(sv_task_finish(job_post(worker, &item)));
    if (worker->rank == 1) {
        job_meet(worker, 2);
        (void)sv_task_finish(job_post(worker, &item));
        job_meet(worker, 2);
        return;
    }
    refuses_commits = true;
    struct sv_task *task = job_post(worker, &item);
    assert_ok(sv_task_wait_stream(task, worker->stream));
    job_meet(worker, 2);
    assert_fails(sv_task_finish(task), SV_ENOMEM, "no room for a commit");
    assert_fails(sv_post(worker->node, &item, 1, worker->stream, &task), SV_ENOMEM,
                 "an earlier call failed while a stream waited");
    job_meet(worker, 2);
}

START_TEST(the_next_post_tells_of_a_commit_that_failed_while_a_stream_waited)
{
    job_run(parking_plan(), fail_a_commit_under_a_stream);
}
END_TEST

static void cancel_a_posted_sum(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT);
    if (worker->rank == 0) {
        int before = flushes;
        sum_post(&sum);
        job_await_reason(sum.task, "worker 1");
        sv_task_free(sum.task);
        ck_assert_int_eq(flushes, before + 1);
    }
    job_meet(worker, 2);
}

START_TEST(a_nics_writes_to_the_output_of_a_failed_round_are_flushed)
{
    sums_on_servers = true; /* a NIC never writes to the output of a collective on GPUs */
    job_run(parking_plan(), cancel_a_posted_sum);
}
END_TEST

/* The workers disagree on the first tensor's op, and the task goes on waiting for the second. */
static void delete_under_a_stream(struct worker *worker)
{
    alarm(HANG_S);
    struct sv_item items[2];
    struct sv_task *task = NULL;
    for (int i = 0; i < 2; i++) {
        items[i] = job_item(job_tensor(worker, i == 0 ? "deleted" : "kept", SV_FLOAT32, COUNT, 0),
                            spare_memory(worker));
        items[i].memory = SV_MEMORY_GPU;
        assert_ok(sv_task_finish(job_post(worker, &items[i])));
    }
    if (worker->rank == 0) {
        assert_ok(sv_post(worker->node, items, 2, worker->stream, &task));
        assert_ok(sv_task_wait_stream(task, worker->stream));
    }
    job_meet(worker, 2);
    if (worker->rank == 1) {
        items[0].op = SV_OP_MAX;
        ck_assert_int_ne(sv_task_finish(job_post(worker, &items[0])), SV_OK);
    }
    assert_ok(sv_tensor_delete(items[0].tensor));
    job_meet(worker, 2);
    if (worker->rank == 1)
        assert_ok(sv_task_finish(job_post(worker, &items[1])));
    else
        assert_fails(sv_task_finish(task), SV_EMISMATCH, "\"deleted\"");
}

START_TEST(a_tensor_may_be_deleted_while_a_stream_waits_for_the_rest_of_its_call)
{
    job_run(parking_plan(), delete_under_a_stream);
}
END_TEST

static void capture_a_wait(struct worker *worker)
{
    struct sum sum = sum_open(worker, COUNT);
    void *graph;
    sum_post(&sum);
    assert_ok(worker->gpu->ops->capture_begin(worker->gpu, worker->stream));
    assert_fails(sv_task_wait_stream(sum.task, worker->stream), SV_EINVAL, "captured");
    assert_ok(worker->gpu->ops->capture_end(worker->gpu, worker->stream, &graph));
    worker->gpu->ops->graph_close(worker->gpu, graph);
    assert_ok(sv_task_finish(sum.task));
}

START_TEST(a_wait_for_a_task_is_not_captured)
{
    job_run(parking_plan(), capture_a_wait);
}
END_TEST

static bool frees_meanwhile;

static void die_amid_nccl_calls(struct worker *worker)
{
    struct sum sums[] = { sum_open(worker, MANY_BLOCKS_COUNT),
                          sum_open(worker, MANY_BLOCKS_COUNT) };
    void *spare = spare_memory(worker);
    uint64_t calls = job_stats(worker).nccl_calls;
    job_meet(worker, 2);
    for (size_t i = 0; i < SV_COUNT_OF(sums); i++)
        sum_post(&sums[i]);
    /* A window of blocks for each group. Worker 1 may be dead before worker 0 has issued its own.
     */
    while (job_stats(worker).nccl_calls < calls + 8 && sv_task_test(sums[0].task) == SV_EAGAIN)
        usleep(100);
    if (worker->rank == 1)
        raise(SIGKILL);
    if (frees_meanwhile)
        worker->gpu->ops->free(worker->gpu, spare);
    for (size_t i = 0; i < SV_COUNT_OF(sums); i++)
        assert_fails(sv_task_finish(sums[i].task), SV_EPEERLOST, " 1");
}

START_TEST(a_death_ends_nccl_calls_on_two_groups)
{
    struct job_plan plan = parking_plan();
    plan.local_reduce = "on";
    job_run(plan, die_amid_nccl_calls);
    frees_meanwhile = true;
    job_run(plan, die_amid_nccl_calls);
    frees_meanwhile = false;
    plan.servers = 2;
    plan.embeds = true;
    job_run(plan, die_amid_nccl_calls);
}
END_TEST

static void leave_while_nccl_starts(struct worker *worker)
{
    alarm(HANG_S);
    if (worker->rank == 0) {
        struct sum sum = { .collective = SV_COLLECTIVE_INIT };
        assert_ok(sv_group_open(worker->node, NULL, 0, &sum.group));
        sum.collective.in = sum.collective.out = spare_memory(worker);
        sum.collective.count = COUNT;
        sum.collective.memory = SV_MEMORY_GPU;
        job_meet(worker, 2);
        sum_post(&sum); /* the first call waits for the others */
        assert_fails(sv_task_finish(sum.task), SV_EPEERLOST, "worker 1");
        return;
    }
    job_meet(worker, 2);
    usleep(LATE_US);
    raise(SIGKILL);
}

START_TEST(a_node_closes_though_a_member_died_before_joining_a_groups_nccl)
{
    struct job_plan plan = parking_plan();
    plan.local_reduce = "on";
    job_run(plan, leave_while_nccl_starts);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(rig_load_nccl);
    return SUITE_RUN("waits on a GPU", a_free_may_follow_a_streams_wait_for_a_late_peer,
                     a_servers_death_releases_a_stream_that_a_free_waits_for,
                     a_stream_that_waits_in_vain_is_released_and_the_next_post_says_so,
                     the_next_post_tells_of_a_commit_that_failed_while_a_stream_waited,
                     a_nics_writes_to_the_output_of_a_failed_round_are_flushed,
                     a_tensor_may_be_deleted_while_a_stream_waits_for_the_rest_of_its_call,
                     a_wait_for_a_task_is_not_captured, a_death_ends_nccl_calls_on_two_groups,
                     a_node_closes_though_a_member_died_before_joining_a_groups_nccl);
}
