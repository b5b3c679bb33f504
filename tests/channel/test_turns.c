/* The order in which requests are taken, and back-pressure. The argument names the van. */
#include <unistd.h>

#include "tests/channel/ends.h"

/* No slot gets a whole batch. */
static const struct turn {
    int worker, slot;
    const char *word;
} turns[] = { { 2, 1, "first" }, { 0, 0, "second" }, { 1, 1, "third" }, { 2, 0, "fourth" } };

static void call_in_turns(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "turns", small_opts(2));
    for (const struct turn *turn = turns; turn < turns + SV_COUNT_OF(turns); turn++) {
        if (turn->worker == worker->rank)
            assert_ok(call_with(channel, turn->slot, turn->word));
        job_meet(worker, 4);
    }
    for (const struct turn *turn = turns; turn < turns + SV_COUNT_OF(turns); turn++) {
        if (turn->worker != worker->rank)
            continue;
        assert_ok(sv_channel_wait(channel, turn->slot, SV_WAIT_DEFAULT));
        assert_got(channel, turn->slot, 0, turn->word);
    }
    assert_ok(sv_channel_close(channel));
}

/* A wait for the batch takes nothing when it times out, but tells whose requests are there. */
static bool has_arrived(struct sv_channel *channel, const struct turn *turn)
{
    assert_fails(sv_channel_wait(channel, turn->slot, 1), SV_ETIMEDOUT, "worker");
    int missing[3];
    size_t count = sv_last_error_ranks(SV_ROLE_WORKER, missing, 3);
    while (count > 0)
        if (missing[--count] == turn->worker)
            return false;
    return true;
}

static void serve_in_turns(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "turns", small_opts(2));
    for (size_t i = 0; i < SV_COUNT_OF(turns); i++) {
        while (!has_arrived(channel, &turns[i]))
            continue;
        job_meet(server, 4);
    }
    int slot, worker;
    for (size_t i = 0; i < SV_COUNT_OF(turns); i++) {
        assert_ok(sv_channel_wait_any(channel, SV_WAIT_DEFAULT, &slot, &worker));
        assert_got(channel, slot, worker, turns[i].word);
        ck_assert(slot == turns[i].slot && worker == turns[i].worker);
    }
    assert_fails(sv_channel_wait_any(channel, 10, &slot, &worker), SV_ETIMEDOUT, "turns");
    for (size_t i = SV_COUNT_OF(turns); i-- > 0;)
        assert_ok(answer_with(channel, turns[i].slot, turns[i].worker, turns[i].word));
    close_after_workers(channel);
}

START_TEST(requests_are_taken_oldest_first_and_answered_in_any_order)
{
    job_run((struct job_plan){ .workers = 3, .servers = 1, .serve = serve_in_turns },
            call_in_turns);
}
END_TEST

enum {
    BUSY_ROUNDS = 6
};

/* The workers call one after the other, beginning with another in each round. */
static void call_a_busy_server(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "busy", small_opts(1));
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        job_meet(worker, 4);
        for (int turn = 0; turn < 3; turn++) {
            if (worker->rank == (round + turn) % 3)
                assert_ok(call_with(channel, 0, "ping"));
            job_meet(worker, 4);
        }
        assert_ok(sv_channel_wait(channel, 0, SV_WAIT_DEFAULT));
    }
    assert_ok(sv_channel_close(channel));
}

static void look_up_late(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "busy", small_opts(1));
    for (int round = 0; round < BUSY_ROUNDS; round++) {
        for (int i = 0; i < 4; i++)
            job_meet(server, 4);
        uint64_t last_ns = 0;
        for (int i = 0, slot, worker; i < 3; i++) {
            assert_ok(sv_channel_wait_any(channel, SV_WAIT_DEFAULT, &slot, &worker));
            assert_ok(answer_with(channel, slot, worker, "pong"));
            struct sv_timing timing = { .size = sizeof(timing) };
            assert_ok(sv_channel_timing(channel, slot, worker, &timing));
            ck_assert_msg(timing.arrived_ns >= last_ns, "worker %d's request was passed over",
                          worker);
            last_ns = timing.arrived_ns;
        }
    }
    close_after_workers(channel);
}

START_TEST(requests_that_came_while_the_server_was_busy_are_taken_oldest_first)
{
    job_run((struct job_plan){ .workers = 3, .servers = 1, .serve = look_up_late },
            call_a_busy_server);
}
END_TEST

enum {
    HASTY_CALLS = 20
};

static void call_without_waiting(struct worker *worker)
{
    struct sv_channel *channel = worker_channel(worker, "full", small_opts(2));
    uint8_t numbers[HASTY_CALLS], answers[HASTY_CALLS] = { 0 };
    for (int i = 0; i < HASTY_CALLS; i++) {
        numbers[i] = (uint8_t)(i + 1);
        struct sv_parcel parcel = byte_parcel(WORD_KEY, SV_EVERY, &numbers[i], 1);
        struct sv_place place = { WORD_KEY, 0, &answers[i], 1 };
        assert_ok(sv_channel_call(channel, i % 2, &parcel, 1, &place, 1, NULL));
        if (i >= 2) /* it has waited for the slot's last call */
            ck_assert_int_eq(answers[i - 2], numbers[i - 2]);
    }
    for (int slot = 0; slot < 2; slot++)
        assert_ok(sv_channel_wait(channel, slot, SV_WAIT_DEFAULT));
    ck_assert_mem_eq(answers, numbers, sizeof(numbers));
    assert_ok(sv_channel_close(channel));
}

static void serve_slowly(struct server *server)
{
    struct sv_channel *channel = server_channel(server, "full", small_opts(2));
    uint8_t answers[HASTY_CALLS];
    for (int i = 0; i < HASTY_CALLS; i++) {
        assert_ok(sv_channel_wait(channel, i % 2, SV_WAIT_DEFAULT));
        usleep(2000); /* time for a call that did not wait to overwrite this one */
        const struct sv_parcel *got;
        size_t count;
        assert_ok(sv_channel_received(channel, i % 2, 0, &got, &count));
        answers[i] = *(const uint8_t *)got->data;
        ck_assert_int_eq(answers[i], i + 1);
        struct sv_parcel parcel = byte_parcel(WORD_KEY, 0, &answers[i], 1);
        assert_ok(sv_channel_answer(channel, i % 2, 0, &parcel, 1, NULL));
    }
    close_after_workers(channel);
}

START_TEST(a_full_pipeline_holds_the_worker_back_and_loses_nothing)
{
    job_run((struct job_plan){ .workers = 1, .servers = 1, .serve = serve_slowly },
            call_without_waiting);
}
END_TEST

int main(int argc, char **argv)
{
    if (!job_choose_van(argc, argv))
        return SUITE_SKIPPED;
    return SUITE_RUN("turns", requests_are_taken_oldest_first_and_answered_in_any_order,
                     requests_that_came_while_the_server_was_busy_are_taken_oldest_first,
                     a_full_pipeline_holds_the_worker_back_and_loses_nothing);
}
