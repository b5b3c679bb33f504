/* A collective on GPU memory that fails releases its streams, leaves NaN in its outputs and says
 * why, and its group goes on. */
#include <stdlib.h>
#include <unistd.h>

#include "ps/node/internal.h"
#include "src/device/nccl.h"
#include "tests/collective/placements.h"

enum {
    SHORT_TIMEOUT_MS = 100
};

static void assert_goes_on(struct worker *worker, const struct team *team)
{
    job_meet(worker, worker->workers);
    exercise_run(worker, team, (struct exercise){ .seed = 77, .count = 1001 });
}

/* A call may have succeeded on some hosts. They hear of its failure by that of the next. */
static void assert_goes_on_soon(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .count = 5 };
    exercise_open(worker, team, &sum);
    job_meet(worker, worker->workers);
    int status = exercise_try(team, &sum);
    if (status != SV_OK)
        assert_fails(status, SV_EMISMATCH, "an earlier call has failed");
    exercise_close(worker, &sum);
    assert_goes_on(worker, team);
}

static void finish_failed(struct worker *worker, struct exercise *exercise, int status,
                          const char *words)
{
    assert_fails(sv_task_wait(exercise->task, SV_WAIT_DEFAULT), status, words);
    exercise_check_failed(worker, exercise);
    exercise_close(worker, exercise);
}

static void members_that_disagree_see_both_sides(struct worker *worker, const struct team *team)
{
    static const struct {
        struct exercise sides[2];
        const char *words[2];
    } cases[] = {
        { { { .count = 77 }, { .count = 700000 } }, { "77", "700000" } },
        { { { .count = 8 }, { .kind = SV_ALL_GATHER, .count = 8 } },
          { "all_reduce", "all_gather" } },
        { { { .kind = SV_REDUCE, .count = 8 }, { .kind = SV_REDUCE, .count = 8, .peer = 1 } },
          { "root 0", "root 1" } },
        { { { .count = 8 }, { .count = 8, .op = SV_OP_MAX } }, { "sum", "max" } },
        { { { .count = 8 }, { .count = 8, .dtype = SV_INT32 } }, { "float32", "int32" } },
        { { { .count = 8 }, { .kind = SV_ALL_TO_ALL, .count = 8 } },
          { "all_reduce", "all_to_all" } },
        { { { .count = 8 }, { .count = 0 } }, { "8", "0" } },
        { { { .kind = SV_BROADCAST, .count = 8 }, { .kind = SV_BROADCAST, .count = 8, .peer = 1 } },
          { "root 0", "root 1" } },
    };
    size_t step = placement_restarts_slowly() ? 3 : 1;
    for (size_t i = strlen(placement->name) % step; i < SV_COUNT_OF(cases); i += step) {
        struct exercise call = cases[i].sides[worker->rank == (int)i % team->size];
        exercise_open(worker, team, &call);
        job_meet(worker, team->size);
        exercise_post(team, &call);
        assert_fails(sv_task_wait(call.task, SV_WAIT_DEFAULT), SV_EMISMATCH, cases[i].words[0]);
        assert_error_says(cases[i].words[1]);
        if (call.dtype == SV_FLOAT32)
            exercise_check_failed(worker, &call);
        exercise_close(worker, &call);
        assert_goes_on(worker, team);
    }
}

/* Worker 0 expects one element less from its neighbour in the group than that sends. */
static void parts_of_an_uneven_all_to_all_must_agree(struct worker *worker, const struct team *team)
{
    struct exercise call = { .kind = SV_ALL_TO_ALL, .count = 8 };
    exercise_open(worker, team, &call);
    for (int i = 0; i < team->size; i++)
        call.in_counts[i] = call.out_counts[i] = call.count;
    if (worker->rank == 0) {
        call.out_counts[(sv_group_index(team->group) + 1) % team->size]--;
        call.out_bytes -= sizeof(float);
        memset(call.expected + call.out_at + call.out_bytes, call.expected[0], sizeof(float));
    }
    call.collective.kind = SV_ALL_TO_ALL_V;
    call.collective.count = 0;
    call.collective.in_counts = call.in_counts;
    call.collective.out_counts = call.out_counts;
    job_meet(worker, team->size);
    exercise_post(team, &call);
    if (worker->rank == 0 || sv_task_wait(call.task, SV_WAIT_DEFAULT) != SV_OK)
        finish_failed(worker, &call, SV_EMISMATCH, "all_to_all");
    else
        exercise_finish(worker, &call);
    assert_goes_on_soon(worker, team);
}

