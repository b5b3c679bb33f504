/* Running a chunk: fetch, reduce, deliver. Once its block has failed it starts nothing more. */
#include "ps/exec/internal.h"

static void reduce(struct sv_chunk *chunk);

static void chunk_end(struct sv_chunk *chunk)
{
    struct sv_exec_block *block = chunk->block;
    sv_assert(chunk->moves == 0 && block->chunks > 0 && block->lane->chunks >= block->chunks);
    sv_assert(block->exec->window_used >= chunk->window_bytes);
    block->exec->window_used -= chunk->window_bytes;
    block->exec->window_chunks -= chunk->window_bytes > 0;
    sv_allocation_free(block->exec->member->transport, chunk->scratch);
    free(chunk);
    block->chunks--;
    block->lane->chunks--;
    sv_exec_settle(block);
}

void sv_chunk_count_down(struct sv_chunk *chunk)
{
    if (--chunk->moves > 0)
        sv_exec_settle(chunk->block);
    else if (chunk->is_delivering)
        chunk_end(chunk);
    else
        reduce(chunk);
}

static void deliver(struct sv_chunk *chunk)
{
    chunk->is_delivering = true;
    if (chunk->block->error != NULL || !sv_chunk_start_moves(chunk))
        chunk_end(chunk);
}

static struct sv_operand operand_of(const struct sv_chunk *chunk, uint32_t index)
{
    const struct sv_site *site = &chunk->cell->sites[index];
    const struct sv_chunk_site *local = &chunk->sites[index];
    if (site->key != NULL)
        return (struct sv_operand){ local->region->base + local->local_offset, local->local_stride,
                                    site->dtype };
    return (struct sv_operand){ site->base + local->offset, site->strides[chunk->cell->row_axis],
                                site->dtype };
}

/* Narrow an array of the block's step, if it has that one, to the chunk's elements. */
static void narrow(const struct sv_chunk *chunk, struct sv_operand *array)
{
    const struct sv_exec_spec *spec = &chunk->block->spec;
    const struct sv_chunk_site *stored = &chunk->sites[chunk->cell->in_count];
    uint64_t widening = sizeof(float) / sv_dtype_size(spec->dtype);
    uint64_t offset = (stored->offset - spec->stored->offset) * widening;
    if (array->data != NULL)
        *array = (struct sv_operand){ (char *)array->data + offset, stored->local_stride * widening,
                                      SV_FLOAT32 };
}

static bool outgrows_cache(const struct sv_exec_spec *spec)
{
    return spec->is_bulk || spec->range.count * sv_dtype_size(spec->dtype) >= 2 * SV_MIB;
}

/* spare is the operand behind the reduction's last output. */
static void add_step(const struct sv_chunk *chunk, struct sv_operand *spare,
                     struct sv_stepping *stepping, struct sv_reduction *reduction)
{
    *stepping = chunk->block->step->stepping;
    narrow(chunk, &stepping->new_weights);
    if (stepping->number == 0) {
        reduction->dtype = SV_FLOAT32;
        *spare = stepping->new_weights;
        reduction->out_count++;
        return;
    }
    narrow(chunk, &stepping->weights);
    for (uint32_t i = 0; i < stepping->rule.states; i++) {
        narrow(chunk, &stepping->state[i]);
        narrow(chunk, &stepping->new_state[i]);
    }
    stepping->bypass_cache = outgrows_cache(&chunk->block->spec);
    reduction->stepping = stepping;
}

/* Leaves the reduction as it is after an error. */
static int describe(struct sv_chunk *chunk, struct sv_reduction *reduction)
{
    const struct sv_cell *cell = chunk->cell;
    const struct sv_exec_spec *spec = &chunk->block->spec;
    struct sv_operand *operands = (struct sv_operand *)(chunk->sites + sv_cell_sites(cell));
    uint32_t count = 0;
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        /* A link that is closing has lost, or is about to lose, its mappings. */
        const struct sv_exec_buffers *buffers = cell->sites[i].buffers;
        const struct sv_link *link = buffers != NULL ? buffers->given.link : NULL;
        if (link != NULL && sv_link_error(link) != NULL)
            return sv_fail_with(sv_link_error(link));
        for (uint32_t k = 0; chunk->sites[i].is_operand && k < cell->sites[i].repeats; k++)
            operands[count++] = operand_of(chunk, i);
    }
    uint32_t in_count = cell->repeats - cell->out_count;
    *reduction = (struct sv_reduction){
        .dtype = spec->dtype,
        .op = spec->op,
        .divisor = cell->terms,
        .rows = chunk->extent.rows,
        .run = chunk->extent.run,
        .in_count = in_count,
        .out_count = count - in_count,
        .in = operands,
        .out = operands + in_count,
        .bypass_cache = cell->mapped && outgrows_cache(spec),
    };
    if (chunk->block->step != NULL)
        add_step(chunk, operands + count, &chunk->stepping, reduction);
    return SV_OK;
}

