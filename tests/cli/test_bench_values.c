/* What the benchmark's check accepts, and what it catches. */
#include "cli/bench/values.h"
#include "tests/support/suite.h"

enum {
    COUNT = SV_BENCH_BLOCK_BYTES / sizeof(float),
};

START_TEST(another_order_of_addition_passes_only_with_the_allowance)
{
    enum {
        WORKERS = 8,
    };
    static float expected[COUNT], term[COUNT], backwards[COUNT];
    sv_bench_invent(SV_FLOAT32, 0, expected, sizeof expected);
    for (int rank = WORKERS - 1; rank >= 0; rank--) {
        memcpy(term, expected, sizeof term);
        sv_bench_contribute(SV_FLOAT32, rank, term, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            backwards[i] += term[i];
    }
    sv_bench_expect(SV_FLOAT32, WORKERS, expected, COUNT);
    uint64_t ulps = sv_bench_reordering_ulps(SV_FLOAT32, WORKERS);
    ck_assert_uint_lt(sv_bench_find_mismatch(SV_FLOAT32, backwards, expected, COUNT, 0), COUNT);
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_FLOAT32, backwards, expected, COUNT, ulps), COUNT);
    backwards[7] *= 1.00001F;
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_FLOAT32, backwards, expected, COUNT, ulps), 7);
    ck_assert_uint_eq(sv_bench_reordering_ulps(SV_INT64, WORKERS), 0);
}
END_TEST

START_TEST(a_nan_matches_any_nan_and_nothing_else)
{
    const uint16_t got[] = { 0x7c01, 0x7c01, 0x8000 }, expected[] = { 0xfe00, 0x7c00, 0x0000 };
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_FLOAT16, got, expected, 2, 1), 1);
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_FLOAT16, expected, got, 2, 1), 1);
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_FLOAT16, got + 2, expected + 2, 1, 0), 0);
    ck_assert_uint_eq(sv_bench_find_mismatch(SV_UINT16, got, expected, 1, 0), 0);
}
END_TEST

START_TEST(trained_weights_may_drift_but_not_by_a_step_or_a_worker)
{
    static float start[COUNT], expected[COUNT], got[COUNT];
    const struct sv_bench_training training = { sv_bench_optimizer(SV_ADAM), 4, 10 };
    const struct sv_bench_training others[] = { { training.optimizer, 4, 9 },
                                                { training.optimizer, 3, 10 } };
    sv_bench_invent(SV_FLOAT32, 0, start, sizeof start);
    sv_bench_train(SV_FLOAT32, &training, memcpy(expected, start, sizeof start), COUNT);
    for (size_t i = 0; i < COUNT; i++)
        got[i] = expected[i] * 1.000001F;
    ck_assert_uint_eq(sv_bench_find_drift(SV_FLOAT32, &training, start, got, expected, COUNT),
                      COUNT);
    for (int i = 0; i < 2; i++) {
        sv_bench_train(SV_FLOAT32, &others[i], memcpy(got, start, sizeof start), COUNT);
        ck_assert_uint_eq(sv_bench_find_drift(SV_FLOAT32, &training, start, got, expected, COUNT),
                          0);
    }
}
END_TEST

int main(void)
{
    return SUITE_RUN("bench values", another_order_of_addition_passes_only_with_the_allowance,
                     a_nan_matches_any_nan_and_nothing_else,
                     trained_weights_may_drift_but_not_by_a_step_or_a_worker);
}
