/* The life of a round: gathering posts, beginning, failing and ending. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"
#include "transport/pages.h"

static int round_open(struct sv_server *server, struct sv_context *context,
                      const struct sv_round_id *id, bool is_pull, struct sv_block_round **round_p)
{
    size_t slots = is_pull ? 1 : (size_t)context->writer_count;
    struct sv_block_round *round =
        calloc(1, sizeof(*round) + slots * (sizeof(void *) + sizeof(bool)));
    if (round == NULL)
        return sv_fail_memory();
    round->id = *id;
    round->server = server;
    round->context = context;
    round->lane = context->lane;
    round->is_pull = is_pull;
    round->since_ns = sv_runtime_recent_ns(server->member.runtime);
    round->slot_count = (int)slots;
    round->posts = (struct sv_post **)(round + 1);
    round->seen = (bool *)(round->posts + slots);
    round->gathering = !is_pull;
    int status = is_pull ? SV_OK : sv_index_add(&server->gathering_by_id, round, sizeof(*id));
    if (status != SV_OK) {
        free(round);
        return status;
    }
    DL_APPEND2(server->rounds, round, prev_of_all, next_of_all);
    context->rounds++;
    *round_p = round;
    return SV_OK;
}

static void stop_gathering(struct sv_block_round *round)
{
    if (round->gathering)
        sv_index_remove(&round->server->gathering_by_id, round, sizeof(round->id));
    round->gathering = false;
}

static void round_free(struct sv_block_round *round)
{
    stop_gathering(round);
    sv_block_round_enqueue(round, NULL);
    if (round->version != NULL)
        sv_version_put(round->server, round->context->set, round->version);
    round->context->rounds--;
    round->server->rounds_done += !round->failed;
    round->server->rounds_failed += round->failed;
    round->server->state_rounds -= round->uses_state;
    struct sv_cell *cell, *next;
    DL_FOREACH_SAFE(round->cells, cell, next)
        free(cell);
    for (int slot = 0; slot < round->slot_count; slot++)
        sv_post_free(round->posts[slot]);
    DL_DELETE2(round->server->rounds, round, prev_of_all, next_of_all);
    free(round->fault);
    free(round);
}

void sv_block_round_enqueue(struct sv_block_round *round, struct sv_block_round **queue)
{
    if (round->queue != NULL)
        DL_DELETE(*round->queue, round);
    round->queue = queue;
    if (queue != NULL)
        DL_APPEND(*queue, round);
}

void sv_block_round_note_failure(struct sv_block_round *round)
{
    if (round->failed)
        return;
    round->failed = true;
    round->fault = sv_fault_keep(&round->fault_bytes);
    round->cutting = NULL;
    sv_block_round_enqueue(round, NULL);
}

void sv_block_round_settle(struct sv_block_round *round)
{
    bool finished = round->chunks == 0 && !round->gathering && round->queue == NULL;
    if (!round->failed && !finished)
        return;
    if (!round->failed && !round->is_pull && round->version != NULL)
        round->version->blocks_written++;
    for (int slot = 0; slot < round->slot_count && round->kernels == 0; slot++) {
        struct sv_post *post = round->posts[slot];
        if (post != NULL && !post->answered && post->moves == 0)
            sv_post_answer(post);
    }
    if (finished)
        round_free(round);
}

void sv_block_round_fail(struct sv_block_round *round)
{
    sv_block_round_note_failure(round);
    sv_block_round_settle(round);
}

/* A block at a time, so that a large tensor's first push does not hold up the engine. */
static void prepare_pages(const struct sv_block_round *round)
{
    const struct sv_post_record *terms = round->first_post->record;
    if (round->version != NULL && !round->is_pull && !round->shard->region->on_gpu &&
        round->shard->bytes >= SV_FEW_PAGES_BYTES)
        sv_pages_prepare(round->shard->data + terms->shard_offset,
                         terms->range.count * sv_dtype_size(terms->dtype));
}

