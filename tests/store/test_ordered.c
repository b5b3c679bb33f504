/* Ordered push_pulls of GPU memory. This file is built twice: for a real GPU, and with the
 * stand-ins. A context takes a second to start, so a job plays several scenes. */
#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/dtype.h"
#include "tests/device/rig.h"
#include "tests/support/job.h"

#define ROWS 6
#define COLUMNS 50
#define POISON 0x55

/* One float32 tensor of ROWS rows, for three workers. A layout is its text, "boxes", "flat" or
 * NULL.
 */
struct scene {
    const char *in, *out;
    bool is_collective; /* it needs no round through host memory on one host */
    enum sv_op op;
    bool in_place, halves_in, halves_out, halves_wire, skips_worker_1;
    uint64_t columns; /* by default COLUMNS */
};

struct play {
    struct sv_item item;
    struct sv_layout *layouts[2];
    char *given, *expected; /* on the host */
};

/* For an input, a worker's own two rows. For an output, two boxes with gaps in and between them. */
static struct sv_layout *boxes_of(int rank, bool gives, uint64_t columns)
{
    struct sv_layout_box boxes[] = { SV_LAYOUT_BOX_INIT, SV_LAYOUT_BOX_INIT };
    uint64_t starts[2][2] = { { 2 * (uint64_t)rank, 0 }, { 1, 3 + (uint64_t)rank } };
    uint64_t shapes[2][2] = { { 2, columns }, { 4, 5 } };
    boxes[0].start = starts[0], boxes[0].shape = shapes[0], boxes[0].offset = 7;
    boxes[1].start = starts[1], boxes[1].shape = shapes[1], boxes[1].offset = 2 * columns + 11;
    boxes[1].strides = (const uint64_t[]){ 20, 2 };
    struct sv_layout *layout;
    assert_ok(sv_layout_boxes(2, boxes, gives ? 1 : 2, SV_OP_COPY, &layout));
    return layout;
}

static struct sv_layout *layout_of(const char *text, int rank, bool gives, uint64_t columns)
{
    struct sv_layout *layout = NULL;
    if (text != NULL && strcmp(text, "boxes") == 0)
        layout = boxes_of(rank, gives, columns);
    else if (text != NULL && strcmp(text, "flat") == 0)
        assert_ok(
            sv_layout_flat((int[]){ 0, 1, 2 }, 3, &(uint64_t){ ROWS * columns }, 1, 64, &layout));
    else if (text != NULL)
        assert_ok(sv_layout_parse(text, &layout));
    return layout;
}

static uint64_t bytes_of(const struct sv_layout *layout, const uint64_t *shape, int rank, int dtype)
{
    struct sv_local_part part = { .size = sizeof(part), .elements = shape[0] * shape[1] };
    if (layout != NULL)
        assert_ok(sv_layout_local(layout, 2, shape, rank, &part));
    return part.elements * sv_dtype_size((enum sv_dtype)dtype);
}

static struct play play_open(struct worker *worker, const char *name, const struct scene *scene)
{
    const uint64_t shape[] = { ROWS, scene->columns != 0 ? scene->columns : COLUMNS };
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = 2, opts.shape = shape, opts.keep = 0;
    opts.writers = scene->skips_worker_1 ? (const int[]){ 2, 0 } : NULL;
    opts.writer_count = scene->skips_worker_1 ? 2 : 0;
    struct play play = { .item = SV_ITEM_INIT };
    struct sv_item *item = &play.item;
    assert_ok(sv_tensor_open(worker->node, name, &opts, &item->tensor));
    item->in_layout = play.layouts[0] = layout_of(scene->in, worker->rank, true, shape[1]);
    item->out_layout = play.layouts[1] = layout_of(scene->out, worker->rank, false, shape[1]);
    item->op = scene->op;
    item->in_dtype = scene->halves_in ? SV_BFLOAT16 : SV_FLOAT32;
    item->out_dtype = scene->halves_out ? SV_FLOAT16 : SV_FLOAT32;
    item->wire_dtype = scene->halves_wire ? SV_BFLOAT16 : SV_UNSET;
    item->in_bytes = bytes_of(item->in_layout, shape, worker->rank, item->in_dtype);
    item->out_bytes = bytes_of(item->out_layout, shape, worker->rank, item->out_dtype);
    item->memory = SV_MEMORY_GPU;
    item->ordered = 1;
    void *in;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, item->in_bytes, &in));
    item->in = item->out = in;
    if (!scene->in_place)
        assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, item->out_bytes, &item->out));
    play.given = malloc(item->in_bytes + 1);
    play.expected = malloc(item->out_bytes + 1);
    return play;
}

