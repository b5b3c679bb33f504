/* Links over several rails, in a guest of scripts/rdma-vm with four NICs. The near node has NICs 0
 * and 1, and the far one 2 and 3, unless a test says otherwise.
 *
 * usage: test_rails [cuts|conformance]
 *   cuts         pull cables, which takes as long as a NIC goes on retrying
 *   conformance  the suite of every van, over two rails */
#include <errno.h>
#include <net/if.h>
#include <rdma/rdma_cma.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/guest.h"
#include "tests/transport/rig.h"

#define MAX_MOVES 8

static const char *driver; /* "rxe" or "siw" */
static time_t skipped_s;
static bool steals_join;
static uint8_t stolen_join[SV_VAN_HANDSHAKE_BYTES];

int __real_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now);
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
    int rc = __real_clock_gettime(clock, now);
    now->tv_sec += skipped_s;
    return rc;
}

int __real_rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms);
int __wrap_rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms);
int __wrap_rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *terms)
{
    if (!steals_join || memcmp(terms->private_data, "sv-join", sizeof("sv-join")) != 0)
        return __real_rdma_connect(id, terms);
    memcpy(stolen_join, terms->private_data, sizeof(stolen_join));
    steals_join = false;
    errno = EHOSTUNREACH;
    return -1;
}

/* The text with the driver's name for each '@'. Valid until the next call. */
static const char *named(const char *pattern)
{
    static char text[SV_SETTING_BYTES];
    char *end = text;
    for (; *pattern != '\0'; pattern++)
        end = *pattern == '@' ? stpcpy(end, driver) : mempcpy(end, pattern, 1);
    *end = '\0';
    return text;
}

static void plug(int nic, bool in)
{
    struct ifreq request = { .ifr_flags = IFF_BROADCAST | IFF_MULTICAST | (in ? IFF_UP : 0) };
    snprintf(request.ifr_name, sizeof(request.ifr_name), "sw%d", nic);
    int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    ck_assert_int_eq(ioctl(fd, SIOCSIFFLAGS, &request), 0);
    close(fd);
}

/* From here on, this process logs to a file. */
static void capture_log(void)
{
    ck_assert_int_eq(dup2(memfd_create("log", 0), STDERR_FILENO), STDERR_FILENO);
}

static int times_logged(const char *pattern)
{
    char log[8192] = "";
    ck_assert_int_ge(pread(STDERR_FILENO, log, sizeof(log) - 1, 0), 0);
    int count = 0;
    for (const char *at = log; (at = strstr(at, named(pattern))) != NULL; at++)
        count++;
    return count;
}

static void use_nics(const char *near, const char *far)
{
    snprintf(rig_setup.nics[0], sizeof(rig_setup.nics[0]), "%s", named(near));
    snprintf(rig_setup.nics[1], sizeof(rig_setup.nics[1]), "%s", named(far));
}

static struct rig *open_on(const char *near, const char *far)
{
    use_nics(near, far);
    return rig_open();
}

/* Let the near engine run for a moment, unless patience has run out. */
static void idle(struct rig *rig, uint64_t deadline_ns, const char *awaited)
{
    ck_assert_msg(sv_now_ns() < deadline_ns, "still waiting for %s", awaited);
    sv_runtime_unlock(rig->near.runtime);
    usleep(20000);
    sv_runtime_lock(rig->near.runtime);
}

static const char *path_of(const struct rig *rig)
{
    static char path[SV_SETTING_BYTES];
    sv_link_describe(rig->link, path, sizeof(path));
    return path;
}

static int lanes_of(const struct rig *rig)
{
    int lanes = 1;
    for (const char *at = path_of(rig); *at != '\0'; at++)
        lanes += *at == '+';
    return lanes;
}

/* Make a link that has this many lanes. On a slow machine it may be up before they are, and a
 * cable that has just been plugged in may serve only a later link. */
