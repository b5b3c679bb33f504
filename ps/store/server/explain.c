/* The server's share of a timeout's message: who is missing, and what they posted instead. */
#include <inttypes.h>

#include "ps/store/server/server.h"

enum {
    MAX_OTHER_ROUNDS = 2
};

static bool same_round(const struct sv_round_id *a, const struct sv_round_id *b)
{
    return a->context == b->context && a->number == b->number;
}

static void blame_writers(const struct sv_context *context, const bool *except)
{
    for (int slot = 0; slot < context->writer_count; slot++)
        if (except == NULL || !except[slot])
            sv_error_blame(sv_error_last(), sv_context_writer(context, slot));
    sv_error_append_blamed(sv_error_last());
}

/* Those whose bytes are on their way, for this round or for one ahead of it. */
static void blame_movers(const struct sv_server *server, const struct sv_lane *lane)
{
    const struct sv_block_round *round;
    DL_FOREACH2(server->rounds, round, next_of_all) {
        for (int slot = 0; round->lane == lane && round->chunks > 0 && slot < round->slot_count;
             slot++)
            if (round->posts[slot] != NULL && round->posts[slot]->moves > 0)
                sv_error_blame(sv_error_last(), round->posts[slot]->client->peer);
    }
}

void sv_block_round_explain(const struct sv_block_round *round)
{
    const struct sv_server *server = round->server;
    const struct sv_context *context = round->context;
    if (round->gathering) {
        sv_error_append(sv_error_last(), "; it has not been posted by");
        blame_writers(context, round->seen);
    } else if (round->queue == &context->set->parked && round->is_pull) {
        sv_error_append(sv_error_last(), "; that version has not been committed by");
        blame_writers(context, NULL);
    } else if (round->queue == &context->set->parked) {
        sv_error_append(sv_error_last(), "; server %d waits for readers of an old version",
                        server->member.rank);
    } else {
        sv_error_append(sv_error_last(), "; server %d is still at work on it", server->member.rank);
        blame_movers(server, round->lane);
        if (sv_error_last()->blamed_count > 0) {
            sv_error_append(sv_error_last(), ", moving the bytes of");
            sv_error_append_blamed(sv_error_last());
        }
    }
}

/* Rounds that wait for the asker are what the others have posted instead. */
static void name_other_rounds(struct sv_server *server, const struct sv_client *client,
                              const struct sv_round_id *asked)
{
    int count = 0;
    for (const struct sv_block_round *round = server->rounds;
         round != NULL && count < MAX_OTHER_ROUNDS; round = round->next_of_all) {
        int slot = round->gathering ? sv_context_slot(round->context, client->peer) : -1;
        /* Only a round's first block speaks, so that one server names it. */
        if (slot < 0 || round->seen[slot] || round->failed || round->id.block != 0 ||
            same_round(&round->id, asked))
            continue;
        sv_error_append(
            sv_error_last(), "; " SV_PEER_FORMAT " has posted round %" PRIu64 " of \"%s\" instead",
            SV_PEER_ARGS(round->first_post->client->peer), round->id.number, round->context->name);
        count++;
    }
}

void sv_server_explain(struct sv_server *server, struct sv_client *client,
                       const struct sv_note *question)
{
    sv_error_init(sv_error_last(), SV_ETIMEDOUT, "%s", "");
    const struct sv_post *post = sv_post_find(client, question->request_id);
    struct sv_pin *pin;
    HASH_FIND(hh, client->pins, &question->request_id, sizeof(question->request_id), pin);
    if (post != NULL)
        sv_block_round_explain(post->round);
    if (pin != NULL && pin->floor == 0) {
        sv_error_append(sv_error_last(), "; no%s version has been committed by",
                        pin->above > 0 ? " newer" : "");
        blame_writers(pin->context, NULL);
        if (server->member.incarnation > 0 && pin->context->committed == NULL)
            sv_error_append(sv_error_last(), " since server %d was restarted", server->member.rank);
    }
    sv_errand_explain(server, client, question->request_id);
    name_other_rounds(server, client, &question->round);
    sv_fault_send(client->link, SV_RECORD_EXPLANATION, question, sizeof(*question));
}
