/* The life of an errand, on the engine's side. */
#include "ps/store/server/errand.h"

#include <inttypes.h>
#include <shardvan/checkpoint.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/thread.h"
#include "src/layout/blocks.h"

static bool entry_valid(struct sv_server *server, const struct sv_errand_record *record,
                        const struct sv_errand_entry *entry)
{
    if (record->kind == SV_ERRAND_CHECK)
        return true;
    const struct sv_context *context = sv_context_find(server, entry->context);
    if (context == NULL || context->keep == 0 || entry->version == 0)
        return false;
    if (entry->first_block == SV_NO_BLOCK)
        return record->kind == SV_ERRAND_STAGE;
    size_t element_bytes = sv_dtype_size(context->dtype);
    if (!sv_shape_valid(&entry->shape, element_bytes) ||
        !sv_range_fits(entry->first, sv_shape_elements(&entry->shape), entry->saved_elements))
        return false;
    struct sv_blocks blocks = sv_blocks_cut(&entry->shape, element_bytes, server->member.servers);
    return entry->first_block < blocks.spread &&
           sv_blocks_shard_elements(&blocks) * element_bytes == context->shard_bytes;
}

static bool record_valid(struct sv_server *server, const struct sv_errand_record *record,
                         size_t bytes)
{
    if (bytes <= sizeof(*record) || record->kind > SV_ERRAND_CHECK ||
        record->window >= record->windows || record->windows > SV_MAX_WINDOWS ||
        bytes - sizeof(*record) <= record->entry_count * sizeof(record->entries[0]) ||
        ((const char *)record)[bytes - 1] != '\0')
        return false;
    size_t string_bytes =
        bytes - sizeof(*record) - record->entry_count * sizeof(record->entries[0]);
    for (uint32_t i = 0; i < record->entry_count; i++)
        if (record->entries[i].name_offset >= string_bytes ||
            !entry_valid(server, record, &record->entries[i]))
            return false;
    return true;
}

/* Every worker waits for a save or load, so each must learn that it has not stalled. */
static void report_progress(const struct sv_server *server)
{
    for (const struct sv_client *client = server->clients; client != NULL; client = client->hh.next)
        if (client->link != NULL)
            sv_link_send(client->link, SV_RECORD_PROGRESS, &(struct sv_note){ 0 },
                         sizeof(struct sv_note));
}

static void report_when_due(struct sv_errand *errand)
{
    if (sv_now_ns() >= errand->report_at_ns) {
        uint64_t done_bytes = atomic_load(&errand->done_bytes);
        if (done_bytes > errand->reported_bytes)
            report_progress(errand->server);
        errand->reported_bytes = done_bytes;
        errand->report_at_ns = sv_deadline_ns(errand->record->report_ms);
    }
    sv_runtime_wake_at(errand->server->member.runtime, errand->report_at_ns);
}

int sv_errand_take(struct sv_server *server, struct sv_client *client, const void *data,
                   size_t bytes)
{
    const struct sv_errand_record *record = data;
    if (bytes == sizeof(*record) && record->kind == SV_ERRAND_REPORT) {
        report_progress(server);
        return SV_OK;
    }
    if (!record_valid(server, record, bytes))
        return sv_record_refuse(SV_RECORD_ERRAND, bytes);
    struct sv_errand *errand =
        calloc(1, sizeof(*errand) + record->entry_count * sizeof(struct sv_cargo) + bytes);
    if (errand == NULL)
        return sv_fail_memory();
    errand->server = server;
    errand->client = client;
    errand->record = memcpy(errand->cargo + record->entry_count, data, bytes);
    errand->folder = (const char *)(errand->record->entries + record->entry_count);
    DL_APPEND(server->errands, errand);
    return SV_OK;
}

static void errand_free(struct sv_errand *errand)
{
    for (uint32_t i = 0; errand != NULL && i < errand->record->entry_count; i++) {
        struct sv_cargo *cargo = &errand->cargo[i];
        if (cargo->version != NULL)
            sv_version_put(errand->server, cargo->context->set, cargo->version);
        for (int part = 0; errand->record->kind == SV_ERRAND_STAGE && part < SV_PART_COUNT; part++)
            sv_allocation_free(errand->server->member.transport, cargo->parts[part]);
    }
    if (errand != NULL) {
        sv_checkpoint_close(errand->checkpoint);
        sv_error_free(errand->error);
        free(errand->receipt);
    }
    free(errand);
}

static void drop_staged(struct sv_server *server)
{
    errand_free(server->staged);
    server->staged = NULL;
}

