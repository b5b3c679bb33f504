/* Opening, listing and describing tensors. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/store/client/spec.h"
#include "src/base/opts.h"

void sv_tensor_free(struct sv_tensor *tensor)
{
    if (tensor == NULL)
        return;
    for (int part = 0; part < SV_PART_COUNT; part++)
        sv_tensor_free(tensor->states[part]);
    struct sv_plan *plan, *next;
    LL_FOREACH_SAFE(tensor->plans, plan, next)
        sv_plan_put(plan);
    sv_sequence_close(&tensor->sequence);
    free(tensor->definition);
    free(tensor);
}

void sv_tensors_free(struct sv_node *node)
{
    HASH_CLEAR(hh, node->tensors);
    struct sv_tensor *tensor, *next;
    DL_FOREACH_SAFE(node->tensor_handles, tensor, next)
        sv_tensor_free(tensor);
}

static int read_keeping(struct sv_sequence *sequence, const struct sv_tensor_opts *opts)
{
    int workers = sequence->node->member.job_workers;
    if (opts->set == NULL) {
        if (opts->keep < 0 || opts->keep > SV_MAX_KEEP)
            return sv_fail(SV_EINVAL, "keep is %d, not 0 to %d", opts->keep, SV_MAX_KEEP);
        sequence->keep = (uint32_t)opts->keep;
        return sv_sequence_set_writers(sequence, opts->writers, opts->writer_count, workers);
    }
    const struct sv_sequence *set = sequence->set = &opts->set->sequence;
    if (set->node != sequence->node)
        return sv_fail(SV_EINVAL, "its set is not one of this node's");
    if (sv_sequence_check_live_unlocked(set) != SV_OK)
        return sv_fail_within("its set \"%s\"", set->name);
    sequence->keep = set->keep;
    return sv_sequence_share_writers(sequence, set);
}

static int define(struct sv_tensor *tensor, const struct sv_tensor_opts *given)
{
    struct sv_sequence *sequence = &tensor->sequence;
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    int status = sv_opts_read(&opts, given, "SV_TENSOR_OPTS_INIT");
    if (status == SV_OK)
        status = sv_form_make(sequence->node, opts.dtype, opts.axes, opts.shape, &tensor->form);
    if (status == SV_OK)
        status = read_keeping(sequence, &opts);
    if (status == SV_OK && opts.optimizer != NULL)
        status = sv_tensor_read_optimizer(tensor, opts.optimizer);
    if (status != SV_OK)
        return status;
    const struct sv_blocks *blocks = &tensor->form.blocks;
    sequence->spread = blocks->spread;
    sequence->dtype = opts.dtype;
    sequence->shard_bytes = sv_blocks_shard_elements(blocks) * sv_dtype_size(opts.dtype);
    char shape[SV_SHAPE_TEXT_BYTES], rule[SV_RULE_TEXT_BYTES];
    char head[sizeof(shape) + sizeof(rule) + 32];
    snprintf(head, sizeof(head), opts.optimizer != NULL ? "%s %s for %s" : "%s %s",
             sv_dtype_name(opts.dtype), sv_shape_format(&tensor->form.shape, shape),
             sv_rule_format(&sequence->rule, rule));
    tensor->definition = sv_sequence_define(sequence, head);
    return tensor->definition != NULL ? SV_OK : sv_fail_memory();
}

static bool add(struct sv_node *node, struct sv_tensor *tensor)
{
    struct sv_sequence *sequence = &tensor->sequence;
    HASH_ADD_KEYPTR(hh, node->tensors, sequence->name, strlen(sequence->name), tensor);
    if (tensor->hh.tbl == NULL)
        return false;
    DL_APPEND(node->tensor_handles, tensor);
    sequence->is_named = true;
    if (sequence->set != sequence) {
        sv_sequence_named_set(sequence)->handle_count++;
        sv_sequence_named_set(sequence)->tensor_count++;
    }
    return true;
}

/* The node's tensor of this name. If there is none, that becomes `added`, which may be NULL. */
static struct sv_tensor *look_up(struct sv_node *node, const char *name, struct sv_tensor *added)
{
    struct sv_tensor *known;
    sv_runtime_lock(node->member.runtime);
    sv_node_hear_news(node);
    HASH_FIND_STR(node->tensors, name, known);
    if (known != NULL &&
        sv_sequence_is_outdated(&known->sequence, added ? &added->sequence : NULL)) {
        sv_tensor_unname(known);
        known = NULL;
    }
    if (known == NULL && added != NULL && add(node, added))
        known = added;
    sv_runtime_unlock(node->member.runtime);
    return known;
}

/* With a grant, opts are the scheduler's own and need no claim. */
static int open_defined(struct sv_node *node, const char *name, const struct sv_tensor_opts *opts,
                        const struct sv_grant *grant, struct sv_tensor **tensor_p)
{
    struct sv_tensor *tensor = calloc(1, sizeof(*tensor)), *known = NULL;
    if (tensor == NULL)
        return sv_fail_memory();
    int status = sv_sequence_open(&tensor->sequence, node, name);
    if (status == SV_OK)
        status = define(tensor, opts);
    if (status != SV_OK) {
        sv_error_prefix(sv_error_last(), "cannot open the tensor \"%s\"", name);
    } else if (grant != NULL) {
        tensor->sequence.id = grant->id;
        tensor->sequence.first_server = grant->first_server;
    } else if ((known = look_up(node, name, NULL)) == NULL ||
               strcmp(known->definition, tensor->definition) != 0) {
        known = NULL;
        status = sv_spec_claim(&tensor->sequence, &tensor->form, tensor->definition);
    }
    tensor->form.first_server = tensor->sequence.first_server;
    if (status == SV_OK && known == NULL && node->member.incarnation > 0 &&
        look_up(node, name, NULL) == NULL)
        status = sv_tensors_recall(node, &tensor, 1);
    if (status == SV_OK && known == NULL && (known = look_up(node, name, tensor)) == NULL)
        status = sv_fail_memory();
    if (known != tensor)
        sv_tensor_free(tensor);
    if (status == SV_OK)
        *tensor_p = known;
    return status;
}

