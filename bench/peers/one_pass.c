/* The least that a sum over shared memory must do: read each worker's input once and write each
 * worker's output once. It tries ordinary and streaming stores. */
#include <string.h>

#include "bench/peers/loop.h"
#include "src/base/util.h"

enum {
    VECTORS = 4,                                      /* summed in registers */
    BLOCK = VECTORS * sizeof(vector) / sizeof(float), /* buffers are padded to whole blocks */
};

static float *inputs[MAX_WORKERS], *outputs[MAX_WORKERS];

static FOR_EACH_VECTOR_WIDTH void sum_blocks(const struct loop *loop, int streaming, size_t begin,
                                             size_t end)
{
    int workers = loop->work.workers;
    for (size_t at = begin * BLOCK; at < end * BLOCK; at += BLOCK) {
        const vector *in = (const vector *)(inputs[0] + at);
        vector sum[VECTORS] = { in[0], in[1], in[2], in[3] };
        for (int rank = 1; rank < workers; rank++) {
            in = (const vector *)(inputs[rank] + at);
            for (int i = 0; i < VECTORS; i++)
                sum[i] += in[i];
        }
        for (int rank = 0; rank < workers; rank++) {
            vector *out = (vector *)(outputs[rank] + at);
            for (int i = 0; i < VECTORS; i++)
                loop_store(&out[i], &sum[i], streaming);
        }
    }
}

static void prepare(const struct loop *loop, int round)
{
    const struct work *work = &loop->work;
    for (int rank = 0; rank < work->workers; rank++) {
        if (work->in_place || round == -WARMUP_ROUNDS)
            work_fill(work, rank, inputs[rank]);
        else if (round == 0) /* so that only a timed round can pass the check */
            memset(outputs[rank], 0, work->count * sizeof(float));
    }
}

static bool verify(const struct loop *loop)
{
    for (int rank = 0; rank < loop->work.workers; rank++)
        if (!work_verify(&loop->work, outputs[rank]))
            return false;
    return true;
}

int main(int argc, char **argv)
{
    struct work work = work_parse(argc, argv);
    size_t blocks = sv_div_up(work.count, BLOCK), bytes = blocks * BLOCK * sizeof(float);
    for (int rank = 0; rank < work.workers; rank++) {
        inputs[rank] = loop_map_shared(bytes);
        outputs[rank] = work.in_place ? inputs[rank] : loop_map_shared(bytes);
    }
    return loop_run(&(struct loop){ work, blocks, 2, prepare, sum_blocks, verify });
}
