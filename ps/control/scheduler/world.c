/* The lifetimes of a job and of its worlds. */
#include "ps/control/scheduler/internal.h"

void sv_job_set_state(struct sv_job *job, enum sv_job_state state, const struct sv_error *outcome)
{
    static const char *const names[] = { "idle", "forming", "abandoned", "running", "over" };
    sv_assert(state > job->state);
    sv_assert(state == SV_JOB_OVER || (outcome != NULL) == (state == SV_JOB_ABANDONED));
    sv_debug(&job->settings.log, "job: %s -> %s", names[job->state], names[state]);
    job->state = state;
    job->form_by_ns = state == SV_JOB_FORMING     ? sv_deadline_ns(job->waited_ms)
                      : state == SV_JOB_ABANDONED ? 0
                                                  : SV_NEVER;
    sv_error_replace(&job->outcome, outcome);
}

void sv_job_member_free(struct sv_job_member *member)
{
    sv_assert(member == NULL || member->waiters == NULL);
    if (member != NULL)
        json_decref(member->peer_info);
    free(member);
}

int sv_world_init(struct sv_world *world, int workers, int servers)
{
    world->size[SV_ROLE_WORKER] = workers;
    world->size[SV_ROLE_SERVER] = servers;
    SV_TRY(sv_calloc(&world->slots, (size_t)sv_world_size(world)));
    world->ranks[SV_ROLE_WORKER] = world->slots;
    world->ranks[SV_ROLE_SERVER] = world->slots + workers;
    return SV_OK;
}

void sv_world_clear(struct sv_world *world)
{
    sv_assert(world->members == NULL);
    for (int i = 0; world->slots != NULL && i < sv_world_size(world); i++)
        sv_job_member_free(world->slots[i].member);
    free(world->slots);
}

/* A group's name serves only to bring its workers together, and is free once it has formed. */
int sv_world_find_or_add(struct sv_job *job, const char *name, int workers,
                         struct sv_world **world_p)
{
    size_t length = strnlen(name, SV_SETTING_BYTES - 1);
    struct sv_world *world = *world_p = sv_dict_find(&job->forming, name, length);
    if (world != NULL)
        return SV_OK;
    SV_TRY(sv_calloc(&world, 1));
    world->number = SV_WORLD_UNNUMBERED;
    memcpy(world->name, name, length);
    if (sv_world_init(world, workers, 0) != SV_OK ||
        sv_dict_add(&job->forming, world, world->name, length) != SV_OK) {
        sv_world_clear(world);
        free(world);
        return sv_fail_memory();
    }
    sv_debug(&job->settings.log, "group \"%s\": forming", world->name);
    job->groups++;
    *world_p = world;
    return SV_OK;
}

void sv_world_drop_if_empty(struct sv_job *job, struct sv_world *world)
{
    if (world == &job->own || world->members != NULL)
        return;
    sv_debug(&job->settings.log, "group \"%s\": dropped", world->name);
    if (world->state == SV_WORLD_FORMING)
        sv_dict_remove(&job->forming, world->name, strlen(world->name));
    job->groups--;
    sv_world_clear(world);
    free(world);
}
