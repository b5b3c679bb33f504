/* Cutting the rounds that are ready into chunks, as the window allows.
 *
 * Operands that are mapped are used where they lie, so a chunk without others is one pass over
 * memory. Each other input gets a slot of scratch memory. The result for the other outputs is
 * written once for each dtype, over an input's slot if it can be, and sent from there while it is
 * still in cache; or it is sent from the stored version, if there is one. */
#include <stdlib.h>

#include "ps/store/server/server.h"

#define LANE_CHUNKS 2 /* that a lane may have in flight whatever the others have */
#define MIN_CHUNKS 16 /* of a tensor over PCIe, so that fetching and delivering overlap */
#define SLOT_ALIGN 256
#define MIN_SLOT_BYTES (16 * SV_KIB)

struct limits {
    uint64_t slot_bytes;   /* of each operand, in a chunk that takes moves */
    uint64_t window_bytes; /* of all chunks in flight */
    uint64_t mapped_bytes; /* of each operand for each thread, in a chunk that takes none */
};
static const struct limits cpu_limits = { 256 * SV_KIB, 4 * SV_MIB, 2 * SV_MIB };
static const struct limits gpu_limits = { 2 * SV_MIB, 64 * SV_MIB, 64 * SV_MIB };
/* For a CPU server whose workers all copy over PCIe. Shorter copies do not overlap as well. */
static const struct limits pcie_limits = { 8 * SV_MIB, 96 * SV_MIB, 2 * SV_MIB };

static const struct limits *limits_of(const struct sv_block_round *round)
{
    if (round->server->member.gpu != NULL)
        return &gpu_limits;
    return round->cutting->by_gpu && !round->cutting->by_cores ? &pcie_limits : &cpu_limits;
}

/* The earlier part whose local memory an output can be sent from, if any. *fresh_p says whether
 * the reduction has to write the result for this output's sake. */
static const struct sv_part *find_result(const struct sv_chunk *chunk, uint32_t output,
                                         bool *fresh_p)
{
    const struct sv_cell *cell = chunk->cell;
    const struct sv_post_record *terms = chunk->round->first_post->record;
    const struct sv_part *overwritable = NULL;
    for (uint32_t i = 0; i < output; i++) {
        const struct sv_site *site = &cell->sites[i];
        bool in_server_memory = site->key != NULL || site->post == NULL;
        if (!in_server_memory || site->dtype != cell->sites[output].dtype)
            continue;
        bool is_result = terms->op == SV_OP_COPY && terms->step == 0 && site->dtype == terms->dtype;
        if (i >= cell->in_count || is_result) {
            *fresh_p = false;
            return &chunk->parts[i];
        }
        if (overwritable == NULL && site->key != NULL)
            overwritable = &chunk->parts[i];
    }
    *fresh_p = true;
    return overwritable;
}

/* Give every part its local memory. Those in slots get no region yet. Returns the slots' bytes. */
static uint64_t lay_out_parts(struct sv_chunk *chunk)
{
    const struct sv_cell *cell = chunk->cell;
    uint64_t bytes = 0;
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        const struct sv_site *site = &cell->sites[i];
        struct sv_part *part = &chunk->parts[i];
        part->reduced = true;
        const struct sv_part *shared =
            site->key != NULL && i >= cell->in_count ? find_result(chunk, i, &part->reduced) : NULL;
        if (shared != NULL) {
            part->region = shared->region;
            part->local_offset = shared->local_offset;
            part->local_stride = shared->local_stride;
        } else if (site->post == NULL) {
            part->region = chunk->round->shard->region;
            part->local_offset = part->offset;
            part->local_stride = site->strides[cell->row_axis];
        } else if (site->key != NULL) {
            part->local_offset = bytes;
            part->local_stride = chunk->run * sv_dtype_size(site->dtype);
            bytes += sv_round_up(chunk->rows * part->local_stride, SLOT_ALIGN);
        }
    }
    return bytes;
}

static int take_slots(struct sv_chunk *chunk, uint64_t bytes)
{
    struct sv_member *member = &chunk->round->server->member;
    enum sv_heap_kind heap = member->gpu != NULL ? SV_HEAP_GPU : SV_HEAP_SCRATCH;
    int status = sv_allocation_new(member->transport, heap, bytes, &chunk->slots);
    for (uint32_t i = 0; i < sv_cell_sites(chunk->cell) && status == SV_OK; i++) {
        if (chunk->parts[i].region == NULL) {
            chunk->parts[i].region = chunk->slots->region;
            chunk->parts[i].local_offset += chunk->slots->offset;
        }
    }
    return status;
}

