/* The stored versions of a set.
 *
 * A writer commits a version on every server once all have answered its push, and starts its next
 * push only then. So when a later round begins here, a version that is not committed never will
 * be. Committed versions beyond `keep` go as soon as no pin or pull holds them. While one stays,
 * the next push waits, for one lease at most, and then the readers lose it. */
#include "ps/store/server/internal.h"

/* This server's share of one tensor in one version. */
struct sv_stored {
    struct sv_server_sequence *tensor;
    struct sv_allocation *memory;
    struct sv_progress progress;
};

void sv_versions_stir(struct sv_server_sequence *set)
{
    if (!set->is_stirred)
        DL_APPEND2(set->server->stirred, set, prev_stirred, next_stirred);
    set->is_stirred = true;
}

struct sv_version *sv_version_newest(const struct sv_server_sequence *set)
{
    return set->committed != NULL ? set->committed->prev : NULL;
}

static uint64_t newest(const struct sv_server_sequence *set)
{
    return set->committed != NULL ? sv_version_newest(set)->number : 0;
}

/* version may be NULL. */
static struct sv_stored *find_shard(const struct sv_version *version,
                                    const struct sv_server_sequence *tensor)
{
    return version != NULL ? sv_dict_find(&version->shards, &tensor, sizeof(void *)) : NULL;
}

static struct sv_progress progress_of(const struct sv_server_sequence *tensor)
{
    const struct sv_stored *shard = find_shard(sv_version_newest(tensor->set), tensor);
    return shard != NULL ? shard->progress : (struct sv_progress){ 0 };
}

struct sv_allocation *sv_version_shard(const struct sv_version *version,
                                       const struct sv_server_sequence *tensor)
{
    const struct sv_stored *shard = find_shard(version, tensor);
    return shard != NULL ? shard->memory : NULL;
}

/* The memory becomes the tensor's spare, unless it has one. */
static void shard_free(void *item)
{
    struct sv_stored *shard = item;
    struct sv_server_sequence *tensor = shard->tensor;
    tensor->dependents--;
    if (tensor->spare == NULL)
        tensor->spare = shard->memory;
    else if (tensor->is_deleted)
        sv_allocation_discard(tensor->server->member->transport, shard->memory);
    else
        sv_allocation_free(tensor->server->member->transport, shard->memory);
    free(shard);
}

static void free_if_unused(struct sv_version *version)
{
    if (version->state != SV_VERSION_DROPPED || version->users > 0)
        return;
    sv_dict_free(&version->shards, shard_free);
    free(version);
}

/* The caller has moved it between the set's lists. A version that is dropped may be freed. */
static void enter(const struct sv_server_sequence *set, struct sv_version *version,
                  enum sv_version_state state)
{
    static const char *const names[] = { "writing", "committed", "dropped" };
    sv_assert(state > version->state && set->writing != version);
    sv_debug(&set->server->member->settings.log, "version %" PRIu64 " of \"%s\": %s -> %s",
             version->number, set->name, names[version->state], names[state]);
    version->state = state;
    free_if_unused(version);
}

static bool held(const struct sv_server_sequence *set, const struct sv_version *version)
{
    return version->users > 0 || sv_pins_hold(set, version->number);
}

static void expire_readers(struct sv_server_sequence *set, const struct sv_version *version)
{
    sv_pins_expire(set, version->number);
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE(set->server->rounds, round, next)
        if (round->version == version)
            sv_block_round_fail(round, sv_error_new(SV_EVERSION,
                                                    "the pull outlasted its lease, and a writer "
                                                    "needed the room; raise keep, or pull a newer "
                                                    "version"));
}

static void drop_old_versions(struct sv_server_sequence *set, bool by_force)
{
    while (set->committed != NULL && set->committed_count > set->keep &&
           (by_force || !held(set, set->committed))) {
        struct sv_version *oldest = set->committed;
        if (held(set, oldest))
            expire_readers(set, oldest);
        DL_DELETE(set->committed, oldest);
        set->committed_count--;
        enter(set, oldest, SV_VERSION_DROPPED);
    }
}

void sv_version_confirm(struct sv_server_sequence *set, uint64_t number)
{
    struct sv_version *version = set->writing;
    if (set->owner != NULL)
        sv_state_commit(set, number);
    if (set->owner != NULL || version == NULL || version->number != number)
        return;
    const struct sv_stored *shard;
    SV_DICT_EACH(shard, &version->shards)
        sv_state_commit(shard->tensor, number);
    set->writing = NULL;
    DL_APPEND(set->committed, version);
    set->committed_count++;
    enter(set, version, SV_VERSION_COMMITTED);
    drop_old_versions(set, false);
    sv_versions_stir(set);
}

