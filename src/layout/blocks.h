/* How a tensor is cut for the servers: a formula, so that every worker finds the same.
 *
 * A block is a range of elements, and the unit in which rounds run. Blocks go to `spread` servers
 * in turn, so that a worker that posts them in order keeps all of those busy. */
#ifndef SV_LAYOUT_BLOCKS_H
#define SV_LAYOUT_BLOCKS_H

#include "src/base/util.h"
#include "src/layout/box.h"

#define SV_MIN_BLOCK_BYTES (64 * SV_KIB) /* for less, another server costs more than it saves */
#define SV_MAX_BLOCK_BYTES (16 * SV_MIB) /* about; the grain of a host's NCCL pipeline */

struct sv_blocks {
    uint64_t elements;
    uint64_t unit;  /* blocks begin at multiples of this: whole rows where those are short */
    uint64_t count; /* a multiple of spread. Even an empty tensor has one block */
    uint32_t spread;
};

struct sv_blocks sv_blocks_cut(const struct sv_shape *shape, size_t element_bytes, int servers);

struct sv_range sv_blocks_range(const struct sv_blocks *blocks, uint64_t index);

/* The elements that a server sets aside for its blocks, and where among them a block begins. */
uint64_t sv_blocks_shard_elements(const struct sv_blocks *blocks);
uint64_t sv_blocks_place(const struct sv_blocks *blocks, uint64_t index);

#endif
