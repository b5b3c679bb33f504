/* A scheduler and members for the control plane's tests, as threads or as processes. */
#ifndef SV_TESTS_CONTROL_RIG_H
#define SV_TESTS_CONTROL_RIG_H

#include <pthread.h>
#include <stdatomic.h>
#include <sys/types.h>

#include "ps/control/client/client.h"
#include "ps/control/scheduler/scheduler.h"
#include "tests/support/suite.h"

#define RIG_SECRET "only this test knows"
#define RIG_LONG_MS 60000 /* a deadline that no test means to reach */

struct gone {
    sv_peer_id peer;
    bool in_order;
    char how[128];
};

/* A member, with a thread for one blocking call at a time. */
struct member {
    struct sv_settings settings;
    struct sv_control *control;
    json_t *peer_info;
    pthread_t thread;
    int (*call)(struct member *member);
    atomic_bool returned;
    int status;
    struct sv_error error;
    struct gone gone[16];
    atomic_int gone_count;
};

/* Options for a job on loopback at a port that is free now. Clears the environment. */
struct sv_node_opts rig_opts(int workers, int servers);
struct sv_scheduler *rig_scheduler(const struct sv_node_opts *opts);

/* Begin to join. Its peer info is {"asked": rank}. */
struct member *member_start(const struct sv_node_opts *opts, enum sv_role role, int rank);
void member_begin(struct member *member, int (*call)(struct member *member));
int member_barrier(struct member *member);

/* The status of the call that was begun; its error becomes this thread's. */
int member_finish(struct member *member);
void member_close(struct member *member);

/* Start and join every member, by rank, workers first. */
void members_join(const struct sv_node_opts *opts, struct member **members);
void members_close(struct member **members, int count);

/* Close them and the scheduler, and assert that the job has ended well. */
void rig_finish(struct sv_scheduler *scheduler, struct member **members, int count);

/* A worker that tries to join gets this error. */
void assert_refused(const struct sv_node_opts *opts, int rank, int status, const char *words);

/* Wait until the member has heard that peer is gone. */
const struct gone *member_await_gone(struct member *member, sv_peer_id peer);
void await_joined(struct sv_scheduler *scheduler, enum sv_role role, int count);
void await_attached(struct sv_scheduler *scheduler, int count);

/* A process that joins, or is the scheduler, and then idles. Fork before starting any thread. */
pid_t rig_fork(const struct sv_node_opts *opts, enum sv_role role, int rank);
void rig_kill(pid_t pid);

void sleep_ms(int ms);

/* The ranks that the last error blames, such as "1 3". */
const char *blamed(enum sv_role role);

#endif
