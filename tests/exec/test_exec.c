/* The executor with no server and no job: on a bare transport, whose peer only lends its memory. */
#include <stdlib.h>

#include "ps/exec/exec.h"
#include "tests/transport/rig.h"

enum {
    COUNT = 1500000, /* more than the window holds */
    BYTES = COUNT * sizeof(uint32_t),
    FAR_SEED = 5,
    NEAR_SEED = 6,
};

static const struct sv_shape shape = { 1, { COUNT } };
static const struct sv_exec_spec sum_of_two = {
    .shape = &shape, .range = { 0, COUNT }, .dtype = SV_INT32, .op = SV_OP_SUM, .terms = 2
};

static struct rig *rig;
static struct sv_member member;
static struct sv_exec exec;

/* A block with one input and one output in this process, and perhaps one of each at the peer. */
struct trial {
    struct sv_exec_block block;
    struct sv_exec_lane lane;
    struct sv_exec_buffers near, far;
    struct sv_piece near_pieces[2], far_pieces[2];
    uint32_t *in, *out;
    int ends;
    const struct sv_error *error;
};

static void on_done(struct sv_exec_block *block, const struct sv_error *error)
{
    struct trial *trial = SV_CONTAINER_OF(block, struct trial, block);
    trial->ends++;
    sv_error_keep(&trial->error, error);
}

static const struct sv_exec_events events = { .done = on_done };

static void open_executor(enum sv_van_kind van)
{
    rig_setup.van = van;
    rig = rig_start();
    member = (struct sv_member){ .runtime = rig->near.runtime,
                                 .transport = rig->near.transport,
                                 .thread_budget = { .threads = 1, .shared_threads = 1 } };
    assert_ok(sv_runtime_start_threads(member.runtime, &member.thread_budget));
    sv_exec_init(&exec, &member);
}

static struct sv_piece whole(uint32_t terms, enum sv_dtype dtype)
{
    return (struct sv_piece){
        .box.size = { COUNT }, .strides = { sizeof(uint32_t) }, .terms = terms, .dtype = dtype
    };
}

static void add_near(struct trial *trial, enum sv_dtype dtype)
{
    trial->in = (uint32_t *)seeded_bytes(BYTES, NEAR_SEED);
    trial->out = calloc(COUNT, sizeof(uint32_t));
    ck_assert_ptr_nonnull(trial->out);
    for (uint32_t terms = 0; terms < 2; terms++) {
        trial->near_pieces[terms] = whole(terms, dtype);
        trial->near_pieces[terms].is_inline = true;
    }
    sv_exec_add(&trial->block, &trial->near,
                &(struct sv_exec_pieces){ .pieces = trial->near_pieces,
                                          .count = 2,
                                          .inline_in = (char *)trial->in,
                                          .inline_out = (char *)trial->out });
}

/* Its output lies over its input. */
static void add_far(struct trial *trial, enum memory memory)
{
    struct far_buffer far = rig_open_far(rig, memory, BYTES, FAR_SEED);
    for (uint32_t terms = 0; terms < 2; terms++) {
        trial->far_pieces[terms] = whole(terms, SV_INT32);
        trial->far_pieces[terms].offset = far.offset;
        trial->far_pieces[terms].key = far.key;
    }
    sv_exec_add(
        &trial->block, &trial->far,
        &(struct sv_exec_pieces){ .link = rig->link, .pieces = trial->far_pieces, .count = 2 });
}

static void start(struct trial *trial, const struct sv_exec_spec *spec,
                  const struct sv_exec_step *step)
{
    assert_ok(sv_exec_plan(&exec, &trial->block, spec));
    ck_assert(sv_exec_start(&trial->block, &trial->lane, step, &events));
}

static bool has_ended(void *trial)
{
    return ((struct trial *)trial)->ends > 0;
}

static int finish(struct trial *trial)
{
    uint64_t deadline_ns = sv_deadline_ns(RIG_PATIENCE_MS);
    while (trial->ends == 0 && sv_now_ns() < deadline_ns)
        if (!sv_exec_poll(&exec))
            sv_runtime_wait(member.runtime, has_ended, trial, sv_deadline_ns(1));
    ck_assert_int_eq(trial->ends, 1);
    return sv_fail_with(trial->error);
}

static void trial_free(struct trial *trial)
{
    sv_error_free(trial->error);
    free(trial->in);
    free(trial->out);
}

