/* A host's stage through its interface alone. The workers are bare members on threads, and an owner
 * that negates each share stands in for the servers. */
#include <pthread.h>
#include <shardvan.h>
#include <stdlib.h>

#include "ps/local/local.h"
#include "ps/local/records.h"
#include "tests/support/suite.h"

enum {
    WORKERS = 3,
    BLOCKS = 20,                      /* more than a stage's window */
    ELEMENTS = BLOCKS * 20000 + 1001, /* so that shares are padded */
};

struct worker {
    pthread_t thread;
    struct sv_node_opts opts;
    struct sv_member member;
    struct sv_local *local;
    struct sv_local_stage *stage;
    struct sv_local_share *posted[BLOCKS];
    int posts, answers;
    int refused_post; /* counting from 1; 0 for none */
    bool is_woken;
    uint64_t elements_posted;
    const struct sv_error *error;
    json_t *peer_infos; /* keeps the addresses of the others, once it has no control client */
    int32_t values[ELEMENTS];
};

static void (*body)(struct worker *worker);
static pthread_barrier_t all_here;

static int32_t *element_of(const struct sv_side *side, uint64_t index)
{
    return (int32_t *)(side->region->base + side->offset) + (side->holdings->origin + index);
}

static int post(void *owner, const struct sv_side *in, const struct sv_side *out,
                struct sv_local_share *share)
{
    struct worker *worker = owner;
    if (worker->posts + 1 == worker->refused_post)
        return sv_fail(SV_ESYSTEM, "the owner refuses block %d", worker->posts);
    ck_assert_uint_eq(in->terms, WORKERS);
    struct sv_range range = in->holdings->range;
    for (uint64_t i = range.first; i < range.first + range.count; i++)
        *element_of(out, i) = -*element_of(in, i);
    worker->elements_posted += range.count;
    worker->posted[worker->posts++] = share;
    worker->is_woken = true;
    return SV_OK;
}

static void wake(void *owner)
{
    ((struct worker *)owner)->is_woken = true;
}

static void keep_error(void *owner, const struct sv_error *error)
{
    struct worker *worker = owner;
    ck_assert_ptr_null(worker->error);
    sv_error_keep(&worker->error, error);
}

static bool is_woken(void *worker)
{
    return ((struct worker *)worker)->is_woken;
}

static void await(struct worker *worker, bool (*ready)(void *))
{
    ck_assert(sv_runtime_wait(worker->member.runtime, ready, worker, sv_deadline_ns(30000)));
}

static void run_stage(struct worker *worker)
{
    worker->posts = worker->answers = 0;
    while (sv_local_stage_advance(worker->stage)) {
        await(worker, is_woken);
        worker->is_woken = false;
        while (worker->answers < worker->posts)
            sv_local_share_end(worker->posted[worker->answers++], false);
    }
    sv_local_stage_close(worker->stage);
}

/* Reduce the workers' values in place. Returns the error with which the stage failed. */
static int reduce(struct worker *worker, uint64_t round, enum sv_op op)
{
    static const struct sv_local_stage_ops ops = { .post = post, .wake = wake, .fail = keep_error };
    struct sv_shape shape = { .axes = 1, .size = { ELEMENTS } };
    struct sv_blocks blocks = { .elements = ELEMENTS, .unit = 1, .count = BLOCKS, .spread = 1 };
    struct sv_layout *layout;
    struct sv_holdings *own;
    struct sv_region *region;
    for (int32_t i = 0; i < ELEMENTS; i++)
        worker->values[i] = i * (worker->member.rank + 1);
    assert_ok(sv_layout_parse("0,1,2:P(sum)", &layout));
    assert_ok(sv_layout_holdings(layout, &shape, worker->member.rank, SV_GIVES, &own));
    assert_ok(sv_region_open(worker->member.transport, worker->values, sizeof(worker->values),
                             false, false, &region));
    struct sv_side side = {
        .holdings = own->holdings, .count = 1, .dtype = SV_INT32, .region = region
    };
    struct sv_local_spec spec = { .sequence = 1,
                                  .name = "values",
                                  .shape = &shape,
                                  .blocks = &blocks,
                                  .in = side,
                                  .out = side,
                                  .out_match = SV_LOCAL_MATCH_ALL,
                                  .op = op,
                                  .wire_dtype = SV_UNSET,
                                  .ops = &ops,
                                  .owner = worker };
    assert_ok(sv_local_match(worker->local, layout, &shape, SV_GIVES, own, &spec.in_match));
    assert_ok(sv_local_stage_open(worker->local, &spec, &worker->stage));
    ck_assert_ptr_nonnull(worker->stage);
    sv_local_stage_number(worker->stage, round);
    run_stage(worker);
    sv_region_close(worker->member.transport, region);
    free(own);
    sv_layout_free(layout);
    int status = sv_fail_with(worker->error);
    sv_error_replace(&worker->error, NULL);
    return status;
}

