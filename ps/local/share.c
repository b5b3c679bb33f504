/* One worker's share of one block: which elements it has, and where they lie. */
#include "ps/local/internal.h"

#define PAD_ELEMENTS 64
#define IN_OUTPUT UINT64_MAX

bool sv_share_is_padded(const struct sv_local_share *share)
{
    return share->elements * (uint64_t)share->stage->team->size != share->block.count;
}

struct sv_range sv_share_range(const struct sv_local_share *share, int member)
{
    uint64_t before = sv_min((uint64_t)member * share->elements, share->block.count);
    return (struct sv_range){ share->block.first + before,
                              sv_min(share->elements, share->block.count - before) };
}

struct sv_operand sv_side_element(const struct sv_side *side, uint64_t element)
{
    uint64_t offset =
        side->offset + (side->holdings->origin + element) * sv_dtype_size(side->dtype);
    return (struct sv_operand){ .data = side->region->base + offset, .dtype = side->dtype };
}

/* Have the buffer hold this worker's share: at an offset in its scratch memory, or IN_OUTPUT. */
static void place(struct sv_share_buffer *buffer, const struct sv_local_share *share,
                  enum sv_dtype dtype, uint64_t offset)
{
    const struct sv_local_stage *stage = share->stage;
    struct sv_range own = sv_share_range(share, stage->team->index);
    bool in_output = offset == IN_OUTPUT;
    struct sv_region *region = in_output ? stage->spec.out.region : share->scratch->region;
    struct sv_operand at = in_output
                               ? sv_side_element(&stage->spec.out, own.first)
                               : (struct sv_operand){ share->scratch->data + offset, 0, dtype };
    buffer->at = at;
    buffer->holding = stage->spec.in.holdings[0];
    buffer->holding.range = own;
    buffer->holding.origin = -own.first;
    buffer->side = (struct sv_side){ .holdings = &buffer->holding,
                                     .count = own.count > 0,
                                     .dtype = at.dtype,
                                     .terms = (uint32_t)stage->team->size,
                                     .order = stage->spec.in_match.order[stage->spec.on_gpu],
                                     .region = region,
                                     .offset = (uint64_t)((char *)at.data - region->base) };
}

int sv_share_place(struct sv_local_share *share)
{
    const struct sv_local_stage *stage = share->stage;
    const struct sv_local_spec *spec = &stage->spec;
    uint64_t size = (uint64_t)stage->team->size, count = share->block.count;
    share->elements =
        count % size == 0 ? count / size : sv_round_up(count / size + 1, PAD_ELEMENTS);
    enum sv_dtype reduced = stage->terms.scatter_dtype, out = spec->out.dtype;
    enum sv_dtype wire = spec->wire_dtype != SV_UNSET ? (enum sv_dtype)spec->wire_dtype : reduced;

    /* NCCL works in the output where it can. In host memory the sum is rounded for the wire as it
     * is made, and the result replaces it, in scratch memory that the other members can read. */
    enum sv_dtype sum = spec->on_gpu ? reduced : wire;
    bool gathers = stage->terms.gathers;
    bool result_in_output = spec->on_gpu && gathers && !sv_share_is_padded(share);
    bool result_in_sum = !spec->on_gpu && out == sum;
    uint64_t room = sv_round_up(share->elements, PAD_ELEMENTS);
    uint64_t sum_bytes = result_in_output && out == sum ? 0 : room * sv_dtype_size(sum);
    uint64_t sent_bytes = wire == sum ? 0 : room * sv_dtype_size(wire);
    uint64_t result_bytes =
        !gathers || result_in_output || result_in_sum ? 0 : room * sv_dtype_size(out);
    uint64_t bytes = sum_bytes + sent_bytes + result_bytes;
    if (bytes > 0)
        SV_TRY(sv_allocation_new(stage->team->local->member->transport,
                                 spec->on_gpu ? SV_HEAP_GPU : SV_HEAP_SCRATCH, bytes,
                                 &share->scratch));

    place(&share->sum, share, sum, sum_bytes > 0 ? 0 : IN_OUTPUT);
    share->sent = share->sum;
    if (sent_bytes > 0)
        place(&share->sent, share, wire, sum_bytes);
    if (result_in_sum)
        share->result = share->sum;
    else if (gathers)
        place(&share->result, share, out, result_in_output ? IN_OUTPUT : sum_bytes + sent_bytes);
    share->result.side.terms = 0;
    return SV_OK;
}
