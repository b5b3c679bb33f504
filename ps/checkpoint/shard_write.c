/* Writing one shard, and its receipt: "file", the manifest's entry for it, and "pieces", a list of
 * [tensor, part, first, count, offset, checksums]. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ps/checkpoint/contents.h"

struct writer {
    const struct sv_slice *slices;
    size_t count;
    struct sv_access access;
    struct sv_safetensors_plan plan;
    struct sv_output output;
    struct sv_buffer sums;              /* of the slice being written */
    char *bounce;                       /* for access->copy */
    uint64_t offset;                    /* of that slice in the file */
    const struct sv_slice *unreachable; /* the slice that access->copy has failed on */
    json_t *pieces;
};

static uint64_t slice_bytes(const struct sv_slice *slice)
{
    return slice->range.count * sv_dtype_size(sv_part_dtype(slice->tensor->dtype, slice->part));
}

static int describe_slice(const struct sv_slice *slice, struct sv_safetensor *entry)
{
    const struct sv_saved *tensor = slice->tensor;
    const char *part = sv_part_name(&tensor->rule, tensor->dtype, slice->part);
    char *name;
    SV_TRY(sv_slice_check(slice, part));
    if (asprintf(&name, "%s/%" PRIu64 "/%s", part, slice->range.first, tensor->name) < 0)
        return sv_fail_memory();
    *entry = (struct sv_safetensor){
        .name = name,
        .dtype = sv_part_dtype(tensor->dtype, slice->part),
        .axes = 1,
        .shape = { slice->range.count },
        .bytes = slice_bytes(slice),
    };
    return SV_OK;
}

static int plan_shard(struct writer *writer)
{
    struct sv_safetensor *entries;
    SV_TRY(sv_calloc(&entries, writer->count + 1));
    int rc = SV_OK;
    for (size_t i = 0; rc == SV_OK && i < writer->count; i++)
        rc = describe_slice(&writer->slices[i], &entries[i]);
    if (rc == SV_OK)
        rc = sv_safetensors_plan(entries, writer->count, NULL, &writer->plan);
    for (size_t i = 0; i < writer->count; i++)
        free((void *)entries[i].name);
    free(entries);
    return rc;
}

/* Writing comes first: it brings the bytes into the cache for the checksums. */
static int write_chunk(struct writer *writer, const char *data, uint64_t bytes)
{
    SV_TRY(sv_output_write(&writer->output, data, bytes));
    for (uint64_t done = 0; done < bytes; done += SV_SEGMENT_BYTES) {
        uint64_t sum = sv_sum_bytes(data + done, sv_min(bytes - done, SV_SEGMENT_BYTES));
        SV_TRY(sv_buffer_append(&writer->sums, &sum, sizeof sum));
    }
    return sv_access_report(&writer->access, bytes);
}

static int write_slice(struct writer *writer, const struct sv_slice *slice)
{
    const struct sv_access *access = &writer->access;
    uint64_t total = slice_bytes(slice);
    for (uint64_t done = 0; done < total; done += SV_CHUNK_BYTES) {
        const char *data = (const char *)slice->data + done;
        uint64_t bytes = sv_min(total - done, SV_CHUNK_BYTES);
        if (access->copy != NULL) {
            writer->unreachable = slice;
            SV_TRY(access->copy(access->context, writer->bounce, data, bytes));
            writer->unreachable = NULL;
            data = writer->bounce;
        }
        SV_TRY(write_chunk(writer, data, bytes));
    }
    size_t sum_bytes = sv_buffer_bytes(&writer->sums);
    json_t *sums =
        sv_sums_to_json((void *)sv_buffer_data(&writer->sums), sum_bytes / sizeof(uint64_t));
    json_t *piece =
        json_pack("[s,i,I,I,I,o]", slice->tensor->name, slice->part, (json_int_t)slice->range.first,
                  (json_int_t)slice->range.count, (json_int_t)writer->offset, sums);
    sv_buffer_consume(&writer->sums, sum_bytes);
    writer->offset += total;
    return json_array_append_new(writer->pieces, piece) == 0 ? SV_OK : sv_fail_memory();
}

