/* The model's steps are those of the portable kernel on whole tensors, which tests/kernels holds to
 * the formulas. */
#include "tests/support/learner.h"

#include <stdio.h>
#include <stdlib.h>

#include "src/kernels/reduce.h"

static uint64_t elements_of(const struct learner *learner)
{
    return learner->shape[0] * learner->shape[1];
}

static float *draw(const struct learner *learner, uint64_t step, int rank)
{
    float *values = malloc((elements_of(learner) + 1) * sizeof(float));
    uint64_t state = elements_of(learner) << 32 | step << 8 | (uint64_t)rank;
    for (uint64_t i = 0; i < elements_of(learner); i++)
        values[i] = (float)(int32_t)random_next(&state) * 0x1p-31F;
    return values;
}

/* As a pull of the weights in float32 gives them. */
static float *rounded(const struct learner *learner)
{
    float *values = malloc((elements_of(learner) + 1) * sizeof(float));
    struct sv_operand from = { learner->parts[SV_PART_MASTER], 0, SV_FLOAT32 };
    struct sv_operand to = { values, 0, SV_FLOAT32 };
    struct sv_reduction copy = sv_conversion(&from, &to, elements_of(learner));
    copy.dtype = learner->dtype;
    sv_reduce_cpu(SV_ISA_PORTABLE, &copy);
    return values;
}

struct learner *learners_open(struct worker *worker, const char *prefix)
{
    struct learner *learners = calloc(LEARNERS, sizeof(*learners));
    learners[0] = (struct learner){
        .name = "embedding", .dtype = SV_FLOAT32, .shape = { 300, 300 }, .optimizer = SV_ADAM_INIT
    };
    learners[1] = (struct learner){ .name = "a/\"b\" \xc3\xa9",
                                    .dtype = SV_BFLOAT16,
                                    .shape = { 281, 251 },
                                    .optimizer = SV_ADAMW_INIT,
                                    .in_set = true };
    learners[2] = (struct learner){ .name = "bias",
                                    .dtype = SV_FLOAT16,
                                    .shape = { 7, 3 },
                                    .optimizer = SV_SGD_INIT,
                                    .in_set = true };
    learners[3] = (struct learner){
        .name = "plain", .dtype = SV_FLOAT32, .shape = { 2, 20011 }, .optimizer = SV_SGD_INIT
    };
    learners[4] = (struct learner){
        .name = "__metadata__", .dtype = SV_FLOAT32, .shape = { 1, 1 }, .optimizer = SV_ADAMW_INIT
    };
    learners[5] = (struct learner){
        .name = "empty", .dtype = SV_BFLOAT16, .shape = { 0, 5 }, .optimizer = SV_ADAM_INIT
    };
    learners[2].optimizer.momentum = 0.9;
    for (struct learner *learner = learners; learner < learners + LEARNERS; learner++) {
        char name[64];
        struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
        struct sv_set_opts set_opts = SV_SET_OPTS_INIT;
        opts.dtype = learner->dtype;
        opts.axes = 2;
        opts.shape = learner->shape;
        opts.keep = 1;
        opts.optimizer = &learner->optimizer;
        snprintf(name, sizeof(name), "%smodel", prefix);
        if (learner->in_set)
            assert_ok(sv_set_open(worker->node, name, &set_opts, &opts.set));
        snprintf(name, sizeof(name), "%s%s", prefix, learner->name);
        assert_ok(sv_tensor_open(worker->node, name, &opts, &learner->tensor));
        learner->parts[SV_PART_MASTER] = draw(learner, 0, 0);
        for (int part = SV_PART_STATE; part < SV_PART_STATE + 2; part++)
            learner->parts[part] = calloc(elements_of(learner) + 1, sizeof(float));
    }
    return learners;
}

void learners_free(struct learner *learners)
{
    for (int i = 0; i < LEARNERS; i++)
        for (int part = 0; part < SV_PART_COUNT; part++)
            free(learners[i].parts[part]);
    free(learners);
}

