/* What the library knows of element types and ops beyond the public API. */
#ifndef SV_BASE_DTYPE_H
#define SV_BASE_DTYPE_H

#include <shardvan/types.h>
#include <stdbool.h>

#define SV_DTYPE_COUNT (SV_FLOAT4_E2M1_X2 + 1)
#define SV_OP_COUNT (SV_OP_COPY + 1)

/* The name of a valid type in safetensors, such as "BF16". */
const char *sv_dtype_code(enum sv_dtype dtype);

static inline bool sv_dtype_reducible(enum sv_dtype dtype)
{
    return (unsigned)dtype <= SV_INT64;
}

/* The type that terms of dtype are combined in. Types with the same one convert to each other. */
static inline enum sv_dtype sv_dtype_accumulator(enum sv_dtype dtype)
{
    return dtype == SV_FLOAT16 || dtype == SV_BFLOAT16 ? SV_FLOAT32 : dtype;
}

#endif
