/* Joining and leaving a job. */
#include "ps/peer/member.h"

#include <netdb.h>
#include <shardvan/clock.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/memory/memory.h"
#include "ps/peer/threads.h"
#include "src/base/cgroup.h"
#include "src/base/descriptors.h"
#include "src/base/thread.h"
#include "src/kernels/reduce.h"

int sv_member_open(struct sv_member *member, const struct sv_node_opts *opts, enum sv_role role,
                   const struct sv_transport_events *events, const struct sv_poller_ops *poller,
                   void *context)
{
    char host[NI_MAXHOST];
    pthread_mutex_init(&member->report_lock, NULL);
    pthread_mutex_init(&member->news_lock, NULL);
    int status = sv_clock_hold();
    member->holds_clock = status == SV_OK;
    if (status == SV_OK)
        status = sv_settings_read(opts, role, &member->settings);
    if (status == SV_OK)
        status = sv_descriptors_require(SV_MEMBER_DESCRIPTORS);
    if (status == SV_OK)
        status = sv_control_local_host(&member->settings, host, sizeof(host));
    if (status == SV_OK && member->settings.gpu != SV_UNSET)
        status = sv_gpu_open(member->settings.gpu, &member->gpu);
    /* Later, the program may have parked a stream, and loading would wait behind it. */
    if (status == SV_OK && member->gpu != NULL)
        status = sv_reduce_gpu_load(member->gpu);
    if (status == SV_OK)
        status = sv_runtime_open(&member->settings, member->gpu, &member->runtime);
    if (status != SV_OK)
        return status;
    struct sv_transport_config config = { .settings = &member->settings,
                                          .host = host,
                                          .gpu = member->gpu,
                                          .events = events,
                                          .context = context,
                                          .runtime = member->runtime };
    status = sv_transport_open(&config, &member->transport);
    sv_poller_add(member->runtime, &member->poller, poller, context);
    return status;
}

static json_t *card_write(const struct sv_member *member)
{
    const struct sv_transport *transport = member->transport;
    return json_pack("{s:s, s:s*, s:i, s:s*, s:s*, s:s*}", "host_id", member->settings.host_id,
                     "gpu", member->gpu != NULL ? member->gpu->bus_id : NULL, "local_reduce",
                     (int)member->settings.local_reduce, "shm",
                     sv_transport_address(transport, SV_VAN_SHM), "rdma",
                     sv_transport_address(transport, SV_VAN_RDMA), "tcp",
                     sv_transport_address(transport, SV_VAN_TCP));
}

static int card_read(json_t *given, sv_peer_id peer, struct sv_peer_info *card)
{
    int local_reduce;
    json_int_t incarnation = 0, claims = 0;
    if (json_unpack(given, "{s:s, s?s, s:i, s?I, s?I, s?s, s?s, s?s}", "host_id", &card->host_id,
                    "gpu", &card->gpu, "local_reduce", &local_reduce, "life", &incarnation,
                    "claims", &claims, "shm", &card->addresses[SV_VAN_SHM], "rdma",
                    &card->addresses[SV_VAN_RDMA], "tcp", &card->addresses[SV_VAN_TCP]) != 0)
        return sv_fail(SV_EPROTO, SV_PEER_FORMAT " joined with a malformed card",
                       SV_PEER_ARGS(peer));
    card->local_reduce = (enum sv_switch)local_reduce;
    card->incarnation = (uint64_t)incarnation;
    card->claims = (uint64_t)claims;
    return SV_OK;
}

static int cards_read(struct sv_member *member, enum sv_role role, int count)
{
    const json_t *cards = sv_control_roster(member->control)->peer_infos[role];
    member->cards[role] = calloc((size_t)count + 1, sizeof(struct sv_peer_info));
    int status = member->cards[role] != NULL ? SV_OK : sv_fail_memory();
    for (int rank = 0; rank < count && status == SV_OK; rank++)
        status = card_read(json_array_get(cards, (size_t)rank), sv_peer(role, rank),
                           &member->cards[role][rank]);
    return status;
}

/* The engine reads it once the member has started. */
static void pass_on(struct sv_member *member, struct sv_member_event *news)
{
    pthread_mutex_lock(&member->news_lock);
    if (news->peer_info != NULL && json_array_append_new(member->later_cards, news->peer_info) != 0)
        news->peer_info = NULL;
    if (sv_buffer_append(&member->news, news, sizeof(*news)) == SV_OK)
        member->has_news = true;
    pthread_mutex_unlock(&member->news_lock);
    sv_runtime_poke(member->runtime);
}

static void on_event(void *context, const struct sv_member_event *event)
{
    struct sv_member *member = context;
    if (event->kind == SV_EVENT_VACANT) {
        member->job_stores_nothing = !event->stores;
        member->worker_has_failed = event->has_failed;
        return;
    }
    struct sv_member_event news = *event;
    news.peer_info = json_deep_copy(event->peer_info);
    pass_on(member, &news);
}

