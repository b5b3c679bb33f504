/* What the files of a member's client share. */
#ifndef SV_PS_CONTROL_CLIENT_INTERNAL_H
#define SV_PS_CONTROL_CLIENT_INTERNAL_H

#include "ps/control/client/client.h"
#include "ps/control/wire/wire.h"
#include "src/base/thread.h"

/* The reporter is the thread that makes status reports. A report needs the member's locks, and the
 * connection's own thread must never wait for those. */
enum sv_reporter_state {
    SV_REPORTER_UNSTARTED, /* until the first question */
    SV_REPORTER_RUNNING,
    SV_REPORTER_STOPPED,
};

struct sv_control {
    struct sv_connection *connection;
    struct sv_control_events events;
    void *context;
    json_t *roster_message; /* set by the connection's thread, before the reply to the join */
    struct sv_job_roster roster;
    pthread_mutex_t barrier_lock; /* threads take their barriers in turn */
    json_int_t barriers_passed;

    pthread_mutex_t reporter_lock; /* guards the rest */
    pthread_cond_t asked;
    enum sv_reporter_state reporter_state;
    pthread_t reporter;
    json_t *askers; /* the routes of those who await the next report */
};

/* events.c. The context is the control. Stopping waits for a report that is under way. */
sv_message_handler sv_control_take_message;
void sv_control_stop_reporter(struct sv_control *control);

#endif
