/* Communicators among a job's workers. This file is built twice: for a real GPU, and with the
 * stand-ins. */
#include <math.h>
#include <netinet/in.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ps/local/local.h"
#include "ps/node/internal.h"
#include "src/base/dtype.h"
#include "tests/device/rig.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/job.h"

enum {
    SIZE = 3,
    ELEMENTS = 30000,
    BYTES = ELEMENTS * sizeof(double),
    GROUP = 1000,
};

static const int ranks[SIZE] = { 2, 0, 1 };

struct end {
    struct worker *worker;
    struct rig rig;
    struct sv_comm *comm;
    int index, changes;
    char *in, *out, *room, *pinned;
};

static void count_change(void *end)
{
    ((struct end *)end)->changes++;
}

static void open_comm(struct end *end, uint64_t number)
{
    struct sv_node *node = end->worker->node;
    struct sv_comm_spec spec = { ranks, SIZE, GROUP, number, count_change, .owner = end };
    ck_assert(sv_comm_is_possible(&node->member, ranks, SIZE));
    SV_LOCK_GUARD(node->member.runtime);
    sv_comm_close(end->comm);
    assert_ok(sv_comm_open(sv_store_local(node->store), &spec, &end->comm));
}

static void begin(struct end *end, struct worker *worker)
{
    *end = (struct end){ .worker = worker,
                         .rig = { worker->gpu, worker->gpu->ops, worker->stream },
                         .index = (worker->rank + 1) % SIZE };
    assert_ok(end->rig.ops->alloc(worker->gpu, (2 + SIZE) * BYTES, (void **)&end->in));
    end->out = end->in + BYTES;
    end->room = end->out + BYTES;
    end->pinned = rig_pinned(&end->rig, BYTES);
}

static void finish(struct end *end, int survivors)
{
    job_meet(end->worker, survivors);
    rig_free_pinned(&end->rig, end->pinned);
    end->rig.ops->free(end->rig.gpu, end->in);
    SV_LOCK_GUARD(end->worker->node->member.runtime);
    ck_assert_int_gt(end->changes, 0);
    sv_comm_close(end->comm);
}

/* Small whole numbers are exact in any order. The others are not, and overflow a float16 sum. */
static void fill(void *data, enum sv_dtype dtype, int member, bool is_exact)
{
    static float floats[ELEMENTS];
    uint64_t seed = (uint64_t)member;
    for (int i = 0; i < ELEMENTS; i++) {
        uint64_t drawn = random_next(&seed);
        floats[i] =
            is_exact ? (float)(drawn % 7) - 3 : ldexpf((float)(drawn % 60000), -(int)(drawn >> 60));
        if (dtype == SV_INT32)
            ((int32_t *)data)[i] = (int32_t)floats[i];
        else if (dtype == SV_INT64)
            ((int64_t *)data)[i] = (int64_t)floats[i];
        else if (dtype == SV_FLOAT64)
            ((double *)data)[i] = floats[i];
        else if (dtype == SV_UINT8)
            ((uint8_t *)data)[i] = (uint8_t)drawn;
    }
    floats[member] = is_exact ? 1 : NAN;
    struct sv_operand from = { floats, 0, SV_FLOAT32 }, to = { data, 0, dtype };
    struct sv_reduction copy = sv_conversion(&from, &to, ELEMENTS);
    if (sv_dtype_accumulator(dtype) == SV_FLOAT32)
        sv_reduce_cpu(SV_ISA_PORTABLE, &copy);
}

static const struct cut {
    size_t count;
    struct sv_comm_part parts[5];
} cuts[] = {
    { 3, { { 0, 0, 10000 }, { 1, 10000, 10000 }, { 2, 20000, 10000 } } },
    { 3, { { 0, 7, 333 }, { 1, 340, 333 }, { 2, 673, 333 } } },
    { 3, { { 0, 0, 10001 }, { 1, 10001, 19999 }, { 2, 30000, 0 } } },
    { 3, { { 1, 0, 100 }, { 0, 100, 100 }, { 2, 200, 100 } } },
    { 5, { { 0, 9000, 11 }, { 2, 1, 4000 }, { 0, 5000, 2001 }, { 1, 8000, 1 }, { 2, 20000, 64 } } },
    { 1, { { 1, 0, ELEMENTS } } },
};

