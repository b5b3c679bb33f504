/* Arithmetic and time helpers that every folder uses. */
#ifndef SV_BASE_UTIL_H
#define SV_BASE_UTIL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define SV_KIB UINT64_C(1024)
#define SV_MIB (1024 * SV_KIB)
#define SV_GIB (1024 * SV_MIB)
#define SV_NS_PER_US UINT64_C(1000)
#define SV_NS_PER_MS UINT64_C(1000000)
#define SV_NS_PER_S UINT64_C(1000000000)
#define SV_NEVER UINT64_MAX

#define SV_COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))
#define SV_CONTAINER_OF(pointer, type, member)                                                     \
    ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

static inline uint64_t sv_min(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t sv_max(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

static inline uint64_t sv_div_up(uint64_t value, uint64_t unit)
{
    return value / unit + (value % unit != 0);
}

static inline uint64_t sv_round_up(uint64_t value, uint64_t unit)
{
    return sv_div_up(value, unit) * unit;
}

static inline bool sv_range_fits(uint64_t offset, uint64_t bytes, uint64_t room_bytes)
{
    return offset <= room_bytes && bytes <= room_bytes - offset;
}

static inline bool sv_ranges_overlap(const void *a, uint64_t a_bytes, const void *b,
                                     uint64_t b_bytes)
{
    return sv_max((uintptr_t)a, (uintptr_t)b) <
           sv_min((uintptr_t)a + a_bytes, (uintptr_t)b + b_bytes);
}

static inline struct timespec sv_timespec(uint64_t ns)
{
    struct timespec time = { (time_t)(ns / SV_NS_PER_S), (long)(ns % SV_NS_PER_S) };
    return time;
}

/* CLOCK_MONOTONIC, which all processes of a host share. For measurements, not for deadlines. */
static inline uint64_t sv_monotonic_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * SV_NS_PER_S + (uint64_t)now.tv_nsec;
}

/* How the clock of deadlines follows from the monotonic one. Only clock.c writes it. */
extern struct sv_clock {
    uint64_t stopped_ns; /* the time that has been left out so far */
    uint64_t limit_ns;   /* the clock halts here until clock.c has seen the process run */
} sv_clock;

/* What sv_now_ns said at a reading of sv_monotonic_ns that was just made. A stop in between gives
 * an earlier time, so do not compute a deadline from it. */
static inline uint64_t sv_clock_from_monotonic_ns(uint64_t monotonic_ns)
{
    uint64_t limit_ns = __atomic_load_n(&sv_clock.limit_ns, __ATOMIC_ACQUIRE);
    uint64_t stopped_ns = __atomic_load_n(&sv_clock.stopped_ns, __ATOMIC_RELAXED);
    return sv_min(sv_max(monotonic_ns, stopped_ns) - stopped_ns, limit_ns);
}

/* The monotonic time for a kernel timer that stands for when_ns of sv_now_ns. After a stop such a
 * timer rings early, and has to be set again. */
static inline uint64_t sv_clock_to_monotonic_ns(uint64_t when_ns)
{
    uint64_t stopped_ns = __atomic_load_n(&sv_clock.stopped_ns, __ATOMIC_RELAXED);
    return when_ns < SV_NEVER - stopped_ns ? when_ns + stopped_ns : SV_NEVER;
}

/* The clock of every deadline, lease and heartbeat. It leaves out time in which this process was
 * stopped (see clock.h), so its readings mean nothing to another process. */
static inline uint64_t sv_now_ns(void)
{
    /* In this order, a stop between the readings gives the old limit. */
    uint64_t limit_ns = __atomic_load_n(&sv_clock.limit_ns, __ATOMIC_ACQUIRE);
    uint64_t stopped_ns = __atomic_load_n(&sv_clock.stopped_ns, __ATOMIC_RELAXED);
    return sv_min(sv_monotonic_ns() - stopped_ns, limit_ns);
}

/* The time timeout_ms from now, or SV_NEVER if that overflows. */
static inline uint64_t sv_deadline_ns(uint64_t timeout_ms)
{
    uint64_t now = sv_now_ns();
    return timeout_ms < (SV_NEVER - now) / SV_NS_PER_MS ? now + timeout_ms * SV_NS_PER_MS
                                                        : SV_NEVER;
}

#endif
