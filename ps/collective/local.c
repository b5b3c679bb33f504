/* Moving bytes among the members of a host, as part of a call: by NCCL, or through their rooms.
 *
 * A room has two slots, each with a cell for every neighbour. A sender waits until its cell is
 * vacant, fills it and says so; the receiver copies or sums it and says so. Each pair and slot is
 * apart from the others, and is as it was once both have finished. Exchanges take the slots in
 * turn, also from one call to the next, so that a member can send before its last bytes have been
 * taken.
 *
 * A signal is a hash of the call and of the pair's bytes, so members that disagree find out before
 * they use anything, in all but one case of 32,768. */
#include "ps/collective/pipeline.h"

#define CELL_ALIGNMENT 256

/* One exchange, of copies or of a sum. */
struct exchange {
    struct sv_script *script;
    const struct sv_swap *swaps;
    int places, own;
    uint64_t cell_bytes;
    uint64_t most_bytes; /* between any two members, if all know that; else 0 */
    bool sums, divides;
    bool only_greets; /* NCCL moves the bytes */
};

static struct exchange exchange_of(struct sv_script *script, const struct sv_swap *swaps)
{
    const struct sv_group_hosts *hosts = &script->pipeline->hosts;
    uint64_t cell_bytes = SV_ROOM_BYTES / 2 / sv_max((uint64_t)hosts->team.count - 1, 1);
    return (struct exchange){ script, swaps, hosts->team.count, hosts->place,
                              .cell_bytes = cell_bytes - cell_bytes % CELL_ALIGNMENT };
}

void sv_script_copy(struct sv_script *script, void *to, const void *from, uint64_t bytes)
{
    SV_WRITE(&script->writer, COPY, .copy = { to, from, bytes, .rows = 1 });
}

static uint64_t bytes_with(const struct exchange *exchange, int place, bool sends)
{
    return sends ? exchange->swaps[place].sent_bytes : exchange->swaps[place].received_bytes;
}

static uint64_t chunk_bytes(const struct exchange *exchange, uint64_t chunk, int place, bool sends)
{
    uint64_t bytes = exchange->only_greets ? 0 : bytes_with(exchange, place, sends);
    return sv_min(bytes - sv_min(bytes, chunk * exchange->cell_bytes), exchange->cell_bytes);
}

/* A bit for each neighbour that this chunk goes to, or comes from. */
static uint64_t partners(const struct exchange *exchange, uint64_t chunk, bool sends)
{
    bool greets = chunk == 0 && exchange->script->must_greet;
    uint64_t mask = 0;
    for (int place = 0; place < exchange->places; place++)
        if (place != exchange->own && (greets || chunk_bytes(exchange, chunk, place, sends) > 0))
            mask |= UINT64_C(1) << place;
    return mask;
}

static uint8_t turn_of(const struct exchange *exchange, uint64_t chunk)
{
    return (exchange->script->turns + chunk) % 2;
}

/* In the first slot. */
static char *cell(const struct exchange *exchange, int receiver, int sender)
{
    return exchange->script->pipeline->rooms[receiver] +
           (uint64_t)(sender - (sender > receiver)) * exchange->cell_bytes;
}

/* Tell those places of their cells, or wait until they tell this member. */
static void use_bells(const struct exchange *exchange, uint64_t chunk, uint64_t mask,
                      bool of_filling, bool tells, uint16_t hash)
{
    const struct sv_pipeline *pipeline = exchange->script->pipeline;
    struct sv_seat *seat = tells ? pipeline->board->seats : pipeline->seat;
    union sv_doorbell *row = of_filling ? seat->filled : seat->vacant;
    struct sv_program_action action = { .kind = tells ? SV_ACTION_SIGNAL : SV_ACTION_AWAIT,
                                        .slotted = SV_SLOTTED,
                                        .turn = turn_of(exchange, chunk),
                                        .bells = sv_doorbell_set(
                                            &row[tells ? exchange->own : 0], mask,
                                            tells ? sizeof(*seat) / sizeof(*row) : 1) };
    action.bells.signal |= hash;
    sv_writer_add(&exchange->script->writer, &action);
}

/* Signal that cells are filled, or wait for that: one action for all pairs with equal bytes. */
static void meet_at_cells(const struct exchange *exchange, uint64_t chunk, uint64_t mask,
                          bool sends)
{
    while (mask != 0) {
        uint64_t bytes = bytes_with(exchange, __builtin_ctzll(mask), sends), alike = 0;
        for (int place = 0; place < exchange->places; place++)
            alike |= (uint64_t)(bytes_with(exchange, place, sends) == bytes) << place & mask;
        use_bells(exchange, chunk, alike, true, sends,
                  sv_hash_bytes(exchange->script->call->signature, &bytes, sizeof(bytes)));
        mask &= ~alike;
    }
}

