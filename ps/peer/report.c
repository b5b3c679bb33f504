/* What every member tells `shardvan status`: its links, and its modules' shares. */

#include "ps/peer/internal.h"

static json_t *describe_link(const struct sv_link *link)
{
    char path[SV_SETTING_BYTES];
    sv_link_describe(link, path, sizeof(path));
    const struct sv_error *error = sv_link_error(link);
    const char *state = error != NULL ? "down" : sv_link_up(link) ? "up" : "connecting";
    return json_pack("{so ss so}", "path", sv_report_text(path), "state", state, "why",
                     sv_report_text(error != NULL ? error->text : NULL));
}

/* The links that are up, or the others, with neighbours that are alike as one run. Returns how many
 * there was no room for. */
static json_int_t list_links(const struct sv_transport *transport, bool up, json_t *runs)
{
    json_int_t more = 0;
    json_auto_t *last = NULL;
    sv_peer_id last_peer = 0;
    for (const struct sv_link *each = sv_link_next(transport, NULL), *before = NULL; each != NULL;
         before = each, each = sv_link_next(transport, each)) {
        sv_peer_id peer = sv_link_peer(each);
        if ((before != NULL && sv_link_peer(before) == peer) || sv_link_up(each) != up)
            continue;
        json_auto_t *link = describe_link(each);
        if (sv_peer_follows(last_peer, peer) && json_equal(link, last)) {
            json_object_set_new(json_array_get(runs, json_array_size(runs) - 1), "last",
                                json_integer(sv_peer_rank(peer)));
        } else if (json_array_size(runs) < SV_REPORT_MAX_RUNS) {
            json_t *run = sv_report_run(peer, peer);
            json_object_update(run, link);
            json_array_append_new(runs, run);
        } else {
            more++;
            continue;
        }
        json_decref(last);
        last = json_incref(link);
        last_peer = peer;
    }
    return more;
}

/* Only the newest link to each peer is listed. Returns how many links have gone down. */
static uint64_t report_links(const struct sv_transport *transport, json_t *report)
{
    uint64_t broken = 0;
    for (const struct sv_link *link = NULL; (link = sv_link_next(transport, link)) != NULL;)
        broken += sv_link_error(link) != NULL;
    json_t *runs = json_array();
    json_int_t more = list_links(transport, false, runs);
    more += list_links(transport, true, runs);
    json_object_update_new(report, json_pack("{so sI}", "links", runs, "more_links", more));
    return broken;
}

void sv_member_report(void *context, json_t *report)
{
    const struct sv_member *member = context;
    pthread_mutex_lock(&member->peers->report_lock);
    if (member->peers->may_report) {
        struct sv_waits waits = { 0 };
        json_t *counters = json_object();
        sv_runtime_lock(member->runtime);
        struct sv_module *module;
        LL_FOREACH(member->peers->modules, module)
            if (module->ops->report != NULL)
                module->ops->report(module, &waits, counters);
        uint64_t broken = report_links(member->transport, report);
        uint64_t staged = sv_transport_staged_bytes(member->transport);
        sv_runtime_unlock(member->runtime);
        json_object_update_new(counters, json_pack("{sI sI}", "staged_bytes", (json_int_t)staged,
                                                   "links_broken", (json_int_t)broken));
        json_object_set_new(report, "counters", counters);
        sv_waits_move(&waits, report);
    }
    pthread_mutex_unlock(&member->peers->report_lock);
}
