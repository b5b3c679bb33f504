/* Lists of distinct ranks, with look-up by rank. */
#include <sodium.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "src/layout/kinds.h"

uint64_t sv_hash_bytes(uint64_t hash, const void *data, size_t bytes)
{
    unsigned char key[crypto_shorthash_KEYBYTES] = { 0 };
    memcpy(key, &hash, sizeof(hash));
    crypto_shorthash((unsigned char *)&hash, data, bytes, key);
    return hash;
}

uint64_t sv_hash_value(uint64_t hash, uint64_t value)
{
    return sv_hash_bytes(hash, &value, sizeof(value));
}

static const int *find_rising(const struct sv_roster *roster, int rank)
{
    return bsearch(&rank, roster->rising, (size_t)roster->count, sizeof(int), sv_compare_ranks);
}

static int index_places(const char *what, struct sv_roster *roster)
{
    qsort(roster->rising, (size_t)roster->count, sizeof(int), sv_compare_ranks);
    memset(roster->places, -1, (size_t)roster->count * sizeof(int));
    for (int i = 0; i < roster->count; i++) {
        int *place = &roster->places[find_rising(roster, roster->listed[i]) - roster->rising];
        if (*place >= 0)
            return sv_fail(SV_EINVAL, "rank %d is in %s twice, at places %d and %d; list it once",
                           roster->listed[i], what, *place, i);
        *place = i;
    }
    return SV_OK;
}

int sv_roster_make(const char *what, const int *ranks, int count, struct sv_roster **roster_p)
{
    if (ranks == NULL)
        return sv_fail(SV_EINVAL, "the ranks of %s are NULL", what);
    if (count < 1 || count > SV_MAX_RANKS)
        return sv_fail(SV_EINVAL, "%s has %d ranks; it may have 1 to %d", what, count,
                       SV_MAX_RANKS);
    for (int i = 0; i < count; i++)
        if (ranks[i] < 0 || ranks[i] >= SV_MAX_RANKS)
            return sv_fail(SV_EINVAL, "%s lists rank %d; ranks go from 0 to %d", what, ranks[i],
                           SV_MAX_RANKS - 1);
    size_t bytes = (size_t)count * sizeof(int);
    struct sv_roster *roster = malloc(sizeof(*roster) + 3 * bytes);
    if (roster == NULL)
        return sv_fail_memory();
    atomic_init(&roster->references, 1);
    roster->hash = sv_hash_bytes(0, ranks, bytes);
    roster->count = count;
    roster->listed = memcpy(roster->storage, ranks, bytes);
    roster->rising = memcpy(roster->listed + count, ranks, bytes);
    roster->places = roster->rising + count;
    int status = index_places(what, roster);
    if (status == SV_OK)
        *roster_p = roster;
    else
        free(roster);
    return status;
}

void sv_roster_release(struct sv_roster *roster)
{
    if (roster != NULL && atomic_fetch_sub(&roster->references, 1) == 1)
        free(roster);
}

int sv_roster_find(const struct sv_roster *roster, int rank)
{
    const int *found = rank >= 0 ? find_rising(roster, rank) : NULL;
    return found != NULL ? roster->places[found - roster->rising] : -1;
}
