/* The contexts that workers have declared, until they are deleted.
 *
 * Deleting a context fails what waits on it, and no request reaches it afterwards. It is freed once
 * the moves and kernels of its rounds have ended. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"
#include "src/base/dtype.h"

/* The contexts of one claim: a tensor and the parts of its state, or a group and its pairs. */
struct sv_family {
    uint64_t claim;
    struct sv_context *contexts;
};

struct sv_context *sv_context_find(struct sv_server *server, uint64_t id)
{
    return sv_index_find(&server->contexts_by_id, &id, sizeof(id));
}

static bool optimizer_valid(struct sv_server *server, const struct sv_declare_record *record)
{
    if (!sv_rule_valid(&record->rule) || sv_dtype_size(record->dtype) == 0)
        return false;
    if (record->rule.kind != 0)
        return record->owner == 0 && record->keep > 0 &&
               sv_dtype_accumulator(record->dtype) == SV_FLOAT32;
    if (record->owner == 0)
        return true;
    const struct sv_context *owner = sv_context_find(server, record->owner);
    return owner != NULL && sv_claim_of(owner->id) == sv_claim_of(record->context) &&
           record->part >= SV_PART_MASTER && record->part < SV_PART_COUNT &&
           sv_context_has_part(owner, (int)record->part) && record->keep == 0 &&
           record->dtype == SV_FLOAT32 &&
           record->shard_bytes == owner->shard_bytes / sv_dtype_size(owner->dtype) * sizeof(float);
}

static bool declaration_valid(struct sv_server *server, const struct sv_declare_record *record,
                              size_t bytes)
{
    bool is_pair = record->context & SV_PAIR_BIT;
    if (is_pair != (record->group != 0) || (is_pair && record->set != record->context) ||
        record->world >= SV_MAX_WORLDS || record->shard_bytes > UINT64_MAX / sizeof(float) ||
        !optimizer_valid(server, record) ||
        bytes != sizeof(*record) + record->writer_count * sizeof(int32_t) + record->name_bytes)
        return false;
    for (uint32_t i = 0; i < record->writer_count; i++)
        if (record->writers[i] <= (i > 0 ? record->writers[i - 1] : -1) ||
            record->writers[i] >= SV_MAX_RANKS)
            return false;
    if (record->set == record->context)
        return true;
    const struct sv_context *set = sv_context_find(server, record->set);
    return set != NULL && set->family != NULL && set->set == set &&
           sv_claim_of(set->id) != sv_claim_of(record->context) &&
           record->writer_count == (set->writers != NULL ? (uint32_t)set->writer_count : 0);
}

static struct sv_lane *lane_of(struct sv_server *server, uint64_t id)
{
    struct sv_lane *lane;
    HASH_FIND(hh, server->lanes, &id, sizeof(id), lane);
    if (lane != NULL || (lane = calloc(1, sizeof(*lane))) == NULL)
        return lane;
    lane->id = id;
    HASH_ADD(hh, server->lanes, id, sizeof(id), lane);
    if (lane->hh.tbl != NULL)
        return lane;
    free(lane);
    return NULL;
}

static void lane_put(struct sv_server *server, struct sv_lane *lane)
{
    if (--lane->contexts > 0 || server->lanes == NULL)
        return;
    if (lane->active)
        DL_DELETE(server->active, lane);
    HASH_DEL(server->lanes, lane);
    free(lane);
}

/* NULL if memory is short. */
static struct sv_family *family_of(struct sv_server *server, uint64_t claim)
{
    struct sv_family *family = sv_index_find(&server->families, &claim, sizeof(claim));
    if (family != NULL || (family = calloc(1, sizeof(*family))) == NULL)
        return family;
    family->claim = claim;
    if (sv_index_add(&server->families, family, sizeof(claim)) == SV_OK)
        return family;
    free(family);
    return NULL;
}

static void family_free(struct sv_server *server, struct sv_family *family)
{
    sv_index_remove(&server->families, family, sizeof(family->claim));
    free(family);
}

/* Takes the context over. */
static int add(struct sv_server *server, struct sv_context *context, uint64_t claim)
{
    struct sv_family *family = context->family = family_of(server, claim);
    if (family == NULL ||
        sv_index_add(&server->contexts_by_id, context, sizeof(context->id)) != SV_OK) {
        if (family != NULL && family->contexts == NULL)
            family_free(server, family);
        free(context);
        return sv_fail_memory();
    }
    DL_APPEND2(server->contexts, context, prev_of_all, next_of_all);
    DL_PREPEND2(family->contexts, context, prev_kin, next_kin);
    context->lane->contexts++;
    if (context->owner != NULL)
        context->owner->dependents++;
    if (context->set != context) {
        context->set->dependents++;
        DL_APPEND2(context->set->tensors, context, prev_in_set, next_in_set);
    }
    return SV_OK;
}

