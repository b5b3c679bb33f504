/* The times by which each end of the control plane tells whether the other is alive. */
#ifndef SV_PS_CONTROL_HEARTBEAT_H
#define SV_PS_CONTROL_HEARTBEAT_H

#include <stdint.h>

/* A clock for measuring a peer's silence. It leaves out time in which its own thread did not run,
 * because then the silence proves nothing. */
struct sv_awake_clock {
    uint64_t now_ns, read_ns;
};

/* For a thread that meant to come back within beat_ns. */
void sv_awake_clock_advance(struct sv_awake_clock *clock, uint64_t beat_ns);

/* The time between heartbeats. */
uint64_t sv_beat_ns(uint64_t heartbeat_ms);

#endif
