/* Reading and writing safetensors files, good and bad. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/dtype.h"
#include "src/safetensors/safetensors.h"
#include "tests/support/suite.h"

#define PATH "model.safetensors"
#define LINK "link.safetensors"
#define ENTRY(name, dtype, shape, offsets)                                                         \
    "\"" name "\":{\"dtype\":\"" dtype "\",\"shape\":[" shape "],\"data_offsets\":[" offsets "]}"

static char folder[] = "/tmp/shardvan-safetensors-XXXXXX";
static const char payload[] = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+/";
static struct sv_safetensors file;

static void folder_leave(void)
{
    sv_safetensors_close(&file);
    unlink(PATH);
    unlink(LINK);
    rmdir(folder);
}

static void folder_enter(void)
{
    ck_assert_ptr_nonnull(mkdtemp(folder));
    ck_assert_int_eq(chdir(folder), 0);
    atexit(folder_leave);
}

static int count_files(void)
{
    DIR *listing = opendir(".");
    ck_assert_ptr_nonnull(listing);
    int count = -2; /* . and .. */
    while (readdir(listing) != NULL)
        count++;
    closedir(listing);
    return count;
}

static void put_bytes(const char *mode, const void *data, size_t bytes)
{
    FILE *stream = fopen(PATH, mode);
    ck_assert_ptr_nonnull(stream);
    ck_assert_uint_eq(fwrite(data, 1, bytes, stream), bytes);
    fclose(stream);
}

static void put_model(const char *header, size_t data_bytes)
{
    uint64_t length = strlen(header);
    put_bytes("w", &length, sizeof length);
    put_bytes("a", header, length);
    put_bytes("a", payload, data_bytes);
}

static struct sv_safetensor bytes_tensor(const char *name, const void *data, uint64_t bytes)
{
    return (struct sv_safetensor){ name, SV_UINT8, 1, { bytes }, data, bytes };
}

START_TEST(unusual_but_valid_files_are_read)
{
    folder_enter();
    /* clang-format off */
    put_model("{" ENTRY("scalar", "F64", "", "3,11") ","
                  ENTRY("empty", "BF16", "4,0", "3,3") ","
                  ENTRY("\\u6743\\ud83d\\ude00 %s", "BOOL", "1,3", "0,3") ","
                  ENTRY("", "I16", "1", "11,13") ","
                  "\"__metadata__\":{\"format\":\"pt\"}}  \n", 13);
    /* clang-format on */
    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert_uint_eq(file.count, 4);
    ck_assert_str_eq(file.tensors[0].name, "权😀 %s");
    ck_assert_uint_eq(file.tensors[0].shape[1], 3);
    ck_assert_str_eq(file.tensors[1].name, "empty");
    ck_assert_uint_eq(file.tensors[1].bytes, 0);
    ck_assert_int_eq(file.tensors[2].axes, 0);
    ck_assert_int_eq(file.tensors[2].dtype, SV_FLOAT64);
    ck_assert_mem_eq(file.tensors[2].data, "3456789a", 8);
    ck_assert_str_eq(file.tensors[3].name, "");
    ck_assert_str_eq(json_string_value(json_object_get(file.metadata, "format")), "pt");
    sv_safetensors_close(&file);

    put_model("{\"__metadata__\":null}", 0);
    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert_uint_eq(file.count, 0);
    ck_assert_ptr_null(file.metadata);
}
END_TEST

