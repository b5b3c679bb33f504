/* The contexts that workers have declared. */
#include <stdlib.h>
#include <string.h>

#include "ps/server/server.h"
#include "src/base/dtype.h"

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
    return owner != NULL && record->part >= SV_PART_MASTER && record->part < SV_PART_COUNT &&
           sv_context_has_part(owner, (int)record->part) && record->keep == 0 &&
           record->dtype == SV_FLOAT32 &&
           record->shard_bytes == owner->shard_bytes / sv_dtype_size(owner->dtype) * sizeof(float);
}

static bool declaration_valid(struct sv_server *server, const struct sv_declare_record *record,
                              size_t bytes)
{
    if (bytes < sizeof(*record) || record->party >= SV_MAX_PARTIES ||
        record->shard_bytes > UINT64_MAX / sizeof(float) || !optimizer_valid(server, record) ||
        bytes != sizeof(*record) + record->writer_count * sizeof(int32_t) + record->name_bytes)
        return false;
    for (uint32_t i = 0; i < record->writer_count; i++)
        if (record->writers[i] <= (i > 0 ? record->writers[i - 1] : -1) ||
            record->writers[i] >= SV_MAX_RANKS)
            return false;
    if (record->set == record->context)
        return true;
    const struct sv_context *set = sv_context_find(server, record->set);
    return set != NULL &&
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

int sv_context_declare(struct sv_server *server, const void *data, size_t bytes)
{
    const struct sv_declare_record *record = data;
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
        .party = (int)record->party,
        .writer_count = all_write ? server->member.workers : (int)record->writer_count,
        .writers = all_write ? NULL : tail,
        .lane = lane,
        .set = record->set == record->context ? context : sv_context_find(server, record->set),
    };
    context->name[record->name_bytes] = '\0';
    int status = sv_index_add(&server->contexts_by_id, context, sizeof(context->id));
    if (status == SV_OK)
        LL_PREPEND2(server->contexts, context, next_of_all);
    else
        free(context);
    return status;
}

int sv_context_slot(const struct sv_context *context, sv_peer_id peer)
{
    int32_t rank = sv_peer_rank(peer);
    if (sv_peer_party(peer) != context->party)
        return -1;
    if (context->writers == NULL)
        return rank < context->writer_count ? rank : -1;
    const int32_t *found = bsearch(&rank, context->writers, (size_t)context->writer_count,
                                   sizeof(int32_t), sv_compare_ranks);
    return found != NULL ? (int)(found - context->writers) : -1;
}

sv_peer_id sv_context_writer(const struct sv_context *context, int slot)
{
    return sv_party_worker(context->party,
                           context->writers != NULL ? context->writers[slot] : slot);
}

void sv_contexts_free(struct sv_server *server)
{
    sv_index_free(&server->contexts_by_id);
    struct sv_context *context, *next;
    LL_FOREACH_SAFE2(server->contexts, context, next, next_of_all) {
        sv_versions_free(context);
        free(context->forgone);
        free(context);
    }
    struct sv_lane *lane = server->lanes, *next_lane;
    HASH_CLEAR(hh, server->lanes);
    for (; lane != NULL; lane = next_lane) {
        next_lane = lane->hh.next;
        free(lane);
    }
}
