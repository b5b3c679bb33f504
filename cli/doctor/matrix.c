/* The schedule of a job's measurements, and the marking of outliers. */
#include "cli/doctor/matrix.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"

#define LATENCY_FACTOR 2.0
#define BANDWIDTH_SHARE 0.6 /* catches a link of half the width */

struct census {
    int workers, servers;
};

static int callers(const struct census *hosts, int from, int to)
{
    return hosts[to].servers > 0 ? hosts[from].workers : 0;
}

/* A tournament: in round r, host a meets host r - a, which may be itself. The workers of the lower
 * host go first. */
int sv_matrix_schedule(const struct sv_matrix_places *places, int worker, int *turns, int *count_p)
{
    int host_count = places->hosts, own = places->worker_hosts[worker], place = 0, count = 0;
    struct census *hosts = calloc((size_t)host_count, sizeof *hosts);
    if (hosts == NULL)
        return sv_fail_memory();
    for (int rank = 0; rank < places->workers; rank++) {
        hosts[places->worker_hosts[rank]].workers++;
        place += rank < worker && places->worker_hosts[rank] == own;
    }
    for (int rank = 0; rank < places->servers; rank++)
        hosts[places->server_hosts[rank]].servers++;

    for (int round = 0; round < host_count; round++) {
        int other = (round + host_count - own) % host_count, longest = 0;
        for (int rank = 0; rank < places->servers; rank++) {
            if (places->server_hosts[rank] == other)
                turns[rank] = count + place + (other < own ? callers(hosts, other, own) : 0);
        }
        for (int a = 0; a < host_count; a++) {
            int b = (round + host_count - a) % host_count;
            int length = callers(hosts, a, b) + (a != b ? callers(hosts, b, a) : 0);
            longest = length > longest ? length : longest;
        }
        count += longest;
    }
    free(hosts);
    *count_p = count;
    return SV_OK;
}

/* These sort by kind, and then from the best to the worst. */
static int by_latency(const void *first, const void *second)
{
    const struct sv_matrix_cell *a = *(void *const *)first, *b = *(void *const *)second;
    int order = strcmp(a->kind, b->kind);
    return order != 0 ? order : (a->latency_us > b->latency_us) - (a->latency_us < b->latency_us);
}

static int by_bandwidth(const void *first, const void *second)
{
    const struct sv_matrix_cell *a = *(void *const *)first, *b = *(void *const *)second;
    return (a->gbytes_per_s < b->gbytes_per_s) - (a->gbytes_per_s > b->gbytes_per_s);
}

static void mark_kind(struct sv_matrix_cell **cells, size_t count)
{
    double usual_us = cells[(count - 1) / 2]->latency_us;
    qsort(cells, count, sizeof *cells, by_bandwidth);
    double usual_gbytes_per_s = cells[(count - 1) / 2]->gbytes_per_s;
    for (size_t i = 0; i < count; i++) {
        struct sv_matrix_cell *cell = cells[i];
        cell->usual_us = usual_us;
        cell->usual_gbytes_per_s = usual_gbytes_per_s;
        cell->outliers =
            (cell->latency_us > LATENCY_FACTOR * usual_us ? SV_OUTLIER_LATENCY : 0) |
            (cell->gbytes_per_s < BANDWIDTH_SHARE * usual_gbytes_per_s ? SV_OUTLIER_BANDWIDTH : 0);
    }
}

int sv_matrix_mark(struct sv_matrix_cell *cells, size_t count)
{
    struct sv_matrix_cell **sorted = calloc(count + 1, sizeof *sorted);
    if (sorted == NULL)
        return sv_fail_memory();
    for (size_t i = 0; i < count; i++)
        sorted[i] = &cells[i];
    qsort(sorted, count, sizeof *sorted, by_latency);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && strcmp(sorted[end]->kind, sorted[first]->kind) == 0)
            end++;
        mark_kind(sorted + first, end - first);
    }
    free(sorted);
    return SV_OK;
}