static void play_close(struct play *play)
{
    sv_layout_free(play->layouts[0]);
    sv_layout_free(play->layouts[1]);
    free(play->given);
    free(play->expected);
}

/* Write new terms, whose sums are exact in any order, and poison the output. What must come of them
 * is what the servers make of the same item in host memory, where `ordered` changes nothing. */
static void prepare(struct worker *worker, struct play *play, int round)
{
    struct sv_item item = play->item;
    uint64_t count = item.in_bytes / sv_dtype_size((enum sv_dtype)item.in_dtype);
    for (uint64_t i = 0; i < count; i++) {
        float value = (float)((i * 7 + (uint64_t)(worker->rank * 5 + round * 3)) % 23) * 3;
        value += item.wire_dtype != SV_UNSET ? 1 / 4096.0F * (value > 0) : 0; /* rounded away */
        size_t bytes = sv_dtype_size((enum sv_dtype)item.in_dtype);
        memcpy(play->given + i * bytes, (char *)&value + sizeof(value) - bytes, bytes);
    }
    memset(play->expected, POISON, item.out_bytes);
    job_copy(worker, true, item.out, play->expected, item.out_bytes);
    job_copy(worker, true, (void *)item.in, play->given, item.in_bytes);
    item.memory = SV_MEMORY_HOST;
    item.in = play->given;
    item.out = play->expected;
    assert_ok(sv_task_finish(job_post(worker, &item)));
}

/* The copy is on the worker's stream. */
static void check(struct worker *worker, const struct play *play)
{
    char *found = malloc(play->item.out_bytes + 1);
    job_copy(worker, true, found, play->item.out, play->item.out_bytes);
    ck_assert_msg(memcmp(found, play->expected, play->item.out_bytes) == 0,
                  "worker %d has a wrong \"%s\"", worker->rank, sv_tensor_name(play->item.tensor));
    free(found);
}

/* Gaps between boxes keep their poison. */
static void check_nan(struct worker *worker, const struct play *play)
{
    float found[ROWS * COLUMNS], poison;
    memset(&poison, POISON, sizeof(poison));
    job_copy(worker, true, found, play->item.out, play->item.out_bytes);
    for (size_t i = 0; i < play->item.out_bytes / sizeof(float); i++)
        ck_assert(((float *)play->expected)[i] == poison ? found[i] == poison : isnan(found[i]));
}

/* Returns how many bytes went through rounds of this worker's engine. */
static uint64_t run(struct worker *worker, struct play *play, int round)
{
    prepare(worker, play, round);
    struct sv_stats before = job_stats(worker);
    struct sv_task *task = job_post(worker, &play->item);
    assert_ok(sv_task_wait_stream(task, worker->stream));
    check(worker, play);
    assert_ok(sv_task_finish(task));
    struct sv_stats after = job_stats(worker);
    return after.pushed_bytes + after.pulled_bytes - before.pushed_bytes - before.pulled_bytes;
}

static bool is_on_one_host;
static const struct scene sum = { .is_collective = true };
static const struct scene to_columns = { .out = "0,1,2:S1" };

static void use_any_layout(struct worker *worker)
{
    static const struct scene scenes[] = {
        { .is_collective = true, .op = SV_OP_AVG, .in_place = true },
        { .is_collective = true, .op = SV_OP_COPY },
        { .is_collective = true, .skips_worker_1 = true },
        { .in = "0,1,2:P(max)",
          .out = "0,1,2:S0",
          .is_collective = true,
          .op = SV_OP_MAX,
          .columns = 40001 },
        { .in = "2,0,1:P(sum)", .out = "1:R", .is_collective = true },
        { .in = "0,1,2:S0", .is_collective = true },
        { .in = "0,1,2:S0", .out = "2:R", .is_collective = true },
        { .in = "1,0,2:R", .out = "0,1,2:S0", .is_collective = true },
        { .in = "0,1,2:S0", .out = "0,1,2:S1", .columns = 40001 },
        { .in = "2,1,0:S0" },
        { .out = "1,0,2:S0" },
        { .in = "0,1:P(sum)" },
        { .out = "0,1,2:P(sum)" },
        { .out = "0,1:R" },
        { .in = "0:R", .out = "2:R" },
        { .in = "flat" },
        { .out = "flat" },
        { .in = "boxes", .out = "boxes" },
        { .out = "2,0:S1", .skips_worker_1 = true },
        { .halves_in = true },
        { .halves_out = true, .op = SV_OP_AVG },
        { .halves_wire = true, .in_place = true, .columns = 40001 },
    };
    for (size_t i = 0; i < SV_COUNT_OF(scenes); i++) {
        char name[32];
        snprintf(name, sizeof(name), "scene %zu", i);
        if (scenes[i].skips_worker_1 && worker->rank == 1)
            continue;
        struct play play = play_open(worker, name, &scenes[i]);
        run(worker, &play, 0);
        uint64_t round_bytes = run(worker, &play, 1);
        if (is_on_one_host && worker->rank == 0)
            ck_assert_msg((round_bytes == 0) == scenes[i].is_collective, "%s", name);
        play_close(&play);
    }
}

