/* What the files of ps/memory share. */
#ifndef SV_PS_MEMORY_INTERNAL_H
#define SV_PS_MEMORY_INTERNAL_H

#include "ps/memory/memory.h"
#include "src/base/intervals.h"

struct sv_buffers {
    struct sv_runtime *runtime;
    struct sv_transport *transport;
    struct sv_gpu *gpu;
    struct sv_interval *by_address;
};

/* A buffer from sv_alloc, or one that is registered. */
struct sv_user_buffer {
    struct sv_interval range; /* first, so that freeing the set frees this */
    char *data;
    struct sv_region *region;
    struct sv_allocation *allocation; /* NULL if it is registered */
    uint64_t users;
};

/* Adding takes a buffer that has all but its range, and refuses an overlap. Finding gives the one
 * that holds an address, or NULL. */
int sv_user_buffer_add(struct sv_buffers *buffers, struct sv_user_buffer *buffer, uint64_t bytes);
struct sv_user_buffer *sv_user_buffer_find(struct sv_buffers *buffers, const void *data);
void sv_user_buffer_free(struct sv_buffers *buffers, struct sv_user_buffer *buffer);

/* Whether a span within a registered buffer still has the pages that were registered. */
int sv_registration_check(struct sv_gpu *gpu, const struct sv_user_buffer *buffer,
                          const struct sv_span *span);

#endif
