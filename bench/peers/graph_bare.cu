/* A bare all-reduce for graph_ranks.h: copies, flags and a sum, with no check for a mismatch or a
 * dead peer. As between processes, a rank reads no other's tensors, only the room that each copies
 * its input to. It waits with stream memory operations or in a spinning kernel, on flags in pinned
 * memory. A kernel can also spin on flags in the GPU's memory. */
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

extern "C" {
#include "bench/peers/graph_ranks.h"
#include "bench/peers/work.h"
}

enum {
    THREADS = 512,
    MOST_BLOCKS = 256,
    MOST_WHOLE_BYTES = 256 << 10, /* above this, each rank sums only its share */
};

/* What one block of a rank hears from the same block of each peer, in a cache line of its own. */
struct alignas(128) inbox {
    unsigned from[RANKS];
};

struct team {
    float4 *rooms[RANKS];
    inbox *inboxes;     /* [MOST_BLOCKS][RANKS] */
    unsigned *meetings; /* [MOST_BLOCKS][RANKS] on the GPU: how many each block has been to */
};

static team everyone;
static unsigned resident_blocks; /* that each rank can have on the GPU at once */
static decltype(&cuStreamBatchMemOp) batch_memory_operations;

/* Other ranks write the rooms, so their loads must pass the L1 cache by. */
static __device__ float4 sum_at(const team &ranks, int own, const float4 *in, size_t at,
                                size_t room_at)
{
    float4 terms[RANKS], sum = {};
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++)
        terms[rank] = __ldcg(rank == own ? in + at : ranks.rooms[rank] + room_at);
#pragma unroll
    for (float4 term : terms)
        sum = { sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w };
    return sum;
}

/* Wait until this block of every rank has come to the meeting of this number. */
static __device__ void meet(const team &ranks, int own, unsigned number)
{
    volatile inbox *inboxes = ranks.inboxes + blockIdx.x * RANKS;
    int peer = threadIdx.x;
    __syncthreads();
    if (peer == own) {
        ranks.meetings[blockIdx.x * RANKS + own] = number;
    } else if (peer < RANKS) {
        __threadfence();
        inboxes[peer].from[own] = number;
        while (inboxes[own].from[peer] < number) {
        }
        __threadfence();
    }
    __syncthreads();
}

static __device__ size_t first_vector(void)
{
    return blockIdx.x * THREADS + threadIdx.x;
}

/* Every rank sums everything. Calls use two parts of the rooms in turn, so one meeting will do. */
static __global__ void sum_whole(const __grid_constant__ team ranks, int own, const float4 *in,
                                 float4 *out, size_t vectors)
{
    unsigned number = ranks.meetings[blockIdx.x * RANKS + own] + 1;
    size_t part = number % 2 * vectors;
    for (size_t at = first_vector(); at < vectors; at += gridDim.x * THREADS)
        ranks.rooms[own][part + at] = in[at];
    meet(ranks, own, number);
    for (size_t at = first_vector(); at < vectors; at += gridDim.x * THREADS)
        out[at] = sum_at(ranks, own, in, at, part + at);
}

/* Each rank sums its share, and then copies the others' sums. */
static __global__ void sum_shares(const __grid_constant__ team ranks, int own,
                                  const float4 *__restrict__ in, float4 *__restrict__ out,
                                  size_t share)
{
    unsigned number = ranks.meetings[blockIdx.x * RANKS + own] + 1;
    float4 *room = ranks.rooms[own], held[RANKS];
    for (size_t at = first_vector(); at < share; at += gridDim.x * THREADS) {
        for (int step = 1; step < RANKS; step++)
            held[step] = in[(own + step) % RANKS * share + at];
        for (int step = 1; step < RANKS; step++)
            room[(own + step) % RANKS * share + at] = held[step];
    }
    meet(ranks, own, number);
    for (size_t at = first_vector(); at < share; at += gridDim.x * THREADS) {
        size_t mine = own * share + at;
        out[mine] = room[mine] = sum_at(ranks, own, in, mine, mine);
    }
    meet(ranks, own, number + 1);
    for (size_t at = first_vector(); at < share; at += gridDim.x * THREADS) {
        for (int step = 1; step < RANKS; step++) {
            int peer = (own + step) % RANKS;
            held[step] = __ldcg(ranks.rooms[peer] + peer * share + at);
        }
        for (int step = 1; step < RANKS; step++)
            out[(own + step) % RANKS * share + at] = held[step];
    }
}

static __global__ void sum_rooms(team ranks, int own, const float4 *in, float4 *out, size_t vectors)
{
    for (size_t at = first_vector(); at < vectors; at += gridDim.x * THREADS)
        out[at] = sum_at(ranks, own, in, at, at);
}

