/* Process groups through real servers. It is built twice: as it is, and with the stand-ins.
 *
 * usage: test_groups VAN [gpu] */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/layout/blocks.h"
#include "tests/collective/exercise.h"
#include "tests/device/rig.h"
#include "tests/support/stop.h"

static bool on_gpu, emulated; /* RDMA runs in a slow guest */

static struct job_plan plan_of(int workers, int servers)
{
    return (struct job_plan){ .workers = workers, .servers = servers, .worker_gpus = on_gpu };
}

/* Every kind at each size, all of one size in flight at once. */
static void run_every_kind(struct worker *worker, const char *ranks, uint64_t most)
{
    struct team team = team_open(worker, ranks);
    const uint64_t sizes[] = { 0, 1, 7, 1000, most };
    uint64_t seed = strtoull(ranks, NULL, 10) * 100;
    for (size_t i = 0; team.group != NULL && i < SV_COUNT_OF(sizes); i++) {
        struct exercise exercises[SV_GATHER + 1];
        for (int kind = 0; kind <= SV_GATHER; kind++) {
            uint64_t count = sizes[i] - sizes[i] / 17 * (uint64_t)kind;
            exercises[kind] = exercise_draw(&team, kind, count, ++seed);
            exercise_start(worker, &team, &exercises[kind]);
        }
        for (int kind = SV_GATHER; kind >= 0; kind--)
            exercise_finish(worker, &exercises[kind]);
    }
}

static void run_on_subsets(struct worker *worker)
{
    const char *const lists[] = { "2031", "301", "1", "0123", "20", "132" };
    for (size_t i = 0; i < (emulated ? 3 : SV_COUNT_OF(lists)); i++)
        run_every_kind(worker, lists[i], emulated ? 20000 : 150000);
}

START_TEST(every_kind_gives_the_models_values_on_any_subset_in_any_order)
{
    struct job_plan plan = plan_of(4, 3);
    job_run(plan, run_on_subsets);
    plan.server_gpus = true;
    if (on_gpu)
        job_run(plan, run_on_subsets);
}
END_TEST

static void reduce_bits(struct worker *worker)
{
    struct team team = team_open(worker, "2031");
    exercise_run_bitwise(worker, &team, emulated ? 5001 : 300001);
}

START_TEST(bitwise_ops_reduce_every_integer_and_bool_on_one_host_and_through_relays)
{
    struct job_plan plan = plan_of(4, 1);
    if (!emulated)
        job_run(plan, reduce_bits);
    plan.hosts = "ABAB";
    job_run(plan, reduce_bits);
}
END_TEST

static void run_large(struct worker *worker)
{
    struct team team = team_open(worker, "10");
    uint64_t bytes = emulated ? SV_MIB : SV_MAX_BLOCK_BYTES;
    for (int kind = SV_ALL_REDUCE; kind <= SV_ALL_TO_ALL_V; kind++) {
        struct exercise exercise = exercise_draw(&team, kind, bytes / 8 + 1001, (uint64_t)kind);
        exercise.dtype = SV_INT64;
        exercise_run(worker, &team, exercise);
    }
}

START_TEST(one_server_may_hold_several_blocks_of_an_operation)
{
    job_run(plan_of(2, 1), run_large);
}
END_TEST

static void exchange_uneven_parts(struct worker *worker)
{
    struct team team = team_open(worker, "120");
    int empty_parts = 0, empty_outputs = 0;
    for (uint64_t seed = 0; seed < 24; seed++) {
        struct exercise exercise =
            exercise_draw(&team, SV_ALL_TO_ALL_V, seed % 4 ? 1 : 30000, seed);
        exercise_start(worker, &team, &exercise);
        empty_parts += exercise.count > 1 && exercise.out_counts[1] == 0;
        empty_outputs += exercise.collective.out == NULL;
        exercise_finish(worker, &exercise);
    }
    ck_assert(empty_parts > 0 && empty_outputs > 0);
}

START_TEST(an_uneven_all_to_all_may_have_empty_parts)
{
    job_run(plan_of(3, 2), exchange_uneven_parts);
}
END_TEST

static int finish(struct sv_group *group, const struct sv_collective *collective)
{
    struct sv_task *task;
    int status = sv_group_post(group, collective, &task);
    return status == SV_OK ? sv_task_finish(task) : status;
}

