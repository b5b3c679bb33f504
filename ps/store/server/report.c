/* What a server tells `shardvan status`. */
#include <inttypes.h>

#include "ps/store/server/server.h"

static uint64_t block_bytes(const struct sv_allocation *block)
{
    return block != NULL ? block->bytes : 0;
}

static uint64_t version_bytes(const struct sv_version *version)
{
    uint64_t bytes = 0;
    for (const struct sv_stored *shard = version->shards; shard != NULL; shard = shard->hh.next)
        bytes += block_bytes(shard->memory);
    return bytes;
}

static uint64_t stored_bytes(const struct sv_server *server)
{
    uint64_t bytes = 0;
    const struct sv_context *context;
    LL_FOREACH2(server->contexts, context, next_of_all) {
        const struct sv_version *version;
        DL_FOREACH(context->committed, version)
            bytes += version_bytes(version);
        if (context->writing != NULL)
            bytes += version_bytes(context->writing);
        for (int part = 0; part < SV_PART_COUNT; part++)
            bytes += block_bytes(context->states[part].memory);
    }
    return bytes;
}

/* The blocks of a tensor are posted together, so they mostly lie side by side. */
static bool continues(const struct sv_block_round *round, const struct sv_block_round *last)
{
    return last != NULL && round->context == last->context && round->id.number == last->id.number &&
           round->is_pull == last->is_pull;
}

json_t *sv_server_report(struct sv_member *member, struct sv_waits *waits)
{
    struct sv_server *server = SV_CONTAINER_OF(member, struct sv_server, member);
    uint64_t now_ns = sv_now_ns();
    json_int_t gathering = 0, parked = 0;
    sv_hub_report(&server->hub, waits, now_ns);
    const struct sv_block_round *round, *last = NULL;
    DL_FOREACH2(server->rounds, round, next_of_all) {
        if (round->failed)
            continue;
        gathering += round->gathering;
        parked += round->queue == &round->context->set->parked;
        if (!continues(round, last) && sv_waits_admit(waits, round->since_ns, now_ns)) {
            struct sv_wait wait = { "round", round->context->name, round->id.number,
                                    round->since_ns };
            sv_error_init(sv_error_last(), SV_ETIMEDOUT, "%s %" PRIu64 " of \"%s\": waiting",
                          round->is_pull ? "pull of version" : "round", wait.round, wait.name);
            sv_block_round_explain(round);
            sv_waits_list(waits, &wait, sv_error_last(), now_ns);
        }
        last = round;
    }
    return json_pack("{sI sI sI sI sI}", "rounds_gathering", gathering, "rounds_parked", parked,
                     "rounds_done", (json_int_t)server->rounds_done, "rounds_failed",
                     (json_int_t)server->rounds_failed, "stored_bytes",
                     (json_int_t)stored_bytes(server));
}
