/* Simulated eventfds, timerfds and epoll sets. Their numbers lie above every real descriptor's. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "tests/sim/internal.h"

enum {
    FIRST_FD = 1 << 30,
    MAX_DESCRIPTORS = 1 << 20,
};

struct watch {
    int fd;
    struct epoll_event event;
    struct watch *next;
};

struct descriptor {
    struct sim_process *process;
    uint64_t count; /* of an eventfd's writes, or a timer's expiries */
    struct sim_timer timer;
    uint64_t period_ns;
    struct watch *watches; /* of an epoll set */
};

static struct descriptor *descriptors[MAX_DESCRIPTORS]; /* NULL once closed; none is reused */
static int opened;

static int open_descriptor(uint64_t count)
{
    if (opened == MAX_DESCRIPTORS)
        sim_fail("out of descriptors");
    descriptors[opened] = sim_alloc(sizeof(struct descriptor));
    *descriptors[opened] = (struct descriptor){ .process = sim_own_process(), .count = count };
    return FIRST_FD + opened++;
}

static struct descriptor *find(int fd)
{
    if (fd < FIRST_FD || fd - FIRST_FD >= opened || descriptors[fd - FIRST_FD] == NULL)
        sim_fail("descriptor %d is closed, or is not simulated", fd);
    return descriptors[fd - FIRST_FD];
}

/* Closing a descriptor takes it out of every epoll set. */
static bool reports(const struct watch *watch)
{
    return (watch->event.events & EPOLLIN) != 0 && descriptors[watch->fd - FIRST_FD] != NULL &&
           sim_descriptor_is_readable(watch->fd);
}

bool sim_descriptor_is_readable(int fd)
{
    const struct descriptor *descriptor = find(fd);
    for (const struct watch *watch = descriptor->watches; watch != NULL; watch = watch->next)
        if (reports(watch))
            return true;
    return descriptor->count > 0;
}

static void add(struct descriptor *descriptor, uint64_t count)
{
    descriptor->count += count;
    sim_stir(descriptor->process);
}

void sim_descriptor_set(int fd, bool readable)
{
    if (readable)
        add(find(fd), 1);
    else
        find(fd)->count = 0;
}

/* ---- Calls that also take real descriptors ---- */

int __real_close(int fd);
ssize_t __real_read(int fd, void *data, size_t bytes);
ssize_t __real_write(int fd, const void *data, size_t bytes);
int __real_fcntl64(int fd, int command, ...);

REPLACE(int, close, (int fd))
{
    if (fd < FIRST_FD) {
        sim_file_set_locked(fd, false);
        return __real_close(fd);
    }
    struct descriptor *descriptor = find(fd);
    struct watch *watch, *next;
    LL_FOREACH_SAFE(descriptor->watches, watch, next)
        free(watch);
    sim_timer_set(&descriptor->timer, SV_NEVER, NULL);
    free(descriptor);
    descriptors[fd - FIRST_FD] = NULL;
    return 0;
}

/* No simulated descriptor blocks. */
REPLACE(ssize_t, read, (int fd, void *data, size_t bytes))
{
    if (fd < FIRST_FD)
        return __real_read(fd, data, bytes);
    sim_step();
    struct descriptor *descriptor = find(fd);
    if (descriptor->count == 0) {
        errno = EAGAIN;
        return -1;
    }
    memcpy(data, &descriptor->count, sizeof(uint64_t));
    descriptor->count = 0;
    return sizeof(uint64_t);
}

REPLACE(ssize_t, write, (int fd, const void *data, size_t bytes))
{
    if (fd < FIRST_FD)
        return __real_write(fd, data, bytes);
    uint64_t count;
    memcpy(&count, data, sizeof(count));
    sim_step();
    add(find(fd), count);
    sim_step();
    return sizeof(count);
}

/* The scheduler copies a descriptor only to keep a number for later. */
REPLACE(int, fcntl64, (int fd, int command, ...))
{
    if (fd >= FIRST_FD)
        return command == F_DUPFD_CLOEXEC ? open_descriptor(0) : 0;
    if (command == F_OFD_SETLK)
        sim_file_set_locked(fd, true);
    va_list arguments;
    va_start(arguments, command);
    void *argument = va_arg(arguments, void *);
    va_end(arguments);
    return __real_fcntl64(fd, command, argument);
}

/* ---- eventfd and timerfd ---- */

SIMULATE(int, eventfd, (unsigned count, int flags), (count, flags))
{
    (void)flags;
    return open_descriptor(count);
}

