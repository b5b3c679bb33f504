/* Every layout reduces to a list of holdings for each rank. All sizes here count elements. */
#ifndef SV_LAYOUT_LAYOUT_H
#define SV_LAYOUT_LAYOUT_H

#include <shardvan/layout.h>

#include "src/layout/box.h"

#define SV_LAYOUT_TEXT_BYTES 96

/* What is known of a layout apart from any tensor or rank. */
struct sv_layout_facts {
    enum sv_op op;    /* SV_OP_COPY unless it is partial */
    uint32_t terms;   /* per element: 1 for a copy, 0 for one from every writer */
    const int *ranks; /* the workers that it names, rising; none for explicit boxes */
    int rank_count;
    bool is_explicit;   /* it describes only the caller's own boxes */
    uint64_t identity;  /* a hash of all that it says: equal layouts have equal holdings */
    uint64_t agreement; /* a hash of what the writers of a round must have in common */
    char text[SV_LAYOUT_TEXT_BYTES]; /* for messages, shortened if need be */
};

const struct sv_layout_facts *sv_layout_facts(const struct sv_layout *layout);

/* Part of a box of the tensor, and where it lies in a buffer: the element at coordinates c within
 * the box is at origin + sum(c[axis] * strides[axis]), in arithmetic that wraps. */
struct sv_holding {
    struct sv_box box;     /* not empty */
    struct sv_range range; /* not empty; of the box's elements, in its own row-major order */
    uint64_t origin, strides[SV_MAX_AXES];
    bool dense; /* the strides are row-major, so element i of the box is at origin + i */
};

enum sv_direction {
    SV_GIVES, /* in a push. Of replicas, only the first gives */
    SV_TAKES, /* in a pull */
};

struct sv_holdings {
    uint64_t buffer_elements; /* exactly; for explicit boxes, at least */
    int order;                /* a partial term's place in the reduction: the rank that holds the
                                 same term in the first replica */
    bool takes_identity;      /* no holdings; the buffer is to be filled with the op's identity */
    size_t count;             /* at most 1 unless the layout is explicit */
    struct sv_holding holdings[];
};

/* Checks the layout against the shape; an error shows both values. Free the result with free(). */
int sv_layout_holdings(const struct sv_layout *layout, const struct sv_shape *shape, int rank,
                       enum sv_direction direction, struct sv_holdings **holdings_p);

/* The part of holding->range whose elements lie in a range of the tensor. It may be empty. */
struct sv_range sv_holding_clip(const struct sv_holding *holding, const struct sv_shape *shape,
                                struct sv_range block);

/* A range of the holding's box, as boxes of the tensor. Returns how many. */
int sv_holding_boxes(const struct sv_holding *holding, uint64_t axes, struct sv_range range,
                     struct sv_box boxes[SV_MAX_RANGE_BOXES]);

/* Hashes are the same in every process. `hash` is a seed, or the hash of what comes before. */
uint64_t sv_hash_bytes(uint64_t hash, const void *data, size_t bytes);

#endif