/* Worker 1's stream is busy, so none of the calls can have run when worker 0 cancels the first. */
static void a_cancel_leaves_nan_in_every_call_behind_it_and_spares_inputs(struct worker *worker,
                                                                          const struct team *team)
{
    struct exercise done = { .count = 500 }, calls[GPU_KINDS];
    exercise_open(worker, team, &done);
    for (enum sv_collective_kind kind = 0; kind < GPU_KINDS; kind++) {
        calls[kind] = (struct exercise){ .seed = kind, .kind = kind, .count = 501, .peer = 1 };
        exercise_open(worker, team, &calls[kind]);
    }
    job_meet(worker, team->size);
    exercise_post(team, &done);
    assert_ok(sv_task_wait(done.task, SV_WAIT_DEFAULT));
    if (worker->rank == 1)
        stream_hold(worker);
    for (size_t k = 0; k < GPU_KINDS; k++)
        exercise_post(team, &calls[k]);
    job_meet(worker, team->size);
    if (worker->rank == 0)
        sv_task_cancel(calls[0].task);
    if (worker->rank != 1)
        assert_fails(sv_task_wait(calls[0].task, SV_WAIT_DEFAULT), SV_ECANCELED, "worker 0");
    job_meet(worker, team->size);
    stream_let_go();
    for (size_t k = 0; k < GPU_KINDS; k++)
        finish_failed(worker, &calls[k], SV_ECANCELED, "worker 0 cancelled");
    exercise_finish(worker, &done);
    assert_goes_on(worker, team);
}

/* Worker 1's stream is busy, so all are still in the first call when worker 0 cancels the next. */
static void a_cancel_spares_the_calls_before_it(struct worker *worker, const struct team *team)
{
    struct exercise first = { .seed = 1, .count = 5000 }, next = { .seed = 2, .count = 10 };
    exercise_open(worker, team, &first);
    exercise_open(worker, team, &next);
    job_meet(worker, team->size);
    if (worker->rank == 1)
        stream_hold(worker);
    exercise_post(team, &first);
    exercise_post(team, &next);
    job_meet(worker, team->size);
    if (worker->rank == 0) {
        sv_task_cancel(next.task);
        usleep(20000);
    }
    job_meet(worker, team->size);
    stream_let_go();
    exercise_finish(worker, &first);
    finish_failed(worker, &next, SV_ECANCELED, "worker 0 cancelled");
    assert_goes_on(worker, team);
}

/* Worker 0 frees its running task. The others' hosts have gone on, and only their streams wait. */
static void the_next_call_reports_a_failure_that_a_stream_waited_for(struct worker *worker,
                                                                     const struct team *team)
{
    struct exercise sum = { .count = 3000 };
    exercise_open(worker, team, &sum);
    sum.collective.ends_on = worker->rank == 2 ? SV_ENDS_ON_HOST : SV_ENDS_ON_CALLER_STREAM;
    job_meet(worker, team->size);
    if (worker->rank == 1)
        stream_hold(worker);
    exercise_post(team, &sum);
    if (worker->rank == 2)
        assert_ok(sv_task_wait_stream(sum.task, worker->stream));
    job_meet(worker, team->size);
    if (worker->rank == 0) {
        sv_task_free(sum.task);
        sum.task = NULL;
    }
    if (worker->rank != 1)
        exercise_check_failed(worker, &sum);
    job_meet(worker, team->size);
    stream_let_go();
    exercise_check_failed(worker, &sum);
    assert_fails(exercise_try(team, &sum), SV_ECANCELED, "worker 0 cancelled");
    exercise_close(worker, &sum);
    assert_goes_on(worker, team);
}

