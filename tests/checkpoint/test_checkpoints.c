/* A job resumes from what it saved. The arguments are those of choose_servers. */
#include <stdlib.h>
#include <unistd.h>

#include "tests/checkpoint/saves.h"

static void save_between_steps(struct worker *worker)
{
    struct learner *learners = trained(worker, 1);
    job_tensor(worker, "never pushed", SV_INT32, 4, 1);
    job_tensor(worker, "never stored", SV_INT32, 4, 0);
    struct lesson *before = lesson_post(worker, learners);
    struct sv_task *task = start_checkpoint(worker, false, "run/last", NULL,
                                            worker->rank == 0 ? "{\"epoch\": 2}" : NULL);
    struct lesson *after = lesson_post(worker, learners);
    lesson_finish(after);
    assert_ok(sv_task_finish(task));
    lesson_finish(before);
    learners_check(worker, learners);
    learners_free(learners);
}

static void resume(struct worker *worker)
{
    struct learner *learners = learners_open(worker, "new/");
    job_tensor(worker, "new/never pushed", SV_INT32, 4, 1);
    job_tensor(worker, "beside the prefix", SV_INT32, 4, 1);
    learners_replay(learners, 3, 2);
    struct sv_task *task = start_checkpoint(worker, true, "run/last", "new/", NULL), *pull;
    float value;
    assert_ok(sv_pull(learners[4].tensor, &value, sizeof(value), &pull));
    assert_ok(sv_task_wait(pull, SV_WAIT_DEFAULT));
    ck_assert_uint_eq(sv_task_version(pull, 0), 3);
    ck_assert_float_eq(value, learners[4].parts[SV_PART_MASTER][0]);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    ck_assert_str_eq(sv_task_metadata(task), "{\"epoch\":2}");
    struct sv_optimizer found = SV_SGD_INIT;
    assert_ok(sv_tensor_optimizer(learners[0].tensor, &found));
    ck_assert_double_eq(found.lr, 0.005);
    learners_check(worker, learners);
    learners_train(worker, learners, 2);
    learners_check(worker, learners);
    learners_free(learners);
}

START_TEST(a_save_between_posted_steps_resumes_on_other_workers_and_servers)
{
    enter_scratch();
    run_job(3, 3, save_between_steps);
    run_job(2, 2, resume);
    run_job(1, 5, resume);
}
END_TEST

