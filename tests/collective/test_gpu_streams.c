/* A collective on GPU memory is enqueued whole: the host goes on, and may do anything meanwhile.
 * A post that waited for what these checks withhold would never return. */
#include <pthread.h>
#include <unistd.h>

#include "tests/collective/placements.h"

static void finish_all(struct worker *worker, struct exercise *exercises, size_t count)
{
    for (size_t i = 0; i < count; i++)
        exercise_finish(worker, &exercises[i]);
}

static void post_for_the_stream(struct worker *worker, const struct team *team,
                                struct exercise exercises[GPU_KINDS])
{
    for (size_t i = 0; i < GPU_KINDS; i++) {
        exercises[i].collective.ends_on = i % 2 == 0 ? SV_ENDS_ON_CALLER_STREAM : SV_ENDS_ON_HOST;
        exercise_post(team, &exercises[i]);
        if (i % 2 != 0)
            assert_ok(sv_task_wait_stream(exercises[i].task, worker->stream));
    }
}

static void no_kind_waits_on_the_host_for_a_late_peer(struct worker *worker,
                                                      const struct team *team)
{
    for (int late = 0; late < team->size; late += team->size - 1) {
        struct exercise exercises[GPU_KINDS];
        exercises_open(worker, team, exercises, 3001, (uint64_t)late);
        job_meet(worker, team->size);
        if (worker->rank != late) {
            post_for_the_stream(worker, team, exercises);
            assert_stream_waits(worker, worker->stream);
            ck_assert_int_eq(sv_task_test(exercises[SV_ALL_REDUCE].task), SV_EAGAIN);
        }
        job_meet(worker, team->size);
        if (worker->rank == late)
            post_for_the_stream(worker, team, exercises);
        for (size_t i = 0; i < GPU_KINDS; i++) /* before any wait for a task */
            exercise_check(worker, &exercises[i]);
        finish_all(worker, exercises, GPU_KINDS);
    }
}

static void enqueue_copy(struct worker *worker, void *to, const void *from, uint64_t bytes)
{
    struct sv_gpu_copy copy = { to, from, bytes, 1, bytes, bytes };
    assert_ok(worker->gpu->ops->copy(worker->gpu, worker->stream, &copy));
}

/* The inputs arrive only behind what keeps the stream busy. */
static void no_kind_waits_on_the_host_for_a_busy_stream(struct worker *worker,
                                                        const struct team *team)
{
    struct exercise exercises[GPU_KINDS], sources[GPU_KINDS];
    exercises_open(worker, team, exercises, 2003, 7);
    exercises_open(worker, team, sources, 2003, 7);
    for (size_t i = 0; i < GPU_KINDS; i++)
        assert_ok(worker->gpu->ops->zero(worker->gpu, worker->stream, exercises[i].arena,
                                         exercises[i].arena_bytes));
    job_meet(worker, team->size);
    stream_hold(worker);
    for (size_t i = 0; i < GPU_KINDS; i++)
        enqueue_copy(worker, exercises[i].arena, sources[i].arena, sources[i].arena_bytes);
    post_for_the_stream(worker, team, exercises);
    job_meet(worker, team->size);
    ck_assert_int_eq(sv_task_test(exercises[0].task), SV_EAGAIN);
    stream_let_go();
    finish_all(worker, exercises, GPU_KINDS);
    for (size_t i = 0; i < GPU_KINDS; i++)
        exercise_close(worker, &sources[i]);
}

static void the_callers_stream_waits_only_if_the_call_ends_on_it(struct worker *worker,
                                                                 const struct team *team)
{
    void *streams[] = { [SV_ENDS_ON_HOST] = NULL,
                        [SV_ENDS_ON_CALLER_STREAM] = worker->stream,
                        [SV_ENDS_ON_GROUP_STREAM] = NULL };
    assert_ok(sv_group_stream(team->group, &streams[SV_ENDS_ON_GROUP_STREAM]));
    for (enum sv_ends_on mode = SV_ENDS_ON_HOST; mode <= SV_ENDS_ON_GROUP_STREAM; mode++) {
        struct exercise sum = { .seed = mode, .count = 30001 };
        exercise_open(worker, team, &sum);
        sum.collective.ends_on = mode;
        job_meet(worker, team->size);
        if (worker->rank == 0) {
            exercise_post(team, &sum);
            if (mode != SV_ENDS_ON_CALLER_STREAM)
                stream_sync(worker, worker->stream);
            if (mode != SV_ENDS_ON_HOST)
                assert_stream_waits(worker, streams[mode]);
        }
        job_meet(worker, team->size);
        if (worker->rank != 0)
            exercise_post(team, &sum);
        if (mode != SV_ENDS_ON_HOST) {
            stream_sync(worker, streams[mode]);
            exercise_check(worker, &sum);
        }
        exercise_finish(worker, &sum);
    }
}

