/* The steps that a job's thread takes: naming each, and awaiting a task or a collective. */
#include "ps/checkpoint/job.h"

void sv_checkpoint_job_set_state(struct sv_checkpoint_job *job, enum sv_checkpoint_job_state state)
{
    static const char *const names[] = { "new", "running", "cancelled", "irrevocable", "done" };
    sv_assert(state >= job->state);
    sv_debug(&job->client->member->settings.log, "checkpoint job of \"%s\": %s",
             job->subject.folder, names[state]);
    job->state = state;
}

int sv_checkpoint_job_begin(struct sv_checkpoint_job *job, const char *doing)
{
    const struct sv_member *member = job->client->member;
    SV_LOCK_GUARD(member->runtime);
    job->doing = doing;
    if (job->state == SV_CHECKPOINT_JOB_CANCELLED)
        return sv_fail_with(sv_epoch_why_cancelling(member));
    return SV_OK;
}

int sv_checkpoint_job_await(struct sv_checkpoint_job *job, struct sv_task *inner)
{
    struct sv_runtime *runtime = job->client->member->runtime;
    sv_runtime_lock(runtime);
    job->inner = inner;
    if (job->state == SV_CHECKPOINT_JOB_CANCELLED)
        sv_task_cancel_locked(inner);
    sv_task_await_inner(inner);
    job->inner = NULL;
    sv_runtime_unlock(runtime);
    return sv_task_finish(inner);
}

int sv_checkpoint_job_share(struct sv_checkpoint_job *job, enum sv_collective_kind kind, void *data,
                            size_t bytes)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = kind;
    collective.dtype = kind == SV_ALL_REDUCE ? SV_INT64 : SV_UINT8;
    collective.op = SV_OP_MAX;
    collective.peer = 0;
    collective.count = bytes / sv_dtype_size(collective.dtype);
    collective.in = collective.out = data;
    struct sv_task *inner;
    SV_TRY(sv_group_post(job->client->group, &collective, &inner));
    int status = sv_checkpoint_job_await(job, inner);
    /* If only this worker's link has broken, the round may have succeeded for the others. */
    job->all_know = status != SV_OK && status != SV_EPEERLOST;
    return status;
}