/* The delays spread the cancels over the stages. Whoever succeeds has the right bytes. */
static void a_cancel_at_any_time_leaves_the_result_or_nan(struct worker *worker,
                                                          const struct team *team)
{
    for (uint64_t i = 0; i < GPU_KINDS; i += placement_restarts_slowly() ? 4 : 1) {
        struct exercise call = { .seed = i, .kind = i * 2 % GPU_KINDS, .count = 30000 };
        int canceller = (int)i % team->size;
        exercise_open(worker, team, &call);
        job_meet(worker, team->size);
        exercise_post(team, &call);
        if (worker->rank == canceller) {
            usleep(20U << i);
            sv_task_cancel(call.task);
        }
        if (sv_task_wait(call.task, SV_WAIT_DEFAULT) == SV_OK) {
            exercise_finish(worker, &call);
        } else {
            assert_blames(SV_ROLE_WORKER, canceller);
            finish_failed(worker, &call, SV_ECANCELED, "cancelled it");
        }
        assert_goes_on_soon(worker, team);
    }
}

static void aborting_a_group_releases_the_streams_of_all_who_wait(struct worker *worker,
                                                                  const struct team *kept)
{
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, &team, &sum);
    sum.collective.ends_on = SV_ENDS_ON_CALLER_STREAM;
    job_meet(worker, team.size);
    if (worker->rank != 1)
        exercise_post(&team, &sum);
    job_meet(worker, team.size);
    if (worker->rank == 0) {
        sv_group_abort(team.group);
        assert_fails(sv_task_test(sum.task), SV_ECANCELED, "cancelled it");
        assert_fails(exercise_try(&team, &sum), SV_ECLOSED, "aborted");
    }
    if (worker->rank != 1) {
        finish_failed(worker, &sum, SV_ECANCELED, "worker 0");
    } else {
        exercise_close(worker, &sum);
    }
    team_close(worker, &team);
    assert_goes_on(worker, kept);
}

/* Worker 0 closes a group that has a sum in flight, and the others come only after that. */
static void a_group_closes_while_the_stream_of_another_is_parked(struct worker *worker,
                                                                 const struct team *kept)
{
    if (placement->has_one_connection)
        return; /* the parked stream could hold up the other */
    struct team closed = team_warm(worker, placement->members);
    struct exercise sum = { .seed = 1, .count = 5000 }, lost = { .seed = 2, .count = 5000 };
    exercise_open(worker, kept, &sum);
    exercise_open(worker, &closed, &lost);
    job_meet(worker, kept->size);
    if (worker->rank == 0) {
        exercise_post(kept, &sum);
        exercise_post(&closed, &lost);
        sv_group_close(closed.group);
        assert_fails(sv_task_test(lost.task), SV_ECANCELED, "cancelled it");
    }
    job_meet(worker, kept->size);
    if (worker->rank != 0) {
        exercise_post(kept, &sum);
        sv_group_close(closed.group);
    }
    exercise_finish(worker, &sum);
    exercise_close(worker, &lost);
    assert_goes_on(worker, kept);
}

/* Worker 1 posts something else than the others replay. */
static void after_a_failed_replay_every_replay_gives_nan(struct worker *worker,
                                                         const struct team *kept)
{
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = worker->rank == 1 ? 999 : 1000 };
    exercise_open(worker, &team, &sum);
    void *graph = exercises_capture(worker, &team, &sum, 1);
    for (uint64_t turn = 0; turn < 2; turn++) {
        exercise_refill(worker, &team, &sum, turn);
        job_meet(worker, team.size);
        graph_launch(worker, graph);
        exercise_check_failed(worker, &sum);
        assert_fails(exercise_try(&team, &sum), SV_EMISMATCH, "999");
    }
    job_meet(worker, team.size);
    graph_close(worker, graph);
    exercise_close(worker, &sum);
    team_close(worker, &team);
    assert_goes_on(worker, kept);
}

static uint64_t swap_heartbeat(struct sv_member *member, uint64_t heartbeat_ms)
{
    SV_LOCK_GUARD(member->runtime);
    uint64_t before = member->settings.heartbeat_ms;
    member->settings.heartbeat_ms = heartbeat_ms;
    return before;
}

/* Worker 0 holds its lock, as a pass does whose allocation is held up by the free. Before that, its
 * replay outlasts the same time for a late peer. One placement will do for so slow a check. */
