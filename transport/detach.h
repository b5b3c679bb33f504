/* Taking host pages back from a peer that has them mapped and has stopped without dying, so that it
 * can neither write to the caller's buffer nor see what the caller puts there if it wakes.
 *
 * The pages get private copies at the same addresses. From then on no van reaches their slab, so
 * its bytes are staged like those of any other memory. What a peer writes under a key from before
 * is lost, so whoever awaits such a write asks sv_region_is_detached. Both calls need the lock. */
#ifndef SV_TRANSPORT_DETACH_H
#define SV_TRANSPORT_DETACH_H

#include "transport/van.h"

/* Detach the pages that the range touches. Other threads may write to them meanwhile.
 * Returns: whether that was done; never for GPU memory, or for any that is not a slab. */
bool sv_region_detach(struct sv_region *region, uint64_t offset, uint64_t bytes);

/* Whether any page of the range is detached. */
bool sv_region_is_detached(const struct sv_region *region, uint64_t offset, uint64_t bytes);

#endif
