/* tcp links whose path dies, in a network namespace of each test's own. */
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/transport/rig.h"

#define HEARTBEAT_MS 1500
#define SILENT "silent for 1.5 s"
#define OVERFULL_BYTES (32 * SV_MIB) /* more than two sockets hold */

static bool shell(const char *command)
{
    return system(command) == 0; /* NOLINT(cert-env33-c): the commands are constants */
}

/* Root in the new namespace, so that `ip` keeps its rights there. */
static bool isolate(void)
{
    char line[32];
    int bytes = snprintf(line, sizeof(line), "0 %d 1", (int)geteuid());
    if (unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0)
        return false;
    int map = open("/proc/self/uid_map", O_WRONLY | O_CLOEXEC);
    bool mapped = map >= 0 && write(map, line, (size_t)bytes) == bytes;
    if (map >= 0)
        close(map);
    return mapped && shell("PATH=$PATH:/usr/sbin:/sbin ip link set lo up");
}

static struct rig *start(void)
{
    ck_assert(isolate());
    return rig_start();
}

/* Neither end's sockets are told of this. */
static void cut_path(void)
{
    ck_assert(shell("PATH=$PATH:/usr/sbin:/sbin ip link set lo down"));
}

static void start_write(struct rig *rig, struct far_buffer *far, struct counted_move *move,
                        uint64_t *ends)
{
    assert_ok(node_open_buffer(&rig->near, PLAIN, OVERFULL_BYTES, 1));
    *far = rig_open_far(rig, PLAIN, OVERFULL_BYTES, 2);
    rig_stall_far(rig);
    rig_move(rig, move, far, (struct sv_stripes){ .run_bytes = OVERFULL_BYTES, .rows = 1 }, true,
             ends);
}

static void idle(struct rig *rig, unsigned seconds)
{
    sv_runtime_unlock(rig->near.runtime);
    sleep(seconds);
    sv_runtime_lock(rig->near.runtime);
}

static void await_death(struct rig *rig)
{
    rig_await(rig, &rig->near.downs, 1);
    assert_fails(sv_fail_with(sv_link_error(rig->link)), SV_EPEERLOST, SILENT);
    assert_error_says("worker 7");
    ck_assert(!sv_link_mendable(rig->link));
}

START_TEST(an_idle_link_lives_until_its_path_dies_and_both_ends_notice)
{
    struct rig *rig = start();
    idle(rig, 3);
    ck_assert(sv_link_up(rig->link));
    cut_path();
    await_death(rig);
    ck_assert_ptr_nonnull(strstr(rig_far_obituary(rig).text, SILENT));
    rig_stop(rig);
}
END_TEST

START_TEST(a_link_with_bytes_in_flight_dies_with_its_path)
{
    struct rig *rig = start();
    cut_path();
    sv_link_send(rig->link, ASK_COUNT, NULL, 0);
    await_death(rig);
    rig_stop(rig);
}
END_TEST

/* The probes of a full socket back off, until they are further apart than the limit. */
START_TEST(a_peer_that_does_not_read_lives_until_its_path_dies)
{
    struct rig *rig = start();
    struct far_buffer far;
    struct counted_move move;
    uint64_t ends = 0;
    start_write(rig, &far, &move, &ends);
    idle(rig, 7);
    ck_assert(sv_link_up(rig->link));
    ck_assert_uint_eq(ends, 0);
    cut_path();
    await_death(rig);
    ck_assert_int_eq(move.status, SV_EPEERLOST);
    rig_resume_far(rig);
    rig_stop(rig);
}
END_TEST

START_TEST(connecting_over_a_dead_path_takes_no_longer)
{
    ck_assert(isolate());
    struct rig *rig = rig_open();
    /* Loopback drops what it is given for an address that is not this host's. */
    ck_assert(shell("PATH=$PATH:/usr/sbin:/sbin ip route add 192.0.2.1 dev lo"));
    char *host = strchr(rig->far_address, '/') + 1;
    memcpy(host, "192.0.2.1:9", sizeof("192.0.2.1:9"));
    rig->link = rig_connect(rig);
    await_death(rig);
    rig_stop(rig);
}
END_TEST

int main(void)
{
    pid_t child = fork();
    if (child == 0)
        _exit(isolate() ? EXIT_SUCCESS : EXIT_FAILURE);
    int status;
    if (waitpid(child, &status, 0) != child || status != 0)
        return suite_skip("this user may not make a network namespace, or ip is not installed");
    rig_setup.van = SV_VAN_TCP;
    rig_setup.heartbeat_ms = HEARTBEAT_MS;
    return SUITE_RUN("dead paths", an_idle_link_lives_until_its_path_dies_and_both_ends_notice,
                     a_link_with_bytes_in_flight_dies_with_its_path,
                     a_peer_that_does_not_read_lives_until_its_path_dies,
                     connecting_over_a_dead_path_takes_no_longer);
}
