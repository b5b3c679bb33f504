/* A tensor's optimizer, as the worker sees it: its numbers, its steps and handles on its state. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/store/client/internal.h"
#include "src/base/dtype.h"
#include "src/base/opts.h"
#include "src/base/text.h"

int sv_tensor_read_optimizer(struct sv_tensor *tensor, const struct sv_optimizer *optimizer)
{
    struct sv_sequence *sequence = &tensor->sequence;
    if (sv_dtype_accumulator(tensor->sharding.dtype) != SV_FLOAT32)
        return sv_fail(SV_EINVAL, "an optimizer steps float32, float16 or bfloat16, not %s",
                       sv_dtype_name(tensor->sharding.dtype));
    if (sequence->keep == 0)
        return sv_fail(SV_EINVAL, "with keep 0 no weights are stored for its optimizer to step");
    int status = sv_rule_read(optimizer, &sequence->rule);
    tensor->optimizer = sv_rule_optimizer(&sequence->rule);
    tensor->hyper = tensor->hyper_to_save = sequence->rule.hyper;
    return status;
}

static int check_has_one(const struct sv_tensor *tensor)
{
    if (sv_sequence_check_live_unlocked(&tensor->sequence) != SV_OK)
        return sv_fail_within("cannot use the optimizer of \"%s\"", tensor->sequence.name);
    if (tensor->sequence.rule.kind != 0)
        return SV_OK;
    return sv_fail(SV_EINVAL, "\"%s\" has no optimizer", tensor->sequence.name);
}

int sv_tensor_optimizer(const struct sv_tensor *tensor, struct sv_optimizer *optimizer)
{
    SV_TRY(check_has_one(tensor));
    struct sv_rule rule = tensor->sequence.rule;
    sv_runtime_lock(sv_sequence_runtime(&tensor->sequence));
    rule.hyper = tensor->hyper;
    sv_runtime_unlock_briefly(sv_sequence_runtime(&tensor->sequence));
    struct sv_optimizer full = sv_rule_optimizer(&rule);
    full.update = tensor->optimizer.update;
    return sv_opts_write(optimizer, &full, "SV_SGD_INIT");
}

int sv_tensor_tune(struct sv_tensor *tensor, const struct sv_optimizer *optimizer)
{
    const struct sv_sequence *sequence = &tensor->sequence;
    SV_TRY(check_has_one(tensor));
    struct sv_rule rule;
    char texts[2][SV_RULE_TEXT_BYTES];
    int status = sv_rule_read(optimizer, &rule);
    if (status == SV_OK && !sv_rules_alike(&rule, &sequence->rule))
        status =
            sv_fail(SV_EINVAL, "it was opened for %s, and %s is of another kind or has other state",
                    sv_rule_format(&sequence->rule, texts[0]), sv_rule_format(&rule, texts[1]));
    if (status != SV_OK)
        return sv_fail_within("cannot tune \"%s\"", sequence->name);
    sv_runtime_lock(sv_sequence_runtime(&tensor->sequence));
    tensor->hyper = rule.hyper;
    sv_runtime_unlock_briefly(sv_sequence_runtime(&tensor->sequence));
    return SV_OK;
}

int sv_tensor_steps(const struct sv_tensor *tensor, uint64_t *steps_p)
{
    SV_TRY(check_has_one(tensor));
    if (sv_sequence_check_writer(&tensor->sequence) != SV_OK)
        return sv_fail_within("cannot count the steps of \"%s\"", tensor->sequence.name);
    sv_runtime_lock(sv_sequence_runtime(&tensor->sequence));
    *steps_p = tensor->steps;
    sv_runtime_unlock_briefly(sv_sequence_runtime(&tensor->sequence));
    return SV_OK;
}

int sv_tensor_set_steps(struct sv_tensor *tensor, uint64_t steps)
{
    const struct sv_sequence *sequence = &tensor->sequence;
    SV_TRY(check_has_one(tensor));
    int status = sv_sequence_check_writer(sequence);
    if (status == SV_OK && steps > INT64_MAX / 2)
        status = sv_fail(SV_EINVAL, "the number is above 2 to the power of 62");
    sv_runtime_lock(sv_sequence_runtime(&tensor->sequence));
    if (status == SV_OK &&
        (sv_queues_paused(sequence->store->tasks) != SV_PAUSE_NONE || sequence->set->pushes > 0))
        status = sv_fail(SV_EINVAL, "a push, save or load is under way; wait for it first");
    if (status == SV_OK)
        tensor->steps = steps;
    sv_runtime_unlock_briefly(sv_sequence_runtime(&tensor->sequence));
    return status == SV_OK ? SV_OK
                           : sv_fail_within("cannot set the steps of \"%s\"", sequence->name);
}

/* The part of this name, which is opened if need be. */
static int find_part(struct sv_tensor *tensor, const char *name, struct sv_tensor **state_p)
{
    const struct sv_sequence *sequence = &tensor->sequence;
    SV_TRY(sv_sequence_check_writer(sequence));
    char known[64] = "";
    for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++) {
        const char *own = sv_part_name(&sequence->rule, sequence->dtype, part);
        if (own != NULL && name != NULL && strcmp(own, name) == 0) {
            SV_TRY(sv_tensor_open_part(tensor, part));
            *state_p = tensor->states[part];
            return SV_OK;
        }
        if (own != NULL)
            sv_text_append(known, sizeof(known), "%s%s", known[0] != '\0' ? ", " : "", own);
    }
    return sv_fail(SV_EINVAL, "it has no \"%.64s\", but %s", name != NULL ? name : "",
                   known[0] != '\0' ? known : "none at all");
}

/* It is cut and placed as its tensor is, whatever that one's dtype. */
static int define_state(struct sv_tensor *state, struct sv_tensor *tensor, int part)
{
    struct sv_sequence *sequence = &state->sequence, *owner = &tensor->sequence;
    char name[SV_MAX_NAME_BYTES + 32];
    snprintf(name, sizeof(name), "%s:%s", owner->name,
             sv_part_name(&owner->rule, owner->dtype, part));
    SV_TRY(sv_sequence_open(sequence, owner->store, name));
    state->sharding = tensor->sharding;
    state->sharding.dtype = SV_FLOAT32;
    sequence->id = owner->id | (uint64_t)part << 32;
    sequence->owner = owner;
    sv_scope_nest(&sequence->scope, &owner->scope);
    sequence->part = part;
    sequence->first_server = owner->first_server;
    sequence->spread = state->sharding.blocks.spread;
    sequence->shard_bytes = sv_blocks_shard_elements(&state->sharding.blocks) * sizeof(float);
    return sv_sequence_share_writers(sequence, owner);
}

int sv_tensor_open_part(struct sv_tensor *tensor, int part)
{
    if (tensor->states[part] != NULL)
        return SV_OK;
    struct sv_tensor *state = calloc(1, sizeof(*state));
    int status = state != NULL ? define_state(state, tensor, part) : sv_fail_memory();
    if (status == SV_OK)
        tensor->states[part] = state;
    else
        sv_tensor_free(state);
    return status;
}

int sv_tensor_state(struct sv_tensor *tensor, const char *name, struct sv_tensor **state_p)
{
    SV_TRY(check_has_one(tensor));
    const struct sv_sequence *sequence = &tensor->sequence;
    sv_runtime_lock(sv_sequence_runtime(sequence));
    int status = find_part(tensor, name, state_p);
    sv_runtime_unlock_briefly(sv_sequence_runtime(sequence));
    return status == SV_OK ? SV_OK
                           : sv_fail_within("cannot open the state of \"%s\"", sequence->name);
}
