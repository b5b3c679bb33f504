/* The benchmarks' arithmetic: what each worker contributes, and what the result must be. It shares
 * no code with src/kernels, which it checks.
 *
 * Each call takes one block: at most SV_BENCH_BLOCK_BYTES, with every pointer aligned for dtype. */
#ifndef SV_CLI_BENCH_VALUES_H
#define SV_CLI_BENCH_VALUES_H

#include <shardvan/optimizer.h>
#include <stdbool.h>

#define SV_BENCH_BLOCK_BYTES 8192
#define SV_BENCH_VALUE_TEXT_BYTES 64

/* Made-up model values for the block at this byte offset of a tensor. Fills a whole number of
 * 64-bit words. Floats use all their digits, so that the order of addition shows in the sum. */
void sv_bench_invent(enum sv_dtype dtype, uint64_t offset, void *values, size_t bytes);

/* Turn a model's values into what a worker contributes. */
void sv_bench_contribute(enum sv_dtype dtype, int rank, void *values, size_t count);

/* Turn a model's values into the result of a round. */
void sv_bench_expect(enum sv_dtype dtype, int workers, void *values, size_t count);

/* Steps of an optimizer whose weights begin as a model's values, and whose every gradient is the
 * sum of what the workers contribute. */
struct sv_bench_training {
    struct sv_optimizer optimizer;
    int workers;
    uint64_t steps;
};

/* The optimizer of that kind that the benchmarks use. */
struct sv_optimizer sv_bench_optimizer(enum sv_optimizer_kind kind);

/* Turn a model's values, of float32 or a 16-bit float, into the weights after those steps. */
void sv_bench_train(enum sv_dtype dtype, const struct sv_bench_training *training, void *values,
                    size_t count);

/* The first weight that is further from what is expected than another order of summing the
 * gradients explains, or count. start has the model's values. */
size_t sv_bench_find_drift(enum sv_dtype dtype, const struct sv_bench_training *training,
                           const void *start, const void *got, const void *expected, size_t count);

/* Convert in place between float32, float16 and bfloat16. values has room for either. */
void sv_bench_convert(enum sv_dtype from, enum sv_dtype to, void *values, size_t count);

/* How many representable values apart two sums of a round can be, in different orders. */
uint64_t sv_bench_reordering_ulps(enum sv_dtype dtype, int workers);

/* The first element that is more than ulps away, or count. All NaNs are equal. */
size_t sv_bench_find_mismatch(enum sv_dtype dtype, const void *got, const void *expected,
                              size_t count, uint64_t ulps);

/* One element, for a message. Returns text. */
const char *sv_bench_value_text(enum sv_dtype dtype, const void *values, size_t index,
                                char text[SV_BENCH_VALUE_TEXT_BYTES]);

#endif
