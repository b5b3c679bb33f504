/* The threads and the clock of a bare loop. */
#include "bench/peers/loop.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "src/base/util.h"
#include "transport/pages.h"

struct share {
    struct team *team;
    pthread_t thread;
    size_t begin, end;
    uint64_t start_ns, end_ns;
};

struct team {
    const struct loop *loop;
    struct share shares[CPU_SETSIZE];
    int threads;
    pthread_barrier_t barrier; /* the threads and main, before and after each round */
    atomic_int awake;          /* threads that have left it for this round */
    int way;                   /* of the next round; one past the last tells the threads to end */
};

void *loop_map_shared(size_t bytes)
{
    bytes = sv_round_up(sv_max(bytes, 1), SV_HUGE_PAGE_BYTES);
    int fd = memfd_create("loop", MFD_CLOEXEC);
    work_require(fd >= 0 && ftruncate(fd, (off_t)bytes) == 0, "memfd");
    void *data = sv_pages_map(fd, bytes);
    work_require(data != NULL, "mmap");
    sv_pages_prepare(data, bytes);
    close(fd);
    return data;
}

static void *run_share(void *argument)
{
    struct share *share = argument;
    struct team *team = share->team;
    for (;;) {
        pthread_barrier_wait(&team->barrier);
        if (team->way == team->loop->ways)
            return NULL;
        /* Waking a thread takes longer than a small round, and is no part of the work. */
        for (team->awake++; team->awake < team->threads;)
            sched_yield();
        share->start_ns = sv_monotonic_ns();
        team->loop->run(team->loop, team->way, share->begin, share->end);
        __atomic_thread_fence(__ATOMIC_SEQ_CST); /* completes the streaming stores */
        share->end_ns = sv_monotonic_ns();
        pthread_barrier_wait(&team->barrier);
    }
}

/* Each thread keeps to its own core, so that none waits for another's to come free. */
static void start_threads(struct team *team)
{
    cpu_set_t cores;
    work_require(sched_getaffinity(0, sizeof(cores), &cores) == 0, "sched_getaffinity");
    team->threads = CPU_COUNT(&cores);
    pthread_barrier_init(&team->barrier, NULL, (unsigned)team->threads + 1);
    size_t next = 0;
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (!CPU_ISSET(core, &cores))
            continue;
        struct share *share = &team->shares[next];
        share->team = team;
        share->begin = team->loop->units * next / (size_t)team->threads;
        share->end = team->loop->units * ++next / (size_t)team->threads;
        errno = pthread_create(&share->thread, NULL, run_share, share);
        work_require(errno == 0, "pthread_create");
        cpu_set_t own;
        CPU_ZERO(&own);
        CPU_SET(core, &own);
        pthread_setaffinity_np(share->thread, sizeof(own), &own);
    }
}

/* No thread needs another's share, unlike a worker, so a round counts from the first start. */
static void time_rounds(struct team *team, uint64_t *times_ns)
{
    for (int round = -WARMUP_ROUNDS; round < team->loop->work.rounds; round++) {
        team->loop->prepare(team->loop, round);
        team->awake = 0;
        pthread_barrier_wait(&team->barrier);
        pthread_barrier_wait(&team->barrier);
        uint64_t start_ns = UINT64_MAX, end_ns = 0;
        for (int i = 0; i < team->threads; i++) {
            start_ns = sv_min(start_ns, team->shares[i].start_ns);
            end_ns = sv_max(end_ns, team->shares[i].end_ns);
        }
        if (round >= 0)
            times_ns[round] = end_ns - start_ns;
    }
}

int loop_run(const struct loop *loop)
{
    static struct team team;
    static uint64_t times_ns[MAX_ROUNDS], best_ns[MAX_ROUNDS];
    team.loop = loop;
    start_threads(&team);
    bool verified = true;
    for (; team.way < loop->ways; team.way++) {
        time_rounds(&team, times_ns);
        verified &= loop->verify(loop);
        if (team.way == 0 || work_percentile_us(&loop->work, times_ns, 50) <
                                 work_percentile_us(&loop->work, best_ns, 50))
            memcpy(best_ns, times_ns, sizeof(best_ns));
    }
    work_report(&loop->work, best_ns, verified);

    pthread_barrier_wait(&team.barrier);
    for (int i = 0; i < team.threads; i++)
        pthread_join(team.shares[i].thread, NULL);
    return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
