/* Saving and loading a job. The arguments name the van, and "gpu" for servers that have one. */
#include <fcntl.h>
#include <glob.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "tests/checkpoint/rig.h"
#include "tests/device/rig.h"
#include "tests/support/learner.h"

static bool on_gpu;

static void run(int workers, int servers, void (*work)(struct worker *))
{
    job_run((struct job_plan){ .workers = workers, .servers = servers, .server_gpus = on_gpu },
            work);
}

static struct sv_task *start(struct worker *worker, bool loads, const char *folder,
                             const char *prefix, const char *metadata)
{
    struct sv_checkpoint_opts opts = { sizeof(opts), .prefix = prefix, .metadata = metadata };
    struct sv_task *task;
    assert_ok((loads ? sv_node_load : sv_node_save)(worker->node, folder, &opts, &task));
    return task;
}

static int save(struct worker *worker, const char *folder)
{
    return sv_task_finish(start(worker, false, folder, NULL, NULL));
}

static int load(struct worker *worker, const char *folder)
{
    return sv_task_finish(start(worker, true, folder, NULL, NULL));
}

static struct learner *trained(struct worker *worker, int steps)
{
    struct learner *learners = learners_open(worker, "");
    learners_assign(worker, learners);
    learners_train(worker, learners, steps);
    return learners;
}

