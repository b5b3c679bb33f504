/* Between the CPU reduction's driver and its kernels, one set for each instruction set. */
#ifndef SV_KERNELS_CPU_H
#define SV_KERNELS_CPU_H

#include "src/kernels/factors.h"
#include "src/kernels/format.h"

#define SV_CPU_LINE_BYTES 64

/* What a kernel needs to know of a reduction, worked out once. */
struct sv_cpu_job {
    struct sv_reduction reduction;
    uint64_t streamed; /* bit i: output i is written around the cache, where aligned */
    bool prefetch;
    /* For a step by a formula. */
    bool keeps_master;
    bool streams_state;  /* the new state and master weights are written around the cache */
    bool narrow_outputs; /* all have the reduction's 16-bit dtype, so one rounding serves them */
    struct sv_factors factors;
};

/* Reduces the elements from begin to end of one row; for SV_FORMAT_BYTES, those bytes.
 * Needs the default floating-point mode. */
typedef void sv_cpu_kernel(const struct sv_cpu_job *job, uint64_t row, uint64_t begin,
                           uint64_t end);

typedef sv_cpu_kernel *const sv_cpu_kernels[SV_FORMAT_COUNT][SV_COMBINE_COUNT];
extern sv_cpu_kernels sv_kernels_portable, sv_kernels_avx2, sv_kernels_avx512;

/* What a kernel does, for a stepping of SV_CUSTOM. */
void sv_step_custom(sv_cpu_kernels *kernels, const struct sv_cpu_job *job, uint64_t row,
                    uint64_t begin, uint64_t end);

/* Reduce the elements from begin to end, counted through the rows. */
void sv_reduce_cpu_range(enum sv_isa isa, const struct sv_reduction *reduction, uint64_t begin,
                         uint64_t end);

#endif
