/* Sets that two workers publish and an attached group reads. The argument names the van. */
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/store/model.h"
#include "tests/support/stop.h"

enum {
    MAX_PUBLISHES = 1000,
    STRIDE = 10,            /* publishes, of which the readers see at least one */
    LONG_LEASE_MS = 300000, /* past every deadline, so that waiting for it fails the test */
};

static bool slow; /* an emulated NIC is */
static struct model_plan plan;
static struct model model;
static void (*writing)(struct worker *), (*reading)(struct worker *);
static int reader_count;

/* What the processes tell each other behind the job's back. */
static struct {
    _Atomic uint64_t writers_at, readers_at;
    _Atomic int readers_done;
    uint64_t acquired[2][MAX_PUBLISHES]; /* by each reader, in order */
} * shared;

#define AWAIT(condition)                                                                           \
    while (!(condition))                                                                           \
    usleep(500)

static void be_writer(struct worker *worker)
{
    model_define(&model, worker, &plan);
    writing(worker);
    AWAIT(shared->readers_done == reader_count); /* the servers end with the writers */
    model_close(&model);
}

static void be_reader(struct worker *worker)
{
    model_find(&model, worker);
    reading(worker);
    model_close(&model);
    shared->readers_done++;
}

static void run(struct job_plan job, void (*write)(struct worker *), void (*read)(struct worker *))
{
    shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(shared, MAP_FAILED);
    writing = write;
    reading = read;
    reader_count = job.attached * (job.restarts + 1);
    job.workers = 2;
    job.heartbeat_ms = LONG_LEASE_MS;
    job.attached_work = be_reader;
    job_run(job, be_writer);
    ck_assert_mem_eq(shared->acquired[0], shared->acquired[1], sizeof(shared->acquired[0]));
}

/* For a group whose members have all finished a step. */
static void reach(struct worker *worker, _Atomic uint64_t *at, uint64_t step)
{
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 0)
        *at = step;
}

static uint64_t publishes;

static void publish_many(struct worker *worker)
{
    (void)worker;
    for (uint64_t version = 1; version <= publishes; version++) {
        model_publish(&model, version);
        AWAIT(version % STRIDE != 0 || shared->readers_at > version - STRIDE);
    }
}

static void read_many(struct worker *worker)
{
    uint64_t reads = 0;
    for (uint64_t version = 0; version < publishes; reads++) {
        version = shared->acquired[worker->rank][reads] = model_acquire(&model, version);
        if (reads == 0)
            model_list(&model);
        model_read(&model, version);
        if (worker->rank == 0)
            shared->readers_at = version;
        /* Without a hold, one call still reads one version. */
        if (reads % 4 == 3) {
            sv_set_release(model.set);
            ck_assert_uint_ge(model_read(&model, SV_VERSION_NEWEST), version);
        }
    }
    ck_assert_uint_eq(model.count, plan.tensors);
    ck_assert_uint_ge(reads, publishes / STRIDE);
}

static void race(int tensors, int keep, int servers, uint64_t count)
{
    plan = (struct model_plan){ .tensors = tensors, .keep = keep, .lease_ms = LONG_LEASE_MS };
    publishes = slow ? 2 * (uint64_t)STRIDE : count;
    run((struct job_plan){ .servers = servers, .attached = 2 }, publish_many, read_many);
}

START_TEST(readers_never_see_a_mix_with_one_version_kept)
{
    race(MODEL_MAX_TENSORS, 1, 3, MAX_PUBLISHES);
}
END_TEST

START_TEST(readers_never_see_a_mix_with_two_versions_kept)
{
    race(MODEL_MAX_TENSORS, 2, 3, MAX_PUBLISHES);
}
END_TEST

START_TEST(servers_may_hold_nothing_of_a_set)
{
    race(1, 1, 4, 100);
}
END_TEST

static bool stops; /* in mid-pull; else the reader only sleeps */

