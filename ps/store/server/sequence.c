/* The sequences that workers have declared, until they are deleted.
 *
 * Deleting a sequence fails what waits on it, and no request reaches it afterwards. It is freed
 * once no round or snapshot uses it. */
#include "ps/store/server/internal.h"

struct sv_server_sequence *sv_sequences_find(const struct sv_store_server *server, uint64_t id)
{
    return sv_dict_find(&server->sequences, &id, sizeof(id));
}

static bool optimizer_valid(struct sv_store_server *server, const struct sv_declare_record *record)
{
    if (!sv_rule_valid(&record->rule) || sv_dtype_size(record->dtype) == 0)
        return false;
    if (record->rule.kind != 0)
        return record->owner == 0 && record->keep > 0 &&
               sv_dtype_accumulator(record->dtype) == SV_FLOAT32;
    if (record->owner == 0)
        return true;
    const struct sv_server_sequence *owner = sv_sequences_find(server, record->owner);
    return owner != NULL && sv_claim_of(owner->id) == sv_claim_of(record->sequence) &&
           record->part >= SV_PART_MASTER && record->part < SV_PART_COUNT &&
           sv_has_part(owner, (int)record->part) && record->keep == 0 &&
           record->dtype == SV_FLOAT32 &&
           record->shard_bytes == owner->shard_bytes / sv_dtype_size(owner->dtype) * sizeof(float);
}

static bool declaration_valid(struct sv_store_server *server,
                              const struct sv_declare_record *record, size_t bytes)
{
    bool is_pair = record->sequence & SV_PAIR_BIT;
    if (is_pair != (record->group != 0) || (is_pair && record->set != record->sequence) ||
        (record->inbox != 0 && !is_pair) || record->world >= SV_MAX_WORLDS ||
        record->shard_bytes > UINT64_MAX / sizeof(float) || !optimizer_valid(server, record) ||
        bytes != sizeof(*record) + record->writer_count * sizeof(int32_t) + record->name_bytes)
        return false;
    for (uint32_t i = 0; i < record->writer_count; i++)
        if (record->writers[i] <= (i > 0 ? record->writers[i - 1] : -1) ||
            record->writers[i] >= SV_MAX_RANKS)
            return false;
    if (record->set == record->sequence)
        return true;
    const struct sv_server_sequence *set = sv_sequences_find(server, record->set);
    return set != NULL && !set->is_deleted && set->set == set &&
           sv_claim_of(set->id) != sv_claim_of(record->sequence) &&
           record->writer_count == (set->writers != NULL ? (uint32_t)set->writer_count : 0);
}

/* Takes the sequence over. */
static int add(struct sv_server_sequence *sequence)
{
    struct sv_store_server *server = sequence->server;
    const uint64_t *claim = &sequence->claim;
    struct sv_server_sequence *first = sv_dict_find(&server->families, claim, sizeof(*claim));
    uint64_t inbox = sequence->declaration->inbox;
    int status = sv_dict_add(&server->sequences, sequence, &sequence->id, sizeof(sequence->id));
    if (status == SV_OK && inbox != 0)
        status = sv_inbox_join(sequence, inbox);
    if (status == SV_OK && first == NULL)
        status = sv_dict_add(&server->families, sequence, claim, sizeof(*claim));
    if (status != SV_OK) {
        sv_dict_remove(&server->sequences, &sequence->id, sizeof(sequence->id));
        sv_inbox_leave(sequence);
        free(sequence);
        return status;
    }
    DL_APPEND2(first, sequence, prev_kin, next_kin);
    sequence->lane->sequences++;
    if (sequence->owner != NULL)
        sequence->owner->dependents++;
    if (sequence->set != sequence) {
        sequence->set->dependents++;
        DL_APPEND2(sequence->set->tensors, sequence, prev_in_set, next_in_set);
    }
    return SV_OK;
}

int sv_sequences_declare(struct sv_store_server *server, const struct sv_record *given)
{
    const struct sv_declare_record *record = given->data;
    size_t bytes = given->bytes;
    uint64_t claim = record->group != 0 ? record->group : sv_claim_of(record->sequence);
    if (sv_member_knows_deleted(server->member, claim) ||
        sv_member_knows_deleted(server->member, sv_claim_of(record->set)))
        return sv_member_note_deleted(server->member, claim);
    if (!declaration_valid(server, record, bytes))
        return sv_record_refuse(SV_RECORD_DECLARE, bytes);
    if (sv_sequences_find(server, record->sequence) != NULL)
        return SV_OK; /* the scheduler has seen to it that workers agree */
    struct sv_lane *lane =
        sv_dict_obtain(&server->lanes, &record->lane, sizeof(lane->id), sizeof(*lane));
    struct sv_server_sequence *sequence =
        lane != NULL ? malloc(sizeof(*sequence) + bytes + 1) : NULL;
    if (sequence == NULL)
        return sv_fail_memory();
    struct sv_declare_record *kept = memcpy(sequence + 1, record, bytes);
    bool all_write = record->writer_count == 0;
    *sequence = (struct sv_server_sequence){
        .id = record->sequence,
        .shard_bytes = record->shard_bytes,
        .lease_ms = record->lease_ms,
        .keep = record->keep,
        .dtype = record->dtype,
        .rule = record->rule,
        .owner = record->owner != 0 ? sv_sequences_find(server, record->owner) : NULL,
        .part = (int)record->part,
        .name = (char *)(kept->writers + record->writer_count),
        .declaration = kept,
        .world = (int)record->world,
        .writer_count = all_write ? server->member->workers : (int)record->writer_count,
        .writers = all_write ? NULL : kept->writers,
        .lane = lane,
        .claim = claim,
        .server = server,
        .set = record->set == record->sequence ? sequence : sv_sequences_find(server, record->set),
    };
    sequence->name[record->name_bytes] = '\0';
    return add(sequence);
}

