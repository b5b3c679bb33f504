/* A save and a load, from the point at which all workers have the same tensors and rows. Only the
 * first worker opens the folder. */
#include "ps/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "ps/checkpoint/job.h"

/* Add this window's tensors to those of the manifest. A tensor counts with its first piece. */
static int list_saved(struct sv_chore *chore)
{
    int status = SV_OK;
    for (size_t i = 0; i < chore->count && status == SV_OK; i++) {
        const struct sv_tensor *tensor = chore->tensors[i];
        const struct sv_saved_place *place = &chore->places[i];
        struct sv_saved saved = { .name = place->name,
                                  .dtype = tensor->form.dtype,
                                  .shape = place->shape,
                                  .version = chore->rows[i].version,
                                  .steps = chore->rows[i].steps,
                                  .rule = tensor->sequence.rule };
        saved.rule.hyper = chore->rows[i].hyper;
        status = sv_draft_check_tensor(chore->windows->draft, &saved);
        if (status == SV_OK && place->first == 0)
            status = sv_windows_add_tensor(chore->windows, &saved);
    }
    return status;
}

static int write_shards(struct sv_chore *chore)
{
    struct sv_windows *windows = chore->windows;
    int servers = chore->node->member.servers;
    struct sv_buffer *replies = calloc((size_t)servers, sizeof(*replies));
    if (replies == NULL)
        return sv_fail_memory();
    int status =
        sv_errands_run(chore, SV_ERRAND_SAVE, sv_draft_generation(windows->draft), replies);
    for (int server = 0; server < servers; server++) {
        struct sv_buffer *reply = &replies[server];
        if (status == SV_OK &&
            json_array_append_new(windows->receipts, json_loadb(sv_buffer_data(reply),
                                                                sv_buffer_bytes(reply), 0, NULL)))
            status = sv_fail(SV_EPROTO, "the receipt of server %d cannot be read", server);
        sv_buffer_free(reply);
    }
    free(replies);
    return status;
}

static int commit(struct sv_chore *chore)
{
    const struct sv_windows *windows = chore->windows;
    int status = sv_chore_begin(chore, "writing the manifest");
    if (status != SV_OK)
        return status;
    json_t *metadata = json_loads(chore->metadata != NULL ? chore->metadata : "{}", 0, NULL);
    if (metadata == NULL)
        return sv_fail_memory();
    sv_draft_watch(windows->draft, sv_errands_report, chore);
    status = sv_draft_commit(windows->draft, (const void *)sv_buffer_data(&windows->saved),
                             sv_buffer_bytes(&windows->saved) / sizeof(struct sv_saved),
                             windows->receipts, metadata);
    json_decref(metadata);
    return status;
}

static bool has_restarted_server(const struct sv_sequence *sequence)
{
    const struct sv_node *node = sequence->node;
    bool found = false;
    sv_runtime_lock(node->member.runtime);
    for (uint32_t step = 0; step < sequence->spread; step++)
        found |=
            node->contacts[sv_server_after(node, sequence->first_server, step)].incarnation > 0;
    sv_runtime_unlock(node->member.runtime);
    return found;
}

/* So that a good checkpoint is not replaced by a useless one. */
static int check_worth_saving(const struct sv_chore *chore)
{
    bool has_value = false;
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_row *row = &chore->rows[i];
        const struct sv_tensor *tensor = chore->tensors[i];
        if (row->version == 0 && !row->has_witness && has_restarted_server(&tensor->sequence))
            return sv_fail(SV_EVERSION,
                           "\"%s\" has no value, and its writers and a server have been restarted; "
                           "load a checkpoint, or push it",
                           tensor->sequence.name);
        if (row->version == 0 && (row->has_state || row->steps > 0))
            return sv_fail(SV_EVERSION,
                           "\"%s\" has an optimizer's state, but no weights; assign them",
                           tensor->sequence.name);
        if (row->version == 0 && chore->has_pieces)
            return sv_fail(SV_EVERSION, "the piece \"%s\" has no value", tensor->sequence.name);
        has_value |= row->version > 0;
    }
    return has_value ? SV_OK : sv_fail(SV_EVERSION, "no tensor has a value yet");
}

static int lead_save(struct sv_chore *chore)
{
    struct sv_windows *windows = chore->windows;
    int status = SV_OK;
    if (windows->index == 0) {
        windows->receipts = json_array();
        status = windows->receipts != NULL ? sv_draft_open(chore->path, &windows->draft)
                                           : sv_fail_memory();
    }
    if (status == SV_OK)
        status = list_saved(chore);
    if (status == SV_OK)
        status = write_shards(chore);
    if (status == SV_OK && sv_windows_at_last(windows))
        status = commit(chore);
    /* The folder is unlocked and tidy before any other worker hears of the end. */
    if (status != SV_OK || sv_windows_at_last(windows)) {
        sv_draft_close(windows->draft);
        windows->draft = NULL;
    }
    return status;
}

