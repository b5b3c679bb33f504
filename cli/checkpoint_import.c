/* `shardvan checkpoint import`: a checkpoint with a shard for each file of a Hugging Face model.
 * Every header is checked before anything is written, and one file is open at a time. */
#include <errno.h>
#include <libgen.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/checkpoint.h"
#include "ps/checkpoint/io.h"
#include "src/base/error.h"
#include "src/safetensors/format.h"

#define SINGLE_NAME "model.safetensors"
#define INDEX_NAME "model.safetensors.index.json"

struct model {
    json_t *paths;            /* the files, as keys, which need not be UTF-8 */
    json_t *homes;            /* from each tensor's name to the name of its file */
    json_t *metadata;         /* the first file that has a key gives its value */
    struct sv_buffer tensors; /* struct sv_saved, in the order of the files and their data */
    uint64_t bytes;
};

struct source {
    const char *path;
    const char *map;
    int fd;
};

static int survey_tensor(struct model *model, const struct sv_safetensor *entry, json_t *file_name)
{
    json_t *other = json_object_get(model->homes, entry->name);
    if (other != NULL)
        return sv_fail(SV_EINVAL, "tensor \"%.*s\" is in both %s and %s",
                       SV_SAFETENSORS_NAME(entry->name), json_string_value(other),
                       json_string_value(file_name));
    if (json_object_set(model->homes, entry->name, file_name) != 0)
        return sv_fail_memory();
    struct sv_saved tensor = {
        .name = json_object_iter_key(json_object_iter_at(model->homes, entry->name)),
        .dtype = entry->dtype,
        .shape.axes = (uint64_t)entry->axes,
        .version = 1,
    };
    memcpy(tensor.shape.size, entry->shape, tensor.shape.axes * sizeof *entry->shape);
    model->bytes += entry->bytes;
    return sv_buffer_append(&model->tensors, &tensor, sizeof tensor);
}

static int survey_file(struct model *model, const char *path, json_t *name)
{
    struct sv_safetensors file;
    int rc = sv_safetensors_open(path, &file);
    for (size_t i = 0; rc == SV_OK && i < file.count; i++)
        rc = survey_tensor(model, &file.tensors[i], name);
    if (rc == SV_OK && (json_object_set_nocheck(model->paths, path, name) != 0 ||
                        (file.metadata != NULL &&
                         json_object_update_missing(model->metadata, file.metadata) != 0)))
        rc = sv_fail_memory();
    sv_safetensors_close(&file);
    return rc;
}

static int survey_entry(struct model *model, const char *folder, const char *tensor, json_t *name)
{
    char path[PATH_MAX];
    if (!json_is_string(name))
        return sv_fail(SV_EINVAL, "its file is not a string");
    if (sv_file_check_name(json_string_value(name)) != SV_OK ||
        sv_path_join(folder, json_string_value(name), path) != SV_OK ||
        (json_object_get(model->paths, path) == NULL && survey_file(model, path, name) != SV_OK))
        return sv_error_status();
    if (!json_equal(json_object_get(model->homes, tensor), name))
        return sv_fail(SV_EINVAL, "%s lacks it", path);
    return SV_OK;
}

static int survey_index(struct model *model, const char *path)
{
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", path);
    const char *folder = dirname(copy), *tensor;
    json_error_t error;
    json_t *index = json_load_file(path, JSON_REJECT_DUPLICATES, &error), *name;
    json_t *map = json_object_get(index, "weight_map");
    int rc = SV_OK;
    if (index == NULL && error.line > 0)
        rc = sv_fail(SV_EINVAL, "it is not valid JSON at line %d: %s", error.line, error.text);
    else if (index == NULL)
        rc = sv_fail(SV_ESYSTEM, "%s", error.text);
    else if (json_object_size(map) == 0)
        rc = sv_fail(SV_EINVAL, "\"weight_map\" is missing, empty, or not an object");
    json_object_foreach(map, tensor, name) {
        if (rc == SV_OK && survey_entry(model, folder, tensor, name) != SV_OK)
            rc = sv_fail_within("tensor \"%.*s\"", SV_SAFETENSORS_NAME(tensor));
    }
    json_decref(index);
    return rc == SV_OK ? SV_OK : sv_fail_within("%s", path);
}

/* A link that leads nowhere counts, so that its error is the one reported. */
static bool holds(const char *folder, const char *name, char path[PATH_MAX])
{
    struct stat status;
    return sv_path_join(folder, name, path) == SV_OK && lstat(path, &status) == 0;
}

static int survey(struct model *model, const char *source)
{
    char path[PATH_MAX];
    struct stat status;
    if (stat(source, &status) != 0)
        return sv_fail_errno(errno, "cannot read %s", source);
    if (S_ISDIR(status.st_mode)) {
        if (holds(source, SINGLE_NAME, path) || holds(source, INDEX_NAME, path))
            source = path;
        else if (holds(source, "pytorch_model.bin", path) ||
                 holds(source, "pytorch_model.bin.index.json", path))
            return sv_fail(SV_EINVAL,
                           "%s has only PyTorch's .bin files; convert them to safetensors, as "
                           "save_pretrained does",
                           source);
        else
            return sv_fail(SV_EINVAL,
                           "%s has no " SINGLE_NAME " or " INDEX_NAME
                           "; name the model's file, or its index",
                           source);
    }
    const char *suffix = strrchr(source, '.');
    if (suffix != NULL && strcmp(suffix, ".json") == 0)
        return survey_index(model, source);
    return survey_file(model, source, json_null());
}

