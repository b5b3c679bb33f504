/* Finding an item by its key, for what is looked up once for every post. uthash lets a chain grow
 * to ten items, and with thousands of tensors each one costs a cache miss.
 *
 * An item begins with its key, which is a whole number of uint64_t. The index only points to it.
 * A zeroed struct is an empty index. */
#ifndef SV_BASE_INDEX_H
#define SV_BASE_INDEX_H

#include <stddef.h>
#include <stdint.h>

struct sv_index {
    struct sv_index_slot *slots;
    size_t count, capacity;
};

/* NULL if no item has that key. */
void *sv_index_find(const struct sv_index *index, const void *key, size_t key_bytes);

int sv_index_add(struct sv_index *index, void *item, size_t key_bytes);

/* The item must be there. */
void sv_index_remove(struct sv_index *index, const void *item, size_t key_bytes);

void sv_index_free(struct sv_index *index);

#endif
