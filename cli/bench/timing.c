/* Timing rounds over all workers of a job.
 *
 * The scheduler's barrier releases workers one after another, and a round cannot finish before the
 * last is released. So where all share a clock, a round lasts from the last start to the last end.
 * Elsewhere it lasts as long as it took the slowest worker, which includes that delay.
 *
 * Figures travel through the scheduler's table, never through the servers under test. */
#include "cli/bench/timing.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "src/base/settings.h"
#include "src/base/util.h"

enum {
    WARM_ROUNDS = 2, /* after the first, which also connects and maps */
    MIN_CHOSEN_ROUNDS = 5,
    MAX_CHOSEN_ROUNDS = 10000,
    TARGET_MS = 1500,
};

struct span {
    uint64_t start_ns, end_ns, own_ns;
};

int sv_bench_share(struct sv_node *node, const char *topic, int from, void *data, size_t bytes)
{
    int rc = SV_OK;
    for (size_t at = 0; rc == SV_OK && at < bytes; at += SV_MAX_VALUE_BYTES) {
        char key[128];
        snprintf(key, sizeof key, "bench/%s/%d/%zu", topic, from, at);
        size_t part = sv_min(bytes - at, SV_MAX_VALUE_BYTES), got = part;
        rc = from == sv_node_rank(node) ? sv_node_put(node, key, (char *)data + at, part)
                                        : sv_node_get(node, key, (char *)data + at, part, &got);
        if (rc == SV_OK && got != part)
            rc = sv_fail(SV_EMISMATCH, "worker %d runs another release of the benchmark", from);
    }
    return rc;
}

/* Give every worker the bits that any has. */
static int unite(struct sv_node *node, const char *topic, unsigned *bits_p)
{
    int rank = sv_node_rank(node);
    int rc = rank != 0 ? sv_bench_share(node, topic, rank, bits_p, sizeof *bits_p) : SV_OK;
    for (int from = 1; rank == 0 && rc == SV_OK && from < sv_node_workers(node); from++) {
        unsigned bits = 0;
        rc = sv_bench_share(node, topic, from, &bits, sizeof bits);
        *bits_p |= bits;
    }
    return rc == SV_OK ? sv_bench_share(node, topic, 0, bits_p, sizeof *bits_p) : rc;
}

int sv_bench_any(struct sv_node *node, const char *topic, bool *flag_p)
{
    unsigned bits = *flag_p;
    int rc = unite(node, topic, &bits);
    *flag_p = bits != 0;
    return rc;
}

int sv_bench_vans(struct sv_node *node, unsigned *vans_p)
{
    *vans_p = 0;
    for (int server = 0; server < sv_node_servers(node); server++) {
        enum sv_van_kind van;
        if (sv_van_parse(sv_node_van(node, server), &van) != SV_OK)
            return sv_error_status();
        *vans_p |= 1U << van;
    }
    return unite(node, "vans", vans_p);
}

static int time_round(const struct sv_bench_round *round, struct span *span)
{
    int rc = sv_node_barrier(round->node);
    if (rc == SV_OK && round->prepare != NULL) {
        rc = round->prepare(round->context);
        if (rc == SV_OK)
            rc = sv_node_barrier(round->node);
    }
    span->start_ns = sv_monotonic_ns();
    if (rc == SV_OK)
        rc = round->run(round->context);
    span->end_ns = sv_monotonic_ns();
    span->own_ns = span->end_ns - span->start_ns;
    return rc;
}

/* Ends with a barrier, so that what a worker does next takes no core from another's last round. */
static int time_rounds(const struct sv_bench_round *round, int count, struct span *spans)
{
    int rc = SV_OK;
    for (int i = 0; rc == SV_OK && i < count; i++)
        rc = time_round(round, &spans[i]);
    return rc == SV_OK ? sv_node_barrier(round->node) : rc;
}

int sv_bench_run_once(const struct sv_bench_round *round)
{
    struct span span;
    return time_rounds(round, 1, &span);
}

/* Worker 0 decides on the number of rounds. */
static int warm_up(const struct sv_bench_round *round, int *rounds_p)
{
    if (round->is_warm)
        return sv_bench_share(round->node, "rounds", 0, rounds_p, sizeof *rounds_p);
    struct span spans[1 + WARM_ROUNDS];
    int rc = time_rounds(round, 1 + WARM_ROUNDS, spans);
    if (rc != SV_OK)
        return rc;
    uint64_t each_ns = (spans[WARM_ROUNDS].end_ns - spans[0].end_ns) / WARM_ROUNDS + 1;
    uint64_t fitting = TARGET_MS * SV_NS_PER_MS / each_ns;
    if (*rounds_p == 0)
        *rounds_p = (int)sv_max(MIN_CHOSEN_ROUNDS, sv_min(fitting, MAX_CHOSEN_ROUNDS));
    return sv_bench_share(round->node, "rounds", 0, rounds_p, sizeof *rounds_p);
}