/* NOLINTNEXTLINE(misc-no-recursion): a part has a tensor, and that a set */
void sv_sequence_pass_on(struct sv_server_sequence *sequence, const struct sv_peer *executor)
{
    struct sv_server_sequence *earlier = sequence->owner != NULL ? sequence->owner : sequence->set;
    if (!sv_declaration_is_due(&sequence->declared, executor))
        return;
    if (earlier != sequence)
        sv_sequence_pass_on(earlier, executor);
    const struct sv_declare_record *record = sequence->declaration;
    sv_record_send(sv_peer_link(executor), SV_RECORD_DECLARE, record,
                   sizeof(*record) + record->writer_count * sizeof(int32_t) + record->name_bytes,
                   NULL);
}

int sv_writer_index(const struct sv_server_sequence *sequence, sv_peer_id peer)
{
    int32_t rank = sv_peer_rank(peer);
    if (sv_peer_world(peer) != sequence->world)
        return -1;
    if (sequence->writers == NULL)
        return rank < sequence->writer_count ? rank : -1;
    const int32_t *found = bsearch(&rank, sequence->writers, (size_t)sequence->writer_count,
                                   sizeof(int32_t), sv_compare_ranks);
    return found != NULL ? (int)(found - sequence->writers) : -1;
}

sv_peer_id sv_writer_peer(const struct sv_server_sequence *sequence, int writer)
{
    return sv_world_worker(sequence->world,
                           sequence->writers != NULL ? sequence->writers[writer] : writer);
}

void sv_sequences_delete(struct sv_store_server *server, uint64_t claim)
{
    /* Without memory for this, a late request is refused as malformed. */
    (void)sv_member_note_deleted(server->member, claim);
    server->has_deleted = true;
    struct sv_server_sequence *family = sv_dict_remove(&server->families, &claim, sizeof(claim));
    struct sv_server_sequence *sequence, *next;
    DL_FOREACH_SAFE2(family, sequence, next, next_kin) {
        /* In front, so that one reaping frees those that point to a sequence and then that one. */
        DL_PREPEND2(server->deleted, sequence, prev_kin, next_kin);
        sv_assert(!sequence->is_deleted);
        sv_debug(&server->member->settings.log, "\"%s\" is deleted", sequence->name);
        sequence->is_deleted = true;
        if (sequence->set != sequence)
            DL_DELETE2(sequence->set->tensors, sequence, prev_in_set, next_in_set);
        sv_block_rounds_end(sequence);
        sv_pins_end(sequence);
    }
    struct sv_server_sequence *set = sv_sequences_find(server, claim);
    while (set != NULL && set->tensors != NULL)
        sv_sequences_delete(server, set->tensors->claim);
}

/* Any memory of the transport's that it still has goes with the transport. */
static void sequence_free(void *item)
{
    struct sv_server_sequence *sequence = item;
    sv_assert(sequence->users == 0 && sequence->pins == NULL && sequence->parked == NULL);
    sv_versions_free(sequence);
    sv_inbox_leave(sequence);
    sv_dict_free(&sequence->declared, free);
    free(sequence->forgone);
    free(sequence);
}

static void remove_sequence(struct sv_server_sequence *sequence)
{
    struct sv_store_server *server = sequence->server;
    sv_dict_remove(&server->sequences, &sequence->id, sizeof(sequence->id));
    DL_DELETE2(server->deleted, sequence, prev_kin, next_kin);
    if (sequence->is_stirred)
        DL_DELETE2(server->stirred, sequence, prev_stirred, next_stirred);
    if (sequence->owner != NULL)
        sequence->owner->dependents--;
    if (sequence->set != sequence)
        sequence->set->dependents--;
    if (--sequence->lane->sequences == 0)
        free(sv_dict_remove(&server->lanes, &sequence->lane->id, sizeof(sequence->lane->id)));
    sv_allocation_discard(server->member->transport, sequence->spare);
    for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++) {
        sv_allocation_discard(server->member->transport, sequence->states[part].memory);
        sv_allocation_discard(server->member->transport, sequence->states[part].next);
    }
    sequence_free(sequence);
    if (sv_dict_count(&server->sequences) == 0)
        sv_runtime_note_idle_server(server->member->runtime);
}

bool sv_sequences_reap(struct sv_store_server *server)
{
    bool worked = false;
    struct sv_server_sequence *sequence, *next;
    DL_FOREACH_SAFE2(server->deleted, sequence, next, next_kin) {
        if (sequence->users > 0)
            continue;
        sv_versions_remove(sequence);
        if (sequence->dependents == 0) {
            remove_sequence(sequence);
            worked = true;
        }
    }
    return worked;
}

void sv_sequences_free(struct sv_store_server *server)
{
    sv_dict_free(&server->families, NULL);
    sv_dict_free(&server->sequences, sequence_free);
    sv_dict_free(&server->inboxes, NULL);
    sv_dict_free(&server->lanes, free);
    sv_dict_free(&server->peer_lanes, free);
}
