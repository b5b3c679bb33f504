/* GPU memory that is mapped in steps, and so has no IPC handle, between processes of one host. This
 * file is built twice: for a real GPU, and with the stand-ins, which tell what a process holds. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/device/rig.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/job.h"
#include "tests/support/stop.h"

#define ON_STAND_INS (sv_gpu_backend == &fake_gpu_ops)
#define STEPS 3
#define LEAD_BYTES 4096 /* a buffer begins this far into its first step, and ends early too */
#define PATIENCE_MS 20000

static const struct job_plan two_workers = {
    .workers = 2, .servers = 1, .worker_gpus = true, .server_gpus = true, .local_reduce = "off"
};

static char *map_steps(struct sv_gpu *gpu, uint64_t steps)
{
    char *range = rig_reserve(gpu, steps * RIG_STEP_BYTES);
    for (uint64_t i = 0; i < steps; i++)
        rig_map(gpu, range + i * RIG_STEP_BYTES, RIG_STEP_BYTES);
    return range;
}

static struct sv_item item_in(struct worker *worker, char *range, uint64_t steps, int keep)
{
    uint64_t count = (steps * RIG_STEP_BYTES - 2 * LEAD_BYTES) / sizeof(int32_t);
    struct sv_item item =
        job_item(job_tensor(worker, "t", SV_INT32, count, keep), range + LEAD_BYTES);
    item.memory = SV_MEMORY_GPU;
    return item;
}

static void fill(struct worker *worker, const struct sv_item *item, int32_t seed)
{
    int32_t *values = malloc(item->in_bytes);
    for (uint64_t i = 0; i < item->in_bytes / sizeof(*values); i++)
        values[i] = (int32_t)i + seed + worker->rank;
    job_copy(worker, true, item->out, values, item->in_bytes);
    free(values);
}

static void check_sum(struct worker *worker, const struct sv_item *item, int32_t seed)
{
    int32_t *values = malloc(item->out_bytes), ranks = worker->workers * (worker->workers - 1) / 2;
    job_copy(worker, true, values, item->out, item->out_bytes);
    uint64_t wrong = 0;
    for (uint64_t i = 0; i < item->out_bytes / sizeof(*values); i++)
        wrong += values[i] != worker->workers * ((int32_t)i + seed) + ranks;
    ck_assert_uint_eq(wrong, 0);
    free(values);
}

static void sum(struct worker *worker, const struct sv_item *item, int32_t seed)
{
    fill(worker, item, seed);
    assert_ok(sv_task_finish(job_post(worker, item)));
    check_sum(worker, item, seed);
}

static void await_held(pid_t pid, uint64_t bytes)
{
    uint64_t deadline_ns = sv_deadline_ns(PATIENCE_MS);
    while (ON_STAND_INS && fake_gpu_held_bytes(pid) != bytes && sv_now_ns() < deadline_ns)
        usleep(1000);
    if (ON_STAND_INS)
        ck_assert_uint_eq(fake_gpu_held_bytes(pid), bytes);
}

static void replace_the_middle_step(struct worker *worker)
{
    char *range = map_steps(worker->gpu, STEPS), *middle = range + RIG_STEP_BYTES;
    struct sv_item item = item_in(worker, range, STEPS, 0);
    sum(worker, &item, 1);
    sum(worker, &item, 2);
    await_held(worker->pids->servers[0], 2 * STEPS * RIG_STEP_BYTES);
    job_meet(worker, 2);
    rig_unmap(worker->gpu, middle, RIG_STEP_BYTES);
    rig_map(worker->gpu, middle, RIG_STEP_BYTES);
    sum(worker, &item, 3);
    ck_assert_uint_eq(job_stats(worker).staged_bytes, 0);
    rig_unmap(worker->gpu, middle, RIG_STEP_BYTES);
    await_held(worker->pids->servers[0], 0);
}

START_TEST(a_server_maps_the_steps_until_the_program_frees_one)
{
    job_run(two_workers, replace_the_middle_step);
}
END_TEST

static void offer_many_steps(struct worker *worker)
{
    const uint64_t steps = 50;
    struct sv_item item = item_in(worker, map_steps(worker->gpu, steps), steps, 0);
    struct sv_item small = job_item(job_tensor(worker, "small", SV_INT32, 1, 0), &(int32_t){ 0 });
    assert_ok(sv_task_finish(job_post(worker, &small))); /* makes the link */
    uint64_t staged_before = job_stats(worker).staged_bytes;
    fill(worker, &item, 1);
    stop_process(worker->pids->servers[0]);
    struct sv_task *task = job_post(worker, &item);
    ck_assert_int_eq(sv_task_wait(task, 100), SV_ETIMEDOUT);
    kill(worker->pids->servers[0], SIGCONT);
    assert_ok(sv_task_finish(task));
    check_sum(worker, &item, 1);
    uint64_t staged_bytes = job_stats(worker).staged_bytes;
    ck_assert_uint_gt(staged_bytes, staged_before);
    sum(worker, &item, 2);
    ck_assert_uint_eq(job_stats(worker).staged_bytes, staged_bytes);
}

