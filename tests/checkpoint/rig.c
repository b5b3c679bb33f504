/* Saving and checking the sample checkpoint. */
#include "tests/checkpoint/rig.h"

#include <dirent.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_PART_BYTES = 256,
};

static char scratch[PATH_MAX];
static pid_t scratch_owner;

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_scratch(void)
{
    if (getpid() == scratch_owner)
        nftw(scratch, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

void enter_scratch(void)
{
    const char *parent = getenv("TMPDIR");
    snprintf(scratch, sizeof scratch, "%s/shardvan-XXXXXX", parent != NULL ? parent : "/tmp");
    ck_assert(mkdtemp(scratch) != NULL && chdir(scratch) == 0);
    scratch_owner = getpid();
    atexit(remove_scratch);
}

const struct sv_saved *sample_tensors(void)
{
    static struct sv_saved tensors[SAMPLE_TENSORS] = {
        { "sgd.weight", SV_FLOAT32, { 2, { 3, 5 } }, 21, 20, { 0 } },
        { "adamw.weight", SV_BFLOAT16, { 2, { 4, 3 } }, 8, 7, { 0 } },
        { "count", SV_INT64, { 0, { 0 } }, 2, 0, { 0 } },
        { "valueless", SV_FLOAT32, { 1, { 6 } }, 0, 0, { 0 } },
        { "../a/\"b\"\\ \t\x1b\u00e9\u5c42\U0001f600", SV_FLOAT32, { 1, { 5 } }, 1, 0, { 0 } },
        { "custom.bias", SV_FLOAT32, { 1, { 2 } }, 4, 3, { 0 } },
        { "empty", SV_FLOAT32, { 2, { 0, 4 } }, 1, 0, { 0 } },
    };
    struct sv_optimizer sgd = SV_SGD_INIT, adamw = SV_ADAMW_INIT, custom = SV_SGD_INIT;
    sgd.lr = 0.1;
    sgd.momentum = 0.9;
    sgd.nesterov = true;
    adamw.lr = 1.0 / 3000;
    custom.kind = SV_CUSTOM;
    custom.update = "lion";
    custom.states = 1;
    assert_ok(sv_rule_read(&sgd, &tensors[0].rule));
    assert_ok(sv_rule_read(&adamw, &tensors[1].rule));
    assert_ok(sv_rule_read(&custom, &tensors[5].rule));
    return tensors;
}

static void fill_part(int tensor, int part, char *data)
{
    const struct sv_saved *saved = &sample_tensors()[tensor];
    enum sv_dtype dtype = sv_part_dtype(saved->dtype, part);
    size_t unit = sv_dtype_size(dtype);
    for (uint64_t i = 0; i < sv_shape_elements(&saved->shape); i++) {
        int64_t whole = tensor + (int64_t)i;
        float real = (float)whole + (float)part / 1024;
        /* A bfloat16 is the upper half of a float. */
        memcpy(data + i * unit, dtype == SV_INT64 ? (char *)&whole : (char *)&real + 4 - unit,
               unit);
    }
}

int sample_write_shard(const char *folder, const struct sv_draft *draft, int index,
                       json_t *receipts)
{
    static char data[SAMPLE_TENSORS * SV_PART_COUNT][MAX_PART_BYTES];
    struct sv_slice slices[SV_COUNT_OF(data)];
    size_t count = 0;
    for (int i = 0; index < 2 && i < SAMPLE_TENSORS * SV_PART_COUNT; i++) {
        const struct sv_saved *tensor = &sample_tensors()[i / SV_PART_COUNT];
        int part = i % SV_PART_COUNT;
        uint64_t elements = sv_shape_elements(&tensor->shape), half = elements / 2;
        struct sv_range range = { index * half, index == 0 ? half : elements - half };
        if (sv_saved_part(tensor, part) == NULL || range.count == 0)
            continue;
        fill_part(i / SV_PART_COUNT, part, data[i]);
        size_t unit = sv_dtype_size(sv_part_dtype(tensor->dtype, part));
        slices[count++] = (struct sv_slice){ tensor, part, range, data[i] + range.first * unit };
    }
    json_t *receipt = NULL;
    int rc = sv_shard_write(folder, sv_draft_generation(draft), index, SAMPLE_SHARDS, slices, count,
                            NULL, &receipt);
    json_array_append_new(receipts, receipt);
    return rc;
}

uint64_t sample_save(const char *folder)
{
    struct sv_draft *draft;
    json_t *receipts = json_array(), *metadata = json_loads(SAMPLE_METADATA, 0, NULL);
    assert_ok(sv_draft_open(folder, &draft));
    uint64_t generation = sv_draft_generation(draft);
    for (int index = 0; index < SAMPLE_SHARDS; index++)
        assert_ok(sample_write_shard(folder, draft, index, receipts));
    assert_ok(sv_draft_commit(draft, sample_tensors(), SAMPLE_TENSORS, receipts, metadata));
    sv_draft_close(draft);
    json_decref(metadata);
    json_decref(receipts);
    return generation;
}

static void assert_tensor(struct sv_checkpoint *checkpoint, int index)
{
    const struct sv_saved *wanted = &sample_tensors()[index];
    const struct sv_saved *found = sv_checkpoint_find(checkpoint, wanted->name);
    ck_assert_ptr_nonnull(found);
    ck_assert(found->dtype == wanted->dtype && found->version == wanted->version &&
              found->steps == wanted->steps);
    ck_assert_mem_eq(&found->shape, &wanted->shape, sizeof found->shape);
    ck_assert_mem_eq(&found->rule, &wanted->rule, sizeof found->rule);
    for (int part = 0; part < SV_PART_COUNT; part++) {
        char expected[MAX_PART_BYTES] = { 0 }, read[MAX_PART_BYTES] = { 0 };
        struct sv_slice whole = { found, part, { 0, sv_shape_elements(&found->shape) }, read };
        if (sv_saved_bytes(wanted, part) == 0)
            continue;
        fill_part(index, part, expected);
        assert_ok(sv_checkpoint_read(checkpoint, &whole, 1, NULL));
        ck_assert_mem_eq(read, expected, sizeof read);
    }
}

void assert_sample(const char *folder, int other_files)
{
    struct sv_checkpoint *checkpoint;
    size_t tensors, shards;
    assert_ok(sv_checkpoint_open(folder, &checkpoint));
    sv_checkpoint_tensors(checkpoint, &tensors);
    sv_checkpoint_shards(checkpoint, &shards);
    ck_assert(tensors == SAMPLE_TENSORS && shards == SAMPLE_SHARDS);
    for (int index = 0; index < SAMPLE_TENSORS; index++)
        assert_tensor(checkpoint, index);
    for (size_t shard = 0; shard < shards; shard++)
        assert_ok(sv_checkpoint_verify(checkpoint, shard, NULL));
    json_t *metadata = json_loads(SAMPLE_METADATA, 0, NULL);
    ck_assert(json_equal(metadata, sv_checkpoint_metadata(checkpoint)));
    json_decref(metadata);
    sv_checkpoint_close(checkpoint);

    int files = -2; /* "." and ".." */
    DIR *entries = opendir(folder);
    ck_assert_ptr_nonnull(entries);
    while (readdir(entries) != NULL)
        files++;
    closedir(entries);
    ck_assert_int_eq(files, 1 + SAMPLE_SHARDS + other_files);
}

const char *shard_path(const char *folder, uint64_t generation, int index, int count)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/shard-%d-of-%d.%" PRIu64 ".safetensors", folder, index, count,
             generation);
    return path;
}

void write_text(const char *path, const char *text)
{
    FILE *file = fopen(path, "w");
    ck_assert(file != NULL && fputs(text, file) >= 0 && fclose(file) == 0);
}

void flip_byte(const char *path, long offset)
{
    FILE *file = fopen(path, "r+");
    ck_assert(file != NULL && fseek(file, offset, offset < 0 ? SEEK_END : SEEK_SET) == 0);
    int byte = fgetc(file);
    ck_assert(fseek(file, -1, SEEK_CUR) == 0 && fputc(byte ^ 1, file) != EOF && fclose(file) == 0);
}
