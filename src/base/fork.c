/* The table of descriptors that a forked child closes.
 *
 * An entry holds the file's identity. So it lapses by itself when the descriptor is closed, even by
 * another library, and the child leaves alone whatever has that number later. */
#include "src/base/fork.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

struct identity {
    dev_t device;
    ino_t inode; /* 0 for no file */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* also held during a fork */
static struct identity *excluded;                        /* by descriptor */
static size_t capacity;

static struct identity identify(int fd)
{
    struct stat file;
    return fstat(fd, &file) == 0 ? (struct identity){ file.st_dev, file.st_ino }
                                 : (struct identity){ 0 };
}

/* Without memory the child keeps the descriptor, and peers notice a death only by timing out. */
static void record(int fd, struct identity identity)
{
    if ((size_t)fd >= capacity) {
        size_t larger = 2 * (size_t)fd + 1;
        struct identity *table = realloc(excluded, larger * sizeof(*table));
        if (table == NULL)
            return;
        memset(table + capacity, 0, (larger - capacity) * sizeof(*table));
        excluded = table;
        capacity = larger;
    }
    excluded[fd] = identity;
}

static void lock_table(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&lock);
}

static void close_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++) {
        if (excluded[fd].inode == 0)
            continue;
        struct identity now = identify((int)fd);
        if (now.inode == excluded[fd].inode && now.device == excluded[fd].device)
            close((int)fd);
        excluded[fd].inode = 0;
    }
    unlock_table();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(lock_table, unlock_table, close_in_child);
}

/* Takes the result of a call that was made with the lock, and keeps its errno. */
static int record_and_unlock(int fd)
{
    int errnum = errno;
    if (fd >= 0)
        record(fd, identify(fd));
    unlock_table();
    errno = errnum;
    return fd;
}

int sv_private_socket(int family, int type)
{
    lock_table();
    return record_and_unlock(socket(family, type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
}

int sv_private_accept(int listener)
{
    lock_table();
    return record_and_unlock(accept4(listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

void sv_fork_exclude(int fd)
{
    lock_table();
    record_and_unlock(fd);
}

void sv_fork_exclude_if(int fd, bool (*is_ours)(int fd, const void *context), const void *context)
{
    lock_table();
    /* In this order, a descriptor that is replaced in between leaves an entry that has lapsed. */
    struct identity identity = identify(fd);
    if (identity.inode != 0 && is_ours(fd, context))
        record(fd, identity);
    unlock_table();
}

void sv_fork_include(int fd)
{
    lock_table();
    if ((size_t)fd < capacity)
        excluded[fd].inode = 0;
    unlock_table();
}
