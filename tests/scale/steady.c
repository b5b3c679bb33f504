/* What a job uses as time passes: over a million operations, and while it does nothing. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/scale/scale.h"

enum {
    WORKERS = 2,
    SERVERS = 2,
    PROCESSES = 1 + SERVERS + WORKERS,
    OPERATIONS = 1000000, /* tasks, over all workers */
    MAX_GROWTH_KIB = 512, /* less than a byte for each */
    IDLE_S = 10,
    SIZES = 3,
};

/* Inside a record, moved on its own, and spread over the servers. */
static const uint64_t elements_of[SIZES] = { 16, 2048, 40000 };

enum operation {
    TRANSIENT,
    STORED,
    ALL_REDUCE,
    CANCELLED_PULL,
    CANCELLED_PUSH,
    OPERATION_COUNT
};

struct mix {
    struct sv_node *node;
    struct sv_tensor *transient[SIZES], *stored[SIZES];
    struct sv_group *group;
    uint64_t turns, tasks;
};

static struct mix mix_open(struct sv_node *node)
{
    struct mix mix = { .node = node };
    for (int size = 0; size < SIZES; size++) {
        char name[32];
        snprintf(name, sizeof(name), "transient %d", size);
        mix.transient[size] = open_vector(node, name, SV_INT32, elements_of[size], 0);
        snprintf(name, sizeof(name), "stored %d", size);
        mix.stored[size] = open_vector(node, name, SV_INT32, elements_of[size], 2);
    }
    must(sv_group_open(node, NULL, 0, &mix.group));
    return mix;
}

/* Returns whether the values now hold the sum. */
static bool operate(struct mix *mix, enum operation operation, int size, int32_t *values)
{
    struct sv_item item = item_in_place(mix->transient[size], SV_PUSH_PULL, values);
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    struct sv_task *task;
    if (operation == STORED) {
        item = item_in_place(mix->stored[size], SV_PUSH, values);
        run_items(mix->node, &item, 1);
        mix->tasks++;
        item.action = SV_PULL;
    } else if (operation == CANCELLED_PULL) {
        item = item_in_place(mix->stored[size], SV_PULL, values);
        item.version = 10 * (uint64_t)OPERATIONS;
    }
    collective.dtype = SV_INT32;
    collective.count = elements_of[size];
    collective.in = collective.out = values;
    must(operation == ALL_REDUCE ? sv_group_post(mix->group, &collective, &task)
                                 : sv_post(mix->node, &item, 1, NULL, &task));
    mix->tasks++;
    if (operation == CANCELLED_PULL ||
        (operation == CANCELLED_PUSH && sv_node_rank(mix->node) == (int)(mix->turns % WORKERS)))
        sv_task_cancel(task);
    int status = sv_task_finish(task);
    if (operation < CANCELLED_PULL || status != SV_ECANCELED)
        must(status);
    return status == SV_OK;
}

/* Every worker makes the same choices. */
static void take_turn(struct mix *mix)
{
    uint64_t choice = ++mix->turns * UINT64_C(0x9e3779b97f4a7c15) >> 24;
    int size = (choice & 31) == 0 ? 2 : (choice & 3) == 0;
    bool shared = choice >> 5 & 1;
    uint64_t count = elements_of[size], bytes = count * sizeof(int32_t) + (choice >> 6 & 4095);
    void *buffer = NULL;
    if (shared)
        must(sv_alloc(mix->node, SV_MEMORY_HOST, bytes, &buffer));
    else
        buffer = must_allocate(bytes);
    int32_t *values = buffer;
    for (uint64_t i = 0; i < count; i++)
        values[i] = (int32_t)(i + mix->turns) * (sv_node_rank(mix->node) + 1);
    bool summed = operate(mix, (enum operation)((choice >> 18) % OPERATION_COUNT), size, values);
    for (uint64_t i = 0; summed && i < count; i++)
        expect(values[i] == (int32_t)(i + mix->turns) * 3, "every operation's sum");
    if (shared)
        must(sv_free(mix->node, buffer));
    else
        free(buffer);
}

static void run_until(struct mix *mix, uint64_t operations)
{
    while (mix->tasks * WORKERS < operations)
        take_turn(mix);
}

static void sample(const struct job *job, struct sv_node *node, struct usage *usages)
{
    must(sv_node_barrier(node));
    for (int index = 0; sv_node_rank(node) == 0 && index < PROCESSES; index++)
        usages[index] = job_usage(job, index);
    must(sv_node_barrier(node));
}

static void soak(struct job *job, struct sv_node *node)
{
    struct mix mix = mix_open(node);
    struct usage early[PROCESSES], late[PROCESSES];
    run_until(&mix, OPERATIONS / 10);
    sample(job, node, early);
    run_until(&mix, OPERATIONS / 10 + OPERATIONS);
    sample(job, node, late);
    if (sv_node_rank(node) != 0)
        return;
    bool flat = true;
    printf("  over %d operations with local_reduce %s:\n", OPERATIONS, job->local_reduce);
    for (int index = 0; index < PROCESSES; index++) {
        job_print_name(job, index);
        printf(" %" PRIu64 " to %" PRIu64 " KiB, %d to %d descriptors\n", early[index].resident_kib,
               late[index].resident_kib, early[index].descriptors, late[index].descriptors);
        flat &= late[index].resident_kib < early[index].resident_kib + MAX_GROWTH_KIB &&
                late[index].descriptors <= early[index].descriptors;
    }
    expect(flat, "memory and descriptors to stay flat");
}

bool try_soak(const char *van)
{
    struct job off = { .workers = WORKERS, .servers = SERVERS, .van = van, .local_reduce = "off" },
               on = off;
    on.local_reduce = "on";
    return job_run(&off, soak) && job_run(&on, soak);
}

static void rest(struct job *job, struct sv_node *node)
{
    struct mix mix = mix_open(node);
    struct usage early[PROCESSES], late[PROCESSES];
    run_until(&mix, 2000); /* which opens every link */
    sample(job, node, early);
    sleep(IDLE_S);
    sample(job, node, late);
    for (int index = 0; sv_node_rank(node) == 0 && index < PROCESSES; index++) {
        double percent = 100 * (late[index].cpu_s - early[index].cpu_s) / IDLE_S;
        job_print_name(job, index);
        printf(" %.3f%% of a core\n", percent);
        job->findings[0] += percent;
    }
}

bool try_idle(const char *van)
{
    struct job job = { .workers = WORKERS, .servers = SERVERS, .van = van, .local_reduce = "on" };
    if (!job_run(&job, rest))
        return false;
    printf("  the whole job, over %d s: %.3f%% of a core\n", IDLE_S, job.findings[0]);
    return job.findings[0] < 1;
}
