/* The report of the benchmarks that move a model: sync and reshard. */
#ifndef SV_CLI_BENCH_MODEL_REPORT_H
#define SV_CLI_BENCH_MODEL_REPORT_H

#include "cli/bench/model.h"
#include "cli/bench/report.h"

struct sv_bench_moved {
    const struct sv_bench_model *model;
    const char *from, *to; /* a reshard's layouts; else NULL */
};

/* As sv_bench_conclude. */
int sv_bench_conclude_model(const struct sv_bench_options *options, struct sv_node *node,
                            const struct sv_bench_timing *timing,
                            const struct sv_bench_moved *moved, const struct sv_error *wrong);

#endif
