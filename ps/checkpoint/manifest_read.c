/* Reading a manifest. Its tensors are parsed one at a time, since a JSON tree of them all would
 * take ten times the memory of the file. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <string.h>
#include <unistd.h>

#include "ps/checkpoint/contents.h"

struct reader {
    FILE *stream;
    off_t position;
    struct sv_checkpoint *checkpoint;
    json_t *head; /* the members so far, with the list of tensors left empty */
    uint64_t sum;
    /* What is wrong with the first wrong tensor. It matters only if the format is ours. */
    const struct sv_error *refusal;
};

/* Skip white space. Then take the wanted character if it is next, and return whether it was. */
static bool take(struct reader *reader, int wanted)
{
    int next;
    while ((next = getc(reader->stream)) == ' ' || next == '\n' || next == '\r' || next == '\t')
        reader->position++;
    if (next == wanted)
        reader->position++;
    else
        ungetc(next, reader->stream);
    return next == wanted;
}

static int fail_syntax(const struct reader *reader, const char *why)
{
    if (ferror(reader->stream))
        return sv_fail_errno(errno, "read");
    return sv_fail(SV_EINVAL, "it is %s at byte %jd: %s",
                   feof(reader->stream) ? "truncated" : "not valid JSON",
                   (intmax_t)reader->position, why);
}

static int expect(struct reader *reader, int wanted, const char *why)
{
    return take(reader, wanted) ? SV_OK : fail_syntax(reader, why);
}

static int read_value(struct reader *reader, json_t **value_p)
{
    json_error_t error;
    json_auto_t *value = json_loadf(
        reader->stream,
        JSON_DECODE_ANY | JSON_DISABLE_EOF_CHECK | JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &error);
    reader->position += error.position;
    if (value == NULL)
        return json_error_code(&error) == json_error_out_of_memory
                   ? sv_fail_memory()
                   : fail_syntax(reader, error.text);
    /* The parser finds the end of a number or a word by reading past it. */
    if (!json_is_object(value) && fseeko(reader->stream, reader->position, SEEK_SET) != 0)
        return sv_fail_errno(errno, "seek");
    *value_p = json_incref(value);
    return SV_OK;
}

static int add_part(struct sv_checkpoint *checkpoint, const struct sv_saved *tensor, int part,
                    json_t *pieces)
{
    size_t index;
    json_t *entry;
    if (!json_is_array(pieces))
        return sv_fail(SV_EINVAL, "the part \"%s\" is missing, or is not a list",
                       sv_saved_part(tensor, part));
    json_array_foreach(pieces, index, entry) {
        struct sv_saved_piece piece = { .part = part };
        if (sv_field_number(entry, "file", &piece.shard) != SV_OK ||
            sv_field_number(entry, "offset", &piece.offset) != SV_OK ||
            sv_field_number(entry, "first", &piece.range.first) != SV_OK ||
            sv_field_number(entry, "count", &piece.range.count) != SV_OK)
            return sv_fail_within("%s", sv_saved_part(tensor, part));
        SV_TRY(
            sv_contents_add_piece(checkpoint, tensor->name, piece, json_object_get(entry, "xxh3")));
    }
    return SV_OK;
}

static int add_tensor(struct sv_checkpoint *checkpoint, json_t *entry)
{
    struct sv_saved tensor;
    SV_TRY(sv_saved_from_json(entry, &tensor));
    SV_TRY(sv_contents_add_tensor(checkpoint, &tensor));
    json_t *parts = json_object_get(entry, "parts");
    for (int part = 0; part < SV_PART_COUNT; part++) {
        const char *name = sv_saved_part(&tensor, part);
        if (name != NULL &&
            add_part(checkpoint, &tensor, part, json_object_get(parts, name)) != SV_OK)
            return sv_fail_in_tensor(tensor.name);
    }
    return SV_OK;
}

/* The list's opening bracket has been taken. */
static int read_tensors(struct reader *reader, uint64_t *sum_p)
{
    if (take(reader, ']'))
        return SV_OK;
    do {
        json_auto_t *entry = NULL;
        SV_TRY(read_value(reader, &entry));
        *sum_p = sv_sum_next(*sum_p, sv_sum_json(entry));
        if (reader->refusal == NULL && add_tensor(reader->checkpoint, entry) != SV_OK)
            sv_error_keep(&reader->refusal, sv_error_caught());
    } while (take(reader, ','));
    return expect(reader, ']', "',' or ']' expected");
}

static int read_member(struct reader *reader, const char *name)
{
    if (name == NULL || json_object_get(reader->head, name) != NULL)
        return fail_syntax(reader, "the name of a new member expected");
    json_auto_t *value = NULL;
    uint64_t sum = 0;
    SV_TRY(expect(reader, ':', "':' expected"));
    if (strcmp(name, "tensors") == 0 && take(reader, '[')) {
        value = json_array();
        SV_TRY(read_tensors(reader, &sum));
    } else {
        SV_TRY(read_value(reader, &value));
        sum = sv_sum_json(value);
    }
    if (strcmp(name, "xxh3") != 0)
        reader->sum += sv_sum_member(name, sum);
    return json_object_set(reader->head, name, value) == 0 ? SV_OK : sv_fail_memory();
}

