/* The threads, graphs, clock and checks of an all-reduce that is replayed from graphs.
 *
 * A round replays a number of calls, each with buffers and values of its own, so that every result
 * can be checked afterwards. It is timed by the host, from a barrier until all streams are idle. */
#include <cuda_runtime.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

extern "C" {
#include "bench/peers/graph_ranks.h"
#include "bench/peers/work.h"
}

enum {
    ROUNDS = 9,
    FEW_CALLS = 20,   /* in a round; also the length of the longer graphs */
    MANY_CALLS = 200, /* in a round of up to SMALL_BYTES */
    SMALL_BYTES = 1 << 20,
    PERIOD = 4093, /* a prime, so a block that lands in the wrong place shows */
    BLOCKS = 256,
    THREADS = 512,
};

struct rank {
    int index;
    pthread_t thread;
    cudaStream_t stream;
    float *in, *out;    /* the buffers of a round's calls, end to end */
    unsigned *is_wrong; /* pinned */
};

static const graph_way *way;
static char **sizes;
static pthread_barrier_t barrier;

void graph_check(int error)
{
    if (error != cudaSuccess) {
        fprintf(stderr, "%s: %s\n", program_invocation_short_name,
                cudaGetErrorString((cudaError_t)error));
        _exit(EXIT_FAILURE); /* exit would wait for the other ranks' streams */
    }
}

/* Small integers, whose sum is exact in any order. */
static __device__ float value(size_t at, int rank, int round)
{
    return (float)((int)(at % PERIOD) * (rank + 1) + round);
}

static __global__ void fill(float *in, float *out, size_t count, int rank, int round)
{
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < count; at += BLOCKS * THREADS) {
        in[at] = value(at, rank, round);
        out[at] = 0.5f;
    }
}

static __global__ void verify(const float *out, size_t count, int round, unsigned *is_wrong)
{
    for (size_t at = blockIdx.x * THREADS + threadIdx.x; at < count; at += BLOCKS * THREADS) {
        float sum = 0;
        for (int rank = 0; rank < RANKS; rank++)
            sum += value(at, rank, round);
        if (out[at] != sum)
            *is_wrong = 1;
    }
}

/* Wait until every rank's stream is idle. Loading a kernel or freeing a graph before that could
 * wait for a stream that waits for this rank. Returns the time. */
static uint64_t settle(const rank *own)
{
    graph_check(cudaGetLastError());
    graph_check(cudaStreamSynchronize(own->stream));
    pthread_barrier_wait(&barrier);
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static cudaGraphExec_t capture(const rank *own, size_t count, int first_call, int length)
{
    cudaGraph_t graph;
    cudaGraphExec_t ready;
    graph_check(cudaStreamBeginCapture(own->stream, cudaStreamCaptureModeThreadLocal));
    for (int call = first_call; call < first_call + length; call++)
        way->all_reduce(own->index, own->in + call * count, own->out + call * count, count,
                        own->stream);
    graph_check(cudaStreamEndCapture(own->stream, &graph));
    graph_check(cudaGraphInstantiate(&ready, graph, 0));
    graph_check(cudaGraphUpload(ready, own->stream));
    graph_check(cudaGraphDestroy(graph));
    return ready;
}

/* The median time of a call, in graphs that have `length` calls each. */
static double time_call_us(const rank *own, size_t count, int length)
{
    int calls = count * sizeof(float) <= SMALL_BYTES ? MANY_CALLS : FEW_CALLS;
    cudaGraphExec_t graphs[MANY_CALLS];
    uint64_t times_ns[ROUNDS];
    way->all_reduce(own->index, own->in, own->out, count, own->stream); /* it may set things up */
    settle(own);
    for (int i = 0; i < calls / length; i++)
        graphs[i] = capture(own, count, i * length, length);
    settle(own);
    for (int round = -WARMUP_ROUNDS; round < ROUNDS; round++) {
        fill<<<BLOCKS, THREADS, 0, own->stream>>>(own->in, own->out, calls * count, own->index,
                                                  round);
        uint64_t start_ns = settle(own);
        for (int i = 0; i < calls / length; i++)
            graph_check(cudaGraphLaunch(graphs[i], own->stream));
        times_ns[max(round, 0)] = settle(own) - start_ns;
        verify<<<BLOCKS, THREADS, 0, own->stream>>>(own->out, calls * count, round, own->is_wrong);
        settle(own);
        if (*own->is_wrong) {
            fprintf(stderr, "rank %d has a wrong sum of %zu values in round %d\n", own->index,
                    count, round);
            _exit(EXIT_FAILURE);
        }
    }
    for (int i = 0; i < calls / length; i++)
        graph_check(cudaGraphExecDestroy(graphs[i]));
    settle(own);
    work timed = {};
    timed.rounds = ROUNDS;
    return work_percentile_us(&timed, times_ns, 50) / calls;
}

static void *run_rank(void *argument)
{
    const rank *own = (const rank *)argument;
    graph_check(cudaSetDevice(0));
    if (way->open != NULL)
        way->open(own->index);
    settle(own);
    for (char **size = sizes; *size != NULL; size++) {
        size_t count = work_number(*size, MOST_BYTES) / sizeof(float);
        double alone_us = time_call_us(own, count, 1);
        double among_us = time_call_us(own, count, FEW_CALLS);
        if (own->index == 0)
            printf("\"%s\": {\"1\": %.3f, \"%d\": %.3f}, ", *size, alone_us, FEW_CALLS, among_us);
    }
    if (way->close != NULL)
        way->close(own->index);
    return NULL;
}

static void open_rank(rank *own, int index)
{
    own->index = index;
    graph_check(cudaStreamCreateWithFlags(&own->stream, cudaStreamNonBlocking));
    graph_check(cudaMalloc(&own->in, (size_t)FEW_CALLS * MOST_BYTES));
    graph_check(cudaMalloc(&own->out, (size_t)FEW_CALLS * MOST_BYTES));
    graph_check(cudaMallocHost(&own->is_wrong, sizeof(*own->is_wrong)));
    *own->is_wrong = 0;
}

int graph_ranks_run(const graph_way *given_way, char **given_sizes)
{
    way = given_way;
    sizes = given_sizes;
    for (char **size = sizes; *size != NULL; size++) {
        uint64_t bytes = work_number(*size, MOST_BYTES);
        if (bytes == 0 || bytes % 64 != 0) {
            fprintf(stderr, "%s is not a multiple of 64 bytes, up to %d\n", *size, MOST_BYTES);
            return 2;
        }
    }
    rank ranks[RANKS];
    for (int index = 0; index < RANKS; index++)
        open_rank(&ranks[index], index);
    pthread_barrier_init(&barrier, NULL, RANKS);
    printf("{");
    for (rank &each : ranks) {
        errno = pthread_create(&each.thread, NULL, run_rank, &each);
        work_require(errno == 0, "pthread_create");
    }
    for (rank &each : ranks)
        pthread_join(each.thread, NULL);
    printf("\"verified\": true}\n");
    return EXIT_SUCCESS;
}
