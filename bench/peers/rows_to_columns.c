/* The least that a reshard over shared memory must do: copy each element once, from its row shard
 * to its column shard. The matrix and the shards are those of `shardvan bench reshard --bytes`. */
#include <stdio.h>
#include <string.h>

#include "bench/peers/loop.h"
#include "src/base/util.h"

enum way {
    BY_MEMCPY,
    BY_STREAMING,
    BY_STREAMING_WITH_PREFETCH,
    WAYS,
};

enum {
    LINE_BYTES = 64,
    PREFETCH_BYTES = 1024,
};

/* An axis cut as PyTorch's chunk does. Element i of the matrix has the bits of i + 1. */
struct cut {
    size_t length, parts, step;
    uint32_t *shards[MAX_WORKERS];
};

static struct cut rows, columns;

static size_t part_length(const struct cut *cut, size_t part)
{
    return sv_min(cut->length - sv_min(part * cut->step, cut->length), cut->step);
}

static void map_shards(struct cut *cut, size_t parts, size_t across)
{
    cut->parts = parts;
    cut->step = sv_div_up(cut->length, parts);
    for (size_t part = 0; part < parts; part++)
        cut->shards[part] = loop_map_shared(part_length(cut, part) * across * sizeof(uint32_t));
}

static uint32_t *source_row(size_t row)
{
    return rows.shards[row / rows.step] + row % rows.step * columns.length;
}

static inline void stream_run(char *to, const char *from, size_t bytes, bool prefetch)
{
    size_t at = sv_min(-(uintptr_t)to % LINE_BYTES, bytes);
    memcpy(to, from, at);
    for (; bytes - at >= LINE_BYTES; at += LINE_BYTES) {
        if (prefetch)
            __builtin_prefetch(from + at + PREFETCH_BYTES);
        vector first, second;
        memcpy(&first, from + at, sizeof(vector));
        memcpy(&second, from + at + sizeof(vector), sizeof(vector));
        loop_store((vector *)(to + at), &first, true);
        loop_store((vector *)(to + at) + 1, &second, true);
    }
    memcpy(to + at, from + at, bytes - at);
}

static FOR_EACH_VECTOR_WIDTH void copy_rows(const struct loop *loop, int way, size_t begin,
                                            size_t end)
{
    (void)loop;
    for (size_t row = begin; row < end; row++) {
        const uint32_t *from = source_row(row);
        for (size_t part = 0; part < columns.parts; part++) {
            size_t run = part_length(&columns, part);
            uint32_t *to = columns.shards[part] + row * run;
            if (way == BY_MEMCPY)
                memcpy(to, from, run * sizeof(*to));
            else
                stream_run((char *)to, (const char *)from, run * sizeof(*to),
                           way == BY_STREAMING_WITH_PREFETCH);
            from += run;
        }
    }
}

/* So that only a timed round can pass the check. */
static void prepare(const struct loop *loop, int round)
{
    (void)loop;
    for (size_t part = 0; round == 0 && part < columns.parts; part++)
        memset(columns.shards[part], 0,
               part_length(&columns, part) * rows.length * sizeof(uint32_t));
}

static bool verify(const struct loop *loop)
{
    (void)loop;
    for (size_t part = 0; part < columns.parts; part++) {
        const uint32_t *next = columns.shards[part];
        size_t run = part_length(&columns, part);
        for (size_t row = 0; row < rows.length; row++)
            for (size_t i = 0; i < run; i++)
                if (*next++ != row * columns.length + part * columns.step + i + 1)
                    return false;
    }
    return true;
}

int main(int argc, char **argv)
{
    struct work work = work_parse(argc, argv);
    if (work.in_place) {
        fprintf(stderr, "%s: a reshard is not in place; give separate\n", argv[0]);
        return 2;
    }
    rows.length = work.count;
    for (columns.length = 1; rows.length % 2 == 0 && rows.length > columns.length; rows.length /= 2)
        columns.length *= 2;
    int readers = sv_max(work.workers / 3, 1), writers = sv_max(work.workers - readers, 1);
    map_shards(&rows, (size_t)writers, columns.length);
    map_shards(&columns, (size_t)readers, rows.length);
    for (size_t row = 0; row < rows.length; row++) {
        uint32_t *values = source_row(row);
        for (size_t i = 0; i < columns.length; i++)
            values[i] = (uint32_t)(row * columns.length + i + 1);
    }
    return loop_run(&(struct loop){ work, rows.length, WAYS, prepare, copy_rows, verify });
}
