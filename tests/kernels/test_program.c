/* Programs, as a writer launches them. It is built twice: as it is, and with the stand-ins. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/dtype.h"
#include "src/runtime/runtime.h"
#include "tests/device/rig.h"
#include "tests/support/suite.h"

#define ARENA_BYTES (8 * SV_MIB)
#define UNTOUCHED 0x5a

struct shared {
    struct sv_program_report report;
    uint64_t alarm;
    union sv_doorbell go[3], done;
};

struct bench {
    struct rig rig;
    struct shared *shared;
    struct sv_writer writer;
    char *source, *expected, *seen; /* pinned */
    char *from, *to, *state;        /* on the GPU; from is a copy of source */
    uint64_t seed;
};

static void bench_open(struct bench *b, enum sv_waiting waiting)
{
    *b = (struct bench){ .rig = rig_open(), .seed = 1 };
    assert_ok(b->rig.ops->load_kernels(b->rig.gpu));
    b->shared = rig_pinned(&b->rig, sizeof(*b->shared));
    b->seen = rig_pinned(&b->rig, ARENA_BYTES);
    b->source = rig_pinned(&b->rig, ARENA_BYTES);
    b->expected = memset(rig_pinned(&b->rig, ARENA_BYTES), UNTOUCHED, ARENA_BYTES);
    for (uint64_t at = 0; at < ARENA_BYTES; at += sizeof(uint64_t))
        memcpy(b->source + at, &(uint64_t){ random_next(&b->seed) }, sizeof(uint64_t));
    b->from = rig_upload(&b->rig, b->source, ARENA_BYTES);
    b->to = rig_upload(&b->rig, b->expected, ARENA_BYTES);
    b->state = rig_upload(&b->rig, b->seen, SV_PROGRAM_STATE_BYTES);
    sv_writer_start(&b->writer,
                    &(struct sv_writer_spec){ b->rig.gpu, b->rig.stream, waiting, b->state,
                                              &b->shared->report, &b->shared->alarm, 32, SV_MIB });
}

static void bench_close(struct bench *b)
{
    void *pinned[] = { b->shared, b->seen, b->source, b->expected };
    void *on_gpu[] = { b->from, b->to, b->state };
    for (size_t i = 0; i < SV_COUNT_OF(pinned); i++)
        rig_free_pinned(&b->rig, pinned[i]);
    for (size_t i = 0; i < SV_COUNT_OF(on_gpu); i++)
        b->rig.ops->free(b->rig.gpu, on_gpu[i]);
    rig_close(&b->rig);
}

static void check(struct bench *b)
{
    assert_ok(sv_writer_flush(&b->writer));
    rig_copy(&b->rig, b->seen, b->to, ARENA_BYTES);
    uint64_t at = 0;
    while (at < ARENA_BYTES && b->seen[at] == b->expected[at])
        at++;
    ck_assert_uint_eq(at, ARENA_BYTES);
}

static uint64_t below(struct bench *b, uint64_t limit)
{
    return random_next(&b->seed) % limit;
}

/* Each reads what the one before it wrote, and there are more than one launch holds. */
START_TEST(copies_of_any_shape_follow_each_other)
{
    struct bench b;
    bench_open(&b, SV_WAIT_IN_KERNEL);
    for (uint64_t most = 10; most < ARENA_BYTES / 16; most *= 7) {
        const char *from = b.source, *model = b.source;
        for (uint64_t i = 0; i < 100; i++) {
            uint64_t rows = 1 + below(&b, 4), run = 1 + below(&b, most), skew = below(&b, 32);
            uint64_t stride = run + below(&b, 3) * 16, at = i % 2 * ARENA_BYTES / 2 + skew;
            SV_WRITE(&b.writer, COPY, .copy = { b.to + at, from, run, rows, stride, run });
            for (uint64_t row = 0; row < rows; row++)
                memcpy(b.expected + at + row * stride, model + row * run, run);
            from = i % 9 == 0 ? b.from : b.to + at;
            model = i % 9 == 0 ? b.source : b.expected + at;
        }
        check(&b);
    }
    bench_close(&b);
}
END_TEST