/* Copy a member's elements out of a whole buffer. Returns their bytes. */
static uint64_t take_own(const struct cut *cut, int member, const void *whole, size_t element_bytes,
                         char *own)
{
    uint64_t bytes = 0;
    for (const struct sv_comm_part *part = cut->parts; part < cut->parts + cut->count; part++)
        if (part->member == member) {
            memcpy(own + bytes, (const char *)whole + part->first * element_bytes,
                   part->count * element_bytes);
            bytes += part->count * element_bytes;
        }
    return bytes;
}

static void check_combine(struct end *end, const struct cut *cut, struct sv_comm_combine combine,
                          bool is_exact)
{
    static uint64_t terms[SIZE][ELEMENTS], whole[ELEMENTS];
    static char expected[BYTES], result[BYTES];
    struct sv_operand in[SIZE], out = { whole, 0, combine.out.dtype };
    for (int member = 0; member < SIZE; member++) {
        fill(terms[member], combine.in.dtype, member, is_exact);
        in[member] = (struct sv_operand){ terms[member], 0, combine.in.dtype };
    }
    sv_reduce_cpu(SV_ISA_PORTABLE,
                  &(struct sv_reduction){ out.dtype, combine.op, combine.divisor, 1, ELEMENTS, SIZE,
                                          1, in, &out, false, NULL });
    uint64_t bytes = take_own(cut, end->index, whole, sv_dtype_size(out.dtype), expected);

    rig_copy(&end->rig, end->in, terms[end->index], BYTES);
    combine.parts = cut->parts;
    combine.part_count = cut->count;
    combine.in.data = end->in;
    combine.room = end->room;
    uint64_t calls = job_stats(end->worker).nccl_calls;
    assert_ok(sv_comm_combine(end->comm, &combine, end->rig.stream));
    rig_copy(&end->rig, result, combine.out.data, sv_max(bytes, 1));
    ck_assert(sv_comm_is_intact(end->comm));
    ck_assert_uint_eq(job_stats(end->worker).nccl_calls, calls + 1);
    ck_assert_msg(memcmp(result, expected, bytes) == 0, "the %s of %s as %s is wrong with cut %d",
                  sv_op_name(combine.op), sv_dtype_name(combine.in.dtype), sv_dtype_name(out.dtype),
                  (int)(cut - cuts));
}

static void check_spread(struct end *end, const struct cut *cut, bool in_place)
{
    static int32_t whole[ELEMENTS], before[ELEMENTS], expected[ELEMENTS], result[ELEMENTS],
        own[ELEMENTS];
    for (int i = 0; i < ELEMENTS; i++) {
        whole[i] = i;
        before[i] = expected[i] = -1;
    }
    for (const struct sv_comm_part *part = cut->parts; part < cut->parts + cut->count; part++)
        for (uint64_t i = part->first; i < part->first + part->count; i++) {
            expected[i] = whole[i];
            before[i] = in_place && part->member == end->index ? whole[i] : -1;
        }
    take_own(cut, end->index, whole, sizeof(*whole), (char *)own);
    rig_copy(&end->rig, end->in, own, sizeof(own));
    rig_copy(&end->rig, end->out, before, sizeof(before));
    struct sv_comm_spread spread = { cut->parts, cut->count, sizeof(*whole),
                                     in_place ? NULL : end->in, end->out };
    assert_ok(sv_comm_spread(end->comm, &spread, end->rig.stream));
    rig_copy(&end->rig, result, end->out, sizeof(result));
    ck_assert_msg(memcmp(result, expected, sizeof(result)) == 0, "cut %d is spread wrongly",
                  (int)(cut - cuts));
}

