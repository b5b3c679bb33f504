/* An optimizer as the library holds and sends it, and the parts that it gives a tensor. */
#ifndef SV_BASE_OPTIMIZER_H
#define SV_BASE_OPTIMIZER_H

#include <shardvan/optimizer.h>
#include <stdbool.h>

SV_BEGIN_DECLS

/* The numbers that may change between steps. Those that a kind does not use have their defaults. */
struct sv_hyper {
    double lr, weight_decay, momentum, dampening, beta1, beta2, eps;
    double nesterov; /* 0 or 1 */
};

/* It has no padding, and compares as bytes. Zeroed, it is no optimizer. */
struct sv_rule {
    uint32_t kind, states;
    char update[SV_MAX_UPDATE_NAME_BYTES + 1];
    struct sv_hyper hyper;
};

/* What is stored for a tensor. All but the weights are float32. */
enum {
    SV_PART_WEIGHTS,
    SV_PART_MASTER, /* of a 16-bit tensor that has an optimizer */
    SV_PART_STATE,  /* the first of the rule's states */
    SV_PART_COUNT = SV_PART_STATE + SV_MAX_STATES,
};

#define SV_RULE_TEXT_BYTES 320

/* Check the caller's optimizer. An error names the number that is wrong. */
int sv_rule_read(const struct sv_optimizer *optimizer, struct sv_rule *rule);

/* The reverse. The name of the update points into the rule. */
struct sv_optimizer sv_rule_optimizer(const struct sv_rule *rule);

/* Whether sv_rule_read could have made it, or it is zeroed. */
bool sv_rule_valid(const struct sv_rule *rule);

/* Whether they are the same apart from their hyperparameters. */
bool sv_rules_alike(const struct sv_rule *a, const struct sv_rule *b);

bool sv_hypers_equal(const struct sv_hyper *a, const struct sv_hyper *b);

/* Such as "adam(lr 0.001, weight_decay 0, betas 0.9 0.999, eps 1e-08)". Returns text. */
const char *sv_rule_format(const struct sv_rule *rule, char text[SV_RULE_TEXT_BYTES]);

/* "sgd", "adam", "adamw" or "custom"; NULL for any other. */
const char *sv_optimizer_kind_name(uint32_t kind);

/* "weights", "master", "exp_avg" and so on; NULL if a tensor of this kind has no such part. */
const char *sv_part_name(const struct sv_rule *rule, enum sv_dtype dtype, int part);

static inline enum sv_dtype sv_part_dtype(enum sv_dtype dtype, int part)
{
    return part == SV_PART_WEIGHTS ? dtype : SV_FLOAT32;
}

SV_END_DECLS

#endif
