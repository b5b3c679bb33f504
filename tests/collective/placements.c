/* The placements, the runner of checks, and what those do to streams. */
#include "tests/collective/placements.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/fake_gpu.h"

enum {
    HANG_S = 60
};

/* All workers share GPU 0, so a host's members use NCCL only with local_reduce on. */
static const struct placement placements[] = {
    { "one_host", "AAA", "201", .embeds = true, .takes_large_calls = true },
    { "one_host_with_nccl", "AAA", "120", .local_reduce = "on", .takes_large_calls = true },
    { "a_host_each", "ABC", .members = "021" },
    { "equal_hosts", "ABAB", .members = "3012", .takes_large_calls = true },
    { "equal_hosts_with_nccl", "AABB", "2031", .local_reduce = "on", .embeds = true,
      .is_extra = true },
    { "unequal_hosts", "ABAAB", .members = "40213", .is_extra = true },
    { "unequal_hosts_with_nccl", "ABA", "012", .local_reduce = "on", .takes_large_calls = true },
    { "local_reduce_off", "AAB", "102", .local_reduce = "off", .is_extra = true },
    { "ipc_refused", "AAB", "210", .refuses_ipc = true },
    { "one_connection", "AAB", "012", .has_one_connection = true },
    { "threads", "AAA", "102", .are_threads = true },
    { "threads_on_two_hosts", "ABAB", "0123", .are_threads = true, .is_extra = true },
};

const struct placement *placement;
static void (*running_test)(void);
static const struct check *running_checks;
static const char *_Atomic running_check;
static _Thread_local uint32_t *hold_flag, holds;

static bool is_stand_in(void)
{
    return sv_gpu_backend == &fake_gpu_ops;
}

struct job_plan placement_plan(void)
{
    int workers = (int)strlen(placement->hosts);
    return (struct job_plan){ .workers = workers,
                              .servers = placement->embeds ? workers : 1,
                              .hosts = placement->hosts,
                              .worker_gpus = true,
                              .embeds = placement->embeds,
                              .workers_are_threads = placement->are_threads,
                              .local_reduce = placement->local_reduce };
}

bool placement_restarts_slowly(void)
{
    return !is_stand_in() && placement->local_reduce != NULL &&
           strcmp(placement->local_reduce, "on") == 0;
}

START_TEST(in_one_placement)
{
    static _Atomic int refusals;
    for (placement = placements; strcmp(placement->name, tcase_name()) != 0;)
        placement++;
    if (placement->refuses_ipc)
        fake_gpu_refuse_ipc(&refusals);
    if (placement->has_one_connection)
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    if (placement->are_threads) /* members whose streams share a hardware queue can deadlock */
        setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
    running_test();
}
END_TEST

int placements_run(int argc, char **argv, const char *name, void (*test)(void))
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(rig_load_nccl);
    running_test = test;
    TTest cases[SV_COUNT_OF(placements)];
    const TTest *list[SV_COUNT_OF(placements) + 1] = { NULL };
    for (size_t i = 0, count = 0; i < SV_COUNT_OF(placements); i++) {
        cases[i] = *in_one_placement;
        cases[i].name = placements[i].name;
        bool is_wanted = !placements[i].is_extra || getenv("CK_RUN_CASE") != NULL;
        if (is_stand_in() || (is_wanted && !placements[i].refuses_ipc))
            list[count++] = &cases[i];
    }
    return suite_run(name, list);
}

static void report_a_hang(int number)
{
    (void)number;
    const char *words[] = { placement->name, ": ", running_check, " hangs\n" };
    for (size_t i = 0; i < SV_COUNT_OF(words); i++)
        if (write(STDERR_FILENO, words[i], strlen(words[i])) < 0)
            break;
    _exit(EXIT_FAILURE);
}

void check_begin(const char *name)
{
    const char *given_s = getenv("CK_DEFAULT_TIMEOUT");
    running_check = name;
    signal(SIGALRM, report_a_hang);
    alarm(given_s != NULL ? (unsigned)strtoul(given_s, NULL, 10) : HANG_S);
}

