/* A benchmark's buffers, of the kind that --device and --memory ask for. */
#ifndef SV_CLI_BENCH_MEMORY_H
#define SV_CLI_BENCH_MEMORY_H

#include "cli/bench/bench.h"

/* The most that one read or write moves. */
#define SV_BENCH_WINDOW_BYTES ((size_t)256 * 1024)

struct sv_bench_memory {
    struct sv_node *node;
    struct sv_server *server;
    enum sv_memory kind;
    bool plain;
    char *window; /* host memory, through which buffers are read and written */
    struct sv_gpu *gpu;
    void *stream;
    bool pinned;
};

/* One of node and server is NULL.
 * Ownership: the caller calls sv_bench_memory_close, after a failure too. */
int sv_bench_memory_open(const struct sv_bench_options *options, struct sv_node *node,
                         struct sv_server *server, struct sv_bench_memory *memory);
void sv_bench_memory_close(struct sv_bench_memory *memory);

int sv_bench_alloc(struct sv_bench_memory *memory, uint64_t bytes, void **data_p);
void sv_bench_free(struct sv_bench_memory *memory, void *data);

/* Copy the start of the window into a buffer, or the other way. Each returns when that is done. */
int sv_bench_write(struct sv_bench_memory *memory, void *to, size_t bytes);
int sv_bench_read(struct sv_bench_memory *memory, const void *from, size_t bytes);

/* Fill a buffer with the payload of a seed (payload.h), or count how many of its first bytes are
 * that payload's. */
int sv_bench_write_payload(struct sv_bench_memory *memory, uint64_t seed, char *to, uint64_t bytes);
int sv_bench_compare_payload(struct sv_bench_memory *memory, uint64_t seed, const char *from,
                             uint64_t bytes, uint64_t *right_p);

#endif
