/* The sequences of a group's pairs, and of other subsets of its members. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "ps/collective/internal.h"

struct pair {
    uint64_t key; /* its id; without SV_PAIR_BIT for a member's receives from itself */
    struct sv_sequence *sequence;
};

static void pair_free(void *pair)
{
    sv_sequence_free(((struct pair *)pair)->sequence);
    free(pair);
}

void sv_group_free_subsets(struct sv_group *group)
{
    sv_dict_free(&group->pairs, pair_free);
}

/* Subsets are told apart by a hash of what they are, which begins with the group's id. */
static int subset_add(struct sv_group *group, uint64_t key, uint64_t inbox, const char *name,
                      const int *ranks, int count, struct sv_sequence **sequence_p)
{
    struct pair *pair;
    SV_TRY(sv_calloc(&pair, 1));
    pair->key = key;
    if (sv_sequence_new(group->groups->store, name, ranks, count, &pair->sequence) != SV_OK ||
        sv_dict_add(&group->pairs, pair, &pair->key, sizeof(pair->key)) != SV_OK) {
        pair_free(pair);
        return sv_error_status();
    }
    sv_sequence_pair(pair->sequence, key | SV_PAIR_BIT, group->sequence, inbox);
    *sequence_p = pair->sequence;
    return SV_OK;
}

static bool subset_find(const struct sv_group *group, uint64_t key, struct sv_sequence **sequence_p)
{
    const struct pair *pair = sv_dict_find(&group->pairs, &key, sizeof(key));
    if (pair != NULL)
        *sequence_p = pair->sequence;
    return pair != NULL;
}

uint64_t sv_group_inbox(const struct sv_group *group, uint64_t to, uint64_t tag)
{
    uint64_t subject[] = { to, tag };
    return sv_hash_bytes(sv_sequence_id(group->sequence), subject, sizeof(subject)) | SV_PAIR_BIT;
}

int sv_group_pair(struct sv_group *group, struct sv_pair_key key, bool is_receive,
                  struct sv_sequence **sequence_p)
{
    uint64_t id = sv_hash_bytes(sv_sequence_id(group->sequence), &key, sizeof(key)) | SV_PAIR_BIT;
    if (is_receive && key.from == key.to)
        id &= ~SV_PAIR_BIT;
    if (subset_find(group, id, sequence_p))
        return SV_OK;
    int ends[] = { group->ranks[key.from], group->ranks[key.to] };
    char name[256];
    snprintf(name, sizeof(name),
             key.tag != 0 ? "%s, from %d to %d with tag %" PRIu64 : "%s, from %d to %d",
             group->name, ends[0], ends[1], key.tag);
    uint64_t inbox = key.whole != 0 ? 0 : sv_group_inbox(group, key.to, key.tag);
    return subset_add(group, id, inbox, name, ends, key.from != key.to ? 2 : 1, sequence_p);
}

int sv_group_subset(struct sv_group *group, const char *purpose, const int *ranks, int count,
                    struct sv_sequence **sequence_p)
{
    uint64_t id = sv_hash_bytes(sv_sequence_id(group->sequence), purpose, strlen(purpose));
    id = sv_hash_bytes(id, ranks, (size_t)count * sizeof(*ranks)) | SV_PAIR_BIT;
    if (subset_find(group, id, sequence_p))
        return SV_OK;
    char name[256];
    snprintf(name, sizeof(name), "%s, for %s", group->name, purpose);
    return subset_add(group, id, 0, name, ranks, count, sequence_p);
}