static void sum_with_peer(enum sv_van_kind van, enum memory memory)
{
    open_executor(van);
    struct trial trial = { 0 };
    add_near(&trial, SV_INT32);
    add_far(&trial, memory);
    start(&trial, &sum_of_two, NULL);
    assert_ok(finish(&trial));
    uint32_t *sums = (uint32_t *)seeded_bytes(BYTES, FAR_SEED);
    for (size_t i = 0; i < COUNT; i++)
        sums[i] += trial.in[i];
    ck_assert(memcmp(trial.out, sums, BYTES) == 0);
    ck_assert_uint_eq(rig_ask(rig, ASK_HASH, NULL, 0), hash_bytes(sums, BYTES));
    ck_assert(trial.far.in_bytes == BYTES && trial.far.out_bytes == BYTES);
    free(sums);
    trial_free(&trial);
    rig_stop(rig);
}

START_TEST(a_sum_of_own_and_fetched_memory_reaches_both)
{
    sum_with_peer(SV_VAN_TCP, PLAIN);
}
END_TEST

START_TEST(a_sum_of_own_and_mapped_memory_reaches_both)
{
    sum_with_peer(SV_VAN_SHM, SLAB);
}
END_TEST

START_TEST(a_plan_refuses_inputs_that_lack_a_term)
{
    open_executor(SV_VAN_TCP);
    struct trial trial = { 0 };
    add_near(&trial, SV_INT32);
    assert_fails(sv_exec_plan(&exec, &trial.block, &sum_of_two), SV_EMISMATCH, "leave a hole");
    ck_assert(!sv_exec_poll(&exec));
    trial_free(&trial);
    rig_stop(rig);
}
END_TEST

START_TEST(a_stalled_peer_holds_only_its_own_buffers_and_lane)
{
    open_executor(SV_VAN_TCP);
    struct trial stalled = { 0 }, other = { 0 };
    add_near(&stalled, SV_INT32);
    add_far(&stalled, PLAIN);
    rig_stall_far(rig);
    start(&stalled, &sum_of_two, NULL);
    while (sv_exec_poll(&exec)) /* until it has filled the window */
        continue;

    struct sv_exec_spec copy = sum_of_two;
    copy.op = SV_OP_COPY;
    add_near(&other, SV_INT32);
    start(&other, &copy, NULL);
    assert_ok(finish(&other));
    ck_assert(memcmp(other.out, other.in, BYTES) == 0);

    ck_assert(sv_exec_cancel(&stalled.block, sv_error_new(SV_ECANCELED, "it took too long")));
    ck_assert(sv_exec_holds(&stalled.block, &stalled.far));
    ck_assert(!sv_exec_holds(&stalled.block, &stalled.near));
    rig_resume_far(rig);
    assert_fails(finish(&stalled), SV_ECANCELED, "it took too long");
    ck_assert(stalled.out[0] == 0 && memcmp(stalled.out, stalled.out + 1, BYTES - 4) == 0);
    trial_free(&stalled);
    trial_free(&other);
    rig_stop(rig);
}
END_TEST

static int count_check(void *checks)
{
    ++*(int *)checks;
    return SV_OK;
}

START_TEST(a_step_gives_the_outputs_and_the_stored_memory_the_new_weights)
{
    open_executor(SV_VAN_TCP);
    struct trial trial = { 0 };
    add_near(&trial, SV_FLOAT32);
    float *gradient = (float *)trial.in, *weights = malloc(BYTES), *expected = malloc(BYTES);
    ck_assert(weights != NULL && expected != NULL);
    for (size_t i = 0; i < COUNT; i++) {
        weights[i] = (float)i;
        gradient[i] = (float)(i % 7 * 2);
        expected[i] = (float)i - (float)(i % 7);
    }
    struct sv_allocation *stored;
    assert_ok(sv_allocation_new(member.transport, SV_HEAP_HOST, BYTES, &stored));
    struct sv_exec_spec spec = sum_of_two;
    spec.dtype = SV_FLOAT32;
    spec.terms = 1;
    spec.is_serial = true;
    spec.stored = stored;
    int checks = 0;
    struct sv_exec_step step = { .stepping = { .rule = { .kind = SV_SGD, .hyper.lr = 0.5 },
                                               .number = 1,
                                               .weights.data = weights,
                                               .context = &checks },
                                 .check = count_check };
    start(&trial, &spec, &step);
    assert_ok(finish(&trial));
    ck_assert_int_gt(checks, 1); /* so later chunks have found their own weights */
    ck_assert(memcmp(trial.out, (char *)expected, BYTES) == 0);
    ck_assert(memcmp(stored->data, (char *)expected, BYTES) == 0);
    sv_allocation_free(member.transport, stored);
    free(weights);
    free(expected);
    trial_free(&trial);
    rig_stop(rig);
}
END_TEST

int main(void)
{
    return SUITE_RUN("exec", a_sum_of_own_and_fetched_memory_reaches_both,
                     a_sum_of_own_and_mapped_memory_reaches_both,
                     a_plan_refuses_inputs_that_lack_a_term,
                     a_stalled_peer_holds_only_its_own_buffers_and_lane,
                     a_step_gives_the_outputs_and_the_stored_memory_the_new_weights);
}
