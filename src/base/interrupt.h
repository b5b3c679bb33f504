/* Waits that the program can cut short: see sv_set_interrupt. */
#ifndef SV_BASE_INTERRUPT_H
#define SV_BASE_INTERRUPT_H

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

/* No deadline, for a wait that can be interrupted. A wait until SV_NEVER cannot be. */
#define SV_UNTIL_INTERRUPTED (UINT64_MAX - 1)

struct sv_interrupt {
    int (*check)(void *context);
    void *context;
};

/* What this thread last gave to sv_set_interrupt. */
struct sv_interrupt sv_interrupt_get(void);

/* When a wait that begins now should pause: deadline_ns, or earlier if this thread has a check. */
uint64_t sv_interrupt_pause_ns(uint64_t deadline_ns);

/* Run this thread's check, with no lock held. The last error stays as it is. */
bool sv_interrupted(void);

/* As sv_cond_wait_until, and also false once interrupted. */
bool sv_cond_wait_interruptibly(pthread_cond_t *cond, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* Wait in that way, with no deadline, for a flag that the mutex guards. what names the flag. */
int sv_flag_await(const bool *flag, pthread_cond_t *cond, pthread_mutex_t *mutex, const char *what);

#endif
