/* One worker's parts of a model under one layout. The library says which box a worker holds; the
 * values in it are gathered here, a window at a time, with none of the library's arithmetic. */
#include "cli/bench/shards.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/values.h"
#include "src/base/dtype.h"
#include "src/base/error.h"
#include "src/base/util.h"

enum {
    BLOCK_ELEMENTS = SV_BENCH_BLOCK_BYTES / sizeof(uint64_t),
};

/* The length of the placement that text begins with. */
static size_t placement_length(const char *text)
{
    size_t length = 0;
    for (int depth = 0; text[length] != '\0' && (depth > 0 || text[length] != ','); length++)
        depth += (text[length] == '(') - (text[length] == ')');
    return length;
}

static void fit_placement(FILE *out, const char *text, size_t length, int axes)
{
    char *end;
    const char *digits = text + sv_min(strcspn(text, "-0123456789"), length);
    long axis = strtol(digits, &end, 10);
    if (digits == text + length || (axis >= -axes && axis < axes))
        fprintf(out, "%.*s", (int)length, text);
    else if (axes == 0)
        fputc('R', out);
    else
        fprintf(out, "%.*s-1%.*s", (int)(digits - text), text, (int)(text + length - end), end);
}

/* text is known to be a layout. */
static int parse_fitted(const char *text, int axes, struct sv_layout **layout_p)
{
    char *fitted = NULL;
    size_t bytes;
    FILE *out = open_memstream(&fitted, &bytes);
    if (out == NULL)
        return sv_fail_memory();
    const char *at = text + strcspn(text, ":");
    fprintf(out, "%.*s", (int)(at - text), text);
    while (*at != '\0') {
        fputc(*at++, out);
        size_t length = placement_length(at);
        fit_placement(out, at, length, axes);
        at += length;
    }
    int rc = fclose(out) == 0 ? sv_layout_parse(fitted, layout_p) : sv_fail_memory();
    free(fitted);
    return rc;
}

static int add_shard(struct sv_bench_shards *shards, const struct sv_safetensor *tensor,
                     const char *layout, int dtype, int rank)
{
    struct sv_layout **layout_p = &shards->layouts[tensor->axes];
    int rc = *layout_p == NULL ? parse_fitted(layout, tensor->axes, layout_p) : SV_OK;
    struct sv_local_part part = { .size = sizeof part };
    if (rc == SV_OK)
        rc = sv_layout_local(*layout_p, tensor->axes, tensor->shape, rank, &part);
    if (rc != SV_OK)
        return sv_fail_within("tensor \"%s\"", tensor->name);
    if (dtype == SV_UNSET || sv_dtype_accumulator(dtype) != sv_dtype_accumulator(tensor->dtype))
        dtype = (int)tensor->dtype;
    uint64_t bytes = part.elements * sv_dtype_size(dtype);
    shards->shards[shards->count++] =
        (struct sv_bench_shard){ tensor, *layout_p, part, dtype, shards->span, bytes };
    shards->span += sv_round_up(bytes, SV_BENCH_TENSOR_ALIGNMENT);
    return SV_OK;
}

int sv_bench_shards_open(const struct sv_bench_model *model, const char *layout, int dtype,
                         int rank, struct sv_bench_shards *shards)
{
    *shards = (struct sv_bench_shards){ .shards = calloc(model->count, sizeof *shards->shards) };
    int rc = shards->shards != NULL ? SV_OK : sv_fail_memory();
    for (size_t i = 0; rc == SV_OK && i < model->count; i++)
        rc = add_shard(shards, &model->tensors[i], layout, dtype, rank);
    shards->span = sv_max(shards->span, SV_BENCH_TENSOR_ALIGNMENT);
    return rc;
}

void sv_bench_shards_close(struct sv_bench_shards *shards)
{
    for (size_t axes = 0; axes < SV_COUNT_OF(shards->layouts); axes++)
        sv_layout_free(shards->layouts[axes]);
    free(shards->shards);
}

/* The number, in the tensor, of a shard's element. */
static uint64_t number_in_tensor(const struct sv_bench_shard *shard, uint64_t element)
{
    uint64_t number = 0, stride = 1;
    for (int axis = shard->tensor->axes - 1; axis >= 0; axis--) {
        number += (shard->part.start[axis] + element % shard->part.shape[axis]) * stride;
        element /= shard->part.shape[axis];
        stride *= shard->tensor->shape[axis];
    }
    return number;
}

