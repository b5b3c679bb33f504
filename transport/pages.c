/* Mapping shared memory, and getting its pages in bulk. */
#include "transport/pages.h"

#include <sys/mman.h>
#include <unistd.h>

/* Linux has had these since 5.14 and 6.1, and refuses them before. C libraries came later. */
#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23
#endif
#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

/* The kernel aligns a mapping for huge pages only if it gives them by default. */
void *sv_pages_map(int memfd, uint64_t bytes)
{
    bytes = sv_round_up(bytes, (uint64_t)getpagesize());
    uint64_t room_bytes = bytes + SV_HUGE_PAGE_BYTES;
    char *room = mmap(NULL, room_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (room == MAP_FAILED)
        return NULL;
    size_t before = -(uintptr_t)room % SV_HUGE_PAGE_BYTES;
    char *base =
        mmap(room + before, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, memfd, 0);
    if (base == MAP_FAILED) {
        munmap(room, room_bytes);
        return NULL;
    }
    if (before > 0)
        munmap(room, before);
    munmap(base + bytes, SV_HUGE_PAGE_BYTES - before);
    madvise(base, bytes, MADV_HUGEPAGE);
    return base;
}

void *sv_pages_create(const char *name, uint64_t bytes, int *memfd_p)
{
    int memfd = memfd_create(name, MFD_CLOEXEC);
    if (memfd < 0)
        return NULL;
    void *base = ftruncate(memfd, (off_t)bytes) == 0 ? sv_pages_map(memfd, bytes) : NULL;
    if (base != NULL)
        *memfd_p = memfd;
    else
        close(memfd);
    return base;
}

/* Most hosts give shared memory no huge page at a fault, but make one on request from a range that
 * has a page already. */
static void populate(char *range, size_t page_bytes)
{
    if (madvise(range, page_bytes, MADV_POPULATE_WRITE) == 0 &&
        madvise(range, SV_HUGE_PAGE_BYTES, MADV_COLLAPSE) != 0)
        (void)madvise(range, SV_HUGE_PAGE_BYTES, MADV_POPULATE_WRITE);
}

void sv_pages_prepare(void *data, uint64_t bytes)
{
    size_t page_bytes = (size_t)getpagesize();
    char *range = (char *)data - (uintptr_t)data % SV_HUGE_PAGE_BYTES;
    for (; range < (char *)data + bytes; range += SV_HUGE_PAGE_BYTES) {
        unsigned char in_use = 0; /* slabs fill from the front, so the last page tells */
        if (mincore(range + SV_HUGE_PAGE_BYTES - page_bytes, page_bytes, &in_use) == 0 &&
            !(in_use & 1))
            populate(range, page_bytes);
    }
}
