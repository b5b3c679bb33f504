/* The contents of an exchange's payloads, for `shardvan bench exchange` and for the programs that
 * it is compared with. A seed stands for one payload of one round. */
#ifndef SV_CLI_BENCH_PAYLOAD_H
#define SV_CLI_BENCH_PAYLOAD_H

#include <string.h>

#include "src/base/util.h"

/* The seed of a server's answer to a worker, or with server -1, of the worker's request. The
 * factors are odd, so that even the lowest byte changes from one round or rank to the next. */
static inline uint64_t sv_bench_seed(uint64_t round, int worker, int server)
{
    return (round + 1) * UINT64_C(0x9e3779b97f4a7c15) +
           (uint64_t)worker * UINT64_C(0xd1342543de82ef95) +
           (uint64_t)(server + 1) * UINT64_C(0x2545f4914f6cdd1d);
}

/* Put the seed in the first word and the last, which is all that a timed round can afford. */
static inline void sv_bench_stamp(uint64_t seed, char *data, size_t bytes)
{
    size_t head = sv_min(bytes, sizeof seed), tail = sv_min(bytes - head, sizeof seed);
    memcpy(data, &seed, head);
    memcpy(data + bytes - tail, &seed, tail);
}

static inline bool sv_bench_is_stamped(uint64_t seed, const char *data, size_t bytes)
{
    size_t head = sv_min(bytes, sizeof seed), tail = sv_min(bytes - head, sizeof seed);
    return memcmp(data, &seed, head) == 0 && memcmp(data + bytes - tail, &seed, tail) == 0;
}

/* Write every byte of the part of a payload that starts at offset, a multiple of 8. */
void sv_bench_payload_fill(uint64_t seed, uint64_t offset, char *data, size_t bytes);

/* The first byte of such a part that is wrong, or bytes. */
size_t sv_bench_payload_mismatch(uint64_t seed, uint64_t offset, const char *data, size_t bytes);

#endif
