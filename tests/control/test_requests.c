/* Barriers, the key-value table and tensor claims. */
#include <stdio.h>

#include "tests/control/rig.h"

static struct sv_scheduler *scheduler;
static struct member *members[8];
static int member_count;

static void start(int workers, int servers)
{
    struct sv_node_opts opts = rig_opts(workers, servers);
    scheduler = rig_scheduler(&opts);
    members_join(&opts, members);
    member_count = workers + servers;
}

static void stop(void)
{
    rig_finish(scheduler, members, member_count);
}

static int count_at_barriers(struct member *member)
{
    static atomic_int arrivals;
    for (int round = 1; round <= 100; round++) {
        arrivals++;
        int rc = member_barrier(member);
        if (rc != SV_OK)
            return rc;
        if (arrivals < 3 * round)
            return sv_fail(SV_EPROTO, "barrier %d let a worker through early", round);
    }
    return SV_OK;
}

START_TEST(a_barrier_holds_until_every_worker_is_there)
{
    start(3, 1);
    for (int i = 0; i < 3; i++)
        member_begin(members[i], count_at_barriers);
    for (int i = 0; i < 3; i++)
        assert_ok(member_finish(members[i]));
    assert_fails(member_barrier(members[3]), SV_EINVAL, "only workers");
    stop();
}
END_TEST

START_TEST(a_barrier_that_timed_out_is_waited_at_again)
{
    start(3, 1);
    for (int i = 0; i < 3; i++)
        members[i]->settings.timeout_ms = 50;
    for (int attempt = 0; attempt < 3; attempt++)
        assert_fails(member_barrier(members[1]), SV_ETIMEDOUT,
                     "barrier 1: after 0.05 s, workers 0, 2 had not reached it");
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "0 2");
    ck_assert_str_eq(blamed(SV_ROLE_SERVER), "");
    assert_fails(member_barrier(members[0]), SV_ETIMEDOUT, "worker 2 had not");
    for (int i = 2; i >= 0; i--)
        assert_ok(member_barrier(members[i]));
    assert_fails(member_barrier(members[0]), SV_ETIMEDOUT, "barrier 2: after 0.05 s, workers 1, 2");
    stop();
}
END_TEST

START_TEST(a_worker_that_left_fails_the_barrier)
{
    start(2, 0);
    member_begin(members[0], member_barrier);
    sleep_ms(50);
    member_close(members[--member_count]);
    assert_fails(member_finish(members[0]), SV_EPEERLOST, "left the job");
    assert_fails(member_barrier(members[0]), SV_EPEERLOST, "worker 1 (pid ");
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "1");
    ck_assert(member_await_gone(members[0], sv_peer(SV_ROLE_WORKER, 1))->in_order);
    stop();
}
END_TEST

#define ODD_KEY "caf\xe9 \"%s\"\n"
static uint8_t got[SV_MAX_VALUE_BYTES];
static size_t got_bytes;

static int get_odd_key(struct member *member)
{
    return sv_control_get(member->control, ODD_KEY, got, sizeof(got), &got_bytes);
}

START_TEST(a_get_waits_for_a_value_of_any_bytes)
{
    start(1, 1);
    static uint8_t value[SV_MAX_VALUE_BYTES];
    uint64_t seed = 1;
    for (size_t i = 0; i < sizeof(value); i++)
        value[i] = (uint8_t)random_next(&seed);
    member_begin(members[0], get_odd_key);
    sleep_ms(50);
    assert_ok(sv_control_put(members[0]->control, "another", "x", 1));
    ck_assert(!members[0]->returned);
    assert_ok(sv_control_put(members[1]->control, ODD_KEY, value, sizeof(value)));
    assert_ok(member_finish(members[0]));
    ck_assert_uint_eq(got_bytes, sizeof(value));
    ck_assert_mem_eq(got, value, sizeof(value));

    assert_ok(sv_control_put(members[1]->control, ODD_KEY, NULL, 0));
    assert_ok(get_odd_key(members[0]));
    ck_assert_uint_eq(got_bytes, 0);
    stop();
}
END_TEST