int sv_chore_save(struct sv_chore *chore)
{
    int status = sv_chore_begin(chore, "the servers write and worker 0 waits for them");
    if (status == SV_OK)
        status = check_worth_saving(chore);
    if (status == SV_OK && chore->node->member.rank == 0)
        status = lead_save(chore);
    return status == SV_OK ? sv_chore_share(chore, SV_BARRIER, NULL, 0) : status;
}

static int check_alike(const struct sv_tensor *tensor, const struct sv_shape *shape,
                       const struct sv_saved *saved)
{
    const struct sv_form *form = &tensor->form;
    const struct sv_rule *rule = &tensor->sequence.rule;
    char shapes[2][SV_SHAPE_TEXT_BYTES], rules[2][SV_RULE_TEXT_BYTES];
    if (saved->dtype != form->dtype || memcmp(&saved->shape, shape, sizeof(*shape)) != 0)
        return sv_fail(SV_EMISMATCH, "has \"%s\" as %s %s, but the job has opened it as %s %s",
                       saved->name, sv_dtype_name(saved->dtype),
                       sv_shape_format(&saved->shape, shapes[0]), sv_dtype_name(form->dtype),
                       sv_shape_format(shape, shapes[1]));
    if (saved->rule.kind != 0 && rule->kind != 0 && !sv_rules_alike(&saved->rule, rule))
        return sv_fail(
            SV_EMISMATCH, "has \"%s\" with the state of %s, but the job has opened it for %s",
            saved->name, sv_rule_format(&saved->rule, rules[0]), sv_rule_format(rule, rules[1]));
    return SV_OK;
}

static int check_loadable(const struct sv_chore *chore, size_t index, const struct sv_saved *saved)
{
    const struct sv_saved_place *place = &chore->places[index];
    if (saved == NULL)
        return sv_fail(SV_EMISMATCH,
                       "lacks the tensor \"%s\"; open it after the load, or choose tensors with a "
                       "prefix",
                       place->name);
    int status =
        chore->only_checks ? SV_OK : check_alike(chore->tensors[index], &place->shape, saved);
    if (status != SV_OK || saved->version > 0)
        return status;
    if (chore->has_pieces)
        return sv_fail(SV_EMISMATCH, "has no value for \"%s\"", saved->name);
    if (chore->rows[index].version > 0)
        return sv_fail(SV_EMISMATCH, "has no value for \"%s\", which has one in the job",
                       saved->name);
    return SV_OK;
}

/* Put what the checkpoint says in the rows. */
static int match(struct sv_chore *chore, const struct sv_checkpoint *checkpoint)
{
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_tensor *tensor = chore->tensors[i];
        const struct sv_saved *saved = sv_checkpoint_find(checkpoint, chore->places[i].name);
        int status = check_loadable(chore, i, saved);
        if (status != SV_OK)
            return sv_fail(status, "%s/" SV_MANIFEST_NAME " %s", chore->path, sv_last_error());
        if (chore->only_checks)
            continue;
        struct sv_row *row = &chore->rows[i];
        uint64_t in_this_epoch =
            sv_epoch_of(row->rounds) * SV_EPOCH_ROUNDS + saved->version % SV_EPOCH_ROUNDS;
        row->version = saved->version > 0 ? sv_max(in_this_epoch, row->rounds + 1) : 0;
        row->has_state = saved->rule.kind != 0 && tensor->sequence.rule.kind != 0;
        row->steps = row->has_state ? saved->steps : 0;
        row->hyper = saved->rule.hyper;
    }
    return SV_OK;
}

/* The tensors of a set get one version, which has them all. */
static int unite_sets(struct sv_chore *chore)
{
    struct sv_node *node = chore->node;
    sv_runtime_lock(node->member.runtime);
    for (struct sv_set *set = node->sets; set != NULL; set = set->hh.next)
        set->version_to_load = 0;
    uint64_t call = ++node->calls;
    for (size_t i = 0; i < chore->count; i++) {
        chore->tensors[i]->pushed_in_call = call;
        struct sv_set *set = sv_sequence_named_set(&chore->tensors[i]->sequence);
        if (set != NULL)
            set->version_to_load = sv_max(set->version_to_load, chore->rows[i].version);
    }
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_set *set = sv_sequence_named_set(&chore->tensors[i]->sequence);
        if (set != NULL && chore->rows[i].version > 0)
            chore->rows[i].version = set->version_to_load;
    }
    int status = SV_OK;
    for (struct sv_tensor *tensor = node->tensors; tensor != NULL && status == SV_OK;
         tensor = tensor->hh.next) {
        const struct sv_set *set = sv_sequence_named_set(&tensor->sequence);
        if (set != NULL && set->version_to_load > 0 && tensor->pushed_in_call != call)
            status = sv_fail(SV_EINVAL,
                             "the %s leaves \"%s\" out of the set \"%s\"; a version is "
                             "loaded whole",
                             chore->has_pieces ? "window" : "prefix", tensor->sequence.name,
                             set->sequence.name);
    }
    sv_runtime_unlock(node->member.runtime);
    return status;
}

