/* Passes and doorbells, on the stand-in GPU. */
#include <stdio.h>
#include <unistd.h>

#include "src/runtime/runtime.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/suite.h"

static struct sv_settings settings = { .timeout_ms = 50 };
static struct sv_gpu *gpu;
static struct sv_runtime *runtime;
static void *stream;
static _Alignas(4096) union sv_doorbell bells[512];
static char trail[16];

static void open_locked(void)
{
    gpu = fake_gpu_open(0);
    assert_ok(gpu->ops->stream_open(gpu, &stream));
    assert_ok(gpu->ops->pin(gpu, bells, sizeof(bells)));
    assert_ok(sv_runtime_open(&settings, gpu, &runtime));
    sv_runtime_lock(runtime);
}

static void close_locked(void)
{
    sv_runtime_unlock(runtime);
    sv_runtime_close(runtime);
    gpu->ops->unpin(gpu, bells);
    gpu->ops->stream_close(gpu, stream);
    gpu->ops->close(gpu);
}

/* Each step of a pass leaves a letter, and an error of its own. */
static bool leave_letter(char letter)
{
    size_t used = strlen(trail);
    snprintf(trail + used, sizeof(trail) - used, "%c", letter);
    (void)sv_fail(SV_EPROTO, "from a pass");
    return false;
}

static bool on_receive(void *letters)
{
    return leave_letter(((const char *)letters)[0]);
}

static bool on_work(void *letters)
{
    return leave_letter(((const char *)letters)[1]);
}

static bool on_send(void *letters)
{
    return leave_letter(((const char *)letters)[2]);
}

static bool has_trail(void *unused)
{
    (void)unused;
    return trail[0] != '\0';
}

static bool never(void *unused)
{
    (void)unused;
    return false;
}

START_TEST(a_pass_keeps_its_order_and_the_callers_error)
{
    static const struct sv_poller_ops all = { on_receive, on_work, on_send, .flush = on_send };
    static const struct sv_poller_ops only_work = { .work = on_work };
    struct sv_poller first, second;
    open_locked();
    sv_poller_add(runtime, &first, &all, "rws");
    sv_poller_add(runtime, &second, &only_work, "RWS");
    (void)sv_fail(SV_EINVAL, "the caller's");
    ck_assert(sv_runtime_wait(runtime, has_trail, NULL, SV_NEVER));
    ck_assert_str_eq(trail, "rwWs");
    sv_runtime_unlock(runtime);
    assert_ok(sv_runtime_start(runtime, ""));
    sv_runtime_lock(runtime);
    ck_assert(!sv_runtime_wait(runtime, never, NULL, sv_deadline_ns(2)));
    sv_runtime_unlock_briefly(runtime);
    sv_runtime_lock(runtime);
    close_locked();
    ck_assert_str_eq(sv_last_error(), "the caller's");
}
END_TEST

static void await_ring(const union sv_doorbell *bell, uint32_t number)
{
    for (uint64_t deadline_ns = sv_deadline_ns(20000); sv_doorbell_rung(bell) != number;
         usleep(100))
        ck_assert(sv_now_ns() < deadline_ns);
}

START_TEST(a_graph_replays_a_wait_and_a_ring_and_a_failure_outlasts_them)
{
    union sv_doorbell *bell = bells;
    void *graph;
    open_locked();
    assert_ok(gpu->ops->capture_begin(gpu, stream));
    assert_ok(sv_doorbell_await(runtime, bell, stream));
    assert_ok(sv_doorbell_ring(runtime, bell, stream, 7));
    assert_ok(gpu->ops->capture_end(gpu, stream, &graph));
    for (int replay = 0; replay < 4; replay++) {
        assert_ok(gpu->ops->graph_launch(gpu, graph, stream));
        if (replay < 3) {
            usleep(5000);
            ck_assert(sv_doorbell_quiet(bell));
            (replay < 2 ? sv_doorbell_open : sv_doorbell_fail)(bell);
        }
        await_ring(bell, 7);
        sv_doorbell_close(bell);
        ck_assert(sv_doorbell_quiet(bell) == (replay < 2));
    }
    gpu->ops->graph_close(gpu, graph);
    close_locked();
}
END_TEST

START_TEST(a_doorbell_can_be_lent_again_before_its_stream_has_passed)
{
    union sv_doorbell *lent = NULL, *first = NULL;
    open_locked();
    assert_ok(sv_doorbell_await(runtime, &bells[0], stream));
    for (uint32_t turn = 1; turn <= 2; turn++) {
        sv_doorbell_release(runtime, &lent);
        ck_assert_int_eq(sv_runtime_parked(runtime), SV_PARKED_NO);
        assert_ok(sv_doorbell_hold_and_unlock(runtime, &lent, stream));
        assert_ok(sv_doorbell_ring(runtime, &bells[1], stream, turn));
        sv_runtime_lock(runtime);
        first = first != NULL ? first : lent;
    }
    ck_assert(lent == first);
    sv_doorbell_open(&bells[0]);
    await_ring(&bells[1], 1);
    assert_fails(sv_runtime_await_streams(runtime), SV_ETIMEDOUT, "a stream still waits");
    ck_assert(sv_doorbell_rung(&bells[1]) == 1);
    ck_assert(sv_doorbells_overdue(runtime));
    ck_assert(!sv_doorbells_overdue(runtime));
    sv_doorbell_release(runtime, &lent);
    await_ring(&bells[1], 2);
    close_locked();
}
END_TEST

START_TEST(the_runtime_is_as_parked_as_its_worst_doorbell)
{
    enum sv_parked one = SV_PARKED_NO, other = SV_PARKED_NO;
    open_locked();
    sv_parked_set(runtime, &one, SV_PARKED_YES);
    sv_parked_set(runtime, &one, SV_PARKED_YES);
    sv_parked_set(runtime, &other, SV_PARKED_MAYBE);
    ck_assert_int_eq(sv_runtime_parked(runtime), SV_PARKED_YES);
    sv_parked_set(runtime, &one, SV_PARKED_NO);
    ck_assert_int_eq(sv_runtime_parked(runtime), SV_PARKED_MAYBE);
    assert_ok(sv_runtime_await_streams(runtime));
    sv_parked_set(runtime, &other, SV_PARKED_NO);
    ck_assert_int_eq(sv_runtime_parked(runtime), SV_PARKED_NO);
    close_locked();
}
END_TEST

int main(void)
{
    return SUITE_RUN("runtime", a_pass_keeps_its_order_and_the_callers_error,
                     a_graph_replays_a_wait_and_a_ring_and_a_failure_outlasts_them,
                     a_doorbell_can_be_lent_again_before_its_stream_has_passed,
                     the_runtime_is_as_parked_as_its_worst_doorbell);
}
