/* A server's workers: their links, a new link after a broken one, their leaving and return. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"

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
        (sv_peer_world(peer) == 0 && sv_peer_rank(peer) >= server->member.workers))
        return NULL;
    struct sv_client *client = sv_client_find(server, peer);
    if (client != NULL || (client = calloc(1, sizeof(*client))) == NULL)
        return client;
    client->peer = peer;
    if (sv_peer_world(peer) == 0)
        client->incarnation = sv_member_peer_info(&server->member, peer)->incarnation;
    HASH_ADD(hh, server->clients, peer, sizeof(peer), client);
    if (client->hh.tbl != NULL)
        return client;
    free(client);
    return NULL;
}

void sv_client_reply(struct sv_client *client, uint64_t request_id, uint64_t version,
                     const void *payload, size_t bytes)
{
    struct sv_answer_record *record =
        sv_link_record(client->link, SV_RECORD_ANSWER, sizeof(*record) + bytes);
    if (record != NULL)
        *record = (struct sv_answer_record){ .request_id = request_id, .version = version };
    if (record != NULL && bytes > 0)
        memcpy(record + 1, payload, bytes);
}

void sv_client_answer(struct sv_client *client, uint64_t request_id, int status, uint64_t version)
{
    struct sv_answer_record failure = { .request_id = request_id, .failed = true };
    if (status == SV_OK)
        sv_client_reply(client, request_id, version, NULL, 0);
    else
        sv_fault_send(client->link, SV_RECORD_ANSWER, &failure, sizeof(failure));
}

static void keep_anew(const struct sv_error **kept_p)
{
    sv_error_free(*kept_p);
    *kept_p = NULL;
    sv_error_keep(kept_p, sv_error_last());
}

/* The last error says how it went. */
static void leave(struct sv_server *server, struct sv_client *client)
{
    if (client->gone)
        return;
    client->gone = true;
    keep_anew(&client->why_gone);
    if (client->link == NULL)
        sv_hub_lose(&server->hub, client->peer);
    server->clients_gone++;
    while (client->pins != NULL)
        sv_pin_close(server, client->pins);
    sv_errands_cancel(server, client, 0);
    sv_block_rounds_review(server);
    struct sv_context *context;
    LL_FOREACH2(server->contexts, context, next_of_all)
        if (context->parked != NULL || context->pins != NULL)
            sv_context_stir(server, context);
    server->review_at_ns = 0;
}

/* End what came over its link, with the last error. */
static void unlink_client(struct sv_server *server, struct sv_client *client)
{
    keep_anew(&client->why_unlinked);
    while (client->pins != NULL)
        sv_pin_close(server, client->pins);
    sv_errands_cancel(server, client, 0);
    struct sv_post *post, *next;
    DL_FOREACH_SAFE(client->posts, post, next)
        sv_block_round_fail(post->round);
    client->link = NULL;
}

/* This end had not noticed that its link is of no more use. The last error says why. */
static void drop_link(struct sv_server *server, struct sv_client *client, bool is_replaced)
{
    if (client->link != NULL)
        sv_link_close(client->link, sv_error_last());
    if (client->link != NULL || is_replaced)
        sv_hub_lose(&server->hub, client->peer);
    unlink_client(server, client);
    client->resume_by_ns = 0;
}

static int resume(struct sv_server *server, struct sv_client *client, struct sv_link *link,
                  const struct sv_note *note, size_t bytes)
{
    if (note->request_id <= client->generation || client->link == link)
        return sv_record_refuse(SV_RECORD_RESUME, bytes);
    sv_fault_raise(note, bytes, sizeof(*note));
    sv_error_init(sv_error_last(), SV_EPEERLOST, SV_PEER_FORMAT " %s", SV_PEER_ARGS(client->peer),
                  sv_last_error());
    sv_error_blame(sv_error_last(), client->peer);
    drop_link(server, client, false);
    client->link = link;
    client->generation = note->request_id;
    sv_link_send(link, SV_RECORD_RESUMED, note, sizeof(*note));
    return SV_OK;
}

