/* Starting, cancelling and ending a save or load, and what the two have in common. */
#include "ps/checkpoint/job.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/opts.h"
#include "src/base/thread.h"

enum {
    MAX_ROUNDS = 16 /* of one chore */
};

void sv_chore_cancel(struct sv_chore *chore)
{
    chore->cancelled = !chore->irrevocable;
    if (chore->cancelled && chore->inner != NULL)
        sv_task_cancel_locked(chore->inner);
}

void sv_chore_describe(const struct sv_chore *chore)
{
    sv_error_prefix(sv_error_last(), "%s \"%.512s\"%s%s",
                    chore->subject.loads ? "load from" : "save to", chore->subject.folder,
                    chore->doing != NULL ? ", while " : "",
                    chore->doing != NULL ? chore->doing : "");
}

static void release(struct sv_chore *chore)
{
    sv_chore_free_tensors(chore);
    sv_windows_close(chore->windows);
    sv_error_free(chore->refusal);
    free(chore->path);
    free(chore->metadata);
    free(chore);
}

void sv_chore_free(struct sv_chore *chore)
{
    if (chore == NULL)
        return;
    pthread_join(chore->thread, NULL);
    release(chore);
}

int sv_chore_take_progress(struct sv_node *node)
{
    if (node->chore != NULL)
        node->chore_progress_ns = sv_now_ns();
    return SV_OK;
}

static int check_wanted(const struct sv_chore *chore)
{
    return chore->cancelled ? sv_node_why_cancelling(chore->node) : SV_OK;
}

int sv_chore_begin(struct sv_chore *chore, const char *doing)
{
    sv_runtime_lock(chore->node->member.runtime);
    chore->doing = doing;
    int status = check_wanted(chore);
    sv_runtime_unlock(chore->node->member.runtime);
    return status;
}

int sv_chore_await(struct sv_chore *chore, struct sv_task *inner)
{
    struct sv_runtime *runtime = chore->node->member.runtime;
    sv_runtime_lock(runtime);
    chore->inner = inner;
    if (chore->cancelled)
        sv_task_cancel_locked(inner);
    sv_runtime_wait(runtime, sv_task_has_ended, inner, SV_NEVER);
    chore->inner = NULL;
    if (!inner->failed)
        sv_chore_take_progress(chore->node);
    sv_runtime_unlock(runtime);
    return sv_task_finish(inner);
}

int sv_chore_share(struct sv_chore *chore, enum sv_collective_kind kind, void *data, size_t bytes)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = kind;
    collective.dtype = kind == SV_ALL_REDUCE ? SV_INT64 : SV_UINT8;
    collective.op = SV_OP_MAX;
    collective.peer = 0;
    collective.count = bytes / sv_dtype_size(collective.dtype);
    collective.in = collective.out = data;
    struct sv_task *inner;
    int status = sv_group_post(chore->node->chore_group, &collective, &inner);
    if (status != SV_OK)
        return status;
    status = sv_chore_await(chore, inner);
    /* If only this worker's link has broken, the round may have succeeded for the others. */
    chore->all_know = status != SV_OK && status != SV_EPEERLOST;
    return status;
}

static bool may_begin(void *argument)
{
    const struct sv_chore *chore = argument;
    return chore->node->early_flights == 0 || chore->cancelled || chore->refusal != NULL;
}

static int await_earlier_calls(struct sv_chore *chore)
{
    struct sv_node *node = chore->node;
    int status = node->chore_group == NULL ? sv_group_open_own(node, &node->chore_group) : SV_OK;
    if (status != SV_OK)
        return status;
    sv_runtime_lock(node->member.runtime);
    node->chore_group->sequence.rounds = node->epoch * SV_EPOCH_ROUNDS + node->chores * MAX_ROUNDS;
    /* Progress comes over these links. One that fails is reported by the errand that needs it. */
    for (int server = 0; server < node->member.servers; server++)
        (void)sv_contact_reach(node, server);
    chore->doing = "waiting for an earlier call";
    sv_runtime_wait(node->member.runtime, may_begin, chore, SV_NEVER);
    sv_runtime_unlock(node->member.runtime);
    if (chore->refusal != NULL) {
        sv_fail_with(chore->refusal);
        return sv_fail_within("worker %d", node->member.rank);
    }
    return sv_chore_begin(chore, "waiting for all workers to call it");
}

static void append_subject(int rank, const struct sv_subject *subject)
{
    sv_error_append(sv_error_last(), "worker %d %s \"%.512s\"", rank,
                    subject->loads ? "loads from" : "saves to", subject->folder);
    if (subject->prefix[0] != '\0')
        sv_error_append(sv_error_last(), " with the prefix \"%.256s\"", subject->prefix);
    if (subject->windows > 1)
        sv_error_append(sv_error_last(), " in window %u of %u", subject->window + 1,
                        subject->windows);
    sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_WORKER, rank));
}