static void a_replay_fails_if_a_free_keeps_its_engine_from_it(struct worker *worker,
                                                              const struct team *kept)
{
    if (strcmp(placement->name, "a_host_each") != 0)
        return;
    struct sv_member *member = &worker->node->member;
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, &team, &sum);
    uint64_t heartbeat_ms = swap_heartbeat(member, 1000); /* the capture reads it */
    void *graph = exercises_capture(worker, &team, &sum, 1);
    swap_heartbeat(member, heartbeat_ms);
    job_meet(worker, team.size);
    if (worker->rank == 1)
        usleep(1500000);
    graph_launch(worker, graph);
    exercise_check(worker, &sum);
    job_meet(worker, team.size);
    if (worker->rank == 0)
        sv_runtime_lock(member->runtime);
    graph_launch(worker, graph);
    gpu_free_something(worker);
    if (worker->rank == 0)
        sv_runtime_unlock(member->runtime);
    exercise_check_failed(worker, &sum);
    assert_fails(exercise_try(&team, &sum), SV_ECANCELED, "worker 0 could not serve it");
    job_meet(worker, team.size);
    graph_close(worker, graph);
    exercise_close(worker, &sum);
    team_close(worker, &team);
    assert_goes_on(worker, kept);
}

static const struct sv_nccl_ops *nccl_ops;
static _Atomic int slow_aborts;

static void abort_slowly(struct sv_nccl *nccl)
{
    nccl_ops->abort(nccl);
    usleep(300000); /* NCCL releases its kernels first, and frees later */
    slow_aborts++;
}

/* An abort frees memory, which would hold up a later post until the others had made theirs. */
static void the_call_after_a_failure_leaves_no_abort_behind(struct worker *worker,
                                                            const struct team *team)
{
    if (strcmp(placement->name, "one_host_with_nccl") != 0)
        return;
    static struct sv_gpu_ops slow_gpu_ops;
    static struct sv_nccl_ops slow_nccl_ops;
    struct sv_gpu *gpu = worker->node->member.gpu;
    const struct sv_gpu_ops *ops = gpu->ops;
    nccl_ops = ops->nccl;
    slow_nccl_ops = *nccl_ops;
    slow_nccl_ops.abort = abort_slowly;
    slow_gpu_ops = *ops;
    slow_gpu_ops.nccl = &slow_nccl_ops;
    gpu->ops = &slow_gpu_ops;
    struct exercise sum = { .count = worker->rank == 1 ? 999 : 1000 };
    exercise_open(worker, team, &sum);
    assert_fails(exercise_try(team, &sum), SV_EMISMATCH, "999");
    struct exercise next = sum;
    next.collective.count = 999;
    assert_ok(exercise_try(team, &next));
    ck_assert_int_eq(slow_aborts, 1);
    gpu->ops = ops;
    job_meet(worker, team->size);
    exercise_close(worker, &sum);
}

/* Worker 0 alone has captured a call, and so cannot go on. The others would, and wait for it. */
static void one_member_that_has_captured_ends_the_group_for_all(struct worker *worker,
                                                                const struct team *kept)
{
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = worker->rank == 1 ? 999 : 1000 };
    exercise_open(worker, &team, &sum);
    if (worker->rank == 0)
        graph_close(worker, exercises_capture(worker, &team, &sum, 1));
    for (int call = 0; call < 4; call++, sum.collective.count = 999) {
        job_meet(worker, team.size);
        assert_fails(exercise_try(&team, &sum), SV_EMISMATCH, "999");
    }
    job_meet(worker, team.size);
    exercise_close(worker, &sum);
    team_close(worker, &team);
    assert_goes_on(worker, kept);
}

/* Worker 1 comes only when the others have given up. They wait for their streams alone. */
static void the_timeout_releases_the_streams_and_names_the_late(struct worker *worker,
                                                                const struct team *team)
{
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, team, &sum);
    sum.collective.ends_on = SV_ENDS_ON_CALLER_STREAM;
    job_meet(worker, team->size);
    if (worker->rank != 1)
        exercise_post(team, &sum);
    job_meet(worker, team->size);
    if (worker->rank != 1) {
        sv_group_set_timeout(team->group, SHORT_TIMEOUT_MS);
        exercise_check_failed(worker, &sum);
        sv_group_set_timeout(team->group, SV_WAIT_DEFAULT);
        assert_fails(sv_task_wait(sum.task, SV_WAIT_DEFAULT), SV_ECANCELED, "posted by worker 1");
        assert_blames(SV_ROLE_WORKER, 1);
    }
    job_meet(worker, team->size);
    /* The call that reports it counts, and fails for all. */
    for (int call = 0; call < (worker->rank == 1 ? 2 : 1); call++)
        assert_fails(exercise_try(team, &sum), SV_ECANCELED, "posted by worker 1");
    exercise_close(worker, &sum);
    assert_goes_on(worker, team);
}

