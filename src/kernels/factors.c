/* A step's scalars: in double and then rounded, as torch.optim has them from Python. */
#include "src/kernels/factors.h"

#include <math.h>

/* The last bit of pow differs between C libraries, and servers must agree. */
static double power(double base, uint64_t exponent)
{
    double result = 1;
    for (; exponent > 0; exponent >>= 1) {
        if (exponent & 1)
            result *= base;
        base *= base;
    }
    return result;
}

static struct sv_factors sgd_factors(const struct sv_rule *rule, uint64_t number)
{
    const struct sv_hyper *hyper = &rule->hyper;
    return (struct sv_factors){
        .formula = rule->states > 0 ? SV_FORMULA_MOMENTUM : SV_FORMULA_DESCENT,
        .adds_decay = hyper->weight_decay != 0,
        .decay = (float)hyper->weight_decay,
        .rate = (float)-hyper->lr,
        .old_share = (float)hyper->momentum,
        .new_share = (float)(1 - hyper->dampening),
        .first = number == 1,
        .nesterov = hyper->nesterov != 0,
    };
}

static struct sv_factors adam_factors(const struct sv_rule *rule, uint64_t number)
{
    const struct sv_hyper *hyper = &rule->hyper;
    const bool decoupled = rule->kind == SV_ADAMW;
    const float blend = (float)(1 - hyper->beta1);
    return (struct sv_factors){
        .formula = SV_FORMULA_ADAM,
        .adds_decay = !decoupled && hyper->weight_decay != 0,
        .decay = (float)hyper->weight_decay,
        .rate = (float)-(hyper->lr / (1 - power(hyper->beta1, number))),
        .old_share = (float)hyper->beta2,
        .new_share = (float)(1 - hyper->beta2),
        .shrink = decoupled ? (float)(1 - hyper->lr * hyper->weight_decay) : 1,
        .from_gradient = blend >= 0.5F,
        .blend = blend >= 0.5F ? -(1 - blend) : blend,
        .correction = (float)sqrt(1 - power(hyper->beta2, number)),
        .eps = (float)hyper->eps,
    };
}

struct sv_factors sv_factors_of(const struct sv_stepping *stepping)
{
    return stepping->rule.kind == SV_SGD ? sgd_factors(&stepping->rule, stepping->number)
                                         : adam_factors(&stepping->rule, stepping->number);
}
