/* One worker's share of one block: where it lies. */
#include "ps/local/local.h"

enum {
    PAD_ELEMENTS = 64
};

bool sv_share_padded(const struct sv_share *share)
{
    return share->elements * (uint64_t)share->round->team->size != share->block.count;
}

struct sv_range sv_share_range(const struct sv_share *share, int member)
{
    uint64_t before = sv_min((uint64_t)member * share->elements, share->block.count);
    return (struct sv_range){ share->block.first + before,
                              sv_min(share->elements, share->block.count - before) };
}

static struct sv_operand operand_at(const struct sv_plan *plan, const struct sv_span *span,
                                    uint64_t first)
{
    uint64_t index = plan->own->holdings->origin + first;
    return (struct sv_operand){ .data = span->data + index * sv_dtype_size(span->dtype),
                                .dtype = span->dtype };
}

struct sv_operand sv_share_input(const struct sv_share *share, uint64_t element)
{
    struct sv_span span = sv_flight_input(share->round->flight);
    return operand_at(share->round->flight->gives, &span, element);
}

struct sv_operand sv_share_output(const struct sv_share *share, uint64_t element)
{
    return operand_at(share->round->flight->takes, &share->round->flight->out, element);
}

/* The share's elements, starting at data. */
static void place(struct sv_share_side *placed, const struct sv_share *share, struct sv_range mine,
                  struct sv_region *region, struct sv_operand at)
{
    const struct sv_plan *gives = share->round->flight->gives;
    placed->data = at.data;
    placed->holding = gives->own->holdings[0];
    placed->holding.range = mine;
    placed->holding.origin = -mine.first;
    placed->side = (struct sv_side){ .holdings = &placed->holding,
                                     .count = mine.count > 0,
                                     .dtype = at.dtype,
                                     .terms = (uint32_t)share->round->team->size,
                                     .order = share->round->order,
                                     .region = region,
                                     .offset = (uint64_t)(placed->data - region->base) };
}

int sv_share_place(struct sv_share *share)
{
    const struct sv_local_round *round = share->round;
    const struct sv_flight *flight = round->flight;
    uint64_t size = (uint64_t)round->team->size, count = share->block.count;
    share->elements =
        count % size == 0 ? count / size : sv_round_up(count / size + 1, PAD_ELEMENTS);
    struct sv_range mine = sv_share_range(share, round->team->index);
    enum sv_dtype wire =
        flight->wire_dtype != SV_UNSET ? (enum sv_dtype)flight->wire_dtype : round->dtype;

    /* NCCL works in the output where it can. In host memory the sum is rounded for the wire as it
     * is made, and the result replaces it, in scratch memory that the other members can read. */
    enum sv_dtype sum = flight->on_gpu ? round->dtype : wire;
    bool result_in_output = flight->on_gpu && round->gathers && !sv_share_padded(share);
    bool result_in_sum = !flight->on_gpu && flight->out.dtype == sum;
    bool sum_in_output = result_in_output && flight->out.dtype == sum;
    struct {
        struct sv_share_side *side;
        enum sv_dtype dtype;
        bool in_scratch;
        uint64_t offset;
    } sides[] = { { &share->sum, sum, !sum_in_output, 0 },
                  { &share->sent, wire, wire != sum, 0 },
                  { &share->result, flight->out.dtype,
                    round->gathers && !result_in_output && !result_in_sum, 0 } };
    uint64_t bytes = 0;
    for (size_t i = 0; i < SV_COUNT_OF(sides); i++) {
        sides[i].offset = bytes;
        if (sides[i].in_scratch)
            bytes += sv_round_up(share->elements, PAD_ELEMENTS) * sv_dtype_size(sides[i].dtype);
    }
    if (bytes > 0 && sv_allocation_new(flight->task->node->member.transport,
                                       flight->on_gpu ? SV_HEAP_GPU : SV_HEAP_SCRATCH, bytes,
                                       &share->scratch) != SV_OK)
        return sv_error_status();
    for (size_t i = 0; i < SV_COUNT_OF(sides); i++) {
        if (sides[i].in_scratch)
            place(sides[i].side, share, mine, share->scratch->region,
                  (struct sv_operand){ share->scratch->data + sides[i].offset, 0, sides[i].dtype });
        else if (sides[i].side == &share->sent || result_in_sum)
            *sides[i].side = share->sum;
        else if (round->gathers)
            place(sides[i].side, share, mine, flight->out.region,
                  sv_share_output(share, mine.first));
    }
    share->result.side.terms = 0;
    return SV_OK;
}
