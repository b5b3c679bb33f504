/* A damaged checkpoint gives an error that names the file and the tensor. */
#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/checkpoint/rig.h"

static void assert_shard_fails(int status, const char *path, const char *tensor, const char *words)
{
    struct sv_checkpoint *checkpoint;
    assert_ok(sv_checkpoint_open(".", &checkpoint));
    const struct sv_saved *saved = sv_checkpoint_find(checkpoint, tensor);
    char data[256];
    struct sv_slice whole = { saved, 0, { 0, sv_shape_elements(&saved->shape) }, data };
    assert_fails(sv_checkpoint_read(checkpoint, &whole, 1, NULL), status, words);
    assert_error_says(path);
    assert_error_says(tensor);
    assert_fails(sv_checkpoint_verify(checkpoint, 0, NULL), status, words);
    assert_error_says(path);
    assert_ok(sv_checkpoint_verify(checkpoint, 1, NULL));
    sv_checkpoint_close(checkpoint);
}

START_TEST(a_damaged_shard_is_named)
{
    struct stat status;
    enter_scratch();
    const char *path = shard_path(".", sample_save("."), 0, SAMPLE_SHARDS);
    ck_assert_int_eq(stat(path, &status), 0);

    flip_byte(path, -1); /* the narrowest elements come last */
    assert_shard_fails(SV_EINVAL, path, "adamw.weight", "do not match their checksum");
    flip_byte(path, -1);
    for (long offset = 0; offset < 21; offset += 7) { /* in the length, and in the text */
        flip_byte(path, offset);
        assert_shard_fails(SV_EINVAL, path, "sgd.weight", "its header does not match");
        flip_byte(path, offset);
    }
    ck_assert_int_eq(truncate(path, status.st_size + 1), 0);
    assert_shard_fails(SV_EINVAL, path, "sgd.weight", "has been altered");
    ck_assert_int_eq(truncate(path, status.st_size - 1), 0);
    assert_shard_fails(SV_EINVAL, path, "adamw.weight", "is truncated");
    ck_assert_int_eq(unlink(path), 0);
    assert_shard_fails(SV_ESYSTEM, path, "sgd.weight", "No such file");
    ck_assert_int_eq(mkfifo(path, 0600), 0);
    assert_shard_fails(SV_EINVAL, path, "sgd.weight", "not a regular file");
}
END_TEST

static const char *read_manifest(void)
{
    static char text[16384];
    FILE *file = fopen("manifest.json", "r");
    ck_assert_ptr_nonnull(file);
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    return text;
}

#define SGD "tensor \"sgd.weight\": "

