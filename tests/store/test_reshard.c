/* Pushing in one layout and pulling in another, in host memory. The argument names the van. */
#include <stdio.h>

#include "tests/store/reshard.h"

#define FLOATS(...) ((const float[]){ __VA_ARGS__ })

static float counting[512]; /* 0, 1, 2... */

static void expect(struct worker *worker, struct sv_tensor *tensor, const char *from,
                   const float *in, const char *to, const float *expected, uint64_t count)
{
    reshard_expect(worker, tensor, reshard_parse(from), in, reshard_parse(to), expected, count);
}

static void cut_rows(struct worker *worker)
{
    static const struct {
        const char *layout;
        uint64_t rows, columns, starts[5], sizes[5];
    } cuts[] = {
        { "0-3:S0", 10, 1, { 0, 3, 6, 9 }, { 3, 3, 3, 1 } },
        { "0-3:S(0,balanced)", 10, 1, { 0, 3, 6, 8 }, { 3, 3, 2, 2 } },
        { "0-3:S0", 5, 10, { 0, 2, 4, 5 }, { 2, 2, 1, 0 } },
        { "0-3:S0", 2, 1, { 0, 1, 2, 2 }, { 1, 1, 0, 0 } },
        { "0,1/2,3:S0,S0", 10, 1, { 0, 3, 5, 8 }, { 3, 2, 3, 2 } },
        { "0,1/2,3:S0,S0", 2, 1, { 0, 1, 1, 2 }, { 1, 0, 1, 0 } },
        { "0,1/2,3:S(0,order=1),S0", 8, 3, { 0, 4, 2, 6 }, { 2, 2, 2, 2 } },
    };
    for (size_t i = 0; i < SV_COUNT_OF(cuts); i++) {
        char name[16];
        snprintf(name, sizeof(name), "cut %zu", i);
        uint64_t rows = cuts[i].rows, columns = cuts[i].columns;
        struct sv_tensor *tensor = reshard_tensor(worker, name, SV_FLOAT32, rows, columns);
        const float *mine = counting + cuts[i].starts[worker->rank] * columns;
        expect(worker, tensor, "4:R", counting, cuts[i].layout, mine,
               cuts[i].sizes[worker->rank] * columns);
        expect(worker, tensor, cuts[i].layout, mine, "0-4:R", counting, rows * columns);
    }
}

static void move_between_two(struct worker *worker)
{
    int rank = worker->rank;
    const uint64_t first = rank == 0, second = rank == 1;
    float doubled[220];
    for (int i = 0; i < 220; i++)
        doubled[i] = 2 * counting[i];
    expect(worker, reshard_tensor(worker, "rows", SV_FLOAT32, 11, 20), "0,1:P(sum)", counting,
           "0,1:S0", doubled + 120 * second, 120 * first + 100 * second);

    struct sv_tensor *tensor = reshard_tensor(worker, "three", SV_FLOAT32, 3, 0);
    const float *term = first ? FLOATS(-1, -8, -3) : FLOATS(-5, -2, -7);
    expect(worker, tensor, "0,1:P(max)", term, "0,1:S0", first ? FLOATS(-1, -2) : FLOATS(-3),
           2 * first + second);
    expect(worker, tensor, "0,1:P(avg)", term, "0,1:S0", first ? FLOATS(-3, -5) : FLOATS(-5),
           2 * first + second);

    expect(worker, reshard_tensor(worker, "columns", SV_FLOAT32, 5, 3), "0,1:S0",
           counting + 9 * second, "0,1:S1",
           first ? FLOATS(0, 1, 3, 4, 6, 7, 9, 10, 12, 13) : FLOATS(2, 5, 8, 11, 14),
           10 * first + 5 * second);
    expect(worker, reshard_tensor(worker, "halves", SV_FLOAT32, 8, 0), "0,1:S0",
           counting + 4 * second, "1,0:S0", counting + 4 * first, 4 * (first + second));
}

static void go_through_partial(struct worker *worker)
{
    struct sv_tensor *tensor = reshard_tensor(worker, "partial", SV_FLOAT32, 3, 0);
    const float *value = FLOATS(-2, 0.5F, 7);
    for (enum sv_op op = SV_OP_SUM; op < SV_OP_COPY; op++) {
        char partial[32];
        snprintf(partial, sizeof(partial), "4-0:P(%s)", sv_op_name(op));
        const float *identity = op == SV_OP_SUM    ? FLOATS(0, 0, 0)
                                : op == SV_OP_PROD ? FLOATS(1, 1, 1)
                                                   : value;
        const float *term = worker->rank == 4 ? value : identity;
        expect(worker, tensor, "0-4:R", value, partial, term, 3);
        expect(worker, tensor, partial, term, "0-4:R", value, 3);
    }
    expect(worker, reshard_tensor(worker, "rounded once", SV_BFLOAT16, 1, 0), "0-4:P",
           FLOATS(worker->rank == 0 ? 256 : 1), "0-4:R", FLOATS(260), 1);
}

static void go_from_owned_to_flat(struct worker *worker)
{
    const char *const names[] = { "A", "B", "C" };
    const uint64_t elements[] = { 100, 300, 10 }, bytes[] = { 400, 1200, 40 };
    const uint64_t counts[3][5] = { { 100, 0 }, { 192, 108 }, { 0, 10 } };
    struct sv_layout *owned[3], *flat[3];
    assert_ok(sv_layout_owned((int[]){ 0, 1 }, 2, bytes, 3, owned));
    assert_ok(sv_layout_flat((int[]){ 0, 1 }, 2, elements, 3, 128, flat));
    for (int i = 0; i < 3; i++)
        reshard_expect(worker, reshard_tensor(worker, names[i], SV_FLOAT32, elements[i], 0),
                       owned[i], counting, flat[i],
                       counting + (worker->rank == 1 ? counts[i][0] : 0), counts[i][worker->rank]);
}

