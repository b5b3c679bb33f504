/* Collectives on GPU memory take effect in order: whatever their kinds and sizes, on one buffer,
 * between groups, and with pushes. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/collective/placements.h"

static void every_kind_gives_the_models_values(struct worker *worker, const struct team *team)
{
    const uint64_t counts[] = { 0, 1, 5, 1003, 40001 };
    for (uint64_t i = 0; i < SV_COUNT_OF(counts); i++) {
        struct exercise exercises[GPU_KINDS];
        exercises_open(worker, team, exercises, counts[i], i + 10 * (uint64_t)placement->name[0]);
        for (size_t k = 0; k < GPU_KINDS; k++)
            exercise_post(team, &exercises[k]);
        for (size_t k = GPU_KINDS; k-- > 0;)
            exercise_finish(worker, &exercises[k]);
    }
}

/* A sum in place of a few int64, which start as ones. After k sums each is size to the k-th. */
static struct exercise open_powers(struct worker *worker, const struct team *team)
{
    struct exercise powers = { .dtype = SV_INT64, .count = 3, .in_place = true };
    exercise_open(worker, team, &powers);
    job_copy(worker, true, powers.collective.out, (uint64_t[]){ 1, 1, 1 }, powers.out_bytes);
    return powers;
}

static void assert_powers(struct worker *worker, const struct exercise *powers, uint64_t expected)
{
    uint64_t got[3];
    job_copy(worker, true, got, powers->collective.out, sizeof(got));
    for (size_t i = 0; i < SV_COUNT_OF(got); i++)
        ck_assert_uint_eq(got[i], expected);
}

static void finish_tasks(struct sv_task **tasks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(sv_task_finish(tasks[i]));
}

/* Even sizes would soon make zero, so most calls only take the maximum, of equal values. */
static void a_member_may_run_far_ahead_on_one_buffer(struct worker *worker, const struct team *team)
{
    enum {
        CALLS = 200
    };
    struct exercise powers = open_powers(worker, team);
    struct sv_task *tasks[CALLS];
    uint64_t expected = 1;
    job_meet(worker, team->size);
    if (worker->rank == 1)
        usleep(30000);
    for (int i = 0; i < CALLS; i++) {
        powers.collective.op = i % 10 == 0 ? SV_OP_SUM : SV_OP_MAX;
        powers.collective.ends_on = i + 1 < CALLS ? SV_ENDS_ON_HOST : SV_ENDS_ON_CALLER_STREAM;
        assert_ok(sv_group_post(team->group, &powers.collective, &tasks[i]));
        expected *= i % 10 == 0 ? (uint64_t)team->size : 1;
    }
    assert_powers(worker, &powers, expected);
    finish_tasks(tasks, CALLS);
    exercise_close(worker, &powers);
}

/* Each sum goes from one buffer to the other, so one that runs early reads or loses a term. */
static void take_turns(struct worker *worker, const struct team *team, const struct team *other,
                       struct sv_tensor *tensor)
{
    enum {
        CALLS = 8
    };
    struct exercise buffers[] = { open_powers(worker, team), open_powers(worker, team) };
    struct sv_task *tasks[CALLS];
    uint64_t expected = 1;
    job_meet(worker, team->size);
    if (worker->rank == 1)
        usleep(20000);
    for (int i = 0; i < CALLS; i++, expected *= (uint64_t)team->size) {
        struct sv_collective sum = buffers[i % 2].collective;
        sum.out = buffers[!(i % 2)].collective.out;
        if (i % 3 == 1 && tensor != NULL) {
            struct sv_item item = job_item(tensor, sum.out);
            item.in = sum.in;
            item.memory = SV_MEMORY_GPU;
            tasks[i] = job_post(worker, &item);
        } else {
            assert_ok(sv_group_post((i % 3 == 1 ? other : team)->group, &sum, &tasks[i]));
        }
    }
    finish_tasks(tasks, CALLS);
    assert_powers(worker, &buffers[0], expected);
    exercise_close(worker, &buffers[0]);
    exercise_close(worker, &buffers[1]);
}

static void two_groups_take_turns_on_the_same_buffers(struct worker *worker,
                                                      const struct team *team)
{
    struct team other = team_warm(worker, placement->members);
    take_turns(worker, team, &other, NULL);
    team_close(worker, &other);
}

static void pushes_and_sums_take_turns_on_the_same_buffers(struct worker *worker,
                                                           const struct team *team)
{
    take_turns(worker, team, NULL, job_tensor(worker, "powers", SV_INT64, 3, 0));
}

