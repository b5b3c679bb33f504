/* Buffers that hold a pattern whenever no task has them. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/chaos/chaos.h"

#define IDLE (-12345.0F)

enum {
    WATCHED = 64 /* of those whose tasks have failed; the oldest makes room */
};

static struct guarded retired[WATCHED];
static size_t retired_count;

static void fill(const struct guarded *buffer, float value, float slope)
{
    for (uint64_t i = 0; i < buffer->count; i++)
        buffer->data[i] = value + slope * (float)(i % 61);
}

void guarded_expect(const struct guarded *buffer, float value, float slope, const char *what)
{
    for (uint64_t i = 0; i < buffer->count; i++) {
        float expected = value + slope * (float)(i % 61);
        if (buffer->data[i] == expected)
            continue;
        char detail[128];
        snprintf(detail, sizeof(detail), "element %llu is %.9g, not %.9g", (unsigned long long)i,
                 buffer->data[i], expected);
        wrong(what, detail);
    }
}

static void check_idle(const struct guarded *buffer)
{
    guarded_expect(buffer, IDLE, 0, "a buffer was written after its task had ended");
}

void guarded_fill(struct sv_node *node, struct guarded *buffer, float value)
{
    uint64_t bytes = buffer->count * sizeof(float);
    if (buffer->data != NULL)
        check_idle(buffer);
    else if (!buffer->is_shared)
        buffer->data = malloc(bytes);
    else if (sv_alloc(node, SV_MEMORY_HOST, bytes, (void **)&buffer->data) != SV_OK)
        wrong("sv_alloc", sv_last_error());
    fill(buffer, value, 1);
}

static void discard(struct sv_node *node, struct guarded *buffer)
{
    if (!buffer->is_shared)
        free(buffer->data);
    else if (sv_free(node, buffer->data) != SV_OK)
        wrong("sv_free", sv_last_error());
    buffer->data = NULL;
}

void guarded_release(struct sv_node *node, struct guarded *buffer, bool failed)
{
    fill(buffer, IDLE, 0);
    if (failed) {
        struct guarded *place = &retired[retired_count++ % WATCHED];
        check_idle(place);
        discard(node, place);
        *place = *buffer;
        buffer->data = NULL;
    }
}

void guarded_check_retired(void)
{
    for (size_t i = 0; i < WATCHED; i++)
        check_idle(&retired[i]);
}