static int count_on_host(const struct sv_member *member, enum sv_role role, int count)
{
    int found = role == member->settings.role;
    for (int rank = 0; rank < count; rank++)
        if (role != member->settings.role || rank != member->rank)
            found += sv_member_shares_host(member, sv_peer(role, rank));
    return found;
}

static struct sv_thread_budget choose_thread_budget(const struct sv_member *member)
{
    struct sv_census host = { .cores = sv_core_count(""),
                              .workers = count_on_host(member, SV_ROLE_WORKER, member->workers),
                              .servers = count_on_host(member, SV_ROLE_SERVER, member->servers) };
    enum sv_role role = member->settings.role;
    bool reduces_on_gpu = role == SV_ROLE_SERVER && member->gpu != NULL;
    return sv_thread_budget_choose(&host, role, reduces_on_gpu ? 1 : member->settings.threads);
}

/* Links are made on first use, which is too late to find that they do not fit. */
static int require_descriptors(const struct sv_member *member)
{
    bool is_server = member->settings.role == SV_ROLE_SERVER;
    enum sv_role role = is_server ? SV_ROLE_WORKER : SV_ROLE_SERVER;
    int peers = is_server ? member->workers : member->servers, sockets = 0;
    for (int rank = 0; rank < peers; rank++) {
        enum sv_van_kind van;
        sockets += sv_member_van(member, sv_peer(role, rank), &van) == SV_OK && van != SV_VAN_RDMA;
    }
    if (sv_descriptors_require(sockets + SV_SPARE_DESCRIPTORS) != SV_OK)
        return sv_fail_within("%s has %d peers", member->settings.log.tag, peers);
    return SV_OK;
}

int sv_member_join(struct sv_member *member)
{
    static const struct sv_control_events events = { .event = on_event,
                                                     .report = sv_member_report };
    member->later_cards = json_array();
    json_t *card = card_write(member);
    if (card == NULL)
        return sv_fail(SV_EINVAL, "the host id is not UTF-8; set SHARDVAN_HOST_ID");
    int status = sv_control_open(&member->settings, card, &events, member, &member->control);
    json_decref(card);
    if (status != SV_OK)
        return status;
    const struct sv_job_roster *roster = sv_control_roster(member->control);
    member->world = roster->world;
    member->job_workers = roster->job_workers;
    member->rank = roster->rank;
    snprintf(member->settings.log.tag, sizeof(member->settings.log.tag), SV_PEER_FORMAT,
             SV_PEER_ARGS(sv_member_self(member)));
    member->workers = roster->workers;
    member->servers = roster->servers;
    member->heard_epoch = roster->epoch;
    status = cards_read(member, SV_ROLE_WORKER, member->workers);
    if (status == SV_OK)
        status = cards_read(member, SV_ROLE_SERVER, member->servers);
    if (status == SV_OK)
        status = require_descriptors(member);
    if (status != SV_OK)
        return status;
    member->incarnation = sv_member_peer_info(member, sv_member_self(member))->incarnation;
    member->thread_budget = choose_thread_budget(member);
    return sv_runtime_start_threads(member->runtime, &member->thread_budget);
}

static void set_report(struct sv_member *member, sv_role_report *report)
{
    pthread_mutex_lock(&member->report_lock);
    member->report = report;
    pthread_mutex_unlock(&member->report_lock);
}

int sv_member_start(struct sv_member *member, sv_role_report *report)
{
    int status = sv_transport_start(member->transport, sv_member_self(member));
    if (status == SV_OK)
        set_report(member, report);
    return status;
}

void sv_member_stop(struct sv_member *member)
{
    set_report(member, NULL);
    if (member->transport != NULL)
        sv_transport_stop(member->transport);
    if (member->control != NULL)
        sv_control_close(member->control);
    member->control = NULL;
}

void sv_member_close(struct sv_member *member)
{
    sv_member_stop(member);
    sv_user_buffers_free(member);
    sv_transport_close(member->transport);
    sv_runtime_close(member->runtime);
    if (member->gpu != NULL)
        member->gpu->ops->close(member->gpu);
    free(member->cards[SV_ROLE_WORKER]);
    free(member->cards[SV_ROLE_SERVER]);
    sv_buffer_free(&member->news);
    sv_id_set_free(&member->deleted);
    json_decref(member->later_cards);
    pthread_mutex_destroy(&member->report_lock);
    pthread_mutex_destroy(&member->news_lock);
    sodium_memzero(member->settings.job_key, sizeof(member->settings.job_key));
    if (member->holds_clock)
        sv_clock_release();
}

bool sv_member_shares_host(const struct sv_member *member, sv_peer_id peer)
{
    return strcmp(sv_member_peer_info(member, peer)->host_id, member->settings.host_id) == 0;
}

