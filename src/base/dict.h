/* A hash table that finds items by a key of any bytes, and lists them in the order of adding.
 *
 * It only points to an item and to its key, which usually lies inside the item and must not change
 * until it is removed. A struct that is a key must have no padding. A zeroed dict is empty.
 * Adding allocates only while the number of items is near its highest so far. */
#ifndef SV_BASE_DICT_H
#define SV_BASE_DICT_H

#include <stddef.h>
#include <stdint.h>

struct sv_dict {
    struct sv_dict_entry *entries; /* in the order of adding, with gaps where items were removed */
    struct sv_dict_slot *slots;    /* twice the capacity, by hash */
    uint32_t count, used, capacity;
    uint64_t last_serial;
};

/* No item may have that key yet, and the item is not NULL. Returns SV_OK or SV_ENOMEM. */
int sv_dict_add(struct sv_dict *dict, void *item, const void *key, size_t key_bytes);

/* Both return the item with that key, or NULL if there is none. */
void *sv_dict_find(const struct sv_dict *dict, const void *key, size_t key_bytes);
void *sv_dict_remove(struct sv_dict *dict, const void *key, size_t key_bytes);

/* For a dict of items from malloc that begin with their keys: the item with that key. If there is
 * none, one of item_bytes is added, and is zero after its key. NULL means SV_ENOMEM. */
void *sv_dict_obtain(struct sv_dict *dict, const void *key, size_t key_bytes, size_t item_bytes);

size_t sv_dict_count(const struct sv_dict *dict);

/* The oldest item after the cursor, which starts at 0, or NULL. Any items may be added and removed
 * between two calls. */
void *sv_dict_next(const struct sv_dict *dict, uint64_t *cursor_p);

/* A loop that sets the caller's variable to each item in turn, and to NULL after the last. */
#define SV_DICT_EACH(item, dict)                                                                   \
    for (uint64_t item##_cursor = 0; ((item) = sv_dict_next(dict, &item##_cursor)) != NULL;)

/* Leave it empty. free_item, unless it is NULL, gets each item first, and may remove it. */
void sv_dict_free(struct sv_dict *dict, void (*free_item)(void *item));

#endif