static uint64_t chunk_elements(const struct sv_block_round *round)
{
    const struct sv_cell *cell = round->cutting;
    const struct limits *limits = limits_of(round);
    if (limits == &pcie_limits && round->server->window_used >= limits->window_bytes)
        limits = &cpu_limits; /* the chunks that each lane has beyond the window stay small */
    uint64_t fetched = 0, widest = 1;
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        fetched += i < cell->in_count && cell->sites[i].key != NULL;
        widest = sv_max(widest, sv_dtype_size(cell->sites[i].dtype));
    }
    if (cell->mapped)
        return limits->mapped_bytes * (uint64_t)round->server->member.thread_budget.threads /
               widest;
    uint64_t slot_bytes = limits->slot_bytes;
    if (limits == &pcie_limits) {
        uint64_t part = sv_shape_elements(&round->first_post->record->shape) / MIN_CHUNKS * widest;
        /* In few sizes, so that they fit each other's holes. */
        while (slot_bytes > cpu_limits.slot_bytes && slot_bytes / 2 >= part)
            slot_bytes /= 2;
    }
    /* With many writers, slots shrink so that two chunks still fit the window. */
    uint64_t share = sv_round_up(limits->window_bytes / 2 / sv_max(fetched, 1), MIN_SLOT_BYTES);
    return sv_min(slot_bytes, share) / widest;
}

static uint64_t operand_bytes(const struct sv_chunk *chunk)
{
    return chunk->rows * chunk->run * sv_dtype_size(chunk->cell->sites[0].dtype);
}

static int cut_chunk(struct sv_block_round *round, struct sv_chunk **chunk_p)
{
    struct sv_cell *cell = round->cutting;
    size_t sites = sv_cell_sites(cell);
    struct sv_chunk *chunk = calloc(1, sizeof(*chunk) + sites * sizeof(struct sv_part) +
                                           (sites + 1) * sizeof(struct sv_operand));
    if (chunk == NULL)
        return sv_fail_memory();
    struct sv_cell_step step = sv_cell_next_step(cell, chunk_elements(round));
    chunk->round = round;
    chunk->cell = cell;
    chunk->rows = step.rows;
    chunk->run = step.run;
    for (uint32_t i = 0; i < sv_cell_sites(cell); i++) {
        chunk->parts[i].chunk = chunk;
        chunk->parts[i].offset = sv_cell_offset(cell, &cell->sites[i]);
    }
    uint64_t slot_bytes = lay_out_parts(chunk);
    int status = slot_bytes > 0 ? take_slots(chunk, slot_bytes) : SV_OK;
    if (status != SV_OK) {
        free(chunk);
        return status;
    }
    /* What is sent from a stored version takes no slot, but should not flood the links either. */
    chunk->window_bytes = cell->mapped ? 0 : sv_max(slot_bytes, operand_bytes(chunk));
    round->server->window_used += chunk->window_bytes;
    round->chunks++;
    round->lane->chunks++;
    if (sv_cell_advance(cell, step))
        round->cutting = cell->next;
    if (round->cutting == NULL)
        sv_block_round_enqueue(round, NULL);
    *chunk_p = chunk;
    return SV_OK;
}

/* The next lane that may start a chunk, which then goes to the back. */
static struct sv_lane *next_lane(struct sv_server *server)
{
    struct sv_lane *lane, *next;
    DL_FOREACH_SAFE(server->active, lane, next) {
        if (lane->ready != NULL && lane->chunks >= LANE_CHUNKS &&
            server->window_used >= limits_of(lane->ready)->window_bytes)
            continue;
        DL_DELETE(server->active, lane);
        lane->active = lane->ready != NULL;
        if (lane->active) {
            DL_APPEND(server->active, lane);
            return lane;
        }
    }
    return NULL;
}

bool sv_chunks_start(struct sv_server *server)
{
    const struct limits *limits = server->member.gpu != NULL ? &gpu_limits : &cpu_limits;
    bool worked = false;
    /* After as many bytes as the largest chunk has, the vans get their turn. */
    uint64_t bytes = 0,
             most = limits->mapped_bytes * (uint64_t)server->member.thread_budget.threads;
    for (struct sv_lane *lane; bytes < most && !sv_reducings_suffice(server->member.runtime) &&
                               (lane = next_lane(server)) != NULL;) {
        struct sv_chunk *chunk;
        if (cut_chunk(lane->ready, &chunk) == SV_OK) {
            bytes += operand_bytes(chunk);
            sv_chunk_run(chunk);
        } else {
            sv_error_prefix(sv_error_last(), "server %d", server->member.rank);
            sv_block_round_fail(lane->ready);
        }
        worked = true;
    }
    return worked;
}
