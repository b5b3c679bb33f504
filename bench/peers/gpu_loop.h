/* A bare loop on one GPU: every worker's buffers in one process, and no protocol around them. */
#ifndef SV_BENCH_PEERS_GPU_LOOP_H
#define SV_BENCH_PEERS_GPU_LOOP_H

#include "bench/peers/work.h"
#include "src/device/gpu.h"

struct gpu_loop {
    struct work work;
    struct sv_gpu *gpu;
    void *stream;
    float *inputs[MAX_WORKERS], *outputs[MAX_WORKERS]; /* on the GPU, and padded */
    float *scratch;                                    /* pinned, and as large as one of them */

    int ways; /* of doing the work; the fastest is reported */
    /* Leaves the sum in every output, and returns when the GPU has finished. */
    void (*run)(const struct gpu_loop *loop, int way);
    /* Untimed, for results beside the outputs. Both may be NULL. */
    void (*clear)(const struct gpu_loop *loop);
    bool (*verify)(const struct gpu_loop *loop);
};

/* Unless rc is SV_OK, exit with the last error. */
void gpu_check(int rc);

/* The GPU that SHARDVAN_GPU names, or else the first. */
struct sv_gpu *gpu_open_chosen(void);

/* Set the fields above ways, and fill the inputs. */
void gpu_loop_open(struct gpu_loop *loop, struct work work);

/* Pinned host memory for one worker's values, in huge pages where there are any. */
float *gpu_loop_pin(const struct gpu_loop *loop);

/* Start copying one worker's values. */
void gpu_loop_copy(const struct gpu_loop *loop, void *stream, float *to, const float *from);

/* Time every way, check each, and report. Returns main's status. */
int gpu_loop_run(const struct gpu_loop *loop);

#endif
