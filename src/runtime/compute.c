/* Reductions and copies: at once, or beside the passes on the compute threads or the GPU. */
#include "src/runtime/internal.h"

#define BUSY_PASSES_PER_PIECE 256

int sv_runtime_start_threads(struct sv_runtime *runtime, const struct sv_thread_budget *budget)
{
    runtime->budget = *budget;
    return sv_reducers_open(budget->threads, &runtime->reducers);
}

bool sv_runtime_has_own_core(const struct sv_runtime *runtime)
{
    return runtime->budget.has_own_core;
}

void sv_runtime_reduce(struct sv_runtime *runtime, const struct sv_reduction *reduction,
                       bool overlaps)
{
    if (runtime->reducers != NULL)
        sv_reducers_run(runtime->reducers, reduction,
                        overlaps ? runtime->budget.shared_threads : runtime->budget.threads);
    else
        sv_reduce_cpu(sv_isa_for(reduction), reduction);
}

int sv_reducing_start(struct sv_runtime *runtime, struct sv_reducing *reducing,
                      const struct sv_reduction *reduction, bool keeps_pace,
                      void (*done)(struct sv_reducing *reducing))
{
    reducing->done = done;
    reducing->keeps_pace = keeps_pace;
    sv_reducers_post(runtime->reducers, &reducing->job, reduction, runtime->budget.threads,
                     keeps_pace);
    if (sv_reduce_job_done(&reducing->job))
        return SV_OK;
    DL_APPEND(runtime->reducings, reducing);
    return SV_EAGAIN;
}

bool sv_reducings_suffice(const struct sv_runtime *runtime)
{
    return runtime->reducings != NULL && sv_reducers_have_enough(runtime->reducers);
}

/* A piece takes as long as tens of passes, each of which takes only a batch of a NIC's completions.
 * So an engine that must keep pace leaves the pieces to the other threads while it is busy. It
 * still takes one now and then, without which a job might never end. */
bool sv_reducings_poll(struct sv_runtime *runtime, bool is_busy)
{
    if (runtime->reducings == NULL)
        return false;
    bool stands_back = is_busy && runtime->reducings->keeps_pace;
    if (!stands_back || ++runtime->busy_passes % BUSY_PASSES_PER_PIECE == 0)
        sv_reducers_help(runtime->reducers);
    struct sv_reducing *reducing, *next;
    DL_FOREACH_SAFE(runtime->reducings, reducing, next) {
        if (sv_reduce_job_done(&reducing->job)) {
            DL_DELETE(runtime->reducings, reducing);
            reducing->done(reducing);
        }
    }
    return true;
}

/* On the host this is not memcpy, which sees only one chunk of a large buffer: it would write
 * through the cache, and use a string instruction that some processors run at a third of the speed
 * when misaligned. */
int sv_copy_start(struct sv_runtime *runtime, const struct sv_copy *copy, struct sv_fence *fence,
                  sv_fence_done *done)
{
    const struct sv_gpu_copy *what = &copy->what;
    struct sv_operand from = { (void *)what->from, what->from_stride, SV_UINT8 };
    struct sv_operand to = { what->to, what->to_stride, SV_UINT8 };
    struct sv_reduction reduction = sv_conversion(&from, &to, what->run_bytes);
    reduction.rows = what->rows;
    reduction.bypass_cache = copy->to_cold;
    if (!copy->to_gpu && !copy->from_gpu) {
        sv_runtime_reduce(runtime, &reduction, true);
        return SV_OK;
    }
    struct sv_gpu_work work = copy->by_kernel
                                  ? (struct sv_gpu_work){ .reduction = &reduction }
                                  : (struct sv_gpu_work){ .copies = what, .copy_count = 1 };
    SV_TRY(sv_gpu_work_start(runtime, copy->to_gpu ? SV_STREAM_TO_GPU : SV_STREAM_TO_HOST, &work,
                             fence, done));
    return SV_EAGAIN;
}
