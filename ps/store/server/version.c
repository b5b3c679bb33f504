/* The stored versions of a set, and the pins that readers hold on them.
 *
 * A writer commits a version on every server once all have answered its push, and starts its next
 * push only then. So when a later round begins here, a version that is not committed never will
 * be. Committed versions beyond `keep` go as soon as no pin or pull holds them. While one stays,
 * the next push waits, for one lease at most, and then the readers lose it. */
#include <inttypes.h>
#include <stdlib.h>

#include "ps/store/server/server.h"

void sv_context_stir(struct sv_server *server, struct sv_context *context)
{
    if (!context->stirred)
        DL_APPEND(server->stirred, context);
    context->stirred = true;
}

struct sv_version *sv_version_newest(const struct sv_context *set)
{
    return set->committed != NULL ? set->committed->prev : NULL;
}

static uint64_t newest(const struct sv_context *context)
{
    return context->committed != NULL ? sv_version_newest(context)->number : 0;
}

/* version may be NULL. */
static struct sv_stored *find_shard(const struct sv_version *version,
                                    const struct sv_context *tensor)
{
    struct sv_stored *shard = NULL;
    if (version != NULL)
        HASH_FIND_PTR(version->shards, &tensor, shard);
    return shard;
}

static struct sv_progress progress_of(const struct sv_context *tensor)
{
    const struct sv_stored *shard = find_shard(sv_version_newest(tensor->set), tensor);
    return shard != NULL ? shard->progress : (struct sv_progress){ 0 };
}

struct sv_allocation *sv_version_shard(const struct sv_version *version,
                                       const struct sv_context *tensor)
{
    const struct sv_stored *shard = find_shard(version, tensor);
    return shard != NULL ? shard->memory : NULL;
}

static void release_shard(struct sv_transport *transport, const struct sv_stored *shard)
{
    struct sv_context *tensor = shard->tensor;
    tensor->dependents--;
    if (tensor->spare == NULL)
        tensor->spare = shard->memory;
    else if (tensor->family == NULL)
        sv_allocation_discard(transport, shard->memory);
    else
        sv_allocation_free(transport, shard->memory);
}

static void version_free(struct sv_transport *transport, struct sv_version *version)
{
    struct sv_stored *shard = version->shards, *next;
    HASH_CLEAR(hh, version->shards);
    for (; shard != NULL; shard = next) {
        next = shard->hh.next;
        if (transport != NULL)
            release_shard(transport, shard);
        free(shard);
    }
    free(version);
}

static void free_if_unused(struct sv_server *server, struct sv_version *version)
{
    if (!version->listed && version->rounds == 0)
        version_free(server->member.transport, version);
}

static void unlist(struct sv_server *server, struct sv_version *version)
{
    version->listed = false;
    free_if_unused(server, version);
}

static bool held(const struct sv_context *context, const struct sv_version *version)
{
    const struct sv_pin *pin;
    DL_FOREACH(context->pins, pin)
        if (pin->floor != 0 && pin->floor <= version->number)
            return true;
    return version->rounds > 0;
}

static void expire_readers(struct sv_server *server, struct sv_context *context,
                           const struct sv_version *version)
{
    struct sv_pin *pin;
    DL_FOREACH(context->pins, pin)
        if (pin->floor != 0 && pin->floor <= version->number)
            pin->floor = UINT64_MAX;
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE2(server->rounds, round, next, next_of_all) {
        if (round->version == version) {
            sv_error_init(sv_error_last(), SV_EVERSION,
                          "the pull outlasted its lease, and a writer needed the room; "
                          "raise keep, or pull a newer version");
            sv_block_round_fail(round);
        }
    }
}

static void drop_old_versions(struct sv_server *server, struct sv_context *context, bool by_force)
{
    while (context->committed != NULL && context->committed_count > context->keep &&
           (by_force || !held(context, context->committed))) {
        struct sv_version *oldest = context->committed;
        if (held(context, oldest))
            expire_readers(server, context, oldest);
        DL_DELETE(context->committed, oldest);
        context->committed_count--;
        unlist(server, oldest);
    }
}

