/* Replacing shared pages of a slab with private ones. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport/transport.h"

/* A private mapping of the same file shows the same bytes, and a write to it copies the page. So no
 * other thread's write is lost, as it could be between a copy and a swap. */
static bool make_private(struct sv_region *region, size_t first_page, size_t pages)
{
    size_t page_bytes = (size_t)getpagesize(), offset = first_page * page_bytes;
    if (mmap(region->base + offset, pages * page_bytes, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED, region->memfd, (off_t)offset) == MAP_FAILED)
        return false;
    for (size_t page = 0; page < pages; page++)
        __atomic_fetch_or((volatile char *)region->base + offset + page * page_bytes, 0,
                          __ATOMIC_RELAXED);
    memset(region->detached_pages + first_page, true, pages);
    return true;
}

bool sv_region_detach(struct sv_region *region, uint64_t offset, uint64_t bytes)
{
    size_t page_bytes = (size_t)getpagesize(), end = sv_div_up(offset + bytes, page_bytes);
    if (region->memfd >= 0 && region->detached_pages == NULL)
        region->detached_pages = calloc(sv_div_up(region->bytes, page_bytes), sizeof(bool));
    if (region->detached_pages == NULL)
        return false;
    /* Mapping a page that is private already would bring the file's bytes back. */
    for (size_t first = offset / page_bytes, pages; first < end; first += pages + 1) {
        const bool *done = memchr(region->detached_pages + first, true, end - first);
        pages = (done != NULL ? (size_t)(done - region->detached_pages) : end) - first;
        if (pages > 0 && !make_private(region, first, pages))
            return false;
    }
    return true;
}

bool sv_region_is_detached(const struct sv_region *region, uint64_t offset, uint64_t bytes)
{
    if (region == NULL || region->detached_pages == NULL || bytes == 0)
        return false;
    size_t page_bytes = (size_t)getpagesize(), first = offset / page_bytes;
    size_t end = sv_div_up(offset + bytes, page_bytes);
    return memchr(region->detached_pages + first, true, end - first) != NULL;
}
