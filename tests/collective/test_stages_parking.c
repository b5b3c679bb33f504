/* Staged collectives beside frees, late members and other work, while streams are parked. */
#include <unistd.h>

#include "ps/collective/staged.h"
#include "ps/node/internal.h"
#include "tests/collective/stages.h"

static void *free_on_a_thread(void *worker)
{
    free_something(worker);
    return NULL;
}

/* These calls need the driver, which a free holds until the engine has released the stream. */
static void allocate_during_a_free(struct worker *worker, const struct team *team)
{
    pthread_t thread;
    void *data;
    ck_assert_int_eq(pthread_create(&thread, NULL, free_on_a_thread, worker), 0);
    usleep(10000);
    if (worker->rank == 0)
        assert_ok(sv_group_stream(team->group, &data));
    assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, 8 * SV_MIB, &data));
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
}

static void free_while_a_member_is_late(struct worker *worker)
{
    struct team team = team_warm(worker, "012");
    for (int late = 0; late < team.size; late++) {
        struct exercise exercise = { .seed = (uint64_t)late, .count = 700001 };
        exercise_open(worker, &team, &exercise);
        if (worker->rank != late) {
            post(&team, &exercise);
            ck_assert(is_parked(worker));
            job_await_reason(exercise.task, "has not been posted by worker ");
            assert_blames(SV_ROLE_WORKER, late);
            assert_error_says("all_reduce in the group 0,1,2");
        }
        job_meet(worker, team.size);
        if (worker->rank == late) {
            usleep(50000);
            post(&team, &exercise);
        }
        allocate_during_a_free(worker, &team);
        exercise_finish(worker, &exercise);
    }
}

START_TEST(the_caller_enqueues_all_and_may_then_free_memory)
{
    struct job_plan plan = plan_on("AAB");
    job_run(plan, free_while_a_member_is_late);
    plan.servers = plan.workers; /* as with PyTorch */
    plan.embeds = true;
    job_run(plan, free_while_a_member_is_late);
}
END_TEST

/* Worker 0 posts a message after a sum, and worker 1 joins the sum only when it has the message. */
static void send_past_a_sum(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .seed = 1, .count = 300000, .in_place = true };
    struct exercise message = { .kind = worker->rank == 0 ? SV_SEND : SV_RECEIVE,
                                .peer = !worker->rank,
                                .count = 300000 };
    exercise_open(worker, team, &sum);
    if (worker->rank == 1)
        exercise_run(worker, team, message);
    if (worker->rank == 0)
        exercise_open(worker, team, &message);
    post(team, &sum);
    if (worker->rank == 0) {
        ck_assert(is_parked(worker));
        post(team, &message);
        free_something(worker);
        exercise_finish(worker, &message);
    }
    exercise_finish(worker, &sum);
}

/* Worker 0 posts a push before a sum, and the others push only after the sum. */
static void sum_past_a_push(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .seed = 2, .count = 300000 }, push = { .seed = 3, .count = 1000 };
    exercise_open(worker, team, &sum);
    exercise_open(worker, team, &push);
    struct sv_item item = job_item(job_tensor(worker, "w", SV_FLOAT32, push.count, 0), NULL);
    item.memory = SV_MEMORY_GPU;
    item.in = push.collective.in;
    item.out = push.collective.out;
    if (worker->rank == 0)
        push.task = job_post(worker, &item);
    post(team, &sum);
    ck_assert(worker->rank != 0 || !is_parked(worker));
    free_something(worker);
    exercise_finish(worker, &sum);
    if (worker->rank != 0)
        push.task = job_post(worker, &item);
    exercise_finish(worker, &push);
}

static void mix_with_the_engines_work(struct worker *worker)
{
    struct team teams[] = { team_warm(worker, "012"), team_warm(worker, "012") };
    send_past_a_sum(worker, &teams[0]);
    sum_past_a_push(worker, &teams[1]);
}

START_TEST(the_engines_gpu_work_goes_on_beside_it_in_either_order)
{
    struct job_plan plan = plan_on("AAB");
    plan.servers = 1;
    job_run(plan, mix_with_the_engines_work);
}
END_TEST

/* Worker 1 posts only when worker 0 is through a free, which waits for its stream. */
static void free_before_the_others_come(struct worker *worker)
{
    struct team team = team_warm(worker, "01");
    struct exercise sum = { .count = 1000, .in_place = true };
    exercise_open(worker, &team, &sum);
    if (worker->rank == 0) {
        post(&team, &sum);
        ck_assert(is_parked(worker));
        free_something(worker);
    }
    job_meet(worker, 2);
    if (worker->rank == 1)
        post(&team, &sum);
    exercise_finish(worker, &sum);
}

