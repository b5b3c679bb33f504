/* Taking shared memory only where the host and the cgroups have room. The kernel grants a mapping
 * of any size, and kills a process once its pages are touched beyond what they have. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/stat.h>

#include "src/base/cgroup.h"
#include "transport/internal.h"
#include "transport/pages.h"

/* A share of the limit is left for all that is no slab: malloc, sockets and page tables. */
#define RESERVE_SHARE 16
#define MIN_RESERVE_BYTES (8 * SV_MIB)
#define MAX_RESERVE_BYTES (256 * SV_MIB)
#define SCRATCH_RESERVE_SHARE 4
/* Other processes may be spending the same room, so only this share is taken without a new look. */
#define AMPLE_SHARE 16

static uint64_t spare_bytes(struct sv_budget budget, const struct sv_memory_room *room)
{
    uint64_t reserve =
        sv_min(sv_max(room->total / RESERVE_SHARE, MIN_RESERVE_BYTES), MAX_RESERVE_BYTES);
    if (budget.is_scratch)
        reserve /= SCRATCH_RESERVE_SHARE;
    return room->free - sv_min(reserve + budget.promised, room->free);
}

static uint64_t ample_bytes(struct sv_budget budget, const struct sv_memory_room *room)
{
    uint64_t share = spare_bytes(budget, room) / AMPLE_SHARE;
    return share - sv_min(budget.promised, share);
}

static int refuse(uint64_t bytes, const struct sv_memory_room *room, uint64_t spare)
{
    return sv_fail(SV_ENOMEM,
                   "%" PRIu64 " MiB are more than %s has to spare, which is %" PRIu64
                   " MiB; free some memory, or give the process more",
                   sv_round_up(bytes, SV_MIB) / SV_MIB, room->owner, spare / SV_MIB);
}

int sv_budget_check(struct sv_budget budget, uint64_t bytes, uint64_t *ample_p)
{
    struct sv_memory_room room = sv_memory_room("");
    uint64_t spare = spare_bytes(budget, &room);
    *ample_p = ample_bytes(budget, &room);
    return bytes <= spare ? SV_OK : refuse(bytes, &room, spare);
}

uint64_t sv_budget_resident_bytes(const struct sv_region *slab)
{
    struct stat status;
    return fstat(slab->memfd, &status) == 0
               ? sv_min((uint64_t)status.st_blocks * S_BLKSIZE, slab->bytes)
               : 0;
}

/* Preparing gives huge pages, but is only a hint. */
static int commit(const struct sv_region *slab, uint64_t offset, uint64_t bytes)
{
    sv_pages_prepare(slab->base + offset, bytes);
    while (fallocate(slab->memfd, 0, (off_t)offset, (off_t)bytes) != 0)
        if (errno != EINTR)
            return sv_fail(SV_ENOMEM, "the kernel refuses %" PRIu64 " bytes of memory", bytes);
    return SV_OK;
}

int sv_budget_claim(struct sv_budget budget, const struct sv_region *slab, uint64_t from,
                    uint64_t to)
{
    for (uint64_t at = from, step; at < to; at += step) {
        uint64_t needed = sv_min(to - at, slab->bytes - sv_budget_resident_bytes(slab));
        if (needed == 0)
            break;
        struct sv_memory_room room = sv_memory_room("");
        uint64_t spare = spare_bytes(budget, &room);
        if (at == from && needed <= ample_bytes(budget, &room))
            break;
        if (needed > spare)
            return refuse(to - from, &room, spare + (at - from));
        step = sv_min(to - at, sv_round_up(spare / AMPLE_SHARE + 1, SV_HUGE_PAGE_BYTES));
        SV_TRY(commit(slab, at, step));
    }
    return SV_OK;
}
