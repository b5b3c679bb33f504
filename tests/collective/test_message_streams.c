/* Sends and receives of GPU memory as stream work: what they wait for, and failures. */
#include "tests/collective/message_rig.h"

/* All but one member post, have their streams wait and overwrite what they send, before that one
 * posts anything. The messages go round the ring twice, with no wait on the host. */
static void pass_round(struct worker *worker)
{
    struct member me = member_of(worker);
    const uint64_t counts[] = { LARGE, 0, SMALL, LARGE };
    for (int turn = 0; turn < (int)SV_COUNT_OF(counts); turn++) {
        bool is_late = me.rank == turn % worker->workers;
        struct buffer out = on_gpu(&me, counts[turn], 10 * me.rank + turn);
        struct buffer in = on_gpu(&me, counts[turn], POISON);
        struct sv_task *tasks[4];
        if (is_late) {
            meet(&me);
            usleep(LATE_US);
        }
        for (size_t i = 0; i < SV_COUNT_OF(tasks); i += 2) {
            tasks[i] = receive(&me, in);
            if (i == 0) {
                ck_assert(!is_parked(&me));
                free_and_load(&me);
            }
            tasks[i + 1] = send_on(&me, out);
            awaited(&me, tasks[i]);
            awaited(&me, tasks[i + 1]);
            copy_on_stream(&me, out, in);
        }
        if (!is_late) {
            ck_assert(me.previous != turn % worker->workers || is_parked(&me));
            meet(&me);
        }
        free_and_load(&me);
        expect(&me, out, 10 * ((me.previous + worker->workers - 1) % worker->workers) + turn);
        for (size_t i = 0; i < SV_COUNT_OF(tasks); i++)
            assert_ok(sv_task_finish(tasks[i]));
    }
    ck_assert_uint_eq(held_bytes(&me), 0);
    ck_assert(me.gpu->has_one_queue ||
              sv_messages_waiting(worker->node->groups->messages) == SV_WAIT_ON_STREAM);
}

START_TEST(a_ring_is_enqueued_before_its_last_member_comes_and_outlasts_frees)
{
    job_run(plan_on("AAB"), pass_round);
}
END_TEST

/* Member 0's stream waits for a reply that comes only after all that it does next has ended. */
static void pass_a_parked_stream(struct worker *worker)
{
    struct member me = member_of(worker), aside = me;
    struct buffer reply = on_gpu(&me, SMALL, me.rank == 0 ? POISON : 1);
    struct buffer out = on_gpu(&me, LARGE, 2 + me.rank), in = on_gpu(&me, LARGE, POISON);
    struct sv_collective last = end_of(&me, me.rank == 0 ? SV_RECEIVE : SV_SEND, me.next, reply);
    last.tag = 1;
    last.ends_on = SV_ENDS_ON_CALLER_STREAM;
    assert_ok(me.ops->stream_open(me.gpu, &aside.stream));
    struct sv_task *parked = me.rank == 0 ? post(&me, last) : NULL;
    struct sv_task *received = receive(&aside, in);
    assert_ok(sv_task_finish(send_on(&aside, out)));
    assert_ok(sv_task_finish(received));
    expect(&aside, in, 2 + me.previous);
    ck_assert(is_parked(&me) == (me.rank == 0));
    meet(&me);
    parked = me.rank == 0 ? parked : post(&me, last);
    expect(&me, reply, 1);
    assert_ok(sv_task_finish(parked));
    me.ops->stream_close(me.gpu, aside.stream);
}

START_TEST(other_messages_end_while_a_stream_is_parked)
{
    job_run(plan_on("AA"), pass_a_parked_stream);
}
END_TEST