int sv_versions_check_writers(const struct sv_server_sequence *set)
{
    if (sv_peers_all_present(set->server->member, 0))
        return SV_OK;
    for (int writer = 0; writer < set->writer_count; writer++) {
        const struct sv_peer *peer = sv_peer_find(set->server->member, sv_writer_peer(set, writer));
        if (peer != NULL && sv_peer_is_lost(peer))
            return sv_fail_with(
                sv_error_prefix(sv_error_clone(sv_peer_error(peer)), "it will never be written"));
    }
    return SV_OK;
}

int sv_versions_fail_restarted(const struct sv_store_server *server)
{
    return sv_fail(SV_EVERSION,
                   "server %d has been restarted since; load a checkpoint, or push again",
                   server->member->rank);
}

static int find_for_pull(struct sv_block_round *round)
{
    struct sv_server_sequence *set = round->sequence->set;
    /* The writer's commit is on its way, or the writer died before it had told every server. */
    if (round->first_post->record->is_committed)
        sv_version_confirm(set, round->id.number);
    DL_SEARCH_SCALAR(set->committed, round->version, number, round->id.number);
    if (round->version != NULL)
        return SV_OK;
    if (sv_epoch_of(round->id.number) < round->server->member->incarnation)
        return sv_versions_fail_restarted(round->server);
    if (set->committed != NULL && round->id.number < newest(set))
        return sv_fail(SV_EVERSION,
                       "it was dropped or never committed; server %d holds versions %" PRIu64
                       " to %" PRIu64 " (keep is %u)",
                       round->server->member->rank, set->committed->number, newest(set), set->keep);
    SV_TRY(sv_versions_check_writers(set));
    return SV_EAGAIN;
}

/* Drop the version being written, unless it has this number. Returns whether it has. */
static bool keep_writing(struct sv_server_sequence *set, uint64_t number)
{
    struct sv_version *version = set->writing;
    if (version != NULL && version->number != number) {
        set->writing = NULL;
        enter(set, version, SV_VERSION_DROPPED);
    }
    return set->writing != NULL;
}

static int begin_writing(struct sv_server_sequence *set, uint64_t number)
{
    if (keep_writing(set, number))
        return SV_OK;
    set->writing = malloc(sizeof(*set->writing));
    if (set->writing == NULL)
        return sv_fail_memory();
    *set->writing = (struct sv_version){ .number = number, .state = SV_VERSION_WRITING };
    return SV_OK;
}

static int find_for_push(struct sv_block_round *round)
{
    struct sv_server_sequence *set = round->sequence->set;
    if (keep_writing(set, round->id.number)) {
        round->version = set->writing;
        return SV_OK;
    }
    drop_old_versions(set, false);
    if (set->committed_count > set->keep) {
        const struct sv_settings *settings = &round->server->member->settings;
        uint64_t lease_ms = set->lease_ms != 0
                                ? set->lease_ms
                                : sv_min(settings->heartbeat_ms, settings->timeout_ms / 2);
        if (set->lease_ends_ns == 0)
            set->lease_ends_ns = sv_deadline_ns(lease_ms);
        sv_versions_stir(set);
        return SV_EAGAIN;
    }
    SV_TRY(begin_writing(set, round->id.number));
    round->version = set->writing;
    return SV_OK;
}

/* Takes the memory over. */
static int add_shard(struct sv_version *version, struct sv_server_sequence *tensor,
                     struct sv_progress progress, struct sv_allocation **memory_p)
{
    struct sv_stored *shard =
        sv_dict_obtain(&version->shards, &tensor, sizeof(void *), sizeof(*shard));
    if (shard == NULL)
        return SV_ENOMEM;
    *shard = (struct sv_stored){ .tensor = tensor, .memory = *memory_p, .progress = progress };
    tensor->dependents++;
    *memory_p = NULL;
    return SV_OK;
}

/* version may be NULL. */
static void remove_shard(struct sv_version *version, const struct sv_server_sequence *tensor)
{
    if (find_shard(version, tensor) != NULL)
        shard_free(sv_dict_remove(&version->shards, &tensor, sizeof(void *)));
}

int sv_version_acquire(struct sv_block_round *round)
{
    struct sv_server_sequence *tensor = round->sequence;
    SV_TRY(round->is_pull ? find_for_pull(round) : find_for_push(round));
    round->version->users++;
    round->shard = sv_version_shard(round->version, tensor);
    if (round->shard != NULL)
        return SV_OK;
    if (round->is_pull)
        return sv_fail(SV_EVERSION, "that version of its set was published without it");
    if (tensor->spare == NULL)
        SV_TRY(sv_part_alloc(tensor, SV_PART_WEIGHTS, &tensor->spare));
    round->shard = tensor->spare;
    const struct sv_post_record *agreed = round->first_post->record;
    struct sv_progress progress = agreed->step > 0
                                      ? (struct sv_progress){ agreed->step, agreed->hyper }
                                      : progress_of(tensor);
    return add_shard(round->version, tensor, progress, &tensor->spare);
}