void sv_client_skip_to(struct sv_server *server, struct sv_client *client, uint64_t epoch)
{
    keep_anew(&client->why_later);
    client->first_epoch = sv_max(client->first_epoch, epoch);
    server->first_epoch = sv_max(server->first_epoch, epoch);
    server->review_rounds = true;
}

static void count_as_present(struct sv_server *server, struct sv_client *client)
{
    server->clients_gone -= client->gone;
    server->review_at_ns = 0;
    client->gone = client->departed = client->left_in_order = false;
}

/* The process itself may be here before the scheduler's word of it. */
static void take_back(struct sv_server *server, struct sv_client *client, uint64_t incarnation)
{
    if (incarnation <= client->incarnation)
        return;
    sv_error_restarted(sv_error_last(), client->peer);
    sv_client_skip_to(server, client, incarnation);
    drop_link(server, client, !client->gone);
    count_as_present(server, client);
    client->incarnation = incarnation;
    client->generation = 0;
}

int sv_client_admit(struct sv_server *server, struct sv_link *link, uint32_t type, const void *data,
                    size_t bytes, struct sv_client **client_p)
{
    struct sv_client *client = *client_p = client_of(server, sv_link_peer(link));
    bool begins = type == SV_RECORD_HELLO || type == SV_RECORD_RESUME;
    const struct sv_note *note = data;
    if (begins && bytes < sizeof(*note))
        return sv_record_refuse(type, bytes);
    if (begins && client != NULL && sv_peer_world(client->peer) == 0)
        take_back(server, client, note->round.number);
    /* One that only this server had given up comes back when it recovers. */
    if (type == SV_RECORD_RESUME && client != NULL && !client->departed &&
        note->round.number == client->incarnation && note->round.block != 0)
        count_as_present(server, client);
    if (client == NULL || client->gone || (begins && note->round.number != client->incarnation))
        return sv_fail(SV_EPROTO, "it is not, or no longer, a worker of this job");
    if (type == SV_RECORD_RESUME)
        return resume(server, client, link, note, bytes);
    if (type == SV_RECORD_HELLO && client->link == NULL && client->resume_by_ns == 0)
        client->link = link;
    return client->link == link ? SV_OK
                                : sv_fail(SV_EPROTO, "it uses another link, or has not said hello");
}

void sv_client_lose_link(struct sv_server *server, struct sv_link *link)
{
    struct sv_client *client = sv_client_find(server, sv_link_peer(link));
    if (client == NULL || client->gone || client->link != link)
        return;
    /* Only the scheduler tells a dead worker from a broken link. */
    if (client->departed || server->orphaned || !sv_link_mendable(link)) {
        leave(server, client);
    } else {
        unlink_client(server, client);
        client->resume_by_ns = sv_deadline_ns(server->member.settings.heartbeat_ms);
        server->review_at_ns = sv_min(server->review_at_ns, client->resume_by_ns);
    }
}

static void take_departure(struct sv_server *server, const struct sv_member_event *departure)
{
    if (departure->peer == sv_member_self(&server->member) && !server->ended) {
        server->is_ousted = true;
        sv_error_prefix(sv_error_last(), "the job has gone on without this server");
        sv_error_keep(&server->failure, sv_error_last());
    }
    if (sv_peer_role(departure->peer) == SV_ROLE_SCHEDULER) {
        if (!departure->in_order && !server->ended)
            sv_error_keep(&server->failure, sv_error_last());
        server->orphaned = true;
        server->orphaned_until_ns = sv_deadline_ns(server->member.settings.timeout_ms);
        server->review_rounds = true;
    }
    server->review_at_ns = 0;
    struct sv_client *client = client_of(server, departure->peer);
    if (client == NULL ||
        (sv_peer_world(client->peer) == 0 &&
         sv_member_peer_info(&server->member, client->peer)->incarnation < client->incarnation))
        return;
    client->departed = true;
    client->left_in_order = departure->in_order;
    /* A worker ends its tasks before it says goodbye, so there is nothing more to hear. */
    if (client->link != NULL)
        sv_link_expire(client->link, sv_error_last());
    else
        leave(server, client);
}

