/* A worker's post: checking it on arrival and against the other writers', and answering it. */
#include "ps/store/server/internal.h"

static bool is_on_server(const struct sv_server_sequence *sequence)
{
    return sequence->server->member->settings.role == SV_ROLE_SERVER;
}

static bool is_stored(const struct sv_server_sequence *sequence)
{
    return sequence->keep > 0 || sequence->owner != NULL;
}

bool sv_path_valid(const struct sv_server_sequence *sequence, const struct sv_path *path,
                   const int32_t *ranks, bool is_pull)
{
    const struct sv_member *member = sequence->server->member;
    for (uint32_t i = 0; i < path->rank_count; i++)
        if (ranks[i] <= (i > 0 ? ranks[i - 1] : -1) || ranks[i] >= SV_MAX_RANKS ||
            sv_writer_index(sequence, sv_world_worker(sequence->world, ranks[i])) < 0)
            return false;
    bool needs_ranks = !is_pull && path->hop != SV_HOP_DIRECT;
    if (path->hop > (is_pull ? SV_HOP_TO_RELAY : SV_HOP_FROM_RELAY) ||
        (needs_ranks && path->rank_count == 0))
        return false;
    if (sv_path_ends_at_relay(path))
        return !is_on_server(sequence) && path->executor != member->self &&
               sv_peer_find(member, path->executor) != NULL;
    return !is_stored(sequence) ||
           (is_on_server(sequence) && (path->hop != SV_HOP_DIRECT || path->rank_count == 0));
}

static bool piece_valid(const struct sv_server_sequence *sequence,
                        const struct sv_post_record *record, const struct sv_piece *piece)
{
    bool follows_output = piece > record->pieces && piece[-1].terms == 0;
    if (piece->terms > (follows_output ? 0 : SV_MAX_RANKS) ||
        (piece->is_mean && (piece->terms == 0 || record->op != SV_OP_AVG)))
        return false;
    size_t element_bytes = sv_dtype_size(piece->dtype);
    if (sv_dtype_accumulator(piece->dtype) != sv_dtype_accumulator(record->dtype) ||
        !sv_box_within(&piece->box, &record->shape) || piece->offset % element_bytes != 0 ||
        !(record->action & (piece->terms > 0 ? SV_PUSH : SV_PULL)))
        return false;
    uint64_t end = piece->offset, step;
    for (uint64_t axis = 0; axis < record->shape.axes; axis++)
        if (piece->strides[axis] % element_bytes != 0 ||
            __builtin_mul_overflow(piece->box.size[axis] - 1, piece->strides[axis], &step) ||
            __builtin_add_overflow(end, step, &end))
            return false;
    uint64_t limit = piece->key.bytes;
    if (piece->is_inline)
        limit = piece->terms > 0 ? record->in_bytes : record->out_bytes;
    bool runs_on_gpu =
        is_on_server(sequence) ? sequence->server->member->gpu != NULL : record->on_gpu;
    if (piece->is_inline ? runs_on_gpu : piece->terms == 0 && piece->key.read_only)
        return false;
    return sv_range_fits(end, element_bytes, limit);
}

static bool post_valid(const struct sv_server_sequence *sequence,
                       const struct sv_post_record *record, size_t bytes)
{
    const struct sv_path *path = &record->path;
    if (bytes != sizeof(*record) + record->piece_count * sizeof(struct sv_piece) +
                     sv_path_bytes(path) + record->in_bytes ||
        !sv_path_valid(sequence, path, sv_post_ranks(record), record->action == SV_PULL) ||
        (path->hop == SV_HOP_BYPASS && record->piece_count > 0) ||
        (record->is_placed && (sequence->inbox == NULL || record->piece_count > 0)) ||
        (path->wire_dtype != SV_UNSET &&
         sv_dtype_accumulator(path->wire_dtype) != sv_dtype_accumulator(record->dtype)))
        return false;
    size_t element_bytes = sv_dtype_size(record->dtype);
    bool stored = is_stored(sequence);
    if (element_bytes == 0 || !sv_dtype_has_op(record->dtype, record->op) ||
        record->action < SV_PUSH || record->action > SV_PUSH_PULL ||
        (record->action == SV_PULL && (!stored || record->op != SV_OP_COPY)) ||
        (record->step > 0 && (sequence->rule.kind == 0 || record->action == SV_PULL)) ||
        record->out_bytes > SV_INLINE_BYTES || !sv_shape_valid(&record->shape, element_bytes))
        return false;
    if (!sv_range_fits(record->range.first, record->range.count,
                       sv_shape_elements(&record->shape)) ||
        record->text[sizeof(record->text) - 1] != '\0' || record->terms > UINT32_MAX)
        return false;
    if (stored && (record->dtype != sequence->dtype || record->shard_offset % element_bytes != 0 ||
                   !sv_range_fits(record->shard_offset, record->range.count * element_bytes,
                                  sequence->shard_bytes)))
        return false;
    for (uint32_t i = 0; i < record->piece_count; i++)
        if (!piece_valid(sequence, record, &record->pieces[i]))
            return false;
    return true;
}

/* The executor decides, so that all writers get one outcome, if the writer has bypassed the relay
 * or the relay has posted. */
