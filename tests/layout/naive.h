/* Random layouts, with what each rank holds worked out element by element. The answers use
 * nothing of src/layout. */
#ifndef SV_TESTS_LAYOUT_NAIVE_H
#define SV_TESTS_LAYOUT_NAIVE_H

#include <shardvan/layout.h>
#include <stdbool.h>

#include "tests/support/suite.h"

#define NAIVE_MAX_RANKS 12
#define NAIVE_GAP UINT32_MAX

struct naive_shape {
    int axes;
    uint64_t size[SV_MAX_AXES], elements;
};

enum naive_kind {
    NAIVE_MESH,
    NAIVE_FLAT,
    NAIVE_OWNED,
    NAIVE_BOXES,
    NAIVE_NONE, /* a NULL layout */
};

/* A layout as one rank sees it. */
struct naive {
    enum naive_kind kind;
    struct sv_layout *layout;
    enum sv_op op;
    int terms;
    int order;          /* terms combine by this, rising */
    bool later_term;    /* it is not the first on the partial axes */
    bool overlapping;   /* copies of an element may be offered, of which one is taken */
    uint64_t length;    /* of the buffer */
    uint32_t *elements; /* the number of each in the tensor, or NAIVE_GAP */
    uint64_t held;      /* those that are no gap */
    uint64_t given;     /* how many of those it pushes: all or none */
};

static inline uint64_t random_below(uint64_t *state, uint64_t limit)
{
    return random_next(state) % limit;
}

/* Of up to about that many elements, and at least a quarter of them if that is over 1000. */
struct naive_shape naive_shape(uint64_t *state, uint64_t elements);

/* A seed gives every rank its view of the same layout. With an op other than SV_OP_COPY it may be
 * partial. Boxes for a push cover the tensor; others need not. */
struct naive naive_draw(uint64_t seed, const struct naive_shape *shape, int ranks, int rank,
                        enum sv_op op, bool for_push);
void naive_free(struct naive *naive);

/* Whether a pull gives it the op's identity. */
bool naive_takes_identity(const struct naive *naive);

#endif
