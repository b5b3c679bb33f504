/* Worlds: making them, forming them and freeing them.
 *
 * Ranks that nobody asked for are given out only when a world forms, so they never take one that a
 * later member asks for. A group's name serves only to bring its workers together. */
#include <stdio.h>

#include "ps/control/scheduler/internal.h"
#include "src/base/util.h"

int sv_world_init(struct sv_world *world, int workers, int servers)
{
    world->size[SV_ROLE_WORKER] = workers;
    world->size[SV_ROLE_SERVER] = servers;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++) {
        world->ranks[role] = calloc((size_t)world->size[role] + 1, sizeof(struct sv_rank_slot));
        if (world->ranks[role] == NULL)
            return sv_fail_memory();
    }
    return SV_OK;
}

void sv_world_clear(struct sv_world *world)
{
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++) {
        for (int rank = 0; world->ranks[role] != NULL && rank < world->size[role]; rank++)
            sv_job_member_free(world->ranks[role][rank].member);
        free(world->ranks[role]);
    }
}

int sv_world_add(struct sv_job *job, const char *name, int workers, struct sv_world **world_p)
{
    struct sv_world *world = calloc(1, sizeof(*world));
    if (world == NULL)
        return sv_fail_memory();
    world->number = SV_WORLD_FORMING;
    snprintf(world->name, sizeof(world->name), "%s", name);
    if (sv_world_init(world, workers, 0) == SV_OK)
        HASH_ADD_STR(job->forming, name, world);
    if (world->hh.tbl == NULL) {
        sv_world_clear(world);
        free(world);
        return sv_fail_memory();
    }
    job->groups++;
    *world_p = world;
    return SV_OK;
}

static void free_name(struct sv_job *job, struct sv_world *world)
{
    if (!world->formed && job->forming != NULL)
        HASH_DEL(job->forming, world);
}

void sv_world_drop_if_empty(struct sv_job *job, struct sv_world *world)
{
    if (world == &job->own || world->members != NULL)
        return;
    free_name(job, world);
    job->groups--;
    sv_world_clear(world);
    free(world);
}

json_t *sv_world_gone_message(const struct sv_job_member *gone)
{
    return json_pack("{ss sI sb ss}", "type", "gone", "peer", (json_int_t)sv_job_peer(gone),
                     "in_order", gone->in_order, "how", gone->how);
}

static void give_ranks(struct sv_world *world)
{
    int next_free[2] = { 0, 0 };
    for (struct sv_job_member *member = world->members; member; member = member->next) {
        if (member->rank != SV_UNSET)
            continue;
        struct sv_rank_slot *slots = world->ranks[member->role];
        while (slots[next_free[member->role]].member != NULL)
            next_free[member->role]++;
        member->rank = next_free[member->role];
        slots[member->rank].member = member;
    }
}

static json_t *cards(const struct sv_world *world, enum sv_role role)
{
    json_t *array = json_array();
    for (int rank = 0; rank < world->size[role]; rank++)
        json_array_append(array, world->ranks[role][rank].member->peer_info);
    return array;
}

static json_t *roster_message(const struct sv_job *job, const struct sv_world *world)
{
    return json_pack("{ss si si sI sI so so}", "type", "roster", "party", world->number,
                     "job_workers", job->own.size[SV_ROLE_WORKER], "barriers",
                     world->barriers_passed, "epoch", job->last_incarnation, "workers",
                     cards(world, SV_ROLE_WORKER), "servers", cards(&job->own, SV_ROLE_SERVER));
}

/* It has been sent the roster. */
static void finish_join(struct sv_job *job, struct sv_job_member *member)
{
    const struct sv_world *own = &job->own;
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER && !sv_world_is_full(own);
         role++)
        for (int rank = 0; rank < own->size[role]; rank++)
            if (sv_rank_is_gone(&own->ranks[role][rank]))
                sv_job_send(job, &member->route,
                            sv_world_gone_message(own->ranks[role][rank].member));
    sv_job_reply(job, &member->route, member->join_id, json_pack("{si}", "rank", member->rank));
    member->join_id = 0;
}

static void form(struct sv_job *job, struct sv_world *world)
{
    give_ranks(world);
    world->formed = true;
    world->epoch = job->last_incarnation;
    sv_job_tell_world(job, world, roster_message(job, world));
    for (struct sv_job_member *member = world->members; member; member = member->next)
        finish_join(job, member);
}

void sv_world_take_back(struct sv_job *job, struct sv_job_member *member)
{
    sv_peer_id peer = sv_job_peer(member);
    job->last_incarnation = ++job->epoch;
    json_object_set_new(member->peer_info, "life", json_integer(job->last_incarnation));
    json_object_set_new(member->peer_info, "claims", json_integer((json_int_t)job->last_claim));
    if (member->role == SV_ROLE_WORKER)
        sv_deletions_excuse(job, member->rank);
    job->last_back[false] = peer;
    if (member->role == SV_ROLE_SERVER) {
        job->last_server_incarnation = job->last_incarnation;
        job->last_back[true] = peer;
    }
    member->barrier = job->own.barriers_passed;
    sv_log(&job->settings.log, SV_LOG_WARN, SV_PEER_FORMAT " is back (%s)", SV_PEER_ARGS(peer),
           member->where);
    sv_job_tell_all(job, json_pack("{ss sI sI sO}", "type", "epoch", "epoch", job->epoch, "peer",
                                   (json_int_t)peer, "card", member->peer_info));
    sv_job_send(job, &member->route, roster_message(job, &job->own));
    finish_join(job, member);
    for (struct sv_job_member *each = job->by_route; each != NULL; each = each->by_route.next)
        if (each == each->world->members && each->world->formed)
            sv_barrier_review(job, each->world);
}

static void attach_if_full(struct sv_job *job, struct sv_world *world)
{
    if (!sv_world_is_full(world))
        return;
    if (job->last_world + 1 == SV_WORLD_FORMING) {
        sv_error_init(sv_error_last(), SV_EINVAL,
                      "%d groups have attached to this job, which is the most that one job takes; "
                      "keep groups attached for longer, or restart the job",
                      job->last_world);
        sv_members_turn_away(job, world);
        return;
    }
    free_name(job, world);
    world->number = ++job->last_world;
    form(job, world);
    sv_log(&job->settings.log, SV_LOG_INFO, "the group \"%s\" has attached", world->name);
}

void sv_world_form_if_ready(struct sv_job *job, struct sv_world *world)
{
    if (job->own.formed) {
        attach_if_full(job, world);
    } else if (sv_world_is_full(&job->own)) {
        job->form_by_ns = SV_NEVER;
        form(job, &job->own);
        sv_log(&job->settings.log, SV_LOG_INFO, "everyone has joined");
        struct sv_world *group, *next;
        HASH_ITER(hh, job->forming, group, next)
            attach_if_full(job, group);
    }
}