START_TEST(steps_that_a_slow_server_has_not_taken_follow_with_the_next_task)
{
    struct job_plan plan = two_workers;
    plan.workers = 1;
    job_run(plan, offer_many_steps);
}
END_TEST

static void push_and_pull(struct worker *worker)
{
    struct sv_item item = item_in(worker, map_steps(worker->gpu, STEPS), STEPS, 1);
    sum(worker, &item, 1);
    fill(worker, &item, 7);
    item.action = SV_PULL;
    assert_ok(sv_task_finish(job_post(worker, &item)));
    check_sum(worker, &item, 1);
}

static void use_a_cpu_server(struct worker *worker)
{
    push_and_pull(worker);
    await_held(worker->pids->servers[0], 0);
}

START_TEST(a_server_without_a_gpu_keeps_no_step)
{
    struct job_plan plan = two_workers;
    plan.server_gpus = false;
    job_run(plan, use_a_cpu_server);
}
END_TEST

/* On the stand-ins, worker 1 cannot map the server's memory either. */
static void use_private_steps(struct worker *worker)
{
    static _Atomic int refusals;
    rig_keep_steps_private();
    if (worker->rank == 1)
        fake_gpu_refuse_ipc(&refusals);
    push_and_pull(worker);
    ck_assert_uint_gt(job_stats(worker).staged_bytes, 0);
    if (ON_STAND_INS && worker->rank == 0)
        ck_assert_uint_gt(fake_gpu_held_bytes(getpid()), STEPS * RIG_STEP_BYTES);
    else if (ON_STAND_INS)
        ck_assert_int_gt(refusals, 0);
    job_meet(worker, 2);
}

START_TEST(private_steps_are_copied_between_the_gpus_or_else_through_the_host)
{
    job_run(two_workers, use_private_steps);
}
END_TEST

#define PLACE_BYTES (RIG_STEP_BYTES + LEAD_BYTES)

static struct sv_channel_opts channel_opts(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.memory = SV_MEMORY_GPU;
    opts.depth = 1;
    opts.request_bytes = opts.answer_bytes = PLACE_BYTES;
    return opts;
}

static void echo_from_a_place(struct server *server)
{
    struct sv_place place = { .data = map_steps(server->gpu, 2), .bytes = PLACE_BYTES };
    struct sv_channel_opts opts = channel_opts();
    opts.places = &place;
    opts.place_count = 1;
    struct sv_channel *channel;
    assert_ok(sv_server_channel_open(server->server, "echo", &opts, &channel));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    const struct sv_parcel *parcels;
    size_t count;
    assert_ok(sv_channel_received(channel, 0, 0, &parcels, &count));
    ck_assert_ptr_eq(parcels[0].data, place.data);
    assert_ok(sv_channel_answer(channel, 0, 0, parcels, count, server->stream));
    assert_fails(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT), SV_ECLOSED, "worker 0");
    assert_ok(sv_channel_close(channel));
}

static void call_from_steps(struct worker *worker)
{
    struct sv_channel_opts opts = channel_opts();
    struct sv_channel *channel;
    assert_ok(sv_channel_open(worker->node, "echo", &opts, &channel));
    struct sv_item sent = { .out = map_steps(worker->gpu, 2), .in_bytes = PLACE_BYTES };
    struct sv_item echoed = { .out = map_steps(worker->gpu, 2), .out_bytes = PLACE_BYTES };
    fill(worker, &sent, 5);
    struct sv_parcel parcel = {
        .dtype = SV_UINT8, .axes = 1, .shape = { PLACE_BYTES }, .data = sent.out
    };
    struct sv_place place = { .data = echoed.out, .bytes = PLACE_BYTES };
    assert_ok(sv_channel_call(channel, 0, &parcel, 1, &place, 1, worker->stream));
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    check_sum(worker, &echoed, 5);
    if (ON_STAND_INS) /* it holds all that the server does, as much again, and two more steps */
        ck_assert_uint_ge(fake_gpu_held_bytes(getpid()),
                          fake_gpu_held_bytes(worker->pids->servers[0]) * 2 + 2 * RIG_STEP_BYTES);
    assert_ok(sv_channel_close(channel));
}

START_TEST(a_worker_writes_straight_to_a_channels_place_in_steps)
{
    struct job_plan plan = two_workers;
    plan.workers = 1;
    plan.serve = echo_from_a_place;
    job_run(plan, call_from_steps);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(NULL);
    return SUITE_RUN("steps", a_server_maps_the_steps_until_the_program_frees_one,
                     steps_that_a_slow_server_has_not_taken_follow_with_the_next_task,
                     a_server_without_a_gpu_keeps_no_step,
                     private_steps_are_copied_between_the_gpus_or_else_through_the_host,
                     a_worker_writes_straight_to_a_channels_place_in_steps);
}