START_TEST(a_wrong_manifest_says_what_is_wrong)
{
    static const struct {
        const char *old, *new, *words;
    } edits[] = {
        { "{", "", "not valid JSON at byte 0" },
        { "\"steps\":20", "\"steps\":twenty", "not valid JSON" },
        { "\"steps\":20", "\"steps\":18446744073709551616", "too big integer" },
        { "\"}\n", "\"} {}", "the end of the file expected" },
        { "\"version\":1,", "\"version\":1,\"version\":1,", "new member expected" },
        { "shardvan-checkpoint", "web-app", "another program's" },
        { "\"version\":1,", "\"version\":2,", "version 2, and shardvan" },
        { "\"version\":1,", "\"version\":\"1\",", "\"version\" is missing, or is not" },
        { "262144", "0", "\"segment_bytes\" is not 262144" },
        { "\"metadata\":", "\"metadata\":3,\"x\":", "\"metadata\" is missing, or is not" },
        { "\"tensors\":", "\"tensors\":{},\"x\":", "\"tensors\" is missing, or is not" },
        { "\"tensors\":[", "\"tensors\":[7,", "a tensor: \"name\" is missing" },
        { "shard-0", "../shard-0", SGD "weights: the file \"../shard-0" },
        { "shard-0", "/shard-0", "is outside the folder" },
        { "shard-2", "a/shard-2", "is outside the folder" },
        { "\"name\":\"shard-2", "\"name\":\"..\",\"x\":\"", "is outside the folder" },
        { "shard-2", "shard\\u0000", "without NUL" },
        { "shard-2", "shard-1", "listed twice" },
        { "adamw.weight", "sgd.weight", SGD "it is listed twice" },
        { "float32", "float33", SGD "\"float33\" is not a dtype" },
        { "[3,5]", "[3,-5]", SGD "shape[1] is negative" },
        { "[3,5]", "[4294967296,4294967296]", SGD "its shape is too large" },
        { "[3,5]", "[4,5]", SGD "weights: no file holds elements 15 to 19" },
        { "\"sgd\"", "\"lamb\"", SGD "optimizer: \"lamb\" is not a known kind" },
        { "\"lr\":", "\"lr\":-", SGD "optimizer: lr is -0.1" },
        { "\"lr\":", "\"rate\":", SGD "optimizer: \"lr\" is missing" },
        { "momentum_buffer", "velocity", SGD "the part \"momentum_buffer\" is missing" },
        { "\"file\":0", "\"file\":3", SGD "weights: a piece is in file 3" },
        { "\"offset\":", "\"offset\":9223372036854775807,\"x\":", SGD "weights: a piece ends" },
        { "\"first\":7", "\"first\":6", SGD "weights: element 6 is in two pieces" },
        { "\"count\":7", "\"count\":6", SGD "weights: no file holds elements 6 to 6" },
        { "\"count\":7", "\"count\":4611686018427387911", "not within its 15" },
        { "\"count\":7,\"xxh3\":\"", "\"count\":7,\"xxh3\":\"0", SGD "weights: \"xxh3\" is not" },
        { "[3,5]", "[5,3]", "its own checksum" },
        { "\"steps\":20", "\"steps\":21", "its own checksum" },
        { "\"version\":21", "\"version\":0", "its own checksum" },
        { "\"version\":21,\"steps\":20", "\"version\":20,\"steps\":21", "its own checksum" },
        { "\"epoch\":3", "\"epoch\":4", "its own checksum" },
    };
    enter_scratch();
    sample_save(".");
    const char *sound = read_manifest();
    for (size_t i = 0; i < SV_COUNT_OF(edits); i++) {
        struct sv_checkpoint *checkpoint;
        char text[16384];
        const char *place = strstr(sound, edits[i].old);
        ck_assert_msg(place != NULL, "%s", edits[i].old);
        snprintf(text, sizeof text, "%.*s%s%s", (int)(place - sound), sound, edits[i].new,
                 place + strlen(edits[i].old));
        unlink("manifest.json"); /* truncating would make ext4 write it back */
        write_text("manifest.json", text);
        assert_fails(sv_checkpoint_open(".", &checkpoint), SV_EINVAL, edits[i].words);
        assert_error_says("./manifest.json");
    }
}
END_TEST

START_TEST(a_truncated_manifest_never_opens)
{
    struct sv_checkpoint *checkpoint;
    enter_scratch();
    sample_save(".");
    for (long bytes = (long)strlen(read_manifest()) - 2; bytes >= 0; bytes -= 13) {
        ck_assert_int_eq(truncate("manifest.json", bytes), 0);
        assert_fails(sv_checkpoint_open(".", &checkpoint), SV_EINVAL, "it is truncated");
    }
}
END_TEST

START_TEST(a_newer_format_is_named_whatever_its_tensors_look_like)
{
    struct sv_checkpoint *checkpoint;
    enter_scratch();
    write_text("manifest.json",
               "{\"tensors\": [[1]], \"version\": 2, \"format\": \"shardvan-checkpoint\"}");
    assert_fails(sv_checkpoint_open(".", &checkpoint), SV_EINVAL, "use a newer release");
}
END_TEST

START_TEST(a_manifest_may_be_printed_again_and_a_shard_may_be_a_link)
{
    enter_scratch();
    const char *path = shard_path("saved", sample_save("saved"), 0, SAMPLE_SHARDS);
    ck_assert(rename(path, "blob") == 0 && symlink("../blob", path) == 0);
    json_t *manifest = json_load_file("saved/manifest.json", 0, NULL);
    json_t *loss = json_object_get(json_object_get(manifest, "metadata"), "loss");
    ck_assert_int_eq(json_dump_file(manifest, "saved/manifest.json",
                                    JSON_INDENT(2) | JSON_SORT_KEYS | JSON_ENSURE_ASCII),
                     0);
    assert_sample("saved", 0);

    struct sv_checkpoint *checkpoint;
    json_array_set_new(loss, 1, json_integer(2)); /* for 2.0 */
    ck_assert_int_eq(json_dump_file(manifest, "saved/manifest.json", 0), 0);
    assert_ok(sv_checkpoint_open("saved", &checkpoint));
    sv_checkpoint_close(checkpoint);
    json_decref(manifest);
}
END_TEST

int main(void)
{
    return SUITE_RUN("checkpoint damage", a_damaged_shard_is_named,
                     a_wrong_manifest_says_what_is_wrong, a_truncated_manifest_never_opens,
                     a_newer_format_is_named_whatever_its_tensors_look_like,
                     a_manifest_may_be_printed_again_and_a_shard_may_be_a_link);
}
