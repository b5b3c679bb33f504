/* A job's links as a whole: when each is measured, and which stand out. Pure functions. */
#ifndef SV_CLI_DOCTOR_MATRIX_H
#define SV_CLI_DOCTOR_MATRIX_H

#include <stddef.h>

/* Where a job's members are. Hosts are numbered from 0. */
struct sv_matrix_places {
    int hosts, workers, servers;
    const int *worker_hosts, *server_hosts; /* by rank */
};

/* Give each of one worker's links a turn, by server. In a turn, a host is an end of the links of
 * at most one worker, which measures them one after another; other pairs of hosts do the same. */
int sv_matrix_schedule(const struct sv_matrix_places *places, int worker, int *turns, int *count_p);

enum {
    SV_OUTLIER_LATENCY = 1,
    SV_OUTLIER_BANDWIDTH = 2,
};

struct sv_matrix_cell {
    const char *kind; /* links of one kind should be equally fast */
    double latency_us, gbytes_per_s;

    /* sv_matrix_mark sets these. */
    double usual_us, usual_gbytes_per_s; /* the kind's medians; of two, the better */
    unsigned outliers;
};

/* Mark links with over twice the usual latency, or under 60% of the usual bandwidth. */
int sv_matrix_mark(struct sv_matrix_cell *cells, size_t count);

#endif