/* The first window opens it for all. The servers read the manifest after it has been protected, so
 * a save that has missed the lock fails the first window. */
static int read_manifest(struct sv_chore *chore)
{
    struct sv_windows *windows = chore->windows;
    if (windows->index == 0) {
        int status = sv_checkpoint_open(chore->path, &windows->checkpoint);
        if (status != SV_OK)
            return status;
        sv_checkpoint_protect(windows->checkpoint);
    }
    if (chore->generation != 0 &&
        chore->generation != sv_checkpoint_generation(windows->checkpoint))
        return sv_fail(SV_EMISMATCH, "another job has just saved there; load it again");
    chore->metadata = sv_windows_at_last(windows)
                          ? json_dumps(sv_checkpoint_metadata(windows->checkpoint), JSON_COMPACT)
                          : strdup("{}");
    return chore->metadata != NULL ? match(chore, windows->checkpoint) : sv_fail_memory();
}

static int lead_staging(struct sv_chore *chore, bool *staged_p)
{
    int status = read_manifest(chore);
    if (status == SV_OK)
        status = unite_sets(chore);
    if (status != SV_OK)
        return status;
    *staged_p = true;
    return sv_errands_run(chore, SV_ERRAND_STAGE,
                          sv_checkpoint_generation(chore->windows->checkpoint), NULL);
}

/* The row after the last has the size of the metadata. */
static int share_findings(struct sv_chore *chore)
{
    uint64_t *bytes = &chore->rows[chore->count].rounds;
    *bytes = chore->metadata != NULL ? strlen(chore->metadata) + 1 : 0;
    int status =
        sv_chore_share(chore, SV_BROADCAST, chore->rows, (chore->count + 1) * sizeof(*chore->rows));
    if (status == SV_OK && chore->metadata == NULL && (chore->metadata = malloc(*bytes)) == NULL)
        return sv_fail_memory();
    return status == SV_OK ? sv_chore_share(chore, SV_BROADCAST, chore->metadata, *bytes) : status;
}

static int check_files(struct sv_chore *chore)
{
    int status = SV_OK;
    if (chore->node->member.rank == 0 && (status = read_manifest(chore)) == SV_OK)
        status = sv_errands_run(chore, SV_ERRAND_CHECK,
                                sv_checkpoint_generation(chore->windows->checkpoint), NULL);
    return status == SV_OK ? share_findings(chore) : status;
}

/* The versions' numbers are used from here on, whether or not every server adopts them. */
static void claim_versions(struct sv_chore *chore)
{
    sv_runtime_lock(chore->node->member.runtime);
    chore->irrevocable = true;
    chore->cancelled = false;
    for (size_t i = 0; i < chore->count; i++) {
        struct sv_sequence *set = chore->tensors[i]->sequence.set;
        set->rounds = sv_max(set->rounds, chore->rows[i].version);
    }
    sv_runtime_unlock(chore->node->member.runtime);
}

static void take_rows(struct sv_chore *chore)
{
    const struct sv_member *member = &chore->node->member;
    sv_runtime_lock(member->runtime);
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_row *row = &chore->rows[i];
        struct sv_tensor *tensor = chore->tensors[i];
        struct sv_sequence *set = tensor->sequence.set;
        tensor->was_loaded = true;
        if (row->version == 0)
            continue;
        tensor->hyper = row->has_state ? row->hyper : tensor->hyper;
        if (sv_sequence_has_writer(set, member->rank)) {
            tensor->version = set->last_commit = set->last_whole = row->version;
            tensor->steps = row->steps;
        }
    }
    sv_runtime_unlock(member->runtime);
}

int sv_chore_load(struct sv_chore *chore)
{
    bool leads = chore->node->member.rank == 0, staged = false;
    int status = sv_chore_begin(chore, "the servers read and worker 0 waits for them");
    if (status == SV_OK && chore->only_checks)
        return check_files(chore);
    if (status == SV_OK && leads)
        status = lead_staging(chore, &staged);
    if (status == SV_OK)
        status = share_findings(chore);
    if (status != SV_OK && staged) {
        struct sv_error cause;
        sv_error_copy(&cause, sv_error_last());
        sv_errands_run(chore, SV_ERRAND_DROP, 0, NULL);
        sv_fail_with(&cause);
    }
    if (status != SV_OK)
        return status;
    claim_versions(chore);
    status = leads ? sv_errands_run(chore, SV_ERRAND_ADOPT, 0, NULL) : SV_OK;
    if (status == SV_OK)
        status = sv_chore_share(chore, SV_BARRIER, NULL, 0);
    if (status == SV_OK)
        take_rows(chore);
    return status;
}
