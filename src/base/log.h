/* A node's log, which is whole lines on standard error, and assertions. */
#ifndef SV_BASE_LOG_H
#define SV_BASE_LOG_H

#include <assert.h>

#include "src/base/error.h"

enum sv_log_level {
    SV_LOG_OFF = -1, /* as a setting only */
    SV_LOG_ERROR,
    SV_LOG_WARN,
    SV_LOG_INFO,
    SV_LOG_DEBUG,
};

struct sv_log {
    enum sv_log_level level;
    char tag[32]; /* who speaks, such as "worker 3" */
};

/* Leaves the last error and errno as they are. */
void sv_log(const struct sv_log *log, enum sv_log_level level, const char *format, ...)
    SV_PRINTF(3);

/* A line for a change of state. Its arguments are evaluated only at the level SV_LOG_DEBUG. */
#define sv_debug(log, ...)                                                                         \
    ((log)->level < SV_LOG_DEBUG ? (void)0 : sv_log(log, SV_LOG_DEBUG, __VA_ARGS__))

/* An invariant. Builds with -Dassertions=true abort if it is false; others do not evaluate it. */
#ifdef SV_ASSERTIONS
#define sv_assert(condition) assert(condition)
#else
#define sv_assert(condition) ((void)sizeof(!(condition)))
#endif

#endif
