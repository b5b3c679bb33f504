/* What is saved is read back, however either side slices it. */
#include <shardvan/checkpoint.h>
#include <stdlib.h>

#include "src/safetensors/safetensors.h"
#include "tests/checkpoint/rig.h"

enum {
    TENSORS = 5,
    MAX_SHARDS = 5,
    SEGMENT_BYTES = 256 << 10,
};

struct model {
    struct sv_saved tensors[TENSORS];
    char *data[TENSORS][SV_PART_COUNT];
};

/* Stands for a GPU, whose addresses fault when the host touches them. */
#define FAR (UINT64_C(1) << 62)

static int copy_from_far(void *context, void *to, const void *from, uint64_t bytes)
{
    (void)context;
    memcpy(to, (const void *)((uintptr_t)from - FAR), bytes);
    return SV_OK;
}

static int copy_to_far(void *context, void *to, const void *from, uint64_t bytes)
{
    (void)context;
    memcpy((void *)((uintptr_t)to - FAR), from, bytes);
    return SV_OK;
}

static int count_bytes(void *context, uint64_t bytes)
{
    *(uint64_t *)context += bytes;
    return SV_OK;
}

static void model_invent(struct model *model, uint64_t *seed)
{
    static const char *const names[TENSORS] = { "a", "__metadata__", "0/a", "", "e" };
    static const enum sv_dtype dtypes[] = { SV_FLOAT32, SV_BFLOAT16, SV_INT64, SV_UINT8 };
    static const uint64_t limits[TENSORS] = { 700000, 140000, 3000, 70000, 3 };
    for (int i = 0; i < TENSORS; i++) {
        struct sv_saved *tensor = &model->tensors[i];
        *tensor = (struct sv_saved){ .name = names[i], .version = 1 };
        tensor->dtype = dtypes[random_next(seed) % SV_COUNT_OF(dtypes)];
        tensor->shape = (struct sv_shape){ 1, { random_next(seed) % limits[i] } };
        if (i > 0 && (tensor->dtype == SV_FLOAT32 || tensor->dtype == SV_BFLOAT16))
            tensor->rule = sample_tensors()[random_next(seed) % 3].rule;
    }
}

/* With random bytes, or zeros if there is no seed. */
static void model_fill(struct model *model, uint64_t *seed)
{
    for (int i = 0; i < TENSORS; i++) {
        for (int part = 0; part < SV_PART_COUNT; part++) {
            size_t words = sv_saved_bytes(&model->tensors[i], part) / sizeof(uint64_t) + 1;
            uint64_t *data = calloc(words, sizeof *data);
            for (size_t word = 0; seed != NULL && word < words; word++)
                data[word] = random_next(seed);
            model->data[i][part] = (char *)data;
        }
    }
}

/* Deal all elements to `hands` lists of slices: tiny ones, whole segments, or any. */
static uint64_t model_deal(const struct model *model, uint64_t *seed, bool far, int hands,
                           struct sv_buffer *slices)
{
    uint64_t total = 0;
    for (int i = 0; i < TENSORS * SV_PART_COUNT; i++) {
        const struct sv_saved *tensor = &model->tensors[i / SV_PART_COUNT];
        int part = i % SV_PART_COUNT;
        uint64_t unit = sv_dtype_size(sv_part_dtype(tensor->dtype, part));
        uint64_t elements = sv_saved_bytes(tensor, part) / unit;
        for (uint64_t first = 0; first < elements;) {
            uint64_t counts[] = { 1, SEGMENT_BYTES / unit, 1 + random_next(seed) % elements };
            uint64_t count = elements < 3000 ? 1 + first % 2 : counts[random_next(seed) % 3];
            uintptr_t data = (uintptr_t)model->data[i / SV_PART_COUNT][part] + first * unit;
            struct sv_slice slice = { tensor,
                                      part,
                                      { first, sv_min(count, elements - first) },
                                      (void *)(data + (far ? FAR : 0)) };
            if (sv_buffer_append(&slices[random_next(seed) % hands], &slice, sizeof slice) != SV_OK)
                ck_abort();
            first += slice.range.count;
        }
        total += elements * unit;
    }
    return total;
}

static void model_save(const struct model *model, uint64_t *seed, bool far)
{
    struct sv_buffer slices[MAX_SHARDS] = { 0 };
    int shards = 1 + (int)(random_next(seed) % MAX_SHARDS);
    uint64_t reported = 0, total = model_deal(model, seed, far, shards, slices);
    struct sv_access access = { far ? copy_from_far : NULL, count_bytes, &reported, NULL };
    struct sv_draft *draft;
    json_t *receipts = json_array(), *receipt;
    assert_ok(sv_draft_open("saved", &draft));
    for (int i = 0; i < shards; i++) {
        assert_ok(sv_shard_write(
            "saved", sv_draft_generation(draft), i, shards, (void *)sv_buffer_data(&slices[i]),
            sv_buffer_bytes(&slices[i]) / sizeof(struct sv_slice), &access, &receipt));
        json_array_append_new(receipts, receipt);
        sv_buffer_free(&slices[i]);
    }
    assert_ok(sv_draft_commit(draft, model->tensors, TENSORS, receipts, NULL));
    sv_draft_close(draft);
    json_decref(receipts);
    ck_assert_uint_eq(reported, total);
}

