/* The values and the costs of collectives that go through the hosts' stages. */
#include <unistd.h>

#include "ps/node/internal.h"
#include "tests/collective/placements.h"

/* Those that are combined or spread inside each host. */
static const enum sv_collective_kind kinds[] = { SV_ALL_REDUCE, SV_REDUCE_SCATTER, SV_ALL_GATHER,
                                                 SV_BROADCAST, SV_REDUCE };

/* hosts has a letter for each worker. */
static struct job_plan plan_on(const char *hosts)
{
    struct job_plan plan = job_nccl_plan(hosts);
    plan.servers = 0;
    return plan;
}

static const char *members; /* of the group, in its order */

static void run_every_kind(struct worker *worker)
{
    struct team team = team_open(worker, members);
    const uint64_t sizes[] = { 5, 1, 1003, 280000 };
    for (uint64_t i = 0, seed = (uint64_t)team.size * 100; i < SV_COUNT_OF(sizes); i++) {
        struct exercise exercises[SV_COUNT_OF(kinds)];
        for (size_t k = 0; k < SV_COUNT_OF(kinds); k++) {
            bool has_rows = kinds[k] == SV_REDUCE_SCATTER || kinds[k] == SV_ALL_GATHER;
            exercises[k] = exercise_draw(&team, kinds[k], sizes[i] * (has_rows ? 1 : 3), ++seed);
            exercise_open(worker, &team, &exercises[k]);
        }
        for (size_t k = 0; k < SV_COUNT_OF(kinds); k++)
            exercise_post(&team, &exercises[k]);
        for (size_t k = SV_COUNT_OF(kinds); k-- > 0;)
            exercise_finish(worker, &exercises[k]);
    }
    int neighbours = 0;
    for (int rank = 0; rank < worker->workers; rank++)
        neighbours += sv_peer_shares_host(sv_member_worker(&worker->node->member, rank));
    ck_assert_int_eq(job_stats(worker).nccl_calls > 0, neighbours > 1);
}

START_TEST(every_kind_gives_the_models_values_on_hosts_of_any_sizes)
{
    const struct {
        const char *hosts, *members;
        int servers;
    } jobs[] = { { "AAA", "201", 0 },
                 { "ABAB", "3012", 2 },
                 { "AAABBC", "350142", 0 },
                 { "ABAABA", "405213", 0 } };
    for (size_t i = 0; i < SV_COUNT_OF(jobs); i++) {
        struct job_plan plan = plan_on(jobs[i].hosts);
        plan.servers = jobs[i].servers;
        members = jobs[i].members;
        job_run(plan, run_every_kind);
    }
}
END_TEST

static void reduce_bits(struct worker *worker)
{
    struct team team = team_warm(worker, "201");
    uint64_t calls = job_stats(worker).nccl_calls;
    exercise_run_bitwise(worker, &team, 300001);
    ck_assert(worker->rank == 2 || job_stats(worker).nccl_calls >= calls + 27);
    exercise_run(worker, &team,
                 (struct exercise){ .dtype = SV_UINT8, .op = SV_OP_BXOR, .count = 9 * SV_MIB + 1 });
}

START_TEST(bitwise_ops_go_through_the_stages_though_nccl_has_none)
{
    job_run(plan_on("AAA"), reduce_bits);
    job_run(plan_on("AAB"), reduce_bits);
}
END_TEST

static void count_a_bucket(struct worker *worker)
{
    struct team team = team_warm(worker, "0123");
    struct sv_stats before = job_stats(worker);
    exercise_run(worker, &team, (struct exercise){ .dtype = SV_INT64, .count = 25 * SV_MIB / 8 });
    struct sv_stats after = job_stats(worker);
    ck_assert_uint_le(after.nccl_calls - before.nccl_calls, 16);
    ck_assert_uint_eq(after.pushed_bytes - before.pushed_bytes, 25 * SV_MIB / 2);
    /* Links that carry bytes lead to its own host and rail; the group's empty rounds use rail 0. */
    const struct sv_peer *across = sv_member_worker(&worker->node->member, 3 - worker->rank);
    ck_assert_ptr_null(sv_peer_link(across));
}

START_TEST(a_bucket_takes_sixteen_nccl_calls_at_most_and_stays_on_its_rail)
{
    job_run(plan_on("AABB"), count_a_bucket);
}
END_TEST

static void go_round_the_ring(struct worker *worker)
{
    struct team team = team_warm(worker, "201");
    for (size_t k = 0; k < SV_COUNT_OF(kinds); k++) {
        bool has_rows = kinds[k] == SV_REDUCE_SCATTER || kinds[k] == SV_ALL_GATHER;
        exercise_run(worker, &team,
                     (struct exercise){ .seed = k,
                                        .kind = kinds[k],
                                        .dtype = SV_INT64,
                                        .peer = (int)k % 3,
                                        .count = 37 * SV_MIB / 8 / (has_rows ? 3 : 1) + 1,
                                        .in_place = true });
    }
}

START_TEST(an_operation_may_have_more_segments_than_a_caller_enqueues)
{
    job_run(plan_on("AAB"), go_round_the_ring);
}
END_TEST

