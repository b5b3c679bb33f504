/* The sending side of a tcp link.
 *
 * A frame that is queued outside `progress` goes at once, for latency. Those that callbacks queue
 * are gathered, and go in one system call. So does a write with the message that tells of it, which
 * takes a tenth off a round trip; if none follows, it goes in the next `progress`. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include "transport/tcp/tcp.h"

_Static_assert(sizeof(struct sv_tcp_frame) + sizeof(struct sv_tcp_span) <= SV_VAN_TRANSFER_BYTES,
               "a frame fits its transfer");

void sv_tcp_frame_end(struct sv_tcp_link *link, struct sv_tcp_frame **list,
                      const struct sv_error *error)
{
    struct sv_tcp_frame *frame = *list;
    DL_DELETE(*list, frame);
    if (frame->header.kind == SV_TCP_MESSAGE)
        link->messages ^=
            1U << (size_t)((char *)frame - link->message_room) / SV_TCP_MESSAGE_FRAME_BYTES;
    else if (frame->header.kind == SV_TCP_ANSWER)
        free(frame);
    else
        frame->transfer->done(frame->transfer, error);
}

static size_t head_bytes(const struct sv_tcp_frame *frame)
{
    return sizeof(frame->header) + frame->header.body_bytes;
}

/* Point iovecs at one turn's worth of the outbox, and return how many that took. */
static size_t gather(struct sv_tcp_link *link, struct iovec *iovecs)
{
    size_t count = 0;
    uint64_t room = SV_TCP_TURN_BYTES;
    for (struct sv_tcp_frame *frame = link->outbox; frame != NULL && count < SV_TCP_IOVECS;
         frame = frame->next) {
        if (frame->sent_bytes < head_bytes(frame)) {
            char *head = (char *)frame + offsetof(struct sv_tcp_frame, header);
            iovecs[count++] =
                (struct iovec){ head + frame->sent_bytes, head_bytes(frame) - frame->sent_bytes };
        }
        struct sv_tcp_cursor cursor = frame->payload;
        while (cursor.at < cursor.end) {
            if (count == SV_TCP_IOVECS || room == 0)
                return count;
            iovecs[count] = sv_tcp_cursor_take(&cursor, room);
            room -= iovecs[count++].iov_len;
        }
    }
    return count;
}

/* Account for bytes that the socket took. */
static void advance(struct sv_tcp_link *link, uint64_t bytes)
{
    while (link->outbox != NULL) {
        struct sv_tcp_frame *frame = link->outbox;
        uint64_t head = sv_min(bytes, head_bytes(frame) - frame->sent_bytes);
        uint64_t payload = sv_min(bytes - head, frame->payload.end - frame->payload.at);
        frame->sent_bytes += (uint32_t)head;
        frame->payload.at += payload;
        bytes -= head + payload;
        if (frame->sent_bytes < head_bytes(frame) || frame->payload.at < frame->payload.end)
            return;

        if (frame->transfer == NULL) {
            sv_tcp_frame_end(link, &link->outbox, NULL);
            continue;
        }
        DL_DELETE(link->outbox, frame);
        if (frame->header.kind == SV_TCP_READ)
            DL_APPEND(link->reading, frame);
        else
            DL_APPEND(link->written, frame);
    }
}

static void flush(struct sv_tcp_link *link)
{
    struct sv_tcp_van *van = sv_tcp_van_of(link->base.van);
    if (link->outbox != NULL && link->send_errno == 0) {
        struct msghdr message = { .msg_iov = van->iovecs, .msg_iovlen = gather(link, van->iovecs) };
        ssize_t sent = sendmsg(link->fd, &message, MSG_NOSIGNAL);
        if (sent >= 0) {
            advance(link, (uint64_t)sent);
        } else if (errno != EAGAIN && errno != EINTR) {
            link->send_errno = errno;
            shutdown(link->fd, SHUT_RDWR); /* so that the receiving side comes to an end */
        }
    }
    /* Waiting for room also wakes a thread that went to sleep before there were writes to end. */
    bool wake = van->armed && link->written != NULL;
    sv_tcp_watch(link, link->outbox != NULL || wake ? EPOLLIN | EPOLLOUT : EPOLLIN);
}

void sv_tcp_serve_due(struct sv_tcp_van *van)
{
    /* Links that the callbacks make due again wait for the next call, or this might never end. */
    struct sv_van_link *last = van->base.due != NULL ? van->base.due->due_prev : NULL;
    for (struct sv_van_link *due = NULL; due != last;) {
        due = van->base.due;
        struct sv_tcp_link *link = sv_tcp_link_of(due);
        sv_assert(link->state == SV_TCP_UP);
        sv_due_remove(&link->base);
        flush(link);
        while (link->written != NULL)
            sv_tcp_frame_end(link, &link->written, NULL);
    }
}

/* The frame is written to room, with its body. */
static void enqueue(struct sv_tcp_link *link, void *room, struct sv_tcp_frame head,
                    const void *body)
{
    struct sv_tcp_frame *frame = room;
    *frame = head;
    if (body != NULL)
        memcpy(frame->body, body, head.header.body_bytes);
    bool first = link->outbox == NULL; /* else the link is due, or waits for room */
    DL_APPEND(link->outbox, frame);
    bool gathering = sv_tcp_van_of(link->base.van)->in_progress || head.header.kind == SV_TCP_WRITE;
    if ((first || sv_due_has(&link->base)) && !gathering)
        flush(link);
    if ((first && gathering) || link->written != NULL)
        sv_due_add(&link->base);
}

bool sv_tcp_send(struct sv_van_link *base, const void *data, size_t bytes)
{
    struct sv_tcp_link *link = sv_tcp_link_of(base);
    size_t index = (size_t)__builtin_ctz(~link->messages);
    if (link->state != SV_TCP_UP || index == SV_TCP_QUEUED_MESSAGES)
        return false;
    link->messages |= 1U << index;
    enqueue(link, link->message_room + index * SV_TCP_MESSAGE_FRAME_BYTES,
            (struct sv_tcp_frame){ .header = { SV_TCP_MESSAGE, (uint32_t)bytes } }, data);
    return true;
}

int sv_tcp_transfer(struct sv_van_link *base, struct sv_transfer *transfer)
{
    struct sv_tcp_link *link = sv_tcp_link_of(base);
    if (link->state != SV_TCP_UP)
        return sv_fail(SV_EPEERLOST, "the tcp link to %s is not up", link->peer);
    const struct sv_stripes *stripes = &transfer->stripes;
    struct sv_tcp_span span = { transfer->remote->id, stripes->remote_offset,
                                stripes->remote_stride, stripes->run_bytes, stripes->rows };
    struct sv_tcp_frame head = { .transfer = transfer,
                                 .header = { transfer->write ? SV_TCP_WRITE : SV_TCP_READ,
                                             sizeof(span) } };
    if (transfer->write)
        head.payload = sv_tcp_cursor_of(transfer);
    enqueue(link, transfer->van_room, head, &span);
    return SV_OK;
}

int sv_tcp_answer(struct sv_tcp_link *link, struct sv_tcp_cursor payload)
{
    void *room = malloc(sizeof(struct sv_tcp_frame));
    if (room == NULL)
        return sv_fail_memory();
    enqueue(link, room, (struct sv_tcp_frame){ .payload = payload, .header.kind = SV_TCP_ANSWER },
            NULL);
    return SV_OK;
}
