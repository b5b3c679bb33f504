/* A checkpoint's manifest, which is the input, and reading the sample's shards by it. */
#include <limits.h>
#include <stdio.h>

#include "ps/checkpoint/checkpoint.h"
#include "tests/fuzz/fuzz.h"

#define MOST_BYTES SV_MIB

/* No mutation would get past the manifest's own checksum, so here that is always zero. */
uint64_t __wrap_sv_sum_member(const char *name, uint64_t value);
uint64_t __wrap_sv_sum_member(const char *name, uint64_t value)
{
    (void)name, (void)value;
    return 0;
}

static bool read_part(struct sv_checkpoint *checkpoint, const struct sv_saved *tensor, int part)
{
    uint64_t bytes = sv_saved_bytes(tensor, part);
    if (bytes == 0 || bytes > MOST_BYTES)
        return true;
    struct sv_slice slice = {
        tensor, part, { 0, sv_shape_elements(&tensor->shape) }, malloc(bytes)
    };
    int status = sv_checkpoint_read(checkpoint, &slice, 1, NULL);
    free(slice.data);
    return status == SV_OK;
}

bool fuzz_one(const uint8_t *data, size_t bytes)
{
    fuzz_write_file(fuzz_path(SV_MANIFEST_NAME), data, bytes);
    struct sv_checkpoint *checkpoint;
    if (sv_checkpoint_open(fuzz_folder, &checkpoint) != SV_OK)
        return false;
    bool whole = true;
    size_t count;
    const struct sv_shard *shards = sv_checkpoint_shards(checkpoint, &count);
    for (size_t i = 0; i < count; i++) {
        fuzz_assert(strchr(shards[i].name, '/') == NULL);
        whole &= sv_checkpoint_verify(checkpoint, i, NULL) == SV_OK;
    }
    const struct sv_saved *tensors = sv_checkpoint_tensors(checkpoint, &count);
    for (size_t i = 0; i < count; i++)
        for (int part = 0; part < SV_PART_COUNT; part++)
            whole &= read_part(checkpoint, &tensors[i], part);
    sv_checkpoint_close(checkpoint);
    return whole;
}

static void read_sample(const char *name, struct sv_buffer *contents)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", fuzz_checkpoint, name);
    fuzz_read_file(path, contents);
}

void fuzz_write_seeds(void)
{
    struct sv_buffer input = { 0 };
    read_sample(SV_MANIFEST_NAME, &input);
    json_t *manifest = json_loadb(sv_buffer_data(&input), sv_buffer_bytes(&input), 0, NULL), *file;
    size_t index;
    json_array_foreach(json_object_get(manifest, "files"), index, file) {
        const char *name = json_string_value(json_object_get(file, "name"));
        struct sv_buffer shard = { 0 };
        read_sample(name, &shard);
        fuzz_write_file(fuzz_path(name), sv_buffer_data(&shard), sv_buffer_bytes(&shard));
        sv_buffer_free(&shard);
    }
    const char *sum = json_string_value(json_object_get(manifest, "xxh3"));
    char *digits = memmem(sv_buffer_data(&input), sv_buffer_bytes(&input), sum, strlen(sum));
    for (size_t i = 0; i < strlen(sum); i++)
        digits[i] = '0';
    json_decref(manifest);
    fuzz_seed("sample", FUZZ_TAKEN, &input);
}
