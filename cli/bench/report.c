/* A benchmark's result on standard output, for people or as JSON. */
#include "cli/bench/report.h"

#include <stdio.h>

#include "src/base/settings.h"
#include "src/base/util.h"

enum {
    VANS_TEXT_BYTES = 32,
    JSON_DIGITS = 12, /* every nanosecond, and no binary noise */
};

/* Such as "shm", or "shm+rdma" for a job that used both. */
static const char *name_vans(const struct sv_bench_report *report, char text[VANS_TEXT_BYTES])
{
    text[0] = '\0';
    for (int van = 0, used = 0; van < SV_VAN_COUNT; van++) {
        if (report->timing->vans >> van & 1)
            used += snprintf(text + used, VANS_TEXT_BYTES - (size_t)used, "%s%s",
                             used > 0 ? "+" : "", sv_van_name(van));
    }
    return text;
}

double sv_bench_us(uint64_t ns)
{
    return (double)ns / SV_NS_PER_US;
}

static int print_json(const struct sv_bench_report *report)
{
    const struct sv_bench_timing *timing = report->timing;
    const struct sv_bench_options *options = report->options;
    char vans[VANS_TEXT_BYTES];
    /* clang-format off */
    json_t *object = json_pack("{sf sf si ss sb si si ss ss}",
        "p50_us", sv_bench_us(timing->p50_ns),
        "p99_us", sv_bench_us(timing->p99_ns),
        "rounds", timing->rounds,
        "van", name_vans(report, vans),
        "verified", report->verified,
        "workers", report->workers,
        "servers", report->servers,
        "device", options->on_gpu ? "cuda" : "cpu",
        "memory", options->plain_memory ? "plain" : "shared");
    /* clang-format on */
    int failed = json_object_update_new(object, report->details_json(report));
    if (!failed) {
        json_dumpf(object, stdout, JSON_REAL_PRECISION(JSON_DIGITS));
        putchar('\n');
    }
    json_decref(object);
    return failed ? sv_fail_memory() : SV_OK;
}

static int print_report(const struct sv_bench_report *report)
{
    if (report->options->json)
        return print_json(report);
    char vans[VANS_TEXT_BYTES];
    printf("job       workers: %d, servers: %d, van: %s\n", report->workers, report->servers,
           name_vans(report, vans));
    report->print_details(report);
    return SV_OK;
}

int sv_bench_conclude(struct sv_node *node, const struct sv_error *wrong,
                      struct sv_bench_report *report)
{
    bool any_wrong = wrong != NULL;
    int rc = sv_bench_any(node, "wrong", &any_wrong);
    report->workers = sv_node_workers(node);
    report->servers = sv_node_servers(node);
    report->verified = !any_wrong;
    if (rc == SV_OK && sv_node_rank(node) == 0)
        rc = print_report(report);
    if (wrong != NULL)
        return sv_fail_with(wrong);
    return rc == SV_OK && any_wrong ? sv_fail(SV_EMISMATCH, "another worker got a wrong result")
                                    : rc;
}
