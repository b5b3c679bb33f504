/* Who sends what to whom when a tensor is pushed in one layout and pulled in another: the
 * intersection of what the ranks give with what they take. Servers do the moving. */
#ifndef SV_LAYOUT_PLAN_H
#define SV_LAYOUT_PLAN_H

#include "src/layout/layout.h"

struct sv_layout_plan;

struct sv_layout_transfer {
    int from, to;
    struct sv_box box; /* from a partial layout, there is a transfer of it for each term */
    uint64_t elements;
};

typedef int sv_layout_transfer_visitor(void *context, const struct sv_layout_transfer *transfer);

/* Neither layout may be explicit, and both must outlive the plan. */
int sv_layout_plan_make(const struct sv_layout *from, const struct sv_layout *to,
                        const struct sv_shape *shape, struct sv_layout_plan **plan_p);
void sv_layout_plan_free(struct sv_layout_plan *plan);

/* Visit what a rank receives, until a visit fails. The terms of a box come in their order. */
int sv_layout_plan_visit(const struct sv_layout_plan *plan, int rank,
                         sv_layout_transfer_visitor *visit, void *context);

/* The elements that a rank pushes or pulls in a layout. */
int sv_layout_plan_elements(const struct sv_layout *layout, const struct sv_shape *shape, int rank,
                            enum sv_direction direction, uint64_t *elements_p);

#endif