static void cancel(struct sv_incoming *incoming, const struct sv_error *why)
{
    struct sv_post *post = SV_CONTAINER_OF(incoming, struct sv_post, incoming);
    struct sv_block_round *round = post->round;
    if (post->record->path.hop == SV_HOP_BYPASS)
        sv_post_answer(post);
    else if (round->relay == NULL || round->relay->stage < SV_RELAY_FORWARDED)
        sv_block_round_fail(round, why);
    else if (round->relay->stage == SV_RELAY_FORWARDED)
        sv_request_cancel(&round->relay->request, why);
}

static void explain(struct sv_incoming *incoming, struct sv_error *answer)
{
    sv_block_round_explain(SV_CONTAINER_OF(incoming, struct sv_post, incoming)->round, answer);
}

int sv_post_open(const struct sv_server_sequence *sequence, const struct sv_record *record,
                 struct sv_post **post_p)
{
    static const struct sv_incoming_ops ops = { .cancel = cancel, .explain = explain };
    const struct sv_post_record *given = record->data;
    if (!post_valid(sequence, given, record->bytes))
        return sv_record_refuse(record->type, record->bytes);
    size_t padded = sv_round_up(record->bytes, sizeof(uint64_t));
    size_t answer_bytes = sizeof(struct sv_post_answer) + given->out_bytes;
    struct sv_post *post = malloc(sizeof(*post) + padded + answer_bytes);
    if (post == NULL)
        return sv_fail_memory();
    char *tail = memcpy(post + 1, given, record->bytes);
    *post = (struct sv_post){ .link = record->link,
                              .sender = sv_peer_name(record->peer),
                              .record = (void *)tail,
                              .answer = memset(tail + padded, 0, answer_bytes) };
    int status = sv_incoming_open(&post->incoming, record, &ops);
    if (status == SV_OK)
        *post_p = post;
    else
        free(post);
    return status;
}

static void describe(const struct sv_post *post, struct sv_error *error)
{
    char shape[SV_SHAPE_TEXT_BYTES], text[SV_RULE_TEXT_BYTES];
    const struct sv_post_record *record = post->record;
    sv_error_append(error, SV_PEER_FORMAT " posted the %s of %s %s as %s",
                    SV_PEER_ARGS(post->sender), sv_op_name(record->op),
                    sv_dtype_name(record->dtype), sv_shape_format(&record->shape, shape),
                    record->text);
    if (record->set_size > 0)
        sv_error_append(error, ", in a set of %" PRIu64 " tensors", record->set_size);
    struct sv_rule rule = post->round->sequence->rule;
    rule.hyper = record->hyper;
    if (record->step > 0)
        sv_error_append(error, ", for step %" PRIu64 " of %s", record->step,
                        sv_rule_format(&rule, text));
    else if (rule.kind != 0)
        sv_error_append(error, ", to assign it");
}

int sv_post_check_agreement(const struct sv_post *first, const struct sv_post *post)
{
    const struct sv_post_record *a = first->record, *b = post->record;
    bool agree_on_tensor = a->op == b->op && a->dtype == b->dtype && a->agreement == b->agreement &&
                           a->terms == b->terms && a->set_size == b->set_size &&
                           a->shard_offset == b->shard_offset && a->step == b->step &&
                           sv_hypers_equal(&a->hyper, &b->hyper) &&
                           memcmp(&a->shape, &b->shape, sizeof(a->shape)) == 0 &&
                           memcmp(&a->range, &b->range, sizeof(a->range)) == 0;
    if (agree_on_tensor && a->set_steps == b->set_steps)
        return SV_OK;
    /* A restarted server cannot tell a writer that lost its answer whether its last step counted.
     * The writers may then differ by one, and the remedy is to load the weights. */
    if (a->step > 0 && b->step > 0)
        SV_TRY(sv_state_check_weights(post->round));
    struct sv_error *error = sv_error_blaming(first->sender, SV_EMISMATCH, "the writers disagree");
    sv_error_blame(error, post->sender);
    if (agree_on_tensor) {
        sv_error_append(error, " on the step or the optimizer's numbers of another tensor of its "
                               "set; tune it alike on");
        sv_error_append_blamed(error);
    } else {
        describe(first, sv_error_append(error, ": "));
        describe(post, sv_error_append(error, ", but "));
    }
    return sv_fail_with(error);
}

struct sv_exec_pieces sv_post_pieces(const struct sv_post *post)
{
    const struct sv_post_record *record = post->record;
    return (struct sv_exec_pieces){ .link = post->link,
                                    .pieces = record->pieces,
                                    .count = record->piece_count,
                                    .inline_in = (char *)sv_post_ranks(record) +
                                                 sv_path_bytes(&record->path),
                                    .inline_out = (char *)(post->answer + 1) };
}

void sv_post_answer(struct sv_post *post)
{
    const struct sv_relay *relay = post->round->relay;
    sv_assert(!post->is_answered);
    post->is_answered = true;
    if (relay == NULL)
        *post->answer = (struct sv_post_answer){ .taken_bytes = post->buffers.in_bytes,
                                                 .given_bytes = post->buffers.out_bytes };
    else if (post->round->is_pull || post->sender == post->round->server->member->self)
        *post->answer = relay->counts;
    sv_incoming_answer(&post->incoming, post->round->error, post->answer,
                       sizeof(*post->answer) + post->record->out_bytes);
    sv_incoming_close(&post->incoming);
}

void sv_post_free(struct sv_post *post)
{
    if (post != NULL)
        sv_incoming_close(&post->incoming);
    free(post);
}