static void go_through_checks(struct worker *worker)
{
    const char *only = getenv("CK_RUN_CHECK"), *verbosity = getenv("CK_VERBOSITY");
    struct rig rig = { worker->gpu, worker->gpu->ops, NULL };
    check_begin("the first call");
    hold_flag = rig_pinned(&rig, sizeof(*hold_flag));
    struct team team = team_warm(worker, placement->members);
    for (const struct check *check = running_checks; check->name != NULL; check++) {
        if ((check->needs_processes && worker->is_thread) ||
            (only != NULL && strcmp(only, check->name) != 0))
            continue;
        job_meet(worker, worker->workers);
        check_begin(check->name);
        if (worker->rank == 0 && verbosity != NULL && strcmp(verbosity, "verbose") == 0)
            fprintf(stderr, "%.1f %s: %s\n", (double)sv_now_ns() / 1e9, placement->name,
                    check->name);
        check->run(worker, &team);
    }
    job_meet(worker, worker->workers);
    check_begin("closing");
    rig_free_pinned(&rig, hold_flag);
}

void checks_run(struct job_plan plan, const struct check *checks)
{
    running_checks = checks;
    job_run(plan, go_through_checks);
}

struct team team_warm(struct worker *worker, const char *ranks)
{
    struct team team = team_open(worker, ranks);
    if (team.group != NULL)
        exercise_run(worker, &team, (struct exercise){ .count = 100 });
    return team;
}

void team_close(struct worker *worker, const struct team *team)
{
    job_meet(worker, worker->workers);
    sv_group_close(team->group);
    job_meet(worker, worker->workers);
}

void exercise_post(const struct team *team, struct exercise *exercise)
{
    sv_task_free(exercise->task);
    assert_ok(sv_group_post(team->group, &exercise->collective, &exercise->task));
    int status = sv_task_test(exercise->task);
    exercise->was_refused =
        status != SV_OK && status != SV_EAGAIN && exercise->collective.ends_on == SV_ENDS_ON_HOST;
}

int exercise_try(const struct team *team, const struct exercise *exercise)
{
    struct sv_task *task;
    int status = sv_group_post(team->group, &exercise->collective, &task);
    return status == SV_OK ? sv_task_finish(task) : status;
}

void exercises_open(struct worker *worker, const struct team *team,
                    struct exercise exercises[GPU_KINDS], uint64_t count, uint64_t seed)
{
    for (enum sv_collective_kind kind = 0; kind < GPU_KINDS; kind++) {
        exercises[kind] = exercise_draw(team, kind, count, seed * GPU_KINDS + kind);
        exercise_open(worker, team, &exercises[kind]);
    }
}

void *exercises_capture(struct worker *worker, const struct team *team, struct exercise *exercises,
                        size_t count)
{
    void *graph;
    assert_ok(worker->gpu->ops->capture_begin(worker->gpu, worker->stream));
    for (size_t i = 0; i < count; i++)
        exercise_post(team, &exercises[i]);
    assert_ok(worker->gpu->ops->capture_end(worker->gpu, worker->stream, &graph));
    return graph;
}

void graph_launch(struct worker *worker, void *graph)
{
    assert_ok(worker->gpu->ops->graph_launch(worker->gpu, graph, worker->stream));
}

void graph_close(struct worker *worker, void *graph)
{
    worker->gpu->ops->graph_close(worker->gpu, graph);
}

void stream_hold(struct worker *worker)
{
    assert_ok(worker->gpu->ops->stream_wait_flag(worker->gpu, worker->stream, hold_flag, ++holds));
}

void stream_let_go(void)
{
    __atomic_store_n(hold_flag, holds, __ATOMIC_RELEASE);
}

void stream_sync(struct worker *worker, void *stream)
{
    assert_ok(worker->gpu->ops->stream_sync(worker->gpu, stream));
}

void assert_stream_waits(struct worker *worker, void *stream)
{
    struct sv_gpu *gpu = worker->gpu;
    void *event;
    assert_ok(gpu->ops->event_open(gpu, &event));
    assert_ok(gpu->ops->event_record(gpu, event, stream));
    for (int i = 0; i < 20; i++, usleep(500))
        ck_assert_int_eq(gpu->ops->event_test(gpu, event), SV_EAGAIN);
    gpu->ops->event_close(gpu, event);
}

void gpu_free_something(struct worker *worker)
{
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, 256, &data));
    worker->gpu->ops->free(worker->gpu, data);
}
