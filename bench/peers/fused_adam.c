/* The least that an Adam round over shared memory must do: read each worker's gradient, the weights
 * and both moments once, and write the moments, the weights and each worker's output once. It keeps
 * no older version of the weights. It tries ordinary and streaming stores, and prefetching. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "bench/peers/loop.h"
#include "src/base/util.h"

#ifndef MADV_COLLAPSE
#define MADV_COLLAPSE 25
#endif

#define LR 0.01
#define BETA1 0.9
#define BETA2 0.999
#define EPS 1e-8

enum way {
    BY_STORING,
    BY_STREAMING,
    BY_STREAMING_WITH_PREFETCH,
    WAYS,
};

enum {
    LANES = sizeof(vector) / sizeof(float),
    VECTORS = 2,             /* a cache line */
    BLOCK = VECTORS * LANES, /* buffers are padded to whole blocks */
    PREFETCH_VECTORS = 32,
};

static vector *gradients[MAX_WORKERS], *outputs[MAX_WORKERS], *weights, *means, *squares;
static int steps; /* with the one under way */

static FOR_EACH_VECTOR_WIDTH void step_blocks(const struct loop *loop, int way, size_t begin,
                                              size_t end)
{
    int workers = loop->work.workers;
    float rate = (float)(LR / (1 - pow(BETA1, steps)));
    float correction = (float)(1 / sqrt(1 - pow(BETA2, steps)));
    for (size_t at = begin * VECTORS; at < end * VECTORS; at += VECTORS) {
        if (way == BY_STREAMING_WITH_PREFETCH) {
            for (int rank = 0; rank < workers; rank++)
                __builtin_prefetch(gradients[rank] + at + PREFETCH_VECTORS);
            __builtin_prefetch(weights + at + PREFETCH_VECTORS);
            __builtin_prefetch(means + at + PREFETCH_VECTORS);
            __builtin_prefetch(squares + at + PREFETCH_VECTORS);
        }
        vector sum[VECTORS] = { gradients[0][at], gradients[0][at + 1] }, next[VECTORS];
        for (int rank = 1; rank < workers; rank++)
            for (int i = 0; i < VECTORS; i++)
                sum[i] += gradients[rank][at + i];
        for (int i = 0; i < VECTORS; i++) {
            vector mean = means[at + i] + (float)(1 - BETA1) * (sum[i] - means[at + i]);
            vector square = squares[at + i] * (float)BETA2 + (float)(1 - BETA2) * sum[i] * sum[i];
            vector root = square;
            for (int lane = 0; lane < LANES; lane++)
                root[lane] = sqrtf(square[lane]);
            means[at + i] = mean;
            squares[at + i] = square;
            weights[at + i] = next[i] =
                weights[at + i] - rate * mean / (root * correction + (float)EPS);
        }
        for (int rank = 0; rank < workers; rank++)
            for (int i = 0; i < VECTORS; i++)
                loop_store(&outputs[rank][at + i], &next[i], way != BY_STORING);
    }
}

/* Each way starts from zeros, and only a timed round can pass the check. */
static void prepare(const struct loop *loop, int round)
{
    size_t bytes = loop->work.count * sizeof(float);
    steps = round + WARMUP_ROUNDS + 1;
    if (steps == 1) {
        memset(weights, 0, bytes);
        memset(means, 0, bytes);
        memset(squares, 0, bytes);
    }
    for (int rank = 0; round == 0 && rank < loop->work.workers; rank++)
        memset(outputs[rank], 0, bytes);
}

static bool is_near(const vector *array, size_t index, double expected)
{
    return fabs(((const float *)array)[index] - expected) <= 1e-3 * fabs(expected);
}

/* With a gradient that never changes, the moments are geometric sums and each step is LR long. */
static bool verify(const struct loop *loop)
{
    const struct work *work = &loop->work;
    double mean_share = 1 - pow(BETA1, steps), square_share = 1 - pow(BETA2, steps);
    for (size_t i = 0; i < work->count; i++) {
        double gradient = work_sum(work, i);
        if (!is_near(means, i, mean_share * gradient) ||
            !is_near(squares, i, square_share * gradient * gradient) ||
            !is_near(weights, i, -LR * steps))
            return false;
    }
    for (int rank = 0; rank < work->workers; rank++)
        if (memcmp(outputs[rank], (const char *)weights, work->count * sizeof(float)) != 0)
            return false;
    return true;
}

/* In huge pages where the kernel makes them on request, as a server's state is. */
static vector *map_state(size_t bytes)
{
    char *data = loop_map_shared(bytes);
    memset(data, 0, bytes);
    madvise(data, bytes, MADV_COLLAPSE);
    return (vector *)data;
}

int main(int argc, char **argv)
{
    struct work work = work_parse(argc, argv);
    if (work.in_place) {
        fprintf(stderr, "%s: it keeps the gradients; give separate\n", argv[0]);
        return 2;
    }
    size_t blocks = sv_div_up(work.count, BLOCK), bytes = blocks * BLOCK * sizeof(float);
    for (int rank = 0; rank < work.workers; rank++) {
        gradients[rank] = loop_map_shared(bytes);
        outputs[rank] = loop_map_shared(bytes);
        work_fill(&work, rank, (float *)gradients[rank]);
    }
    weights = map_state(bytes);
    means = map_state(bytes);
    squares = map_state(bytes);
    return loop_run(&(struct loop){ work, blocks, WAYS, prepare, step_blocks, verify });
}
