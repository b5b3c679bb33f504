/* The report of sync and reshard: the model, the speed, and what each worker moved. */
#include "cli/bench/model_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "src/base/optimizer.h"
#include "src/base/util.h"

static double gb_per_s(const struct sv_bench_report *report)
{
    const struct sv_bench_moved *moved = report->details;
    return (double)moved->model->bytes / (double)sv_max(report->timing->p50_ns, 1);
}

/* offset is that of a counter in struct sv_stats. */
static uint64_t per_round(const struct sv_bench_report *report, int rank, size_t offset)
{
    uint64_t total;
    memcpy(&total, (const char *)&report->timing->workers[rank].stats + offset, sizeof total);
    return total / (uint64_t)report->timing->rounds;
}

static const struct {
    const char *name;
    size_t offset;
} counters[] = {
    { "pushed_bytes", offsetof(struct sv_stats, pushed_bytes) },
    { "pulled_bytes", offsetof(struct sv_stats, pulled_bytes) },
    { "staged_bytes", offsetof(struct sv_stats, staged_bytes) },
    { "nccl_calls", offsetof(struct sv_stats, nccl_calls) },
};

static json_t *details_json(const struct sv_bench_report *report)
{
    const struct sv_bench_moved *moved = report->details;
    /* clang-format off */
    json_t *object = json_pack("{sb sI sI sf sb ss* ss* ss*}",
        "bit_exact", report->verified && !report->timing->used_nccl,
        "tensors", (json_int_t)moved->model->count,
        "bytes", (json_int_t)moved->model->bytes,
        "gb_per_s", gb_per_s(report),
        "in_place", report->options->in_place,
        "optimizer", sv_optimizer_kind_name(report->options->optimizer),
        "from", moved->from,
        "to", moved->to);
    /* clang-format on */
    int failed = 0;
    for (size_t i = 0; i < SV_COUNT_OF(counters); i++) {
        json_t *list = json_array();
        for (int rank = 0; rank < report->workers; rank++)
            failed |= json_array_append_new(
                list, json_integer((json_int_t)per_round(report, rank, counters[i].offset)));
        failed |= json_object_set_new(object, counters[i].name, list);
    }
    if (failed)
        json_decref(object);
    return failed ? NULL : object;
}

static void print_details(const struct sv_bench_report *report)
{
    const struct sv_bench_moved *moved = report->details;
    const struct sv_bench_timing *timing = report->timing;
    const struct sv_bench_options *options = report->options;
    printf("data      %" PRIu64 " bytes in %zu tensor%s, %s %s memory%s\n", moved->model->bytes,
           moved->model->count, moved->model->count == 1 ? "" : "s",
           options->plain_memory ? "plain" : "shared", options->on_gpu ? "GPU" : "host",
           options->in_place ? ", in place" : "");
    if (moved->from != NULL)
        printf("layouts   from %s to %s\n", moved->from, moved->to);
    if (options->optimizer != 0)
        printf("optimizer %s, on the servers; a sample of each tensor is verified\n",
               sv_optimizer_kind_name(options->optimizer));
    printf("round     p50 %.1f us, p99 %.1f us, of %d; %.3f GB/s%s\n", sv_bench_us(timing->p50_ns),
           sv_bench_us(timing->p99_ns), timing->rounds, gb_per_s(report),
           moved->from == NULL ? " for each worker" : "");
    printf("verified  %s\n", !report->verified   ? "NO"
                             : timing->used_nccl ? "yes, to rounding: NCCL adds in its own order"
                                                 : "yes, bit for bit, on every worker");

    printf("\nper round");
    for (size_t i = 0; i < SV_COUNT_OF(counters); i++)
        printf(" %14s", counters[i].name);
    for (int rank = 0; rank < report->workers; rank++) {
        printf("\nworker %-2d", rank);
        for (size_t i = 0; i < SV_COUNT_OF(counters); i++)
            printf(" %14" PRIu64, per_round(report, rank, counters[i].offset));
    }
    putchar('\n');
}

int sv_bench_conclude_model(const struct sv_bench_options *options, struct sv_node *node,
                            const struct sv_bench_timing *timing,
                            const struct sv_bench_moved *moved, const struct sv_error *wrong)
{
    struct sv_bench_report report = {
        .options = options,
        .timing = timing,
        .details = moved,
        .details_json = details_json,
        .print_details = print_details,
    };
    return sv_bench_conclude(node, wrong, &report);
}
