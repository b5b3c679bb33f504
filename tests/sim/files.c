/* Files are real. Only the wait for the disk is simulated, and the end of a dead process's locks.
 */
#include <sys/file.h>
#include <unistd.h>

#include "tests/sim/internal.h"

#define SYNC_NS (200 * SV_NS_PER_US)

enum {
    MAX_LOCKS = 256
};

static struct lock {
    struct sim_process *holder; /* NULL if the entry is free */
    int fd;
} locks[MAX_LOCKS];

void sim_file_set_locked(int fd, bool is_locked)
{
    struct lock *unused = NULL;
    for (struct lock *each = locks; each < locks + MAX_LOCKS; each++) {
        if (each->fd == fd)
            each->holder = NULL;
        if (each->holder == NULL)
            unused = each;
    }
    if (unused == NULL)
        sim_fail("too many files are locked");
    if (is_locked)
        *unused = (struct lock){ sim_own_process(), fd };
}

void sim_files_end(struct sim_process *process)
{
    for (struct lock *each = locks; each < locks + MAX_LOCKS; each++)
        if (each->holder == process)
            close(each->fd);
}

SIMULATE(int, flock, (int fd, int operation), (fd, operation))
{
    int result = __real_flock(fd, operation);
    if (result == 0)
        sim_file_set_locked(fd, operation != LOCK_UN);
    return result;
}

SIMULATE(int, fsync, (int fd), (fd))
{
    (void)fd;
    sim_sleep(sim_delay_ns(SYNC_NS));
    return 0;
}
