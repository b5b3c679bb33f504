/* A job that sums while a stranger is at every one of its ports and Unix sockets. */
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "ps/control/scheduler/scheduler.h"
#include "tests/node/listeners.h"
#include "tests/support/job.h"
#include "transport/handshake.h"
#include "transport/shm/shm.h"
#include "transport/tcp/tcp.h"

enum {
    USUAL_DESCRIPTORS = 1024,
    OWN_DESCRIPTORS = 100, /* more than a process of this job needs for itself */
    PROCESSES = 4,         /* the scheduler, a server and two workers */
    LISTENERS = 7,
    CROWD = 1000,
    SHOUTS = 20,
    ELEMENTS = 8192,
    ZEROMQ_HANDSHAKE_BYTES = 64,
    PATIENCE_MS = 30000,
};

static atomic_bool *stranger_is_done;

static void limit_descriptors(rlim_t soft)
{
    struct rlimit limit;
    ck_assert_int_eq(getrlimit(RLIMIT_NOFILE, &limit), 0);
    limit.rlim_cur = soft;
    ck_assert_int_eq(setrlimit(RLIMIT_NOFILE, &limit), 0);
}

/* The first element is a vote on whether to stop. */
static void sum_until_told(struct worker *worker)
{
    static float values[ELEMENTS];
    struct sv_item item = job_item(job_tensor(worker, "sum", SV_FLOAT32, ELEMENTS, 2), values);
    for (int round = 1; values[0] == 0; round++) {
        for (int i = 0; i < ELEMENTS; i++)
            values[i] = (float)((worker->rank + 1) * (round + i));
        values[0] = *stranger_is_done;
        assert_ok(sv_task_finish(job_post(worker, &item)));
        int wrong = 0;
        for (int i = 1; i < ELEMENTS; i++)
            wrong += values[i] != (float)(3 * (round + i));
        ck_assert_int_eq(wrong, 0);
        usleep(5000);
    }
}

static int knock(const struct listener *listener)
{
    int family = listener->any.sa_family;
    int fd = socket(family, (family == AF_UNIX ? SOCK_SEQPACKET : SOCK_STREAM) | SOCK_CLOEXEC, 0);
    ck_assert_msg(fd >= 0 && connect(fd, &listener->any, listener->bytes) == 0, "%m");
    return fd;
}

static bool is_closed(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){ .fd = fd, .events = POLLRDHUP }, 1, timeout_ms) == 1;
}

/* Take what has come, which may have no descriptor, and close. */
static size_t hang_up(int fd, void *data, size_t room)
{
    struct msghdr message = { .msg_iov = &(struct iovec){ data, room }, .msg_iovlen = 1 };
    ssize_t got = recvmsg(fd, &message, MSG_DONTWAIT);
    ck_assert(!(message.msg_flags & MSG_CTRUNC));
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 }, sizeof(struct linger));
    close(fd);
    return got > 0 ? (size_t)got : 0;
}

static void assert_told_nothing(int fd, bool by_scheduler)
{
    char heard[4096];
    ck_assert_uint_le(hang_up(fd, heard, sizeof(heard)), by_scheduler ? ZEROMQ_HANDSHAKE_BYTES : 0);
}

