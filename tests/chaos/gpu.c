/* The GPU mode: collectives that a stream waits for, posted in one group and replayed from a graph
 * in another. The host looks only when the stream has finished, so a failure is reported after the
 * stream's release. Every output must be right or NaN, and a NaN must come with an error. */
#include <math.h>
#include <stdlib.h>
#include <unistd.h>

#include "src/base/error.h"
#include "src/base/util.h"
#include "src/device/gpu.h"
#include "src/device/nccl.h"
#include "tests/chaos/chaos.h"

enum {
    SHARE = 61 * 128, /* of one worker; a multiple of the pattern's period */
    STEPS = 4,        /* enqueued at a time, each with another input */
    CALLS = 2,        /* of a step */
    MAX_WORKERS = 8,
    LATE_US = 5000,
};

static struct {
    struct sv_gpu *gpu;
    void *stream, *graph;
    int rank, workers;
    uint64_t count;
    float *in, *sum, *out;     /* on the GPU */
    float *inputs, *outputs;   /* pinned, for each step */
    struct sv_group *posted;   /* kept through recoveries */
    struct sv_group *captured; /* opened anew after each */
    int64_t captured_groups;   /* how many have been opened */
    struct sv_task *tasks[STEPS * CALLS];
    int task_count;
} own;

static void require(int status)
{
    if (status != SV_OK)
        wrong("the GPU is unusable", sv_last_error());
}

static float *on_gpu(void)
{
    void *data;
    require(own.gpu->ops->alloc(own.gpu, own.count * sizeof(float), &data));
    return data;
}

static float *pinned(void)
{
    uint64_t bytes = sv_round_up(STEPS * own.count * sizeof(float), 4096);
    float *data = aligned_alloc(4096, bytes);
    require(data != NULL ? own.gpu->ops->pin(own.gpu, data, bytes) : sv_fail_memory());
    return data;
}

static void open_gpu(struct sv_node *node)
{
    require(sv_gpu_open(sv_node_gpu(node), &own.gpu));
    require(own.gpu->ops->stream_open(own.gpu, &own.stream));
    own.rank = sv_node_rank(node);
    own.workers = sv_node_workers(node);
    own.count = (uint64_t)own.workers * SHARE;
    own.in = on_gpu(), own.sum = on_gpu(), own.out = on_gpu();
    own.inputs = pinned(), own.outputs = pinned();
}

static void copy(float *to, const float *from)
{
    struct sv_gpu_copy whole = { to, from, own.count * sizeof(float), .rows = 1 };
    require(own.gpu->ops->copy(own.gpu, own.stream, &whole));
}

static int post(struct sv_group *group, enum sv_collective_kind kind, const float *in, float *out)
{
    struct sv_collective call = SV_COLLECTIVE_INIT;
    call.kind = kind;
    call.count = kind == SV_ALL_REDUCE ? own.count : SHARE;
    call.in = in;
    call.out = out;
    call.memory = SV_MEMORY_GPU;
    call.stream = own.stream;
    call.ends_on = SV_ENDS_ON_CALLER_STREAM;
    int status = sv_group_post(group, &call, &own.tasks[own.task_count]);
    own.task_count += status == SV_OK;
    return status;
}

/* The shares of a sum are alike, so exchanging them changes nothing. */
static int post_step(struct sv_group *group)
{
    SV_TRY(post(group, SV_ALL_REDUCE, own.in, own.sum));
    return post(group, SV_ALL_TO_ALL, own.sum, own.out);
}

/* Returns status if that is an error already, and else the first of the tasks'. */
static int finish_tasks(int status)
{
    for (int i = 0; i < own.task_count && status == SV_OK; i++)
        status = sv_task_wait(own.tasks[i], SV_WAIT_DEFAULT);
    SV_KEEP_LAST_ERROR;
    while (own.task_count > 0)
        sv_task_free(own.tasks[--own.task_count]);
    return status;
}

static void drop_graph(void)
{
    if (own.graph != NULL)
        own.gpu->ops->graph_close(own.gpu, own.graph);
    own.graph = NULL;
}