static void sum_in_rank_order(struct worker *worker)
{
    struct team team = team_open(worker, "201");
    const float terms[] = { 1e8F, 1, -1e8F }; /* 1 in the group's order */
    float value = terms[worker->rank];
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.count = 1;
    collective.in = collective.out = &value;
    assert_ok(finish(team.group, &collective));
    ck_assert_float_eq(value, 0);
}

START_TEST(terms_are_in_the_order_of_the_workers_ranks)
{
    job_run(plan_of(3, 1), sum_in_rank_order);
}
END_TEST

/* Around a ring in both directions, each member posting all its sends or all its receives first. */
static void send_and_receive(struct worker *worker)
{
    enum {
        MESSAGES = 5,
        SEQUENCE = 4,
    };
    const uint64_t counts[MESSAGES] = { 5, 5, emulated ? 40000 : 700000, 0, 5 };
    struct team team = team_open(worker, "201");
    int me = sv_group_index(team.group);
    struct exercise exercises[SEQUENCE][MESSAGES];
    for (int sequence = 0; sequence < SEQUENCE; sequence++) {
        for (uint64_t i = 0; i < MESSAGES; i++) {
            bool sends = sequence / 2 == me % 2;
            int peer = (me + 1 + sequence % 2) % team.size;
            exercises[sequence][i] =
                (struct exercise){ .seed = i + 10 * (uint64_t)(sends ? peer : me),
                                   .kind = sends ? SV_SEND : SV_RECEIVE,
                                   .peer = peer,
                                   .count = counts[i],
                                   .shared = sends };
            exercise_start(worker, &team, &exercises[sequence][i]);
        }
        if (sequence == 1) /* a collective does not queue behind them */
            exercise_run(worker, &team, exercise_draw(&team, SV_ALL_GATHER, 3, 99));
    }
    for (int sequence = 0; sequence < SEQUENCE; sequence++)
        for (int i = 0; i < MESSAGES; i++)
            exercise_finish(worker, &exercises[sequence][i]);
}

START_TEST(sends_meet_receives_in_order_and_both_ways_at_once)
{
    job_run(plan_of(3, 2), send_and_receive);
}
END_TEST

static void use_twins(struct worker *worker)
{
    struct team teams[] = { team_open(worker, "01"), team_open(worker, "01") };
    struct exercise exercises[] = { { .seed = 1, .count = 5000 }, { .seed = 2, .count = 5000 } };
    exercise_start(worker, &teams[worker->rank], &exercises[worker->rank]);
    ck_assert_int_eq(sv_task_wait(exercises[worker->rank].task, 100), SV_ETIMEDOUT);
    job_meet(worker, 2);
    exercise_start(worker, &teams[!worker->rank], &exercises[!worker->rank]);
    exercise_finish(worker, &exercises[0]);
    exercise_finish(worker, &exercises[1]);
}

START_TEST(two_groups_of_one_list_do_not_mix)
{
    job_run(plan_of(2, 1), use_twins);
}
END_TEST

static void disagree(struct worker *worker)
{
    const uint64_t many = emulated ? 50000 : 1000000;
    char many_text[24];
    snprintf(many_text, sizeof(many_text), "%zu", (size_t)many);
    const struct {
        struct exercise sides[2];
        const char *words[2];
    } cases[] = {
        { { { .kind = SV_ALL_REDUCE, .count = 8 }, { .kind = SV_ALL_GATHER, .count = 8 } },
          { "all_reduce", "all_gather" } },
        { { { .kind = SV_BARRIER }, { .kind = SV_BROADCAST, .count = 8 } },
          { "barrier", "broadcast" } },
        { { { .kind = SV_BROADCAST, .count = 8 }, { .kind = SV_BROADCAST, .count = 8, .peer = 1 } },
          { "root 0", "root 1" } },
        { { { .count = 77 }, { .count = 78 } }, { "77", "78" } },
        { { { .count = 77 }, { .count = many } }, { "77", many_text } }, /* cut differently */
        { { { .count = 8 }, { .count = 8, .dtype = SV_INT32 } }, { "float32", "int32" } },
        { { { .count = 8, .op = SV_OP_MAX }, { .count = 8, .op = SV_OP_MIN } }, { "max", "min" } },
    };
    struct team team = team_open(worker, "201");
    for (uint64_t i = 0; i < SV_COUNT_OF(cases); i++) {
        if (on_gpu && cases[i].sides[0].kind == SV_BARRIER) /* calls on GPUs count apart from it */
            continue;
        struct exercise exercise = cases[i].sides[worker->rank == (int)(i % 3)];
        exercise_start(worker, &team, &exercise);
        assert_fails(sv_task_wait(exercise.task, SV_WAIT_DEFAULT), SV_EMISMATCH, cases[i].words[0]);
        assert_error_says(cases[i].words[1]);
        exercise_close(worker, &exercise);
        exercise_run(worker, &team, exercise_draw(&team, SV_ALL_REDUCE, 60000, i));
    }
}