static void move_worked_values(struct worker *worker)
{
    for (size_t i = 0; i < SV_COUNT_OF(counting); i++)
        counting[i] = (float)i;
    cut_rows(worker);
    move_between_two(worker);
    go_through_partial(worker);
    go_from_owned_to_flat(worker);
}

START_TEST(worked_values_arrive)
{
    job_run((struct job_plan){ .workers = 5, .servers = 2 }, move_worked_values);
}
END_TEST

static struct reshard_cases cases; /* of the next job */

static void run_cases(struct worker *worker)
{
    reshard_run(worker, cases);
}

/* All 256 cases of a job run on shm. The others take some, and rdma none of the largest. */
static void run_job(uint64_t number, int workers, int servers)
{
    bool rdma = strcmp(job_van, "rdma") == 0, tcp = strcmp(job_van, "tcp") == 0;
    cases = (struct reshard_cases){ .first_seed = 256 * number,
                                    .count = rdma  ? 20
                                             : tcp ? 64
                                                   : 256,
                                    .largest = rdma ? 400000 : 3000000 };
    if (!rdma || number % 2 == 0)
        job_run((struct job_plan){ .workers = workers, .servers = servers }, run_cases);
}

START_TEST(random_reshards_among_up_to_three_workers_equal_gather_then_slice)
{
    run_job(0, 2, 4);
    run_job(1, 1, 3);
    run_job(2, 3, 1);
}
END_TEST

START_TEST(random_reshards_among_four_workers_equal_gather_then_slice)
{
    run_job(3, 4, 1);
    run_job(4, 4, 2);
    run_job(5, 4, 5);
}
END_TEST

START_TEST(random_reshards_among_six_and_eight_workers_equal_gather_then_slice)
{
    run_job(6, 6, 3);
    run_job(7, 8, 2);
}
END_TEST

/* Frees the layout. */
static int push(struct worker *worker, struct sv_tensor *tensor, struct sv_layout *layout,
                uint64_t elements)
{
    struct sv_item item = job_item(tensor, counting);
    struct sv_task *task;
    item.action = SV_PUSH;
    item.in_layout = layout;
    item.in_bytes = elements * sizeof(float);
    int status = sv_post(worker->node, &item, 1, NULL, &task);
    sv_layout_free(layout);
    if (status == SV_OK)
        status = sv_task_finish(task);
    assert_error_says("\"w\"");
    return status;
}

static struct sv_layout *rows_as_box(uint64_t first, uint64_t rows, enum sv_op op)
{
    struct sv_layout_box box = { sizeof(box), (uint64_t[]){ first, 0 }, (uint64_t[]){ rows, 4 }, 0,
                                 NULL };
    struct sv_layout *layout;
    assert_ok(sv_layout_boxes(2, &box, 1, op, &layout));
    return layout;
}

static void push_bad_input(struct worker *worker)
{
    struct sv_tensor *w = reshard_tensor(worker, "w", SV_FLOAT32, 10, 4);
    uint64_t rank = (uint64_t)worker->rank;
    assert_fails(push(worker, w, reshard_parse("0,1:S0"), 19), SV_EINVAL, "76 bytes");
    assert_error_says("takes 80");
    assert_fails(push(worker, w, reshard_parse("0,1:S2"), 20), SV_EINVAL,
                 "cuts axis 2, but the shape (10, 4) has 2 axes");
    assert_fails(push(worker, w, reshard_parse("0,1:S(0,sizes=4+5)"), 16), SV_EINVAL,
                 "add up to 9, but they cut a length of 10");
    assert_fails(push(worker, w, reshard_parse("0,2:S0"), 20), SV_EINVAL,
                 "rank 2, but the workers are 0 to 1");
    assert_fails(push(worker, w, rows_as_box(6, 5, SV_OP_COPY), 20), SV_EINVAL,
                 "(5, 4) at (6, 0) reaches outside the shape (10, 4)");
    assert_fails(push(worker, w, rows_as_box(0, 9, SV_OP_SUM), 36), SV_EINVAL,
                 "36 elements and the shape (10, 4) has 40");

    assert_fails(push(worker, w, rows_as_box(6 * rank, 4, SV_OP_COPY), 16), SV_EMISMATCH,
                 "leave a hole");
    assert_error_says("(2, 4) elements at (4, 0)");
    assert_fails(push(worker, w, reshard_parse(rank ? "0,1:S1" : "0,1:S0"), 20), SV_EMISMATCH,
                 "0,1:S0");
    assert_error_says("0,1:S1");
    assert_fails(push(worker, w, reshard_parse(rank ? "1,0:S0" : "0,1:S0"), 20), SV_EMISMATCH,
                 "0,1:S0");
    assert_error_says("1,0:S0");
    assert_fails(push(worker, w, reshard_parse(rank ? "0,1:P(min)" : "0,1:P(max)"), 40),
                 SV_EMISMATCH, "max");
    assert_error_says("min");

    for (size_t i = 0; i < 40; i++)
        counting[i] = (float)i;
    expect(worker, w, "0,1:S0", counting + 20 * rank, "0,1:R", counting, 40);
}

START_TEST(bad_input_names_the_tensor_and_both_values_and_the_job_goes_on)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2 }, push_bad_input);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("reshard", worked_values_arrive,
                     random_reshards_among_up_to_three_workers_equal_gather_then_slice,
                     random_reshards_among_four_workers_equal_gather_then_slice,
                     random_reshards_among_six_and_eight_workers_equal_gather_then_slice,
                     bad_input_names_the_tensor_and_both_values_and_the_job_goes_on);
}