static void publish_past_a_stall(struct worker *worker)
{
    model_publish(&model, 1);
    AWAIT(shared->readers_at == 1);
    if (stops)
        await_stop(worker->pids->attached[0]);
    for (int rank = 0; rank < sv_node_servers(worker->node); rank++)
        ck_assert_int_eq(kill(worker->pids->servers[rank], SIGCONT), 0);
    /* Servers have room for the reader's version and one more, so the third is the one to wait. */
    for (uint64_t version = 2; version <= 6; version++) {
        uint64_t start_ns = sv_now_ns();
        job_meet(worker, 2);
        struct sv_task *task = model_start_publish(&model, version);
        if (version == 3)
            assert_fails(sv_task_wait(task, plan.lease_ms / 3), SV_ETIMEDOUT, "waits for readers");
        assert_ok(sv_task_finish(task));
        ck_assert_uint_eq((sv_now_ns() - start_ns) / SV_NS_PER_MS / plan.lease_ms, version == 3);
    }
    reach(worker, &shared->writers_at, 6);
    if (worker->rank == 0)
        kill(worker->pids->attached[0], SIGCONT);
}

static void stall(struct worker *worker)
{
    ck_assert_uint_eq(model_acquire(&model, 0), 1);
    model_list(&model);
    model_read(&model, 1);
    struct sv_task *task = NULL;
    if (stops) {
        for (int rank = 0; rank < sv_node_servers(worker->node); rank++)
            stop_process(worker->pids->servers[rank]);
        task = model_start_pull(&model, 1);
        ck_assert_int_eq(sv_task_wait(task, 200), SV_ETIMEDOUT);
    }
    shared->readers_at = 1;
    if (stops)
        raise(SIGSTOP);
    AWAIT(shared->writers_at == 6);
    int status = stops ? sv_task_finish(task) : SV_EVERSION;
    if (slow && status == SV_OK)
        model_check(&model, 1); /* a NIC needs no help from the process that it writes to */
    else
        ck_assert_msg(status == SV_EVERSION, "%s: %s", sv_status_name(status), sv_last_error());
    assert_fails(sv_task_finish(model_start_pull(&model, 1)), SV_EVERSION, "version 1");
    ck_assert_uint_eq(model_read(&model, model_acquire(&model, 1)), 6);
}

static void outlast_the_lease(bool by_stopping)
{
    stops = by_stopping;
    plan = (struct model_plan){ .tensors = 5, .keep = 1, .lease_ms = slow ? 10000 : 3000 };
    plan.large_side = stops && !slow ? 3000 : 0; /* more than rings and sockets hold */
    run((struct job_plan){ .servers = 2, .attached = 1 }, publish_past_a_stall, stall);
}

START_TEST(a_sleeping_reader_holds_the_writers_up_once_for_one_lease)
{
    outlast_the_lease(false);
}
END_TEST

START_TEST(so_does_one_that_is_stopped_in_mid_pull)
{
    outlast_the_lease(true);
}
END_TEST

static void publish_late(struct worker *worker)
{
    (void)worker;
    AWAIT(shared->readers_at == 1);
    for (uint64_t version = 1; version <= STRIDE; version++) {
        usleep(3000 * (useconds_t)version);
        model_publish(&model, version);
    }
}

static void acquire_early(struct worker *worker)
{
    uint64_t version = 0, got;
    for (int attempt = 0; attempt < 2; attempt++)
        assert_fails(
            sv_set_acquire(model.set, model.group, 0, worker->rank == attempt ? 50 : 300, &got),
            SV_ETIMEDOUT, "\"model\"");
    reach(worker, &shared->readers_at, 1);
    model_list(&model);
    /* Deadlines that race the publishes have the same outcome on both ranks. */
    for (int attempt = 0; version < STRIDE; attempt++) {
        uint64_t timeout_ms = attempt < 100 ? 1 + 4 * (uint64_t)worker->rank : SV_WAIT_DEFAULT;
        int status = sv_set_acquire(model.set, model.group, version, timeout_ms, &got);
        ck_assert_msg(status == SV_OK || (status == SV_ETIMEDOUT && attempt < 100), "%s",
                      sv_last_error());
        if (status != SV_OK)
            continue;
        model_list(&model);
        version = shared->acquired[worker->rank][attempt] = model_read(&model, got);
    }
    assert_fails(sv_set_acquire(model.set, model.group, version, 50, &got), SV_ETIMEDOUT,
                 "\"model\"");
}

