/* The life of a link over several rails: coming up, failing and closing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "transport/rails/rails.h"

#define FAREWELL_MS 5000 /* for the peer to hear which strand has failed, behind its transfers */

struct sv_rails_link *sv_rails_link_open(struct sv_rails_van *van)
{
    struct sv_rails_link *link = calloc(1, sizeof(*link));
    if (link == NULL)
        return NULL;
    link->base.van = &van->base;
    link->deadline_ns = SV_NEVER;
    for (int i = 0; i < SV_MAX_RAILS; i++)
        link->strands[i].link = link;
    DL_APPEND(van->links, link);
    return link;
}

void sv_rails_set_state(struct sv_rails_link *link, enum sv_rails_state state)
{
    static const char *const names[] = { "up", "failing", "down" };
    sv_assert(state >= link->state);
    sv_debug(sv_rails_van_of(link->base.van)->config.log, "the link %p over rails is %s",
             (void *)link, names[state]);
    link->state = state;
}

void sv_rails_strand_set_state(struct sv_rails_strand *strand, enum sv_rails_strand_state state)
{
    static const char *const names[] = { "unused", "probing",  "reached", "joining",
                                         "missed", "carrying", "lost" };
    const struct sv_rails_rail *rail = sv_rails_rail_of(strand);
    /* The peer may call a strand lost while it is joining, and then refuse it. */
    sv_assert(state >= strand->state ||
              (strand->state == SV_RAILS_LOST && state == SV_RAILS_MISSED));
    sv_debug(rail->owner->config.log, "the lane on %s of the link %p is %s", rail->name,
             (void *)strand->link, names[state]);
    strand->state = state;
}

void sv_rails_strand_close(struct sv_rails_strand *strand)
{
    if (strand->wire != NULL)
        strand->wire->van->ops->disconnect(strand->wire);
    strand->wire = NULL;
}

void sv_rails_disconnect(struct sv_van_link *base)
{
    struct sv_rails_link *link = sv_rails_link_of(base);
    sv_rails_release(link);
    sv_rails_set_state(link, SV_RAILS_DOWN);
    sv_rails_dial_close(link);
    for (int i = 0; i < link->strand_count; i++) {
        sv_rails_strand_close(&link->strands[i]);
        sv_error_free(link->strands[i].why_missed);
    }
    sv_rails_end_jobs(link);
    sv_due_remove(&link->base);
    DL_DELETE(sv_rails_van_of(base->van)->links, link);
    sv_buffer_free(&link->held);
    sv_error_free(link->error);
    free(link);
}

static int count_strands(const struct sv_rails_link *link, enum sv_rails_strand_state state)
{
    int count = 0;
    for (int i = 0; i < link->strand_count; i++)
        count += link->strands[i].state == state;
    return count;
}

void sv_rails_describe(struct sv_van_link *base, char *text, size_t room)
{
    const struct sv_rails_link *link = sv_rails_link_of(base);
    text[0] = '\0';
    for (int i = 0; i < link->strand_count; i++) {
        size_t used = strlen(text);
        if (link->strands[i].state == SV_RAILS_CARRYING)
            snprintf(text + used, room - used, "%s%s", used > 0 ? "+" : "",
                     sv_rails_rail_of(&link->strands[i])->name);
    }
}

void sv_rails_fail(struct sv_rails_strand *strand, const struct sv_error *why)
{
    struct sv_rails_link *link = strand->link;
    if (link->state != SV_RAILS_UP)
        return;
    sv_rails_set_state(link, SV_RAILS_FAILING);
    link->failed_strand = (int)(strand - link->strands);
    sv_error_keep(&link->error, why);
    link->deadline_ns = sv_deadline_ns(FAREWELL_MS);
    sv_due_add(&link->base);
}

