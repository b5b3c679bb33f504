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

static double job_cpu_s(const struct crew *crew)
{
    double cpu_s = 0;
    for (int index = 0; index <= crew->servers + crew->workers; index++)
        cpu_s += crew_usage(crew, index).cpu_s;
    return cpu_s;
}

/* Called before and after a step, this leaves its time and its CPU time in the findings. */
static void mark(struct crew *crew, struct sv_node *node, enum step step)
{
    must(sv_node_barrier(node));
    if (sv_node_rank(node) == 0) {
        crew->findings[step] = now_s() - crew->findings[step];
        crew->findings[STEP_COUNT + step] = job_cpu_s(crew) - crew->findings[STEP_COUNT + step];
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

static void use_many(struct crew *crew, struct sv_node *node)
{
    size_t count = (size_t)crew->variant;
    int32_t *values = must_allocate(count * ELEMENTS * sizeof(*values));
    struct sv_item *items = must_allocate(count * sizeof(*items));
    mark(crew, node, OPEN);
    for (size_t i = 0; i < count; i++) {
        char name[40];
        snprintf(name, sizeof(name), "layer.%zu.bias", i);
        items[i] = item_in_place(open_vector(node, name, SV_INT32, ELEMENTS, 1), SV_PUSH,
                                 values + i * ELEMENTS);
    }
    mark(crew, node, OPEN);

    fill(values, count, sv_node_rank(node) + 1);
    mark(crew, node, PUSH);
    move_all(node, items, count, SV_PUSH);
    mark(crew, node, PUSH);
    mark(crew, node, PULL);
    move_all(node, items, count, SV_PULL);
    mark(crew, node, PULL);
    check(values, count);

    struct sv_task *task;
    mark(crew, node, SAVE);
    must(sv_node_save(node, folder, NULL, &task));
    must(sv_task_finish(task));
    mark(crew, node, SAVE);
    fill(values, count, 0);
    move_all(node, items, count, SV_PUSH);
    mark(crew, node, LOAD);
    must(sv_node_load(node, folder, NULL, &task));
    must(sv_task_finish(task));
    mark(crew, node, LOAD);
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

static bool run_many(struct crew *crew, const char *van, int count)
{
    const char *temporary = getenv("TMPDIR");
    snprintf(folder, sizeof(folder), "%s/shardvan-scale-XXXXXX",
             temporary != NULL ? temporary : "/tmp");
    expect(mkdtemp(folder) != NULL, "a temporary folder");
    *crew = (struct crew){ .workers = 2, .servers = 2, .van = van, .variant = count };
    bool passed = crew_run(crew, use_many);
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
    return passed;
}

bool try_many(const char *van)
{
    static const char *const names[] = { "open", "push", "pull", "save", "load" };
    struct crew fewer, more;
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

static void join_and_sum(struct crew *crew, struct sv_node *node)
{
    int rank = sv_node_rank(node);
    must(sv_node_barrier(node));
    crew->findings[rank] = now_s() - crew->began_s;
    must(sv_node_barrier(node));
    if (rank == 0)
        crew->findings[crew->workers] = job_cpu_s(crew);
    must(sv_node_barrier(node));

    /* Large enough to need a link from every worker to every server. */
    size_t count = (size_t)crew->servers << 14;
    int32_t *values = must_allocate(count * sizeof(*values));
    for (size_t i = 0; i < count; i++)
        values[i] = rank + (int32_t)i;
    struct sv_item item =
        item_in_place(open_vector(node, "sum", SV_INT32, count, 0), SV_PUSH_PULL, values);
    run_items(node, &item, 1);
    for (size_t i = 0; i < count; i++)
        expect(values[i] == crew->workers * (crew->workers - 1) / 2 + crew->workers * (int32_t)i,
               "the sum over all workers");
    free(values);
    must(sv_node_barrier(node));
    for (int index = 0; rank == 0 && index <= crew->servers + 1;
         index += index == 0 ? 1 : crew->servers) {
        struct usage usage = crew_usage(crew, index);
        crew_print_name(crew, index);
        printf(" %.1f MiB and %d descriptors after a sum over all\n",
               (double)usage.resident_kib / 1024, usage.descriptors);
    }
}

bool try_nodes(const char *van)
{
    struct crew crew = { .workers = CREW_MAX_NODES - 8, .servers = 8, .van = van };
    if (!crew_run(&crew, join_and_sum))
        return false;
    double last_s = 0;
    for (int rank = 0; rank < crew.workers; rank++)
        last_s = crew.findings[rank] > last_s ? crew.findings[rank] : last_s;
    printf("  %d workers and %d servers started, joined and passed a barrier in %.2f s, with %.2f "
           "s of CPU time\n",
           crew.workers, crew.servers, last_s, crew.findings[crew.workers]);
    return last_s < MAX_JOIN_S;
}
