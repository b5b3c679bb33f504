/* The reference for optimizers' steps: torch.optim's formulas on scalars. */
#include "tests/kernels/rules.h"

#include <math.h>

#include "tests/support/suite.h"

#define PICK(state, ...)                                                                           \
    ((const double[]){                                                                             \
        __VA_ARGS__ })[random_next(state) % (sizeof((double[]){ __VA_ARGS__ }) / sizeof(double))]

static void sgd(const struct sv_hyper *h, uint64_t number, float gradient, float *weight,
                float *buffer)
{
    if (h->weight_decay != 0)
        gradient += (float)h->weight_decay * *weight;
    if (h->momentum != 0) {
        if (number == 1)
            *buffer = gradient;
        else
            *buffer = *buffer * (float)h->momentum + (float)(1 - h->dampening) * gradient;
        gradient = h->nesterov != 0 ? gradient + (float)h->momentum * *buffer : *buffer;
    }
    *weight -= (float)h->lr * gradient;
}

static float lerp(float from, float to, float way)
{
    return way < 0.5F ? from + way * (to - from) : to - (to - from) * (1 - way);
}

static void adam(const struct sv_rule *rule, uint64_t number, float gradient, float *weight,
                 float *mean, float *square)
{
    const struct sv_hyper *h = &rule->hyper;
    if (h->weight_decay != 0 && rule->kind == SV_ADAMW)
        *weight *= (float)(1 - h->lr * h->weight_decay);
    else if (h->weight_decay != 0)
        gradient += (float)h->weight_decay * *weight;
    *mean = lerp(*mean, gradient, (float)(1 - h->beta1));
    *square = *square * (float)h->beta2 + (float)(1 - h->beta2) * gradient * gradient;
    double step_size = h->lr / (1 - pow(h->beta1, (double)number));
    float root = (float)sqrt(1 - pow(h->beta2, (double)number));
    *weight -= (float)step_size * *mean / (sqrtf(*square) / root + (float)h->eps);
}

/* Every argument shows in the result, and each state in a way of its own. */
static void custom(uint32_t states, uint64_t number, float gradient, float *values)
{
    for (uint32_t i = 1; i <= states; i++) {
        values[i] = values[i] * (float)i - gradient;
        values[0] += values[i];
    }
    values[0] -= gradient / (float)number;
}

static void run_custom(void *context, struct sv_step *step)
{
    const uint32_t states = ((const struct sv_rule *)context)->states;
    for (size_t at = 0; at < step->count; at++) {
        float values[1 + SV_MAX_STATES] = { step->weights[at] };
        for (uint32_t i = 0; i < states; i++)
            values[1 + i] = step->state[i][at];
        custom(states, step->number, step->gradient[at], values);
        step->weights[at] = values[0];
        for (uint32_t i = 0; i < states; i++)
            step->state[i][at] = values[1 + i];
    }
}

void rule_pick(struct sv_stepping *stepping, enum sv_optimizer_kind kind, uint64_t *state)
{
    struct sv_optimizer optimizer = SV_OPTIMIZER_INIT(kind, 0);
    optimizer.lr = PICK(state, 1e-3, 0.1, 0.7, 0, 1e-40);
    optimizer.weight_decay = PICK(state, 0, 0, 0.01, 0.3);
    optimizer.momentum = PICK(state, 0, 0.9, 0.3);
    optimizer.dampening = PICK(state, 0, 0, 0.1);
    optimizer.nesterov =
        optimizer.momentum != 0 && optimizer.dampening == 0 && PICK(state, 0, 1) != 0;
    optimizer.beta1 = PICK(state, 0.9, 0.9, 0.5, 0.3, 0);
    optimizer.beta2 = PICK(state, 0.999, 0.95, 0);
    optimizer.eps = PICK(state, 1e-8, 1e-3, 0);
    optimizer.update = "test";
    optimizer.states = (int)(random_next(state) % (SV_MAX_STATES + 1));
    *stepping = (struct sv_stepping){ .custom = run_custom, .context = &stepping->rule };
    stepping->number = (uint64_t)PICK(state, 1, 1, 2, 7, 1000, 0x1p32 + 1);
    stepping->bypass_cache = random_next(state) % 2;
    assert_ok(sv_rule_read(&optimizer, &stepping->rule));
}

void rule_apply(const struct sv_stepping *stepping, float gradient, float *values)
{
    const struct sv_rule *rule = &stepping->rule;
    if (rule->kind == SV_SGD)
        sgd(&rule->hyper, stepping->number, gradient, &values[0], &values[1]);
    else if (rule->kind == SV_CUSTOM)
        custom(rule->states, stepping->number, gradient, values);
    else
        adam(rule, stepping->number, gradient, &values[0], &values[1], &values[2]);
}