/* Half of the shouts at the scheduler begin as ZeroMQ does. */
static void shout(const struct listener *listener, bool at_scheduler, uint64_t seed)
{
    uint64_t noise[512];
    for (size_t i = 0; i < SV_COUNT_OF(noise); i++)
        noise[i] = random_next(&seed);
    if (at_scheduler && seed % 2 == 0)
        memcpy(noise, "\xff\0\0\0\0\0\0\0\0\x7f\3\0CURVE\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0", 32);
    int fd = knock(listener);
    send(fd, noise, 100 + random_next(&seed) % (sizeof(noise) - 100), MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    ck_assert(is_closed(fd, PATIENCE_MS));
    assert_told_nothing(fd, at_scheduler);
}

/* The refusal has the protocol's version, and is otherwise empty. */
static void greet_with_wrong_secret(const struct listener *listener)
{
    static const uint8_t key[SV_JOB_KEY_BYTES], zeros[SV_VAN_HANDSHAKE_BYTES];
    struct sv_auth auth;
    struct sv_tcp_hello hello[2] = { { .magic = SV_TCP_ASK } };
    struct sv_shm_packet packet[2] = { { .type = SV_SHM_HANDSHAKE } };
    bool local = listener->any.sa_family == AF_UNIX;
    uint8_t *handshake = local ? packet->handshake : hello->handshake;
    void *data = local ? (void *)packet : hello;
    size_t bytes = local ? sizeof(*packet) : sizeof(*hello);
    assert_ok(sv_auth_open(&auth, key));
    sv_handshake_make(&auth, 0, auth.salt, handshake);
    int fd = knock(listener);
    ck_assert_int_eq(send(fd, data, bytes, MSG_NOSIGNAL), bytes);
    ck_assert(is_closed(fd, PATIENCE_MS));
    ck_assert_uint_eq(hang_up(fd, data, 2 * bytes), bytes);
    ck_assert_mem_eq(handshake + sizeof(uint32_t), zeros, sizeof(zeros) - sizeof(uint32_t));
}

static void join_and_read(struct sv_node_opts opts, const char *host, const char *van)
{
    static float values[ELEMENTS];
    struct sv_node *node;
    struct sv_tensor *tensor;
    struct sv_task *task;
    opts.attach = opts.host_id = host;
    assert_ok(sv_node_open(&opts, &node));
    ck_assert_str_eq(sv_node_van(node, 0), van);
    assert_ok(sv_tensor_open(node, "sum", NULL, &tensor));
    assert_ok(sv_pull(tensor, values, sizeof(values), &task));
    assert_ok(sv_task_wait(task, SV_WAIT_DEFAULT));
    ck_assert_float_eq(values[7], (float)(3 * (sv_task_version(task, 0) + 7)));
    sv_task_free(task);
    sv_node_close(node);
}

/* It has attached only to learn when the job has formed, and which processes that has. */
static void be_stranger(struct worker *worker)
{
    static int crowd[LISTENERS][CROWD];
    limit_descriptors(LISTENERS * CROWD + USUAL_DESCRIPTORS);
    const struct job_pids *job = worker->pids;
    pid_t pids[PROCESSES] = { job->scheduler, job->servers[0], job->workers[0], job->workers[1] };
    struct listener listeners[LISTENERS + 1];
    int found = 0;
    for (int i = 0; i < PROCESSES; i++)
        found += listeners_find(pids[i], listeners + found, LISTENERS + 1 - found);
    ck_assert_int_eq(found, LISTENERS);

    for (int at = 0; at < LISTENERS; at++)
        for (int i = 0; i < CROWD; i++)
            crowd[at][i] = knock(&listeners[at]);
    join_and_read(worker->opts, "S", "shm");
    join_and_read(worker->opts, "elsewhere", "tcp");
    for (int at = 0; at < LISTENERS; at++) {
        for (int i = 0; i < SHOUTS; i++)
            shout(&listeners[at], at == 0, (uint64_t)at * SHOUTS + (uint64_t)i + 1);
        if (at > 0)
            greet_with_wrong_secret(&listeners[at]);
    }
    struct sv_node *node;
    struct sv_node_opts wrong = worker->opts;
    wrong.secret = "a guess";
    assert_fails(sv_node_open(&wrong, &node), SV_EAUTH, "secret is wrong");

    /* Every listener has now worked off its queue. */
    for (int i = 0; i < PROCESSES; i++)
        ck_assert_int_le(descriptors_count(pids[i]),
                         OWN_DESCRIPTORS + (i == 0 ? SV_MAX_PENDING : 2 * SV_LISTENER_MAX_PENDING));
    for (int at = 0; at < LISTENERS; at++) {
        ck_assert(is_closed(crowd[at][0], 0));
        for (int i = 0; i < CROWD; i++)
            assert_told_nothing(crowd[at][i], at == 0);
    }
    *stranger_is_done = true;
}

START_TEST(strangers_get_nothing_and_keep_nobody_out)
{
    stranger_is_done = mmap(NULL, sizeof(*stranger_is_done), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(stranger_is_done, MAP_FAILED);
    limit_descriptors(USUAL_DESCRIPTORS);
    job_run((struct job_plan){ .workers = 2,
                               .servers = 1,
                               .hosts = "Sb",
                               .heartbeat_ms = 60000,
                               .attached = 1,
                               .attached_work = be_stranger },
            sum_until_told);
}
END_TEST

int main(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
        limit.rlim_max < LISTENERS * CROWD + USUAL_DESCRIPTORS)
        return suite_skip("the stranger needs a hard limit of 8,024 descriptors (ulimit -Hn)");
    setenv("SHARDVAN_SYSFS", "/dev/null", 1); /* no NICs, so that other hosts are reached by tcp */
    return SUITE_RUN("strangers", strangers_get_nothing_and_keep_nobody_out);
}
