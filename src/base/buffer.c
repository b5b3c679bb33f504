/* Byte queues. */
#include "src/base/buffer.h"

#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/util.h"

enum {
    FIRST_CAPACITY = 256
};

/* Half of the storage stays free, so that moving the contents back to its start is rare. */
int sv_buffer_reserve(struct sv_buffer *buffer, size_t bytes)
{
    size_t held = sv_buffer_bytes(buffer), capacity = sv_max(2 * (held + bytes), FIRST_CAPACITY);
    if (capacity > buffer->capacity) {
        char *storage = realloc(buffer->storage, capacity);
        if (storage == NULL)
            return sv_fail(SV_ENOMEM, "out of memory for a queue of %zu bytes", capacity);
        buffer->storage = storage;
        buffer->capacity = capacity;
    }
    memmove(buffer->storage, buffer->storage + buffer->start, held);
    buffer->start = 0;
    buffer->end = held;
    return SV_OK;
}

void *sv_buffer_grow(struct sv_buffer *buffer, size_t bytes)
{
    if ((buffer->storage == NULL || bytes > buffer->capacity - buffer->end) &&
        sv_buffer_reserve(buffer, bytes) != SV_OK)
        return NULL;
    buffer->end += bytes;
    return buffer->storage + buffer->end - bytes;
}

int sv_buffer_append(struct sv_buffer *buffer, const void *data, size_t bytes)
{
    void *room = sv_buffer_grow(buffer, bytes);
    if (room == NULL)
        return SV_ENOMEM;
    memcpy(room, data, bytes);
    return SV_OK;
}

void sv_buffer_consume(struct sv_buffer *buffer, size_t bytes)
{
    buffer->start += bytes;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}

void sv_buffer_free(struct sv_buffer *buffer)
{
    free(buffer->storage);
    *buffer = (struct sv_buffer){ 0 };
}
