/* Seeded random reductions, and a scalar reference that shares no code with the kernels. */
#ifndef SV_TESTS_KERNELS_CASES_H
#define SV_TESTS_KERNELS_CASES_H

#include "src/kernels/reduce.h"

#define CASE_MAX_OPERANDS 150

/* All operands lie in one arena with gaps between them, so comparing arenas also finds strays. */
struct reduce_case {
    struct sv_reduction reduction;
    struct sv_operand in[CASE_MAX_OPERANDS], out[CASE_MAX_OPERANDS];
    struct sv_stepping stepping;
    uint64_t seed, bytes;
    char *arena, *expected;
};

/* The seed picks the dtype and op in turn, and the rest at random, with about `elements` at most.
 */
void case_make(struct reduce_case *c, uint64_t seed, uint64_t elements);

/* The same with a step, by an optimizer of this kind. */
void case_make_step(struct reduce_case *c, enum sv_optimizer_kind kind, uint64_t seed,
                    uint64_t elements);

/* Every float16 or bfloat16 to float32; or, to narrow, float32 values around each of their ties. */
void case_make_conversion(struct reduce_case *c, enum sv_dtype half, bool narrow);

/* Point the operands that are in one copy of the arena at another. */
void case_move(struct reduce_case *c, const char *from, char *to);

/* Assert that the arena is as expected, and free it. */
void case_finish(struct reduce_case *c, const char *backend);

#endif
