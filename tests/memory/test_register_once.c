/* Jobs over real NICs whose tensors are ordinary memory. GPU memory is the stand-in's, which a NIC
 * registers as it would through peermem.
 *
 * usage: test_register_once rdma [long|rails]
 *   long   1,000 all-reduces, and freed memory must be unpinned within 1 s
 *   rails  pulls a cable, in a guest of scripts/rdma-vm with four NICs */
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/support/fake_gpu.h"
#include "tests/support/guest.h"
#include "tests/support/job.h"

#define STEP_BYTES (256 * SV_KIB) /* of a mapping */
#define COUNT (STEP_BYTES / sizeof(int32_t))
#define SMALL_COUNT 100

static int rounds = 4;
static _Atomic int registrations;
static _Atomic bool holds_registrations;

/* Every registration of GPU memory asks for this first. */
static int count_export(struct sv_gpu *gpu, void *data, uint64_t bytes, int *fd_p)
{
    registrations++;
    while (holds_registrations)
        usleep(1000);
    return fake_gpu_ops.dmabuf_export(gpu, data, bytes, fd_p);
}

static struct sv_gpu_ops counting_ops;

static int open_counting(int index, struct sv_gpu **gpu_p)
{
    *gpu_p = fake_gpu_open(index);
    (*gpu_p)->ops = &counting_ops;
    return SV_OK;
}

/* What the kernel keeps for this process's registrations. */
static uint64_t pinned_bytes(void)
{
    FILE *file = fopen("/proc/self/status", "re");
    char line[256] = "";
    while (fgets(line, sizeof(line), file) != NULL && strncmp(line, "VmPin:", 6) != 0)
        continue;
    fclose(file);
    return strtoull(line + 6, NULL, 10) * SV_KIB;
}

static char *allocate(struct worker *worker, uint64_t bytes)
{
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, bytes, &data));
    return data;
}

/* A tensor of COUNT that lies across two mappings. */
static char *map_across(struct worker *worker)
{
    char *range = fake_gpu_reserve(2 * STEP_BYTES);
    fake_gpu_map(worker->gpu, range, STEP_BYTES);
    fake_gpu_map(worker->gpu, range + STEP_BYTES, STEP_BYTES);
    return range + STEP_BYTES / 2;
}

static void fill(const struct worker *worker, char *data, uint64_t count, int round)
{
    int32_t *values = fake_gpu_bytes(data);
    for (uint64_t i = 0; i < count; i++)
        values[i] = (int32_t)i + 1000 * round + worker->rank;
}

/* It holds the sum of that many ranks' values, from rank 0. */
static void check(const char *data, uint64_t count, int round, int ranks)
{
    const int32_t *values = fake_gpu_bytes(data);
    uint64_t at = 0;
    while (at < count && values[at] == ranks * ((int32_t)at + 1000 * round) + ranks - 1)
        at++;
    ck_assert_msg(at == count, "round %d has %d at %zu", round, values[at], (size_t)at);
}

static void run_collective(struct worker *worker, enum sv_collective_kind kind, char *data,
                           uint64_t count)
{
    static struct sv_group *group;
    if (group == NULL)
        assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = kind;
    collective.dtype = SV_INT32;
    collective.memory = SV_MEMORY_GPU;
    collective.in = collective.out = data;
    collective.count = count;
    struct sv_task *task;
    assert_ok(sv_group_post(group, &collective, &task));
    assert_ok(sv_task_finish(task));
}

static void all_reduce(struct worker *worker, char *data, uint64_t count, int round)
{
    fill(worker, data, count, round);
    run_collective(worker, SV_ALL_REDUCE, data, count);
    check(data, count, round, 2);
}

static struct sv_task *post_sum(struct worker *worker, char *data, uint64_t count, int round)
{
    const char *name = count == COUNT ? "large" : "small";
    struct sv_item item = job_item(job_tensor(worker, name, SV_INT32, count, 0), data);
    item.memory = SV_MEMORY_GPU;
    fill(worker, data, count, round);
    return job_post(worker, &item);
}

static void push_pull(struct worker *worker, char *data, uint64_t count, int round)
{
    assert_ok(sv_task_finish(post_sum(worker, data, count, round)));
    check(data, count, round, 2);
}

static void (*const calls[])(struct worker *, char *, uint64_t, int) = { all_reduce, push_pull };

static void run_job(void (*work)(struct worker *))
{
    job_run((struct job_plan){ .workers = 2,
                               .servers = 1,
                               .hosts = "ab",
                               .worker_gpus = true,
                               .configure = job_choose_one_nic },
            work);
}