static int enter_window(struct sv_chore *chore)
{
    struct sv_windows *windows = chore->windows;
    if (windows->index == windows->count)
        return sv_fail(SV_EINVAL, "the windows have ended; open new ones");
    if (windows->index > 0 && windows->loads != sv_chore_loads(chore))
        return sv_fail(SV_EINVAL, "the windows are those of a %s",
                       windows->loads ? "load" : "save");
    windows->loads = sv_chore_loads(chore);
    chore->subject.window = windows->index;
    chore->subject.windows = windows->count;
    return SV_OK;
}

static int agree_on_subject(struct sv_chore *chore)
{
    const struct sv_subject *own = &chore->subject;
    struct sv_subject first = *own;
    int status = sv_chore_share(chore, SV_BROADCAST, &first, sizeof(first));
    if (status != SV_OK ||
        (first.loads == own->loads && first.window == own->window &&
         first.windows == own->windows && strcmp(first.folder, own->folder) == 0 &&
         strcmp(first.prefix, own->prefix) == 0))
        return status;
    sv_error_init(sv_error_last(), SV_EMISMATCH, "the workers disagree: ");
    append_subject(0, &first);
    sv_error_append(sv_error_last(), ", but ");
    append_subject(chore->node->member.rank, own);
    return SV_EMISMATCH;
}

static int gather_rows(struct sv_chore *chore)
{
    const struct sv_member *member = &chore->node->member;
    chore->rows = calloc(chore->count + 1, sizeof(*chore->rows));
    if (chore->rows == NULL)
        return sv_fail_memory();
    if (chore->only_checks)
        return SV_OK;
    sv_runtime_lock(member->runtime);
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_tensor *tensor = chore->tensors[i];
        const struct sv_sequence *sequence = &tensor->sequence;
        chore->rows[i] = (struct sv_row){ .rounds = sv_sequence_rounds(sequence->set),
                                          .version = tensor->version,
                                          .steps = tensor->steps };
        if (member->rank == (sequence->writers != NULL ? sequence->writers[0] : 0))
            chore->rows[i].hyper = tensor->hyper_to_save;
        chore->rows[i].has_witness = sv_sequence_has_writer(sequence, member->rank) &&
                                     (member->incarnation == 0 || tensor->was_loaded);
        for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++)
            chore->rows[i].has_state |=
                tensor->states[part] != NULL && tensor->states[part]->sequence.rounds > 0;
    }
    sv_runtime_unlock(member->runtime);
    return sv_chore_share(chore, SV_ALL_REDUCE, chore->rows, chore->count * sizeof(*chore->rows));
}

static void end(struct sv_chore *chore, int status)
{
    struct sv_node *node = chore->node;
    sv_runtime_lock(node->member.runtime);
    chore->doing = NULL;
    if (status != SV_OK) {
        sv_node_note_loss(node);
        sv_chore_describe(chore);
        chore->task->failed = true;
        sv_error_keep(&chore->task->error, sv_error_last());
    }
    node->chore = NULL;
    struct sv_task *task;
    DL_FOREACH(node->tasks, task)
        for (size_t i = 0; i < task->count; i++)
            sv_flight_admit(&task->flights[i]);
    sv_task_end_flight(chore->task);
    sv_runtime_unlock(node->member.runtime);
}

static void *run(void *argument)
{
    struct sv_chore *chore = argument;
    int status = await_earlier_calls(chore);
    if (status == SV_OK)
        status = enter_window(chore);
    if (status == SV_OK)
        status = agree_on_subject(chore);
    if (status == SV_OK && !chore->has_pieces)
        status = sv_chore_list_tensors(chore);
    if (status == SV_OK)
        status = gather_rows(chore);
    if (status == SV_OK)
        status = chore->subject.loads ? sv_chore_load(chore) : sv_chore_save(chore);
    if (status != SV_OK && !chore->all_know && chore->node->chore_group != NULL)
        sv_group_abandon(chore->node->chore_group);
    sv_chore_free_tensors(chore);
    if (chore->windows != NULL)
        sv_windows_advance(chore->windows, status);
    sv_windows_close(chore->windows);
    chore->windows = NULL;
    end(chore, status);
    return NULL;
}

static int read_metadata(struct sv_chore *chore, const char *text)
{
    if (chore->subject.loads)
        return sv_fail(SV_EINVAL, "only a save takes metadata; a load's is in sv_task_metadata");
    if (strnlen(text, SV_MAX_METADATA_BYTES + 1) > SV_MAX_METADATA_BYTES)
        return sv_fail(SV_EINVAL, "the metadata is above the limit of %d bytes",
                       SV_MAX_METADATA_BYTES);
    json_error_t error;
    json_t *metadata = json_loads(text, JSON_DECODE_ANY, &error);
    bool is_object = json_is_object(metadata);
    json_decref(metadata);
    if (metadata == NULL && json_error_code(&error) == json_error_numeric_overflow)
        return sv_fail(SV_EINVAL,
                       "the metadata has a number beyond 64 signed bits; save it as a string (%s)",
                       error.text);
    if (metadata == NULL && json_error_code(&error) == json_error_null_character)
        return sv_fail(SV_EINVAL, "the metadata has a string with a NUL character");
    if (!is_object)
        return sv_fail(SV_EINVAL, "the metadata is not a JSON object%s%s",
                       metadata != NULL ? "" : ": ", metadata != NULL ? "" : error.text);
    chore->metadata = strdup(text);
    return chore->metadata != NULL ? SV_OK : sv_fail_memory();
}

