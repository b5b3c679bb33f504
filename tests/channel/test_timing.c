/* The stages of calls, and their trace. The argument names the van.
 *
 * The whole job has one clock, and meetings order the events, so no comparison here depends on how
 * fast the machine is. */
#include <jansson.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/channel/ends.h"

enum {
    NAP_US = 50000,
    TRACED = 4,
    CALLS = 11,
};
static const uint64_t nap_ns = NAP_US * SV_NS_PER_US;

static struct sv_timing timing_of(struct sv_channel *channel, int slot, int peer)
{
    struct sv_timing timing = { .size = sizeof(timing) };
    assert_ok(sv_channel_timing(channel, slot, peer, &timing));
    ck_assert_int_eq(timing.slot, slot);
    return timing;
}

static void assert_in_order(const uint64_t *times, size_t count)
{
    for (size_t i = 1; i < count; i++)
        ck_assert_msg(times[i - 1] <= times[i], "time %zu is before the one that it follows", i);
}
#define IN_ORDER(...)                                                                              \
    assert_in_order((const uint64_t[]){ __VA_ARGS__ }, SV_COUNT_OF(((uint64_t[]){ __VA_ARGS__ })))

/* Time out until only one peer is missing. */
static void await_all_but_one(struct sv_channel *channel, int slot, enum sv_role role)
{
    do
        assert_fails(sv_channel_wait(channel, slot, 1), SV_ETIMEDOUT, "");
    while (sv_last_error_ranks(role, &(int){ 0 }, 1) > 1);
}

/* In call n, worker n - 1 calls a nap late, and server n - 1 takes a nap before it answers. */
static void time_calls(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", small_opts(2));
    for (int late = 0; late < 2; late++) {
        uint64_t before = sv_monotonic_ns();
        if (worker->rank != late)
            assert_ok(call_with(channel, 1, "ping"));
        job_meet(worker, 4);
        if (worker->rank == late) {
            usleep(NAP_US);
            assert_ok(call_with(channel, 1, "ping"));
        }
        await_all_but_one(channel, 1, SV_ROLE_SERVER);
        job_meet(worker, 4);
        assert_ok(sv_channel_wait(channel, 1, SV_WAIT_DEFAULT));
        uint64_t after = sv_monotonic_ns();
        for (int server = 0; server < 2; server++) {
            struct sv_timing t = timing_of(channel, 1, server);
            ck_assert(t.worker == worker->rank && t.server == server);
            ck_assert_uint_eq(t.call, (uint64_t)late + 1);
            ck_assert_uint_eq(t.started_ns, t.called_ns);
            IN_ORDER(before, t.called_ns, t.sent_ns, after);
            IN_ORDER(t.called_ns, t.arrived_ns, t.taken_ns, t.answered_ns, t.returned_ns,
                     t.collected_ns, after);
            ck_assert_uint_eq(t.queue_ns, t.taken_ns - t.arrived_ns);
            ck_assert_uint_eq(t.server_ns, t.answered_ns - t.taken_ns);
            ck_assert_uint_eq(t.network_ns + t.queue_ns + t.server_ns,
                              t.returned_ns - t.started_ns);
            uint64_t naps = (uint64_t)(server == late) + (worker->rank != late);
            ck_assert_uint_ge(t.server_ns, server == late ? nap_ns : 0);
            ck_assert_uint_ge(t.queue_ns, worker->rank != late ? nap_ns : 0);
            ck_assert_uint_le(t.network_ns, after - before - naps * nap_ns);
        }
        ck_assert_int_eq(timing_of(channel, 1, SV_EVERY).server, late);
    }
    assert_ok(sv_channel_close(channel));
}

