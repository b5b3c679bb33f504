/* The states of a block round: opening it, running it once it is due, and answering its posts. */
#include "ps/store/server/internal.h"
#include "transport/pages.h"

/* The next bytes of a round's memory. */
static void *carve(char **tail_p, size_t bytes)
{
    *tail_p += bytes;
    return bytes > 0 ? *tail_p - bytes : NULL;
}

int sv_block_round_open(struct sv_server_sequence *sequence, const struct sv_round_id *id,
                        const struct sv_path *path, const int32_t *ranks,
                        struct sv_block_round **round_p)
{
    struct sv_store_server *server = sequence->server;
    bool is_pull = ranks == NULL, relays = sv_path_ends_at_relay(path);
    size_t team_size = is_pull || path->hop == SV_HOP_FROM_RELAY ? 0 : path->rank_count;
    bool is_loop = sequence->inbox != NULL && sequence->writer_count == 1 && !is_pull && !relays;
    int32_t ends[2];
    if (is_loop) {
        ends[0] = ends[1] = sv_peer_rank(sv_writer_peer(sequence, 0));
        ranks = ends;
        team_size = 2;
    }
    size_t writers = is_pull ? 1 : team_size > 0 ? team_size : (size_t)sequence->writer_count;
    bool steps = !is_pull && !relays && sequence->rule.kind != 0;
    size_t step_bytes = steps ? sizeof(struct sv_round_step) : 0;
    size_t relay_bytes = relays ? sizeof(struct sv_relay) : 0;
    struct sv_block_round *round =
        calloc(1, sizeof(*round) + step_bytes + relay_bytes + team_size * sizeof(int32_t) +
                      writers * (sizeof(void *) + sizeof(enum sv_post_arrival)));
    if (round == NULL)
        return sv_fail_memory();
    round->id = *id;
    round->state = is_pull ? SV_BLOCK_ROUND_DUE : SV_BLOCK_ROUND_GATHERING;
    round->is_pull = is_pull;
    round->is_loop = is_loop;
    round->server = server;
    round->sequence = sequence;
    round->lane = sequence->lane;
    round->since_ns = sv_runtime_recent_ns(server->member->runtime);
    round->writer_count = (int)writers;
    char *tail = (char *)(round + 1);
    round->step = carve(&tail, step_bytes);
    round->relay = carve(&tail, relay_bytes);
    round->posts = carve(&tail, writers * sizeof(void *));
    round->arrivals = carve(&tail, writers * sizeof(enum sv_post_arrival));
    if (team_size > 0)
        round->team = memcpy(tail, ranks, team_size * sizeof(int32_t));
    if (relays)
        *round->relay =
            (struct sv_relay){ round, .executor = sv_peer_find(server->member, path->executor) };
    int status = is_pull ? SV_OK : sv_dict_add(&server->gathering, round, &round->id, sizeof(*id));
    if (status != SV_OK) {
        free(round);
        return status;
    }
    DL_APPEND(server->rounds, round);
    sequence->users++;
    *round_p = round;
    return SV_OK;
}

sv_peer_id sv_block_round_writer(const struct sv_block_round *round, int writer)
{
    return round->team != NULL ? sv_world_worker(round->sequence->world, round->team[writer])
                               : sv_writer_peer(round->sequence, writer);
}

int sv_block_round_index(const struct sv_block_round *round, sv_peer_id peer)
{
    if (round->team == NULL)
        return sv_writer_index(round->sequence, peer);
    int32_t rank = sv_peer_rank(peer);
    const int32_t *found =
        bsearch(&rank, round->team, (size_t)round->writer_count, sizeof(rank), sv_compare_ranks);
    return found != NULL && sv_peer_world(peer) == round->sequence->world
               ? (int)(found - round->team)
               : -1;
}