START_TEST(an_acquire_times_out_on_all_ranks_and_can_be_repeated)
{
    plan = (struct model_plan){ .tensors = 3, .keep = 1, .lease_ms = LONG_LEASE_MS };
    run((struct job_plan){ .servers = 2, .attached = 2 }, publish_late, acquire_early);
}
END_TEST

static void publish_past_a_death(struct worker *worker)
{
    model_publish(&model, 1);
    AWAIT(shared->readers_at == 1);
    for (uint64_t version = 2; version <= 5; version++)
        model_publish(&model, version);
    assert_ok(sv_node_barrier(worker->node));
}

static void die_and_return(struct worker *worker)
{
    uint64_t version = model_acquire(&model, worker->restart == 0 ? 0 : 4);
    model_list(&model);
    ck_assert_uint_eq(model_read(&model, version), worker->restart == 0 ? 1 : 5);
    if (worker->restart > 0)
        return;
    reach(worker, &shared->readers_at, 1);
    struct sv_task *task = model_start_pull(&model, version);
    if (worker->rank == 0) {
        assert_ok(sv_task_finish(task));
        assert_fails(sv_set_acquire(model.set, model.group, version, SV_WAIT_DEFAULT, &version),
                     SV_EPEERLOST, "attached worker 1");
    }
    shared->readers_done++;
    raise(SIGKILL);
}

START_TEST(a_killed_group_holds_nothing_and_attaches_again)
{
    plan = (struct model_plan){ .tensors = 5, .keep = 1, .lease_ms = LONG_LEASE_MS };
    run((struct job_plan){ .servers = 2, .attached = 2, .restarts = 1 }, publish_past_a_death,
        die_and_return);
}
END_TEST

static void push_a_part(struct worker *worker)
{
    struct sv_task *task;
    struct sv_item twice[] = { model.items[0], model.items[1], model.items[1] };
    assert_fails(sv_post(worker->node, model.items, 2, NULL, &task), SV_EINVAL, "\"model\"");
    assert_fails(sv_post(worker->node, twice, 3, NULL, &task), SV_EINVAL, "\"model\"");
    AWAIT(shared->readers_at == 1); /* the readers have passed a barrier, and now stay away */
    reach(worker, &shared->writers_at, 1);
    model_publish(&model, 1);
}

static void try_to_push(struct worker *worker)
{
    ck_assert(sv_node_rank(worker->node) == worker->rank && sv_node_workers(worker->node) == 2);
    reach(worker, &shared->readers_at, 1);
    uint64_t version = model_acquire(&model, 0);
    model_list(&model);
    size_t count;
    assert_ok(sv_node_tensors(worker->node, NULL, NULL, 0, &count));
    ck_assert_uint_eq(count, model.count + 1);

    struct sv_task *task;
    struct sv_tensor *other;
    assert_ok(sv_tensor_open(worker->node, "not in the set", NULL, &other));
    assert_fails(sv_push(other, &(int32_t){ 1 }, sizeof(int32_t), &task), SV_EINVAL, "attached");
    struct sv_item items[3];
    for (size_t i = 0; i < SV_COUNT_OF(items); i++) {
        items[i] = job_item(model.items[i].tensor, NULL);
        items[i].action = SV_PUSH;
        items[i].in = model.items[i].out;
        items[i].in_bytes = model.items[i].out_bytes;
        items[i].in_layout = model.layout;
        items[i].out_bytes = 0;
    }
    assert_fails(sv_post(worker->node, items, 3, NULL, &task), SV_EINVAL, "attached");
    ck_assert_uint_eq(model_read(&model, version), 1);
}

