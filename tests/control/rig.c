/* Members and schedulers for tests. */
#include "tests/control/rig.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define AWAIT(condition)                                                                           \
    for (uint64_t by_ns = sv_deadline_ns(RIG_LONG_MS / 2); !(condition); sleep_ms(2))              \
    ck_assert_msg(sv_now_ns() < by_ns, "waited in vain for %s", #condition)

void sleep_ms(int ms)
{
    usleep((useconds_t)ms * 1000);
}

struct sv_node_opts rig_opts(int workers, int servers)
{
    /* The socket stays bound, so that nothing else is given the port; the scheduler may share it.
     */
    static char text[32];
    struct sockaddr_in address = { .sin_family = AF_INET,
                                   .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
    socklen_t length = sizeof(address);
    int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    ck_assert_int_ge(fd, 0);
    ck_assert_int_eq(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)), 0);
    ck_assert_int_eq(bind(fd, (struct sockaddr *)&address, length), 0);
    ck_assert_int_eq(getsockname(fd, (struct sockaddr *)&address, &length), 0);
    snprintf(text, sizeof(text), "127.0.0.1:%d", ntohs(address.sin_port));

    clearenv();
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = text;
    opts.secret = RIG_SECRET;
    opts.workers = workers;
    opts.servers = servers;
    opts.log = "error";
    opts.timeout_ms = opts.heartbeat_ms = RIG_LONG_MS;
    return opts;
}

struct sv_scheduler *rig_scheduler(const struct sv_node_opts *opts)
{
    struct sv_scheduler *scheduler;
    assert_ok(sv_scheduler_open(opts, &scheduler));
    return scheduler;
}

static void note_gone(void *context, const struct sv_member_event *event)
{
    struct member *member = context;
    if (event->kind != SV_EVENT_GONE || member->gone_count == SV_COUNT_OF(member->gone))
        return;
    struct gone *gone = &member->gone[member->gone_count];
    *gone = (struct gone){ .peer = event->peer, .in_order = event->in_order };
    snprintf(gone->how, sizeof(gone->how), "%s", event->how);
    member->gone_count++;
}

static int join(struct member *member)
{
    static const struct sv_control_events events = { .event = note_gone };
    return sv_control_open(&member->settings, member->peer_info, &events, member, &member->control);
}

int member_barrier(struct member *member)
{
    return sv_control_barrier(member->control, SV_ARRIVAL_PLAIN, 0, &(uint64_t){ 0 });
}

static void *run_call(void *argument)
{
    struct member *member = argument;
    member->status = member->call(member);
    sv_error_copy(&member->error, sv_error_caught());
    member->returned = true;
    return NULL;
}

void member_begin(struct member *member, int (*call)(struct member *member))
{
    member->call = call;
    member->returned = false;
    ck_assert_int_eq(pthread_create(&member->thread, NULL, run_call, member), 0);
}

int member_finish(struct member *member)
{
    pthread_join(member->thread, NULL);
    sv_fail_with(&member->error);
    return member->status;
}

struct member *member_start(const struct sv_node_opts *opts, enum sv_role role, int rank)
{
    struct member *member = calloc(1, sizeof(*member));
    ck_assert_ptr_nonnull(member);
    struct sv_node_opts own = *opts;
    own.rank = rank;
    assert_ok(sv_settings_read(&own, role, &member->settings));
    member->peer_info = json_pack("{si}", "asked", rank);
    member_begin(member, join);
    return member;
}

void member_close(struct member *member)
{
    sv_control_close(member->control);
    json_decref(member->peer_info);
    free(member);
}

void members_join(const struct sv_node_opts *opts, struct member **members)
{
    int workers = opts->workers, count = workers + opts->servers;
    for (int i = 0; i < count; i++)
        members[i] = i < workers ? member_start(opts, SV_ROLE_WORKER, i)
                                 : member_start(opts, SV_ROLE_SERVER, i - workers);
    for (int i = 0; i < count; i++)
        assert_ok(member_finish(members[i]));
}

void members_close(struct member **members, int count)
{
    for (int i = 0; i < count; i++)
        member_close(members[i]);
}

void rig_finish(struct sv_scheduler *scheduler, struct member **members, int count)
{
    members_close(members, count);
    assert_ok(sv_scheduler_wait(scheduler));
    sv_scheduler_close(scheduler);
}

void assert_refused(const struct sv_node_opts *opts, int rank, int status, const char *words)
{
    struct member *member = member_start(opts, SV_ROLE_WORKER, rank);
    assert_fails(member_finish(member), status, words);
    member_close(member);
}

static const struct gone *find_gone(struct member *member, sv_peer_id peer)
{
    for (int i = 0; i < member->gone_count; i++)
        if (member->gone[i].peer == peer)
            return &member->gone[i];
    return NULL;
}

const struct gone *member_await_gone(struct member *member, sv_peer_id peer)
{
    AWAIT(find_gone(member, peer) != NULL);
    return find_gone(member, peer);
}

void await_joined(struct sv_scheduler *scheduler, enum sv_role role, int count)
{
    AWAIT(sv_scheduler_progress(scheduler).joined[role] == count);
}

void await_attached(struct sv_scheduler *scheduler, int count)
{
    AWAIT(sv_scheduler_progress(scheduler).attached == count);
}

pid_t rig_fork(const struct sv_node_opts *opts, enum sv_role role, int rank)
{
    pid_t pid = fork();
    ck_assert_int_ge(pid, 0);
    if (pid > 0)
        return pid;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (role == SV_ROLE_SCHEDULER)
        rig_scheduler(opts);
    else
        member_start(opts, role, rank);
    for (;;)
        pause();
}

void rig_kill(pid_t pid)
{
    ck_assert_int_eq(kill(pid, SIGKILL), 0);
    ck_assert_int_eq(waitpid(pid, NULL, 0), pid);
}

const char *blamed(enum sv_role role)
{
    static char text[256];
    int ranks[32], used = 0;
    size_t count = sv_min(sv_last_error_ranks(role, ranks, SV_COUNT_OF(ranks)), SV_COUNT_OF(ranks));
    text[0] = '\0';
    for (size_t i = 0; i < count; i++)
        used += snprintf(text + used, sizeof(text) - (size_t)used, i > 0 ? " %d" : "%d", ranks[i]);
    return text;
}
