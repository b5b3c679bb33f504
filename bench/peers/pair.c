/* The rounds, the checks and the clock of the programs that exchange payloads. The worker decides,
 * and tells the server what comes next. */
#include "bench/peers/pair.h"

#include <errno.h>
#include <limits.h>
#include <shardvan/status.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "cli/bench/bench.h"
#include "cli/bench/payload.h"
#include "src/base/parse.h"

enum {
    CHECKED_ROUNDS = 2, /* before the timed rounds, and again after them */
    WARM_MS = 50,
    TARGET_MS = 1000,
    MIN_CHOSEN_ROUNDS = 5,
};

struct order {
    int32_t rounds; /* 0 asks for the verdict, and is the last */
    int32_t whole;  /* every byte is fresh and is compared */
};

struct end {
    const struct pair *pair;
    const struct pair_ops *ops;
    uint64_t round;
    bool wrong;
};

struct pair pair_parse(int argc, char **argv, const char *const *ways)
{
    struct pair pair = { .socket = -1 };
    int send, recv; /* MPI counts in an int */
    if (argc != (ways != NULL ? 5 : 4)) {
        fprintf(stderr, "usage: %s SEND_BYTES RECV_BYTES ROUNDS", argv[0]);
        for (int i = 0; ways != NULL && ways[i] != NULL; i++)
            fprintf(stderr, "%c%s", i == 0 ? ' ' : '|', ways[i]);
        fputs("\nwith 0 rounds for about a second\n", stderr);
        exit(2);
    }
    if (sv_parse_int("SEND_BYTES", argv[1], 0, INT_MAX, &send) != SV_OK ||
        sv_parse_int("RECV_BYTES", argv[2], 0, INT_MAX, &recv) != SV_OK ||
        sv_parse_int("ROUNDS", argv[3], 0, SV_BENCH_MAX_ROUNDS, &pair.rounds) != SV_OK ||
        (ways != NULL && sv_parse_choice("the way", argv[4], ways, &pair.way) != SV_OK)) {
        fprintf(stderr, "%s: %s\n", argv[0], sv_last_error());
        exit(2);
    }
    pair.out_bytes = (size_t)send;
    pair.in_bytes = (size_t)recv;
    return pair;
}

static char *allocate(size_t bytes)
{
    char *data = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    work_require(data != MAP_FAILED, "mmap");
    return memset(data, 0, bytes + 1);
}

void pair_take_role(struct pair *pair, bool serves)
{
    size_t request_bytes = pair->out_bytes, answer_bytes = pair->in_bytes;
    pair->serves = serves;
    pair->out_bytes = serves ? answer_bytes : request_bytes;
    pair->in_bytes = serves ? request_bytes : answer_bytes;
    pair->out = allocate(pair->out_bytes);
    pair->in = allocate(pair->in_bytes);
}

static void end_if_server_failed(int number, siginfo_t *child, void *context)
{
    static const char text[] = "the server has failed\n";
    (void)number, (void)context;
    if (child->si_code == CLD_EXITED && child->si_status == EXIT_SUCCESS)
        return;
    _exit(write(STDERR_FILENO, text, sizeof text - 1) < 0 ? 126 : EXIT_FAILURE);
}

void pair_fork(struct pair *pair)
{
    int sockets[2];
    work_require(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, sockets) == 0, "socketpair");
    struct sigaction action = { .sa_sigaction = end_if_server_failed,
                                .sa_flags = SA_SIGINFO | SA_RESTART | SA_NOCLDSTOP };
    work_require(sigaction(SIGCHLD, &action, NULL) == 0, "sigaction");
    pid_t worker = getpid(), server = fork();
    work_require(server >= 0, "fork");
    bool serves = server == 0;
    if (serves && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != worker))
        exit(EXIT_FAILURE);
    pair->socket = sockets[serves];
    close(sockets[!serves]);
    pair_take_role(pair, serves);
}

