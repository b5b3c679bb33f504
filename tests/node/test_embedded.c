/* Workers that embed their servers and the scheduler. */
#include <shardvan.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/control/rig.h"

enum {
    ELEMENTS = 1 << 18 /* enough to lie on every server */
};

static struct sv_node_opts opts;

static void plan(int workers, int servers, const char *embed)
{
    opts = rig_opts(workers, servers);
    opts.embed = embed;
    opts.rank = 0;
    opts.timeout_ms = opts.heartbeat_ms = 3600000; /* so that a wait in vain fails the test */
}

static struct sv_node *open_as(int rank)
{
    struct sv_node_opts own = opts;
    own.rank = rank;
    struct sv_node *node;
    assert_ok(sv_node_open(&own, &node));
    return node;
}

/* Before this process has threads. */
static pid_t start(int rank, void (*work)(struct sv_node *node))
{
    pid_t pid = fork();
    ck_assert_int_ge(pid, 0);
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    struct sv_node *node = open_as(rank);
    work(node);
    sv_node_close(node);
    _exit(0);
}

static void assert_ends_with(pid_t pid, int expected)
{
    int status;
    ck_assert_int_eq(waitpid(pid, &status, 0), pid);
    ck_assert_int_eq(status, expected);
}

/* Among all workers, or by this one alone. */
static void sum(struct sv_node *node, bool alone)
{
    static float values[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++)
        values[i] = 1;
    int rank = sv_node_rank(node);
    struct sv_tensor_opts shape = SV_TENSOR_OPTS_INIT;
    shape.axes = 1;
    shape.shape = (uint64_t[]){ ELEMENTS };
    shape.writers = alone ? &rank : NULL;
    shape.writer_count = alone;
    struct sv_tensor *tensor;
    struct sv_task *task;
    assert_ok(sv_tensor_open(node, alone ? "own" : "sum", &shape, &tensor));
    assert_ok(sv_push_pull(tensor, values, values, sizeof(values), &task));
    assert_ok(sv_task_finish(task));
    float expected = alone ? 1 : (float)sv_node_workers(node);
    ck_assert(values[0] == expected && values[ELEMENTS - 1] == expected);
}

static void sum_with_all(struct sv_node *node)
{
    sum(node, false);
}

START_TEST(every_worker_or_the_first_few_embed_a_server)
{
    for (int servers = 2; servers <= 3; servers++) {
        plan(3, servers < 3 ? servers : SV_UNSET, "all");
        pid_t others[] = { start(1, sum_with_all), start(2, sum_with_all) };
        struct sv_node *node = open_as(0);
        ck_assert_int_eq(sv_node_servers(node), servers);
        sum_with_all(node);
        sv_node_close(node);
        assert_ends_with(others[0], 0);
        assert_ends_with(others[1], 0);
    }
}
END_TEST

static void outlive_the_other(struct sv_node *node)
{
    assert_fails(sv_node_barrier(node), SV_EPEERLOST, "worker 0");
    sleep_ms(300);
    sum(node, true);
}

START_TEST(closing_waits_for_the_others)
{
    plan(2, 2, "all");
    pid_t other = start(1, outlive_the_other);
    sv_node_close(open_as(0));
    assert_ends_with(other, 0);
}
END_TEST

static void await_the_schedulers_end(struct sv_node *node)
{
    assert_fails(sv_node_get(node, "never", NULL, 0, NULL), SV_EPEERLOST, "the scheduler");
}

static void die(struct sv_node *node)
{
    assert_ok(sv_node_barrier(node));
    raise(SIGKILL);
}

static void stay(struct sv_node *node)
{
    sv_node_barrier(node);
    await_the_schedulers_end(node);
}

START_TEST(closing_gives_up_after_a_death)
{
    plan(3, 3, "all");
    pid_t victim = start(1, die), other = start(2, stay);
    struct sv_node *node = open_as(0);
    assert_ok(sv_node_barrier(node));
    assert_fails(sv_node_barrier(node), SV_EPEERLOST, "worker 1");
    sv_node_close(node);
    assert_error_says("worker 1");
    assert_ends_with(victim, SIGKILL);
    assert_ends_with(other, 0);
}
END_TEST

START_TEST(a_failing_program_need_not_wait)
{
    plan(2, 2, "all");
    pid_t other = start(1, await_the_schedulers_end);
    struct sv_node *node = open_as(0);
    sv_node_leave(node);
    sv_node_end_embedded(node, 0);
    assert_ends_with(other, 0);
    sv_node_close(node);
}
END_TEST

static int noticed[2]; /* a pipe */

static void recover_and_sum(struct sv_node *node)
{
    if (!sv_node_restarted(node)) {
        assert_ok(sv_node_barrier(node));
        assert_fails(sv_node_barrier(node), SV_EPEERLOST, "worker 1");
        ck_assert_int_eq(write(noticed[1], "", 1), 1);
    }
    assert_ok(sv_node_recover(node));
    sum_with_all(node);
}

START_TEST(a_restarted_worker_brings_its_server_back)
{
    plan(2, 2, "all");
    ck_assert_int_eq(pipe(noticed), 0);
    pid_t first = start(0, recover_and_sum);
    assert_ends_with(start(1, die), SIGKILL);
    ck_assert_int_eq(read(noticed[0], &(char){ 0 }, 1), 1);
    assert_ends_with(start(1, recover_and_sum), 0);
    assert_ends_with(first, 0);
}
END_TEST

static int always(void *context)
{
    (void)context;
    return 1;
}

START_TEST(a_failure_of_either_ends_the_opening_of_both)
{
    struct sv_node *node;
    plan(2, 2, "all");
    opts.update_count = 1; /* which only a server reads */
    assert_fails(sv_node_open(&opts, &node), SV_EINVAL, "the server that worker 0 embeds: update");

    opts.update_count = 0;
    sv_set_interrupt(always, NULL);
    assert_fails(sv_node_open(&opts, &node), SV_ETIMEDOUT, "worker 0 cannot join");
    sv_set_interrupt(NULL, NULL);

    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    assert_fails(sv_node_open(&opts, &node), SV_ESYSTEM, "worker 0 cannot embed the scheduler");
    sv_scheduler_close(scheduler);
}
END_TEST

int main(void)
{
    return SUITE_RUN("embedded", every_worker_or_the_first_few_embed_a_server,
                     closing_waits_for_the_others, closing_gives_up_after_a_death,
                     a_failing_program_need_not_wait, a_restarted_worker_brings_its_server_back,
                     a_failure_of_either_ends_the_opening_of_both);
}
