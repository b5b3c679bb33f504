/* The CPU kernels for AVX2 with F16C. */
#include "src/kernels/cpu.h"

#ifdef __x86_64__
#include <immintrin.h>

#define VECTOR_BYTES 32
#define TARGET __attribute__((target("avx2,f16c")))
#define KERNELS sv_kernels_avx2
#include "src/kernels/cpu_vector.h"

INLINE vec widen_bits(const char *from)
{
    return (vec)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i_u *)from));
}

INLINE vec widen_float16(const char *from)
{
    return (vec)_mm256_cvtph_ps(_mm_loadu_si128((const __m128i_u *)from));
}

INLINE vec narrow_bits(vec low, vec high)
{
    __m256i interleaved = _mm256_packus_epi32((__m256i)low, (__m256i)high);
    return (vec)_mm256_permute4x64_epi64(interleaved, _MM_SHUFFLE(3, 1, 2, 0));
}

INLINE vec narrow_float16(vec low, vec high)
{
    return (vec)_mm256_set_m128i(_mm256_cvtps_ph((__m256)high, _MM_FROUND_TO_NEAREST_INT),
                                 _mm256_cvtps_ph((__m256)low, _MM_FROUND_TO_NEAREST_INT));
}

INLINE unsigned any_nan(vec a, vec b)
{
    return (unsigned)_mm256_movemask_ps(_mm256_cmp_ps((__m256)a, (__m256)b, _CMP_UNORD_Q));
}

INLINE vec_f32 square_root(vec_f32 value)
{
    return _mm256_sqrt_ps(value);
}

INLINE void stream(char *to, vec value)
{
    _mm256_stream_si256((__m256i *)to, (__m256i)value);
}

#include "src/kernels/cpu_template.h"
#endif
