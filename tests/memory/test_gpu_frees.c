/* GPU memory that has been freed goes back to the driver. It runs on the stand-ins, which tell how
 * much each process keeps allocated. */
#include <glob.h>
#include <unistd.h>

#include "tests/support/fake_gpu.h"
#include "tests/support/fake_stream.h"
#include "tests/support/job.h"

#define BUFFER_BYTES (96 * SV_MIB)
#define SUM_COUNT 100000
#define PATIENCE_MS 20000

static void await_held_at_most(pid_t pid, uint64_t bytes)
{
    uint64_t deadline_ns = sv_deadline_ns(PATIENCE_MS);
    while (fake_gpu_held_bytes(pid) > bytes && sv_now_ns() < deadline_ns)
        usleep(1000);
    ck_assert_uint_le(fake_gpu_held_bytes(pid), bytes);
}

static void sum(struct sv_group *group, void *data, uint64_t count)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.in = collective.out = data;
    collective.count = count;
    collective.memory = SV_MEMORY_GPU;
    struct sv_task *task;
    assert_ok(sv_group_post(group, &collective, &task));
    assert_ok(sv_task_finish(task));
}

static void sum_on_the_server(struct worker *worker, void *data, uint64_t count)
{
    struct sv_item item = job_item(job_tensor(worker, "sum", SV_FLOAT32, count, 0), data);
    item.memory = SV_MEMORY_GPU;
    assert_ok(sv_task_finish(job_post(worker, &item)));
}

static struct sv_group *group_of_all(struct worker *worker)
{
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    return group;
}

static const struct job_plan one_of_each = {
    .workers = 1, .servers = 1, .worker_gpus = true, .server_gpus = true
};

static void free_own_memory(struct worker *worker)
{
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, BUFFER_BYTES, &data));
    sum_on_the_server(worker, data, SUM_COUNT);
    usleep(100000);
    ck_assert_uint_eq(fake_gpu_held_bytes(worker->pids->servers[0]), BUFFER_BYTES);
    worker->gpu->ops->free(worker->gpu, data);
    await_held_at_most(worker->pids->servers[0], 0);
}

START_TEST(a_server_keeps_a_buffer_mapped_until_the_program_frees_it)
{
    job_run(one_of_each, free_own_memory);
}
END_TEST

/* Each member has 64 MiB for the group and maps the other's, but never the other's buffer. */
static void free_after_a_collective(struct worker *worker)
{
    const uint64_t group_bytes = 2 * (64 * SV_MIB);
    struct sv_group *group = group_of_all(worker);
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, BUFFER_BYTES, &data));
    sum(group, data, SUM_COUNT);
    worker->gpu->ops->free(worker->gpu, data);
    ck_assert_uint_ge(fake_gpu_held_bytes(getpid()), group_bytes);
    ck_assert_uint_le(fake_gpu_held_bytes(getpid()), group_bytes + SV_MIB);
    job_meet(worker, 2);
    sv_group_close(group);
    await_held_at_most(getpid(), 0);
    job_meet(worker, 2);
}

START_TEST(a_group_keeps_no_buffer_and_gives_its_memory_back_when_it_closes)
{
    job_run(
        (struct job_plan){ .workers = 2, .servers = 1, .worker_gpus = true, .local_reduce = "off" },
        free_after_a_collective);
}
END_TEST

static void sum_a_large_buffer_twice(struct worker *worker)
{
    const uint64_t bytes = 256 * SV_MIB;
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, bytes, &data));
    sum_on_the_server(worker, data, bytes / sizeof(float));
    await_held_at_most(worker->pids->servers[0], 0);
    sum_on_the_server(worker, data, bytes / sizeof(float));
    usleep(100000);
    ck_assert_uint_eq(fake_gpu_held_bytes(worker->pids->servers[0]), bytes);
}

START_TEST(a_large_buffer_stays_mapped_only_from_its_second_task)
{
    job_run(one_of_each, sum_a_large_buffer_twice);
}
END_TEST

static void free_library_memory(struct worker *worker)
{
    void *data;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, BUFFER_BYTES, &data));
    sum_on_the_server(worker, data, SUM_COUNT);
    ck_assert_uint_eq(fake_gpu_held_bytes(worker->pids->servers[0]), BUFFER_BYTES);
    assert_ok(sv_free(worker->node, data));
    ck_assert_uint_eq(fake_gpu_held_bytes(getpid()), 0);
    await_held_at_most(worker->pids->servers[0], 0);
}