static void save_between_steps(struct worker *worker)
{
    struct learner *learners = trained(worker, 1);
    job_tensor(worker, "never pushed", SV_INT32, 4, 1);
    job_tensor(worker, "never stored", SV_INT32, 4, 0);
    struct lesson *before = lesson_post(worker, learners);
    struct sv_task *task =
        start(worker, false, "run/last", NULL, worker->rank == 0 ? "{\"epoch\": 2}" : NULL);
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
    struct sv_task *task = start(worker, true, "run/last", "new/", NULL), *pull;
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
    run(3, 3, save_between_steps);
    run(2, 2, resume);
    run(1, 5, resume);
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
    assert_ok(sv_task_finish(start(worker, false, "weights", "bare/", NULL)));
    assert_ok(sv_task_finish(start(worker, false, "all", "learning/", NULL)));

    float found[21], stepped[21];
    uint64_t steps;
    assert_ok(learner_move(worker, learning, SV_PULL, NULL, stepped, sizeof(stepped)));
    assert_ok(sv_task_finish(start(worker, true, "weights", "learning/", NULL)));
    assert_ok(sv_tensor_steps(learning, &steps));
    ck_assert_uint_eq(steps, 0);
    assert_ok(sv_tensor_state(learning, "master", &state));
    assert_ok(learner_move(worker, state, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, values, sizeof(found));
    assert_ok(sv_tensor_state(learning, "exp_avg", &state));
    assert_ok(learner_move(worker, state, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, (float[21]){ 0 }, sizeof(found));
    assert_ok(sv_task_finish(start(worker, true, "all", "bare/", NULL)));
    assert_ok(learner_move(worker, bare, SV_PULL, NULL, found, sizeof(found)));
    ck_assert_mem_eq(found, stepped, sizeof(found));
}

START_TEST(weights_load_into_a_fresh_optimizer_and_out_of_a_used_one)
{
    enter_scratch();
    run(2, 1, save_without_optimizer);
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
    assert_ok(sv_task_finish(start(worker, false, "again", NULL, SAMPLE_METADATA)));
}

START_TEST(format_1_loads_whole)
{
    enter_scratch();
    run(1, SAMPLE_SHARDS, load_format_1);
    assert_sample("again", 0);
}
END_TEST

/* Worker 0 does it, between barriers. */
static void spoil(struct worker *worker, const char *pattern, void (*how)(const char *path))
{
    assert_ok(sv_node_barrier(worker->node));
    glob_t found;
    ck_assert_int_eq(glob(pattern, 0, NULL, &found), 0);
    assert_ok(sv_node_barrier(worker->node));
    if (worker->rank == 0)
        how(found.gl_pathv[0]);
    globfree(&found);
}

static void alter(const char *path)
{
    flip_byte(path, -20000);
}

static void shorten(const char *path)
{
    ck_assert_int_eq(truncate(path, 20000), 0);
}

static void lose(const char *path)
{
    ck_assert_int_eq(unlink(path), 0);
}

static void load_what_is_wrong(struct worker *worker)
{
    struct learner *learners = trained(worker, 1);
    assert_ok(save(worker, "last"));
    learners_train(worker, learners, 1);
    void (*const ways[])(const char *) = { alter, shorten, lose };
    for (size_t i = 0; i < SV_COUNT_OF(ways); i++) {
        spoil(worker, "last/shard-1-*", ways[i]);
        ck_assert_int_ne(load(worker, "last"), SV_OK);
        assert_error_says("load from \"last\": server 1: ");
        assert_error_says("/last/shard-1-of-2.");
        assert_blames(SV_ROLE_SERVER, 1);
    }
    ck_assert_int_ne(load(worker, "nowhere"), SV_OK);
    assert_error_says("nowhere");
    assert_fails(save(worker, "last/manifest.json"), SV_ESYSTEM, "Not a directory");
    assert_error_says("save to \"last/manifest.json\"");
    const char *first = strstr(sv_last_error(), "save to");
    ck_assert_msg(strstr(first + 1, "save to") == NULL, "it is said twice: %s", sv_last_error());
    assert_fails(load(worker, worker->rank == 0 ? "last" : "other"), SV_EMISMATCH,
                 "worker 0 loads from \"last\", but worker 1 loads from \"other\"");
    job_tensor(worker, "a/embedding", SV_FLOAT32, 90000, 1);
    assert_fails(sv_task_finish(start(worker, true, "last", "a/e", NULL)), SV_EMISMATCH,
                 "last/manifest.json lacks the tensor \"mbedding\"");
    job_tensor(worker, "b/embedding", SV_FLOAT32, 90000, 1);
    assert_fails(
        sv_task_finish(start(worker, true, "last", "b/", NULL)), SV_EMISMATCH,
        "has \"embedding\" as float32 (300, 300), but the job has opened it as float32 (90000");
    assert_ok(sv_task_finish(start(worker, false, "part", "bi", NULL)));
    assert_fails(sv_task_finish(start(worker, true, "part", "bi", NULL)), SV_EINVAL,
                 "out of the set \"model\"");
    for (int loads = 0; loads < 2; loads++)
        assert_fails(sv_task_finish(start(worker, loads, "part", "Bi", NULL)), SV_EINVAL,
                     "no stored tensor's name begins with \"Bi\"");
    assert_fails(sv_task_finish(start(worker, false, "part", "b/", NULL)), SV_EVERSION,
                 "no tensor has a value yet");
    struct sv_tensor *early = job_tensor(worker, "c/early", SV_FLOAT32, 1, 1);
    struct sv_tensor *late = job_tensor(worker, "c/late", SV_FLOAT32, 1, 1);
    assert_ok(learner_move(worker, early, SV_PUSH, NULL, &(float){ 1 }, sizeof(float)));
    assert_ok(sv_task_finish(start(worker, false, "part", "c/", NULL)));
    assert_ok(learner_move(worker, late, SV_PUSH, NULL, &(float){ 1 }, sizeof(float)));
    assert_fails(sv_task_finish(start(worker, true, "part", "c/", NULL)), SV_EMISMATCH,
                 "has no value for \"late\"");
    learners_check(worker, learners);
    learners_train(worker, learners, 1);
    learners_free(learners);
}

START_TEST(a_load_that_fails_tells_every_worker_why_and_changes_nothing)
{
    enter_scratch();
    run(2, 2, load_what_is_wrong);
}
END_TEST

static void fail_to_assign_state(struct worker *worker)
{
    struct learner *learners = trained(worker, 1);
    struct sv_tensor *state;
    float value = 1;
    assert_ok(save(worker, "last"));
    assert_ok(sv_tensor_state(learners[4].tensor, "exp_avg", &state));
    struct sv_layout *nothing;
    assert_ok(sv_layout_boxes(2, NULL, 0, SV_OP_COPY, &nothing));
    assert_fails(learner_move(worker, state, SV_ASSIGN, nothing, &value, sizeof(value)),
                 SV_EMISMATCH, "hole");
    sv_layout_free(nothing);
    learners_check(worker, learners);
    assert_ok(save(worker, "last"));
    assert_ok(load(worker, "last"));
    learners_train(worker, learners, 1);
    learners_check(worker, learners);
    learners_free(learners);
}

START_TEST(an_assign_of_state_that_fails_changes_nothing)
{
    enter_scratch();
    run(2, 1, fail_to_assign_state);
}
END_TEST

static void fill_disk_on_request(struct server *server)
{
    if (server->rank != 1)
        return;
    job_meet(server, 3);
    signal(SIGXFSZ, SIG_IGN);
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ 300000, RLIM_INFINITY }), 0);
    job_meet(server, 3);
    job_meet(server, 3);
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ RLIM_INFINITY, RLIM_INFINITY }), 0);
    job_meet(server, 3);
}