REPLACE(int, eventfd_read, (int fd, eventfd_t *count_p))
{
    return __wrap_read(fd, count_p, sizeof(*count_p)) < 0 ? -1 : 0;
}

REPLACE(int, eventfd_write, (int fd, eventfd_t count))
{
    return __wrap_write(fd, &count, sizeof(count)) < 0 ? -1 : 0;
}

REPLACE(int, timerfd_create, (int clock, int flags))
{
    (void)clock, (void)flags;
    return open_descriptor(0);
}

static void expire(struct sim_timer *timer)
{
    struct descriptor *descriptor = SV_CONTAINER_OF(timer, struct descriptor, timer);
    if (descriptor->period_ns > 0 && !descriptor->process->ended)
        sim_timer_set(timer, sim_now_ns() + descriptor->period_ns, expire);
    add(descriptor, 1);
}

REPLACE(int, timerfd_settime,
        (int fd, int flags, const struct itimerspec *setting, struct itimerspec *before))
{
    (void)before;
    struct descriptor *descriptor = find(fd);
    uint64_t ns = sim_ns_of(&setting->it_value);
    uint64_t from_ns = flags & TFD_TIMER_ABSTIME ? 0 : sim_now_ns();
    descriptor->count = 0;
    descriptor->period_ns = sim_ns_of(&setting->it_interval);
    sim_timer_set(&descriptor->timer, ns > 0 ? from_ns + ns : SV_NEVER, expire);
    return 0;
}

/* ---- epoll and poll ---- */

REPLACE(int, epoll_create1, (int flags))
{
    (void)flags;
    return open_descriptor(0);
}

REPLACE(int, epoll_ctl, (int set_fd, int operation, int fd, struct epoll_event *event))
{
    struct descriptor *set = find(set_fd);
    struct watch *watch;
    find(fd);
    LL_SEARCH_SCALAR(set->watches, watch, fd, fd);
    if ((watch == NULL) != (operation == EPOLL_CTL_ADD)) {
        errno = watch == NULL ? ENOENT : EEXIST;
        return -1;
    }
    if (watch == NULL) {
        watch = sim_alloc(sizeof(*watch));
        watch->fd = fd;
        LL_APPEND(set->watches, watch);
    }
    watch->event = operation != EPOLL_CTL_DEL ? *event : (struct epoll_event){ 0 };
    if (watch->event.events & ~(uint32_t)EPOLLIN)
        sim_fail("epoll is simulated only for EPOLLIN, by level");
    if (operation == EPOLL_CTL_DEL) {
        LL_DELETE(set->watches, watch);
        free(watch);
    }
    sim_notify(set->process);
    return 0;
}

struct poll_list {
    struct pollfd *fds;
    nfds_t count;
};

static int mark_readable(const struct poll_list *list)
{
    int found = 0;
    for (struct pollfd *each = list->fds; each < list->fds + list->count; each++) {
        each->revents = each->fd >= 0 && sim_descriptor_is_readable(each->fd) ? POLLIN : 0;
        found += each->revents != 0;
    }
    return found;
}

static bool has_readable(void *list)
{
    return mark_readable(list) > 0;
}

static int poll_for(struct pollfd *fds, nfds_t count, uint64_t ns)
{
    struct poll_list list = { fds, count };
    uint64_t deadline_ns = ns < SV_NEVER - sim_now_ns() ? sim_now_ns() + ns : SV_NEVER;
    sim_step();
    while (!has_readable(&list) && sim_await("a descriptor", has_readable, &list, deadline_ns))
        continue;
    return mark_readable(&list);
}

SIMULATE(int, ppoll,
         (struct pollfd * fds, nfds_t count, const struct timespec *timeout, const sigset_t *mask),
         (fds, count, timeout, mask))
{
    (void)mask;
    return poll_for(fds, count, timeout != NULL ? sim_ns_of(timeout) : SV_NEVER);
}

SIMULATE(int, poll, (struct pollfd * fds, nfds_t count, int ms), (fds, count, ms))
{
    return poll_for(fds, count, ms >= 0 ? (uint64_t)ms * SV_NS_PER_MS : SV_NEVER);
}

REPLACE(int, epoll_wait, (int set_fd, struct epoll_event *events, int capacity, int ms))
{
    int found = 0;
    simulated_poll(&(struct pollfd){ .fd = set_fd }, 1, ms);
    for (const struct watch *watch = find(set_fd)->watches; watch != NULL; watch = watch->next)
        if (found < capacity && reports(watch))
            events[found++] = watch->event;
    return found;
}
