/* A node's log: whole lines on standard error. */
#ifndef SV_BASE_LOG_H
#define SV_BASE_LOG_H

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

#endif