/* Member a sends a + 2 * b bytes to member b. */
static void check_exchange(struct end *end)
{
    struct sv_nccl_transfer transfers[2 * SIZE], *next = transfers;
    char sent[SIZE][8], received[SIZE][8] = { 0 };
    for (int other = 0; other < SIZE; other++) {
        memset(sent[other], 1 + end->index + 10 * other, sizeof(*sent));
        *next++ = (struct sv_nccl_transfer){ other, true, end->in + other * sizeof(*sent),
                                             end->index + 2 * other };
        *next++ = (struct sv_nccl_transfer){ other, false, end->out + other * sizeof(*sent),
                                             other + 2 * end->index };
    }
    rig_copy(&end->rig, end->in, sent, sizeof(sent));
    rig_copy(&end->rig, end->out, received, sizeof(received));
    assert_ok(sv_comm_exchange(end->comm, transfers, SV_COUNT_OF(transfers), end->rig.stream));
    rig_copy(&end->rig, received, end->out, sizeof(received));
    for (int other = 0; other < SIZE; other++)
        for (int i = 0; i < 8; i++)
            ck_assert_int_eq(received[other][i],
                             i < other + 2 * end->index ? 1 + other + 10 * end->index : 0);
}

static void make_every_call(struct worker *worker)
{
    struct end end;
    begin(&end, worker);
    open_comm(&end, 0);
    assert_ok(sv_comm_await(end.comm));
    for (const struct cut *cut = cuts; cut < cuts + SV_COUNT_OF(cuts); cut++) {
        for (enum sv_dtype dtype = SV_FLOAT32; sv_dtype_has_arithmetic(dtype); dtype++)
            for (enum sv_op op = SV_OP_SUM; op < SV_OP_COPY; op++) {
                bool is_16_bit = dtype != sv_dtype_accumulator(dtype);
                if (op == SV_OP_AVG && (dtype == SV_INT32 || dtype == SV_INT64))
                    continue;
                struct sv_comm_combine combine = { .in.dtype = dtype,
                                                   .out = { (dtype + op) % 2 ? end.out : end.pinned,
                                                            0, dtype },
                                                   .op = op,
                                                   .divisor = SIZE };
                check_combine(&end, cut, combine, !is_16_bit && op != SV_OP_MAX && op != SV_OP_MIN);
                combine.may_add_16_bits = true;
                if (is_16_bit)
                    check_combine(&end, cut, combine, dtype != SV_FLOAT16 || op != SV_OP_AVG);
            }
        for (enum sv_op op = SV_OP_BAND; op <= SV_OP_BXOR; op++) {
            enum sv_dtype dtype = op == SV_OP_BOR ? SV_INT64 : SV_UINT8;
            struct sv_comm_combine combine = { .in.dtype = dtype,
                                               .out = { op % 2 ? end.out : end.pinned, 0, dtype },
                                               .op = op };
            check_combine(&end, cut, combine, false);
        }
        check_combine(&end, cut,
                      (struct sv_comm_combine){ .in.dtype = SV_FLOAT32,
                                                .out = { end.out, 0, SV_BFLOAT16 },
                                                .op = SV_OP_AVG,
                                                .divisor = 1 },
                      true);
        check_combine(&end, cut,
                      (struct sv_comm_combine){ .in.dtype = SV_BFLOAT16,
                                                .out = { end.pinned, 0, SV_FLOAT32 },
                                                .op = SV_OP_SUM },
                      false);
        check_spread(&end, cut, false);
        check_spread(&end, cut, true);
    }
    check_exchange(&end);
    finish(&end, SIZE);
}

static const struct job_plan plan = {
    .workers = SIZE, .servers = 1, .worker_gpus = true, .local_reduce = "on"
};

START_TEST(calls_take_any_parts_and_add_16_bit_floats_in_float32_in_the_order_of_members)
{
    job_run(plan, make_every_call);
}
END_TEST

