/* Waits that are interrupted, and memory that outlives a member's part in the job. */
#include "tests/support/job.h"

enum {
    COUNT = 1 << 18,
    BYTES = COUNT * sizeof(float)
};

static int on_every_second_call(void *calls)
{
    return ++*(int *)calls % 2 == 0;
}

static void interrupt_waits(struct worker *worker)
{
    float value = 1;
    struct sv_item item = job_item(job_tensor(worker, "x", SV_FLOAT32, 1, 0), &value);
    if (worker->rank == 1)
        job_meet(worker, 2);
    struct sv_task *task = job_post(worker, &item);
    if (worker->rank == 0) {
        int calls = 0;
        size_t bytes;
        sv_set_interrupt(on_every_second_call, &calls);
        ck_assert_int_eq(sv_node_barrier(worker->node), SV_ETIMEDOUT);
        ck_assert_int_ge(calls, 2);
        ck_assert_int_eq(sv_node_get(worker->node, "never", NULL, 0, &bytes), SV_ETIMEDOUT);
        ck_assert_int_eq(sv_task_wait(task, SV_WAIT_DEFAULT), SV_ETIMEDOUT);
        sv_set_interrupt(NULL, NULL);
        int before = calls;
        ck_assert_int_eq(sv_task_wait(task, 300), SV_ETIMEDOUT);
        ck_assert_int_eq(calls, before);
        job_meet(worker, 2);
    }
    assert_ok(sv_task_finish(task));
    ck_assert_float_eq(value, 2);
    assert_ok(sv_node_barrier(worker->node));
}

START_TEST(an_interrupted_wait_ends_and_can_be_repeated)
{
    /* A wait that ignored the check would outlast the test. */
    job_run((struct job_plan){ .workers = 2, .servers = 1, .timeout_ms = 3600000 },
            interrupt_waits);
}
END_TEST

static void leave_with_a_buffer(struct worker *worker)
{
    void *buffer;
    assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, BYTES, &buffer));
    float *values = memset(buffer, 0, BYTES);
    values[COUNT - 1] = 1;
    struct sv_item item = job_item(job_tensor(worker, "x", SV_FLOAT32, COUNT, 1), values);
    assert_ok(sv_task_finish(job_post(worker, &item)));
    if (worker->rank == 0) {
        item.action = SV_PULL;
        item.version = 9;
        job_post(worker, &item); /* leaving ends it, so that the buffer can be freed */
        sv_node_leave(worker->node);
    } else {
        assert_fails(sv_node_barrier(worker->node), SV_EPEERLOST, "worker 0");
    }
    job_meet(worker, 2);
    ck_assert_float_eq(values[COUNT - 1], 2);
    assert_ok(sv_free(worker->node, values));
}

START_TEST(a_node_that_has_left_is_gone_for_the_others_and_keeps_its_buffers)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1 }, leave_with_a_buffer);
}
END_TEST

static struct sv_channel_opts channel_opts(void)
{
    struct sv_channel_opts opts = SV_CHANNEL_OPTS_INIT;
    opts.request_bytes = opts.answer_bytes = BYTES;
    return opts;
}

static const struct sv_parcel *receive_to_keep(struct sv_channel *channel)
{
    const struct sv_parcel *parcel;
    size_t count;
    assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    assert_ok(sv_channel_received(channel, 0, 0, &parcel, &count));
    ck_assert_uint_eq(count, 1);
    sv_channel_keep_memory(channel);
    return parcel;
}

static void echo_and_leave(struct server *server)
{
    struct sv_channel_opts opts = channel_opts();
    struct sv_channel *channel;
    assert_ok(sv_server_channel_open(server->server, "echo", &opts, &channel));
    struct sv_parcel request = *receive_to_keep(channel);
    assert_ok(sv_channel_answer(channel, 0, SV_EVERY, &request, 1, NULL));
    job_meet(server, 2);
    sv_server_leave(server->server);
    job_meet(server, 2);
    ck_assert_float_eq(((float *)request.data)[COUNT - 1], 7);
    sv_server_close(server->server);
    server->server = NULL;
}

static void call_and_close(struct worker *worker)
{
    static float sent[COUNT];
    sent[COUNT - 1] = 7;
    struct sv_parcel request = { 1, SV_EVERY, SV_FLOAT32, 1, { COUNT }, sent };
    struct sv_channel_opts opts = channel_opts();
    struct sv_channel *channel;
    assert_ok(sv_channel_open(worker->node, "echo", &opts, &channel));
    assert_ok(sv_channel_call(channel, 0, &request, 1, NULL, 0, NULL));
    const float *answer = receive_to_keep(channel)->data;
    assert_ok(sv_channel_close(channel));
    for (int i = 0; i < 4; i++) { /* these would take its place, had it been freed */
        void *other;
        assert_ok(sv_alloc(worker->node, SV_MEMORY_HOST, BYTES, &other));
        memset(other, 0, BYTES);
    }
    ck_assert_float_eq(answer[COUNT - 1], 7);

    struct sv_item item = job_item(job_tensor(worker, "x", SV_FLOAT32, 1, 1), sent);
    item.action = SV_PULL;
    struct sv_task *never = job_post(worker, &item);
    job_meet(worker, 2);
    assert_fails(sv_task_finish(never), SV_EPEERLOST, "server 0");
    job_meet(worker, 2);
}

START_TEST(kept_tensors_outlive_their_channel_and_a_server_that_has_left)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = echo_and_leave },
            call_and_close);
}
END_TEST

int main(void)
{
    return SUITE_RUN("leaving", an_interrupted_wait_ends_and_can_be_repeated,
                     a_node_that_has_left_is_gone_for_the_others_and_keeps_its_buffers,
                     kept_tensors_outlive_their_channel_and_a_server_that_has_left);
}
