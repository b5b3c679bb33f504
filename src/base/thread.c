/* Threads and timed waits. */
#include "src/base/thread.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/util.h"

int sv_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int errnum = pthread_create(thread, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (errnum != 0)
        return sv_fail_errno(errnum, "cannot start the thread %s", name);
    pthread_setname_np(*thread, name);
    return SV_OK;
}

void sv_cond_init(pthread_cond_t *cond)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(cond, &attributes);
    pthread_condattr_destroy(&attributes);
}

bool sv_cond_wait_until(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns)
{
    struct timespec deadline = sv_timespec(sv_clock_to_monotonic_ns(deadline_ns));
    return pthread_cond_timedwait(cond, mutex, &deadline) != ETIMEDOUT || sv_now_ns() < deadline_ns;
}

int sv_core_count(const char *quota_file)
{
    cpu_set_t cores;
    int count = sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
    char line[64] = "", *rest;
    FILE *file = fopen(quota_file, "re");
    if (file != NULL) {
        (void)!fgets(line, sizeof(line), file);
        fclose(file);
    }
    /* The time that it may use in each period, or "max"; then the period. */
    uint64_t quota = strtoull(line, &rest, 10), period = strtoull(rest, NULL, 10);
    return period > 0 ? (int)sv_min(sv_max(quota / period, 1), (uint64_t)count) : count;
}
