/* Threads and timed waits. */
#include "src/base/thread.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "src/base/cgroup.h"
#include "src/base/error.h"
#include "src/base/fork.h"
#include "src/base/util.h"

#define PLENTY_OF_THREADS 1024
#define PATIENCE_MS 1000
#define FIRST_PAUSE_US 100
#define LONGEST_PAUSE_US 10000

/* The turn to start threads. Limits on threads are shared with the user's other processes, so
 * near a limit those take turns too, by binding one abstract Unix socket. Far from it they do not,
 * since that would slow the start of hundreds. */
static struct {
    pthread_mutex_t lock;
    int socket;
    bool alone; /* a wait for the turn has timed out, as when its holder is stopped */
} turn = { .lock = PTHREAD_MUTEX_INITIALIZER };

static void take_turn(void)
{
    pthread_mutex_lock(&turn.lock);
    struct sockaddr_un name = { .sun_family = AF_UNIX };
    snprintf(name.sun_path + 1, sizeof(name.sun_path) - 1, "shardvan-threads-%u", getuid());
    bool contended = !turn.alone && sv_thread_room("") < PLENTY_OF_THREADS;
    turn.socket = contended ? sv_private_socket(AF_UNIX, SOCK_STREAM) : -1;
    uint64_t deadline_ns = sv_deadline_ns(PATIENCE_MS);
    for (uint64_t pause_us = FIRST_PAUSE_US;
         turn.socket >= 0 && !turn.alone &&
         bind(turn.socket, (struct sockaddr *)&name, sizeof(name)) != 0 && errno == EADDRINUSE;
         pause_us = sv_min(2 * pause_us, LONGEST_PAUSE_US)) {
        usleep((useconds_t)pause_us);
        turn.alone = sv_now_ns() >= deadline_ns;
    }
}

static void end_turn(void)
{
    if (turn.socket >= 0)
        close(turn.socket);
    pthread_mutex_unlock(&turn.lock);
}

static void reset_in_child(void)
{
    pthread_mutex_init(&turn.lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

int sv_fail_thread_limit(int errnum, const char *what)
{
    int status = sv_fail_errno(errnum, "cannot start %s", what);
    if (errnum == EAGAIN)
        return sv_fail_adding(
            "; raise the limit on threads and processes: ulimit -u, or the container's "
            "pids.max. Their stacks also count against ulimit -v");
    return status;
}

/* Returns an errno. */
static int create(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int errnum = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return errnum;
}

int sv_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    take_turn();
    int errnum = create(thread, run, argument);
    end_turn();
    if (errnum == 0) {
        pthread_setname_np(*thread, name);
        return SV_OK;
    }
    char what[64];
    snprintf(what, sizeof(what), "the thread %s", name);
    return sv_fail_thread_limit(errnum, what);
}

struct trial {
    int count, errnum;
    pid_t id;
};

static int try_threads(int count);

static void *run_trial(void *argument)
{
    struct trial *trial = argument;
    trial->id = gettid();
    trial->errnum = try_threads(trial->count - 1);
    return NULL;
}

/* Each thread starts the next and waits for it, so all exist at once. Returns an errno. */
static int try_threads(int count)
{
    struct trial trial = { .count = count };
    pthread_t thread;
    if (count == 0)
        return 0;
    int errnum = create(&thread, run_trial, &trial);
    if (errnum != 0)
        return errnum;
    pthread_join(thread, NULL);
    /* The kernel counts a thread for a moment after it has been joined. */
    uint64_t deadline_ns = sv_deadline_ns(PATIENCE_MS);
    while (tgkill(getpid(), trial.id, 0) == 0 && sv_now_ns() < deadline_ns)
        sched_yield();
    return trial.errnum;
}

int sv_threads_reserve(int count, const char *what)
{
    take_turn();
    int errnum = try_threads(count);
    if (errnum == 0)
        return SV_OK;
    end_turn();
    return sv_fail_thread_limit(errnum, what);
}

void sv_threads_unreserve(void)
{
    end_turn();
}

bool sv_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns)
{
    struct timespec deadline = sv_timespec(sv_clock_to_monotonic_ns(deadline_ns));
    return pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &deadline) != ETIMEDOUT ||
           sv_now_ns() < deadline_ns;
}
