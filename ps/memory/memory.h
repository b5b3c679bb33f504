/* A member's buffers: those from sv_alloc, registered ones, and finding the region that any buffer
 * lies in. */
#ifndef SV_PS_MEMORY_MEMORY_H
#define SV_PS_MEMORY_MEMORY_H

#include "ps/peer/member.h"

/* A buffer from sv_alloc, or one that is registered. */
struct sv_user_buffer {
    const char *start, *end;
    struct sv_allocation *block;
    uint64_t users;
    bool registered;
};

/* A buffer of the caller's, within a region. */
struct sv_span {
    char *data;
    struct sv_region *region;
    uint64_t offset;
    uint64_t bytes;
    enum sv_dtype dtype;
    struct sv_user_buffer *allocation; /* NULL if it is neither */
};

/* As sv_alloc and sv_free. They take the lock. */
int sv_member_alloc(struct sv_member *member, enum sv_memory memory, uint64_t bytes, void **data_p);
int sv_member_free(struct sv_member *member, void *data);
void sv_user_buffers_free(struct sv_member *member);

/* registration.c: as sv_register and sv_unregister. They take the lock. */
int sv_member_register(struct sv_member *member, enum sv_memory memory, void *data, uint64_t bytes);
int sv_member_unregister(struct sv_member *member, void *data);

/* Whether a buffer, called `which`, lies in the kind of memory that its `owner` says. */
int sv_memory_check(struct sv_gpu *gpu, const char *owner, const char *which, const void *data,
                    uint64_t bytes, bool on_gpu);

/* The rest need the lock, and a span that has its data and bytes. */

/* The member's tree. Adding refuses an overlap, and finding gives any that the range overlaps. */
int sv_user_buffer_add(struct sv_member *member, struct sv_user_buffer *allocation);
void sv_user_buffer_remove(struct sv_member *member, struct sv_user_buffer *allocation);
struct sv_user_buffer *sv_user_buffer_find(struct sv_member *member, const void *data,
                                           uint64_t bytes);

/* Whether a span within a registered buffer still has the pages that were registered. */
int sv_registration_check(struct sv_member *member, const struct sv_user_buffer *allocation,
                          const struct sv_span *span);

/* Fill in the allocation that it lies in and that one's region, if there is any. */
int sv_span_find(struct sv_member *member, struct sv_span *span);

/* Give it a region, its allocation's or a new one, and keep sv_free off it until it is closed. */
int sv_span_open(struct sv_member *member, struct sv_span *span, bool on_gpu, bool read_only);
void sv_span_close(struct sv_member *member, struct sv_span *span);

/* Keep a stopped peer that has the span mapped away from the caller's memory: detach its pages, and
 * never reuse its block. Returns false if the peer still reaches it, as it does GPU memory. */
bool sv_span_take_back(const struct sv_span *span);

/* For a span that a peer has just written under a direct key: fails if that write may be lost. */
int sv_span_check_attached(const struct sv_span *span);

#endif