static void add_sum(struct bench *b, enum sv_dtype dtype, enum sv_op op, uint64_t at, uint64_t most)
{
    uint64_t size = sv_dtype_size(dtype), count = 1 + below(b, most / size);
    uint64_t stride = 256 * SV_KIB, own_at = ARENA_BYTES / 2 + below(b, 3) * size;
    uint8_t terms = (uint8_t)(1 + below(b, 9)), own = (uint8_t)below(b, terms);
    at += below(b, 3) * size;
    SV_WRITE(&b->writer, SUM, .is_beside = true,
             .sum = { b->to + at, b->from, b->from + own_at, stride, count, terms, own, dtype, op,
                      .divisor = 3 });
    struct sv_operand in[9], out = { b->expected + at, 0, dtype };
    for (uint64_t i = 0; i < terms; i++)
        in[i] = (struct sv_operand){ b->source + (i == own ? own_at : (i - (i > own)) * stride), 0,
                                     dtype };
    sv_reduce_cpu(sv_isa_best(),
                  &(struct sv_reduction){ dtype, op, 3, 1, count, terms, 1, in, .out = &out });
}

START_TEST(sums_have_the_cpus_bits)
{
    struct bench b;
    bench_open(&b, SV_WAIT_IN_KERNEL);
    for (int dtype = 0; dtype <= SV_BOOL; dtype++) {
        for (uint64_t most = 100; most < 256 * SV_KIB; most *= 50) {
            for (int op = 0; op < SV_OP_COUNT; op++)
                if (sv_op_reduces(op) && sv_dtype_has_op(dtype, op))
                    add_sum(&b, dtype, op, (uint64_t)op * 512 * SV_KIB, most);
            check(&b);
        }
    }
    bench_close(&b);
}
END_TEST

/* It waits for doorbells 0 and 2, copies, signals, and guards some bfloat16 elements. */
static void write_call(struct bench *b, uint64_t bytes, uint64_t ticket)
{
    SV_WRITE(&b->writer, BEGIN, .note = { ticket, 2, 3, 4 });
    SV_WRITE(&b->writer, AWAIT, .bells = { &b->shared->go[0].word, 3, 2, 7 });
    SV_WRITE(&b->writer, COPY, .copy = { b->to + 2, b->source, bytes, .rows = 1 });
    SV_WRITE(&b->writer, SIGNAL, .bells = { &b->shared->done.word, 1, 1, 9 });
    SV_WRITE(&b->writer, GUARD,
             .guard = { b->to + 2, bytes, .pattern = sv_dtype_nan(SV_BFLOAT16) });
    SV_WRITE(&b->writer, END, .ticket = ticket);
    assert_ok(sv_writer_flush(&b->writer));
}

static void open_bells(struct bench *b, uint32_t last_signal)
{
    __atomic_store_n(&b->shared->go[0].signal, 7, __ATOMIC_RELEASE);
    __atomic_store_n(&b->shared->go[2].signal, last_signal, __ATOMIC_RELEASE);
}

START_TEST(a_graph_reads_what_the_host_wrote_before_each_signal)
{
    for (int waiting = SV_WAIT_IN_KERNEL; waiting <= SV_WAIT_ON_STREAM; waiting++) {
        struct bench b;
        void *graph;
        bench_open(&b, waiting);
        assert_ok(b.rig.ops->capture_begin(b.rig.gpu, b.rig.stream));
        write_call(&b, SV_MIB, 0);
        assert_ok(b.rig.ops->capture_end(b.rig.gpu, b.rig.stream, &graph));
        for (int i = 1; i <= 20; i++) {
            assert_ok(b.rig.ops->graph_launch(b.rig.gpu, graph, b.rig.stream));
            memset(b.source, i, SV_MIB);
            memset(b.expected + 2, i, SV_MIB);
            open_bells(&b, 7);
            rig_await_flag(&b.shared->done.signal, 9);
            sv_doorbell_close(&b.shared->done);
            check(&b);
            ck_assert_uint_eq(b.shared->report.ended, i);
            ck_assert_uint_eq(b.shared->go[0].word | b.shared->go[2].word, 0);
        }
        b.rig.ops->graph_close(b.rig.gpu, graph);
        bench_close(&b);
    }
}
END_TEST