static void commit_writing(struct sv_server *server, struct sv_context *context)
{
    for (struct sv_stored *shard = context->writing->shards; shard != NULL; shard = shard->hh.next)
        sv_state_commit(shard->tensor, context->writing->number);
    DL_APPEND(context->committed, context->writing);
    context->writing = NULL;
    context->committed_count++;
    drop_old_versions(server, context, false);
    sv_context_stir(server, context);
}

void sv_version_confirm(struct sv_server *server, struct sv_context *set, uint64_t number)
{
    if (set->owner != NULL)
        sv_state_commit(set, number);
    else if (set->writing != NULL && set->writing->number == number)
        commit_writing(server, set);
}

/* Whether every writer is still there to make another version. */
static int check_writers(const struct sv_server *server, const struct sv_context *context)
{
    for (int slot = 0; slot < context->writer_count && server->clients_gone > 0; slot++) {
        const struct sv_client *writer = sv_client_find(server, sv_context_writer(context, slot));
        if (writer != NULL && writer->gone) {
            sv_fail_with(writer->why_gone);
            return sv_fail_within("it will never be written");
        }
    }
    return SV_OK;
}

static int fail_restarted(const struct sv_server *server)
{
    return sv_fail(SV_EVERSION,
                   "server %d has been restarted since; load a checkpoint, or push again",
                   server->member.rank);
}

static int find_for_pull(const struct sv_block_round *round, struct sv_version **version_p)
{
    struct sv_context *context = round->context->set;
    /* The writer's commit is on its way, or the writer died before it had told every server. */
    if (round->first_post->record->is_committed)
        sv_version_confirm(round->server, context, round->id.number);
    struct sv_version *version;
    DL_SEARCH_SCALAR(context->committed, version, number, round->id.number);
    if (version != NULL) {
        *version_p = version;
        return SV_OK;
    }
    if (sv_epoch_of(round->id.number) < round->server->member.incarnation)
        return fail_restarted(round->server);
    if (context->committed != NULL && round->id.number < newest(context))
        return sv_fail(SV_EVERSION,
                       "it was dropped or never committed; server %d holds versions %" PRIu64
                       " to %" PRIu64 " (keep is %u)",
                       round->server->member.rank, context->committed->number, newest(context),
                       context->keep);
    int status = check_writers(round->server, context);
    return status != SV_OK ? status : SV_EAGAIN;
}

/* Drop the version being written, unless it has this number. Returns whether it has. */
static bool keep_writing(struct sv_server *server, struct sv_context *set, uint64_t number)
{
    if (set->writing != NULL && set->writing->number != number) {
        unlist(server, set->writing);
        set->writing = NULL;
    }
    return set->writing != NULL;
}

static int begin_writing(struct sv_server *server, struct sv_context *set, uint64_t number)
{
    if (keep_writing(server, set, number))
        return SV_OK;
    set->writing = malloc(sizeof(*set->writing));
    if (set->writing == NULL)
        return sv_fail_memory();
    *set->writing = (struct sv_version){ .number = number, .listed = true };
    return SV_OK;
}

static int find_for_push(const struct sv_block_round *round, struct sv_version **version_p)
{
    struct sv_server *server = round->server;
    struct sv_context *context = round->context->set;
    if (keep_writing(server, context, round->id.number)) {
        *version_p = context->writing;
        return SV_OK;
    }
    drop_old_versions(server, context, false);
    if (context->committed_count > context->keep) {
        const struct sv_settings *settings = &server->member.settings;
        uint64_t lease_ms = context->lease_ms != 0
                                ? context->lease_ms
                                : sv_min(settings->heartbeat_ms, settings->timeout_ms / 2);
        if (context->lease_ends_ns == 0)
            context->lease_ends_ns = sv_deadline_ns(lease_ms);
        sv_context_stir(server, context);
        return SV_EAGAIN;
    }
    int status = begin_writing(server, context, round->id.number);
    *version_p = context->writing;
    return status;
}

