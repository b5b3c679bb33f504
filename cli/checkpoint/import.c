/* `shardvan checkpoint import`: a checkpoint with a shard for each file of a Hugging Face model.
 * Every header is checked before anything is written. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/checkpoint/checkpoint.h"
#include "cli/model.h"
#include "ps/checkpoint/checkpoint.h"
#include "src/base/error.h"

struct source {
    const struct sv_model_file *file;
    int fd;
};

/* Reading the map itself would count the whole file as resident, and fault on a bad disk. */
static int copy_from_file(void *context, void *to, const void *from, uint64_t bytes)
{
    const struct source *source = context;
    uint64_t offset = (uint64_t)((const char *)from - (const char *)source->file->content.map);
    int rc = sv_file_read(source->fd, offset, &(struct iovec){ to, bytes }, 1);
    return rc == SV_OK ? SV_OK : sv_fail_within("cannot read %s", source->file->path);
}

/* The file may have been replaced since its header was read. */
static int check_unchanged(const struct sv_model_file *file)
{
    struct sv_safetensors now;
    int rc = sv_safetensors_open(file->path, &now);
    if (rc == SV_OK &&
        (now.map_bytes != file->content.map_bytes || !json_equal(now.header, file->content.header)))
        rc = sv_fail(SV_EINVAL, "%s has changed during the import", file->path);
    sv_safetensors_close(&now);
    return rc;
}

/* tensors are those of the file. */
static int list_slices(const struct sv_safetensors *file, const struct sv_saved *tensors,
                       struct sv_buffer *slices)
{
    int rc = SV_OK;
    for (size_t i = 0; rc == SV_OK && i < file->count; i++) {
        struct sv_slice whole = { &tensors[i],
                                  SV_PART_WEIGHTS,
                                  { 0, sv_shape_elements(&tensors[i].shape) },
                                  (void *)file->tensors[i].data };
        if (whole.range.count > 0)
            rc = sv_buffer_append(slices, &whole, sizeof whole);
    }
    return rc;
}

static int write_shards(const struct sv_model *model, const struct sv_saved *tensors,
                        const char *folder, uint64_t generation, json_t *receipts)
{
    for (size_t i = 0; i < model->file_count; i++) {
        struct source source = { .file = &model->files[i] };
        struct sv_access access = { copy_from_file, sv_cli_progress_add, &source, NULL };
        struct sv_buffer slices = { 0 };
        json_t *receipt = NULL;
        uint64_t bytes;
        if (sv_file_open(source.file->path, &source.fd, &bytes) != SV_OK)
            return sv_fail_within("cannot read %s", source.file->path);
        int rc = check_unchanged(source.file);
        if (rc == SV_OK)
            rc = list_slices(&source.file->content, tensors, &slices);
        if (rc == SV_OK)
            rc = sv_shard_write(
                folder, generation, (int)i, (int)model->file_count, (void *)sv_buffer_data(&slices),
                sv_buffer_bytes(&slices) / sizeof(struct sv_slice), &access, &receipt);
        close(source.fd);
        sv_buffer_free(&slices);
        if (rc != SV_OK)
            return rc;
        if (json_array_append_new(receipts, receipt) != 0)
            return sv_fail_memory();
        tensors += source.file->content.count;
    }
    return SV_OK;
}

static int name_folder(const char *folder, int status)
{
    return status == SV_OK ? SV_OK : sv_fail_within("cannot save to %s", folder);
}

static int save(const struct sv_model *model, const struct sv_saved *tensors, const char *folder)
{
    struct sv_draft *draft = NULL;
    json_t *receipts = json_array();
    json_t *metadata = model->metadata != NULL ? json_incref(model->metadata) : json_object();
    sv_cli_signals_defer();
    sv_cli_progress_begin("importing", model->bytes);
    int rc = name_folder(folder, sv_draft_open(folder, &draft));
    if (rc == SV_OK)
        rc = write_shards(model, tensors, folder, sv_draft_generation(draft), receipts);
    if (rc == SV_OK) /* a last look for a signal, which may have come during an fsync */
        rc = sv_cli_progress_add(NULL, 0);
    if (rc == SV_OK)
        rc = name_folder(folder, sv_draft_commit(draft, tensors, model->count, receipts, metadata));
    sv_draft_close(draft);
    json_decref(metadata);
    json_decref(receipts);
    return rc;
}

static int import(const struct sv_model *model, const char *folder)
{
    struct sv_saved *tensors = calloc(model->count + 1, sizeof *tensors);
    if (tensors == NULL)
        return sv_fail_memory();
    for (size_t i = 0; i < model->count; i++) {
        const struct sv_safetensor *entry = &model->tensors[i];
        tensors[i] = (struct sv_saved){
            .name = entry->name,
            .dtype = entry->dtype,
            .shape.axes = (uint64_t)entry->axes,
            .version = 1,
        };
        memcpy(tensors[i].shape.size, entry->shape, (size_t)entry->axes * sizeof *entry->shape);
    }
    int rc = save(model, tensors, folder);
    free(tensors);
    return rc;
}

int sv_cli_checkpoint_import(const struct sv_cli_checkpoint_args *args)
{
    struct sv_model model;
    int rc = sv_model_open(args->paths[0], &model);
    if (rc == SV_OK)
        rc = import(&model, args->paths[1]);
    sv_model_close(&model);
    return rc;
}
