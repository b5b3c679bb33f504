/* What the library knows of element types and ops beyond the public API. */
#ifndef SV_BASE_DTYPE_H
#define SV_BASE_DTYPE_H

#include <shardvan/types.h>
#include <stdbool.h>

#define SV_DTYPE_COUNT (SV_FLOAT4_E2M1_X2 + 1)
#define SV_OP_COUNT (SV_OP_BXOR + 1)
#define SV_REDUCING_OP_NAMES "sum, avg, prod, max, min, band, bor or bxor"

/* The name of a valid type in safetensors, such as "BF16". */
const char *sv_dtype_code(enum sv_dtype dtype);

/* Eight bytes of a valid type's NaN, or 0 if it has none. */
uint64_t sv_dtype_nan(enum sv_dtype dtype);

static inline bool sv_op_reduces(enum sv_op op)
{
    return (unsigned)op < SV_OP_COUNT && op != SV_OP_COPY;
}

static inline bool sv_op_is_bitwise(enum sv_op op)
{
    return op == SV_OP_BAND || op == SV_OP_BOR || op == SV_OP_BXOR;
}

/* Whether it has sum, avg, prod, max and min. */
static inline bool sv_dtype_has_arithmetic(enum sv_dtype dtype)
{
    return (unsigned)dtype <= SV_INT64;
}

/* False for a value that is no op. */
static inline bool sv_dtype_has_op(enum sv_dtype dtype, enum sv_op op)
{
    if (sv_op_is_bitwise(op))
        return dtype >= SV_INT32 && dtype <= SV_BOOL;
    return op == SV_OP_COPY || (sv_op_reduces(op) && sv_dtype_has_arithmetic(dtype));
}

/* The type that terms of dtype are combined in. Types with the same one convert to each other. */
static inline enum sv_dtype sv_dtype_accumulator(enum sv_dtype dtype)
{
    return dtype == SV_FLOAT16 || dtype == SV_BFLOAT16 ? SV_FLOAT32 : dtype;
}

#endif
