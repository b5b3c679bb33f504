/* Names and sizes of element types and ops. */
#include "src/base/dtype.h"

#include <string.h>

#include "src/base/error.h"
#include "src/base/parse.h"
#include "src/base/util.h"

static const struct {
    const char *name;
    size_t size;
    const char *code; /* in safetensors */
    const char *aliases;
    uint64_t nan; /* as many as fill it */
} dtypes[SV_DTYPE_COUNT] = {
    [SV_FLOAT32] = { "float32", 4, "F32", "fp32 single torch.float", 0x7fc000007fc00000 },
    [SV_FLOAT16] = { "float16", 2, "F16", "fp16 half", 0x7e007e007e007e00 },
    [SV_BFLOAT16] = { "bfloat16", 2, "BF16", "", 0x7fc07fc07fc07fc0 },
    [SV_FLOAT64] = { "float64", 8, "F64", "fp64 double", 0x7ff8000000000000 },
    [SV_INT32] = { "int32", 4, "I32", "torch.int", 0 },
    [SV_INT64] = { "int64", 8, "I64", "long", 0 },
    [SV_INT8] = { "int8", 1, "I8", "", 0 },
    [SV_INT16] = { "int16", 2, "I16", "short", 0 },
    [SV_UINT8] = { "uint8", 1, "U8", "", 0 },
    [SV_UINT16] = { "uint16", 2, "U16", "", 0 },
    [SV_UINT32] = { "uint32", 4, "U32", "", 0 },
    [SV_UINT64] = { "uint64", 8, "U64", "", 0 },
    [SV_BOOL] = { "bool", 1, "BOOL", "", 0 },
    [SV_FLOAT8_E4M3] = { "float8_e4m3fn", 1, "F8_E4M3", "float8_e4m3 fp8_e4m3fn fp8_e4m3 e4m3",
                         0x7f7f7f7f7f7f7f7f },
    [SV_FLOAT8_E5M2] = { "float8_e5m2", 1, "F8_E5M2", "fp8_e5m2 e5m2", 0x7e7e7e7e7e7e7e7e },
    [SV_FLOAT8_E8M0] = { "float8_e8m0fnu", 1, "F8_E8M0", "float8_e8m0 fp8_e8m0 e8m0",
                         0xffffffffffffffff },
    [SV_COMPLEX64] = { "complex64", 8, "C64", "cfloat", 0x7fc000007fc00000 },
    [SV_FLOAT8_E4M3FNUZ] = { "float8_e4m3fnuz", 1, "F8_E4M3FNUZ", "fp8_e4m3fnuz e4m3fnuz",
                             0x8080808080808080 },
    [SV_FLOAT8_E5M2FNUZ] = { "float8_e5m2fnuz", 1, "F8_E5M2FNUZ", "fp8_e5m2fnuz e5m2fnuz",
                             0x8080808080808080 },
    [SV_FLOAT4_E2M1_X2] = { "float4_e2m1fn_x2", 1, "F4", "fp4", 0 },
};

/* Names that libraries disagree on. Case counts: in capitals, the short ones are safetensors'. */
static const struct {
    const char *name, *meanings;
} ambiguous[] = {
    { "float", "float32 or float64" },
    { "int", "int32 or int64" },
    { "fp8", "float8_e4m3fn or float8_e5m2" },
    { "float8", "float8_e4m3fn or float8_e5m2" },
    { "i8", "int8 or int64" },
    { "u8", "uint8 or uint64" },
    { "f4", "float4_e2m1fn_x2 or float32" },
};

size_t sv_dtype_size(enum sv_dtype dtype)
{
    return (unsigned)dtype < SV_DTYPE_COUNT ? dtypes[dtype].size : 0;
}

uint64_t sv_dtype_nan(enum sv_dtype dtype)
{
    return dtypes[dtype].nan;
}

const char *sv_dtype_name(enum sv_dtype dtype)
{
    return (unsigned)dtype < SV_DTYPE_COUNT ? dtypes[dtype].name : "unknown";
}

const char *sv_dtype_code(enum sv_dtype dtype)
{
    return dtypes[dtype].code;
}

int sv_dtype_parse(const char *name, enum sv_dtype *dtype_p)
{
    size_t length;
    const char *word = sv_trim(name, &length);
    for (size_t i = 0; i < SV_COUNT_OF(ambiguous); i++)
        if (length == strlen(ambiguous[i].name) && strncmp(word, ambiguous[i].name, length) == 0)
            return sv_fail(SV_EINVAL, "the dtype \"%s\" is ambiguous; write %s", name,
                           ambiguous[i].meanings);
    const char *bare = sv_skip_prefix(word, "torch.");
    for (int dtype = 0; dtype < SV_DTYPE_COUNT; dtype++) {
        if (sv_is_one_of(bare, dtypes[dtype].name) || sv_is_one_of(bare, dtypes[dtype].code) ||
            sv_is_one_of(bare, dtypes[dtype].aliases) ||
            sv_is_one_of(word, dtypes[dtype].aliases)) {
            *dtype_p = (enum sv_dtype)dtype;
            return SV_OK;
        }
    }
    struct sv_error *error = sv_error_new(SV_EINVAL, "\"%s\" is not a dtype; use one of", name);
    for (int dtype = 0; dtype < SV_DTYPE_COUNT; dtype++)
        sv_error_append(error, "%s %s", dtype > 0 ? "," : "", dtypes[dtype].name);
    return sv_fail_with(error);
}

const char *sv_op_name(enum sv_op op)
{
    static const char *const names[SV_OP_COUNT] = { "sum",  "avg",  "prod", "max", "min",
                                                    "copy", "band", "bor",  "bxor" };
    return (unsigned)op < SV_OP_COUNT ? names[op] : "unknown";
}
