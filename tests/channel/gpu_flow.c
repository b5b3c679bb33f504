/* One end of a flow. A step is one slot's part of a round. */
#include "tests/channel/gpu_flow.h"

enum origin {
    SHARED_BEFORE,
    SHARED_AFTER,
    PLAIN,
    ORIGINS,
};

struct slot {
    enum origin origin;
    char *out;
    char *places;           /* for each key, a slice for each peer */
    char *next_out, *taken; /* a graph's way in and out, which change between replays */
    struct mailing mailing;
};

struct end {
    struct member *member;
    struct sv_channel *channel;
    struct traffic traffic;
    enum drive drive;
    enum sv_role peer_role;
    int peers, steps;
    uint64_t slice_bytes, places_bytes, out_bytes;
    struct slot slots[FLOW_DEPTH];
    /* On the host. An end that runs ahead keeps every step's, and checks them at the end. */
    char *images, *seen;
    int kept_steps;
};

static bool runs_ahead(const struct end *end)
{
    return end->drive >= AHEAD;
}

/* Only sv_channel_received finds a tensor that has no place. */
static bool has_place(const struct end *end, int key_index)
{
    return runs_ahead(end) || key_index % 2 == 0;
}

static uint64_t place_offset(const struct end *end, int key_index, int peer)
{
    return (uint64_t)(key_index * end->peers + peer) * end->slice_bytes;
}

static struct sv_place place_of(const struct end *end, int slot, int key_index, int peer)
{
    char *data = end->slots[slot].places + place_offset(end, key_index, peer < 0 ? 0 : peer);
    return (struct sv_place){ traffic_key(&end->traffic, key_index), peer, data, end->slice_bytes };
}

static struct route route_of(enum sv_role sender, int from, int to, int step)
{
    return (struct route){ sender, from, to, step % FLOW_DEPTH, (uint64_t)step / FLOW_DEPTH + 1 };
}

static struct message expected(const struct end *end, int step, int peer)
{
    return traffic_message(&end->traffic, route_of(end->peer_role, peer, end->member->rank, step));
}

static char *seen_at(const struct end *end, int step)
{
    return end->seen + (runs_ahead(end) ? (uint64_t)step * end->places_bytes : 0);
}

/* Write a step's tensors for one peer or all, and queue their upload to `target`. */
static void compose(struct end *end, int step, int to, char *target)
{
    struct member *member = end->member;
    struct slot *slot = &end->slots[step % FLOW_DEPTH];
    uint64_t at = to == SV_EVERY ? 0 : end->out_bytes / (uint64_t)end->peers * (uint64_t)to;
    char *image = end->images + (uint64_t)(step % end->kept_steps) * end->out_bytes + at;
    traffic_compose(&end->traffic, route_of(member->role, member->rank, to, step), end->peers,
                    image, slot->out + at, &slot->mailing);
    member_copy(member, member->stream, target + at, image, slot->mailing.bytes);
}

/* A place for each tensor that will come, and one for all servers if all will send that key. */
static size_t list_answer_places(const struct end *end, int step, struct sv_place *places)
{
    unsigned senders[TRAFFIC_KEYS] = { 0 };
    for (int peer = 0; peer < end->peers; peer++) {
        struct message message = expected(end, step, peer);
        for (size_t i = 0; i < message.count; i++)
            senders[message.contents[i].key_index] |= 1U << peer;
    }
    size_t count = 0;
    for (int key_index = 0; key_index < TRAFFIC_KEYS; key_index++) {
        bool all = senders[key_index] == (1U << end->peers) - 1;
        for (int peer = 0; peer < (all ? 1 : end->peers); peer++)
            if (has_place(end, key_index) && (senders[key_index] >> peer & 1) != 0)
                places[count++] =
                    place_of(end, step % FLOW_DEPTH, key_index, all ? SV_EVERY : peer);
    }
    return count;
}

static void post(struct end *end, int step, int to, void *stream)
{
    const int slot = step % FLOW_DEPTH;
    const struct mailing *mailing = &end->slots[slot].mailing;
    if (member_works(end->member)) {
        struct sv_place places[TRAFFIC_KEYS * JOB_MAX_MEMBERS];
        size_t count = list_answer_places(end, step, places);
        must(sv_channel_call(end->channel, slot, mailing->parcels, mailing->count, places, count,
                             stream));
    } else {
        must(sv_channel_answer(end->channel, slot, to, mailing->parcels, mailing->count, stream));
    }
}

static void give(struct end *end, int step, int to)
{
    void *stream = end->member->stream;
    compose(end, step, to, end->slots[step % FLOW_DEPTH].out);
    if (end->drive == NO_STREAM || (end->drive == AS_THEY_COME && step % 2 == 0)) {
        member_sync(end->member, stream);
        stream = SV_NO_STREAM;
    }
    post(end, step, to, stream);
}