static void link_up(struct rig *rig, int lanes)
{
    for (uint64_t deadline_ns = sv_deadline_ns(RIG_PATIENCE_MS);;) {
        rig->link = rig_connect(rig);
        rig_ask(rig, ASK_COUNT, NULL, 0);
        for (uint64_t end_ns = sv_deadline_ns(3000); lanes_of(rig) < lanes && sv_now_ns() < end_ns;)
            idle(rig, deadline_ns, "lanes");
        ck_assert_int_le(lanes_of(rig), lanes);
        if (lanes_of(rig) == lanes)
            return;
        sv_link_close(rig->link, sv_error_new(SV_ECANCELED, "it has too few lanes"));
        rig_far_obituary(rig);
    }
}

static struct rig *start(const char *near, const char *far, int lanes)
{
    struct rig *rig = open_on(near, far);
    link_up(rig, lanes);
    return rig;
}

static struct sv_stripes flat(uint64_t bytes)
{
    return (struct sv_stripes){ .run_bytes = bytes, .rows = 1 };
}

/* Make one move between new buffers, and compare its target with a model. The record that asks for
 * the far buffer's hash is sent straight after the move has started. */
static void check_move(struct rig *rig, struct sv_stripes stripes, bool write)
{
    uint64_t bytes = sv_max(sv_stripes_end(&stripes, stripes.local_offset, stripes.local_stride),
                            sv_stripes_end(&stripes, stripes.remote_offset, stripes.remote_stride));
    bytes += 100;
    uint64_t near_seed = rig->near.answers << 33, far_seed = near_seed + (UINT64_C(1) << 32);
    assert_ok(node_open_buffer(&rig->near, PLAIN, bytes, near_seed));
    struct far_buffer far = rig_open_far(rig, PLAIN, bytes, far_seed);
    struct counted_move move;
    uint64_t ends = 0;
    rig_move(rig, &move, &far, stripes, write, &ends);
    uint64_t hash = write ? rig_ask(rig, ASK_HASH, NULL, 0) : 0;
    rig_await(rig, &ends, 1);
    assert_ok(move.status);
    if (!write)
        assert_ok(node_hash_buffer(&rig->near, &hash));

    char *near_model = seeded_bytes(bytes, near_seed), *far_model = seeded_bytes(bytes, far_seed);
    for (uint64_t row = 0; row < stripes.rows; row++) {
        char *local = near_model + stripes.local_offset + row * stripes.local_stride;
        char *remote = far_model + stripes.remote_offset + row * stripes.remote_stride;
        memcpy(write ? remote : local, write ? local : remote, stripes.run_bytes);
    }
    uint64_t expected = hash_bytes(write ? far_model : near_model, bytes);
    free(near_model);
    free(far_model);
    ck_assert_uint_eq(hash, expected);
}

/* The same, and these two NICs must each have carried half of it, but for rounding. */
static void check_striped(struct rig *rig, struct sv_stripes stripes, bool write, int a, int b)
{
    const char *direction = write == (a < 2) ? "tx" : "rx";
    uint64_t before[] = { guest_counter(a, direction), guest_counter(b, direction) };
    check_move(rig, stripes, write);
    uint64_t half = stripes.rows * (stripes.run_bytes - 512) / 2;
    ck_assert_uint_ge(guest_counter(a, direction) - before[0], half);
    ck_assert_uint_ge(guest_counter(b, direction) - before[1], half);
}

START_TEST(large_moves_are_halved_and_small_ones_go_whole)
{
    const struct sv_stripes shapes[] = {
        { 256 * SV_KIB + 1, 1, 3, 0, 5, 0 },
        { 140001, 3, 1, 140002, 2, 140077 }, /* each run is cut */
        { 8191, 40, 7, 8200, 0, 9000 },      /* the runs are dealt out */
    };
    struct rig *rig = start("@0,@1", "@2,@3", 2);
    for (size_t i = 0; i < 2 * SV_COUNT_OF(shapes); i++)
        check_striped(rig, shapes[i / 2], i % 2, 0, 1);

    int secondary = strcmp(path_of(rig), named("rdma @0+@1")) == 0;
    ck_assert(secondary == 1 || strcmp(path_of(rig), named("rdma @1+@0")) == 0);
    uint64_t before = guest_counter(secondary, "tx");
    for (int i = 0; i < 2; i++)
        check_move(rig, (struct sv_stripes){ 127 * SV_KIB, 1, SV_MIB / 4, 0, 0, 0 }, true);
    ck_assert_uint_lt(guest_counter(secondary, "tx") - before, 16 * SV_KIB);
    rig_stop(rig);
}
END_TEST

