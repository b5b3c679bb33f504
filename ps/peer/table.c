/* The entries of the peer table, and what the members tell each other when they join. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/peer/internal.h"
#include "src/layout/layout.h"

static json_t *list_nics(const struct sv_nic_choice *nics)
{
    json_t *names = nics != NULL ? json_array() : NULL;
    for (int i = 0; names != NULL && i < nics->rail_count; i++)
        json_array_append_new(names,
                              json_sprintf("%s:%d", nics->rails[i].name, nics->rails[i].port));
    return names;
}

static json_t *name_gpu(const struct sv_gpu *gpu)
{
    return gpu != NULL
               ? json_integer((json_int_t)(sv_hash_bytes(0, gpu->uuid, sizeof(gpu->uuid)) >> 1 | 1))
               : NULL;
}

json_t *sv_peer_info_write(const struct sv_member *member, bool has_nccl)
{
    json_auto_t *info =
        json_pack("{s:s, s:s*, s:i, s:b, s:o*, s:o*, s:o*}", "host_id", member->settings.host_id,
                  "gpu", member->gpu != NULL ? member->gpu->bus_id : NULL, "local_reduce",
                  (int)member->settings.local_reduce, "nccl", has_nccl, "nics",
                  list_nics(sv_transport_nics(member->transport)), "cores", sv_cores_list(),
                  "gpu_id", name_gpu(member->gpu));
    for (enum sv_van_kind van = 0; van < SV_VAN_COUNT; van++) {
        const char *address = sv_transport_address(member->transport, van);
        if (address != NULL &&
            json_object_set_new(info, sv_van_name(van), json_string(address)) != 0)
            return NULL;
    }
    return json_incref(info);
}

int sv_peer_info_read(struct sv_peer *peer, json_t *given)
{
    struct sv_peer_info info = { 0 };
    int local_reduce, has_nccl = false;
    json_int_t incarnation = 0, claims = 0, gpu_id = 0;
    int rc = json_unpack(given, "{s:s, s?s, s:i, s?b, s?I, s?I, s?I}", "host_id", &info.host_id,
                         "gpu", &info.gpu, "local_reduce", &local_reduce, "nccl", &has_nccl, "life",
                         &incarnation, "claims", &claims, "gpu_id", &gpu_id);
    for (enum sv_van_kind van = 0; van < SV_VAN_COUNT && rc == 0; van++)
        rc = json_unpack(given, "{s?s}", sv_van_name(van), &info.addresses[van]);
    if (rc != 0)
        return sv_fail(SV_EPROTO, SV_PEER_FORMAT " joined with malformed peer info",
                       SV_PEER_ARGS(peer->id));
    info.local_reduce = (enum sv_switch)local_reduce;
    info.has_nccl = has_nccl && info.gpu != NULL;
    info.incarnation = (uint64_t)incarnation;
    info.gpu_id = (uint64_t)gpu_id;
    info.claims = (uint64_t)claims;
    SV_TRY(sv_hosts_place(peer, info.host_id));
    peer->info = info;
    peer->nics = json_object_get(given, "nics");
    peer->cores = json_string_value(json_object_get(given, "cores"));
    return SV_OK;
}

static int add(const struct sv_member *member, struct sv_peer *peer, sv_peer_id id)
{
    peer->member = member;
    peer->id = id;
    return sv_dict_add(&member->peers->by_id, peer, &peer->id, sizeof(id));
}

static int open_role(struct sv_member *member, enum sv_role role, int count)
{
    const json_t *infos = sv_control_roster(member->control)->peer_infos[role];
    SV_TRY(sv_calloc(&member->peers->by_role[role], (size_t)count + 1));
    struct sv_peer *peer = member->peers->by_role[role];
    for (int rank = 0; rank < count; rank++, peer++) {
        sv_peer_id id =
            role == SV_ROLE_WORKER ? sv_world_worker(member->world, rank) : sv_peer(role, rank);
        SV_TRY(add(member, peer, id));
        SV_TRY(sv_peer_info_read(peer, json_array_get(infos, (size_t)rank)));
        peer->dialled.incarnation = peer->accepted.incarnation = peer->info.incarnation;
    }
    return SV_OK;
}

int sv_peers_open(struct sv_member *member)
{
    SV_TRY(open_role(member, SV_ROLE_WORKER, member->workers));
    SV_TRY(open_role(member, SV_ROLE_SERVER, member->servers));
    sv_hosts_count(member);
    return SV_OK;
}

static bool is_of_other_world(const struct sv_member *member, sv_peer_id id)
{
    return sv_peer_role(id) == SV_ROLE_WORKER && sv_peer_world(id) != member->world;
}

static void peer_free(void *item)
{
    struct sv_peer *peer = item;
    sv_dict_free(&peer->requests, NULL);
    sv_dict_free(&peer->incoming, NULL);
    sv_error_free(peer->dialled.error);
    sv_error_free(peer->accepted.error);
    sv_error_free(peer->why_skipped);
    if (is_of_other_world(peer->member, peer->id))
        free(peer);
}

void sv_peers_free(struct sv_peers *peers)
{
    sv_dict_free(&peers->by_id, peer_free);
    sv_dict_free(&peers->hosts, free);
    free(peers->by_role[SV_ROLE_WORKER]);
    free(peers->by_role[SV_ROLE_SERVER]);
}

bool sv_peer_can_exist(const struct sv_member *member, sv_peer_id id)
{
    enum sv_role role = sv_peer_role(id);
    int world = sv_peer_world(id), rank = sv_peer_rank(id);
    if (role != SV_ROLE_WORKER)
        return world == 0 &&
               rank < (role == SV_ROLE_SERVER ? member->servers : role == SV_ROLE_SCHEDULER);
    if (world == member->world)
        return rank < member->workers;
    return world == 0 ? rank < member->job_workers : world < SV_MAX_WORLDS;
}

struct sv_peer *sv_peer_find(const struct sv_member *member, sv_peer_id id)
{
    if (sv_peer_role(id) == SV_ROLE_SCHEDULER || !sv_peer_can_exist(member, id))
        return NULL;
    return is_of_other_world(member, id)
               ? sv_dict_find(&member->peers->by_id, &id, sizeof(id))
               : &member->peers->by_role[sv_peer_role(id)][sv_peer_rank(id)];
}

struct sv_peer *sv_peer_get(const struct sv_member *member, sv_peer_id id)
{
    struct sv_peer *peer = sv_peer_find(member, id);
    if (peer != NULL || !sv_member_is_server(member) || !is_of_other_world(member, id) ||
        (peer = calloc(1, sizeof(*peer))) == NULL || add(member, peer, id) == SV_OK)
        return peer;
    free(peer);
    return NULL;
}

struct sv_peer *sv_member_server(const struct sv_member *member, int rank)
{
    sv_assert(rank >= 0 && rank < member->servers);
    return &member->peers->by_role[SV_ROLE_SERVER][rank];
}

struct sv_peer *sv_member_worker(const struct sv_member *member, int rank)
{
    sv_assert(rank >= 0 && rank < member->workers);
    return &member->peers->by_role[SV_ROLE_WORKER][rank];
}

void sv_way_enter(struct sv_peer *peer, struct sv_way *way, enum sv_way_state state)
{
    static const char *const names[] = { "unlinked", "dialling", "linked", "relinking", "lost" };
    sv_assert(way->link != NULL || (state != SV_WAY_DIALLING && state != SV_WAY_LINKED));
    sv_debug(&peer->member->settings.log,
             "%s " SV_PEER_FORMAT ": %s -> %s (link generation %" PRIu64 ")",
             way == &peer->dialled ? "to" : "from", SV_PEER_ARGS(peer->id), names[way->state],
             names[state], way->generation);
    if (way == &peer->accepted)
        peer->member->peers->lost_count += (state == SV_WAY_LOST) - (way->state == SV_WAY_LOST);
    way->has_linked |= state == SV_WAY_LINKED;
    way->state = state;
}

void sv_way_note_error(struct sv_peer *peer, struct sv_way *way, const struct sv_error *why)
{
    sv_error_replace(&way->error, why);
    peer->last_broken = way;
}

/* The one on which this member sends, other than in reply. */
static const struct sv_way *way_to(const struct sv_peer *peer)
{
    return sv_member_is_server(peer->member) ? &peer->accepted : &peer->dialled;
}

