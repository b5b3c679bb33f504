/* A server's workers: their links, a new link after a broken one, and their leaving. */
#include <stdlib.h>

#include "ps/server/server.h"

/* Time for a worker to notice that its link has broken, and to make another. */
#define RESUME_MS (2 * (uint64_t)SV_VAN_GREETING_MS)

struct sv_client *sv_client_find(const struct sv_server *server, sv_peer_id peer)
{
    struct sv_client *client;
    HASH_FIND(hh, server->clients, &peer, sizeof(peer), client);
    return client;
}

/* NULL if the peer is no worker, or memory is short. */
static struct sv_client *client_of(struct sv_server *server, sv_peer_id peer)
{
    if (sv_peer_role(peer) != SV_ROLE_WORKER ||
        (sv_peer_party(peer) == 0 && sv_peer_rank(peer) >= server->member.workers))
        return NULL;
    struct sv_client *client = sv_client_find(server, peer);
    if (client != NULL || (client = calloc(1, sizeof(*client))) == NULL)
        return client;
    client->peer = peer;
    HASH_ADD(hh, server->clients, peer, sizeof(peer), client);
    if (client->hh.tbl != NULL)
        return client;
    free(client);
    return NULL;
}

void sv_client_answer(struct sv_client *client, uint64_t ticket, int status, uint64_t version)
{
    struct sv_answer_record record = { .ticket = ticket,
                                       .failed = status != SV_OK,
                                       .version = version };
    if (status == SV_OK)
        sv_link_send(client->link, SV_RECORD_ANSWER, &record, sizeof(record));
    else
        sv_fault_send(client->link, SV_RECORD_ANSWER, &record, sizeof(record));
}

/* The last error says how it went. */
static void leave(struct sv_server *server, struct sv_client *client)
{
    if (client->gone)
        return;
    client->gone = true;
    sv_error_keep(&client->why_gone);
    if (client->link == NULL)
        sv_hub_lose(&server->hub, client->peer);
    server->clients_gone++;
    server->own_clients_gone += sv_peer_party(client->peer) == 0;
    while (client->pins != NULL)
        sv_pin_close(server, client->pins);
    sv_errands_cancel(server, client, 0);
    sv_rounds_review(server);
    for (struct sv_context *context = server->contexts; context != NULL; context = context->hh.next)
        if (context->parked != NULL || context->pins != NULL)
            sv_context_stir(server, context);
    if (server->own_clients_gone == server->member.workers) {
        pthread_mutex_lock(&server->end_mutex);
        server->ended = true;
        pthread_cond_broadcast(&server->end_cond);
        pthread_mutex_unlock(&server->end_mutex);
    }
}

/* End what came over its link, with the last error. */
static void unlink_client(struct sv_server *server, struct sv_client *client)
{
    free(client->why_unlinked);
    client->why_unlinked = NULL;
    sv_error_keep(&client->why_unlinked);
    while (client->pins != NULL)
        sv_pin_close(server, client->pins);
    sv_errands_cancel(server, client, 0);
    struct sv_post *post, *next;
    HASH_ITER(hh, client->posts, post, next)
        sv_round_fail(post->round);
    client->link = NULL;
}

static int resume(struct sv_server *server, struct sv_client *client, struct sv_link *link,
                  const struct sv_note *note, size_t bytes)
{
    if (bytes < sizeof(*note) || note->ticket <= client->era || client->link == link)
        return sv_record_refuse(SV_RECORD_RESUME, bytes);
    sv_fault_raise(note, bytes, sizeof(*note));
    sv_error_set(SV_EPEERLOST, SV_PEER_FORMAT " %s", SV_PEER_ARGS(client->peer), sv_last_error());
    sv_error_blame(client->peer);
    if (client->link != NULL) { /* this end had not noticed */
        sv_link_close(client->link);
        sv_hub_lose(&server->hub, client->peer);
    }
    unlink_client(server, client);
    client->link = link;
    client->era = note->ticket;
    client->resume_by_ns = 0;
    sv_link_send(link, SV_RECORD_RESUMED, note, sizeof(*note));
    return SV_OK;
}