START_TEST(record_waits_for_a_write_on_a_slow_rail)
{
    struct rig *rig = start("@0,@1", "@2,@3", 2);
    bool swapped = strcmp(path_of(rig), named("rdma @1+@0")) == 0;
    setenv("SLOW", swapped ? "eth0" : "eth1", 1);
    guest_shell("tc qdisc add dev $SLOW root netem delay 60ms");
    check_striped(rig, flat(300 * SV_KIB), true, 0, 1);
    guest_shell("tc qdisc del dev $SLOW root");
    rig_stop(rig);
}
END_TEST

static void check_uneven(const char *near, const char *far, int lanes)
{
    struct rig *rig = start(near, far, lanes);
    check_move(rig, flat(300 * SV_KIB), true);
    check_move(rig, flat(300 * SV_KIB), false);
    rig_stop(rig);
}

START_TEST(one_rail_meets_two)
{
    check_uneven("@0", "@2,@3", 1);
}
END_TEST

START_TEST(two_rails_meet_one)
{
    check_uneven("@0,@1", "@2", 1);
}
END_TEST

START_TEST(four_rails_meet_three)
{
    check_uneven("@0,@1,@2,@3", "@1,@2,@0", 3);
}
END_TEST

struct knock {
    bool ended, admitted;
};

static bool on_answered(struct sv_van_link *link, const uint8_t *reply)
{
    *(struct knock *)link->van->owner = (struct knock){ true, reply[0] != 0 };
    return true;
}

static void on_down(struct sv_van_link *link, const struct sv_error *why)
{
    (void)why;
    ((struct knock *)link->van->owner)->ended = true;
}

/* Whether one of the far node's two rails admits this handshake from a bare van. */
static bool admits(struct rig *rig, int rail, const uint8_t *handshake)
{
    static const struct sv_van_events events = { .answered = on_answered, .down = on_down };
    struct knock knock = { 0 };
    char nic[SV_NIC_NAME_BYTES], addresses[SV_ADDRESS_BYTES];
    snprintf(nic, sizeof(nic), "%s%d", driver, rail);
    memcpy(addresses, rig->far_address, sizeof(addresses));
    char *second = strchr(addresses, '/') + 1, *first = strsep(&second, ",");
    struct sv_van_config config = {
        .log = &rig->near.settings.log, .settings = &rig->near.settings, .nic = nic, .nic_port = 1
    };
    struct sv_van *van;
    struct sv_van_link *link;
    assert_ok(sv_van_open(&sv_rdma_van_ops, &config, &van));
    van->events = &events;
    van->owner = &knock;
    assert_ok(van->ops->connect(van, rail == 0 ? first : second, handshake, &link));
    for (uint64_t deadline_ns = sv_deadline_ns(RIG_PATIENCE_MS); !knock.ended;) {
        if (!van->ops->progress(van))
            idle(rig, deadline_ns, "a reply");
    }
    van->ops->disconnect(link);
    van->ops->close(van);
    return knock.admitted;
}

START_TEST(token_admits_one_lane_once)
{
    struct rig *rig = open_on("@0,@1", "@2,@3");
    capture_log();
    steals_join = true;
    link_up(rig, 1);
    int rail = strcmp(path_of(rig), named("rdma @0")) == 0;
    for (uint64_t deadline_ns = sv_deadline_ns(RIG_PATIENCE_MS); times_logged("without") == 0;)
        idle(rig, deadline_ns, "a warning");

    /* Which rail of the far node waits for the token follows from the warning. */
    int waiting = times_logged("to the peer's @3");
    uint8_t wrong[SV_VAN_HANDSHAKE_BYTES];
    memcpy(wrong, stolen_join, sizeof(wrong));
    wrong[sizeof("sv-join") + 15] ^= 1;
    ck_assert(!admits(rig, waiting, wrong));
    ck_assert(!admits(rig, !waiting, stolen_join));
    ck_assert(admits(rig, waiting, stolen_join));
    ck_assert(!admits(rig, waiting, stolen_join));

    check_move(rig, flat(300 * SV_KIB), true);
    ck_assert_int_eq(times_logged(rail ? "without the rail from @1" : "without the rail from @0"),
                     1);
    rig_stop(rig);
}
END_TEST

