/* The scalars of an optimizer's step, worked out once on the host for every backend. */
#ifndef SV_KERNELS_FACTORS_H
#define SV_KERNELS_FACTORS_H

#include "src/kernels/reduce.h"

SV_BEGIN_DECLS

/* Each keeps as many states as its number. */
enum sv_formula {
    SV_FORMULA_DESCENT,
    SV_FORMULA_MOMENTUM,
    SV_FORMULA_ADAM, /* and AdamW */
};

#define SV_FORMULA_MAX_STATES 2

struct sv_factors {
    enum sv_formula formula;
    bool adds_decay;            /* adding 0 times a weight would turn an infinite one into a NaN */
    float decay;                /* of the weights, into the gradient */
    float rate;                 /* negative; Adam's has its first bias correction */
    float old_share, new_share; /* in the momentum buffer, or in exp_avg_sq */

    bool first, nesterov;

    float shrink;       /* AdamW's decay of the weights; otherwise 1 */
    bool from_gradient; /* exp_avg is interpolated from the nearer end, as torch.lerp does */
    float blend;        /* the way from that end */
    float correction;   /* the root of the second bias correction */
    float eps;
};

/* Not for SV_CUSTOM. Needs the default floating-point mode. */
struct sv_factors sv_factors_of(const struct sv_stepping *stepping);

SV_END_DECLS

#endif
