/* Links: a stream of records over a van's messages, from greeting to `down`.
 *
 * Records queue in an outbox that each pass hands to the van in as few messages as it can, so
 * senders never see back-pressure, and many records cost one doorbell. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transport/internal.h"

#define EXPIRY_MS 300
#define QUIET_MS 60000

struct record_header {
    uint32_t bytes; /* of the body, which is padded to RECORD_ALIGN */
    uint32_t type;
};

enum {
    RECORD_ALIGN = 8
};

static struct sv_link *link_new(struct sv_transport *transport, sv_peer_id peer,
                                const struct sv_van_ops *ops)
{
    struct sv_link *link = calloc(1, sizeof(*link));
    if (link != NULL)
        *link = (struct sv_link){ .transport = transport, .peer = peer, .ops = ops };
    return link;
}

static void link_attach(struct sv_link *link, struct sv_van_link *wire)
{
    link->wire = wire;
    wire->owner = link;
    LL_PREPEND(link->transport->links, link);
}

int sv_link_open(struct sv_transport *transport, sv_peer_id peer, enum sv_van_kind kind,
                 const char *address, struct sv_link **link_p)
{
    struct sv_van *van = transport->vans[kind];
    if (van == NULL || strcspn(address, "/") != SV_SALT_CHARS || address[SV_SALT_CHARS] == '\0')
        return sv_fail(SV_EINVAL, "the %s van cannot reach " SV_PEER_FORMAT " at \"%s\"",
                       sv_van_name(kind), SV_PEER_ARGS(peer), address);
    struct sv_link *link = link_new(transport, peer, van->ops);
    if (link == NULL)
        return sv_fail_memory();
    sv_greeting_make(&transport->doorman, transport->self, address, link->greeting);
    struct sv_van_link *wire;
    if (van->ops->connect(van, address + SV_SALT_CHARS + 1, link->greeting, &wire) != SV_OK) {
        free(link);
        sv_error_init(sv_error_last(), SV_EPEERLOST, "cannot reach " SV_PEER_FORMAT " over %s: %s",
                      SV_PEER_ARGS(peer), sv_van_name(kind), sv_last_error());
        sv_error_blame(sv_error_last(), peer);
        return SV_EPEERLOST;
    }
    link_attach(link, wire);
    *link_p = link;
    return SV_OK;
}

static void begin_closing(struct sv_link *link, const struct sv_error *why)
{
    link->closing = true;
    link->transport->expiring -= link->expires_ns != 0;
    sv_error_keep(&link->error, why);
    LL_PREPEND2(link->transport->closing, link, next_closing);
}

void sv_link_close(struct sv_link *link, const struct sv_error *why)
{
    if (link->closing)
        return;
    link->on_loan = link->up && link->ops->map != NULL;
    begin_closing(link, why);
}

void sv_link_expire(struct sv_link *link, const struct sv_error *why)
{
    if (!sv_link_up(link) || !sv_link_maps(link)) {
        sv_link_close(link, why);
    } else if (link->expires_ns == 0) {
        sv_error_keep(&link->error, why);
        link->expires_ns = sv_deadline_ns(EXPIRY_MS);
        link->transport->expiring++;
    }
}

static void close_expired(struct sv_transport *transport)
{
    struct sv_link *link;
    LL_FOREACH(transport->links, link) {
        if (link->expires_ns == 0 || link->closing)
            continue;
        if (sv_now_ns() >= link->expires_ns)
            sv_link_close(link, link->error);
        else
            sv_runtime_wake_at(transport->runtime, link->expires_ns);
    }
}

/* Turn a fault of the link into an error that names its peer. */
static struct sv_error *blame_peer(const struct sv_link *link, struct sv_error *fault)
{
    if (fault->status != SV_EAUTH && fault->status != SV_EPROTO && fault->status != SV_ENOMEM)
        fault->status = SV_EPEERLOST;
    sv_error_init(fault, fault->status, "lost " SV_PEER_FORMAT " (%s): %s",
                  SV_PEER_ARGS(link->peer), sv_van_name(link->ops->kind), fault->text);
    return sv_error_blame(fault, link->peer);
}

