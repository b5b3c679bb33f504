/* Whole payloads: each is a stretch of the benchmarks' made-up values, which the seed picks. */
#include "cli/bench/payload.h"

#include "cli/bench/values.h"

void sv_bench_payload_fill(uint64_t seed, uint64_t offset, char *data, size_t bytes)
{
    uint64_t words[SV_BENCH_BLOCK_BYTES / sizeof(uint64_t)];
    for (size_t at = 0; at < bytes; at += sizeof words) {
        size_t part = sv_min(bytes - at, sizeof words);
        sv_bench_invent(SV_UINT8, seed * sizeof *words + offset + at, words, part);
        memcpy(data + at, words, part);
    }
}

size_t sv_bench_payload_mismatch(uint64_t seed, uint64_t offset, const char *data, size_t bytes)
{
    char expected[SV_BENCH_BLOCK_BYTES];
    for (size_t at = 0; at < bytes; at += sizeof expected) {
        size_t part = sv_min(bytes - at, sizeof expected);
        sv_bench_payload_fill(seed, offset + at, expected, part);
        size_t same = sv_bench_find_mismatch(SV_UINT8, data + at, expected, part, 0);
        if (same < part)
            return at + same;
    }
    return bytes;
}
