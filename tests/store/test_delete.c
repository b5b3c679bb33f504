/* What deleting and closing leave on the servers, also when workers die. The argument names the
 * van. */
#include <signal.h>
#include <unistd.h>

#include "ps/node/internal.h"
#include "ps/peer/internal.h"
#include "ps/store/client/internal.h"
#include "ps/store/server/internal.h"
#include "tests/support/job.h"

enum {
    COUNT = 60000 /* spreads over every server */
};

static float values[COUNT];

/* The workers stay until every server is empty, so their leaving frees nothing. */
static void await_emptiness(struct server *member)
{
    struct sv_server *server = member->server;
    const struct sv_store_server *store = server->store;
    job_meet(member, member->workers + member->servers);
    for (bool is_empty = false; !is_empty; usleep(1000)) {
        sv_runtime_lock(server->member.runtime);
        is_empty = sv_dict_count(&store->sequences) == 0 && store->deleted == NULL;
        if (is_empty) {
            ck_assert(store->rounds == NULL && sv_dict_count(&store->lanes) == 0 &&
                      store->stirred == NULL);
            ck_assert_uint_eq(sv_dict_count(&store->families), 0);
            const struct sv_interval *deleted = server->member.peers->deleted;
            ck_assert(deleted != NULL && deleted->left == NULL && deleted->right == NULL);
        }
        sv_runtime_unlock(server->member.runtime);
    }
    job_meet(member, member->workers + member->servers);
}

static void await_servers(struct worker *worker)
{
    for (int meeting = 0; meeting < 2; meeting++)
        job_meet(worker, worker->workers + sv_node_servers(worker->node));
}

static struct sv_task *post(struct worker *worker, struct sv_tensor *tensor, enum sv_action action)
{
    struct sv_item item = job_item(tensor, values);
    item.action = action;
    return job_post(worker, &item);
}

static struct sv_task *post_in(struct sv_group *group, enum sv_collective_kind kind, uint64_t tag)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = kind;
    collective.peer = 1 - sv_group_index(group);
    collective.tag = tag;
    collective.count = COUNT;
    collective.in = collective.out = values;
    struct sv_task *task;
    assert_ok(sv_group_post(group, &collective, &task));
    return task;
}

static void use_and_delete(struct worker *worker)
{
    struct sv_optimizer adam = SV_ADAM_INIT;
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    struct sv_tensor *weight, *moment;
    opts.axes = 1;
    opts.shape = &(uint64_t){ COUNT };
    opts.optimizer = &adam;
    assert_ok(sv_set_open(worker->node, "model", &(struct sv_set_opts)SV_SET_OPTS_INIT, &opts.set));
    assert_ok(sv_tensor_open(worker->node, "weight", &opts, &weight));
    assert_ok(sv_tensor_state(weight, "exp_avg", &moment));
    struct sv_task *tasks[] = { post(worker, weight, SV_ASSIGN), post(worker, weight, SV_PUSH),
                                post(worker, moment, SV_PULL) };
    assert_ok(sv_set_delete(opts.set));
    for (size_t i = 0; i < SV_COUNT_OF(tasks); i++) {
        assert_ok(sv_task_test(tasks[i]));
        sv_task_free(tasks[i]);
    }

    /* Rounds that only one worker comes to stay on the servers, to tell the other. */
    struct sv_tensor *lonely = job_tensor(worker, "lonely", SV_FLOAT32, COUNT, 0);
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    assert_ok(sv_task_finish(post_in(group, SV_ALL_REDUCE, 0)));
    assert_ok(sv_task_finish(post_in(group, worker->rank == 0 ? SV_SEND : SV_RECEIVE, 7)));
    if (worker->rank == 0) {
        sv_task_free(post(worker, lonely, SV_PUSH_PULL));
        sv_task_free(post_in(group, SV_ALL_REDUCE, 0));
        sv_task_free(post_in(group, SV_SEND, 8));
    }
    sv_group_close(group);
    assert_ok(sv_tensor_delete(lonely));
    await_servers(worker);
}

START_TEST(nothing_stays_of_sets_tensors_groups_and_their_failed_rounds)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = await_emptiness },
            use_and_delete);
}
END_TEST

