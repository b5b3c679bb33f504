/* Telling a sequence's servers of it, and sending each of them a request. */
#include <string.h>

#include "ps/store/client/internal.h"

void sv_sequence_declare(struct sv_sequence *sequence, int server)
{
    const struct sv_peer *peer = sv_member_server(sequence->store->member, server);
    uint64_t mark = sv_peer_generation(peer) + 1;
    if (sequence->declared[server] == mark)
        return;
    sequence->declared[server] = mark;
    sv_sequence_declare(sequence->owner != NULL ? sequence->owner : sequence->set, server);
    size_t writer_count = sequence->writers != NULL ? (size_t)sequence->writer_count : 0;
    size_t name_bytes = strlen(sequence->name);
    struct sv_declare_record *record =
        sv_link_record(sv_peer_link(peer), SV_RECORD_DECLARE,
                       sizeof(*record) + writer_count * sizeof(int32_t) + name_bytes);
    if (record == NULL)
        return;
    *record =
        (struct sv_declare_record){ .sequence = sequence->id,
                                    .set = sequence->set->id,
                                    .group = sequence->group,
                                    .lane = sequence->lane,
                                    .shard_bytes = sequence->shard_bytes,
                                    .lease_ms = sequence->lease_ms,
                                    .owner = sequence->owner != NULL ? sequence->owner->id : 0,
                                    .rule = sequence->rule,
                                    .part = (uint32_t)sequence->part,
                                    .dtype = sequence->dtype,
                                    .keep = sequence->keep,
                                    .world = (uint32_t)sequence->world,
                                    .name_bytes = (uint32_t)name_bytes,
                                    .writer_count = (uint32_t)writer_count };
    if (writer_count > 0)
        memcpy(record->writers, sequence->writers, writer_count * sizeof(int32_t));
    memcpy(record->writers + writer_count, sequence->name, name_bytes);
}

/* It goes on after a failure, since the other servers must hear that the round is abandoned. */
int sv_sequence_reach(struct sv_sequence *sequence, int first_server, uint32_t spread,
                      struct sv_operation *waiter)
{
    const struct sv_member *member = sequence->store->member;
    struct sv_peer *pending = NULL;
    int result = SV_OK;
    for (uint32_t i = 0; i < spread; i++) {
        int server = sv_server_after(member, first_server, i);
        int status = sv_peer_reach(sv_member_server(member, server));
        if (status == SV_EAGAIN && pending == NULL)
            pending = sv_member_server(member, server);
        if (status == SV_OK || status == SV_EAGAIN)
            sv_sequence_declare(sequence, server);
        else
            result = status;
    }
    if (result == SV_OK && pending != NULL && waiter != NULL)
        return sv_operation_await_link(waiter, pending);
    return result;
}

int sv_sequence_ask(struct sv_sequence *sequence, struct sv_operation *operation,
                    const struct sv_request_spec *request, struct sv_pins *pins)
{
    for (uint32_t i = 0; i < sequence->spread; i++) {
        struct sv_peer *server = sv_sequence_server(sequence, i);
        if (sv_peer_is_lost(server))
            continue;
        uint64_t *id_p = pins != NULL && i == 0 ? &pins->first_id : NULL;
        SV_TRY(sv_operation_request(operation, server, request, id_p));
        if (pins != NULL)
            pins->count++;
    }
    return SV_OK;
}