/* Takes the memory over. */
static int add_shard(struct sv_version *version, struct sv_context *tensor,
                     struct sv_progress progress, struct sv_allocation **memory_p)
{
    struct sv_stored *shard = malloc(sizeof(*shard));
    if (shard == NULL)
        return sv_fail_memory();
    *shard = (struct sv_stored){ .tensor = tensor, .memory = *memory_p, .progress = progress };
    HASH_ADD_PTR(version->shards, tensor, shard);
    if (shard->hh.tbl == NULL) {
        free(shard);
        return sv_fail_memory();
    }
    tensor->dependents++;
    *memory_p = NULL;
    return SV_OK;
}

int sv_version_acquire(struct sv_block_round *round)
{
    struct sv_context *tensor = round->context;
    int status = round->is_pull ? find_for_pull(round, &round->version)
                                : find_for_push(round, &round->version);
    if (round->version == NULL)
        return status;
    round->version->rounds++;
    round->shard = sv_version_shard(round->version, tensor);
    if (round->shard != NULL)
        return SV_OK;
    if (round->is_pull)
        return sv_fail(SV_EVERSION, "that version of its set was published without it");
    if (tensor->spare == NULL)
        status = sv_part_alloc(round->server, tensor, SV_PART_WEIGHTS, &tensor->spare);
    round->shard = tensor->spare;
    const struct sv_post_record *terms = round->first_post->record;
    struct sv_progress progress =
        terms->step > 0 ? (struct sv_progress){ terms->step, terms->hyper } : progress_of(tensor);
    return status == SV_OK ? add_shard(round->version, tensor, progress, &tensor->spare) : status;
}

void sv_version_put(struct sv_server *server, struct sv_context *set, struct sv_version *version)
{
    version->rounds--;
    free_if_unused(server, version);
    if (set->committed_count > set->keep)
        sv_context_stir(server, set);
}

int sv_version_adopt(struct sv_server *server, struct sv_context *context, uint64_t number,
                     const struct sv_progress *progress, struct sv_allocation **shard_p)
{
    int status = begin_writing(server, context->set, number);
    return status == SV_OK && *shard_p != NULL
               ? add_shard(context->set->writing, context, *progress, shard_p)
               : status;
}

void sv_version_commit(struct sv_server *server, struct sv_client *client,
                       struct sv_context *context, const struct sv_note *note)
{
    if (context->owner != NULL) {
        sv_state_commit(context, note->round.number);
        sv_client_answer(client, note->request_id, SV_OK, note->round.number);
        return;
    }
    /* A server that has no block of the set still counts its versions, for the readers' pins. */
    if (note->round.block == 0 && newest(context) < note->round.number)
        begin_writing(server, context, note->round.number);
    struct sv_version *version = context->writing;
    if (version != NULL && version->number == note->round.number &&
        version->blocks_written == note->round.block)
        commit_writing(server, context);
    int status = newest(context) == note->round.number
                     ? SV_OK
                     : sv_fail(SV_EVERSION, "server %d does not hold all of that version",
                               server->member.rank);
    sv_client_answer(client, note->request_id, status, note->round.number);
}

void sv_version_recall(struct sv_server *server, struct sv_client *client,
                       struct sv_context *context, const struct sv_note *note)
{
    struct sv_context *set = context->set;
    sv_version_confirm(server, set, note->round.number);
    struct sv_progress progress = progress_of(context);
    bool has_it = context == set || find_shard(sv_version_newest(set), context) != NULL;
    uint64_t number = context->owner != NULL ? context->last_assign : has_it ? newest(set) : 0;
    sv_client_reply(client, note->request_id, number, &progress, sizeof(progress));
}

