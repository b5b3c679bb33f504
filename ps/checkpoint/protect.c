/* Keeping saves from removing a checkpoint that is being read, by a read lock on its first shard.
 *
 * Unlike flock, fcntl can test for a lock through a read-only descriptor on NFS too. */
#include <fcntl.h>
#include <unistd.h>

#include "ps/checkpoint/contents.h"
#include "src/base/fork.h"

void sv_checkpoint_protect(struct sv_checkpoint *checkpoint)
{
    char path[PATH_MAX];
    uint64_t bytes;
    if (checkpoint->shard_count == 0 ||
        sv_path_join(checkpoint->folder, checkpoint->shards[0].name, path) != SV_OK ||
        sv_file_open(path, &checkpoint->lock_fd, &bytes) != SV_OK)
        return;
    sv_fork_exclude(checkpoint->lock_fd); /* or a child would keep the lock */
    (void)fcntl(checkpoint->lock_fd, F_OFD_SETLK, &(struct flock){ .l_type = F_RDLCK });
}

void sv_checkpoint_unprotect(struct sv_checkpoint *checkpoint)
{
    if (checkpoint->lock_fd < 0)
        return;
    sv_fork_include(checkpoint->lock_fd);
    close(checkpoint->lock_fd);
    checkpoint->lock_fd = -1;
}

bool sv_shard_is_protected(int folder_fd, const char *name)
{
    int fd = openat(folder_fd, name, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return false;
    struct flock lock = { .l_type = F_WRLCK };
    bool is_locked = fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
    close(fd);
    return is_locked;
}
