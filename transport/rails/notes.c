/* What the two ends of a link say among themselves: the hello, and notes. */
#include <sodium.h>
#include <stdio.h>
#include <string.h>

#include "transport/rails/rails.h"

#define GATHER_MS 1000

/* The connector chooses the mark and the strands, and the listener their secrets. */
struct hello {
    uint8_t mark[SV_RAILS_SECRET_BYTES];
    uint8_t strand_count;
    struct hello_strand {
        uint8_t your_rail;
        char my_nic[SV_NIC_NAME_BYTES];
        uint8_t token[SV_RAILS_SECRET_BYTES], proof[SV_RAILS_SECRET_BYTES];
    } strands[SV_MAX_RAILS];
};

struct note {
    uint8_t mark[SV_RAILS_SECRET_BYTES];
    uint8_t kind, failed_strand;
};

static bool say(struct sv_rails_strand *strand, const void *data, size_t bytes)
{
    return strand->wire != NULL && strand->wire->van->ops->send(strand->wire, data, bytes);
}

static bool say_hello(struct sv_rails_link *link)
{
    struct hello hello = { .strand_count = (uint8_t)link->strand_count };
    memcpy(hello.mark, link->mark, sizeof(hello.mark));
    for (int i = 0; i < link->strand_count; i++) {
        const struct sv_rails_strand *strand = &link->strands[i];
        hello.strands[i].your_rail = strand->pair.peer_rail;
        memcpy(hello.strands[i].my_nic, sv_rails_rail_of(strand)->name, SV_NIC_NAME_BYTES);
        memcpy(hello.strands[i].token, strand->token, sizeof(strand->token));
        memcpy(hello.strands[i].proof, strand->proof, sizeof(strand->proof));
    }
    return say(&link->strands[0], &hello, sizeof(hello));
}

void sv_rails_owe(struct sv_rails_strand *strand, enum sv_rails_note note)
{
    if (note > strand->owed)
        strand->owed = note;
    sv_due_add(&strand->link->base);
}

bool sv_rails_speak(struct sv_rails_link *link)
{
    if (!link->said_hello && (link->connector || link->heard_hello))
        link->said_hello = say_hello(link);
    bool all = link->said_hello;
    for (int i = 0; i < link->strand_count && link->said_hello; i++) {
        struct sv_rails_strand *strand = &link->strands[i];
        if (strand->owed == SV_RAILS_NO_NOTE ||
            (strand->state != SV_RAILS_JOINING && strand->state != SV_RAILS_CARRYING))
            continue;
        struct note note = { .kind = strand->owed, .failed_strand = (uint8_t)link->failed_strand };
        memcpy(note.mark, link->mark, sizeof(note.mark));
        if (say(strand, &note, sizeof(note)))
            strand->owed = SV_RAILS_NO_NOTE;
        else
            all = false;
    }
    return all;
}

static bool hello_fits(const struct sv_rails_link *link, const struct hello *hello)
{
    if (link->connector)
        return hello->strand_count == link->strand_count;
    bool fits = hello->strand_count >= 1 && hello->strand_count <= SV_MAX_RAILS;
    for (int i = 0; fits && i < hello->strand_count; i++)
        fits = hello->strands[i].your_rail < sv_rails_van_of(link->base.van)->rail_count;
    return fits;
}

static void expect_strand(struct sv_rails_strand *strand, const struct hello_strand *told)
{
    strand->pair.rail = told->your_rail;
    sv_rails_strand_set_state(strand, SV_RAILS_JOINING);
    randombytes_buf(strand->token, sizeof(strand->token));
    randombytes_buf(strand->proof, sizeof(strand->proof));
}

static void join_strand(struct sv_rails_strand *strand, const struct hello_strand *told)
{
    memcpy(strand->token, told->token, sizeof(strand->token));
    memcpy(strand->proof, told->proof, sizeof(strand->proof));
    sv_rails_join(strand);
}

static int take_hello(struct sv_rails_link *link, const struct hello *hello, size_t bytes)
{
    if (bytes != sizeof(*hello) || !hello_fits(link, hello))
        return sv_fail(SV_EPROTO, "it did not name its rails; run one release of shardvan in the "
                                  "whole job");
    link->heard_hello = true;
    if (link->state != SV_RAILS_UP)
        return SV_OK;
    memcpy(link->mark, hello->mark, sizeof(link->mark));
    link->strand_count = hello->strand_count;
    link->deadline_ns = sv_deadline_ns(GATHER_MS);
    for (int i = 0; i < link->strand_count; i++) {
        struct sv_rails_strand *strand = &link->strands[i];
        snprintf(strand->peer_nic, sizeof(strand->peer_nic), "%.*s", SV_NIC_NAME_BYTES - 1,
                 hello->strands[i].my_nic);
        if (i > 0)
            (link->connector ? join_strand : expect_strand)(strand, &hello->strands[i]);
    }
    sv_due_add(&link->base);
    sv_rails_speak(link); /* so that the answer to the next message need not wait */
    return SV_OK;
}

static int take_note(struct sv_rails_strand *strand, const struct note *note)
{
    struct sv_rails_link *link = strand->link;
    if (note->kind < SV_RAILS_HERE || note->kind > SV_RAILS_HEARD ||
        note->failed_strand >= link->strand_count)
        return sv_fail(SV_EPROTO, "it sent a note of kind %d about rail %d", note->kind,
                       note->failed_strand);
    /* Each end trusts a strand once it has heard the other on it. */
    if (strand->state == SV_RAILS_JOINING) {
        sv_rails_strand_set_state(strand, SV_RAILS_CARRYING);
        sv_rails_owe(strand, link->connector ? SV_RAILS_NO_NOTE : SV_RAILS_HERE);
    }
    if (note->kind == SV_RAILS_HERE)
        return SV_OK;
    struct sv_rails_strand *failed = &link->strands[note->failed_strand];
    sv_rails_fail(
        failed,
        sv_error_new(SV_EPEERLOST, "the peer found it dead; check both NICs' ports and cables"));
    sv_rails_strand_set_state(failed, SV_RAILS_LOST); /* its own van may never report that */
    link->confirmed = true;
    /* The end that was told waits for the other to close, lest its answer be lost. */
    if (note->kind == SV_RAILS_CUT)
        sv_rails_owe(strand, SV_RAILS_HEARD);
    else
        sv_rails_report(link);
    return SV_OK;
}

void sv_rails_on_message(void *context, struct sv_van_link *wire, const void *data, size_t bytes)
{
    const struct sv_van_config *config = &((struct sv_rails_rail *)context)->owner->config;
    struct sv_rails_strand *strand = wire->owner;
    struct sv_rails_link *link = strand->link;
    if (link->state == SV_RAILS_DOWN)
        return;
    int rc = SV_OK;
    if (!link->heard_hello)
        rc = take_hello(link, data, bytes);
    else if (bytes == sizeof(struct note) && memcmp(data, link->mark, sizeof(link->mark)) == 0)
        rc = take_note(strand, data);
    else if (strand == &link->strands[0])
        config->events->message(config->context, &link->base, data, bytes);
    else
        rc = sv_fail(SV_EPROTO, "it sent a message over a rail that carries none");
    if (rc != SV_OK) {
        sv_rails_fail(strand, sv_error_caught());
        sv_rails_report(link);
    }
}
