/* The kernel that runs a program. Its sums give the CPU's bits, so build it with --fmad=false.
 *
 * Blocks take the actions' parts in order, from a counter, and each part waits until those before
 * its action are done. So a program ends however few of its blocks the GPU runs at once. */
#include "src/kernels/gpu_combine.cuh"
#include "src/kernels/gpu_tile.cuh"
#include "src/kernels/program.h"

namespace
{

constexpr uint32_t MASK_BITS = 64;
constexpr uint32_t REPORTER = MASK_BITS; /* a thread that has no doorbell */
constexpr uint32_t LOOKS_PER_ALARM = 16;

struct state {
    uint32_t taken, done, left; /* parts, and blocks; the last to leave zeroes all three */
    uint32_t has_failed, turn;
    uint64_t calls;
    uintptr_t fetched;
};
static_assert(sizeof(state) <= SV_PROGRAM_STATE_BYTES);
static_assert(sizeof(sv_program) <= SV_GPU_LIST_THREADS * sizeof(uint64_t));

/* A thread's copy of the state's has_failed, turn and calls. */
struct progress {
    uint32_t has_failed, turn;
    uint64_t calls;
};

template <typename T> DEVICE volatile T &uncached(T &value)
{
    return value;
}

/* __threadfence_system would also order these among all threads, which takes far longer. */
DEVICE uint64_t acquire(const uint64_t *word)
{
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
}

DEVICE uint32_t acquire_on_gpu(const uint32_t *word)
{
    uint32_t value;
    asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
    return value;
}

DEVICE void release()
{
    asm volatile("fence.acq_rel.sys;" ::: "memory");
}

DEVICE volatile state &state_of(const sv_program &program)
{
    return *static_cast<state *>(program.state);
}

/* This thread's doorbell, or NULL. */
DEVICE uint64_t *bell_of(const sv_bell_set &bells)
{
    bool has_one = threadIdx.x < MASK_BITS && (bells.mask >> threadIdx.x & 1) != 0;
    return has_one ? bells.first + uint64_t(threadIdx.x) * bells.stride : nullptr;
}

DEVICE uint32_t slot_of(const sv_program_action &action, const progress &now)
{
    return action.slotted != SV_SLOTTED_NO ? (action.turn + now.turn) % 2 : 0;
}

/* Only the signal, so that a failure stays. */
DEVICE void store_signal(uint64_t *bell, const sv_program_action &action, uint32_t slot,
                         uint32_t signal)
{
    if (action.slotted != SV_SLOTTED_NO)
        uncached(reinterpret_cast<uint16_t *>(bell)[slot]) = signal;
    else
        uncached(*reinterpret_cast<uint32_t *>(bell)) = signal;
}

DEVICE void begin_call(const sv_program &program, const sv_program_action &action, progress &now)
{
    now.calls++;
    if (threadIdx.x != REPORTER)
        return;
    state_of(program).calls = now.calls;
    for (int i = 0; i < SV_CALL_NOTE_WORDS && !now.has_failed; i++)
        uncached(program.report->note[i]) = action.note[i];
    uncached(program.report->begun) = now.calls;
}

DEVICE bool is_alarm_due(const sv_program &program, const progress &now)
{
    const uint64_t alarm = uncached(*program.alarm);
    return alarm != 0 && alarm <= now.calls;
}

/* Each read crosses PCIe, so another warp makes the one look at the alarm that is always due. */
DEVICE void await(const sv_program &program, const sv_program_action &action, progress &now)
{
    uint64_t *bell = bell_of(action.bells);
    const uint32_t slot = slot_of(action, now), shift = slot * SV_SLOT_SIGNAL_BITS;
    const uint64_t others = action.slotted != SV_SLOTTED_NO ? 0xffff0000U >> shift : 0;
    bool fails = threadIdx.x == REPORTER && is_alarm_due(program, now);
    if (bell != nullptr) {
        uint64_t word;
        for (uint32_t looks = 1; (word = acquire(bell) & ~others) == 0; looks++)
            if (looks % LOOKS_PER_ALARM == 0 && is_alarm_due(program, now))
                break;
        fails = word != action.bells.signal << shift;
        store_signal(bell, action, slot, 0);
    }
    now.has_failed = __syncthreads_or(fails);
    if (now.has_failed && threadIdx.x == REPORTER) {
        state_of(program).has_failed = true;
        uncached(program.report->failed) = now.calls;
    }
}

DEVICE void send_signal(const sv_program_action &action, const progress &now)
{
    uint64_t *bell = bell_of(action.bells);
    if (bell == nullptr)
        return;
    release();
    store_signal(bell, action, slot_of(action, now), action.bells.signal);
}

/* By one thread, because blocks that read one place across PCIe take 1.5 us each, in turn. */
DEVICE void fetch(const sv_program &program, char *const *address)
{
    if (threadIdx.x == 0)
        state_of(program).fetched = uintptr_t(uncached(*address));
}

/* Small copies that are side by side begin at different warps. */
DEVICE void copy_part(const sv_program &program, uint32_t index, uint64_t offset, uint32_t part,
                      uint32_t parts)
{
    const sv_gpu_copy &copy = program.actions[index].copy;
    uintptr_t to = copy.to != nullptr ? uintptr_t(copy.to) : state_of(program).fetched;
    uintptr_t from = copy.from != nullptr ? uintptr_t(copy.from) : state_of(program).fetched;
    if (program.actions[index].slotted == SV_SLOTTED_TARGET)
        to += offset;
    else
        from += offset;
    const uint64_t row_tiles = (copy.run_bytes + TILE_BYTES - 1) / TILE_BYTES;
    const uint32_t warp = (threadIdx.x / LANES + index * uint32_t(row_tiles)) % BLOCK_WARPS;
#pragma unroll 1
    for (uint64_t tile = part * BLOCK_WARPS + warp; tile < copy.rows * row_tiles;
         tile += parts * BLOCK_WARPS) {
        const uint64_t row = copy.rows == 1 ? 0 : tile / row_tiles;
        const uint64_t at = (tile - row * row_tiles) * TILE_BYTES;
        copy_tile(to + row * copy.to_stride + at, from + row * copy.from_stride + at,
                  min(copy.run_bytes - at, uint64_t(TILE_BYTES)));
    }
}

/* A sum, as gpu_combine.cuh takes it. */
struct terms {
    const sv_program_sum &sum;
    const char *others;
    uint32_t in_count, divisor;
    sv_combine combine;
    bool divide;
};

DEVICE sv_operand operand_of(const terms &job, uint32_t index)
{
    const sv_program_sum &sum = job.sum;
    const char *other = job.others + (index - (index > sum.own)) * sum.stride;
    return { const_cast<char *>(index == sum.own ? sum.own_term : other) };
}

template <typename T>
DEVICE void sum_as(const terms &job, uint64_t count, uint32_t part, uint32_t parts)
{
    constexpr int N = SV_GPU_VECTOR_BYTES / sizeof(T);
#pragma unroll 1
    for (uint64_t at = (part * blockDim.x + threadIdx.x) * N; at < count;
         at += parts * blockDim.x * N) {
        const place where = { 0, int64_t(at), 0, int(min(count - at, uint64_t(N))) };
        if constexpr (std::is_same_v<T, uint8_t>)
            store({ job.sum.out }, where, combine_bits<N>(job, where));
        else
            store({ job.sum.out }, where, narrow<T, N>(combine_inputs<T, N>(job, where)));
    }
}

DEVICE void sum_part(const sv_program_sum &sum, uint64_t offset, uint32_t part, uint32_t parts)
{
    const terms job = {
        sum,         sum.terms + offset,      sum.term_count,
        sum.divisor, sv_combine(sum.combine), sum.op == SV_OP_AVG && sum.divisor > 1
    };
    if (sum.combine >= SV_COMBINE_AND)
        sum_as<uint8_t>(job, sum.count * sum.element_bytes, part, parts);
    else if (sum.dtype == SV_FLOAT32)
        sum_as<float>(job, sum.count, part, parts);
    else if (sum.dtype == SV_FLOAT16)
        sum_as<__half>(job, sum.count, part, parts);
    else if (sum.dtype == SV_BFLOAT16)
        sum_as<__nv_bfloat16>(job, sum.count, part, parts);
    else if (sum.dtype == SV_FLOAT64)
        sum_as<double>(job, sum.count, part, parts);
    else if (sum.dtype == SV_INT32)
        sum_as<int32_t>(job, sum.count, part, parts);
    else
        sum_as<int64_t>(job, sum.count, part, parts);
}

/* Elements are aligned to their size, so a byte's address gives its place in the pattern. */
DEVICE void fill_with_nan(const sv_program_guard &guard)
{
    constexpr uint64_t WORD = sizeof(guard.pattern);
    const uint64_t words = guard.bytes / WORD + 2; /* the most that a run touches */
    for (uint64_t i = threadIdx.x; i < words * (guard.repeats + 1); i += blockDim.x) {
        const uint64_t start = uintptr_t(guard.data) + i / words * guard.stride;
        const uint64_t end = start + guard.bytes, at = (start / WORD + i % words) * WORD;
        if (at >= start && at + WORD <= end)
            *reinterpret_cast<uint64_t *>(at) = guard.pattern;
        else
            for (uint64_t byte = max(at, start); byte < min(at + WORD, end); byte++)
                *reinterpret_cast<uint8_t *>(byte) = guard.pattern >> 8 * (byte - at);
    }
}

/* The host reads the ticket first, and may then let go of the buffers. */
DEVICE void end_call(const sv_program &program, const sv_program_action &action, progress &now)
{
    const uint64_t ticket = action.ticket;
    now.turn += action.turn;
    if (threadIdx.x != REPORTER)
        return;
    state_of(program).turn = now.turn;
    uncached(program.report->ended) = now.calls;
    if (ticket == 0)
        return;
    release();
    uncached(now.has_failed ? program.report->failed_ticket : program.report->good_ticket) = ticket;
    uncached(program.report->passed) = ticket;
}

DEVICE void act(const sv_program &program, uint32_t index, uint32_t part, progress &now)
{
    const sv_program_action &action = program.actions[index];
    const uint32_t parts = max(action.parts, 1);
    const uint64_t offset = slot_of(action, now) * program.slot_bytes;
    const bool has_failed = now.has_failed;
    if (action.kind == SV_ACTION_BEGIN)
        begin_call(program, action, now);
    else if (action.kind == SV_ACTION_END)
        end_call(program, action, now);
    else if (action.kind == SV_ACTION_GUARD && has_failed)
        fill_with_nan(action.guard);
    else if (action.kind == SV_ACTION_AWAIT && !has_failed)
        await(program, action, now);
    else if (action.kind == SV_ACTION_SIGNAL && !has_failed)
        send_signal(action, now);
    else if (action.kind == SV_ACTION_COPY && !has_failed)
        copy_part(program, index, offset, part, parts);
    else if (action.kind == SV_ACTION_FETCH && !has_failed)
        fetch(program, action.address);
    else if (action.kind == SV_ACTION_SUM && !has_failed)
        sum_part(action.sum, offset, part, parts);
}

/* How far a block has read the program. */
struct cursor {
    uint32_t action;
    uint32_t first;   /* the number of that action's first part */
    uint32_t awaited; /* how many parts it waits for */
};

DEVICE void seek(const sv_program &program, cursor &at, uint32_t part)
{
    while (part >= at.first + program.actions[at.action].parts) {
        at.first += program.actions[at.action++].parts;
        if (!program.actions[at.action].is_beside)
            at.awaited = at.first;
    }
}

/* Whether a block's threads must meet after this action, before the next. A wait ends with that. */
DEVICE bool needs_barrier(const sv_program &program, uint32_t index, const progress &now)
{
    const sv_program_action &action = program.actions[index], &next = program.actions[index + 1];
    if (action.kind == SV_ACTION_BEGIN)
        return next.kind == SV_ACTION_SIGNAL;
    if (action.kind == SV_ACTION_GUARD)
        return now.has_failed;
    return action.kind != SV_ACTION_AWAIT && action.kind != SV_ACTION_SIGNAL && !next.is_beside;
}

DEVICE void run_part(const sv_program &program, uint32_t index, uint32_t part, progress now)
{
#pragma unroll 1
    for (;; index++) {
        act(program, index, part, now);
        if (index + 1 == program.count || program.actions[index + 1].parts != 0)
            return;
        if (needs_barrier(program, index, now))
            __syncthreads();
    }
}

/* All threads fetch the program at once. Action by action, each would miss the constant cache. */
DEVICE void load_program(sv_program &program, const sv_program &given)
{
    const uint32_t bytes = offsetof(sv_program, actions) + given.count * sizeof(sv_program_action);
    if (threadIdx.x * sizeof(uint64_t) < bytes)
        reinterpret_cast<uint64_t *>(&program)[threadIdx.x] =
            reinterpret_cast<const uint64_t *>(&given)[threadIdx.x];
}

__global__ void __launch_bounds__(SV_GPU_LIST_THREADS, 1)
    sv_run_program(const __grid_constant__ sv_program given)
{
    __shared__ sv_program program;
    __shared__ progress now;
    __shared__ cursor found;
    __shared__ uint32_t taken;
    state *counters = static_cast<state *>(given.state);
    const bool is_alone = gridDim.x == 1, leads = threadIdx.x == SV_GPU_LIST_THREADS - 1;
    load_program(program, given);
    if (!is_alone)
        __syncthreads();
    cursor at = {};
    for (;;) {
        if (leads) {
            taken = is_alone ? 0 : atomicAdd(&counters->taken, 1);
            if (!is_alone && taken < given.parts) {
                seek(program, at, taken);
                while (acquire_on_gpu(&counters->done) < at.awaited)
                    continue;
            }
            found = at;
            now = { state_of(given).has_failed, state_of(given).turn, state_of(given).calls };
        }
        __syncthreads();
        if (taken >= given.parts)
            break;
        run_part(program, found.action, taken - found.first, now);
        if (is_alone)
            return;
        __syncthreads();
        if (leads) {
            asm volatile("fence.acq_rel.gpu;" ::: "memory"); /* a signal's own fence widens it */
            atomicAdd(&counters->done, 1);
        }
    }
    if (leads && atomicAdd(&counters->left, 1) == gridDim.x - 1)
        counters->taken = counters->done = counters->left = 0;
}

} // namespace

const void *const sv_gpu_program_kernel = (const void *)sv_run_program;
