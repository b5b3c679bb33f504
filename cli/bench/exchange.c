/* `shardvan bench exchange`: time round trips between workers and servers, and check them.
 *
 * Worker 0 decides what comes next, and says so in an order on a second channel. The servers'
 * answers carry that order to the other workers, and say whether a server has seen a wrong byte.
 * A server answers only once all workers have called, so an order is also a barrier. The servers
 * end when that channel closes. */
#include <shardvan/task.h>
#include <stdlib.h>
#include <string.h>

#include "cli/bench/end.h"
#include "cli/bench/exchange_report.h"
#include "src/base/util.h"

static const char help[] =
    "Usage: shardvan bench exchange -w W -s S [OPTION...]\n"
    "\n"
    "Time calls from every worker to every server and their answers, and check both.\n"
    "Starts a job on this host, or joins the one that SHARDVAN_SCHEDULER names. The\n"
    "servers of that job must run this command too, with SHARDVAN_ROLE=server.\n"
    "\n"
    "  -w, --workers W           workers; a job that is joined needs neither -w nor -s\n"
    "  -s, --servers S           servers; each answers once all workers have called\n"
    "  --send N                  bytes to each server (default: 917504)\n"
    "  --recv N                  bytes back from each (default: 1835008)\n"
    "  --depth D                 calls in flight (default: 1)\n"
    "  --compute US              keep the CPU busy this many microseconds before\n"
    "                            each call and each answer, to show what overlaps\n"
    "  --memory shared|plain     buffers from sv_alloc (default), or from malloc or\n"
    "                            cudaMalloc\n"
    "  --device cpu|cuda         where they are, on both sides; the GPU is\n"
    "                            SHARDVAN_GPU, else 0\n"
    "  --graph                   replay each round from a CUDA graph\n"
    "  --kernel                  run a small kernel on each side in each round;\n"
    "                            without it, the servers make no GPU call\n"
    "  --van auto|rdma|shm|tcp\n"
    "  --rounds N                timed rounds (default: about a second, at least 5)\n"
    "  --trace FILE              save worker 0's last 1000 calls as Chrome trace JSON\n"
    "  --json                    print one JSON object\n";

enum {
    CHECKS = 2, /* before the timed rounds, and again after them */
    WARM_MS = 50,
    TARGET_MS = 1000,
    MIN_CHOSEN_ROUNDS = 5,
    TIMED_PER_STAGE_ROUND = 8,
};

enum action {
    RUN,
    CHECK,
    STOP, /* only fetches the verdicts */
};

struct order {
    int32_t action, rounds;
    int32_t on_gpu; /* a channel's ends may differ in this, but the benchmark's may not */
    int32_t wrong;  /* in a reply: the server has received a wrong byte */
};

struct exchange {
    struct sv_bench_end end;
    struct sv_channel *orders;
    struct order sent; /* the channel `orders` borrows it */
    int wrong_server;  /* or SV_UNSET */
};

static int check_options(const struct sv_bench_options *options)
{
    if ((options->graph || options->kernel) && !options->on_gpu)
        return sv_fail(SV_EINVAL, "%s needs --device cuda",
                       options->graph ? "--graph" : "--kernel");
    if (options->compute_us > 0 && options->on_gpu)
        return sv_fail(SV_EINVAL, "--compute needs --device cpu; on a GPU, give --kernel");
    return SV_OK;
}

/* In a job that is joined, the folder need only be on worker 0's host. */
static int check_files(const struct sv_bench_options *options)
{
    return options->trace != NULL && !options->joins ? sv_bench_check_output(options->trace)
                                                     : SV_OK;
}

static int exchange_open(const struct sv_bench_options *options, struct sv_node *node,
                         struct sv_server *server, struct exchange *exchange)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = sizeof(struct order);
    exchange->orders = NULL;
    exchange->wrong_server = SV_UNSET;
    int rc = sv_bench_end_open(options, node, server, &exchange->end);
    return rc == SV_OK
               ? sv_bench_end_channel(&exchange->end, "bench/orders", &opts, &exchange->orders)
               : rc;
}

/* Fails with the error that ended the benchmark, if there is one, or else with that of closing. */
static int exchange_close(struct exchange *exchange, const struct sv_error *error)
{
    int closed = sv_channel_close(exchange->orders);
    if (sv_bench_end_close(&exchange->end) != SV_OK)
        closed = sv_error_status();
    return error != NULL ? sv_fail_with(error) : closed;
}

