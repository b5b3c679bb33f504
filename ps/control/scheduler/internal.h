/* The scheduler's picture of a job, shared by the files that answer its members.
 *
 * The scheduler's thread owns all of it. A handler either returns an error, which becomes the
 * reply, or returns SV_OK having replied or noted the request to reply later. */
#ifndef SV_PS_CONTROL_SCHEDULER_INTERNAL_H
#define SV_PS_CONTROL_SCHEDULER_INTERNAL_H

#include <limits.h>
#include <uthash.h>

#include "ps/control/client/client.h"
#include "ps/control/scheduler/scheduler.h"
#include "ps/control/status/status.h"
#include "ps/control/wire/wire.h"
#include "src/base/buffer.h"
#include "src/base/index.h"

/* ZeroMQ's name for a connection, padded with zeros. */
struct sv_route {
    uint8_t length, bytes[15];
};

struct sv_job_member {
    struct sv_route route;
    struct sv_world *world;
    struct sv_job_member *prev, *next; /* among its world's members */
    enum sv_role role;
    int rank;       /* SV_UNSET until its world forms, if it asked for none */
    char where[96]; /* "pid 12 on node3" */
    char host[HOST_NAME_MAX + 1];
    int pid;
    char how[48]; /* it went; "" while it is present */
    bool in_order;
    bool has_failed; /* its program says so, and a restart is as likely as after a death */
    bool hung_up;    /* its connection has closed; its last messages may still be unread */
    json_t *card;
    uint64_t heartbeat_ms, heard_ns;
    json_int_t join_id, barrier_id;  /* requests that wait, or 0 */
    struct sv_table_waiter *waiters; /* likewise */
    int fd;                          /* its key in by_fd, or -1 */
    json_int_t barrier;              /* the last that it reached */
    uint64_t barrier_ns;             /* when it did */
    enum sv_arrival arrival;         /* there */
    sv_peer_id cause;                /* of its recovery, if it is patient */
    UT_hash_handle by_route, by_fd;
};

struct sv_rank_slot {
    struct sv_job_member *member; /* once the world has formed, it stays until it is replaced */
    bool vacated;                 /* one was here, and went before the world formed */
};

/* Members that form together, and have ranks and a barrier of their own: the job's own, or a group
 * of workers that attaches. Such a group is freed with its last member. */
struct sv_world {
    int number;                  /* SV_WORLD_FORMING until a group has formed */
    char name[SV_SETTING_BYTES]; /* "" for the job's own */
    int size[2];                 /* by role, like slots */
    struct sv_rank_slot *slots[2];
    struct sv_job_member *members; /* those present, in order of arrival */
    int joined[2];                 /* how many they are */
    bool formed;
    json_int_t barriers_passed;
    json_int_t epoch; /* from the last of those on */
    int at_barrier;
    bool has_patient;  /* or has had, at this barrier */
    UT_hash_handle hh; /* in the job's forming */
};
#define SV_WORLD_FORMING (SV_MAX_WORLDS - 1)

struct sv_lobby {
    struct sv_guest *guests; /* by descriptor, oldest first */
    uint64_t entered;
    int grip, blank_fd; /* a descriptor that is kept in reserve, and what it is when not in use */
};

struct sv_job {
    struct sv_settings settings;
    char where[96]; /* as a member's */
    struct sv_socket socket;
    struct sv_lobby lobby;
    struct sv_awake_clock clock;
    uint64_t beat_ns;

    struct sv_world own;
    struct sv_world *forming; /* groups that have yet to form, by name */
    int groups, last_world;   /* how many there are, formed or not; the last number given */
    struct sv_job_member *by_route, *by_fd; /* those present, of every world */
    json_int_t epoch, last_incarnation; /* the last that has begun, and that began with a return */
    json_int_t last_server_incarnation;
    sv_peer_id last_back[2]; /* whose those lives are */
    uint64_t asked_wait_ms;  /* the longest join timeout that one of its own has set, or 0 */
    uint64_t waited_ms;      /* since the first join, when form_by_ns comes */
    bool lost_early;         /* one of its own has gone before it formed, and it must end */
    uint64_t form_by_ns;     /* SV_NEVER until the first of its own joins */
    bool hang_ups;           /* some member has hung_up */
    bool refused;            /* a connection had the wrong secret */
    bool over;
    struct sv_error outcome; /* once over */

