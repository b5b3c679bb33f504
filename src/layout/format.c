/* Meshes as text for messages, in the syntax that parse.c reads. */
#include <ctype.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>

#include "src/base/error.h"
#include "src/base/util.h"
#include "src/layout/kinds.h"

enum {
    MAX_RANKS_IN_ROWS = 16, /* more are written as "0-1023 as 32x32" */
    MIN_RANGE_RANKS = 5,
    MIN_RANKS_BYTES = 24,
    WINDOW_BYTES = SV_LAYOUT_TEXT_BYTES,
};

/* The beginning and the end of a text of any length. */
struct ends {
    size_t length;
    char head[WINDOW_BYTES], tail[WINDOW_BYTES]; /* the tail is a ring */
};

static SV_PRINTF(2) void add(struct ends *ends, const char *format, ...)
{
    char piece[32];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(piece, sizeof(piece), format, arguments);
    va_end(arguments);
    for (const char *at = piece; *at != '\0'; at++, ends->length++) {
        if (ends->length < WINDOW_BYTES)
            ends->head[ends->length] = *at;
        ends->tail[ends->length % WINDOW_BYTES] = *at;
    }
}

/* Leaves out the middle if need be, but no part of a number. Returns the length. */
static size_t fit(const struct ends *ends, char *text, size_t capacity)
{
    size_t head = ends->length, from = ends->length;
    if (ends->length >= capacity) {
        head = (capacity - sizeof("...")) / 2;
        from -= head;
        while (head > 0 && isdigit((unsigned char)ends->head[head - 1]))
            head--;
        while (from < ends->length && isdigit((unsigned char)ends->tail[from % WINDOW_BYTES]))
            from++;
    }
    size_t used = (size_t)snprintf(text, capacity, "%.*s%s", (int)head, ends->head,
                                   head < ends->length ? "..." : "");
    while (from < ends->length)
        text[used++] = ends->tail[from++ % WINDOW_BYTES];
    text[used] = '\0';
    return used;
}

static void add_ranks(struct ends *ends, const int *ranks, int count)
{
    for (int i = 0, run; i < count; i += run) {
        int step = i + 1 < count && ranks[i + 1] < ranks[i] ? -1 : 1;
        for (run = 1; i + run < count && ranks[i + run] == ranks[i] + run * step;)
            run++;
        add(ends, "%s%d", i > 0 ? "," : "", ranks[i]);
        if (run >= MIN_RANGE_RANKS)
            add(ends, "-%d", ranks[i + run - 1]);
        else
            run = 1;
    }
}

void sv_ranks_format(const int *ranks, int count, char *text, size_t capacity)
{
    struct ends ends = { 0 };
    add_ranks(&ends, ranks, count);
    fit(&ends, text, capacity);
}

static void add_rows(struct ends *ends, const int *ranks, int count,
                     const struct sv_mesh_axis *axes, int axis_count)
{
    int row = axes[axis_count - 1].length;
    for (int at = 0; at < count; at += row) {
        for (int i = axis_count - 1, group = row; at > 0 && i > 0 && at % group == 0;) {
            add(ends, "/");
            group *= axes[--i].length;
        }
        add_ranks(ends, ranks + at, row);
    }
}

static void add_placement(struct ends *ends, const struct sv_mesh_axis *axis)
{
    if (axis->placement == SV_REPLICATE) {
        add(ends, "R");
    } else if (axis->placement == SV_PARTIAL) {
        add(ends, "P(%s)", sv_op_name(axis->op));
    } else if (axis->split == SV_SPLIT_CHUNK && axis->order == 0) {
        add(ends, "S%d", axis->tensor_axis);
    } else {
        add(ends, "S(%d%s", axis->tensor_axis, axis->split == SV_SPLIT_BALANCED ? ",balanced" : "");
        for (int i = 0; axis->sizes != NULL && i < axis->length; i++)
            add(ends, "%s%" PRIu64, i > 0 ? "+" : ",sizes=", axis->sizes[i]);
        if (axis->order != 0)
            add(ends, ",order=%d", axis->order);
        add(ends, ")");
    }
}

void sv_mesh_format(const int *ranks, const struct sv_mesh_axis *axes, int axis_count,
                    char text[SV_LAYOUT_TEXT_BYTES])
{
    struct ends listed = { 0 }, rest = { 0 };
    int count = 1;
    for (int i = 0; i < axis_count; i++)
        count *= axes[i].length;
    if (axis_count == 1 || (axes[0].length > 1 && count <= MAX_RANKS_IN_ROWS)) {
        add_rows(&listed, ranks, count, axes, axis_count);
    } else {
        add_ranks(&listed, ranks, count);
        for (int i = 0; i < axis_count; i++)
            add(&rest, "%s%d", i > 0 ? "x" : " as ", axes[i].length);
    }
    for (int i = 0; i < axis_count; i++) {
        add(&rest, i > 0 ? "," : ":");
        add_placement(&rest, &axes[i]);
    }
    size_t kept = sv_min(rest.length, SV_LAYOUT_TEXT_BYTES - MIN_RANKS_BYTES);
    size_t used = fit(&listed, text, SV_LAYOUT_TEXT_BYTES - kept);
    fit(&rest, text + used, SV_LAYOUT_TEXT_BYTES - used);
}
