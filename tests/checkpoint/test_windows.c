/* Saving and loading a tensor a window at a time. The arguments are those of choose_servers. */
#include <glob.h>

#include "tests/checkpoint/saves.h"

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
    run_job(2, 2, save_rows);
    run_job(2, 3, load_rows);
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
    run_job(2, 2, save_rows);
    run_job(2, 3, load_rows_between_saves);
}
END_TEST

int main(int argc, char **argv)
{
    if (!choose_servers(argc, argv))
        return SUITE_SKIPPED;
    int status = SUITE_RUN("windows", a_tensor_is_saved_checked_and_loaded_in_windows);
    if (!is_plainest_job())
        return status;
    return status |
           SUITE_RUN("windows, on one van", a_save_leaves_the_files_that_a_load_still_reads);
}
