/* The kernels that fetch a list and make its copies.
 *
 * Copies are cut into tiles, which are dealt to the warps in turn. */
#include "src/kernels/copy_list.h"
#include "src/kernels/gpu_tile.cuh"

namespace
{

/* The list as 64-bit words: its count, and then to, from and bytes of each copy. */
constexpr uint32_t COPY_WORDS = 3;
constexpr uint32_t HEAD_WORDS = SV_COPY_LIST_MIN_BYTES / sizeof(uint64_t);
constexpr uint32_t BATCH_COPIES = SV_GPU_LIST_THREADS / COPY_WORDS; /* a word for each thread */
static_assert(sizeof(sv_copy_list) == sizeof(uint64_t));
static_assert(sizeof(sv_listed_copy) == COPY_WORDS * sizeof(uint64_t));

/* This block's share of some copies, as one member of a team of blocks. Adjacent tiles go to
 * different blocks, so that a few small copies spread too. */
DEVICE void copy_share(const uint64_t *copies, uint32_t count, uint32_t member, uint32_t members)
{
    uint64_t tile = threadIdx.x / LANES * members + member;
#pragma unroll 1
    for (; count > 0; count--, copies += COPY_WORDS) {
        const uint64_t to = copies[0], from = copies[1], bytes = copies[2];
        /* Tiles meet where the target's vectors do. */
        const uint64_t skew = to % SV_GPU_VECTOR_BYTES;
        const uint64_t tiles = bytes == 0 ? 0 : (skew + bytes + TILE_BYTES - 1) / TILE_BYTES;
#pragma unroll 1
        for (; tile < tiles; tile += members * BLOCK_WARPS) {
            const uint64_t begin = tile == 0 ? 0 : tile * TILE_BYTES - skew;
            const uint64_t end = min(bytes, (tile + 1) * TILE_BYTES - skew);
            copy_tile(to + begin, from + begin, end - begin);
        }
        tile -= tiles;
    }
}

__global__ void __launch_bounds__(SV_GPU_LIST_THREADS) sv_copy_listed(const uint64_t *list)
{
    __shared__ uint64_t batch[BATCH_COPIES * COPY_WORDS];
    const uint32_t count = list[0];
    if (count == 0)
        return;
    /* Teams take different batches, or every block would walk the whole of a long list. */
    const uint32_t teams = min((count + BATCH_COPIES - 1) / BATCH_COPIES, gridDim.x);
    const uint32_t team = blockIdx.x % teams, members = (gridDim.x - team + teams - 1) / teams;
    for (uint32_t first = team * BATCH_COPIES; first < count; first += teams * BATCH_COPIES) {
        const uint32_t taken = min(count - first, BATCH_COPIES);
        if (threadIdx.x < taken * COPY_WORDS)
            batch[threadIdx.x] = list[1 + first * COPY_WORDS + threadIdx.x];
        __syncthreads();
        copy_share(batch, taken, blockIdx.x / teams, members);
        __syncthreads();
    }
}

/* By one block. A short list crosses PCIe together with its count. */
__global__ void sv_fetch_list(uint64_t *fetched, const uint64_t *list)
{
    __shared__ uint64_t count;
    if (threadIdx.x < HEAD_WORDS) {
        const uint64_t word = fetched[threadIdx.x] = __ldcv(list + threadIdx.x);
        if (threadIdx.x == 0)
            count = word;
    }
    __syncthreads();
    for (uint64_t i = HEAD_WORDS + threadIdx.x; i <= count * COPY_WORDS; i += blockDim.x)
        fetched[i] = __ldcv(list + i);
}

} // namespace

const void *const sv_gpu_fetch_kernel = (const void *)sv_fetch_list;
const void *const sv_gpu_list_kernel = (const void *)sv_copy_listed;