/* A worker's n-th group of a list meets the others' n-th, so one that was restarted catches up. */
static int capture_anew(struct sv_node *node, int64_t groups)
{
    int backwards[MAX_WORKERS];
    for (int i = 0; i < own.workers; i++)
        backwards[i] = own.workers - 1 - i;
    drop_graph();
    for (; own.captured_groups < groups; own.captured_groups++) {
        sv_group_close(own.captured);
        own.captured = NULL;
        SV_TRY(sv_group_open(node, backwards, own.workers, &own.captured));
    }
    SV_TRY(finish_tasks(post_step(own.captured)));
    require(own.gpu->ops->capture_begin(own.gpu, own.stream));
    int status = post_step(own.captured);
    require(own.gpu->ops->capture_end(own.gpu, own.stream, &own.graph));
    return finish_tasks(status);
}

static float first_term(const struct pass *pass, int step)
{
    return (float)(pass->number % 10000 * STEPS + step);
}

/* One worker is late for one step, so that the others' streams are often parked. */
static int enqueue_step(const struct pass *pass, int step, bool replays, int absent)
{
    float *input = own.inputs + (uint64_t)step * own.count;
    for (uint64_t i = 0; i < own.count; i++)
        input[i] = first_term(pass, step) + (float)own.rank + (float)(i % 61);
    bool is_late_step = pass->number / 2 % STEPS == step;
    while (is_late_step && absent == own.rank)
        pause();
    if (is_late_step && pass->number % own.workers == own.rank)
        usleep(LATE_US);
    copy(own.in, input);
    if (replays)
        require(own.gpu->ops->graph_launch(own.gpu, own.graph, own.stream));
    else
        SV_TRY(post_step(own.posted));
    copy(own.outputs + (uint64_t)step * own.count, own.out);
    return SV_OK;
}

/* Returns whether the output is NaN. */
static bool check_step(const struct pass *pass, int step)
{
    struct guarded output = { own.outputs + (uint64_t)step * own.count, own.count, false };
    uint64_t nans = 0;
    while (nans < own.count && isnan(output.data[nans]))
        nans++;
    float workers = (float)own.workers;
    if (nans < own.count)
        guarded_expect(&output, workers * first_term(pass, step) + workers * (workers - 1) / 2,
                       workers, "a sum on the GPU");
    return nans == own.count;
}

static int run_steps(const struct pass *pass, bool replays)
{
    int absent = pass->number % 2 == replays ? pass->absent : -1;
    int status = SV_OK, steps = 0;
    while (steps < STEPS && (status = enqueue_step(pass, steps, replays, absent)) == SV_OK)
        steps++;
    if (absent >= 0)
        say("parked", "%s", replays ? "in a replay" : "in a call");
    require(own.gpu->ops->stream_sync(own.gpu, own.stream));
    bool has_nan = false;
    for (int step = 0; step < steps; step++)
        has_nan |= check_step(pass, step);
    if (has_nan)
        say("released", "%s", replays ? "from a replay" : "from a call");
    status = finish_tasks(replays ? post_step(own.captured) : status);
    if (has_nan && status == SV_OK)
        wrong("a sum on the GPU is NaN", "no call has failed");
    return status;
}

static int run(struct sv_node *node, const struct pass *pass)
{
    if (own.gpu == NULL)
        open_gpu(node);
    if (own.posted == NULL)
        SV_TRY(sv_group_open(node, NULL, 0, &own.posted));
    if (own.captured_groups <= pass->recoveries)
        SV_TRY(capture_anew(node, pass->recoveries + 1));
    SV_TRY(run_steps(pass, false));
    return run_steps(pass, true);
}

static int probe(void)
{
    struct sv_nccl *nccl;
    SV_TRY(sv_gpu_open(0, &own.gpu));
    SV_TRY(sv_nccl_open(own.gpu, &nccl));
    own.gpu->ops->nccl->close(nccl);
    return SV_OK;
}

__attribute__((constructor)) static void use_the_gpu(void)
{
    static const struct chaos_gpu mode = { probe, run, drop_graph };
    chaos_gpu = &mode;
}