int sv_context_declare(struct sv_server *server, const void *data, size_t bytes)
{
    const struct sv_declare_record *record = data;
    struct sv_id_set *deleted = &server->member.deleted;
    if (bytes < sizeof(*record))
        return sv_record_refuse(SV_RECORD_DECLARE, bytes);
    uint64_t claim = record->group != 0 ? record->group : sv_claim_of(record->context);
    if (sv_id_set_has(deleted, claim) || sv_id_set_has(deleted, sv_claim_of(record->set)))
        return sv_id_set_add(deleted, claim);
    if (!declaration_valid(server, record, bytes))
        return sv_record_refuse(SV_RECORD_DECLARE, bytes);
    if (sv_context_find(server, record->context) != NULL)
        return SV_OK; /* the scheduler has seen to it that workers agree */
    struct sv_lane *lane = lane_of(server, record->lane);
    struct sv_context *context =
        lane != NULL ? malloc(sizeof(*context) + bytes - sizeof(*record) + 1) : NULL;
    if (context == NULL)
        return sv_fail_memory();
    int32_t *tail = memcpy(context + 1, record->writers, bytes - sizeof(*record));
    bool all_write = record->writer_count == 0;
    *context = (struct sv_context){
        .id = record->context,
        .shard_bytes = record->shard_bytes,
        .lease_ms = record->lease_ms,
        .keep = record->keep,
        .dtype = record->dtype,
        .rule = record->rule,
        .owner = record->owner != 0 ? sv_context_find(server, record->owner) : NULL,
        .part = (int)record->part,
        .name = (char *)(tail + record->writer_count),
        .world = (int)record->world,
        .writer_count = all_write ? server->member.workers : (int)record->writer_count,
        .writers = all_write ? NULL : tail,
        .lane = lane,
        .set = record->set == record->context ? context : sv_context_find(server, record->set),
    };
    context->name[record->name_bytes] = '\0';
    return add(server, context, claim);
}

bool sv_context_is_deleted(struct sv_server *server, uint64_t id)
{
    if (server->member.deleted.count == 0 || !(id & SV_PAIR_BIT))
        return sv_id_set_has(&server->member.deleted, sv_claim_of(id));
    const struct sv_context *pair = sv_context_find(server, id);
    return pair == NULL || pair->family == NULL;
}

int sv_context_slot(const struct sv_context *context, sv_peer_id peer)
{
    int32_t rank = sv_peer_rank(peer);
    if (sv_peer_world(peer) != context->world)
        return -1;
    if (context->writers == NULL)
        return rank < context->writer_count ? rank : -1;
    const int32_t *found = bsearch(&rank, context->writers, (size_t)context->writer_count,
                                   sizeof(int32_t), sv_compare_ranks);
    return found != NULL ? (int)(found - context->writers) : -1;
}

sv_peer_id sv_context_writer(const struct sv_context *context, int slot)
{
    return sv_world_worker(context->world,
                           context->writers != NULL ? context->writers[slot] : slot);
}

static void delete_context(struct sv_server *server, struct sv_context *context)
{
    DL_DELETE2(context->family->contexts, context, prev_kin, next_kin);
    context->family = NULL;
    if (context->set != context)
        DL_DELETE2(context->set->tensors, context, prev_in_set, next_in_set);
    DL_APPEND2(server->deleted, context, prev_kin, next_kin);
    sv_block_rounds_end(server, context);
    while (context->pins != NULL) {
        sv_fail_deleted(context->pins->client->peer);
        sv_pin_close(server, context->pins);
    }
}

void sv_contexts_delete(struct sv_server *server, uint64_t claim)
{
    /* Without memory for this, a late request is refused as malformed. */
    (void)sv_id_set_add(&server->member.deleted, claim);
    struct sv_family *family = sv_index_find(&server->families, &claim, sizeof(claim));
    if (family == NULL)
        return;
    sv_index_remove(&server->families, family, sizeof(claim));
    struct sv_context *context, *next;
    DL_FOREACH_SAFE2(family->contexts, context, next, next_kin)
        delete_context(server, context);
    free(family);
    struct sv_context *set = sv_context_find(server, claim);
    while (set != NULL && set->tensors != NULL)
        sv_contexts_delete(server, set->tensors->family->claim);
}

static void context_free(struct sv_server *server, struct sv_context *context)
{
    sv_index_remove(&server->contexts_by_id, context, sizeof(context->id));
    DL_DELETE2(server->contexts, context, prev_of_all, next_of_all);
    DL_DELETE2(server->deleted, context, prev_kin, next_kin);
    if (context->stirred)
        DL_DELETE(server->stirred, context);
    if (context->owner != NULL)
        context->owner->dependents--;
    if (context->set != context)
        context->set->dependents--;
    lane_put(server, context->lane);
    sv_allocation_discard(server->member.transport, context->spare);
    for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++) {
        sv_allocation_discard(server->member.transport, context->states[part].memory);
        sv_allocation_discard(server->member.transport, context->states[part].next);
    }
    sv_versions_free(context);
    free(context->forgone);
    free(context);
}

bool sv_contexts_reap(struct sv_server *server)
{
    /* A save or load that was cancelled may still be using them. */
    if (server->errands != NULL || server->staged != NULL)
        return false;
    bool worked = false;
    struct sv_context *context, *next;
    DL_FOREACH_SAFE2(server->deleted, context, next, next_kin) {
        if (context->rounds > 0)
            continue;
        sv_versions_remove(server, context);
        if (context->dependents == 0) {
            context_free(server, context);
            worked = true;
        }
    }
    return worked;
}

void sv_contexts_free(struct sv_server *server)
{
    sv_index_free(&server->contexts_by_id);
    struct sv_context *context, *next;
    DL_FOREACH_SAFE2(server->contexts, context, next, next_of_all) {
        struct sv_family *family = context->family;
        if (family != NULL)
            DL_DELETE2(family->contexts, context, prev_kin, next_kin);
        if (family != NULL && family->contexts == NULL)
            family_free(server, family);
        sv_versions_free(context);
        free(context->forgone);
        free(context);
    }
    sv_index_free(&server->families);
    struct sv_lane *lane = server->lanes, *next_lane;
    HASH_CLEAR(hh, server->lanes);
    for (; lane != NULL; lane = next_lane) {
        next_lane = lane->hh.next;
        free(lane);
    }
}