static unsigned blocks_for(size_t vectors)
{
    return min(resident_blocks, (unsigned)((vectors + THREADS - 1) / THREADS));
}

static void reduce_by_spins(int rank, const float *in, float *out, size_t count, void *stream)
{
    bool is_whole = count * sizeof(float) <= MOST_WHOLE_BYTES;
    size_t vectors = count / 4 / (is_whole ? 1 : RANKS);
    auto kernel = is_whole ? sum_whole : sum_shares;
    kernel<<<blocks_for(vectors), THREADS, 0, (cudaStream_t)stream>>>(
        everyone, rank, (const float4 *)in, (float4 *)out, vectors);
}

static CUstreamBatchMemOpParams write_of(unsigned *flag, unsigned value)
{
    CUstreamBatchMemOpParams write = {};
    write.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.writeValue.address = (CUdeviceptr)flag;
    write.writeValue.value = value;
    return write;
}

static CUstreamBatchMemOpParams wait_for(unsigned *flag)
{
    CUstreamBatchMemOpParams wait = {};
    wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.waitValue.address = (CUdeviceptr)flag;
    wait.waitValue.flags = CU_STREAM_WAIT_VALUE_EQ;
    wait.waitValue.value = 1;
    return wait;
}

/* A graph freezes the awaited value, so flags are reset. Two sets of inboxes take turns, which
 * keeps a peer from setting a flag again before that. */
static void meet_on_stream(inbox *inboxes, int own, cudaStream_t stream)
{
    const int peers = RANKS - 1;
    CUstreamBatchMemOpParams batch[3 * peers];
    for (int i = 0; i < peers; i++) {
        int peer = (own + 1 + i) % RANKS;
        batch[i] = write_of(&inboxes[peer].from[own], 1);
        batch[peers + i] = wait_for(&inboxes[own].from[peer]);
        batch[2 * peers + i] = write_of(&inboxes[own].from[peer], 0);
    }
    graph_check(batch_memory_operations(stream, 3 * peers, batch, 0));
}

static void reduce_by_waits(int rank, const float *in, float *out, size_t count, void *given)
{
    cudaStream_t stream = (cudaStream_t)given;
    graph_check(cudaMemcpyAsync(everyone.rooms[rank], in, count * sizeof(float), cudaMemcpyDefault,
                                stream));
    meet_on_stream(everyone.inboxes, rank, stream);
    sum_rooms<<<blocks_for(count / 4), THREADS, 0, stream>>>(everyone, rank, (const float4 *)in,
                                                             (float4 *)out, count / 4);
    meet_on_stream(everyone.inboxes + RANKS, rank, stream);
}

/* This also loads the kernels, which could wait for a parked stream later. */
static void count_resident_blocks(void)
{
    int processors, blocks;
    graph_check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, 0));
    resident_blocks = MOST_BLOCKS;
    decltype(&sum_whole) kernels[] = { sum_whole, sum_shares, sum_rooms };
    for (auto kernel : kernels) {
        graph_check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, THREADS, 0));
        resident_blocks = min(resident_blocks, (unsigned)(blocks * processors / RANKS));
    }
}

static void *zeroed(size_t bytes, bool is_pinned)
{
    void *data;
    graph_check(is_pinned ? cudaMallocHost(&data, bytes) : cudaMalloc(&data, bytes));
    graph_check(cudaMemset(data, 0, bytes));
    graph_check(cudaDeviceSynchronize());
    return data;
}

int main(int argc, char **argv)
{
    const char *name = argc > 2 ? argv[1] : "";
    bool waits = strcmp(name, "waits") == 0, is_pinned = waits || strcmp(name, "spins") == 0;
    if (!is_pinned && strcmp(name, "spins-on-gpu") != 0) {
        fprintf(stderr, "usage: graph_bare waits|spins|spins-on-gpu BYTES...\n");
        return 2;
    }
    count_resident_blocks();
    batch_memory_operations = (decltype(batch_memory_operations))dlsym(
        dlopen("libcuda.so.1", RTLD_NOW), "cuStreamBatchMemOp_v2");
    work_require(batch_memory_operations != NULL, "cuStreamBatchMemOp");
    for (float4 *&room : everyone.rooms)
        room = (float4 *)zeroed(MOST_BYTES, false);
    everyone.inboxes = (inbox *)zeroed(MOST_BLOCKS * RANKS * sizeof(inbox), is_pinned);
    everyone.meetings = (unsigned *)zeroed(MOST_BLOCKS * RANKS * sizeof(unsigned), false);
    graph_way way = { NULL, waits ? reduce_by_waits : reduce_by_spins, NULL };
    return graph_ranks_run(&way, argv + 2);
}