static void sum(struct worker *worker, uint64_t round)
{
    worker->elements_posted = 0;
    assert_ok(reduce(worker, round, SV_OP_SUM));
    int32_t right = 0;
    while (right < ELEMENTS && worker->values[right] == -6 * right)
        right++;
    ck_assert_int_eq(right, ELEMENTS);
    ck_assert_int_eq(worker->posts, BLOCKS);
    ck_assert_uint_lt(worker->elements_posted, ELEMENTS / WORKERS + 64 * BLOCKS);
}

static const char *no_name(void *context, uint64_t sequence)
{
    (void)context, (void)sequence;
    return NULL;
}

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    enum sv_switch local_reduce;
    assert_ok(sv_member_open(&worker->member, &worker->opts, SV_ROLE_WORKER));
    assert_ok(sv_local_prepare(&worker->member, &local_reduce));
    assert_ok(sv_member_join(&worker->member, local_reduce));
    assert_ok(sv_local_open(&worker->member, no_name, NULL, &worker->local));
    assert_ok(sv_member_start(&worker->member));
    assert_ok(sv_local_start(worker->local));
    sv_runtime_lock(worker->member.runtime);
    body(worker);
    sv_runtime_unlock(worker->member.runtime);
    pthread_barrier_wait(&all_here);
    sv_local_stop(worker->local);
    sv_member_leave(&worker->member);
    sv_local_close(worker->local);
    sv_member_close(&worker->member);
    json_decref(worker->peer_infos);
    return NULL;
}

static void run_host(void (*each)(struct worker *worker))
{
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = "127.0.0.1:0";
    opts.secret = "the secret of this test";
    opts.workers = WORKERS;
    opts.servers = 0;
    opts.van = "shm";
    opts.local_reduce = "on";
    struct sv_scheduler *scheduler;
    assert_ok(sv_scheduler_open(&opts, &scheduler));
    opts.scheduler = sv_scheduler_address(scheduler);
    struct worker *workers = calloc(WORKERS, sizeof(*workers));
    ck_assert_ptr_nonnull(workers);
    body = each;
    pthread_barrier_init(&all_here, NULL, WORKERS);
    for (opts.rank = 0; opts.rank < WORKERS; opts.rank++) {
        struct worker *worker = &workers[opts.rank];
        worker->opts = opts;
        ck_assert_int_eq(pthread_create(&worker->thread, NULL, run_worker, worker), 0);
    }
    for (int rank = 0; rank < WORKERS; rank++)
        pthread_join(workers[rank].thread, NULL);
    pthread_barrier_destroy(&all_here);
    free(workers);
    sv_scheduler_close(scheduler);
}

static void sum_once(struct worker *worker)
{
    sum(worker, 1);
}

START_TEST(each_worker_posts_its_share_and_all_get_the_whole)
{
    run_host(sum_once);
}
END_TEST

static void fail_and_go_on(struct worker *worker)
{
    worker->refused_post = worker->member.rank == 2 ? 3 : 0;
    assert_fails(reduce(worker, 1, SV_OP_SUM), SV_ESYSTEM, "the owner refuses block 2");
    worker->refused_post = 0;
    assert_fails(reduce(worker, 2, worker->member.rank == 1 ? SV_OP_MAX : SV_OP_SUM), SV_EMISMATCH,
                 "worker 1 reduces host memory with max in int32");
    sum(worker, 3);
}