static int read_members(struct reader *reader)
{
    SV_TRY(expect(reader, '{', "'{' expected"));
    if (take(reader, '}'))
        return SV_OK;
    do {
        json_auto_t *name = NULL;
        SV_TRY(read_value(reader, &name));
        SV_TRY(read_member(reader, json_string_value(name)));
    } while (take(reader, ','));
    SV_TRY(expect(reader, '}', "',' or '}' expected"));
    return expect(reader, EOF, "the end of the file expected");
}

static bool has_our_name(json_t *head)
{
    const char *format = json_string_value(json_object_get(head, "format"));
    return format != NULL && strcmp(format, SV_MANIFEST_FORMAT) == 0;
}

static int check_format(json_t *head)
{
    uint64_t version = 0;
    if (!has_our_name(head))
        return sv_fail(SV_EINVAL, "it is another program's: its \"format\" is not \"%s\"",
                       SV_MANIFEST_FORMAT);
    SV_TRY(sv_field_number(head, "version", &version));
    if (version != SV_MANIFEST_VERSION)
        return sv_fail(SV_EINVAL, "it has format version %" PRIu64 ", and shardvan %s reads %d%s",
                       version, sv_version(), SV_MANIFEST_VERSION,
                       version > SV_MANIFEST_VERSION ? "; use a newer release" : "");
    return SV_OK;
}

static int read_head(struct sv_checkpoint *checkpoint, json_t *head)
{
    uint64_t segment_bytes = 0;
    json_t *files = json_object_get(head, "files"), *entry;
    size_t index;
    SV_TRY(sv_field_number(head, "generation", &checkpoint->generation));
    SV_TRY(sv_field_number(head, "segment_bytes", &segment_bytes));
    if (segment_bytes != SV_SEGMENT_BYTES)
        return sv_fail(SV_EINVAL, "\"segment_bytes\" is not %" PRIu64, SV_SEGMENT_BYTES);
    checkpoint->metadata = json_incref(json_object_get(head, "metadata"));
    if (!json_is_object(checkpoint->metadata))
        return sv_fail(SV_EINVAL, "\"metadata\" is missing, or is not an object");
    if (!json_is_array(files) || !json_is_array(json_object_get(head, "tensors")))
        return sv_fail(SV_EINVAL, "\"%s\" is missing, or is not a list",
                       json_is_array(files) ? "tensors" : "files");
    json_array_foreach(files, index, entry)
        SV_TRY(sv_contents_add_shard(checkpoint, entry));
    return SV_OK;
}

/* The checksum comes last, since every other check says better what is wrong. */
static int read_manifest(struct reader *reader)
{
    uint64_t sum = 0;
    SV_TRY(read_members(reader));
    SV_TRY(check_format(reader->head));
    SV_TRY(read_head(reader->checkpoint, reader->head));
    if (reader->refusal != NULL)
        return sv_fail_with(reader->refusal);
    SV_TRY(sv_contents_seal(reader->checkpoint));
    SV_TRY(sv_field_sum(reader->head, "xxh3", &sum));
    return sum == reader->sum
               ? SV_OK
               : sv_fail(SV_EINVAL, "it has been altered: it does not match its own checksum");
}

static int open_stream(const char *path, FILE **stream_p)
{
    uint64_t bytes;
    int fd = -1;
    SV_TRY(sv_file_open(path, &fd, &bytes));
    *stream_p = fdopen(fd, "r");
    if (*stream_p == NULL) {
        close(fd);
        return sv_fail_memory();
    }
    __fsetlocking(*stream_p, FSETLOCKING_BYCALLER); /* the parser reads byte by byte */
    return SV_OK;
}

int sv_manifest_read(const char *folder, bool *ours_p, struct sv_checkpoint **checkpoint_p)
{
    char path[PATH_MAX];
    *ours_p = false;
    SV_TRY(sv_path_join(folder, SV_MANIFEST_NAME, path));
    struct reader reader = { .head = json_object() };
    int rc = reader.head != NULL ? sv_contents_new(folder, &reader.checkpoint) : sv_fail_memory();
    if (rc == SV_OK)
        rc = open_stream(path, &reader.stream);
    if (rc == SV_OK) {
        rc = read_manifest(&reader);
        fclose(reader.stream);
    }
    *ours_p = has_our_name(reader.head) &&
              json_integer_value(json_object_get(reader.head, "version")) == SV_MANIFEST_VERSION;
    json_decref(reader.head);
    sv_error_free(reader.refusal);
    if (rc != SV_OK) {
        sv_checkpoint_close(reader.checkpoint);
        return sv_fail_within("cannot read %s", path);
    }
    *checkpoint_p = reader.checkpoint;
    return SV_OK;
}

int sv_checkpoint_open(const char *folder, struct sv_checkpoint **checkpoint_p)
{
    bool ours;
    return sv_manifest_read(folder, &ours, checkpoint_p);
}
