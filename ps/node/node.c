/* The node's API, and what arrives from its peers. */
#include <stdlib.h>

#include "ps/checkpoint/job.h"
#include "ps/collective/echo.h"
#include "ps/local/local.h"
#include "ps/node/embedded.h"
#include "ps/op/signal.h"
#include "src/base/opts.h"

static int on_record(void *context, struct sv_link *link, uint32_t type, const void *data,
                     size_t bytes)
{
    struct sv_node *node = context;
    if (type >= SV_RECORD_ASK)
        return sv_hub_take(&node->hub, link, type, data, bytes);
    if (type == SV_RECORD_ANSWER)
        return sv_request_take_answer(node, data, bytes);
    if (type == SV_RECORD_RESUMED)
        return sv_contact_take_resumed(node, link, bytes);
    if (type == SV_RECORD_PROGRESS)
        return sv_chore_take_progress(node);
    if (type == SV_RECORD_EXPLANATION)
        return sv_inquiry_take(node, link, data, bytes);
    if (node->host != NULL && sv_host_index(node->host, sv_link_peer(link)) >= 0)
        return sv_host_take(node->host, link, type, data, bytes);
    return sv_record_refuse(type, bytes);
}

/* The last error says how. */
static void lose_peer(struct sv_node *node, sv_peer_id peer)
{
    int rank = sv_peer_rank(peer);
    if (sv_peer_role(peer) == SV_ROLE_SERVER && rank < node->member.servers)
        sv_contact_lose(node, rank);
    else if (node->host != NULL && sv_host_index(node->host, peer) >= 0)
        sv_host_lose(node->host, UINT64_C(1) << sv_host_index(node->host, peer));
}

static void on_failing(void *context, struct sv_link *link, const struct sv_error *why)
{
    sv_fail_with(why);
    sv_hub_lose(&((struct sv_node *)context)->hub, sv_link_peer(link));
}

static void on_down(void *context, struct sv_link *link, const struct sv_error *why)
{
    sv_fail_with(why);
    lose_peer(context, sv_link_peer(link));
}

static void take_departure(struct sv_node *node, sv_peer_id peer)
{
    struct sv_link *link = NULL;
    if (sv_peer_role(peer) == SV_ROLE_SERVER) {
        node->contacts[sv_peer_rank(peer)].departed = true;
        link = node->contacts[sv_peer_rank(peer)].link;
    }
    if (link != NULL)
        sv_link_expire(link, sv_error_last());
    else
        lose_peer(node, peer);
}

static bool take_news(struct sv_node *node)
{
    bool worked = false;
    for (struct sv_member_event news; sv_member_news(&node->member, &news); worked = true) {
        sv_embedded_hear(node->embedded, &news);
        if (news.kind == SV_EVENT_GONE && !news.in_order &&
            sv_peer_role(news.peer) != SV_ROLE_SCHEDULER)
            sv_node_note_loss(node);
        if (news.kind == SV_EVENT_GONE)
            take_departure(node, news.peer);
        else if (news.kind == SV_EVENT_RECOVER)
            sv_node_hear_of_recovery(node, &news);
        else if (news.kind == SV_EVENT_BACK && sv_peer_role(news.peer) == SV_ROLE_SERVER)
            sv_contact_take_back(node, sv_peer_rank(news.peer));
    }
    return worked;
}

static bool on_poll(void *context)
{
    struct sv_node *node = context;
    bool worked = take_news(node);
    worked |= sv_hub_poll(&node->hub);
    worked |= sv_contacts_poll(node);
    if (node->host != NULL)
        worked |= sv_teams_poll(node->host);
    worked |= sv_signals_poll(node);
    worked |= sv_flights_poll(node);
    worked |= sv_requests_poll(node);
    return worked;
}

static void note_failure(struct sv_hub *hub)
{
    sv_node_note_loss(SV_CONTAINER_OF(hub, struct sv_node, hub));
}

static bool needs_gpu(struct sv_hub *hub)
{
    return sv_node_needs_gpu(SV_CONTAINER_OF(hub, struct sv_node, hub));
}

static int reach_server(struct sv_hub *hub, int server, struct sv_link **link_p)
{
    struct sv_node *node = SV_CONTAINER_OF(hub, struct sv_node, hub);
    int status = sv_node_check_not_awaited(node);
    if (status == SV_OK)
        status = sv_contact_reach(node, server);
    if (status != SV_OK && status != SV_EAGAIN)
        return status;
    *link_p = node->contacts[server].link;
    return SV_OK;
}

static int choose_vans(struct sv_node *node, bool partly)
{
    const struct sv_member *member = &node->member;
    node->contacts = calloc((size_t)member->servers + 1, sizeof(*node->contacts));
    int status = node->contacts != NULL ? SV_OK : sv_fail_memory();
    for (int server = 0; server < member->servers && status == SV_OK; server++) {
        int found =
            sv_member_van(member, sv_peer(SV_ROLE_SERVER, server), &node->contacts[server].van);
        node->contacts[server].incarnation =
            sv_member_peer_info(member, sv_peer(SV_ROLE_SERVER, server))->incarnation;
        status = partly ? SV_OK : found;
    }
    return status;
}

struct opening {
    struct sv_node *node;
    bool partly;
};

