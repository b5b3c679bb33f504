/* The segments of a call between hosts, and what the stream does for each.
 *
 * A segment has two steps. The first brings it from the caller's input to a slot of the ring, and
 * the second from there to the output. Each step has the packed segment to itself. */
#include "ps/collective/pipeline.h"

/* A part is what one rail exchanges at a time. A small one is mostly latency, and the route can
 * load the links equally only if there is a block in it for each host, and for as many spare ones.
 */
#define MIN_PART_BYTES (512 * SV_KIB)
#define MIN_PART_BYTES_PER_HOST (32 * SV_KIB)
#define MAX_COUNTED_HOSTS 256
/* These two bound the memory, unless the least part needs more. */
#define MAX_PART_BYTES (4 * SV_MIB)
#define MAX_SEGMENT_BYTES (16 * SV_MIB)
#define USUAL_SEGMENTS 8    /* enough to overlap the GPU's work with the network's */
#define ALIGNED_ELEMENTS 16 /* so that kernels can copy whole vectors */
#define SLOT_ALIGNMENT 256
#define MIN_PAIR_BYTES (128 * SV_KIB) /* in a flat segment */

/* One segment, as this member sees it. */
struct segment {
    struct sv_script *script; /* NULL for the engine */
    const struct sv_group_hosts *hosts;
    const struct sv_collective *collective;
    const struct sv_group_rail *rail;
    uint64_t element_bytes, first, columns;
    char *slot;
    /* Of the packed segment if there are rows, and else of the caller's buffers. */
    struct sv_comm_part parts[SV_MAX_HOST_WORKERS];
    const struct sv_comm_part *own;
};

static uint64_t min_segment_bytes(const struct sv_group_hosts *hosts, bool has_rows)
{
    uint64_t for_hosts =
        MIN_PART_BYTES_PER_HOST * sv_min((uint64_t)hosts->count, MAX_COUNTED_HOSTS);
    return sv_max(MIN_PART_BYTES, for_hosts) * (uint64_t)hosts->rails[has_rows].count;
}

static uint64_t max_segment_bytes(const struct sv_group_hosts *hosts, bool has_rows)
{
    uint64_t all_parts = MAX_PART_BYTES * (uint64_t)hosts->rails[has_rows].count;
    return sv_max(sv_min(all_parts, MAX_SEGMENT_BYTES), 2 * min_segment_bytes(hosts, has_rows));
}

uint64_t sv_segments_packed_bytes(const struct sv_group_hosts *hosts)
{
    return hosts->count > 1 && hosts->team.count > 1 ? max_segment_bytes(hosts, true) : 0;
}

static uint64_t flat_input_bytes(const struct sv_group *group, const struct sv_collective *segment)
{
    return sv_round_up(sv_collective_bytes(group, segment, false), SLOT_ALIGNMENT);
}

/* No member of an uneven all-to-all knows the others' sizes, so that is one segment. */
static struct sv_segments cut_flat(const struct sv_group *group,
                                   const struct sv_collective *collective)
{
    struct sv_collective segment = *collective;
    uint64_t pair_bytes = sv_max(MAX_PART_BYTES / (uint64_t)group->size, MIN_PAIR_BYTES);
    segment.count = sv_min(collective->count, pair_bytes / sv_dtype_size(collective->dtype));
    uint64_t bytes = flat_input_bytes(group, &segment) + sv_collective_bytes(group, &segment, true);
    return (struct sv_segments){ .has_rows = true,
                                 .is_flat = true,
                                 .count = segment.count > 0
                                              ? sv_div_up(collective->count, segment.count)
                                              : 1,
                                 .columns = segment.count,
                                 .slot_bytes = sv_round_up(bytes, SLOT_ALIGNMENT) };
}

struct sv_segments sv_segments_cut(const struct sv_group *group, const struct sv_group_hosts *hosts,
                                   const struct sv_collective *collective)
{
    enum sv_collective_kind kind = collective->kind;
    if (kind == SV_ALL_TO_ALL || kind == SV_ALL_TO_ALL_V || kind == SV_SCATTER || kind == SV_GATHER)
        return cut_flat(group, collective);
    bool has_rows = sv_recipe_of(kind)->member_axes > 0;
    uint64_t count = sv_max(collective->count, 1), rails = (uint64_t)hosts->rails[has_rows].count;
    uint64_t column_bytes =
        sv_dtype_size(collective->dtype) * (has_rows ? (uint64_t)group->size : 1);
    uint64_t most = max_segment_bytes(hosts, has_rows) / column_bytes;
    uint64_t unit = sv_min(ALIGNED_ELEMENTS * (has_rows ? 1 : rails), most);
    uint64_t needed = sv_div_up(count, most - most % unit);
    uint64_t wanted = count * column_bytes / min_segment_bytes(hosts, has_rows);
    uint64_t columns =
        sv_round_up(sv_div_up(count, sv_max(needed, sv_min(wanted, USUAL_SEGMENTS))), unit);
    return (struct sv_segments){ has_rows, false, sv_div_up(count, columns), columns,
                                 sv_round_up(columns * column_bytes / rails, SLOT_ALIGNMENT) };
}

