/* Shapes, and boxes within them. Elements are numbered in row-major order. */
#ifndef SV_LAYOUT_BOX_H
#define SV_LAYOUT_BOX_H

#include <shardvan/types.h>
#include <stdbool.h>

#define SV_MAX_RANGE_BOXES (2 * SV_MAX_AXES - 1)
#define SV_SHAPE_TEXT_BYTES (SV_MAX_AXES * 22 + 4)

/* Sizes beyond axes are 0, so that shapes compare as bytes. */
struct sv_shape {
    uint64_t axes;
    uint64_t size[SV_MAX_AXES];
};

struct sv_box {
    uint64_t start[SV_MAX_AXES], size[SV_MAX_AXES];
};

/* Adjacent elements, by number. */
struct sv_range {
    uint64_t first, count;
};

/* The shape that has the first of these sizes. */
struct sv_shape sv_shape_of(const uint64_t *sizes, uint64_t axes);

/* Whether it has at most SV_MAX_AXES and, without its empty axes, under 2^60 bytes. */
bool sv_shape_valid(const struct sv_shape *shape, size_t element_bytes);

/* A caller's shape, which must be valid for that dtype. Returns SV_OK or SV_EINVAL. */
int sv_shape_read(enum sv_dtype dtype, int axes, const uint64_t *sizes, struct sv_shape *shape);

uint64_t sv_shape_elements(const struct sv_shape *shape);

/* Such as "(10, 4)". Returns text. */
const char *sv_shape_format(const struct sv_shape *shape, char text[SV_SHAPE_TEXT_BYTES]);

/* The distance between neighbours along each axis, when an element takes unit. */
void sv_shape_strides(const struct sv_shape *shape, uint64_t unit, uint64_t *strides);

/* The number of the element at these coordinates. */
uint64_t sv_shape_index(const struct sv_shape *shape, const uint64_t *coordinates);

/* Returns how many elements both have. Unless that is 0, common is their box. */
uint64_t sv_box_intersect(const struct sv_box *a, const struct sv_box *b, uint64_t axes,
                          struct sv_box *common);

/* Whether the box is not empty and lies within the shape. */
bool sv_box_within(const struct sv_box *box, const struct sv_shape *shape);

/* A range of the shape as boxes, in order. Returns how many. */
int sv_range_boxes(const struct sv_shape *shape, struct sv_range range,
                   struct sv_box boxes[SV_MAX_RANGE_BOXES]);

#endif