START_TEST(a_stream_is_not_parked_for_long_and_the_operation_goes_on)
{
    job_run(plan_on("AA"), free_before_the_others_come);
}
END_TEST

static void skip_calls(struct worker *worker, const struct team *team, uint64_t count)
{
    SV_LOCK_GUARD(worker->node->member.runtime);
    uint64_t *until = &team->group->pipeline->stepped_until;
    *until -= sv_min(*until, count);
}

/* Worker 1 is late in each step, and a step has most of the calls for which that is remembered. */
static void straggle(struct worker *worker)
{
    struct team team = team_warm(worker, "01");
    for (uint64_t step = 0; step < 3; step++) {
        struct exercise sum = { .seed = step, .count = 1000 };
        exercise_open(worker, &team, &sum);
        if (worker->rank == 0) {
            post(&team, &sum);
            ck_assert_int_eq(is_parked(worker), step == 0);
            free_something(worker);
            usleep(step == 1 ? 1500000 : 0);
        }
        job_meet(worker, 2);
        if (worker->rank == 1)
            post(&team, &sum);
        exercise_finish(worker, &sum);
        skip_calls(worker, &team, SV_STEPPED_CALLS * 3 / 4);
    }
}

START_TEST(a_member_that_is_late_again_and_again_costs_one_start_of_nccl)
{
    job_run(plan_on("AA"), straggle);
}
END_TEST

/* Each worker enqueues one group's sum itself, and leaves the other's to its engine. */
static void park_crosswise(struct worker *worker)
{
    struct team teams[] = { team_warm(worker, "01"), team_warm(worker, "01") };
    struct exercise sums[] = { { .seed = 1, .count = 5000 }, { .seed = 2, .count = 7000 } };
    int own = worker->rank;
    exercise_open(worker, &teams[0], &sums[0]);
    exercise_open(worker, &teams[1], &sums[1]);
    sv_runtime_lock(worker->node->member.runtime);
    teams[!own].group->pipeline->stepped_until = SV_STEPPED_CALLS;
    sv_runtime_unlock(worker->node->member.runtime);
    post(&teams[own], &sums[own]);
    ck_assert(is_parked(worker));
    job_meet(worker, 2);
    post(&teams[!own], &sums[!own]);
    assert_ok(sv_task_wait(sums[0].task, SV_WAIT_DEFAULT));
    exercise_finish(worker, &sums[1]);
    exercise_finish(worker, &sums[0]);
}

START_TEST(two_groups_that_are_parked_crosswise_go_on)
{
    job_run(plan_on("AA"), park_crosswise);
}
END_TEST

static bool has_one_pipeline(struct worker *worker, const struct team *team)
{
    SV_LOCK_GUARD(worker->node->member.runtime);
    return team->group->groups->pipelines->next == NULL;
}

/* Worker 0 closes a group that has a sum in flight, and worker 1 comes only after that. */
static void close_beside_a_parked_stream(struct worker *worker)
{
    struct team kept = team_warm(worker, "01"), closed = team_warm(worker, "01");
    struct exercise sum = { .seed = 1, .count = 5000 }, lost = { .seed = 2, .count = 5000 };
    exercise_open(worker, &kept, &sum);
    exercise_open(worker, &closed, &lost);
    if (worker->rank == 0) {
        post(&kept, &sum);
        post(&closed, &lost);
        sv_group_close(closed.group);
        assert_fails(sv_task_test(lost.task), SV_ECANCELED, "cancelled it");
    }
    job_meet(worker, 2);
    if (worker->rank == 1) {
        post(&kept, &sum);
        sv_group_close(closed.group);
    }
    exercise_finish(worker, &sum);
    exercise_close(worker, &lost);
    while (!has_one_pipeline(worker, &kept))
        usleep(1000);
    exercise_run(worker, &kept, (struct exercise){ .count = 10 });
}

START_TEST(a_group_closes_while_the_stream_of_another_is_parked)
{
    job_run(plan_on("AA"), close_beside_a_parked_stream);
}
END_TEST

