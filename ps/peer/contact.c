/* A worker's links to the servers, made on first use and once more after each that breaks. */
#include <stdlib.h>
#include <string.h>

#include "ps/node/worker.h"

static int connect_to(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    int status = sv_member_connect(&node->member, sv_peer(SV_ROLE_SERVER, server), &contact->link);
    if (status == SV_OK && !contact->connecting) {
        contact->connecting = true;
        node->connecting++;
    }
    return status;
}

static int connect_first(struct sv_node *node, int server)
{
    struct sv_note hello = { .round.number = node->member.incarnation };
    int status = connect_to(node, server);
    if (status == SV_OK)
        sv_link_send(node->contacts[server].link, SV_RECORD_HELLO, &hello, sizeof(hello));
    return status;
}

static void declare(struct sv_sequence *sequence, int server)
{
    uint64_t mark = sequence->node->contacts[server].generation + 1;
    if (sequence->declared[server] == mark)
        return;
    sequence->declared[server] = mark;
    declare(sequence->owner != NULL ? sequence->owner : sequence->set, server);
    size_t writer_count = sequence->writers != NULL ? (size_t)sequence->writer_count : 0;
    size_t name_bytes = strlen(sequence->name);
    struct sv_declare_record *record =
        sv_link_record(sequence->node->contacts[server].link, SV_RECORD_DECLARE,
                       sizeof(*record) + writer_count * sizeof(int32_t) + name_bytes);
    if (record == NULL)
        return;
    *record =
        (struct sv_declare_record){ .context = sequence->id,
                                    .set = sequence->set->id,
                                    .group = sequence->group_id,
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

static void tell_epoch(struct sv_node *node, int server)
{
    struct sv_note note = { .round.number = node->left_before };
    sv_node_why_cancelling(node);
    sv_fault_send(node->contacts[server].link, SV_RECORD_RECOVER, &note, sizeof(note));
}

static void resume(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    contact->resuming = true;
    struct sv_note note = { .request_id = contact->generation,
                            .round = { .number = node->member.incarnation,
                                       .block = node->epoch < node->left_before } };
    sv_fault_send(contact->link, SV_RECORD_RESUME, &note, sizeof(note));
    struct sv_sequence *set;
    DL_FOREACH(node->pushed, set) {
        declare(set, server);
        note = (struct sv_note){ .round = { set->id, set->rounds, set->last_whole } };
        sv_link_send(contact->link, SV_RECORD_FORGO, &note, sizeof(note));
    }
    if (node->epoch < node->left_before)
        tell_epoch(node, server);
}

void sv_contact_recover(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    if (contact->gone && !contact->departed && connect_to(node, server) == SV_OK) {
        contact->gone = false;
        contact->generation = ++node->generation;
        sv_fail_with(contact->why_lost);
        resume(node, server);
    } else if (sv_contact_reach(node, server) != SV_EPEERLOST && !contact->gone) {
        tell_epoch(node, server);
    }
}

static bool is_replaced(const struct sv_node *node, int server)
{
    return sv_member_peer_info(&node->member, sv_peer(SV_ROLE_SERVER, server))->incarnation >
           node->contacts[server].incarnation;
}

/* The link to the earlier incarnation is down, and its requests have ended. */
static void revive(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    sv_peer_id peer = sv_peer(SV_ROLE_SERVER, server);
    contact->incarnation = sv_member_peer_info(&node->member, peer)->incarnation;
    contact->generation = ++node->generation;
    contact->resuming = false;
    if (contact->departed)
        return;
    contact->gone = sv_member_van(&node->member, peer, &contact->van) != SV_OK ||
                    connect_first(node, server) != SV_OK;
    if (!contact->gone)
        sv_error_restarted(sv_error_last(), peer);
    sv_error_free(contact->why_lost);
    contact->why_lost = NULL;
    sv_error_keep(&contact->why_lost, sv_error_last());
}

void sv_contact_take_back(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    contact->departed = false;
    sv_error_init(sv_error_last(), SV_EPEERLOST, "server %d has been restarted", server);
    sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_SERVER, server));
    if (contact->gone || contact->link == NULL)
        revive(node, server);
    else
        sv_link_close(contact->link, sv_error_last()); /* which was expiring */
}

void sv_contact_lose(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    contact->gone |= contact->departed || is_replaced(node, server) || contact->resuming ||
                     contact->link == NULL || !sv_link_mendable(contact->link);
    if (!contact->resuming) { /* else the first loss says more */
        sv_error_free(contact->why_lost);
        contact->why_lost = NULL;
        sv_error_keep(&contact->why_lost, sv_error_last());
    }
    contact->generation = ++node->generation;
    sv_node_note_loss(node);
    sv_requests_lose(node, server);
    contact->gone = contact->gone || connect_to(node, server) != SV_OK;
    sv_fail_with(contact->why_lost);
    if (!contact->gone)
        resume(node, server);
    else if (is_replaced(node, server))
        revive(node, server);
}

int sv_contact_take_resumed(struct sv_node *node, struct sv_link *link, size_t bytes)
{
    sv_peer_id peer = sv_link_peer(link);
    if (sv_peer_role(peer) != SV_ROLE_SERVER || sv_peer_rank(peer) >= node->member.servers ||
        !node->contacts[sv_peer_rank(peer)].resuming)
        return sv_record_refuse(SV_RECORD_RESUMED, bytes);
    struct sv_contact *contact = &node->contacts[sv_peer_rank(peer)];
    contact->resuming = false;
    char path[SV_SETTING_BYTES];
    sv_link_describe(link, path, sizeof(path));
    sv_fail_with(contact->why_lost);
    sv_log(&node->member.settings.log, SV_LOG_WARN, "%s; linked to it again over %s",
           sv_last_error(), path);
    return SV_OK;
}

int sv_contact_reach(struct sv_node *node, int server)
{
    struct sv_contact *contact = &node->contacts[server];
    if (!contact->gone && contact->link == NULL && connect_first(node, server) != SV_OK)
        sv_contact_lose(node, server);
    if (contact->gone)
        return sv_fail_with(contact->why_lost);
    int status = sv_fail_with(sv_link_error(contact->link));
    return status == SV_OK && !sv_link_up(contact->link) ? SV_EAGAIN : status;
}

int sv_sequence_reach(struct sv_sequence *sequence, int first_server, uint32_t spread)
{
    int result = SV_OK;
    for (uint32_t step = 0; step < spread; step++) {
        int server = sv_server_after(sequence->node, first_server, step);
        int status = sv_contact_reach(sequence->node, server);
        if (status == SV_OK || status == SV_EAGAIN) {
            declare(sequence, server);
            result = result == SV_OK ? status : result;
        } else {
            result = status;
        }
    }
    return result;
}

bool sv_contacts_poll(struct sv_node *node)
{
    bool changed = false;
    for (int server = 0; server < node->member.servers && node->connecting > 0; server++) {
        struct sv_contact *contact = &node->contacts[server];
        if (contact->connecting && (contact->gone || sv_link_up(contact->link))) {
            contact->connecting = false;
            node->connecting--;
            changed = true;
        }
    }
    while (changed && node->unlinked != NULL)
        sv_flight_wake(node->unlinked);
    return changed;
}
