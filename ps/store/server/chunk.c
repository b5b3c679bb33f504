/* Running a chunk: fetch, reduce, deliver. Once its round has failed it starts nothing more. */
#include <stdlib.h>

#include "ps/store/server/server.h"

static void reduce(struct sv_chunk *chunk);

static void chunk_end(struct sv_chunk *chunk)
{
    struct sv_block_round *round = chunk->round;
    round->server->window_used -= chunk->window_bytes;
    sv_allocation_free(round->server->member.transport, chunk->slots);
    free(chunk);
    round->chunks--;
    round->lane->chunks--;
    sv_block_round_settle(round);
}

static void on_moved(struct sv_move *move, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_part *part = SV_CONTAINER_OF(move, struct sv_part, move);
    struct sv_chunk *chunk = part->chunk;
    struct sv_post *post = chunk->cell->sites[part - chunk->parts].post;
    post->moves--;
    if (status != SV_OK) {
        /* A stopped worker may yet wake up and fill its slot. */
        if (chunk->slots != NULL && sv_link_on_loan(post->link))
            chunk->slots->on_loan = true;
        sv_block_round_note_failure(chunk->round);
    }
    if (--chunk->moves > 0)
        sv_block_round_settle(chunk->round);
    else if (chunk->delivering)
        chunk_end(chunk);
    else
        reduce(chunk);
}

/* Move the sites from first to end that are not mapped. Returns whether there were any. */
static bool start_moves(struct sv_chunk *chunk, uint32_t first, uint32_t end)
{
    for (uint32_t i = first; i < end; i++) {
        const struct sv_site *site = &chunk->cell->sites[i];
        struct sv_part *part = &chunk->parts[i];
        if (site->key == NULL)
            continue;
        struct sv_move_spec spec = {
            .local = part->region,
            .remote = site->key,
            .stripes = { .run_bytes = chunk->run * sv_dtype_size(site->dtype),
                         .rows = chunk->rows,
                         .local_offset = part->local_offset,
                         .local_stride = part->local_stride,
                         .remote_offset = part->offset,
                         .remote_stride = site->strides[chunk->cell->row_axis] },
            .write = chunk->delivering,
        };
        chunk->moves++;
        site->post->moves++;
        sv_link_move(site->post->link, &part->move, &spec, on_moved);
    }
    return chunk->moves > 0;
}

static void deliver(struct sv_chunk *chunk)
{
    chunk->delivering = true;
    if (chunk->round->failed ||
        !start_moves(chunk, chunk->cell->in_count, sv_cell_sites(chunk->cell)))
        chunk_end(chunk);
}

static struct sv_operand operand_of(const struct sv_chunk *chunk, uint32_t index)
{
    const struct sv_site *site = &chunk->cell->sites[index];
    const struct sv_part *part = &chunk->parts[index];
    if (site->key != NULL)
        return (struct sv_operand){ part->region->base + part->local_offset, part->local_stride,
                                    site->dtype };
    return (struct sv_operand){ site->base + part->offset, site->strides[chunk->cell->row_axis],
                                site->dtype };
}

static int describe(struct sv_chunk *chunk, struct sv_step_plan *plan,
                    struct sv_reduction *reduction)
{
    const struct sv_cell *cell = chunk->cell;
    struct sv_block_round *round = chunk->round;
    const struct sv_post_record *terms = round->first_post->record;
    struct sv_operand *operands = (struct sv_operand *)(chunk->parts + sv_cell_sites(cell));
    uint32_t count = 0;
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        /* A link that is closing has lost, or is about to lose, its mappings. */
        const struct sv_post *post = cell->sites[i].post;
        int status = post != NULL ? sv_fail_with(sv_link_error(post->link)) : SV_OK;
        if (status != SV_OK)
            return status;
        if (chunk->parts[i].reduced)
            operands[count++] = operand_of(chunk, i);
    }
    *reduction = (struct sv_reduction){
        .dtype = terms->dtype,
        .op = terms->op,
        .divisor = (uint32_t)terms->terms,
        .rows = chunk->rows,
        .run = chunk->run,
        .in_count = cell->in_count,
        .out_count = count - cell->in_count,
        .in = operands,
        .out = operands + cell->in_count,
        .bypass_cache = cell->mapped && sv_block_round_outgrows_cache(round),
    };
    if (round->uses_state && round->context->owner == NULL)
        sv_state_describe(chunk, operands + count, plan, reduction);
    return SV_OK;
}

