/* Threads that share a reduction with their caller.
 *
 * Whoever is awake takes the next piece. The caller does too, and then waits only for pieces that
 * are under way, so a thread that the system is slow to wake costs nothing. Reductions come in
 * bursts, so a thread looks for the next one for a while before it sleeps. A small one wants only
 * the first few threads, which lets the others fall asleep.
 *
 * The reduction's description is read only by a thread that holds one of its pieces. */
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/thread.h"
#include "src/base/util.h"
#include "src/kernels/cpu.h"

/* These count the bytes of all operands. */
#define THREAD_BYTES (128 * SV_KIB) /* for less, another thread costs more than it saves */
#define MAX_PIECE_BYTES SV_MIB      /* tens of microseconds */
#define WAKING_BYTES SV_MIB         /* a smaller reduction gets threads only within a burst */
#define PIECE_UNIT 1024             /* elements, so that pieces of a run share no cache line */

#define SPIN_NS (500 * SV_NS_PER_US)
#define YIELD_NS (10 * SV_NS_PER_US)

/* Thread 0 is the caller. */
struct helper {
    struct sv_reducers *reducers;
    pthread_t thread;
    sem_t woken;
    atomic_bool sleeps;
};

struct sv_reducers {
    enum sv_isa isa;
    int threads;
    uint64_t ended_ns; /* of the last reduction that was worth sharing */
    const struct sv_reduction *reduction;
    uint64_t piece, pieces; /* its elements, and how many there are */
    _Atomic uint64_t untaken, unfinished;
    atomic_int wanted; /* threads */
    atomic_bool closing;
    struct helper helpers[];
};

/* Each thread wakes two more, so that none spends long on it. */
static void wake_after(struct sv_reducers *reducers, int index)
{
    for (int next = 2 * index + 1; next <= 2 * index + 2 && next < reducers->wanted; next++) {
        struct helper *helper = &reducers->helpers[next];
        if (helper->sleeps && atomic_exchange(&helper->sleeps, false))
            sem_post(&helper->woken);
    }
}

static void take_pieces(struct sv_reducers *reducers)
{
    for (uint64_t left = reducers->untaken; left > 0;) {
        if (!atomic_compare_exchange_weak(&reducers->untaken, &left, left - 1))
            continue;
        const struct sv_reduction *reduction = reducers->reduction;
        uint64_t begin = (reducers->pieces - left) * reducers->piece;
        uint64_t end = sv_min(begin + reducers->piece, reduction->rows * reduction->run);
        sv_reduce_cpu_part(reducers->isa, reduction, begin, end);
        reducers->unfinished--;
        left = reducers->untaken;
    }
}

/* One turn of a loop that waits. Returns the time. */
static uint64_t relax(uint64_t *yield_at_ns)
{
    uint64_t now_ns = sv_now_ns();
    if (now_ns > *yield_at_ns) {
        sched_yield();
        *yield_at_ns = sv_now_ns() + YIELD_NS;
    }
    return now_ns;
}

static void *serve(void *argument)
{
    struct helper *helper = argument;
    struct sv_reducers *reducers = helper->reducers;
    int index = (int)(helper - reducers->helpers);
    uint64_t sleep_at_ns = 0, yield_at_ns = 0;
    while (!reducers->closing) {
        if (reducers->untaken > 0 && index < reducers->wanted) {
            wake_after(reducers, index);
            take_pieces(reducers);
        } else if (relax(&yield_at_ns) < sleep_at_ns) {
            continue;
        } else {
            helper->sleeps = true;
            sem_wait(&helper->woken);
        }
        sleep_at_ns = sv_now_ns() + SPIN_NS;
    }
    return NULL;
}

int sv_reducers_open(int threads, struct sv_reducers **reducers_p)
{
    if (threads < 1)
        return sv_fail(SV_EINVAL, "a reduction needs at least 1 thread, not %d", threads);
    struct sv_reducers *reducers =
        calloc(1, sizeof(*reducers) + (size_t)threads * sizeof(struct helper));
    if (reducers == NULL)
        return sv_fail_memory();
    reducers->isa = sv_isa_best();
    for (reducers->threads = 1; reducers->threads < threads; reducers->threads++) {
        struct helper *helper = &reducers->helpers[reducers->threads];
        helper->reducers = reducers;
        sem_init(&helper->woken, 0, 0);
        int rc = sv_thread_start(&helper->thread, "sv-reduce", serve, helper);
        if (rc != SV_OK) {
            sem_destroy(&helper->woken);
            sv_reducers_close(reducers);
            return rc;
        }
    }
    *reducers_p = reducers;
    return SV_OK;
}

void sv_reducers_close(struct sv_reducers *reducers)
{
    if (reducers == NULL)
        return;
    reducers->closing = true;
    for (int i = 1; i < reducers->threads; i++)
        sem_post(&reducers->helpers[i].woken);
    for (int i = 1; i < reducers->threads; i++) {
        pthread_join(reducers->helpers[i].thread, NULL);
        sem_destroy(&reducers->helpers[i].woken);
    }
    free(reducers);
}

static void share(struct sv_reducers *reducers, const struct sv_reduction *reduction,
                  uint64_t bytes, uint64_t threads)
{
    uint64_t elements = reduction->rows * reduction->run;
    uint64_t pieces = sv_round_up(sv_div_up(bytes, MAX_PIECE_BYTES), threads);
    reducers->reduction = reduction;
    reducers->piece = sv_round_up(sv_div_up(elements, pieces), PIECE_UNIT);
    reducers->pieces = sv_div_up(elements, reducers->piece);
    reducers->unfinished = reducers->pieces;
    reducers->wanted = (int)threads;
    reducers->untaken = reducers->pieces;
    wake_after(reducers, 0);
    take_pieces(reducers);
    for (uint64_t yield_at_ns = sv_now_ns() + YIELD_NS; reducers->unfinished > 0;)
        relax(&yield_at_ns);
}

void sv_reducers_run(struct sv_reducers *reducers, const struct sv_reduction *reduction,
                     int max_threads)
{
    uint64_t element_bytes =
        ((uint64_t)reduction->in_count + reduction->out_count) * sv_dtype_size(reduction->dtype);
    if (reduction->stepping != NULL)
        element_bytes += (1 + reduction->stepping->rule.states) * sizeof(float);
    uint64_t bytes = reduction->rows * reduction->run * element_bytes;
    uint64_t threads = sv_min(bytes / THREAD_BYTES, sv_min(reducers->threads, max_threads));
    if (threads > 1 && (bytes >= WAKING_BYTES || sv_now_ns() - reducers->ended_ns < SPIN_NS))
        share(reducers, reduction, bytes, threads);
    else
        sv_reduce_cpu(reducers->isa, reduction);
    if (threads > 1)
        reducers->ended_ns = sv_now_ns();
}
