/* Between the launchers, in C, and the GPU's kernels. */
#ifndef SV_KERNELS_GPU_JOB_H
#define SV_KERNELS_GPU_JOB_H

#include "src/kernels/factors.h"
#include "src/kernels/format.h"

SV_BEGIN_DECLS

#define SV_GPU_JOB_OPERANDS 32
#define SV_GPU_BLOCK_THREADS 256
#define SV_GPU_VECTOR_BYTES 16

struct sv_gpu_stepping {
    struct sv_factors factors;
    struct sv_operand weights, state[SV_FORMULA_MAX_STATES];
    struct sv_operand new_weights, new_state[SV_FORMULA_MAX_STATES];
};

/* The argument of the reduction's kernels. A thread takes one group of adjacent elements: a vector
 * of the narrowest type that its format allows, or of float32 for a step. */
struct sv_gpu_job {
    enum sv_dtype dtype;
    enum sv_combine combine;
    bool divide, keep_bits;
    uint32_t divisor;
    uint32_t in_count, out_count;
    uint32_t shift;      /* elements by which a row's first group starts before the row */
    uint64_t rows, run;  /* run counts bytes for SV_FORMAT_BYTES */
    uint64_t row_groups; /* groups in a row */
    struct sv_gpu_stepping stepping;
    /* The inputs and then the outputs: in GPU memory, or here if table is NULL. */
    struct sv_operand *table;
    struct sv_operand operands[SV_GPU_JOB_OPERANDS];
};

/* The kernels, as cudaLaunchKernel takes them. */
extern const void *const sv_gpu_reduce_kernels[SV_FORMAT_COUNT];

/* Its thread i copies operands[i] to table[i]. */
extern const void *const sv_gpu_table_kernel;

#define SV_GPU_LIST_THREADS 512
#define SV_GPU_LIST_THREAD_BYTES 64 /* what each has in flight */

/* One block copies a struct sv_copy_list to the first argument from the second. */
extern const void *const sv_gpu_fetch_kernel;

/* Its argument is the address of a struct sv_copy_list. Any number of blocks will do. */
extern const void *const sv_gpu_list_kernel;

/* Its argument is a struct sv_program, and its blocks have SV_GPU_LIST_THREADS threads. */
extern const void *const sv_gpu_program_kernel;

SV_END_DECLS

#endif
