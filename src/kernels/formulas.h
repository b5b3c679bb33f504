/* The optimizers' formulas, written once for the CPU's vectors and the GPU's threads.
 *
 * They are torch.optim's, operation by operation, each rounded to float32. The file that includes
 * this one has the type `floats`, `floats square_root(floats)`, and INLINE to begin a function. */
#ifndef SV_KERNELS_FORMULAS_H
#define SV_KERNELS_FORMULAS_H

#include "src/kernels/factors.h"

INLINE floats momentum_direction(const struct sv_factors *f, floats gradient, floats *buffer)
{
    *buffer = f->first ? gradient : *buffer * f->old_share + f->new_share * gradient;
    return f->nesterov ? gradient + f->old_share * *buffer : *buffer;
}

INLINE floats adam_change(const struct sv_factors *f, floats gradient, floats *mean, floats *square)
{
    *mean = (f->from_gradient ? gradient : *mean) + f->blend * (gradient - *mean);
    *square = *square * f->old_share + f->new_share * gradient * gradient;
    return f->rate * *mean / (square_root(*square) / f->correction + f->eps);
}

/* Returns the new weights, and updates the formula's states. NaNs are left as they come. */
INLINE floats apply_formula(enum sv_formula formula, const struct sv_factors *f, floats gradient,
                            floats weights, floats *first_state, floats *second_state)
{
    if (f->adds_decay)
        gradient += f->decay * weights;
    if (formula == SV_FORMULA_ADAM)
        return weights * f->shrink + adam_change(f, gradient, first_state, second_state);
    if (formula == SV_FORMULA_MOMENTUM)
        gradient = momentum_direction(f, gradient, first_state);
    return weights + f->rate * gradient;
}

#endif
