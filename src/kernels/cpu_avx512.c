/* The CPU kernels for AVX-512 F, DQ and BW. Its bfloat16 conversion would flush subnormals. */
#include "src/kernels/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TARGET __attribute__((target("avx512f,avx512dq,avx512bw,bmi2")))
#define MASKED
#define KERNELS sv_kernels_avx512
#include "src/kernels/cpu_vector.h"

INLINE vec join(__m256i low, __m256i high)
{
    return (vec)_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
}

INLINE vec widen_bits(const char *from)
{
    return (vec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i_u *)from));
}

INLINE vec widen_float16(const char *from)
{
    return (vec)_mm512_cvtph_ps(_mm256_loadu_si256((const __m256i_u *)from));
}

INLINE vec narrow_bits(vec low, vec high)
{
    return join(_mm512_cvtepi32_epi16((__m512i)low), _mm512_cvtepi32_epi16((__m512i)high));
}

INLINE vec narrow_float16(vec low, vec high)
{
    return join(_mm512_cvtps_ph((__m512)low, _MM_FROUND_TO_NEAREST_INT),
                _mm512_cvtps_ph((__m512)high, _MM_FROUND_TO_NEAREST_INT));
}

INLINE unsigned any_nan(vec a, vec b)
{
    return _mm512_cmp_ps_mask((__m512)a, (__m512)b, _CMP_UNORD_Q);
}

INLINE vec load_part(const char *from, size_t bytes)
{
    return (vec)_mm512_maskz_loadu_epi8(_bzhi_u64(UINT64_MAX, bytes), from);
}

INLINE void store_part(char *to, vec value, size_t bytes)
{
    _mm512_mask_storeu_epi8(to, _bzhi_u64(UINT64_MAX, bytes), (__m512i)value);
}

INLINE vec_f32 square_root(vec_f32 value)
{
    return _mm512_sqrt_ps(value);
}

INLINE void stream(char *to, vec value)
{
    _mm512_stream_si512((void *)to, (__m512i)value);
}

#include "src/kernels/cpu_template.h"
#endif
