/* Resolving the scheduler's address.
 *
 * A host's own name often resolves to loopback there (127.0.1.1 on Debian), and nothing on that
 * host tells by which address the others know it. So with such a name and a secret, the scheduler
 * and the members on its host listen at all addresses, and peers look for those members where they
 * found the scheduler. */
#include "ps/control/wire/wire.h"

#include <arpa/inet.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <unistd.h>

enum {
    ZMTP_SIGNATURE = 0xff
};

static socklen_t length_of(const struct sv_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof(address->v4) : sizeof(address->v6);
}

int sv_address_set(struct sv_address *address, const struct sockaddr *given)
{
    address->any.sa_family = given->sa_family;
    memcpy(&address->v6, given, length_of(address));
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    address->wildcard = given->sa_family == AF_INET ? address->v4.sin_addr.s_addr == INADDR_ANY
                                                    : IN6_IS_ADDR_UNSPECIFIED(v6);
    if (address->any.sa_family == AF_INET)
        address->loopback =
            ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    else
        address->loopback = IN6_IS_ADDR_LOOPBACK(v6) ||
                            (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
    int code = getnameinfo(&address->any, length_of(address), address->numeric,
                           sizeof(address->numeric), NULL, 0, NI_NUMERICHOST);
    if (code != 0)
        return sv_fail(SV_ESYSTEM, "cannot print an address: %s", gai_strerror(code));
    return SV_OK;
}

void sv_address_format(const char *host, unsigned port, char text[SV_ENDPOINT_BYTES])
{
    snprintf(text, SV_ENDPOINT_BYTES, strchr(host, ':') != NULL ? "[%s]:%u" : "%s:%u", host, port);
}

/* Whether the host is a name that may mean another address on other hosts. */
static bool is_shared_name(const char *host)
{
    struct in_addr unused;
    return strchr(host, ':') == NULL && inet_aton(host, &unused) == 0 &&
           strcasestr(host, "localhost") == NULL && strcasestr(host, "loopback") == NULL;
}

/* An IPv6 socket takes IPv4 too, where the kernel has both. */
int sv_address_set_all(struct sv_address *address)
{
    int fd = socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in6 all = { .sin6_family = fd >= 0 ? AF_INET6 : AF_INET };
    if (fd >= 0)
        close(fd);
    return sv_address_set(address, (const struct sockaddr *)&all);
}

int sv_address_resolve(const struct sv_settings *settings, struct sv_address *address)
{
    const char *host = settings->scheduler_host;
    sv_address_format(host, settings->scheduler_port, address->text);
    char port[8];
    snprintf(port, sizeof(port), "%u", settings->scheduler_port);
    struct addrinfo hints = { .ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV }, *found;
    int code = getaddrinfo(strcmp(host, "*") == 0 ? "0.0.0.0" : host, port, &hints, &found);
    if (code != 0)
        return sv_fail(SV_EINVAL,
                       "cannot find the host of the scheduler's address %s: %s; check "
                       "SHARDVAN_SCHEDULER",
                       address->text, gai_strerror(code));
    const struct addrinfo *best = found;
    for (const struct addrinfo *other = found->ai_next; other != NULL; other = other->ai_next)
        if (best->ai_family != AF_INET && other->ai_family == AF_INET)
            best = other;
    int rc = sv_address_set(address, best->ai_addr);
    freeaddrinfo(found);
    address->wildcard |= address->loopback && is_shared_name(host);
    return rc;
}

bool sv_address_has_zeromq(const struct sv_address *address)
{
    int fd = socket(address->any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (fd < 0)
        return false;
    struct timeval patience = { .tv_usec = 500000 };
    uint8_t first = 0;
    bool greeted = setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof(patience)) == 0 &&
                   setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof(patience)) == 0 &&
                   connect(fd, &address->any, length_of(address)) == 0 &&
                   recv(fd, &first, 1, 0) == 1 && first == ZMTP_SIGNATURE;
    close(fd);
    return greeted;
}
