/* Writing a file as a stream, with write-back starting at once. */
#include "src/safetensors/output.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "src/base/error.h"
#include "src/base/util.h"

#define SMALL_BYTES (64 * SV_KIB)
#define PENDING_BYTES (256 * SV_KIB)
#define WRITEBACK_BYTES (8 * SV_MIB)
#define BACKLOG_BYTES (64 * SV_MIB) /* the most that awaits the disk; bounds the last fsync */
#define ACL_NAME "system.posix_acl_access"
#define ACL_BYTES 4096

/* Each step is best effort, since some file systems have no permissions. One that fails leaves the
 * file narrower than the model. */
static void copy_permissions(const char *model, const struct stat *status, int fd)
{
    char acl[ACL_BYTES];
    ssize_t acl_bytes = getxattr(model, ACL_NAME, acl, sizeof acl);
    bool has_acl = acl_bytes >= 0 || errno == ERANGE;
    (void)fremovexattr(fd, ACL_NAME); /* an access list inherited from the folder */
    /* The group's bits would mean something else for another group, or without the list. */
    bool keeps_group =
        fchown(fd, (uid_t)-1, status->st_gid) == 0 &&
        (!has_acl || (acl_bytes >= 0 && fsetxattr(fd, ACL_NAME, acl, (size_t)acl_bytes, 0) == 0));
    mode_t mode = status->st_mode & ACCESSPERMS, others_as_group = (mode & S_IRWXO) << 3;
    (void)fchmod(fd, keeps_group ? mode : mode & (~(mode_t)S_IRWXG | others_as_group));
}

int sv_output_create(const char *path, const char *model, struct sv_output *output)
{
    struct stat status;
    bool has_model = model != NULL && stat(model, &status) == 0;
    int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                  has_model ? S_IRUSR | S_IWUSR : DEFFILEMODE);
    if (fd < 0)
        return sv_fail_errno(errno, "creating a file in its folder");
    if (has_model)
        copy_permissions(model, &status, fd);
    *output = (struct sv_output){ .fd = fd };
    snprintf(output->made, sizeof output->made, "%s", path);
    return SV_OK;
}

static int create_beside(const char *path, struct sv_output *output)
{
    char folder[PATH_MAX], temporary[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    snprintf(temporary, sizeof temporary, "%s/.shardvan-%d-%" PRIx64 ".tmp", dirname(folder),
             (int)gettid(), sv_now_ns());
    SV_TRY(sv_output_create(temporary, path, output)); /* mkstemp would ignore the umask */
    snprintf(output->target, sizeof output->target, "%s", path);
    return SV_OK;
}

int sv_output_replace(const char *path, struct sv_output *output)
{
    struct stat old;
    if (path[0] == '\0')
        return sv_fail(SV_EINVAL, "the name is empty");
    if (stat(path, &old) != 0)
        return errno == ENAMETOOLONG ? sv_fail_errno(errno, "stat") : create_beside(path, output);
    char target[PATH_MAX]; /* a link stays a link */
    if (S_ISREG(old.st_mode))
        return realpath(path, target) != NULL ? create_beside(target, output)
                                              : sv_fail_errno(errno, "realpath");
    if (S_ISFIFO(old.st_mode)) /* it could block, or raise SIGPIPE */
        return sv_fail(SV_EINVAL, "it is a pipe; name a file");
    /* Renaming over a device such as /dev/null would remove it. */
    *output = (struct sv_output){ .fd = open(path, O_WRONLY | O_CLOEXEC) };
    return output->fd >= 0 ? SV_OK : sv_fail_errno(errno, "open");
}

/* Whole pages only, so that none is written twice. Waiting for older ones makes the caller's
 * progress that of the disk. An error that a wait reports is one that fsync will not repeat. */
static int write_back(struct sv_output *output)
{
    uint64_t first = output->synced, end = output->written / WRITEBACK_BYTES * WRITEBACK_BYTES;
    if (end == first)
        return SV_OK;
    output->synced = end;
    (void)sync_file_range(output->fd, (off_t)first, (off_t)(end - first), SYNC_FILE_RANGE_WRITE);
    if (first < BACKLOG_BYTES || output->made[0] == '\0' ||
        sync_file_range(output->fd, (off_t)(first - BACKLOG_BYTES), (off_t)(end - first),
                        SYNC_FILE_RANGE_WAIT_BEFORE) == 0 ||
        errno == ENOSYS)
        return SV_OK;
    return sv_fail_errno(errno, "write");
}

static int put(struct sv_output *output, const char *data, uint64_t bytes)
{
    while (bytes > 0) {
        ssize_t done = write(output->fd, data, sv_min(bytes, WRITEBACK_BYTES));
        if (done < 0 && errno == EINTR)
            continue;
        if (done <= 0)
            return sv_fail_errno(done < 0 ? errno : EIO, "write");
        data += done;
        bytes -= (uint64_t)done;
        output->written += (uint64_t)done;
        SV_TRY(write_back(output));
    }
    return SV_OK;
}

static int put_pending(struct sv_output *output)
{
    size_t bytes = sv_buffer_bytes(&output->pending);
    int rc = put(output, sv_buffer_data(&output->pending), bytes);
    sv_buffer_consume(&output->pending, bytes);
    return rc;
}

int sv_output_write(struct sv_output *output, const void *data, uint64_t bytes)
{
    if (bytes == 0)
        return SV_OK;
    if (bytes >= SMALL_BYTES) {
        SV_TRY(put_pending(output));
        return put(output, data, bytes);
    }
    SV_TRY(sv_buffer_append(&output->pending, data, bytes));
    return sv_buffer_bytes(&output->pending) >= PENDING_BYTES ? put_pending(output) : SV_OK;
}

int sv_output_end(struct sv_output *output, int status)
{
    int rc = status == SV_OK ? put_pending(output) : status;
    sv_buffer_free(&output->pending);
    /* EINVAL is a device, which has nothing to sync. */
    if (rc == SV_OK && fsync(output->fd) != 0 && errno != EINVAL)
        rc = sv_fail_errno(errno, "fsync");
    if (close(output->fd) != 0 && rc == SV_OK)
        rc = sv_fail_errno(errno, "close");
    if (rc == SV_OK && output->target[0] != '\0' && rename(output->made, output->target) != 0)
        rc = sv_fail_errno(errno, "rename");
    if (rc != SV_OK && output->made[0] != '\0')
        unlink(output->made);
    return rc;
}
