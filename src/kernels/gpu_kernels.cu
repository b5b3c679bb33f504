/* The GPU's reduction kernels. They give the CPU's bits, so build them with --fmad=false. */
#include "src/kernels/gpu_combine.cuh"

using floats = float;

DEVICE float square_root(float value)
{
    return __fsqrt_rn(value);
}

#define INLINE DEVICE
#include "src/kernels/formulas.h"

DEVICE sv_operand operand_of(const sv_gpu_job &job, uint32_t index)
{
    return job.table != nullptr ? job.table[index] : job.operands[index];
}

namespace
{

/* Bounds the registers, so that enough loads are in flight to fill the memory bus. */
template <typename T> constexpr int resident_blocks = is_narrow<T> ? 5 : 6;

/* A copy that converts for some outputs and keeps the input's bits for the others. */
template <typename T, int N> DEVICE void copy_group(const sv_gpu_job &job, place where)
{
    packed<T, N> values = load<T, N>(operand_of(job, 0), where);
#pragma unroll 1
    for (uint32_t i = 0; i < job.out_count; i++) {
        sv_operand out = operand_of(job, 1 + i);
        if (out.dtype == job.dtype)
            store(out, where, values);
        else if constexpr (!std::is_integral_v<T>)
            with_type<any_float>(out.dtype, [&](auto type) {
                store(out, where, narrow<decltype(type), N>(widen(values)));
            });
    }
}

template <int N> DEVICE void reduce_bits(const sv_gpu_job &job, place where)
{
    packed<uint8_t, N> result = combine_bits<N>(job, where);
#pragma unroll 1
    for (uint32_t i = 0; i < job.out_count; i++)
        store(operand_of(job, job.in_count + i), where, result);
}

template <typename T, int N>
DEVICE void write_outputs(const sv_gpu_job &job, place where, group<accumulator<T>, N> sum)
{
    if constexpr (is_mixed<T>) {
        sum = with_type<T>(job.dtype,
                           [&](auto type) { return widen(narrow<decltype(type), N>(sum)); });
    }
#pragma unroll 1
    for (uint32_t i = 0; i < job.out_count; i++) {
        sv_operand out = operand_of(job, job.in_count + i);
        with_type<T>(out.dtype,
                     [&](auto type) { store(out, where, narrow<decltype(type), N>(sum)); });
    }
}

/* Returns false for a thread beyond the last group. */
template <int N> DEVICE bool find_place(const sv_gpu_job &job, place &where)
{
    uint64_t index = uint64_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= job.rows * job.row_groups)
        return false;
    uint64_t row = job.rows == 1 ? 0 : index / job.row_groups;
    int64_t at = int64_t(index - row * job.row_groups) * N - job.shift;
    where = { row, at, at < 0 ? int(-at) : 0, int(min(int64_t(job.run) - at, int64_t(N))) };
    return true;
}

template <typename T>
__global__ void __launch_bounds__(SV_GPU_BLOCK_THREADS, resident_blocks<T>)
    sv_reduce(const __grid_constant__ sv_gpu_job job)
{
    constexpr int N = SV_GPU_VECTOR_BYTES / (is_mixed<T> ? sizeof(__half) : sizeof(T));
    place where;
    if (!find_place<N>(job, where))
        return;
    if constexpr (std::is_same_v<T, uint8_t>) /* a bitwise op on one input is a copy too */
        job.in_count == 1 ? copy_group<T, N>(job, where) : reduce_bits<N>(job, where);
    else if (!is_mixed<T> || !job.keep_bits)
        write_outputs<T, N>(job, where, combine_inputs<T, N>(job, where));
    else if constexpr (is_mixed<T>)
        with_type<T>(job.dtype, [&](auto type) { copy_group<decltype(type), N>(job, where); });
}

__global__ void __launch_bounds__(SV_GPU_BLOCK_THREADS, resident_blocks<float>)
    sv_reduce_and_step(const __grid_constant__ sv_gpu_job job)
{
    constexpr int N = SV_GPU_VECTOR_BYTES / sizeof(float);
    const sv_gpu_stepping &stepping = job.stepping;
    const sv_formula formula = stepping.factors.formula;
    place where;
    if (!find_place<N>(job, where))
        return;

    /* These loads are in flight while the inputs are combined. */
    group<float, N> weights = widen(load<float, N>(stepping.weights, where));
    group<float, N> states[SV_FORMULA_MAX_STATES] = {};
#pragma unroll
    for (int s = 0; s < SV_FORMULA_MAX_STATES; s++)
        if (s < formula)
            states[s] = widen(load<float, N>(stepping.state[s], where));
    const group<float, N> gradient = combine_inputs<any_float, N>(job, where);

#pragma unroll
    for (int i = 0; i < N; i++)
        weights.at[i] = apply_formula(formula, &stepping.factors, gradient.at[i], weights.at[i],
                                      &states[0].at[i], &states[1].at[i]);
#pragma unroll
    for (int s = 0; s < SV_FORMULA_MAX_STATES; s++)
        if (s < formula)
            store(stepping.new_state[s], where, narrow<float, N>(states[s]));
    if (stepping.new_weights.data != nullptr)
        store(stepping.new_weights, where, narrow<float, N>(weights));
    write_outputs<any_float, N>(job, where, weights);
}

__global__ void sv_fill_table(const __grid_constant__ sv_gpu_job job)
{
    job.table[threadIdx.x] = job.operands[threadIdx.x];
}

} // namespace

const void *const sv_gpu_reduce_kernels[SV_FORMAT_COUNT] = {
    (const void *)sv_reduce<float>,         (const void *)sv_reduce<__half>,
    (const void *)sv_reduce<__nv_bfloat16>, (const void *)sv_reduce<double>,
    (const void *)sv_reduce<int32_t>,       (const void *)sv_reduce<int64_t>,
    (const void *)sv_reduce<any_float>,     (const void *)sv_reduce<uint8_t>,
    (const void *)sv_reduce_and_step,
};
const void *const sv_gpu_table_kernel = (const void *)sv_fill_table;