static void delete_around_a_restart(struct worker *worker)
{
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    if (worker->restart == 0) {
        struct sv_tensor *old = job_tensor(worker, "w", SV_FLOAT32, COUNT, 1);
        assert_ok(sv_task_finish(post(worker, old, SV_PUSH)));
        if (worker->rank == 0)
            assert_ok(sv_tensor_delete(old));
        if (worker->rank == 1)
            sv_group_close(group);
        assert_ok(sv_node_barrier(worker->node));
        job_meet(worker, 3);
        if (worker->rank == 1)
            raise(SIGKILL);
        assert_fails(sv_node_barrier(worker->node), SV_EPEERLOST, "worker 1");
    }
    /* Worker 2 has never deleted it, and worker 1 has closed the group in an earlier incarnation.
     */
    assert_ok(sv_node_recover(worker->node));
    struct sv_tensor *tensor = job_tensor(worker, "w", SV_FLOAT32, 1, 1);
    values[0] = 1;
    assert_ok(sv_task_finish(post(worker, tensor, SV_PUSH_PULL)));
    ck_assert(values[0] == 3);
    assert_ok(sv_task_finish(post_in(group, SV_ALL_REDUCE, 0)));
    ck_assert(values[0] == 9);
}

START_TEST(recovering_completes_a_delete_and_a_restarted_worker_finds_its_group)
{
    job_run((struct job_plan){ .workers = 3, .servers = 2, .revives = true },
            delete_around_a_restart);
}
END_TEST

static void outlive_the_other(struct worker *worker)
{
    struct sv_tensor *tensor = job_tensor(worker, "w", SV_FLOAT32, COUNT, 1);
    struct sv_group *group;
    assert_ok(sv_group_open(worker->node, NULL, 0, &group));
    assert_ok(sv_task_finish(post(worker, tensor, SV_PUSH)));
    assert_ok(sv_task_finish(post_in(group, SV_ALL_REDUCE, 0)));
    if (worker->rank == 0) {
        sv_group_close(group);
        assert_ok(sv_tensor_delete(tensor));
    }
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 1) {
        sv_node_close(worker->node);
        worker->node = NULL;
        for (int meeting = 0; meeting < 2; meeting++)
            job_meet(worker, 4);
    } else {
        await_servers(worker);
    }
}

START_TEST(a_worker_that_has_gone_is_not_waited_for)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = await_emptiness },
            outlive_the_other);
}
END_TEST

static void delete_a_referenced_set(struct worker *worker)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    struct sv_tensor *early, *late;
    assert_ok(sv_set_open(worker->node, "model", &(struct sv_set_opts)SV_SET_OPTS_INIT, &opts.set));
    assert_ok(sv_tensor_open(worker->node, "early", &opts, &early));
    assert_ok(sv_tensor_open(worker->node, "late", &opts, &late));
    sv_set_ref(opts.set);
    assert_ok(sv_set_delete(opts.set));
    ck_assert_ptr_eq(worker->node->store->tensors.all, early);
    sv_tensor_ref(late);
    sv_set_unref(opts.set);
    ck_assert_ptr_eq(worker->node->store->tensors.all, late);
    struct sv_task *task;
    assert_fails(sv_pull(late, values, sizeof(float), &task), SV_EINVAL, "deleted");
    sv_tensor_unref(late);
    ck_assert(worker->node->store->tensors.all == NULL && worker->node->store->sets.all == NULL);
}

START_TEST(a_reference_to_a_deleted_set_keeps_the_handles_of_its_tensors)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1 }, delete_a_referenced_set);
}
END_TEST

START_TEST(a_set_of_ids_has_what_was_added_in_the_fewest_runs)
{
    enum {
        IDS = 200
    };
    struct sv_interval *set = NULL;
    bool added[IDS] = { false };
    uint64_t state = 1;
    for (int turn = 0; turn < 5 * IDS; turn++) {
        uint64_t id = random_next(&state) % IDS, runs = 0;
        assert_ok(sv_intervals_cover(&set, id, id + 1));
        added[id] = true;
        bool agrees = true;
        for (id = 0; id < IDS; id++) {
            agrees &= (sv_intervals_find(set, id, id + 1) != NULL) == added[id];
            runs += added[id] && (id == 0 || !added[id - 1]);
        }
        for (const struct sv_interval *run = sv_intervals_find(set, 0, IDS); run != NULL;
             run = sv_intervals_next(run))
            runs--;
        ck_assert(agrees && runs == 0);
    }
    sv_intervals_free(&set);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("delete", nothing_stays_of_sets_tensors_groups_and_their_failed_rounds,
                     recovering_completes_a_delete_and_a_restarted_worker_finds_its_group,
                     a_worker_that_has_gone_is_not_waited_for,
                     a_reference_to_a_deleted_set_keeps_the_handles_of_its_tensors,
                     a_set_of_ids_has_what_was_added_in_the_fewest_runs);
}
