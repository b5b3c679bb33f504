/* The post of one block of a round, and its answer. */
#include <string.h>

#include "ps/store/client/internal.h"

/* For more, a server that can map the buffer does better to, than to have it copied four times. */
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

/* Give the pieces their key, or their place in a payload. Returns whether the server gets to them
 * directly. */
static bool offer_side(struct sv_round *round, const struct sv_peer *server,
                       struct side_draft *draft, struct sv_piece *pieces)
{
    if (draft->piece_count == 0)
        return false;
    struct sv_key key = { 0 };
    struct sv_region *region = draft->side->region;
    bool gets_mapped = sv_region_is_shared(region) && sv_link_maps(sv_peer_link(server));
    if (draft->dense_bytes <= (gets_mapped ? MAPPED_INLINE_BYTES : SV_INLINE_BYTES) &&
        !region->on_gpu && sv_peer_info(server)->gpu == NULL)
        draft->inline_bytes = (uint32_t)draft->dense_bytes;
    if (draft->inline_bytes == 0)
        sv_link_offer(sv_peer_link(server), region, &key);
    round->needs_engine |= draft->inline_bytes == 0 && !gets_mapped;
    for (size_t i = 0; i < draft->piece_count; i++) {
        pieces[i].key = key;
        pieces[i].is_inline = draft->inline_bytes > 0;
        pieces[i].offset -= draft->inline_bytes > 0 ? draft->dense_offset : 0;
    }
    return key.direct != 0;
}

static void describe_block(const struct sv_round *round, struct sv_range range,
                           struct sv_post_record *record)
{
    const struct sv_sharding *sharding = &round->sharding;
    *record = (struct sv_post_record){
        .round = { round->sequence->id, round->number, round->blocks_posted },
        .shape = sharding->shape,
        .range = range,
        .shard_offset = sv_blocks_place(&sharding->blocks, round->blocks_posted) *
                        sv_dtype_size(sharding->dtype),
        .action = round->action,
        .op = SV_OP_COPY,
        .dtype = sharding->dtype,
        .is_bulk = sv_operation_task_bytes(&round->operation) >= BULK_BYTES,
        .is_committed = round->is_committed,
        .set_size = round->set_size,
        .set_steps = round->set_steps,
        .step = round->step,
        .hyper = round->hyper,
    };
    if (round->gives != NULL) {
        record->op = round->gives->op;
        record->terms = round->gives->terms;
        record->agreement = round->gives->agreement;
        memcpy(record->text, round->gives->text, sizeof(record->text));
    }
}

/* The store's draft has room for the record, and then both sides' pieces. */
static int send_post(struct sv_round *round, struct sv_peer *server, struct sv_range range,
                     struct side_draft *in, struct side_draft *out, struct sv_local_share *share)
{
    struct sv_buffer *draft = &round->sequence->store->draft;
    struct sv_post_record *record = (void *)sv_buffer_data(draft);
    bool lends_input = offer_side(round, server, in, record->pieces);
    bool lends_output = offer_side(round, server, out, record->pieces + in->piece_count);
    describe_block(round, range, record);
    record->piece_count = (uint32_t)(in->piece_count + out->piece_count);
    record->in_bytes = in->inline_bytes;
    record->out_bytes = out->inline_bytes;
    if (in->inline_bytes > 0)
        SV_TRY(
            sv_buffer_append(draft, in->side->region->base + in->dense_offset, in->inline_bytes));
    struct sv_post_note note = {
        .share = share,
        .inline_out = out->inline_bytes > 0 ? out->side->region->base + out->dense_offset : NULL,
        .lends = lends_input || lends_output,
        .lends_output = lends_output && out->side->region == round->out.region,
    };
    struct sv_request_spec request = { SV_RECORD_POST, sv_buffer_data(draft),
                                       sv_buffer_bytes(draft),
                                       sizeof(struct sv_post_answer) + out->inline_bytes, &note };
    round->has_posted = true;
    return sv_operation_request(&round->operation, server, &request, NULL);
}

int sv_round_post(void *owner, const struct sv_side *in, const struct sv_side *out,
                  struct sv_local_share *share)
{
    struct sv_round *round = owner;
    struct sv_store *store = round->sequence->store;
    const struct sv_blocks *blocks = &round->sharding.blocks;
    struct sv_peer *server =
        sv_member_server(store->member, sv_round_server(round, round->blocks_posted));
    sv_assert(round->stage == SV_ROUND_POSTING && round->blocks_posted < blocks->count);
    if (sv_round_is_cut_off(round, server))
        return sv_fail_with(sv_peer_error(server));
    struct sv_range range = sv_blocks_range(blocks, round->blocks_posted);
    struct side_draft input = { .side = in }, output = { .side = out };
    sv_buffer_consume(&store->draft, sv_buffer_bytes(&store->draft));
    if (sv_buffer_grow(&store->draft, sizeof(struct sv_post_record)) == NULL)
        return sv_error_status();
    SV_TRY(draft_side(round, range, &input));
    SV_TRY(draft_side(round, range, &output));
    /* A pull that takes nothing at all still asks one server, whether its version exists. */
    bool is_last = round->blocks_posted + 1 == blocks->count;
    if (round->action != SV_PULL || output.piece_count > 0 || (is_last && !round->has_posted)) {
        SV_TRY(sv_fail_with(sv_link_error(sv_peer_link(server))));
        SV_TRY(send_post(round, server, range, &input, &output, share));
    }
    round->blocks_posted++;
    if (is_last)
        sv_operation_leave_to_peers(&round->operation, !round->needs_engine);
    return SV_OK;
}

/* The server has stopped without dying, and still has the buffers mapped. */
static void take_back_buffers(struct sv_round *round, const struct sv_peer *server)
{
    bool has_input_back = sv_span_take_back(&round->in);
    bool has_output_back = sv_span_take_back(&round->out);
    sv_allocation_abandon(round->narrowed);
    if (!has_input_back || !has_output_back)
        sv_operation_note_borrower(&round->operation, sv_peer_rank(sv_peer_name(server)));
}

int sv_round_take_answer(struct sv_operation *operation, const struct sv_answer *answer)
{
    struct sv_round *round = (struct sv_round *)operation;
    const struct sv_post_note *note = answer->note;
    bool on_loan =
        answer->error != NULL && note->lends && sv_link_on_loan(sv_peer_link(answer->peer));
    if (on_loan)
        take_back_buffers(round, answer->peer);
    if (note->share != NULL)
        sv_local_share_end(note->share, on_loan);
    if (answer->error != NULL)
        return SV_OK;
    const struct sv_post_answer *counts = answer->payload;
    if (note->inline_out != NULL)
        memcpy(note->inline_out, counts + 1, answer->bytes - sizeof(*counts));
    round->sequence->store->stats.pushed_bytes += counts->taken_bytes;
    round->sequence->store->stats.pulled_bytes += counts->given_bytes;
    return note->lends_output ? sv_span_check_attached(&round->out) : SV_OK;
}