static struct sv_item item_of(const struct learner *learner, enum sv_action action, float *data)
{
    struct sv_item item = job_item(learner->tensor, data);
    item.action = action;
    item.in_dtype = item.out_dtype = SV_FLOAT32;
    item.in_bytes = item.out_bytes = elements_of(learner) * sizeof(float);
    return item;
}

void learners_assign(struct worker *worker, struct learner *learners)
{
    struct sv_item items[LEARNERS];
    for (int i = 0; i < LEARNERS; i++)
        items[i] = item_of(&learners[i], SV_ASSIGN, learners[i].parts[SV_PART_MASTER]);
    struct sv_task *task;
    assert_ok(sv_post(worker->node, items, LEARNERS, NULL, &task));
    assert_ok(sv_task_finish(task));
}

/* In every third step, each worker gives its rows of one gradient; else each gives a term. */
static bool gives_rows(uint64_t step)
{
    return step % 3 == 0;
}

static void replay(struct learner *learner, int workers)
{
    struct sv_stepping stepping = { .number = ++learner->steps };
    learner->optimizer.lr = 0.01 / (double)learner->steps;
    assert_ok(sv_rule_read(&learner->optimizer, &stepping.rule));
    stepping.weights = stepping.new_weights =
        (struct sv_operand){ learner->parts[SV_PART_MASTER], 0, SV_FLOAT32 };
    for (int i = 0; i < 2; i++)
        stepping.state[i] = stepping.new_state[i] =
            (struct sv_operand){ learner->parts[SV_PART_STATE + i], 0, SV_FLOAT32 };
    uint32_t terms = gives_rows(learner->steps) ? 1 : (uint32_t)workers;
    struct sv_operand in[JOB_MAX_MEMBERS];
    for (uint32_t rank = 0; rank < terms; rank++)
        in[rank] = (struct sv_operand){ draw(learner, learner->steps, (int)rank), 0, SV_FLOAT32 };
    sv_reduce_cpu(SV_ISA_PORTABLE, &(struct sv_reduction){ .dtype = SV_FLOAT32,
                                                           .op = SV_OP_AVG,
                                                           .divisor = terms,
                                                           .rows = 1,
                                                           .run = elements_of(learner),
                                                           .in_count = terms,
                                                           .in = in,
                                                           .stepping = &stepping });
    for (uint32_t rank = 0; rank < terms; rank++)
        free(in[rank].data);
}

void learners_replay(struct learner *learners, int workers, int steps)
{
    for (int i = 0; i < LEARNERS * steps; i++)
        replay(&learners[i % LEARNERS], workers);
}

struct lesson {
    struct worker *worker;
    const struct learner *learners;
    struct sv_task *task;
    float *gradients[LEARNERS], *expected[LEARNERS];
    float *results[LEARNERS]; /* from sv_alloc on odd ranks */
};

static struct sv_layout *rows_of(const struct worker *worker)
{
    static const int ranks[JOB_MAX_MEMBERS] = { 0, 1, 2, 3, 4, 5, 6, 7 };
    struct sv_mesh_axis axis = SV_MESH_AXIS_INIT;
    axis.length = worker->workers;
    axis.placement = SV_SHARD;
    struct sv_layout *layout;
    assert_ok(sv_layout_mesh(ranks, &axis, 1, &layout));
    return layout;
}

