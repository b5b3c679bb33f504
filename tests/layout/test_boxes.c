/* Ranges, blocks and cells, each against marking elements one by one. */
#include "src/layout/blocks.h"
#include "src/layout/cells.h"
#include "tests/support/suite.h"

enum {
    MAX_SIDE = 5,
    MAX_TEST_AXES = 4,
    MAX_ELEMENTS = MAX_SIDE * MAX_SIDE * MAX_SIDE * MAX_SIDE,
    BOXES = 6,
};

static struct sv_shape draw_shape(uint64_t *state)
{
    struct sv_shape shape = { .axes = random_next(state) % (MAX_TEST_AXES + 1) };
    for (uint64_t axis = 0; axis < shape.axes; axis++)
        shape.size[axis] = 1 + random_next(state) % MAX_SIDE;
    return shape;
}

static struct sv_box draw_box(const struct sv_shape *shape, uint64_t *state)
{
    struct sv_box box = { 0 };
    for (uint64_t axis = 0; axis < shape->axes; axis++) {
        box.start[axis] = random_next(state) % shape->size[axis];
        box.size[axis] = 1 + random_next(state) % (shape->size[axis] - box.start[axis]);
    }
    return box;
}

static bool holds(const struct sv_box *box, const struct sv_shape *shape, uint64_t element)
{
    for (uint64_t axis = shape->axes; axis-- > 0; element /= shape->size[axis])
        if (element % shape->size[axis] - box->start[axis] >= box->size[axis])
            return false;
    return true;
}

START_TEST(a_range_is_at_most_two_boxes_an_axis)
{
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t state = seed;
        struct sv_shape shape = draw_shape(&state);
        uint64_t elements = sv_shape_elements(&shape);
        struct sv_range range = { .first = random_next(&state) % elements };
        range.count = random_next(&state) % (elements - range.first + 1);
        struct sv_box boxes[SV_MAX_RANGE_BOXES];
        int count = sv_range_boxes(&shape, range, boxes);
        bool right = (uint64_t)count < sv_max(2 * shape.axes, 2);
        for (uint64_t element = 0; element < elements; element++) {
            int covers = 0;
            for (int i = 0; i < count; i++)
                covers += holds(&boxes[i], &shape, element);
            right &= covers == (element - range.first < range.count);
        }
        ck_assert_msg(right, "seed %d", (int)seed);
    }
}
END_TEST

START_TEST(blocks_tile_the_tensor_evenly_at_any_size)
{
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t state = seed;
        struct sv_shape shape = { .axes = 3 };
        for (int axis = 0; axis < 3; axis++)
            shape.size[axis] = 1 + random_next(&state) % (UINT64_C(1) << random_next(&state) % 13);
        size_t element_bytes = (size_t)1 << random_next(&state) % 4;
        int servers = 1 + (int)(random_next(&state) % 9);
        struct sv_blocks blocks = sv_blocks_cut(&shape, element_bytes, servers);
        uint64_t next = 0, pitch = sv_blocks_place(&blocks, blocks.spread);
        bool right = blocks.spread <= (uint32_t)servers && blocks.count % blocks.spread == 0 &&
                     pitch * element_bytes <= SV_MAX_BLOCK_BYTES + SV_MAX_BLOCK_BYTES / 16;
        for (uint64_t i = 0; i < blocks.count; i++) {
            struct sv_range range = sv_blocks_range(&blocks, i);
            right &= range.first == next && range.count <= pitch && 10 * range.count >= 9 * pitch;
            next += range.count;
        }
        ck_assert_msg(right && next == sv_shape_elements(&shape), "seed %d", (int)seed);
    }
}
END_TEST

struct overlay {
    struct sv_shape shape;
    struct sv_box boxes[BOXES];
    int visits[MAX_ELEMENTS];
    bool right;
};

static int check_cell(void *context, const struct sv_box *cell, const uint32_t *covering,
                      uint32_t count)
{
    struct overlay *overlay = context;
    for (uint64_t element = 0; element < sv_shape_elements(&overlay->shape); element++) {
        if (!holds(cell, &overlay->shape, element))
            continue;
        overlay->visits[element]++;
        uint32_t found = 0;
        for (uint32_t i = 0; i < BOXES; i++)
            if (holds(&overlay->boxes[i], &overlay->shape, element))
                overlay->right &= found < count && covering[found++] == i;
        overlay->right &= found == count;
    }
    return SV_OK;
}

START_TEST(cells_tile_the_area_and_know_which_boxes_cover_them)
{
    for (uint64_t seed = 0; seed < 1000; seed++) {
        uint64_t state = seed;
        struct overlay overlay = { .shape = draw_shape(&state), .right = true };
        const struct sv_box *boxes[BOXES];
        for (int i = 0; i < BOXES; i++) {
            overlay.boxes[i] = draw_box(&overlay.shape, &state);
            boxes[i] = &overlay.boxes[i];
        }
        struct sv_box area = draw_box(&overlay.shape, &state);
        assert_ok(sv_cells_visit(&area, overlay.shape.axes, boxes, BOXES, check_cell, &overlay));
        for (uint64_t element = 0; element < sv_shape_elements(&overlay.shape); element++)
            overlay.right &= overlay.visits[element] == holds(&area, &overlay.shape, element);
        ck_assert_msg(overlay.right, "seed %d", (int)seed);
    }
}
END_TEST

int main(void)
{
    return SUITE_RUN("boxes", a_range_is_at_most_two_boxes_an_axis,
                     blocks_tile_the_tensor_evenly_at_any_size,
                     cells_tile_the_area_and_know_which_boxes_cover_them);
}