char *sv_segment_slot(const struct sv_call *call, uint64_t index)
{
    return call->ring->data + index % SV_RING_SLOTS * call->segments.slot_bytes;
}

static void segment_open(struct segment *segment, const struct sv_group *group,
                         const struct sv_call *call, uint64_t index)
{
    const struct sv_group_hosts *hosts = &call->pipeline->hosts;
    const struct sv_collective *collective = &call->collective;
    segment->hosts = hosts;
    segment->collective = collective;
    segment->rail = &hosts->rails[call->segments.has_rows];
    segment->element_bytes = sv_dtype_size(collective->dtype);
    segment->first = index * call->segments.columns;
    segment->columns = sv_min(call->segments.columns, collective->count - segment->first);
    segment->slot = sv_segment_slot(call, index);
    segment->own = &segment->parts[hosts->place];
    int rails = segment->rail->count;
    if (!call->segments.has_rows) {
        sv_parts_cut(segment->parts, hosts->team.count, rails, segment->first, segment->columns);
        return;
    }
    uint64_t width = segment->columns * (uint64_t)(group->size / rails);
    for (int place = 0; place < hosts->team.count; place++)
        segment->parts[place] = (struct sv_comm_part){ place, (uint64_t)(place % rails) * width,
                                                       place < rails ? width : 0 };
}

uint64_t sv_segment_rail_count(const struct sv_call *call, uint64_t index)
{
    struct segment segment;
    segment_open(&segment, call->pipeline->group, call, index);
    return call->segments.has_rows ? segment.columns : segment.own->count;
}

struct sv_collective sv_segment_flat(const struct sv_group *group, const struct sv_call *call,
                                     uint64_t index)
{
    struct sv_collective flat = call->collective;
    flat.memory = SV_MEMORY_HOST;
    flat.count = sv_min(call->segments.columns, flat.count - index * call->segments.columns);
    flat.in = sv_segment_slot(call, index);
    flat.out = sv_segment_slot(call, index) + flat_input_bytes(group, &flat);
    return flat;
}

/* --- The two steps --- */

/* Copy between the segment's columns of some of the caller's rows, and adjacent rows at `packed`.
 */
static void copy_rows(const struct segment *segment, bool is_output, char *packed, uint64_t first,
                      uint64_t rows, uint64_t step, bool is_beside)
{
    const struct sv_collective *collective = segment->collective;
    uint64_t bytes = segment->columns * segment->element_bytes;
    uint64_t row_bytes = collective->count * segment->element_bytes;
    char *callers = sv_advanced(is_output ? collective->out : collective->in,
                                first * row_bytes + segment->first * segment->element_bytes);
    struct sv_gpu_copy copy = { packed, callers, bytes, rows, bytes, step * row_bytes };
    if (is_output)
        copy = (struct sv_gpu_copy){ callers, packed, bytes, rows, step * row_bytes, bytes };
    SV_WRITE(&segment->script->writer, COPY, .is_beside = is_beside, .copy = copy);
}

static void copy_flat(const struct segment *segment, uint64_t index, bool is_output)
{
    struct sv_script *script = segment->script;
    const struct sv_collective *collective = segment->collective;
    struct sv_collective flat = sv_segment_flat(script->group, script->call, index);
    char *pinned = is_output ? flat.out : (char *)flat.in;
    uint64_t bytes = sv_collective_bytes(script->group, &flat, is_output);
    if (collective->kind == SV_ALL_TO_ALL_V)
        sv_script_copy(script, is_output ? collective->out : pinned,
                       is_output ? pinned : collective->in, bytes);
    else if (bytes > 0)
        copy_rows(segment, is_output, pinned, 0, bytes / (flat.count * segment->element_bytes), 1,
                  false);
}

/* Copy all rows to or from their places by rail. Rows that are equally far apart go together. */
static void pack(const struct segment *segment, char *packed, bool is_output)
{
    const int *order = segment->hosts->rows;
    int size = segment->script->group->size;
    for (int first = 0, end; first < size; first = end) {
        int step = first + 1 < size ? order[first + 1] - order[first] : 0;
        for (end = first + 1; end < size && step > 0 && order[end] - order[end - 1] == step;)
            end++;
        copy_rows(segment, is_output,
                  packed + (uint64_t)first * segment->columns * segment->element_bytes,
                  (uint64_t)order[first], (uint64_t)(end - first), step > 0 ? (uint64_t)step : 0,
                  first > 0);
    }
}

static char *own_row(const struct segment *segment)
{
    return segment->slot + (uint64_t)segment->rail->own * segment->columns * segment->element_bytes;
}

