/* A checkpoint request's file work: between the server's blocks and a checkpoint's files. */
#include "ps/checkpoint/server.h"
#include "src/base/buffer.h"
#include "src/layout/blocks.h"
#include "transport/pages.h"

static int on_progress(void *context, uint64_t bytes)
{
    struct sv_checkpoint_request *request = context;
    atomic_fetch_add(&request->done_bytes, bytes);
    return atomic_load(&request->is_answered) ? sv_fail(SV_ECANCELED, "it was cancelled") : SV_OK;
}

static int copy_with_gpu(void *context, void *to, const void *from, uint64_t bytes)
{
    const struct sv_checkpoint_request *request = context;
    struct sv_gpu *gpu = request->server->member->gpu;
    struct sv_gpu_copy copy = { to, from, bytes, 1, bytes, bytes };
    SV_TRY(gpu->ops->copy(gpu, request->stream, &copy));
    return gpu->ops->stream_sync(gpu, request->stream);
}

/* One slice for each of an entry's blocks, in each part that both the store and `tensor` have. */
static int add_slices(const struct sv_checkpoint_request *request, uint32_t index,
                      const struct sv_saved *tensor, struct sv_buffer *slices)
{
    const struct sv_checkpoint_entry *entry = &request->record->entries[index];
    struct sv_allocation *const *parts = request->snapshots[index].parts;
    bool checks = request->record->action == SV_CHECKPOINT_CHECK;
    struct sv_blocks blocks =
        sv_blocks_cut(checks ? &tensor->shape : &entry->shape, sv_dtype_size(tensor->dtype),
                      request->server->member->servers);
    for (int part = 0; part < SV_PART_COUNT; part++) {
        bool is_wanted = checks ? part == SV_PART_WEIGHTS : parts[part] != NULL;
        if (!is_wanted || sv_part_name(&tensor->rule, tensor->dtype, part) == NULL)
            continue;
        size_t element_bytes = sv_dtype_size(sv_part_dtype(tensor->dtype, part));
        for (uint64_t block = entry->first_block; block < blocks.count; block += blocks.spread) {
            struct sv_slice slice = {
                .tensor = tensor,
                .part = part,
                .range = sv_blocks_range(&blocks, block),
            };
            slice.range.first += entry->first;
            if (!checks)
                slice.data = parts[part]->data + sv_blocks_place(&blocks, block) * element_bytes;
            if (slice.range.count > 0)
                SV_TRY(sv_buffer_append(slices, &slice, sizeof(slice)));
        }
    }
    return SV_OK;
}

static int save(struct sv_checkpoint_request *request, struct sv_buffer *slices,
                const struct sv_access *access)
{
    const struct sv_member *member = request->server->member;
    const struct sv_checkpoint_record *record = request->record;
    for (uint32_t i = 0; i < record->entry_count; i++) {
        request->saved[i] =
            (struct sv_saved){ .name = request->folder + record->entries[i].name_offset,
                               .dtype = request->snapshots[i].dtype,
                               .shape = { 1, { record->entries[i].saved_elements } },
                               .rule = request->snapshots[i].rule };
        SV_TRY(add_slices(request, i, &request->saved[i], slices));
    }
    json_auto_t *receipt = NULL;
    SV_TRY(sv_shard_write(
        request->folder, record->generation, (int)record->window * member->servers + member->rank,
        (int)record->windows * member->servers, (const void *)sv_buffer_data(slices),
        sv_buffer_bytes(slices) / sizeof(struct sv_slice), access, &receipt));
    request->receipt = json_dumps(receipt, JSON_COMPACT);
    return request->receipt != NULL ? SV_OK : sv_fail_memory();
}

/* For a checkpoint that has no optimizer. */
static int widen_weights(const struct sv_checkpoint_request *request,
                         const struct sv_snapshot *snapshot)
{
    const struct sv_allocation *master = snapshot->parts[SV_PART_MASTER];
    struct sv_gpu *gpu = request->server->member->gpu;
    struct sv_operand from = { .data = snapshot->parts[SV_PART_WEIGHTS]->data,
                               .dtype = snapshot->dtype };
    struct sv_operand to = { .data = master->data, .dtype = SV_FLOAT32 };
    struct sv_reduction copy = sv_conversion(&from, &to, master->bytes / sizeof(float));
    if (gpu != NULL) {
        SV_TRY(gpu->ops->reduce(gpu, request->stream, &copy));
        return gpu->ops->stream_sync(gpu, request->stream);
    }
    sv_reduce_cpu(sv_isa_for(&copy), &copy);
    return SV_OK;
}

/* Fails unless this server finds the checkpoint that the record describes. */
static int add_saved_slices(const struct sv_checkpoint_request *request, struct sv_buffer *slices)
{
    const struct sv_checkpoint_record *record = request->record;
    bool same = request->checkpoint->generation == record->generation;
    for (uint32_t i = 0; i < record->entry_count && same; i++) {
        const struct sv_checkpoint_entry *entry = &record->entries[i];
        if (entry->first_block == SV_NO_BLOCK)
            continue;
        const struct sv_saved *saved =
            sv_checkpoint_find(request->checkpoint, request->folder + entry->name_offset);
        same =
            saved != NULL && sv_shape_elements(&saved->shape) == entry->saved_elements &&
            (record->action == SV_CHECKPOINT_CHECK || saved->dtype == request->snapshots[i].dtype);
        if (same)
            SV_TRY(add_slices(request, i, saved, slices));
    }
    if (same)
        return SV_OK;
    return sv_fail(SV_EMISMATCH, "it finds another checkpoint there than worker 0 does; load "
                                 "from a folder that all hosts share, and that no job saves to");
}

/* A check is a staging that keeps nothing. */
static int stage(struct sv_checkpoint_request *request, struct sv_buffer *slices,
                 const struct sv_access *access)
{
    if (request->checkpoint == NULL)
        SV_TRY(sv_checkpoint_open(request->folder, &request->checkpoint));
    SV_TRY(add_saved_slices(request, slices));
    SV_TRY(sv_checkpoint_read(request->checkpoint, (const void *)sv_buffer_data(slices),
                              sv_buffer_bytes(slices) / sizeof(struct sv_slice), access));
    for (uint32_t i = 0; i < request->record->entry_count; i++)
        if (!request->record->entries[i].has_state &&
            request->snapshots[i].parts[SV_PART_MASTER] != NULL)
            SV_TRY(widen_weights(request, &request->snapshots[i]));
    return SV_OK;
}

int sv_checkpoint_request_work(struct sv_checkpoint_request *request)
{
    bool has_gpu = request->server->member->gpu != NULL;
    struct sv_access access = { .copy = has_gpu ? copy_with_gpu : NULL,
                                .progress = on_progress,
                                .context = request,
                                .prepare = has_gpu ? NULL : sv_pages_prepare };
    __attribute__((cleanup(sv_buffer_free))) struct sv_buffer slices = { 0 };
    return (request->record->action == SV_CHECKPOINT_SAVE ? save : stage)(request, &slices,
                                                                          &access);
}