START_TEST(one_owners_failure_or_a_mismatch_fails_that_round_for_all)
{
    run_host(fail_and_go_on);
}
END_TEST

static bool has_lost_worker_2(void *worker)
{
    return sv_peer_is_lost(
        sv_peer_find(&((struct worker *)worker)->member, sv_peer(SV_ROLE_WORKER, 2)));
}

/* Worker 2 is out of the job and does not know it, like one that wakes from a long stop. */
static void vote_after_leaving(struct worker *worker)
{
    if (worker->member.rank != 2)
        await(worker, has_lost_worker_2);
    sv_runtime_unlock(worker->member.runtime);
    if (worker->member.rank == 2) {
        const struct sv_job_roster *roster = sv_control_roster(worker->member.control);
        worker->peer_infos = json_incref((json_t *)roster->peer_infos[SV_ROLE_WORKER]);
        sv_control_close(worker->member.control);
        worker->member.control = NULL;
    }
    pthread_barrier_wait(&all_here);
    sv_runtime_lock(worker->member.runtime);
    ck_assert_int_eq(reduce(worker, 1, SV_OP_SUM), SV_EPEERLOST);
}

START_TEST(a_worker_that_the_others_have_lost_does_not_wait_for_them)
{
    run_host(vote_after_leaving);
}
END_TEST

static const struct bad_record {
    uint32_t type;
    size_t bytes;
    struct sv_vote_record data; /* the largest that begins with a team */
    int receiver;
} bad_records[] = {
    { SV_RECORD_VOTE, sizeof(struct sv_team_id), { .terms.team.members = 7 }, 0 }, /* cut short */
    { SV_RECORD_VOTE, sizeof(struct sv_vote_record), { .terms.team.members = 3 }, 0 }, /* not its team */
    { SV_RECORD_VOTE, sizeof(struct sv_vote_record), { .terms.team.members = 15 }, 0 }, /* no such worker */
    { SV_RECORD_VOTE, sizeof(struct sv_vote_record), { .terms.team = { 0, 7, true } }, 0 }, /* no GPUs */
    { SV_RECORD_VOTE, sizeof(struct sv_vote_record), { .terms.team.members = 7 }, 1 }, /* not to the leader */
    { SV_RECORD_VOTE, sizeof(struct sv_vote_record), { .terms.team.members = 7, .phase = 2 }, 0 },
    { SV_RECORD_GO, sizeof(struct sv_go_record), { .terms.team.members = 7 }, 0 }, /* no such round */
}, *bad;

static struct sv_peer *other_end(struct worker *worker)
{
    int rank = worker->member.rank == bad->receiver ? 2 : bad->receiver;
    return sv_peer_find(&worker->member, sv_peer(SV_ROLE_WORKER, rank));
}

static bool is_cut(void *worker)
{
    return sv_peer_is_lost(other_end(worker));
}

static void send_bad_record(struct worker *worker)
{
    if (worker->member.rank == 2) {
        ck_assert_int_eq(sv_peer_reach(other_end(worker)), SV_EAGAIN);
        sv_record_send(sv_peer_link(other_end(worker)), bad->type, &bad->data, bad->bytes, NULL);
    } else if (worker->member.rank == bad->receiver) {
        await(worker, is_cut);
        sv_fail_with(sv_peer_error(other_end(worker)));
        assert_error_says("malformed record");
    }
}

START_TEST(a_record_that_makes_no_sense_cuts_the_link)
{
    for (bad = bad_records; bad < bad_records + SV_COUNT_OF(bad_records); bad++)
        run_host(send_bad_record);
}
END_TEST

int main(void)
{
    return SUITE_RUN("local stage", each_worker_posts_its_share_and_all_get_the_whole,
                     one_owners_failure_or_a_mismatch_fails_that_round_for_all,
                     a_worker_that_the_others_have_lost_does_not_wait_for_them,
                     a_record_that_makes_no_sense_cuts_the_link);
}
