/* Members that run out of memory. The arguments name the van and the limit: "v1" or "v2" for a
 * cgroup, or "host". It needs a guest of scripts/rdma-vm, whose cgroups and memory are its own.
 * The default kernel has no version 1; RDMA_VM_KERNEL=linux-image-amd64 on Debian 12 does. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/support/guest.h"
#include "tests/support/job.h"

#define FOLDER "memory-limit-checkpoint" /* the guest's /tmp would take its memory */
#define LIMIT_BYTES (96 * SV_MIB)

enum {
    BYTES = 8 << 20,
    SAVED = 4, /* tensors */
    MOST_TENSORS = 64,
};

static const char *limit;

static bool in_cgroup(void)
{
    return strcmp(limit, "host") != 0;
}

/* The limit is on the parent of the cgroup that the servers are in. */
static void make_cgroup(void)
{
    if (!in_cgroup() || access("/run/cg", F_OK) == 0)
        return;
    guest_shell(strcmp(limit, "v1") == 0
                    ? "mkdir /run/cg; mount -t cgroup -o memory none /run/cg; cd /run/cg;"
                      "mkdir -p job/servers; echo 96M >job/memory.limit_in_bytes"
                    : "mkdir /run/cg; mount -t cgroup2 none /run/cg; cd /run/cg;"
                      "echo +memory >cgroup.subtree_control;"
                      "mkdir -p job/servers; echo 96M >job/memory.max");
    /* Fill it with page cache, which must not count as used. */
    guest_shell("cd /run/cg/job; echo $$ >servers/cgroup.procs;"
                "cat /usr/bin/* 2>/dev/null | head -c 80M >/dev/null;"
                "test $(cat memory.current memory.usage_in_bytes 2>/dev/null) -gt 70000000");
}

static void enter_cgroup(void)
{
    char command[64];
    snprintf(command, sizeof(command), "echo %d >/run/cg/job/servers/cgroup.procs", (int)getpid());
    guest_shell(command);
}

static void limit_servers(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)opts, (void)rank;
    if (role == SV_ROLE_SERVER && in_cgroup())
        enter_cgroup();
}

static int move(struct worker *worker, struct sv_tensor *tensor, enum sv_action action, void *data)
{
    struct sv_item item = job_item(tensor, data);
    item.action = action;
    return sv_task_finish(job_post(worker, &item));
}

static void assert_refused(int status)
{
    assert_fails(status, SV_ENOMEM,
                 in_cgroup() ? "more than its cgroup has" : "more than this host has");
}

static void fill_the_servers(struct worker *worker)
{
    struct sv_tensor *tensors[MOST_TENSORS];
    char *data = memset(malloc(BYTES), 0, BYTES), name[16];
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    opts.prefix = "saved/";
    int count = 0, status = SV_OK;
    for (; count < MOST_TENSORS && status == SV_OK; count += status == SV_OK) {
        snprintf(name, sizeof(name), "%s/%d", count < SAVED ? "saved" : "more", count);
        tensors[count] = job_tensor(worker, name, SV_INT32, BYTES / sizeof(int32_t), 1);
        status = move(worker, tensors[count], SV_PUSH, memset(data, count + 1, BYTES));
        struct sv_task *task;
        if (count == SAVED - 1) {
            assert_ok(sv_node_save(worker->node, FOLDER, &opts, &task));
            assert_ok(sv_task_finish(task));
        }
    }
    assert_refused(status);
    ck_assert_uint_gt((uint64_t)count * BYTES, LIMIT_BYTES / 2);

    struct sv_task *task;
    assert_ok(sv_node_load(worker->node, FOLDER, &opts, &task));
    assert_refused(sv_task_finish(task));
    for (int i = 0; i < count; i++) {
        assert_ok(move(worker, tensors[i], SV_PULL, data));
        ck_assert(data[0] == i + 1 && memcmp(data, data + 1, BYTES - 1) == 0);
    }
    free(data);

    /* What has been deleted makes room, even for a tensor that fits none of its slabs. */
    for (int i = 0; i < count; i++)
        assert_ok(sv_tensor_delete(tensors[i]));
    const uint64_t large_bytes = LIMIT_BYTES / 2;
    data = calloc(1, large_bytes);
    struct sv_tensor *large =
        job_tensor(worker, "large", SV_INT32, large_bytes / sizeof(int32_t), 1);
    assert_ok(move(worker, large, SV_PUSH, data));
    free(data);
    guest_shell("rm -r " FOLDER);
}

START_TEST(full_servers_refuse_and_serve_what_they_have)
{
    make_cgroup();
    job_run((struct job_plan){ .workers = 1, .servers = 2, .configure = limit_servers },
            fill_the_servers);
}
END_TEST

/* Small buffers get no pages until they are written. */
static void allocate_all(struct worker *worker)
{
    enum {
        SMALL_BYTES = 256 << 10,
        MOST_BUFFERS = 2048,
    };
    static void *buffers[MOST_BUFFERS];
    if (in_cgroup())
        enter_cgroup();
    assert_refused(sv_alloc(worker->node, SV_MEMORY_HOST, SV_GIB, &buffers[0]));
    int count = 0, status = SV_OK;
    for (; count < MOST_BUFFERS && status == SV_OK; count += status == SV_OK)
        status = sv_alloc(worker->node, SV_MEMORY_HOST, SMALL_BYTES, &buffers[count]);
    assert_refused(status);
    ck_assert_uint_ge((uint64_t)count * SMALL_BYTES, LIMIT_BYTES / 2);
    for (int i = 0; i < count; i++)
        memset(buffers[i], 1, SMALL_BYTES);
    assert_ok(sv_free(worker->node, buffers[0]));
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, SMALL_BYTES, &buffers[0]));
}

START_TEST(every_buffer_that_sv_alloc_gives_can_be_written)
{
    make_cgroup();
    job_run((struct job_plan){ .workers = 1, .servers = 1 }, allocate_all);
}
END_TEST

int main(int argc, char **argv)
{
    if (argc != 3 || !guest_has_nics(1)) {
        puts("skipped: this needs a guest of scripts/rdma-vm");
        return SUITE_SKIPPED;
    }
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    limit = argv[2];
    return SUITE_RUN("memory limit", full_servers_refuse_and_serve_what_they_have,
                     every_buffer_that_sv_alloc_gives_can_be_written);
}
