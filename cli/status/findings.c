/* What stands out in a job's status. */
#include "cli/status/status.h"
#include "ps/control/wire/wire.h"

static void find_missing(const json_t *status, json_t *findings)
{
    size_t i;
    const json_t *world, *scheduler = json_object_get(status, "scheduler");
    if (json_is_true(json_object_get(scheduler, "over")))
        json_array_append_new(findings, json_string("the job is over"));
    json_array_foreach(json_object_get(status, "parties"), i, world) {
        const char *missing = sv_wire_string(world, "missing_text");
        if (missing[0] == '\0')
            continue;
        json_array_append_new(
            findings,
            sv_wire_int(world, "party") > 0
                ? json_sprintf("the group \"%s\" has not formed: it lacks %s",
                               sv_wire_string(world, "group"), missing)
                : json_sprintf("the job has not formed: it lacks %s%s", missing,
                               json_is_true(json_object_get(scheduler, "refused_a_secret"))
                                   ? "; the scheduler has refused a wrong secret"
                                   : ""));
    }
}

static bool is_gone(const json_t *member)
{
    return !sv_status_is(member, "how", "");
}

static void tell_health(json_t *tally, json_t *member)
{
    if (is_gone(member))
        sv_tally_add(tally, member, "%s", sv_wire_string(member, "how"));
    else if (sv_status_is(member, "answer", "silent"))
        sv_tally_add(tally, member, "no answer: stopped, cut off or starved of CPU");
    else if (sv_status_is(member, "answer", "busy"))
        sv_tally_add(tally, member,
                     "running, but the engine is held up, as by an update function or the GPU");
}

/* Every distinct run of peers that something waits for. */
static json_t *awaited_runs(const json_t *members)
{
    json_t *runs = json_object(), *member, *wait, *run;
    size_t i, j, k;
    json_array_foreach(members, i, member)
        json_array_foreach(json_object_get(member, "waits"), j, wait)
            json_array_foreach(json_object_get(wait, "waits_for"), k, run) {
                char *key = json_dumps(run, JSON_COMPACT);
                json_object_set(runs, key, run);
                free(key);
            }
    return runs;
}

static void tell_holding_up(json_t *tally, json_t *member, json_t *awaited)
{
    const char *key;
    json_t *run;
    if (!sv_status_is(member, "answer", "full") ||
        json_array_size(json_object_get(member, "waits")) > 0)
        return;
    json_object_foreach(awaited, key, run)
        if (sv_status_in_run(member, run))
            sv_tally_add(tally, member, "awaited by others, and not waiting in shardvan");
}

static bool leads_to_present(const json_t *link, const json_t *members)
{
    size_t i;
    const json_t *member;
    json_array_foreach(members, i, member)
        if (sv_status_in_run(member, link) && !is_gone(member))
            return true;
    return false;
}

static void tell_links(json_t *tally, json_t *member, const json_t *members)
{
    size_t i;
    const json_t *link;
    json_array_foreach(json_object_get(member, "links"), i, link)
        if (sv_status_is(link, "state", "down") && leads_to_present(link, members))
            sv_tally_add(tally, member, "a link is down: %s", sv_wire_string(link, "why"));
}

json_t *sv_status_findings(const json_t *status)
{
    json_t *members = json_object_get(status, "members"), *member;
    json_t *health = json_object(), *links = json_object(), *holders = json_object();
    json_t *awaited = awaited_runs(members), *findings = json_array();
    size_t i;
    json_int_t waits = 0;
    json_array_foreach(members, i, member) {
        tell_health(health, member);
        tell_links(links, member, members);
        tell_holding_up(holders, member, awaited);
        waits += (json_int_t)json_array_size(json_object_get(member, "waits")) +
                 sv_wire_int(member, "more_waits");
    }
    json_decref(awaited);
    find_missing(status, findings);
    sv_tally_flush(health, findings);
    sv_tally_flush(links, findings);
    sv_tally_flush(holders, findings);
    if (waits > 0)
        json_array_append_new(findings, json_sprintf("%lld %s lasted more than a second", waits,
                                                     waits > 1 ? "waits have" : "wait has"));
    return findings;
}
