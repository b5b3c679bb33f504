/* Waits, peers and text as a status report has them. */
#include "ps/control/status/status.h"

#include <stdio.h>
#include <stdlib.h>

#define STUCK_NS SV_NS_PER_S

json_t *sv_report_text(const char *text)
{
    if (text == NULL)
        return json_null();
    json_t *value = json_string(text);
    if (value != NULL)
        return value;
    char escaped[SV_ERROR_TEXT_BYTES];
    size_t used = 0;
    for (const unsigned char *next = (const unsigned char *)text;
         *next != '\0' && used + sizeof("\\xff") <= sizeof(escaped); next++)
        used += (size_t)snprintf(escaped + used, sizeof(escaped) - used,
                                 *next > 0x7f ? "\\x%02x" : "%c", *next);
    return json_stringn(escaped, used);
}

json_t *sv_report_seconds(uint64_t ns)
{
    uint64_t ms = ns / SV_NS_PER_MS;
    return json_real((double)ms / 1000);
}

json_t *sv_report_run(sv_peer_id first, sv_peer_id last)
{
    return json_pack("{si ss si si}", "party", sv_peer_world(first), "role",
                     sv_role_name(sv_peer_role(first)), "first", sv_peer_rank(first), "last",
                     sv_peer_rank(last));
}

json_t *sv_report_blamed(const struct sv_error *error)
{
    sv_peer_id *blamed = sv_error_clone(error)->blamed;
    uint32_t count = error->blamed_count;
    qsort(blamed, count, sizeof(*blamed), sv_compare_ranks);
    json_t *runs = json_array();
    for (uint32_t i = 0; i < count && json_array_size(runs) < SV_REPORT_MAX_RUNS; i++) {
        sv_peer_id first = blamed[i];
        while (i + 1 < count && sv_peer_follows(blamed[i], blamed[i + 1]))
            i++;
        json_array_append_new(runs, sv_report_run(first, blamed[i]));
    }
    return runs;
}

bool sv_waits_admit(struct sv_waits *waits, uint64_t since_ns, uint64_t now_ns)
{
    return since_ns + STUCK_NS <= now_ns && waits->count++ < SV_REPORT_MAX_WAITS;
}

void sv_waits_list(struct sv_waits *waits, const struct sv_wait *wait, const struct sv_error *why,
                   uint64_t now_ns)
{
    if (waits->listed == NULL)
        waits->listed = json_array();
    json_array_append_new(
        waits->listed,
        json_pack("{ss so so so so so}", "kind", wait->kind, "name", sv_report_text(wait->name),
                  "round", wait->round > 0 ? json_integer((json_int_t)wait->round) : json_null(),
                  "age_s", sv_report_seconds(now_ns - wait->since_ns), "text",
                  sv_report_text(why->text), "waits_for", sv_report_blamed(why)));
}

void sv_waits_move(struct sv_waits *waits, json_t *member)
{
    json_int_t more = (json_int_t)(waits->count - json_array_size(waits->listed));
    json_object_set_new(member, "waits", waits->listed != NULL ? waits->listed : json_array());
    json_object_set_new(member, "more_waits", json_integer(more));
    *waits = (struct sv_waits){ 0 };
}