/* At most BLOCK_ELEMENTS of what a shard must hold. */
static void gather(const struct sv_bench_shard *shard, uint64_t first, size_t count, void *values)
{
    const struct sv_safetensor *tensor = shard->tensor;
    size_t size = sv_dtype_size(tensor->dtype);
    uint64_t row = tensor->axes > 0 ? shard->part.shape[tensor->axes - 1] : 1;
    for (size_t done = 0, run; done < count; done += run) {
        run = sv_min(count - done, row - (first + done) % row);
        sv_bench_model_read(tensor, number_in_tensor(shard, first + done) * size,
                            (char *)values + done * size, run * size);
    }
    if (shard->dtype != tensor->dtype)
        sv_bench_convert(tensor->dtype, shard->dtype, values, count);
}

/* A part of a shard that fits the window. */
struct piece {
    const struct sv_bench_shard *shard;
    char *data;
    uint64_t first;
    size_t count, size; /* of elements, and of each */
    void *block;        /* room for the visitor */
};

typedef int piece_visitor(struct sv_bench_memory *memory, const struct piece *piece);

static int for_each_piece(const struct sv_bench_shards *shards, struct sv_bench_memory *memory,
                          piece_visitor *visit)
{
    void *block = malloc(SV_BENCH_BLOCK_BYTES);
    int rc = block != NULL ? SV_OK : sv_fail_memory();
    for (size_t i = 0; rc == SV_OK && i < shards->count; i++) {
        const struct sv_bench_shard *shard = &shards->shards[i];
        struct piece piece = { shard, .size = sv_dtype_size(shard->dtype), .block = block };
        for (; rc == SV_OK && piece.first < shard->part.elements; piece.first += piece.count) {
            piece.data = shards->buffer + shard->offset + piece.first * piece.size;
            piece.count =
                sv_min(shard->part.elements - piece.first, SV_BENCH_WINDOW_BYTES / piece.size);
            rc = visit(memory, &piece);
        }
    }
    free(block);
    return rc;
}

static int fill_piece(struct sv_bench_memory *memory, const struct piece *piece)
{
    for (size_t at = 0; at < piece->count; at += BLOCK_ELEMENTS) {
        size_t count = sv_min(piece->count - at, BLOCK_ELEMENTS);
        gather(piece->shard, piece->first + at, count, piece->block);
        memcpy(memory->window + at * piece->size, piece->block, count * piece->size);
    }
    return sv_bench_write(memory, piece->data, piece->count * piece->size);
}

int sv_bench_shards_fill(const struct sv_bench_shards *shards, struct sv_bench_memory *memory)
{
    return for_each_piece(shards, memory, fill_piece);
}

static int poison_piece(struct sv_bench_memory *memory, const struct piece *piece)
{
    memset(memory->window, SV_BENCH_POISON, piece->count * piece->size);
    return sv_bench_write(memory, piece->data, piece->count * piece->size);
}

int sv_bench_shards_poison(const struct sv_bench_shards *shards, struct sv_bench_memory *memory)
{
    return for_each_piece(shards, memory, poison_piece);
}

static int verify_piece(struct sv_bench_memory *memory, const struct piece *piece)
{
    const struct sv_bench_shard *shard = piece->shard;
    int rc = sv_bench_read(memory, piece->data, piece->count * piece->size);
    for (size_t at = 0; rc == SV_OK && at < piece->count; at += BLOCK_ELEMENTS) {
        const char *got = memory->window + at * piece->size;
        size_t count = sv_min(piece->count - at, BLOCK_ELEMENTS);
        gather(shard, piece->first + at, count, piece->block);
        /* As bytes, since a copy keeps even a NaN's bits. */
        size_t wrong = sv_bench_find_mismatch(SV_UINT8, got, piece->block, count * piece->size, 0) /
                       piece->size;
        char got_text[SV_BENCH_VALUE_TEXT_BYTES], expected_text[SV_BENCH_VALUE_TEXT_BYTES];
        if (wrong < count)
            rc = sv_fail(SV_EMISMATCH,
                         "worker %d got %s, not %s, in element %" PRIu64 " of %s tensor \"%s\"",
                         sv_node_rank(memory->node),
                         sv_bench_value_text(shard->dtype, got, wrong, got_text),
                         sv_bench_value_text(shard->dtype, piece->block, wrong, expected_text),
                         number_in_tensor(shard, piece->first + at + wrong),
                         sv_dtype_name(shard->tensor->dtype), shard->tensor->name);
    }
    return rc;
}

int sv_bench_shards_verify(const struct sv_bench_shards *shards, struct sv_bench_memory *memory)
{
    return for_each_piece(shards, memory, verify_piece);
}