/* Keep this manifest, which may be NULL, for a load's next window. */
static void keep_manifest(struct sv_server *server, struct sv_checkpoint *checkpoint)
{
    sv_checkpoint_close(server->loading);
    server->loading = checkpoint;
}

/* With the last error, unless status is SV_OK. A thread that still runs is told to stop. */
static void answer(struct sv_errand *errand, int status)
{
    struct sv_client *client = errand->client;
    errand->client = NULL;
    atomic_store(&errand->stopped, true);
    if (client == NULL)
        return;
    if (status != SV_OK || errand->receipt == NULL)
        sv_client_answer(client, errand->record->request_id, status, 0);
    else
        sv_client_reply(client, errand->record->request_id, 0, errand->receipt,
                        strlen(errand->receipt));
}

static int hold_for_save(struct sv_server *server, struct sv_cargo *cargo)
{
    struct sv_context *tensor = cargo->context;
    sv_version_confirm(server, tensor->set, cargo->entry->version);
    struct sv_version *newest = sv_version_newest(tensor->set);
    cargo->parts[SV_PART_WEIGHTS] = sv_version_shard(newest, tensor);
    if (newest == NULL || newest->number != cargo->entry->version ||
        cargo->parts[SV_PART_WEIGHTS] == NULL)
        return sv_fail(SV_EVERSION, "server %d does not have version %" PRIu64 " as its newest",
                       server->member.rank, cargo->entry->version);
    cargo->version = newest;
    newest->rounds++;
    int status = SV_OK;
    for (int part = SV_PART_MASTER; part < SV_PART_COUNT && status == SV_OK; part++) {
        if (!sv_context_has_part(tensor, part))
            continue;
        status = cargo->entry->progress.steps > 0 ? sv_state_check_not_lost(server, tensor, part)
                                                  : SV_OK;
        if (status == SV_OK)
            status = sv_state_reach(server, tensor, part);
        cargo->parts[part] = tensor->states[part].memory;
    }
    return status;
}

static int make_room(struct sv_server *server, struct sv_cargo *cargo)
{
    int status = SV_OK, end = cargo->entry->has_state ? SV_PART_COUNT : SV_PART_STATE;
    for (int part = 0; part < end && status == SV_OK; part++)
        if (sv_context_has_part(cargo->context, part))
            status = sv_part_alloc(server, cargo->context, part, &cargo->parts[part]);
    return status;
}

static int start_thread(struct sv_errand *errand)
{
    struct sv_server *server = errand->server;
    const struct sv_errand_record *record = errand->record;
    for (uint32_t i = 0; i < record->entry_count; i++) {
        struct sv_cargo *cargo = &errand->cargo[i];
        cargo->entry = &record->entries[i];
        cargo->saved = (struct sv_saved){ .name = errand->folder + cargo->entry->name_offset,
                                          .shape = { 1, { cargo->entry->saved_elements } } };
        if (record->kind == SV_ERRAND_CHECK)
            continue;
        struct sv_context *context = cargo->context =
            sv_context_find(server, cargo->entry->context);
        if (cargo->entry->first_block == SV_NO_BLOCK)
            continue;
        cargo->saved.dtype = context->dtype;
        cargo->saved.rule = context->rule;
        if ((record->kind == SV_ERRAND_SAVE ? hold_for_save : make_room)(server, cargo) != SV_OK)
            return sv_fail_within("\"%s\"", context->name);
    }
    errand->checkpoint = server->loading;
    server->loading = NULL;
    int status = server->member.gpu != NULL
                     ? sv_runtime_stream(server->member.runtime, SV_STREAM_MAIN, &errand->stream)
                     : SV_OK;
    if (status == SV_OK)
        status = sv_thread_start(&errand->thread, "sv-checkpoint", sv_errand_run, errand);
    errand->started = status == SV_OK;
    return status;
}

static int adopt(struct sv_server *server, struct sv_errand *staged)
{
    if (staged == NULL)
        return sv_fail(SV_EPROTO, "server %d has not read it", server->member.rank);
    uint32_t count = staged->record->entry_count;
    for (struct sv_cargo *cargo = staged->cargo; cargo < staged->cargo + count; cargo++) {
        int status = sv_version_adopt(server, cargo->context, cargo->entry->version,
                                      &cargo->entry->progress, &cargo->parts[SV_PART_WEIGHTS]);
        if (status != SV_OK)
            return status;
    }
    for (struct sv_cargo *cargo = staged->cargo; cargo < staged->cargo + count; cargo++) {
        for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++) {
            struct sv_state *state = &cargo->context->states[part];
            struct sv_allocation *old = state->memory;
            *state = (struct sv_state){ .memory = cargo->parts[part], .next = state->next };
            cargo->parts[part] = old;
        }
        sv_version_confirm(server, cargo->context->set, cargo->entry->version);
    }
    return SV_OK;
}

