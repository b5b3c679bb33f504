/* Arithmetic on holdings. */
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/util.h"
#include "src/layout/kinds.h"

uint64_t sv_box_elements(const struct sv_box *box, uint64_t axes)
{
    struct sv_shape shape = sv_shape_of(box->size, axes);
    return sv_shape_elements(&shape);
}

int sv_holdings_dense(const struct sv_box *box, uint64_t axes, struct sv_range range,
                      uint64_t origin, struct sv_holdings **holdings_p)
{
    struct sv_holdings *holdings = calloc(1, sizeof(*holdings) + sizeof(struct sv_holding));
    if (holdings == NULL)
        return sv_fail_memory();
    if (range.count > 0) {
        struct sv_holding *holding = &holdings->holdings[holdings->count++];
        struct sv_shape shape = sv_shape_of(box->size, axes);
        *holding =
            (struct sv_holding){ .box = *box, .range = range, .origin = origin, .dense = true };
        sv_shape_strides(&shape, 1, holding->strides);
    }
    *holdings_p = holdings;
    return SV_OK;
}

/* How many of the box's elements come before this element of the tensor. */
static uint64_t elements_before(const struct sv_box *box, const struct sv_shape *shape,
                                uint64_t element)
{
    uint64_t before = 0, inner = 1;
    for (uint64_t axis = shape->axes; axis-- > 0;) {
        uint64_t at = element % shape->size[axis];
        element /= shape->size[axis];
        if (at < box->start[axis])
            before = 0;
        else if (at - box->start[axis] >= box->size[axis])
            before = box->size[axis] * inner;
        else
            before += (at - box->start[axis]) * inner;
        inner *= box->size[axis];
    }
    return element > 0 ? inner : before; /* past the tensor's end */
}

struct sv_range sv_holding_clip(const struct sv_holding *holding, const struct sv_shape *shape,
                                struct sv_range block)
{
    uint64_t first =
        sv_max(elements_before(&holding->box, shape, block.first), holding->range.first);
    uint64_t end = sv_min(elements_before(&holding->box, shape, block.first + block.count),
                          holding->range.first + holding->range.count);
    return (struct sv_range){ first, end > first ? end - first : 0 };
}

int sv_holding_boxes(const struct sv_holding *holding, uint64_t axes, struct sv_range range,
                     struct sv_box boxes[SV_MAX_RANGE_BOXES])
{
    struct sv_shape shape = sv_shape_of(holding->box.size, axes);
    int count = sv_range_boxes(&shape, range, boxes);
    for (int i = 0; i < count; i++)
        for (uint64_t axis = 0; axis < axes; axis++)
            boxes[i].start[axis] += holding->box.start[axis];
    return count;
}
