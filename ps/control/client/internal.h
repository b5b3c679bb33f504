/* The thread on which a member makes its status reports. A report needs the member's locks, and the
 * connection's own thread must never wait for those. It starts with the first question. */
#ifndef SV_PS_CONTROL_CLIENT_INTERNAL_H
#define SV_PS_CONTROL_CLIENT_INTERNAL_H

#include "ps/control/client/client.h"

struct sv_reporter;

/* Have the question answered. Those that come during one report share the next.
 * Ownership: *reporter_p starts as NULL; question is borrowed; events outlives the reporter.
 * Threads:   the connection's. */
void sv_reporter_ask(struct sv_reporter **reporter_p, struct sv_connection *connection,
                     const struct sv_control_events *events, void *context, const json_t *question);

/* Waits for a report that is under way. Ignores NULL. */
void sv_reporter_close(struct sv_reporter *reporter);

#endif