/* Member 0 never makes the call, so only an abort lets the others' streams go on. */
static void call_in_vain(struct end *end)
{
    struct sv_comm_spread spread = { cuts->parts, cuts->count, 1, NULL, end->out };
    assert_ok(sv_comm_await(end->comm));
    if (end->index != 0)
        assert_ok(sv_comm_spread(end->comm, &spread, end->rig.stream));
    job_meet(end->worker, SIZE);
}

static int await_break(struct end *end)
{
    assert_ok(end->rig.ops->stream_sync(end->rig.gpu, end->rig.stream));
    ck_assert(end->index == 0 || !sv_comm_is_intact(end->comm));
    return sv_comm_await(end->comm);
}

static void abort_and_form_anew(struct worker *worker)
{
    struct end end;
    begin(&end, worker);
    open_comm(&end, 0);
    call_in_vain(&end);
    if (end.index == 0)
        sv_comm_abort(end.comm, sv_error_new(SV_EMISMATCH, "they disagree"));
    assert_fails(await_break(&end), SV_EMISMATCH, "they disagree");

    /* The others hear of this abort before they open it. */
    if (end.index == 0) {
        open_comm(&end, 1);
        sv_comm_abort(end.comm, sv_error_new(SV_ECANCELED, "it came early"));
        ck_assert_int_eq(sv_comm_await(end.comm), SV_ECANCELED);
    }
    assert_ok(sv_node_barrier(worker->node));
    if (end.index != 0)
        open_comm(&end, 1);
    assert_fails(sv_comm_await(end.comm), SV_ECANCELED, "it came early");

    open_comm(&end, 2);
    assert_ok(sv_comm_await(end.comm));
    check_exchange(&end);
    finish(&end, SIZE);
}

START_TEST(one_members_abort_ends_the_calls_of_all_and_a_new_number_works)
{
    job_run(plan, abort_and_form_anew);
}
END_TEST

/* Nothing tells the second communicator that its call waits in vain. */
static void abort_behind_another_kernel(struct worker *worker)
{
    struct end aborted, stuck;
    begin(&aborted, worker);
    begin(&stuck, worker);
    open_comm(&aborted, 0);
    assert_ok(sv_comm_await(aborted.comm));
    open_comm(&stuck, 1);
    call_in_vain(&stuck);
    if (aborted.index == 1)
        sv_comm_abort(aborted.comm, sv_error_new(SV_ECANCELED, "it was cancelled"));
    for (int i = 0; i < 20000 && sv_comm_await(stuck.comm) == SV_OK; i++)
        usleep(1000);
    assert_fails(await_break(&stuck), SV_EDEVICE, "given up");
    assert_fails(sv_comm_await(aborted.comm), SV_ECANCELED, "it was cancelled");
    finish(&stuck, SIZE);
    finish(&aborted, SIZE);
}

START_TEST(an_abort_that_waits_for_another_communicators_kernel_ends_that_one_too)
{
    struct job_plan impatient = plan;
    impatient.heartbeat_ms = 2000;
    job_run(impatient, abort_behind_another_kernel);
}
END_TEST

static void lose_a_member(struct worker *worker)
{
    struct end end;
    begin(&end, worker);
    open_comm(&end, 0);
    call_in_vain(&end);
    if (end.index == 0)
        raise(SIGKILL);
    ck_assert_int_eq(await_break(&end), SV_EPEERLOST);
    assert_blames(SV_ROLE_WORKER, ranks[0]);
    open_comm(&end, 1);
    ck_assert_int_eq(sv_comm_await(end.comm), SV_EPEERLOST);
    assert_blames(SV_ROLE_WORKER, ranks[0]);
    finish(&end, SIZE - 1);
}

START_TEST(a_death_ends_the_calls_and_is_named)
{
    job_run(plan, lose_a_member);
}
END_TEST

static bool is_linked(void *peer)
{
    return sv_peer_reach(peer) == SV_OK;
}

static bool has_relinked(void *peer)
{
    return sv_peer_generation(peer) > 0 && is_linked(peer);
}

