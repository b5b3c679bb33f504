/* A file that is written once, from start to end, and is then either whole on disk or gone. Errors
 * name the call that failed, and leave naming the file to the caller. */
#ifndef SV_SAFETENSORS_OUTPUT_H
#define SV_SAFETENSORS_OUTPUT_H

#include <limits.h>
#include <stdint.h>

#include "src/base/buffer.h"

struct sv_output {
    int fd;
    uint64_t written, synced; /* the bytes that the kernel has, and has been told to write back */
    struct sv_buffer pending; /* small writes, which share a system call */
    char made[PATH_MAX];      /* the file to remove after an error; empty for a device */
    char target[PATH_MAX];    /* the name that it gets at the end, or empty */
};

/* Begin a file that does not exist yet. If model names a file, the new one gets its permissions,
 * group and access list; if it is NULL or names none, the umask decides. */
int sv_output_create(const char *path, const char *model, struct sv_output *output);

/* Begin a file that takes the place of path when it ends, with the same permissions. */
int sv_output_replace(const char *path, struct sv_output *output);

int sv_output_write(struct sv_output *output, const void *data, uint64_t bytes);

/* The bytes that the kernel has taken, also after the end. */
static inline uint64_t sv_output_written(const struct sv_output *output)
{
    return output->written;
}

/* End what has begun. If status is SV_OK, have the file on disk; else, or if that fails, remove it.
 * Returns: the first error, with its text. */
int sv_output_end(struct sv_output *output, int status);

#endif
