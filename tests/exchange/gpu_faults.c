/* The edges and the failures of GPU channels, on channels that echo one tensor. */
#include "tests/exchange/gpu_faults.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "src/kernels/reduce.h"

enum {
    KEY = 7,
    BYTES = 100000,
    PIECES = 4,        /* of BYTES, in each buffer */
    SETTLE_US = 50000, /* in which a stream that is free would have moved on */
    RELEASE_LIMIT_MS = 2000,
    BACKGROUND = 999, /* the seed of bytes that nothing should touch */
};

/* One end of a channel between one worker and the servers from rank 0 up. Slot i of a server
 * receives into piece i of `in`; a worker gets server i's answer there. */
struct lane {
    struct member *member;
    struct sv_channel *channel;
    void *stream, *graph;
    char *out, *in, *image;
    uint32_t *passed; /* set behind the work that a test expects to be held */
    int worker, servers;
};

static struct sv_parcel parcel_of(void *data, uint64_t bytes)
{
    return (struct sv_parcel){ KEY, SV_EVERY, SV_UINT8, 1, { bytes }, data };
}

static struct sv_place place_of(void *data, uint64_t bytes)
{
    return (struct sv_place){ KEY, SV_EVERY, data, bytes };
}

static int open_channel(struct lane *lane, const char *name, char *places)
{
    const struct sv_place slots[] = { place_of(places, BYTES), place_of(places + BYTES, BYTES) };
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.depth = SV_COUNT_OF(slots);
    opts.request_bytes = opts.answer_bytes = BYTES;
    opts.workers = &lane->worker;
    opts.worker_count = 1;
    opts.servers = (const int[]){ 0, 1 };
    opts.server_count = lane->servers;
    if (!member_works(lane->member)) {
        opts.places = slots;
        opts.place_count = 1;
    }
    return member_open(lane->member, name, opts, &lane->channel);
}

static struct lane lane_open(struct member *member, const char *name, int worker, int servers)
{
    struct lane lane = {
        .member = member,
        .stream = member->stream,
        .out = member_alloc(member, false, PIECES * BYTES),
        .in = member_alloc(member, false, PIECES * BYTES),
        .image = member_alloc_image(member, BYTES),
        .passed = member_alloc_image(member, sizeof(uint32_t)),
        .worker = worker,
        .servers = servers,
    };
    must(open_channel(&lane, name, lane.in));
    return lane;
}

static struct lane begin_pair(struct member *member, const char *scene)
{
    member_begin(member, scene);
    member_meet(member);
    return lane_open(member, scene, 0, 1);
}

static void lane_close(struct lane *lane)
{
    struct member *member = lane->member;
    must(sv_channel_close(lane->channel));
    member->rig.ops->graph_close(member->rig.gpu, lane->graph);
    member_free(member, false, lane->out);
    member_free(member, false, lane->in);
    member_free_image(member, lane->image);
    member_free_image(member, lane->passed);
}

static void end_pair(struct lane *lane)
{
    member_meet(lane->member);
    lane_close(lane);
}

static void fill(struct lane *lane, char *piece, uint64_t seed)
{
    pattern_write(lane->image, BYTES, seed);
    rig_copy(&lane->member->rig, piece, lane->image, BYTES);
}

/* The piece begins with so many bytes of this seed, and has the background after them. */
static void check(struct lane *lane, const char *piece, uint64_t bytes, uint64_t seed)
{
    rig_copy(&lane->member->rig, lane->image, piece, BYTES);
    uint64_t at = pattern_match(lane->image, bytes, seed);
    if (at == bytes) {
        pattern_write(lane->image, bytes, BACKGROUND);
        at = pattern_match(lane->image, BYTES, BACKGROUND);
    }
    ck_assert_msg(at == BYTES, "%s %d: byte %ju is wrong, where %ju of seed %ju should have come",
                  sv_role_name(lane->member->role), lane->member->rank, (uintmax_t)at,
                  (uintmax_t)bytes, (uintmax_t)seed);
}

