/* For the tests of sends and receives of GPU memory: members in a ring, and buffers that count up.
 *
 * Each program is built twice: as it is, and with the stand-ins. Its arguments are "shm gpu". */
#ifndef SV_TESTS_COLLECTIVE_MESSAGE_RIG_H
#define SV_TESTS_COLLECTIVE_MESSAGE_RIG_H

#include <math.h>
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

static inline struct member member_of(struct worker *worker)
{
    struct member me = { worker, worker->gpu, worker->gpu->ops, worker->stream,
                         .rank = worker->rank };
    me.next = (me.rank + 1) % worker->workers;
    me.previous = (me.rank + worker->workers - 1) % worker->workers;
    assert_ok(sv_group_open(worker->node, NULL, 0, &me.group));
    return me;
}

static inline void meet(const struct member *me)
{
    job_meet(me->worker, me->worker->workers);
}

static inline struct job_plan plan_on(const char *hosts)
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
static inline void copy_now(const struct member *me, struct buffer buffer, void *to,
                            const void *from)
{
    struct worker on_stream = { .gpu = me->gpu, .stream = me->stream };
    job_copy(&on_stream, buffer.on_gpu, to, from, buffer.count * sizeof(float));
}

static inline void fill(const struct member *me, struct buffer buffer, int first)
{
    float *values = malloc(buffer.count * sizeof(float) + 1);
    for (uint64_t i = 0; i < buffer.count; i++)
        values[i] = (float)(first + (int)i);
    copy_now(me, buffer, buffer.data, values);
    free(values);
}

static inline struct buffer buffer_in(const struct member *me, bool on_gpu, uint64_t count,
                                      int first)
{
    struct buffer buffer = { .count = count, .on_gpu = on_gpu };
    assert_ok(sv_alloc(me->worker->node, on_gpu ? SV_MEMORY_GPU : SV_MEMORY_HOST,
                       count * sizeof(float), (void **)&buffer.data));
    fill(me, buffer, first);
    return buffer;
}

static inline struct buffer on_gpu(const struct member *me, uint64_t count, int first)
{
    return buffer_in(me, true, count, first);
}

/* NAN stands for all elements NaN. */
static inline void expect(const struct member *me, struct buffer buffer, double first)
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

static inline struct sv_collective end_of(const struct member *me, enum sv_collective_kind kind,
                                          int peer, struct buffer buffer)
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

static inline int try_post(const struct member *me, struct sv_collective collective)
{
    struct sv_task *task;
    return sv_group_post(me->group, &collective, &task);
}

static inline struct sv_task *post(const struct member *me, struct sv_collective collective)
{
    struct sv_task *task;
    assert_ok(sv_group_post(me->group, &collective, &task));
    return task;
}

static inline struct sv_task *send_on(const struct member *me, struct buffer buffer)
{
    return post(me, end_of(me, SV_SEND, me->next, buffer));
}

static inline struct sv_task *receive(const struct member *me, struct buffer buffer)
{
    return post(me, end_of(me, SV_RECEIVE, me->previous, buffer));
}

static inline struct sv_task *awaited(const struct member *me, struct sv_task *task)
{
    assert_ok(sv_task_wait_stream(task, me->stream));
    return task;
}

static inline void copy_on_stream(const struct member *me, struct buffer to, struct buffer from)
{
    uint64_t bytes = from.count * sizeof(float);
    struct sv_gpu_copy copy = { to.data, from.data, bytes, 1, bytes, bytes };
    assert_ok(me->ops->copy(me->gpu, me->stream, &copy));
}

/* Each waits for every stream, and meanwhile holds up the CUDA calls of all threads. */
static inline void free_and_load(const struct member *me)
{
    void *data;
    assert_ok(me->ops->alloc(me->gpu, 256, &data));
    me->ops->free(me->gpu, data);
    assert_ok(me->ops->load_kernels(me->gpu));
}

static inline bool is_parked(const struct member *me)
{
    SV_LOCK_GUARD(me->worker->node->member.runtime);
    return sv_runtime_parked(me->worker->node->member.runtime) == SV_PARKED_YES;
}

static inline uint64_t held_bytes(const struct member *me)
{
    SV_LOCK_GUARD(me->worker->node->member.runtime);
    return me->worker->node->groups->messages->held_bytes;
}

/* The next call reports the failure, and fails the send that it would have met. */
static inline void hear_of_failure(const struct member *me, struct buffer data, int status,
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
static inline void exchange_many(const struct member *me)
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

#endif
