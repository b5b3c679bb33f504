/* A group's operation with seeded contents, and the bytes that it must leave behind. */
#ifndef SV_TESTS_COLLECTIVE_EXERCISE_H
#define SV_TESTS_COLLECTIVE_EXERCISE_H

#include "tests/support/job.h"

struct team {
    int size, ranks[JOB_MAX_MEMBERS];
    struct sv_group *group; /* NULL on a worker that is no member */
};

/* ranks has a digit for each member, in order. */
struct team team_open(struct worker *worker, const char *ranks);

/* Terms of arithmetic are small integers, so that their order does not matter. Buffers are on the
 * GPU if the worker has one. */
struct exercise {
    /* The same on every member: */
    uint64_t seed;
    enum sv_collective_kind kind;
    enum sv_dtype dtype;
    enum sv_op op;
    int peer;
    uint64_t count; /* for SV_ALL_TO_ALL_V, the most that a part has */
    uint64_t turn;  /* varies the contents, and nothing else */
    /* Each member's own: */
    bool in_place, shared;
    struct sv_collective collective;
    uint64_t in_counts[JOB_MAX_MEMBERS], out_counts[JOB_MAX_MEMBERS];
    char *arena, *expected; /* both buffers, between guards */
    uint64_t arena_bytes, in_at, out_at, out_bytes;
    struct sv_task *task;
    bool was_refused; /* it had failed when its post returned, and so need not be on the stream */
};

/* Choose everything but the kind and the count from the seed. */
struct exercise exercise_draw(const struct team *team, enum sv_collective_kind kind, uint64_t count,
                              uint64_t seed);

/* Fill in collective, with its input written and its output poisoned. */
void exercise_open(struct worker *worker, const struct team *team, struct exercise *exercise);

/* Write the input of another turn, and poison the output again. */
void exercise_refill(struct worker *worker, const struct team *team, struct exercise *exercise,
                     uint64_t turn);

/* Open and post. */
void exercise_start(struct worker *worker, const struct team *team, struct exercise *exercise);

/* Assert that every byte of the arena is as expected, after the work on the worker's stream. */
void exercise_check(struct worker *worker, const struct exercise *exercise);

/* The same for a float32 call that has failed: the output is NaN unless it was refused, and the
 * rest as it was. */
void exercise_check_failed(struct worker *worker, const struct exercise *exercise);

/* Assert that the task succeeds; then check and close. */
void exercise_finish(struct worker *worker, struct exercise *exercise);

/* Start and finish. */
void exercise_run(struct worker *worker, const struct team *team, struct exercise exercise);

/* Run each bitwise op on each dtype that has it, in the kinds that reduce, up to `most` elements.
 */
void exercise_run_bitwise(struct worker *worker, const struct team *team, uint64_t most);

void exercise_close(struct worker *worker, struct exercise *exercise);

#endif
