/* Combining a thread's elements of all inputs. A Job has in_count, combine, divide and divisor, as
 * sv_gpu_job does, and an operand_of. */
#ifndef SV_KERNELS_GPU_COMBINE_CUH
#define SV_KERNELS_GPU_COMBINE_CUH

#include "src/kernels/gpu_group.cuh"

constexpr int LOADS_IN_FLIGHT = 4;

template <typename A> DEVICE bool goes_before(A a, A b)
{
    if constexpr (std::is_integral_v<A>)
        return a < b;
    else
        return a < b || (a == b && signbit(a));
}

template <typename A, int N>
DEVICE void combine(sv_combine how, group<A, N> &result, const group<A, N> &term)
{
    /* Only unsigned integers are sure to wrap. */
    using W = typename std::conditional_t<std::is_integral_v<A>, std::make_unsigned<A>,
                                          std::common_type<A>>::type;
    if (how == SV_COMBINE_ADD) {
        for (int i = 0; i < N; i++)
            result.at[i] = W(result.at[i]) + W(term.at[i]);
    } else if (how == SV_COMBINE_MULTIPLY) {
        for (int i = 0; i < N; i++)
            result.at[i] = W(result.at[i]) * W(term.at[i]);
    } else {
        for (int i = 0; i < N; i++) {
            A a = result.at[i], b = term.at[i];
            bool wins = how == SV_COMBINE_MAX ? goes_before(a, b) : goes_before(b, a);
            result.at[i] = wins || b != b ? b : a;
        }
    }
}

template <typename T, int N, typename Job>
DEVICE group<accumulator<T>, N> combine_inputs(const Job &job, place where)
{
    /* Widening waits for its load, so it is put off wherever the type is known. */
    auto fetch = [&](uint32_t index) {
        sv_operand in = operand_of(job, index);
        if constexpr (is_mixed<T>)
            return with_type<T>(
                in.dtype, [&](auto type) { return widen(load<decltype(type), N>(in, where)); });
        else
            return load<T, N>(in, where);
    };
    constexpr int batch = is_mixed<T> ? LOADS_IN_FLIGHT / 2 : LOADS_IN_FLIGHT;
    using A = accumulator<T>;
    group<A, N> result = {};
#pragma unroll 1
    for (uint32_t first = 0; first < job.in_count; first += batch) {
        decltype(fetch(0)) terms[batch];
#pragma unroll
        for (int i = 0; i < batch; i++)
            if (first + i < job.in_count)
                terms[i] = fetch(first + i);
#pragma unroll
        for (int i = 0; i < batch; i++)
            if (first + i == 0)
                result = widen(terms[i]);
            else if (first + i < job.in_count)
                combine(job.combine, result, widen(terms[i]));
    }
    if (job.divide)
        for (int i = 0; i < N; i++)
            result.at[i] /= std::conditional_t<std::is_integral_v<A>, int64_t, A>(job.divisor);
    return result;
}

/* A bitwise op on N bytes, which it takes as whole words. */
template <int N, typename Job> DEVICE packed<uint8_t, N> combine_bits(const Job &job, place where)
{
    using words = group<uint32_t, N / sizeof(uint32_t)>;
    auto result = same_bits<words>(load<uint8_t, N>(operand_of(job, 0), where));
#pragma unroll 1
    for (uint32_t in = 1; in < job.in_count; in++) {
        auto term = same_bits<words>(load<uint8_t, N>(operand_of(job, in), where));
        for (size_t i = 0; i < N / sizeof(uint32_t); i++)
            result.at[i] = job.combine == SV_COMBINE_AND  ? result.at[i] & term.at[i]
                           : job.combine == SV_COMBINE_OR ? result.at[i] | term.at[i]
                                                          : result.at[i] ^ term.at[i];
    }
    return same_bits<packed<uint8_t, N>>(result);
}

#endif