static bool has_root(const struct segment *segment)
{
    const struct sv_group_seat *seats = segment->hosts->seats;
    return seats[segment->collective->peer].host == seats[segment->script->group->index].host;
}

static void bring_to_ring(const struct segment *segment)
{
    struct sv_script *script = segment->script;
    const struct sv_collective *collective = segment->collective;
    bool divides = sv_collective_sends_mean(collective), is_alone = segment->hosts->team.count == 1;
    if (collective->kind == SV_ALL_GATHER) {
        copy_rows(segment, false, own_row(segment), 0, 1, 0, false);
    } else if (collective->kind == SV_REDUCE_SCATTER) {
        pack(segment, is_alone ? segment->slot : script->pipeline->packed, false);
        if (!is_alone)
            sv_local_combine(script, segment->parts, script->pipeline->packed, segment->slot,
                             divides);
    } else if (collective->kind != SV_BROADCAST) {
        sv_local_combine(script, segment->parts, collective->in, segment->slot, divides);
    } else if (has_root(segment)) {
        const char *whole =
            collective->peer == script->group->index ? collective->in : collective->out;
        sv_script_broadcast(script, segment->first, segment->columns);
        sv_script_copy(script, segment->slot,
                       sv_advanced(whole, segment->own->first * segment->element_bytes),
                       segment->own->count * segment->element_bytes);
    }
}

static void gather_at_root(const struct segment *segment)
{
    const struct sv_group_hosts *hosts = segment->hosts;
    int root = hosts->seats[segment->collective->peer].place;
    uint64_t size = segment->element_bytes;
    struct sv_swap swaps[SV_MAX_HOST_WORKERS];
    for (int place = 0; place < hosts->team.count; place++) {
        const struct sv_comm_part *part = &segment->parts[place];
        swaps[place] = (struct sv_swap){ segment->slot,
                                         sv_advanced(segment->collective->out, part->first * size),
                                         place == root ? segment->own->count * size : 0,
                                         hosts->place == root ? part->count * size : 0 };
    }
    sv_local_swap(segment->script, swaps);
}

/* It goes to the GPU first, so that it crosses PCIe only once. */
static void spread(const struct segment *segment, char *out)
{
    char *own = sv_advanced(out, segment->own->first * segment->element_bytes);
    sv_script_copy(segment->script, own, segment->slot,
                   segment->own->count * segment->element_bytes);
    sv_local_spread(segment->script, segment->parts, own, out);
}

static void take_from_ring(const struct segment *segment)
{
    enum sv_collective_kind kind = segment->collective->kind;
    char *packed = segment->script->pipeline->packed;
    if (kind == SV_REDUCE_SCATTER) {
        copy_rows(segment, true, own_row(segment), 0, 1, 0, false);
    } else if (kind == SV_ALL_GATHER && segment->hosts->team.count == 1) {
        pack(segment, segment->slot, true);
    } else if (kind == SV_ALL_GATHER) {
        spread(segment, packed);
        pack(segment, packed, true);
    } else if (kind == SV_ALL_REDUCE || (kind == SV_BROADCAST && !has_root(segment))) {
        spread(segment, segment->collective->out);
    } else if (kind == SV_REDUCE && has_root(segment)) {
        gather_at_root(segment);
    }
}

static struct sv_bell_set only(union sv_doorbell *bell)
{
    return sv_doorbell_set(bell, 1, 1);
}

static void write_copies(struct sv_script *script, uint64_t index, bool is_second)
{
    struct segment segment;
    segment_open(&segment, script->group, script->call, index);
    segment.script = script;
    if (script->call->segments.is_flat)
        copy_flat(&segment, index, is_second);
    else if (segment.columns > 0)
        (is_second ? take_from_ring : bring_to_ring)(&segment);
}

static void write_step(struct sv_script *script, uint64_t index, bool is_second)
{
    struct sv_seat *seat = script->pipeline->seat;
    if (is_second)
        SV_WRITE(&script->writer, AWAIT, .bells = only(&seat->results[index % SV_RING_SLOTS]));
    if (script->call->ordered.model != NULL)
        sv_ordered_copy(script, is_second);
    else
        write_copies(script, index, is_second);
    if (!is_second)
        SV_WRITE(&script->writer, SIGNAL, .bells = only(&seat->segments[index % SV_RING_SLOTS]));
}

/* Segments begin while a slot is free. */
void sv_segments_write(struct sv_script *script)
{
    uint64_t count = script->call->segments.count;
    SV_WRITE(&script->writer, SIGNAL, .bells = only(&script->pipeline->seat->arrival));
    for (uint64_t begun = 0, ended = 0; ended < count; ended++) {
        while (begun < count && begun - ended < SV_RING_SLOTS)
            write_step(script, begun++, false);
        write_step(script, ended, true);
    }
}
