/* Threads that share a reduction with their caller.
 *
 * Whoever is awake takes the next piece. The caller does too, and then waits only for pieces that
 * are under way, so a thread that the system is slow to wake costs nothing. */
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/thread.h"
#include "src/base/util.h"
#include "src/kernels/cpu.h"

#define PIECE_BYTES SV_MIB /* over all operands: tens of microseconds, as long as a wake-up */
#define PIECE_UNIT 4096    /* elements, so that pieces of a run share no cache line */
#define SPIN_NS (100 * SV_NS_PER_US)

struct sv_reducers {
    enum sv_isa isa;
    pthread_mutex_t mutex; /* guards all that follows, up to thread_count */
    pthread_cond_t has_work, is_done;
    const struct sv_reduction *reduction;
    uint64_t next, end, piece; /* in elements */
    _Atomic int under_way;     /* may be read without the mutex */
    bool closing;
    int thread_count;
    pthread_t threads[];
};

/* Called, and returns, with the mutex held. */
static void take_pieces(struct sv_reducers *reducers)
{
    while (reducers->next < reducers->end) {
        const struct sv_reduction *reduction = reducers->reduction;
        uint64_t begin = reducers->next, end = sv_min(begin + reducers->piece, reducers->end);
        reducers->next = end;
        reducers->under_way++;
        pthread_mutex_unlock(&reducers->mutex);
        sv_reduce_cpu_part(reducers->isa, reduction, begin, end);
        pthread_mutex_lock(&reducers->mutex);
        reducers->under_way--;
    }
}

static void *serve(void *argument)
{
    struct sv_reducers *reducers = argument;
    pthread_mutex_lock(&reducers->mutex);
    while (!reducers->closing) {
        take_pieces(reducers);
        if (reducers->under_way == 0)
            pthread_cond_signal(&reducers->is_done);
        pthread_cond_wait(&reducers->has_work, &reducers->mutex);
    }
    pthread_mutex_unlock(&reducers->mutex);
    return NULL;
}

int sv_reducers_open(int threads, struct sv_reducers **reducers_p)
{
    if (threads < 1)
        return sv_fail(SV_EINVAL, "a reduction needs at least 1 thread, not %d", threads);
    struct sv_reducers *reducers =
        calloc(1, sizeof(*reducers) + (size_t)(threads - 1) * sizeof(pthread_t));
    if (reducers == NULL)
        return sv_fail_memory();
    reducers->isa = sv_isa_best();
    pthread_mutex_init(&reducers->mutex, NULL);
    pthread_cond_init(&reducers->has_work, NULL);
    pthread_cond_init(&reducers->is_done, NULL);
    for (int i = 0; i < threads - 1; i++) {
        int rc = sv_thread_start(&reducers->threads[i], "sv-reduce", serve, reducers);
        if (rc != SV_OK) {
            sv_reducers_close(reducers);
            return rc;
        }
        reducers->thread_count++;
    }
    *reducers_p = reducers;
    return SV_OK;
}

void sv_reducers_close(struct sv_reducers *reducers)
{
    if (reducers == NULL)
        return;
    pthread_mutex_lock(&reducers->mutex);
    reducers->closing = true;
    pthread_cond_broadcast(&reducers->has_work);
    pthread_mutex_unlock(&reducers->mutex);
    for (int i = 0; i < reducers->thread_count; i++)
        pthread_join(reducers->threads[i], NULL);
    pthread_cond_destroy(&reducers->is_done);
    pthread_cond_destroy(&reducers->has_work);
    pthread_mutex_destroy(&reducers->mutex);
    free(reducers);
}

/* The last pieces end sooner than a sleeper would wake, unless their thread was preempted. */
static void await_pieces(struct sv_reducers *reducers)
{
    uint64_t sleep_ns = sv_now_ns() + SPIN_NS;
    while (reducers->under_way > 0 && sv_now_ns() < sleep_ns)
        continue;
    if (reducers->under_way == 0)
        return;
    pthread_mutex_lock(&reducers->mutex);
    while (reducers->under_way > 0)
        pthread_cond_wait(&reducers->is_done, &reducers->mutex);
    pthread_mutex_unlock(&reducers->mutex);
}

void sv_reducers_run(struct sv_reducers *reducers, const struct sv_reduction *reduction)
{
    uint64_t elements = reduction->rows * reduction->run;
    uint64_t element_bytes =
        ((uint64_t)reduction->in_count + reduction->out_count) * sv_dtype_size(reduction->dtype);
    if (reduction->stepping != NULL)
        element_bytes += (1 + reduction->stepping->rule.states) * sizeof(float);
    if (reducers->thread_count == 0 || elements * element_bytes < 2 * PIECE_BYTES) {
        sv_reduce_cpu(reducers->isa, reduction);
        return;
    }
    pthread_mutex_lock(&reducers->mutex);
    reducers->reduction = reduction;
    reducers->next = 0;
    reducers->end = elements;
    reducers->piece = sv_round_up(sv_div_up(PIECE_BYTES, element_bytes), PIECE_UNIT);
    uint64_t spare_pieces = (elements - 1) / reducers->piece;
    pthread_mutex_unlock(&reducers->mutex);

    if (spare_pieces >= (uint64_t)reducers->thread_count)
        pthread_cond_broadcast(&reducers->has_work);
    else
        for (uint64_t i = 0; i < spare_pieces; i++)
            pthread_cond_signal(&reducers->has_work);

    pthread_mutex_lock(&reducers->mutex);
    take_pieces(reducers);
    pthread_mutex_unlock(&reducers->mutex);
    await_pieces(reducers);
}
