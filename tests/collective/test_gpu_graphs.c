/* Collectives on GPU memory are captured in graphs, and replayed among eager calls. */
#include <unistd.h>

#include "ps/collective/pipeline.h"
#include "tests/collective/placements.h"

static void refill_all(struct worker *worker, const struct team *team,
                       struct exercise exercises[GPU_KINDS], uint64_t turn)
{
    for (size_t k = 0; k < GPU_KINDS; k++)
        exercise_refill(worker, team, &exercises[k], turn);
}

static void check_all(struct worker *worker, const struct exercise exercises[GPU_KINDS])
{
    for (size_t k = 0; k < GPU_KINDS; k++)
        exercise_check(worker, &exercises[k]);
}

static void close_all(struct worker *worker, struct exercise exercises[GPU_KINDS], void *graph)
{
    job_meet(worker, worker->workers);
    graph_close(worker, graph);
    for (size_t k = 0; k < GPU_KINDS; k++)
        exercise_close(worker, &exercises[k]);
}

static void every_kind_replays_with_new_inputs_between_eager_calls(struct worker *worker,
                                                                   const struct team *team)
{
    const uint64_t counts[] = { 0, 7, 20011 };
    for (uint64_t i = 0; i < SV_COUNT_OF(counts); i++) {
        struct exercise exercises[GPU_KINDS];
        exercises_open(worker, team, exercises, counts[i], i + strlen(placement->name));
        void *graph = exercises_capture(worker, team, exercises, GPU_KINDS);
        for (uint64_t turn = 1; turn <= 3; turn++) {
            struct exercise before = exercise_draw(team, (3 * i + turn) % GPU_KINDS, 500, turn);
            struct exercise after = { .seed = turn, .count = 300 };
            exercise_open(worker, team, &before);
            exercise_open(worker, team, &after);
            refill_all(worker, team, exercises, turn);
            job_meet(worker, team->size);
            if (worker->rank == (int)turn - 1)
                usleep(2000);
            exercise_post(team, &before); /* which the stream does not wait for */
            graph_launch(worker, graph);
            exercise_post(team, &after);
            check_all(worker, exercises);
            exercise_finish(worker, &before);
            exercise_finish(worker, &after);
        }
        close_all(worker, exercises, graph);
    }
}

/* Worker 0's replay is behind a busy stream, and its later call and replay are on an idle one. */
static void calls_follow_a_replay_that_was_launched_on_another_stream(struct worker *worker,
                                                                      const struct team *team)
{
    struct exercise calls[] = { { .seed = 1, .count = 100 },
                                { .seed = 2, .count = 200 },
                                { .seed = 3, .count = 300 } };
    struct worker idle = *worker;
    assert_ok(worker->gpu->ops->stream_open(worker->gpu, &idle.stream));
    for (size_t i = 0; i < SV_COUNT_OF(calls); i++)
        exercise_open(i == 0 ? worker : &idle, team, &calls[i]);
    void *first = exercises_capture(worker, team, &calls[0], 1);
    void *last = exercises_capture(&idle, team, &calls[2], 1);
    for (uint64_t posts = 0; posts <= 1; posts++) {
        job_meet(worker, team->size);
        if (worker->rank == 0)
            stream_hold(worker);
        graph_launch(worker, first);
        if (posts)
            exercise_post(team, &calls[1]);
        graph_launch(&idle, last);
        assert_stream_waits(worker, idle.stream);
        job_meet(worker, team->size);
        stream_let_go();
        exercise_check(&idle, &calls[2]);
        exercise_check(worker, &calls[0]);
    }
    job_meet(worker, team->size);
    graph_close(worker, first);
    graph_close(worker, last);
    for (size_t i = 0; i < SV_COUNT_OF(calls); i++)
        exercise_finish(worker, &calls[i]);
    worker->gpu->ops->stream_close(worker->gpu, idle.stream);
}

