/* The clock of deadlines leaves out time in which the process is stopped, and no other time. */
#include <shardvan/clock.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "src/base/thread.h"
#include "tests/support/stop.h"
#include "tests/support/suite.h"

#define WAIT_NS (1000 * SV_NS_PER_MS)
#define STOP_NS (1500 * SV_NS_PER_MS)

static void sleep_ns(uint64_t ns)
{
    struct timespec time = sv_timespec(ns);
    nanosleep(&time, NULL);
}

static void wait_on_a_condition(uint64_t deadline_ns)
{
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    pthread_cond_t cond;
    pthread_cond_init(&cond, NULL);
    pthread_mutex_lock(&mutex);
    while (sv_cond_wait_until(&cond, &mutex, deadline_ns))
        continue;
    pthread_mutex_unlock(&mutex);
}

/* This thread is awake when the process continues, and so reads the clock before it has ticked. */
static void poll_the_clock(uint64_t deadline_ns)
{
    for (uint64_t last_ns = 0, now_ns; (now_ns = sv_now_ns()) < deadline_ns; last_ns = now_ns)
        if (now_ns < last_ns)
            _exit(2);
}

/* A child waits for WAIT_NS, and is stopped meanwhile for longer than that. */
static void assert_stop_is_left_out(void (*await)(uint64_t deadline_ns))
{
    int ready[2], status;
    char byte = 0;
    ck_assert_int_eq(pipe(ready), 0);
    uint64_t began_ns = sv_monotonic_ns();
    pid_t child = fork();
    if (child == 0) {
        assert_ok(sv_clock_hold());
        uint64_t deadline_ns = sv_now_ns() + WAIT_NS;
        ck_assert_int_eq(write(ready[1], &byte, 1), 1);
        await(deadline_ns);
        _exit(0);
    }
    ck_assert_int_eq(read(ready[0], &byte, 1), 1);
    stop_process(child);
    sleep_ns(STOP_NS);
    kill(child, SIGCONT);
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_int_eq(status, 0);
    ck_assert_uint_ge(sv_monotonic_ns() - began_ns, WAIT_NS + STOP_NS - 200 * SV_NS_PER_MS);
}

START_TEST(a_timed_wait_outlasts_a_stop)
{
    assert_stop_is_left_out(wait_on_a_condition);
}
END_TEST

START_TEST(the_clock_neither_jumps_nor_goes_back_after_a_stop)
{
    assert_stop_is_left_out(poll_the_clock);
}
END_TEST

static bool keeps_running(void)
{
    uint64_t began_ns = sv_now_ns();
    sleep_ns(WAIT_NS);
    return sv_now_ns() - began_ns >= WAIT_NS / 2;
}

START_TEST(it_runs_while_unread_in_a_forked_child_and_after_its_release)
{
    assert_ok(sv_clock_hold());
    int status;
    pid_t child = fork();
    if (child == 0)
        _exit(!keeps_running());
    ck_assert(keeps_running());
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_int_eq(status, 0);
    sv_clock_release();
    ck_assert(keeps_running());
}
END_TEST

int main(void)
{
    return SUITE_RUN("clock", a_timed_wait_outlasts_a_stop,
                     the_clock_neither_jumps_nor_goes_back_after_a_stop,
                     it_runs_while_unread_in_a_forked_child_and_after_its_release);
}
