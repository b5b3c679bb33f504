/* A member's connection to the scheduler: requests and replies, heartbeats and events. */
#ifndef SV_PS_CONTROL_LINE_H
#define SV_PS_CONTROL_LINE_H

#include "ps/control/control.h"

struct sv_line;

/* Start connecting. Requests wait until that has succeeded. */
int sv_line_open(const struct sv_settings *settings, const struct sv_control_events *events,
                 void *context, struct sv_line **line_p);

/* Send a request and wait for its reply, until the settings' timeout.
 * Ownership: takes request, which is NULL if it could not be made; reply_p may be NULL.
 * Threads:   any. */
int sv_line_call(struct sv_line *line, json_t *request, json_t **reply_p);
int sv_line_call_within(struct sv_line *line, json_t *request, uint64_t timeout_ms,
                        json_t **reply_p);

/* Send a message that has no reply, if memory allows. Takes it. Threads: any. */
void sv_line_tell(struct sv_line *line, json_t *message);

/* The "roster" message, once a join has succeeded. It belongs to the line. */
json_t *sv_line_roster(const struct sv_line *line);

/* Leave the job and free. Leaves the last error as it is. */
void sv_line_close(struct sv_line *line);

#endif