void sv_block_round_enter(struct sv_block_round *round, enum sv_block_round_state state)
{
    static const char *const names[] = { "gathering", "due", "parked", "running", "ended" };
    sv_assert(state > round->state ||
              (round->state == SV_BLOCK_ROUND_PARKED && state == SV_BLOCK_ROUND_DUE));
    sv_debug(&round->server->member->settings.log,
             "block %" PRIu64 " of %s %" PRIu64 " of \"%s\": %s -> %s%s%s", round->id.block,
             round->is_pull ? "version" : "round", round->id.number, round->sequence->name,
             names[round->state], names[state], round->error != NULL ? ": " : "",
             round->error != NULL ? round->error->text : "");
    sv_inbox_remove(round);
    if (round->state == SV_BLOCK_ROUND_GATHERING)
        sv_dict_remove(&round->server->gathering, &round->id, sizeof(round->id));
    else if (round->state == SV_BLOCK_ROUND_PARKED)
        DL_DELETE2(round->sequence->set->parked, round, prev_parked, next_parked);
    round->state = state;
    if (state == SV_BLOCK_ROUND_PARKED)
        DL_APPEND2(round->sequence->set->parked, round, prev_parked, next_parked);
}

static void round_free(struct sv_block_round *round)
{
    struct sv_store_server *server = round->server;
    sv_assert(round->state == SV_BLOCK_ROUND_ENDED && round->sequence->users > 0);
    if (round->version != NULL)
        sv_version_put(round->sequence->set, round->version);
    if (round->relay != NULL)
        sv_relay_close(round->relay);
    round->sequence->users--;
    server->rounds_done += round->error == NULL;
    server->rounds_failed += round->error != NULL;
    server->state_rounds -= round->uses_state;
    for (int writer = 0; writer < round->writer_count; writer++)
        sv_post_free(round->posts[writer]);
    DL_DELETE(server->rounds, round);
    sv_buffer_free(&round->pending_links);
    sv_error_free(round->error);
    free(round);
}

static void on_draining(struct sv_exec_block *block, const struct sv_error *error)
{
    sv_block_round_fail(SV_CONTAINER_OF(block, struct sv_block_round, block), error);
}

static void on_done(struct sv_exec_block *block, const struct sv_error *error)
{
    struct sv_block_round *round = SV_CONTAINER_OF(block, struct sv_block_round, block);
    sv_assert(round->state == SV_BLOCK_ROUND_RUNNING);
    sv_error_keep(&round->error, error);
    if (round->relay == NULL)
        sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
    sv_block_round_advance(round);
}

const struct sv_exec_events sv_block_round_events = { .done = on_done, .draining = on_draining };

/* A worker uses its GPU only for a block that lies on GPUs alone, its own buffers included. */
static bool runs_on_gpu(const struct sv_block_round *round)
{
    const struct sv_member *member = round->server->member;
    if (member->gpu == NULL || member->settings.role == SV_ROLE_SERVER)
        return member->gpu != NULL;
    if (round->is_pull)
        return false;
    for (int writer = 0; writer < round->writer_count; writer++)
        if (round->posts[writer] != NULL && !round->posts[writer]->record->on_gpu)
            return false;
    return true;
}

/* Whether a server executes a group's block. It can send nothing until the slowest host's input has
 * come, whereas a member has inputs of its own to send. */
static bool is_spare_share(const struct sv_block_round *round)
{
    const struct sv_server_sequence *sequence = round->sequence;
    return round->server->member->settings.role == SV_ROLE_SERVER &&
           sequence->lane->id == sequence->id;
}

struct sv_exec_spec sv_block_round_spec(const struct sv_block_round *round)
{
    const struct sv_post_record *agreed = round->first_post->record;
    return (struct sv_exec_spec){ .shape = &agreed->shape,
                                  .range = agreed->range,
                                  .dtype = agreed->dtype,
                                  .op = agreed->op,
                                  .terms = (uint32_t)agreed->terms,
                                  .on_gpu = runs_on_gpu(round),
                                  .is_bulk = agreed->is_bulk,
                                  .is_serial = round->uses_state,
                                  .is_paced = is_spare_share(round),
                                  .stored = round->shard,
                                  .stored_offset = agreed->shard_offset,
                                  .reads_stored = round->is_pull && round->relay == NULL };
}

