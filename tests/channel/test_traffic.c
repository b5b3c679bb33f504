/* Seeded traffic arrives whole, whatever the job, its threads and its other work. The argument
 * names the van. */
#include <pthread.h>
#include <signal.h>

#include "tests/channel/ends.h"

static uint64_t few(uint64_t rounds)
{
    return in_guest() ? sv_max(rounds / 30, 2) : rounds;
}

/* For the tests that differ only in their traffic and their job. */
static struct end_plan the_plan;
static uint64_t the_rounds;

static void run_calls(struct worker *worker)
{
    struct end end = end_of_worker(worker, the_plan);
    end_run_calls(&end, the_rounds);
    end_close(&end);
}

static void await_closing(struct end *end)
{
    assert_fails(end_serve_any(end), SV_ECLOSED, end->plan.name);
    end_close(end);
}

static void run_batches(struct server *server)
{
    struct end end = end_of_server(server, the_plan);
    end_run_batches(&end, the_rounds);
    await_closing(&end);
}

static void run_batches_and_close(struct server *server)
{
    struct end end = end_of_server(server, the_plan);
    end_run_batches(&end, the_rounds);
    end_close(&end);
}

START_TEST(megabytes_pass_even_if_their_server_closes_at_once)
{
    uint64_t bytes = in_guest() ? 917504 / 4 : 917504 * 4;
    the_plan =
        (struct end_plan){ .name = "large", .traffic = { 1, bytes, 2 * bytes, .steady = true } };
    the_rounds = in_guest() ? 1 : 2;
    job_run((struct job_plan){ .workers = 2, .servers = 1, .serve = run_batches_and_close },
            run_calls);
}
END_TEST

START_TEST(ends_that_sleep_at_once_are_woken)
{
    the_plan =
        (struct end_plan){ .name = "drowsy", .traffic = { 2, 5000, 3000, false }, .spin_us = 1 };
    the_rounds = few(300);
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = run_batches }, run_calls);
}
END_TEST

static void put_worker_0_with_the_servers(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    opts->host_id = role == SV_ROLE_WORKER && rank > 0 ? "far" : "near";
    opts->van = "auto";
}

START_TEST(one_channel_spans_two_vans)
{
    the_plan = (struct end_plan){ .name = "mixed", .traffic = { 3, 50000, 30000, false } };
    the_rounds = few(100);
    job_run((struct job_plan){ .workers = 2,
                               .servers = 2,
                               .serve = run_batches,
                               .configure = put_worker_0_with_the_servers },
            run_calls);
}
END_TEST

static const struct end_plan dwindling = { .name = "dwindling",
                                           .traffic = { 5, 5000, 3000, false } };

static void leave_die_or_stay(struct worker *worker)
{
    struct end end = end_of_worker(worker, dwindling);
    end_run_calls(&end, 2);
    if (worker->rank == 1)
        raise(SIGKILL);
    if (worker->rank == 0)
        end_close(&end);
    job_meet(worker, 3);
    if (worker->rank == 0)
        return;
    end_run_calls(&end, few(50));
    end_close(&end);
}

static void serve_those_left(struct server *server)
{
    struct end end = end_of_server(server, dwindling);
    int status;
    while ((status = end_serve_any(&end)) == SV_OK)
        continue;
    assert_fails(status, SV_EPEERLOST, "worker 1");
    assert_blames(SV_ROLE_WORKER, 1);
    assert_ok(sv_channel_status(end.channel));
    for (int worker = 0; worker < 3; worker += 2)
        while (end.slots[0].calls[worker] + end.slots[1].calls[worker] +
                   end.slots[2].calls[worker] <
               2 * END_DEPTH)
            must(end_serve_any(&end));
    job_meet(server, 3);
    for (uint64_t i = 0; i < few(50) * END_DEPTH; i++)
        must(end_serve_any(&end));
    await_closing(&end);
}

START_TEST(workers_that_leave_or_die_do_not_stop_the_requests_of_others)
{
    job_run((struct job_plan){ .workers = 3, .servers = 1, .serve = serve_those_left },
            leave_die_or_stay);
}
END_TEST

static const struct end_plan pair[] = {
    { .name = "a", .traffic = { 6, 20000, 100, false } },
    { .name = "b", .traffic = { 7, 100, 20000, false }, .no_places = true }
};

static void use_everything(struct worker *worker)
{
    struct end ends[] = { end_of_worker(worker, pair[0]), end_of_worker(worker, pair[1]) };
    struct sv_tensor *tensor = job_tensor(worker, "a", SV_INT32, 1, 1);
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    for (int round = 0; round < (int)few(60); round++) {
        for (int i = 0; i < 2; i++)
            end_call(&ends[(i + worker->rank) % 2], round % END_DEPTH);
        int32_t stored = round + worker->rank;
        struct sv_item item = job_item(tensor, &stored);
        assert_ok(sv_task_finish(job_post(worker, &item)));
        ck_assert_int_eq(stored, 2 * round + 1);

        float reduced = (float)round;
        struct sv_collective collective = SV_COLLECTIVE_INIT;
        collective.count = 1;
        collective.in = collective.out = &reduced;
        struct sv_task *task;
        assert_ok(sv_group_post(group, &collective, &task));
        for (int i = 0; i < 2; i++)
            end_collect(&ends[i], round % END_DEPTH);
        assert_ok(sv_task_finish(task));
        ck_assert_float_eq(reduced, 2 * round);
    }
    end_close(&ends[0]);
    end_run_calls(&ends[1], 1);
    end_close(&ends[1]);
}

