/* The checks of the programs that `bench exchange` is compared with catch one wrong bit. */
#include <unistd.h>

#include "bench/peers/pair.h"
#include "tests/support/suite.h"

enum {
    BYTES = 1000,
    FIRST_TIMED = 9, /* after 2 checked rounds, and 1, 2 and 4 that warm up */
    LAST = FIRST_TIMED + 4 + 1,
};

static struct damage {
    bool in_request;
    int round, byte;
} damage;

static void send_out(const struct pair *pair)
{
    pair_tell(pair, pair->out, pair->out_bytes);
}

static const char *receive_in(const struct pair *pair)
{
    static int round;
    pair_hear(pair, pair->in, pair->in_bytes);
    if (round++ == damage.round && pair->serves == damage.in_request)
        pair->in[damage.byte] ^= 1;
    return pair->in;
}

static int run_with(struct damage wanted)
{
    static const struct pair_ops ops = { pair_tell, pair_hear, send_out, receive_in, NULL, NULL };
    static struct pair pair = { .out_bytes = BYTES, .in_bytes = BYTES, .rounds = 4 };
    damage = wanted;
    pair_fork(&pair);
    int status = pair_run(&pair, &ops);
    if (pair.serves)
        _exit(status);
    return status;
}

START_TEST(sound_rounds_pass)
{
    ck_assert_int_eq(run_with((struct damage){ .round = -1 }), 0);
}
END_TEST

START_TEST(a_wrong_bit_in_the_last_request_fails)
{
    ck_assert_int_eq(run_with((struct damage){ true, LAST, BYTES / 2 }), 1);
}
END_TEST

START_TEST(a_wrong_stamp_on_a_timed_answer_fails)
{
    ck_assert_int_eq(run_with((struct damage){ false, FIRST_TIMED, BYTES - 1 }), 1);
}
END_TEST

int main(void)
{
    return SUITE_RUN("pair", sound_rounds_pass, a_wrong_bit_in_the_last_request_fails,
                     a_wrong_stamp_on_a_timed_answer_fails);
}
