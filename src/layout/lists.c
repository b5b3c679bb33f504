/* Layouts that share out a list of tensors: flat and owned. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/util.h"
#include "src/layout/kinds.h"

#define MAX_TOTAL (UINT64_C(1) << 60)

struct flat {
    struct sv_layout layout;
    struct sv_range tensor; /* on the line */
    uint64_t line_elements; /* of each rank */
};

static int flat_local(const struct sv_layout *layout, const struct sv_shape *shape, int rank,
                      struct sv_local_part *part)
{
    const struct flat *flat = (const struct flat *)layout;
    char text[SV_SHAPE_TEXT_BYTES];
    if (sv_shape_elements(shape) != flat->tensor.count)
        return sv_fail(SV_EINVAL,
                       "the flat layout was made for %" PRIu64
                       " elements, but the shape %s has %" PRIu64,
                       flat->tensor.count, sv_shape_format(shape, text), sv_shape_elements(shape));
    part->line_elements = flat->line_elements;
    int place = sv_roster_find(layout->roster, rank);
    if (place < 0)
        return SV_OK;
    uint64_t mine = (uint64_t)place * flat->line_elements, first = sv_max(mine, flat->tensor.first);
    uint64_t end = sv_min(mine + flat->line_elements, flat->tensor.first + flat->tensor.count);
    if (first < end) {
        part->elements = end - first;
        part->first = first - flat->tensor.first;
        part->line_offset = first - mine;
    }
    return SV_OK;
}

static int flat_holdings(const struct sv_layout *layout, const struct sv_shape *shape, int rank,
                         enum sv_direction direction, struct sv_holdings **holdings_p)
{
    (void)direction;
    struct sv_local_part part = { 0 };
    struct sv_box whole = { 0 };
    memcpy(whole.size, shape->size, shape->axes * sizeof(uint64_t));
    SV_TRY(flat_local(layout, shape, rank, &part));
    SV_TRY(sv_holdings_dense(&whole, shape->axes, (struct sv_range){ part.first, part.elements },
                             -part.first, holdings_p));
    (*holdings_p)->buffer_elements = part.elements;
    (*holdings_p)->order = rank;
    return SV_OK;
}

static const struct sv_layout_kind flat_kind = { flat_holdings, flat_local };

/* Checks a list, and adds up its sizes with each rounded up to the alignment. */
static int add_up(const char *what, const uint64_t *sizes, size_t count, uint64_t alignment,
                  struct sv_layout *const *layouts, uint64_t *total_p)
{
    if (count > 0 && (sizes == NULL || layouts == NULL))
        return sv_fail(SV_EINVAL, "%s has %zu tensors, but NULL for their sizes or layouts", what,
                       count);
    if (alignment < 1 || alignment >= MAX_TOTAL)
        return sv_fail(SV_EINVAL, "the alignment of %s is %" PRIu64 "; it may be 1 to 2^60 - 1",
                       what, alignment);
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        total += sv_round_up(sv_min(sizes[i], MAX_TOTAL), alignment);
        if (total >= MAX_TOTAL)
            return sv_fail(SV_EINVAL,
                           "%s overflows at tensor %zu, of size %" PRIu64
                           ": the total must be under 2^60",
                           what, i, sizes[i]);
    }
    *total_p = total;
    return SV_OK;
}

static void free_layouts(struct sv_layout **layouts, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        sv_layout_free(layouts[i]);
        layouts[i] = NULL;
    }
}

int sv_layout_flat(const int *ranks, int rank_count, const uint64_t *elements, size_t count,
                   uint64_t alignment, struct sv_layout **layouts)
{
    struct sv_roster *roster;
    uint64_t total, first = 0;
    SV_TRY(add_up("the flat layout", elements, count, alignment, layouts, &total));
    SV_TRY(sv_roster_make("the flat layout", ranks, rank_count, &roster));
    char listed[32];
    sv_ranks_format(ranks, rank_count, listed, sizeof(listed));
    for (size_t i = 0; i < count; first += sv_round_up(elements[i++], alignment)) {
        struct flat *flat = sv_layout_new(&flat_kind, sizeof(*flat), roster);
        if (flat == NULL) {
            free_layouts(layouts, i);
            sv_roster_release(roster);
            return SV_ENOMEM;
        }
        flat->tensor = (struct sv_range){ first, elements[i] };
        flat->line_elements = sv_div_up(total, (uint64_t)rank_count);
        struct sv_layout_facts *facts = &flat->layout.facts;
        uint64_t fields[] = { first, elements[i], flat->line_elements };
        facts->identity = facts->agreement = sv_hash_bytes(roster->hash, fields, sizeof(fields));
        snprintf(facts->text, sizeof(facts->text), "%s:flat(at %" PRIu64 ", %" PRIu64 " each)",
                 listed, first, flat->line_elements);
        layouts[i] = &flat->layout;
    }
    sv_roster_release(roster);
    return SV_OK;
}

/* A tensor, or what a rank has so far. */
struct load {
    uint64_t bytes;
    size_t index;
};

static int largest_first(const void *left, const void *right)
{
    const struct load *a = left, *b = right;
    if (a->bytes != b->bytes)
        return a->bytes > b->bytes ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

static bool lighter(struct load a, struct load b)
{
    return a.bytes != b.bytes ? a.bytes < b.bytes : a.index < b.index;
}

/* Adds to the lightest rank, at the top of the heap. */
static void add_load(struct load *heap, size_t count, uint64_t bytes)
{
    struct load moved = { heap[0].bytes + bytes, heap[0].index };
    size_t at = 0;
    for (size_t child = 1; child < count; at = child, child = 2 * at + 1) {
        child += child + 1 < count && lighter(heap[child + 1], heap[child]);
        if (lighter(moved, heap[child]))
            break;
        heap[at] = heap[child];
    }
    heap[at] = moved;
}

int sv_layout_owned(const int *ranks, int rank_count, const uint64_t *bytes, size_t count,
                    struct sv_layout **layouts)
{
    struct sv_roster *roster;
    uint64_t total;
    SV_TRY(add_up("the owned layout", bytes, count, 1, layouts, &total));
    SV_TRY(sv_roster_make("the owned layout", ranks, rank_count, &roster));
    sv_roster_release(roster); /* it has checked the ranks */
    struct load *tensors;
    SV_TRY(sv_calloc(&tensors, count + (size_t)rank_count));
    struct load *heap = tensors + count;
    for (size_t i = 0; i < (size_t)rank_count; i++)
        heap[i].index = i;
    for (size_t i = 0; i < count; i++) {
        tensors[i] = (struct load){ bytes[i], i };
        layouts[i] = NULL;
    }
    qsort(tensors, count, sizeof(*tensors), largest_first);
    const struct sv_mesh_axis alone = SV_MESH_AXIS_INIT;
    int status = SV_OK;
    for (size_t i = 0; i < count && status == SV_OK; i++) {
        status = sv_layout_mesh(&ranks[heap[0].index], &alone, 1, &layouts[tensors[i].index]);
        add_load(heap, (size_t)rank_count, tensors[i].bytes);
    }
    if (status != SV_OK)
        free_layouts(layouts, count);
    free(tensors);
    return status;
}
