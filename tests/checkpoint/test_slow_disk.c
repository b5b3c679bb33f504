/* The deadline of a save or a load on a slow disk. The argument names the van. */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tests/checkpoint/saves.h"

enum {
    PATIENCE_MS = 2000,
    DISK_STEPS = 14, /* of 8 MiB, after each of which a writer calls sync_file_range */
};

static unsigned *disk_step_ms; /* shared by the job's processes */

static void await_disk(void)
{
    for (unsigned ms = 0; disk_step_ms != NULL && ms < __atomic_load_n(disk_step_ms, 0); ms += 10)
        usleep(10000);
}

/* These two are in place of the C library's, to stand for a slow disk. */
int sync_file_range(int fd, off_t offset, off_t count, unsigned flags)
{
    await_disk();
    return (int)syscall(SYS_sync_file_range, fd, offset, count, flags);
}

ssize_t preadv(int fd, const struct iovec *buffers, int count, off_t offset)
{
    ssize_t bytes = preadv2(fd, buffers, count, offset, 0);
    if (bytes > 0 && offset / (8 << 20) != (offset + bytes) / (8 << 20))
        await_disk();
    return bytes;
}

static void load_from_a_slow_disk(struct worker *worker)
{
    job_tensor(worker, "large", SV_UINT8, 8 * SV_MIB * DISK_STEPS, 1);
    uint64_t began_ns = sv_now_ns();
    assert_ok(load(worker, "last"));
    ck_assert_uint_gt(sv_now_ns() - began_ns, PATIENCE_MS * SV_NS_PER_MS);

    job_meet(worker, 2);
    __atomic_store_n(disk_step_ms, 60000, 0);
    struct sv_task *task = start_checkpoint(worker, true, "last", NULL, NULL);
    assert_fails(sv_task_wait(task, SV_WAIT_DEFAULT), SV_ETIMEDOUT, "timed out");
    job_meet(worker, 2);
    __atomic_store_n(disk_step_ms, 0, 0);
    sv_task_free(task);
}

static void save_to_a_slow_disk(struct worker *worker)
{
    uint64_t bytes = 8 * SV_MIB * DISK_STEPS;
    struct sv_tensor *large = job_tensor(worker, "large", SV_UINT8, bytes, 1);
    struct sv_tensor *small = job_tensor(worker, "small", SV_FLOAT32, 1, 1);
    char *values = calloc(1, bytes);
    struct sv_task *task, *later;
    assert_ok(sv_assign(large, values, bytes, &task));
    assert_ok(sv_task_wait(task, SV_WAIT_FOREVER));
    free(values);
    job_meet(worker, 2);
    task = start_checkpoint(worker, false, "last", NULL, NULL);
    static const float one = 1;
    assert_ok(sv_push(small, &one, sizeof(one), &later));
    assert_fails(sv_task_wait(task, 100), SV_ETIMEDOUT, "timed out"); /* a limit of its own holds */
    assert_ok(sv_task_finish(worker->rank == 0 ? task : later));
    assert_ok(sv_task_finish(worker->rank == 0 ? later : task));

    __atomic_store_n(disk_step_ms, 60000, 0);
    job_meet(worker, 2);
    task = start_checkpoint(worker, false, "last", NULL, NULL);
    assert_fails(sv_task_wait(task, SV_WAIT_DEFAULT), SV_ETIMEDOUT, "timed out");
    job_meet(worker, 2);
    __atomic_store_n(disk_step_ms, 0, 0);
    sv_task_free(task);
}

START_TEST(the_default_deadline_ends_a_save_or_load_only_when_it_has_stalled)
{
    enter_scratch();
    disk_step_ms = mmap(NULL, sizeof(*disk_step_ms), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct job_plan plan = { .workers = 2, .servers = 1, .timeout_ms = PATIENCE_MS };
    *disk_step_ms = 2 * PATIENCE_MS / DISK_STEPS;
    job_run(plan, save_to_a_slow_disk);
    *disk_step_ms = 2 * PATIENCE_MS / DISK_STEPS;
    job_run(plan, load_from_a_slow_disk);
}
END_TEST

int main(int argc, char **argv)
{
    if (!choose_servers(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("slow disk",
                     the_default_deadline_ends_a_save_or_load_only_when_it_has_stalled);
}