void sv_version_put(struct sv_server_sequence *set, struct sv_version *version)
{
    sv_assert(version->users > 0);
    version->users--;
    free_if_unused(version);
    if (set->committed_count > set->keep)
        sv_versions_stir(set);
}

int sv_version_adopt(struct sv_snapshot *snapshot)
{
    struct sv_server_sequence *tensor = snapshot->sequence;
    struct sv_allocation **weights_p = &snapshot->parts[SV_PART_WEIGHTS];
    SV_TRY(begin_writing(tensor->set, snapshot->version));
    if (*weights_p == NULL)
        return SV_OK;
    /* An attempt that never committed may have left a shard under the same number. */
    if (tensor->set->writing->users > 0)
        return SV_EAGAIN;
    remove_shard(tensor->set->writing, tensor);
    return add_shard(tensor->set->writing, tensor, snapshot->progress, weights_p);
}

static int commit(struct sv_server_sequence *set, const struct sv_commit_record *request)
{
    if (set->owner != NULL) {
        sv_state_commit(set, request->version);
        return SV_OK;
    }
    /* A server that has no block of the set still counts its versions, for the readers' pins. */
    if (request->block_count == 0 && newest(set) < request->version)
        begin_writing(set, request->version);
    if (set->writing != NULL && set->writing->blocks_written == request->block_count)
        sv_version_confirm(set, request->version);
    if (newest(set) == request->version)
        return SV_OK;
    return sv_fail(SV_EVERSION, "server %d does not hold all of that version",
                   set->server->member->rank);
}

int sv_version_commit(struct sv_server_sequence *set, const struct sv_record *record)
{
    sv_record_answer(record, sv_error_of(commit(set, record->data)), NULL, 0);
    return SV_OK;
}

int sv_version_recall(struct sv_server_sequence *sequence, const struct sv_record *record)
{
    const struct sv_recall_record *request = record->data;
    struct sv_server_sequence *set = sequence->set;
    sv_version_confirm(set, request->last_whole);
    struct sv_recall_answer answer = { .progress = progress_of(sequence) };
    if (sequence->owner != NULL)
        answer.version = sequence->last_assign;
    else if (sequence == set || find_shard(sv_version_newest(set), sequence) != NULL)
        answer.version = newest(set);
    sv_record_answer(record, NULL, &answer, sizeof(answer));
    return SV_OK;
}

/* Try again whatever waits on the set. Returns whether a push still waits for a lease. */
static bool revisit(struct sv_server_sequence *set)
{
    sv_pins_answer(set);
    bool lease_over = set->lease_ends_ns != 0 && sv_now_ns() >= set->lease_ends_ns;
    drop_old_versions(set, lease_over);
    if (set->committed_count <= set->keep)
        set->lease_ends_ns = 0;
    struct sv_block_round *round;
    int parked;
    DL_COUNT2(set->parked, round, parked, next_parked);
    while (parked-- > 0) {
        round = set->parked;
        sv_block_round_enter(round, SV_BLOCK_ROUND_DUE);
        sv_block_round_advance(round); /* which parks it at the end if it still has to wait */
    }
    return set->lease_ends_ns != 0;
}

bool sv_versions_poll(struct sv_store_server *server)
{
    bool worked = false;
    struct sv_server_sequence *set, *next;
    DL_FOREACH_SAFE2(server->stirred, set, next, next_stirred) {
        if (revisit(set)) {
            sv_runtime_wake_at(server->member->runtime, set->lease_ends_ns);
            continue;
        }
        DL_DELETE2(server->stirred, set, prev_stirred, next_stirred);
        set->is_stirred = false;
        worked = true;
    }
    return worked;
}

void sv_versions_remove(struct sv_server_sequence *tensor)
{
    struct sv_version *version;
    DL_FOREACH(tensor->set->committed, version)
        remove_shard(version, tensor);
    remove_shard(tensor->set->writing, tensor);
}

void sv_versions_free(struct sv_server_sequence *set)
{
    if (set->writing != NULL) /* so that one loop frees them all */
        DL_APPEND(set->committed, set->writing);
    struct sv_version *version, *next;
    DL_FOREACH_SAFE(set->committed, version, next) {
        sv_dict_free(&version->shards, free); /* their memory goes with the transport */
        free(version);
    }
}
