/* The adjacent elements that a GPU thread takes: loading, converting and storing them. */
#ifndef SV_KERNELS_GPU_GROUP_CUH
#define SV_KERNELS_GPU_GROUP_CUH

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

#include "src/kernels/gpu_job.h"

#define DEVICE static __device__ __forceinline__

/* An operand of SV_FORMAT_MIXED. */
struct any_float {
};

template <typename T>
constexpr bool is_narrow = std::is_same_v<T, __half> || std::is_same_v<T, __nv_bfloat16>;
template <typename T> constexpr bool is_mixed = std::is_same_v<T, any_float>;
template <typename T> using accumulator = std::conditional_t<is_narrow<T> || is_mixed<T>, float, T>;

/* N adjacent elements. */
template <typename T, int N> struct group {
    T at[N];
};

/* The same as whole vectors, which need not have arrived until they are unpacked. */
template <typename T, int N> struct packed {
    using word = std::conditional_t<N * sizeof(T) == sizeof(uint2), uint2, uint4>;
    word words[N * sizeof(T) / sizeof(word)];
};

/* Where a group starts. At a row's ends, only its elements from begin to end are in the row. */
struct place {
    uint64_t row;
    int64_t at;
    int begin, end;
};

template <typename To, typename From> DEVICE To same_bits(const From &from)
{
    To to;
    memcpy(&to, &from, sizeof(to));
    return to;
}

template <typename T> DEVICE T *address_of(const sv_operand &operand, place where)
{
    char *row = static_cast<char *>(operand.data) + where.row * operand.stride;
    T *address = reinterpret_cast<T *>(row) + where.at;
    __builtin_assume(__isGlobal(address));
    return address;
}

template <int N, typename T> DEVICE bool is_vectors(const T *address, place where)
{
    return where.end - where.begin == N &&
           uintptr_t(address) % sizeof(typename packed<T, N>::word) == 0;
}

/* Vectors move by intrinsics, which the compiler cannot merge with the other branch. */
template <typename T, int N> DEVICE packed<T, N> load(const sv_operand &operand, place where)
{
    using word = typename packed<T, N>::word;
    const T *from = address_of<T>(operand, where);
    if (is_vectors<N>(from, where)) {
        packed<T, N> bits;
        for (size_t i = 0; i < sizeof(bits) / sizeof(word); i++)
            bits.words[i] = __ldca(reinterpret_cast<const word *>(from) + i);
        return bits;
    }
    group<T, N> values;
    for (int i = 0; i < N; i++)
        values.at[i] = i >= where.begin && i < where.end ? from[i] : T();
    return same_bits<packed<T, N>>(values);
}

template <typename T, int N>
DEVICE void store(const sv_operand &operand, place where, packed<T, N> bits)
{
    using word = typename packed<T, N>::word;
    T *to = address_of<T>(operand, where);
    if (is_vectors<N>(to, where)) {
        for (size_t i = 0; i < sizeof(bits) / sizeof(word); i++)
            __stwb(reinterpret_cast<word *>(to) + i, bits.words[i]);
        return;
    }
    auto values = same_bits<group<T, N>>(bits);
    for (int i = 0; i < N; i++)
        if (i >= where.begin && i < where.end)
            to[i] = values.at[i];
}

template <typename T, int N> DEVICE group<accumulator<T>, N> widen(packed<T, N> bits)
{
    auto values = same_bits<group<T, N>>(bits);
    group<accumulator<T>, N> wide;
    for (int i = 0; i < N; i++)
        wide.at[i] = static_cast<accumulator<T>>(values.at[i]);
    return wide;
}

template <typename T> DEVICE T narrow(accumulator<T> value)
{
    if constexpr (std::is_same_v<T, __half>)
        return isnan(value) ? __ushort_as_half(0x7e00) : __float2half_rn(value);
    else if constexpr (std::is_same_v<T, __nv_bfloat16>)
        return isnan(value) ? __ushort_as_bfloat16(0x7fc0) : __float2bfloat16_rn(value);
    else if constexpr (std::is_same_v<T, float>)
        return isnan(value) ? __uint_as_float(0x7fc00000) : value;
    else if constexpr (std::is_same_v<T, double>)
        return isnan(value) ? __longlong_as_double(0x7ff8000000000000) : value;
    else
        return value;
}

/* What is wide already. */
template <int N> DEVICE group<float, N> widen(group<float, N> wide)
{
    return wide;
}

template <typename T, int N> DEVICE packed<T, N> narrow(group<accumulator<T>, N> wide)
{
    group<T, N> values;
    for (int i = 0; i < N; i++)
        values.at[i] = narrow<T>(wide.at[i]);
    return same_bits<packed<T, N>>(values);
}

/* Call action with a value of the type that stands for dtype among operands of type T. */
template <typename T, typename Action> DEVICE auto with_type(sv_dtype dtype, Action action)
{
    if constexpr (!is_mixed<T>)
        return action(T());
    else if (dtype == SV_FLOAT16)
        return action(__half());
    else if (dtype == SV_BFLOAT16)
        return action(__nv_bfloat16());
    else
        return action(float());
}

#endif