static void model_load(struct model *model, uint64_t *seed, bool far)
{
    struct sv_buffer slices[MAX_SHARDS] = { 0 };
    int readers = 1 + (int)(random_next(seed) % MAX_SHARDS);
    uint64_t reported = 0, total = model_deal(model, seed, far, readers, slices);
    struct sv_access access = { far ? copy_to_far : NULL, count_bytes, &reported, NULL };
    struct sv_checkpoint *checkpoint;
    assert_ok(sv_checkpoint_open("saved", &checkpoint));
    for (int i = 0; i < readers; i++) {
        assert_ok(sv_checkpoint_read(checkpoint, (void *)sv_buffer_data(&slices[i]),
                                     sv_buffer_bytes(&slices[i]) / sizeof(struct sv_slice),
                                     &access));
        sv_buffer_free(&slices[i]);
    }
    sv_checkpoint_close(checkpoint);
    ck_assert_uint_eq(reported, total);
}

START_TEST(random_slicings_read_back_under_others)
{
    enter_scratch();
    for (uint64_t trial = 0; trial < 8; trial++) {
        uint64_t seed = trial + 1;
        struct model saved, loaded;
        model_invent(&saved, &seed);
        model_fill(&saved, &seed);
        loaded = saved;
        model_fill(&loaded, NULL);
        model_save(&saved, &seed, trial & 1);
        model_load(&loaded, &seed, trial & 2);
        for (int i = 0; i < TENSORS; i++) {
            for (int part = 0; part < SV_PART_COUNT; part++) {
                ck_assert_msg(memcmp(saved.data[i][part], loaded.data[i][part],
                                     sv_saved_bytes(&saved.tensors[i], part)) == 0,
                              "trial %d, tensor %d, part %d", (int)trial, i, part);
                free(saved.data[i][part]);
                free(loaded.data[i][part]);
            }
        }
    }
}
END_TEST

START_TEST(a_read_touches_only_the_segments_of_its_slices)
{
    static char data[3 * SEGMENT_BYTES];
    struct sv_saved tensor = { "bytes", SV_UINT8, { 1, { sizeof data } }, 1, 0, { 0 } };
    struct sv_slice slice = { &tensor, SV_PART_WEIGHTS, { 0, sizeof data }, data };
    struct sv_draft *draft;
    struct sv_checkpoint *checkpoint;
    json_t *receipt;
    enter_scratch();
    assert_ok(sv_draft_open(".", &draft));
    assert_ok(sv_shard_write(".", sv_draft_generation(draft), 0, 1, &slice, 1, NULL, &receipt));
    json_t *receipts = json_pack("[o]", receipt);
    assert_ok(sv_draft_commit(draft, &tensor, 1, receipts, NULL));
    flip_byte(shard_path(".", sv_draft_generation(draft), 0, 1), -1);
    flip_byte(shard_path(".", sv_draft_generation(draft), 0, 1), -(long)sizeof data);

    assert_ok(sv_checkpoint_open(".", &checkpoint));
    slice.range = (struct sv_range){ SEGMENT_BYTES, SEGMENT_BYTES };
    assert_ok(sv_checkpoint_read(checkpoint, &slice, 1, NULL));
    slice.range.count++;
    assert_fails(sv_checkpoint_read(checkpoint, &slice, 1, NULL), SV_EINVAL, "altered");
    slice.range.count = sizeof data;
    assert_fails(sv_checkpoint_read(checkpoint, &slice, 1, NULL), SV_EINVAL, "has no slice");
    sv_checkpoint_close(checkpoint);
    sv_draft_close(draft);
    json_decref(receipts);
}
END_TEST

START_TEST(a_shard_is_a_safetensors_file)
{
    struct sv_safetensors file;
    enter_scratch();
    assert_ok(sv_safetensors_open(shard_path(".", sample_save("."), 1, SAMPLE_SHARDS), &file));
    ck_assert_str_eq(file.tensors[0].name, "weights/0/count");
    ck_assert_str_eq(file.tensors[2].name, "momentum_buffer/7/sgd.weight");
    ck_assert(file.tensors[2].axes == 1 && file.tensors[2].shape[0] == 8);
    sv_safetensors_close(&file);
}
END_TEST

START_TEST(format_1_still_opens)
{
    const char *fixture = getenv("FIXTURE");
    char *text;
    ck_assert_msg(fixture != NULL, "set FIXTURE to tests/checkpoint/format-1");
    assert_sample(fixture, 0);
    assert_ok(sv_checkpoint_describe(fixture, &text));
    json_t *description = json_loads(text, 0, NULL);
    ck_assert_uint_eq(json_array_size(json_object_get(description, "tensors")), SAMPLE_TENSORS);
    json_decref(description);
    free(text);
}
END_TEST

int main(void)
{
    return SUITE_RUN("checkpoint slices", random_slicings_read_back_under_others,
                     a_read_touches_only_the_segments_of_its_slices, a_shard_is_a_safetensors_file,
                     format_1_still_opens);
}
