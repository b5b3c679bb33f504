/* The receiving side of a tcp link: messages, answers, and the peer's reads and writes. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/socket.h>

#include "transport/tcp/tcp.h"

/* How much is asked for behind a payload. What follows is often another payload, whose start
 * would be copied twice. */
#define LOOKAHEAD_BYTES 1024

/* Check a read or write of the peer's, and find its memory. */
static int admit(struct sv_tcp_link *link, const char *body, bool writing,
                 struct sv_tcp_cursor *cursor)
{
    struct sv_tcp_span span;
    memcpy(&span, body, sizeof(span));
    struct sv_region *region = link->base.van->events->find(link->base.van, span.region);
    struct sv_stripes stripes = { .run_bytes = span.run_bytes, .rows = span.rows };

    const char *fault = NULL;
    if (region == NULL)
        fault = "there is no such region";
    else if (region->on_gpu)
        fault = "it is on a GPU";
    else if (writing && region->read_only)
        fault = "it is read-only";
    else if (span.rows == 0 || span.run_bytes == 0 ||
             (span.rows > 1 && span.stride < span.run_bytes))
        fault = "the runs are empty or overlap";
    else if (sv_stripes_end(&stripes, span.offset, span.stride) > region->bytes)
        fault = "that goes past its end";
    if (fault != NULL)
        return sv_fail(SV_EPROTO,
                       "the peer asked to %s %" PRIu64 " x %" PRIu64 " bytes at offset %" PRIu64
                       " of region %" PRIu64 ", but %s",
                       writing ? "write" : "read", span.rows, span.run_bytes, span.offset,
                       span.region, fault);
    *cursor =
        sv_tcp_cursor_make(region->base + span.offset, span.run_bytes, span.rows, span.stride);
    return SV_OK;
}

static bool makes_sense(const struct sv_tcp_link *link, struct sv_tcp_header header)
{
    switch (header.kind) {
    case SV_TCP_MESSAGE:
        return header.body_bytes >= 1 && header.body_bytes <= SV_VAN_MESSAGE_BYTES;
    case SV_TCP_WRITE:
    case SV_TCP_READ:
        return header.body_bytes == sizeof(struct sv_tcp_span);
    case SV_TCP_ANSWER:
        return header.body_bytes == 0 && link->reading != NULL;
    default:
        return false;
    }
}

static int take_frame(struct sv_tcp_link *link, struct sv_tcp_header header, char *body)
{
    if (header.kind == SV_TCP_WRITE)
        return admit(link, body, true, &link->landing);
    if (header.kind == SV_TCP_READ) {
        struct sv_tcp_cursor payload;
        SV_TRY(admit(link, body, false, &payload));
        return sv_tcp_answer(link, payload);
    }
    if (header.kind == SV_TCP_ANSWER) {
        link->landing = sv_tcp_cursor_of(link->reading->transfer);
        link->landing_answer = true;
        return SV_OK;
    }
    /* The header has been read, so the message can move back over it to be aligned. */
    char *aligned = body - (uintptr_t)body % sizeof(header);
    if (aligned != body)
        memmove(aligned, body, header.body_bytes);
    link->base.van->events->message(&link->base, aligned, header.body_bytes);
    return SV_OK;
}

/* Use up the inbox, but for the start of a frame. */
static int parse(struct sv_tcp_link *link)
{
    char *at = link->inbox, *end = at + link->inbox_bytes;
    for (;;) {
        while (link->landing.at < link->landing.end && at < end) {
            struct iovec run = sv_tcp_cursor_take(&link->landing, (uint64_t)(end - at));
            memcpy(run.iov_base, at, run.iov_len);
            at += run.iov_len;
        }
        if (link->landing_answer && link->landing.at == link->landing.end) {
            link->landing_answer = false;
            sv_tcp_frame_end(link, &link->reading, NULL);
        }

        struct sv_tcp_header header;
        if ((size_t)(end - at) < sizeof(header))
            break;
        memcpy(&header, at, sizeof(header));
        if (!makes_sense(link, header))
            return sv_fail(SV_EPROTO, "the peer sent a frame of kind %u and %u bytes out of place",
                           header.kind, header.body_bytes);
        if ((size_t)(end - at) < sizeof(header) + header.body_bytes)
            break;
        SV_TRY(take_frame(link, header, at + sizeof(header)));
        at += sizeof(header) + header.body_bytes;
    }
    link->inbox_bytes = (size_t)(end - at);
    memmove(link->inbox, at, link->inbox_bytes);
    return SV_OK;
}

static int ended(const struct sv_tcp_link *link, int errnum)
{
    if (link->send_errno != 0)
        errnum = link->send_errno;
    if (errnum == 0)
        return sv_fail(SV_EPEERLOST, "the peer closed the connection");
    return sv_fail(SV_EPEERLOST, "%s", strerror(errnum));
}

/* One system call, into the payload that is arriving and then the inbox. Takes what came from
 * *room, and zeroes it if the socket is empty. */
static int receive_once(struct sv_tcp_link *link, uint64_t *room)
{
    struct iovec *iovecs = sv_tcp_van_of(link->base.van)->iovecs;
    struct sv_tcp_cursor cursor = link->landing;
    size_t count = 0;
    while (cursor.at < cursor.end && count < SV_TCP_IOVECS - 1 &&
           cursor.at - link->landing.at < *room)
        iovecs[count++] = sv_tcp_cursor_take(&cursor, *room);
    uint64_t direct = cursor.at - link->landing.at, wanted = direct;
    if (cursor.at == cursor.end) {
        size_t space = direct > 0 ? LOOKAHEAD_BYTES : SV_TCP_INBOX_BYTES - link->inbox_bytes;
        iovecs[count++] = (struct iovec){ link->inbox + link->inbox_bytes, space };
        wanted += space;
    }

    struct msghdr message = { .msg_iov = iovecs, .msg_iovlen = count };
    ssize_t result = recvmsg(link->fd, &message, 0);
    if (result == 0 || (result < 0 && errno != EAGAIN && errno != EINTR))
        return ended(link, result < 0 ? errno : 0);
    uint64_t got = result > 0 ? (uint64_t)result : 0;
    *room -= got < wanted ? *room : sv_min(got, *room);
    link->landing.at += sv_min(got, direct);
    link->inbox_bytes += got - sv_min(got, direct);
    return parse(link);
}

void sv_tcp_receive(struct sv_tcp_link *link)
{
    for (uint64_t room = SV_TCP_TURN_BYTES; room > 0;) {
        if (receive_once(link, &room) != SV_OK) {
            sv_tcp_fail(link, sv_error_caught());
            return;
        }
        /* The peer can work on what the callbacks asked of it while we take in the rest. */
        sv_tcp_serve_due(sv_tcp_van_of(link->base.van));
    }
}
