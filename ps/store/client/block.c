/* The post of one leg of a round, and its answer. */
#include <string.h>

#include "ps/store/client/internal.h"

/* For more, a peer that can map the buffer does better to, than to have it copied four times. */
#define MAPPED_INLINE_BYTES 256

#define BULK_BYTES (16 * SV_MIB)

/* One side of a post, whose pieces are in the store's draft. */
struct side_draft {
    const struct sv_side *side;
    size_t piece_count;
    uint64_t dense_offset, dense_bytes; /* if they are one run of the region; else no bytes */
    uint32_t inline_bytes;
};

static int draft_holding(struct sv_round *round, const struct sv_holding *holding,
                         struct sv_range block, struct side_draft *draft)
{
    const struct sv_side *side = draft->side;
    uint64_t axes = round->sharding.shape.axes, element_bytes = sv_dtype_size(side->dtype);
    struct sv_range range = sv_holding_clip(holding, &round->sharding.shape, block);
    if (range.count == 0)
        return SV_OK;
    struct sv_box boxes[SV_MAX_RANGE_BOXES];
    size_t count = (size_t)sv_holding_boxes(holding, axes, range, boxes);
    struct sv_piece *piece = sv_buffer_grow(&round->sequence->store->draft, count * sizeof(*piece));
    if (piece == NULL)
        return sv_error_status();
    for (size_t i = 0; i < count; i++, piece++) {
        *piece = (struct sv_piece){ .box = boxes[i],
                                    .offset = side->offset + holding->origin * element_bytes,
                                    .terms = side->terms,
                                    .is_mean = side->is_mean,
                                    .order = (uint32_t)side->order,
                                    .dtype = side->dtype };
        for (uint64_t axis = 0; axis < axes; axis++) {
            piece->strides[axis] = holding->strides[axis] * element_bytes;
            piece->offset +=
                (boxes[i].start[axis] - holding->box.start[axis]) * piece->strides[axis];
        }
    }
    draft->dense_offset = side->offset + (holding->origin + range.first) * element_bytes;
    draft->dense_bytes =
        draft->piece_count == 0 && holding->dense ? range.count * element_bytes : 0;
    draft->piece_count += count;
    return SV_OK;
}

static int draft_side(struct sv_round *round, struct sv_range block, struct side_draft *draft)
{
    for (size_t i = 0; i < draft->side->count; i++)
        SV_TRY(draft_holding(round, &draft->side->holdings[i], block, draft));
    return SV_OK;
}

/* Give the pieces their key, or their place in a payload. Returns whether another process gets to
 * them directly. */
static bool offer_side(struct sv_round *round, const struct sv_peer *peer, struct side_draft *draft,
                       struct sv_piece *pieces)
{
    if (draft->piece_count == 0)
        return false;
    struct sv_key key = { 0 };
    struct sv_region *region = draft->side->region;
    bool is_self = sv_peer_name(peer) == round->sequence->store->member->self;
    bool gets_mapped = is_self || (sv_region_is_shared(region) && sv_link_maps(sv_peer_link(peer)));
    if (draft->dense_bytes <= (gets_mapped ? MAPPED_INLINE_BYTES : SV_INLINE_BYTES) &&
        !region->on_gpu && sv_takes_inline(peer))
        draft->inline_bytes = (uint32_t)draft->dense_bytes;
    if (draft->inline_bytes == 0)
        sv_link_offer(sv_peer_link(peer), region, &key);
    round->needs_engine |= draft->inline_bytes == 0 && !gets_mapped;
    for (size_t i = 0; i < draft->piece_count; i++) {
        pieces[i].key = key;
        pieces[i].is_inline = draft->inline_bytes > 0;
        pieces[i].offset -= draft->inline_bytes > 0 ? draft->dense_offset : 0;
    }
    return key.direct != 0 && !is_self;
}

