/* Planning a round: from its posts' boxes to cells, each with the sites of its operands. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"
#include "src/layout/cells.h"

struct source {
    struct sv_post *post;
    const struct sv_piece *piece;
};

struct planner {
    struct sv_block_round *round;
    const struct sv_post_record *terms;
    struct source *sources; /* in the order of their terms */
};

static struct sv_site site_of_piece(const struct planner *planner, const struct source *source,
                                    const struct sv_box *cell)
{
    const struct sv_piece *piece = source->piece;
    struct sv_post *post = source->post;
    struct sv_site site = { .post = post, .offset = piece->offset, .dtype = piece->dtype };
    uint64_t bytes = sv_dtype_size(site.dtype);
    for (uint64_t axis = 0; axis < planner->terms->shape.axes; axis++) {
        site.strides[axis] = piece->strides[axis];
        site.offset += (cell->start[axis] - piece->box.start[axis]) * piece->strides[axis];
        bytes *= cell->size[axis];
    }
    *(piece->terms > 0 ? &post->taken_bytes : &post->given_bytes) += bytes;
    if (piece->is_inline)
        site.base = piece->terms > 0 ? post->in_payload : post->out_payload;
    else if ((piece->key.on_gpu != 0) == (planner->round->server->member.gpu != NULL))
        site.base = sv_link_map(post->link, &piece->key);
    if (site.base == NULL)
        site.key = &piece->key;
    return site;
}

static struct sv_site site_of_version(const struct planner *planner, const struct sv_box *cell)
{
    const struct sv_post_record *terms = planner->terms;
    const struct sv_allocation *memory = planner->round->shard;
    uint64_t element_bytes = sv_dtype_size(terms->dtype);
    uint64_t index = sv_shape_index(&terms->shape, cell->start) - terms->range.first;
    struct sv_site site = {
        .base = memory->region->base,
        .offset = memory->offset + terms->shard_offset + index * element_bytes,
        .dtype = terms->dtype,
    };
    sv_shape_strides(&terms->shape, element_bytes, site.strides);
    return site;
}

static bool axis_continues_run(const struct sv_cell *cell, uint64_t axis)
{
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++)
        if (cell->sites[i].strides[axis] != cell->run * sv_dtype_size(cell->sites[i].dtype))
            return false;
    return true;
}

static void merge_axes(struct sv_cell *cell, const struct sv_box *box, uint64_t axes)
{
    cell->run = cell->planes = 1;
    for (uint64_t axis = SV_MAX_AXES; axis-- > 0;) {
        cell->sizes[axis] = axis < axes ? box->size[axis] : 1;
        if (cell->sizes[axis] > 1 && axis_continues_run(cell, axis)) {
            cell->run *= cell->sizes[axis];
            cell->sizes[axis] = 1;
        }
        cell->planes *= cell->sizes[axis];
    }
    for (uint64_t axis = 0; axis < axes; axis++)
        if (cell->sizes[axis] >= cell->sizes[cell->row_axis])
            cell->row_axis = axis;
    cell->planes /= cell->sizes[cell->row_axis];
}

static int check_terms(const struct planner *planner, const struct sv_box *box, uint64_t terms)
{
    const struct sv_post_record *agreed = planner->terms;
    if (planner->round->is_pull || (agreed->op == SV_OP_COPY ? terms > 0 : terms == agreed->terms))
        return SV_OK;
    struct sv_shape start = { .axes = agreed->shape.axes }, size = start;
    memcpy(start.size, box->start, sizeof(start.size));
    memcpy(size.size, box->size, sizeof(size.size));
    char texts[3][SV_SHAPE_TEXT_BYTES];
    return sv_fail(SV_EMISMATCH,
                   "the writers' boxes %s: the %s elements at %s of %s have %" PRIu64
                   " terms, not %" PRIu64,
                   terms < agreed->terms ? "leave a hole" : "overlap",
                   sv_shape_format(&size, texts[0]), sv_shape_format(&start, texts[1]),
                   sv_shape_format(&agreed->shape, texts[2]), terms, agreed->terms);
}

