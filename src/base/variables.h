/* The names of the SHARDVAN_ variables. */
#ifndef SV_BASE_VARIABLES_H
#define SV_BASE_VARIABLES_H

#include "src/base/log.h"

/* Warn of each SHARDVAN_ variable that nothing reads, with the nearest name. Of all calls in a
 * process, only the first whose log shows warnings does so. */
void sv_variables_check(const struct sv_log *log);

#endif