/* Each of four workers gives its term for every element, and all get the same result. */
static void reduce_halves(struct worker *worker, const struct team *team, enum sv_dtype dtype,
                          enum sv_op op, const uint16_t terms[4], uint16_t expected)
{
    for (int scatters = 0; scatters <= 1; scatters++) {
        struct exercise exercise = { .kind = scatters ? SV_REDUCE_SCATTER : SV_ALL_REDUCE,
                                     .dtype = SV_BFLOAT16,
                                     .op = op,
                                     .count = scatters ? 1 : 4 };
        uint16_t own = terms[worker->rank], in[] = { own, own, own, own }, out;
        exercise_open(worker, team, &exercise);
        exercise.collective.dtype = dtype;
        job_copy(worker, true, (void *)exercise.collective.in, in, sizeof(in));
        exercise_post(team, &exercise);
        assert_ok(sv_task_wait(exercise.task, SV_WAIT_DEFAULT));
        job_copy(worker, true, &out, exercise.collective.out, sizeof(out));
        ck_assert_uint_eq(out, expected);
        exercise_close(worker, &exercise);
    }
}

static void add_halves(struct worker *worker)
{
    struct team team = team_open(worker, "0123");
    const uint16_t big_and_ones[] = { 0x4380, 0, 0x3f80, 0x3f80 }; /* 256 + 1 is 256 in bfloat16 */
    const uint16_t largest[] = { 0x7bff, 0x7bff, 0x7bff, 0x7bff };
    const uint16_t smallest[] = { 1, 1, 1, 1 }, subnormal[] = { 10, 2, 2, 2 };
    reduce_halves(worker, &team, SV_BFLOAT16, SV_OP_SUM, big_and_ones, 0x4381);
    reduce_halves(worker, &team, SV_FLOAT16, SV_OP_AVG, largest, largest[0]);
    reduce_halves(worker, &team, SV_FLOAT16, SV_OP_AVG, smallest, smallest[0]);
    reduce_halves(worker, &team, SV_FLOAT16, SV_OP_AVG, subnormal, 4);
}

START_TEST(sixteen_bit_floats_add_in_float32_and_a_mean_keeps_their_range)
{
    job_run(plan_on("ABBB"), add_halves);
    job_run(plan_on("AABB"), add_halves);
    job_run(plan_on("AAAA"), add_halves);
}
END_TEST

static void disagree(struct worker *worker)
{
    const struct {
        struct exercise sides[2];
        const char *words[2];
    } cases[] = {
        { { { .kind = SV_ALL_REDUCE, .count = 8 }, { .kind = SV_ALL_GATHER, .count = 8 } },
          { "all_reduce", "all_gather" } },
        { { { .count = 77 }, { .count = 700000 } }, { "77", "700000" } },
        { { { .kind = SV_REDUCE, .count = 8 }, { .kind = SV_REDUCE, .count = 8, .peer = 1 } },
          { "root 0", "root 1" } },
        { { { .count = 8 }, { .kind = SV_ALL_TO_ALL, .count = 8 } },
          { "all_reduce", "all_to_all" } },
    };
    struct team team = team_warm(worker, "2031");
    for (uint64_t i = 0; i < SV_COUNT_OF(cases); i++) {
        bool is_odd = worker->rank == (int)(i % 4);
        struct exercise first = cases[i].sides[is_odd];
        struct exercise next = { .seed = i, .count = 60000, .in_place = true };
        exercise_open(worker, &team, &first);
        exercise_open(worker, &team, &next);
        exercise_post(&team, &first);
        assert_fails(sv_task_wait(first.task, SV_WAIT_DEFAULT), SV_EMISMATCH, cases[i].words[0]);
        assert_error_says(cases[i].words[1]);
        exercise_post(&team, &next);
        exercise_finish(worker, &next);
        exercise_close(worker, &first);
    }
}

START_TEST(members_that_disagree_see_both_sides_and_the_next_operation_succeeds)
{
    job_run(plan_on("AABB"), disagree);
}
END_TEST

/* The closed group's communicator is aborted half a second later, behind the waiting stream. */
static void come_late_after_a_close(struct worker *worker)
{
    struct team team = team_warm(worker, "01"), closed = team_warm(worker, "10");
    struct exercise sum = { .count = 100 };
    exercise_open(worker, &team, &sum);
    team_close(worker, &closed);
    if (worker->rank == 0)
        usleep((worker->opts.heartbeat_ms + 1000) * 1000);
    exercise_post(&team, &sum);
    exercise_finish(worker, &sum);
}

START_TEST(closing_a_group_does_not_fail_another_that_waits_for_a_late_member)
{
    struct job_plan plan = plan_on("AA");
    plan.heartbeat_ms = 2000;
    job_run(plan, come_late_after_a_close);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(rig_load_nccl);
    return SUITE_RUN("stages", every_kind_gives_the_models_values_on_hosts_of_any_sizes,
                     bitwise_ops_go_through_the_stages_though_nccl_has_none,
                     a_bucket_takes_sixteen_nccl_calls_at_most_and_stays_on_its_rail,
                     an_operation_may_have_more_segments_than_a_caller_enqueues,
                     sixteen_bit_floats_add_in_float32_and_a_mean_keeps_their_range,
                     members_that_disagree_see_both_sides_and_the_next_operation_succeeds,
                     closing_a_group_does_not_fail_another_that_waits_for_a_late_member);
}
