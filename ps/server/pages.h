/* Getting the pages of new host memory in bulk. Faults on shared memory, one for every 4 KiB, take
 * several times as long as filling it. */
#ifndef SV_PS_SERVER_PAGES_H
#define SV_PS_SERVER_PAGES_H

#include <stdint.h>

/* For bytes of a block of SV_HEAP_HOST that are about to be written. It is a hint, changes no
 * contents, and needs no lock. */
void sv_pages_prepare(void *data, uint64_t bytes);

#endif
