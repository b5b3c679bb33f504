/* A model of the collectives, which shares no code with the library. */
#include "tests/collective/exercise.h"

#include <math.h>
#include <stdlib.h>

enum {
    GUARD_BYTES = 64,
    POISON = 0xa5,
    PERIOD = 65521, /* elements after which contents repeat; a prime, so no cut is a multiple */
};

struct team team_open(struct worker *worker, const char *ranks)
{
    struct team team = { .size = (int)strlen(ranks) };
    for (int i = 0; i < team.size; i++)
        team.ranks[i] = ranks[i] - '0';
    const char *me = strchr(ranks, '0' + worker->rank);
    if (me != NULL) {
        assert_ok(sv_group_open(worker->node, team.ranks, team.size, &team.group));
        ck_assert_int_eq(sv_group_size(team.group), team.size);
        ck_assert_int_eq(sv_group_index(team.group), me - ranks);
    }
    return team;
}

static bool reduces(enum sv_collective_kind kind)
{
    return kind == SV_ALL_REDUCE || kind == SV_REDUCE_SCATTER || kind == SV_REDUCE;
}

static bool is_bitwise(enum sv_op op)
{
    return op >= SV_OP_BAND;
}

struct exercise exercise_draw(const struct team *team, enum sv_collective_kind kind, uint64_t count,
                              uint64_t seed)
{
    static const enum sv_dtype terms[] = { SV_FLOAT32, SV_BFLOAT16, SV_FLOAT64, SV_INT32,
                                           SV_INT64 };
    static const enum sv_dtype others[] = { SV_FLOAT32, SV_FLOAT16, SV_UINT8, SV_COMPLEX64 };
    struct exercise exercise = { .seed = seed, .kind = kind, .count = count };
    uint64_t type = random_next(&seed);
    exercise.dtype =
        reduces(kind) ? terms[type % SV_COUNT_OF(terms)] : others[type % SV_COUNT_OF(others)];
    exercise.op = reduces(kind) ? random_next(&seed) % SV_OP_COPY : SV_OP_SUM;
    exercise.peer = (int)(random_next(&seed) % (uint64_t)team->size);
    uint64_t own = random_next(&seed) >> 2 * sv_group_index(team->group);
    exercise.in_place = own & 1;
    exercise.shared = own & 2;
    return exercise;
}

static uint64_t mix(uint64_t seed, int member, uint64_t index)
{
    uint64_t state = (seed << 40) + ((uint64_t)member << 36) + index;
    return random_next(&state);
}

static uint64_t content(const struct exercise *exercise, int member, uint64_t index)
{
    return mix(exercise->seed + 7919 * exercise->turn, member, index % PERIOD);
}

/* Up to a period's elements are at start; repeat them. Returns where count elements end. */
static char *repeat(char *start, uint64_t count, size_t size)
{
    for (uint64_t done = PERIOD; done < count; done += PERIOD)
        memcpy(start + done * size, start, sv_min(count - done, PERIOD) * size);
    return start + count * size;
}

/* What one member sends to another in either all-to-all. */
static uint64_t part_count(const struct exercise *exercise, int from, int to)
{
    uint64_t bits = mix(exercise->seed, from, (uint64_t)to);
    if (exercise->kind == SV_ALL_TO_ALL)
        return exercise->count;
    return bits % 3 == 0 ? 0 : bits / 3 % (exercise->count + 1);
}

static uint64_t parts_before(const struct exercise *exercise, int from, int to)
{
    uint64_t count = 0;
    while (to-- > 0)
        count += part_count(exercise, from, to);
    return count;
}

struct counts {
    uint64_t in, out;
};