static int call(struct lane *lane, struct sv_parcel parcel, struct sv_place place)
{
    return sv_channel_call(lane->channel, 0, &parcel, 1, &place, 1, lane->stream);
}

static int answer(struct lane *lane, struct sv_parcel parcel)
{
    return sv_channel_answer(lane->channel, 0, SV_EVERY, &parcel, 1, lane->stream);
}

static void wait_on_stream(struct lane *lane, int slot)
{
    must(sv_channel_wait_stream(lane->channel, slot, lane->stream));
}

static void echo(struct lane *lane, uint64_t bytes)
{
    member_copy(lane->member, lane->stream, lane->out, lane->in, bytes);
    must(answer(lane, parcel_of(lane->out, bytes)));
}

/* Put one round trip on the stream: as a replay, if the lane has a graph. */
static void step(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    if (lane->graph != NULL) {
        must(rig->ops->graph_launch(rig->gpu, lane->graph, lane->stream));
    } else if (member_works(lane->member)) {
        must(call(lane, parcel_of(lane->out, BYTES), place_of(lane->in, BYTES)));
        wait_on_stream(lane, 0);
    } else {
        wait_on_stream(lane, 0);
        echo(lane, BYTES);
    }
}

static void capture_step(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    must(rig->ops->capture_begin(rig->gpu, lane->stream));
    step(lane);
    must(rig->ops->capture_end(rig->gpu, lane->stream, &lane->graph));
}

static void finish(struct lane *lane)
{
    member_sync(lane->member, lane->stream);
    must(sv_channel_status(lane->channel));
}

static void check_round_trips(struct lane *lane, int count)
{
    const bool works = member_works(lane->member);
    for (int seed = 1; seed <= count; seed++) {
        if (works)
            fill(lane, lane->out, seed);
        step(lane);
        finish(lane);
        for (int server = 0; server < lane->servers && works; server++)
            check(lane, lane->in + server * BYTES, BYTES, seed);
    }
}

static void assert_held(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    must(rig->ops->stream_set_flag(rig->gpu, lane->stream, lane->passed, 1));
    usleep(SETTLE_US);
    must(sv_channel_status(lane->channel));
    ck_assert_msg(__atomic_load_n(lane->passed, __ATOMIC_ACQUIRE) == 0,
                  "the stream of %s %d did not wait", sv_role_name(lane->member->role),
                  lane->member->rank);
}

/* After assert_held. Nothing here calls the library, whose own thread must do the releasing. */
static void assert_released(struct lane *lane)
{
    uint64_t begun_ns = sv_now_ns();
    rig_await_flag(lane->passed, 1);
    uint64_t waited_ms = (sv_now_ns() - begun_ns) / SV_NS_PER_MS;
    printf("          a stream was released after %ju ms\n", (uintmax_t)waited_ms);
    fflush(stdout);
    ck_assert_uint_le(waited_ms, RELEASE_LIMIT_MS);
}

static void assert_gpu_works(struct lane *lane)
{
    struct rig *rig = &lane->member->rig;
    char *from = lane->out + (PIECES - 1) * BYTES, *to = lane->in + (PIECES - 1) * BYTES;
    const struct sv_operand in = { from, 0, SV_UINT8 }, out = { to, 0, SV_UINT8 };
    const struct sv_reduction copy = sv_conversion(&in, &out, BYTES);
    uint64_t seed = (uint64_t)lane->servers + 100;
    fill(lane, from, seed);
    must(sv_reduce_gpu(rig->gpu, lane->stream, &copy));
    must(rig->ops->sync(rig->gpu));
    check(lane, to, BYTES, seed);
}

/* The peer has gone. */
static void assert_survives(struct lane *lane, int status, enum sv_role role, int rank)
{
    assert_released(lane);
    for (int i = 0; i < 10 && lane->graph != NULL; i++)
        step(lane);
    assert_gpu_works(lane);
    assert_fails(sv_channel_status(lane->channel), status, sv_role_name(role));
    assert_blames(role, rank);
}

