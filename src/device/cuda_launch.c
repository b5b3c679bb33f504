/* The GPU's kernels from the host: loads them, describes the work to one and launches it. */
#include "src/base/error.h"
#include "src/base/util.h"
#include "src/device/cuda_context.h"
#include "src/kernels/float_mode.h"
#include "src/kernels/gpu_job.h"

#define MAX_LIST_BLOCKS 128 /* enough to fill the memory bus */
/* One block does the shares of so many sooner than they could take their turns in a program. */
#define LONE_BLOCK_SHARES 4

static uint64_t unit_bytes(enum sv_format format, enum sv_dtype dtype)
{
    return format == SV_FORMAT_BYTES ? 1 : sv_dtype_size(dtype);
}

/* Groups begin where the leading operand's vectors do; the other operands usually match it. */
static void choose_groups(const struct sv_reduction *r, enum sv_format format,
                          struct sv_gpu_job *job)
{
    const struct sv_operand *lead = sv_leading_operand(r);
    enum sv_dtype fills_vector = format == SV_FORMAT_MIXED ? SV_FLOAT16 : r->dtype;
    if (format == SV_FORMAT_STEPPING)
        fills_vector = SV_FLOAT32;
    uint64_t width = SV_GPU_VECTOR_BYTES / unit_bytes(format, fills_vector);
    job->shift = (uintptr_t)lead->data / unit_bytes(format, lead->dtype) % width;
    job->row_groups = sv_div_up(job->run + job->shift, width);
}

/* Returns how many operands, from first on, the job now holds. */
static uint32_t take_operands(const struct sv_reduction *r, uint32_t first, struct sv_gpu_job *job)
{
    uint32_t count = sv_min(r->in_count + r->out_count - first, SV_GPU_JOB_OPERANDS);
    for (uint32_t i = first; i < first + count; i++)
        job->operands[i - first] = i < r->in_count ? r->in[i] : r->out[i - r->in_count];
    return count;
}

static void take_stepping(const struct sv_stepping *stepping, struct sv_gpu_stepping *taken)
{
    sv_float_mode callers;
    sv_float_mode_enter(&callers);
    taken->factors = sv_factors_of(stepping);
    sv_float_mode_leave(&callers);
    taken->weights = stepping->weights;
    taken->new_weights = stepping->new_weights;
    for (int i = 0; i < SV_FORMULA_MAX_STATES; i++) {
        taken->state[i] = stepping->state[i];
        taken->new_state[i] = stepping->new_state[i];
    }
}

static int launch(struct sv_gpu *gpu, void *stream, const void *kernel, uint64_t threads,
                  struct sv_gpu_job *job)
{
    dim3 grid = { sv_div_up(threads, SV_GPU_BLOCK_THREADS), 1, 1 };
    dim3 block = { sv_min(threads, SV_GPU_BLOCK_THREADS), 1, 1 };
    return SV_CUDA(gpu, cudaLaunchKernel, kernel, grid, block, (void *[]){ job }, 0, stream);
}

/* Kernels fill the table: a copy from the caller's unpinned arrays could wait for the stream. */
static int launch_with_table(struct sv_gpu *gpu, void *stream, const void *kernel,
                             const struct sv_reduction *r, struct sv_gpu_job *job)
{
    const uint32_t count = r->in_count + r->out_count;
    void *table;
    SV_TRY(SV_CUDA(gpu, cudaMallocAsync, &table, count * sizeof(struct sv_operand), stream));
    int status = SV_OK;
    for (uint32_t first = 0; first < count && status == SV_OK; first += SV_GPU_JOB_OPERANDS) {
        job->table = (struct sv_operand *)table + first;
        status = launch(gpu, stream, sv_gpu_table_kernel, take_operands(r, first, job), job);
    }
    job->table = table;
    if (status == SV_OK)
        status = launch(gpu, stream, kernel, job->rows * job->row_groups, job);
    int freed = SV_CUDA(gpu, cudaFreeAsync, table, stream);
    return status == SV_OK ? freed : status;
}

static int launch_reduction(struct sv_gpu *gpu, void *stream, const struct sv_reduction *r)
{
    enum sv_format format = sv_format_of(r);
    const void *kernel = sv_gpu_reduce_kernels[format];
    struct sv_gpu_job job = {
        .dtype = r->dtype,
        .combine = sv_combine_of(r->op),
        .divide = r->op == SV_OP_AVG,
        .keep_bits = sv_keeps_bits(r),
        .divisor = r->divisor,
        .in_count = r->in_count,
        .out_count = r->out_count,
        .rows = r->rows,
        .run = r->run * (format == SV_FORMAT_BYTES ? sv_dtype_size(r->dtype) : 1),
    };
    choose_groups(r, format, &job);
    if (r->stepping != NULL)
        take_stepping(r->stepping, &job.stepping);
    if (take_operands(r, 0, &job) < r->in_count + r->out_count)
        return launch_with_table(gpu, stream, kernel, r, &job);
    return launch(gpu, stream, kernel, job.rows * job.row_groups, &job);
}

