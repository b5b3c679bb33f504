/* A warp's copy of one tile. Its loads are volatile, because the host or another GPU may have
 * rewritten the source since it was last in a cache. */
#ifndef SV_KERNELS_GPU_TILE_CUH
#define SV_KERNELS_GPU_TILE_CUH

#include "src/kernels/gpu_group.cuh"

constexpr uint32_t LANES = 32;
constexpr uint32_t BLOCK_WARPS = SV_GPU_LIST_THREADS / LANES;
constexpr uint32_t TILE_BYTES = LANES * SV_GPU_LIST_THREAD_BYTES;
constexpr uint32_t TILE_LOADS = SV_GPU_LIST_THREAD_BYTES / SV_GPU_VECTOR_BYTES;

/* By one warp. The addresses are a whole number of Words apart. */
template <typename Word> DEVICE void copy_as(char *to, const char *from, uint32_t bytes)
{
    const uint32_t lane = threadIdx.x % LANES;
    const uint32_t before = min(bytes, uint32_t(-uintptr_t(to) % sizeof(Word)));
    const uint32_t words = (bytes - before) / sizeof(Word);
    /* Fewer than LANES bytes lie before and after the words. */
    const uint32_t edge = lane < before ? lane : lane + words * sizeof(Word);
    char edge_byte = edge < bytes ? __ldcv(from + edge) : 0;
    auto to_words = reinterpret_cast<Word *>(to + before);
    auto from_words = reinterpret_cast<const Word *>(from + before);
#pragma unroll 1
    for (uint32_t first = lane; first < words; first += LANES * TILE_LOADS) {
        Word values[TILE_LOADS];
#pragma unroll
        for (uint32_t i = 0; i < TILE_LOADS; i++)
            if (first + i * LANES < words)
                values[i] = __ldcv(from_words + first + i * LANES);
#pragma unroll
        for (uint32_t i = 0; i < TILE_LOADS; i++)
            if (first + i * LANES < words)
                __stwb(to_words + first + i * LANES, values[i]);
    }
    if (edge < bytes)
        __stwb(to + edge, edge_byte);
}

DEVICE void copy_tile(uint64_t to, uint64_t from, uint32_t bytes)
{
    auto target = reinterpret_cast<char *>(to);
    auto source = reinterpret_cast<const char *>(from);
    if ((to - from) % sizeof(uint4) == 0)
        copy_as<uint4>(target, source, bytes);
    else if ((to - from) % sizeof(uint32_t) == 0)
        copy_as<uint32_t>(target, source, bytes);
    else
        copy_as<uint8_t>(target, source, bytes);
}

#endif