int sv_pin_open(struct sv_server *server, struct sv_client *client, struct sv_context *context,
                const struct sv_note *note)
{
    const struct sv_member *member = &server->member;
    if (note->round.block != 0 && context->committed == NULL &&
        context->id <= sv_member_peer_info(member, sv_member_self(member))->claims) {
        sv_client_answer(client, note->request_id, fail_restarted(server), 0);
        return SV_OK;
    }
    struct sv_pin *pin = malloc(sizeof(*pin));
    if (pin == NULL)
        return sv_fail_memory();
    *pin = (struct sv_pin){ .request_id = note->request_id,
                            .above = note->round.number,
                            .client = client,
                            .context = context };
    HASH_ADD(hh, client->pins, request_id, sizeof(pin->request_id), pin);
    if (pin->hh.tbl == NULL) {
        free(pin);
        return sv_fail_memory();
    }
    DL_APPEND(context->pins, pin);
    sv_context_stir(server, context);
    return SV_OK;
}

void sv_pin_close(struct sv_server *server, struct sv_pin *pin)
{
    if (pin->floor == 0)
        sv_client_answer(pin->client, pin->request_id, sv_error_status(), 0);
    HASH_DEL(pin->client->pins, pin);
    DL_DELETE(pin->context->pins, pin);
    sv_context_stir(server, pin->context);
    free(pin);
}

static void answer_pins(struct sv_server *server, struct sv_context *context)
{
    struct sv_pin *pin, *next;
    DL_FOREACH_SAFE(context->pins, pin, next) {
        if (pin->floor > 0)
            continue;
        pin->floor = newest(context) > pin->above ? newest(context) : 0;
        if (pin->floor > 0)
            sv_client_answer(pin->client, pin->request_id, SV_OK, pin->floor);
        else if (check_writers(server, context) != SV_OK)
            sv_pin_close(server, pin);
    }
}

/* Try again whatever waits on the context. Returns whether a push still waits for a lease. */
static bool revisit(struct sv_server *server, struct sv_context *context)
{
    answer_pins(server, context);
    bool lease_over = context->lease_ends_ns != 0 && sv_now_ns() >= context->lease_ends_ns;
    drop_old_versions(server, context, lease_over);
    if (context->committed_count <= context->keep)
        context->lease_ends_ns = 0;
    struct sv_block_round *round;
    int parked;
    DL_COUNT(context->parked, round, parked);
    while (parked-- > 0)
        sv_block_round_begin(
            context->parked); /* which moves it to the end if it still has to wait */
    return context->lease_ends_ns != 0;
}

bool sv_versions_poll(struct sv_server *server)
{
    bool worked = false;
    struct sv_context *context, *next;
    DL_FOREACH_SAFE(server->stirred, context, next) {
        if (revisit(server, context)) {
            sv_runtime_wake_at(server->member.runtime, context->lease_ends_ns);
            continue;
        }
        DL_DELETE(server->stirred, context);
        context->stirred = false;
        worked = true;
    }
    return worked;
}

/* version may be NULL. */
static void remove_shard(struct sv_server *server, struct sv_version *version,
                         const struct sv_context *tensor)
{
    struct sv_stored *shard = find_shard(version, tensor);
    if (shard == NULL)
        return;
    HASH_DEL(version->shards, shard);
    release_shard(server->member.transport, shard);
    free(shard);
}

void sv_versions_remove(struct sv_server *server, struct sv_context *tensor)
{
    struct sv_version *version;
    DL_FOREACH(tensor->set->committed, version)
        remove_shard(server, version, tensor);
    remove_shard(server, tensor->set->writing, tensor);
}

void sv_versions_free(struct sv_context *context)
{
    /* Any shards that they still have go with the transport. */
    struct sv_version *version, *next;
    DL_FOREACH_SAFE(context->committed, version, next)
        version_free(NULL, version);
    if (context->writing != NULL)
        version_free(NULL, context->writing);
}