static void repeat_calls(struct worker *worker)
{
    for (size_t i = 0; i < SV_COUNT_OF(calls); i++) {
        char *across = map_across(worker), *pool = allocate(worker, 2 * STEP_BYTES);
        int before = registrations, after_first = 0;
        uint64_t staged_bytes = job_stats(worker).staged_bytes;
        int count = calls[i] == all_reduce || rounds < 50 ? rounds : 50;
        for (int round = 0; round < count; round++) {
            calls[i](worker, across, COUNT, round);
            calls[i](worker, pool + (size_t)round * 256, SMALL_COUNT, round);
            after_first = round == 0 ? registrations : after_first;
        }
        /* A collective passes through its group's pinned memory. */
        ck_assert_int_eq(after_first > before, calls[i] == push_pull);
        ck_assert_int_eq(registrations, after_first);
        ck_assert_uint_eq(job_stats(worker).staged_bytes, staged_bytes);
    }
}

START_TEST(the_same_tensors_register_nothing_after_their_first_call)
{
    run_job(repeat_calls);
}
END_TEST

static void replace_mappings(struct worker *worker)
{
    char *data = map_across(worker), *range = data - STEP_BYTES / 2;
    for (int round = 0; round < 3 * rounds && round < 120; round++) {
        calls[round % SV_COUNT_OF(calls)](worker, data, COUNT, round);
        char *mapping = range + round % 2 * STEP_BYTES;
        worker->gpu->ops->free(worker->gpu, mapping);
        fake_gpu_map(worker->gpu, mapping, STEP_BYTES);
    }
}

START_TEST(a_freed_and_reused_address_never_sends_old_bytes)
{
    run_job(replace_mappings);
}
END_TEST

static void await_pinned_at_most(uint64_t bytes, uint64_t patience_ms)
{
    uint64_t deadline_ns = sv_deadline_ns(patience_ms);
    while (pinned_bytes() > bytes && sv_now_ns() < deadline_ns)
        usleep(5000);
    ck_assert_uint_le(pinned_bytes(), bytes);
}

/* Only the long run, which is asked for, holds the machine to the second. */
static void free_and_idle(struct worker *worker)
{
    push_pull(worker, allocate(worker, STEP_BYTES), COUNT, 0);
    uint64_t before = pinned_bytes();
    char *data = allocate(worker, 4 * STEP_BYTES);
    push_pull(worker, data, COUNT, 1);
    usleep(100000);
    ck_assert_uint_ge(pinned_bytes(), before + 4 * STEP_BYTES);
    worker->gpu->ops->free(worker->gpu, data);
    await_pinned_at_most(before, rounds > 100 ? 1000 : 20000);
}

START_TEST(freed_memory_is_unpinned_while_the_program_is_idle)
{
    run_job(free_and_idle);
}
END_TEST

static void exceed_the_bound(struct worker *worker)
{
    for (int round = 0; round < 2; round++)
        push_pull(worker, allocate(worker, 2 * STEP_BYTES), COUNT, round);
    uint64_t when_full = pinned_bytes();
    for (int round = 2; round < 8; round++) {
        push_pull(worker, allocate(worker, 2 * STEP_BYTES), COUNT, round);
        ck_assert_uint_eq(pinned_bytes(), when_full);
    }
}

START_TEST(no_more_stays_pinned_than_the_bound)
{
    setenv("SHARDVAN_RDMA_CACHE", "1M", 1);
    run_job(exceed_the_bound);
}
END_TEST

static void work_beside_a_registration(struct worker *worker)
{
    char *known = allocate(worker, STEP_BYTES), *fresh = allocate(worker, STEP_BYTES);
    all_reduce(worker, known, COUNT, 0);
    holds_registrations = true;
    struct sv_task *task = post_sum(worker, fresh, COUNT, 1);
    all_reduce(worker, known, COUNT, 2);
    job_await_reason(task, "being registered");

    struct sv_task *cancelled = post_sum(worker, allocate(worker, STEP_BYTES), SMALL_COUNT, 3);
    sv_task_cancel(cancelled);
    ck_assert_int_eq(sv_task_finish(cancelled), SV_ECANCELED);
    holds_registrations = false;
    assert_ok(sv_task_finish(task));
    check(fresh, COUNT, 1, 2);
}

START_TEST(a_slow_registration_holds_up_only_its_own_task)
{
    run_job(work_beside_a_registration);
}
END_TEST

/* Worker 0 has two rails, and worker 1 has one and a spare. */
static void choose_nics(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    opts->nic = role == SV_ROLE_WORKER ? "rxe0,rxe1" : "rxe2,rxe3";
    opts->rails = role == SV_ROLE_WORKER && rank == 1 ? 1 : 2;
}