static int join(void *context, const struct sv_node_opts *opts)
{
    static const struct sv_transport_events events = { .record = on_record,
                                                       .failing = on_failing,
                                                       .down = on_down };
    static const struct sv_poller_ops poller = { .work = on_poll };
    const struct opening *opening = context;
    struct sv_node *node = opening->node;
    int status = sv_member_open(&node->member, opts, SV_ROLE_WORKER, &events, &poller, node);
    if (status == SV_OK)
        status = sv_host_prepare(node);
    if (status == SV_OK)
        status = sv_member_join(&node->member);
    node->epoch = node->member.heard_epoch;
    node->is_apart = node->member.incarnation > 0;
    node->last_request_id = node->hub.last_id = node->member.incarnation * SV_EPOCH_ROUNDS;
    if (status == SV_OK)
        status = choose_vans(node, opening->partly);
    if (status == SV_OK)
        status = sv_host_open(node);
    if (status == SV_OK)
        status = sv_member_start(&node->member, sv_node_report);
    if (status == SV_OK)
        status = sv_host_start(node);
    return status;
}

static int open_node(const struct sv_node_opts *opts, bool partly, struct sv_node **node_p)
{
    struct sv_node *node = calloc(1, sizeof(*node));
    if (node == NULL)
        return sv_fail_memory();
    node->hub = (struct sv_hub){ .member = &node->member,
                                 .reach = reach_server,
                                 .note_failure = note_failure,
                                 .needs_gpu = needs_gpu };
    int status = sv_embedded_open(opts, join, &(struct opening){ node, partly }, &node->embedded);
    if (status != SV_OK) {
        sv_node_leave(node);
        sv_node_end_embedded(node, false);
        sv_node_close(node);
        return status;
    }
    *node_p = node;
    return SV_OK;
}

int sv_node_open(const struct sv_node_opts *opts, struct sv_node **node_p)
{
    return open_node(opts, false, node_p);
}

int sv_node_open_partly(const struct sv_node_opts *opts, struct sv_node **node_p)
{
    return open_node(opts, true, node_p);
}

void sv_node_mark_failed(struct sv_node *node)
{
    if (node->member.control != NULL)
        sv_control_mark_failed(node->member.control);
}

void sv_node_leave(struct sv_node *node)
{
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    if (node->member.runtime != NULL)
        sv_tasks_close(node);
    sv_hub_close(&node->hub);
    sv_teams_stop_forming(node);
    /* One more pass, since how long an embedded server stays depends on the news. */
    if (node->member.has_news) {
        sv_runtime_lock(node->member.runtime);
        sv_runtime_unlock(node->member.runtime);
    }
    sv_member_stop(&node->member);
    sv_host_close(node);
    sv_fail_with(&before);
}

void sv_node_end_embedded(struct sv_node *node, int wait)
{
    sv_embedded_end(node->embedded, wait);
}

void sv_node_close(struct sv_node *node)
{
    if (node == NULL)
        return;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_node_leave(node);
    sv_embedded_close(node->embedded);
    sv_tensors_free(node);
    sv_sets_free(node);
    sv_groups_free(node);
    sv_buffer_free(&node->pieces);
    sv_index_free(&node->requests_by_request_id);
    sv_error_free(node->last_loss);
    for (int server = 0; node->contacts != NULL && server < node->member.servers; server++)
        sv_error_free(node->contacts[server].why_lost);
    free(node->contacts);
    sv_member_close(&node->member);
    free(node);
    sv_fail_with(&before);
}

int sv_node_rank(const struct sv_node *node)
{
    return node->member.rank;
}

int sv_node_workers(const struct sv_node *node)
{
    return node->member.workers;
}

int sv_node_servers(const struct sv_node *node)
{
    return node->member.servers;
}

int sv_node_gpu(const struct sv_node *node)
{
    return node->member.settings.gpu;
}

const char *sv_node_van(const struct sv_node *node, int server)
{
    bool exists = server >= 0 && server < node->member.servers;
    return exists ? sv_van_name(node->contacts[server].van) : NULL;
}

int sv_node_put(struct sv_node *node, const char *key, const void *value, size_t bytes)
{
    return sv_control_put(node->member.control, key, value, bytes);
}

int sv_node_get(struct sv_node *node, const char *key, void *value, size_t capacity,
                size_t *bytes_p)
{
    return sv_control_get(node->member.control, key, value, capacity, bytes_p);
}

int sv_node_delete(struct sv_node *node, const char *key)
{
    return sv_control_unset(node->member.control, key);
}

int sv_alloc(struct sv_node *node, enum sv_memory memory, uint64_t bytes, void **data_p)
{
    return sv_member_alloc(&node->member, memory, bytes, data_p);
}

int sv_free(struct sv_node *node, void *data)
{
    return sv_member_free(&node->member, data);
}

int sv_register(struct sv_node *node, enum sv_memory memory, void *data, uint64_t bytes)
{
    return sv_member_register(&node->member, memory, data, bytes);
}

int sv_unregister(struct sv_node *node, void *data)
{
    return sv_member_unregister(&node->member, data);
}

int sv_channel_open(struct sv_node *node, const char *name, const struct sv_channel_opts *opts,
                    struct sv_channel **channel_p)
{
    return sv_hub_open_channel(&node->hub, name, opts, channel_p);
}

int sv_node_stats(struct sv_node *node, struct sv_stats *stats)
{
    sv_runtime_lock(node->member.runtime);
    struct sv_stats full = node->stats;
    full.size = sizeof(full);
    full.staged_bytes = sv_transport_staged_bytes(node->member.transport);
    sv_runtime_unlock(node->member.runtime);
    return sv_opts_write(stats, &full, "{ sizeof(struct sv_stats) }");
}
