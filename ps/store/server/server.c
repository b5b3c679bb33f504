/* The server's API, and the records that its workers send. */
#include "ps/store/server/server.h"

#include <stdlib.h>

#include "src/base/interrupt.h"
#include "src/base/opts.h"
#include "src/base/thread.h"

static void cancel(struct sv_server *server, struct sv_client *client, uint64_t request_id)
{
    struct sv_post *post = sv_post_find(client, request_id);
    struct sv_pin *pin;
    HASH_FIND(hh, client->pins, &request_id, sizeof(request_id), pin);
    if (post != NULL)
        sv_block_round_fail(post->round);
    if (pin != NULL)
        sv_pin_close(server, pin);
    if (request_id != 0)
        sv_errands_cancel(server, client, request_id);
}

static int take_note(struct sv_server *server, struct sv_client *client, uint32_t type,
                     const struct sv_note *note, size_t bytes)
{
    struct sv_context *context = sv_context_find(server, note->round.context);
    if (type == SV_RECORD_EXPLAIN) {
        sv_server_explain(server, client, note);
    } else if (type == SV_RECORD_CANCEL || type == SV_RECORD_UNPIN) {
        sv_fault_raise(note, bytes, sizeof(*note));
        cancel(server, client, note->request_id);
    } else if (type == SV_RECORD_ABANDON) {
        return sv_block_round_take_abandon(server, client, note, bytes);
    } else if (type == SV_RECORD_PIN && context != NULL) {
        return sv_pin_open(server, client, context, note);
    } else if (type == SV_RECORD_FORGO && context != NULL) {
        return sv_block_rounds_forgo(server, client, context, note);
    } else if (type == SV_RECORD_RECOVER) {
        sv_fault_raise(note, bytes, sizeof(*note));
        sv_client_skip_to(server, client, note->round.number);
    } else if (type == SV_RECORD_DELETE && sv_peer_world(client->peer) == 0) {
        sv_contexts_delete(server, sv_claim_of(note->round.context));
        sv_contexts_reap(server);
        sv_client_answer(client, note->request_id, SV_OK, 0);
    } else if (type == SV_RECORD_RECALL && context != NULL) {
        sv_version_recall(server, client, context, note);
    } else if (type == SV_RECORD_COMMIT && context != NULL) {
        sv_version_commit(server, client, context, note);
    } else {
        return sv_record_refuse(type, bytes);
    }
    return SV_OK;
}

/* Returns whether the record is about a deleted context, and has been dealt with. A post begins as
 * a note does. */
static bool refuse_if_deleted(struct sv_server *server, struct sv_client *client, uint32_t type,
                              const struct sv_note *note)
{
    if (!sv_context_is_deleted(server, note->round.context))
        return false;
    bool is_request = type == SV_RECORD_POST || type == SV_RECORD_PIN || type == SV_RECORD_COMMIT ||
                      type == SV_RECORD_RECALL;
    if (is_request)
        sv_client_answer(client, note->request_id, sv_fail_deleted(client->peer), 0);
    return is_request || type == SV_RECORD_ABANDON || type == SV_RECORD_FORGO;
}

static int on_record(void *context, struct sv_link *link, uint32_t type, const void *data,
                     size_t bytes)
{
    struct sv_server *server = context;
    struct sv_client *client;
    int status = sv_client_admit(server, link, type, data, bytes, &client);
    if (status != SV_OK || type == SV_RECORD_HELLO || type == SV_RECORD_RESUME)
        return status;
    if (type >= SV_RECORD_ASK)
        return sv_hub_take(&server->hub, link, type, data, bytes);
    if (type == SV_RECORD_DECLARE)
        return sv_context_declare(server, data, bytes);
    if (type == SV_RECORD_ERRAND)
        return sv_errand_take(server, client, data, bytes);
    if (bytes < sizeof(struct sv_note))
        return sv_record_refuse(type, bytes);
    if (refuse_if_deleted(server, client, type, data))
        return SV_OK;
    if (type == SV_RECORD_POST)
        return sv_block_round_take_post(server, client, data, bytes);
    return take_note(server, client, type, data, bytes);
}

static void on_failing(void *context, struct sv_link *link, const struct sv_error *why)
{
    sv_fail_with(why);
    struct sv_server *server = context;
    struct sv_client *client = sv_client_find(server, sv_link_peer(link));
    if (client != NULL && client->link == link)
        sv_hub_lose(&server->hub, client->peer);
}

static void on_down(void *context, struct sv_link *link, const struct sv_error *why)
{
    sv_fail_with(why);
    sv_client_lose_link(context, link);
}

