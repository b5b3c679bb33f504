/* Reading the arguments of a save or a load. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "ps/checkpoint/job.h"
#include "src/base/opts.h"

static int read_metadata(struct sv_checkpoint_job *job, const char *text)
{
    if (job->subject.loads)
        return sv_fail(SV_EINVAL, "only a save takes metadata; a load's is in sv_task_metadata");
    if (strnlen(text, SV_MAX_METADATA_BYTES + 1) > SV_MAX_METADATA_BYTES)
        return sv_fail(SV_EINVAL, "the metadata is above the limit of %d bytes",
                       SV_MAX_METADATA_BYTES);
    json_error_t error;
    json_auto_t *metadata = json_loads(text, JSON_DECODE_ANY, &error);
    if (metadata == NULL && json_error_code(&error) == json_error_numeric_overflow)
        return sv_fail(SV_EINVAL,
                       "the metadata has a number beyond 64 signed bits; save it as a string (%s)",
                       error.text);
    if (metadata == NULL && json_error_code(&error) == json_error_null_character)
        return sv_fail(SV_EINVAL, "the metadata has a string with a NUL character");
    if (!json_is_object(metadata))
        return sv_fail(SV_EINVAL, "the metadata is not a JSON object%s%s",
                       metadata != NULL ? "" : ": ", metadata != NULL ? "" : error.text);
    job->metadata = strdup(text);
    return job->metadata != NULL ? SV_OK : sv_fail_memory();
}

/* The servers have working directories of their own. */
static int make_path(struct sv_checkpoint_job *job, const char *folder)
{
    char here[PATH_MAX] = "";
    if (folder[0] != '/' && getcwd(here, sizeof(here)) == NULL)
        return sv_fail_errno(errno, "cannot find the working directory");
    snprintf(job->path, sizeof(job->path), "%s%s%s", here, folder[0] != '/' ? "/" : "", folder);
    return SV_OK;
}

int sv_checkpoint_job_define(struct sv_checkpoint_job *job, const char *folder,
                             const struct sv_checkpoint_opts *given)
{
    struct sv_checkpoint_job_subject *subject = &job->subject;
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    snprintf(subject->folder, sizeof(subject->folder), "%s", folder != NULL ? folder : "");
    int status = sv_opts_read(&opts, given, "SV_CHECKPOINT_OPTS_INIT");
    if (status == SV_OK && opts.windows != NULL)
        job->windows = sv_windows_hold(opts.windows);
    else if (status == SV_OK)
        status = sv_windows_open(1, &job->windows);
    if (folder == NULL || folder[0] == '\0' || strcmp(folder, subject->folder) != 0)
        return sv_fail(SV_EINVAL, "the folder needs a path of 1 to %d bytes", PATH_MAX - 1);
    SV_TRY(status);
    if (opts.prefix != NULL) {
        SV_TRY(sv_name_check(opts.prefix, "prefix"));
        snprintf(subject->prefix, sizeof(subject->prefix), "%s", opts.prefix);
    }
    if (opts.metadata != NULL)
        SV_TRY(read_metadata(job, opts.metadata));
    SV_TRY(sv_checkpoint_job_read_pieces(job, &opts));
    job->generation = opts.generation;
    return make_path(job, folder);
}
