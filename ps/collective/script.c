/* Writing a call's program, and each kind of call for a group that is on one host. */
#include "ps/collective/pipeline.h"

/* Up to this size, one exchange of everything with everybody beats two of parts. */
#define SMALL_BYTES (256 * SV_KIB)
#define ALIGNED_ELEMENTS 16 /* so that kernels can copy whole vectors */

uint64_t sv_collective_bytes(const struct sv_group *group, const struct sv_collective *collective,
                             bool is_output)
{
    const struct sv_recipe *recipe = sv_recipe_of(collective->kind);
    enum sv_holder holder = is_output ? recipe->out : recipe->in;
    uint64_t size = sv_dtype_size(collective->dtype), elements = 0;
    if (collective->kind == SV_ALL_TO_ALL_V) {
        for (int i = 0; i < group->size; i++)
            elements += (is_output ? collective->out_counts : collective->in_counts)[i];
        return elements * size;
    }
    bool is_root = collective->peer == group->index;
    bool has_it = is_output && collective->kind == SV_BROADCAST && is_root &&
                  (collective->out == NULL || collective->out == collective->in);
    if ((holder == SV_ROOT && !is_root) || has_it)
        return 0;
    bool has_rows = recipe->member_axes > (holder == SV_ROWS || holder == SV_COLUMNS);
    return (has_rows ? (uint64_t)group->size : 1) * collective->count * size;
}

void sv_parts_cut(struct sv_comm_part *parts, int places, int holders, uint64_t first,
                  uint64_t count)
{
    uint64_t width = sv_round_up(sv_div_up(count, (uint64_t)holders), ALIGNED_ELEMENTS);
    for (int place = 0; place < places; place++) {
        uint64_t before = sv_min((uint64_t)place * width, count);
        parts[place] =
            (struct sv_comm_part){ place, first + before, sv_min(width, count - before) };
    }
}

static bool takes_one_exchange(const struct sv_script *script, uint64_t count)
{
    return script->pipeline->hosts.team.count <= 2 ||
           count * sv_dtype_size(script->call->collective.dtype) <= SMALL_BYTES;
}

/* A large one is scattered first, so that the root sends each byte only once. */
void sv_script_broadcast(struct sv_script *script, uint64_t first, uint64_t count)
{
    const struct sv_group_hosts *hosts = &script->pipeline->hosts;
    const struct sv_collective *collective = &script->call->collective;
    int places = hosts->team.count, own = hosts->place, root = hosts->seats[collective->peer].place;
    uint64_t size = sv_dtype_size(collective->dtype);
    const char *in = own == root ? collective->in : collective->out;
    char *out = collective->out != NULL ? collective->out : (char *)in;
    struct sv_comm_part parts[SV_MAX_HOST_WORKERS];
    struct sv_swap swaps[SV_MAX_HOST_WORKERS];
    bool is_whole = takes_one_exchange(script, count);
    sv_parts_cut(parts, places, places, first, count);
    for (int place = 0; place < places; place++)
        if (is_whole || place == root)
            parts[place] = (struct sv_comm_part){ place, first, count };
    for (int place = 0; place < places; place++)
        swaps[place] = (struct sv_swap){ sv_advanced(in, parts[place].first * size),
                                         sv_advanced(out, parts[own].first * size),
                                         own == root ? parts[place].count * size : 0,
                                         place == root ? parts[own].count * size : 0 };
    sv_local_swap(script, swaps);
    if (is_whole)
        return;
    sv_parts_cut(parts, places, places, first, count);
    for (int place = 0; place < places; place++)
        swaps[place] =
            (struct sv_swap){ in + parts[own].first * size, out + parts[place].first * size,
                              place != root && place != own ? parts[own].count * size : 0,
                              own != root && place != own ? parts[place].count * size : 0 };
    sv_local_swap(script, swaps);
}

/* Segments are as large as NCCL's own reduce-scatter can take at once. */
static void reduce_in_parts(struct sv_script *script)
{
    const struct sv_group_hosts *hosts = &script->pipeline->hosts;
    const struct sv_collective *collective = &script->call->collective;
    uint64_t size = sv_dtype_size(collective->dtype);
    uint64_t width = SV_ROOM_BYTES / 2 / size;
    width -= width % (ALIGNED_ELEMENTS * (uint64_t)hosts->team.count);
    struct sv_comm_part parts[SV_MAX_HOST_WORKERS];
    for (uint64_t first = 0; first < collective->count; first += width) {
        sv_parts_cut(parts, hosts->team.count, hosts->team.count, first,
                     sv_min(width, collective->count - first));
        char *own = (char *)collective->out + parts[hosts->place].first * size;
        sv_local_combine(script, parts, collective->in, own, true);
        sv_local_spread(script, parts, own, collective->out);
    }
}

