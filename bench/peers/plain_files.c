/* The least that a save or a load must do: write files and fsync them, or read them, with a thread
 * for each. It has no checksums and no manifest, and it removes files and frees memory untimed. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bench/peers/work.h"
#include "src/base/util.h"

enum way {
    WRITE,
    COLD_READ, /* from the disk, into new memory */
    WARM_READ, /* from the page cache, into new memory */
    HUGE_READ, /* the same, into huge pages if the kernel gives them */
    WAYS,
};

static const char *const way_names[WAYS] = { "write", "cold-read", "warm-read", "huge-read" };

struct file {
    char path[PATH_MAX];
    char *written, *read;
    pthread_t thread;
};

static struct file files[MAX_WORKERS];
static size_t file_bytes;
static enum way way;

/* What malloc gives for a large block: private pages that have not been touched. */
static char *map_new(void)
{
    void *data = mmap(NULL, file_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    work_require(data != MAP_FAILED, "mmap");
    return data;
}

static void *write_file(void *argument)
{
    struct file *file = argument;
    int fd = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, DEFFILEMODE);
    work_require(fd >= 0, file->path);
    for (size_t at = 0; at < file_bytes;) {
        ssize_t done = write(fd, file->written + at, file_bytes - at);
        work_require(done > 0, "write");
        at += (size_t)done;
    }
    work_require(fsync(fd) == 0 && close(fd) == 0, "fsync");
    return NULL;
}

static void *read_file(void *argument)
{
    struct file *file = argument;
    int fd = open(file->path, O_RDONLY | O_CLOEXEC);
    work_require(fd >= 0, file->path);
    file->read = map_new();
    if (way == HUGE_READ)
        madvise(file->read, file_bytes, MADV_HUGEPAGE);
    for (size_t at = 0; at < file_bytes;) {
        ssize_t done = read(fd, file->read + at, file_bytes - at);
        work_require(done > 0, "read");
        at += (size_t)done;
    }
    close(fd);
    return NULL;
}

static uint64_t time_all(int count, void *(*run)(void *))
{
    uint64_t start_ns = sv_monotonic_ns();
    for (int i = 0; i < count; i++) {
        errno = pthread_create(&files[i].thread, NULL, run, &files[i]);
        work_require(errno == 0, "pthread_create");
    }
    for (int i = 0; i < count; i++)
        pthread_join(files[i].thread, NULL);
    return sv_monotonic_ns() - start_ns;
}

static void prepare(struct file *file)
{
    if (file->read != NULL)
        munmap(file->read, file_bytes);
    if (way == WRITE)
        work_require(unlink(file->path) == 0, "unlink");
    if (way == COLD_READ) {
        int fd = open(file->path, O_RDONLY | O_CLOEXEC);
        work_require(fd >= 0 && (errno = posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED)) == 0,
                     "posix_fadvise");
        close(fd);
    }
}

static int usage(const char *program)
{
    fprintf(stderr, "usage: %s FILES BYTES ROUNDS write|cold-read|warm-read|huge-read FOLDER\n",
            program);
    return 2;
}

int main(int argc, char **argv)
{
    static uint64_t times_ns[MAX_ROUNDS];
    if (argc != 6)
        return usage(argv[0]);
    int count = (int)work_number(argv[1], MAX_WORKERS);
    uint64_t bytes = work_number(argv[2], PTRDIFF_MAX);
    struct work work = { .rounds = (int)work_number(argv[3], MAX_ROUNDS) };
    while (way < WAYS && strcmp(argv[4], way_names[way]) != 0)
        way++;
    if (count == 0 || bytes == 0 || work.rounds == 0 || way == WAYS)
        return usage(argv[0]);
    work.count = sv_div_up(bytes, (uint64_t)count * sizeof(float));
    file_bytes = work.count * sizeof(float);
    for (int i = 0; i < count; i++) {
        snprintf(files[i].path, sizeof files[i].path, "%s/plain-%d", argv[5], i);
        files[i].written = map_new();
        work_fill(&work, i, (float *)files[i].written);
    }

    time_all(count, write_file);
    for (int round = 0; round < work.rounds; round++) {
        for (int i = 0; i < count; i++)
            prepare(&files[i]);
        times_ns[round] = time_all(count, way == WRITE ? write_file : read_file);
    }
    if (way == WRITE)
        time_all(count, read_file);
    bool verified = true;
    for (int i = 0; i < count; i++) {
        verified &= memcmp(files[i].read, files[i].written, file_bytes) == 0;
        unlink(files[i].path);
    }
    work_report(&work, times_ns, verified);
    return verified ? EXIT_SUCCESS : EXIT_FAILURE;
}
