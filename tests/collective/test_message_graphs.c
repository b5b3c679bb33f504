/* Sends and receives of GPU memory are captured in graphs, and replayed. */
#include <signal.h>

#include "tests/collective/message_rig.h"

static void begin_capture(const struct member *me)
{
    assert_ok(me->ops->capture_begin(me->gpu, me->stream));
}

static void *end_capture(const struct member *me)
{
    void *graph;
    assert_ok(me->ops->capture_end(me->gpu, me->stream, &graph));
    return graph;
}

static void launch(const struct member *me, void *graph)
{
    assert_ok(me->ops->graph_launch(me->gpu, graph, me->stream));
}

/* Each member passes on what it holds. */
static void shift(const struct member *me, struct buffer held, struct buffer in,
                  struct sv_task **tasks)
{
    tasks[0] = receive(me, in);
    tasks[1] = send_on(me, held);
    awaited(me, tasks[0]);
    awaited(me, tasks[1]);
    copy_on_stream(me, held, in);
}

static void *capture_shift(const struct member *me, struct buffer held, struct buffer in)
{
    struct sv_task *tasks[2];
    begin_capture(me);
    shift(me, held, in, tasks);
    assert_ok(sv_task_finish(tasks[0]));
    assert_ok(sv_task_finish(tasks[1]));
    return end_capture(me);
}

/* Two rings of messages of one tag and size, in an order that all members draw alike. Each member
 * chooses alone whether it replays one or posts it, and enqueues all before it waits. */
static void mix_replays(struct worker *worker)
{
    enum {
        STEPS = 40,
    };
    struct member me = member_of(worker);
    struct buffer held[2], in[2];
    void *graphs[2];
    int shifts[2] = { 0 };
    for (int i = 0; i < 2; i++) {
        held[i] = on_gpu(&me, LARGE / 10, 100 * i + me.rank);
        in[i] = on_gpu(&me, LARGE / 10, POISON);
        graphs[i] = capture_shift(&me, held[i], in[i]);
    }
    struct sv_task *tasks[STEPS][2] = { 0 };
    uint64_t common = 1, own = 2 + (uint64_t)me.rank;
    if (me.rank == 0)
        meet(&me);
    for (int step = 0; step < STEPS; step++) {
        int ring = (int)(random_next(&common) % 2);
        shifts[ring]++;
        if (random_next(&own) % 3 == 0)
            shift(&me, held[ring], in[ring], tasks[step]);
        else
            launch(&me, graphs[ring]);
    }
    if (me.rank != 0)
        meet(&me);
    free_and_load(&me);
    for (int i = 0; i < 2; i++) {
        int origin = (me.rank + shifts[i] * (worker->workers - 1)) % worker->workers;
        expect(&me, held[i], 100 * i + origin);
        me.ops->graph_close(me.gpu, graphs[i]);
    }
    for (int step = 0; step < STEPS; step++)
        for (int i = 0; i < 2 && tasks[step][i] != NULL; i++)
            assert_ok(sv_task_finish(tasks[step][i]));
    meet(&me);
    sv_group_close(me.group);
    ck_assert_uint_eq(held_bytes(&me), 0);
}

START_TEST(replays_and_posts_meet_in_the_order_of_the_stream)
{
    job_run(plan_on("AAB"), mix_replays);
}
END_TEST

/* Member 1 enqueues sends in another order than it has captured them in, ahead of any receive. */
static void replay_in_another_order(struct worker *worker)
{
    const int order[] = { 2, 1, 0, 0, 2, 1, 1, 0 };
    struct member me = member_of(worker);
    struct buffer data[3];
    void *graphs[3];
    for (int i = 0; i < 3; i++)
        data[i] = buffer_in(&me, me.rank == 1, SMALL, 10 * i * me.rank);
    for (int i = 0; i < 3 && me.rank == 1; i++) {
        begin_capture(&me);
        sv_task_free(send_on(&me, data[i]));
        graphs[i] = end_capture(&me);
    }
    for (size_t i = 0; i < SV_COUNT_OF(order) && me.rank == 1; i++)
        launch(&me, graphs[order[i]]);
    meet(&me);
    for (size_t i = 0; i < SV_COUNT_OF(order) && me.rank == 0; i++) {
        assert_ok(sv_task_finish(receive(&me, data[0])));
        expect(&me, data[0], 10 * order[i]);
    }
    meet(&me);
    for (int i = 0; i < 3 && me.rank == 1; i++)
        me.ops->graph_close(me.gpu, graphs[i]);
}

START_TEST(replayed_sends_keep_their_order_and_their_bytes_for_a_late_host_receive)
{
    job_run(plan_on("AA"), replay_in_another_order);
}
END_TEST

static void *capture_on_group_stream(const struct member *me, struct sv_collective collective)
{
    void *stream, *event;
    assert_ok(sv_group_stream(me->group, &stream));
    assert_ok(me->ops->event_open(me->gpu, &event));
    collective.ends_on = SV_ENDS_ON_GROUP_STREAM;
    begin_capture(me);
    sv_task_free(post(me, collective));
    assert_ok(me->ops->event_record(me->gpu, event, stream));
    assert_ok(me->ops->stream_wait_event(me->gpu, me->stream, event));
    void *graph = end_capture(me);
    me->ops->event_close(me->gpu, event);
    return graph;
}