static struct counts counts_of(const struct exercise *exercise, int size, int me)
{
    uint64_t one = exercise->count, all = one * (uint64_t)size, root = me == exercise->peer;
    const struct counts counts[] = {
        [SV_ALL_REDUCE] = { one, one },
        [SV_REDUCE_SCATTER] = { all, one },
        [SV_ALL_GATHER] = { one, all },
        [SV_ALL_TO_ALL] = { all, all },
        [SV_BROADCAST] = { root * one, one },
        [SV_REDUCE] = { one, root * one },
        [SV_SCATTER] = { root * all, one },
        [SV_GATHER] = { one, root * all },
        [SV_SEND] = { one, 0 },
        [SV_RECEIVE] = { 0, one },
        [SV_BARRIER] = { 0, 0 },
    };
    struct counts sum = counts[exercise->kind];
    for (int other = 0; exercise->kind == SV_ALL_TO_ALL_V && other < size; other++) {
        sum.in += part_count(exercise, me, other);
        sum.out += part_count(exercise, other, me);
    }
    return sum;
}

static double term(const struct exercise *exercise, int member, uint64_t index)
{
    return (int)(content(exercise, member, index) % 7) - 3;
}

static void put_number(enum sv_dtype dtype, char *to, double value)
{
    union {
        double float64;
        float float32;
        int64_t int64;
        int32_t int32;
        uint32_t bits;
        uint16_t bfloat16;
    } as = { .float64 = value };
    if (dtype == SV_INT64)
        as.int64 = (int64_t)value;
    else if (dtype == SV_INT32)
        as.int32 = (int32_t)value;
    else if (dtype != SV_FLOAT64)
        as.float32 = (float)value;
    if (dtype == SV_BFLOAT16)
        as.bfloat16 = (uint16_t)((as.bits + 0x7fff + (as.bits >> 16 & 1)) >> 16);
    memcpy(to, &as, sv_dtype_size(dtype));
}

/* Write some of a member's input. Returns where that ends. */
static char *put_input(const struct exercise *exercise, int member, uint64_t first, uint64_t count,
                       char *to)
{
    size_t size = sv_dtype_size(exercise->dtype);
    char *start = to;
    for (uint64_t i = first; i < first + sv_min(count, PERIOD); i++, to += size) {
        if (reduces(exercise->kind) && !is_bitwise(exercise->op))
            put_number(exercise->dtype, to, term(exercise, member, i));
        else
            memcpy(to, &(uint64_t){ content(exercise, member, i) }, size);
    }
    return repeat(start, count, size);
}

static double reduced(const struct exercise *exercise, int size, uint64_t index)
{
    double result = term(exercise, 0, index);
    for (int member = 1; member < size; member++) {
        double next = term(exercise, member, index);
        result = exercise->op == SV_OP_PROD  ? result * next
                 : exercise->op == SV_OP_MAX ? fmax(result, next)
                 : exercise->op == SV_OP_MIN ? fmin(result, next)
                                             : result + next;
    }
    return exercise->op == SV_OP_AVG ? result / size : result;
}

static uint64_t reduced_bits(const struct exercise *exercise, int size, uint64_t index)
{
    uint64_t result = content(exercise, 0, index);
    for (int member = 1; member < size; member++) {
        uint64_t next = content(exercise, member, index);
        result = exercise->op == SV_OP_BAND  ? result & next
                 : exercise->op == SV_OP_BOR ? result | next
                                             : result ^ next;
    }
    return result;
}

static void put_output(const struct exercise *exercise, int size, int me, char *to)
{
    enum sv_collective_kind kind = exercise->kind;
    uint64_t count = counts_of(exercise, size, me).out;
    uint64_t first = kind == SV_REDUCE_SCATTER || kind == SV_SCATTER ? (uint64_t)me * count : 0;
    if (reduces(kind)) {
        size_t bytes = sv_dtype_size(exercise->dtype);
        char *start = to;
        for (uint64_t i = first; i < first + sv_min(count, PERIOD); i++, to += bytes) {
            if (is_bitwise(exercise->op))
                memcpy(to, &(uint64_t){ reduced_bits(exercise, size, i) }, bytes);
            else
                put_number(exercise->dtype, to, reduced(exercise, size, i));
        }
        repeat(start, count, bytes);
    } else if (kind == SV_ALL_GATHER || kind == SV_GATHER) {
        for (int from = 0; from < size; from++)
            to = put_input(exercise, from, 0, count / (uint64_t)size, to);
    } else if (kind == SV_ALL_TO_ALL || kind == SV_ALL_TO_ALL_V) {
        for (int from = 0; from < size; from++)
            to = put_input(exercise, from, parts_before(exercise, from, me),
                           part_count(exercise, from, me), to);
    } else {
        put_input(exercise, exercise->peer, first, count, to);
    }
}

