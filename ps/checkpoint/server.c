/* The life of a checkpoint request on a server, under the runtime's lock. */
#include "ps/checkpoint/server.h"

#include <inttypes.h>
#include <shardvan/checkpoint.h>
#include <stdlib.h>
#include <string.h>
#include <utlist.h>

#include "src/base/thread.h"
#include "src/layout/blocks.h"

static void enter(struct sv_checkpoint_request *request, enum sv_checkpoint_request_state state)
{
    static const char *const names[] = { "queued", "working", "finished", "ended" };
    sv_assert(state > request->state && request == request->server->requests);
    sv_debug(&request->server->member->settings.log, "checkpoint request %" PRIu64 ": %s -> %s",
             request->record->request_id, names[request->state], names[state]);
    request->state = state;
}

/* Ignores NULL. */
static void request_free(struct sv_checkpoint_request *request)
{
    if (request == NULL)
        return;
    sv_incoming_close(&request->incoming);
    for (uint32_t i = 0; i < request->record->entry_count; i++)
        sv_snapshot_close(&request->snapshots[i]);
    sv_checkpoint_close(request->checkpoint);
    sv_error_free(request->error);
    free(request->receipt);
    free(request);
}

/* Only the first answer counts. A receipt is read only once the thread has ended. */
static void answer(struct sv_incoming *incoming, const struct sv_error *error)
{
    struct sv_checkpoint_request *request =
        SV_CONTAINER_OF(incoming, struct sv_checkpoint_request, incoming);
    if (atomic_exchange(&request->is_answered, true))
        return;
    const char *receipt = error == NULL ? request->receipt : NULL;
    sv_incoming_answer(incoming, error, receipt, receipt != NULL ? strlen(receipt) : 0);
    sv_incoming_close(incoming);
}

static void explain(struct sv_incoming *incoming, struct sv_error *why)
{
    struct sv_checkpoint_request *request =
        SV_CONTAINER_OF(incoming, struct sv_checkpoint_request, incoming);
    const struct sv_member *member = request->server->member;
    sv_error_append(why, "; server %d is still at work on it, and has %s %" PRIu64 " MiB",
                    member->rank,
                    request->record->action == SV_CHECKPOINT_SAVE ? "written" : "read",
                    (uint64_t)atomic_load(&request->done_bytes) / SV_MIB);
    sv_error_blame(why, member->self);
}

/* Returns whether the entry is valid. */
static bool open_entry(struct sv_checkpoint_request *request, uint32_t index, size_t string_bytes)
{
    const struct sv_checkpoint_entry *entry = &request->record->entries[index];
    struct sv_snapshot *snapshot = &request->snapshots[index];
    if (entry->name_offset >= string_bytes)
        return false;
    if (request->record->action == SV_CHECKPOINT_CHECK)
        return true;
    if (entry->version == 0 || !sv_snapshot_open(request->server->store, entry->sequence,
                                                 entry->version, &entry->progress, snapshot))
        return false;
    if (entry->first_block == SV_NO_BLOCK)
        return request->record->action == SV_CHECKPOINT_STAGE;
    size_t element_bytes = sv_dtype_size(snapshot->dtype);
    if (!sv_shape_valid(&entry->shape, element_bytes) ||
        !sv_range_fits(entry->first, sv_shape_elements(&entry->shape), entry->saved_elements))
        return false;
    struct sv_blocks blocks =
        sv_blocks_cut(&entry->shape, element_bytes, request->server->member->servers);
    return entry->first_block < blocks.spread &&
           sv_blocks_shard_elements(&blocks) * element_bytes == snapshot->shard_bytes;
}