static bool on_poll(void *context)
{
    struct sv_server *server = context;
    bool worked = sv_clients_poll(server);
    if (server->review_rounds)
        sv_block_rounds_review(server);
    worked |= sv_hub_poll(&server->hub);
    worked |= sv_errands_poll(server);
    if (server->deleted != NULL)
        worked |= sv_contexts_reap(server);
    worked |= sv_versions_poll(server);
    worked |= sv_chunks_start(server);
    return worked;
}

static int reach_worker(struct sv_hub *hub, int rank, struct sv_link **link_p)
{
    (void)link_p;
    struct sv_server *server = SV_CONTAINER_OF(hub, struct sv_server, hub);
    const struct sv_client *client = sv_client_find(server, sv_peer(SV_ROLE_WORKER, rank));
    return client != NULL && client->gone ? sv_fail_with(client->why_gone) : SV_OK;
}

static int server_start(struct sv_server *server, const struct sv_node_opts *opts)
{
    static const struct sv_transport_events events = { .record = on_record,
                                                       .failing = on_failing,
                                                       .down = on_down };
    static const struct sv_poller_ops poller = { .work = on_poll };
    struct sv_member *member = &server->member;
    server->hub = (struct sv_hub){ .member = member, .reach = reach_worker };
    int status = sv_member_open(member, opts, SV_ROLE_SERVER, &events, &poller, server);
    struct sv_node_opts full = SV_NODE_OPTS_INIT;
    if (status == SV_OK)
        status = sv_opts_read(&full, opts, "SV_NODE_OPTS_INIT");
    if (status == SV_OK)
        status = sv_updates_read(server, &full);
    if (status == SV_OK)
        status = sv_member_join(member);
    if (status != SV_OK)
        return status;
    server->hub.last_id = member->incarnation * SV_EPOCH_ROUNDS;
    sv_log(&member->settings.log, SV_LOG_INFO, "reducing with %s on %d thread(s)",
           member->gpu != NULL ? "CUDA" : sv_isa_name(sv_isa_best()),
           member->thread_budget.threads);
    return sv_member_start(member, sv_server_report);
}

int sv_server_open(const struct sv_node_opts *opts, struct sv_server **server_p)
{
    struct sv_server *server = calloc(1, sizeof(*server));
    if (server == NULL)
        return sv_fail_memory();
    server->orphaned_until_ns = server->review_at_ns = server->end_at_ns = SV_NEVER;
    pthread_mutex_init(&server->end_mutex, NULL);
    sv_cond_init(&server->end_cond);
    int status = server_start(server, opts);
    if (status != SV_OK) {
        sv_server_close(server);
        return status;
    }
    *server_p = server;
    return SV_OK;
}

int sv_server_rank(const struct sv_server *server)
{
    return server->member.rank;
}

int sv_server_workers(const struct sv_server *server)
{
    return server->member.workers;
}

int sv_server_servers(const struct sv_server *server)
{
    return server->member.servers;
}

int sv_server_gpu(const struct sv_server *server)
{
    return server->member.settings.gpu;
}

int sv_server_alloc(struct sv_server *server, enum sv_memory memory, uint64_t bytes, void **data_p)
{
    return sv_member_alloc(&server->member, memory, bytes, data_p);
}

int sv_server_free(struct sv_server *server, void *data)
{
    return sv_member_free(&server->member, data);
}

int sv_server_register(struct sv_server *server, enum sv_memory memory, void *data, uint64_t bytes)
{
    return sv_member_register(&server->member, memory, data, bytes);
}

int sv_server_unregister(struct sv_server *server, void *data)
{
    return sv_member_unregister(&server->member, data);
}

int sv_server_channel_open(struct sv_server *server, const char *name,
                           const struct sv_channel_opts *opts, struct sv_channel **channel_p)
{
    return sv_hub_open_channel(&server->hub, name, opts, channel_p);
}

int sv_server_wait(struct sv_server *server)
{
    int status = sv_flag_await(&server->ended, &server->end_cond, &server->end_mutex,
                               "the workers to leave");
    return status == SV_OK && server->failure != NULL ? sv_fail_with(server->failure) : status;
}

void sv_server_leave(struct sv_server *server)
{
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_hub_close(&server->hub);
    sv_member_stop(&server->member);
    sv_fail_with(&before);
}

void sv_server_close(struct sv_server *server)
{
    if (server == NULL)
        return;
    struct sv_error before;
    sv_error_copy(&before, sv_error_last());
    sv_server_leave(server);
    sv_errands_free(server);
    sv_block_rounds_free(server);
    sv_contexts_free(server);
    sv_clients_free(server);
    free(server->updates);
    sv_error_free(server->failure);
    sv_member_close(&server->member);
    pthread_cond_destroy(&server->end_cond);
    pthread_mutex_destroy(&server->end_mutex);
    free(server);
    sv_fail_with(&before);
}