void sv_block_round_begin(struct sv_block_round *round)
{
    int status = round->context->keep > 0 ? sv_version_acquire(round) : SV_OK;
    if (status == SV_EAGAIN) {
        sv_block_round_enqueue(round, &round->context->set->parked);
        return;
    }
    /* A push's state comes last, so that boxes that are wrong leave it as it is. */
    bool is_state = round->context->owner != NULL;
    if (status != SV_OK || (is_state && sv_state_acquire(round) != SV_OK) ||
        sv_block_round_plan(round) != SV_OK || (!is_state && sv_state_acquire(round) != SV_OK)) {
        sv_block_round_fail(round);
        return;
    }
    prepare_pages(round);
    round->cutting = round->cells;
    struct sv_lane *lane = round->lane;
    sv_block_round_enqueue(round, round->cutting != NULL ? &lane->ready : NULL);
    if (!lane->active)
        DL_APPEND(round->server->active, lane);
    lane->active = true;
    sv_block_round_settle(round);
}

static void mark_seen(struct sv_block_round *round, int slot)
{
    round->seen[slot] = true;
    if (++round->seen_count == round->slot_count)
        stop_gathering(round);
}

/* Why a writer's post will never come, or NULL. */
static const struct sv_error *why_missing(const struct sv_block_round *round,
                                          const struct sv_client *client, int slot)
{
    const struct sv_server *server = round->server;
    const uint64_t *forgone = round->context->set->forgone;
    uint64_t epoch = sv_epoch_of(round->id.number);
    /* In an epoch that this server has yet to hear of, the writer may be back. */
    if (client->gone && (epoch <= server->member.heard_epoch || server->orphaned))
        return client->why_gone;
    if (epoch < client->first_epoch && !round->seen[slot])
        return client->why_later;
    return forgone != NULL && round->id.number <= forgone[slot] ? client->why_unlinked : NULL;
}

/* Fail the round if it needs a worker that has gone or has given it up, and stop waiting for that
 * one's post. */
static void count_the_gone(struct sv_block_round *round)
{
    const struct sv_server *server = round->server;
    if (round->is_pull) {
        if (round->posts[0]->client->gone) {
            sv_fail_with(round->posts[0]->client->why_gone);
            sv_block_round_note_failure(round);
        }
        return;
    }
    if (server->clients_gone == 0 && round->context->set->forgone == NULL &&
        sv_epoch_of(round->id.number) >= server->first_epoch)
        return;
    for (int slot = 0; slot < round->slot_count; slot++) {
        const struct sv_client *client =
            sv_client_find(server, sv_context_writer(round->context, slot));
        const struct sv_error *why = client != NULL ? why_missing(round, client, slot) : NULL;
        if (why == NULL)
            continue;
        sv_fail_with(why);
        sv_block_round_note_failure(round);
        if (!round->seen[slot])
            mark_seen(round, slot);
    }
}

/* The round that a writer's post or abandonment belongs to, and its place there. */
static int find_slot(struct sv_server *server, struct sv_client *client,
                     const struct sv_round_id *id, struct sv_block_round **round_p, int *slot_p)
{
    struct sv_context *context = sv_context_find(server, id->context);
    int slot = context != NULL ? sv_context_slot(context, client->peer) : -1;
    struct sv_block_round *round = sv_index_find(&server->gathering_by_id, id, sizeof(*id));
    if (slot < 0 || (round != NULL && round->seen[slot]))
        return sv_fail(SV_EPROTO, "it pushed twice to one round, or is not one of its writers");
    if (round == NULL) {
        int status = round_open(server, context, id, false, &round);
        if (status != SV_OK)
            return status;
        count_the_gone(round);
    }
    *round_p = round;
    *slot_p = slot;
    return SV_OK;
}

static void append_terms(const struct sv_post *post)
{
    char shape[SV_SHAPE_TEXT_BYTES];
    const struct sv_post_record *record = post->record;
    sv_error_append(sv_error_last(), SV_PEER_FORMAT " posted the %s of %s %s as %s",
                    SV_PEER_ARGS(post->client->peer), sv_op_name(record->op),
                    sv_dtype_name(record->dtype), sv_shape_format(&record->shape, shape),
                    record->text);
    if (record->set_size > 0)
        sv_error_append(sv_error_last(), ", in a set of %" PRIu64 " tensors", record->set_size);
    struct sv_rule rule = post->round->context->rule;
    char text[SV_RULE_TEXT_BYTES];
    rule.hyper = record->hyper;
    if (record->step > 0)
        sv_error_append(sv_error_last(), ", for step %" PRIu64 " of %s", record->step,
                        sv_rule_format(&rule, text));
    else if (rule.kind != 0)
        sv_error_append(sv_error_last(), ", to assign it");
    sv_error_blame(sv_error_last(), post->client->peer);
}

