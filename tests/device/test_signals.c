/* Signals between a stream and the host, and graphs of them: on a real GPU and on the stand-in. */
#include <unistd.h>

#include "tests/device/rig.h"
#include "tests/support/suite.h"

enum {
    SETTLE_US = 20000, /* in which a stream that is free would have moved on */
    PAYLOAD_BYTES = 1 << 20,
};

struct page {
    uint64_t word;
    uint32_t reached, passed;
    uint8_t in[PAYLOAD_BYTES], out[PAYLOAD_BYTES];
};

static void set_word(struct page *page, uint64_t value)
{
    __atomic_store_n(&page->word, value, __ATOMIC_RELEASE);
}

static void assert_held(const struct page *page)
{
    usleep(SETTLE_US);
    ck_assert_msg(__atomic_load_n(&page->passed, __ATOMIC_ACQUIRE) == 0,
                  "the stream passed its wait with the word at %#jx", (uintmax_t)page->word);
}

static bool captures(struct rig *rig, void *stream)
{
    bool answer;
    assert_ok(rig->ops->stream_captures(rig->gpu, stream, &answer));
    return answer;
}

START_TEST(a_stream_waits_for_any_one_of_its_bits)
{
    struct rig rig = rig_open();
    struct page *page = rig_pinned(&rig, sizeof(*page));
    const uint64_t low = 4, high = UINT64_C(1) << 63;
    for (int round = 0; round < 4; round++) {
        void *stream = round / 2 ? NULL : rig.stream;
        page->reached = page->passed = 0;
        set_word(page, ~(low | high));
        assert_ok(rig.ops->stream_set_flag(rig.gpu, stream, &page->reached, UINT32_MAX));
        assert_ok(rig.ops->stream_wait_bits(rig.gpu, stream, &page->word, low | high));
        assert_ok(rig.ops->stream_set_flag(rig.gpu, stream, &page->passed, 7));
        rig_await_flag(&page->reached, UINT32_MAX);
        assert_held(page);
        set_word(page, round % 2 ? low : high);
        rig_await_flag(&page->passed, 7);
        assert_ok(rig.ops->stream_sync(rig.gpu, stream));
    }
    rig_free_pinned(&rig, page);
    rig_close(&rig);
}
END_TEST

/* Wait, take `in` through the GPU to `out`, and say so. */
static void enqueue_echo(struct rig *rig, struct page *page, void *data)
{
    const struct sv_gpu_copy up = { data, page->in, PAYLOAD_BYTES, 1, 0, 0 };
    const struct sv_gpu_copy down = { page->out, data, PAYLOAD_BYTES, 1, 0, 0 };
    assert_ok(rig->ops->stream_wait_bits(rig->gpu, rig->stream, &page->word, 1));
    assert_ok(rig->ops->copy(rig->gpu, rig->stream, &up));
    assert_ok(rig->ops->copy(rig->gpu, rig->stream, &down));
    assert_ok(rig->ops->stream_set_flag(rig->gpu, rig->stream, &page->passed, 1));
}

static void check_echo(struct page *page, int round)
{
    memset(page->in, round + 1, PAYLOAD_BYTES);
    set_word(page, 1);
    rig_await_flag(&page->passed, 1);
    ck_assert_msg(page->out[PAYLOAD_BYTES - 1] == page->in[0] &&
                      memcmp(page->out, page->in, PAYLOAD_BYTES) == 0,
                  "in round %d the flag came before the bytes, or they were old", round);
    page->passed = 0;
    set_word(page, 0);
}

START_TEST(a_flag_follows_earlier_writes_directly_and_in_a_graph)
{
    struct rig rig = rig_open();
    struct page *page = rig_pinned(&rig, sizeof(*page));
    void *data, *graph;
    assert_ok(rig.ops->alloc(rig.gpu, PAYLOAD_BYTES, &data));
    ck_assert(!captures(&rig, rig.stream));
    assert_ok(rig.ops->capture_begin(rig.gpu, rig.stream));
    set_word(page, 1);
    enqueue_echo(&rig, page, data);
    ck_assert(captures(&rig, rig.stream) && !captures(&rig, NULL));
    assert_ok(rig.ops->capture_end(rig.gpu, rig.stream, &graph));
    ck_assert(!captures(&rig, rig.stream));
    assert_ok(rig.ops->sync(rig.gpu));
    ck_assert_msg(page->passed == 0, "work ran while it was captured");
    set_word(page, 0);
    for (int round = 0; round < 150; round++) {
        if (round % 3 == 2)
            enqueue_echo(&rig, page, data);
        else
            assert_ok(rig.ops->graph_launch(rig.gpu, graph, round % 3 ? NULL : rig.stream));
        if (round < 6)
            assert_held(page);
        check_echo(page, round);
    }
    assert_ok(rig.ops->sync(rig.gpu));
    rig.ops->graph_close(rig.gpu, graph);
    rig.ops->free(rig.gpu, data);
    rig_free_pinned(&rig, page);
    rig_close(&rig);
}
END_TEST

START_TEST(sync_waits_for_every_stream)
{
    struct rig rig = rig_open();
    struct page *page = rig_pinned(&rig, sizeof(*page));
    memset(page->in, 5, PAYLOAD_BYTES);
    char *data = rig_upload(&rig, page->in, PAYLOAD_BYTES);
    void *streams[] = { rig.stream, NULL };
    const uint64_t half = PAYLOAD_BYTES / 2;
    for (size_t i = 0; i < SV_COUNT_OF(streams); i++) {
        const struct sv_gpu_copy down = { page->out + i * half, data, half, 1, 0, 0 };
        assert_ok(rig.ops->copy(rig.gpu, streams[i], &down));
    }
    assert_ok(rig.ops->sync(rig.gpu));
    ck_assert_int_eq(memcmp(page->out, page->in, PAYLOAD_BYTES), 0);
    rig.ops->free(rig.gpu, data);
    rig_free_pinned(&rig, page);
    rig_close(&rig);
}
END_TEST

START_TEST(zeroing_covers_its_bytes_and_no_others)
{
    struct rig rig = rig_open();
    char text[] = "abcdefgh", *data = rig_upload(&rig, text, sizeof(text));
    assert_ok(rig.ops->zero(rig.gpu, rig.stream, data, 0));
    assert_ok(rig.ops->zero(rig.gpu, rig.stream, data + 1, 5));
    rig_copy(&rig, text, data, sizeof(text));
    ck_assert_mem_eq(text, "a\0\0\0\0\0gh", sizeof(text));
    rig.ops->free(rig.gpu, data);
    rig_close(&rig);
}
END_TEST

START_TEST(a_capture_that_cannot_be_is_refused)
{
    struct rig rig = rig_open();
    void *graph = NULL;
    ck_assert_int_eq(rig.ops->capture_begin(rig.gpu, NULL), SV_EDEVICE);
    ck_assert_int_eq(rig.ops->capture_end(rig.gpu, rig.stream, &graph), SV_EDEVICE);
    ck_assert_ptr_null(graph);
    assert_ok(rig.ops->sync(rig.gpu));
    rig_close(&rig);
}
END_TEST

int main(void)
{
    rig_skip_unless(NULL);
    return SUITE_RUN("signals", a_stream_waits_for_any_one_of_its_bits,
                     a_flag_follows_earlier_writes_directly_and_in_a_graph,
                     sync_waits_for_every_stream, zeroing_covers_its_bytes_and_no_others,
                     a_capture_that_cannot_be_is_refused);
}