START_TEST(a_lying_header_is_refused_with_tensor_and_cause)
{
#define LONG "model.layers.0.self_attn.q_proj.weight"
    static const struct {
        const char *header;
        size_t data_bytes;
        const char *words;
    } cases[] = {
        { "{" ENTRY("w", "F32", "4", "0,16") "}", 15, "\"w\": data_offsets end at 16" },
        { "{" ENTRY("w", "F32", "4", "0,16") "}", 18, "last 2 bytes" },
        { "{" ENTRY("w", "F32", "2,3", "0,16") "}", 16, "\"w\": shape [2, 3] of F32 needs 24" },
        { "{" ENTRY("w", "F32", "1", "4,8") "}", 8, "\"w\": its data_offsets leave a hole of 4" },
        { "{" ENTRY("a", "U8", "4", "0,4") "," ENTRY("b", "U8", "4", "3,7") "}", 7,
          "\"b\": its data_offsets overlap those of \"a\"" },
        { "{" ENTRY("w", "F32", "1", "4,0") "}", 4, "\"w\": data_offsets is not a start" },
        { "{" ENTRY("w", "F32", "1", "4") "}", 4, "\"w\": data_offsets is not a start" },
        { "{" ENTRY("w", "F32", "1", "0,4,8") "}", 4, "\"w\": data_offsets has 3" },
        { "{" ENTRY("w", "F32", "1", "-4,0") "}", 4, "\"w\": data_offsets[0] is negative" },
        { "{" ENTRY("w", "F32", "1,1.0", "0,4") "}", 4, "\"w\": shape[1]" },
        { "{" ENTRY("w", "F32", "4611686018427387905", "0,4") "}", 4, "overflows" },
        { "{" ENTRY("w", "U8", "4294967296,4294967296", "0,0") "}", 0, "overflows" },
        { "{" ENTRY(LONG, "U8", "1", "0,18446744073709551616") "}", 1, LONG },
        { "{" ENTRY("w", "U8", "1,1,1,1,1,1,1,1,1", "0,1") "}", 1, "over the limit of 8" },
        { "{" ENTRY("w", "F6_E2M3", "4", "0,3") "}", 3, "\"w\": dtype \"F6_E2M3\" is not supp" },
        { "{" ENTRY("w", "F4", "2,3", "0,3") "}", 3, "its last axis must be even" },
        { "{" ENTRY("w", "F4", "4", "0,4") "}", 4, "shape [4] of F4 needs 2 bytes" },
        { "{" ENTRY("w", "U8\\u0000", "1", "0,1") "}", 1, "\"w\": dtype" },
        { "{" ENTRY("w", "U8", "1", "0,1") "," ENTRY("w", "U8", "1", "1,2") "}", 2, "duplicate" },
        { "{" ENTRY(LONG, "U8", "1", "0,1") "," ENTRY(LONG, "U8", "1", "0,1") "}", 1, LONG },
        { "{" ENTRY("\xff", "U8", "1", "0,1") "}", 1, "unable to decode" },
        { "{\"w\":{\"dtype\":\"U8\"}}", 0, "\"w\": shape is missing" },
        { "{\"w\":3}", 0, "\"w\": dtype is missing" },
        { "{\"__metadata__\":{\"step\":3}}", 0, "\"step\" is not a string" },
        { "{\"__metadata__\":[]}", 0, "not a JSON object" },
        { "[]", 0, "not a JSON object" },
        { "{} x", 0, "invalid at byte 4" },
        { "", 4, "invalid at byte 0" },
    };
    folder_enter();
    for (size_t i = 0; i < SV_COUNT_OF(cases); i++) {
        put_model(cases[i].header, cases[i].data_bytes);
        assert_fails(sv_safetensors_open(PATH, &file), SV_EINVAL, cases[i].words);
        assert_error_says(PATH);
    }
}
END_TEST

START_TEST(a_file_cut_anywhere_is_called_truncated)
{
    const char *header = "{" ENTRY("a", "U8", "4", "0,4") "," ENTRY("b", "U8", "4", "4,8") "}";
    folder_enter();
    put_model(header, 8);
    for (off_t bytes = 8 + (off_t)strlen(header) + 7; bytes > 0; bytes--) {
        ck_assert_int_eq(truncate(PATH, bytes), 0);
        assert_fails(sv_safetensors_open(PATH, &file), SV_EINVAL, "truncated");
    }
}
END_TEST

START_TEST(other_kinds_of_file_are_named)
{
    static const char *const cases[][2] = {
        { "", "empty" },
        { "version https://git-lfs.github.com/spec/v1\nsize 548105171\n", "git lfs pull" },
        { "PK\x03\x04\x14\x08\x08\x08 archive/data.pkl", "torch.save" },
        { "{\n  \"weight_map\": {}\n}\n", "index" },
        { "\xff\xff\xff\xff\xff\xff\xff\xff{}", "over the limit" },
    };
    folder_enter();
    assert_fails(sv_safetensors_open(PATH, &file), SV_ESYSTEM, "No such file");
    assert_fails(sv_safetensors_open(".", &file), SV_EINVAL, "folder");
    ck_assert_int_eq(mkfifo(LINK, 0600), 0);
    assert_fails(sv_safetensors_open(LINK, &file), SV_EINVAL, "pipe");
    assert_fails(sv_safetensors_write(LINK, NULL, 0, NULL), SV_EINVAL, "pipe");
    for (size_t i = 0; i < SV_COUNT_OF(cases); i++) {
        put_bytes("w", cases[i][0], strlen(cases[i][0]));
        assert_fails(sv_safetensors_open(PATH, &file), SV_EINVAL, cases[i][1]);
    }
}
END_TEST

