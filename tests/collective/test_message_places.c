/* Inside a host, sends go straight to places that the receiver offers in its GPU memory. */
#include <signal.h>

#include "tests/collective/message_rig.h"

#define WITH_MESSAGES(me, expression)                                                              \
    ({                                                                                             \
        SV_LOCK_GUARD((me)->worker->node->member.runtime);                                         \
        __attribute__((unused)) struct sv_messages *messages =                                     \
            (me)->worker->node->groups->messages;                                                  \
        expression;                                                                                \
    })

#define AWAIT_MESSAGES(me, condition)                                                              \
    for (int tries = 0; !WITH_MESSAGES(me, condition); tries++, usleep(1000))                      \
    ck_assert_msg(tries < 10000, "on rank %d never: %s", (me)->rank, #condition)

static struct sv_peer *next_peer(const struct member *me)
{
    return sv_member_worker(&me->worker->node->member, me->next);
}

/* Whether the GPU message that has ended last was copied through GPU memory. */
static bool was_placed(const struct member *me)
{
    struct sv_gpu_allocation found;
    char *place = WITH_MESSAGES(me, messages->idle->prev->bells->place);
    assert_ok(me->ops->locate(me->gpu, place, &found));
    return found.gpu >= 0;
}

/* Member 0 sends to member 1, whose receive comes first. Returns whether it was placed. */
static bool send_after_offer(const struct member *me, struct buffer data, int first)
{
    fill(me, data, me->rank == 0 ? first : POISON);
    struct sv_task *task = me->rank == 1 ? receive(me, data) : NULL;
    meet(me);
    if (me->rank == 0 && data.on_gpu)
        AWAIT_MESSAGES(me, sv_dict_count(&messages->offered) == 1);
    assert_ok(sv_task_finish(me->rank == 0 ? send_on(me, data) : task));
    expect(me, data, first);
    return was_placed(me);
}

/* The first message has the copier map the landing area. */
static void warm_up(const struct member *me, struct buffer data)
{
    send_after_offer(me, data, 1);
    if (me->rank == 0)
        AWAIT_MESSAGES(me, sv_offered_is_likely(messages, next_peer(me)));
    ck_assert(send_after_offer(me, data, 2));
}

static void await_no_offer(const struct member *me)
{
    AWAIT_MESSAGES(me, messages->landing.offers == NULL && sv_dict_count(&messages->offered) == 0);
    meet(me);
}

/* Member 0's stream is held up until member 1 sends this, after all that it does in between. */
static struct sv_task *hold(const struct member *me, struct buffer token)
{
    struct sv_collective end = end_of(me, me->rank == 0 ? SV_RECEIVE : SV_SEND, me->next, token);
    end.tag = 1;
    return me->rank == 0 ? awaited(me, post(me, end)) : post(me, end);
}

static void choose_places(struct worker *worker)
{
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, LARGE, 0), token = on_gpu(&me, SMALL, 0);
    struct buffer plain = buffer_in(&me, false, LARGE, 0);
    struct sv_task *holder = NULL, *task = NULL;
    warm_up(&me, data);

    /* The offer comes after the send's post, and before its stream gets there. */
    fill(&me, data, me.rank == 0 ? 3 : POISON);
    if (me.rank == 0) {
        holder = hold(&me, token);
        task = send_on(&me, data);
    }
    meet(&me);
    if (me.rank == 1) {
        task = awaited(&me, receive(&me, data));
        usleep(LATE_US);
        holder = hold(&me, (struct buffer){ plain.data, SMALL, false });
    }
    free_and_load(&me);
    assert_ok(sv_task_finish(task));
    assert_ok(sv_task_finish(holder));
    expect(&me, data, 3);
    ck_assert(was_placed(&me));

    /* None comes, and the stream goes on before the receive is posted, into host memory. */
    if (me.rank == 0) {
        task = send_on(&me, data);
        free_and_load(&me);
        ck_assert(!WITH_MESSAGES(&me, sv_offered_is_likely(messages, next_peer(&me))));
    }
    meet(&me);
    assert_ok(sv_task_finish(me.rank == 0 ? task : receive(&me, plain)));
    expect(&me, me.rank == 0 ? data : plain, 3);

    /* A send from host memory ignores its offer. */
    ck_assert(!send_after_offer(&me, me.rank == 0 ? plain : data, 4) || me.rank == 0);
    await_no_offer(&me);
    ck_assert(send_after_offer(&me, data, 5));
}

START_TEST(inside_a_host_a_send_goes_to_the_receivers_gpu_if_that_is_offered_in_time)
{
    job_run(plan_on("AA"), choose_places);
}
END_TEST