int sv_member_van(const struct sv_member *member, sv_peer_id peer, enum sv_van_kind *van_p)
{
    const struct sv_peer_info *card = sv_member_peer_info(member, peer);
    for (int kind = 0; kind < SV_VAN_COUNT; kind++) {
        enum sv_van_kind van = (enum sv_van_kind)kind;
        bool allowed = member->settings.van == SV_VAN_AUTO || member->settings.van == van ||
                       sv_peer_role(peer) == member->settings.role; /* for local reduce */
        if (allowed && card->addresses[van] != NULL &&
            sv_transport_address(member->transport, van) != NULL &&
            (van != SV_VAN_SHM || sv_member_shares_host(member, peer))) {
            *van_p = van;
            return SV_OK;
        }
    }
    sv_error_init(sv_error_last(), SV_ENODEV,
                  "no van leads to " SV_PEER_FORMAT ": this node, on host \"%s\", was "
                  "given van %s, and that one, on host \"%s\", has",
                  SV_PEER_ARGS(peer), member->settings.host_id, sv_van_name(member->settings.van),
                  card->host_id);
    for (int kind = 0; kind < SV_VAN_COUNT; kind++)
        if (card->addresses[kind] != NULL)
            sv_error_append(sv_error_last(), " %s", sv_van_name((enum sv_van_kind)kind));
    sv_error_append(sv_error_last(),
                    "; give both the same SHARDVAN_VAN (shm only works within a host)");
    sv_error_blame(sv_error_last(), peer);
    return SV_ENODEV;
}

int sv_member_connect(struct sv_member *member, sv_peer_id peer, struct sv_link **link_p)
{
    enum sv_van_kind van;
    int status = sv_member_van(member, peer, &van);
    if (status != SV_OK)
        return status;
    return sv_link_open(member->transport, peer, van,
                        sv_member_peer_info(member, peer)->addresses[van], link_p);
}

/* An attached worker has no cards of the job's own workers. */
static bool replace_card(struct sv_member *member, const struct sv_member_event *news)
{
    enum sv_role role = sv_peer_role(news->peer);
    int count = role == SV_ROLE_SERVER                         ? member->servers
                : role == SV_ROLE_WORKER && member->world == 0 ? member->workers
                                                               : 0;
    struct sv_peer_info card = { 0 };
    if (news->peer_info == NULL || sv_peer_rank(news->peer) >= count ||
        card_read(news->peer_info, news->peer, &card) != SV_OK)
        return false;
    member->cards[role][sv_peer_rank(news->peer)] = card;
    return true;
}

/* Servers also hear of the workers of groups that attach. */
static bool can_exist(const struct sv_member *member, sv_peer_id peer)
{
    enum sv_role role = sv_peer_role(peer);
    int world = sv_peer_world(peer), rank = sv_peer_rank(peer);
    if (role != SV_ROLE_WORKER)
        return world == 0 &&
               rank < (role == SV_ROLE_SERVER ? member->servers : role == SV_ROLE_SCHEDULER);
    if (world == member->world)
        return rank < member->workers;
    return world == 0 ? rank < member->job_workers : world < SV_MAX_WORLDS;
}

bool sv_member_news(struct sv_member *member, struct sv_member_event *news)
{
    do {
        if (!member->has_news)
            return false;
        pthread_mutex_lock(&member->news_lock);
        memcpy(news, sv_buffer_data(&member->news), sizeof(*news));
        sv_buffer_consume(&member->news, sizeof(*news));
        member->has_news = sv_buffer_bytes(&member->news) > 0;
        pthread_mutex_unlock(&member->news_lock);
    } while (!can_exist(member, news->peer));
    if (news->kind == SV_EVENT_DELETED) /* without memory, a late request is refused as malformed */
        (void)sv_id_set_add(&member->deleted, news->claim);
    if (news->kind == SV_EVENT_RECOVER || news->kind == SV_EVENT_DELETED)
        return true;
    if (news->kind != SV_EVENT_GONE) {
        member->heard_epoch = news->epoch;
        news->kind = replace_card(member, news) ? SV_EVENT_BACK : SV_EVENT_EPOCH;
        return true;
    }
    enum sv_role role = sv_peer_role(news->peer);
    if (role == SV_ROLE_SERVER ||
        (role == SV_ROLE_WORKER && sv_peer_world(news->peer) == member->world))
        member->cards[role][sv_peer_rank(news->peer)].is_gone = true;
    if (role == SV_ROLE_SCHEDULER)
        sv_error_init(sv_error_last(), SV_EPEERLOST, "the scheduler %s", news->how);
    else
        sv_error_init(sv_error_last(), SV_EPEERLOST, SV_PEER_FORMAT " %s", SV_PEER_ARGS(news->peer),
                      news->how);
    sv_error_blame(sv_error_last(), news->peer);
    return true;
}