static void one_member_may_replay_what_the_others_post(struct worker *worker,
                                                       const struct team *team)
{
    struct exercise exercises[GPU_KINDS];
    exercises_open(worker, team, exercises, 1003, 5);
    void *graph = worker->rank < 2 ? exercises_capture(worker, team, exercises, GPU_KINDS) : NULL;
    for (int turn = 0; turn < 3; turn++) {
        refill_all(worker, team, exercises, (uint64_t)turn);
        job_meet(worker, team->size);
        bool replays = worker->rank == turn % 2;
        if (replays)
            graph_launch(worker, graph);
        for (size_t k = 0; k < GPU_KINDS && !replays; k++)
            exercise_post(team, &exercises[k]);
        for (size_t k = 0; k < GPU_KINDS && !replays; k++)
            assert_ok(sv_task_wait(exercises[k].task, SV_WAIT_DEFAULT));
        check_all(worker, exercises);
    }
    job_meet(worker, team->size);
    if (graph != NULL)
        graph_close(worker, graph);
    for (size_t k = 0; k < GPU_KINDS; k++)
        exercise_close(worker, &exercises[k]);
}

/* Only worker 0 captures, so a call that counted or ran would put it out of step. */
static void a_captured_call_has_ended_and_has_done_nothing(struct worker *worker,
                                                           const struct team *team)
{
    struct sv_gpu *gpu = worker->gpu;
    if (worker->rank == 0) {
        struct exercise sum = { .count = 1, .in_place = true };
        float before, after;
        void *graph;
        exercise_open(worker, team, &sum);
        job_copy(worker, true, &before, sum.collective.out, sizeof(before));
        assert_ok(gpu->ops->capture_begin(gpu, worker->stream));
        exercise_post(team, &sum);
        assert_ok(sv_task_test(sum.task));
        assert_ok(sv_task_wait_stream(sum.task, worker->stream));
        assert_ok(gpu->ops->capture_end(gpu, worker->stream, &graph));
        job_copy(worker, true, &after, sum.collective.out, sizeof(after));
        ck_assert_float_eq(after, before);
        graph_close(worker, graph);
        exercise_close(worker, &sum);
    }
    job_meet(worker, team->size);
    exercise_run(worker, team, (struct exercise){ .kind = SV_ALL_GATHER, .count = 10 });
}

/* Each replay sums one's own counter, and then adds the sum to the counter: x becomes x + the sum
 * of all x. The host enqueues all replays before it looks. */
static void replays_run_back_to_back_with_no_help_from_their_caller(struct worker *worker,
                                                                    const struct team *team)
{
    enum {
        REPLAYS = 26 /* so that an even factor leaves some bits */
    };
    struct sv_gpu *gpu = worker->gpu;
    struct exercise sum = { .dtype = SV_INT64, .count = 1 };
    uint64_t value = (uint64_t)worker->rank + 1, total = 0, got;
    void *graph;
    exercise_open(worker, team, &sum);
    struct sv_operand both[] = { { (void *)sum.collective.in, 0, SV_INT64 },
                                 { sum.collective.out, 0, SV_INT64 } };
    struct sv_reduction add = { .dtype = SV_INT64,
                                .rows = 1,
                                .run = 1,
                                .in_count = 2,
                                .out_count = 1,
                                .in = both,
                                .out = both };
    job_copy(worker, true, both[0].data, &value, sizeof(value));
    assert_ok(gpu->ops->load_kernels(gpu));
    assert_ok(gpu->ops->capture_begin(gpu, worker->stream));
    exercise_post(team, &sum);
    assert_ok(gpu->ops->reduce(gpu, worker->stream, &add));
    assert_ok(gpu->ops->capture_end(gpu, worker->stream, &graph));
    job_meet(worker, team->size);
    for (int rank = 0; rank < team->size; rank++)
        total += (uint64_t)rank + 1;
    for (int i = 0; i < REPLAYS; i++, value += total, total *= (uint64_t)team->size + 1)
        graph_launch(worker, graph);
    if (!worker->is_thread)
        gpu_free_something(worker);
    job_copy(worker, true, &got, both[0].data, sizeof(got));
    ck_assert_uint_eq(got, value);
    job_meet(worker, team->size);
    graph_close(worker, graph);
    exercise_close(worker, &sum);
}

