/* The caller's own buffers as lasting regions.
 *
 * A NIC keeps the pages that it was given, so other memory at the same address must not pass for
 * the buffer, nor for any part of it. CUDA numbers its allocations. Host pages are watched. */
#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ps/memory/internal.h"

/* One of the GPU allocations that a buffer lies in. Memory that is mapped in steps has several. */
struct gpu_piece {
    const char *start, *end; /* within the buffer */
    uint64_t id;
};

struct sv_registration {
    struct sv_user_buffer buffer; /* first, so that freeing that frees this */
    size_t piece_count;
    struct gpu_piece pieces[];
};

/* The piece that starts at data, up to end at most. Its id is 0 if that is no GPU memory. */
static struct gpu_piece gpu_piece_at(struct sv_gpu *gpu, const char *data, const char *end)
{
    struct sv_gpu_allocation found;
    if (gpu->ops->locate(gpu, data, &found) != SV_OK || found.gpu < 0)
        return (struct gpu_piece){ data, end, 0 };
    const char *found_end = found.base + found.bytes;
    return (struct gpu_piece){ data, data < found_end && found_end < end ? found_end : end,
                               found.id };
}

static bool gpu_pieces_changed(struct sv_gpu *gpu, const struct sv_registration *registration,
                               const struct sv_span *span)
{
    for (size_t i = 0; i < registration->piece_count; i++) {
        const struct gpu_piece *piece = &registration->pieces[i];
        if (piece->start < span->data + span->bytes && span->data < piece->end &&
            gpu_piece_at(gpu, piece->start, piece->end).id != piece->id)
            return true;
    }
    return false;
}

int sv_registration_check(struct sv_gpu *gpu, const struct sv_user_buffer *buffer,
                          const struct sv_span *span)
{
    if (!sv_region_remapped(buffer->region) && !gpu_pieces_changed(gpu, (const void *)buffer, span))
        return SV_OK;
    return sv_fail(SV_EINVAL,
                   "it lies where a registered buffer was freed; call sv_unregister for %p, and "
                   "do that before freeing, remapping or discarding any of its pages",
                   (const void *)buffer->data);
}

/* NULL without memory. */
static struct sv_registration *describe(struct sv_buffers *buffers, char *data, uint64_t bytes,
                                        bool on_gpu)
{
    const char *end = data + bytes;
    size_t count = 0;
    for (const char *at = data; on_gpu && at < end; at = gpu_piece_at(buffers->gpu, at, end).end)
        count++;
    struct sv_registration *registration =
        malloc(sizeof(*registration) + count * sizeof(struct gpu_piece));
    if (registration == NULL)
        return NULL;
    *registration = (struct sv_registration){ .buffer.data = data, .piece_count = count };
    for (size_t i = 0; i < count; i++)
        registration->pieces[i] =
            gpu_piece_at(buffers->gpu, i > 0 ? registration->pieces[i - 1].end : data, end);
    return registration;
}

/* msync with MS_ASYNC does nothing but look for holes. */
static bool is_mapped(char *data, uint64_t bytes)
{
    size_t lead = (uintptr_t)data % (size_t)getpagesize();
    return msync(data - lead, lead + bytes, MS_ASYNC) == 0;
}

static int add_registration(struct sv_buffers *buffers, char *data, uint64_t bytes, bool on_gpu)
{
    SV_TRY(sv_memory_check(buffers->gpu, "call", "it", data, bytes, on_gpu));
    SV_LOCK_GUARD(buffers->runtime);
    if (!on_gpu && !is_mapped(data, bytes))
        return sv_fail(SV_EINVAL, "not all of it is mapped; check its size");
    struct sv_registration *registration = describe(buffers, data, bytes, on_gpu);
    if (registration == NULL)
        return sv_fail_memory();
    struct sv_user_buffer *buffer = &registration->buffer;
    int status = sv_user_buffer_add(buffers, buffer, bytes);
    if (status != SV_OK) {
        free(registration);
        return status;
    }
    status = sv_region_open(buffers->transport, data, bytes, on_gpu, false, &buffer->region);
    if (status == SV_OK)
        sv_region_keep(buffers->transport, buffer->region);
    else
        sv_user_buffer_free(buffers, buffer);
    return status;
}

int sv_buffers_register(struct sv_buffers *buffers, enum sv_memory memory, void *data,
                        uint64_t bytes)
{
    if (memory != SV_MEMORY_HOST && memory != SV_MEMORY_GPU)
        return sv_fail(SV_EINVAL, "sv_register: %d is not a kind of memory", (int)memory);
    if (data == NULL || bytes == 0 || bytes > UINTPTR_MAX - (uintptr_t)data)
        return sv_fail(SV_EINVAL, "sv_register: %" PRIu64 " bytes at %p are no buffer", bytes,
                       data);
    if (add_registration(buffers, data, bytes, memory == SV_MEMORY_GPU) != SV_OK)
        return sv_fail_within("sv_register of %" PRIu64 " bytes at %p", bytes, data);
    return SV_OK;
}

int sv_buffers_unregister(struct sv_buffers *buffers, void *data)
{
    SV_LOCK_GUARD(buffers->runtime);
    struct sv_user_buffer *buffer = sv_user_buffer_find(buffers, data);
    if (buffer == NULL || buffer->data != data || buffer->allocation != NULL)
        return sv_fail(SV_EINVAL, "sv_unregister: this node has not registered %p", data);
    if (buffer->users > 0)
        return sv_fail(SV_EINVAL,
                       "sv_unregister: a task still uses %p, or a channel does; wait "
                       "for the one, or close the other",
                       data);
    sv_region_close(buffers->transport, buffer->region);
    sv_user_buffer_free(buffers, buffer);
    return SV_OK;
}
