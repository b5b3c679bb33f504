/* The least that a sum on a GPU must do: one kernel reads each worker's input once and writes each
 * worker's output once. It tries ordinary and streaming accesses. The time is the host's, from the
 * launch to the end of the wait. */
#include <cuda_runtime.h>
#include <stdio.h>
#include <stdlib.h>

extern "C" {
#include "bench/peers/gpu_loop.h"
}

enum {
    MOST_WORKERS = 8,
    THREADS = 256,
};

struct buffers {
    const float4 *inputs[MOST_WORKERS];
    float4 *outputs[MOST_WORKERS];
};

/* The loops are unrolled so that all of a thread's loads are in flight together. */
template <bool STREAMING> static __global__ void sum(buffers all, int workers, size_t vectors)
{
    size_t at = (size_t)blockIdx.x * THREADS + threadIdx.x;
    if (at >= vectors)
        return;
    float4 in[MOST_WORKERS] = {}, total = {};
#pragma unroll
    for (int rank = 0; rank < MOST_WORKERS; rank++)
        if (rank < workers)
            in[rank] = STREAMING ? __ldcs(all.inputs[rank] + at) : all.inputs[rank][at];
#pragma unroll
    for (int rank = 0; rank < MOST_WORKERS; rank++)
        total = { total.x + in[rank].x, total.y + in[rank].y, total.z + in[rank].z,
                  total.w + in[rank].w };
#pragma unroll
    for (int rank = 0; rank < MOST_WORKERS; rank++) {
        if (rank < workers && STREAMING)
            __stcs(all.outputs[rank] + at, total);
        else if (rank < workers)
            all.outputs[rank][at] = total;
    }
}

static void check(cudaError_t error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "cuda_sum: %s\n", cudaGetErrorString(error));
        exit(EXIT_FAILURE);
    }
}

static void run(const gpu_loop *loop, int streaming)
{
    buffers all = {};
    for (int rank = 0; rank < loop->work.workers; rank++) {
        all.inputs[rank] = (const float4 *)loop->inputs[rank];
        all.outputs[rank] = (float4 *)loop->outputs[rank];
    }
    size_t vectors = (loop->work.count + 3) / 4;
    unsigned blocks = (unsigned)((vectors + THREADS - 1) / THREADS);
    cudaStream_t stream = (cudaStream_t)loop->stream;
    auto kernel = streaming ? sum<true> : sum<false>;
    kernel<<<blocks, THREADS, 0, stream>>>(all, loop->work.workers, vectors);
    check(cudaGetLastError());
    check(cudaStreamSynchronize(stream));
}

int main(int argc, char **argv)
{
    struct work work = work_parse(argc, argv);
    if (work.workers > MOST_WORKERS) {
        fprintf(stderr, "cuda_sum takes at most %d workers\n", MOST_WORKERS);
        return 2;
    }
    static gpu_loop loop;
    gpu_loop_open(&loop, work);
    check(cudaSetDevice(loop.gpu->index));
    loop.ways = 2;
    loop.run = run;
    return gpu_loop_run(&loop);
}