/* Member 1 cancels a receive whose offer has been taken by a send that is yet to copy. */
static void keep_a_taken_place(struct worker *worker)
{
    struct member me = member_of(worker), aside = me;
    struct buffer data = on_gpu(&me, LARGE, 0), other = on_gpu(&me, LARGE, 7 * (1 - me.rank));
    struct buffer token = on_gpu(&me, SMALL, 0);
    assert_ok(me.ops->stream_open(me.gpu, &aside.stream));
    warm_up(&me, data);
    struct sv_task *holder = NULL, *task = me.rank == 1 ? receive(&me, data) : NULL;
    if (me.rank == 0) {
        AWAIT_MESSAGES(&me, sv_dict_count(&messages->offered) == 1);
        holder = hold(&me, token);
        task = send_on(&me, data);
    }
    meet(&me);
    if (me.rank == 1)
        sv_task_free(task);

    /* The next message lies in the landing area while that copy is made. */
    struct sv_task *next = NULL;
    if (me.rank == 1) {
        struct sv_collective late = end_of(&me, SV_RECEIVE, 0, token);
        late.tag = 2;
        holder = awaited(&aside, post(&me, late));
        next = receive(&aside, other);
    }
    meet(&me);
    if (me.rank == 0) {
        AWAIT_MESSAGES(&me, sv_dict_count(&messages->offered) == 2);
        assert_ok(sv_task_finish(send_on(&aside, other)));
        ck_assert(was_placed(&me));
    }
    meet(&me);
    if (me.rank == 1) {
        assert_ok(sv_task_finish(hold(&me, on_gpu(&me, SMALL, 0))));
    } else {
        assert_fails(sv_task_finish(task), SV_ECANCELED, "worker 1 cancelled it");
        struct sv_collective late = end_of(&me, SV_SEND, 1, token);
        late.tag = 2;
        assert_ok(sv_task_finish(post(&me, late)));
    }
    assert_ok(sv_task_finish(holder));
    if (me.rank == 1)
        assert_ok(sv_task_finish(next));
    expect(&me, other, 7);
    await_no_offer(&me);
    me.ops->stream_close(me.gpu, aside.stream);
}

START_TEST(the_place_of_a_cancelled_receive_is_kept_until_its_sender_has_copied)
{
    job_run(plan_on("AA"), keep_a_taken_place);
}
END_TEST

/* Member 1 posts more receives than its landing area holds. Then it dies with an offer open. */
static void fill_the_area(struct worker *worker)
{
    enum {
        COUNT = 7 * 1024 * 1024,
        MESSAGES = 6,
    };
    struct member me = member_of(worker);
    struct buffer data[MESSAGES], small = on_gpu(&me, LARGE, 0);
    struct sv_task *tasks[MESSAGES];
    warm_up(&me, small);
    for (int i = 0; i < MESSAGES; i++)
        data[i] = on_gpu(&me, COUNT + (uint64_t)i, me.rank == 0 ? i : POISON);
    for (int i = 0; i < MESSAGES && me.rank == 1; i++)
        tasks[i] = receive(&me, data[i]);
    ck_assert(WITH_MESSAGES(&me, messages->landing.is_full) == (me.rank == 1));
    meet(&me);
    for (int i = 0; i < MESSAGES; i++) {
        if (me.rank == 0)
            AWAIT_MESSAGES(&me, sv_dict_count(&messages->offered) > 0);
        assert_ok(sv_task_finish(me.rank == 0 ? send_on(&me, data[i]) : tasks[i]));
        ck_assert(was_placed(&me));
        expect(&me, data[i], i);
    }
    if (me.rank == 1)
        receive(&me, small);
    else
        AWAIT_MESSAGES(&me, sv_dict_count(&messages->offered) == 1);
    meet(&me);
    if (me.rank == 1)
        raise(SIGKILL);
    AWAIT_MESSAGES(&me, messages->areas == NULL);
    assert_fails(sv_task_finish(send_on(&me, small)), SV_EPEERLOST, "worker 1");
}

START_TEST(places_are_offered_as_they_come_free_and_a_dead_receivers_area_is_unmapped)
{
    job_run(plan_on("AA"), fill_the_area);
}
END_TEST

static _Atomic int refusals;

static int refuse_ipc(struct sv_gpu *gpu, const uint8_t handle[SV_GPU_IPC_BYTES], void **base_p)
{
    (void)gpu, (void)handle, (void)base_p;
    refusals++;
    return sv_fail(SV_EDEVICE, "the two GPUs do not reach each other");
}

static void refuse_offers(struct worker *worker)
{
    static struct sv_gpu_ops apart;
    struct member me = member_of(worker);
    struct buffer data = on_gpu(&me, LARGE, 0);
    apart = *me.ops;
    apart.ipc_open = refuse_ipc;
    worker->node->member.gpu->ops = &apart;
    for (int i = 0; i < 3; i++) {
        ck_assert(!send_after_offer(&me, data, i));
        AWAIT_MESSAGES(&me, messages->areas == NULL || refusals == 1);
        await_no_offer(&me);
    }
    if (me.rank == 1) {
        struct sv_offer_record beyond = { .offset = SV_LANDING_BYTES, .bytes = 1 };
        struct sv_link *link = WITH_MESSAGES(&me, sv_peer_link(next_peer(&me)));
        sv_runtime_lock(worker->node->member.runtime);
        sv_link_send(link, SV_RECORD_PLACE_OFFER, &beyond, sizeof(beyond));
        sv_runtime_unlock(worker->node->member.runtime);
        AWAIT_MESSAGES(&me, sv_link_error(link) != NULL);
    }
    meet(&me);
    await_no_offer(&me);
}

START_TEST(an_area_that_cannot_be_mapped_is_tried_once_and_a_place_beyond_it_is_refused)
{
    job_run(plan_on("AA"), refuse_offers);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv) || !rig_choose_gpu(argc, argv, rig_load_nccl))
        return SUITE_SKIPPED;
    return SUITE_RUN("message places",
                     inside_a_host_a_send_goes_to_the_receivers_gpu_if_that_is_offered_in_time,
                     the_place_of_a_cancelled_receive_is_kept_until_its_sender_has_copied,
                     places_are_offered_as_they_come_free_and_a_dead_receivers_area_is_unmapped,
                     an_area_that_cannot_be_mapped_is_tried_once_and_a_place_beyond_it_is_refused);
}