static int send_order(struct exchange *exchange, struct order order)
{
    exchange->sent = order;
    struct sv_parcel parcel = { .peer = SV_EVERY,
                                .dtype = SV_UINT8,
                                .axes = 1,
                                .shape = { sizeof order },
                                .data = &exchange->sent };
    return exchange->end.serves
               ? sv_channel_answer(exchange->orders, 0, SV_EVERY, &parcel, 1, SV_NO_STREAM)
               : sv_channel_call(exchange->orders, 0, &parcel, 1, NULL, 0, SV_NO_STREAM);
}

static int read_order(struct exchange *exchange, int peer, struct order *order)
{
    const struct sv_parcel *parcels;
    size_t count;
    int rc = sv_channel_received(exchange->orders, 0, peer, &parcels, &count);
    if (rc != SV_OK)
        return rc;
    if (count != 1 || parcels->shape[0] != sizeof *order)
        return sv_fail(SV_EMISMATCH, "a peer runs another release of the benchmark");
    memcpy(order, parcels->data, sizeof *order);
    if (order->on_gpu != exchange->end.options->on_gpu)
        return sv_fail(SV_EMISMATCH, "worker 0 has another --device; give all the same one");
    return SV_OK;
}

/* Send this worker's order, and replace it with worker 0's, which the servers send back. */
static int agree(struct exchange *exchange, struct order *order)
{
    order->on_gpu = exchange->end.options->on_gpu;
    int rc = send_order(exchange, *order);
    if (rc == SV_OK)
        rc = sv_channel_wait(exchange->orders, 0, SV_WAIT_DEFAULT);
    for (int server = 0; rc == SV_OK && server < exchange->end.in.count; server++) {
        rc = read_order(exchange, server, order);
        if (rc == SV_OK && order->wrong && exchange->wrong_server == SV_UNSET)
            exchange->wrong_server = server;
    }
    return rc;
}

static int announce(struct exchange *exchange, enum action action, int rounds)
{
    return agree(exchange, &(struct order){ .action = action, .rounds = rounds });
}

static int obey(struct exchange *exchange, const struct order *order)
{
    return order->action == CHECK ? sv_bench_end_check(&exchange->end)
                                  : sv_bench_end_run(&exchange->end, order->rounds, NULL, NULL);
}

static int direct_checks(struct exchange *exchange)
{
    int rc = SV_OK;
    for (int i = 0; rc == SV_OK && i < CHECKS; i++) {
        rc = announce(exchange, CHECK, 0);
        if (rc == SV_OK)
            rc = sv_bench_end_check(&exchange->end);
    }
    return rc;
}

static int direct_rounds(struct exchange *exchange, int rounds, uint64_t *times_ns,
                         struct sv_timing *stages, uint64_t *elapsed_ns_p)
{
    int rc = announce(exchange, RUN, rounds);
    uint64_t start_ns = sv_now_ns();
    if (rc == SV_OK)
        rc = sv_bench_end_run(&exchange->end, rounds, times_ns, stages);
    *elapsed_ns_p = sv_max(sv_now_ns() - start_ns, 1);
    return rc;
}

/* Doubles its rounds until they last long enough to choose by, or are as many as were asked for. */
static int warm_up(struct exchange *exchange, int *rounds_p)
{
    int asked = exchange->end.options->rounds, most = asked != 0 ? asked : SV_BENCH_MAX_ROUNDS;
    for (int rounds = exchange->end.options->depth;; rounds *= 2) {
        uint64_t elapsed_ns;
        int rc = direct_rounds(exchange, rounds, NULL, NULL, &elapsed_ns);
        if (rc != SV_OK || rounds >= most || elapsed_ns >= WARM_MS * SV_NS_PER_MS) {
            uint64_t fitting = TARGET_MS * SV_NS_PER_MS * (uint64_t)rounds / elapsed_ns;
            *rounds_p = asked != 0 ? asked : (int)sv_max(MIN_CHOSEN_ROUNDS, sv_min(fitting, most));
            return rc;
        }
    }
}

/* The stages are read in rounds of their own: with several calls in flight, no moment of the timed
 * rounds is outside them all. */
