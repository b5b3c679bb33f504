/* `shardvan status`: the survey that asks a job how it stands without joining it, and the pieces of
 * the reports, which the scheduler and the members make alike. They are JSON in
 * the form that docs/status.md gives. Every list has a cap, so a report fits one message. */
#ifndef SV_PS_CONTROL_STATUS_STATUS_H
#define SV_PS_CONTROL_STATUS_STATUS_H

#include <jansson.h>

#include "src/base/settings.h"
#include "src/base/util.h"

#define SV_REPORT_MAX_WAITS 8
#define SV_REPORT_MAX_RUNS 64

/* A member's waits that have lasted long enough to be of interest. Start from a zeroed one. */
struct sv_waits {
    json_t *listed;
    uint64_t count; /* including those that there was no room for */
};

struct sv_wait {
    const char *kind;
    const char *name; /* or NULL */
    uint64_t round;   /* or 0 */
    uint64_t since_ns;
};

/* Count a wait that began then, unless it has lasted under a second. Returns whether it is among
 * those to list. */
bool sv_waits_admit(struct sv_waits *waits, uint64_t since_ns, uint64_t now_ns);

/* List one. The text of why describes it, and why blames those that it waits for. */
void sv_waits_list(struct sv_waits *waits, const struct sv_wait *wait, const struct sv_error *why,
                   uint64_t now_ns);

/* Move them into a member's object. */
void sv_waits_move(struct sv_waits *waits, json_t *member);

/* Text for a person. If it is not UTF-8, its bytes above 127 are escaped. NULL gives null. */
json_t *sv_report_text(const char *text);

json_t *sv_report_seconds(uint64_t ns);

/* Peers of one world and role, from first to last; and all that an error blames. */
json_t *sv_report_run(sv_peer_id first, sv_peer_id last);
json_t *sv_report_blamed(const struct sv_error *error);

/* Gives "scheduler", "parties" and "members" as in docs/status.md; release it. The scheduler has
 * the settings' timeout to answer, and then the members have as long. */
int sv_survey(const struct sv_settings *settings, json_t **status_p);

#endif