/* The servers have working directories of their own. */
static int make_path(struct sv_chore *chore, const char *folder)
{
    char here[PATH_MAX] = "";
    if (folder[0] != '/' && getcwd(here, sizeof(here)) == NULL)
        return sv_fail_errno(errno, "cannot find the working directory");
    if (asprintf(&chore->path, "%s%s%s", here, folder[0] != '/' ? "/" : "", folder) >= 0)
        return SV_OK;
    chore->path = NULL;
    return sv_fail_memory();
}

static int define(struct sv_chore *chore, const char *folder,
                  const struct sv_checkpoint_opts *given)
{
    struct sv_subject *subject = &chore->subject;
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    snprintf(subject->folder, sizeof(subject->folder), "%s", folder != NULL ? folder : "");
    int status = sv_opts_read(&opts, given, "SV_CHECKPOINT_OPTS_INIT");
    if (status == SV_OK && opts.windows != NULL)
        chore->windows = sv_windows_hold(opts.windows);
    else if (status == SV_OK)
        status = sv_windows_open(1, &chore->windows);
    if (folder == NULL || folder[0] == '\0' || strcmp(folder, subject->folder) != 0)
        return sv_fail(SV_EINVAL, "the folder needs a path of 1 to %d bytes", PATH_MAX - 1);
    if (status == SV_OK && opts.prefix != NULL &&
        (status = sv_name_check(opts.prefix, "prefix")) == SV_OK)
        snprintf(subject->prefix, sizeof(subject->prefix), "%s", opts.prefix);
    if (status == SV_OK && opts.metadata != NULL)
        status = read_metadata(chore, opts.metadata);
    if (status == SV_OK)
        status = sv_chore_read_pieces(chore, &opts);
    chore->generation = opts.generation;
    return status == SV_OK ? make_path(chore, folder) : status;
}

static int launch(struct sv_chore *chore)
{
    struct sv_node *node = chore->node;
    if (node->member.world != 0)
        return sv_fail(SV_EINVAL, "that is for the job's own workers, and this one has attached");
    if (node->chore != NULL)
        return sv_fail(SV_EINVAL, "another save or load is under way; wait for it first");
    int status = sv_thread_start(&chore->thread, "sv-checkpoint", run, chore);
    if (status != SV_OK)
        return status;
    for (struct sv_tensor *tensor = node->tensors; tensor != NULL; tensor = tensor->hh.next)
        tensor->hyper_to_save = tensor->hyper;
    node->chore = chore->task->chore = chore;
    node->chores++;
    chore->task->unended = 1;
    node->tasks_flying++;
    chore->task->since_ns = sv_now_ns();
    DL_APPEND(node->tasks, chore->task);
    return SV_OK;
}

static int start(struct sv_node *node, bool loads, const char *folder,
                 const struct sv_checkpoint_opts *opts, struct sv_task **task_p)
{
    struct sv_chore *chore = calloc(1, sizeof(*chore));
    if (chore == NULL)
        return sv_fail_memory();
    chore->node = node;
    chore->subject.loads = loads;
    chore->task = sv_task_new(node, 0);
    int status = chore->task != NULL ? define(chore, folder, opts) : sv_fail_memory();
    if (status == SV_EINVAL)
        sv_error_keep(&chore->refusal, sv_error_last());
    sv_runtime_lock(node->member.runtime);
    if (status == SV_OK || chore->refusal != NULL)
        status = launch(chore);
    sv_runtime_unlock(node->member.runtime);
    if (status == SV_OK && chore->refusal != NULL)
        return sv_task_finish(chore->task);
    if (status == SV_OK) {
        *task_p = chore->task;
        return SV_OK;
    }
    sv_chore_describe(chore);
    free(chore->task);
    release(chore);
    return status;
}

int sv_node_save(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p)
{
    return start(node, false, folder, opts, task_p);
}

int sv_node_load(struct sv_node *node, const char *folder, const struct sv_checkpoint_opts *opts,
                 struct sv_task **task_p)
{
    return start(node, true, folder, opts, task_p);
}

const char *sv_task_metadata(struct sv_task *task)
{
    struct sv_runtime *runtime = task->node->member.runtime;
    sv_runtime_lock(runtime);
    bool known = sv_chore_loads(task->chore) && sv_task_has_ended(task) && !task->failed;
    sv_runtime_unlock(runtime);
    return known ? task->chore->metadata : NULL;
}