void sv_rails_report(struct sv_rails_link *link)
{
    if (link->state == SV_RAILS_DOWN)
        return;
    sv_assert(link->state == SV_RAILS_FAILING);
    sv_rails_set_state(link, SV_RAILS_DOWN);
    struct sv_rails_van *van = sv_rails_van_of(link->base.van);
    const struct sv_rails_strand *strand = &link->strands[link->failed_strand];
    struct sv_error *error = sv_error_clone(link->error);
    /* Without the peer's word, it may as well be the peer that has gone. */
    if (link->confirmed) {
        sv_error_prefix(error, "the rail from %s to the peer's %s failed",
                        sv_rails_rail_of(strand)->name, strand->peer_nic);
        sv_log(van->config.log, SV_LOG_WARN, "%s", error->text);
        if (link->connector)
            sv_rails_suspect(van, &strand->pair);
    } else if (strand->peer_nic[0] != '\0') {
        sv_error_append(error, " (the peer's NIC is %s)", strand->peer_nic);
    }
    van->config.events->down(van->config.context, &link->base, error);
}

void sv_rails_on_down(void *context, struct sv_van_link *wire, const struct sv_error *why)
{
    (void)context;
    struct sv_rails_strand *strand = wire->owner;
    struct sv_rails_link *link = strand->link;
    if (strand->state == SV_RAILS_PROBING || strand->state == SV_RAILS_JOINING) {
        sv_rails_strand_miss(strand, why);
        return;
    }
    sv_rails_strand_set_state(strand, SV_RAILS_LOST);
    for (int i = 0; i < link->strand_count && link->state == SV_RAILS_UP; i++)
        sv_rails_owe(&link->strands[i], SV_RAILS_CUT);
    sv_rails_fail(strand, why);
    /* At once, for the rail is about to end transfers that went to it directly. */
    if (count_strands(link, SV_RAILS_CARRYING) == 0)
        sv_rails_report(link);
}

static void tend_missed(struct sv_rails_strand *strand)
{
    sv_rails_strand_close(strand);
    if (sv_now_ns() < strand->warn_ns) {
        sv_rails_tick_at(strand->link, strand->warn_ns);
        return;
    }
    sv_log(sv_rails_rail_of(strand)->owner->config.log, SV_LOG_WARN,
           "a link goes on without the rail from %s to the peer's %s: %s",
           sv_rails_rail_of(strand)->name, strand->peer_nic, strand->why_missed->text);
    sv_error_free(strand->why_missed);
    strand->why_missed = NULL;
}

/* Returns whether the wait has just ended. */
static bool gather(struct sv_rails_link *link)
{
    if (!link->gathering || !link->heard_hello)
        return false;
    link->gathering = count_strands(link, SV_RAILS_JOINING) > 0 && sv_now_ns() < link->deadline_ns;
    if (link->gathering)
        sv_rails_tick_at(link, link->deadline_ns);
    return !link->gathering;
}

bool sv_rails_tend(struct sv_rails_link *link)
{
    bool worked = false, had_hello = link->said_hello;
    if (link->dial != NULL)
        sv_rails_dial_tend(link);
    if (link->state == SV_RAILS_UP) {
        for (int i = 1; i < link->strand_count; i++)
            if (link->strands[i].why_missed != NULL)
                tend_missed(&link->strands[i]);
        worked = gather(link);
    } else if (link->state == SV_RAILS_FAILING) {
        worked = count_strands(link, SV_RAILS_CARRYING) == 0 || sv_now_ns() >= link->deadline_ns;
        if (worked)
            sv_rails_report(link);
        else
            sv_rails_tick_at(link, link->deadline_ns);
    }
    bool said_all = link->state == SV_RAILS_DOWN || link->dial != NULL || sv_rails_speak(link);
    worked |= sv_rails_release(link) || link->said_hello != had_hello;
    if (said_all && (link->state != SV_RAILS_UP || sv_buffer_bytes(&link->held) == 0))
        sv_due_remove(&link->base);
    return worked;
}