static void save_to_a_full_disk(struct worker *worker)
{
    struct learner *learners = trained(worker, 1), *saved = learners_open(worker, "");
    learners_replay(saved, worker->workers, 1);
    assert_ok(save(worker, "last"));
    learners_train(worker, learners, 1);
    job_meet(worker, 3);
    job_meet(worker, 3);
    assert_fails(save(worker, "last"), SV_ESYSTEM, "/last/shard-1-of-2.");
    assert_blames(SV_ROLE_SERVER, 1);
    job_meet(worker, 3);
    job_meet(worker, 3);
    learners_check(worker, learners);
    assert_ok(load(worker, "last"));
    learners_check(worker, saved);
    learners_free(saved);
    learners_free(learners);
}

START_TEST(a_full_disk_leaves_the_last_checkpoint_and_the_state)
{
    enter_scratch();
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = fill_disk_on_request },
            save_to_a_full_disk);
}
END_TEST

static void wait_and_cancel(struct worker *worker)
{
    struct learner *learners = trained(worker, 1);
    struct sv_task *task, *refused;
    if (worker->rank == 1) {
        task = start(worker, true, "last", NULL, NULL);
        job_await_reason(task,
                         "load from \"last\", while waiting for all workers to call it: timed out");
        job_await_reason(task, "not been posted by worker 0");
        assert_fails(sv_node_save(worker->node, "last", NULL, &refused), SV_EINVAL, "under way");
        assert_fails(sv_push(learners[4].tensor, &(float){ 0 }, sizeof(float), &refused), SV_EINVAL,
                     "a load is under way");
        sv_task_cancel(task);
        assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 1 cancelled it");
    }
    job_meet(worker, 2);
    if (worker->rank == 0)
        assert_fails(load(worker, "last"), SV_ECANCELED, "worker 1 cancelled it");
    struct sv_checkpoint_opts opts = { sizeof(opts), .metadata = "[1]" };
    assert_fails(sv_node_save(worker->node, "last", &opts, &refused), SV_EINVAL,
                 "not a JSON object");
    opts.metadata = "{\"seed\": 9223372036854775808}";
    assert_fails(worker->rank == 0 ? sv_node_save(worker->node, "last", &opts, &refused)
                                   : save(worker, "last"),
                 SV_EINVAL, "worker 0: the metadata has a number beyond 64 signed bits");
    assert_fails(sv_node_save(worker->node, "", NULL, &refused), SV_EINVAL, "needs a path");

    assert_ok(save(worker, "last"));
    uint64_t state = 3;
    for (int turn = 0; turn < 40; turn++) {
        uint64_t bits = random_next(&state);
        task = start(worker, bits & 1, "last", NULL, NULL);
        if ((int)(bits >> 1 & 1) == worker->rank) {
            usleep((useconds_t)((bits >> 8) % (1 << (turn % 15))));
            sv_task_cancel(task);
        }
        int status = sv_task_finish(task);
        ck_assert_msg(status == SV_OK || status == SV_ECANCELED, "%s", sv_last_error());
    }
    assert_ok(load(worker, "last"));
    learners_train(worker, learners, 1);
    learners_check(worker, learners);
    learners_free(learners);
    if (worker->rank == 0)
        start(worker, false, "never", NULL, NULL); /* which closing has to end */
    job_meet(worker, 2);
}