static void sum_across_a_cut(struct worker *worker)
{
    char *data = allocate(worker, STEP_BYTES);
    int round = 0;
    while (round < 3)
        push_pull(worker, data, COUNT, round++);
    ck_assert_int_eq(registrations, worker->rank == 0 ? 2 : 1);
    job_meet(worker, 2);
    if (worker->rank == 0)
        guest_shell("ip link set sw0 down");
    job_meet(worker, 2);

    /* The task that brings the spare in registers there for itself, and the next for the cache. */
    while (round < 5)
        push_pull(worker, data, COUNT, round++);
    int settled = registrations;
    ck_assert(worker->rank == 0 ? settled == 2 : settled > 1);
    while (round < 8)
        push_pull(worker, data, COUNT, round++);
    ck_assert_int_eq(registrations, settled);
    ck_assert_uint_eq(job_stats(worker).staged_bytes, 0);
}

START_TEST(every_rail_keeps_its_registration_and_so_does_a_spare_that_stands_in)
{
    job_run((struct job_plan){ .workers = 2,
                               .servers = 1,
                               .hosts = "ab",
                               .worker_gpus = true,
                               .configure = choose_nics },
            sum_across_a_cut);
    guest_shell("ip link set sw0 up");
}
END_TEST

/* Whether the first NIC can register a page on demand, and fault it in. */
static bool nic_pages_on_demand(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *verbs = ibv_open_device(devices[0]);
    struct ibv_pd *pd = ibv_alloc_pd(verbs);
    struct ibv_mr *mr =
        ibv_reg_mr(pd, &rounds, sizeof(rounds), IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE);
    bool can =
        mr != NULL &&
        ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, IBV_ADVISE_MR_FLAG_FLUSH,
                      &(struct ibv_sge){ (uintptr_t)&rounds, sizeof(rounds), mr->lkey }, 1) == 0;
    if (mr != NULL)
        ibv_dereg_mr(mr);
    ibv_dealloc_pd(pd);
    ibv_close_device(verbs);
    ibv_free_device_list(devices);
    return can;
}

/* Rank 0's buffer is offered while its task waits for rank 1, so it would be pinned then. */
static void replace_host_pages(struct worker *worker)
{
    const uint64_t count = 4 * COUNT, bytes = 4 * STEP_BYTES;
    struct sv_tensor *tensor = job_tensor(worker, "host", SV_INT32, count, 0);
    bool is_cached = nic_pages_on_demand();
    char *data = NULL;
    for (int round = 0; round < 4; round++) {
        data = mmap(data, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
        fill(worker, data, count, round);
        uint64_t before = pinned_bytes();
        struct sv_item item = job_item(tensor, data);
        if (worker->rank == 1)
            job_meet(worker, 2);
        struct sv_task *task = job_post(worker, &item);
        if (worker->rank == 0) {
            job_await_reason(task, "worker 1");
            ck_assert(round == 0 || (pinned_bytes() == before) == is_cached);
            job_meet(worker, 2);
        }
        assert_ok(sv_task_finish(task));
        check(data, count, round, 2);
        ck_assert(round == 0 || pinned_bytes() == before);
    }
    ck_assert_uint_eq(job_stats(worker).staged_bytes, 0);
}

START_TEST(host_memory_is_pinned_for_its_task_alone_unless_it_is_paged_on_demand)
{
    run_job(replace_host_pages);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    const char *mode = argc > 2 ? argv[2] : "";
    rounds = strcmp(mode, "long") == 0 ? 1000 : rounds;
    counting_ops = fake_gpu_ops;
    counting_ops.open = open_counting;
    counting_ops.dmabuf_export = count_export;
    sv_gpu_backend = &counting_ops;
    fake_gpu_expose();
    if (strcmp(mode, "rails") == 0)
        return guest_has_nics(4)
                   ? SUITE_RUN("register-once over rails",
                               every_rail_keeps_its_registration_and_so_does_a_spare_that_stands_in)
                   : suite_skip("this is not a guest of scripts/rdma-vm --nics 4");
    return SUITE_RUN("register-once", the_same_tensors_register_nothing_after_their_first_call,
                     a_freed_and_reused_address_never_sends_old_bytes,
                     freed_memory_is_unpinned_while_the_program_is_idle,
                     no_more_stays_pinned_than_the_bound,
                     a_slow_registration_holds_up_only_its_own_task,
                     host_memory_is_pinned_for_its_task_alone_unless_it_is_paged_on_demand);
}