/* Worker 0 posts only once the others have had their streams wait. */
static void post_ahead_of_a_writer(struct worker *worker)
{
    struct play plays[] = { play_open(worker, "a", &sum), play_open(worker, "b", &to_columns) };
    for (size_t i = 0; i < SV_COUNT_OF(plays); i++) {
        run(worker, &plays[i], 0);
        prepare(worker, &plays[i], 1);
        if (worker->rank == 0)
            job_meet(worker, 3);
        struct sv_task *task = job_post(worker, &plays[i].item);
        assert_ok(sv_task_wait_stream(task, worker->stream));
        if (worker->rank != 0) {
            ck_assert_int_eq(sv_task_test(task), SV_EAGAIN);
            job_meet(worker, 3);
        }
        check(worker, &plays[i]);
        assert_ok(sv_task_finish(task));
        play_close(&plays[i]);
    }
}

/* Worker 0 makes one call of all the items that it writes, and the others a call of each. */
static void group_items_differently(struct worker *worker)
{
    struct play plays[] = { play_open(worker, "a", &sum), play_open(worker, "b", &to_columns),
                            play_open(worker, "c", &sum),
                            play_open(worker, "d", &(struct scene){ .skips_worker_1 = true }) };
    size_t count = worker->rank == 1 ? 3 : 4;
    struct sv_item items[SV_COUNT_OF(plays)];
    for (size_t i = 0; i < count; i++) {
        prepare(worker, &plays[i], (int)i);
        items[i] = plays[i].item;
    }
    items[2].in = items[0].out; /* so it sums three copies of the first sum */
    for (size_t i = 0; i < ROWS * COLUMNS; i++)
        ((float *)plays[2].expected)[i] = 3 * ((float *)plays[0].expected)[i];
    struct sv_task *tasks[SV_COUNT_OF(plays)] = { NULL };
    size_t step = worker->rank == 0 ? count : 1;
    for (size_t i = 0; i < count; i += step) {
        assert_ok(sv_post(worker->node, &items[i], step, worker->stream, &tasks[i]));
        assert_ok(sv_task_wait_stream(tasks[i], worker->stream));
    }
    for (size_t i = 0; i < count; i++)
        check(worker, &plays[i]);
    for (size_t i = 0; i < SV_COUNT_OF(plays); i++) {
        assert_ok(tasks[i] != NULL ? sv_task_finish(tasks[i]) : SV_OK);
        play_close(&plays[i]);
    }
}

/* Worker 2 posts the second where the others post the first. */
static void breach_the_order(struct worker *worker, const char *one, const struct scene *first,
                             const char *other, const struct scene *second, bool has_met)
{
    struct play plays[] = { play_open(worker, one, first), play_open(worker, other, second) };
    prepare(worker, &plays[0], 0);
    prepare(worker, &plays[1], 0);
    struct play *play = &plays[worker->rank == 2];
    if (has_met && worker->rank == 2) /* so that none hears of it before its call is on a stream */
        job_meet(worker, 3);
    struct sv_task *task = job_post(worker, &play->item);
    if (has_met && worker->rank != 2)
        job_meet(worker, 3);
    assert_fails(sv_task_finish(task), SV_EMISMATCH, one);
    assert_error_says(other);
    if (has_met)
        check_nan(worker, play);
    run(worker, &plays[1], 1);
    play_close(&plays[0]);
    play_close(&plays[1]);
}

