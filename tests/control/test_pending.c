/* Connections to the scheduler that never prove the secret. */
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#include "ps/control/scheduler/scheduler.h"
#include "ps/control/wire/wire.h"
#include "tests/control/rig.h"

#define TAPE_BYTES 4096

static struct sv_address address_of(const struct sv_node_opts *opts)
{
    struct sv_settings settings;
    struct sv_address address;
    assert_ok(sv_settings_read(opts, SV_ROLE_WORKER, &settings));
    assert_ok(sv_address_resolve(&settings, &address));
    return address;
}

static int knock(const struct sv_node_opts *opts)
{
    struct sv_address address = address_of(opts);
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ck_assert_int_ge(fd, 0);
    ck_assert_int_eq(connect(fd, &address.any, sizeof(address.v4)), 0);
    return fd;
}

static bool is_closed(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){ .fd = fd, .events = POLLRDHUP }, 1, timeout_ms) == 1;
}

START_TEST(there_is_a_place_for_each_missing_member_and_the_oldest_go_first)
{
    enum {
        WORKERS = 100,
        EXTRA = 20
    };
    struct sv_node_opts opts = rig_opts(WORKERS, 0);
    opts.heartbeat_ms = 2 * RIG_LONG_MS;
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    int fds[SV_MAX_PENDING + WORKERS + EXTRA];
    for (size_t i = 0; i < SV_COUNT_OF(fds); i++)
        fds[i] = knock(&opts);
    for (size_t i = 0; i < SV_COUNT_OF(fds); i++)
        ck_assert_msg(is_closed(fds[i], i < EXTRA ? RIG_LONG_MS : 0) == (i < EXTRA), "%zu", i);
    sv_scheduler_close(scheduler);
    for (size_t i = 0; i < SV_COUNT_OF(fds); i++)
        close(fds[i]);
}
END_TEST

START_TEST(a_handshake_that_stalls_is_ended)
{
    struct sv_node_opts opts = rig_opts(1, 0);
    opts.heartbeat_ms = 1000;
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    int silent = knock(&opts), halfway = knock(&opts);
    const char greeting[64] = "\xff\0\0\0\0\0\0\0\0\x7f\3\0CURVE"; /* ZMTP 3.0 */
    ck_assert_int_eq(write(halfway, greeting, sizeof(greeting)), sizeof(greeting));
    ck_assert(is_closed(silent, 20000) && is_closed(halfway, 20000));
    sv_scheduler_close(scheduler);
    close(silent);
    close(halfway);
}
END_TEST

struct tape {
    char data[TAPE_BYTES];
    size_t bytes;
};

static bool has(const struct tape *tape, const char *word)
{
    return memmem(tape->data, tape->bytes, word, strlen(word)) != NULL;
}

/* Returns how many bytes came, and passes them on unless to is -1. */
static size_t record(struct tape *tape, int from, int to)
{
    char *start = tape->data + tape->bytes;
    ssize_t got = recv(from, start, TAPE_BYTES - tape->bytes, MSG_DONTWAIT);
    if (got <= 0)
        return 0;
    ck_assert(to < 0 || write(to, start, (size_t)got) == got);
    tape->bytes += (size_t)got;
    return (size_t)got;
}

static void tap_a_join(const struct sv_node_opts *opts, struct sv_scheduler *scheduler,
                       struct tape *said)
{
    struct sv_node_opts by_tap = *opts;
    struct sockaddr_in inet = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    int tap = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    ck_assert(tap >= 0 && bind(tap, (void *)&inet, sizeof(inet)) == 0 && listen(tap, 1) == 0 &&
              getsockname(tap, (void *)&inet, &(socklen_t){ sizeof(inet) }) == 0);
    char text[32];
    snprintf(text, sizeof(text), "127.0.0.1:%d", ntohs(inet.sin_port));
    by_tap.scheduler = text;
    struct member *member = member_start(&by_tap, SV_ROLE_WORKER, 0);
    int near = accept(tap, NULL, NULL), far = knock(opts);
    struct tape heard = { 0 };
    while (sv_scheduler_progress(scheduler).joined[SV_ROLE_WORKER] == 0)
        if (record(said, near, far) + record(&heard, far, near) == 0)
            sleep_ms(1);
    ck_assert(has(&heard, "READY"));
    close(tap);
    close(near);
    close(far);
    ck_assert_int_ne(member_finish(member), SV_OK);
    member_close(member);
    await_joined(scheduler, SV_ROLE_WORKER, 0);
}

START_TEST(a_recorded_join_cannot_be_played_again)
{
    struct sv_node_opts opts = rig_opts(2, 0);
    struct sv_scheduler *scheduler = rig_scheduler(&opts);
    struct tape said = { 0 }, heard = { 0 };
    tap_a_join(&opts, scheduler, &said);

    /* Up to the end of its HELLO, which has 200 bytes; the rest answers the scheduler's WELCOME. */
    size_t first = (size_t)((char *)memmem(said.data, said.bytes, "\5HELLO", 6) - said.data) + 200;
    int fd = knock(&opts);
    ck_assert_int_eq(write(fd, said.data, first), first);
    while (!has(&heard, "WELCOME"))
        ck_assert(record(&heard, fd, -1) > 0 || !is_closed(fd, 1));
    ck_assert_int_eq(write(fd, said.data + first, said.bytes - first), said.bytes - first);
    ck_assert(is_closed(fd, RIG_LONG_MS));
    record(&heard, fd, -1);
    ck_assert(!has(&heard, "READY"));
    ck_assert_int_eq(sv_scheduler_progress(scheduler).joined[SV_ROLE_WORKER], 0);
    close(fd);
    sv_scheduler_close(scheduler);
}
END_TEST

int main(void)
{
    return SUITE_RUN("pending", there_is_a_place_for_each_missing_member_and_the_oldest_go_first,
                     a_handshake_that_stalls_is_ended, a_recorded_join_cannot_be_played_again);
}