static int check_agreement(const struct sv_post *first, const struct sv_post *post)
{
    const struct sv_post_record *a = first->record, *b = post->record;
    if (a->op == b->op && a->dtype == b->dtype && a->agreement == b->agreement &&
        a->terms == b->terms && a->set_size == b->set_size && a->shard_offset == b->shard_offset &&
        a->step == b->step && sv_hypers_equal(&a->hyper, &b->hyper) &&
        memcmp(&a->shape, &b->shape, sizeof(a->shape)) == 0 &&
        memcmp(&a->range, &b->range, sizeof(a->range)) == 0) {
        if (a->set_steps == b->set_steps)
            return SV_OK;
        sv_error_init(sv_error_last(), SV_EMISMATCH,
                      "the writers disagree on the step or the optimizer's numbers of "
                      "another tensor of its set; tune it alike on");
        sv_error_blame(sv_error_last(), first->client->peer);
        sv_error_blame(sv_error_last(), post->client->peer);
        sv_error_append_blamed(sv_error_last());
        return SV_EMISMATCH;
    }
    sv_error_init(sv_error_last(), SV_EMISMATCH, "the writers disagree: ");
    append_terms(first);
    sv_error_append(sv_error_last(), ", but ");
    append_terms(post);
    return SV_EMISMATCH;
}

int sv_block_round_take_post(struct sv_server *server, struct sv_client *client, const void *data,
                             size_t bytes)
{
    struct sv_post *post;
    int status = sv_post_read(server, client, data, bytes, &post);
    if (status != SV_OK)
        return status;
    const struct sv_round_id *id = &post->record->round;
    struct sv_block_round *round;
    int slot = 0;
    status = post->record->action == SV_PULL
                 ? round_open(server, sv_context_find(server, id->context), id, true, &round)
                 : find_slot(server, client, id, &round, &slot);
    if (status != SV_OK) {
        sv_post_free(post);
        return status;
    }
    if (round->is_pull)
        round->lane = &client->pulls;
    post->round = round;
    round->posts[slot] = post;
    mark_seen(round, slot);
    if (round->first_post == NULL)
        round->first_post = post;
    if (check_agreement(round->first_post, post) != SV_OK)
        sv_block_round_note_failure(round);
    if (round->failed)
        sv_block_round_settle(round);
    else if (!round->gathering)
        sv_block_round_begin(round);
    return SV_OK;
}

int sv_block_round_take_abandon(struct sv_server *server, struct sv_client *client,
                                const void *data, size_t bytes)
{
    const struct sv_note *note = data;
    struct sv_block_round *round;
    int slot;
    int status = find_slot(server, client, &note->round, &round, &slot);
    if (status != SV_OK)
        return status;
    mark_seen(round, slot);
    sv_fault_raise(data, bytes, sizeof(*note));
    sv_block_round_fail(round);
    return SV_OK;
}

void sv_block_rounds_review(struct sv_server *server)
{
    server->review_rounds = false;
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE2(server->rounds, round, next, next_of_all) {
        count_the_gone(round);
        if (round->failed)
            sv_block_round_settle(round);
    }
}

int sv_block_rounds_forgo(struct sv_server *server, struct sv_client *client,
                          struct sv_context *set, const struct sv_note *note)
{
    int slot = sv_context_slot(set, client->peer);
    if (slot < 0 || set->set != set || client->generation == 0)
        return sv_record_refuse(SV_RECORD_FORGO, sizeof(*note));
    if (set->forgone == NULL)
        set->forgone = calloc((size_t)set->writer_count, sizeof(*set->forgone));
    if (set->forgone == NULL)
        return sv_fail_memory();
    set->forgone[slot] = note->round.number;
    sv_version_confirm(server, set, note->round.block);
    server->review_rounds = true;
    return SV_OK;
}

void sv_block_rounds_end(struct sv_server *server, const struct sv_context *deleted)
{
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE2(deleted->rounds > 0 ? server->rounds : NULL, round, next, next_of_all) {
        if (round->context != deleted)
            continue;
        sv_fail_deleted(round->is_pull ? round->posts[0]->client->peer
                                       : sv_context_writer(deleted, 0));
        stop_gathering(round);
        sv_block_round_fail(round);
    }
}

void sv_block_rounds_free(struct sv_server *server)
{
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE2(server->rounds, round, next, next_of_all)
        round_free(round);
    sv_index_free(&server->gathering_by_id);
}