START_TEST(rails_pair_up_by_subnet)
{
    guest_shell(
        "for i in 1 3; do ip address flush dev eth$i; ip address add 10.78.0.$((i + 1))/24 dev "
        "eth$i; ip route add 10.78.0.0/24 dev eth$i table 20$i; ip rule add pref 10 iif lo from "
        "10.78.0.$((i + 1)) to 10.78.0.$((i + 1)) lookup local; ip rule add pref 20 iif lo from "
        "10.78.0.$((i + 1)) lookup 20$i; done");
    struct rig *rig = start("@0,@1", "@3,@2", 2);
    check_striped(rig, flat(SV_MIB), true, 2, 3);
    rig_stop(rig);
}
END_TEST

START_TEST(rail_that_cannot_open_is_left_out)
{
    guest_shell("ip address flush dev eth1");
    capture_log();
    struct rig *rig = start("@1,@0", "@2", 1);
    ck_assert_str_eq(path_of(rig), named("rdma @0"));
    ck_assert_int_eq(times_logged("without the rail @1"), 1);
    check_move(rig, flat(300 * SV_KIB), false);
    rig_stop(rig);
}
END_TEST

/* Soft-iWARP goes on trying as long as TCP does, which is minutes. */
static void make_tcp_impatient(void)
{
    guest_shell("cd /proc/sys/net/ipv4; echo 3 >tcp_retries2; echo 1 >tcp_syn_retries; "
                "echo 0 >tcp_syn_linear_timeouts");
}

START_TEST(link_comes_up_beside_a_dead_rail)
{
    make_tcp_impatient();
    struct rig *rig = open_on("@0,@1", "@2,@3");
    capture_log();
    plug(2, false);
    link_up(rig, 1);
    check_move(rig, flat(SV_MIB), true);
    for (uint64_t deadline_ns = sv_deadline_ns(RIG_PATIENCE_MS); times_logged("without") == 0;)
        idle(rig, deadline_ns, "a warning");
    check_move(rig, flat(SV_MIB), false);
    ck_assert_int_eq(times_logged("to the peer's @2"), 1);
    plug(2, true);
    link_up(rig, 2);
    rig_stop(rig);
}
END_TEST

static void check_obituary(const struct obituary *obituary, const char *peer, int nic, int peer_nic)
{
    char words[64];
    snprintf(words, sizeof(words), "the rail from @%d to the peer's @%d failed", nic, peer_nic);
    ck_assert_msg(obituary->status == SV_EPEERLOST && strstr(obituary->text, peer) != NULL &&
                      strstr(obituary->text, named(words)) != NULL,
                  "%s", obituary->text);
}

enum load {
    IDLE,
    READING,
    WRITING,
};

enum place {
    HERE,
    THERE,
    BETWEEN, /* both ports stay up */
};

static void cut(enum place place, int near, int far, bool out)
{
    char command[64];
    snprintf(command, sizeof(command), "ip link set sw%d %s", near,
             out ? "nomaster" : "master br0");
    if (place == BETWEEN)
        guest_shell(command);
    else
        plug(place == HERE ? near : far, !out);
}

/* Some moves are under way when the cable is pulled, and more start after it. */
static void cut_under_load(struct rig *rig, enum place place, int nic, int far_nic, enum load load)
{
    struct counted_move moves[MAX_MOVES];
    uint64_t ends = 0;
    assert_ok(node_open_buffer(&rig->near, PLAIN, SV_MIB, 1));
    struct far_buffer far = rig_open_far(rig, PLAIN, SV_MIB, 2);
    for (int i = 0; i < MAX_MOVES; i++) {
        if (i == MAX_MOVES / 2) {
            rig_await(rig, &moves[0].ends, 1);
            cut(place, nic, far_nic, true);
        }
        rig_move(rig, &moves[i], &far, flat(SV_MIB), load == WRITING, &ends);
    }
    rig_await(rig, &rig->near.downs, 1);
    ck_assert_uint_eq(ends, MAX_MOVES);
    for (int i = MAX_MOVES / 2; i < MAX_MOVES; i++)
        ck_assert_int_eq(moves[i].status, SV_EPEERLOST);
}

