/* A round's way along its route: reaching the first stop of each leg, and posting to them in order
 * or telling them that no post will come. */
#include <string.h>

#include "ps/store/client/internal.h"

/* Whether others of the host have terms of the same elements, or take them too. Explicit boxes are
 * known only to their holder, but every writer has a term of each element of a reduction. */
static bool is_shared(const struct sv_view *view)
{
    return view != NULL &&
           (view->match.others > 0 ||
            (view->is_explicit && view->direction == SV_GIVES && view->op != SV_OP_COPY));
}

static struct sv_route tensor_route(const struct sv_round *round)
{
    const struct sv_cluster *cluster = round->cluster != NULL ? round->cluster->cluster : NULL;
    const struct sv_sharding *sharding = &round->sharding;
    return sv_route_of_tensor(cluster, &sharding->blocks, sv_dtype_size(sharding->dtype),
                              sharding->first_server, round->sequence->store->member->servers);
}

int sv_round_plan(struct sv_round *round, const struct sv_round_spec *spec)
{
    const struct sv_sharding *sharding = &round->sharding;
    struct sv_store *store = round->sequence->store;
    bool has_team = round->tensor != NULL && round->gives != NULL && store->team_size > 0;
    if (spec->recipe != NULL || has_team)
        SV_TRY(sv_cluster_get(store, round->sequence, &round->cluster));
    if (spec->recipe != NULL) {
        uint64_t count = spec->recipe->member_axes > 0
                             ? sharding->shape.size[sharding->shape.axes - 1]
                             : sharding->blocks.elements;
        round->route = sv_route_of_collective(round->cluster->cluster, spec->recipe, count,
                                              sv_dtype_size(sharding->dtype), spec->root);
        uint64_t subject[] = { spec->agreement, count, sharding->dtype, spec->segment };
        round->segment = spec->segment;
        round->salt = sv_hash_bytes(0, subject, sizeof(subject)) >> 2 | SV_SALTED_BIT;
    } else if (spec->is_message) {
        /* A receiver dials too, and so hears at once if its sender cannot reach it. */
        if (round->sender != SV_ANY_MEMBER)
            (void)sv_peer_reach(sv_member_worker(store->member, round->sequence->order[0]));
        round->route = sv_route_of_message(spec->root, sharding->blocks.elements);
    } else {
        round->route = tensor_route(round);
    }
    round->uses_relays =
        spec->recipe != NULL ||
        (has_team && round->local == NULL && (is_shared(round->gives) || is_shared(round->takes)));
    sv_round_next_leg(round);
    return SV_OK;
}

static void reroute_pull(struct sv_round *round)
{
    round->route = tensor_route(round);
    round->cursor = (struct sv_route_cursor){ 0 };
    round->uses_relays = round->cluster != NULL;
    round->falls_back = false;
    sv_round_next_leg(round);
}

bool sv_round_pull_by_relays(struct sv_round *round)
{
    struct sv_store *store = round->sequence->store;
    /* Without memory for the cluster, it can still go straight to the servers. */
    if (store->team_size > 0 && is_shared(round->takes) && round->out.bytes > SV_INLINE_BYTES &&
        sv_cluster_get(store, NULL, &round->cluster) == SV_OK)
        reroute_pull(round);
    return round->uses_relays;
}

bool sv_round_fall_back(struct sv_round *round)
{
    round->falls_back = round->action == SV_PULL && round->uses_relays;
    round->has_leg &= !round->falls_back;
    return round->falls_back;
}

void sv_round_go_direct(struct sv_round *round)
{
    sv_cluster_put(round->cluster);
    round->cluster = NULL;
    reroute_pull(round);
}

bool sv_round_walk(const struct sv_round *round, struct sv_route_cursor *cursor, struct sv_leg *leg)
{
    return sv_route_next(&round->route, round->cluster != NULL ? round->cluster->index : 0, cursor,
                         leg);
}

void sv_round_next_leg(struct sv_round *round)
{
    round->has_leg = sv_round_walk(round, &round->cursor, &round->leg);
}