static void describe_block(const struct sv_round *round, struct sv_post_record *record)
{
    const struct sv_sharding *sharding = &round->sharding;
    uint64_t place =
        round->tensor != NULL ? sv_blocks_place(&sharding->blocks, round->leg.block) : 0;
    *record = (struct sv_post_record){
        .round = sv_round_leg_id(round),
        .shape = sharding->shape,
        .range = round->leg.range,
        .shard_offset = place * sv_dtype_size(sharding->dtype),
        .action = round->action,
        .op = SV_OP_COPY,
        .dtype = sharding->dtype,
        .is_bulk = sv_operation_task_bytes(&round->operation) >= BULK_BYTES,
        .on_gpu = round->on_gpu,
        .is_committed = round->is_committed,
        .is_placed = round->is_placed,
        .set_size = round->set_size,
        .set_steps = round->set_steps,
        .step = round->step,
        .hyper = round->hyper,
    };
    if (round->action == SV_PULL)
        record->terms = sv_min((uint64_t)round->takes->match.others + 1,
                               (uint64_t)round->sequence->store->team_size);
    if (round->gives != NULL) {
        record->op = round->gives->op;
        record->terms = round->gives->terms;
        record->agreement = round->gives->agreement;
        memcpy(record->text, round->gives->text, sizeof(record->text));
    }
}

/* Post the sides' pieces of the round's next leg along a path. */
static int send_post(struct sv_round *round, struct sv_peer *peer, const struct sv_path *path,
                     const struct sv_side *in_side, const struct sv_side *out_side,
                     struct sv_post_note *note)
{
    const struct sv_store *store = round->sequence->store;
    struct sv_buffer *draft = &round->sequence->store->draft;
    struct side_draft in = { .side = in_side }, out = { .side = out_side };
    sv_buffer_consume(draft, sv_buffer_bytes(draft));
    if (sv_buffer_grow(draft, sizeof(struct sv_post_record)) == NULL)
        return sv_error_status();
    SV_TRY(round->is_placed ? SV_OK : draft_side(round, round->leg.range, &in));
    SV_TRY(draft_side(round, round->leg.range, &out));
    /* A pull that takes nothing at all still asks one server, whether its version exists. */
    if (round->action == SV_PULL && out.piece_count == 0 &&
        (round->has_posted || round->leg.block + 1 < round->sharding.blocks.count))
        return SV_OK;
    SV_TRY(sv_fail_with(sv_link_error(sv_peer_link(peer))));

    struct sv_post_record *record = (void *)sv_buffer_data(draft);
    bool lends_input = offer_side(round, peer, &in, record->pieces);
    bool lends_output = offer_side(round, peer, &out, record->pieces + in.piece_count);
    describe_block(round, record);
    record->path = *path;
    record->piece_count = (uint32_t)(in.piece_count + out.piece_count);
    record->in_bytes = in.inline_bytes;
    record->out_bytes = out.inline_bytes;
    SV_TRY(sv_round_draft_team(round, path));
    if (in.inline_bytes > 0)
        SV_TRY(sv_buffer_append(draft, in_side->region->base + in.dense_offset, in.inline_bytes));
    note->inline_out = out.inline_bytes > 0 ? out_side->region->base + out.dense_offset : NULL;
    note->lends = lends_input || lends_output;
    note->lends_output = lends_output && out_side->region == round->out.region;
    struct sv_request_spec request = { SV_RECORD_POST, sv_buffer_data(draft),
                                       sv_buffer_bytes(draft),
                                       sizeof(struct sv_post_answer) + out.inline_bytes, note };
    SV_TRY(sv_operation_request(&round->operation, peer, &request, NULL));
    if (note->executor != NULL)
        sv_operation_note_relayed(&round->operation);
    round->has_posted = true;
    round->executes |= sv_peer_name(peer) == store->member->self;
    round->window_elements += note->window_elements;
    return SV_OK;
}

/* Tell the leg's relay not to wait for this worker. This follows the post to the executor, because
 * a timeout asks about the oldest request. */
static int bypass_relay(struct sv_round *round, struct sv_peer *relay)
{
    static const struct sv_side nothing;
    struct sv_path path = sv_round_leg_path(round);
    path.hop = SV_HOP_BYPASS;
    return send_post(round, relay, &path, &nothing, &nothing, &(struct sv_post_note){ 0 });
}

