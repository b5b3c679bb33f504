/* What every member tells `shardvan status`: its links, and its modules' shares. */
#include <stdlib.h>

#include "ps/peer/internal.h"

struct sighting {
    sv_peer_id peer;
    size_t age; /* 0 for the newest */
    const struct sv_link *link;
};

static int compare_sightings(const void *a, const void *b)
{
    const struct sighting *left = a, *right = b;
    return left->peer != right->peer ? sv_compare_ranks(&left->peer, &right->peer)
                                     : (left->age > right->age) - (left->age < right->age);
}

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
static json_int_t list_links(const struct sighting *seen, size_t count, bool up, json_t *runs)
{
    json_int_t more = 0;
    json_auto_t *last = NULL;
    sv_peer_id last_peer = 0;
    for (size_t i = 0; i < count; i++) {
        sv_peer_id peer = seen[i].peer;
        if ((i > 0 && seen[i - 1].peer == peer) || sv_link_up(seen[i].link) != up)
            continue;
        json_auto_t *link = describe_link(seen[i].link);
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
    struct sv_buffer all = { 0 };
    size_t count = 0;
    uint64_t broken = 0;
    for (const struct sv_link *link = NULL; (link = sv_link_older(transport, link)) != NULL;) {
        struct sighting sighting = { sv_link_peer(link), count, link };
        count += sv_buffer_append(&all, &sighting, sizeof(sighting)) == SV_OK;
        broken += sv_link_error(link) != NULL;
    }
    struct sighting *seen = (void *)sv_buffer_data(&all);
    if (count > 0)
        qsort(seen, count, sizeof(*seen), compare_sightings);
    json_t *runs = json_array();
    json_int_t more = list_links(seen, count, false, runs);
    more += list_links(seen, count, true, runs);
    json_object_update_new(report, json_pack("{so sI}", "links", runs, "more_links", more));
    sv_buffer_free(&all);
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