/* Shut down the socket that this process has dialled to the peer. */
static void cut_link_to(const struct sv_peer *peer)
{
    long port = strtol(strrchr(sv_peer_info(peer)->addresses[SV_VAN_TCP], ':') + 1, NULL, 10);
    for (int fd = 0; fd < FD_SETSIZE; fd++) {
        struct sockaddr_in address = { 0 };
        socklen_t bytes = sizeof(address);
        if (getpeername(fd, (struct sockaddr *)&address, &bytes) == 0 &&
            address.sin_family == AF_INET && ntohs(address.sin_port) == port)
            ck_assert_int_eq(shutdown(fd, SHUT_RDWR), 0);
    }
}

/* Worker 1 opens the communicator when nothing is wrong any more. */
static void break_while_unlinked(struct worker *worker)
{
    const struct sv_member *member = &worker->node->member;
    struct sv_local *local = sv_store_local(worker->node->store);
    struct sv_peer *other = sv_member_worker(member, 1 - worker->rank);
    struct sv_comm_spec spec = { .ranks = (int[]){ 0, 1 }, .count = 2, .group = GROUP };
    struct sv_comm *comm = NULL;
    job_meet(worker, 2);
    if (worker->rank == 0) {
        SV_LOCK_GUARD(member->runtime);
        ck_assert(sv_runtime_wait(member->runtime, is_linked, other, sv_deadline_ns(30000)));
        cut_link_to(other);
        assert_ok(sv_comm_open(local, &spec, &comm));
        ck_assert(sv_runtime_wait(member->runtime, has_relinked, other, sv_deadline_ns(30000)));
    }
    job_meet(worker, 2);
    if (worker->rank == 1) {
        SV_LOCK_GUARD(member->runtime);
        assert_ok(sv_comm_open(local, &spec, &comm));
    }
    assert_fails(sv_comm_await(comm), SV_EPEERLOST, "lost worker 1");
    job_meet(worker, 2);
    SV_LOCK_GUARD(member->runtime);
    sv_comm_close(comm);
}

/* Workers that share a GPU need local_reduce on, and so link by shm, which is never mended. */
static void use_tcp_and_two_gpus(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    opts->van = "tcp";
    opts->gpu = role == SV_ROLE_WORKER ? rank : SV_UNSET;
}

START_TEST(a_break_is_told_again_over_a_mended_link)
{
    job_run((struct job_plan){ .workers = 2, .servers = 1, .configure = use_tcp_and_two_gpus },
            break_while_unlinked);
}
END_TEST

/* All that have a GPU have the same one. */
static void mix_settings(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    opts->local_reduce = rank == 2 ? "off" : rank == 3 ? "auto" : "on";
    opts->gpu = role == SV_ROLE_WORKER && rank != 4 ? 0 : SV_UNSET;
}

static void ask_who_can(struct worker *worker)
{
    const struct sv_member *member = &worker->node->member;
    ck_assert(!sv_comm_is_possible(member, (int[]){ 0 }, 1));
    for (int other = 1; other < worker->workers; other++)
        ck_assert_int_eq(sv_comm_is_possible(member, (int[]){ other, 0 }, 2), other == 1);
}

START_TEST(every_worker_knows_which_ranks_can_have_one)
{
    job_run(
        (struct job_plan){
            .workers = 6, .servers = 1, .hosts = "AAAAAB", .configure = mix_settings },
        ask_who_can);
}
END_TEST

int main(void)
{
    rig_skip_unless(rig_load_nccl);
    if (sv_gpu_backend == &fake_gpu_ops &&
        SUITE_RUN("on stand-in GPUs", a_break_is_told_again_over_a_mended_link,
                  an_abort_that_waits_for_another_communicators_kernel_ends_that_one_too) !=
            EXIT_SUCCESS)
        return EXIT_FAILURE;
    return SUITE_RUN("communicators",
                     calls_take_any_parts_and_add_16_bit_floats_in_float32_in_the_order_of_members,
                     one_members_abort_ends_the_calls_of_all_and_a_new_number_works,
                     a_death_ends_the_calls_and_is_named,
                     every_worker_knows_which_ranks_can_have_one);
}