static void save_without_optimizer(struct worker *worker)
{
    float values[21];
    for (int i = 0; i < 21; i++)
        values[i] = (float)i;
    struct sv_optimizer adam = SV_ADAM_INIT;
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = SV_BFLOAT16;
    opts.axes = 1;
    opts.shape = &(uint64_t){ 21 };
    struct sv_tensor *bare, *learning, *state;
    assert_ok(sv_tensor_open(worker->node, "bare/w", &opts, &bare));
    opts.optimizer = &adam;
    assert_ok(sv_tensor_open(worker->node, "learning/w", &opts, &learning));
    assert_ok(learner_move(worker, bare, SV_ASSIGN, NULL, values, sizeof(values)));
    assert_ok(learner_move(worker, learning, SV_ASSIGN, NULL, values, sizeof(values)));
    assert_ok(learner_move(worker, learning, SV_PUSH, NULL, values, sizeof(values)));
    assert_ok(sv_task_finish(start_checkpoint(worker, false, "weights", "bare/", NULL)));
    assert_ok(sv_task_finish(start_checkpoint(worker, false, "all", "learning/", NULL)));

    float found[21], stepped[21];
    uint64_t steps;
    assert_ok(learner_move(worker, learning, SV_PULL, NULL, stepped, sizeof(stepped)));
    assert_ok(sv_task_finish(start_checkpoint(worker, true, "weights", "learning/", NULL)));
    assert_ok(sv_tensor_steps(learning, &steps));
    ck_assert_uint_eq(steps, 0);
    assert_ok(sv_tensor_state(learning, "master", &state));
    assert_ok(learner_move(worker, state, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, values, sizeof(found));
    assert_ok(sv_tensor_state(learning, "exp_avg", &state));
    assert_ok(learner_move(worker, state, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, (float[21]){ 0 }, sizeof(found));
    assert_ok(sv_task_finish(start_checkpoint(worker, true, "all", "bare/", NULL)));
    assert_ok(learner_move(worker, bare, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, stepped, sizeof(found));
}

START_TEST(weights_load_into_a_fresh_optimizer_and_out_of_a_used_one)
{
    enter_scratch();
    run_job(2, 1, save_without_optimizer);
}
END_TEST

static void read_as_it_loads(struct worker *worker)
{
    struct sv_set *set;
    uint64_t version;
    assert_ok(sv_set_open(worker->node, "model", NULL, &set));
    assert_ok(sv_set_acquire(set, NULL, 3, SV_WAIT_DEFAULT, &version));
    ck_assert_uint_eq(version, 4);
    sv_set_release(set);
    struct sv_task *task;
    assert_fails(sv_node_save(worker->node, "last", NULL, &task), SV_EINVAL, "has attached");
    job_meet(worker, 3);
}

static void roll_back(struct worker *worker)
{
    struct learner *learners = trained(worker, 1), *saved = learners_open(worker, "");
    learners_replay(saved, worker->workers, 1);
    assert_ok(save(worker, "last"));
    learners_train(worker, learners, 1);
    assert_ok(load(worker, "last"));
    job_meet(worker, 3);
    learners_train(worker, saved, 1);
    learners_check(worker, saved);
    learners_free(saved);
    learners_free(learners);
}

START_TEST(a_load_into_a_running_job_is_a_new_version_for_its_readers)
{
    enter_scratch();
    job_run(
        (struct job_plan){
            .workers = 2, .servers = 4, .attached = 1, .attached_work = read_as_it_loads },
        roll_back);
}
END_TEST

static void load_format_1(struct worker *worker)
{
    const struct sv_saved *saved = sample_tensors();
    struct sv_tensor *tensors[SAMPLE_TENSORS];
    for (int i = 0; i < SAMPLE_TENSORS; i++) {
        struct sv_optimizer optimizer = sv_rule_optimizer(&saved[i].rule);
        struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
        opts.dtype = saved[i].dtype;
        opts.axes = (int)saved[i].shape.axes;
        opts.shape = saved[i].shape.size;
        opts.optimizer = saved[i].rule.kind != 0 ? &optimizer : NULL;
        assert_ok(sv_tensor_open(worker->node, saved[i].name, &opts, &tensors[i]));
    }
    assert_ok(load(worker, getenv("FIXTURE")));
    assert_ok(sv_task_finish(start_checkpoint(worker, false, "again", NULL, SAMPLE_METADATA)));
}

START_TEST(format_1_loads_whole)
{
    enter_scratch();
    run_job(1, SAMPLE_SHARDS, load_format_1);
    assert_sample("again", 0);
}
END_TEST

static void save_before_the_load(struct worker *worker)
{
    struct sv_tensor *weight = job_tensor(worker, "weight", SV_FLOAT32, 1, 1);
    struct sv_tensor *epoch = job_tensor(worker, "epoch", SV_FLOAT32, 1, 1);
    float value = 7;
    assert_ok(learner_move(worker, epoch, SV_ASSIGN, NULL, &value, sizeof(value)));
    job_meet(worker, 2);
    if (access("last", F_OK) != 0) {
        assert_ok(learner_move(worker, weight, SV_ASSIGN, NULL, &value, sizeof(value)));
        assert_ok(save(worker, "last"));
        return;
    }
    assert_fails(save(worker, "last"), SV_EVERSION, "\"weight\" has no value, but has one in");
    assert_ok(save(worker, "elsewhere"));
    assert_ok(load(worker, "last"));
    value = 0;
    assert_ok(learner_move(worker, weight, SV_PULL, NULL, &value, sizeof(value)));
    ck_assert_float_eq(value, 7);
}

START_TEST(a_tensor_without_a_value_does_not_replace_a_saved_one)
{
    enter_scratch();
    run_job(2, 1, save_before_the_load);
    run_job(2, 1, save_before_the_load);
}
END_TEST

int main(int argc, char **argv)
{
    if (!choose_servers(argc, argv))
        return SUITE_SKIPPED;
    int status =
        SUITE_RUN("checkpoints", a_save_between_posted_steps_resumes_on_other_workers_and_servers,
                  weights_load_into_a_fresh_optimizer_and_out_of_a_used_one);
    if (!is_plainest_job())
        return status;
    return status | SUITE_RUN("checkpoints, on one van",
                              a_load_into_a_running_job_is_a_new_version_for_its_readers,
                              format_1_loads_whole,
                              a_tensor_without_a_value_does_not_replace_a_saved_one);
}