/* The graph copies its slot of `from` to its slot of `to`. */
START_TEST(replays_of_one_graph_take_turns_at_two_slots)
{
    struct bench b;
    void *graph;
    bench_open(&b, SV_WAIT_ON_STREAM);
    struct sv_bell_set go = { &b.shared->go[0].word, 1, 1, 7 };
    struct sv_bell_set done = { &b.shared->done.word, 1, 1, 9 };
    char *between = b.to + 4 * SV_MIB;
    assert_ok(b.rig.ops->capture_begin(b.rig.gpu, b.rig.stream));
    SV_WRITE(&b.writer, BEGIN, .note = { 0 });
    SV_WRITE(&b.writer, AWAIT, .slotted = SV_SLOTTED, .bells = go);
    SV_WRITE(&b.writer, COPY, .slotted = SV_SLOTTED, .copy = { between, b.from, 1000, .rows = 1 });
    SV_WRITE(&b.writer, COPY, .slotted = SV_SLOTTED_TARGET,
             .copy = { b.to, between, 1000, .rows = 1 });
    SV_WRITE(&b.writer, SIGNAL, .slotted = SV_SLOTTED, .turn = 1, .bells = done);
    SV_WRITE(&b.writer, END, .turn = 1);
    assert_ok(sv_writer_flush(&b.writer));
    assert_ok(b.rig.ops->capture_end(b.rig.gpu, b.rig.stream, &graph));
    for (uint64_t i = 0; i < 3; i++) {
        uint64_t slot = i % 2;
        b.shared->go[0].signal = 7U << slot * SV_SLOT_SIGNAL_BITS;
        assert_ok(b.rig.ops->graph_launch(b.rig.gpu, graph, b.rig.stream));
        memcpy(b.expected + slot * SV_MIB, b.source + slot * SV_MIB, 1000);
        memcpy(b.expected + 4 * SV_MIB, b.source + slot * SV_MIB, 1000);
        check(&b);
        ck_assert_uint_eq(b.shared->done.word, 9U << !slot * SV_SLOT_SIGNAL_BITS);
        ck_assert_uint_eq(b.shared->go[0].word, 0);
        sv_doorbell_close(&b.shared->done);
    }
    b.rig.ops->graph_close(b.rig.gpu, graph);
    bench_close(&b);
}
END_TEST

START_TEST(a_failed_call_and_all_later_ones_give_nan_and_signal_nothing)
{
    for (int cause = 0; cause < 3; cause++) {
        struct bench b;
        bench_open(&b, SV_WAIT_IN_KERNEL);
        uint64_t bytes = cause == 0 ? 26 : SV_MIB;
        b.shared->alarm = cause == 0 ? 2 : 0;
        open_bells(&b, 7);
        write_call(&b, bytes, 11);
        rig_await_flag(&b.shared->done.signal, 9);
        sv_doorbell_close(&b.shared->done);
        write_call(&b, bytes, 12);
        write_call(&b, bytes + 2, 13);
        if (cause > 0)
            open_bells(&b, cause == 1 ? 5 : 0);
        if (cause == 2)
            sv_doorbell_fail(&b.shared->go[2]);
        for (uint64_t at = 2; at < bytes + 4; at += 2)
            memcpy(b.expected + at, &(uint16_t){ 0x7fc0 }, 2);
        check(&b);
        const struct sv_program_report wanted = { 3, 3, { 12, 2, 3, 4 }, 2, 11, 13, 13, 0 };
        ck_assert_mem_eq(&b.shared->report, &wanted, sizeof(wanted));
        ck_assert_uint_eq(b.shared->done.word, 0);
        bench_close(&b);
    }
}
END_TEST

int main(void)
{
    rig_skip_unless(NULL);
    return SUITE_RUN("program", copies_of_any_shape_follow_each_other, sums_have_the_cpus_bits,
                     a_graph_reads_what_the_host_wrote_before_each_signal,
                     replays_of_one_graph_take_turns_at_two_slots,
                     a_failed_call_and_all_later_ones_give_nan_and_signal_nothing);
}
