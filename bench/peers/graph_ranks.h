/* Ranks that are threads of one process, and replay an all-reduce of float32 from CUDA graphs.
 * graph_ranks.cu times and checks it. Each program supplies the all-reduce. */
#ifndef SV_BENCH_PEERS_GRAPH_RANKS_H
#define SV_BENCH_PEERS_GRAPH_RANKS_H

#include <stddef.h>

enum {
    RANKS = 4,
    MOST_BYTES = 64 << 20,
};

/* Each function runs on the thread of its rank, while the other ranks call it too. */
struct graph_way {
    void (*open)(int rank); /* may be NULL */
    /* Enqueue the sum on a cudaStream_t, which may be in capture. count is a multiple of 16. */
    void (*all_reduce)(int rank, const float *in, float *out, size_t count, void *stream);
    void (*close)(int rank); /* may be NULL; the graphs are gone by then */
};

/* Time each of the sizes, which are numbers of bytes in a list that ends with NULL, and print one
 * JSON object. A wrong sum ends the process. Returns main's status. */
int graph_ranks_run(const struct graph_way *way, char **sizes);

/* Unless error is cudaSuccess, exit with its text. */
void graph_check(int error);

#endif
