/* The tensors that a benchmark moves. */
#include "cli/bench/model.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "cli/bench/values.h"
#include "src/base/dtype.h"
#include "src/base/error.h"

int sv_bench_model_check_options(const struct sv_bench_options *options)
{
    if ((options->bytes != 0) == (options->model != NULL))
        return sv_fail(SV_EINVAL, "give either --bytes or --model");
    if (options->bytes % sv_dtype_size(options->dtype) != 0)
        return sv_fail(SV_EINVAL, "--bytes %" PRIu64 " is not a multiple of %zu, the size of a %s",
                       options->bytes, sv_dtype_size(options->dtype),
                       sv_dtype_name(options->dtype));
    return SV_OK;
}

static int read_file(const struct sv_bench_options *options, struct sv_bench_model *model)
{
    int rc = sv_model_open(options->model, &model->files);
    if (rc != SV_OK)
        return rc;
    model->tensors = model->files.tensors;
    model->count = model->files.count;
    model->bytes = model->files.bytes;
    bool has_dtype = false;
    for (size_t i = 0; i < model->count; i++)
        has_dtype |= model->tensors[i].dtype == options->dtype;
    if (model->count == 0)
        return sv_fail(SV_EINVAL, "%s has no tensors", options->model);
    if (options->has_dtype && !has_dtype)
        return sv_fail(SV_EINVAL, "%s has no %s tensor, and --dtype converts nothing; leave it out",
                       options->model, sv_dtype_name(options->dtype));
    return SV_OK;
}

int sv_bench_model_open(const struct sv_bench_options *options, bool matrix,
                        struct sv_bench_model *model)
{
    *model = (struct sv_bench_model){ 0 };
    if (options->model != NULL)
        return read_file(options, model);
    uint64_t rows = options->bytes / sv_dtype_size(options->dtype), columns = 1;
    for (; matrix && rows % 2 == 0 && rows > columns; rows /= 2)
        columns *= 2;
    model->invented = (struct sv_safetensor){
        .name = "bench",
        .dtype = options->dtype,
        .axes = matrix ? 2 : 1,
        .shape = { rows, matrix ? columns : 0 },
        .bytes = options->bytes,
    };
    model->tensors = &model->invented;
    model->count = 1;
    model->bytes = options->bytes;
    return SV_OK;
}

void sv_bench_model_close(struct sv_bench_model *model)
{
    sv_model_close(&model->files);
}

int sv_bench_model_check_file(const struct sv_bench_options *options)
{
    struct sv_bench_model model;
    int rc = sv_bench_model_open(options, false, &model);
    bool idle = rc == SV_OK && options->optimizer != 0;
    for (size_t i = 0; idle && i < model.count; i++)
        idle = sv_dtype_accumulator(model.tensors[i].dtype) != SV_FLOAT32;
    sv_bench_model_close(&model);
    return idle ? sv_fail(SV_EINVAL, "no tensor is float32, float16 or bfloat16, so an optimizer "
                                     "has nothing to train")
                : rc;
}

void sv_bench_model_read(const struct sv_safetensor *tensor, uint64_t offset, void *values,
                         size_t bytes)
{
    if (tensor->data != NULL) {
        memcpy(values, (const char *)tensor->data + offset, bytes);
        return;
    }
    uint64_t words[SV_BENCH_BLOCK_BYTES / sizeof(uint64_t) + 1], skew = offset % sizeof(uint64_t);
    sv_bench_invent(tensor->dtype, offset - skew, words, skew + bytes);
    memcpy(values, (char *)words + skew, bytes);
}

int sv_bench_model_tensor(const struct sv_bench_model *model, size_t index, struct sv_node *node,
                          struct sv_tensor_opts *opts, struct sv_tensor **tensor_p)
{
    const struct sv_safetensor *tensor = &model->tensors[index];
    opts->dtype = tensor->dtype;
    opts->axes = tensor->axes;
    opts->shape = tensor->shape;
    /* A file allows names that the store does not. */
    char numbered[48];
    snprintf(numbered, sizeof numbered, "<tensor %zu of the file>", index);
    bool fits = tensor->name[0] != '\0' && strlen(tensor->name) < SV_MAX_NAME_BYTES;
    return sv_tensor_open(node, fits ? tensor->name : numbered, opts, tensor_p);
}
