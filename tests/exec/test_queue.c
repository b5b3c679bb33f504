/* Rounds in mapped memory, which a server with several threads queues and runs side by side. */
#include <signal.h>
#include <unistd.h>

#include "tests/support/trial.h"

enum {
    TENSORS = 24,
    WORKERS = 3,
};

static void run_with_threads(void (*work)(struct worker *worker))
{
    job_run((struct job_plan){ .workers = WORKERS, .servers = 2, .threads = 3 }, work);
}

static void run_drawn_trials(struct worker *worker)
{
    struct trial trials[80];
    for (size_t i = 0; i < SV_COUNT_OF(trials); i++) {
        trials[i] = trial_draw(worker, i, 600000, false);
        trials[i].memory = TRIAL_SHARED;
    }
    trials_run(worker, trials, SV_COUNT_OF(trials));
}

START_TEST(queued_rounds_give_the_rank_order_bits)
{
    run_with_threads(run_drawn_trials);
}
END_TEST

static void open_model(struct worker *worker, struct trial *trials, struct sv_item *items)
{
    for (uint64_t i = 0; i < TENSORS; i++) {
        trials[i] = (struct trial){ .seed = i, .axes = 1, .shape = { 300000 }, .keep = i % 2 };
        trials[i].memory = TRIAL_SHARED;
        trial_open(worker, &trials[i]);
        items[i] = trials[i].item;
    }
}

static void assert_no_late_write(const struct sv_item *items)
{
    for (size_t i = TENSORS; i-- > 0;)
        memset(items[i].out, 1, items[i].out_bytes);
    usleep(2000);
    for (size_t i = 0; i < TENSORS; i++) {
        const unsigned char *out = items[i].out;
        ck_assert_msg(memcmp(out, out + 1, items[i].out_bytes - 1) == 0, "a late write landed");
    }
}

static void cancel_midway(struct worker *worker)
{
    struct trial trials[TENSORS];
    struct sv_item items[TENSORS];
    struct sv_task *task;
    open_model(worker, trials, items);
    for (int round = 0; round < 20; round++) {
        job_meet(worker, WORKERS);
        assert_ok(sv_post(worker->node, items, TENSORS, NULL, &task));
        if (worker->rank == round % WORKERS) {
            usleep((useconds_t)round * 300);
            sv_task_cancel(task);
        }
        int status = sv_task_finish(task);
        ck_assert(status == SV_OK || status == SV_ECANCELED);
        assert_no_late_write(items);
    }
    for (size_t i = 0; i < TENSORS; i++)
        trial_run(worker, &trials[i], 2);
}

START_TEST(a_cancel_is_answered_only_when_the_queued_work_has_ended)
{
    run_with_threads(cancel_midway);
}
END_TEST

static void die_midway(struct worker *worker)
{
    struct trial trials[TENSORS];
    struct sv_item items[TENSORS];
    struct sv_task *tasks[2];
    open_model(worker, trials, items);
    assert_ok(sv_post(worker->node, items, TENSORS, NULL, &tasks[0]));
    assert_ok(sv_task_finish(tasks[0]));
    /* When the first task ends, the servers have begun on the second. */
    assert_ok(sv_post(worker->node, items, 1, NULL, &tasks[0]));
    assert_ok(sv_post(worker->node, items + 1, TENSORS - 1, NULL, &tasks[1]));
    assert_ok(sv_task_finish(tasks[0]));
    if (worker->rank == 2)
        raise(SIGKILL);
    sv_task_finish(tasks[1]);
    assert_no_late_write(items);
    assert_fails(sv_task_finish(job_post(worker, items)), SV_EPEERLOST, "worker 2");
}

START_TEST(a_server_keeps_a_dead_workers_memory_until_the_queued_work_has_ended)
{
    for (int i = 0; i < 5; i++)
        run_with_threads(die_midway);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("queue", queued_rounds_give_the_rank_order_bits,
                     a_cancel_is_answered_only_when_the_queued_work_has_ended,
                     a_server_keeps_a_dead_workers_memory_until_the_queued_work_has_ended);
}
