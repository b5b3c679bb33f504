/* Sends and receives of GPU memory as stream work: what they wait for, graphs, and failures. It is
 * built twice: as it is, and with the stand-ins.
 *
 * usage: test_message_streams shm gpu */
#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

#include "ps/collective/message.h"
#include "ps/node/internal.h"
#include "tests/device/rig.h"
#include "tests/support/job.h"

enum {
    SMALL = 3,
    LARGE = 100003,
    HUGE_COUNT = 8 * 1024 * 1024 + 1, /* too many for a bounce buffer, outside a graph */
    POISON = -7000000,
    LATE_US = 30000,
};

struct member {
    struct worker *worker;
    struct sv_gpu *gpu;
    const struct sv_gpu_ops *ops;
    void *stream;
    struct sv_group *group;
    int rank, next, previous;
};

static struct member member_of(struct worker *worker)
{
    struct member me = { worker, worker->gpu, worker->gpu->ops, worker->stream,
                         .rank = worker->rank };
    me.next = (me.rank + 1) % worker->workers;
    me.previous = (me.rank + worker->workers - 1) % worker->workers;
    assert_ok(sv_group_open(worker->node, NULL, 0, &me.group));
    return me;
}

static void meet(const struct member *me)
{
    job_meet(me->worker, me->worker->workers);
}

static struct job_plan plan_on(const char *hosts)
{
    return (struct job_plan){ .workers = (int)strlen(hosts), .hosts = hosts, .worker_gpus = true };
}

/* Its elements count up from a first value. */
struct buffer {
    float *data;
    uint64_t count;
    bool on_gpu;
};

/* After the work on the member's stream. */
static void copy_now(const struct member *me, struct buffer buffer, void *to, const void *from)
{
    struct worker on_stream = { .gpu = me->gpu, .stream = me->stream };
    job_copy(&on_stream, buffer.on_gpu, to, from, buffer.count * sizeof(float));
}

static void fill(const struct member *me, struct buffer buffer, int first)
{
    float *values = malloc(buffer.count * sizeof(float) + 1);
    for (uint64_t i = 0; i < buffer.count; i++)
        values[i] = (float)(first + (int)i);
    copy_now(me, buffer, buffer.data, values);
    free(values);
}

static struct buffer buffer_in(const struct member *me, bool on_gpu, uint64_t count, int first)
{
    struct buffer buffer = { .count = count, .on_gpu = on_gpu };
    assert_ok(sv_alloc(me->worker->node, on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST,
                       count * sizeof(float), (void **)&buffer.data));
    fill(me, buffer, first);
    return buffer;
}

static struct buffer on_gpu(const struct member *me, uint64_t count, int first)
{
    return buffer_in(me, true, count, first);
}

/* NAN stands for all elements NaN. */
static void expect(const struct member *me, struct buffer buffer, double first)
{
    float *values = malloc(buffer.count * sizeof(float) + 1);
    copy_now(me, buffer, values, buffer.data);
    uint64_t i = 0;
    while (i < buffer.count &&
           (isnan(first) ? isnan(values[i]) : values[i] == (float)(first + (double)i)))
        i++;
    ck_assert_msg(i == buffer.count, "on rank %d element %zu is %g, in what begins with %g",
                  me->rank, (size_t)i, values[i], first);
    free(values);
}

static struct sv_collective end_of(const struct member *me, enum sv_collective_kind kind, int peer,
                                   struct buffer buffer)
{
    struct sv_collective collective = SV_COLLECTIVE_INIT;
    collective.kind = kind;
    collective.peer = peer;
    collective.count = buffer.count;
    collective.in = collective.out = buffer.data;
    collective.memory = buffer.on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST;
    collective.stream = me->stream;
    return collective;
}

static int try_post(const struct member *me, struct sv_collective collective)
{
    struct sv_task *task;
    return sv_group_post(me->group, &collective, &task);
}

static struct sv_task *post(const struct member *me, struct sv_collective collective)
{
    struct sv_task *task;
    assert_ok(sv_group_post(me->group, &collective, &task));
    return task;
}

static struct sv_task *send_on(const struct member *me, struct buffer buffer)
{
    return post(me, end_of(me, SV_SEND, me->next, buffer));
}