/* Member 0's posting stream is held up by a first receive, and has yet to read `in`. */
static void keep_order(struct worker *worker)
{
    struct member me = member_of(worker), aside = me;
    struct buffer first = on_gpu(&me, SMALL, 1), in = on_gpu(&me, LARGE, 2 + me.rank);
    struct buffer kept = on_gpu(&me, LARGE, 4 + me.rank);
    struct sv_collective first_end =
        end_of(&me, me.rank == 0 ? SV_RECEIVE : SV_SEND, me.next, first);
    first_end.tag = 1;
    if (me.rank == 1) {
        meet(&me);
        assert_ok(sv_task_finish(send_on(&me, in)));
        usleep(LATE_US);
        assert_ok(sv_task_finish(post(&me, first_end)));
        meet(&me);
        usleep(LATE_US);
        assert_ok(sv_task_finish(send_on(&me, in)));
        assert_ok(sv_task_finish(send_on(&me, kept)));
        return;
    }
    assert_ok(me.ops->stream_open(me.gpu, &aside.stream));
    struct sv_task *holder = awaited(&me, post(&me, first_end));
    copy_on_stream(&me, kept, in);
    struct sv_task *task = awaited(&aside, receive(&me, in));
    meet(&me);
    expect(&aside, in, 3);
    expect(&me, kept, 2);
    assert_ok(sv_task_finish(task));
    assert_ok(sv_task_finish(holder));

    /* Of two receives into one buffer the later wins, though only that one is waited for. */
    struct sv_task *earlier = receive(&me, in), *later = receive(&me, in);
    meet(&me);
    awaited(&me, later);
    free_and_load(&me);
    expect(&me, in, 5);
    assert_ok(sv_task_test(earlier));
    assert_ok(sv_task_finish(later));
    me.ops->stream_close(me.gpu, aside.stream);
}

START_TEST(a_receive_follows_the_work_before_its_post_whichever_stream_waits_for_it)
{
    job_run(plan_on("AA"), keep_order);
}
END_TEST

static void replace_what_is_sent(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, LARGE, me.rank);
    struct sv_task *sent = send_on(&me, data), *received = awaited(&me, receive(&me, data));
    expect(&me, data, me.previous);
    assert_ok(sv_task_finish(sent));
    assert_ok(sv_task_finish(received));
}

START_TEST(all_members_may_send_a_buffer_and_then_receive_into_it)
{
    job_run(plan_on("AA"), replace_what_is_sent);
}
END_TEST

static size_t count_pinned_slabs(struct worker *worker)
{
    SV_LOCK_GUARD(worker->node->member.runtime);
    size_t count = 0;
    while (sv_heap_slab(worker->node->member.transport, SV_HEAP_PINNED, count) != NULL)
        count++;
    return count;
}

static void post_a_burst(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, SV_MIB / sizeof(float), 0);
    send_on(&me, (struct buffer){ data.data, SMALL, true });
    send_on(&me, data);
    size_t slabs = count_pinned_slabs(worker);
    for (int i = 0; i < 15; i++)
        send_on(&me, data);
    ck_assert_uint_eq(count_pinned_slabs(worker), slabs);
}

START_TEST(only_the_first_message_of_a_burst_pins_memory)
{
    job_run(plan_on("A"), post_a_burst);
}
END_TEST

static void mix_memories(struct worker *worker)
{
    struct member me = member_of(worker);
    for (int i = 0; i < 9; i++) {
        uint64_t count = i == 8 ? HUGE_COUNT : i & 1 ? LARGE : SMALL;
        bool is_on_gpu = i == 8 || ((i & 2) != 0) == (me.rank == 0);
        struct buffer out = buffer_in(&me, is_on_gpu, count, i + me.rank);
        struct buffer in = buffer_in(&me, is_on_gpu, count, POISON);
        struct sv_task *task =
            post(&me, end_of(&me, SV_RECEIVE, i & 4 ? SV_ANY_MEMBER : me.previous, in));
        struct sv_task *sent = send_on(&me, out);
        ck_assert(i < 8 || held_bytes(&me) == 0);
        awaited(&me, task);
        assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
        ck_assert_int_eq(sv_task_sender(task), me.previous);
        expect(&me, in, i + me.previous);
        assert_ok(sv_task_finish(sent));
    }
    struct buffer used = on_gpu(&me, SMALL, 0), plain = buffer_in(&me, false, SMALL, 0);
    struct sv_task *task = post(&me, end_of(&me, SV_RECEIVE, SV_ANY_MEMBER, used));
    assert_fails(sv_free(worker->node, used.data), SV_EINVAL, "a task still uses");
    meet(&me);
    sv_task_free(task);
    used.count++;
    assert_fails(try_post(&me, end_of(&me, SV_SEND, 0, used)), SV_EINVAL, "sv_alloc gave only");
    assert_ok(sv_free(worker->node, used.data));
    plain.on_gpu = true;
    assert_fails(try_post(&me, end_of(&me, SV_SEND, 0, plain)), SV_EINVAL, "is in host memory");
    ck_assert_uint_eq(held_bytes(&me), 0);
}

START_TEST(each_end_chooses_its_memory_and_a_huge_message_is_left_to_the_engine)
{
    job_run(plan_on("AA"), mix_memories);
}
END_TEST