int sv_cuda_reduce(struct sv_gpu *gpu, void *stream, const struct sv_reduction *reduction)
{
    if (reduction->stepping != NULL && reduction->stepping->rule.kind == SV_CUSTOM)
        return sv_fail(SV_EINVAL, "the custom update \"%s\" cannot run on a GPU",
                       reduction->stepping->rule.update);
    if (reduction->rows == 0 || reduction->run == 0 || !sv_has_effect(reduction))
        return SV_OK;
    int rc = SV_ON_GPU(gpu, launch_reduction(gpu, stream, reduction));
    if (rc != SV_OK)
        return sv_fail_within("cannot take the %s of %u %s inputs", sv_op_name(reduction->op),
                              reduction->in_count, sv_dtype_name(reduction->dtype));
    return SV_OK;
}

static int launch_list(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list,
                       void *room, uint64_t usual_bytes)
{
    void *mapped;
    SV_TRY(SV_CUDA(gpu, cudaHostGetDevicePointer, &mapped, (void *)list, 0));
    uint64_t blocks = sv_div_up(usual_bytes, SV_GPU_LIST_THREADS * SV_GPU_LIST_THREAD_BYTES);
    dim3 grid = { sv_min(sv_max(blocks, 1), MAX_LIST_BLOCKS), 1, 1 };
    dim3 block = { SV_GPU_LIST_THREADS, 1, 1 };
    void *arguments[] = { &room, &mapped };
    SV_TRY(SV_CUDA(gpu, cudaLaunchKernel, sv_gpu_fetch_kernel, (dim3){ 1, 1, 1 }, block, arguments,
                   0, stream));
    return SV_CUDA(gpu, cudaLaunchKernel, sv_gpu_list_kernel, grid, block, arguments, 0, stream);
}

int sv_cuda_copy_list(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list, void *room,
                      uint64_t usual_bytes)
{
    int rc = SV_ON_GPU(gpu, launch_list(gpu, stream, list, room, usual_bytes));
    return rc == SV_OK ? SV_OK : sv_fail_within("cannot launch a list of copies");
}

/* How many blocks an action can keep busy; 0 if it moves no elements. */
static uint64_t blocks_for(const struct sv_program_action *action)
{
    uint64_t bytes = 0;
    if (action->kind == SV_ACTION_COPY)
        bytes = action->copy.rows * action->copy.run_bytes;
    else if (action->kind == SV_ACTION_SUM)
        bytes = action->sum.count * sv_dtype_size(action->sum.dtype) * action->sum.term_count;
    return sv_div_up(bytes, SV_GPU_LIST_THREADS * SV_GPU_LIST_THREAD_BYTES);
}

/* Returns the size of the grid. */
static uint32_t share_out(struct sv_program *program)
{
    struct sv_program_action *first = program->actions, *end = first + program->count;
    uint64_t most = 1, together = 0;
    for (const struct sv_program_action *action = first; action < end; action++) {
        together = (action->is_beside ? together : 0) + blocks_for(action);
        most = sv_max(most, together);
    }
    uint32_t grid = most <= LONE_BLOCK_SHARES ? 1 : sv_min(most, program->max_blocks);
    program->parts = 0;
    for (struct sv_program_action *action = first; action < end; action++) {
        uint64_t blocks = blocks_for(action);
        bool goes_on = action > first && (grid == 1 || blocks + blocks_for(action - 1) == 0);
        action->parts = goes_on ? 0 : sv_min(sv_max(blocks, 1), grid);
        program->parts += action->parts;
        if (action->kind == SV_ACTION_SUM) {
            action->sum.combine = sv_combine_of(action->sum.op);
            action->sum.element_bytes = sv_dtype_size(action->sum.dtype);
        }
    }
    return grid;
}

int sv_cuda_run_program(struct sv_gpu *gpu, void *stream, struct sv_program *program)
{
    dim3 grid = { share_out(program), 1, 1 }, block = { SV_GPU_LIST_THREADS, 1, 1 };
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaLaunchKernel, sv_gpu_program_kernel, grid, block,
                                  (void *[]){ program }, 0, stream));
}

/* Asking about a kernel loads it. */
static int load_kernels(struct sv_gpu *gpu)
{
    const void *others[] = { sv_gpu_table_kernel, sv_gpu_list_kernel, sv_gpu_fetch_kernel,
                             sv_gpu_program_kernel };
    struct cudaFuncAttributes unused;
    int rc = SV_OK;
    for (size_t i = 0; i < SV_COUNT_OF(others) && rc == SV_OK; i++)
        rc = SV_CUDA(gpu, cudaFuncGetAttributes, &unused, others[i]);
    for (int format = 0; format < SV_FORMAT_COUNT && rc == SV_OK; format++)
        rc = SV_CUDA(gpu, cudaFuncGetAttributes, &unused, sv_gpu_reduce_kernels[format]);
    if (rc != SV_OK)
        return sv_fail_within("cannot load the kernels, which need compute capability 8.0 or more");
    return SV_OK;
}

int sv_cuda_load_kernels(struct sv_gpu *gpu)
{
    return SV_ON_GPU(gpu, load_kernels(gpu));
}