START_TEST(a_save_or_load_explains_its_wait_and_can_be_cancelled_at_any_moment)
{
    enter_scratch();
    run(2, 2, wait_and_cancel);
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
    run(2, 1, save_before_the_load);
    run(2, 1, save_before_the_load);
}
END_TEST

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
    struct sv_task *task = start(worker, true, "last", NULL, NULL);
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
    task = start(worker, false, "last", NULL, NULL);
    static const float one = 1;
    assert_ok(sv_push(small, &one, sizeof(one), &later));
    assert_fails(sv_task_wait(task, 100), SV_ETIMEDOUT, "timed out"); /* a limit of its own holds */
    assert_ok(sv_task_finish(worker->rank == 0 ? task : later));
    assert_ok(sv_task_finish(worker->rank == 0 ? later : task));

    __atomic_store_n(disk_step_ms, 60000, 0);
    job_meet(worker, 2);
    task = start(worker, false, "last", NULL, NULL);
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

enum {
    ROWS = 3,
    COLUMNS = 50000,
};

/* Row `row` of a matrix whose elements count up. Without a tensor, the matrix is checked. */
static int run_window(struct worker *worker, bool loads, struct sv_checkpoint_opts opts,
                      struct sv_tensor *tensor, uint64_t row)
{
    static float values[COLUMNS];
    opts.pieces = &(struct sv_checkpoint_piece){ tensor, "matrix", 2, (uint64_t[]){ ROWS, COLUMNS },
                                                 row * COLUMNS };
    opts.piece_count = 1;
    for (uint64_t i = 0; i < COLUMNS; i++)
        values[i] = loads ? -1 : (float)(row * COLUMNS + i);
    if (!loads)
        assert_ok(learner_move(worker, tensor, SV_ASSIGN, NULL, values, sizeof(values)));
    struct sv_task *task;
    int status = (loads ? sv_node_load : sv_node_save)(worker->node, "last", &opts, &task);
    if (status != SV_OK || (status = sv_task_finish(task)) != SV_OK || tensor == NULL)
        return status;
    assert_ok(learner_move(worker, tensor, SV_PULL, NULL, values, sizeof(values)));
    uint64_t right = 0;
    while (right < COLUMNS && values[right] == (float)(row * COLUMNS + right))
        right++;
    ck_assert_uint_eq(right, COLUMNS);
    return SV_OK;
}

static struct sv_checkpoint_opts in_windows(int count)
{
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    assert_ok(sv_windows_open(count, &opts.windows));
    return opts;
}

static void save_rows(struct worker *worker)
{
    struct sv_tensor *row = job_tensor(worker, "row", SV_FLOAT32, COLUMNS, 1);
    struct sv_checkpoint_opts opts = in_windows(ROWS);
    for (uint64_t at = ROWS; at-- > 0;)
        assert_ok(run_window(worker, false, opts, row, at));
    assert_fails(run_window(worker, false, opts, row, 0), SV_EINVAL, "the windows have ended");
    sv_windows_close(opts.windows);

    /* Neither one that is given up nor one with a hole touches that checkpoint. */
    opts = in_windows(ROWS);
    assert_ok(run_window(worker, false, opts, row, 0));
    sv_windows_close(opts.windows);
    opts = in_windows(2);
    assert_ok(run_window(worker, false, opts, row, 0));
    assert_fails(run_window(worker, false, opts, row, 2), SV_EINVAL, "no file holds elements");
    sv_windows_close(opts.windows);
    opts = in_windows(1);
    assert_fails(run_window(worker, false, opts, row, ROWS), SV_EINVAL, "does not fit");
    sv_windows_close(opts.windows);
    glob_t found;
    ck_assert_int_eq(glob("last/*", 0, NULL, &found), 0);
    ck_assert_uint_eq(found.gl_pathc, 1 + 2 * ROWS);
    globfree(&found);
}