/* Member 0 has a push in flight, which member 1 joins only after the message. */
static void wait_beside_a_push(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer pushed = on_gpu(&me, SMALL, 0), data = on_gpu(&me, LARGE, me.rank);
    struct sv_item item = job_item(job_tensor(worker, "w", SV_FLOAT32, SMALL, 0), pushed.data);
    item.memory = SV_MEMORY_GPU;
    struct sv_task *push = me.rank == 0 ? job_post(worker, &item) : NULL;
    meet(&me);
    usleep(me.rank * LATE_US);
    struct sv_task *task = awaited(&me, me.rank == 0 ? receive(&me, data) : send_on(&me, data));
    ck_assert(!is_parked(&me));
    expect(&me, data, 1);
    assert_ok(sv_task_finish(task));
    assert_ok(sv_task_finish(me.rank == 0 ? push : job_post(worker, &item)));
}

START_TEST(the_host_waits_in_the_streams_place_while_the_engine_has_gpu_work)
{
    struct job_plan plan = plan_on("AB");
    plan.servers = 1;
    job_run(plan, wait_beside_a_push);
}
END_TEST

static void fail_in_turn(struct worker *worker)
{
    const struct {
        int status;
        const char *words;
    } failures[] = { { SV_ECANCELED, "worker 0 cancelled it" },
                     { SV_EMISMATCH, "100002" },
                     { SV_ECANCELED, "after its stream had waited for 1.5 s" } };
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, LARGE, 0), shorter = { data.data, LARGE - 1, true };
    for (size_t i = 0; i < SV_COUNT_OF(failures); i++) {
        fill(&me, data, 0);
        struct sv_task *task = me.rank == 0 ? awaited(&me, receive(&me, data)) : NULL;
        meet(&me);
        if (me.rank == 0 && i == 0)
            sv_task_cancel(task);
        if (me.rank == 1 && i == 1)
            task = send_on(&me, shorter);
        if (me.rank == 0) {
            free_and_load(&me);
            expect(&me, data, NAN);
        }
        meet(&me);
        assert_fails(sv_task_finish(task != NULL ? task : send_on(&me, data)), failures[i].status,
                     failures[i].words);
        hear_of_failure(&me, data, failures[i].status, failures[i].words);
    }
    exchange_many(&me);
}

START_TEST(a_failure_gives_nan_and_an_error_at_the_next_call_and_the_ends_stay_in_step)
{
    struct job_plan plan = plan_on("AA");
    plan.timeout_ms = 1500;
    job_run(plan, fail_in_turn);
}
END_TEST

static int fail_to_test(struct sv_gpu *gpu, void *event)
{
    (void)gpu, (void)event;
    return sv_fail(SV_EDEVICE, "a kernel has faulted");
}

static int drop_program(struct sv_gpu *gpu, void *stream, struct sv_program *program)
{
    (void)gpu, (void)stream, (void)program;
    return SV_OK;
}

static void lose_the_gpu(struct worker *worker)
{
    static struct sv_gpu_ops broken;
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, SMALL, 0);
    if (me.rank == 0) {
        broken = *me.ops;
        broken.event_test = fail_to_test;
        broken.run_program = drop_program;
        worker->node->member.gpu->ops = &broken;
    }
    assert_fails(sv_task_finish(me.rank == 0 ? send_on(&me, data) : receive(&me, data)), SV_EDEVICE,
                 "a kernel has faulted");
}

START_TEST(a_stream_that_has_faulted_fails_both_ends)
{
    job_run(plan_on("AA"), lose_the_gpu);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv) || !rig_choose_gpu(argc, argv, rig_load_nccl))
        return SUITE_SKIPPED;
    return SUITE_RUN("message streams",
                     a_ring_is_enqueued_before_its_last_member_comes_and_outlasts_frees,
                     other_messages_end_while_a_stream_is_parked,
                     a_receive_follows_the_work_before_its_post_whichever_stream_waits_for_it,
                     all_members_may_send_a_buffer_and_then_receive_into_it,
                     only_the_first_message_of_a_burst_pins_memory,
                     each_end_chooses_its_memory_and_a_huge_message_is_left_to_the_engine,
                     the_host_waits_in_the_streams_place_while_the_engine_has_gpu_work,
                     a_failure_gives_nan_and_an_error_at_the_next_call_and_the_ends_stay_in_step,
                     a_stream_that_has_faulted_fails_both_ends);
}