START_TEST(every_dtype_comes_back_aligned_with_its_metadata)
{
    folder_enter();
    struct sv_safetensor tensors[SV_DTYPE_COUNT];
    for (int i = 0; i < SV_DTYPE_COUNT; i++)
        tensors[i] = (struct sv_safetensor){ sv_dtype_name(i), i,           2,
                                             { 3, 1 },         payload + i, 3 * sv_dtype_size(i) };
    json_t *metadata = json_pack("{s:s}", "note", "é \"quoted\"\n");
    assert_ok(sv_safetensors_write(PATH, tensors, SV_DTYPE_COUNT, metadata));
    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert(json_equal(file.metadata, metadata));
    ck_assert_uint_eq(file.count, SV_DTYPE_COUNT);
    for (size_t i = 0; i < file.count; i++) {
        const struct sv_safetensor *got = &file.tensors[i], *sent = &tensors[got->dtype];
        ck_assert_str_eq(got->name, sent->name);
        ck_assert_mem_eq(got->shape, sent->shape, sizeof sent->shape);
        ck_assert_mem_eq(got->data, sent->data, sent->bytes);
        ck_assert_uint_eq((uintptr_t)got->data % sv_dtype_size(got->dtype), 0);
    }
    json_decref(metadata);
}
END_TEST

START_TEST(a_hundred_thousand_tensors_come_back_in_order)
{
    enum {
        COUNT = 100000,
    };
    static struct sv_safetensor tensors[COUNT];
    static char names[COUNT][16];
    folder_enter();
    for (int i = 0; i < COUNT; i++)
        tensors[i] = bytes_tensor(names[i], names[i], (uint64_t)sprintf(names[i], "t%d", i));
    assert_ok(sv_safetensors_write(PATH, tensors, COUNT, NULL));
    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert_uint_eq(file.count, COUNT);
    int right = 0;
    for (int i = 0; i < COUNT; i++)
        right += strcmp(file.tensors[i].name, names[i]) == 0 &&
                 memcmp(file.tensors[i].data, names[i], strlen(names[i])) == 0;
    ck_assert_int_eq(right, COUNT);
}
END_TEST

START_TEST(a_failed_write_keeps_the_old_file_and_leaves_no_other)
{
    static char large[2 * SV_MIB];
    folder_enter();
    struct sv_safetensor tensors[] = { bytes_tensor("old", payload, 4),
                                       bytes_tensor("old", large, sizeof large) };
    assert_ok(sv_safetensors_write(PATH, tensors, 1, NULL));

    assert_fails(sv_safetensors_write(PATH, tensors, 2, NULL), SV_EINVAL, "already taken");
    tensors[1].name = "\xff";
    assert_fails(sv_safetensors_write(PATH, tensors, 2, NULL), SV_EINVAL, "not UTF-8");
    tensors[1].name = "new";
    signal(SIGXFSZ, SIG_IGN);
    ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ SV_MIB, SV_MIB }), 0);
    assert_fails(sv_safetensors_write(PATH, tensors, 2, NULL), SV_ESYSTEM, "File too large");
    assert_fails(sv_safetensors_write("none/" PATH, tensors, 1, NULL), SV_ESYSTEM, "none/" PATH);
    assert_fails(sv_safetensors_write(".", tensors, 1, NULL), SV_ESYSTEM, "Is a directory");
    tensors[0].bytes = 3;
    assert_fails(sv_safetensors_write(PATH, tensors, 1, NULL), SV_EINVAL, "needs 4 bytes");

    ck_assert_int_eq(count_files(), 1);
    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert_uint_eq(file.count, 1);
    ck_assert_mem_eq(file.tensors[0].data, payload, 4);
}
END_TEST

START_TEST(an_open_file_can_be_replaced_through_a_link_and_keeps_its_mode)
{
    folder_enter();
    put_model("{" ENTRY("w", "U8", "4", "0,4") "}", 4);
    ck_assert_int_eq(chmod(PATH, 0640), 0);
    ck_assert_int_eq(symlink(PATH, LINK), 0);
    struct sv_safetensors old;
    assert_ok(sv_safetensors_open(PATH, &old));
    old.tensors[0].name = "renamed";
    assert_ok(sv_safetensors_write(LINK, old.tensors, 1, NULL));
    ck_assert_mem_eq(old.tensors[0].data, payload, 4);
    sv_safetensors_close(&old);

    assert_ok(sv_safetensors_open(PATH, &file));
    ck_assert_str_eq(file.tensors[0].name, "renamed");
    struct stat status;
    ck_assert_int_eq(stat(PATH, &status), 0);
    ck_assert_uint_eq(status.st_mode & ACCESSPERMS, 0640);
}
END_TEST

int main(void)
{
    return SUITE_RUN("safetensors", unusual_but_valid_files_are_read,
                     a_lying_header_is_refused_with_tensor_and_cause,
                     a_file_cut_anywhere_is_called_truncated, other_kinds_of_file_are_named,
                     every_dtype_comes_back_aligned_with_its_metadata,
                     a_hundred_thousand_tensors_come_back_in_order,
                     a_failed_write_keeps_the_old_file_and_leaves_no_other,
                     an_open_file_can_be_replaced_through_a_link_and_keeps_its_mode);
}