static void on_reduced(struct sv_fence *fence, const struct sv_error *error)
{
    int status = sv_fail_with(error);
    struct sv_chunk *chunk = SV_CONTAINER_OF(fence, struct sv_chunk, fence);
    chunk->round->kernels--;
    if (status != SV_OK)
        sv_block_round_note_failure(chunk->round);
    deliver(chunk);
}

static void on_reduced_on_cpu(struct sv_reducing *reducing)
{
    struct sv_chunk *chunk = SV_CONTAINER_OF(reducing, struct sv_chunk, reducing);
    chunk->round->kernels--;
    deliver(chunk);
}

/* Mapped chunks queue up, so that the thread budget need not wait for one's last piece or for the
 * next one's plan. Work on optimizer state stays in order. Returns SV_EAGAIN when the chunk has
 * been queued.
 */
static int reduce_on_cpu(struct sv_chunk *chunk, const struct sv_reduction *reduction)
{
    struct sv_runtime *runtime = chunk->round->server->member.runtime;
    if (!chunk->cell->mapped || chunk->round->uses_state) {
        sv_runtime_reduce(runtime, reduction, chunk->cell->by_cores);
        return SV_OK;
    }
    int status = sv_reducing_start(runtime, &chunk->reducing, reduction, on_reduced_on_cpu);
    chunk->round->kernels += status == SV_EAGAIN;
    return status;
}

/* Returns SV_EAGAIN when the kernel is on its way. */
static int reduce_on_gpu(struct sv_chunk *chunk, const struct sv_reduction *reduction)
{
    struct sv_member *member = &chunk->round->server->member;
    void *stream;
    /* On two streams in turn, a kernel starts while the last one drains. All work on what the
     * server keeps stays on the first, in order. */
    bool aside = chunk->round->shard == NULL && !chunk->round->uses_state &&
                 chunk->round->server->kernels_launched++ % 2 == 1;
    int status =
        sv_runtime_stream(member->runtime, aside ? SV_STREAM_ASIDE : SV_STREAM_MAIN, &stream);
    if (status != SV_OK)
        return status;
    status = sv_reduce_gpu(member->gpu, stream, reduction);
    if (status == SV_OK)
        status = sv_fence_start(member->runtime, &chunk->fence, stream, on_reduced);
    if (status != SV_OK) {
        member->gpu->ops->stream_sync(member->gpu, stream);
        return status;
    }
    chunk->round->kernels++;
    return SV_EAGAIN;
}

static void reduce(struct sv_chunk *chunk)
{
    struct sv_block_round *round = chunk->round;
    struct sv_reduction reduction = { 0 };
    struct sv_step_plan plan;
    int status = round->failed ? SV_OK : describe(chunk, &plan, &reduction);
    if (reduction.out_count > 0 && round->server->member.gpu != NULL)
        status = reduce_on_gpu(chunk, &reduction);
    else if (reduction.out_count > 0)
        status = reduce_on_cpu(chunk, &reduction);
    if (status == SV_EAGAIN)
        return;
    if (status == SV_OK && reduction.stepping != NULL)
        status = sv_state_check_step(round->server, &plan);
    if (status != SV_OK)
        sv_block_round_note_failure(round);
    deliver(chunk);
}

void sv_chunk_run(struct sv_chunk *chunk)
{
    if (!start_moves(chunk, 0, chunk->cell->in_count))
        reduce(chunk);
}
