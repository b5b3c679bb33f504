/* Who is present: arriving, leaving and dying.
 *
 * Until its world forms, a member that goes frees its rank and is forgotten. After that it keeps
 * its slot, until another process joins under its rank. */
#include <stdio.h>
#include <utlist.h>

#include "ps/control/scheduler/internal.h"
#include "src/base/util.h"

struct sv_job_member *sv_members_find(struct sv_job *job, const struct sv_route *route)
{
    struct sv_job_member *member;
    HASH_FIND(by_route, job->by_route, route, sizeof(*route), member);
    return member;
}

static void forget_fd(struct sv_job *job, struct sv_job_member *member)
{
    if (member->fd >= 0 && job->by_fd != NULL)
        HASH_DELETE(by_fd, job->by_fd, member);
    member->fd = -1;
}

void sv_members_note_closed(struct sv_job *job, int fd)
{
    struct sv_job_member *member;
    HASH_FIND(by_fd, job->by_fd, &fd, sizeof(fd), member);
    if (member == NULL)
        return;
    forget_fd(job, member);
    member->hung_up = job->hang_ups = true;
}

void sv_job_member_free(struct sv_job_member *member)
{
    if (member != NULL)
        json_decref(member->peer_info);
    free(member);
}

static void await_forming(struct sv_job *job, const json_t *join)
{
    json_int_t asked_ms = sv_wire_int(join, "join_timeout_ms");
    if (asked_ms > 0)
        job->asked_wait_ms = sv_max(job->asked_wait_ms, sv_min((uint64_t)asked_ms, SV_LONGEST_MS));
    if (job->form_by_ns != SV_NEVER)
        return;
    const struct sv_settings *own = &job->settings;
    job->waited_ms = own->join_timeout_ms > 0 ? own->join_timeout_ms : own->timeout_ms;
    job->form_by_ns = sv_deadline_ns(job->waited_ms);
}

/* With a wait that may have no end, the others would wait for ever for one that has gone. */
static void note_early_loss(struct sv_job *job, const struct sv_job_member *member)
{
    if (member->world != &job->own || job->asked_wait_ms == 0 || job->lost_early || job->over)
        return;
    struct sv_error before = *sv_error_last();
    const char *kind = sv_role_name(member->role);
    if (member->rank != SV_UNSET) {
        sv_error_init(sv_error_last(), SV_EPEERLOST, SV_PEER_FORMAT, kind, member->rank);
        sv_error_blame(sv_error_last(), sv_job_peer(member));
    } else {
        sv_error_init(sv_error_last(), SV_EPEERLOST, "a %s", kind);
    }
    sv_error_append(sv_error_last(), " (%s) had joined, but then gave up or died", member->where);
    job->outcome = *sv_error_last();
    job->lost_early = true;
    job->form_by_ns = 0;
    *sv_error_last() = before;
}

int sv_members_add(struct sv_job *job, const struct sv_job_request *request,
                   struct sv_job_member *member)
{
    member->route = request->route;
    member->join_id = request->id;
    member->heard_ns = job->clock.now_ns;
    HASH_ADD(by_route, job->by_route, route, sizeof(member->route), member);
    if (member->by_route.tbl == NULL)
        return sv_fail_memory();
    member->fd = request->fd;
    HASH_ADD(by_fd, job->by_fd, fd, sizeof(member->fd), member);
    if (member->by_fd.tbl == NULL)
        member->fd = -1; /* heartbeats still watch it */

    struct sv_world *world = member->world;
    DL_APPEND(world->members, member);
    if (member->rank != SV_UNSET) {
        sv_job_member_free(world->ranks[member->role][member->rank].member);
        world->ranks[member->role][member->rank].member = member;
    }
    world->joined[member->role]++;
    job->beat_ns = sv_min(job->beat_ns, sv_beat_ns(member->heartbeat_ms));
    if (world == &job->own && !world->formed)
        await_forming(job, request->body);
    return SV_OK;
}

static bool went_badly(const struct sv_rank_slot *slot)
{
    return sv_rank_is_gone(slot) && !slot->member->in_order;
}

/* What servers need to decide whether to wait for a restart. */
static void tell_vacant(struct sv_job *job)
{
    bool has_failed = false;
    for (int rank = 0; rank < job->own.size[SV_ROLE_WORKER]; rank++)
        has_failed |= job->own.ranks[SV_ROLE_WORKER][rank].member->has_failed;
    sv_job_tell_world(job, &job->own,
                      json_pack("{ss sb sb}", "type", "vacant", "stores", sv_claims_stores(job),
                                "failed", has_failed));
}