START_TEST(the_table_explains_what_it_cannot_do)
{
    start(1, 0);
    struct sv_control *control = members[0]->control;
    static char large[SV_MAX_VALUE_BYTES + 1];
    assert_fails(sv_control_put(control, "k", large, sizeof(large)), SV_EINVAL, "65537 bytes");
    assert_fails(sv_control_put(control, "", "v", 1), SV_EINVAL, "a key must");
    assert_fails(sv_control_put(control, "k", NULL, 1), SV_EINVAL, "NULL");
    memset(large, 'k', 1025);
    assert_fails(sv_control_put(control, large, "v", 1), SV_EINVAL, "1024 bytes");
    members[0]->settings.timeout_ms = 50;
    assert_fails(sv_control_get(control, "k", got, 3, NULL), SV_ETIMEDOUT, "get of \"k\": after");
    assert_ok(sv_control_put(control, "k", "four", 4));
    assert_fails(sv_control_get(control, "k", got, 3, NULL), SV_EINVAL, "has 4 bytes");
    ck_assert_uint_eq(got[0], 0);
    stop();
}
END_TEST

static void assert_grant(int worker, const char *name, uint64_t bytes, uint32_t spread, uint32_t id,
                         int first_server)
{
    struct sv_claim claim = {
        .name = name, .definition = "float32[4]", .bytes = bytes, .spread = spread
    };
    struct sv_grant grant;
    assert_ok(sv_control_claim(members[worker]->control, &claim, &grant));
    ck_assert_uint_eq(grant.id, id);
    ck_assert_int_eq(grant.first_server, first_server);
}

START_TEST(tensors_go_to_the_least_loaded_server)
{
    start(2, 3);
    assert_grant(0, "a", 100, 1, 1, 0);
    assert_grant(1, "b", 10, 1, 2, 1);
    assert_grant(0, "b", 10, 1, 2, 1);
    assert_grant(0, "c", 30, 2, 3, 2); /* the loads are now 115, 10, 15 */
    assert_grant(1, "d", 8 * SV_GIB, 1, 4, 1);
    assert_grant(1, "e", 101, 1, 5, 2);
    assert_grant(1, "\xff", 1, 1, 6, 0);
    stop();
}
END_TEST

START_TEST(workers_that_disagree_are_both_named)
{
    start(2, 1);
    assert_grant(1, "w", 16, 1, 1, 0);
    struct sv_claim claim = { .name = "w", .definition = "int64[2]", .bytes = 16, .spread = 1 };
    struct sv_grant grant;
    assert_fails(sv_control_claim(members[0]->control, &claim, &grant), SV_EMISMATCH,
                 "\"w\": worker 0 opens it as int64[2], but worker 1 opened it as float32[4]");
    ck_assert_str_eq(blamed(SV_ROLE_WORKER), "1 0");

    static char huge[1 << 20];
    claim.definition = memset(huge, 'x', sizeof(huge) - 1);
    assert_fails(sv_control_claim(members[0]->control, &claim, &grant), SV_EINVAL, "at most");
    assert_grant(0, "w", 16, 1, 1, 0);
    stop();
}
END_TEST

START_TEST(many_tensors_are_spread_evenly)
{
    start(1, 4);
    for (int i = 0; i < 5000; i++) {
        char name[32];
        snprintf(name, sizeof(name), "layer.%d", i);
        assert_grant(0, name, 16, 1, (uint32_t)i + 1, i % 4);
    }
    stop();
}
END_TEST

int main(void)
{
    return SUITE_RUN("requests", a_barrier_holds_until_every_worker_is_there,
                     a_barrier_that_timed_out_is_waited_at_again,
                     a_worker_that_left_fails_the_barrier, a_get_waits_for_a_value_of_any_bytes,
                     the_table_explains_what_it_cannot_do, tensors_go_to_the_least_loaded_server,
                     workers_that_disagree_are_both_named, many_tensors_are_spread_evenly);
}