int sv_peer_van(const struct sv_peer *peer, enum sv_van_kind *van_p)
{
    const struct sv_settings *settings = &peer->member->settings;
    for (enum sv_van_kind van = 0; van < SV_VAN_COUNT; van++) {
        bool allowed = settings->van == SV_VAN_AUTO || settings->van == van ||
                       sv_peer_role(peer->id) == settings->role; /* for local reduce */
        if (allowed && peer->info.addresses[van] != NULL &&
            sv_transport_address(peer->member->transport, van) != NULL &&
            (van != SV_VAN_SHM || sv_peer_shares_host(peer))) {
            *van_p = van;
            return SV_OK;
        }
    }
    struct sv_error *error = sv_error_blaming(
        peer->id, SV_ENODEV,
        "no van leads to " SV_PEER_FORMAT ": this node, on host \"%s\", was given van %s, and that "
        "one, on host \"%s\", has",
        SV_PEER_ARGS(peer->id), settings->host_id, sv_van_name(settings->van), peer->info.host_id);
    for (enum sv_van_kind van = 0; van < SV_VAN_COUNT; van++)
        if (peer->info.addresses[van] != NULL)
            sv_error_append(error, " %s", sv_van_name(van));
    sv_fail_with(
        sv_error_append(error, "; give both the same SHARDVAN_VAN (shm only works within a host)"));
    return SV_ENODEV;
}

void sv_peers_send(const struct sv_member *member, uint32_t type, const void *data, size_t bytes)
{
    const struct sv_peer *peer;
    SV_DICT_EACH(peer, &member->peers->by_id)
        sv_record_send(sv_peer_link(peer), type, data, bytes, NULL);
}

sv_peer_id sv_peer_name(const struct sv_peer *peer)
{
    return peer->id;
}

const struct sv_peer_info *sv_peer_info(const struct sv_peer *peer)
{
    return &peer->info;
}

bool sv_peer_has_left(const struct sv_peer *peer)
{
    return peer->has_left;
}

struct sv_link *sv_peer_link(const struct sv_peer *peer)
{
    return way_to(peer)->link;
}

const struct sv_error *sv_peer_error(const struct sv_peer *peer)
{
    return peer->last_broken != NULL ? peer->last_broken->error : NULL;
}

bool sv_peer_is_lost(const struct sv_peer *peer)
{
    return peer->dialled.state == SV_WAY_LOST || peer->accepted.state == SV_WAY_LOST;
}

uint64_t sv_peer_generation(const struct sv_peer *peer)
{
    return way_to(peer)->generation;
}

uint64_t sv_member_generation(const struct sv_member *member)
{
    return member->peers->generation;
}

uint64_t sv_peer_incarnation(const struct sv_peer *peer)
{
    return way_to(peer)->incarnation;
}