void pair_tell(const struct pair *pair, const void *data, size_t bytes)
{
    work_require(send(pair->socket, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes, "send");
}

void pair_hear(const struct pair *pair, void *data, size_t bytes)
{
    errno = ECONNRESET; /* if the other end has closed */
    work_require(recv(pair->socket, data, bytes, 0) == (ssize_t)bytes, "recv");
}

static void send_payload(const struct end *end, bool whole)
{
    const struct pair *pair = end->pair;
    uint64_t seed = sv_bench_seed(end->round, 0, pair->serves ? 0 : -1);
    if (whole)
        sv_bench_payload_fill(seed, 0, pair->out, pair->out_bytes);
    else if (end->ops->upload == NULL)
        sv_bench_stamp(seed, pair->out, pair->out_bytes);
    if (whole && end->ops->upload != NULL)
        end->ops->upload(pair);
    end->ops->send(pair);
}

static void receive_payload(struct end *end, bool whole)
{
    const struct pair *pair = end->pair;
    uint64_t seed = sv_bench_seed(end->round, 0, pair->serves ? -1 : 0);
    const char *data = end->ops->receive(pair);
    if (whole && end->ops->download != NULL)
        end->ops->download(pair);
    if (whole)
        end->wrong |= sv_bench_payload_mismatch(seed, 0, data, pair->in_bytes) < pair->in_bytes;
    else if (end->ops->download == NULL)
        end->wrong |= !sv_bench_is_stamped(seed, data, pair->in_bytes);
}

static void serve(struct end *end)
{
    struct order order;
    do {
        end->ops->hear(end->pair, &order, sizeof order);
        end->ops->tell(end->pair, &end->wrong, sizeof end->wrong);
        for (int i = 0; i < order.rounds; i++, end->round++) {
            receive_payload(end, order.whole);
            send_payload(end, order.whole);
        }
    } while (order.rounds > 0);
}

/* Returns how long the rounds took. times_ns may be NULL. */
static uint64_t direct_rounds(struct end *end, int rounds, bool whole, uint64_t *times_ns)
{
    bool server_wrong;
    end->ops->tell(end->pair, &(struct order){ rounds, whole }, sizeof(struct order));
    end->ops->hear(end->pair, &server_wrong, sizeof server_wrong);
    end->wrong |= server_wrong;
    uint64_t start_ns = sv_monotonic_ns(), last_ns = start_ns;
    for (int i = 0; i < rounds; i++, end->round++) {
        send_payload(end, whole);
        receive_payload(end, whole);
        uint64_t now_ns = sv_monotonic_ns();
        if (times_ns != NULL)
            times_ns[i] = now_ns - last_ns;
        last_ns = now_ns;
    }
    return last_ns - start_ns;
}

/* Returns the number of rounds to time. */
static int warm_up(struct end *end)
{
    int asked = end->pair->rounds, most = asked != 0 ? asked : SV_BENCH_MAX_ROUNDS;
    for (int rounds = 1;; rounds *= 2) {
        uint64_t elapsed_ns = direct_rounds(end, rounds, false, NULL) + 1;
        uint64_t fitting = TARGET_MS * SV_NS_PER_MS * (uint64_t)rounds / elapsed_ns;
        if (rounds >= most || elapsed_ns >= WARM_MS * SV_NS_PER_MS)
            return asked != 0 ? asked : (int)sv_max(MIN_CHOSEN_ROUNDS, sv_min(fitting, most));
    }
}

int pair_run(const struct pair *pair, const struct pair_ops *ops)
{
    static uint64_t times_ns[SV_BENCH_MAX_ROUNDS];
    struct end end = { .pair = pair, .ops = ops };
    if (pair->serves) {
        serve(&end);
        return EXIT_SUCCESS; /* the worker has its verdict */
    }
    memset(times_ns, 0xff, sizeof times_ns); /* so that no page fault is timed */
    direct_rounds(&end, CHECKED_ROUNDS, true, NULL);
    struct work work = { .rounds = warm_up(&end) };
    direct_rounds(&end, work.rounds, false, times_ns);
    direct_rounds(&end, CHECKED_ROUNDS, true, NULL);
    direct_rounds(&end, 0, false, NULL);
    work_report(&work, times_ns, !end.wrong);
    return end.wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}
