/* The dict: an array of entries, and a hash table of their positions with linear probing. The
 * table is at most half full, so a search seldom reads more than one cache line of it. */
#include "src/base/dict.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/log.h"

#define FIRST_CAPACITY 8
#define GOLDEN UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio */
#define REMOVED UINT32_MAX

struct sv_dict_entry {
    void *item; /* NULL once it is removed */
    const void *key;
    uint32_t key_bytes, hash;
    uint64_t serial; /* rises along the array, and survives the closing of gaps */
};

struct sv_dict_slot {
    uint32_t hash;
    uint32_t number; /* the entry's position plus 1; 0 ends a search, and REMOVED does not */
};

/* The high bits of a product, which depend on all of the key's. */
static uint32_t hash_of(const char *key, size_t bytes)
{
    uint64_t hash = 0, word;
    for (; bytes > sizeof(word); key += sizeof(word), bytes -= sizeof(word)) {
        memcpy(&word, key, sizeof(word));
        hash = (hash ^ word) * GOLDEN;
        hash ^= hash >> 32;
    }
    word = 0;
    if (bytes == sizeof(word))
        memcpy(&word, key, sizeof(word));
    else
        while (bytes > 0)
            word = word << 8 | (uint8_t)key[--bytes];
    return (uint32_t)((hash ^ word) * GOLDEN >> 32);
}

/* The slot that a search for the hash reaches after so many steps. */
static struct sv_dict_slot *probe(const struct sv_dict *dict, uint32_t hash, size_t steps)
{
    uint64_t slots = 2 * (uint64_t)dict->capacity;
    return &dict->slots[((hash * slots >> 32) + steps) & (slots - 1)];
}

static struct sv_dict_slot *search(const struct sv_dict *dict, const void *key, size_t key_bytes)
{
    if (dict->count == 0)
        return NULL;
    uint32_t hash = hash_of(key, key_bytes);
    struct sv_dict_slot *slot;
    for (size_t steps = 0; (slot = probe(dict, hash, steps))->number != 0; steps++) {
        if (slot->hash != hash || slot->number == REMOVED)
            continue;
        const struct sv_dict_entry *entry = &dict->entries[slot->number - 1];
        /* Most keys are one word, which the compiler compares without a call. */
        if (entry->key_bytes == key_bytes &&
            (key_bytes == sizeof(uint64_t) ? memcmp(entry->key, key, sizeof(uint64_t))
                                           : memcmp(entry->key, key, key_bytes)) == 0)
            return slot;
    }
    return NULL;
}

static void append(struct sv_dict *dict, struct sv_dict_entry entry)
{
    struct sv_dict_slot *slot = probe(dict, entry.hash, 0);
    for (size_t steps = 1; slot->number != 0 && slot->number != REMOVED; steps++)
        slot = probe(dict, entry.hash, steps);
    dict->entries[dict->used++] = entry;
    *slot = (struct sv_dict_slot){ entry.hash, dict->used };
}

/* Close the gaps. That happens in place if it frees half of the array, and else in a larger one. */
static int make_room(struct sv_dict *dict)
{
    struct sv_dict old = *dict;
    if (dict->count >= dict->capacity / 2) {
        uint32_t capacity = old.capacity > 0 ? 2 * old.capacity : FIRST_CAPACITY;
        size_t each_bytes = sizeof(*old.entries) + 2 * sizeof(*old.slots);
        struct sv_dict_entry *entries = capacity > 0 ? malloc(capacity * each_bytes) : NULL;
        if (entries == NULL)
            return sv_fail_memory();
        dict->entries = entries;
        dict->slots = (struct sv_dict_slot *)(entries + capacity);
        dict->capacity = capacity;
    }
    memset(dict->slots, 0, 2 * sizeof(*dict->slots) * dict->capacity);
    dict->used = 0;
    for (uint32_t i = 0; i < old.used; i++)
        if (old.entries[i].item != NULL)
            append(dict, old.entries[i]);
    if (old.entries != dict->entries)
        free(old.entries);
    return SV_OK;
}

int sv_dict_add(struct sv_dict *dict, void *item, const void *key, size_t key_bytes)
{
    sv_assert(item != NULL && key_bytes <= UINT32_MAX && search(dict, key, key_bytes) == NULL);
    if (dict->used == dict->capacity)
        SV_TRY(make_room(dict));
    append(dict, (struct sv_dict_entry){ item, key, (uint32_t)key_bytes, hash_of(key, key_bytes),
                                         ++dict->last_serial });
    dict->count++;
    return SV_OK;
}

void *sv_dict_find(const struct sv_dict *dict, const void *key, size_t key_bytes)
{
    const struct sv_dict_slot *slot = search(dict, key, key_bytes);
    return slot != NULL ? dict->entries[slot->number - 1].item : NULL;
}

void *sv_dict_obtain(struct sv_dict *dict, const void *key, size_t key_bytes, size_t item_bytes)
{
    void *item = sv_dict_find(dict, key, key_bytes);
    if (item != NULL)
        return item;
    item = calloc(1, item_bytes);
    if (item != NULL && sv_dict_add(dict, item, memcpy(item, key, key_bytes), key_bytes) == SV_OK)
        return item;
    free(item);
    (void)sv_fail_memory();
    return NULL;
}

void *sv_dict_remove(struct sv_dict *dict, const void *key, size_t key_bytes)
{
    struct sv_dict_slot *slot = search(dict, key, key_bytes);
    if (slot == NULL)
        return NULL;
    void *item = dict->entries[slot->number - 1].item;
    dict->entries[slot->number - 1].item = NULL;
    slot->number = REMOVED;
    dict->count--;
    return item;
}

size_t sv_dict_count(const struct sv_dict *dict)
{
    return dict->count;
}

void *sv_dict_next(const struct sv_dict *dict, uint64_t *cursor_p)
{
    uint32_t next = 0, end = dict->count > 0 ? dict->used : 0;
    for (uint32_t high = end; next < high;) {
        uint32_t middle = next + (high - next) / 2;
        if (dict->entries[middle].serial <= *cursor_p)
            next = middle + 1;
        else
            high = middle;
    }
    while (next < end && dict->entries[next].item == NULL)
        next++;
    if (next == end)
        return NULL;
    *cursor_p = dict->entries[next].serial;
    return dict->entries[next].item;
}

void sv_dict_free(struct sv_dict *dict, void (*free_item)(void *item))
{
    for (uint32_t i = 0; free_item != NULL && i < dict->used; i++)
        if (dict->entries[i].item != NULL)
            free_item(dict->entries[i].item);
    free(dict->entries);
    *dict = (struct sv_dict){ 0 };
}
