/* Answering those who join: forming a world once it is full, taking a restarted member back into
 * one that has formed, and giving up on a job that does not form.
 *
 * Ranks that nobody asked for are given out only when a world forms, so they never take one that a
 * later member asks for. A group forms only after the job has. */
#include "ps/control/scheduler/internal.h"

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
        sv_assert(member->rank < world->size[member->role]);
        slots[member->rank].member = member;
    }
}

static json_t *peer_infos(const struct sv_world *world, enum sv_role role)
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
                     world->barriers_passed, "epoch", job->restart.epoch, "workers",
                     peer_infos(world, SV_ROLE_WORKER), "servers",
                     peer_infos(&job->own, SV_ROLE_SERVER));
}

/* After the roster, the member hears which of those in it are gone, and then gets its reply. */
static void finish_join(struct sv_job *job, struct sv_job_member *member)
{
    const struct sv_world *own = &job->own;
    for (int i = 0; sv_world_vacancies(own) > 0 && i < sv_world_size(own); i++) {
        const struct sv_job_member *other = own->slots[i].member;
        if (sv_rank_is_gone(&own->slots[i]))
            sv_job_send(
                job, &member->route,
                sv_wire_gone(sv_job_peer(other), other->state == SV_JOB_MEMBER_LEFT, other->how));
    }
    sv_job_reply(job, &member->route, member->join_id, json_pack("{si}", "rank", member->rank));
    sv_members_set_state(job, member, SV_JOB_MEMBER_PRESENT);
}

static void form(struct sv_job *job, struct sv_world *world)
{
    sv_assert(world->state == SV_WORLD_FORMING && sv_world_vacancies(world) == 0);
    sv_debug(&job->settings.log, "world %d: forming -> formed", world->number);
    give_ranks(world);
    world->state = SV_WORLD_FORMED;
    world->epoch = job->restart.epoch;
    sv_job_tell_world(job, world, roster_message(job, world));
    for (struct sv_job_member *member = world->members; member; member = member->next)
        finish_join(job, member);
}

static void attach_if_full(struct sv_job *job, struct sv_world *world)
{
    if (sv_world_vacancies(world) > 0)
        return;
    if (job->last_world + 1 == SV_WORLD_UNNUMBERED) {
        sv_members_turn_away(
            job, world,
            sv_error_new(
                SV_EINVAL,
                "%d groups have attached to this job, which is the most that one job takes; "
                "keep groups attached for longer, or restart the job",
                job->last_world));
        return;
    }
    sv_dict_remove(&job->forming, world->name, strlen(world->name));
    world->number = ++job->last_world;
    form(job, world);
    sv_log(&job->settings.log, SV_LOG_INFO, "the group \"%s\" has attached", world->name);
}

/* A restart begins an epoch, whose number is the new process's incarnation. */
static void take_back(struct sv_job *job, struct sv_job_member *member)
{
    sv_assert(member->world == &job->own && job->state == SV_JOB_RUNNING);
    sv_peer_id peer = sv_job_peer(member);
    job->restart = (struct sv_job_restart){ ++job->epoch, peer };
    json_object_set_new(member->peer_info, "life", json_integer(job->epoch));
    json_object_set_new(member->peer_info, "claims", json_integer((json_int_t)job->last_claim));
    if (member->role == SV_ROLE_WORKER)
        sv_deletions_excuse(job, member->rank);
    else
        job->server_restart = job->restart;
    sv_log(&job->settings.log, SV_LOG_WARN, SV_PEER_FORMAT " is back (%s)", SV_PEER_ARGS(peer),
           member->where);
    sv_job_tell(job, NULL,
                json_pack("{ss sI sI sO}", "type", "back", "epoch", job->epoch, "peer",
                          (json_int_t)peer, "card", member->peer_info));
    sv_job_send(job, &member->route, roster_message(job, &job->own));
    finish_join(job, member);
    const struct sv_job_member *each;
    SV_DICT_EACH(each, &job->members) /* once for each world, at its first member */
        if (each == each->world->members && each->world->state == SV_WORLD_FORMED)
            sv_barrier_review(job, each->world);
}

/* The time for the job to form runs from the first join of its own. */
static void await_the_rest(struct sv_job *job, const json_t *join)
{
    json_int_t asked_ms = sv_wire_int(join, "join_timeout_ms");
    if (asked_ms > 0)
        job->asked_wait_ms = sv_max(job->asked_wait_ms, sv_min((uint64_t)asked_ms, SV_LONGEST_MS));
    if (job->state != SV_JOB_IDLE)
        return;
    const struct sv_settings *own = &job->settings;
    job->waited_ms = own->join_timeout_ms > 0 ? own->join_timeout_ms : own->timeout_ms;
    sv_job_set_state(job, SV_JOB_FORMING, NULL);
}

void sv_forming_take(struct sv_job *job, struct sv_job_member *member, const json_t *join)
{
    struct sv_world *world = member->world;
    if (world->state == SV_WORLD_FORMED) {
        take_back(job, member);
    } else if (world != &job->own) {
        if (job->state == SV_JOB_RUNNING)
            attach_if_full(job, world);
    } else if (sv_world_vacancies(world) > 0) {
        await_the_rest(job, join);
    } else {
        sv_job_set_state(job, SV_JOB_RUNNING, NULL);
        form(job, world);
        sv_log(&job->settings.log, SV_LOG_INFO, "everyone has joined");
        SV_DICT_EACH(world, &job->forming)
            attach_if_full(job, world);
    }
}

/* It waits on if a member has asked for a longer wait than the scheduler's own. */
static void give_up(struct sv_job *job)
{
    struct sv_error *why =
        job->state == SV_JOB_ABANDONED
            ? sv_error_clone(job->outcome)
            : sv_missing_from_join(&(struct sv_error){ 0 }, job, &job->own, job->waited_ms);
    if (job->state == SV_JOB_FORMING && job->asked_wait_ms > job->waited_ms) {
        sv_log(&job->settings.log, SV_LOG_WARN, "still waiting: %s", why->text);
        job->form_by_ns = sv_deadline_ns(job->asked_wait_ms - job->waited_ms);
        job->waited_ms = job->asked_wait_ms;
        return;
    }
    sv_job_set_state(job, SV_JOB_OVER,
                     sv_error_prefix(sv_error_clone(why), "the job did not form"));
    sv_members_turn_away(job, &job->own, why);
}

void sv_forming_expire(struct sv_job *job)
{
    if (sv_now_ns() >= job->form_by_ns)
        give_up(job);
    if (job->state != SV_JOB_OVER)
        return;
    struct sv_world *group;
    SV_DICT_EACH(group, &job->forming)
        sv_members_turn_away(job, group, sv_missing_job(&(struct sv_error){ 0 }, job));
}
