/* Counts of what this process's own code and the library ask of the system, made with the linker's
 * --wrap. The control thread is left out, because its heartbeats allocate. */
#ifndef SV_TESTS_CHANNEL_TALLY_H
#define SV_TESTS_CHANNEL_TALLY_H

#include <stdint.h>

struct tally {
    uint64_t allocations;   /* malloc and its kin */
    uint64_t mappings;      /* mmap and memfd_create */
    uint64_t registrations; /* with a NIC */
};

struct tally tally_now(void);

#endif