struct lesson *lesson_post(struct worker *worker, struct learner *learners)
{
    struct lesson *lesson = calloc(1, sizeof(*lesson));
    *lesson = (struct lesson){ .worker = worker, .learners = learners };
    struct sv_layout *rows = rows_of(worker);
    struct sv_item items[LEARNERS];
    for (int i = 0; i < LEARNERS; i++) {
        struct learner *learner = &learners[i];
        /* Workers differ in the order of their items. */
        struct sv_item *item = &items[(i + worker->rank) % LEARNERS];
        replay(learner, worker->workers);
        lesson->expected[i] = rounded(learner);
        lesson->gradients[i] =
            draw(learner, learner->steps, gives_rows(learner->steps) ? 0 : worker->rank);
        assert_ok(sv_tensor_tune(learner->tensor, &learner->optimizer));
        *item = item_of(learner, SV_PUSH_PULL, lesson->gradients[i]);
        item->op = gives_rows(learner->steps) ? SV_OP_COPY : SV_OP_AVG;
        if (worker->rank % 2 == 1)
            assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, item->out_bytes, &item->out));
        lesson->results[i] = item->out;
        if (gives_rows(learner->steps)) {
            struct sv_local_part part = { .size = sizeof(part) };
            assert_ok(sv_layout_local(rows, 2, learner->shape, worker->rank, &part));
            item->in_layout = rows;
            item->in =
                lesson->gradients[i] + (part.elements > 0 ? part.start[0] * learner->shape[1] : 0);
            item->in_bytes = part.elements * sizeof(float);
        }
    }
    assert_ok(sv_post(worker->node, items, LEARNERS, NULL, &lesson->task));
    sv_layout_free(rows);
    return lesson;
}

static void assert_same(const struct learner *learner, const char *what, const void *found,
                        const void *expected)
{
    ck_assert_msg(memcmp(found, expected, elements_of(learner) * sizeof(float)) == 0,
                  "the %s of \"%s\" differ", what, learner->name);
}

void lesson_finish(struct lesson *lesson)
{
    assert_ok(sv_task_finish(lesson->task));
    for (int i = 0; i < LEARNERS; i++) {
        assert_same(&lesson->learners[i], "new weights", lesson->results[i], lesson->expected[i]);
        if (lesson->results[i] != lesson->gradients[i])
            assert_ok(sv_free(lesson->worker->node, lesson->results[i]));
        free(lesson->gradients[i]);
        free(lesson->expected[i]);
    }
    free(lesson);
}

void learners_train(struct worker *worker, struct learner *learners, int steps)
{
    for (int step = 0; step < steps; step++)
        lesson_finish(lesson_post(worker, learners));
}

int learner_move(struct worker *worker, struct sv_tensor *tensor, enum sv_action action,
                 const struct sv_layout *layout, void *data, uint64_t bytes)
{
    struct sv_item item = job_item(tensor, data);
    item.action = action;
    item.in_dtype = item.out_dtype = SV_FLOAT32;
    item.in_layout = item.out_layout = layout;
    item.in_bytes = item.out_bytes = bytes;
    struct sv_task *task;
    int status = sv_post(worker->node, &item, 1, NULL, &task);
    return status == SV_OK ? sv_task_finish(task) : status;
}

void learners_check(struct worker *worker, const struct learner *learners)
{
    static float found[LEARNER_ELEMENTS];
    for (const struct learner *learner = learners; learner < learners + LEARNERS; learner++) {
        struct sv_rule rule;
        uint64_t steps;
        assert_ok(sv_rule_read(&learner->optimizer, &rule));
        assert_ok(sv_tensor_steps(learner->tensor, &steps));
        ck_assert_uint_eq(steps, learner->steps);
        float *weights = rounded(learner);
        for (int part = 0; part < SV_PART_COUNT; part++) {
            const char *name = sv_part_name(&rule, learner->dtype, part);
            struct sv_tensor *tensor = learner->tensor;
            if (name == NULL)
                continue;
            if (part != SV_PART_WEIGHTS)
                assert_ok(sv_tensor_state(learner->tensor, name, &tensor));
            assert_ok(learner_move(worker, tensor, SV_PULL, NULL, found,
                                   elements_of(learner) * sizeof(float)));
            assert_same(learner, name, found,
                        part == SV_PART_WEIGHTS ? weights : learner->parts[part]);
        }
        free(weights);
    }
}