/* Without a scheduler, nothing tells of the end of a worker that has no link. */
static void give_up_on_unlinked(struct sv_server *server)
{
    server->orphaned_until_ns = SV_NEVER;
    for (int rank = 0; rank < server->member.workers; rank++) {
        sv_error_init(sv_error_last(), SV_EPEERLOST,
                      "the scheduler is gone, and worker %d never came", rank);
        sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_WORKER, rank));
        struct sv_client *client = client_of(server, sv_peer(SV_ROLE_WORKER, rank));
        if (client != NULL && client->link == NULL)
            leave(server, client);
    }
}

static void take_news(struct sv_server *server, const struct sv_member_event *news)
{
    struct sv_client *client = sv_client_find(server, news->peer);
    if (news->kind == SV_EVENT_GONE)
        take_departure(server, news);
    else if (news->kind == SV_EVENT_DELETED)
        sv_contexts_delete(server, news->claim);
    else
        server->review_rounds = true;
    if (news->kind == SV_EVENT_BACK && client != NULL)
        take_back(server, client, news->epoch);
}

/* A worker that only this server has given up may yet recover, so it takes the scheduler's word. */
static bool have_all_gone(const struct sv_server *server, bool *has_died_p)
{
    int count = 0;
    for (const struct sv_client *client = server->clients; client; client = client->hh.next) {
        if (sv_peer_world(client->peer) != 0)
            continue;
        count += client->gone && (client->departed || server->orphaned);
        *has_died_p |= !client->left_in_order;
    }
    return count == server->member.workers;
}

static uint64_t restart_patience_ms(const struct sv_member *member)
{
    if (member->settings.rejoin_ms > 0)
        return member->settings.rejoin_ms;
    return member->job_stores_nothing ? 0 : member->settings.timeout_ms;
}

/* Returns when to look again. */
static uint64_t review_end(struct sv_server *server, uint64_t now_ns)
{
    const struct sv_member *member = &server->member;
    bool has_died = member->worker_has_failed;
    if (!server->is_ousted &&
        (server->clients_gone < member->workers || !have_all_gone(server, &has_died))) {
        server->end_at_ns = SV_NEVER;
        return SV_NEVER;
    }
    uint64_t patience_ms = has_died && !server->orphaned ? restart_patience_ms(member) : 0;
    if (patience_ms > 1 && server->end_at_ns == SV_NEVER)
        sv_log(&member->settings.log, SV_LOG_WARN,
               "no worker is left; waiting %g s for a restart (SHARDVAN_REJOIN)",
               (double)patience_ms / 1000);
    server->end_at_ns = sv_min(server->end_at_ns, sv_deadline_ns(patience_ms));
    if (patience_ms > 0 && now_ns < server->end_at_ns)
        return server->end_at_ns;
    pthread_mutex_lock(&server->end_mutex);
    server->ended = true;
    pthread_cond_broadcast(&server->end_cond);
    pthread_mutex_unlock(&server->end_mutex);
    return SV_NEVER;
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
        sv_fail_with(client->why_unlinked);
        leave(server, client);
    }
    if (now_ns >= server->orphaned_until_ns)
        give_up_on_unlinked(server);
    server->review_at_ns =
        sv_min(sv_min(next_ns, server->orphaned_until_ns), review_end(server, now_ns));
}

bool sv_clients_poll(struct sv_server *server)
{
    bool worked = false;
    for (struct sv_member_event news; sv_member_news(&server->member, &news);) {
        take_news(server, &news);
        worked = true;
    }
    if (server->review_at_ns != SV_NEVER && sv_now_ns() >= server->review_at_ns) {
        review_deadlines(server);
        worked = true;
    }
    sv_runtime_wake_at(server->member.runtime, server->review_at_ns);
    return worked;
}

void sv_clients_free(struct sv_server *server)
{
    struct sv_client *client = server->clients, *next;
    HASH_CLEAR(hh, server->clients);
    for (; client != NULL; client = next) {
        next = client->hh.next;
        sv_index_free(&client->posts_by_request_id);
        sv_error_free(client->why_unlinked);
        sv_error_free(client->why_gone);
        sv_error_free(client->why_later);
        free(client);
    }
}
