/* The report of `shardvan bench exchange`: a histogram of the round trips, and their stages. */
#include "cli/bench/exchange_report.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "src/base/util.h"

enum {
    BAR_COLUMNS = 40,
};

/* Each bucket is about a quarter wider than the last, ten to a decade. */
static const uint64_t first_bounds_ns[] = { 100, 125, 160, 200, 250, 320, 400, 500, 630, 800 };

struct bucket {
    uint64_t from_ns, to_ns;
    int first, count; /* among the sorted times */
};

struct details {
    const struct sv_bench_calls *calls;
    uint64_t network_ns, queue_ns, server_ns; /* medians */
    int straggler, straggler_rounds;
};

static uint64_t upper_bound_ns(size_t index)
{
    uint64_t bound_ns = first_bounds_ns[index % SV_COUNT_OF(first_bounds_ns)];
    for (size_t decade = 0; decade < index / SV_COUNT_OF(first_bounds_ns); decade++)
        bound_ns *= 10;
    return bound_ns;
}

/* Go on to the next bucket that is not empty, if there is one. Start from a zeroed one. */
static bool next_bucket(const struct sv_bench_calls *calls, struct bucket *bucket)
{
    int first = bucket->first + bucket->count, end = first;
    if (first == calls->rounds)
        return false;
    size_t index = 0;
    while (upper_bound_ns(index) <= calls->times_ns[first])
        index++;
    uint64_t to_ns = upper_bound_ns(index);
    while (end < calls->rounds && calls->times_ns[end] < to_ns)
        end++;
    *bucket =
        (struct bucket){ index > 0 ? upper_bound_ns(index - 1) : 0, to_ns, first, end - first };
    return true;
}

static double calls_per_s(const struct sv_bench_calls *calls)
{
    return calls->rounds * (double)SV_NS_PER_S / (double)calls->elapsed_ns;
}

static json_t *histogram_json(const struct sv_bench_calls *calls)
{
    json_t *list = json_array();
    for (struct bucket bucket = { 0 }; next_bucket(calls, &bucket);) {
        json_t *entry = json_pack("{sf sf si}", "from_us", sv_bench_us(bucket.from_ns), "to_us",
                                  sv_bench_us(bucket.to_ns), "count", bucket.count);
        if (json_array_append_new(list, entry) != 0) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

static json_t *details_json(const struct sv_bench_report *report)
{
    const struct details *details = report->details;
    const struct sv_bench_options *options = report->options;
    /* clang-format off */
    return json_pack("{sI sI si si sb sb sf sI sI sI si sf so}",
        "send_bytes", (json_int_t)options->send_bytes,
        "recv_bytes", (json_int_t)options->recv_bytes,
        "depth", options->depth,
        "compute_us", options->compute_us,
        "graph", options->graph,
        "kernel", options->kernel,
        "calls_per_s", calls_per_s(details->calls),
        "network_ns", (json_int_t)details->network_ns,
        "queue_ns", (json_int_t)details->queue_ns,
        "server_ns", (json_int_t)details->server_ns,
        "straggler", details->straggler,
        "straggler_share", (double)details->straggler_rounds / details->calls->stage_rounds,
        "histogram", histogram_json(details->calls));
    /* clang-format on */
}

static void print_histogram(const struct sv_bench_calls *calls)
{
    uint64_t most = 1;
    for (struct bucket bucket = { 0 }; next_bucket(calls, &bucket);)
        most = sv_max(most, bucket.count);
    printf("\n%9s %9s %8s\n", "from us", "to us", "calls");
    for (struct bucket bucket = { 0 }; next_bucket(calls, &bucket);) {
        printf("%9.9g %9.9g %8d  ", sv_bench_us(bucket.from_ns), sv_bench_us(bucket.to_ns),
               bucket.count);
        for (uint64_t left = sv_div_up((uint64_t)bucket.count * BAR_COLUMNS, most); left > 0;
             left--)
            putchar('#');
        putchar('\n');
    }
}

static void print_details(const struct sv_bench_report *report)
{
    const struct details *details = report->details;
    const struct sv_bench_calls *calls = details->calls;
    const struct sv_bench_options *options = report->options;
    printf("data      %" PRIu64 " bytes out and %" PRIu64 " back, %s %s memory, depth %d%s%s\n",
           options->send_bytes, options->recv_bytes, options->plain_memory ? "plain" : "shared",
           options->on_gpu ? "GPU" : "host", options->depth, options->graph ? ", graph" : "",
           options->kernel ? ", kernels" : "");
    if (options->compute_us > 0)
        printf("compute   %d us before each call and each answer\n", options->compute_us);
    printf("round     p50 %.2f us, p99 %.2f us, of %d; %.0f calls a second for each worker\n",
           sv_bench_us(report->timing->p50_ns), sv_bench_us(report->timing->p99_ns), calls->rounds,
           calls_per_s(calls));
    printf("stages    network %.2f us, queue %.2f us, server %.2f us: medians of %d more\n",
           sv_bench_us(details->network_ns), sv_bench_us(details->queue_ns),
           sv_bench_us(details->server_ns), calls->stage_rounds);
    if (report->servers > 1)
        printf("straggler server %d came last in %d of those\n", details->straggler,
               details->straggler_rounds);
    printf("verified  %s\n", !report->verified ? "NO"
                             : options->on_gpu
                                 ? "yes, every byte before and after the timed rounds"
                                 : "yes, stamps in each round and every byte before and after");
    print_histogram(calls);
}

/* offset is that of a duration in struct sv_timing. */
static uint64_t median_ns(const struct sv_bench_calls *calls, size_t offset)
{
    uint64_t values[SV_BENCH_MAX_STAGE_ROUNDS];
    for (int i = 0; i < calls->stage_rounds; i++)
        memcpy(&values[i], (const char *)&calls->stages[i] + offset, sizeof *values);
    sv_bench_sort(values, calls->stage_rounds);
    return sv_bench_percentile(values, calls->stage_rounds, 50);
}

static void summarise_stages(const struct sv_bench_calls *calls, int servers,
                             struct details *details)
{
    details->network_ns = median_ns(calls, offsetof(struct sv_timing, network_ns));
    details->queue_ns = median_ns(calls, offsetof(struct sv_timing, queue_ns));
    details->server_ns = median_ns(calls, offsetof(struct sv_timing, server_ns));
    for (int server = 0; server < servers; server++) {
        int rounds = 0;
        for (int i = 0; i < calls->stage_rounds; i++)
            rounds += calls->stages[i].server == server;
        if (rounds > details->straggler_rounds) {
            details->straggler = server;
            details->straggler_rounds = rounds;
        }
    }
}

int sv_bench_conclude_exchange(const struct sv_bench_options *options, struct sv_node *node,
                               const struct sv_bench_calls *calls, const struct sv_error *wrong)
{
    struct sv_bench_timing timing = { .rounds = calls->rounds, .vans = calls->vans };
    struct details details = { .calls = calls };
    if (sv_node_rank(node) == 0) {
        sv_bench_summarise(calls->times_ns, &timing);
        summarise_stages(calls, sv_node_servers(node), &details);
    }
    struct sv_bench_report report = {
        .options = options,
        .timing = &timing,
        .details = &details,
        .details_json = details_json,
        .print_details = print_details,
    };
    return sv_bench_conclude(node, wrong, &report);
}