/* The kinds in which each pair has bytes of its own. */
static void swap_rows(struct sv_script *script)
{
    const struct sv_group *group = script->group;
    const struct sv_collective *collective = &script->call->collective;
    const struct sv_recipe *recipe = sv_recipe_of(collective->kind);
    uint64_t size = sv_dtype_size(collective->dtype), in_bytes = 0, out_bytes = 0;
    struct sv_swap swaps[SV_MAX_HOST_WORKERS];
    for (int i = 0; i < group->size; i++) {
        uint64_t sent = collective->count, received = sent;
        bool to_root = i == collective->peer, is_root = group->index == collective->peer;
        if (collective->kind == SV_ALL_TO_ALL_V) {
            sent = collective->in_counts[i];
            received = collective->out_counts[i];
        } else if (recipe->in == SV_ROOT) {
            sent *= is_root;
            received *= to_root;
        } else if (recipe->out == SV_ROOT) {
            sent *= to_root;
            received *= is_root;
        }
        swaps[script->pipeline->hosts.seats[i].place] =
            (struct sv_swap){ sv_advanced(collective->in, in_bytes),
                              sv_advanced(collective->out, out_bytes), sent * size,
                              received * size };
        in_bytes += sent * size;
        out_bytes += received * size;
    }
    sv_local_swap(script, swaps);
}

static void write_within_host(struct sv_script *script)
{
    const struct sv_host_team *team = &script->pipeline->hosts.team;
    const struct sv_collective *collective = &script->call->collective;
    enum sv_collective_kind kind = collective->kind;
    uint64_t count = collective->count;
    struct sv_comm_part parts[SV_MAX_HOST_WORKERS];
    for (int place = 0; place < team->count; place++) {
        int index = team->indexes[place];
        uint64_t row = sv_recipe_of(kind)->member_axes > 0 ? (uint64_t)index : 0;
        bool has_none = kind == SV_REDUCE && index != collective->peer;
        parts[place] = (struct sv_comm_part){ place, row * count, has_none ? 0 : count };
    }
    if (kind == SV_ALL_REDUCE && !takes_one_exchange(script, count))
        reduce_in_parts(script);
    else if (sv_recipe_of(kind)->in == SV_TERMS)
        sv_local_combine(script, parts, collective->in, collective->out, true);
    else if (kind == SV_ALL_GATHER)
        sv_local_spread(script, parts, collective->in, collective->out);
    else if (kind == SV_BROADCAST)
        sv_script_broadcast(script, 0, count);
    else
        swap_rows(script);
}

static void write_collective(struct sv_script *script)
{
    const struct sv_collective *collective = &script->call->collective;
    if (script->pipeline->hosts.count == 1)
        write_within_host(script);
    else
        sv_segments_write(script);
    SV_WRITE(&script->writer, GUARD,
             .guard = { collective->out, sv_collective_bytes(script->group, collective, true),
                        .pattern = sv_dtype_nan(collective->dtype) });
}

static void write_model(struct sv_script *script)
{
    /* A neighbour that has posted a collective looks for this member on the board alone. */
    if (script->pipeline->hosts.count == 1) {
        script->must_greet = true;
        sv_local_swap(script, (const struct sv_swap[SV_MAX_HOST_WORKERS]){ 0 });
    }
    sv_segments_write(script);
    sv_ordered_guard(script);
}

int sv_script_write(struct sv_script *script, uint64_t ticket, enum sv_waiting waiting)
{
    const struct sv_pipeline *pipeline = script->pipeline;
    struct sv_writer *writer = &script->writer;
    sv_writer_start(writer, &(struct sv_writer_spec){
                                pipeline->member->gpu, script->stream, waiting,
                                pipeline->program_state, &pipeline->seat->report,
                                &pipeline->board->alarm, pipeline->max_blocks, SV_ROOM_BYTES / 2 });
    script->turns = 0;
    script->has_halted = false;
    /* NCCL would park the stream for a late neighbour, even while the caller waits in its place. */
    script->must_greet = pipeline->hosts.count == 1 || pipeline->hosts.sharing == SV_SHARING_NCCL;
    struct sv_program_action begin = { .kind = SV_ACTION_BEGIN };
    memcpy(begin.note, script->call->note, sizeof(begin.note));
    sv_writer_add(writer, &begin);
    if (script->call->ordered.model != NULL)
        write_model(script);
    else
        write_collective(script);
    SV_WRITE(writer, END, .turn = script->turns % 2, .ticket = ticket);
    return sv_writer_flush(writer);
}
