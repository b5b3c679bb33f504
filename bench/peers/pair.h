/* Round trips between a worker and a server, made, checked and timed as by `shardvan bench
 * exchange`. Each program brings its own way of moving the payloads. */
#ifndef SV_BENCH_PEERS_PAIR_H
#define SV_BENCH_PEERS_PAIR_H

#include "bench/peers/work.h"

struct pair {
    size_t out_bytes, in_bytes; /* of this end */
    char *out, *in;             /* host memory; each has room for at least one byte */
    int rounds;                 /* 0 chooses */
    int way;                    /* among those that the program names */
    bool serves;
    int socket; /* to the other process, after pair_fork */
};

struct pair_ops {
    /* For orders and verdicts, between the rounds. */
    void (*tell)(const struct pair *pair, const void *data, size_t bytes);
    void (*hear)(const struct pair *pair, void *data, size_t bytes);

    /* Send pair->out; or wait for the other end's payload, and return where it lies. */
    void (*send)(const struct pair *pair);
    const char *(*receive)(const struct pair *pair);

    /* NULL, unless the payloads move between GPU buffers. Then they are not stamped, and in checked
     * rounds these copy pair->out to the GPU, and what has arrived to pair->in. */
    void (*upload)(const struct pair *pair);
    void (*download)(const struct pair *pair);
};

/* Read SEND_BYTES RECV_BYTES ROUNDS and one of the ways, which end with NULL, or exit with status
 * 2. ways may be NULL. */
struct pair pair_parse(int argc, char **argv, const char *const *ways);

/* Become the worker or the server, and allocate. */
void pair_take_role(struct pair *pair, bool serves);

/* Fork, and take a role in each process. Neither outlives a failure of the other. */
void pair_fork(struct pair *pair);
void pair_tell(const struct pair *pair, const void *data, size_t bytes);
void pair_hear(const struct pair *pair, void *data, size_t bytes);

/* All rounds, and the worker's report. Returns main's status. */
int pair_run(const struct pair *pair, const struct pair_ops *ops);

#endif