START_TEST(members_that_disagree_see_both_sides_and_go_on)
{
    job_run(plan_of(3, 2), disagree);
}
END_TEST

static void disagree_on_a_part(struct worker *worker)
{
    struct team team = team_open(worker, "01");
    float in[200] = { 0 }, out[200];
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = worker->rank == 0 ? SV_SEND : SV_RECEIVE;
    collective.peer = !worker->rank;
    collective.count = 77 + (uint64_t)worker->rank;
    collective.in = in;
    collective.out = out;
    assert_fails(finish(team.group, &collective), SV_EMISMATCH, "77");
    assert_error_says("78");

    /* Worker 0 sends 77 to worker 1, which expects 78. Then the errors cancel in the totals. */
    collective.kind = SV_ALL_TO_ALL_V;
    for (uint64_t cancel = 0; cancel < 2; cancel++) {
        const uint64_t sent[2][2] = { { 3, 77 }, { 5 + cancel, 9 } };
        const uint64_t expected[2][2] = { { 3, 5 }, { 78, 9 } };
        collective.in_counts = sent[worker->rank];
        collective.out_counts = expected[worker->rank];
        assert_fails(finish(team.group, &collective), SV_EMISMATCH, "worker");
    }
    exercise_run(worker, &team, exercise_draw(&team, SV_ALL_TO_ALL_V, 100, 1));
}

START_TEST(a_sender_and_a_receiver_that_disagree_both_fail)
{
    job_run(plan_of(2, 2), disagree_on_a_part);
}
END_TEST

#define assert_refused(good, change, words)                                                        \
    do {                                                                                           \
        struct sv_collective bad = (good);                                                         \
        struct sv_task *task_;                                                                     \
        change;                                                                                    \
        assert_fails(sv_group_post(team.group, &bad, &task_), SV_EINVAL, words);                   \
    } while (0)

static void give_bad_arguments(struct worker *worker)
{
    struct sv_group *group;
    int me = worker->rank;
    assert_fails(sv_group_open(worker->node, (int[]){ me, me }, 2, &group), SV_EINVAL, "twice");
    assert_fails(sv_group_open(worker->node, (int[]){ me, 7 }, 2, &group), SV_EINVAL, "7");
    assert_fails(sv_group_open(worker->node, (int[]){ me, -3 }, 2, &group), SV_EINVAL, "-3");
    assert_fails(sv_group_open(worker->node, (int[]){ !me }, 1, &group), SV_EINVAL, "is not in");
    assert_fails(sv_group_open(worker->node, &me, 0, &group), SV_EINVAL, "0");

    struct team team = { .size = 2 };
    assert_ok(sv_group_open(worker->node, NULL, 0, &team.group));
    ck_assert_int_eq(sv_group_size(team.group), 2);
    float values[32] = { 0 };
    struct sv_collective good = SV_COLLECTIVE_INIT;
    good.count = 4;
    good.in = values;
    good.out = values + 16;
    if (me == 0) { /* a call that is refused takes no turn */
        assert_refused(good, bad.kind = 99, "99");
        assert_refused(good, bad.dtype = 99, "99");
        assert_refused(good, bad.op = 99, "99");
        assert_refused(good, bad.ends_on = 99, "99");
        assert_refused(good, bad.dtype = SV_UINT8, "uint8");
        assert_refused(good, bad.op = SV_OP_COPY, "does not reduce");
        assert_refused(good, bad.op = SV_OP_BAND, "float32 has no band; bitwise ops take integers");
        assert_refused(good, (bad.op = SV_OP_BXOR, bad.dtype = SV_FLOAT8_E4M3), "has no bxor");
        assert_refused(good, bad.in = NULL, "in is");
        assert_refused(good, bad.out = NULL, "out is");
        assert_refused(good, bad.out = values + 1, "overlap");
        assert_refused(good, (bad.kind = SV_ALL_TO_ALL, bad.out = values), "overlap");
        assert_refused(good, (bad.kind = SV_ALL_GATHER, bad.count = UINT64_C(1) << 63),
                       "9223372036854775808");
        assert_refused(good, (bad.kind = SV_BROADCAST, bad.peer = 2), "2");
        assert_refused(good, (bad.kind = SV_SEND, bad.peer = -1), "-1");
        assert_refused(good, bad.kind = SV_ALL_TO_ALL_V, "counts");
    }
    exercise_run(worker, &team, exercise_draw(&team, SV_ALL_REDUCE, 10, 1));
}

