/* An optimizer's step on pairs of accumulators: a part of cpu_template.h. */
#ifndef SV_KERNELS_CPU_STEPPING_H
#define SV_KERNELS_CPU_STEPPING_H

#include "src/kernels/cpu_pairs.h"

typedef vec_f32 floats;
#include "src/kernels/formulas.h"

INLINE vec step_vector(enum sv_formula formula, const struct sv_factors *factors, vec gradient,
                       vec weights, vec *first_state, vec *second_state)
{
    floats state[] = { (floats)*first_state, (floats)*second_state };
    weights = (vec)apply_formula(formula, factors, (floats)gradient, (floats)weights, &state[0],
                                 &state[1]);
    *first_state = (vec)state[0];
    *second_state = (vec)state[1];
    return weights;
}

/* Turns a pair of gradients into the new weights. from has the old ones, and then the states. */
INLINE void step_pair(enum sv_formula formula, size_t part, const struct sv_cpu_job *job,
                      char *const *from, size_t offset, struct pair *value, struct pair *states)
{
    const enum sv_format format = SV_FORMAT_FLOAT32;
    struct pair held[1 + SV_FORMULA_MAX_STATES] = { 0 };
    EACH(i, 1U + formula)
        load_pairs(format, SV_FLOAT32, 1, part, false, from[i] + offset, &held[i]);
    held[0].first = step_vector(formula, &job->factors, value->first, held[0].first, &held[1].first,
                                &held[2].first);
    held[0].second = step_vector(formula, &job->factors, value->second, held[0].second,
                                 &held[1].second, &held[2].second);
    /* A state that is a NaN makes its weight one. */
    if (__builtin_expect(any_nan(held[0].first, held[0].second) != 0, false))
        quiet_pairs(format, 1U + formula, held);
    EACH(i, formula)
        states[i * BATCH_PAIRS] = held[1 + i];
    *value = held[0];
}

/* Each array gets a whole batch at once, so that stores around the cache fill their lines. */
INLINE void step_pairs_by(enum sv_formula formula, size_t pairs, size_t part,
                          const struct sv_cpu_job *job, uint64_t row, uint64_t at,
                          struct pair *values)
{
    const enum sv_format format = SV_FORMAT_FLOAT32;
    const struct sv_stepping *stepping = job->reduction.stepping;
    char *from[1 + SV_FORMULA_MAX_STATES];
    struct pair states[SV_FORMULA_MAX_STATES * BATCH_PAIRS];
    EACH(i, 1U + formula) {
        from[i] =
            address_of(format, i == 0 ? &stepping->weights : &stepping->state[i - 1], row, at);
        if (pairs > 1 && job->prefetch)
            prefetch_ahead(from[i], pairs * sizeof(struct pair));
    }
    EACH(i, pairs)
        step_pair(formula, part, job, from, i * sizeof(struct pair), &values[i], &states[i]);
    EACH(i, formula)
        store_pairs(format, SV_FLOAT32, pairs, part, job->streams_state,
                    address_of(format, &stepping->new_state[i], row, at), &states[i * BATCH_PAIRS]);
    if (job->keeps_master)
        store_pairs(format, SV_FLOAT32, pairs, part, job->streams_state,
                    address_of(format, &stepping->new_weights, row, at), values);
}

/* One kernel serves every op and formula: it branches on them once in a batch. */
INLINE void step_batch(size_t pairs, size_t part, const struct sv_cpu_job *job, uint64_t row,
                       uint64_t at)
{
    const enum sv_combine combine = sv_combine_of(job->reduction.op);
    struct pair values[BATCH_PAIRS];
    if (combine == SV_COMBINE_ADD)
        combine_inputs(SV_FORMAT_MIXED, SV_COMBINE_ADD, pairs, part, job, row, at, values);
    else
        combine_inputs(SV_FORMAT_MIXED, combine, pairs, part, job, row, at, values);
    if (job->factors.formula == SV_FORMULA_ADAM)
        step_pairs_by(SV_FORMULA_ADAM, pairs, part, job, row, at, values);
    else if (job->factors.formula == SV_FORMULA_MOMENTUM)
        step_pairs_by(SV_FORMULA_MOMENTUM, pairs, part, job, row, at, values);
    else
        step_pairs_by(SV_FORMULA_DESCENT, pairs, part, job, row, at, values);
    if (job->narrow_outputs) {
        WITH_CONSTANT(SV_FORMAT_MIXED, job->reduction.dtype, dtype,
                      EACH(i, pairs) values[i] = encode_pair(SV_FORMAT_MIXED, dtype, values[i]));
        store_outputs(SV_FORMAT_FLOAT16, pairs, part, job, row, at, values); /* any 16 bits */
    } else {
        write_outputs(SV_FORMAT_MIXED, pairs, part, job, row, at, values);
    }
}

#endif
