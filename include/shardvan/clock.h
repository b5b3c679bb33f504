/* The clock of all the library's deadlines, for programs and bindings that keep their own.
 *
 * It leaves out time in which the process was stopped, by a signal, a debugger or a cgroup's
 * freezer, but for the first 0.15 s of each stop. So a suspended job does not time out on waking.
 */
#ifndef SHARDVAN_CLOCK_H
#define SHARDVAN_CLOCK_H

#include <shardvan/types.h>

SV_BEGIN_DECLS

/* Nanoseconds from a start that means nothing to other processes. */
uint64_t sv_clock_ns(void);

/* The clock leaves stops out only between a hold and its release, during which one thread watches
 * for them. An open node, server or scheduler holds the clock. A forked child must hold it anew. */
int sv_clock_hold(void);
void sv_clock_release(void);

SV_END_DECLS

#endif
