/* One worker's share of one block: where it lies, and its NCCL calls. */
#include "ps/worker/local.h"
#include "src/kernels/reduce.h"

enum {
    PAD_ELEMENTS = 64
};

static bool padded(const struct sv_share *share)
{
    return share->elements * (uint64_t)share->round->team->size != share->block.count;
}

static struct sv_operand operand_at(const struct sv_plan *plan, const struct sv_span *span,
                                    uint64_t first)
{
    uint64_t index = plan->own->holdings->origin + first;
    return (struct sv_operand){ .data = span->data + index * sv_dtype_size(span->dtype),
                                .dtype = span->dtype };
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
                                     .order = gives->alike_order,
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
    uint64_t before = sv_min((uint64_t)round->team->index * share->elements, count);
    struct sv_range mine = { share->block.first + before, sv_min(share->elements, count - before) };
    enum sv_dtype wire =
        flight->wire_dtype != SV_UNSET ? (enum sv_dtype)flight->wire_dtype : round->dtype;

    bool result_in_output = round->gathers && !padded(share);
    bool sum_in_output = result_in_output && flight->out.dtype == round->dtype;
    struct {
        struct sv_share_side *side;
        enum sv_dtype dtype;
        bool in_scratch;
        uint64_t offset;
    } sides[] = { { &share->sum, round->dtype, !sum_in_output, 0 },
                  { &share->sent, wire, wire != round->dtype, 0 },
                  { &share->result, flight->out.dtype, round->gathers && !result_in_output, 0 } };
    uint64_t bytes = 0;
    for (size_t i = 0; i < SV_COUNT_OF(sides); i++) {
        sides[i].offset = bytes;
        if (sides[i].in_scratch)
            bytes += sv_round_up(share->elements, PAD_ELEMENTS) * sv_dtype_size(sides[i].dtype);
    }
    if (bytes > 0 && sv_block_alloc(flight->task->node->member.transport, SV_HEAP_GPU, bytes,
                                    &share->scratch) != SV_OK)
        return sv_error_status();
    for (size_t i = 0; i < SV_COUNT_OF(sides); i++) {
        if (sides[i].in_scratch)
            place(sides[i].side, share, mine, share->scratch->region,
                  (struct sv_operand){ share->scratch->data + sides[i].offset, 0, sides[i].dtype });
        else if (sides[i].side == &share->sent)
            share->sent = share->sum;
        else if (round->gathers)
            place(sides[i].side, share, mine, flight->out.region,
                  operand_at(flight->takes, &flight->out, mine.first));
    }
    share->result.side.terms = 0;
    return SV_OK;
}

static int convert(const struct sv_team *team, struct sv_operand from, struct sv_operand to,
                   uint64_t count)
{
    struct sv_reduction copy = sv_conversion(&from, &to, count);
    return sv_reduce_gpu(team->host->node->member.gpu, team->stream, &copy);
}

static struct sv_operand operand_of(const struct sv_share_side *side)
{
    return (struct sv_operand){ .data = side->data, .dtype = side->side.dtype };
}

int sv_share_scatter(struct sv_share *share)
{
    const struct sv_local_round *round = share->round;
    const struct sv_team *team = round->team;
    struct sv_span span = sv_flight_input(round->flight);
    struct sv_operand input = operand_at(round->flight->gives, &span, share->block.first);
    int status = SV_OK;
    if (padded(share) || input.dtype != round->dtype) {
        struct sv_operand wide = { .data = team->wide->data, .dtype = round->dtype };
        status = convert(team, input, wide, share->block.count);
        input = wide;
    }
    if (status == SV_OK)
        status = sv_nccl_reduce_scatter(team->nccl, input.data, share->sum.data, share->elements,
                                        round->dtype, round->flight->gives->op, team->stream);
    if (status == SV_OK && share->sent.data != share->sum.data)
        status = convert(team, operand_of(&share->sum), operand_of(&share->sent), share->elements);
    return status;
}

int sv_share_gather(struct sv_share *share)
{
    const struct sv_flight *flight = share->round->flight;
    const struct sv_team *team = share->round->team;
    struct sv_operand output = operand_at(flight->takes, &flight->out, share->block.first);
    struct sv_operand wide = { .data = team->wide->data, .dtype = output.dtype };
    int status = sv_region_flush(flight->task->node->member.transport, share->result.side.region);
    if (status == SV_OK)
        status = sv_nccl_all_gather(team->nccl, share->result.data,
                                    padded(share) ? wide.data : output.data,
                                    share->elements * sv_dtype_size(output.dtype), team->stream);
    return status == SV_OK && padded(share) ? convert(team, wide, output, share->block.count)
                                            : status;
}
