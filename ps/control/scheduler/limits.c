/* The limits of a real job. */
#include "ps/control/scheduler/scheduler.h"

#include "src/base/util.h"

const struct sv_job_limits sv_job_limits = { .claims = SV_MAX_CLAIMS, .table_bytes = SV_GIB };
