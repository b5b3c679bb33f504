/* The least that crosses PCIe when the host sums for workers on one GPU: every input goes to pinned
 * memory, and the sum goes to every output. The two directions run at once, each on its own stream.
 * The sum is ready beforehand, so neither waits for the other, and the CPU adds nothing. */
#include <string.h>

#include "bench/peers/gpu_loop.h"

static float *received[MAX_WORKERS], *sum;
static void *return_stream;

static void run(const struct gpu_loop *loop, int way)
{
    (void)way;
    for (int rank = 0; rank < loop->work.workers; rank++) {
        gpu_loop_copy(loop, loop->stream, received[rank], loop->inputs[rank]);
        gpu_loop_copy(loop, return_stream, loop->outputs[rank], sum);
    }
    gpu_check(loop->gpu->ops->stream_sync(loop->gpu, loop->stream));
    gpu_check(loop->gpu->ops->stream_sync(loop->gpu, return_stream));
}

static void clear(const struct gpu_loop *loop)
{
    for (int rank = 0; rank < loop->work.workers; rank++)
        memset(received[rank], 0, loop->work.count * sizeof(float));
}

static bool verify(const struct gpu_loop *loop)
{
    for (int rank = 0; rank < loop->work.workers; rank++) {
        work_fill(&loop->work, rank, loop->scratch);
        if (memcmp(received[rank], loop->scratch, loop->work.count * sizeof(float)) != 0)
            return false;
    }
    return true;
}

int main(int argc, char **argv)
{
    struct gpu_loop loop = { .ways = 1, .run = run, .clear = clear, .verify = verify };
    gpu_loop_open(&loop, work_parse(argc, argv));
    gpu_check(loop.gpu->ops->stream_open(loop.gpu, &return_stream));
    for (int rank = 0; rank < loop.work.workers; rank++)
        received[rank] = gpu_loop_pin(&loop);
    sum = gpu_loop_pin(&loop);
    for (size_t i = 0; i < loop.work.count; i++)
        sum[i] = work_sum(&loop.work, i);
    return gpu_loop_run(&loop);
}