static void serve_two(struct server *server)
{
    struct end ends[] = { end_of_server(server, pair[0]), end_of_server(server, pair[1]) };
    for (int round = 0; round < (int)few(60); round++)
        for (int i = 0; i < 2; i++)
            end_serve_batch(&ends[(i + server->rank) % 2], round % END_DEPTH);
    await_closing(&ends[0]);
    end_run_batches(&ends[1], 1);
    await_closing(&ends[1]);
}

START_TEST(two_channels_the_store_and_a_group_work_side_by_side)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = serve_two }, use_everything);
}
END_TEST

static struct end_plan plan_of_incarnation(uint64_t incarnation)
{
    return (struct end_plan){
        .name = "again", .traffic = { incarnation, 1000 + incarnation, 3000 - incarnation, false }
    };
}

static void reopen(struct worker *worker)
{
    for (uint64_t incarnation = 0; incarnation < few(20); incarnation++) {
        struct end end = end_of_worker(worker, plan_of_incarnation(incarnation));
        end_run_calls(&end, 1);
        end_close(&end);
    }
}

static void serve_reopened(struct server *server)
{
    for (uint64_t incarnation = 0; incarnation < few(20); incarnation++) {
        struct end end = end_of_server(server, plan_of_incarnation(incarnation));
        end_run_batches(&end, 1);
        await_closing(&end);
    }
}

START_TEST(a_name_can_be_opened_again_with_another_definition)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = serve_reopened }, reopen);
}
END_TEST

static const struct end_plan threaded = { .name = "threads",
                                          .traffic = { 8, 30000, 30000, false } };

struct slot_thread {
    pthread_t thread;
    struct end *end;
    int slot;
};

static void *run_slot(void *argument)
{
    struct slot_thread *own = argument;
    for (uint64_t i = 0; i < few(300); i++) {
        if (own->end->server != NULL) {
            end_serve_batch(own->end, own->slot);
        } else {
            end_call(own->end, own->slot);
            end_collect(own->end, own->slot);
        }
    }
    return NULL;
}

static void run_slots_in_threads(struct end *end)
{
    struct slot_thread threads[END_DEPTH];
    for (int slot = 0; slot < END_DEPTH; slot++) {
        threads[slot] = (struct slot_thread){ .end = end, .slot = slot };
        ck_assert_int_eq(pthread_create(&threads[slot].thread, NULL, run_slot, &threads[slot]), 0);
    }
    for (int slot = 0; slot < END_DEPTH; slot++)
        pthread_join(threads[slot].thread, NULL);
}

/* Rank 1 sleeps at once, so that its threads must wake each other. */
static struct end_plan threaded_for(int rank)
{
    struct end_plan plan = threaded;
    plan.spin_us = (uint64_t)rank;
    return plan;
}

static void call_from_threads(struct worker *worker)
{
    struct end end = end_of_worker(worker, threaded_for(worker->rank));
    run_slots_in_threads(&end);
    end_close(&end);
}

static void serve_from_threads(struct server *server)
{
    struct end end = end_of_server(server, threaded_for(server->rank));
    run_slots_in_threads(&end);
    await_closing(&end);
}

START_TEST(each_slot_can_have_its_own_thread)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = serve_from_threads },
            call_from_threads);
}
END_TEST

static void *be_the_server(void *opts)
{
    struct server server = { 0 };
    assert_ok(sv_server_open(opts, &server.server));
    run_batches(&server);
    assert_ok(sv_server_wait(server.server));
    sv_server_close(server.server);
    return NULL;
}

START_TEST(a_server_can_be_in_a_workers_process)
{
    the_plan = (struct end_plan){ .name = "inside", .traffic = { 9, 50000, 50000, false } };
    the_rounds = few(100);
    struct sv_node_opts opts;
    struct sv_scheduler *scheduler = job_scheduler_here(&opts);
    pthread_t thread;
    ck_assert_int_eq(pthread_create(&thread, NULL, be_the_server, &opts), 0);
    struct worker worker = { .workers = 1 };
    assert_ok(sv_node_open(&opts, &worker.node));
    run_calls(&worker);
    sv_node_close(worker.node);
    pthread_join(thread, NULL);
    assert_ok(sv_scheduler_wait(scheduler));
    sv_scheduler_close(scheduler);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("traffic", megabytes_pass_even_if_their_server_closes_at_once,
                     ends_that_sleep_at_once_are_woken, one_channel_spans_two_vans,
                     workers_that_leave_or_die_do_not_stop_the_requests_of_others,
                     two_channels_the_store_and_a_group_work_side_by_side,
                     a_name_can_be_opened_again_with_another_definition,
                     each_slot_can_have_its_own_thread, a_server_can_be_in_a_workers_process);
}
