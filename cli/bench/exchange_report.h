/* The report of `shardvan bench exchange`. */
#ifndef SV_CLI_BENCH_EXCHANGE_REPORT_H
#define SV_CLI_BENCH_EXCHANGE_REPORT_H

#include <shardvan/exchange.h>

#include "cli/bench/report.h"

#define SV_BENCH_MAX_STAGE_ROUNDS 1000

/* What worker 0 saw. The others wait for the same batches, and leave this empty. */
struct sv_bench_calls {
    int rounds, stage_rounds;
    uint64_t *times_ns; /* of each timed round */
    uint64_t elapsed_ns;
    struct sv_timing *stages; /* of each stage round, with the server that came last */
    unsigned vans;
};

/* As sv_bench_conclude. It sorts the times. */
int sv_bench_conclude_exchange(const struct sv_bench_options *options, struct sv_node *node,
                               const struct sv_bench_calls *calls, const struct sv_error *wrong);

#endif
