/* Taking shared memory only where there is room. The kernel grants a mapping of any size, and kills
 * a process once its pages are touched beyond what the host or a cgroup has. */
#ifndef SV_TRANSPORT_BUDGET_H
#define SV_TRANSPORT_BUDGET_H

#include "transport/van.h"

struct sv_budget {
    uint64_t promised; /* bytes that have been handed out, and have no pages yet */
    bool is_scratch;   /* may use part of the reserve, so that what is stored can still be served */
};

/* The bytes of a slab that have pages. */
uint64_t sv_budget_resident_bytes(const struct sv_region *slab);

/* Give SV_ENOMEM if there is no room for a new slab of these bytes. Else *ample_p is the largest
 * slab that would not come near a limit. */
int sv_budget_check(struct sv_budget budget, uint64_t bytes, uint64_t *ample_p);

/* Make sure that a slab's bytes between two whole huge pages can be written, or give SV_ENOMEM.
 * Near a limit they get their pages at once, so that other processes see them as used. */
int sv_budget_claim(struct sv_budget budget, const struct sv_region *slab, uint64_t from,
                    uint64_t to);

#endif
