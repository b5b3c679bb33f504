/* A save and a load, from the point at which all workers have the same tensors and rows. Only the
 * first worker opens the folder. */
#include "ps/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "ps/worker/chore.h"

static const char *saved_name(const struct sv_chore *chore, size_t index)
{
    return chore->tensors[index]->series.name + strlen(chore->subject.prefix);
}

static int commit(struct sv_chore *chore, struct sv_draft *draft, const struct sv_buffer *replies)
{
    struct sv_saved *saved = calloc(chore->count + 1, sizeof(*saved));
    if (saved == NULL)
        return sv_fail_memory();
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_tensor *tensor = chore->tensors[i];
        saved[i] = (struct sv_saved){ .name = saved_name(chore, i),
                                      .dtype = tensor->form.dtype,
                                      .shape = tensor->form.shape,
                                      .version = chore->rows[i].version,
                                      .steps = chore->rows[i].steps,
                                      .rule = tensor->series.rule };
        saved[i].rule.hyper = chore->rows[i].hyper;
    }
    json_t *receipts = json_array();
    json_t *metadata = json_loads(chore->metadata != NULL ? chore->metadata : "{}", 0, NULL);
    int status = metadata != NULL ? SV_OK : sv_fail_memory();
    for (int server = 0; server < chore->node->member.servers && status == SV_OK; server++)
        if (json_array_append_new(receipts,
                                  json_loadb(sv_buffer_data(&replies[server]),
                                             sv_buffer_bytes(&replies[server]), 0, NULL)) != 0)
            status = sv_fail(SV_EPROTO, "the receipt of server %d cannot be read", server);
    if (status == SV_OK)
        status = sv_draft_commit(draft, saved, chore->count, receipts, metadata);
    json_decref(metadata);
    json_decref(receipts);
    free(saved);
    return status;
}

static bool has_restarted_server(const struct sv_series *series)
{
    const struct sv_node *node = series->node;
    bool found = false;
    sv_transport_lock(node->member.transport);
    for (uint32_t step = 0; step < series->spread; step++)
        found |= node->contacts[sv_server_after(node, series->first_server, step)].life > 0;
    sv_transport_unlock(node->member.transport);
    return found;
}

/* So that a good checkpoint is not replaced by a useless one. */
static int check_worth_saving(const struct sv_chore *chore)
{
    bool has_value = false;
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_row *row = &chore->rows[i];
        const struct sv_tensor *tensor = chore->tensors[i];
        if (row->version == 0 && !row->has_witness && has_restarted_server(&tensor->series))
            return sv_fail(SV_EVERSION,
                           "\"%s\" has no value, and its writers and a server have been restarted; "
                           "load a checkpoint, or push it",
                           tensor->series.name);
        if (row->version == 0 && (row->has_state || row->steps > 0))
            return sv_fail(SV_EVERSION,
                           "\"%s\" has an optimizer's state, but no weights; assign them",
                           tensor->series.name);
        has_value |= row->version > 0;
    }
    return has_value ? SV_OK : sv_fail(SV_EVERSION, "no tensor has a value yet");
}

static int lead_save(struct sv_chore *chore)
{
    int servers = chore->node->member.servers;
    struct sv_buffer *replies = calloc((size_t)servers, sizeof(*replies));
    if (replies == NULL)
        return sv_fail_memory();
    struct sv_draft *draft = NULL;
    int status = sv_draft_open(chore->path, &draft);
    if (status == SV_OK)
        status = sv_errands_run(chore, SV_ERRAND_SAVE, sv_draft_generation(draft), replies);
    if (status == SV_OK)
        status = sv_chore_begin(chore, "writing the manifest");
    if (status == SV_OK)
        status = commit(chore, draft, replies);
    sv_draft_close(draft);
    for (int server = 0; server < servers; server++)
        sv_buffer_free(&replies[server]);
    free(replies);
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

static int check_alike(const struct sv_tensor *tensor, const struct sv_saved *saved)
{
    const struct sv_form *form = &tensor->form;
    const struct sv_rule *rule = &tensor->series.rule;
    char shapes[2][SV_SHAPE_TEXT_BYTES], rules[2][SV_RULE_TEXT_BYTES];
    if (saved->dtype != form->dtype ||
        memcmp(&saved->shape, &form->shape, sizeof(form->shape)) != 0)
        return sv_fail(SV_EMISMATCH, "has \"%s\" as %s %s, but the job has opened it as %s %s",
                       saved->name, sv_dtype_name(saved->dtype),
                       sv_shape_format(&saved->shape, shapes[0]), sv_dtype_name(form->dtype),
                       sv_shape_format(&form->shape, shapes[1]));
    if (saved->rule.kind != 0 && rule->kind != 0 && !sv_rules_alike(&saved->rule, rule))
        return sv_fail(
            SV_EMISMATCH, "has \"%s\" with the state of %s, but the job has opened it for %s",
            saved->name, sv_rule_format(&saved->rule, rules[0]), sv_rule_format(rule, rules[1]));
    return SV_OK;
}

/* Put what the checkpoint says in the rows. */
static int match(struct sv_chore *chore, const struct sv_checkpoint *checkpoint)
{
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_tensor *tensor = chore->tensors[i];
        const struct sv_saved *saved = sv_checkpoint_find(checkpoint, saved_name(chore, i));
        int status = saved != NULL ? check_alike(tensor, saved)
                                   : sv_fail(SV_EMISMATCH,
                                             "lacks the tensor \"%s\"; open it after the "
                                             "load, or choose tensors with a prefix",
                                             saved_name(chore, i));
        struct sv_row *row = &chore->rows[i];
        if (status == SV_OK && saved->version == 0 && row->version > 0)
            status = sv_fail(SV_EMISMATCH, "has no value for \"%s\", which has one in the job",
                             saved->name);
        if (status != SV_OK)
            return sv_fail(status, "%s/" SV_MANIFEST_NAME " %s", chore->path, sv_last_error());
        uint64_t in_this_epoch =
            sv_epoch_of(row->rounds) * SV_EPOCH_ROUNDS + saved->version % SV_EPOCH_ROUNDS;
        row->version = saved->version > 0 ? sv_max(in_this_epoch, row->rounds + 1) : 0;
        row->has_state = saved->rule.kind != 0 && tensor->series.rule.kind != 0;
        row->steps = row->has_state ? saved->steps : 0;
        row->hyper = saved->rule.hyper;
    }
    return SV_OK;
}