static int plan(struct sv_block_round *round)
{
    for (int writer = 0; writer < round->writer_count; writer++) {
        struct sv_post *post = round->posts[writer];
        if (post == NULL)
            continue;
        struct sv_exec_pieces pieces = sv_post_pieces(post);
        sv_exec_add(&round->block, &post->buffers, &pieces);
    }
    struct sv_exec_spec spec = sv_block_round_spec(round);
    return sv_exec_plan(&round->server->exec, &round->block, &spec);
}

/* A block at a time, so that a large tensor's first push does not hold up the runtime. */
static void prepare_pages(const struct sv_block_round *round)
{
    const struct sv_post_record *agreed = round->first_post->record;
    if (round->version != NULL && !round->is_pull && !round->shard->region->on_gpu &&
        round->shard->bytes >= SV_FEW_PAGES_BYTES)
        sv_pages_prepare(round->shard->data + agreed->shard_offset,
                         agreed->range.count * sv_dtype_size(agreed->dtype));
}

int sv_lane_of_peer(struct sv_store_server *server, uint64_t peer, struct sv_lane **lane_p)
{
    *lane_p = sv_dict_obtain(&server->peer_lanes, &peer, sizeof(peer), sizeof(**lane_p));
    return *lane_p != NULL ? SV_OK : sv_fail_memory();
}

/* In one lane, every receiver of an all-to-all would read from the earliest senders first. */
static int take_senders_lane(struct sv_block_round *round)
{
    if (round->team == NULL || round->writer_count != 2)
        return SV_OK;
    bool is_first = sv_block_round_writer(round, 0) == round->server->member->self;
    return sv_lane_of_peer(round->server, sv_block_round_writer(round, is_first), &round->lane);
}

static bool is_placed(const struct sv_block_round *round)
{
    for (int writer = 0; round->sequence->inbox != NULL && writer < round->writer_count; writer++)
        if (round->posts[writer] != NULL && round->posts[writer]->record->is_placed)
            return true;
    return false;
}

/* Hand a round that is due to the executor. Returns SV_EAGAIN if it must wait for its version. */
static int start(struct sv_block_round *round)
{
    const struct sv_server_sequence *sequence = round->sequence;
    if (is_placed(round)) {
        sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
        return SV_OK;
    }
    if (sequence->keep > 0)
        SV_TRY(sv_version_acquire(round));
    bool is_part = sequence->owner != NULL;
    bool steps = round->step != NULL &&
                 (round->first_post->record->step > 0 || sv_has_part(sequence, SV_PART_MASTER));
    round->uses_state = is_part || steps;
    round->server->state_rounds += round->uses_state;
    if (is_part)
        SV_TRY(sv_state_acquire_part(round));
    SV_TRY(take_senders_lane(round));
    SV_TRY(plan(round));
    /* After the plan, so that boxes that are wrong leave the state as it is. */
    if (steps)
        SV_TRY(sv_state_acquire_step(round));
    round->server->state_changes += round->uses_state && !round->is_pull;
    prepare_pages(round);
    bool runs = sv_exec_start(&round->block, &round->lane->queue,
                              steps ? &round->step->given : NULL, &sv_block_round_events);
    sv_block_round_enter(round, runs ? SV_BLOCK_ROUND_RUNNING : SV_BLOCK_ROUND_ENDED);
    return SV_OK;
}

/* A worker's streams may be parked while it works on the CPU, so it must make no CUDA call for
 * another worker's GPU memory. Clearing a key's `direct` has that memory's owner make the copy. */
static void leave_gpus_to_owners(const struct sv_block_round *round)
{
    const struct sv_member *member = round->server->member;
    if (member->gpu == NULL || runs_on_gpu(round))
        return;
    for (int writer = 0; writer < round->writer_count; writer++) {
        const struct sv_post *post = round->posts[writer];
        if (post == NULL || post->sender == member->self || !sv_link_maps(post->link))
            continue;
        for (uint32_t i = 0; i < post->record->piece_count; i++)
            post->record->pieces[i].key.direct &= !post->record->pieces[i].key.on_gpu;
    }
}