    struct sv_table_entry *entries;
    uint64_t table_bytes;

    struct sv_claim_name *names;
    struct sv_index claims;                 /* by id */
    struct sv_job_claim *tensors, *watched; /* see placement.h */
    uint64_t last_claim;
    json_int_t last_order;
    uint64_t *server_bytes;
};

struct sv_job_request {
    struct sv_route route;
    int fd;
    struct sv_job_member *member; /* NULL before it has joined */
    json_int_t id;
    json_t *body;
};

/* send.c. Each takes its message or results; results may be NULL. */
void sv_job_send(struct sv_job *job, const struct sv_route *route, json_t *message);
void sv_job_tell_world(struct sv_job *job, const struct sv_world *world, json_t *message);
void sv_job_tell_all(struct sv_job *job, json_t *message); /* whose worlds have formed */
void sv_job_tell_gone(struct sv_job *job, const struct sv_job_member *gone); /* those it concerns */
void sv_job_reply(struct sv_job *job, const struct sv_route *route, json_int_t id, json_t *results);
void sv_job_reply_error(struct sv_job *job, const struct sv_route *route, json_int_t id);

/* receive.c */
void sv_job_read_events(struct sv_job *job);
bool sv_job_serve_one(struct sv_job *job); /* returns false if there is no message */

/* lobby.c. blank_fd is any descriptor that outlives it. A zeroed lobby can be closed. */
int sv_lobby_open(struct sv_lobby *lobby, int blank_fd);
void sv_lobby_enter(struct sv_lobby *lobby, int fd);
void sv_lobby_leave(struct sv_lobby *lobby, int fd);
void sv_lobby_thin(struct sv_job *job); /* drop those for which there is no place */
void sv_lobby_close(struct sv_lobby *lobby);

/* world.c */
int sv_world_init(struct sv_world *world, int workers, int servers);
void sv_world_clear(struct sv_world *world); /* frees those in its slots too */
int sv_world_add(struct sv_job *job, const char *name, int workers, struct sv_world **world_p);
void sv_world_drop_if_empty(struct sv_job *job, struct sv_world *world);
void sv_world_form_if_ready(struct sv_job *job, struct sv_world *world);
void sv_world_take_back(struct sv_job *job, struct sv_job_member *member); /* in a formed job */
json_t *sv_world_gone_message(const struct sv_job_member *gone);

/* join.c */
int sv_join(struct sv_job *job, const struct sv_job_request *request);
int sv_join_check_version(const struct sv_job *job, const json_t *request);

/* members.c */
#define SV_DIED "died, or exited without leaving the job"
struct sv_job_member *sv_members_find(struct sv_job *job, const struct sv_route *route);
int sv_members_add(struct sv_job *job, const struct sv_job_request *request,
                   struct sv_job_member *member);
void sv_members_note_closed(struct sv_job *job, int fd);
void sv_members_remove(struct sv_job *job, struct sv_job_member *member, bool in_order,
                       const char *how);
void sv_members_sweep(struct sv_job *job);         /* remove the silent, and those that hung up */
void sv_members_sweep_waiting(struct sv_job *job); /* only those that hung up before forming */
void sv_members_turn_away(struct sv_job *job, struct sv_world *world); /* with the last error */
/* At form_by_ns: end a job that has not formed, unless a member has asked for a longer wait. */
void sv_members_give_up(struct sv_job *job);
void sv_members_free(struct sv_job *job);
void sv_job_member_free(struct sv_job_member *member);

