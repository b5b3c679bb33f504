/* Seeded optimizers, and their steps on one element, sharing no code with the kernels. */
#ifndef SV_TESTS_KERNELS_RULES_H
#define SV_TESTS_KERNELS_RULES_H

#include "src/kernels/reduce.h"

/* Fill in all but the operands. */
void rule_pick(struct sv_stepping *stepping, enum sv_optimizer_kind kind, uint64_t *state);

/* values has the weight and then the states. */
void rule_apply(const struct sv_stepping *stepping, float gradient, float *values);

#endif
