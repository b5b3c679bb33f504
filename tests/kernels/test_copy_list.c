/* Lists of copies move exactly their bytes: on a real GPU and on the stand-in. */
#include <stdlib.h>

#include "src/kernels/copy_list.h"
#include "src/kernels/reduce.h"
#include "tests/device/rig.h"
#include "tests/support/suite.h"

enum {
    ARENA_BYTES = 4 << 20,
    MAX_COPIES = 5000,
    LIST_BYTES = sizeof(struct sv_copy_list) + MAX_COPIES * sizeof(struct sv_listed_copy),
    ANSWER_BYTES = 1835008,
    UNTOUCHED = 0xa5,
};

enum side {
    GPU,
    HOST,
};

struct signals {
    uint64_t go;
    uint32_t done;
};

/* A source and a target on each side, and what the targets should come to hold. */
struct bench {
    struct rig rig;
    struct sv_copy_list *list;
    void *room;
    struct signals *signals;
    char *from[2], *to[2], *expected[2], *gpu_source, *seen;
    uint64_t seed, used;
};

static void fill(char *data, uint64_t bytes, uint64_t *seed)
{
    for (uint64_t at = 0; at < bytes; at += sizeof(uint64_t))
        memcpy(data + at, &(uint64_t){ random_next(seed) }, sizeof(uint64_t));
}

static struct bench bench_open(void)
{
    struct bench b = { .rig = rig_open(), .seed = 1 };
    assert_ok(b.rig.gpu->ops->load_kernels(b.rig.gpu));
    b.list = rig_pinned(&b.rig, LIST_BYTES);
    b.room = rig_upload(&b.rig, b.list, LIST_BYTES);
    b.signals = rig_pinned(&b.rig, sizeof(*b.signals));
    char **pinned[] = { &b.from[HOST],     &b.to[HOST],   &b.expected[GPU],
                        &b.expected[HOST], &b.gpu_source, &b.seen };
    for (size_t i = 0; i < SV_COUNT_OF(pinned); i++)
        *pinned[i] = memset(rig_pinned(&b.rig, ARENA_BYTES), UNTOUCHED, ARENA_BYTES);
    fill(b.from[HOST], ARENA_BYTES, &b.seed);
    fill(b.gpu_source, ARENA_BYTES, &b.seed);
    b.from[GPU] = rig_upload(&b.rig, b.gpu_source, ARENA_BYTES);
    b.to[GPU] = rig_upload(&b.rig, b.expected[GPU], ARENA_BYTES);
    return b;
}

static void bench_close(struct bench *b)
{
    void *pinned[] = { b->list,          b->signals,        b->from[HOST], b->to[HOST],
                       b->expected[GPU], b->expected[HOST], b->gpu_source, b->seen };
    for (size_t i = 0; i < SV_COUNT_OF(pinned); i++)
        rig_free_pinned(&b->rig, pinned[i]);
    b->rig.ops->free(b->rig.gpu, b->from[GPU]);
    b->rig.ops->free(b->rig.gpu, b->to[GPU]);
    b->rig.ops->free(b->rig.gpu, b->room);
    rig_close(&b->rig);
}

/* The two addresses are this far past a multiple of 16. */
static void add(struct bench *b, enum side to, uint64_t to_skew, enum side from, uint64_t from_skew,
                uint64_t bytes)
{
    uint64_t to_at = sv_round_up(b->used, 16) + to_skew;
    uint64_t from_at = random_next(&b->seed) % ((ARENA_BYTES - bytes) / 16 - 1) * 16 + from_skew;
    b->used = to_at + bytes;
    if (b->used > ARENA_BYTES || b->list->count == MAX_COPIES)
        ck_abort_msg("the test's list does not fit");
    b->list->copies[b->list->count++] =
        (struct sv_listed_copy){ b->to[to] + to_at, b->from[from] + from_at, bytes };
    memcpy(b->expected[to] + to_at, (from == GPU ? b->gpu_source : b->from[HOST]) + from_at, bytes);
}

static void add_random(struct bench *b, uint64_t max_bytes)
{
    uint64_t bits = random_next(&b->seed), to_skew = bits >> 8 & 15;
    add(b, bits & 1, to_skew, bits >> 1 & 1, bits & 4 ? to_skew : bits >> 12 & 15,
        (bits >> 16) % (max_bytes + 1));
}