/* A receive that is left to the engine has every sum stepped. */
static void free_between_steps(struct worker *worker)
{
    struct team team = team_warm(worker, "01234");
    struct exercise message = { .kind = SV_RECEIVE,
                                .peer = (worker->rank + 1) % 5,
                                .count = 8 * SV_MIB + 1 };
    exercise_start(worker, &team, &message);
    for (uint64_t i = 0; i < 2 * SV_COUNT_OF(kinds); i++) {
        struct exercise exercise = exercise_draw(&team, kinds[i % SV_COUNT_OF(kinds)], 200000, i);
        exercise_start(worker, &team, &exercise);
        ck_assert(!is_parked(worker));
        do
            free_something(worker);
        while (sv_task_test(exercise.task) == SV_EAGAIN && usleep(100) == 0);
        exercise_finish(worker, &exercise);
    }
    exercise_run(worker, &team,
                 (struct exercise){
                     .kind = SV_SEND, .peer = (worker->rank + 4) % 5, .count = message.count });
    exercise_finish(worker, &message);
}

START_TEST(frees_do_not_stop_an_operation_that_the_engine_enqueues)
{
    job_run(plan_on("AAABB"), free_between_steps);
}
END_TEST

static void cross_two_groups(struct worker *worker)
{
    struct team teams[] = { team_open(worker, "01"), team_open(worker, "01") };
    struct exercise message = { .kind = SV_RECEIVE, .peer = !worker->rank, .count = 9 };
    for (uint64_t i = 0; i < 20; i++) {
        if (i == 3) /* from then on the engines enqueue */
            exercise_start(worker, &teams[0], &message);
        struct exercise sums[] = { { .seed = i, .count = 5000 }, { .seed = i + 9, .count = 7000 } };
        exercise_open(worker, &teams[0], &sums[0]);
        exercise_open(worker, &teams[1], &sums[1]);
        post(&teams[worker->rank], &sums[worker->rank]);
        post(&teams[!worker->rank], &sums[!worker->rank]);
        while (sv_task_test(sums[0].task) == SV_EAGAIN && usleep(20) == 0)
            free_something(worker);
        exercise_finish(worker, &sums[0]);
        exercise_finish(worker, &sums[1]);
    }
    exercise_run(worker, &teams[0],
                 (struct exercise){ .kind = SV_SEND, .peer = !worker->rank, .count = 9 });
    exercise_finish(worker, &message);
    sv_group_close(teams[0].group);
    exercise_run(worker, &teams[1], (struct exercise){ .count = 10 });
}

START_TEST(members_may_post_to_two_groups_in_different_orders)
{
    job_run(plan_on("AA"), cross_two_groups);
}
END_TEST

/* All workers draw the same calls, and each draws for itself when it waits, frees and cancels. */
static void run_a_drawn_program(struct worker *worker)
{
    enum {
        CALLS = 24
    };
    const char *const lists[] = { "01234", "4321", "012", "34", "03" };
    const enum sv_collective_kind others[] = { SV_ALL_TO_ALL, SV_GATHER, SV_BARRIER };
    struct team teams[SV_COUNT_OF(lists)];
    for (size_t i = 0; i < SV_COUNT_OF(lists); i++)
        teams[i] = team_open(worker, lists[i]);
    for (uint64_t step = 0; step < 6; step++) {
        uint64_t common = step, own = step * 8 + (uint64_t)worker->rank + 100;
        bool mixes = step % 3 == 2, cancels = step == 3;
        struct exercise calls[CALLS];
        const struct team *team_of[CALLS];
        int count = 0;
        for (int i = 0; i < CALLS; i++) {
            const struct team *team = &teams[random_next(&common) % SV_COUNT_OF(teams)];
            uint64_t pick = random_next(&common) % (SV_COUNT_OF(kinds) + mixes);
            enum sv_collective_kind kind =
                pick < SV_COUNT_OF(kinds) ? kinds[pick] : others[i % SV_COUNT_OF(others)];
            uint64_t elements = 1 + random_next(&common) % (i % 8 == 0 ? 200000 : 2000);
            if (team->group == NULL)
                continue;
            team_of[count] = team;
            calls[count] = exercise_draw(team, kind, elements, step * CALLS + (uint64_t)i);
            exercise_open(worker, team, &calls[count++]);
        }
        for (int i = 0; i < count; i++) {
            post(team_of[i], &calls[i]);
            uint64_t whim = random_next(&own) % 12;
            if (whim == 0)
                free_something(worker);
            else if (whim < 4)
                (void)sv_task_wait(calls[i].task, SV_WAIT_DEFAULT);
            else if (whim == 4 && cancels)
                sv_task_cancel(calls[random_next(&own) % (uint64_t)(i + 1)].task);
        }
        for (int i = 0; i < count; i++) {
            if (cancels && sv_task_wait(calls[i].task, SV_WAIT_DEFAULT) == SV_ECANCELED)
                exercise_close(worker, &calls[i]);
            else
                exercise_finish(worker, &calls[i]);
        }
    }
}

