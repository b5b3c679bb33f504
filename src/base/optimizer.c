/* Checking and describing optimizers. */
#include "src/base/optimizer.h"

#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/error.h"
#include "src/base/opts.h"
#include "src/base/text.h"
#include "src/base/util.h"

const char *sv_optimizer_kind_name(uint32_t kind)
{
    static const char *const names[] = { NULL, "sgd", "adam", "adamw", "custom" };
    return kind < SV_COUNT_OF(names) ? names[kind] : NULL;
}

static int check_numbers(const struct sv_rule *rule)
{
    const struct sv_hyper *hyper = &rule->hyper;
    const struct {
        const char *name;
        double value, below;
    } numbers[] = {
        { "lr", hyper->lr, FLT_MAX },
        { "weight_decay", hyper->weight_decay, FLT_MAX },
        { "momentum", hyper->momentum, FLT_MAX },
        { "dampening", hyper->dampening, FLT_MAX },
        { "beta1", hyper->beta1, 1 },
        { "beta2", hyper->beta2, 1 },
        { "eps", hyper->eps, FLT_MAX },
    };
    for (size_t i = 0; i < SV_COUNT_OF(numbers); i++)
        if (!(numbers[i].value >= 0 && numbers[i].value < numbers[i].below))
            return sv_fail(SV_EINVAL, "%s is %g; it must be at least 0 and %s", numbers[i].name,
                           numbers[i].value, numbers[i].below == 1 ? "below 1" : "finite");
    if (rule->kind == SV_SGD && hyper->nesterov != 0 &&
        (hyper->momentum == 0 || hyper->dampening != 0))
        return sv_fail(SV_EINVAL, "nesterov needs a momentum, and no dampening");
    return SV_OK;
}

static int read_custom(const struct sv_optimizer *optimizer, struct sv_rule *rule)
{
    const char *name = optimizer->update != NULL ? optimizer->update : "";
    size_t bytes = strnlen(name, sizeof(rule->update));
    if (bytes == 0 || bytes == sizeof(rule->update))
        return sv_fail(SV_EINVAL,
                       "a custom optimizer needs the name of its update, in 1 to %d bytes",
                       SV_MAX_UPDATE_NAME_BYTES);
    if (optimizer->states < 0 || optimizer->states > SV_MAX_STATES)
        return sv_fail(SV_EINVAL, "states is %d, not 0 to %d", optimizer->states, SV_MAX_STATES);
    memcpy(rule->update, name, bytes);
    rule->states = (uint32_t)optimizer->states;
    return SV_OK;
}

int sv_rule_read(const struct sv_optimizer *given, struct sv_rule *rule)
{
    const struct sv_optimizer unused = SV_SGD_INIT;
    struct sv_optimizer own = unused;
    SV_TRY(sv_opts_read(&own, given, "SV_SGD_INIT, SV_ADAM_INIT or the like"));
    if (sv_optimizer_kind_name(own.kind) == NULL)
        return sv_fail(SV_EINVAL, "%d is not a kind of optimizer", (int)own.kind);
    const struct sv_optimizer *sgd = own.kind == SV_SGD || own.kind == SV_CUSTOM ? &own : &unused;
    const struct sv_optimizer *adam = own.kind != SV_SGD ? &own : &unused;
    /* Adding 0 turns -0 into 0, so that equal rules have equal bytes. */
    struct sv_rule read = {
        .kind = own.kind,
        .states = own.kind == SV_SGD ? own.momentum != 0 : 2,
        .hyper = { own.lr + 0.0, own.weight_decay + 0.0, sgd->momentum + 0.0, sgd->dampening + 0.0,
                   adam->beta1 + 0.0, adam->beta2 + 0.0, adam->eps + 0.0, sgd->nesterov != 0 },
    };
    if (own.kind == SV_CUSTOM)
        SV_TRY(read_custom(&own, &read));
    SV_TRY(check_numbers(&read));
    *rule = read;
    return SV_OK;
}

