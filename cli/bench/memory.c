/* A benchmark's buffers, on the host or on a GPU. */
#include "cli/bench/memory.h"

#include <inttypes.h>
#include <shardvan/memory.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/bench/payload.h"
#include "src/base/error.h"
#include "src/device/gpu.h"

int sv_bench_memory_open(const struct sv_bench_options *options, struct sv_node *node,
                         struct sv_server *server, struct sv_bench_memory *memory)
{
    *memory = (struct sv_bench_memory){
        .node = node,
        .server = server,
        .kind = options->on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST,
        .plain = options->plain_memory,
        .window = aligned_alloc((size_t)getpagesize(), SV_BENCH_WINDOW_BYTES),
    };
    if (memory->window == NULL)
        return sv_fail_memory();
    if (!options->on_gpu)
        return SV_OK;
    int rc = sv_gpu_open(options->gpu, &memory->gpu);
    if (rc == SV_OK)
        rc = memory->gpu->ops->stream_open(memory->gpu, &memory->stream);
    if (rc == SV_OK)
        rc = memory->gpu->ops->pin(memory->gpu, memory->window, SV_BENCH_WINDOW_BYTES);
    memory->pinned = rc == SV_OK;
    return rc;
}

void sv_bench_memory_close(struct sv_bench_memory *memory)
{
    struct sv_gpu *gpu = memory->gpu;
    if (gpu != NULL) {
        if (memory->pinned)
            gpu->ops->unpin(gpu, memory->window);
        if (memory->stream != NULL)
            gpu->ops->stream_close(gpu, memory->stream);
        gpu->ops->close(gpu);
    }
    free(memory->window);
}

int sv_bench_alloc(struct sv_bench_memory *memory, uint64_t bytes, void **data_p)
{
    if (!memory->plain)
        return memory->server != NULL ? sv_server_alloc(memory->server, memory->kind, bytes, data_p)
                                      : sv_alloc(memory->node, memory->kind, bytes, data_p);
    if (memory->gpu != NULL)
        return memory->gpu->ops->alloc(memory->gpu, bytes, data_p);
    *data_p = malloc(bytes);
    return *data_p != NULL ? SV_OK : sv_fail(SV_ENOMEM, "cannot allocate %" PRIu64 " bytes", bytes);
}

void sv_bench_free(struct sv_bench_memory *memory, void *data)
{
    if (data == NULL)
        return;
    if (!memory->plain && memory->server != NULL)
        sv_server_free(memory->server, data);
    else if (!memory->plain)
        sv_free(memory->node, data);
    else if (memory->gpu != NULL)
        memory->gpu->ops->free(memory->gpu, data);
    else
        free(data);
}

static int copy(struct sv_bench_memory *memory, void *to, const void *from, size_t bytes)
{
    struct sv_gpu *gpu = memory->gpu;
    if (gpu == NULL) {
        memcpy(to, from, bytes);
        return SV_OK;
    }
    int rc = gpu->ops->copy(gpu, memory->stream,
                            &(struct sv_gpu_copy){ to, from, bytes, 1, bytes, bytes });
    return rc == SV_OK ? gpu->ops->stream_sync(gpu, memory->stream) : rc;
}

int sv_bench_write(struct sv_bench_memory *memory, void *to, size_t bytes)
{
    return copy(memory, to, memory->window, bytes);
}

int sv_bench_read(struct sv_bench_memory *memory, const void *from, size_t bytes)
{
    return copy(memory, memory->window, from, bytes);
}

int sv_bench_write_payload(struct sv_bench_memory *memory, uint64_t seed, char *to, uint64_t bytes)
{
    int rc = SV_OK;
    for (uint64_t at = 0; rc == SV_OK && at < bytes; at += SV_BENCH_WINDOW_BYTES) {
        size_t part = sv_min(bytes - at, SV_BENCH_WINDOW_BYTES);
        sv_bench_payload_fill(seed, at, memory->window, part);
        rc = sv_bench_write(memory, to + at, part);
    }
    return rc;
}

int sv_bench_compare_payload(struct sv_bench_memory *memory, uint64_t seed, const char *from,
                             uint64_t bytes, uint64_t *right_p)
{
    *right_p = 0;
    for (uint64_t at = 0; *right_p == at && at < bytes; at += SV_BENCH_WINDOW_BYTES) {
        size_t part = sv_min(bytes - at, SV_BENCH_WINDOW_BYTES);
        int rc = sv_bench_read(memory, from + at, part);
        if (rc != SV_OK)
            return rc;
        *right_p += sv_bench_payload_mismatch(seed, at, memory->window, part);
    }
    return SV_OK;
}