START_TEST(only_the_jobs_workers_push_and_only_whole_sets_and_barriers_are_apart)
{
    plan = (struct model_plan){ .tensors = 3, .keep = 2 };
    run((struct job_plan){ .servers = 2, .attached = 2 }, push_a_part, try_to_push);
}
END_TEST

static void fail_to_publish(struct worker *worker)
{
    model_publish(&model, 1);
    /* The writers disagree about one tensor, so the servers get all the others. */
    struct sv_layout *swapped;
    assert_ok(sv_layout_parse("1,0:S0", &swapped));
    if (worker->rank == 1)
        model.items[1].in_layout = swapped;
    assert_fails(sv_task_finish(model_start_publish(&model, 2)), SV_EMISMATCH, "layer.1");
    model.items[1].in_layout = model.layout;
    sv_layout_free(swapped);
    reach(worker, &shared->writers_at, 2);
    AWAIT(shared->readers_at == 2);
    model_publish(&model, 3);
    job_meet(worker, 2);
    if (worker->rank == 1)
        raise(SIGKILL);
    assert_fails(sv_task_finish(model_start_publish(&model, 4)), SV_EPEERLOST, "worker 1");
    shared->writers_at = 4;
}

static void read_past_failures(struct worker *worker)
{
    AWAIT(shared->writers_at == 2);
    uint64_t version = model_acquire(&model, 0);
    model_list(&model);
    ck_assert_uint_eq(model_read(&model, version), 1);
    sv_set_release(model.set);
    reach(worker, &shared->readers_at, 2);
    AWAIT(shared->writers_at == 4);
    ck_assert_uint_eq(model_read(&model, model_acquire(&model, 1)), 3);
    assert_fails(sv_task_finish(model_start_pull(&model, 2)), SV_EVERSION, "never committed");
    assert_fails(sv_set_acquire(model.set, model.group, 3, SV_WAIT_DEFAULT, &version), SV_EPEERLOST,
                 "worker 1");
}

START_TEST(a_failed_publish_leaves_the_last_version_whole)
{
    plan = (struct model_plan){ .tensors = 6, .keep = 1 };
    run((struct job_plan){ .servers = 3, .attached = 2 }, fail_to_publish, read_past_failures);
}
END_TEST

static void grow(struct worker *worker)
{
    (void)worker;
    model_publish(&model, 1);
    AWAIT(shared->readers_at == 1);
    model_add_tensor(&model, &plan);
    model_publish(&model, 2);
}

static void read_a_growing_set(struct worker *worker)
{
    ck_assert_uint_eq(model_acquire(&model, 0), 1);
    model_list(&model);
    ck_assert_uint_eq(model.count, 3);
    reach(worker, &shared->readers_at, 1);
    ck_assert_uint_eq(model_acquire(&model, 1), 2);
    model_read(&model, 1);
    model_list(&model);
    ck_assert_uint_eq(model.count, 4);
    model_read(&model, 2);
    assert_fails(sv_task_finish(model_start_pull(&model, 1)), SV_EVERSION, "published without it");
}

START_TEST(a_tensor_that_is_added_later_is_in_the_versions_from_then_on)
{
    plan = (struct model_plan){ .tensors = 3, .keep = 2 };
    run((struct job_plan){ .servers = 4, .attached = 2 }, grow, read_a_growing_set);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    slow = strcmp(job_van, "rdma") == 0;
    return SUITE_RUN("sets", readers_never_see_a_mix_with_one_version_kept,
                     readers_never_see_a_mix_with_two_versions_kept,
                     servers_may_hold_nothing_of_a_set,
                     a_sleeping_reader_holds_the_writers_up_once_for_one_lease,
                     so_does_one_that_is_stopped_in_mid_pull,
                     an_acquire_times_out_on_all_ranks_and_can_be_repeated,
                     a_killed_group_holds_nothing_and_attaches_again,
                     only_the_jobs_workers_push_and_only_whole_sets_and_barriers_are_apart,
                     a_failed_publish_leaves_the_last_version_whole,
                     a_tensor_that_is_added_later_is_in_the_versions_from_then_on);
}