/* Returns SV_EAGAIN until the errand is over. */
static int advance(struct sv_errand *errand)
{
    struct sv_server *server = errand->server;
    uint32_t kind = errand->record->kind;
    if (errand->started) {
        if (!errand->finished) {
            report_when_due(errand);
            return SV_EAGAIN;
        }
        if (pthread_equal(errand->thread, pthread_self())) { /* it makes a pass as it unlocks */
            sv_runtime_wake_at(server->member.runtime, 0);
            return SV_EAGAIN;
        }
        pthread_join(errand->thread, NULL);
        if (errand->status == SV_OK && errand->record->window + 1 < errand->record->windows) {
            keep_manifest(server, errand->checkpoint);
            errand->checkpoint = NULL;
        }
        return errand->status == SV_OK ? SV_OK : sv_fail_with(errand->error);
    }
    if (errand->client == NULL && kind != SV_ERRAND_DROP)
        return SV_OK;
    /* A round that has failed may still be sending from the state that is about to go. */
    if (kind == SV_ERRAND_ADOPT && server->state_rounds > 0)
        return SV_EAGAIN;
    int status = kind == SV_ERRAND_ADOPT ? adopt(server, server->staged) : SV_OK;
    drop_staged(server);
    if (kind == SV_ERRAND_ADOPT)
        return status;
    if (kind == SV_ERRAND_DROP || errand->record->window == 0)
        keep_manifest(server, NULL);
    if (kind != SV_ERRAND_DROP)
        status = start_thread(errand);
    if (errand->started)
        report_when_due(errand);
    return errand->started ? SV_EAGAIN : status;
}

bool sv_errands_poll(struct sv_server *server)
{
    struct sv_errand *errand = server->errands;
    int status = errand != NULL ? advance(errand) : SV_EAGAIN;
    if (status == SV_EAGAIN)
        return false;
    if (status != SV_OK)
        sv_error_blame(sv_error_last(), sv_member_self(&server->member));
    DL_DELETE(server->errands, errand);
    if (status == SV_OK && errand->client != NULL && errand->record->kind == SV_ERRAND_STAGE)
        server->staged = errand;
    answer(errand, status);
    if (errand != server->staged)
        errand_free(errand);
    return true;
}

void sv_errands_cancel(struct sv_server *server, const struct sv_client *client,
                       uint64_t request_id)
{
    struct sv_errand *errand;
    DL_FOREACH(server->errands, errand)
        if (errand->client == client &&
            (request_id == 0 || request_id == errand->record->request_id))
            answer(errand, sv_error_status());
    if (request_id == 0 && client->peer == sv_peer(SV_ROLE_WORKER, 0)) {
        drop_staged(server);
        keep_manifest(server, NULL);
    }
}

void sv_errands_note_change(struct sv_server *server)
{
    struct sv_errand *errand = server->errands;
    if (errand != NULL && errand->started && errand->record->kind == SV_ERRAND_SAVE)
        answer(errand, sv_fail(SV_ECANCELED, "workers that had given it up pushed again"));
}

void sv_errand_explain(const struct sv_server *server, const struct sv_client *client,
                       uint64_t request_id)
{
    struct sv_errand *errand;
    DL_FOREACH(server->errands, errand) {
        if (errand->client != client || errand->record->request_id != request_id)
            continue;
        sv_error_append(
            sv_error_last(), "; server %d is still at work on it, and has %s %" PRIu64 " MiB",
            server->member.rank, errand->record->kind == SV_ERRAND_SAVE ? "written" : "read",
            (uint64_t)atomic_load(&errand->done_bytes) / SV_MIB);
        sv_error_blame(sv_error_last(), sv_member_self(&server->member));
    }
}

void sv_errands_free(struct sv_server *server)
{
    struct sv_errand *errand, *next;
    DL_FOREACH_SAFE(server->errands, errand, next) {
        atomic_store(&errand->stopped, true);
        if (errand->started)
            pthread_join(errand->thread, NULL);
        errand_free(errand);
    }
    drop_staged(server);
    keep_manifest(server, NULL);
}
