/* The work that the programs beside shardvan in scripts/bench are given, and how they report. */
#ifndef SV_BENCH_PEERS_WORK_H
#define SV_BENCH_PEERS_WORK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    WARMUP_ROUNDS = 3,
    MAX_ROUNDS = 10000,
    MAX_WORKERS = 1024,
};

/* Sum or reshard `count` float32 values over `workers`, `rounds` times. */
struct work {
    int workers;
    size_t count;
    int rounds;
    bool in_place;
};

/* Unless ok, exit with what and the text of errno. */
void work_require(bool ok, const char *what);

/* A number from 1 to most; 0 for any other text. */
uint64_t work_number(const char *text, uint64_t most);

/* Read WORKERS BYTES ROUNDS separate|in-place, or exit with status 2. */
struct work work_parse(int argc, char **argv);

/* A worker's input: small integers, whose sum is exact in any order. */
void work_fill(const struct work *work, int rank, float *input);

/* One element of the sum of all inputs. */
float work_sum(const struct work *work, size_t index);

/* Whether output is the sum of all inputs. */
bool work_verify(const struct work *work, const float *output);

/* Sorts the rounds' times, and returns the one that `percent` of them do not exceed. */
double work_percentile_us(const struct work *work, uint64_t *times_ns, int percent);

/* Print the fields that every benchmark of `shardvan bench --json` has. */
void work_report(const struct work *work, uint64_t *times_ns, bool verified);

#endif