/* missing.c. Each sets or adds to the last error, and blames those that it names. */
typedef bool sv_rank_test(const struct sv_rank_slot *slot);
int sv_missing_append(const struct sv_world *world, sv_rank_test *test); /* returns how many */
int sv_missing_append_gone(const struct sv_world *world, sv_rank_test *test);
void sv_missing_from_join(const struct sv_job *job, const struct sv_world *world,
                          uint64_t after_ms);
int sv_missing_job(const struct sv_job *job); /* it is over; returns the status */

/* barrier.c. expire returns whether that request was waiting, and then sets the last error. */
int sv_barrier_enter(struct sv_job *job, const struct sv_job_request *request);
bool sv_barrier_expire(const struct sv_job *job, const struct sv_job_request *request,
                       uint64_t after_ms);
void sv_barrier_append_missing(const struct sv_job *job,
                               const struct sv_world *world); /* to the last error */
void sv_barrier_break(struct sv_job *job, struct sv_job_member *gone);
void sv_barrier_review(struct sv_job *job,
                       struct sv_world *world); /* after an arrival or a return */

/* table.c. A request waits under a key until a wake has results for its member. If it
 * expires first, lack says what did not happen, and must outlive it. */
typedef json_t *sv_table_answer(void *context, const struct sv_job_member *member); /* or NULL */
int sv_table_delete(struct sv_job *job, const struct sv_job_request *request);
int sv_table_put(struct sv_job *job, const struct sv_job_request *request);
int sv_table_get(struct sv_job *job, const struct sv_job_request *request);
int sv_table_wait(struct sv_job *job, const struct sv_job_request *request, const char *key,
                  const char *lack);
void sv_table_wake(struct sv_job *job, const char *key, sv_table_answer *answer, void *context);
bool sv_table_expire(struct sv_job *job, const struct sv_job_request *request, uint64_t after_ms);
void sv_table_forget(struct sv_job *job, struct sv_job_member *member); /* its waiting requests */
void sv_table_report(const struct sv_job_member *member, struct sv_waits *waits, uint64_t now_ns);
void sv_table_free(struct sv_job *job);

/* relay.c */
int sv_relay_status(struct sv_job *job, const struct sv_job_request *request);
int sv_relay_report(struct sv_job *job, const struct sv_job_request *request);

/* placement.c */
int sv_claims_claim(struct sv_job *job, const struct sv_job_request *request);
int sv_claims_find(struct sv_job *job, const struct sv_job_request *request);
int sv_claims_list(struct sv_job *job, const struct sv_job_request *request);
bool sv_claims_stores(const struct sv_job *job); /* whether servers keep any of its tensors */
void sv_claims_free(struct sv_job *job);

/* deletion.c. A worker that is gone counts as having deleted what any other has. */
int sv_deletion_take(struct sv_job *job, const struct sv_job_request *request);
void sv_deletions_review(struct sv_job *job);           /* after a member has gone */
void sv_deletions_excuse(struct sv_job *job, int rank); /* that worker has been restarted */
void sv_deletions_finish(struct sv_job *job); /* in a new epoch, one worker's counts for all */

static inline bool sv_rank_is_gone(const struct sv_rank_slot *slot)
{
    return slot->member != NULL && slot->member->how[0] != '\0';
}

static inline bool sv_world_is_full(const struct sv_world *world)
{
    return world->joined[SV_ROLE_WORKER] == world->size[SV_ROLE_WORKER] &&
           world->joined[SV_ROLE_SERVER] == world->size[SV_ROLE_SERVER];
}

static inline sv_peer_id sv_world_peer(const struct sv_world *world, enum sv_role role, int rank)
{
    return role == SV_ROLE_WORKER ? sv_world_worker(world->number, rank) : sv_peer(role, rank);
}

static inline sv_peer_id sv_job_peer(const struct sv_job_member *member)
{
    return sv_world_peer(member->world, member->role, member->rank);
}

/* "worker", "attached worker" or "server". */
static inline const char *sv_world_kind(const struct sv_world *world, enum sv_role role)
{
    return sv_peer_kind(sv_world_peer(world, role, 0));
}

#endif