static void announce(struct sv_job *job, struct sv_job_member *member, bool in_order,
                     const char *how)
{
    member->in_order = in_order;
    snprintf(member->how, sizeof(member->how), "%s", how);
    sv_log(&job->settings.log, in_order ? SV_LOG_DEBUG : SV_LOG_WARN, SV_PEER_FORMAT " (%s) %s",
           SV_PEER_ARGS(sv_job_peer(member)), member->where, how);
    sv_deletions_review(job);
    if (sv_job_peer(member) == sv_peer(SV_ROLE_WORKER, member->rank) &&
        job->own.joined[SV_ROLE_WORKER] == 0)
        tell_vacant(job);
    sv_job_tell_gone(job, member);
    if (member->role == SV_ROLE_WORKER)
        sv_barrier_break(job, member);
    if (member->world != &job->own || job->own.members != NULL)
        return;
    job->over = true;
    sv_error_init(sv_error_last(), SV_EPEERLOST, "the job ended badly: ");
    if (sv_missing_append_gone(&job->own, went_badly) > 0)
        job->outcome = *sv_error_last();
}

void sv_members_remove(struct sv_job *job, struct sv_job_member *member, bool in_order,
                       const char *how)
{
    struct sv_world *world = member->world;
    sv_table_forget(job, member);
    forget_fd(job, member);
    HASH_DELETE(by_route, job->by_route, member);
    DL_DELETE(world->members, member);
    world->joined[member->role]--;
    if (world->formed) {
        announce(job, member, in_order, how);
    } else {
        note_early_loss(job, member);
        if (member->rank != SV_UNSET)
            world->ranks[member->role][member->rank] = (struct sv_rank_slot){ .vacated = true };
        sv_job_member_free(member);
    }
    sv_world_drop_if_empty(job, world);
}

void sv_members_sweep_waiting(struct sv_job *job)
{
    for (struct sv_job_member *member = job->by_route, *next; member != NULL; member = next) {
        next = member->by_route.next;
        if (member->hung_up && !member->world->formed)
            sv_members_remove(job, member, false, "");
    }
}

void sv_members_sweep(struct sv_job *job)
{
    job->hang_ups = false;
    for (struct sv_job_member *member = job->by_route, *next; member != NULL; member = next) {
        next = member->by_route.next;
        if (member->hung_up) {
            sv_members_remove(job, member, false, SV_DIED);
        } else if ((job->clock.now_ns - member->heard_ns) / SV_NS_PER_MS >= member->heartbeat_ms) {
            char how[sizeof(member->how)];
            snprintf(how, sizeof(how), "was silent for %g s", (double)member->heartbeat_ms / 1000);
            if (member->role == SV_ROLE_SERVER && member->world->formed)
                sv_job_send(job, &member->route,
                            json_pack("{ss sI ss}", "type", "gone", "peer",
                                      (json_int_t)sv_job_peer(member), "how", how));
            sv_job_send(job, &member->route,
                        json_pack("{ss so}", "type", "end", "how",
                                  json_sprintf("dropped this %s, which %s",
                                               sv_world_kind(member->world, member->role), how)));
            sv_members_remove(job, member, false, how);
        }
    }
}

void sv_members_turn_away(struct sv_job *job, struct sv_world *world)
{
    for (struct sv_job_member *member = world->members, *next; member != NULL; member = next) {
        next = member->next;
        sv_job_reply_error(job, &member->route, member->join_id);
        sv_members_remove(job, member, true, "");
    }
}

void sv_members_give_up(struct sv_job *job)
{
    if (job->lost_early)
        *sv_error_last() = job->outcome;
    else
        sv_missing_from_join(job, &job->own, job->waited_ms);
    if (!job->lost_early && job->asked_wait_ms > job->waited_ms) {
        sv_log(&job->settings.log, SV_LOG_WARN, "still waiting: %s", sv_last_error());
        job->form_by_ns = sv_deadline_ns(job->asked_wait_ms - job->waited_ms);
        job->waited_ms = job->asked_wait_ms;
        return;
    }
    job->over = true;
    sv_members_turn_away(job, &job->own);
    sv_error_prefix(sv_error_last(), "the job did not form");
    job->outcome = *sv_error_last();
    job->form_by_ns = SV_NEVER;
}

void sv_members_free(struct sv_job *job)
{
    struct sv_job_member *member = job->by_route, *next;
    HASH_CLEAR(by_fd, job->by_fd);
    HASH_CLEAR(by_route, job->by_route);
    for (; member != NULL; member = next) {
        struct sv_world *world = member->world;
        next = member->by_route.next;
        DL_DELETE(world->members, member);
        if (member->rank == SV_UNSET)
            sv_job_member_free(member);
        sv_world_drop_if_empty(job, world);
    }
    sv_world_clear(&job->own);
}
