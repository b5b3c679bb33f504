/* Callbacks for the end of a task.
 *
 * usage: test_callbacks VAN */
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/support/job.h"

enum {
    CHAIN = 50,
};

static const struct job_plan pair = { .workers = 2, .servers = 1 };

/* A sum of one number over all workers, and what its callbacks have seen. */
struct sum {
    struct sv_node *node;
    struct sv_group *group;
    struct sv_task *task;
    int32_t value;
    sem_t called, may_return;
    atomic_int calls;
    int status;
    char text[256];
    pthread_t thread;
};

static int sum_post(struct sum *sum)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = SV_ALL_REDUCE;
    collective.dtype = SV_INT32;
    collective.count = 1;
    collective.in = collective.out = &sum->value;
    sum->value = 1;
    return sv_group_post(sum->group, &collective, &sum->task);
}

static void sum_start(struct sum *sum, struct worker *worker)
{
    *sum = (struct sum){ 0 };
    sem_init(&sum->called, 0, 0);
    sem_init(&sum->may_return, 0, 0);
    assert_ok(sv_group_open(worker->node, NULL, 0, &sum->group));
    assert_ok(sum_post(sum));
}

static void note(void *context, int status)
{
    struct sum *sum = context;
    sum->status = status;
    snprintf(sum->text, sizeof(sum->text), "%s", sv_last_error());
    sum->thread = pthread_self();
    sum->calls++;
    sem_post(&sum->called);
}

static void call_back_before_and_after_the_end(struct worker *worker)
{
    struct sum sum;
    if (worker->rank == 1)
        job_meet(worker, 2);
    sum_start(&sum, worker);
    assert_ok(sv_task_on_end(sum.task, note, &sum));
    assert_ok(sv_task_on_end(sum.task, note, &sum));
    if (worker->rank == 0) {
        usleep(20000);
        ck_assert_int_eq(sum.calls, 0);
        job_meet(worker, 2);
    }
    sem_wait(&sum.called);
    sem_wait(&sum.called);
    ck_assert(sum.status == SV_OK && sum.value == 2);

    assert_ok(sv_task_on_end(sum.task, note, &sum));
    sem_wait(&sum.called);
    ck_assert(!pthread_equal(sum.thread, pthread_self()));
    assert_fails(sv_task_on_end(sum.task, NULL, NULL), SV_EINVAL, "callback");
    sv_node_leave(worker->node);
    ck_assert_int_eq(sum.calls, 3);
}

START_TEST(each_callback_runs_once_though_nobody_waits)
{
    job_run(pair, call_back_before_and_after_the_end);
}
END_TEST

static void note_slowly_and_free(void *context, int status)
{
    usleep(50000);
    note(context, status);
    sv_task_free(((struct sum *)context)->task);
}

static void end_unanswered_sums(struct worker *worker)
{
    struct sum freed, left;
    if (worker->rank == 0) {
        sum_start(&freed, worker);
        assert_ok(sv_task_on_end(freed.task, note, &freed));
        sv_task_free(freed.task);
        sem_wait(&freed.called);
        ck_assert_int_eq(freed.status, SV_ECANCELED);
        ck_assert_msg(strstr(freed.text, "cancelled") != NULL, "%s", freed.text);

        sum_start(&left, worker);
        assert_ok(sv_task_on_end(left.task, note_slowly_and_free, &left));
        sv_node_leave(worker->node);
        ck_assert(left.calls == 1 && left.status == SV_ECANCELED && freed.calls == 1);
    }
    job_meet(worker, 2);
}

START_TEST(freeing_and_leaving_report_the_cancel_and_leaving_waits_for_callbacks)
{
    job_run(pair, end_unanswered_sums);
}
END_TEST

/* Every other link of the chain is waited for inside the callback. */
static void post_next(void *context, int status)
{
    struct sum *sum = context;
    ck_assert(status == SV_OK && sum->value == 2);
    sv_task_free(sum->task);
    if (++sum->calls == CHAIN) {
        sem_post(&sum->called);
        return;
    }
    assert_ok(sum_post(sum));
    if (sum->calls % 2 == 0)
        assert_ok(sv_task_wait(sum->task, SV_WAIT_DEFAULT));
    assert_ok(sv_task_on_end(sum->task, post_next, sum));
}

static void run_chain(struct worker *worker)
{
    struct sum sum;
    sum_start(&sum, worker);
    assert_ok(sv_task_on_end(sum.task, post_next, &sum));
    sem_wait(&sum.called);
    sv_node_leave(worker->node);
    ck_assert_int_eq(sum.calls, CHAIN);
}

START_TEST(a_callback_may_free_post_and_wait)
{
    job_run(pair, run_chain);
}
END_TEST

static void note_and_block(void *context, int status)
{
    note(context, status);
    sem_wait(&((struct sum *)context)->may_return);
}

/* Worker 1's second sum needs the passes of worker 0, whose threads are all blocked. */
static void sum_beside_a_blocked_callback(struct worker *worker)
{
    struct sum first, second;
    sum_start(&first, worker);
    assert_ok(sv_task_on_end(first.task, note_and_block, &first));
    sem_wait(&first.called);
    sum_start(&second, worker);
    if (worker->rank == 1)
        assert_ok(sv_task_wait(second.task, SV_WAIT_DEFAULT));
    job_meet(worker, 2);
    assert_ok(sv_task_on_end(second.task, note, &second));
    assert_ok(sv_task_wait(second.task, SV_WAIT_DEFAULT));
    ck_assert(second.value == 2 && second.calls == 0);
    sem_post(&first.may_return);
    sem_wait(&second.called);
    sv_node_leave(worker->node);
}

START_TEST(a_blocked_callback_holds_up_only_later_callbacks)
{
    job_run(pair, sum_beside_a_blocked_callback);
}
END_TEST

static void try_to_leave_and_close(void *context, int status)
{
    struct sum *sum = context;
    sv_node_leave(sum->node);
    ck_assert_msg(strstr(sv_last_error(), "sv_node_leave does nothing") != NULL, "%s",
                  sv_last_error());
    sv_node_close(sum->node);
    note(sum, status);
}

static void sum_after_closing_in_a_callback(struct worker *worker)
{
    struct sum sum;
    sum_start(&sum, worker);
    sum.node = worker->node;
    assert_ok(sv_task_on_end(sum.task, try_to_leave_and_close, &sum));
    sem_wait(&sum.called);
    ck_assert_msg(strstr(sum.text, "sv_node_close does nothing") != NULL, "%s", sum.text);
    assert_ok(sv_task_finish(sum.task));
    assert_ok(sum_post(&sum));
    assert_ok(sv_task_finish(sum.task));
    ck_assert_int_eq(sum.value, 2);
    sv_node_leave(worker->node);
}

START_TEST(leaving_and_closing_in_a_callback_are_refused)
{
    job_run(pair, sum_after_closing_in_a_callback);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("callbacks", each_callback_runs_once_though_nobody_waits,
                     freeing_and_leaving_report_the_cancel_and_leaving_waits_for_callbacks,
                     a_callback_may_free_post_and_wait,
                     a_blocked_callback_holds_up_only_later_callbacks,
                     leaving_and_closing_in_a_callback_are_refused);
}