static void await_death(void)
{
    for (;;)
        pause();
}

void call_on_a_busy_slot(struct member *member)
{
    struct lane lane = begin_pair(member, "calls on a busy slot");
    if (member_works(member)) {
        for (int i = 0; i < PIECES; i++)
            fill(&lane, lane.out + i * BYTES, i);
        for (int at = 0; at < PIECES * BYTES; at += BYTES)
            must(call(&lane, parcel_of(lane.out + at, BYTES), place_of(lane.in + at, BYTES)));
        assert_held(&lane);
        member_meet(member);
        wait_on_stream(&lane, 0);
        finish(&lane);
        for (int i = 0; i < PIECES; i++)
            check(&lane, lane.in + i * BYTES, BYTES, i);
    } else {
        member_meet(member);
        for (int i = 0; i < PIECES; i++) {
            must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
            check(&lane, lane.in, BYTES, i);
            echo(&lane, BYTES);
        }
    }
    end_pair(&lane);
}

void send_less_than_a_place_holds(struct member *member)
{
    struct lane lane = begin_pair(member, "short requests and answers");
    const uint64_t sizes[] = { BYTES, 1001, 0, BYTES - 1, 1, 70000 };
    lane.stream = NULL; /* the default stream serves as well as any */
    for (size_t i = 0; i < 2 * SV_COUNT_OF(sizes); i++) {
        const uint64_t bytes = sizes[i % SV_COUNT_OF(sizes)];
        fill(&lane, lane.in, BACKGROUND);
        member_meet(member);
        if (member_works(member)) {
            fill(&lane, lane.out, i);
            must(call(&lane, parcel_of(lane.out, bytes), place_of(lane.in, BYTES)));
        }
        if (i < SV_COUNT_OF(sizes)) {
            must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        } else {
            wait_on_stream(&lane, 0);
            finish(&lane);
        }
        check(&lane, lane.in, bytes, i);
        if (!member_works(member))
            echo(&lane, bytes);
        member_meet(member);
    }
    end_pair(&lane);
}

void offer_host_pointers(struct member *member)
{
    static char host[2 * BYTES];
    struct lane lane = begin_pair(member, "host pointers"), other = lane;
    if (member_works(member)) {
        assert_fails(call(&lane, parcel_of(host, BYTES), place_of(lane.in, BYTES)), SV_EINVAL,
                     "host memory");
        assert_fails(call(&lane, parcel_of(lane.out, BYTES), place_of(lane.image, BYTES)),
                     SV_EINVAL, "host memory");
        check_round_trips(&lane, 1);
    } else {
        assert_fails(open_channel(&other, "host places", host), SV_EINVAL, "host memory");
        must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        assert_fails(answer(&lane, parcel_of(host, BYTES)), SV_EINVAL, "host memory");
        echo(&lane, BYTES);
    }
    end_pair(&lane);
}

static void answer_too_much(struct member *member, bool in_graph)
{
    struct lane lane = begin_pair(member, in_graph ? "too large an answer from a graph"
                                                   : "too large an answer on a stream");
    if (in_graph && !member_works(member))
        capture_step(&lane);
    check_round_trips(&lane, 1);
    if (member_works(member))
        fill(&lane, lane.in, BACKGROUND);
    else
        step(&lane);
    member_meet(member);
    if (member_works(member)) {
        must(call(&lane, parcel_of(lane.out, BYTES), place_of(lane.in, BYTES - 1)));
        int rc = sv_channel_wait_stream(lane.channel, 0, lane.stream);
        if (rc != SV_EMISMATCH) /* the answer may have come already */
            must(rc);
    }
    member_sync(member, lane.stream);
    member_meet(member); /* a server's stream need not outlast its answer */
    char size[32];
    snprintf(size, sizeof(size), "%d bytes", BYTES);
    ck_assert_int_ne(sv_channel_status(lane.channel), SV_OK);
    assert_error_says(size);
    assert_error_says("place");
    if (member_works(member))
        check(&lane, lane.in, 0, 0);
    end_pair(&lane);
}