struct listing {
    struct sv_node *node;
    struct sv_tensor **tensors;
    size_t capacity, count;
    bool grows, is_by_name;
};

static int grow(struct listing *listing)
{
    size_t capacity = 2 * listing->capacity + 64;
    struct sv_tensor **tensors =
        reallocarray(listing->tensors, capacity, sizeof(struct sv_tensor *));
    if (tensors == NULL)
        return sv_fail_memory();
    listing->tensors = tensors;
    listing->capacity = capacity;
    return SV_OK;
}

/* set may be NULL. Its delete begins here before the scheduler hears of it. */
static bool is_deleted(struct sv_node *node, uint32_t id, const struct sv_set *set)
{
    sv_runtime_lock(node->member.runtime);
    sv_node_hear_news(node);
    bool deleted =
        sv_id_set_has(&node->member.deleted, id) || (set != NULL && set->sequence.is_refused);
    sv_runtime_unlock(node->member.runtime);
    return deleted;
}

static int open_listed(void *context, const char *name, const struct sv_grant *grant,
                       const void *data, size_t bytes)
{
    struct listing *listing = context;
    const struct sv_spec *spec = sv_spec_read(data, bytes);
    if (spec == NULL)
        return sv_fail_within("cannot open the tensor \"%s\"", name);
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = (enum sv_dtype)spec->dtype;
    opts.axes = (int)spec->shape.axes;
    opts.shape = spec->shape.size;
    opts.keep = spec->keep;
    opts.writer_count = spec->writer_count;
    opts.writers = spec->writer_count > 0 ? spec->writers : NULL;
    struct sv_optimizer optimizer = sv_rule_optimizer(&spec->rule);
    opts.optimizer = spec->rule.kind != 0 ? &optimizer : NULL;
    const char *set_name = (const char *)(spec->writers + spec->writer_count);
    int status = spec->set_name_bytes > 0
                     ? sv_set_find(listing->node, set_name, grant->set, &opts.set)
                     : SV_OK;
    struct sv_tensor *tensor;
    if (status == SV_OK)
        status = open_defined(listing->node, name, &opts, grant, &tensor);
    if (status != SV_OK && !listing->is_by_name && is_deleted(listing->node, grant->id, opts.set))
        return SV_OK; /* since the scheduler made the list */
    if (status == SV_OK && listing->grows && listing->count == listing->capacity)
        status = grow(listing);
    if (status == SV_OK && listing->count++ < listing->capacity)
        listing->tensors[listing->count - 1] = tensor;
    return status;
}

int sv_tensor_open(struct sv_node *node, const char *name, const struct sv_tensor_opts *opts,
                   struct sv_tensor **tensor_p)
{
    int status = sv_tensor_name_check(name);
    if (status != SV_OK)
        return status;
    if (opts != NULL)
        return open_defined(node, name, opts, NULL, tensor_p);
    struct sv_tensor *known = look_up(node, name, NULL);
    if (known != NULL) {
        *tensor_p = known;
        return SV_OK;
    }
    struct listing one = { .node = node, .tensors = tensor_p, .capacity = 1, .is_by_name = true };
    return sv_control_find(node->member.control, SV_CLAIM_TENSOR, name, open_listed, &one);
}

int sv_node_tensors(struct sv_node *node, struct sv_set *set, struct sv_tensor **tensors,
                    size_t capacity, size_t *count_p)
{
    struct listing listing = { .node = node, .tensors = tensors, .capacity = capacity };
    if (set != NULL && sv_sequence_check_live_unlocked(&set->sequence) != SV_OK)
        return sv_fail_within("cannot list the tensors of \"%s\"", set->sequence.name);
    int status = sv_control_list(node->member.control, set != NULL ? (uint32_t)set->sequence.id : 0,
                                 open_listed, &listing);
    if (status == SV_OK)
        *count_p = listing.count;
    return status;
}

int sv_tensors_list(struct sv_node *node, struct sv_tensor ***tensors_p, size_t *count_p)
{
    struct listing listing = { .node = node, .grows = true };
    int status = sv_control_list(node->member.control, 0, open_listed, &listing);
    *tensors_p = listing.tensors;
    *count_p = listing.count;
    return status;
}

const char *sv_tensor_name(const struct sv_tensor *tensor)
{
    return tensor->sequence.name;
}

int sv_tensor_describe(const struct sv_tensor *tensor, struct sv_tensor_opts *opts)
{
    const struct sv_sequence *sequence = &tensor->sequence;
    struct sv_tensor_opts full = {
        .size = sizeof(full),
        .dtype = tensor->form.dtype,
        .axes = (int)tensor->form.shape.axes,
        .shape = tensor->form.shape.size,
        .keep = (int)sequence->keep,
        .writer_count = sequence->writers != NULL ? sequence->writer_count : 0,
        .writers = sequence->writers,
        .set = sv_sequence_named_set(sequence),
        .optimizer = sequence->rule.kind != 0 ? &tensor->optimizer : NULL,
    };
    return sv_opts_write(opts, &full, "SV_TENSOR_OPTS_INIT");
}

uint64_t sv_tensor_bytes(const struct sv_tensor *tensor)
{
    return tensor->form.blocks.elements * sv_dtype_size(tensor->form.dtype);
}