/* Do the next thing for a round that is due, and has not failed. */
static int run(struct sv_block_round *round)
{
    if (round->state == SV_BLOCK_ROUND_DUE)
        leave_gpus_to_owners(round);
    if (round->relay == NULL) {
        int status = round->state == SV_BLOCK_ROUND_DUE ? start(round) : SV_OK;
        if (status == SV_EAGAIN)
            sv_block_round_enter(round, SV_BLOCK_ROUND_PARKED);
        return status;
    }
    if (round->state == SV_BLOCK_ROUND_DUE)
        sv_block_round_enter(round, SV_BLOCK_ROUND_RUNNING);
    SV_TRY(sv_relay_advance(round->relay));
    sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
    return SV_OK;
}

/* Tell the relays that wait for the rest of their teams. This may end the round. */
static void fail_gathering(struct sv_block_round *round)
{
    struct sv_failed_record failed = { round->id };
    struct sv_link **links = (void *)sv_buffer_data(&round->pending_links);
    for (size_t i = 0; i < sv_buffer_bytes(&round->pending_links) / sizeof(void *); i++)
        sv_record_send(links[i], SV_RECORD_FAILED, &failed, sizeof(failed), round->error);
    sv_buffer_free(&round->pending_links);
    /* Other failed rounds go on gathering, so that late writers get their error. But a member that
     * disagrees will never post this block, and every member hears of a mismatch in block 0. */
    if (round->error->status == SV_EMISMATCH && (round->id.block & SV_SALTED_BIT))
        sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
}

void sv_block_round_advance(struct sv_block_round *round)
{
    bool is_gathering = round->state == SV_BLOCK_ROUND_GATHERING;
    int status = !is_gathering && round->error == NULL ? run(round) : SV_OK;
    if (status != SV_OK && status != SV_EAGAIN)
        sv_error_keep(&round->error, sv_error_caught());
    if (round->error == NULL && round->state != SV_BLOCK_ROUND_ENDED)
        return;
    bool is_forwarded = round->error != NULL && round->relay != NULL && sv_relay_stop(round->relay);
    if (is_gathering)
        fail_gathering(round);
    else if (round->state != SV_BLOCK_ROUND_ENDED && !is_forwarded &&
             !sv_exec_cancel(&round->block, round->error))
        sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
    if (round->error == NULL && !round->is_pull && round->version != NULL)
        round->version->blocks_written++;
    for (int writer = 0; writer < round->writer_count; writer++) {
        struct sv_post *post = round->posts[writer];
        if (post != NULL && !post->is_answered && !sv_exec_holds(&round->block, &post->buffers))
            sv_post_answer(post);
        sv_assert(post == NULL || post->is_answered || round->state == SV_BLOCK_ROUND_RUNNING);
    }
    if (round->state == SV_BLOCK_ROUND_ENDED)
        round_free(round);
}

void sv_block_round_fail(struct sv_block_round *round, const struct sv_error *why)
{
    sv_assert(why != NULL);
    sv_error_keep(&round->error, why);
    sv_block_round_advance(round);
}

void sv_block_rounds_end(const struct sv_server_sequence *deleted)
{
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE(deleted->users > 0 ? deleted->server->rounds : NULL, round, next) {
        if (round->sequence != deleted)
            continue;
        sv_peer_id user = round->is_pull ? round->posts[0]->sender : sv_writer_peer(deleted, 0);
        if (round->state == SV_BLOCK_ROUND_GATHERING)
            sv_block_round_enter(round, SV_BLOCK_ROUND_DUE); /* no post will reach it */
        sv_block_round_fail(round, sv_error_new(SV_EINVAL, "%s", sv_deleted_text(user)));
    }
}

void sv_block_rounds_free(struct sv_store_server *server)
{
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE(server->rounds, round, next) {
        sv_block_round_enter(round, SV_BLOCK_ROUND_ENDED);
        round_free(round);
    }
    sv_dict_free(&server->gathering, NULL);
    sv_buffer_free(&server->draft);
}
