/* A member that dies, leaves or stays away releases the streams that wait for it, and is named. */
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/collective/placements.h"
#include "tests/support/fake_gpu.h"

enum {
    VICTIM = 1,
};

/* Set in the test's own process, so that all its jobs' processes have it. */
static unsigned death_delay_us;

/* The loss of a server that it embeds may be heard of first. */
static void assert_victim_is_lost(int status)
{
    bool names_server = placement->embeds && strstr(sv_last_error(), "server 1") != NULL;
    assert_fails(status, SV_EPEERLOST, names_server ? "server 1" : "worker 1");
    assert_blames(names_server ? SV_ROLE_SERVER : SV_ROLE_WORKER, VICTIM);
}

/* The victim takes part in a few replays and one call, at most. The others have more enqueued, in
 * a group each, and are in a free by then. */
static void lose_the_victim(struct worker *worker, const struct team *posted,
                            const struct team *replayed)
{
    enum {
        REPLAYS = 6
    };
    struct exercise sums[] = { { .count = 200000 }, { .seed = 1, .count = 200000 } };
    struct exercise step = { .seed = 2, .count = 4096 };
    exercise_run(worker, posted, (struct exercise){ .count = 100 });
    exercise_run(worker, replayed, (struct exercise){ .count = 100 });
    exercise_open(worker, posted, &sums[0]);
    exercise_open(worker, posted, &sums[1]);
    exercise_open(worker, replayed, &step);
    void *graph = exercises_capture(worker, replayed, &step, 1);
    job_meet(worker, worker->workers);
    exercise_post(posted, &sums[0]);
    for (int i = 0; i < (worker->rank == VICTIM ? REPLAYS / 2 : REPLAYS); i++)
        graph_launch(worker, graph);
    if (worker->rank != VICTIM)
        exercise_post(posted, &sums[1]);
    job_meet(worker, worker->workers);
    if (worker->rank == VICTIM) {
        usleep(death_delay_us);
        raise(SIGKILL);
    }
    gpu_free_something(worker);
    exercise_check_failed(worker, &step);
    assert_victim_is_lost(exercise_try(replayed, &step));
    assert_victim_is_lost(sv_task_wait(sums[1].task, SV_WAIT_DEFAULT));
    exercise_check_failed(worker, &sums[1]);
    if (sv_task_wait(sums[0].task, SV_WAIT_DEFAULT) == SV_OK)
        exercise_check(worker, &sums[0]);
    else
        exercise_check_failed(worker, &sums[0]);
    assert_victim_is_lost(exercise_try(posted, &sums[0]));
    graph_close(worker, graph);
    exercise_close(worker, &sums[0]);
    exercise_close(worker, &sums[1]);
    exercise_close(worker, &step);
}

/* Worker 0 closes its node with its stream parked, and the victim never posts. */
static void leave_with_a_parked_stream(struct worker *worker, const struct team *team)
{
    struct exercise sum = { .count = 1000, .shared = true };
    exercise_open(worker, team, &sum);
    if (worker->rank != VICTIM)
        exercise_post(team, &sum);
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank > VICTIM) {
        ck_assert_int_ne(sv_task_wait(sum.task, SV_WAIT_DEFAULT), SV_OK);
        assert_error_says("worker ");
        exercise_check_failed(worker, &sum);
    }
    free(sum.expected);
}

static void capture_anew(struct worker *worker, const struct team *team)
{
    struct exercise step = { .seed = 3, .count = 4096 };
    exercise_open(worker, team, &step);
    void *graph = exercises_capture(worker, team, &step, 1);
    graph_launch(worker, graph);
    exercise_finish(worker, &step);
    graph_close(worker, graph);
}

static void die_and_come_back(struct worker *worker)
{
    struct team posted = team_open(worker, placement->members);
    struct team replayed = team_open(worker, placement->members);
    check_begin("a death amid calls and replays");
    if (worker->restart == 0)
        lose_the_victim(worker, &posted, &replayed);
    check_begin("recovering");
    assert_ok(sv_node_recover(worker->node));
    uint64_t calls = job_stats(worker).nccl_calls;
    for (uint64_t seed = 0; seed < 2; seed++)
        exercise_run(worker, &posted, (struct exercise){ .seed = seed, .count = 5000 });
    if (worker->rank == 0 && strstr(placement->name, "with_nccl") != NULL)
        ck_assert_uint_gt(job_stats(worker).nccl_calls, calls);
    capture_anew(worker, &replayed);
    check_begin("leaving with a parked stream");
    leave_with_a_parked_stream(worker, &posted);
}

/* The stand-in runs one piece of work at a time, so this stops all of the process's streams. */
static bool freeze(void *argument)
{
    struct worker *worker = *(struct worker **)argument;
    job_meet(worker, worker->workers);
    job_meet(worker, worker->workers);
    usleep(20000); /* for its engine to hear that the others have left */
    return true;
}

/* Worker 0 has sent its terms, and its GPU stands still until the others have finished and left. */
static void leave_a_slow_neighbour(struct worker *worker)
{
    check_begin("leaving a neighbour in a call");
    struct team team = team_warm(worker, placement->members);
    struct exercise sum = { .count = 100 };
    if (worker->rank == 0) {
        exercise_start(worker, &team, &sum);
        job_await_reason(sum.task, "has not been posted by");
        fake_gpu_enqueue(worker->stream, freeze, &worker, sizeof(worker));
        stream_sync(worker, worker->stream);
        exercise_finish(worker, &sum);
        return;
    }
    job_meet(worker, worker->workers);
    exercise_run(worker, &team, sum);
    sv_node_close(worker->node);
    worker->node = NULL;
    job_meet(worker, worker->workers);
}

static void await_restarts(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)role, (void)rank;
    opts->rejoin_ms = 60000;
}

static void run_jobs(void)
{
    struct job_plan plan = placement_plan();
    if (sv_gpu_backend == &fake_gpu_ops && strcmp(placement->name, "one_host") == 0) {
        struct job_plan apart = plan;
        apart.embeds = false; /* or else closing would wait for all */
        job_run(apart, leave_a_slow_neighbour);
    }
    plan.revives = true;
    plan.configure = await_restarts;
    death_delay_us = (unsigned)strlen(placement->name) % 3 * 5000;
    if (!placement->are_threads)
        job_run(plan, die_and_come_back);
}

int main(int argc, char **argv)
{
    return placements_run(argc, argv, "deaths amid collectives on GPUs", run_jobs);
}
