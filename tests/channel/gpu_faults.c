/* The edges and the failures of GPU channels. */
#include "tests/channel/gpu_faults.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

#include "tests/channel/gpu_lane.h"

/* The peer has gone. */
static void assert_survives(struct lane *lane, int status, enum sv_role role, int rank)
{
    assert_released(lane);
    for (int i = 0; i < 10 && lane->graph != NULL; i++)
        lane_step(lane);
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
    struct lane lane = lane_begin_pair(member, "calls on a busy slot");
    if (member_works(member)) {
        for (int i = 0; i < PIECES; i++)
            lane_fill(&lane, lane.out + i * BYTES, i);
        for (int at = 0; at < PIECES * BYTES; at += BYTES)
            must(lane_call(&lane, lane_parcel(lane.out + at, BYTES),
                           lane_place(lane.in + at, BYTES)));
        assert_held(&lane);
        member_meet(member);
        lane_wait_on_stream(&lane, 0);
        lane_finish(&lane);
        for (int i = 0; i < PIECES; i++)
            lane_check(&lane, lane.in + i * BYTES, BYTES, i);
    } else {
        member_meet(member);
        for (int i = 0; i < PIECES; i++) {
            must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
            lane_check(&lane, lane.in, BYTES, i);
            lane_echo(&lane, BYTES);
        }
    }
    lane_end_pair(&lane);
}

void send_less_than_a_place_holds(struct member *member)
{
    struct lane lane = lane_begin_pair(member, "short requests and answers");
    const uint64_t sizes[] = { BYTES, 1001, 0, BYTES - 1, 1, 70000 };
    lane.stream = NULL; /* the default stream serves as well as any */
    for (size_t i = 0; i < 2 * SV_COUNT_OF(sizes); i++) {
        const uint64_t bytes = sizes[i % SV_COUNT_OF(sizes)];
        lane_fill(&lane, lane.in, BACKGROUND);
        member_meet(member);
        if (member_works(member)) {
            lane_fill(&lane, lane.out, i);
            must(lane_call(&lane, lane_parcel(lane.out, bytes), lane_place(lane.in, BYTES)));
        }
        if (i < SV_COUNT_OF(sizes)) {
            must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        } else {
            lane_wait_on_stream(&lane, 0);
            lane_finish(&lane);
        }
        lane_check(&lane, lane.in, bytes, i);
        if (!member_works(member))
            lane_echo(&lane, bytes);
        member_meet(member);
    }
    lane_end_pair(&lane);
}

void offer_host_pointers(struct member *member)
{
    static char host[2 * BYTES];
    struct lane lane = lane_begin_pair(member, "host pointers"), other = lane;
    if (member_works(member)) {
        assert_fails(lane_call(&lane, lane_parcel(host, BYTES), lane_place(lane.in, BYTES)),
                     SV_EINVAL, "host memory");
        assert_fails(lane_call(&lane, lane_parcel(lane.out, BYTES), lane_place(lane.image, BYTES)),
                     SV_EINVAL, "host memory");
        lane_check_round_trips(&lane, 1);
    } else {
        assert_fails(lane_open_channel(&other, "host places", host), SV_EINVAL, "host memory");
        must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        assert_fails(lane_answer(&lane, lane_parcel(host, BYTES)), SV_EINVAL, "host memory");
        lane_echo(&lane, BYTES);
    }
    lane_end_pair(&lane);
}

