/* Running the clock of deadlines, sv_now_ns, so that it leaves out time in which the process was
 * stopped: by a signal, a debugger or a cgroup's freezer. */
#ifndef SV_BASE_CLOCK_H
#define SV_BASE_CLOCK_H

/* Stops are left out while at least one hold lasts, which takes one thread for the process. Holds
 * do not work in a forked child until it has made one of its own. Threads: any. */
int sv_clock_hold(void);
void sv_clock_release(void);

#endif