/* The tensors of a set get one version, which has them all. */
static int unite_sets(struct sv_chore *chore)
{
    struct sv_node *node = chore->node;
    sv_transport_lock(node->member.transport);
    for (struct sv_set *set = node->sets; set != NULL; set = set->hh.next)
        set->version_to_load = 0;
    for (size_t i = 0; i < chore->count; i++) {
        struct sv_set *set = sv_series_named_set(&chore->tensors[i]->series);
        if (set != NULL)
            set->version_to_load = sv_max(set->version_to_load, chore->rows[i].version);
    }
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_set *set = sv_series_named_set(&chore->tensors[i]->series);
        if (set != NULL && chore->rows[i].version > 0)
            chore->rows[i].version = set->version_to_load;
    }
    int status = SV_OK;
    const char *prefix = chore->subject.prefix;
    for (struct sv_tensor *tensor = node->tensors; tensor != NULL && status == SV_OK;
         tensor = tensor->hh.next) {
        const struct sv_set *set = sv_series_named_set(&tensor->series);
        if (set != NULL && set->version_to_load > 0 &&
            strncmp(tensor->series.name, prefix, strlen(prefix)) != 0)
            status = sv_fail(SV_EINVAL,
                             "the prefix leaves \"%s\" out of the set \"%s\"; a version is "
                             "loaded whole",
                             tensor->series.name, set->series.name);
    }
    sv_transport_unlock(node->member.transport);
    return status;
}

static int lead_staging(struct sv_chore *chore, bool *staged_p)
{
    struct sv_checkpoint *checkpoint = NULL;
    int status = sv_checkpoint_open(chore->path, &checkpoint);
    if (status != SV_OK)
        return status;
    uint64_t generation = sv_checkpoint_generation(checkpoint);
    chore->metadata = json_dumps(sv_checkpoint_metadata(checkpoint), JSON_COMPACT);
    status = chore->metadata != NULL ? match(chore, checkpoint) : sv_fail_memory();
    sv_checkpoint_close(checkpoint);
    if (status == SV_OK)
        status = unite_sets(chore);
    *staged_p = status == SV_OK;
    return status == SV_OK ? sv_errands_run(chore, SV_ERRAND_STAGE, generation, NULL) : status;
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

/* The versions' numbers are used from here on, whether or not every server adopts them. */
static void claim_versions(struct sv_chore *chore)
{
    sv_transport_lock(chore->node->member.transport);
    chore->irrevocable = true;
    chore->cancelled = false;
    for (size_t i = 0; i < chore->count; i++) {
        struct sv_series *set = chore->tensors[i]->series.set;
        set->rounds = sv_max(set->rounds, chore->rows[i].version);
    }
    sv_transport_unlock(chore->node->member.transport);
}

static void take_rows(struct sv_chore *chore)
{
    const struct sv_member *member = &chore->node->member;
    sv_transport_lock(member->transport);
    for (size_t i = 0; i < chore->count; i++) {
        const struct sv_row *row = &chore->rows[i];
        struct sv_tensor *tensor = chore->tensors[i];
        struct sv_series *set = tensor->series.set;
        tensor->was_loaded = true;
        if (row->version == 0)
            continue;
        tensor->hyper = row->has_state ? row->hyper : tensor->hyper;
        if (sv_series_has_writer(set, member->rank)) {
            tensor->version = set->last_commit = set->last_whole = row->version;
            tensor->steps = row->steps;
        }
    }
    sv_transport_unlock(member->transport);
}

int sv_chore_load(struct sv_chore *chore)
{
    bool leads = chore->node->member.rank == 0, staged = false;
    int status = sv_chore_begin(chore, "the servers read and worker 0 waits for them");
    if (status == SV_OK && leads)
        status = lead_staging(chore, &staged);
    if (status == SV_OK)
        status = share_findings(chore);
    if (status != SV_OK && staged) {
        struct sv_error cause;
        sv_error_copy(&cause, sv_error_last());
        sv_errands_run(chore, SV_ERRAND_DROP, 0, NULL);
        sv_error_raise(&cause);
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