static void put(const struct exchange *exchange, uint64_t chunk)
{
    struct sv_script *script = exchange->script;
    uint64_t mask = partners(exchange, chunk, true);
    if (mask == 0)
        return;
    use_bells(exchange, chunk, mask, false, false, 0);
    for (int i = 1; i < exchange->places; i++) {
        int place = (exchange->own + i) % exchange->places; /* so that not all begin with one */
        uint64_t bytes = chunk_bytes(exchange, chunk, place, true);
        if (bytes > 0)
            SV_WRITE(&script->writer, COPY, .is_beside = true, .slotted = SV_SLOTTED_TARGET,
                     .turn = turn_of(exchange, chunk),
                     .copy = { cell(exchange, place, exchange->own),
                               exchange->swaps[place].from + chunk * exchange->cell_bytes, bytes,
                               .rows = 1 });
    }
    meet_at_cells(exchange, chunk, mask, true);
}

static void add_cells(const struct exchange *exchange, uint64_t chunk, uint64_t bytes)
{
    const struct sv_collective *collective = &exchange->script->call->collective;
    const struct sv_swap *own = &exchange->swaps[exchange->own];
    uint64_t at = chunk * exchange->cell_bytes;
    SV_WRITE(&exchange->script->writer, SUM, .slotted = SV_SLOTTED,
             .turn = turn_of(exchange, chunk),
             .sum = { .out = own->to + at,
                      .terms = exchange->script->pipeline->rooms[exchange->own],
                      .own_term = own->from + at,
                      .stride = exchange->cell_bytes,
                      .count = bytes / sv_dtype_size(collective->dtype),
                      .term_count = exchange->places,
                      .own = exchange->own,
                      .dtype = collective->dtype,
                      .op = collective->op,
                      .divisor = exchange->divides ? exchange->places : 1 });
}

static void take(const struct exchange *exchange, uint64_t chunk)
{
    struct sv_script *script = exchange->script;
    uint64_t mask = partners(exchange, chunk, false), at = chunk * exchange->cell_bytes;
    meet_at_cells(exchange, chunk, mask, false);
    for (int place = 0; place < exchange->places; place++) {
        const struct sv_swap *swap = &exchange->swaps[place];
        uint64_t bytes = chunk_bytes(exchange, chunk, place, false);
        bool is_own = place == exchange->own;
        if (bytes > 0 && exchange->sums && is_own)
            add_cells(exchange, chunk, bytes);
        else if (bytes > 0 && !exchange->sums)
            SV_WRITE(&script->writer, COPY, .is_beside = mask != 0,
                     .slotted = is_own ? SV_SLOTTED_NO : SV_SLOTTED,
                     .turn = turn_of(exchange, chunk),
                     .copy = { swap->to + at,
                               is_own ? swap->from + at : cell(exchange, exchange->own, place),
                               bytes, .rows = 1 });
    }
    use_bells(exchange, chunk, mask, false, true, 0);
}

/* A member is a chunk ahead with what it sends, and so seldom waits. */
static void run(const struct exchange *exchange)
{
    uint64_t most = 1;
    for (int place = 0; place < exchange->places && !exchange->only_greets; place++)
        most = sv_max(
            most, sv_max(bytes_with(exchange, place, true), bytes_with(exchange, place, false)));
    put(exchange, 0);
    for (uint64_t chunk = 0; chunk * exchange->cell_bytes < most; chunk++) {
        put(exchange, chunk + 1);
        take(exchange, chunk);
    }
    exchange->script->turns +=
        exchange->only_greets ? 1
                              : sv_max(sv_div_up(exchange->most_bytes, exchange->cell_bytes), 1);
    exchange->script->must_greet = false;
}

/* Returns whether the caller is to make its NCCL call, which then follows all that is written. */
static bool run_or_leave_to_nccl(struct exchange *exchange)
{
    struct sv_script *script = exchange->script;
    const struct sv_swap *own = &exchange->swaps[exchange->own];
    if (exchange->places == 1) {
        sv_script_copy(script, own->to, own->from, own->received_bytes);
        return false;
    }
    exchange->only_greets = script->pipeline->hosts.sharing == SV_SHARING_NCCL;
    if (!exchange->only_greets || script->must_greet)
        run(exchange);
    return exchange->only_greets && sv_writer_flush(&script->writer) == SV_OK &&
           !script->has_halted;
}

