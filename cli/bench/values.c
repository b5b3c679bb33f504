/* The benchmarks' arithmetic, in plain C. */
#include "cli/bench/values.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "src/base/dtype.h"

enum {
    BLOCK_FLOATS = SV_BENCH_BLOCK_BYTES / sizeof(uint16_t),
    FLOAT16_BIAS_GAP = (127 - 15) << 23, /* between its exponent and a float's, in a float's bits */
};

static bool is_summed_float(enum sv_dtype dtype)
{
    return dtype == SV_FLOAT32 || dtype == SV_FLOAT16 || dtype == SV_BFLOAT16 ||
           dtype == SV_FLOAT64;
}

static uint32_t bits_of(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* Drop the low bits, rounding to nearest even. */
static uint32_t round_off(uint32_t bits, int dropped)
{
    return (bits + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
}

static uint16_t to_float16(float value)
{
    float size = fabsf(value);
    uint32_t sign = bits_of(value) >> 31 << 15;
    if (isnan(value))
        return 0x7e00;
    if (size >= 0x1p16F)
        return sign | 0x7c00;
    if (size < 0x1p-14F) /* subnormal: a whole number of the smallest step */
        return sign | (uint32_t)lrintf(size * 0x1p24F);
    return sign | round_off(bits_of(size) - FLOAT16_BIAS_GAP, 13);
}

static float from_float16(uint16_t bits)
{
    uint32_t rest = bits & 0x7fff;
    float size = rest > 0x7c00    ? NAN
                 : rest == 0x7c00 ? INFINITY
                 : rest < 0x0400  ? (float)rest * 0x1p-24F
                                  : float_of((rest << 13) + FLOAT16_BIAS_GAP);
    return float_of(bits_of(size) | (uint32_t)(bits >> 15) << 31);
}

static void widen(enum sv_dtype dtype, const void *values, float *wide, size_t count)
{
    const uint16_t *halves = values;
    if (dtype == SV_FLOAT32)
        memcpy(wide, values, count * sizeof *wide);
    for (size_t i = 0; dtype == SV_FLOAT16 && i < count; i++)
        wide[i] = from_float16(halves[i]);
    for (size_t i = 0; dtype == SV_BFLOAT16 && i < count; i++)
        wide[i] = float_of((uint32_t)halves[i] << 16);
}

static void narrow(enum sv_dtype dtype, const float *wide, void *values, size_t count)
{
    uint16_t *halves = values;
    if (dtype == SV_FLOAT32)
        memcpy(values, wide, count * sizeof *wide);
    for (size_t i = 0; dtype == SV_FLOAT16 && i < count; i++)
        halves[i] = to_float16(wide[i]);
    for (size_t i = 0; dtype == SV_BFLOAT16 && i < count; i++)
        halves[i] = isnan(wide[i]) ? 0x7fc0 : round_off(bits_of(wide[i]), 16);
}

void sv_bench_convert(enum sv_dtype from, enum sv_dtype to, void *values, size_t count)
{
    float wide[BLOCK_FLOATS] = { 0 };
    widen(from, values, wide, count);
    for (size_t i = 0; i < count; i++)
        wide[i] = isnan(wide[i]) ? NAN : wide[i];
    narrow(to, wide, values, count);
}

/* The sum of what these ranks contribute, in rank order. It overwrites values. */
static void sum_wide(enum sv_dtype dtype, int first_rank, int end_rank, void *values, float *sum,
                     size_t count)
{
    float model[BLOCK_FLOATS], term[BLOCK_FLOATS];
    widen(dtype, values, model, count);
    for (size_t i = 0; i < count; i++)
        sum[i] = -0.0F; /* adding to it changes no value, not even a zero's sign */
    for (int rank = first_rank; rank < end_rank; rank++) {
        for (size_t i = 0; i < count; i++)
            term[i] = model[i] * (float)(rank + 1);
        if (dtype != SV_FLOAT32) {
            narrow(dtype, term, values, count);
            widen(dtype, values, term, count);
        }
        for (size_t i = 0; i < count; i++)
            sum[i] += term[i];
    }
}

static void sum_floats(enum sv_dtype dtype, int first_rank, int end_rank, void *values,
                       size_t count)
{
    float sum[BLOCK_FLOATS];
    sum_wide(dtype, first_rank, end_rank, values, sum, count);
    narrow(dtype, sum, values, count);
}

static void sum_doubles(int first_rank, int end_rank, double *values, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        double sum = -0.0;
        for (int rank = first_rank; rank < end_rank; rank++)
            sum += values[i] * (rank + 1);
        values[i] = sum;
    }
}

static void sum_ranks(enum sv_dtype dtype, int first_rank, int end_rank, void *values, size_t count)
{
    if (dtype == SV_FLOAT64)
        sum_doubles(first_rank, end_rank, values, count);
    else if (is_summed_float(dtype))
        sum_floats(dtype, first_rank, end_rank, values, count);
    for (size_t i = 0; dtype == SV_INT32 && i < count; i++)
        ((uint32_t *)values)[i] *= (uint32_t)(end_rank - first_rank);
    for (size_t i = 0; dtype == SV_INT64 && i < count; i++)
        ((uint64_t *)values)[i] *= (uint64_t)(end_rank - first_rank);
}

void sv_bench_contribute(enum sv_dtype dtype, int rank, void *values, size_t count)
{
    sum_ranks(dtype, rank, rank + 1, values, count);
}

void sv_bench_expect(enum sv_dtype dtype, int workers, void *values, size_t count)
{
    sum_ranks(dtype, 0, workers, values, count);
}

struct sv_optimizer sv_bench_optimizer(enum sv_optimizer_kind kind)
{
    struct sv_optimizer optimizer = SV_OPTIMIZER_INIT(kind, kind == SV_ADAMW ? 0.01 : 0);
    optimizer.lr = 0.01; /* a few steps show in 16 bits */
    if (kind == SV_SGD)
        optimizer.momentum = 0.9;
    else
        optimizer.eps = 1; /* near 0, any multiple of the gradient would give the same step */
    return optimizer;
}

static void train_sgd(const struct sv_bench_training *training, const float *gradient,
                      float *weights, size_t count)
{
    float buffer[BLOCK_FLOATS] = { 0 };
    for (uint64_t step = 1; step <= training->steps; step++) {
        for (size_t i = 0; i < count; i++) {
            buffer[i] = step == 1 ? gradient[i]
                                  : buffer[i] * (float)training->optimizer.momentum + gradient[i];
            weights[i] += (float)-training->optimizer.lr * buffer[i];
        }
    }
}

static void train_adam(const struct sv_bench_training *training, const float *gradient,
                       float *weights, size_t count)
{
    const struct sv_optimizer *adam = &training->optimizer;
    float mean[BLOCK_FLOATS] = { 0 }, square[BLOCK_FLOATS] = { 0 };
    float shrink = (float)(1 - adam->lr * adam->weight_decay);
    for (uint64_t step = 1; step <= training->steps; step++) {
        float rate = (float)(adam->lr / (1 - pow(adam->beta1, (double)step)));
        float correction = (float)sqrt(1 - pow(adam->beta2, (double)step));
        for (size_t i = 0; i < count; i++) {
            mean[i] += (float)(1 - adam->beta1) * (gradient[i] - mean[i]);
            square[i] = square[i] * (float)adam->beta2 +
                        (float)(1 - adam->beta2) * gradient[i] * gradient[i];
            weights[i] = weights[i] * shrink +
                         -rate * mean[i] / (sqrtf(square[i]) / correction + (float)adam->eps);
        }
    }
}

void sv_bench_train(enum sv_dtype dtype, const struct sv_bench_training *training, void *values,
                    size_t count)
{
    float weights[BLOCK_FLOATS], gradient[BLOCK_FLOATS];
    widen(dtype, values, weights, count);
    sum_wide(dtype, 0, training->workers, values, gradient, count);
    if (training->optimizer.kind == SV_SGD)
        train_sgd(training, gradient, weights, count);
    else
        train_adam(training, gradient, weights, count);
    narrow(dtype, weights, values, count);
}

void sv_bench_invent(enum sv_dtype dtype, uint64_t offset, void *values, size_t bytes)
{
    /* Fixing all but the last bit of each exponent puts a float's size between 0.5 and 2. */
    static const struct {
        uint64_t fixed, to;
    } bits[SV_DTYPE_COUNT] = {
        [SV_FLOAT32] = { 0x7f0000007f000000, 0x3f0000003f000000 },
        [SV_FLOAT16] = { 0x7800780078007800, 0x3800380038003800 },
        [SV_BFLOAT16] = { 0x7f007f007f007f00, 0x3f003f003f003f00 },
        [SV_FLOAT64] = { 0x7fe0000000000000, 0x3fe0000000000000 },
        [SV_BOOL] = { 0xfefefefefefefefe, 0 },
    };
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15; /* its multiples never repeat */
    for (size_t at = 0; at < bytes; at += sizeof(uint64_t)) {
        uint64_t word = ((offset + at) / sizeof word + 1) * golden_ratio;
        word = ((word ^ word >> 32) & ~bits[dtype].fixed) | bits[dtype].to;
        memcpy((char *)values + at, &word, sizeof word);
    }
}

uint64_t sv_bench_reordering_ulps(enum sv_dtype dtype, int workers)
{
    if (!is_summed_float(dtype))
        return 0;
    /* An element's terms share a sign, so each addition is off by half a step of the result at
     * most; steps halve below a power of two. 16-bit sums differ only in their last rounding. */
    return sv_dtype_accumulator(dtype) != dtype ? 1 : 2 * (uint64_t)workers;
}

static uint64_t element_bits(enum sv_dtype dtype, const void *values, size_t index)
{
    uint64_t bits = 0;
    memcpy(&bits, (const char *)values + index * sv_dtype_size(dtype), sv_dtype_size(dtype));
    return bits;
}

static double element_value(enum sv_dtype dtype, const void *values, size_t index)
{
    if (dtype == SV_FLOAT64)
        return ((const double *)values)[index];
    float value = 0;
    widen(dtype, (const char *)values + index * sv_dtype_size(dtype), &value, 1);
    return value;
}

size_t sv_bench_find_mismatch(enum sv_dtype dtype, const void *got, const void *expected,
                              size_t count, uint64_t ulps)
{
    if (memcmp(got, expected, count * sv_dtype_size(dtype)) == 0)
        return count;
    for (size_t i = 0; i < count; i++) {
        uint64_t a = element_bits(dtype, got, i), b = element_bits(dtype, expected, i);
        bool got_nan = is_summed_float(dtype) && isnan(element_value(dtype, got, i));
        bool expected_nan = is_summed_float(dtype) && isnan(element_value(dtype, expected, i));
        if (got_nan != expected_nan || (!got_nan && (a > b ? a - b : b - a) > ulps))
            return i;
    }
    return count;
}

size_t sv_bench_find_drift(enum sv_dtype dtype, const struct sv_bench_training *training,
                           const void *start, const void *got, const void *expected, size_t count)
{
    /* Each step may round the other way, and a 16-bit gradient may have been rounded on its way. A
     * weight can pass through 0, so this is a share of all the sizes that it has had. */
    double share = (double)(training->steps + (uint64_t)training->workers) * 0x1p-22 +
                   (dtype == SV_BFLOAT16  ? 0x1p-6
                    : dtype == SV_FLOAT16 ? 0x1p-9
                                          : 0);
    for (size_t i = 0; i < count; i++) {
        double a = element_value(dtype, got, i), b = element_value(dtype, expected, i);
        double room = share * (fabs(element_value(dtype, start, i)) + fabs(b));
        if (isfinite(b) ? !(fabs(a - b) <= room) : isfinite(a))
            return i;
    }
    return count;
}

const char *sv_bench_value_text(enum sv_dtype dtype, const void *values, size_t index,
                                char text[SV_BENCH_VALUE_TEXT_BYTES])
{
    uint64_t bits = element_bits(dtype, values, index);
    if (is_summed_float(dtype))
        snprintf(text, SV_BENCH_VALUE_TEXT_BYTES, "%.9g (0x%" PRIx64 ")",
                 element_value(dtype, values, index), bits);
    else
        snprintf(text, SV_BENCH_VALUE_TEXT_BYTES, "0x%" PRIx64, bits);
    return text;
}