static void graphs_replay_in_any_order_that_the_members_share(struct worker *worker,
                                                              const struct team *team)
{
    struct exercise exercises[GPU_KINDS];
    void *graphs[GPU_KINDS];
    exercises_open(worker, team, exercises, 257, 3);
    for (size_t k = 0; k < GPU_KINDS; k++)
        graphs[k] = exercises_capture(worker, team, &exercises[k], 1);
    for (uint64_t stride = 2; stride <= 5; stride += 3) { /* prime to the number of kinds */
        refill_all(worker, team, exercises, stride);
        job_meet(worker, team->size);
        for (uint64_t i = 0; i < GPU_KINDS; i++)
            graph_launch(worker, graphs[i * stride % GPU_KINDS]);
        check_all(worker, exercises);
    }
    for (size_t k = 1; k < GPU_KINDS; k++)
        graph_close(worker, graphs[k]);
    close_all(worker, exercises, graphs[0]);
}

/* The second group's very first call is captured. */
static void a_graph_may_fork_to_the_streams_of_two_groups(struct worker *worker,
                                                          const struct team *team)
{
    struct sv_gpu *gpu = worker->gpu;
    struct team teams[] = { *team, team_open(worker, placement->members) };
    struct exercise sums[] = { { .seed = 1, .count = 5000 }, { .seed = 2, .count = 7000 } };
    void *streams[2], *events[2], *graph;
    for (int i = 0; i < 2; i++) {
        exercise_open(worker, &teams[i], &sums[i]);
        sums[i].collective.ends_on = SV_ENDS_ON_GROUP_STREAM;
        assert_ok(sv_group_stream(teams[i].group, &streams[i]));
        assert_ok(gpu->ops->event_open(gpu, &events[i]));
    }
    assert_ok(gpu->ops->capture_begin(gpu, worker->stream));
    for (int i = 0; i < 2; i++)
        exercise_post(&teams[i], &sums[i]);
    for (int i = 0; i < 2; i++) {
        assert_ok(gpu->ops->event_record(gpu, events[i], streams[i]));
        assert_ok(gpu->ops->stream_wait_event(gpu, worker->stream, events[i]));
    }
    assert_ok(gpu->ops->capture_end(gpu, worker->stream, &graph));
    for (uint64_t turn = 1; turn <= 2; turn++) {
        for (int i = 0; i < 2; i++)
            exercise_refill(worker, &teams[i], &sums[i], turn);
        job_meet(worker, team->size);
        graph_launch(worker, graph);
        for (int i = 0; i < 2; i++)
            exercise_check(worker, &sums[i]);
    }
    job_meet(worker, team->size);
    graph_close(worker, graph);
    for (int i = 0; i < 2; i++) {
        gpu->ops->event_close(gpu, events[i]);
        exercise_close(worker, &sums[i]);
    }
    team_close(worker, &teams[1]);
}

static int count_pipelines(const struct team *team)
{
    const struct sv_groups *groups = team->group->groups;
    SV_LOCK_GUARD(groups->member->runtime);
    int count = 0;
    for (const struct sv_pipeline *each = groups->pipelines; each != NULL; each = each->next)
        count++;
    return count;
}

/* With NCCL a closed group's memory stays until the abort, and so for a moment in any case. */
static void closed_groups_do_not_pile_up_beside_a_captured_one(struct worker *worker,
                                                               const struct team *team)
{
    if (placement->local_reduce != NULL)
        return;
    struct exercise sum = { .count = 100 };
    exercise_open(worker, team, &sum);
    graph_close(worker, exercises_capture(worker, team, &sum, 1));
    exercise_close(worker, &sum);
    int before = count_pipelines(team);
    for (int i = 0; i < 3; i++)
        sv_group_close(team_warm(worker, placement->members).group);
    ck_assert_int_le(count_pipelines(team), before + 1);
}

static void run_checks(void)
{
    static const struct check checks[] = {
        CHECK(a_captured_call_has_ended_and_has_done_nothing),
        CHECK(every_kind_replays_with_new_inputs_between_eager_calls),
        CHECK(calls_follow_a_replay_that_was_launched_on_another_stream),
        CHECK(one_member_may_replay_what_the_others_post),
        CHECK(replays_run_back_to_back_with_no_help_from_their_caller),
        CHECK(graphs_replay_in_any_order_that_the_members_share),
        CHECK(a_graph_may_fork_to_the_streams_of_two_groups),
        CHECK(closed_groups_do_not_pile_up_beside_a_captured_one, .needs_processes = true),
        { 0 },
    };
    checks_run(placement_plan(), checks);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "collectives in graphs", run_checks);
}
