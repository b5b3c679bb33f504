/* A bare loop over shared memory: one thread per core, and no protocol around it. */
#ifndef SV_BENCH_PEERS_LOOP_H
#define SV_BENCH_PEERS_LOOP_H

#include "bench/peers/work.h"

#ifdef __x86_64__
#include <immintrin.h>
#define FOR_EACH_VECTOR_WIDTH __attribute__((target_clones("avx2", "default")))
#else
#define FOR_EACH_VECTOR_WIDTH
#endif

/* Written out, because gcc turns the plain loops into scalar code. */
typedef float vector __attribute__((vector_size(32), may_alias));

struct loop {
    struct work work;
    size_t units; /* which the threads share evenly */
    int ways;     /* of doing the work; the fastest is reported */
    /* Untimed. Rounds before 0 warm up. */
    void (*prepare)(const struct loop *loop, int round);
    void (*run)(const struct loop *loop, int way, size_t begin, size_t end);
    bool (*verify)(const struct loop *loop);
};

/* Memory of the kind that sv_alloc gives. Exits if there is none. */
void *loop_map_shared(size_t bytes);

/* Time every way, check each, and report. Returns main's status. */
int loop_run(const struct loop *loop);

static inline void loop_store(vector *to, const vector *value, bool streaming)
{
#ifdef __x86_64__
    if (streaming) {
        vector v = *value;
        _mm_stream_ps((float *)to, (__m128){ v[0], v[1], v[2], v[3] });
        _mm_stream_ps((float *)to + 4, (__m128){ v[4], v[5], v[6], v[7] });
        return;
    }
#endif
    (void)streaming;
    *to = *value;
}

#endif