START_TEST(bad_arguments_are_refused_and_the_group_goes_on)
{
    job_run(plan_of(2, 1), give_bad_arguments);
}
END_TEST

/* Each member comes late once. Worker 1 is no member. */
static void wait_at_barriers(struct worker *worker)
{
    struct team team = team_open(worker, "302");
    for (int i = 0; team.group != NULL && i < team.size; i++) {
        struct exercise barrier = { .kind = SV_BARRIER };
        if (worker->rank != team.ranks[i]) {
            exercise_start(worker, &team, &barrier);
            ck_assert_int_eq(sv_task_wait(barrier.task, 200), SV_ETIMEDOUT);
        }
        job_meet(worker, team.size);
        if (worker->rank == team.ranks[i])
            exercise_start(worker, &team, &barrier);
        exercise_finish(worker, &barrier);
    }
}

START_TEST(a_barrier_waits_for_every_member_and_no_other)
{
    job_run(plan_of(4, 2), wait_at_barriers);
}
END_TEST

/* A look at memory that the engine may be writing. */
__attribute__((no_sanitize("thread"))) static bool has_begun(const struct exercise *exercise)
{
    const volatile char *first = exercise->collective.out;
    return first != NULL && *first == exercise->expected[first - exercise->arena];
}

/* Worker 1 stops when its first results have come or, to leave nothing to timing, before the
 * server first asks for its bytes. Worker 0 is in both groups. */
static void pass_a_stopped_member(struct worker *worker)
{
    struct team slow = team_open(worker, "01"), fast = team_open(worker, "20");
    if (slow.group != NULL)
        exercise_run(worker, &slow, (struct exercise){ .kind = SV_BARRIER }); /* makes the links */
    for (int midway = 0; midway <= 1; midway++) {
        struct exercise large = { .dtype = SV_INT64, .count = emulated ? 300000 : 5000000 };
        if (worker->rank == 1)
            exercise_start(worker, &slow, &large);
        job_meet(worker, 3);
        if (worker->rank == 1) {
            while (midway && !has_begun(&large))
                usleep(100);
            raise(SIGSTOP);
        }
        if (worker->rank == 0 && !midway)
            await_stop(worker->pids->workers[1]);
        if (worker->rank == 0) {
            exercise_start(worker, &slow, &large);
            await_stop(worker->pids->workers[1]);
        }
        for (int kind = 0; fast.group != NULL && kind <= SV_GATHER; kind++)
            exercise_run(worker, &fast,
                         (struct exercise){ .kind = kind, .count = large.count / 20 });
        if (worker->rank == 0) {
            if (!midway && !emulated) /* a NIC serves a stopped process too */
                ck_assert_int_eq(sv_task_test(large.task), SV_EAGAIN);
            ck_assert_int_eq(kill(worker->pids->workers[1], SIGCONT), 0);
        }
        if (slow.group != NULL)
            exercise_finish(worker, &large);
    }
}

START_TEST(a_stopped_member_does_not_hold_up_another_group)
{
    struct job_plan plan = plan_of(3, 1);
    plan.heartbeat_ms = 120000; /* longer than a wait, so that its death cannot clear the way */
    job_run(plan, pass_a_stopped_member);
}
END_TEST