/* Reading the map itself would count the whole file as resident, and fault on a bad disk. */
static int copy_from_file(void *context, void *to, const void *from, uint64_t bytes)
{
    const struct source *source = context;
    int rc = sv_file_read(source->fd, (uint64_t)((const char *)from - source->map),
                          &(struct iovec){ to, bytes }, 1);
    return rc == SV_OK ? SV_OK : sv_fail_within("cannot read %s", source->path);
}

/* *next_p is the index of the file's first tensor, and then of the next file's. */
static int list_slices(const struct model *model, struct source *source, size_t *next_p,
                       struct sv_buffer *slices)
{
    const struct sv_saved *tensors = (void *)sv_buffer_data(&model->tensors);
    size_t count = sv_buffer_bytes(&model->tensors) / sizeof *tensors;
    struct sv_safetensors file;
    int rc = sv_safetensors_open(source->path, &file);
    source->map = file.map;
    for (size_t i = 0; rc == SV_OK && i < file.count; i++) {
        const struct sv_safetensor *entry = &file.tensors[i];
        const struct sv_saved *tensor = *next_p < count ? &tensors[(*next_p)++] : NULL;
        if (tensor == NULL || strcmp(tensor->name, entry->name) != 0 ||
            sv_saved_bytes(tensor, SV_PART_WEIGHTS) != entry->bytes) {
            rc = sv_fail(SV_EINVAL, "%s has changed during the import", source->path);
        } else if (entry->bytes > 0) {
            struct sv_slice whole = { tensor,
                                      SV_PART_WEIGHTS,
                                      { 0, sv_shape_elements(&tensor->shape) },
                                      (void *)entry->data };
            rc = sv_buffer_append(slices, &whole, sizeof whole);
        }
    }
    sv_safetensors_close(&file);
    return rc;
}

static int write_shards(const struct model *model, const char *folder, uint64_t generation,
                        json_t *receipts)
{
    size_t next = 0;
    const char *path;
    json_t *name;
    json_object_foreach(model->paths, path, name) {
        struct source source = { .path = path };
        struct sv_access access = { copy_from_file, sv_cli_progress_add, &source, NULL };
        struct sv_buffer slices = { 0 };
        json_t *receipt = NULL;
        uint64_t bytes;
        if (sv_file_open(path, &source.fd, &bytes) != SV_OK)
            return sv_fail_within("cannot read %s", path);
        int rc = list_slices(model, &source, &next, &slices);
        if (rc == SV_OK)
            rc = sv_shard_write(
                folder, generation, (int)json_array_size(receipts),
                (int)json_object_size(model->paths), (void *)sv_buffer_data(&slices),
                sv_buffer_bytes(&slices) / sizeof(struct sv_slice), &access, &receipt);
        close(source.fd);
        sv_buffer_free(&slices);
        if (rc != SV_OK)
            return rc;
        if (json_array_append_new(receipts, receipt) != 0)
            return sv_fail_memory();
    }
    return SV_OK;
}

static int name_folder(const char *folder, int status)
{
    return status == SV_OK ? SV_OK : sv_fail_within("cannot save to %s", folder);
}

static int commit(const struct model *model, struct sv_draft *draft, json_t *receipts)
{
    return sv_draft_commit(draft, (void *)sv_buffer_data(&model->tensors),
                           sv_buffer_bytes(&model->tensors) / sizeof(struct sv_saved), receipts,
                           model->metadata);
}

static int save(const struct model *model, const char *folder)
{
    struct sv_draft *draft = NULL;
    json_t *receipts = json_array();
    sv_cli_signals_defer();
    sv_cli_progress_begin("importing", model->bytes);
    int rc = name_folder(folder, sv_draft_open(folder, &draft));
    if (rc == SV_OK)
        rc = write_shards(model, folder, sv_draft_generation(draft), receipts);
    if (rc == SV_OK) /* a last look for a signal, which may have come during an fsync */
        rc = sv_cli_progress_add(NULL, 0);
    if (rc == SV_OK)
        rc = name_folder(folder, commit(model, draft, receipts));
    sv_draft_close(draft);
    json_decref(receipts);
    return rc;
}

int sv_cli_checkpoint_import(const struct sv_cli_checkpoint_args *args)
{
    struct model model = { .paths = json_object(),
                           .homes = json_object(),
                           .metadata = json_object() };
    int rc = survey(&model, args->paths[0]);
    if (rc == SV_OK)
        rc = save(&model, args->paths[1]);
    sv_buffer_free(&model.tensors);
    json_decref(model.metadata);
    json_decref(model.homes);
    json_decref(model.paths);
    return rc;
}
