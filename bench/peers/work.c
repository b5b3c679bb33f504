/* Arguments, data and results of the programs that scripts/bench compares with. */
#include "bench/peers/work.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/util.h"

void work_require(bool ok, const char *what)
{
    if (!ok) {
        fprintf(stderr, "%s: %s: %s\n", program_invocation_short_name, what, strerror(errno));
        exit(EXIT_FAILURE);
    }
}

uint64_t work_number(const char *text, uint64_t most)
{
    char *end;
    uint64_t value = strtoull(text, &end, 10);
    return *end == '\0' && value <= most ? value : 0;
}

struct work work_parse(int argc, char **argv)
{
    if (argc == 5) {
        struct work work = {
            .workers = (int)work_number(argv[1], MAX_WORKERS),
            .count =
                work_number(argv[2], INT32_MAX * sizeof(float)) / sizeof(float), /* MPI's limit */
            .rounds = (int)work_number(argv[3], MAX_ROUNDS),
            .in_place = strcmp(argv[4], "in-place") == 0,
        };
        if (work.workers > 0 && work.count > 0 && work.rounds > 0 &&
            (work.in_place || strcmp(argv[4], "separate") == 0))
            return work;
    }
    fprintf(stderr,
            "usage: %s WORKERS BYTES ROUNDS separate|in-place\n"
            "with at most %d workers, less than 8 GiB, and at most %d rounds\n",
            argv[0], MAX_WORKERS, MAX_ROUNDS);
    exit(2);
}

enum {
    PERIOD = 4093, /* a prime, so a block that lands in the wrong place shows */
};

static int pattern(size_t index)
{
    return (int)(index % PERIOD) + 1;
}

void work_fill(const struct work *work, int rank, float *input)
{
    for (size_t i = 0; i < sv_min(work->count, PERIOD); i++)
        input[i] = (float)(pattern(i) + rank);
    for (size_t at = PERIOD; at < work->count; at += PERIOD)
        memcpy(input + at, input, sv_min(work->count - at, PERIOD) * sizeof(float));
}

float work_sum(const struct work *work, size_t index)
{
    int sum_of_ranks = work->workers * (work->workers - 1) / 2;
    return (float)(pattern(index) * work->workers + sum_of_ranks);
}

bool work_verify(const struct work *work, const float *output)
{
    for (size_t i = 0; i < sv_min(work->count, PERIOD); i++)
        if (output[i] != work_sum(work, i))
            return false;
    for (size_t at = PERIOD; at < work->count; at += PERIOD)
        if (memcmp(output + at, (const void *)output,
                   sv_min(work->count - at, PERIOD) * sizeof(float)) != 0)
            return false;
    return true;
}

static int compare_times(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

double work_percentile_us(const struct work *work, uint64_t *times_ns, int percent)
{
    qsort(times_ns, (size_t)work->rounds, sizeof(*times_ns), compare_times);
    return (double)times_ns[sv_div_up((uint64_t)work->rounds * percent, 100) - 1] / SV_NS_PER_US;
}

void work_report(const struct work *work, uint64_t *times_ns, bool verified)
{
    printf("{\"p50_us\": %.3f, \"p99_us\": %.3f, \"rounds\": %d, \"verified\": %s}\n",
           work_percentile_us(work, times_ns, 50), work_percentile_us(work, times_ns, 99),
           work->rounds, verified ? "true" : "false");
}
