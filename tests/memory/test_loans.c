/* Host buffers that a stopped server has mapped are taken back from it. It runs over shm. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/job.h"
#include "tests/support/stop.h"

enum {
    COUNT = 200, /* int32 elements: too many to travel inside a request, and several to a page */
};

static int32_t *buffer_of(struct worker *worker, int32_t value)
{
    int32_t *data;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, COUNT * sizeof(*data), (void **)&data));
    for (int i = 0; i < COUNT; i++)
        data[i] = value;
    return data;
}

static void assert_all(const int32_t *data, int32_t value)
{
    for (int i = 0; i < COUNT; i++)
        ck_assert_int_eq(data[i], value);
}

/* The first tensor of a job lies on server 0, and the second on server 1. */
static struct sv_task *post_sum(struct worker *worker, const char *name, const int32_t *in,
                                int32_t *out)
{
    struct sv_item item = job_item(job_tensor(worker, name, SV_INT32, COUNT, 0), out);
    item.in = in;
    return job_post(worker, &item);
}

/* A forked child has the same pages mapped as a server. Unlike a server's, its late write is sure.
 */
static pid_t fork_late_writer(const int32_t *in, int32_t *out)
{
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        memset(out, 0xff, COUNT * sizeof(*out));
        _exit(in[0]);
    }
    await_stop(child);
    return child;
}

static void outlast_a_stopped_server(struct worker *worker)
{
    int32_t *in = buffer_of(worker, 1), *out = buffer_of(worker, 0), *beside = buffer_of(worker, 7);
    assert_ok(sv_task_finish(post_sum(worker, "first", in, out)));
    pid_t writer = fork_late_writer(in, out);
    stop_process(worker->pids->servers[0]);
    assert_fails(sv_task_finish(post_sum(worker, "first", in, out)), SV_EPEERLOST,
                 "server 0 was silent");
    ck_assert_ptr_null(strstr(sv_last_error(), "on loan"));
    for (int i = 0; i < COUNT; i++)
        in[i] = out[i] = 5;
    int status;
    kill(writer, SIGCONT);
    ck_assert_int_eq(waitpid(writer, &status, 0), writer);
    ck_assert_int_eq(WEXITSTATUS(status), 1); /* it has not seen the new input either */
    assert_all(out, 5);
    assert_all(beside, 7);

    /* The buffers, and new ones, go on working with the other server. */
    assert_ok(sv_task_finish(post_sum(worker, "second", beside, out)));
    assert_all(out, 7);
    assert_ok(sv_free(worker->node, out));
    int32_t *fresh = buffer_of(worker, 0);
    uint64_t staged = job_stats(worker).staged_bytes;
    assert_ok(sv_task_finish(post_sum(worker, "second", buffer_of(worker, 3), fresh)));
    assert_all(fresh, 3);
    ck_assert_uint_eq(job_stats(worker).staged_bytes, staged);
    kill(worker->pids->servers[0], SIGKILL);
}

START_TEST(a_late_write_does_not_reach_the_buffer_of_a_failed_task)
{
    job_run((struct job_plan){ .workers = 1, .servers = 2, .heartbeat_ms = 2000 },
            outlast_a_stopped_server);
}
END_TEST

/* Worker 0's second sum is under way at server 1 while its page is taken back from server 0. */
static void share_a_page(struct worker *worker)
{
    int32_t *first = buffer_of(worker, 1), *second = buffer_of(worker, 1);
    assert_ok(sv_task_finish(post_sum(worker, "first", first, first)));
    assert_ok(sv_task_finish(post_sum(worker, "second", second, second)));
    job_meet(worker, 2);
    if (worker->rank == 1) {
        job_meet(worker, 2);
        assert_ok(sv_task_finish(post_sum(worker, "second", second, second)));
        assert_all(second, 4);
        return;
    }
    stop_process(worker->pids->servers[0]);
    struct sv_task *bystander = post_sum(worker, "second", second, second);
    ck_assert_int_eq(sv_task_finish(post_sum(worker, "first", first, first)), SV_EPEERLOST);
    job_meet(worker, 2);
    assert_fails(sv_task_finish(bystander), SV_EPEERLOST, "shares a page");
    kill(worker->pids->servers[0], SIGKILL);
}

START_TEST(a_task_whose_output_is_detached_under_it_fails)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .heartbeat_ms = 2000 }, share_a_page);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("loans", a_late_write_does_not_reach_the_buffer_of_a_failed_task,
                     a_task_whose_output_is_detached_under_it_fails);
}