static void capture_rarely(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer huge = on_gpu(&me, HUGE_COUNT, me.rank), data = { huge.data, SMALL, true };
    if (me.rank == 1) {
        assert_ok(sv_task_finish(send_on(&me, huge)));
        assert_fails(sv_task_finish(send_on(&me, data)), SV_EINVAL, "no stream waits for it");
        hear_of_failure(&me, data, SV_EINVAL, "no stream waits for it");
        assert_ok(sv_task_finish(send_on(&me, data)));
        return;
    }
    void *graph = capture_on_group_stream(&me, end_of(&me, SV_RECEIVE, 1, huge));
    launch(&me, graph);
    free_and_load(&me);
    expect(&me, huge, 1);
    me.ops->graph_close(me.gpu, graph);

    begin_capture(&me);
    assert_fails(try_post(&me, end_of(&me, SV_RECEIVE, SV_ANY_MEMBER, data)), SV_EINVAL,
                 "a receive from any member cannot be captured");
    struct sv_task *unjoined = receive(&me, data);
    graph = end_capture(&me);
    assert_fails(sv_task_wait_stream(unjoined, me.stream), SV_EINVAL, "a stream of that capture");
    launch(&me, graph);
    fill(&me, data, POISON);
    usleep(LATE_US);
    hear_of_failure(&me, data, SV_EINVAL, "receive in a graph: no stream waits for it");
    assert_ok(sv_task_finish(receive(&me, data)));
    expect(&me, data, 1);
    me.ops->graph_close(me.gpu, graph);
}

START_TEST(a_captured_receive_has_any_size_but_needs_its_sender_and_a_stream_that_waits)
{
    job_run(plan_on("AA"), capture_rarely);
}
END_TEST

/* Member 1 dies while member 0 replays and member 2 has an eager receive. */
static void die(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer held = on_gpu(&me, LARGE, me.rank), in = on_gpu(&me, LARGE, POISON);
    void *graph = capture_shift(&me, held, in);
    launch(&me, graph);
    expect(&me, held, me.previous);
    meet(&me);
    struct sv_task *task = NULL;
    if (me.rank == 2)
        task = awaited(&me, receive(&me, held));
    if (me.rank == 0) {
        me.ops->graph_close(me.gpu, graph);
        me.previous = 1;
        graph = capture_shift(&me, held, in);
        for (int i = 0; i < 3; i++)
            launch(&me, graph);
    }
    meet(&me);
    if (me.rank == 1)
        raise(SIGKILL);
    free_and_load(&me);
    expect(&me, held, NAN);
    if (task != NULL)
        assert_fails(sv_task_finish(task), SV_EPEERLOST, "worker 1");
    assert_fails(try_post(&me, end_of(&me, SV_SEND, me.rank, held)), SV_EPEERLOST, "worker 1");
    me.ops->graph_close(me.gpu, graph);
    job_meet(worker, 2);
}

START_TEST(a_death_releases_replays_and_eager_receives_with_nan)
{
    job_run(plan_on("AAB"), die);
}
END_TEST

/* No member ever sends. */
static void end_while_parked(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer replayed = on_gpu(&me, LARGE, 0), posted = on_gpu(&me, LARGE, 0);
    begin_capture(&me);
    sv_task_free(awaited(&me, receive(&me, replayed)));
    void *graph = end_capture(&me);
    launch(&me, graph);
    struct sv_task *task = awaited(&me, receive(&me, posted));
    launch(&me, graph);
    meet(&me);
    if (me.rank == 0) {
        sv_group_close(me.group);
        ck_assert_int_ne(sv_task_finish(task), SV_OK);
    } else {
        sv_node_leave(worker->node);
    }
    expect(&me, replayed, NAN);
    expect(&me, posted, NAN);
    me.ops->graph_close(me.gpu, graph);
}

START_TEST(closing_the_group_or_leaving_releases_the_stream)
{
    job_run(plan_on("AA"), end_while_parked);
}
END_TEST

static void capture_after_recovery(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer held = on_gpu(&me, SMALL, me.rank), in = on_gpu(&me, SMALL, POISON);
    void *graph = capture_shift(&me, held, in);
    if (me.rank == 0)
        launch(&me, graph);
    meet(&me);
    usleep(LATE_US);
    if (me.rank == 0)
        expect(&me, held, NAN);
    assert_ok(sv_node_recover(worker->node));
    me.ops->graph_close(me.gpu, graph);
    fill(&me, held, me.rank);
    graph = capture_shift(&me, held, in);
    launch(&me, graph);
    expect(&me, held, me.previous);
    me.ops->graph_close(me.gpu, graph);
    exchange_many(&me);
}

START_TEST(a_recovery_releases_a_replay_and_a_new_graph_works)
{
    job_run(plan_on("AA"), capture_after_recovery);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv) || !rig_choose_gpu(argc, argv, rig_load_nccl))
        return SUITE_SKIPPED;
    return SUITE_RUN("message graphs", replays_and_posts_meet_in_the_order_of_the_stream,
                     replayed_sends_keep_their_order_and_their_bytes_for_a_late_host_receive,
                     a_captured_receive_has_any_size_but_needs_its_sender_and_a_stream_that_waits,
                     a_death_releases_replays_and_eager_receives_with_nan,
                     closing_the_group_or_leaving_releases_the_stream,
                     a_recovery_releases_a_replay_and_a_new_graph_works);
}