void sv_link_break(struct sv_link *link, const struct sv_error *why)
{
    if (link->closing)
        return;
    /* Only a peer that has closed its end is known to have let go. */
    link->on_loan = link->up && link->ops->map != NULL && why->status != SV_EPEERLOST;
    const struct sv_error *lost = blame_peer(link, sv_error_clone(why));
    link->mendable = link->up && link->ops->map == NULL && why->status != SV_ETIMEDOUT &&
                     lost->status == SV_EPEERLOST;
    begin_closing(link, lost);
}

static void cut_over_error(struct sv_link *link, struct sv_error *fault)
{
    sv_log(link->transport->log, SV_LOG_WARN, "%s", blame_peer(link, fault)->text);
    sv_link_close(link, fault);
}

bool sv_links_reap(struct sv_transport *transport)
{
    if (transport->expiring > 0)
        close_expired(transport);
    bool worked = transport->closing != NULL;
    while (transport->closing != NULL) {
        struct sv_link *link = transport->closing;
        transport->closing = link->next_closing;
        if (transport->config.events->failing != NULL)
            transport->config.events->failing(transport->config.context, link, link->error);
        sv_runtime_drain(transport->runtime); /* its work may be using the link's mappings */
        link->ops->disconnect(link->wire);
        link->wire = NULL;
        sv_moves_fail(link);
        while (sv_fences_poll(transport->runtime) || sv_moves_report(transport))
            continue;
        sv_buffer_free(&link->outbox);
        sv_buffer_free(&link->inbox);
        transport->config.events->down(transport->config.context, link, link->error);
    }
    return worked;
}

bool sv_link_up(const struct sv_link *link)
{
    return link->up && !link->closing;
}

const struct sv_link *sv_link_older(const struct sv_transport *transport,
                                    const struct sv_link *link)
{
    return link != NULL ? link->next : transport->links;
}

sv_peer_id sv_link_peer(const struct sv_link *link)
{
    return link->peer;
}

void sv_link_describe(const struct sv_link *link, char *text, size_t room)
{
    char nics[SV_MAX_RAILS * SV_NIC_NAME_BYTES] = "";
    if (link->wire != NULL && link->ops->describe != NULL)
        link->ops->describe(link->wire, nics, sizeof(nics));
    snprintf(text, room, "%s%s%s", sv_van_name(link->ops->kind), nics[0] != '\0' ? " " : "", nics);
}

const struct sv_error *sv_link_error(const struct sv_link *link)
{
    return link->closing ? link->error : NULL;
}

bool sv_link_on_loan(const struct sv_link *link)
{
    return link->on_loan;
}

bool sv_link_mendable(const struct sv_link *link)
{
    return link->mendable;
}

bool sv_link_maps(const struct sv_link *link)
{
    return link->ops->map != NULL;
}

int sv_link_reserve(struct sv_link *link, size_t bytes)
{
    int status = sv_fail_with(sv_link_error(link));
    if (status == SV_OK)
        status = sv_buffer_reserve(&link->outbox, bytes);
    return status == SV_OK ? sv_buffer_reserve(&link->inbox, bytes + SV_VAN_MESSAGE_BYTES) : status;
}

void *sv_link_record(struct sv_link *link, uint32_t type, size_t bytes)
{
    if (link->closing)
        return NULL;
    size_t padded = sv_round_up(bytes, RECORD_ALIGN);
    struct record_header *header = NULL;
    if (bytes > SV_MAX_RECORD_BYTES)
        sv_error_init(sv_error_last(), SV_EPROTO,
                      "a record of %zu bytes is above the limit of %" PRIu64, bytes,
                      SV_MAX_RECORD_BYTES);
    else
        header = sv_buffer_grow(&link->outbox, sizeof(*header) + padded);
    if (header == NULL) {
        cut_over_error(link, sv_error_caught());
        return NULL;
    }
    *header = (struct record_header){ .bytes = (uint32_t)bytes, .type = type };
    char *body = (char *)(header + 1);
    memset(body + bytes, 0, padded - bytes);
    if (!link->unsent) {
        link->unsent = true;
        LL_PREPEND2(link->transport->unsent, link, next_unsent);
    }
    return body;
}

void sv_link_send(struct sv_link *link, uint32_t type, const void *data, size_t bytes)
{
    void *body = sv_link_record(link, type, bytes);
    if (body != NULL && bytes > 0)
        memcpy(body, data, bytes);
}

size_t sv_link_backlog(const struct sv_link *link)
{
    return link->closing ? 0 : sv_buffer_bytes(&link->outbox);
}