/* Small slices are written together, so the one that failed is found by where the file ends. */
static int name_failed_slice(const struct writer *writer)
{
    const struct sv_slice *failed = writer->unreachable;
    uint64_t end = sv_buffer_bytes(&writer->plan.header);
    for (size_t i = 0; failed == NULL && i < writer->count; i++) {
        const struct sv_slice *slice = &writer->slices[writer->plan.order[i]];
        end += slice_bytes(slice);
        failed = end > sv_output_written(&writer->output) ? slice : NULL;
    }
    return failed != NULL ? sv_fail_in_tensor(failed->tensor->name) : sv_error_status();
}

/* permissions is the path of a file whose permissions to copy, if it exists. */
static int write_file(struct writer *writer, const char *path, const char *permissions)
{
    SV_TRY(sv_output_create(path, permissions, &writer->output));
    writer->offset = sv_buffer_bytes(&writer->plan.header);
    int rc = sv_output_write(&writer->output, sv_buffer_data(&writer->plan.header), writer->offset);
    for (size_t i = 0; rc == SV_OK && i < writer->count; i++)
        rc = write_slice(writer, &writer->slices[writer->plan.order[i]]);
    if (rc == SV_OK) /* or a cancelled save would leave an empty shard behind */
        rc = sv_access_report(&writer->access, 0);
    return sv_output_end(&writer->output, rc) == SV_OK ? SV_OK : name_failed_slice(writer);
}

/* NULL without memory. */
static json_t *make_receipt(const struct writer *writer, const char *name)
{
    const struct sv_buffer *header = &writer->plan.header;
    struct sv_shard shard = { name, writer->offset,
                              sv_sum_bytes(sv_buffer_data(header), sv_buffer_bytes(header)) };
    return json_pack("{s:o, s:O}", "file", sv_shard_to_json(&shard), "pieces", writer->pieces);
}

int sv_shard_write(const char *folder, uint64_t generation, int index, int count,
                   const struct sv_slice *slices, size_t slice_count,
                   const struct sv_access *access, json_t **receipt_p)
{
    char name[NAME_MAX], path[PATH_MAX], permissions[PATH_MAX];
    snprintf(name, sizeof name, SV_PERMISSIONS_NAME, generation);
    SV_TRY(sv_path_join(folder, name, permissions));
    snprintf(name, sizeof name, SV_SHARD_NAME, index, count, generation);
    SV_TRY(sv_path_join(folder, name, path));
    struct writer writer = {
        .slices = slices,
        .count = slice_count,
        .access = access != NULL ? *access : (struct sv_access){ 0 },
        .bounce = malloc(SV_CHUNK_BYTES),
        .pieces = json_array(),
    };
    int rc =
        writer.bounce != NULL && writer.pieces != NULL ? plan_shard(&writer) : sv_fail_memory();
    if (rc == SV_OK)
        rc = write_file(&writer, path, permissions);
    if (rc == SV_OK && (*receipt_p = make_receipt(&writer, name)) == NULL)
        rc = sv_fail_memory();
    sv_safetensors_plan_free(&writer.plan);
    sv_buffer_free(&writer.sums);
    json_decref(writer.pieces);
    free(writer.bounce);
    return rc == SV_OK ? SV_OK : sv_fail_within("cannot write %s", path);
}

int sv_receipt_read(struct sv_checkpoint *checkpoint, size_t shard, json_t *receipt)
{
    size_t index;
    json_t *entry, *sums;
    SV_TRY(sv_contents_add_shard(checkpoint, json_object_get(receipt, "file")));
    json_array_foreach(json_object_get(receipt, "pieces"), index, entry) {
        const char *name;
        int part;
        json_int_t first, count, offset;
        if (json_unpack(entry, "[s,i,I,I,I,o]", &name, &part, &first, &count, &offset, &sums) != 0)
            return sv_fail(SV_EPROTO, "its receipt makes no sense");
        struct sv_saved_piece piece = {
            .part = part,
            .range = { (uint64_t)first, (uint64_t)count },
            .shard = shard,
            .offset = (uint64_t)offset,
        };
        if (sv_contents_add_piece(checkpoint, name, piece, sums) != SV_OK)
            return sv_fail_in_tensor(name);
    }
    return SV_OK;
}