static void load_rows(struct worker *worker)
{
    struct sv_tensor *row = job_tensor(worker, "row", SV_FLOAT32, COLUMNS, 1);
    struct sv_checkpoint_opts opts = in_windows(1 + ROWS);
    assert_ok(run_window(worker, true, opts, NULL, 0));
    for (uint64_t at = 0; at < ROWS; at++)
        assert_ok(run_window(worker, true, opts, row, at));
    sv_windows_close(opts.windows);
    opts = in_windows(1);
    opts.generation = UINT64_MAX;
    assert_fails(run_window(worker, true, opts, row, 0), SV_EMISMATCH, "has just saved there");
    sv_windows_close(opts.windows);
    spoil(worker, "last/shard-4-*", alter);
    opts = in_windows(1);
    assert_fails(run_window(worker, true, opts, NULL, 0), SV_EINVAL, "has been altered");
    sv_windows_close(opts.windows);
}

START_TEST(a_tensor_is_saved_checked_and_loaded_in_windows)
{
    enter_scratch();
    run(2, 2, save_rows);
    run(2, 3, load_rows);
}
END_TEST

/* As another job would. Returns how many files the folder then has. */
static size_t replace_with_nothing(void)
{
    struct sv_draft *draft;
    assert_ok(sv_draft_open("last", &draft));
    assert_ok(sv_draft_commit(draft, NULL, 0, NULL, NULL));
    sv_draft_close(draft);
    glob_t found;
    ck_assert_int_eq(glob("last/*", 0, NULL, &found), 0);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void load_rows_between_saves(struct worker *worker)
{
    struct sv_tensor *row = job_tensor(worker, "row", SV_FLOAT32, COLUMNS, 1);
    struct sv_checkpoint_opts opts = in_windows(ROWS);
    for (uint64_t at = 0; at < ROWS; at++) {
        assert_ok(run_window(worker, true, opts, row, at));
        if (worker->rank == 0)
            ck_assert_uint_eq(replace_with_nothing(), at + 1 < ROWS ? 1 + 2 * ROWS : 1);
    }
    sv_windows_close(opts.windows);
}

START_TEST(a_save_leaves_the_files_that_a_load_still_reads)
{
    enter_scratch();
    run(2, 2, save_rows);
    run(2, 3, load_rows_between_saves);
}
END_TEST

static struct crashes {
    int turn;
    uint64_t least_steps, most_steps; /* that the checkpoint may have */
} * crashes;

/* Each step adds 1 to the weights, so that they, the metadata and the count must all agree. */
static void step_and_check(struct worker *worker, struct sv_tensor **tensors, float gradient,
                           uint64_t steps)
{
    static float values[200000];
    for (int i = 0; i < 2; i++) {
        uint64_t count = sv_tensor_bytes(tensors[i]) / sizeof(float), at = 0;
        for (uint64_t k = 0; k < count; k++)
            values[k] = gradient;
        assert_ok(learner_move(worker, tensors[i], gradient != 0 ? SV_PUSH_PULL : SV_ASSIGN, NULL,
                               values, count * sizeof(float)));
        while (at < count && values[at] == (float)steps)
            at++;
        ck_assert_uint_eq(at, count);
    }
}

static struct sv_task *start_save_of(struct worker *worker, uint64_t steps)
{
    char metadata[32];
    snprintf(metadata, sizeof(metadata), "{\"steps\":%d}", (int)steps);
    return start(worker, false, "last", NULL, metadata);
}

static uint64_t load_or_begin(struct worker *worker, struct sv_tensor **tensors)
{
    if (crashes->turn == 0) {
        step_and_check(worker, tensors, 0, 0);
        return 0;
    }
    struct sv_task *task = start(worker, true, "last", NULL, NULL);
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    uint64_t steps;
    assert_ok(sv_tensor_steps(tensors[0], &steps));
    ck_assert_uint_eq(strtoull(strchr(sv_task_metadata(task), ':') + 1, NULL, 10), steps);
    ck_assert(steps >= crashes->least_steps && steps <= crashes->most_steps);
    return steps;
}

static void crash_in_a_save(struct worker *worker)
{
    struct sv_optimizer sgd = SV_SGD_INIT;
    sgd.lr = 1;
    sgd.momentum = sgd.dampening = 0.5;
    struct sv_tensor *tensors[2];
    for (int i = 0; i < 2; i++) {
        struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
        opts.axes = 1;
        opts.shape = &(uint64_t){ i == 0 ? 200000 : 3 };
        opts.optimizer = &sgd;
        assert_ok(sv_tensor_open(worker->node, i == 0 ? "large" : "small", &opts, &tensors[i]));
    }
    uint64_t steps = load_or_begin(worker, tensors);
    step_and_check(worker, tensors, -1, ++steps);
    uint64_t began_ns = sv_now_ns(), state = (uint64_t)crashes->turn;
    assert_ok(sv_task_finish(start_save_of(worker, steps)));
    uint64_t took_us = (sv_now_ns() - began_ns) / 1000;
    crashes->least_steps = steps;
    step_and_check(worker, tensors, -1, crashes->most_steps = ++steps);

    struct sv_task *task = start_save_of(worker, steps);
    usleep((useconds_t)(random_next(&state) % took_us));
    int victims = 1 + crashes->turn % 3; /* a server, the worker, or both */
    if (victims & 1)
        kill(worker->pids->servers[crashes->turn % 2], SIGKILL);
    if (victims & 2)
        raise(SIGKILL);
    int status = sv_task_finish(task);
    ck_assert_msg(status == SV_OK || status == SV_EPEERLOST, "%s", sv_last_error());
    crashes->least_steps += status == SV_OK;
}

START_TEST(a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint)
{
    enter_scratch();
    crashes =
        mmap(NULL, sizeof(*crashes), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (; crashes->turn < 50; crashes->turn++) {
        run(1, 2 + crashes->turn / 2 % 2, crash_in_a_save);
        struct sv_checkpoint *checkpoint;
        size_t shards;
        assert_ok(sv_checkpoint_open("last", &checkpoint));
        sv_checkpoint_shards(checkpoint, &shards);
        for (size_t shard = 0; shard < shards; shard++)
            assert_ok(sv_checkpoint_verify(checkpoint, shard, NULL));
        sv_checkpoint_close(checkpoint);
    }
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    on_gpu = argc > 2 && strcmp(argv[2], "gpu") == 0;
    if (on_gpu)
        rig_skip_unless(NULL);
    int status =
        SUITE_RUN("checkpoints", a_save_between_posted_steps_resumes_on_other_workers_and_servers,
                  weights_load_into_a_fresh_optimizer_and_out_of_a_used_one,
                  a_tensor_is_saved_checked_and_loaded_in_windows);
    if (on_gpu || strcmp(job_van, "shm") != 0)
        return status;
    return status | SUITE_RUN("checkpoints' failures",
                              a_load_into_a_running_job_is_a_new_version_for_its_readers,
                              format_1_loads_whole, an_assign_of_state_that_fails_changes_nothing,
                              a_save_leaves_the_files_that_a_load_still_reads,
                              a_tensor_without_a_value_does_not_replace_a_saved_one,
                              the_default_deadline_ends_a_save_or_load_only_when_it_has_stalled,
                              a_load_that_fails_tells_every_worker_why_and_changes_nothing,
                              a_full_disk_leaves_the_last_checkpoint_and_the_state,
                              a_save_or_load_explains_its_wait_and_can_be_cancelled_at_any_moment,
                              a_kill_at_any_moment_of_a_save_leaves_a_whole_checkpoint);
}