static int measure(struct exchange *exchange, struct sv_bench_calls *calls)
{
    size_t time_bytes = (size_t)calls->rounds * sizeof *calls->times_ns;
    calls->stage_rounds =
        (int)sv_min(sv_div_up(calls->rounds, TIMED_PER_STAGE_ROUND), SV_BENCH_MAX_STAGE_ROUNDS);
    calls->times_ns = malloc(time_bytes);
    calls->stages = calloc((size_t)calls->stage_rounds, sizeof *calls->stages);
    if (calls->times_ns == NULL || calls->stages == NULL)
        return sv_fail_memory();
    memset(calls->times_ns, 0xff, time_bytes); /* so that no page fault is timed */
    uint64_t unused_ns;
    int rc = direct_rounds(exchange, calls->stage_rounds, NULL, calls->stages, &unused_ns);
    return rc == SV_OK
               ? direct_rounds(exchange, calls->rounds, calls->times_ns, NULL, &calls->elapsed_ns)
               : rc;
}

static int direct(struct exchange *exchange, struct sv_bench_calls *calls)
{
    const char *trace = exchange->end.options->trace;
    int rc = trace != NULL ? sv_bench_check_output(trace) : SV_OK;
    if (rc == SV_OK)
        rc = direct_checks(exchange);
    if (rc == SV_OK)
        rc = warm_up(exchange, &calls->rounds);
    if (rc == SV_OK)
        rc = measure(exchange, calls);
    if (rc == SV_OK && trace != NULL)
        rc = sv_channel_save_trace(exchange->end.channel, trace);
    if (rc == SV_OK)
        rc = direct_checks(exchange);
    return rc == SV_OK ? announce(exchange, STOP, 0) : rc;
}

static int follow(struct exchange *exchange)
{
    struct order order = { 0 };
    int rc = SV_OK;
    while (rc == SV_OK && order.action != STOP) {
        rc = agree(exchange, &order);
        if (rc == SV_OK)
            rc = obey(exchange, &order);
    }
    return rc;
}

static int verdict(const struct exchange *exchange)
{
    if (exchange->end.wrong != NULL)
        return sv_fail_with(exchange->end.wrong);
    if (exchange->wrong_server != SV_UNSET)
        return sv_fail(SV_EMISMATCH, "server %d got a wrong request", exchange->wrong_server);
    return SV_OK;
}

static int run(const struct sv_bench_options *options, struct sv_node *node)
{
    struct exchange exchange;
    struct sv_bench_calls calls = { 0 };
    int rc = exchange_open(options, node, NULL, &exchange);
    if (rc == SV_OK)
        rc = sv_node_rank(node) == 0 ? direct(&exchange, &calls) : follow(&exchange);
    if (rc == SV_OK)
        rc = sv_bench_vans(node, &calls.vans);
    if (rc == SV_OK)
        rc = sv_bench_conclude_exchange(options, node, &calls, sv_error_of(verdict(&exchange)));
    free(calls.stages);
    free(calls.times_ns);
    return exchange_close(&exchange, sv_error_of(rc));
}

static int serve_orders(struct exchange *exchange)
{
    for (struct order order = { 0 };;) {
        int rc = sv_channel_wait(exchange->orders, 0, SV_WAIT_DEFAULT);
        if (rc == SV_ECLOSED && order.action == STOP)
            return verdict(exchange);
        if (rc == SV_OK)
            rc = read_order(exchange, 0, &order);
        order.wrong = exchange->end.wrong != NULL;
        if (rc == SV_OK)
            rc = send_order(exchange, order);
        if (rc == SV_OK)
            rc = obey(exchange, &order);
        if (rc != SV_OK)
            return rc;
    }
}

static int serve(const struct sv_bench_options *options, struct sv_server *server)
{
    struct exchange exchange;
    int rc = exchange_open(options, NULL, server, &exchange);
    return exchange_close(&exchange, sv_error_of(rc == SV_OK ? serve_orders(&exchange) : rc));
}

const struct sv_bench sv_bench_exchange = {
    .name = "exchange",
    .summary = "call servers and wait for their answers",
    .help = help,
    .letters = "wshcCDEHJMNPRVX",
    .check_options = check_options,
    .check_files = check_files,
    .run = run,
    .serve = serve,
};