bool sv_links_flush(struct sv_transport *transport)
{
    bool worked = false;
    for (struct sv_link **at = &transport->unsent; *at != NULL;) {
        struct sv_link *link = *at;
        size_t bytes;
        while ((bytes = sv_min(sv_buffer_bytes(&link->outbox), SV_VAN_MESSAGE_BYTES)) > 0 &&
               !link->closing &&
               link->ops->send(link->wire, sv_buffer_data(&link->outbox), bytes)) {
            sv_buffer_consume(&link->outbox, bytes);
            worked = true;
        }
        link->unsent = bytes > 0 && !link->closing;
        if (link->unsent)
            at = &link->next_unsent;
        else
            *at = link->next_unsent;
    }
    return worked;
}

static int deliver_records(struct sv_link *link)
{
    const struct sv_transport_config *config = &link->transport->config;
    while (!link->closing && sv_buffer_bytes(&link->inbox) >= sizeof(struct record_header)) {
        const struct record_header *header = (const void *)sv_buffer_data(&link->inbox);
        if (header->bytes > SV_MAX_RECORD_BYTES)
            return sv_fail(SV_EPROTO, "it sent a record of %u bytes", header->bytes);
        size_t whole = sizeof(*header) + sv_round_up(header->bytes, RECORD_ALIGN);
        if (sv_buffer_bytes(&link->inbox) < whole)
            break;
        int status = header->type < SV_FIRST_RECORD_TYPE
                         ? sv_move_record(link, header->type, header + 1, header->bytes)
                         : config->events->record(config->context, link, header->type, header + 1,
                                                  header->bytes);
        if (status != SV_OK)
            return status;
        sv_buffer_consume(&link->inbox, whole);
    }
    return SV_OK;
}

static void on_message(void *context, struct sv_van_link *wire, const void *data, size_t bytes)
{
    (void)context;
    struct sv_link *link = wire->owner;
    if (link->closing)
        return;
    void *tail = sv_buffer_grow(&link->inbox, bytes);
    if (tail != NULL)
        memcpy(tail, data, bytes);
    if (tail == NULL || deliver_records(link) != SV_OK)
        cut_over_error(link, sv_error_caught());
}

static bool on_asked(void *context, struct sv_van_link *wire, const uint8_t *greeting,
                     uint8_t *reply)
{
    struct sv_transport *transport = context;
    sv_peer_id peer;
    if (sv_greeting_check(&transport->doorman, greeting, reply, &peer) != SV_OK) {
        /* Seldom at this level, or a stranger could fill the log. */
        bool quiet = sv_now_ns() < transport->quiet_until_ns;
        sv_log(transport->log, quiet ? SV_LOG_DEBUG : SV_LOG_WARN, "refused a %s link: %s",
               sv_van_name(wire->van->ops->kind), sv_last_error());
        if (!quiet)
            transport->quiet_until_ns = sv_deadline_ns(QUIET_MS);
        return false;
    }
    struct sv_link *link = link_new(transport, peer, wire->van->ops);
    if (link == NULL)
        return false;
    link_attach(link, wire);
    link->up = true;
    return true;
}

static bool on_answered(void *context, struct sv_van_link *wire, const uint8_t *reply)
{
    struct sv_transport *transport = context;
    struct sv_link *link = wire->owner;
    if (sv_greeting_check_reply(&transport->doorman, link->greeting, reply) != SV_OK) {
        sv_link_break(link, sv_error_caught());
        return false;
    }
    link->up = true;
    sv_log(transport->log, SV_LOG_INFO, "linked to " SV_PEER_FORMAT " over %s",
           SV_PEER_ARGS(link->peer), sv_van_name(link->ops->kind));
    return true;
}

static void on_down(void *context, struct sv_van_link *wire)
{
    (void)context;
    sv_link_break(wire->owner, sv_error_caught());
}

static struct sv_region *on_find(void *context, uint64_t id)
{
    return sv_region_find(context, id);
}

static bool may_wait_for_gpu(void *context)
{
    return sv_runtime_parked(((struct sv_transport *)context)->runtime) == SV_PARKED_NO;
}

const struct sv_van_events sv_link_events = {
    .asked = on_asked,
    .answered = on_answered,
    .message = on_message,
    .down = on_down,
    .find = on_find,
    .may_wait_for_gpu = may_wait_for_gpu,
};
