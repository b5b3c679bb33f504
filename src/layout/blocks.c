/* The cut of a tensor into blocks. */
#include "src/layout/blocks.h"

enum {
    MIN_UNITS_PER_BLOCK = 32, /* so that blocks differ by about 3 % at most */
    LINE_BYTES = 64,
};

struct sv_blocks sv_blocks_cut(const struct sv_shape *shape, size_t element_bytes, int servers)
{
    uint64_t elements = sv_shape_elements(shape), bytes = elements * element_bytes;
    uint64_t spread = sv_max(sv_min(bytes / SV_MIN_BLOCK_BYTES, (uint64_t)servers), 1);
    uint64_t count = sv_round_up(sv_max(sv_div_up(bytes, SV_MAX_BLOCK_BYTES), 1), spread);
    uint64_t largest_unit = elements / count / MIN_UNITS_PER_BLOCK, unit = 1;
    for (uint64_t axis = shape->axes; axis-- > 0 && elements > 0;) {
        if (unit * shape->size[axis] > largest_unit)
            break;
        unit *= shape->size[axis];
    }
    /* Two servers should not write to one cache line of a worker's buffer. */
    while (unit * element_bytes % LINE_BYTES != 0 && 2 * unit <= largest_unit)
        unit *= 2;
    return (struct sv_blocks){
        .elements = elements, .unit = unit, .count = count, .spread = (uint32_t)spread
    };
}

static uint64_t first_of(const struct sv_blocks *blocks, uint64_t index)
{
    uint64_t units = sv_div_up(blocks->elements, blocks->unit);
    uint64_t before = index * (units / blocks->count) + sv_min(index, units % blocks->count);
    return sv_min(before * blocks->unit, blocks->elements);
}

struct sv_range sv_blocks_range(const struct sv_blocks *blocks, uint64_t index)
{
    uint64_t first = first_of(blocks, index);
    return (struct sv_range){ .first = first, .count = first_of(blocks, index + 1) - first };
}

uint64_t sv_blocks_place(const struct sv_blocks *blocks, uint64_t index)
{
    return index / blocks->spread * first_of(blocks, 1);
}

uint64_t sv_blocks_shard_elements(const struct sv_blocks *blocks)
{
    return sv_blocks_place(blocks, blocks->count);
}