static int take_request(struct sv_checkpoint_server *server, const struct sv_record *record)
{
    static const struct sv_incoming_ops ops = { .cancel = answer, .explain = explain };
    const struct sv_checkpoint_record *given = record->data;
    size_t bytes = record->bytes;
    if (bytes <= sizeof(*given) || given->action > SV_CHECKPOINT_CHECK ||
        given->window >= given->windows || given->windows > SV_MAX_WINDOWS ||
        bytes - sizeof(*given) <= given->entry_count * sizeof(given->entries[0]) ||
        ((const char *)given)[bytes - 1] != '\0')
        return sv_record_refuse(record->type, bytes);
    size_t count = given->entry_count;
    struct sv_checkpoint_request *request =
        calloc(1, sizeof(*request) +
                      count * (sizeof(struct sv_snapshot) + sizeof(struct sv_saved)) + bytes);
    if (request == NULL)
        return sv_fail_memory();
    request->server = server;
    request->sender = sv_peer_name(record->peer);
    request->saved = (struct sv_saved *)(request->snapshots + count);
    request->record = memcpy(request->saved + count, given, bytes);
    request->folder = (const char *)(request->record->entries + count);
    int status = sv_incoming_open(&request->incoming, record, &ops);
    for (uint32_t i = 0; i < count && status == SV_OK; i++)
        if (!open_entry(request, i, bytes - sizeof(*given) - count * sizeof(given->entries[0])))
            status = sv_record_refuse(record->type, bytes);
    if (status == SV_OK)
        DL_APPEND(server->requests, request);
    else
        request_free(request);
    return status;
}

static int take(struct sv_module *module, const struct sv_record *record)
{
    struct sv_checkpoint_server *server =
        SV_CONTAINER_OF(module, struct sv_checkpoint_server, module);
    if (record->type == SV_RECORD_CHECKPOINT)
        return take_request(server, record);
    sv_peers_send(server->member, SV_RECORD_PROGRESS, NULL, 0);
    return SV_OK;
}

static void drop_staged(struct sv_checkpoint_server *server)
{
    request_free(server->staged);
    server->staged = NULL;
}

/* Keep this manifest, which may be NULL, for a load's next window. */
static void keep_manifest(struct sv_checkpoint_server *server, struct sv_checkpoint *checkpoint)
{
    sv_checkpoint_close(server->loading);
    server->loading = checkpoint;
}

/* Its requests are cancelled now, so that none is staged between this and the link's end. */
static void hear(struct sv_module *module, const struct sv_event *event)
{
    struct sv_checkpoint_server *server =
        SV_CONTAINER_OF(module, struct sv_checkpoint_server, module);
    if (event->kind != SV_ON_LOSS || event->peer != sv_peer(SV_ROLE_WORKER, 0))
        return;
    struct sv_checkpoint_request *request;
    DL_FOREACH(server->requests, request)
        if (request->sender == event->peer)
            answer(&request->incoming, event->why);
    drop_staged(server);
    keep_manifest(server, NULL);
}

static void *run_thread(void *argument)
{
    struct sv_checkpoint_request *request = argument;
    const struct sv_member *member = request->server->member;
    if (sv_checkpoint_request_work(request) != SV_OK)
        sv_error_keep(&request->error,
                      sv_error_prefix(sv_error_caught(), "server %d", member->rank));
    SV_LOCK_GUARD(member->runtime);
    enter(request, SV_CHECKPOINT_FINISHED);
    return NULL;
}

static int start_thread(struct sv_checkpoint_request *request)
{
    struct sv_checkpoint_server *server = request->server;
    const struct sv_checkpoint_record *record = request->record;
    for (uint32_t i = 0; i < record->entry_count && record->action != SV_CHECKPOINT_CHECK; i++) {
        struct sv_snapshot *snapshot = &request->snapshots[i];
        if (record->entries[i].first_block == SV_NO_BLOCK)
            continue;
        int status = record->action == SV_CHECKPOINT_SAVE
                         ? sv_snapshot_borrow(snapshot)
                         : sv_snapshot_alloc(snapshot, record->entries[i].has_state);
        if (status != SV_OK)
            return sv_fail_within("\"%s\"", snapshot->name);
    }
    request->state_changes = sv_store_server_state_changes(server->store);
    request->checkpoint = server->loading;
    server->loading = NULL;
    if (server->member->gpu != NULL)
        SV_TRY(sv_runtime_stream(server->member->runtime, SV_STREAM_MAIN, &request->stream));
    SV_TRY(sv_thread_start(&request->thread, "sv-checkpoint", run_thread, request));
    enter(request, SV_CHECKPOINT_WORKING);
    return SV_OK;
}