/* Workers 0, 1 and 2 share a host. */
static void reduce_within_hosts(struct worker *worker)
{
    const struct {
        const char *ranks, *use_nccl;
    } groups[] = { { "230", "02" }, { "13", "" }, { "21", "12" } };
    for (size_t i = 0; i < SV_COUNT_OF(groups); i++) {
        uint64_t before = job_stats(worker).nccl_calls;
        run_every_kind(worker, groups[i].ranks, 300000);
        ck_assert_int_eq(job_stats(worker).nccl_calls > before,
                         strchr(groups[i].use_nccl, '0' + worker->rank) != NULL);
    }
}

START_TEST(local_reduce_takes_the_members_on_a_host_and_no_other)
{
    struct job_plan plan = plan_of(4, 2);
    plan.hosts = "AAAB";
    plan.local_reduce = "on";
    job_run(plan, reduce_within_hosts);
}
END_TEST

/* While worker 1 has yet to post, worker 0's own stream waits only if it has been chosen. */
static void end_on_each_stream(struct worker *worker)
{
    struct sv_gpu *gpu = worker->gpu;
    struct team team = team_open(worker, "10");
    void *streams[] = {
        [SV_ENDS_ON_CALLER_STREAM] = worker->stream, [SV_ENDS_ON_GROUP_STREAM] = NULL
    };
    assert_ok(sv_group_stream(team.group, &streams[SV_ENDS_ON_GROUP_STREAM]));
    struct exercise exercise = { .count = 300001, .shared = true };
    exercise_run(worker, &team, exercise); /* makes the links and their buffers */
    for (int mode = SV_ENDS_ON_HOST; mode <= SV_ENDS_ON_GROUP_STREAM; mode++) {
        exercise.seed++;
        exercise_open(worker, &team, &exercise);
        exercise.collective.ends_on = mode;
        bool posts_first = worker->rank == 0 && mode == SV_ENDS_ON_HOST;
        if (posts_first)
            assert_ok(sv_group_post(team.group, &exercise.collective, &exercise.task));
        if (posts_first)
            assert_ok(gpu->ops->stream_sync(gpu, worker->stream));
        job_meet(worker, 2);
        if (!posts_first)
            assert_ok(sv_group_post(team.group, &exercise.collective, &exercise.task));
        if (mode != SV_ENDS_ON_HOST) {
            assert_ok(gpu->ops->stream_sync(gpu, streams[mode]));
            assert_ok(sv_task_test(exercise.task));
        }
        exercise_finish(worker, &exercise);
    }
}

START_TEST(an_operation_holds_the_stream_that_it_ends_on_and_no_other)
{
    struct job_plan plan = plan_of(2, 1);
    plan.server_gpus = true;
    job_run(plan, end_on_each_stream);
    plan.hosts = "AA";
    plan.local_reduce = "on";
    job_run(plan, end_on_each_stream);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    emulated = strcmp(job_van, "rdma") == 0;
    on_gpu = rig_choose_gpu(argc, argv, rig_load_nccl);
    int status = SUITE_RUN("groups", every_kind_gives_the_models_values_on_any_subset_in_any_order,
                           bitwise_ops_reduce_every_integer_and_bool_on_one_host_and_through_relays,
                           one_server_may_hold_several_blocks_of_an_operation,
                           an_uneven_all_to_all_may_have_empty_parts,
                           sends_meet_receives_in_order_and_both_ways_at_once,
                           members_that_disagree_see_both_sides_and_go_on);
    if (on_gpu)
        return status |
               SUITE_RUN("groups on a GPU", local_reduce_takes_the_members_on_a_host_and_no_other,
                         an_operation_holds_the_stream_that_it_ends_on_and_no_other);
    return status | SUITE_RUN("groups on the host", terms_are_in_the_order_of_the_workers_ranks,
                              two_groups_of_one_list_do_not_mix,
                              a_sender_and_a_receiver_that_disagree_both_fail,
                              bad_arguments_are_refused_and_the_group_goes_on,
                              a_barrier_waits_for_every_member_and_no_other,
                              a_stopped_member_does_not_hold_up_another_group);
}