static void allocate(struct worker *worker, struct exercise *exercise)
{
    void *arena = NULL;
    exercise->shared |= worker->is_thread; /* a free would wait for the other workers' streams */
    if (exercise->shared)
        assert_ok(sv_alloc(worker->node, worker->gpu != NULL ? SV_MEMORY_GPU : SV_MEMORY_HOST,
                           exercise->arena_bytes, &arena));
    else if (worker->gpu != NULL)
        assert_ok(worker->gpu->ops->alloc(worker->gpu, exercise->arena_bytes, &arena));
    else
        arena = malloc(exercise->arena_bytes);
    exercise->arena = arena;
    exercise->expected = malloc(exercise->arena_bytes);
    ck_assert(exercise->arena != NULL && exercise->expected != NULL);
}

void exercise_refill(struct worker *worker, const struct team *team, struct exercise *exercise,
                     uint64_t turn)
{
    int me = sv_group_index(team->group);
    exercise->turn = turn;
    memset(exercise->expected, POISON, exercise->arena_bytes);
    put_input(exercise, me, 0, counts_of(exercise, team->size, me).in,
              exercise->expected + exercise->in_at);
    job_copy(worker, worker->gpu != NULL, exercise->arena, exercise->expected,
             exercise->arena_bytes);
    put_output(exercise, team->size, me, exercise->expected + exercise->out_at);
}

void exercise_open(struct worker *worker, const struct team *team, struct exercise *exercise)
{
    enum sv_collective_kind kind = exercise->kind;
    int me = sv_group_index(team->group);
    struct counts counts = counts_of(exercise, team->size, me);
    uint64_t size = sv_dtype_size(exercise->dtype);
    uint64_t in_at = GUARD_BYTES, out_at = in_at + counts.in * size + GUARD_BYTES;
    if (exercise->in_place && kind != SV_ALL_TO_ALL && kind != SV_ALL_TO_ALL_V) {
        uint64_t place = (uint64_t)me * exercise->count * size;
        in_at = GUARD_BYTES + (counts.in < counts.out ? place : 0);
        out_at = GUARD_BYTES + (counts.out < counts.in ? place : 0);
    }
    exercise->arena_bytes =
        sv_max(in_at + counts.in * size, out_at + counts.out * size) + GUARD_BYTES;
    exercise->in_at = in_at;
    exercise->out_at = out_at;
    exercise->out_bytes = counts.out * size;
    allocate(worker, exercise);
    exercise_refill(worker, team, exercise, exercise->turn);

    struct sv_collective *collective = &exercise->collective;
    *collective = (struct sv_collective)SV_COLLECTIVE_INIT;
    collective->kind = kind;
    collective->dtype = exercise->dtype;
    collective->op = exercise->op;
    collective->peer = exercise->peer;
    collective->count = kind != SV_ALL_TO_ALL_V ? exercise->count : 0;
    collective->in = counts.in > 0 ? exercise->arena + in_at : NULL;
    collective->out = counts.out > 0 ? exercise->arena + out_at : NULL;
    collective->memory = worker->gpu != NULL ? SV_MEMORY_GPU : SV_MEMORY_HOST;
    collective->stream = worker->stream;
    for (int other = 0; kind == SV_ALL_TO_ALL_V && other < team->size; other++) {
        exercise->in_counts[other] = part_count(exercise, me, other);
        exercise->out_counts[other] = part_count(exercise, other, me);
        collective->in_counts = exercise->in_counts;
        collective->out_counts = exercise->out_counts;
    }
}

