/* What the readers and writers of a checkpoint's files share. */
#ifndef SV_PS_CHECKPOINT_IO_H
#define SV_PS_CHECKPOINT_IO_H

#include <limits.h>
#include <sys/uio.h>

#include "ps/checkpoint/checkpoint.h"
#include "src/base/util.h"

#define SV_CHUNK_BYTES (2 * SV_MIB) /* of one copy, and between reports of progress */

int sv_path_join(const char *folder, const char *name, char path[PATH_MAX]);

/* Fails unless a name that one file gives for another is that of an entry of the same folder. */
int sv_file_check_name(const char *name);

/* Open a regular file, through any links, and fill buffers from it, using up their list. Errors
 * leave naming the file to the caller. */
int sv_file_open(const char *path, int *fd_p, uint64_t *bytes_p);
int sv_file_read(int fd, uint64_t offset, struct iovec *buffers, int count);

int sv_shard_check_size(const struct sv_shard *shard, uint64_t bytes);

/* part is the name of the slice's part, or NULL if its tensor has none such. */
int sv_slice_check(const struct sv_slice *slice, const char *part);

/* Gathers small amounts of progress into one report. */
struct sv_meter {
    struct sv_access access;
    uint64_t unreported;
};

struct sv_meter sv_meter_start(const struct sv_access *access);
int sv_meter_add(struct sv_meter *meter, uint64_t bytes);
int sv_meter_report(struct sv_meter *meter);

#endif