static void check_cut(bool primary, enum place place, enum load load)
{
    struct rig *rig = start("@0,@1", "@2,@3", 2);
    make_tcp_impatient();
    /* A slow machine may make any pair the primary. A small write shows its far end. */
    uint64_t before = guest_counter(3, "rx");
    int first = strcmp(path_of(rig), named("rdma @0+@1")) != 0, near = primary ? first : !first;
    check_move(rig, (struct sv_stripes){ 100 * SV_KIB, 1, SV_MIB / 4, 0, 0, 0 }, true);
    int far_first = guest_counter(3, "rx") - before >= 100 * SV_KIB;
    int far = 2 + (primary ? far_first : !far_first);

    uint64_t cut_ns = sv_now_ns();
    if (load == IDLE) {
        cut(place, near, far, true);
        rig_await(rig, &rig->near.downs, 1);
    } else {
        cut_under_load(rig, place, near, far, load);
    }
    printf("after %.1f s: %s\n", (double)(sv_now_ns() - cut_ns) / 1e9, rig->near.obituary.text);
    check_obituary(&rig->near.obituary, "worker 7", near, far);
    struct obituary far_end = rig_far_obituary(rig);
    check_obituary(&far_end, "server 2", far, near);

    link_up(rig, 1);
    check_move(rig, flat(SV_MIB), true);
    check_move(rig, flat(SV_MIB), false);

    cut(place, near, far, false);
    sleep(2);
    rig->link = rig_connect(rig);
    rig_ask(rig, ASK_COUNT, NULL, 0);
    /* The pair would connect by now, but is suspect for half a minute. */
    ck_assert(lanes_of(rig) == 1 || sv_now_ns() - cut_ns > 30 * SV_NS_PER_S);
    skipped_s += 30;
    link_up(rig, 2);
    check_striped(rig, flat(SV_MIB), true, 0, 1);
    rig_stop(rig);
}

START_TEST(primary_is_cut_under_writes)
{
    check_cut(true, HERE, WRITING);
}
END_TEST

START_TEST(primary_goes_silent_under_reads)
{
    check_cut(true, BETWEEN, READING);
}
END_TEST

START_TEST(secondary_is_cut_at_the_peer_under_reads)
{
    check_cut(false, THERE, READING);
}
END_TEST

START_TEST(secondary_goes_silent_under_writes)
{
    check_cut(false, BETWEEN, WRITING);
}
END_TEST

START_TEST(idle_link_notices_a_silent_rail)
{
    check_cut(false, BETWEEN, IDLE);
}
END_TEST

/* These tests pull cables and change addresses, so they run nowhere but in the guest. */
static bool find_driver(void)
{
    driver = access("/sys/class/infiniband/siw3", F_OK) == 0 ? "siw" : "rxe";
    return guest_has_nics(4);
}

int main(int argc, char **argv)
{
    const char *mode = argc > 1 ? argv[1] : "";
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (!find_driver())
        return suite_skip("this is not a guest of scripts/rdma-vm --nics 4");
    rig_setup.van = SV_VAN_RDMA;
    rig_setup.forked = true;
    if (argc == 1)
        return SUITE_RUN("rails", large_moves_are_halved_and_small_ones_go_whole,
                         record_waits_for_a_write_on_a_slow_rail, one_rail_meets_two,
                         two_rails_meet_one, four_rails_meet_three, token_admits_one_lane_once,
                         /* The last two leave other addresses behind. */
                         rails_pair_up_by_subnet, rail_that_cannot_open_is_left_out);
    if (strcmp(mode, "cuts") == 0)
        return SUITE_RUN("cut rails", primary_is_cut_under_writes, primary_goes_silent_under_reads,
                         secondary_is_cut_at_the_peer_under_reads,
                         secondary_goes_silent_under_writes, idle_link_notices_a_silent_rail,
                         link_comes_up_beside_a_dead_rail);
    if (strcmp(mode, "conformance") == 0) {
        use_nics("@0,@1", "@2,@3");
        return run_link_tests("links over two rails", 64) | run_move_tests("moves over two rails");
    }
    fprintf(stderr, "usage: %s [cuts|conformance]\n", argv[0]);
    return 2;
}
