/* Gathering the posts of a block round, and the policy that says when it is due. */
#include "ps/store/server/internal.h"

/* The policy. There is one: every writer has posted, or is known never to. */
static bool is_due(const struct sv_block_round *round)
{
    return round->seen_count == round->writer_count;
}

static void mark_seen(struct sv_block_round *round, int writer)
{
    round->seen_count += !round->seen[writer];
    round->seen[writer] = true;
    if (round->state == SV_BLOCK_ROUND_GATHERING && is_due(round))
        sv_block_round_enter(round, SV_BLOCK_ROUND_DUE);
}

/* Why a push cannot count on this writer, or NULL. */
static const struct sv_error *why_missing(const struct sv_block_round *round, int writer)
{
    const struct sv_peer *peer =
        sv_peer_find(round->server->member, sv_writer_peer(round->sequence, writer));
    if (peer == NULL)
        return NULL;
    const uint64_t *forgone = round->sequence->set->forgone;
    const struct sv_error *why =
        sv_peer_why_absent(peer, sv_epoch_of(round->id.number), round->seen[writer]);
    bool is_forgone = forgone != NULL && round->id.number <= forgone[writer];
    return why == NULL && is_forgone ? sv_peer_error(peer) : why;
}

/* Give a push an error if it needs a writer that is absent or has given it up, and stop waiting for
 * that one's post. */
static void count_missing(struct sv_block_round *round)
{
    if (round->sequence->set->forgone == NULL &&
        sv_peers_all_present(round->server->member, sv_epoch_of(round->id.number)))
        return;
    for (int writer = 0; writer < round->writer_count; writer++) {
        const struct sv_error *why = why_missing(round, writer);
        if (why != NULL) {
            sv_error_keep(&round->error, why);
            mark_seen(round, writer);
        }
    }
}

/* A writer that was counted as missing before its first link came up may still post, in vain. */
static bool has_pushed(const struct sv_block_round *round, int writer, const struct sv_peer *peer)
{
    return round->posts[writer] != NULL ||
           (round->seen[writer] &&
            sv_peer_why_absent(peer, sv_epoch_of(round->id.number), false) == NULL);
}

/* The block round that a writer's post or abandonment belongs to, and the writer's index. */
static int find_push(struct sv_server_sequence *sequence, const struct sv_record *record,
                     const struct sv_round_id *id, struct sv_block_round **round_p, int *writer_p)
{
    *writer_p = sv_writer_index(sequence, sv_peer_name(record->peer));
    *round_p = sv_dict_find(&sequence->server->gathering, id, sizeof(*id));
    if (*writer_p < 0 || (*round_p != NULL && has_pushed(*round_p, *writer_p, record->peer)))
        return sv_fail(SV_EPROTO, "it pushed twice to one round, or is not one of its writers");
    if (*round_p != NULL)
        return SV_OK;
    SV_TRY(sv_block_round_open(sequence, id, false, round_p));
    count_missing(*round_p);
    return SV_OK;
}

/* Each worker's pulls have a lane of their own, so that a slow reader holds up nobody else. */
static int open_pull(struct sv_server_sequence *sequence, const struct sv_post *post,
                     struct sv_block_round **round_p)
{
    uint64_t id = post->sender;
    struct sv_lane *lane =
        sv_dict_obtain(&sequence->server->pull_lanes, &id, sizeof(id), sizeof(*lane));
    if (lane == NULL)
        return sv_fail_memory();
    SV_TRY(sv_block_round_open(sequence, &post->record->round, true, round_p));
    (*round_p)->lane = lane;
    return SV_OK;
}

int sv_gather_post(struct sv_server_sequence *sequence, const struct sv_record *record)
{
    struct sv_post *post;
    SV_TRY(sv_post_open(sequence, record, &post));
    struct sv_block_round *round;
    int writer = 0;
    int status = post->record->action == SV_PULL
                     ? open_pull(sequence, post, &round)
                     : find_push(sequence, record, &post->record->round, &round, &writer);
    if (status != SV_OK) {
        sv_post_free(post);
        return status;
    }
    post->round = round;
    round->posts[writer] = post;
    mark_seen(round, writer);
    if (round->first_post == NULL)
        round->first_post = post;
    if (sv_post_check_agreement(round->first_post, post) != SV_OK)
        sv_error_keep(&round->error, sv_error_caught());
    sv_block_round_advance(round);
    return SV_OK;
}

int sv_gather_abandon(struct sv_server_sequence *sequence, const struct sv_record *record)
{
    const struct sv_abandon_record *abandon = record->data;
    struct sv_block_round *round;
    int writer;
    SV_TRY(find_push(sequence, record, &abandon->round, &round, &writer));
    mark_seen(round, writer);
    sv_block_round_fail(round, sv_record_error(record, sizeof(*abandon)));
    return SV_OK;
}

int sv_gather_forgo(struct sv_server_sequence *set, const struct sv_record *record)
{
    const struct sv_forgo_record *forgo = record->data;
    int writer = sv_writer_index(set, sv_peer_name(record->peer));
    if (writer < 0 || set->set != set || sv_peer_generation(record->peer) == 0)
        return sv_record_refuse(record->type, record->bytes);
    if (set->forgone == NULL)
        SV_TRY(sv_calloc(&set->forgone, (size_t)set->writer_count));
    set->forgone[writer] = forgo->last_round;
    sv_version_confirm(set, forgo->last_whole);
    set->server->needs_review = true;
    return SV_OK;
}

void sv_gather_review(struct sv_store_server *server)
{
    server->needs_review = false;
    struct sv_block_round *round, *next;
    DL_FOREACH_SAFE(server->rounds, round, next) {
        if (!round->is_pull)
            count_missing(round);
        if (round->error != NULL)
            sv_block_round_advance(round);
    }
}