/* Check the tensors at the same offsets in `seen` as their places have, or would have. */
static void check_seen(const struct end *end, int step, int peer)
{
    struct message message = expected(end, step, peer);
    for (size_t i = 0; i < message.count; i++)
        traffic_check_tensor(&message, i,
                             seen_at(end, step) +
                                 place_offset(end, message.contents[i].key_index, peer));
}

/* Downloads go on the other stream, where only the finished wait orders them. */
static void download_received(struct end *end, int step, int peer)
{
    struct message message = expected(end, step, peer);
    const struct sv_parcel *parcels;
    size_t count;
    must(sv_channel_received(end->channel, step % FLOW_DEPTH, peer, &parcels, &count));
    traffic_check_parcels(&message, parcels, count);
    for (size_t i = 0; i < count; i++) {
        const struct content *content = &message.contents[i];
        const void *place = place_of(end, step % FLOW_DEPTH, content->key_index, peer).data;
        bool placed = has_place(end, content->key_index);
        if (content->bytes > 0 &&
            (placed ? parcels[i].data != place : (uintptr_t)parcels[i].data % 256 != 0))
            ck_abort_msg("step %d: tensor %zu from %d is at %p, which is not %s", step, i, peer,
                         parcels[i].data, placed ? "its place" : "aligned to 256");
        member_copy(end->member, end->member->rig.stream,
                    seen_at(end, step) + place_offset(end, content->key_index, peer),
                    parcels[i].data, content->bytes);
    }
}

static void check_received(struct end *end, int step, int first_peer, int peers)
{
    for (int peer = first_peer; peer < first_peer + peers; peer++)
        download_received(end, step, peer);
    member_sync(end->member, end->member->rig.stream);
    for (int peer = first_peer; peer < first_peer + peers; peer++)
        check_seen(end, step, peer);
}

static void wait_and_copy_places(struct end *end, int slot, char *to)
{
    void *stream = end->member->stream;
    must(sv_channel_wait_stream(end->channel, slot, stream));
    member_copy(end->member, stream, to, end->slots[slot].places, end->places_bytes);
}

static void take(struct end *end, int step)
{
    const int slot = step % FLOW_DEPTH;
    if (runs_ahead(end)) {
        wait_and_copy_places(end, slot, seen_at(end, step));
        return;
    }
    if (end->drive == STREAM_WAITS) {
        must(sv_channel_wait_stream(end->channel, slot, end->member->stream));
        member_sync(end->member, end->member->stream);
        must(sv_channel_status(end->channel));
    } else {
        must(sv_channel_wait(end->channel, slot, SV_WAIT_DEFAULT));
    }
    check_received(end, step, 0, end->peers);
}

static void call_in_turn(struct end *end)
{
    for (int step = 0; step < end->steps + FLOW_DEPTH; step++) {
        if (step >= FLOW_DEPTH)
            take(end, step - FLOW_DEPTH);
        if (step < end->steps)
            give(end, step, SV_EVERY);
    }
}

static void answer_batches(struct end *end)
{
    for (int step = 0; step < end->steps; step++) {
        take(end, step);
        give(end, step, SV_EVERY);
    }
}

static void answer_as_they_come(struct end *end)
{
    int rounds[FLOW_DEPTH][JOB_MAX_MEMBERS] = { 0 };
    for (int i = 0, slot, worker; i < end->steps * end->peers; i++) {
        must(sv_channel_wait_any(end->channel, SV_WAIT_DEFAULT, &slot, &worker));
        int step = rounds[slot][worker]++ * FLOW_DEPTH + slot;
        check_received(end, step, worker, 1);
        give(end, step, worker);
    }
}

/* The traffic is steady, so the first round's mailings stand for all. */
static void *capture_round(struct end *end)
{
    struct member *member = end->member;
    void *graph, *stream = member->stream;
    must(member->rig.ops->capture_begin(member->rig.gpu, stream));
    for (int i = 0; i < FLOW_DEPTH; i++) {
        struct slot *slot = &end->slots[i];
        if (!member_works(member))
            wait_and_copy_places(end, i, slot->taken);
        member_copy(member, stream, slot->out, slot->next_out, slot->mailing.bytes);
        post(end, i, SV_EVERY, stream);
    }
    for (int i = 0; i < FLOW_DEPTH && member_works(member); i++)
        wait_and_copy_places(end, i, end->slots[i].taken);
    must(member->rig.ops->capture_end(member->rig.gpu, stream, &graph));
    return graph;
}