/* One boot of one machine, and one time namespace. SHARDVAN_HOST_ID may say anything. */
static void name_clock(char *name, size_t capacity)
{
    char boot[64] = "";
    FILE *file = fopen("/proc/sys/kernel/random/boot_id", "re");
    if (file == NULL || fgets(boot, sizeof boot, file) == NULL)
        gethostname(boot, sizeof boot - 1);
    if (file != NULL)
        fclose(file);
    struct stat space = { 0 };
    (void)stat("/proc/self/ns/time", &space); /* a kernel without it has one clock */
    snprintf(name, capacity, "%s %ju", boot, (uintmax_t)space.st_ino);
}

static int measure(const struct sv_bench_round *round, int rounds, struct span *spans,
                   struct sv_bench_worker *me)
{
    struct sv_stats before = { .size = sizeof before }, *stats = &me->stats;
    *stats = before;
    int rc = sv_node_stats(round->node, &before);
    if (rc == SV_OK)
        rc = time_rounds(round, rounds, spans);
    if (rc == SV_OK)
        rc = sv_node_stats(round->node, stats);
    stats->pushed_bytes -= before.pushed_bytes;
    stats->pulled_bytes -= before.pulled_bytes;
    stats->staged_bytes -= before.staged_bytes;
    stats->nccl_calls -= before.nccl_calls;

    name_clock(me->clock, sizeof me->clock);
    return rc;
}

static int share_figures(struct sv_node *node, int from, struct sv_bench_worker *worker,
                         struct span *spans, int rounds)
{
    int rc = sv_bench_share(node, "worker", from, worker, sizeof *worker);
    return rc == SV_OK ? sv_bench_share(node, "spans", from, spans, (size_t)rounds * sizeof *spans)
                       : rc;
}

static int smallest_first(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

void sv_bench_sort(uint64_t *values, int count)
{
    qsort(values, (size_t)count, sizeof *values, smallest_first);
}

uint64_t sv_bench_percentile(const uint64_t *sorted, int count, int percent)
{
    return sorted[sv_div_up((uint64_t)count * (uint64_t)percent, 100) - 1];
}

void sv_bench_summarise(uint64_t *times_ns, struct sv_bench_timing *timing)
{
    sv_bench_sort(times_ns, timing->rounds);
    timing->p50_ns = sv_bench_percentile(times_ns, timing->rounds, 50);
    timing->p99_ns = sv_bench_percentile(times_ns, timing->rounds, 99);
}

/* On worker 0, whose spans become those of the whole job. */
static int gather(struct sv_node *node, const struct sv_bench_worker *me, struct span *spans,
                  struct sv_bench_timing *timing)
{
    int rounds = timing->rounds;
    timing->workers = calloc((size_t)sv_node_workers(node), sizeof *timing->workers);
    struct span *theirs = calloc((size_t)rounds, sizeof *theirs);
    uint64_t *times_ns = calloc((size_t)rounds, sizeof *times_ns);
    if (timing->workers == NULL || theirs == NULL || times_ns == NULL) {
        free(times_ns);
        free(theirs);
        return sv_fail_memory();
    }
    timing->workers[0] = *me;
    bool one_clock = true;
    int rc = SV_OK;
    for (int from = 1; rc == SV_OK && from < sv_node_workers(node); from++) {
        rc = share_figures(node, from, &timing->workers[from], theirs, rounds);
        one_clock &= strncmp(timing->workers[from].clock, me->clock, sizeof me->clock) == 0;
        for (int i = 0; i < rounds; i++)
            spans[i] = (struct span){ sv_max(spans[i].start_ns, theirs[i].start_ns),
                                      sv_max(spans[i].end_ns, theirs[i].end_ns),
                                      sv_max(spans[i].own_ns, theirs[i].own_ns) };
    }
    free(theirs);

    for (int i = 0; i < rounds; i++)
        times_ns[i] = one_clock ? spans[i].end_ns - spans[i].start_ns : spans[i].own_ns;
    sv_bench_summarise(times_ns, timing);
    free(times_ns);
    return rc;
}

int sv_bench_time(const struct sv_bench_round *round, int rounds, struct sv_bench_timing *timing)
{
    int rc = warm_up(round, &rounds);
    *timing = (struct sv_bench_timing){ .rounds = rounds };
    if (rc != SV_OK)
        return rc;
    struct span *spans = calloc((size_t)rounds, sizeof *spans);
    if (spans == NULL)
        return sv_fail_memory();
    struct sv_node *node = round->node;
    struct sv_bench_worker me = { 0 };
    rc = measure(round, rounds, spans, &me);
    if (rc == SV_OK)
        rc = sv_node_rank(node) == 0 ? gather(node, &me, spans, timing)
                                     : share_figures(node, sv_node_rank(node), &me, spans, rounds);
    free(spans);
    if (rc == SV_OK)
        rc = sv_bench_vans(node, &timing->vans);
    timing->used_nccl = me.stats.nccl_calls > 0;
    return rc == SV_OK ? sv_bench_any(node, "nccl", &timing->used_nccl) : rc;
}