static void on_reduced_on_gpu(struct sv_fence *fence, const struct sv_error *error)
{
    struct sv_chunk *chunk = SV_CONTAINER_OF(fence, struct sv_chunk, fence);
    chunk->block->kernels--;
    if (error != NULL)
        sv_exec_fail(chunk->block, error);
    deliver(chunk);
}

static int check_step(const struct sv_chunk *chunk)
{
    const struct sv_exec_step *step = chunk->block->step;
    return step != NULL && step->stepping.number > 0 ? step->check(step->stepping.context) : SV_OK;
}

/* Reduce the serial chunks that have waited, up to one that has to go on waiting. */
static void resume_serial(struct sv_exec *exec)
{
    exec->serial = NULL;
    for (struct sv_chunk *chunk; (chunk = exec->awaiting_serial) != NULL &&
                                 (exec->serial == NULL || exec->serial == chunk->block);) {
        DL_DELETE(exec->awaiting_serial, chunk);
        reduce(chunk);
    }
}

static void on_reduced_on_cpu(struct sv_reducing *reducing)
{
    struct sv_chunk *chunk = SV_CONTAINER_OF(reducing, struct sv_chunk, reducing);
    struct sv_exec_block *block = chunk->block;
    if (check_step(chunk) != SV_OK)
        sv_exec_fail(block, sv_error_caught());
    if (--block->kernels == 0 && block->exec->serial == block)
        resume_serial(block->exec);
    deliver(chunk);
}

/* Chunks queue up, so that the compute threads need not wait for the end of one or for the cutting
 * of the next, and so that the engine goes on feeding the NICs. Where cores move the bytes, a chunk
 * is reduced at once, while it is in their cache. Returns SV_EAGAIN when it has been queued. */
static int reduce_on_cpu(struct sv_chunk *chunk, const struct sv_reduction *reduction)
{
    struct sv_exec_block *block = chunk->block;
    struct sv_runtime *runtime = block->exec->member->runtime;
    const struct sv_cell *cell = chunk->cell;
    if (!cell->by_nic && (!cell->mapped || block->spec.is_serial)) {
        sv_runtime_reduce(runtime, reduction, cell->by_cores);
    } else if (sv_reducing_start(runtime, &chunk->reducing, reduction, cell->by_nic,
                                 on_reduced_on_cpu) == SV_EAGAIN) {
        if (block->spec.is_serial)
            block->exec->serial = block;
        return SV_EAGAIN;
    }
    return check_step(chunk);
}

/* Returns SV_EAGAIN when the kernel is on its way. */
static int reduce_on_gpu(struct sv_chunk *chunk, const struct sv_reduction *reduction)
{
    const struct sv_exec_block *block = chunk->block;
    const struct sv_member *member = block->exec->member;
    /* On two streams in turn, a kernel starts while the last one drains. All work on stored memory
     * stays on the first, in order. */
    bool aside = block->spec.stored == NULL && !block->spec.is_serial &&
                 block->exec->kernels_launched++ % 2 == 1;
    SV_TRY(sv_gpu_work_start(member->runtime, aside ? SV_STREAM_ASIDE : SV_STREAM_MAIN,
                             &(struct sv_gpu_work){ .reduction = reduction }, &chunk->fence,
                             on_reduced_on_gpu));
    return SV_EAGAIN;
}

static void reduce(struct sv_chunk *chunk)
{
    struct sv_exec_block *block = chunk->block;
    struct sv_reduction reduction = { 0 };
    struct sv_exec *exec = block->exec;
    if (block->spec.is_serial && block->error == NULL && exec->serial != NULL &&
        exec->serial != block) {
        DL_APPEND(exec->awaiting_serial, chunk);
        return;
    }
    int status = block->error != NULL ? SV_OK : describe(chunk, &reduction);
    if (reduction.out_count > 0)
        status = block->spec.on_gpu ? reduce_on_gpu(chunk, &reduction)
                                    : reduce_on_cpu(chunk, &reduction);
    if (status == SV_EAGAIN) {
        block->kernels++;
        return;
    }
    if (status != SV_OK)
        sv_exec_fail(block, sv_error_caught());
    deliver(chunk);
}

void sv_chunk_run(struct sv_chunk *chunk)
{
    chunk->block->exec->window_used += chunk->window_bytes;
    chunk->block->exec->window_chunks += chunk->window_bytes > 0;
    if (!sv_chunk_start_moves(chunk))
        reduce(chunk);
}
