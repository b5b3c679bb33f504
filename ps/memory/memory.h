/* A member's view of the program's buffers: those from sv_alloc, those that are registered, and the
 * region that any buffer lies in. */
#ifndef SV_PS_MEMORY_MEMORY_H
#define SV_PS_MEMORY_MEMORY_H

#include <shardvan/memory.h>

#include "transport/transport.h"

struct sv_buffers;

/* A buffer of the caller's, within a region. */
struct sv_span {
    char *data;
    struct sv_region *region;
    uint64_t offset;
    uint64_t bytes;
    enum sv_dtype dtype;
    struct sv_user_buffer *buffer; /* from sv_alloc or sv_register; NULL if it lies in neither */
    bool borrows_region;           /* which is the library's own, so that closing leaves it */
};

/* The transport frees the memory itself. Closing ignores NULL. */
int sv_buffers_open(struct sv_runtime *runtime, struct sv_transport *transport, struct sv_gpu *gpu,
                    struct sv_buffers **buffers_p);
void sv_buffers_close(struct sv_buffers *buffers);

/* As sv_alloc, sv_free, sv_register and sv_unregister. They take the lock. */
int sv_buffers_alloc(struct sv_buffers *buffers, enum sv_memory memory, uint64_t bytes,
                     void **data_p);
int sv_buffers_free(struct sv_buffers *buffers, void *data);
int sv_buffers_register(struct sv_buffers *buffers, enum sv_memory memory, void *data,
                        uint64_t bytes);
int sv_buffers_unregister(struct sv_buffers *buffers, void *data);

/* Whether a buffer, called `which`, lies in the kind of memory that its `owner` says. */
int sv_memory_check(struct sv_gpu *gpu, const char *owner, const char *which, const void *data,
                    uint64_t bytes, bool on_gpu);

/* The rest need the lock, and a span that has its data and bytes. */

/* Fill in the user buffer that it lies in and that one's region, if there is any. */
int sv_span_find(struct sv_buffers *buffers, struct sv_span *span);

/* Give it a region, its user buffer's or a new one, and keep sv_free off it until it is closed. */
int sv_span_open(struct sv_buffers *buffers, struct sv_span *span, bool on_gpu, bool read_only);
void sv_span_close(struct sv_buffers *buffers, struct sv_span *span);

/* The buffer's count of users, which keeps sv_free off it while it is above 0. NULL gives NULL. */
uint64_t *sv_user_buffer_users(struct sv_user_buffer *buffer);
/* Raise that count for the buffer that these addresses begin in, and return it; or NULL. */
uint64_t *sv_buffers_use(struct sv_buffers *buffers, uintptr_t start, uintptr_t end);
bool sv_user_buffer_is_registered(const struct sv_user_buffer *buffer);

/* Keep a stopped peer that has the span mapped away from the caller's memory: detach its pages, and
 * never reuse its allocation. Returns false if the peer still reaches it, as it does GPU memory. */
bool sv_span_take_back(const struct sv_span *span);

/* For a span that a peer has just written under a direct key: fails if that write may be lost. */
int sv_span_check_attached(const struct sv_span *span);

#endif