static void a_wait_names_the_member_that_is_late(struct worker *worker, const struct team *team)
{
    const int late = 1;
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, team, &sum);
    job_meet(worker, team->size);
    if (worker->rank != late) {
        exercise_post(team, &sum);
        job_await_reason(sum.task, "has not been posted by worker 1");
        assert_blames(SV_ROLE_WORKER, late);
        assert_error_says("all_reduce in the group ");
    }
    job_meet(worker, team->size);
    if (worker->rank == late)
        exercise_post(team, &sum);
    exercise_finish(worker, &sum);
}

static void *stall(void *argument)
{
    struct worker *worker = argument;
    gpu_free_something(worker);
    assert_ok(worker->gpu->ops->load_kernels(worker->gpu));
    return NULL;
}

/* A free holds the driver until the stream is released, so that must need no CUDA call. */
static void frees_and_kernel_loads_may_wait_for_a_parked_stream(struct worker *worker,
                                                                const struct team *team)
{
    for (int late = 0; late < team->size; late += team->size - 1) {
        struct exercise exercises[GPU_KINDS];
        pthread_t thread;
        void *data;
        exercises_open(worker, team, exercises, late == 0 ? 50001 : 11, (uint64_t)late);
        job_meet(worker, team->size);
        if (worker->rank == late)
            usleep(30000);
        post_for_the_stream(worker, team, exercises);
        ck_assert_int_eq(pthread_create(&thread, NULL, stall, worker), 0);
        usleep(5000);
        assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, 8 * SV_MIB, &data));
        ck_assert_int_eq(pthread_join(thread, NULL), 0);
        finish_all(worker, exercises, GPU_KINDS);
    }
}

static void a_post_may_wait_for_a_free_on_another_thread(struct worker *worker,
                                                         const struct team *team)
{
    struct exercise sums[] = { { .seed = 1, .count = 5000 }, { .seed = 2, .count = 7000 } };
    pthread_t thread;
    exercise_open(worker, team, &sums[0]);
    exercise_open(worker, team, &sums[1]);
    job_meet(worker, team->size);
    if (worker->rank == 1)
        usleep(30000);
    exercise_post(team, &sums[0]);
    ck_assert_int_eq(pthread_create(&thread, NULL, stall, worker), 0);
    usleep(5000);
    exercise_post(team, &sums[1]);
    ck_assert_int_eq(pthread_join(thread, NULL), 0);
    finish_all(worker, sums, 2);
}

static void a_barrier_follows_the_calls_before_it(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .count = 1000 }, barrier = { .kind = SV_BARRIER };
    exercise_open(worker, team, &sum);
    exercise_open(worker, team, &barrier);
    barrier.collective.memory = SV_MEMORY_HOST;
    job_meet(worker, team->size);
    if (worker->rank == 0)
        stream_hold(worker);
    exercise_post(team, &sum);
    exercise_post(team, &barrier);
    ck_assert_int_eq(sv_task_wait(barrier.task, 20), SV_ETIMEDOUT);
    job_meet(worker, team->size);
    stream_let_go();
    assert_ok(sv_task_wait(barrier.task, SV_WAIT_DEFAULT));
    assert_ok(sv_task_test(sum.task));
    exercise_finish(worker, &sum);
    exercise_close(worker, &barrier);
}

static void note_the_end(void *context, int status)
{
    *(_Atomic int *)context = status;
}

static void a_task_ends_though_nobody_looks_at_it(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .count = 1000 };
    _Atomic int status = SV_EAGAIN;
    exercise_start(worker, team, &sum);
    assert_ok(sv_task_on_end(sum.task, note_the_end, &status));
    while (status == SV_EAGAIN)
        usleep(200);
    assert_ok(status);
    exercise_check(worker, &sum);
    exercise_close(worker, &sum);
}

