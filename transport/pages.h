/* Shared memory in huge pages. Faults on it, one for every 4 KiB, take several times as long as
 * filling it, and a pass over small pages is a tenth slower. */
#ifndef SV_TRANSPORT_PAGES_H
#define SV_TRANSPORT_PAGES_H

#include "src/base/util.h"

#define SV_HUGE_PAGE_BYTES (2 * SV_MIB)
#define SV_FEW_PAGES_BYTES SV_MIB /* less is not worth preparing */

/* Map whole pages from the start of a file, at an address that suits huge ones. Returns NULL, with
 * errno set, if that fails. */
void *sv_pages_map(int memfd, uint64_t bytes);

/* The same for a new file of zeros with this name. It sets *memfd_p only if it succeeds. */
void *sv_pages_create(const char *name, uint64_t bytes, int *memfd_p);

/* Get the pages of bytes that are about to be written. Their mapping ends at a whole huge page, as
 * a slab does. It is a hint, changes no contents, and needs no lock. */
void sv_pages_prepare(void *data, uint64_t bytes);

#endif