static void answer_too_much(struct member *member, bool in_graph)
{
    struct lane lane = lane_begin_pair(member, in_graph ? "too large an answer from a graph"
                                                        : "too large an answer on a stream");
    if (in_graph && !member_works(member))
        lane_capture_step(&lane);
    lane_check_round_trips(&lane, 1);
    if (member_works(member))
        lane_fill(&lane, lane.in, BACKGROUND);
    else
        lane_step(&lane);
    member_meet(member);
    if (member_works(member)) {
        must(lane_call(&lane, lane_parcel(lane.out, BYTES), lane_place(lane.in, BYTES - 1)));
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
        lane_check(&lane, lane.in, 0, 0);
    lane_end_pair(&lane);
}

void answer_more_than_a_place_holds(struct member *member)
{
    answer_too_much(member, false);
    answer_too_much(member, true);
}

static void cancel_at(struct member *member, enum sv_role canceller)
{
    struct lane lane = lane_begin_pair(member, canceller == SV_ROLE_WORKER ? "a worker cancels"
                                                                           : "a server cancels");
    lane_check_round_trips(&lane, 1);
    if (member_works(member))
        lane_step(&lane);
    else
        lane_wait_on_stream(&lane, 1);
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
    lane_end_pair(&lane);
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
        lane_begin_pair(member, "a server closes straight after an answer with no stream");
    lane_fill(&lane, lane.out, member->role);
    if (member_works(member)) {
        lane_step(&lane);
        lane_finish(&lane);
        lane_check(&lane, lane.in, BYTES, SV_ROLE_SERVER);
    } else {
        must(sv_channel_wait(lane.channel, 0, SV_WAIT_DEFAULT));
        lane.stream = SV_NO_STREAM;
        must(lane_answer(&lane, lane_parcel(lane.out, BYTES)));
    }
    lane_close(&lane);
}

/* The other end is late, so that this one's stream has every step left when it closes. */
static void close_ahead_at(struct member *member, enum sv_role closer, bool in_graph)
{
    struct lane lane = lane_begin_pair(member, "an end closes ahead of its stream");
    if (in_graph)
        lane_capture_step(&lane);
    if (member_works(member)) {
        lane_fill(&lane, lane.in, BACKGROUND);
        lane_fill(&lane, lane.out, 1);
    }
    member_meet(member);
    if (member->role != closer)
        usleep(SETTLE_US);
    for (int i = 0; i < 3; i++)
        lane_step(&lane);
    must(sv_channel_close(lane.channel));
    lane.channel = NULL;
    if (member_works(member))
        lane_check(&lane, lane.in, BYTES, 1);
    lane_end_pair(&lane);
}

void close_ahead_of_the_stream(struct member *member)
{
    for (int in_graph = 0; in_graph < 2; in_graph++) {
        close_ahead_at(member, SV_ROLE_SERVER, in_graph);
        close_ahead_at(member, SV_ROLE_WORKER, in_graph);
    }
}

void close_with_an_answer_that_nobody_asks_for(struct member *member)
{
    struct lane lane = lane_begin_pair(member, "a server closes, and no request comes");
    if (member_works(member)) {
        must(sv_channel_call(lane.channel, 1, NULL, 0, NULL, 0, lane.stream)); /* another slot */
        assert_fails(sv_channel_wait(lane.channel, 1, SV_WAIT_FOREVER), SV_EPEERLOST,
                     "have not moved");
    } else {
        lane_step(&lane);
        assert_fails(sv_channel_close(lane.channel), SV_ETIMEDOUT, "cancel the channel first");
        lane.channel = NULL;
    }
    lane_close(&lane);
}

static void sum_alone(struct member *member, void *data)
{
    struct sv_group *group;
    struct sv_task *task;
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.in = collective.out = data;
    collective.count = BYTES / sizeof(float);
    collective.memory = SV_MEMORY_GPU;
    must(sv_group_open(member->node, NULL, 0, &group));
    must(sv_group_post(group, &collective, &task));
    must(sv_task_finish(task));
    sv_group_close(group);
}

/* The request follows a sum, whose kernel the server's free would hold up behind a parked stream.
 */
void use_the_store_beside_a_channel(struct member *member)
{
    struct lane lane = lane_begin_pair(member, "a server frees memory while the store needs it");
    void *spare = member_alloc(member, false, 4 * SV_MIB);
    if (member_works(member))
        sum_alone(member, spare);
    member_meet(member);
    if (member_works(member)) {
        usleep(SETTLE_US);
        sum_alone(member, spare);
        lane_fill(&lane, lane.out, 1);
    }
    lane_step(&lane);
    member_free(member, false, spare);
    lane_finish(&lane);
    if (member_works(member))
        lane_check(&lane, lane.in, BYTES, 1);
    lane_end_pair(&lane);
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
    struct lane direct = lane_begin_pair(member, "unanswered calls");
    struct lane replayed = lane_open(member, "unanswered replays", 0, 1);
    struct lane *lanes[] = { &direct, &replayed };
    if (member_works(member)) {
        replayed.stream = member->rig.stream; /* so that both time out together */
        lane_capture_step(&replayed);
        uint64_t earliest_ns = sv_deadline_ns(UNANSWERED_TIMEOUT_MS);
        for (size_t i = 0; i < SV_COUNT_OF(lanes); i++)
            lane_step(lanes[i]);
        for (size_t i = 0; i < SV_COUNT_OF(lanes); i++) {
            member_sync(member, lanes[i]->stream);
            ck_assert_uint_ge(sv_now_ns(), earliest_ns);
            assert_fails(sv_channel_status(lanes[i]->channel), SV_ETIMEDOUT, "server 0");
        }
        assert_gpu_works(&direct);
    }
    lane_end_pair(&direct);
    lane_end_pair(&replayed);
}

/* Server 0 answers, and must not be blamed. */
static void kill_under_a_stream(struct member *member)
{
    member_begin(member, "a server is killed while a stream waits");
    struct lane lane = lane_open(member, "stream", 0, 2);
    lane_check_round_trips(&lane, 2);
    if (member_works(member) || member->rank == 0)
        lane_step(&lane);
    if (member_works(member))
        assert_held(&lane);
    else
        member_sync(member, lane.stream);
    member_meet(member);
    if (member_works(member)) {
        ck_assert_int_eq(kill(member->pids->servers[1], SIGKILL), 0);
        assert_survives(&lane, SV_EPEERLOST, SV_ROLE_SERVER, 1);
        assert_fails(lane_call(&lane, lane_parcel(lane.out, BYTES), lane_place(lane.in, BYTES)),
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
    lane_capture_step(&lane);
    lane_check_round_trips(&lane, 3);
    for (int i = 0; i < (member_works(member) ? 35 : 30); i++)
        lane_step(&lane);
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
    lane_check_round_trips(&lane, 1);
    lane_end_pair(&lane);
    if (!member_works(member) && member->rank == 1)
        await_death();
    lane = lane_open(member, "other", 0, 1);
    if (member_works(member)) {
        lane_step(&lane);
        assert_held(&lane);
        ck_assert_int_eq(kill(member->pids->servers[1], SIGKILL), 0);
        usleep(300000); /* for the engine to take its link down */
    }
    job_meet(member, 2);
    if (!member_works(member))
        lane_step(&lane);
    lane_finish(&lane);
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
    lane_capture_step(&lane);
    lane_check_round_trips(&lane, 3);
    if (!member_works(member)) {
        for (int i = 0; i < 5; i++)
            lane_step(&lane);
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