/* Worker 0 posts a message after a sum, and worker 1 joins the sum only when it has the message. */
static void a_message_passes_a_parked_sum(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .seed = 1, .count = 30000, .in_place = true };
    struct exercise message = { .kind = worker->rank == 0 ? SV_SEND : SV_RECEIVE, .count = 30000 };
    while (worker->rank < 2 && team->ranks[message.peer] != !worker->rank)
        message.peer++;
    if (placement->has_one_connection)
        return; /* it could pass nothing */
    exercise_open(worker, team, &sum);
    if (worker->rank == 1)
        exercise_run(worker, team, message);
    if (worker->rank == 0)
        exercise_open(worker, team, &message);
    exercise_post(team, &sum);
    if (worker->rank == 0) {
        exercise_post(team, &message);
        gpu_free_something(worker);
        exercise_finish(worker, &message);
    }
    exercise_finish(worker, &sum);
}

static struct sv_item push_of(struct worker *worker, const struct exercise *push)
{
    struct sv_item item = job_item(job_tensor(worker, "w", SV_FLOAT32, push->count, 0), NULL);
    item.memory = SV_MEMORY_GPU;
    item.in = push->collective.in;
    item.out = push->collective.out;
    return item;
}

/* Worker 0 has the push and the sum in flight together; the others finish one, and then begin the
 * other. The push needs the engine's CUDA calls, which the free holds up. */
static void pushes_and_sums_go_on_side_by_side_in_either_order(struct worker *worker,
                                                               const struct team *team)
{
    for (uint64_t turn = 0; turn < 3; turn++) {
        bool first_pushes = turn < 2, others_push_first = turn == 1;
        bool pushes_first = worker->rank == 0 ? first_pushes : others_push_first;
        struct exercise sum = { .seed = turn, .count = 30000 }, push = { .seed = 9, .count = 1000 };
        exercise_open(worker, team, &sum);
        exercise_open(worker, team, &push);
        struct sv_item item = push_of(worker, &push);
        if (worker->rank != 0)
            usleep(10000);
        for (int step = 0; step < 2; step++) {
            struct exercise *next = pushes_first == (step == 0) ? &push : &sum;
            if (next == &push)
                push.task = job_post(worker, &item);
            else
                exercise_post(team, &sum);
            if (worker->rank != 0)
                assert_ok(sv_task_wait(next->task, SV_WAIT_DEFAULT));
        }
        gpu_free_something(worker);
        exercise_finish(worker, &sum);
        exercise_finish(worker, &push);
    }
}

/* Worker 0's replay and free wait for the others, who come late. Its engine must serve the replay,
 * although the free holds up the CUDA calls for its push. An earlier push has grown its heaps. */
static void a_free_may_wait_for_a_replay_beside_a_push(struct worker *worker,
                                                       const struct team *all)
{
    (void)all;
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = 30000 }, push = { .seed = 9, .count = 1000 };
    exercise_open(worker, &team, &sum);
    exercise_open(worker, &team, &push);
    struct sv_item item = push_of(worker, &push);
    struct sv_task *earlier = job_post(worker, &item);
    assert_ok(sv_task_wait(earlier, SV_WAIT_DEFAULT));
    sv_task_free(earlier);
    exercise_refill(worker, &team, &push, 1);
    stream_sync(worker, worker->stream);
    void *graph = exercises_capture(worker, &team, &sum, 1);
    job_meet(worker, team.size);
    if (worker->rank != 0)
        usleep(20000);
    push.task = job_post(worker, &item);
    graph_launch(worker, graph);
    gpu_free_something(worker);
    assert_ok(sv_task_wait(push.task, SV_WAIT_DEFAULT));
    exercise_check(worker, &sum);
    exercise_finish(worker, &push);
    job_meet(worker, team.size);
    graph_close(worker, graph);
    exercise_close(worker, &sum);
    team_close(worker, &team);
}

static void run_checks(void)
{
    static const struct check checks[] = {
        CHECK(no_kind_waits_on_the_host_for_a_late_peer),
        CHECK(no_kind_waits_on_the_host_for_a_busy_stream),
        CHECK(the_callers_stream_waits_only_if_the_call_ends_on_it),
        CHECK(a_wait_names_the_member_that_is_late),
        CHECK(a_barrier_follows_the_calls_before_it),
        CHECK(a_task_ends_though_nobody_looks_at_it),
        CHECK(frees_and_kernel_loads_may_wait_for_a_parked_stream, .needs_processes = true),
        CHECK(a_post_may_wait_for_a_free_on_another_thread, .needs_processes = true),
        CHECK(a_message_passes_a_parked_sum, .needs_processes = true),
        CHECK(pushes_and_sums_go_on_side_by_side_in_either_order, .needs_processes = true),
        CHECK(a_free_may_wait_for_a_replay_beside_a_push, .needs_processes = true),
        { 0 },
    };
    checks_run(placement_plan(), checks);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "collectives and streams", run_checks);
}