static void members_may_post_to_two_groups_in_different_orders(struct worker *worker,
                                                               const struct team *team)
{
    if (placement->has_one_connection)
        return; /* one group's stream could hold up the other's, as with NCCL */
    struct team teams[] = { *team, team_warm(worker, placement->members) };
    for (uint64_t i = 0; i < 4; i++) {
        struct exercise sums[] = { { .seed = i, .count = 5000 }, { .seed = i + 9, .count = 7000 } };
        int first = (int)((uint64_t)worker->rank >> i / 2 & 1);
        exercise_open(worker, &teams[0], &sums[0]);
        exercise_open(worker, &teams[1], &sums[1]);
        job_meet(worker, team->size);
        exercise_post(&teams[first], &sums[first]);
        exercise_post(&teams[!first], &sums[!first]);
        if (!worker->is_thread)
            gpu_free_something(worker);
        exercise_finish(worker, &sums[0]);
        exercise_finish(worker, &sums[1]);
    }
    team_close(worker, &teams[1]);
}

static void calls_on_host_and_gpu_memory_mix_in_one_group(struct worker *worker,
                                                          const struct team *team)
{
    struct worker on_host = *worker;
    on_host.gpu = NULL;
    on_host.is_thread = false;
    struct exercise gpus[GPU_KINDS], hosts[GPU_KINDS];
    exercises_open(worker, team, gpus, 301, 1);
    exercises_open(&on_host, team, hosts, 301, 2);
    for (size_t k = 0; k < GPU_KINDS; k++) {
        exercise_post(team, &gpus[k]);
        exercise_post(team, &hosts[k]);
    }
    for (size_t k = 0; k < GPU_KINDS; k++) {
        exercise_finish(&on_host, &hosts[k]);
        exercise_finish(worker, &gpus[k]);
    }
}

/* All workers draw the same calls, and each draws for itself when it waits, frees and is late. */
static void overlapping_groups_run_any_mix_of_calls_waits_and_frees(struct worker *worker,
                                                                    const struct team *team)
{
    enum {
        CALLS = 20
    };
    const char *given = getenv("CK_SEED");
    uint64_t seed = given != NULL ? strtoull(given, NULL, 0) : (uint64_t)strlen(placement->name);
    struct team teams[] = { *team, team_warm(worker, "20"), team_warm(worker, "1") };
    for (uint64_t step = 3 * seed; step < 3 * seed + 3; step++) {
        uint64_t common = step, own = step * 8 + (uint64_t)worker->rank + 100;
        struct exercise calls[CALLS];
        const struct team *team_of[CALLS];
        int count = 0;
        for (uint64_t i = 0; i < CALLS; i++) {
            const struct team *drawn = &teams[random_next(&common) % 5 % SV_COUNT_OF(teams)];
            uint64_t kind = random_next(&common) % (GPU_KINDS + 1);
            uint64_t elements = random_next(&common) % (i % 8 == 0 ? 50000 : 2000);
            if (drawn->group == NULL)
                continue;
            team_of[count] = drawn;
            calls[count] = exercise_draw(drawn, kind < GPU_KINDS ? kind : SV_BARRIER, elements,
                                         step * CALLS + i);
            exercise_open(worker, drawn, &calls[count++]);
        }
        job_meet(worker, team->size);
        for (int i = 0; i < count; i++) {
            calls[i].collective.ends_on = random_next(&own) % (SV_ENDS_ON_GROUP_STREAM + 1);
            exercise_post(team_of[i], &calls[i]);
            uint64_t whim = random_next(&own) % 12;
            if (whim == 0 && !worker->is_thread)
                gpu_free_something(worker);
            else if (whim == 1)
                usleep(2000);
            else if (whim == 2)
                assert_ok(sv_task_wait_stream(calls[i].task, worker->stream));
            else if (whim == 3)
                assert_ok(sv_task_wait(calls[i].task, SV_WAIT_DEFAULT));
        }
        for (int i = 0; i < count; i++)
            exercise_finish(worker, &calls[i]);
    }
    team_close(worker, &teams[1]);
    team_close(worker, &teams[2]);
}

static void run_checks(void)
{
    static const struct check checks[] = {
        CHECK(every_kind_gives_the_models_values),
        CHECK(a_member_may_run_far_ahead_on_one_buffer),
        CHECK(two_groups_take_turns_on_the_same_buffers),
        CHECK(members_may_post_to_two_groups_in_different_orders),
        CHECK(calls_on_host_and_gpu_memory_mix_in_one_group),
        CHECK(overlapping_groups_run_any_mix_of_calls_waits_and_frees),
        CHECK(pushes_and_sums_take_turns_on_the_same_buffers, .needs_processes = true),
        { 0 },
    };
    checks_run(placement_plan(), checks);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "the order of collectives on GPUs", run_checks);
}
