/* A job of many tensors, and a job of many nodes. */
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/scale/scale.h"

enum {
    ELEMENTS = 16,
    MAX_GROWTH = 20, /* in CPU time, for 10 times the tensors; a quadratic step would near 100 */
    MAX_JOIN_S = 5,
};

enum step {
    OPEN,
    PUSH,
    PULL,
    SAVE,
    LOAD,
    STEP_COUNT
};

static char folder[PATH_MAX];

static double job_cpu_s(const struct job *job)
{
    double cpu_s = 0;
    for (int index = 0; index <= job->servers + job->workers; index++)
        cpu_s += job_usage(job, index).cpu_s;
    return cpu_s;
}

/* Called before and after a step, this leaves its time and its CPU time in the findings. */
static void mark(struct job *job, struct sv_node *node, enum step step)
{
    must(sv_node_barrier(node));
    if (sv_node_rank(node) == 0) {
        job->findings[step] = now_s() - job->findings[step];
        job->findings[STEP_COUNT + step] = job_cpu_s(job) - job->findings[STEP_COUNT + step];
    }
    must(sv_node_barrier(node));
}

static void move_all(struct sv_node *node, struct sv_item *items, size_t count,
                     enum sv_action action)
{
    for (size_t i = 0; i < count; i++)
        items[i].action = action;
    run_items(node, items, count);
}

static void fill(int32_t *values, size_t count, int32_t factor)
{
    for (size_t i = 0; i < count * ELEMENTS; i++)
        values[i] = (int32_t)(i + 1) * factor;
}

static void check(const int32_t *values, size_t count)
{
    for (size_t i = 0; i < count * ELEMENTS; i++)
        expect(values[i] == (int32_t)(i + 1) * 3, "every tensor's sum");
}

static void use_many(struct job *job, struct sv_node *node)
{
    size_t count = (size_t)job->variant;
    int32_t *values = must_allocate(count * ELEMENTS * sizeof(*values));
    struct sv_item *items = must_allocate(count * sizeof(*items));
    mark(job, node, OPEN);
    for (size_t i = 0; i < count; i++) {
        char name[40];
        snprintf(name, sizeof(name), "layer.%zu.bias", i);
        items[i] = item_in_place(open_vector(node, name, SV_INT32, ELEMENTS, 1), SV_PUSH,
                                 values + i * ELEMENTS);
    }
    mark(job, node, OPEN);

    fill(values, count, sv_node_rank(node) + 1);
    mark(job, node, PUSH);
    move_all(node, items, count, SV_PUSH);
    mark(job, node, PUSH);
    mark(job, node, PULL);
    move_all(node, items, count, SV_PULL);
    mark(job, node, PULL);
    check(values, count);

    struct sv_task *task;
    mark(job, node, SAVE);
    must(sv_node_save(node, folder, NULL, &task));
    must(sv_task_finish(task));
    mark(job, node, SAVE);
    fill(values, count, 0);
    move_all(node, items, count, SV_PUSH);
    mark(job, node, LOAD);
    must(sv_node_load(node, folder, NULL, &task));
    must(sv_task_finish(task));
    mark(job, node, LOAD);
    move_all(node, items, count, SV_PULL);
    check(values, count);
    free(items);
    free(values);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

static bool run_many(struct job *job, const char *van, int count)
{
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof(folder), "%s/shardvan-scale-XXXXXX",
             temporary != NULL ? temporary : "/tmp");
    expect(mkdtemp(folder) != NULL, "a temporary folder");
    *job = (struct job){ .workers = 2, .servers = 2, .van = van, .variant = count };
    bool passed = job_run(job, use_many);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return passed;
}

bool try_many(const char *van)
{
    static const char *const names[] = { "open", "push", "pull", "save", "load" };
    struct job fewer, more;
    if (!run_many(&fewer, van, 10000) || !run_many(&more, van, 100000))
        return false;
    bool passed = true;
    for (int step = 0; step < STEP_COUNT; step++) {
        double growth = more.findings[STEP_COUNT + step] / fewer.findings[STEP_COUNT + step];
        printf("  %s: 10,000 tensors in %.3f s, 100,000 in %.3f s with %.1f times the CPU time\n",
               names[step], fewer.findings[step], more.findings[step], growth);
        passed &= growth < MAX_GROWTH;
    }
    return passed;
}

static void join_and_sum(struct job *job, struct sv_node *node)
{
    int rank = sv_node_rank(node);
    must(sv_node_barrier(node));
    job->findings[rank] = now_s() - job->began_s;
    must(sv_node_barrier(node));
    if (rank == 0)
        job->findings[job->workers] = job_cpu_s(job);
    must(sv_node_barrier(node));

    /* Large enough to need a link from every worker to every server. */
    size_t count = (size_t)job->servers << 14;
    int32_t *values = must_allocate(count * sizeof(*values));
    for (size_t i = 0; i < count; i++)
        values[i] = rank + (int32_t)i;
    struct sv_item item =
        item_in_place(open_vector(node, "sum", SV_INT32, count, 0), SV_PUSH_PULL, values);
    run_items(node, &item, 1);
    for (size_t i = 0; i < count; i++)
        expect(values[i] == job->workers * (job->workers - 1) / 2 + job->workers * (int32_t)i,
               "the sum over all workers");
    free(values);
    must(sv_node_barrier(node));
    for (int index = 0; rank == 0 && index <= job->servers + 1;
         index += index == 0 ? 1 : job->servers) {
        struct usage usage = job_usage(job, index);
        job_print_name(job, index);
        printf(" %.1f MiB and %d descriptors after a sum over all\n",
               (double)usage.resident_kib / 1024, usage.descriptors);
    }
}

bool try_nodes(const char *van)
{
    struct job job = { .workers = JOB_MAX_NODES - 8, .servers = 8, .van = van };
    if (!job_run(&job, join_and_sum))
        return false;
    double last_s = 0;
    for (int rank = 0; rank < job.workers; rank++)
        last_s = job.findings[rank] > last_s ? job.findings[rank] : last_s;
    printf("  %d workers and %d servers started, joined and passed a barrier in %.2f s, with %.2f "
           "s of CPU time\n",
           job.workers, job.servers, last_s, job.findings[job.workers]);
    return last_s < MAX_JOIN_S;
}