START_TEST(sv_free_returns_an_empty_slab)
{
    job_run(one_of_each, free_library_memory);
}
END_TEST

static void delete_a_tensor(struct worker *worker)
{
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, BUFFER_BYTES, &data));
    struct sv_tensor *tensor = job_tensor(worker, "t", SV_FLOAT32, BUFFER_BYTES / sizeof(float), 1);
    struct sv_item item = job_item(tensor, data);
    item.memory = SV_MEMORY_GPU;
    assert_ok(sv_task_finish(job_post(worker, &item)));
    ck_assert_uint_ge(fake_gpu_held_bytes(worker->pids->servers[0]), 2 * BUFFER_BYTES);
    worker->gpu->ops->free(worker->gpu, data);
    assert_ok(sv_tensor_delete(tensor));
    await_held_at_most(worker->pids->servers[0], 0);
}

START_TEST(deleting_a_tensor_returns_a_servers_slab)
{
    job_run(one_of_each, delete_a_tensor);
}
END_TEST

static struct sv_channel_opts gpu_channel_opts(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.memory = SV_MEMORY_GPU;
    return opts;
}

static void free_beside_a_channel(struct worker *worker)
{
    struct sv_channel_opts opts = gpu_channel_opts();
    struct sv_channel *channel;
    void *data;
    assert_ok(sv_channel_open(worker->node, "open", &opts, &channel));
    uint64_t before = fake_gpu_held_bytes(worker->pids->servers[0]);
    assert_ok(worker->gpu->ops->alloc(worker->gpu, BUFFER_BYTES, &data));
    sum_on_the_server(worker, data, SUM_COUNT);
    ck_assert_uint_eq(fake_gpu_held_bytes(worker->pids->servers[0]), before + BUFFER_BYTES);
    worker->gpu->ops->free(worker->gpu, data);
    await_held_at_most(worker->pids->servers[0], before);
    assert_ok(sv_channel_close(channel));
}

static void keep_a_channel_open(struct server *server)
{
    struct sv_channel_opts opts = gpu_channel_opts();
    struct sv_channel *channel;
    assert_ok(sv_server_channel_open(server->server, "open", &opts, &channel));
    assert_fails(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT), SV_ECLOSED, "worker 0");
    assert_ok(sv_channel_close(channel));
}

START_TEST(an_open_channel_keeps_no_freed_buffer_mapped)
{
    struct job_plan plan = one_of_each;
    plan.serve = keep_a_channel_open;
    job_run(plan, free_beside_a_channel);
}
END_TEST

static int count_threads(void)
{
    glob_t found;
    ck_assert_int_eq(glob("/proc/self/task/*", 0, NULL, &found), 0);
    int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

static void close_groups(struct worker *worker)
{
    void *data;
    assert_ok(worker->gpu->ops->alloc(worker->gpu, SV_MIB, &data));
    uint64_t before = fake_gpu_held_bytes(getpid());
    fake_stream_set_going(NULL); /* as the first ring would, with a thread that stays */
    int threads = count_threads();
    for (int i = 0; i < 4; i++) {
        struct sv_group *group = group_of_all(worker);
        sum(group, data, SUM_COUNT);
        ck_assert_int_gt(count_threads(), threads);
        sv_group_close(group);
    }
    await_held_at_most(getpid(), before + 16 * SV_MIB); /* a small heap keeps its scratch */
    for (int i = 0; i < PATIENCE_MS && count_threads() > threads; i++)
        usleep(1000);
    ck_assert_int_eq(count_threads(), threads);
}

START_TEST(closing_a_group_releases_its_nccl_team)
{
    job_run(
        (struct job_plan){ .workers = 2, .servers = 1, .worker_gpus = true, .local_reduce = "on" },
        close_groups);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("frees on a GPU", a_server_keeps_a_buffer_mapped_until_the_program_frees_it,
                     a_group_keeps_no_buffer_and_gives_its_memory_back_when_it_closes,
                     a_large_buffer_stays_mapped_only_from_its_second_task,
                     sv_free_returns_an_empty_slab, deleting_a_tensor_returns_a_servers_slab,
                     an_open_channel_keeps_no_freed_buffer_mapped,
                     closing_a_group_releases_its_nccl_team);
}
