/* Paths, reads and reports of progress. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "ps/checkpoint/contents.h"

int sv_path_join(const char *folder, const char *name, char path[PATH_MAX])
{
    size_t bytes = strlen(folder);
    if (bytes == 0)
        return sv_fail(SV_EINVAL, "the name of the checkpoint's folder is empty");
    if (snprintf(path, PATH_MAX, "%s%s%s", folder, folder[bytes - 1] == '/' ? "" : "/", name) >=
        PATH_MAX)
        return sv_fail_errno(ENAMETOOLONG, "%.*s", SV_SAFETENSORS_NAME(folder));
    return SV_OK;
}

int sv_file_check_name(const char *name)
{
    if (name[0] == '\0' || strchr(name, '/') != NULL || strcmp(name, ".") == 0 ||
        strcmp(name, "..") == 0)
        return sv_fail(SV_EINVAL,
                       "the file \"%.*s\" is outside the folder; only plain names are allowed",
                       SV_SAFETENSORS_NAME(name));
    return SV_OK;
}

int sv_file_open(const char *path, int *fd_p, uint64_t *bytes_p)
{
    struct stat status;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a FIFO would block */
    if (fd < 0)
        return sv_fail_errno(errno, "open");
    if (fstat(fd, &status) != 0 || !S_ISREG(status.st_mode)) {
        close(fd);
        return sv_fail(SV_EINVAL, "it is not a regular file");
    }
    *fd_p = fd;
    *bytes_p = (uint64_t)status.st_size;
    return SV_OK;
}

int sv_file_read(int fd, uint64_t offset, struct iovec *buffers, int count)
{
    while (count > 0) {
        ssize_t result = preadv(fd, buffers, count, (off_t)offset);
        if (result < 0 && errno == EINTR)
            continue;
        if (result < 0)
            return sv_fail_errno(errno, "read");
        if (result == 0)
            return sv_fail(SV_EINVAL, "the file is truncated before byte %" PRIu64, offset);
        size_t done = (size_t)result;
        offset += done;
        for (; count > 0 && done >= buffers->iov_len; buffers++, count--)
            done -= buffers->iov_len;
        if (count > 0)
            *buffers = (struct iovec){ (char *)buffers->iov_base + done, buffers->iov_len - done };
    }
    return SV_OK;
}

int sv_shard_check_size(const struct sv_shard *shard, uint64_t bytes)
{
    if (bytes == shard->bytes)
        return SV_OK;
    return sv_fail(SV_EINVAL, "the file %s: it has %" PRIu64 " bytes, not %" PRIu64,
                   bytes < shard->bytes ? "is truncated" : "has been altered", bytes, shard->bytes);
}

int sv_slice_check(const struct sv_slice *slice, const char *part)
{
    const struct sv_saved *tensor = slice->tensor;
    if (part != NULL && slice->range.count > 0 &&
        sv_range_fits(slice->range.first, slice->range.count, sv_shape_elements(&tensor->shape)))
        return SV_OK;
    return sv_fail(
        SV_EINVAL,
        "tensor \"%.*s\" has no slice of %" PRIu64 " elements from %" PRIu64 " in part %d",
        SV_SAFETENSORS_NAME(tensor->name), slice->range.count, slice->range.first, slice->part);
}

int sv_access_report(const struct sv_access *access, uint64_t bytes)
{
    return access->progress != NULL ? access->progress(access->context, bytes) : SV_OK;
}
