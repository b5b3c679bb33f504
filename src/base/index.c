/* A hash table with linear probing, at most half full. */
#include "src/base/index.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

#define FIRST_CAPACITY 16
#define GOLDEN UINT64_C(0x9e3779b97f4a7c15) /* 2^64 over the golden ratio */

struct sv_index_slot {
    uint64_t hash;
    void *item; /* NULL in a free slot */
};

static uint64_t hash_of(const void *key, size_t key_bytes)
{
    const uint64_t *words = key;
    uint64_t hash = 0;
    for (size_t i = 0; i < key_bytes / sizeof(*words); i++)
        hash = (hash ^ hash >> 32 ^ words[i]) * GOLDEN;
    return hash;
}

/* By the high bits, which depend on all of the key's. */
static size_t home_of(const struct sv_index *index, uint64_t hash)
{
    return hash >> (64 - __builtin_ctzll(index->capacity));
}

static size_t after(const struct sv_index *index, size_t place)
{
    return (place + 1) & (index->capacity - 1);
}

static size_t distance(const struct sv_index *index, size_t from, size_t to)
{
    return (to - from) & (index->capacity - 1);
}

void *sv_index_find(const struct sv_index *index, const void *key, size_t key_bytes)
{
    if (index->count == 0)
        return NULL;
    uint64_t hash = hash_of(key, key_bytes);
    for (size_t place = home_of(index, hash);; place = after(index, place)) {
        const struct sv_index_slot *slot = &index->slots[place];
        if (slot->item == NULL || (slot->hash == hash && memcmp(slot->item, key, key_bytes) == 0))
            return slot->item;
    }
}

static void put(struct sv_index *index, struct sv_index_slot slot)
{
    size_t place = home_of(index, slot.hash);
    while (index->slots[place].item != NULL)
        place = after(index, place);
    index->slots[place] = slot;
    index->count++;
}

static int grow(struct sv_index *index)
{
    struct sv_index grown = { .capacity =
                                  index->capacity > 0 ? 2 * index->capacity : FIRST_CAPACITY };
    grown.slots = calloc(grown.capacity, sizeof(*grown.slots));
    if (grown.slots == NULL)
        return sv_fail_memory();
    for (size_t place = 0; place < index->capacity; place++)
        if (index->slots[place].item != NULL)
            put(&grown, index->slots[place]);
    free(index->slots);
    *index = grown;
    return SV_OK;
}

int sv_index_add(struct sv_index *index, void *item, size_t key_bytes)
{
    int status = 2 * index->count < index->capacity ? SV_OK : grow(index);
    if (status == SV_OK)
        put(index, (struct sv_index_slot){ hash_of(item, key_bytes), item });
    return status;
}

void sv_index_remove(struct sv_index *index, const void *item, size_t key_bytes)
{
    struct sv_index_slot *slots = index->slots;
    size_t hole = home_of(index, hash_of(item, key_bytes));
    while (slots[hole].item != item)
        hole = after(index, hole);
    /* A search stops at a free slot, so the items whose searches pass the hole move up. */
    for (size_t place = after(index, hole); slots[place].item != NULL;
         place = after(index, place)) {
        size_t home = home_of(index, slots[place].hash);
        if (distance(index, home, place) >= distance(index, hole, place)) {
            slots[hole] = slots[place];
            hole = place;
        }
    }
    slots[hole].item = NULL;
    index->count--;
}

void sv_index_free(struct sv_index *index)
{
    free(index->slots);
    *index = (struct sv_index){ 0 };
}