static void time_batches(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "x", small_opts(2));
    for (int late = 0; late < 2; late++) {
        await_all_but_one(channel, 1, SV_ROLE_WORKER);
        job_meet(server, 4);
        assert_ok(sv_channel_wait(channel, 1, SV_WAIT_DEFAULT));
        if (server->rank != late)
            assert_ok(answer_with(channel, 1, SV_EVERY, "pong"));
        job_meet(server, 4);
        if (server->rank == late) {
            usleep(NAP_US);
            assert_ok(answer_with(channel, 1, SV_EVERY, "pong"));
        }
        for (int worker = 0; worker < 2; worker++) {
            struct sv_timing t = timing_of(channel, 1, worker);
            ck_assert(t.worker == worker && t.server == server->rank);
            ck_assert_uint_eq(t.call, (uint64_t)late + 1);
            IN_ORDER(1, t.arrived_ns, t.taken_ns, t.answered_ns, sv_monotonic_ns());
            ck_assert(t.returned_ns == 0 && t.collected_ns == 0);
            ck_assert_uint_ge(t.server_ns, server->rank == late ? nap_ns : 0);
            ck_assert_uint_ge(t.queue_ns, worker != late ? nap_ns : 0);
        }
        ck_assert_int_eq(timing_of(channel, 1, SV_EVERY).worker, late);
    }
    close_after_workers(channel);
}

START_TEST(naps_count_as_server_or_queue_time_and_the_stragglers_are_named)
{
    job_run((struct job_plan){ .workers = 2, .servers = 2, .serve = time_batches }, time_calls);
}
END_TEST

/* Returns a bit for each call that has a span in the saved trace. */
static uint64_t traced_calls(struct sv_channel *channel)
{
    char path[] = "/tmp/shardvan-trace-XXXXXX";
    int fd = mkstemp(path);
    ck_assert_int_ge(fd, 0);
    close(fd);
    assert_ok(sv_channel_save_trace(channel, path));
    json_error_t error;
    json_t *trace = json_load_file(path, JSON_REJECT_DUPLICATES, &error), *event;
    unlink(path);
    ck_assert_msg(trace != NULL, "line %d: %s", error.line, error.text);
    json_t *events = json_object_get(trace, "traceEvents");
    ck_assert(json_is_array(events));
    uint64_t calls = 0;
    size_t i;
    json_array_foreach(events, i, event) {
        const char *name, *phase;
        int pid, tid, call;
        double start, length;
        ck_assert_int_eq(
            json_unpack(event, "{s:s, s:s, s:i}", "name", &name, "ph", &phase, "pid", &pid), 0);
        if (strcmp(phase, "M") == 0)
            continue;
        ck_assert_str_eq(phase, "X");
        ck_assert_int_eq(json_unpack(event, "{s:i, s:F, s:F, s:{s:i}}", "tid", &tid, "ts", &start,
                                     "dur", &length, "args", "call", &call),
                         0);
        ck_assert(start >= 0 && length >= 0 && start + length <= (double)sv_monotonic_ns() / 1000);
        ck_assert(call >= 1 && call <= CALLS);
        calls |= UINT64_C(1) << (call - 1);
    }
    json_decref(trace);
    return calls;
}

static void check_trace(struct sv_channel *channel, int calls)
{
    uint64_t all = (UINT64_C(1) << calls) - 1;
    ck_assert_uint_eq(traced_calls(channel), all & ~(all >> TRACED));
}

static struct sv_channel_opts traced_opts(void)
{
    struct sv_channel_opts opts = small_opts(1);
    opts.trace_calls = TRACED;
    return opts;
}

static void trace_calls(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "x", traced_opts());
    check_trace(channel, 0);
    for (int call = 1; call <= CALLS; call++) {
        ping(channel, call % 2);
        if (call == 2 || call == CALLS)
            check_trace(channel, call);
    }
    assert_fails(sv_channel_save_trace(channel, "/no/such/folder"), SV_ESYSTEM, "/no/such/folder");
    assert_ok(sv_channel_status(channel));
    assert_ok(sv_channel_close(channel));
}

static void trace_batches(struct server *server)
{
    bool traces = server->rank == 0;
    struct sv_channel *channel =
        server_channel(server, "x", traces ? traced_opts() : small_opts(1));
    for (int call = 1; call <= CALLS; call++)
        pong(channel, 0);
    if (traces)
        check_trace(channel, CALLS);
    else
        assert_fails(sv_channel_save_trace(channel, "/no/such/folder"), SV_EINVAL, "trace_calls");
    close_after_workers(channel);
}

START_TEST(a_saved_trace_is_chrome_json_with_the_latest_calls)
{
    job_run((struct job_plan){ .workers = 1, .servers = 2, .serve = trace_batches }, trace_calls);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("timing", naps_count_as_server_or_queue_time_and_the_stragglers_are_named,
                     a_saved_trace_is_chrome_json_with_the_latest_calls);
}