static int add_cell(void *context, const struct sv_box *box, const uint32_t *covering,
                    uint32_t count)
{
    const struct planner *planner = context;
    struct sv_block_round *round = planner->round;
    uint64_t terms = 0;
    uint32_t inputs = 0;
    for (uint32_t i = 0; i < count; i++) {
        terms += planner->sources[covering[i]].piece->terms;
        inputs += planner->sources[covering[i]].piece->terms > 0;
    }
    int status = check_terms(planner, box, terms);
    bool stores = round->shard != NULL && !round->is_pull;
    if (status != SV_OK || (inputs == count && !stores))
        return status;

    struct sv_cell *cell = malloc(sizeof(*cell) + (count + 1) * sizeof(cell->sites[0]));
    if (cell == NULL)
        return sv_fail_memory();
    *cell = (struct sv_cell){ .mapped = true };
    if (round->shard != NULL && !stores)
        cell->sites[cell->in_count++] = site_of_version(planner, box);
    /* Of several copies the first is taken, so that copies that differ are never spliced. */
    for (uint32_t i = 0; i < count && inputs > 0; i++) {
        const struct source *source = &planner->sources[covering[i]];
        if (source->piece->terms > 0 && (planner->terms->op != SV_OP_COPY || cell->in_count == 0))
            cell->sites[cell->in_count++] = site_of_piece(planner, source, box);
    }
    struct sv_site *outputs = cell->sites + cell->in_count;
    if (stores)
        outputs[cell->out_count++] = site_of_version(planner, box);
    for (uint32_t i = 0; i < count; i++) {
        const struct source *source = &planner->sources[covering[i]];
        if (source->piece->terms == 0)
            outputs[cell->out_count++] = site_of_piece(planner, source, box);
    }
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        const struct sv_key *key = cell->sites[i].key;
        cell->mapped &= key == NULL;
        bool is_copied = key != NULL && sv_link_maps(cell->sites[i].post->link);
        cell->by_gpu |= is_copied && key->on_gpu;
        cell->by_cores |= key != NULL && !(is_copied && key->on_gpu);
    }
    merge_axes(cell, box, planner->terms->shape.axes);
    DL_APPEND(round->cells, cell);
    return SV_OK;
}

static int compare_sources(const void *left, const void *right)
{
    const struct source *a = left, *b = right;
    return sv_compare_ranks(&a->piece->order, &b->piece->order);
}

int sv_block_round_plan(struct sv_block_round *round)
{
    uint32_t count = 0;
    for (int slot = 0; slot < round->slot_count; slot++)
        count += round->posts[slot]->record->piece_count;
    struct planner planner = { .round = round, .terms = round->first_post->record };
    planner.sources = malloc((count + 1) * (sizeof(struct source) + sizeof(void *)));
    if (planner.sources == NULL)
        return sv_fail_memory();
    const struct sv_box **boxes = (const struct sv_box **)(planner.sources + count);
    count = 0;
    for (int slot = 0; slot < round->slot_count; slot++) {
        struct sv_post *post = round->posts[slot];
        for (uint32_t i = 0; i < post->record->piece_count; i++)
            planner.sources[count++] = (struct source){ post, &post->record->pieces[i] };
    }
    qsort(planner.sources, count, sizeof(struct source), compare_sources);
    for (uint32_t i = 0; i < count; i++)
        boxes[i] = &planner.sources[i].piece->box;
    struct sv_box areas[SV_MAX_RANGE_BOXES];
    int area_count = sv_range_boxes(&planner.terms->shape, planner.terms->range, areas);
    int status = SV_OK;
    for (int i = 0; i < area_count && status == SV_OK; i++)
        status =
            sv_cells_visit(&areas[i], planner.terms->shape.axes, boxes, count, add_cell, &planner);
    free(planner.sources);
    return status;
}