void answer_more_than_a_place_holds(struct member *member)
{
    answer_too_much(member, false);
    answer_too_much(member, true);
}

static void cancel_at(struct member *member, enum sv_role canceller)
{
    struct lane lane =
        begin_pair(member, canceller == SV_ROLE_WORKER ? "a worker cancels" : "a server cancels");
    check_round_trips(&lane, 1);
    if (member_works(member))
        step(&lane);
    else
        wait_on_stream(&lane, 1);
    assert_held(&lane);
    member_meet(member);
    if (member->role == canceller)
        sv_channel_cancel(lane.channel);
    assert_released(&lane);
    if (member->role == canceller)
        ck_assert_int_eq(sv_channel_status(lane.channel), SV_ECANCELED);
    ck_assert_int_ne(sv_channel_status(lane.channel), SV_OK);
    assert_error_says("cancel");
    assert_gpu_works(&lane);
    end_pair(&lane);
}

void cancel_at_each_end(struct member *member)
{
    cancel_at(member, SV_ROLE_WORKER);
    cancel_at(member, SV_ROLE_SERVER);
}

/* The tensor is not from sv_alloc, so a stream that the server cannot see has to copy it. */
void answer_and_close_at_once(struct member *member)
{
    struct lane lane =
        begin_pair(member, "a server closes straight after an answer with no stream");
    fill(&lane, lane.out, member->role);
    if (member_works(member)) {
        step(&lane);
        finish(&lane);
        check(&lane, lane.in, BYTES, SV_ROLE_SERVER);
    } else {
        must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        lane.stream = SV_NO_STREAM;
        must(answer(&lane, parcel_of(lane.out, BYTES)));
    }
    lane_close(&lane);
}