/* Only worker 0 leaves the failure to its stream, and so hears of it from its next call. */
static void cancel_a_call_of_two(struct worker *worker)
{
    struct play plays[] = { play_open(worker, "a", &sum), play_open(worker, "b", &to_columns) };
    struct sv_item items[] = { plays[0].item, plays[1].item };
    struct sv_task *task;
    prepare(worker, &plays[0], 0);
    prepare(worker, &plays[1], 0);
    if (worker->rank == 0) {
        assert_ok(sv_post(worker->node, items, 2, worker->stream, &task));
        assert_ok(sv_task_wait_stream(task, worker->stream));
        job_await_reason(task, "push_pull of \"a\"");
        sv_task_cancel(task);
        check_nan(worker, &plays[0]);
        check_nan(worker, &plays[1]);
        assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 0");
        assert_fails(sv_post(worker->node, items, 2, worker->stream, &task), SV_ECANCELED,
                     "an earlier call failed");
    }
    job_meet(worker, 3);
    for (int call = 0; call < 2 && worker->rank != 0; call++) {
        assert_ok(sv_post(worker->node, items, 2, worker->stream, &task));
        assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 0");
    }
    run(worker, &plays[1], 1);
    play_close(&plays[0]);
    play_close(&plays[1]);
}

static void recover_after_a_capture(struct worker *worker)
{
    struct play plays[] = { play_open(worker, "a", &sum), play_open(worker, "c", &sum) };
    if (worker->rank == 2)
        job_meet(worker, 3);
    struct sv_task *task = job_post(worker, &plays[worker->rank == 2].item);
    if (worker->rank != 2)
        job_meet(worker, 3);
    ck_assert_int_eq(sv_task_finish(task), SV_EMISMATCH);
    assert_fails(sv_post(worker->node, &plays[0].item, 1, worker->stream, &task), SV_EMISMATCH,
                 "sv_node_recover");
    job_meet(worker, 3);
    assert_ok(sv_node_recover(worker->node));
    run(worker, &plays[0], 0);
    play_close(&plays[0]);
    play_close(&plays[1]);
}

/* A layout is gone before the graph runs. Worker 1 posts in every other round. */
static void replay(struct worker *worker)
{
    struct sv_gpu *gpu = worker->gpu;
    struct play plays[] = { play_open(worker, "a", &sum), play_open(worker, "b", &to_columns) };
    struct sv_item items[] = { plays[0].item, plays[1].item };
    struct sv_layout *copy = layout_of(to_columns.out, 0, false, 0);
    items[1].out_layout = copy;
    struct sv_task *task;
    void *graph;
    assert_ok(gpu->ops->capture_begin(gpu, worker->stream));
    assert_ok(sv_post(worker->node, items, 2, worker->stream, &task));
    assert_ok(sv_task_wait_stream(task, worker->stream));
    assert_ok(gpu->ops->capture_end(gpu, worker->stream, &graph));
    assert_ok(sv_task_finish(task));
    sv_layout_free(copy);
    items[1] = plays[1].item;
    for (int round = 0; round < 6; round++) {
        prepare(worker, &plays[0], round);
        prepare(worker, &plays[1], round);
        if (worker->rank == 1 && round % 2 == 1) {
            assert_ok(sv_post(worker->node, items, 2, worker->stream, &task));
            assert_ok(sv_task_finish(task));
        } else {
            assert_ok(gpu->ops->graph_launch(gpu, graph, worker->stream));
        }
        check(worker, &plays[0]);
        check(worker, &plays[1]);
        run(worker, &plays[round % 2], 10 + round);
    }
    gpu->ops->graph_close(gpu, graph);
    play_close(&plays[0]);
    play_close(&plays[1]);
}

static void play_all_scenes(struct worker *worker)
{
    const struct scene to_boxes = { .out = "boxes" };
    breach_the_order(worker, "first", &sum, "second", &sum, false);
    use_any_layout(worker);
    post_ahead_of_a_writer(worker);
    group_items_differently(worker);
    breach_the_order(worker, "first", &sum, "second", &sum, true);
    breach_the_order(worker, "third", &to_boxes, "fourth", &to_boxes, true);
    breach_the_order(worker, "first", &sum, "wider",
                     &(struct scene){ .out = "boxes", .columns = 51 }, true);
    cancel_a_call_of_two(worker);
    replay(worker);
    recover_after_a_capture(worker);
    assert_ok(sv_node_barrier(worker->node));
}

static struct job_plan plan_on(const char *hosts)
{
    return (struct job_plan){ .workers = 3, .servers = 1, .hosts = hosts, .worker_gpus = true };
}

START_TEST(ordered_items_give_the_servers_results_on_one_host)
{
    is_on_one_host = true;
    job_run(plan_on(NULL), play_all_scenes);
}
END_TEST