/* Worker 1 gives host memory to the group's first call, for which the others give GPU memory. */
static void gpu_memory_does_not_meet_host_memory(struct worker *worker, const struct team *kept)
{
    struct team team = team_open(worker, placement->members);
    struct worker giver = *worker;
    if (worker->rank == 1)
        giver.gpu = NULL, giver.is_thread = false;
    struct exercise sum = { .count = 8 };
    exercise_open(&giver, &team, &sum);
    job_meet(worker, team.size);
    exercise_post(&team, &sum);
    assert_fails(sv_task_wait(sum.task, SV_WAIT_DEFAULT), SV_EMISMATCH, "on GPUs");
    exercise_close(&giver, &sum);
    assert_goes_on(worker, &team);
    team_close(worker, &team);
    assert_goes_on(worker, kept);
}

/* Worker 1 never posts the call, and recovers at once. */
static void recovering_releases_the_streams_and_the_group_starts_afresh(struct worker *worker,
                                                                        const struct team *team)
{
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, team, &sum);
    sum.collective.ends_on = SV_ENDS_ON_CALLER_STREAM;
    job_meet(worker, team->size);
    if (worker->rank != 1)
        exercise_post(team, &sum);
    job_meet(worker, team->size);
    if (worker->rank > 1)
        exercise_check_failed(worker, &sum);
    assert_ok(sv_node_recover(worker->node));
    if (worker->rank != 1) {
        ck_assert_int_ne(sv_task_wait(sum.task, SV_WAIT_DEFAULT), SV_OK);
        exercise_check_failed(worker, &sum);
    }
    exercise_close(worker, &sum);
    assert_goes_on(worker, team);
}

/* As when one thread posts while another is in the barrier that begins an epoch. */
static void a_call_ends_with_its_epoch(struct worker *worker, const struct team *team)
{
    const struct sv_member *member = &worker->node->member;
    struct exercise sum = { .count = 1000 };
    exercise_open(worker, team, &sum);
    job_meet(worker, team->size);
    if (worker->rank == 0) {
        exercise_post(team, &sum);
        sv_runtime_lock(member->runtime);
        ck_assert(sv_epoch_enter(member, sv_epoch_current(member) + 1));
        sv_runtime_unlock(member->runtime);
        assert_fails(sv_task_wait(sum.task, SV_WAIT_DEFAULT), SV_ECANCELED, "worker 0");
    }
    job_meet(worker, team->size);
    exercise_close(worker, &sum);
}

static void run_checks(void)
{
    static const struct check checks[] = {
        CHECK(the_call_after_a_failure_leaves_no_abort_behind), /* first: it counts all aborts */
        CHECK(members_that_disagree_see_both_sides),
        CHECK(parts_of_an_uneven_all_to_all_must_agree),
        CHECK(a_cancel_leaves_nan_in_every_call_behind_it_and_spares_inputs),
        CHECK(a_cancel_spares_the_calls_before_it),
        CHECK(the_next_call_reports_a_failure_that_a_stream_waited_for),
        CHECK(a_cancel_at_any_time_leaves_the_result_or_nan),
        CHECK(aborting_a_group_releases_the_streams_of_all_who_wait),
        CHECK(a_group_closes_while_the_stream_of_another_is_parked, .needs_processes = true),
        CHECK(after_a_failed_replay_every_replay_gives_nan),
        CHECK(a_replay_fails_if_a_free_keeps_its_engine_from_it),
        CHECK(one_member_that_has_captured_ends_the_group_for_all),
        CHECK(the_timeout_releases_the_streams_and_names_the_late),
        CHECK(gpu_memory_does_not_meet_host_memory),
        CHECK(recovering_releases_the_streams_and_the_group_starts_afresh),
        CHECK(a_call_ends_with_its_epoch), /* last, since it leaves the workers in two epochs */
        { 0 },
    };
    checks_run(placement_plan(), checks);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "failures of collectives on GPUs", run_checks);
}
