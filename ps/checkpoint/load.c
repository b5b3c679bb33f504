/* The steps of a load. Only the first worker opens the folder. */
#include <stdlib.h>
#include <string.h>

#include "ps/checkpoint/job.h"

static int check_alike(const struct sv_tensor *tensor, const struct sv_shape *shape,
                       const struct sv_saved *saved)
{
    const struct sv_sharding *sharding = sv_tensor_sharding(tensor);
    const struct sv_rule *rule = sv_tensor_rule(tensor);
    char shapes[2][SV_SHAPE_TEXT_BYTES], rules[2][SV_RULE_TEXT_BYTES];
    if (saved->dtype != sharding->dtype || memcmp(&saved->shape, shape, sizeof(*shape)) != 0)
        return sv_fail(SV_EMISMATCH, "has \"%s\" as %s %s, but the job has opened it as %s %s",
                       saved->name, sv_dtype_name(saved->dtype),
                       sv_shape_format(&saved->shape, shapes[0]), sv_dtype_name(sharding->dtype),
                       sv_shape_format(shape, shapes[1]));
    if (saved->rule.kind != 0 && rule->kind != 0 && !sv_rules_alike(&saved->rule, rule))
        return sv_fail(
            SV_EMISMATCH, "has \"%s\" with the state of %s, but the job has opened it for %s",
            saved->name, sv_rule_format(&saved->rule, rules[0]), sv_rule_format(rule, rules[1]));
    return SV_OK;
}

static int check_loadable(const struct sv_checkpoint_job *job, size_t index,
                          const struct sv_saved *saved)
{
    const struct sv_saved_place *place = &job->places[index];
    if (saved == NULL)
        return sv_fail(SV_EMISMATCH,
                       "lacks the tensor \"%s\"; open it after the load, or choose tensors with a "
                       "prefix",
                       place->name);
    if (!job->only_checks)
        SV_TRY(check_alike(job->tensors[index], &place->shape, saved));
    if (saved->version > 0)
        return SV_OK;
    if (job->has_pieces)
        return sv_fail(SV_EMISMATCH, "has no value for \"%s\"", saved->name);
    if (job->statuses[index].version > 0)
        return sv_fail(SV_EMISMATCH, "has no value for \"%s\", which has one in the job",
                       saved->name);
    return SV_OK;
}

/* Put what the checkpoint says in the statuses. */
static int match(struct sv_checkpoint_job *job, const struct sv_checkpoint *checkpoint)
{
    for (size_t i = 0; i < job->count; i++) {
        const struct sv_tensor *tensor = job->tensors[i];
        const struct sv_saved *saved = sv_checkpoint_find(checkpoint, job->places[i].name);
        int status = check_loadable(job, i, saved);
        if (status != SV_OK)
            return sv_fail(status, "%s/" SV_MANIFEST_NAME " %s", job->path,
                           sv_error_caught()->text);
        if (job->only_checks)
            continue;
        struct sv_tensor_status *loaded = &job->statuses[i];
        uint64_t in_this_epoch =
            sv_epoch_of(loaded->rounds) * SV_EPOCH_ROUNDS + saved->version % SV_EPOCH_ROUNDS;
        loaded->version = saved->version > 0 ? sv_max(in_this_epoch, loaded->rounds + 1) : 0;
        loaded->has_state = saved->rule.kind != 0 && sv_tensor_rule(tensor)->kind != 0;
        loaded->steps = loaded->has_state ? saved->steps : 0;
        loaded->hyper = saved->rule.hyper;
    }
    return SV_OK;
}

/* The tensors of a set get one version, which has them all. */
static int unite_sets(struct sv_checkpoint_job *job)
{
    SV_LOCK_GUARD(job->client->member->runtime);
    return sv_store_unite_versions(job->client->store, job->tensors, job->statuses, job->count,
                                   job->has_pieces ? "window" : "prefix");
}

/* The first window opens it for all. The servers read the manifest after it has been protected, so
 * a save that has missed the lock fails the first window. */
static int read_manifest(struct sv_checkpoint_job *job)
{
    struct sv_windows *windows = job->windows;
    if (windows->index == 0) {
        SV_TRY(sv_checkpoint_open(job->path, &windows->checkpoint));
        sv_checkpoint_protect(windows->checkpoint);
    }
    if (job->generation != 0 && job->generation != windows->checkpoint->generation)
        return sv_fail(SV_EMISMATCH, "another job has just saved there; load it again");
    job->generation = windows->checkpoint->generation;
    job->metadata = sv_windows_at_last(windows)
                        ? json_dumps(windows->checkpoint->metadata, JSON_COMPACT)
                        : strdup("{}");
    return job->metadata != NULL ? match(job, windows->checkpoint) : sv_fail_memory();
}

/* Have the servers check or stage the checkpoint. *staged_p says whether any may have staged it. */
static int lead_reading(struct sv_checkpoint_job *job, bool *staged_p)
{
    SV_TRY(read_manifest(job));
    if (job->only_checks)
        return sv_checkpoint_job_ask_servers(job, SV_CHECKPOINT_CHECK, NULL);
    SV_TRY(unite_sets(job));
    *staged_p = true;
    return sv_checkpoint_job_ask_servers(job, SV_CHECKPOINT_STAGE, NULL);
}

/* The status after the last has the size of the metadata. */
static int share_findings(struct sv_checkpoint_job *job)
{
    uint64_t *bytes = &job->statuses[job->count].rounds;
    *bytes = job->metadata != NULL ? strlen(job->metadata) + 1 : 0;
    SV_TRY(sv_checkpoint_job_share(job, SV_BROADCAST, job->statuses,
                                   (job->count + 1) * sizeof(*job->statuses)));
    if (job->metadata == NULL && (job->metadata = malloc(*bytes)) == NULL)
        return sv_fail_memory();
    return sv_checkpoint_job_share(job, SV_BROADCAST, job->metadata, *bytes);
}

static void reserve_versions(struct sv_checkpoint_job *job)
{
    SV_LOCK_GUARD(job->client->member->runtime);
    sv_checkpoint_job_set_state(job, SV_CHECKPOINT_JOB_IRREVOCABLE);
    for (size_t i = 0; i < job->count; i++)
        sv_tensor_reserve_version(job->tensors[i], job->statuses[i].version);
}

int sv_checkpoint_job_load(struct sv_checkpoint_job *job)
{
    bool leads = job->client->member->rank == 0, staged = false;
    SV_TRY(sv_checkpoint_job_begin(job, "the servers read and worker 0 waits for them"));
    int status = leads ? lead_reading(job, &staged) : SV_OK;
    if (status == SV_OK)
        status = share_findings(job);
    if (status != SV_OK && staged) {
        const struct sv_error *cause = sv_error_caught();
        (void)sv_checkpoint_job_ask_servers(job, SV_CHECKPOINT_DROP, NULL);
        return sv_fail_with(cause);
    }
    if (status != SV_OK || job->only_checks)
        return status;
    reserve_versions(job);
    if (leads)
        SV_TRY(sv_checkpoint_job_ask_servers(job, SV_CHECKPOINT_ADOPT, NULL));
    SV_TRY(sv_checkpoint_job_share(job, SV_BARRIER, NULL, 0));
    SV_LOCK_GUARD(job->client->member->runtime);
    for (size_t i = 0; i < job->count; i++)
        sv_tensor_restore(job->tensors[i], &job->statuses[i]);
    return SV_OK;
}