/* Compare both targets, and start a new list. The old entries stay behind its count. */
static void check(struct bench *b, uint64_t usual_bytes)
{
    rig_copy(&b->rig, b->seen, b->to[GPU], ARENA_BYTES);
    for (int side = GPU; side <= HOST; side++) {
        const char *seen = side == GPU ? b->seen : b->to[HOST];
        if (memcmp(seen, b->expected[side], ARENA_BYTES) == 0)
            continue;
        uint64_t at = 0, index = 0;
        while (seen[at] == b->expected[side][at])
            at++;
        const struct sv_listed_copy *copies = b->list->copies;
        while (index < b->list->count &&
               !sv_ranges_overlap(copies[index].to, copies[index].bytes, b->to[side] + at, 1))
            index++;
        struct sv_listed_copy copy =
            index < b->list->count ? copies[index] : (struct sv_listed_copy){ 0 };
        ck_abort_msg("byte %p of the %s is %#x, not %#x: copy %ju of %ju (%ju bytes from %p to "
                     "%p), usual_bytes %ju",
                     (void *)(b->to[side] + at), side == GPU ? "GPU" : "host", (uint8_t)seen[at],
                     (uint8_t)b->expected[side][at], (uintmax_t)index, (uintmax_t)b->list->count,
                     (uintmax_t)copy.bytes, (const void *)copy.from, (void *)copy.to,
                     (uintmax_t)usual_bytes);
    }
    b->list->count = b->used = 0;
}

static void run(struct bench *b, uint64_t usual_bytes)
{
    assert_ok(b->rig.gpu->ops->copy_list(b->rig.gpu, b->rig.stream, b->list, b->room, usual_bytes));
    check(b, usual_bytes);
}

START_TEST(every_pair_of_alignments_is_copied_at_any_size)
{
    struct bench b = bench_open();
    const uint64_t sizes[] = { 0, 1, 2, 3, 15, 16, 17, 31, 33, 511, 2033, 2047, 2048, 2049, 9001 };
    for (int sides = 0; sides < 4; sides++) {
        for (size_t i = 0; i < SV_COUNT_OF(sizes); i++) {
            for (uint64_t skews = 0; skews < 256; skews++)
                add(&b, sides / 2, skews / 16, sides % 2, skews % 16, sizes[i]);
            run(&b, b.used);
        }
    }
    bench_close(&b);
}
END_TEST

START_TEST(lists_of_any_length_suit_any_grid)
{
    struct bench b = bench_open();
    const uint64_t counts[] = { MAX_COPIES, 0, 1, 2, 10, 11, 169, 170, 171, 341, 1000 };
    const uint64_t usual[] = { 0, 100000, ANSWER_BYTES, UINT64_MAX };
    for (size_t i = 0; i < SV_COUNT_OF(counts); i++) {
        for (size_t j = 0; j < SV_COUNT_OF(usual); j++) {
            for (uint64_t copy = 0; copy < counts[i]; copy++)
                add_random(&b, copy == counts[i] / 2 ? SV_MIB : 2 * SV_MIB / counts[i]);
            run(&b, usual[j]);
        }
    }
    add(&b, GPU, 0, GPU, 0, ANSWER_BYTES);
    run(&b, ANSWER_BYTES);
    bench_close(&b);
}
END_TEST

static void enqueue_behind_wait(struct bench *b)
{
    struct rig *rig = &b->rig;
    assert_ok(rig->ops->stream_wait_bits(rig->gpu, rig->stream, &b->signals->go, 1));
    assert_ok(rig->gpu->ops->copy_list(rig->gpu, rig->stream, b->list, b->room, ANSWER_BYTES));
    assert_ok(rig->ops->stream_set_flag(rig->gpu, rig->stream, &b->signals->done, 1));
}

/* The same host bytes are read again and again, so a cache would have them. */
START_TEST(the_list_and_its_sources_are_read_when_the_stream_gets_there)
{
    struct bench b = bench_open();
    const uint64_t bytes = 4096;
    void *graph;
    assert_ok(b.rig.ops->capture_begin(b.rig.gpu, b.rig.stream));
    enqueue_behind_wait(&b);
    assert_ok(b.rig.ops->capture_end(b.rig.gpu, b.rig.stream, &graph));
    for (int round = 0; round < 100; round++) {
        *b.signals = (struct signals){ 0 };
        if (round < 50)
            enqueue_behind_wait(&b);
        else
            assert_ok(b.rig.ops->graph_launch(b.rig.gpu, graph, b.rig.stream));
        fill(b.from[HOST], bytes, &b.seed);
        memcpy(b.expected[GPU], b.from[HOST], bytes);
        b.list->copies[b.list->count++] = (struct sv_listed_copy){ b.to[GPU], b.from[HOST], bytes };
        b.used = bytes;
        for (int i = 0; i < round % 20; i++)
            add_random(&b, 5000);
        __atomic_store_n(&b.signals->go, 1, __ATOMIC_RELEASE);
        rig_await_flag(&b.signals->done, 1);
        ck_assert_msg(memcmp(b.to[HOST], b.expected[HOST], b.used) == 0,
                      "in round %d the host's bytes were wrong when the flag came", round);
        check(&b, ANSWER_BYTES);
    }
    b.rig.ops->graph_close(b.rig.gpu, graph);
    bench_close(&b);
}
END_TEST

int main(void)
{
    rig_skip_unless(NULL);
    return SUITE_RUN("copy_list", every_pair_of_alignments_is_copied_at_any_size,
                     lists_of_any_length_suit_any_grid,
                     the_list_and_its_sources_are_read_when_the_stream_gets_there);
}
