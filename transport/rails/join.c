/* The three greetings that a rail may get, and their replies: a probe, a strand that joins a link,
 * and the transport's own, which opens one. */
#include <sodium.h>
#include <string.h>

#include "transport/rails/rails.h"

#define JOIN_WORD "sv-join"
#define WARN_AFTER_MS 500 /* a peer that is only closing the link is worth no warning */

/* Is its own reply, which is a refusal, so it costs the listener no queue pair. */
const uint8_t sv_rails_probe[SV_VAN_GREETING_BYTES] = "sv-probe";

struct join {
    char word[sizeof(JOIN_WORD)];
    uint8_t secret[SV_RAILS_SECRET_BYTES];
    uint8_t zeros[SV_VAN_GREETING_BYTES - sizeof(JOIN_WORD) - SV_RAILS_SECRET_BYTES];
};

static void make_join(const uint8_t *secret, uint8_t *greeting)
{
    struct join join = { .word = JOIN_WORD };
    memcpy(join.secret, secret, sizeof(join.secret));
    memcpy(greeting, &join, sizeof(join));
}

static bool has_secret(const uint8_t *greeting, const uint8_t *secret)
{
    return sodium_memcmp(greeting + offsetof(struct join, secret), secret, SV_RAILS_SECRET_BYTES) ==
           0;
}

void sv_rails_strand_miss(struct sv_rails_strand *strand, const struct sv_error *why)
{
    sv_rails_strand_set_state(strand, SV_RAILS_MISSED);
    sv_error_keep(&strand->why_missed, why);
    strand->warn_ns = sv_deadline_ns(WARN_AFTER_MS);
    sv_due_add(&strand->link->base);
}

void sv_rails_join(struct sv_rails_strand *strand)
{
    uint8_t greeting[SV_VAN_GREETING_BYTES];
    make_join(strand->token, greeting);
    if (sv_rails_strand_connect(strand, greeting) != SV_OK)
        sv_rails_strand_miss(strand, sv_error_caught());
}

/* A token is spent once its strand has had a wire. */
static struct sv_rails_strand *find_strand(struct sv_rails_rail *rail, const uint8_t *greeting)
{
    struct sv_rails_link *link;
    DL_FOREACH(rail->owner->links, link) {
        for (int i = 1; i < link->strand_count && !link->connector && link->state == SV_RAILS_UP;
             i++) {
            struct sv_rails_strand *strand = &link->strands[i];
            if (strand->state == SV_RAILS_JOINING && strand->wire == NULL &&
                sv_rails_rail_of(strand) == rail && has_secret(greeting, strand->token))
                return strand;
        }
    }
    return NULL;
}

static struct sv_rails_strand *admit_strand(struct sv_rails_rail *rail, const uint8_t *greeting,
                                            uint8_t *reply)
{
    struct sv_rails_strand *strand = find_strand(rail, greeting);
    if (strand != NULL)
        make_join(strand->proof, reply);
    else
        sv_log(rail->owner->config.log, SV_LOG_DEBUG,
               "refused a rail on %s: its token is unknown or spent", rail->name);
    return strand;
}

static struct sv_rails_strand *admit_link(struct sv_rails_rail *rail, const uint8_t *greeting,
                                          uint8_t *reply)
{
    struct sv_rails_van *van = rail->owner;
    struct sv_rails_link *link = sv_rails_link_open(van);
    if (link == NULL)
        return NULL;
    if (!van->config.events->asked(van->config.context, &link->base, greeting, reply)) {
        sv_rails_disconnect(&link->base);
        return NULL;
    }
    link->strand_count = 1;
    link->strands[0].pair.rail = (uint8_t)(rail - van->rails);
    sv_rails_strand_set_state(&link->strands[0], SV_RAILS_CARRYING);
    return &link->strands[0];
}

bool sv_rails_on_asked(void *context, struct sv_van_link *wire, const uint8_t *greeting,
                       uint8_t *reply)
{
    struct sv_rails_strand *strand = NULL;
    memset(reply, 0, SV_VAN_GREETING_BYTES);
    if (memcmp(greeting, sv_rails_probe, sizeof(sv_rails_probe)) == 0)
        memcpy(reply, sv_rails_probe, sizeof(sv_rails_probe));
    else if (memcmp(greeting, JOIN_WORD, sizeof(JOIN_WORD)) == 0)
        strand = admit_strand(context, greeting, reply);
    else
        strand = admit_link(context, greeting, reply);
    if (strand == NULL)
        return false;
    strand->wire = wire;
    wire->owner = strand;
    return true;
}

bool sv_rails_on_answered(void *context, struct sv_van_link *wire, const uint8_t *reply)
{
    (void)context;
    struct sv_rails_strand *strand = wire->owner;
    struct sv_rails_link *link = strand->link;
    const struct sv_van_config *config = &sv_rails_van_of(link->base.van)->config;
    sv_due_add(&link->base);
    if (strand->state == SV_RAILS_PROBING) {
        sv_rails_strand_set_state(strand,
                                  SV_RAILS_REACHED); /* whoever it is; the greeting will tell */
        return false;
    }
    if (strand == &link->strands[0]) {
        if (!config->events->answered(config->context, &link->base, reply))
            sv_rails_set_state(link, SV_RAILS_DOWN);
        return link->state != SV_RAILS_DOWN;
    }
    if (!has_secret(reply, strand->proof)) {
        sv_rails_strand_miss(strand,
                             sv_error_new(SV_EAUTH, "the other end does not know this link"));
        return false;
    }
    sv_rails_owe(strand, SV_RAILS_HERE);
    return true;
}