static void replay(struct end *end)
{
    struct member *member = end->member;
    void *graph = NULL;
    for (int step = 0; step < end->steps; step += FLOW_DEPTH) {
        for (int i = 0; i < FLOW_DEPTH; i++)
            compose(end, step + i, SV_EVERY, end->slots[i].next_out);
        if (graph == NULL)
            graph = capture_round(end);
        must(member->rig.ops->graph_launch(member->rig.gpu, graph, member->stream));
        for (int i = 0; i < FLOW_DEPTH; i++)
            member_copy(member, member->stream, seen_at(end, step + i), end->slots[i].taken,
                        end->places_bytes);
    }
    member_sync(member, member->stream);
    member->rig.ops->graph_close(member->rig.gpu, graph);
}

/* A server needs its places in order to open. */
static void allocate(struct end *end, bool is_open)
{
    struct member *member = end->member;
    for (struct slot *slot = end->slots; slot < end->slots + FLOW_DEPTH; slot++) {
        bool late = slot->origin == SHARED_AFTER, shared = slot->origin != PLAIN;
        if (late == is_open)
            slot->out = member_alloc(member, shared, end->out_bytes);
        if ((late && member_works(member)) == is_open)
            slot->places = member_alloc(member, shared, end->places_bytes);
        if (end->drive == GRAPH && !is_open) {
            slot->next_out = member_alloc(member, false, end->out_bytes);
            slot->taken = member_alloc(member, false, end->places_bytes);
        }
    }
}

static bool has_graph(const struct flow *flow)
{
    for (int rank = 0; rank < JOB_MAX_MEMBERS; rank++)
        if (flow->workers[rank] == GRAPH || flow->servers[rank] == GRAPH)
            return true;
    return false;
}

static struct end end_for(struct member *member, const struct flow *flow)
{
    const bool works = member_works(member);
    struct end end = {
        .member = member,
        .traffic = { strlen(flow->name), flow->request_bytes, flow->answer_bytes, has_graph(flow) },
        .drive = (works ? flow->workers : flow->servers)[member->rank],
        .peer_role = works ? SV_ROLE_SERVER : SV_ROLE_WORKER,
        .peers = works ? member->servers : member->workers,
        .steps = flow->rounds * FLOW_DEPTH,
        .slice_bytes = works ? flow->answer_bytes : flow->request_bytes,
    };
    end.places_bytes = place_offset(&end, TRAFFIC_KEYS, 0);
    end.out_bytes = traffic_image_bytes(&end.traffic, member->role, end.peers);
    end.kept_steps = runs_ahead(&end) ? end.steps : FLOW_DEPTH;
    for (int slot = 0; slot < FLOW_DEPTH; slot++)
        end.slots[slot].origin = (enum origin)((slot + member->rank) % ORIGINS);
    return end;
}

static void end_open(struct end *end, const char *name)
{
    struct member *member = end->member;
    end->images = member_alloc_image(member, (uint64_t)end->kept_steps * end->out_bytes);
    end->seen = member_alloc_image(member, (runs_ahead(end) ? end->steps : 1) * end->places_bytes);
    allocate(end, false);
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = FLOW_DEPTH;
    opts.request_bytes = end->traffic.request_bytes;
    opts.answer_bytes = end->traffic.answer_bytes;
    struct sv_place places[FLOW_DEPTH * TRAFFIC_KEYS];
    size_t count = 0;
    for (int slot = 0; slot < FLOW_DEPTH && !member_works(member); slot++)
        for (int key_index = 0; key_index < TRAFFIC_KEYS; key_index++)
            if (has_place(end, key_index))
                places[count++] = place_of(end, slot, key_index, SV_EVERY);
    opts.places = count > 0 ? places : NULL;
    opts.place_count = count / FLOW_DEPTH;
    must(member_open(member, name, opts, &end->channel));
    allocate(end, true);
}

static void end_close(struct end *end)
{
    struct member *member = end->member;
    must(sv_channel_close(end->channel));
    for (struct slot *slot = end->slots; slot < end->slots + FLOW_DEPTH; slot++) {
        member_free(member, slot->origin != PLAIN, slot->out);
        member_free(member, slot->origin != PLAIN, slot->places);
        if (end->drive == GRAPH) {
            member_free(member, false, slot->next_out);
            member_free(member, false, slot->taken);
        }
    }
    member_free_image(member, end->images);
    member_free_image(member, end->seen);
}

void flow_run(struct member *member, const struct flow *flow)
{
    member_begin(member, flow->name);
    struct end end = end_for(member, flow);
    end_open(&end, flow->name);
    if (end.drive == GRAPH)
        replay(&end);
    else if (member_works(member))
        call_in_turn(&end);
    else if (end.drive == AS_THEY_COME)
        answer_as_they_come(&end);
    else
        answer_batches(&end);
    member_sync(member, member->stream);
    must(sv_channel_status(end.channel));
    for (int step = 0; step < end.steps && runs_ahead(&end); step++)
        for (int peer = 0; peer < end.peers; peer++)
            check_seen(&end, step, peer);
    member_meet(member); /* closing would cancel the last answers */
    end_close(&end);
}
