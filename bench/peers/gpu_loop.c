/* The buffers and the clock of a bare loop on a GPU. */
#include "bench/peers/gpu_loop.h"

#include <errno.h>
#include <shardvan/status.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "src/base/parse.h"
#include "src/base/settings.h"
#include "src/base/util.h"

#define HUGE_PAGE_BYTES (2 * SV_MIB)

void gpu_check(int rc)
{
    if (rc != SV_OK) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name, sv_last_error());
        exit(EXIT_FAILURE);
    }
}

struct sv_gpu *gpu_open_chosen(void)
{
    int index = 0;
    if (sv_variable_is_set("SHARDVAN_GPU"))
        gpu_check(sv_parse_int("SHARDVAN_GPU", getenv("SHARDVAN_GPU"), 0, SV_MAX_GPU, &index));
    struct sv_gpu *gpu;
    gpu_check(sv_gpu_open(index, &gpu));
    return gpu;
}

static uint64_t padded_bytes(const struct gpu_loop *loop)
{
    return sv_round_up(loop->work.count * sizeof(float), HUGE_PAGE_BYTES);
}

float *gpu_loop_pin(const struct gpu_loop *loop)
{
    uint64_t bytes = padded_bytes(loop);
    void *data = NULL;
    errno = posix_memalign(&data, HUGE_PAGE_BYTES, bytes);
    work_require(errno == 0, "posix_memalign");
    madvise(data, bytes, MADV_HUGEPAGE); /* a hint */
    gpu_check(loop->gpu->ops->pin(loop->gpu, data, bytes));
    return data;
}

void gpu_loop_copy(const struct gpu_loop *loop, void *stream, float *to, const float *from)
{
    uint64_t bytes = loop->work.count * sizeof(float);
    gpu_check(loop->gpu->ops->copy(loop->gpu, stream,
                                   &(struct sv_gpu_copy){ to, from, bytes, 1, bytes, bytes }));
}

static void copy_and_wait(const struct gpu_loop *loop, float *to, const float *from)
{
    gpu_loop_copy(loop, loop->stream, to, from);
    gpu_check(loop->gpu->ops->stream_sync(loop->gpu, loop->stream));
}

static float *allocate(const struct gpu_loop *loop)
{
    void *data;
    gpu_check(loop->gpu->ops->alloc(loop->gpu, padded_bytes(loop), &data));
    return data;
}

void gpu_loop_open(struct gpu_loop *loop, struct work work)
{
    if (work.in_place) {
        fprintf(stderr, "%s does not work in place\n", program_invocation_short_name);
        exit(2);
    }
    loop->work = work;
    loop->gpu = gpu_open_chosen();
    gpu_check(loop->gpu->ops->stream_open(loop->gpu, &loop->stream));
    loop->scratch = gpu_loop_pin(loop);
    for (int rank = 0; rank < work.workers; rank++) {
        loop->inputs[rank] = allocate(loop);
        loop->outputs[rank] = allocate(loop);
        work_fill(&work, rank, loop->scratch);
        copy_and_wait(loop, loop->inputs[rank], loop->scratch);
    }
}

/* So that only a timed round can pass the check. */
static void clear(const struct gpu_loop *loop)
{
    struct sv_gpu *gpu = loop->gpu;
    for (int rank = 0; rank < loop->work.workers; rank++)
        gpu_check(gpu->ops->zero(gpu, loop->stream, loop->outputs[rank], padded_bytes(loop)));
    gpu_check(gpu->ops->stream_sync(gpu, loop->stream));
    if (loop->clear != NULL)
        loop->clear(loop);
}

static bool verify(const struct gpu_loop *loop)
{
    for (int rank = 0; rank < loop->work.workers; rank++) {
        copy_and_wait(loop, loop->scratch, loop->outputs[rank]);
        if (!work_verify(&loop->work, loop->scratch))
            return false;
    }
    return loop->verify == NULL || loop->verify(loop);
}

static void time_rounds(const struct gpu_loop *loop, int way, uint64_t *times_ns)
{
    for (int round = -WARMUP_ROUNDS; round < loop->work.rounds; round++) {
        if (round == 0)
            clear(loop);
        uint64_t start_ns = sv_monotonic_ns();
        loop->run(loop, way);
        if (round >= 0)
            times_ns[round] = sv_monotonic_ns() - start_ns;
    }
}

int gpu_loop_run(const struct gpu_loop *loop)
{
    static uint64_t times_ns[MAX_ROUNDS], best_ns[MAX_ROUNDS];
    bool verified = true;
    for (int way = 0; way < loop->ways; way++) {
        time_rounds(loop, way, times_ns);
        verified &= verify(loop);
        if (way == 0 || work_percentile_us(&loop->work, times_ns, 50) <
                            work_percentile_us(&loop->work, best_ns, 50))
            memcpy(best_ns, times_ns, sizeof(best_ns));
    }
    work_report(&loop->work, best_ns, verified);
    return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
