/* Arithmetic on shapes and boxes. */
#include "src/layout/box.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "src/base/text.h"
#include "src/base/util.h"

struct sv_shape sv_shape_of(const uint64_t *sizes, uint64_t axes)
{
    struct sv_shape shape = { .axes = axes };
    memcpy(shape.size, sizes, axes * sizeof(*sizes));
    return shape;
}

bool sv_shape_valid(const struct sv_shape *shape, size_t element_bytes)
{
    if (shape->axes > SV_MAX_AXES)
        return false;
    uint64_t bytes = element_bytes;
    for (uint64_t axis = 0; axis < shape->axes; axis++)
        if (__builtin_mul_overflow(bytes, sv_max(shape->size[axis], 1), &bytes))
            return false;
    return bytes < UINT64_C(1) << 60;
}

int sv_shape_read(enum sv_dtype dtype, int axes, const uint64_t *sizes, struct sv_shape *shape)
{
    if (sv_dtype_size(dtype) == 0)
        return sv_fail(SV_EINVAL, "%d is not a dtype", (int)dtype);
    if (axes < 0 || axes > SV_MAX_AXES)
        return sv_fail(SV_EINVAL, "it has %d axes, and the limit is %d", axes, SV_MAX_AXES);
    if (axes > 0 && sizes == NULL)
        return sv_fail(SV_EINVAL, "it has %d axes, but shape is NULL", axes);
    *shape = (struct sv_shape){ .axes = (uint64_t)axes };
    for (int axis = 0; axis < axes; axis++)
        shape->size[axis] = sizes[axis];
    char text[SV_SHAPE_TEXT_BYTES];
    if (!sv_shape_valid(shape, sv_dtype_size(dtype)))
        return sv_fail(SV_EINVAL, "the size of the shape %s overflows",
                       sv_shape_format(shape, text));
    return SV_OK;
}

uint64_t sv_shape_elements(const struct sv_shape *shape)
{
    uint64_t elements = 1;
    for (uint64_t axis = 0; axis < shape->axes; axis++)
        elements *= shape->size[axis];
    return elements;
}

const char *sv_shape_format(const struct sv_shape *shape, char text[SV_SHAPE_TEXT_BYTES])
{
    snprintf(text, SV_SHAPE_TEXT_BYTES, "(");
    for (uint64_t axis = 0; axis < shape->axes; axis++)
        sv_text_append(text, SV_SHAPE_TEXT_BYTES, "%s%" PRIu64, axis > 0 ? ", " : "",
                       shape->size[axis]);
    sv_text_append(text, SV_SHAPE_TEXT_BYTES, ")");
    return text;
}

void sv_shape_strides(const struct sv_shape *shape, uint64_t unit, uint64_t *strides)
{
    for (uint64_t axis = shape->axes; axis-- > 0;) {
        strides[axis] = unit;
        unit *= shape->size[axis];
    }
}

uint64_t sv_shape_index(const struct sv_shape *shape, const uint64_t *coordinates)
{
    uint64_t index = 0;
    for (uint64_t axis = 0; axis < shape->axes; axis++)
        index = index * shape->size[axis] + coordinates[axis];
    return index;
}

uint64_t sv_box_intersect(const struct sv_box *a, const struct sv_box *b, uint64_t axes,
                          struct sv_box *common)
{
    uint64_t elements = 1;
    for (uint64_t axis = 0; axis < axes && elements > 0; axis++) {
        uint64_t start = sv_max(a->start[axis], b->start[axis]);
        uint64_t end = sv_min(a->start[axis] + a->size[axis], b->start[axis] + b->size[axis]);
        common->start[axis] = start;
        common->size[axis] = end > start ? end - start : 0;
        elements *= common->size[axis];
    }
    return elements;
}

bool sv_box_within(const struct sv_box *box, const struct sv_shape *shape)
{
    for (uint64_t axis = 0; axis < shape->axes; axis++)
        if (box->size[axis] == 0 || box->start[axis] > shape->size[axis] ||
            box->size[axis] > shape->size[axis] - box->start[axis])
            return false;
    return true;
}

/* The largest box that begins the range, and its number of elements. */
static uint64_t leading_box(const struct sv_shape *shape, const uint64_t *strides,
                            struct sv_range range, struct sv_box *box)
{
    *box = (struct sv_box){ 0 };
    uint64_t elements = 0;
    for (uint64_t axis = 0; axis < shape->axes; axis++) {
        box->start[axis] = range.first / strides[axis] % shape->size[axis];
        if (elements > 0) {
            box->size[axis] = shape->size[axis];
        } else if (range.first % strides[axis] != 0 || range.count < strides[axis]) {
            box->size[axis] = 1;
        } else {
            box->size[axis] =
                sv_min(range.count / strides[axis], shape->size[axis] - box->start[axis]);
            elements = box->size[axis] * strides[axis];
        }
    }
    return sv_max(elements, 1); /* a scalar has no axis to count it */
}

int sv_range_boxes(const struct sv_shape *shape, struct sv_range range,
                   struct sv_box boxes[SV_MAX_RANGE_BOXES])
{
    uint64_t strides[SV_MAX_AXES] = { 0 };
    sv_shape_strides(shape, 1, strides);
    int count = 0;
    while (range.count > 0) {
        uint64_t elements = leading_box(shape, strides, range, &boxes[count++]);
        range.first += elements;
        range.count -= elements;
    }
    return count;
}