int sv_client_admit(struct sv_server *server, struct sv_link *link, uint32_t type, const void *data,
                    size_t bytes, struct sv_client **client_p)
{
    struct sv_client *client = *client_p = client_of(server, sv_link_peer(link));
    if (client == NULL || client->gone)
        return sv_fail(SV_EPROTO, "it is not, or no longer, a worker of this job");
    if (type == SV_RECORD_RESUME)
        return resume(server, client, link, data, bytes);
    if (client->link != link && (client->link != NULL || client->resume_by_ns != 0))
        return sv_fail(SV_EPROTO, "it has used another link before");
    client->link = link;
    return SV_OK;
}

void sv_client_lose_link(struct sv_server *server, struct sv_link *link)
{
    struct sv_client *client = client_of(server, sv_link_peer(link));
    if (client == NULL || client->gone || (client->link != NULL && client->link != link))
        return;
    /* Only the scheduler tells a dead worker from a broken link. */
    if (client->departed || server->orphaned || !sv_link_mendable(link)) {
        leave(server, client);
    } else if (client->resume_by_ns == 0) {
        unlink_client(server, client);
        client->resume_by_ns = sv_deadline_ns(RESUME_MS);
        server->review_at_ns = sv_min(server->review_at_ns, client->resume_by_ns);
    }
}

static void take_departure(struct sv_server *server, const struct sv_departure *departure)
{
    if (sv_peer_role(departure->peer) == SV_ROLE_SCHEDULER) {
        server->orphaned = true;
        server->orphaned_until_ns = sv_deadline_ns(server->member.settings.timeout_ms);
        server->review_at_ns = 0;
    }
    struct sv_client *client = client_of(server, departure->peer);
    if (client == NULL)
        return;
    client->departed = true;
    /* A worker ends its tasks before it says goodbye, so there is nothing more to hear. */
    if (client->link != NULL)
        sv_link_expire(client->link);
    else
        leave(server, client);
}

/* Without a scheduler, nothing tells of the end of a worker that has no link. */
static void give_up_on_unlinked(struct sv_server *server)
{
    server->orphaned_until_ns = SV_NEVER;
    for (int rank = 0; rank < server->member.workers; rank++) {
        sv_error_set(SV_EPEERLOST, "the scheduler is gone, and worker %d never came", rank);
        sv_error_blame(sv_peer(SV_ROLE_WORKER, rank));
        struct sv_client *client = client_of(server, sv_peer(SV_ROLE_WORKER, rank));
        if (client != NULL && client->link == NULL)
            leave(server, client);
    }
}

static void review_deadlines(struct sv_server *server)
{
    uint64_t now_ns = sv_now_ns(), next_ns = SV_NEVER;
    for (struct sv_client *client = server->clients; client != NULL; client = client->hh.next) {
        if (client->gone || client->resume_by_ns == 0)
            continue;
        if (now_ns < client->resume_by_ns && !server->orphaned) {
            next_ns = sv_min(next_ns, client->resume_by_ns);
            continue;
        }
        sv_error_raise(client->why_unlinked);
        leave(server, client);
    }
    if (now_ns >= server->orphaned_until_ns)
        give_up_on_unlinked(server);
    server->review_at_ns = sv_min(next_ns, server->orphaned_until_ns);
}

bool sv_clients_poll(struct sv_server *server)
{
    bool worked = false;
    for (struct sv_departure departure; sv_member_departure(&server->member, &departure);) {
        take_departure(server, &departure);
        worked = true;
    }
    if (server->review_at_ns != SV_NEVER && sv_now_ns() >= server->review_at_ns) {
        review_deadlines(server);
        worked = true;
    }
    sv_transport_wake_at(server->member.transport, server->review_at_ns);
    return worked;
}

void sv_clients_free(struct sv_server *server)
{
    struct sv_client *client = server->clients, *next;
    HASH_CLEAR(hh, server->clients);
    for (; client != NULL; client = next) {
        next = client->hh.next;
        free(client->why_unlinked);
        free(client->why_gone);
        free(client);
    }
}