void close_before_another_is_answered(struct member *member)
{
    member_begin(member, "a worker closes while a stream has yet to answer another");
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    struct sv_channel *channel;
    must(member_open(member, "early", opts, &channel));
    if (member_works(member)) {
        must(sv_channel_call(channel, 0, NULL, 0, NULL, 0, member->stream));
        must(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
        must(sv_channel_close(channel));
        if (member->rank == 0)
            job_meet(member, 2);
        return;
    }
    uint32_t *go = member_alloc_image(member, sizeof(*go));
    *go = 0;
    must(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    must(sv_channel_answer(channel, 0, 0, NULL, 0, SV_NO_STREAM));
    must(member->rig.ops->stream_wait_flag(member->rig.gpu, member->stream, go, 1));
    must(sv_channel_answer(channel, 0, 1, NULL, 0, member->stream));
    job_meet(member, 2);
    int early = sv_channel_wait(channel, 0, SETTLE_US / 1000);
    __atomic_store_n(go, 1, __ATOMIC_RELEASE);
    ck_assert_int_eq(early, SV_ETIMEDOUT);
    assert_fails(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT), SV_ECLOSED, "worker");
    must(sv_channel_close(channel));
    member_free_image(member, go);
}

void leave_calls_unanswered(struct member *member)
{
    struct lane direct = begin_pair(member, "unanswered calls");
    struct lane replayed = lane_open(member, "unanswered replays", 0, 1);
    struct lane *lanes[] = { &direct, &replayed };
    if (member_works(member)) {
        replayed.stream = member->rig.stream; /* so that both time out together */
        capture_step(&replayed);
        uint64_t earliest_ns = sv_deadline_ns(UNANSWERED_TIMEOUT_MS);
        for (size_t i = 0; i < SV_COUNT_OF(lanes); i++)
            step(lanes[i]);
        for (size_t i = 0; i < SV_COUNT_OF(lanes); i++) {
            member_sync(member, lanes[i]->stream);
            ck_assert_uint_ge(sv_now_ns(), earliest_ns);
            assert_fails(sv_channel_status(lanes[i]->channel), SV_ETIMEDOUT, "server 0");
        }
        assert_gpu_works(&direct);
    }
    end_pair(&direct);
    end_pair(&replayed);
}

/* Server 0 answers, and must not be blamed. */
static void kill_under_a_stream(struct member *member)
{
    member_begin(member, "a server is killed while a stream waits");
    struct lane lane = lane_open(member, "stream", 0, 2);
    check_round_trips(&lane, 2);
    if (member_works(member) || member->rank == 0)
        step(&lane);
    if (member_works(member))
        assert_held(&lane);
    else
        member_sync(member, lane.stream);
    member_meet(member);
    if (member_works(member)) {
        ck_assert_int_eq(kill(member->pids->servers[1], SIGKILL), 0);
        assert_survives(&lane, SV_EPEERLOST, SV_ROLE_SERVER, 1);
        assert_fails(call(&lane, parcel_of(lane.out, BYTES), place_of(lane.in, BYTES)),
                     SV_EPEERLOST, "server 1");
    } else if (member->rank == 1) {
        await_death();
    }
    job_meet(member, 2);
    lane_close(&lane);
}

static void kill_under_a_graph(struct member *member)
{
    member_begin(member, "a server is killed while a graph replays");
    struct lane lane = lane_open(member, "graph", 0, 1);
    capture_step(&lane);
    check_round_trips(&lane, 3);
    for (int i = 0; i < (member_works(member) ? 35 : 30); i++)
        step(&lane);
    job_meet(member, 2);
    if (!member_works(member))
        await_death();
    assert_held(&lane);
    ck_assert_int_eq(kill(member->pids->servers[0], SIGKILL), 0);
    assert_survives(&lane, SV_EPEERLOST, SV_ROLE_SERVER, 0);
    lane_close(&lane);
}

void kill_a_bystander(struct member *member)
{
    member_begin(member, "a server whose memory is still mapped is killed while a stream waits");
    struct lane lane = lane_open(member, "both", 0, 2);
    check_round_trips(&lane, 1);
    end_pair(&lane);
    if (!member_works(member) && member->rank == 1)
        await_death();
    lane = lane_open(member, "other", 0, 1);
    if (member_works(member)) {
        step(&lane);
        assert_held(&lane);
        ck_assert_int_eq(kill(member->pids->servers[1], SIGKILL), 0);
        usleep(300000); /* for the engine to take its link down */
    }
    job_meet(member, 2);
    if (!member_works(member))
        step(&lane);
    finish(&lane);
    job_meet(member, 2);
    lane_close(&lane);
}

void kill_servers(struct member *member)
{
    kill_under_a_stream(member);
    kill_under_a_graph(member);
}

static void lose_worker(struct member *member, int worker, bool killed)
{
    const char *scene = killed ? "a worker is killed while a server's graph waits"
                               : "a worker closes while a server's graph waits";
    member_begin(member, scene);
    if (member_works(member) && member->rank != worker) {
        member_meet(member);
        return;
    }
    struct lane lane = lane_open(member, scene, worker, 1);
    capture_step(&lane);
    check_round_trips(&lane, 3);
    if (!member_works(member)) {
        for (int i = 0; i < 5; i++)
            step(&lane);
        assert_held(&lane);
    }
    member_meet(member);
    if (member_works(member) && killed)
        await_death();
    if (!member_works(member)) {
        if (killed)
            ck_assert_int_eq(kill(member->pids->workers[worker], SIGKILL), 0);
        assert_survives(&lane, killed ? SV_EPEERLOST : SV_ECLOSED, SV_ROLE_WORKER, worker);
    }
    lane_close(&lane);
}

void lose_workers(struct member *member)
{
    lose_worker(member, 0, false);
    lose_worker(member, 1, true);
}
