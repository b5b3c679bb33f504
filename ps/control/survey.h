/* Asking a job how it stands, without joining it. */
#ifndef SV_PS_CONTROL_SURVEY_H
#define SV_PS_CONTROL_SURVEY_H

#include <jansson.h>

#include "src/base/settings.h"

/* Gives "scheduler", "worlds" and "members" as in docs/status.md; release it. The scheduler has
 * the settings' timeout to answer, and then the members have as long. */
int sv_survey(const struct sv_settings *settings, json_t **status_p);

#endif