struct sv_peer *sv_leg_executor(const struct sv_round *round, const struct sv_leg *leg)
{
    const struct sv_member *member = round->sequence->store->member;
    return leg->is_server ? sv_member_server(member, leg->executor)
                          : sv_member_worker(member, leg->executor);
}

struct sv_peer *sv_leg_first_stop(const struct sv_round *round, const struct sv_leg *leg)
{
    const struct sv_member *member = round->sequence->store->member;
    return leg->relay != SV_UNSET ? sv_member_worker(member, leg->relay)
                                  : sv_leg_executor(round, leg);
}

/* See SV_SALTED_BIT. Only a collective has a salt or a segment. */
struct sv_round_id sv_round_leg_id(const struct sv_round *round)
{
    uint64_t block = round->leg.block;
    return (struct sv_round_id){ round->sequence->id, round->number,
                                 block != 0 ? block + round->salt : round->segment };
}

uint64_t sv_round_number(const struct sv_operation *round)
{
    return ((const struct sv_round *)round)->number;
}

struct sv_path sv_round_leg_path(const struct sv_round *round)
{
    const struct sv_leg *leg = &round->leg;
    return (struct sv_path){ .hop = leg->relay != SV_UNSET ? SV_HOP_TO_RELAY : SV_HOP_DIRECT,
                             .rank_count = round->action != SV_PULL ? (uint32_t)leg->team_count : 0,
                             .executor = sv_peer_name(sv_leg_executor(round, leg)),
                             .wire_dtype = round->wire_dtype };
}

int sv_round_draft_team(const struct sv_round *round, const struct sv_path *path)
{
    size_t bytes = sv_path_bytes(path);
    void *ranks = bytes > 0 ? sv_buffer_grow(&round->sequence->store->draft, bytes) : NULL;
    if (ranks != NULL)
        memcpy(memset(ranks, 0, bytes), round->leg.team, path->rank_count * sizeof(int32_t));
    return ranks != NULL || bytes == 0 ? SV_OK : sv_error_status();
}

/* A tensor's writers keep links to its servers, also where relays carry their posts. So a server
 * notices that a writer has gone, even without the scheduler. */
int sv_round_reach(struct sv_round *round)
{
    struct sv_reach reach = { 0 };
    struct sv_route_cursor cursor = round->cursor;
    struct sv_leg leg = round->leg;
    do {
        sv_sequence_reach_peer(round->sequence, sv_leg_first_stop(round, &leg), &reach);
        if (round->tensor != NULL && leg.relay != SV_UNSET)
            sv_sequence_reach_peer(round->sequence, sv_leg_executor(round, &leg), &reach);
    } while (sv_round_walk(round, &cursor, &leg));
    return sv_reach_conclude(&reach, &round->operation);
}

int sv_round_post_legs(struct sv_round *round)
{
    struct sv_side in = sv_round_in_side(round), out = sv_round_out_side(round);
    while (round->has_leg &&
           (round->window_elements == 0 || !round->leg.is_windowed ||
            round->window_elements + round->leg.range.count <= sv_route_window(&round->route)))
        SV_TRY(sv_round_post(round, &in, &out, NULL));
    return SV_OK;
}

/* Each leg's first stop gets an ABANDON, which a relay passes on to the executor. */
void sv_round_abandon_legs(struct sv_round *round, const struct sv_error *why)
{
    struct sv_buffer *draft = &round->sequence->store->draft;
    for (; round->has_leg && !round->is_unmet; sv_round_next_leg(round)) {
        struct sv_peer *peer = sv_leg_first_stop(round, &round->leg);
        struct sv_notice_record head = { sv_round_leg_id(round), sv_round_leg_path(round) };
        if (!(round->action & SV_PUSH) || sv_round_is_cut_off(round, peer))
            continue;
        sv_sequence_reach_peer(round->sequence, peer, &(struct sv_reach){ 0 });
        sv_buffer_consume(draft, sv_buffer_bytes(draft));
        if (sv_buffer_append(draft, &head, sizeof(head)) == SV_OK &&
            sv_round_draft_team(round, &head.path) == SV_OK)
            sv_record_send(sv_peer_link(peer), SV_RECORD_ABANDON, sv_buffer_data(draft),
                           sv_buffer_bytes(draft), why);
    }
}