int sv_round_post(void *owner, const struct sv_side *in, const struct sv_side *out,
                  struct sv_local_share *share)
{
    struct sv_round *round = owner;
    sv_assert(round->stage == SV_ROUND_POSTING && round->has_leg);
    struct sv_peer *peer = sv_leg_first_stop(round, &round->leg);
    struct sv_peer *executor = sv_leg_executor(round, &round->leg);
    struct sv_path path = sv_round_leg_path(round);
    struct sv_post_note note = { .share = share };
    if (sv_round_is_cut_off(round, peer) || sv_round_is_cut_off(round, executor))
        return sv_fail_with(sv_peer_error(sv_round_is_cut_off(round, peer) ? peer : executor));
    if (round->leg.is_windowed && round->uses_relays)
        note.window_elements = round->leg.range.count;
    bool bypasses = peer != executor && !round->uses_relays;
    if (bypasses) {
        path.hop = SV_HOP_DIRECT;
        path.rank_count = 0;
    } else if (peer != executor) {
        note.executor = executor;
        note.block = sv_round_leg_id(round).block;
    }
    SV_TRY(send_post(round, bypasses ? executor : peer, &path, in, out, &note));
    const struct sv_error *error = sv_error_of(bypasses ? bypass_relay(round, peer) : SV_OK);
    sv_round_next_leg(round);
    if (error != NULL) { /* the executor has its post, and will answer it */
        sv_operation_fail(&round->operation, error);
        return SV_OK;
    }
    /* A pull that may fall back must not take its own cancel for a relay's failure. */
    if (!round->has_leg && !(round->action == SV_PULL && round->uses_relays))
        sv_operation_leave_to_peers(&round->operation, !round->needs_engine && !round->executes);
    return SV_OK;
}

/* The peer has stopped without dying, and still has the buffers mapped. */
static void take_back_buffers(struct sv_round *round, const struct sv_peer *peer)
{
    bool has_input_back = sv_span_take_back(&round->in);
    bool has_output_back = sv_span_take_back(&round->out);
    sv_allocation_abandon(round->narrowed);
    if (!has_input_back || !has_output_back)
        sv_operation_note_borrower(&round->operation, peer);
}

/* The executor has given a receive nothing if its send was placed. */
static int note_placing(struct sv_round *round, const struct sv_post_answer *counts)
{
    round->is_placed |= round->sender != SV_UNSET && counts->given_bytes < round->out.bytes;
    if (!round->is_placed)
        return SV_OK;
    round->sequence->store->stats.pushed_bytes += round->in.bytes;
    round->sequence->store->stats.pulled_bytes += round->out.bytes;
    return round->may_be_placed ? SV_OK : sv_fail(SV_EPROTO, "its send has come without its bytes");
}

int sv_round_take_answer(struct sv_operation *operation, const struct sv_answer *answer)
{
    struct sv_round *round = (struct sv_round *)operation;
    const struct sv_post_note *note = answer->note;
    bool on_loan =
        answer->error != NULL && note->lends && sv_link_on_loan(sv_peer_link(answer->peer));
    if (on_loan)
        take_back_buffers(round, answer->peer);
    round->window_elements -= note->window_elements;
    if (note->share != NULL)
        sv_local_share_end(note->share, on_loan);
    if (answer->error != NULL)
        return note->executor != NULL && sv_round_fall_back(round) ? SV_EAGAIN : SV_OK;
    const struct sv_post_answer *counts = answer->payload;
    if (note->inline_out != NULL)
        memcpy(note->inline_out, counts + 1, answer->bytes - sizeof(*counts));
    round->sequence->store->stats.pushed_bytes += counts->taken_bytes;
    round->sequence->store->stats.pulled_bytes += counts->given_bytes;
    SV_TRY(note_placing(round, counts));
    return note->lends_output && !round->falls_back ? sv_span_check_attached(&round->out) : SV_OK;
}