static struct sv_task *receive(const struct member *me, struct buffer buffer)
{
    return post(me, end_of(me, SV_RECEIVE, me->previous, buffer));
}

static struct sv_task *awaited(const struct member *me, struct sv_task *task)
{
    assert_ok(sv_task_wait_stream(task, me->stream));
    return task;
}

static void copy_on_stream(const struct member *me, struct buffer to, struct buffer from)
{
    uint64_t bytes = from.count * sizeof(float);
    struct sv_gpu_copy copy = { to.data, from.data, bytes, 1, bytes, bytes };
    assert_ok(me->ops->copy(me->gpu, me->stream, &copy));
}

/* Each waits for every stream, and meanwhile holds up the CUDA calls of all threads. */
static void free_and_load(const struct member *me)
{
    void *data;
    assert_ok(me->ops->alloc(me->gpu, 256, &data));
    me->ops->free(me->gpu, data);
    assert_ok(me->ops->load_kernels(me->gpu));
}

static bool is_parked(const struct member *me)
{
    SV_LOCK_GUARD(me->worker->node->member.runtime);
    return sv_runtime_parked(me->worker->node->member.runtime) == SV_PARKED_YES;
}

static uint64_t held_bytes(const struct member *me)
{
    SV_LOCK_GUARD(me->worker->node->member.runtime);
    return me->worker->node->groups->messages->held_bytes;
}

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

/* The next call reports the failure, and fails the send that it would have met. */
static void hear_of_failure(const struct member *me, struct buffer data, int status,
                            const char *words)
{
    if (me->rank == 0) {
        assert_fails(try_post(me, end_of(me, SV_RECEIVE, 1, data)), status, words);
        assert_error_says("an earlier call failed while a stream waited for it");
    } else {
        assert_fails(sv_task_finish(send_on(me, data)), status, words);
    }
}

/* More messages than a batch has bounces, so that those which have failed are used again. */
static void exchange_many(const struct member *me)
{
    struct buffer out = on_gpu(me, SMALL, 1 + me->rank), in = on_gpu(me, SMALL, POISON);
    for (int i = 0; i < 70; i++) {
        fill(me, in, POISON);
        struct sv_task *received = receive(me, in), *sent = send_on(me, out);
        awaited(me, received);
        expect(me, in, 1 + me->previous);
        assert_ok(sv_task_finish(received));
        assert_ok(sv_task_finish(sent));
    }
}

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

/* --- From GPU to GPU --- */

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

/* --- Graphs --- */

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
    return SUITE_RUN("message streams",
                     a_ring_is_enqueued_before_its_last_member_comes_and_outlasts_frees,
                     other_messages_end_while_a_stream_is_parked,
                     a_receive_follows_the_work_before_its_post_whichever_stream_waits_for_it,
                     all_members_may_send_a_buffer_and_then_receive_into_it,
                     only_the_first_message_of_a_burst_pins_memory,
                     each_end_chooses_its_memory_and_a_huge_message_is_left_to_the_engine,
                     the_host_waits_in_the_streams_place_while_the_engine_has_gpu_work,
                     a_failure_gives_nan_and_an_error_at_the_next_call_and_the_ends_stay_in_step,
                     a_stream_that_has_faulted_fails_both_ends,
                     inside_a_host_a_send_goes_to_the_receivers_gpu_if_that_is_offered_in_time,
                     the_place_of_a_cancelled_receive_is_kept_until_its_sender_has_copied,
                     places_are_offered_as_they_come_free_and_a_dead_receivers_area_is_unmapped,
                     an_area_that_cannot_be_mapped_is_tried_once_and_a_place_beyond_it_is_refused,
                     replays_and_posts_meet_in_the_order_of_the_stream,
                     replayed_sends_keep_their_order_and_their_bytes_for_a_late_host_receive,
                     a_captured_receive_has_any_size_but_needs_its_sender_and_a_stream_that_waits,
                     a_death_releases_replays_and_eager_receives_with_nan,
                     closing_the_group_or_leaving_releases_the_stream,
                     a_recovery_releases_a_replay_and_a_new_graph_works);
}
