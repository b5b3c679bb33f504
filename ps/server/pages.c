/* Getting the pages of new host memory in bulk. */
#include "ps/server/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include "src/base/util.h"

#define HUGE_BYTES (2 * SV_MIB) /* slabs begin and end at multiples of it */

/* Linux has had these since 5.14 and 6.1, and refuses them before. C libraries came later. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* Most hosts give shared memory no huge page at a fault, but make one on request from a range that
 * has a page already. */
static void populate(char *range, size_t page_bytes)
{
    if (madvise(range, page_bytes, MADV_POPULATE_WRITE) == 0 &&
        madvise(range, HUGE_BYTES, MADV_COLLAPSE) != 0)
        (void)madvise(range, HUGE_BYTES, MADV_POPULATE_WRITE);
}

void sv_pages_prepare(void *data, uint64_t bytes)
{
    size_t page_bytes = (size_t)getpagesize();
    char *range = (char *)data - (uintptr_t)data % HUGE_BYTES;
    for (; range < (char *)data + bytes; range += HUGE_BYTES) {
        unsigned char in_use = 0; /* slabs fill from the front, so the last page tells */
        if (mincore(range + HUGE_BYTES - page_bytes, page_bytes, &in_use) == 0 && !(in_use & 1))
            populate(range, page_bytes);
    }
}