START_TEST(ordered_items_give_the_servers_results_across_hosts)
{
    job_run(plan_on("ABA"), play_all_scenes);
}
END_TEST

START_TEST(ordered_items_give_the_servers_results_through_nccl)
{
    job_run(job_nccl_plan("AAB"), play_all_scenes);
}
END_TEST

static void lose_a_writer(struct worker *worker, const struct scene *scene)
{
    struct play play = play_open(worker, "a", scene);
    run(worker, &play, 0);
    job_meet(worker, 3);
    if (worker->rank == 2) {
        job_meet(worker, 3);
        raise(SIGKILL);
    }
    struct sv_task *task = job_post(worker, &play.item), *next;
    assert_ok(sv_task_wait_stream(task, worker->stream));
    job_meet(worker, 3);
    check_nan(worker, &play);
    assert_fails(sv_task_finish(task), SV_EPEERLOST, "worker 2");
    assert_fails(sv_post(worker->node, &play.item, 1, worker->stream, &next), SV_EPEERLOST,
                 "worker 2");
    job_meet(worker, 2);
    play_close(&play);
}

static void lose_one_of_a_sum(struct worker *worker)
{
    lose_a_writer(worker, &sum);
}

static void lose_one_of_a_reshard(struct worker *worker)
{
    lose_a_writer(worker, &to_columns);
}

START_TEST(a_writers_death_releases_the_streams_with_nan)
{
    job_run(plan_on(NULL), lose_one_of_a_sum);
    job_run(plan_on("AAB"), lose_one_of_a_reshard);
}
END_TEST

static void post_bad_items(struct worker *worker)
{
    struct play play = play_open(worker, "a", &sum);
    struct sv_task *task;
    struct sv_item items[] = { play.item, play.item };
#define assert_refused(words)                                                                      \
    assert_fails(sv_post(worker->node, items, 2, worker->stream, &task), SV_EINVAL, words);        \
    items[1] = play.item
    items[1].action = SV_PUSH;
    assert_refused("only a push_pull can be ordered");
    items[1].tensor = job_tensor(worker, "stored", SV_FLOAT32, ROWS * COLUMNS, 1);
    assert_refused("keep 0");
    items[1].tensor = NULL;
    assert_refused("item 1");
    items[1].out_bytes -= sizeof(float);
    assert_refused("out has");
    items[1].out = (float *)play.item.in + 1;
    assert_refused("overlap");
    items[1].in = play.given;
    assert_refused("host memory");
    items[1].ordered = 0;
    assert_refused("a call of their own");
    run(worker, &play, 0); /* none of those has counted */
    play_close(&play);
    play = play_open(worker, "b", &(struct scene){ .halves_in = true });
    run(worker, &play, 0);
    play_close(&play);
}

START_TEST(a_call_with_a_bad_item_starts_nothing)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .worker_gpus = true }, post_bad_items);
}
END_TEST

static void take_worker_1s_gpu(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    if (role == SV_ROLE_WORKER && rank == 1)
        opts->gpu = SV_UNSET;
}

static void sum_with_a_cpu_worker(struct worker *worker)
{
    float value = 1 + (float)worker->rank;
    struct sv_item item = job_item(job_tensor(worker, "a", SV_FLOAT32, 1, 0), &value);
    item.ordered = 1;
    if (worker->rank == 0) {
        item.memory = SV_MEMORY_GPU;
        assert_ok(sv_alloc(worker->node, SV_MEMORY_GPU, sizeof(value), &item.out));
        job_copy(worker, true, item.out, &value, sizeof(value));
        item.in = item.out;
    }
    assert_ok(sv_task_finish(job_post(worker, &item)));
    if (worker->rank == 0)
        job_copy(worker, true, &value, item.out, sizeof(value));
    ck_assert_float_eq(value, 3);
}

START_TEST(with_a_writer_that_has_no_gpu_all_go_to_the_servers)
{
    job_run(
        (struct job_plan){
            .workers = 2, .servers = 1, .worker_gpus = true, .configure = take_worker_1s_gpu },
        sum_with_a_cpu_worker);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    rig_skip_unless(rig_load_nccl);
    return SUITE_RUN("ordered", ordered_items_give_the_servers_results_on_one_host,
                     ordered_items_give_the_servers_results_across_hosts,
                     ordered_items_give_the_servers_results_through_nccl,
                     a_writers_death_releases_the_streams_with_nan,
                     a_call_with_a_bad_item_starts_nothing,
                     with_a_writer_that_has_no_gpu_all_go_to_the_servers);
}
