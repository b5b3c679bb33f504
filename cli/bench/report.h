/* A benchmark's result on standard output, for people or as JSON. */
#ifndef SV_CLI_BENCH_REPORT_H
#define SV_CLI_BENCH_REPORT_H

#include <jansson.h>

#include "cli/bench/timing.h"
#include "src/base/error.h"

struct sv_bench_report {
    const struct sv_bench_options *options;
    const struct sv_bench_timing *timing; /* worker 0's */

    /* The benchmark's own part of the report. details_json returns NULL if memory runs out. */
    const void *details;
    json_t *(*details_json)(const struct sv_bench_report *report);
    void (*print_details)(const struct sv_bench_report *report);

    /* sv_bench_conclude fills these in. */
    int workers, servers;
    bool verified;
};

double sv_bench_us(uint64_t ns);

/* Every worker calls this with what its check found wrong, or NULL, and worker 0 prints the report.
 * Returns: an error on all of them if any found something wrong. */
int sv_bench_conclude(struct sv_node *node, const struct sv_error *wrong,
                      struct sv_bench_report *report);

#endif
