/* The executor's walk through a cell, in extents of changing size. */
#include <stdlib.h>

#include "ps/exec/internal.h"
#include "tests/support/suite.h"

enum {
    SIDE = 6, /* of the array that the cells lie in, on each of its three outer axes */
    WIDTH = 20,
    ELEMENTS = SIDE * SIDE * SIDE * WIDTH
};

static const struct sv_site site = {
    .strides = { ELEMENTS / SIDE, ELEMENTS / SIDE / SIDE, WIDTH },
    .dtype = SV_UINT8,
};

static struct sv_cell *new_cell(const uint64_t sizes[3], uint64_t row_axis, uint64_t run)
{
    struct sv_cell *cell = calloc(1, sizeof(*cell));
    ck_assert_ptr_nonnull(cell);
    *cell = (struct sv_cell){ .run = run, .row_axis = row_axis, .planes = 1 };
    for (uint64_t axis = 0; axis < SV_MAX_AXES; axis++) {
        cell->sizes[axis] = axis < 3 ? sizes[axis] : 1;
        cell->planes *= axis != row_axis ? cell->sizes[axis] : 1;
    }
    return cell;
}

START_TEST(a_long_extent_from_within_a_row_takes_the_rest_of_that_row_alone)
{
    static const struct {
        uint64_t elements, offset, rows, run;
    } extents[] = { { 4, 0, 1, 4 }, { 35, 4, 1, 6 }, { 35, 20, 3, 10 }, { 35, 80, 1, 10 } };
    struct sv_cell *cell = new_cell((const uint64_t[]){ 1, 1, 5 }, 2, 10);
    for (size_t i = 0; i < SV_COUNT_OF(extents); i++) {
        struct sv_extent extent = sv_cell_next(cell, extents[i].elements);
        ck_assert_uint_eq(sv_cell_offset(cell, &site), extents[i].offset);
        ck_assert_uint_eq(extent.rows, extents[i].rows);
        ck_assert_uint_eq(extent.run, extents[i].run);
        ck_assert(sv_cell_advance(cell, extent) == (i + 1 == SV_COUNT_OF(extents)));
    }
    free(cell);
}
END_TEST

static void walk(struct sv_cell *cell, uint64_t *seed, uint8_t visits[ELEMENTS])
{
    struct sv_extent extent;
    do {
        uint64_t most = random_next(seed) % 2 == 0 ? cell->run : SIDE * cell->run;
        uint64_t elements = 1 + random_next(seed) % most, first = sv_cell_offset(cell, &site);
        extent = sv_cell_next(cell, elements);
        ck_assert(extent.rows * extent.run > 0 && extent.rows * extent.run <= elements);
        for (uint64_t i = 0; i < extent.rows * extent.run; i++)
            visits[first + i / extent.run * site.strides[cell->row_axis] + i % extent.run]++;
    } while (!sv_cell_advance(cell, extent));
}

START_TEST(extents_of_any_sizes_cover_a_cell_once)
{
    for (uint64_t seed = 1, trial = 0; trial < 500; trial++) {
        uint64_t sizes[3], run = 1 + random_next(&seed) % WIDTH, wrong = 0;
        for (size_t axis = 0; axis < 3; axis++)
            sizes[axis] = 1 + random_next(&seed) % SIDE;
        struct sv_cell *cell = new_cell(sizes, random_next(&seed) % 3, run);
        uint8_t visits[ELEMENTS] = { 0 };
        walk(cell, &seed, visits);
        for (uint64_t i = 0; i < ELEMENTS; i++) {
            bool inside = i % WIDTH < run;
            for (size_t axis = 0; axis < 3; axis++)
                inside &= i / site.strides[axis] % SIDE < sizes[axis];
            wrong += visits[i] != inside;
        }
        ck_assert_uint_eq(wrong, 0);
        free(cell);
    }
}
END_TEST

int main(void)
{
    return SUITE_RUN("cursor", a_long_extent_from_within_a_row_takes_the_rest_of_that_row_alone,
                     extents_of_any_sizes_cover_a_cell_once);
}