/* Do a queued request, or start its thread. Returns SV_EAGAIN if it must stay queued. */
static int begin(struct sv_checkpoint_request *request)
{
    struct sv_checkpoint_server *server = request->server;
    struct sv_checkpoint_request *staged = server->staged;
    uint32_t action = request->record->action;
    if (request->is_answered && action != SV_CHECKPOINT_DROP)
        return SV_OK;
    if (action == SV_CHECKPOINT_ADOPT) {
        if (staged == NULL)
            return sv_fail(SV_EPROTO, "server %d has not read it", server->member->rank);
        int status =
            sv_snapshots_adopt(server->store, staged->snapshots, staged->record->entry_count);
        if (status != SV_EAGAIN)
            drop_staged(server);
        return status;
    }
    drop_staged(server);
    if (action == SV_CHECKPOINT_DROP || request->record->window == 0)
        keep_manifest(server, NULL);
    return action == SV_CHECKPOINT_DROP ? SV_OK : start_thread(request);
}

/* Every worker waits for a save or load, so each must learn that it has not stalled. */
static void report_when_due(struct sv_checkpoint_request *request)
{
    const struct sv_member *member = request->server->member;
    if (sv_now_ns() >= request->report_at_ns) {
        uint64_t done_bytes = atomic_load(&request->done_bytes);
        if (done_bytes > request->reported_bytes)
            sv_peers_send(member, SV_RECORD_PROGRESS, NULL, 0);
        request->reported_bytes = done_bytes;
        request->report_at_ns = sv_deadline_ns(request->record->report_ms);
    }
    sv_runtime_wake_at(member->runtime, request->report_at_ns);
}

/* Returns SV_EAGAIN until the request's thread has been joined, and then its result. */
static int watch_thread(struct sv_checkpoint_request *request)
{
    struct sv_checkpoint_server *server = request->server;
    if (request->record->action == SV_CHECKPOINT_SAVE && !request->is_answered &&
        request->state_changes != sv_store_server_state_changes(server->store))
        answer(&request->incoming,
               sv_error_new(SV_ECANCELED, "workers that had given it up pushed again"));
    if (request->state == SV_CHECKPOINT_WORKING) {
        report_when_due(request);
        return SV_EAGAIN;
    }
    if (pthread_equal(request->thread, pthread_self())) { /* it makes a pass as it unlocks */
        sv_runtime_wake_at(server->member->runtime, 0);
        return SV_EAGAIN;
    }
    pthread_join(request->thread, NULL);
    if (request->error == NULL && request->record->window + 1 < request->record->windows) {
        keep_manifest(server, request->checkpoint);
        request->checkpoint = NULL;
    }
    return sv_fail_with(request->error);
}

static bool poll_module(struct sv_module *module)
{
    struct sv_checkpoint_server *server =
        SV_CONTAINER_OF(module, struct sv_checkpoint_server, module);
    struct sv_checkpoint_request *request = server->requests;
    if (request == NULL)
        return false;
    int status = request->state == SV_CHECKPOINT_QUEUED ? begin(request) : SV_OK;
    if (request->state != SV_CHECKPOINT_QUEUED)
        status = watch_thread(request);
    if (status == SV_EAGAIN)
        return false;
    enter(request, SV_CHECKPOINT_ENDED);
    DL_DELETE(server->requests, request);
    if (status == SV_OK && !request->is_answered && request->record->action == SV_CHECKPOINT_STAGE)
        server->staged = request;
    answer(&request->incoming,
           status != SV_OK ? sv_error_blame(sv_error_caught(), server->member->self) : NULL);
    if (request != server->staged)
        request_free(request);
    return true;
}

int sv_checkpoint_server_open(const struct sv_member *member, struct sv_store_server *store,
                              struct sv_checkpoint_server **server_p)
{
    static const struct sv_module_ops ops = { .first_record = SV_RECORD_CHECKPOINT,
                                              .last_record = SV_RECORD_PROGRESS,
                                              .take = take,
                                              .hear = hear,
                                              .poll = poll_module };
    SV_TRY(sv_calloc(server_p, 1));
    struct sv_checkpoint_server *server = *server_p;
    server->member = member;
    server->store = store;
    sv_module_add(member, &server->module, &ops);
    return SV_OK;
}

void sv_checkpoint_server_close(struct sv_checkpoint_server *server)
{
    if (server == NULL)
        return;
    /* Leaving has cancelled every request, so a thread that still runs ends soon. */
    if (server->requests != NULL && server->requests->state != SV_CHECKPOINT_QUEUED)
        pthread_join(server->requests->thread, NULL);
    struct sv_checkpoint_request *request, *next;
    DL_FOREACH_SAFE(server->requests, request, next)
        request_free(request);
    drop_staged(server);
    keep_manifest(server, NULL);
    free(server);
}