START_TEST(overlapping_groups_run_any_mix_of_calls_waits_frees_and_cancels)
{
    job_run(plan_on("AAABB"), run_a_drawn_program);
}
END_TEST

/* Each sum's input is the output before it, and there are more than a caller enqueues. */
static void chain_sums(struct worker *worker)
{
    enum {
        SUMS = 12
    };
    struct team team = team_warm(worker, "012");
    struct exercise exercise = { .dtype = SV_INT64, .count = 1, .in_place = true };
    struct sv_task *tasks[SUMS];
    int64_t value = 1;
    exercise_open(worker, &team, &exercise);
    job_copy(worker, true, exercise.collective.out, &value, sizeof(value));
    for (int i = 0; i < SUMS; i++) {
        exercise.collective.ends_on = i + 1 < SUMS ? SV_ENDS_ON_HOST : SV_ENDS_ON_CALLER_STREAM;
        assert_ok(sv_group_post(team.group, &exercise.collective, &tasks[i]));
    }
    job_copy(worker, true, &value, exercise.collective.out, sizeof(value));
    ck_assert_int_eq(value, 531441); /* 3 to the 12th */
    for (int i = 0; i < SUMS; i++)
        assert_ok(sv_task_finish(tasks[i]));
    exercise_close(worker, &exercise);
}

START_TEST(operations_on_one_buffer_take_effect_in_order)
{
    job_run(plan_on("ABA"), chain_sums);
}
END_TEST

static void assert_held(struct sv_gpu *gpu, void *stream)
{
    void *event;
    assert_ok(gpu->ops->event_open(gpu, &event));
    assert_ok(gpu->ops->event_record(gpu, event, stream));
    for (int i = 0; i < 50; i++, usleep(1000))
        ck_assert_int_eq(gpu->ops->event_test(gpu, event), SV_EAGAIN);
    gpu->ops->event_close(gpu, event);
}

/* All have posted, but worker 1's GPU is held up. So worker 0 has nothing left to launch. */
static void end_on_each_stream(struct worker *worker)
{
    struct sv_gpu *gpu = worker->gpu;
    struct team team = team_warm(worker, "10");
    struct rig rig = { gpu, gpu->ops, NULL };
    uint32_t *flag = rig_pinned(&rig, sizeof(*flag));
    void *streams[] = {
        [SV_ENDS_ON_CALLER_STREAM] = worker->stream, [SV_ENDS_ON_GROUP_STREAM] = NULL
    };
    assert_ok(sv_group_stream(team.group, &streams[SV_ENDS_ON_GROUP_STREAM]));
    for (uint32_t mode = SV_ENDS_ON_CALLER_STREAM; mode <= SV_ENDS_ON_GROUP_STREAM; mode++) {
        struct exercise sum = { .seed = mode, .count = 300001 };
        exercise_open(worker, &team, &sum);
        sum.collective.ends_on = mode;
        if (worker->rank == 1)
            assert_ok(gpu->ops->stream_wait_flag(gpu, team.group->pipeline->stream, flag, mode));
        post(&team, &sum);
        if (worker->rank == 0) {
            assert_held(gpu, streams[mode]);
            assert_ok(gpu->ops->stream_sync(
                gpu, streams[SV_ENDS_ON_CALLER_STREAM + SV_ENDS_ON_GROUP_STREAM - mode]));
        }
        job_meet(worker, 2);
        __atomic_store_n(flag, mode, __ATOMIC_RELEASE);
        assert_ok(gpu->ops->stream_sync(gpu, streams[mode]));
        assert_ok(sv_task_test(sum.task));
        exercise_finish(worker, &sum);
    }
    rig_free_pinned(&rig, flag);
}

START_TEST(the_stream_that_it_ends_on_waits_in_place_of_the_host)
{
    job_run(plan_on("AA"), end_on_each_stream);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(rig_load_nccl);
    return SUITE_RUN("stages, parking", the_caller_enqueues_all_and_may_then_free_memory,
                     the_engines_gpu_work_goes_on_beside_it_in_either_order,
                     a_stream_is_not_parked_for_long_and_the_operation_goes_on,
                     a_member_that_is_late_again_and_again_costs_one_start_of_nccl,
                     two_groups_that_are_parked_crosswise_go_on,
                     a_group_closes_while_the_stream_of_another_is_parked,
                     frees_do_not_stop_an_operation_that_the_engine_enqueues,
                     members_may_post_to_two_groups_in_different_orders,
                     overlapping_groups_run_any_mix_of_calls_waits_frees_and_cancels,
                     operations_on_one_buffer_take_effect_in_order,
                     the_stream_that_it_ends_on_waits_in_place_of_the_host);
}