struct sv_optimizer sv_rule_optimizer(const struct sv_rule *rule)
{
    const struct sv_hyper *hyper = &rule->hyper;
    return (struct sv_optimizer){
        .size = sizeof(struct sv_optimizer),
        .kind = (enum sv_optimizer_kind)rule->kind,
        .nesterov = hyper->nesterov != 0,
        .lr = hyper->lr,
        .weight_decay = hyper->weight_decay,
        .momentum = hyper->momentum,
        .dampening = hyper->dampening,
        .beta1 = hyper->beta1,
        .beta2 = hyper->beta2,
        .eps = hyper->eps,
        .update = rule->kind == SV_CUSTOM ? rule->update : NULL,
        .states = (int)rule->states,
    };
}

bool sv_rules_alike(const struct sv_rule *a, const struct sv_rule *b)
{
    return memcmp(a, b, offsetof(struct sv_rule, hyper)) == 0;
}

bool sv_hypers_equal(const struct sv_hyper *a, const struct sv_hyper *b)
{
    return a->lr == b->lr && a->weight_decay == b->weight_decay && a->momentum == b->momentum &&
           a->dampening == b->dampening && a->beta1 == b->beta1 && a->beta2 == b->beta2 &&
           a->eps == b->eps && a->nesterov == b->nesterov;
}

bool sv_rule_valid(const struct sv_rule *rule)
{
    struct sv_rule again = { 0 };
    struct sv_optimizer optimizer = sv_rule_optimizer(rule);
    return (rule->kind == 0 || sv_rule_read(&optimizer, &again) == SV_OK) &&
           sv_rules_alike(rule, &again);
}

/* With the fewest digits that tell it from every other number. */
static void append_number(char *text, const char *before, double value)
{
    char digits[32];
    for (int precision = DBL_DIG; precision <= DBL_DECIMAL_DIG; precision++) {
        snprintf(digits, sizeof(digits), "%.*g", precision, value);
        if (strtod(digits, NULL) == value)
            break;
    }
    sv_text_append(text, SV_RULE_TEXT_BYTES, "%s%s", before, digits);
}

const char *sv_rule_format(const struct sv_rule *rule, char text[SV_RULE_TEXT_BYTES])
{
    const struct sv_hyper *hyper = &rule->hyper;
    if (rule->kind == SV_CUSTOM)
        snprintf(text, SV_RULE_TEXT_BYTES, "\"%s\"(states %u, ", rule->update, rule->states);
    else if (rule->kind != 0)
        snprintf(text, SV_RULE_TEXT_BYTES, "%s(", sv_optimizer_kind_name(rule->kind));
    else
        return "no optimizer";
    append_number(text, "lr ", hyper->lr);
    append_number(text, ", weight_decay ", hyper->weight_decay);
    if (rule->kind == SV_SGD || rule->kind == SV_CUSTOM) {
        append_number(text, ", momentum ", hyper->momentum);
        append_number(text, hyper->nesterov != 0 ? ", nesterov, dampening " : ", dampening ",
                      hyper->dampening);
    }
    if (rule->kind != SV_SGD) {
        append_number(text, ", betas ", hyper->beta1);
        append_number(text, " ", hyper->beta2);
        append_number(text, ", eps ", hyper->eps);
    }
    sv_text_append(text, SV_RULE_TEXT_BYTES, ")");
    return text;
}

const char *sv_part_name(const struct sv_rule *rule, enum sv_dtype dtype, int part)
{
    static const char *const adam[] = { "exp_avg", "exp_avg_sq" };
    static const char *const custom[SV_MAX_STATES] = { "state0", "state1", "state2", "state3" };
    uint32_t state = (uint32_t)(part - SV_PART_STATE);
    if (part == SV_PART_WEIGHTS)
        return "weights";
    if (part == SV_PART_MASTER)
        return rule->kind != 0 && dtype != SV_FLOAT32 ? "master" : NULL;
    if (state >= rule->states)
        return NULL;
    if (rule->kind == SV_CUSTOM)
        return custom[state];
    return rule->kind == SV_SGD ? "momentum_buffer" : adam[state];
}