void exercise_start(struct worker *worker, const struct team *team, struct exercise *exercise)
{
    exercise_open(worker, team, exercise);
    assert_ok(sv_group_post(team->group, &exercise->collective, &exercise->task));
}

void exercise_close(struct worker *worker, struct exercise *exercise)
{
    sv_task_free(exercise->task);
    free(exercise->expected);
    if (exercise->shared)
        assert_ok(sv_free(worker->node, exercise->arena));
    else if (worker->gpu != NULL)
        worker->gpu->ops->free(worker->gpu, exercise->arena);
    else
        free(exercise->arena);
}

static char *download(struct worker *worker, const struct exercise *exercise)
{
    char *got = malloc(exercise->arena_bytes);
    ck_assert_ptr_nonnull(got);
    job_copy(worker, worker->gpu != NULL, got, exercise->arena, exercise->arena_bytes);
    return got;
}

/* Frees got. */
static void compare(const struct worker *worker, const struct exercise *exercise, char *got)
{
    bool is_right = memcmp(got, exercise->expected, exercise->arena_bytes) == 0;
    uint64_t right = is_right ? exercise->arena_bytes : 0;
    while (right < exercise->arena_bytes && got[right] == exercise->expected[right])
        right++;
    free(got);
    ck_assert_msg(right == exercise->arena_bytes,
                  "worker %d: byte %zu of %zu is wrong after kind %d, seed %zu, turn %zu: %s of "
                  "%zu %s%s",
                  worker->rank, (size_t)right, (size_t)exercise->arena_bytes, exercise->kind,
                  (size_t)exercise->seed, (size_t)exercise->turn, sv_op_name(exercise->op),
                  (size_t)exercise->count, sv_dtype_name(exercise->dtype),
                  exercise->in_place ? ", in place" : "");
}

void exercise_check(struct worker *worker, const struct exercise *exercise)
{
    compare(worker, exercise, download(worker, exercise));
}

void exercise_check_failed(struct worker *worker, const struct exercise *exercise)
{
    ck_assert_int_eq(exercise->dtype, SV_FLOAT32);
    char *got = download(worker, exercise);
    const float *out = (const void *)(got + exercise->out_at);
    uint64_t count = exercise->out_bytes / sizeof(float), nans = 0;
    while (nans < count && isnan(out[nans]))
        nans++;
    ck_assert_msg(nans == count || exercise->was_refused,
                  "worker %d: element %zu of %zu is %g after kind %d has failed", worker->rank,
                  (size_t)nans, (size_t)count, out[nans], exercise->kind);
    memcpy(got + exercise->out_at, exercise->expected + exercise->out_at, exercise->out_bytes);
    compare(worker, exercise, got);
}

void exercise_finish(struct worker *worker, struct exercise *exercise)
{
    assert_ok(sv_task_wait(exercise->task, SV_WAIT_DEFAULT));
    exercise_check(worker, exercise);
    exercise_close(worker, exercise);
}

void exercise_run(struct worker *worker, const struct team *team, struct exercise exercise)
{
    exercise_start(worker, team, &exercise);
    exercise_finish(worker, &exercise);
}

void exercise_run_bitwise(struct worker *worker, const struct team *team, uint64_t most)
{
    static const enum sv_collective_kind kinds[] = { SV_ALL_REDUCE, SV_REDUCE_SCATTER, SV_REDUCE };
    const uint64_t counts[] = { 1, 37, 1003, most };
    uint64_t seed = 0;
    for (enum sv_dtype dtype = SV_INT32; dtype <= SV_BOOL; dtype++)
        for (enum sv_op op = SV_OP_BAND; op <= SV_OP_BXOR; op++, seed++) {
            struct exercise exercise = exercise_draw(team, kinds[(dtype + op) % SV_COUNT_OF(kinds)],
                                                     counts[seed % SV_COUNT_OF(counts)], seed);
            exercise.dtype = dtype;
            exercise.op = op;
            exercise_run(worker, team, exercise);
        }
}
