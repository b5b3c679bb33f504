/* Round trips on a bare TCP socket over loopback, straight from and into the buffers. An empty
 * payload goes as one byte, since nothing else would tell that it has arrived. */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include "bench/peers/pair.h"
#include "src/base/util.h"

enum {
    BLOCKING,
    POLLING,
};

enum {
    LOOKS_PER_YIELD = 4, /* or two ends that start on one core would spin through time slices */
};

static int connection;

static void move(const struct pair *pair, char *data, size_t bytes, bool sends)
{
    int flags = pair->way == POLLING ? MSG_DONTWAIT : sends ? 0 : MSG_WAITALL;
    for (size_t left = sv_max(bytes, 1), looks = 0; left > 0;) {
        errno = ECONNRESET; /* if the other end has closed */
        ssize_t moved = sends ? send(connection, data, left, flags | MSG_NOSIGNAL)
                              : recv(connection, data, left, flags);
        if (moved > 0) {
            data += moved;
            left -= (size_t)moved;
        } else {
            work_require(errno == EAGAIN || errno == EINTR, sends ? "send" : "recv");
            if (++looks % LOOKS_PER_YIELD == 0)
                sched_yield();
        }
    }
}

static void send_out(const struct pair *pair)
{
    move(pair, pair->out, pair->out_bytes, true);
}

static const char *receive_in(const struct pair *pair)
{
    move(pair, pair->in, pair->in_bytes, false);
    return pair->in;
}

static void connect_ends(const struct pair *pair)
{
    struct sockaddr_in address = { .sin_family = AF_INET,
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    socklen_t size = sizeof address;
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    work_require(fd >= 0, "socket");
    if (pair->serves) {
        work_require(bind(fd, (struct sockaddr *)&address, size) == 0 && listen(fd, 1) == 0 &&
                         getsockname(fd, (struct sockaddr *)&address, &size) == 0,
                     "listen");
        pair_tell(pair, &address, sizeof address);
        connection = accept4(fd, NULL, NULL, SOCK_CLOEXEC);
        work_require(connection >= 0, "accept");
        close(fd);
    } else {
        pair_hear(pair, &address, sizeof address);
        work_require(connect(fd, (struct sockaddr *)&address, size) == 0, "connect");
        connection = fd;
    }
    work_require(setsockopt(connection, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int)) == 0,
                 "TCP_NODELAY");
}

int main(int argc, char **argv)
{
    static const char *const ways[] = { [BLOCKING] = "blocking", [POLLING] = "polling", NULL };
    static const struct pair_ops ops = { pair_tell, pair_hear, send_out, receive_in, NULL, NULL };
    struct pair pair = pair_parse(argc, argv, ways);
    pair_fork(&pair);
    connect_ends(&pair);
    return pair_run(&pair, &ops);
}
