/* Noticing that host memory has lost its pages.
 *
 * A NIC keeps the pages that it registered, whatever the process maps at their address afterwards.
 * userfaultfd reports each munmap, mmap over a range, mremap and madvise that discards pages, and
 * holds that call until the report has been read. One thread reads the reports for the whole
 * process, while anything is watched. No page fault is intercepted.
 * Threads: these calls may come from any thread. */
#ifndef SV_TRANSPORT_REMAP_H
#define SV_TRANSPORT_REMAP_H

#include <stdbool.h>
#include <stdint.h>

struct sv_remap_watch;

/* Watch the pages that the bytes lie in. Watches may overlap.
 * Returns: an error for the mapping of a file or a device, and where userfaultfd is forbidden. */
int sv_remap_watch(const void *data, uint64_t bytes, struct sv_remap_watch **watch_p);

/* NULL is ignored. */
void sv_remap_unwatch(struct sv_remap_watch *watch);

/* Whether any of its pages has been unmapped, moved or discarded. It costs one system call. */
bool sv_remap_seen(const struct sv_remap_watch *watch);

#endif
