/* Reduction on the CPU: picks a kernel, sets the floating-point mode and walks the rows. */
#include "src/kernels/cpu.h"

#include "src/base/util.h"
#include "src/kernels/float_mode.h"

#ifdef __x86_64__
#include <xmmintrin.h>

static void finish_streaming(void)
{
    _mm_sfence();
}

static bool is_amd(void)
{
    return __builtin_cpu_is("amd");
}

static sv_cpu_kernels *const kernels[] = { &sv_kernels_portable, &sv_kernels_avx2,
                                           &sv_kernels_avx512 };

enum sv_isa sv_isa_best(void)
{
    /* Every processor with AVX2 has the older F16C, which not every compiler can ask about. */
    if (!__builtin_cpu_supports("avx2"))
        return SV_ISA_PORTABLE;
    bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
                __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("bmi2");
    return wide ? SV_ISA_AVX512 : SV_ISA_AVX2;
}
#else
static void finish_streaming(void)
{
}

static bool is_amd(void)
{
    return false;
}

static sv_cpu_kernels *const kernels[] = { &sv_kernels_portable };

enum sv_isa sv_isa_best(void)
{
    return SV_ISA_PORTABLE;
}
#endif

/* For less, the fence costs more than streaming saves. */
#define STREAM_FROM_BYTES (32 * SV_KIB)

/* An operand up to this size is likely in the cache, where prefetching only costs. */
#define CACHED_BYTES (256 * SV_KIB)

const char *sv_isa_name(enum sv_isa isa)
{
    static const char *const names[] = { "portable", "avx2", "avx512" };
    return (unsigned)isa < SV_COUNT_OF(names) ? names[isa] : "unknown";
}

static uint64_t bytes_of(const struct sv_reduction *r)
{
    return r->rows * r->run * sv_dtype_size(r->dtype);
}

static bool bypasses_cache(const struct sv_reduction *r)
{
    return r->bypass_cache && bytes_of(r) >= STREAM_FROM_BYTES;
}

static bool is_beyond_cache(const struct sv_reduction *r)
{
    return bypasses_cache(r) || bytes_of(r) > CACHED_BYTES;
}

/* From memory, Zen 5 takes 1.4 times as long over AVX-512's batches of 8 cache lines as over AVX2's
 * of 4. */
enum sv_isa sv_isa_for(const struct sv_reduction *reduction)
{
    enum sv_isa best = sv_isa_best();
    return best == SV_ISA_AVX512 && is_amd() && is_beyond_cache(reduction) ? SV_ISA_AVX2 : best;
}

/* An output that is also an input is in the cache already, and streaming it would be slower. */
static uint64_t outputs_to_stream(const struct sv_reduction *r)
{
    uint64_t streamed = 0;
    for (uint32_t out = 0; out < sv_min(r->out_count, 64); out++) {
        bool in_place = false;
        for (uint32_t in = 0; in < r->in_count; in++)
            in_place |= r->in[in].data == r->out[out].data;
        streamed |= (uint64_t)!in_place << out;
    }
    return streamed;
}

static void prepare_step(const struct sv_reduction *r, struct sv_cpu_job *job)
{
    job->keeps_master = r->stepping->new_weights.data != NULL;
    job->streams_state = r->stepping->bypass_cache && bytes_of(r) >= STREAM_FROM_BYTES;
    job->narrow_outputs = r->dtype != SV_FLOAT32;
    for (uint32_t i = 0; i < r->out_count; i++)
        job->narrow_outputs &= r->out[i].dtype == r->dtype;
    job->factors = sv_factors_of(r->stepping);
}

static void walk_rows(enum sv_isa isa, const struct sv_reduction *r, uint64_t begin, uint64_t end)
{
    enum sv_format format = sv_format_of(r);
    sv_cpu_kernel *kernel = (*kernels[isa])[format][sv_combine_of(r->op)];
    uint64_t unit = format == SV_FORMAT_BYTES ? sv_dtype_size(r->dtype) : 1;
    struct sv_cpu_job job = {
        .reduction = *r,
        .streamed = bypasses_cache(r) ? outputs_to_stream(r) : 0,
        /* On AMD, prefetching slows a sum by a sixth, but speeds a copy by a tenth. */
        .prefetch = is_beyond_cache(r) && (!is_amd() || r->in_count == 1),
    };
    const bool custom = r->stepping != NULL && r->stepping->rule.kind == SV_CUSTOM;
    if (r->stepping != NULL && !custom)
        prepare_step(r, &job);

    uint64_t row = begin < r->run ? 0 : begin / r->run;
    for (uint64_t at = begin - row * r->run, left = end - begin; left > 0; row++, at = 0) {
        uint64_t count = sv_min(left, r->run - at);
        if (custom)
            sv_step_custom(kernels[isa], &job, row, at, at + count);
        else
            kernel(&job, row, at * unit, (at + count) * unit);
        left -= count;
    }
    if (job.streamed != 0 || job.streams_state)
        finish_streaming();
}

/* A copy that converts for some outputs only. One that overwrites the input goes last. */
static void copy_to_each(enum sv_isa isa, const struct sv_reduction *r, uint64_t begin,
                         uint64_t end)
{
    struct sv_reduction one = *r;
    const struct sv_operand *in_place = NULL;
    one.out_count = 1;
    for (one.out = r->out; one.out != r->out + r->out_count; one.out++) {
        if (one.out->data == r->in->data)
            in_place = one.out;
        else
            walk_rows(isa, &one, begin, end);
    }
    one.out = in_place;
    if (in_place != NULL)
        walk_rows(isa, &one, begin, end);
}

void sv_reduce_cpu_range(enum sv_isa isa, const struct sv_reduction *reduction, uint64_t begin,
                         uint64_t end)
{
    if (begin == end || !sv_has_effect(reduction))
        return;
    sv_float_mode callers;
    sv_float_mode_enter(&callers);
    if (sv_keeps_bits(reduction) && sv_format_of(reduction) == SV_FORMAT_MIXED)
        copy_to_each(isa, reduction, begin, end);
    else
        walk_rows(isa, reduction, begin, end);
    sv_float_mode_leave(&callers);
}

void sv_reduce_cpu(enum sv_isa isa, const struct sv_reduction *reduction)
{
    sv_reduce_cpu_range(isa, reduction, 0, reduction->rows * reduction->run);
}
