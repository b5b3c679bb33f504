/* An errand's thread: between the server's blocks and a checkpoint's files. */
#include "ps/store/server/errand.h"
#include "src/layout/blocks.h"
#include "transport/pages.h"

static int on_progress(void *context, uint64_t bytes)
{
    struct sv_errand *errand = context;
    atomic_fetch_add(&errand->done_bytes, bytes);
    return atomic_load(&errand->stopped) ? sv_fail(SV_ECANCELED, "it was cancelled") : SV_OK;
}

static int finish_gpu_work(const struct sv_errand *errand, int status)
{
    struct sv_gpu *gpu = errand->server->member.gpu;
    return status == SV_OK ? gpu->ops->stream_sync(gpu, errand->stream) : status;
}

static int copy_with_gpu(void *context, void *to, const void *from, uint64_t bytes)
{
    const struct sv_errand *errand = context;
    struct sv_gpu *gpu = errand->server->member.gpu;
    struct sv_gpu_copy copy = { to, from, bytes, 1, bytes, bytes };
    return finish_gpu_work(errand, gpu->ops->copy(gpu, errand->stream, &copy));
}

/* One slice for each of the server's blocks, in each part that the tensor has both here and there.
 */
static int add_slices(const struct sv_errand *errand, const struct sv_cargo *cargo,
                      const struct sv_saved *tensor, struct sv_buffer *slices)
{
    bool checks = errand->record->kind == SV_ERRAND_CHECK;
    struct sv_blocks blocks =
        sv_blocks_cut(checks ? &tensor->shape : &cargo->entry->shape, sv_dtype_size(tensor->dtype),
                      errand->server->member.servers);
    for (int part = 0; part < SV_PART_COUNT; part++) {
        bool is_wanted = checks ? part == SV_PART_WEIGHTS : cargo->parts[part] != NULL;
        if (!is_wanted || sv_part_name(&tensor->rule, tensor->dtype, part) == NULL)
            continue;
        size_t element_bytes = sv_dtype_size(sv_part_dtype(tensor->dtype, part));
        for (uint64_t block = cargo->entry->first_block; block < blocks.count;
             block += blocks.spread) {
            struct sv_slice slice = {
                .tensor = tensor,
                .part = part,
                .range = sv_blocks_range(&blocks, block),
            };
            slice.range.first += cargo->entry->first;
            if (!checks)
                slice.data =
                    cargo->parts[part]->data + sv_blocks_place(&blocks, block) * element_bytes;
            if (slice.range.count > 0 && sv_buffer_append(slices, &slice, sizeof(slice)) != SV_OK)
                return sv_error_status();
        }
    }
    return SV_OK;
}

static int save(struct sv_errand *errand, struct sv_buffer *slices, const struct sv_access *access)
{
    const struct sv_member *member = &errand->server->member;
    int status = SV_OK;
    for (uint32_t i = 0; i < errand->record->entry_count && status == SV_OK; i++)
        status = add_slices(errand, &errand->cargo[i], &errand->cargo[i].saved, slices);
    const struct sv_errand_record *record = errand->record;
    json_t *receipt;
    if (status == SV_OK)
        status = sv_shard_write(
            errand->folder, record->generation,
            (int)record->window * member->servers + member->rank,
            (int)record->windows * member->servers, (const void *)sv_buffer_data(slices),
            sv_buffer_bytes(slices) / sizeof(struct sv_slice), access, &receipt);
    if (status != SV_OK)
        return status;
    errand->receipt = json_dumps(receipt, JSON_COMPACT);
    json_decref(receipt);
    return errand->receipt != NULL ? SV_OK : sv_fail_memory();
}

/* For a checkpoint that has no optimizer. */
static int widen_weights(const struct sv_errand *errand, const struct sv_cargo *cargo)
{
    const struct sv_allocation *master = cargo->parts[SV_PART_MASTER];
    struct sv_gpu *gpu = errand->server->member.gpu;
    struct sv_operand from = { .data = cargo->parts[SV_PART_WEIGHTS]->data,
                               .dtype = cargo->saved.dtype };
    struct sv_operand to = { .data = master->data, .dtype = SV_FLOAT32 };
    struct sv_reduction copy = sv_conversion(&from, &to, master->bytes / sizeof(float));
    if (gpu != NULL)
        return finish_gpu_work(errand, sv_reduce_gpu(gpu, errand->stream, &copy));
    sv_reduce_cpu(sv_isa_for(&copy), &copy);
    return SV_OK;
}

static int stage_from(struct sv_errand *errand, struct sv_checkpoint *checkpoint,
                      struct sv_buffer *slices, const struct sv_access *access)
{
    const struct sv_cargo *cargo, *end = errand->cargo + errand->record->entry_count;
    bool same = sv_checkpoint_generation(checkpoint) == errand->record->generation;
    int status = SV_OK;
    for (cargo = errand->cargo; cargo < end && same && status == SV_OK; cargo++) {
        if (cargo->entry->first_block == SV_NO_BLOCK)
            continue;
        const struct sv_saved *saved = sv_checkpoint_find(checkpoint, cargo->saved.name);
        same = saved != NULL && (cargo->context == NULL || saved->dtype == cargo->saved.dtype) &&
               sv_shape_elements(&saved->shape) == cargo->entry->saved_elements;
        status = same ? add_slices(errand, cargo, saved, slices) : SV_OK;
    }
    if (!same)
        return sv_fail(SV_EMISMATCH,
                       "it finds another checkpoint there than worker 0 does; load "
                       "from a folder that all hosts share, and that no job saves to");
    if (status == SV_OK)
        status = sv_checkpoint_read(checkpoint, (const void *)sv_buffer_data(slices),
                                    sv_buffer_bytes(slices) / sizeof(struct sv_slice), access);
    for (cargo = errand->cargo; cargo < end && status == SV_OK; cargo++)
        if (!cargo->entry->has_state && cargo->parts[SV_PART_MASTER] != NULL)
            status = widen_weights(errand, cargo);
    return status;
}

/* A check is a staging that keeps nothing. */
static int stage(struct sv_errand *errand, struct sv_buffer *slices, const struct sv_access *access)
{
    int status = errand->checkpoint == NULL
                     ? sv_checkpoint_open(errand->folder, &errand->checkpoint)
                     : SV_OK;
    return status == SV_OK ? stage_from(errand, errand->checkpoint, slices, access) : status;
}

void *sv_errand_run(void *argument)
{
    struct sv_errand *errand = argument;
    const struct sv_member *member = &errand->server->member;
    struct sv_access access = { .copy = member->gpu != NULL ? copy_with_gpu : NULL,
                                .progress = on_progress,
                                .context = errand,
                                .prepare = member->gpu == NULL ? sv_pages_prepare : NULL };
    struct sv_buffer slices = { 0 };
    errand->status =
        (errand->record->kind == SV_ERRAND_SAVE ? save : stage)(errand, &slices, &access);
    sv_buffer_free(&slices);
    if (errand->status != SV_OK) {
        sv_error_prefix(sv_error_last(), "server %d", member->rank);
        sv_error_keep(&errand->error, sv_error_last());
    }
    sv_runtime_lock(member->runtime);
    errand->finished = true;
    sv_runtime_unlock(member->runtime);
    return NULL;
}
