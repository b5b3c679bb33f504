/* A worker's links: made on first use, and to a server once more after each that breaks. */
#include "ps/peer/internal.h"

/* broken is why the last link to the same process broke, or NULL if this is the first. */
static int dial(struct sv_peer *peer, const struct sv_error *broken)
{
    const struct sv_member *member = peer->member;
    enum sv_van_kind van;
    SV_TRY(sv_peer_van(peer, &van));
    SV_TRY(sv_link_open(member->transport, peer->id, van, peer->info.addresses[van], &peer->link));
    struct sv_hello_record hello = { .incarnation = member->incarnation,
                                     .generation = broken != NULL ? peer->generation : 0,
                                     .is_recovering = sv_epoch_is_ending(&member->peers->epoch) };
    sv_record_send(peer->link, SV_RECORD_HELLO, &hello, sizeof(hello), broken);
    sv_peer_set_state(peer, broken != NULL ? SV_PEER_RELINKING : SV_PEER_DIALLING);
    return SV_OK;
}

static void send_recover(struct sv_peer *peer)
{
    struct sv_recover_record record = { peer->member->peers->epoch.next };
    sv_record_send(peer->link, SV_RECORD_RECOVER, &record, sizeof(record),
                   sv_epoch_why_cancelling(peer->member));
}

static void relink(struct sv_peer *peer)
{
    if (dial(peer, peer->error) != SV_OK) {
        sv_peer_set_state(peer, SV_PEER_LOST);
        return;
    }
    sv_peer_announce(peer, SV_ON_RELINKING, peer->error);
    if (sv_epoch_is_ending(&peer->member->peers->epoch))
        send_recover(peer);
}

static void begin_generation(struct sv_peer *peer)
{
    peer->generation = ++peer->member->peers->generation;
}

/* Turn to the peer's new process. The link to the old one is down, and its requests have ended. */
static void follow_restart(struct sv_peer *peer)
{
    sv_assert(sv_dict_count(&peer->requests) == 0);
    peer->incarnation = peer->info.incarnation;
    begin_generation(peer);
    if (peer->has_left)
        return;
    sv_error_replace(&peer->error, sv_error_restarted(&(struct sv_error){ 0 }, peer->id));
    if (sv_peer_role(peer->id) == SV_ROLE_WORKER) {
        peer->link = NULL;
        sv_peer_set_state(peer, SV_PEER_UNLINKED);
    } else if (dial(peer, NULL) != SV_OK) {
        sv_error_replace(&peer->error, sv_error_caught());
        sv_peer_set_state(peer, SV_PEER_LOST);
    }
}

void sv_dial_restart(struct sv_peer *peer)
{
    if (peer->state == SV_PEER_LOST || peer->link == NULL)
        follow_restart(peer);
    else
        sv_link_close(peer->link,
                      sv_error_blaming(peer->id, SV_EPEERLOST, SV_PEER_FORMAT " has been restarted",
                                       SV_PEER_ARGS(peer->id)));
}

void sv_dial_lose(struct sv_peer *peer, const struct sv_error *why)
{
    bool is_restarted = peer->info.incarnation > peer->incarnation;
    bool may_relink = sv_peer_role(peer->id) == SV_ROLE_SERVER && !peer->has_left &&
                      !is_restarted && peer->state < SV_PEER_RELINKING && peer->link != NULL &&
                      sv_link_mendable(peer->link);
    if (peer->state != SV_PEER_RELINKING) /* else the first loss says more */
        sv_error_replace(&peer->error, why);
    begin_generation(peer);
    sv_peer_set_state(peer, may_relink ? SV_PEER_RELINKING : SV_PEER_LOST);
    if (sv_peer_role(peer->id) == SV_ROLE_SERVER)
        sv_epoch_note_loss(peer->member, why, false);
    if (peer->link == NULL)
        sv_peer_announce(peer, SV_ON_LOSS, why);
    sv_requests_fail(peer, why);
    if (may_relink)
        relink(peer);
    else if (is_restarted)
        follow_restart(peer);
}

void sv_dial_recover(struct sv_peer *peer)
{
    if (peer->state == SV_PEER_LOST && !peer->has_left) {
        begin_generation(peer);
        relink(peer);
    } else if (sv_peer_reach(peer) != SV_EPEERLOST && peer->state != SV_PEER_LOST) {
        send_recover(peer);
    }
}

int sv_peer_reach(struct sv_peer *peer)
{
    if (peer->state == SV_PEER_UNLINKED && !sv_member_is_server(peer->member) &&
        dial(peer, NULL) != SV_OK)
        sv_dial_lose(peer, sv_error_caught());
    if (peer->state == SV_PEER_LOST)
        return sv_fail_with(peer->error);
    if (peer->link != NULL && sv_link_error(peer->link) != NULL)
        return sv_fail_with(sv_link_error(peer->link));
    return peer->state == SV_PEER_LINKED ? SV_OK : SV_EAGAIN;
}

int sv_dial_take_welcome(const struct sv_record *record)
{
    struct sv_peer *peer = record->peer;
    if (record->link != peer->link ||
        (peer->state != SV_PEER_DIALLING && peer->state != SV_PEER_RELINKING))
        return sv_record_refuse(record->type, record->bytes);
    if (peer->state == SV_PEER_RELINKING) {
        char path[SV_SETTING_BYTES];
        sv_link_describe(peer->link, path, sizeof(path));
        sv_log(&peer->member->settings.log, SV_LOG_WARN, "%s; linked to it again over %s",
               peer->error->text, path);
    }
    sv_peer_set_state(peer, SV_PEER_LINKED);
    sv_peer_announce(peer, SV_ON_LINKED, NULL);
    return SV_OK;
}

/* From another worker of this world, or from this one itself. */
int sv_dial_take_hello(const struct sv_record *record)
{
    struct sv_peer *peer = record->peer;
    const struct sv_hello_record *hello = record->data;
    if (sv_peer_role(peer->id) != SV_ROLE_WORKER || peer->accepted != NULL ||
        hello->incarnation != peer->incarnation)
        return sv_record_refuse(record->type, record->bytes);
    /* Nothing would be sent back on its link, so it would wait for ever. */
    if (peer->state == SV_PEER_LOST)
        return sv_fail(SV_EPROTO, "it is not, or no longer, a worker of this job");
    peer->accepted = record->link;
    sv_record_send(record->link, SV_RECORD_WELCOME, NULL, 0, NULL);
    if (peer->state == SV_PEER_UNLINKED) {
        peer->link = record->link;
        sv_peer_set_state(peer, SV_PEER_LINKED);
    }
    return SV_OK;
}
