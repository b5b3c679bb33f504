/* Timing rounds over all workers of a job. Every worker makes the same calls in the same order. */
#ifndef SV_CLI_BENCH_TIMING_H
#define SV_CLI_BENCH_TIMING_H

#include "cli/bench/bench.h"

struct sv_bench_round {
    struct sv_node *node;
    int (*prepare)(void *context); /* untimed, and while no worker is in a round; may be NULL */
    int (*run)(void *context);
    void *context;
    bool is_warm; /* it needs no rounds to warm up, and their number is given */
};

/* What one worker did in the timed rounds. */
struct sv_bench_worker {
    struct sv_stats stats;
    char clock[128]; /* the same for workers that share the monotonic clock */
};

struct sv_bench_timing {
    int rounds;
    bool used_nccl; /* any worker did */
    unsigned vans;  /* as from sv_bench_vans */

    /* Only worker 0 has these. */
    uint64_t p50_ns, p99_ns;
    struct sv_bench_worker *workers;
};

/* Warm up, then time rounds; with rounds 0, as many as take a second or two.
 * Ownership: the caller frees timing->workers, after a failure too. */
int sv_bench_time(const struct sv_bench_round *round, int rounds, struct sv_bench_timing *timing);

/* One more round, untimed. Returns when it has ended on every worker. */
int sv_bench_run_once(const struct sv_bench_round *round);

/* Worker `from` publishes data under topic; any other that calls this receives it. */
int sv_bench_share(struct sv_node *node, const char *topic, int from, void *data, size_t bytes);

/* Make *flag_p true on every worker if it is on any. topic is used once in a job. */
int sv_bench_any(struct sv_node *node, const char *topic, bool *flag_p);

/* A bit for each enum sv_van_kind that joins any worker to a server. Call it once in a job. */
int sv_bench_vans(struct sv_node *node, unsigned *vans_p);

/* The rest involves no other worker. A percentile is by nearest rank. */
void sv_bench_sort(uint64_t *values, int count);
uint64_t sv_bench_percentile(const uint64_t *sorted, int count, int percent);

/* Sort the times of timing->rounds rounds, and set its percentiles. */
void sv_bench_summarise(uint64_t *times_ns, struct sv_bench_timing *timing);

#endif
