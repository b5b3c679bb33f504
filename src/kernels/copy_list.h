/* Copies that a GPU stream learns of only when it gets to them. */
#ifndef SV_KERNELS_COPY_LIST_H
#define SV_KERNELS_COPY_LIST_H

#include <stdint.h>

/* Each side is GPU memory or pinned host memory, at any alignment. The copies of a list run in no
 * order, so none writes what another touches. */
struct sv_listed_copy {
    char *to;
    const char *from;
    uint64_t bytes;
};

/* This much of a list is read at once, whatever its count. */
#define SV_COPY_LIST_MIN_BYTES 256

struct sv_copy_list {
    uint64_t count;
    struct sv_listed_copy copies[];
};

#endif
