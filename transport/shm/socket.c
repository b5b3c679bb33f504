/* Packets and descriptors over Unix sockets in the abstract namespace. */
#include <errno.h>
#include <linux/sockios.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "src/base/fork.h"
#include "transport/pages.h"
#include "transport/shm/shm.h"

/* About 40 packets, as the kernel counts them. By default a socket holds six times as many. */
#define BACKLOG_BYTES (32 << 10)

union fd_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

static int fail_peer_gone(void)
{
    return sv_fail(SV_EPEERLOST, "it has exited or closed the link");
}

int sv_shm_packet_send(int socket, const struct sv_shm_packet *packet, int fd)
{
    union fd_space space = { .bytes = { 0 } };
    struct iovec body = { .iov_base = (void *)packet, .iov_len = sizeof(*packet) };
    struct msghdr message = { .msg_iov = &body, .msg_iovlen = 1 };
    if (fd >= 0) {
        message.msg_control = &space;
        message.msg_controllen = sizeof(space);
        space.header.cmsg_len = CMSG_LEN(sizeof(fd));
        space.header.cmsg_level = SOL_SOCKET;
        space.header.cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(&space.header), &fd, sizeof(fd));
    }
    if (sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) >= 0)
        return SV_OK;
    if (errno == EPIPE || errno == ECONNRESET)
        return fail_peer_gone();
    return sv_fail_errno(errno, "cannot send on its socket");
}

int sv_shm_packet_receive(int socket, struct sv_shm_packet *packet, int *fd_p)
{
    union fd_space space;
    struct iovec body = { .iov_base = packet, .iov_len = sizeof(*packet) };
    struct msghdr message = { .msg_iov = &body,
                              .msg_iovlen = 1,
                              .msg_control = &space,
                              .msg_controllen = CMSG_LEN(sizeof(int)) };
    ssize_t bytes = recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (bytes < 0 && errno == EAGAIN)
        return SV_EAGAIN;
    if (bytes == 0 || (bytes < 0 && errno == ECONNRESET))
        return fail_peer_gone();
    if (bytes < 0)
        return sv_fail_errno(errno, "cannot receive on its socket");
    int fd = -1;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    if (header != NULL && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof(fd)))
        memcpy(&fd, CMSG_DATA(header), sizeof(fd));
    if (bytes == sizeof(*packet) && !(message.msg_flags & MSG_TRUNC)) {
        *fd_p = fd;
        return SV_OK;
    }
    sv_close_fd(fd);
    return sv_fail(SV_EPROTO, "it sent a packet of the wrong size");
}

bool sv_shm_is_backlogged(int socket)
{
    int unread_bytes;
    return ioctl(socket, SIOCOUTQ, &unread_bytes) == 0 && unread_bytes >= BACKLOG_BYTES;
}

static int open_socket(const char *name, bool listening, int *socket_p)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    size_t name_bytes = strnlen(name, sizeof(address.sun_path) - 1);
    memcpy(address.sun_path + 1, name, name_bytes);
    socklen_t bytes = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + name_bytes);
    const struct sockaddr *generic = (const struct sockaddr *)&address;

    int fd = sv_private_socket(AF_UNIX, SOCK_SEQPACKET);
    if (fd < 0)
        return sv_fail_errno(errno, "cannot make a Unix socket");
    if (listening ? bind(fd, generic, bytes) != 0 || listen(fd, SOMAXCONN) != 0
                  : connect(fd, generic, bytes) != 0) {
        int status = sv_fail_errno(errno, "cannot %s the Unix socket @%s",
                                   listening ? "listen at" : "connect to", name);
        close(fd);
        return status;
    }
    *socket_p = fd;
    return SV_OK;
}

int sv_shm_listen(char *address, int *socket_p)
{
    snprintf(address, SV_VAN_ADDRESS_BYTES, "shardvan-%d-%08x%08x", (int)getpid(),
             randombytes_random(), randombytes_random());
    return open_socket(address, true, socket_p);
}

int sv_shm_connect(const char *address, int *socket_p)
{
    if (open_socket(address, false, socket_p) == SV_OK)
        return SV_OK;
    return sv_fail_adding("; it has exited, or is on another host or in another network namespace");
}

int sv_shm_map_file(int memfd, uint64_t bytes, void **base_p)
{
    struct stat file;
    if (memfd < 0)
        return sv_fail(SV_ESYSTEM, "this process has run out of descriptors; raise ulimit -n");
    if (fstat(memfd, &file) == 0 && (uint64_t)file.st_size < bytes)
        return sv_fail(SV_EPROTO, "the memory that it shares is shorter than it says");
    *base_p = sv_pages_map(memfd, bytes);
    return *base_p != NULL ? SV_OK : sv_fail_errno(errno, "cannot map shared memory");
}

bool sv_shm_same_process(int socket)
{
    struct ucred peer;
    socklen_t bytes = sizeof(peer);
    return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &bytes) == 0 && peer.pid == getpid();
}
