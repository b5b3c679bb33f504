/* The pace of heartbeats, and the clock of silences. */
#include "ps/control/wire/wire.h"

#include "src/base/util.h"

enum {
    BEATS = 8 /* in the silence that counts as death */
};

void sv_awake_clock_advance(struct sv_awake_clock *clock, uint64_t beat_ns)
{
    uint64_t now = sv_now_ns();
    clock->now_ns += sv_min(now - clock->read_ns, 2 * beat_ns);
    clock->read_ns = now;
}

uint64_t sv_beat_ns(uint64_t heartbeat_ms)
{
    const uint64_t hour_ms = 3600000;
    return sv_min(heartbeat_ms, hour_ms) * SV_NS_PER_MS / BEATS;
}