/* The stream must not take what NCCL has left undone for a result. */
static void note_nccl(struct sv_script *script, int status)
{
    script->has_halted = status != SV_OK;
    if (script->has_halted)
        sv_pipeline_give_up((void *)script->pipeline);
}

void sv_local_swap(struct sv_script *script, const struct sv_swap *swaps)
{
    struct exchange exchange = exchange_of(script, swaps);
    if (!run_or_leave_to_nccl(&exchange))
        return;
    struct sv_nccl_transfer transfers[2 * SV_MAX_HOST_WORKERS];
    size_t count = 0;
    for (int place = 0; place < exchange.places; place++) {
        const struct sv_swap *swap = &swaps[place];
        if (place == exchange.own && swap->from == swap->to)
            continue;
        transfers[count++] =
            (struct sv_nccl_transfer){ place, true, (char *)swap->from, swap->sent_bytes };
        transfers[count++] =
            (struct sv_nccl_transfer){ place, false, swap->to, swap->received_bytes };
    }
    const struct sv_pipeline *pipeline = script->pipeline;
    note_nccl(script, sv_comm_exchange(pipeline->comm, transfers, count, script->stream));
}

/* As many elements of each part at a time as the room has space for. */
static void combine_by_nccl(const struct exchange *exchange, const struct sv_comm_part *parts,
                            const char *in, char *out)
{
    struct sv_script *script = exchange->script;
    const struct sv_pipeline *pipeline = script->pipeline;
    enum sv_dtype dtype = script->call->collective.dtype;
    uint64_t row_bytes =
        SV_ROOM_BYTES / (uint64_t)exchange->places / CELL_ALIGNMENT * CELL_ALIGNMENT;
    uint64_t width = row_bytes / sv_dtype_size(dtype),
             most = exchange->most_bytes / sv_dtype_size(dtype);
    for (uint64_t at = 0; at < most && !script->has_halted; at += width) {
        struct sv_comm_part chunks[SV_MAX_HOST_WORKERS];
        for (int place = 0; place < exchange->places; place++) {
            uint64_t before = sv_min(at, parts[place].count);
            chunks[place] = (struct sv_comm_part){ place, parts[place].first + before,
                                                   sv_min(parts[place].count - before, width) };
        }
        char *to = chunks[exchange->own].count > 0 ? out + at * sv_dtype_size(dtype) : NULL;
        struct sv_comm_combine call = { .parts = chunks,
                                        .part_count = (size_t)exchange->places,
                                        .in = { (char *)in, 0, dtype },
                                        .out = { to, 0, dtype },
                                        .op = script->call->collective.op,
                                        .divisor = exchange->divides ? exchange->places : 1,
                                        .room = pipeline->room };
        note_nccl(script, sv_comm_combine(pipeline->comm, &call, script->stream));
    }
}

static uint64_t most_of(const struct sv_comm_part *parts, int places)
{
    uint64_t most = 0;
    for (int place = 0; place < places; place++)
        most = sv_max(most, parts[place].count);
    return most;
}

void sv_local_combine(struct sv_script *script, const struct sv_comm_part *parts, const char *in,
                      char *out, bool divides)
{
    struct sv_swap swaps[SV_MAX_HOST_WORKERS] = { 0 };
    struct exchange exchange = exchange_of(script, swaps);
    uint64_t size = sv_dtype_size(script->call->collective.dtype);
    for (int place = 0; place < exchange.places; place++)
        swaps[place] =
            (struct sv_swap){ sv_advanced(in, parts[place].first * size), out,
                              parts[place].count * size, parts[exchange.own].count * size };
    exchange.most_bytes = most_of(parts, exchange.places) * size;
    exchange.sums = true;
    exchange.divides = divides;
    if (run_or_leave_to_nccl(&exchange))
        combine_by_nccl(&exchange, parts, in, out);
}

void sv_local_spread(struct sv_script *script, const struct sv_comm_part *parts, const char *own,
                     char *out)
{
    struct sv_swap swaps[SV_MAX_HOST_WORKERS] = { 0 };
    struct exchange exchange = exchange_of(script, swaps);
    uint64_t size = sv_dtype_size(script->call->collective.dtype);
    for (int place = 0; place < exchange.places; place++)
        swaps[place] =
            (struct sv_swap){ own, sv_advanced(out, parts[place].first * size),
                              parts[exchange.own].count * size, parts[place].count * size };
    exchange.most_bytes = most_of(parts, exchange.places) * size;
    if (!run_or_leave_to_nccl(&exchange))
        return;
    const struct sv_pipeline *pipeline = script->pipeline;
    struct sv_comm_spread call = { parts, (size_t)exchange.places, size, own, out };
    note_nccl(script, sv_comm_spread(pipeline->comm, &call, script->stream));
}
