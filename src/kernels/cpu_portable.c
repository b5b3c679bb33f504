/* The CPU kernels for any processor, in the compiler's own vectors. */
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#define VECTOR_BYTES 16
#define TARGET
#define KERNELS sv_kernels_portable
#include "src/kernels/cpu_vector.h"

typedef uint16_t half_vec __attribute__((vector_size(VECTOR_BYTES / 2)));

/* float32 bit patterns. */
#define INFINITY_32 0x7f800000U
#define REBIAS ((127U - 15U) << 23)          /* between the two types' exponents */
#define LEAST_NORMAL_16 ((127U - 14U) << 23) /* 2^-14 */
#define BEYOND_FLOAT16 ((127U + 16U) << 23)  /* 2^16 */
#define ONE_HALF ((127U - 1U) << 23)

INLINE vec splat(uint32_t value)
{
    return (vec){ 0 } + value;
}

/* For values without a sign bit. */
INLINE vec below(vec value, uint32_t limit)
{
    return (vec)((vec_i32)value < (int32_t)limit);
}

INLINE vec widen_bits(const char *from)
{
    half_vec bits;
    memcpy(&bits, from, sizeof(bits));
    return __builtin_convertvector(bits, vec);
}

INLINE vec widen_float16(const char *from)
{
    vec bits = widen_bits(from), size = bits & 0x7fffU;
    vec subnormal = (vec)(__builtin_convertvector((vec_i32)size, vec_f32) * 0x1p-24F);
    vec normal = choose(below(size, 0x7c00), (size << 13) + REBIAS, size << 13 | INFINITY_32);
    return (bits ^ size) << 16 | choose(below(size, 0x400), subnormal, normal);
}

INLINE vec narrow_bits(vec low, vec high)
{
    half_vec halves[2] = { __builtin_convertvector(low, half_vec),
                           __builtin_convertvector(high, half_vec) };
    return load((const char *)halves);
}

INLINE vec round_float16(vec bits)
{
    vec size = bits & 0x7fffffffU;
    /* The last place of 0.5 is 2^-24, a subnormal float16's, so the addition does the rounding. */
    vec subnormal = (vec)((vec_f32)size + 0.5F) - ONE_HALF;
    vec normal = (size - REBIAS + 0xfffU + (size >> 13 & 1U)) >> 13;
    vec finite = choose(below(size, LEAST_NORMAL_16), subnormal, normal);
    vec other = choose(below(size, INFINITY_32 + 1), splat(0x7c00), splat(0x7e00));
    return (bits ^ size) >> 16 | choose(below(size, BEYOND_FLOAT16), finite, other);
}

INLINE vec narrow_float16(vec low, vec high)
{
    return narrow_bits(round_float16(low), round_float16(high));
}

INLINE unsigned any_nan(vec a, vec b)
{
    vec_u64 lanes = (vec_u64)(IS_NAN(vec_f32, a) | IS_NAN(vec_f32, b));
    return (lanes[0] | lanes[1]) != 0;
}

/* The compiler would take one lane at a time, in order to set errno. */
INLINE vec_f32 square_root(vec_f32 value)
{
#if defined(__x86_64__)
    return _mm_sqrt_ps(value);
#elif defined(__aarch64__)
    __asm__("fsqrt %0.4s, %0.4s" : "+w"(value));
    return value;
#else
    for (int lane = 0; lane < LANES; lane++)
        value[lane] = __builtin_sqrtf(value[lane]);
    return value;
#endif
}

INLINE void stream(char *to, vec value)
{
    store(to, value);
}

#include "src/kernels/cpu_template.h"
