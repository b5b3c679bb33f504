/* Run the schedules of a range of seeds, each in a process of its own.
 *
 * Usage: schedules [-v] FIRST [COUNT]
 * One seed runs in this process, for a debugger, and prints the hash of its trace. -v prints the
 * trace and the members' logs, which does not change the run. */
#include <ftw.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/sim/schedule/schedule.h"

enum {
    REAL_LIMIT_S = 120, /* for a thread that loops without giving up its turn */
    MAX_FAILURES = 20,
};

static char folder[32];

static void make_folder(void)
{
    strcpy(folder, "/tmp/shardvan-schedule-XXXXXX");
    if (mkdtemp(folder) == NULL) {
        perror("cannot make a folder for checkpoints");
        exit(2);
    }
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
    (void)status, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

static bool passes(uint64_t seed, bool verbose)
{
    int status;
    make_folder();
    pid_t child = fork();
    if (child == 0) {
        alarm(REAL_LIMIT_S);
        schedule_run(seed, folder, verbose);
        exit(EXIT_SUCCESS); /* in the sanitizers' build, with a check for leaks */
    }
    if (child < 0 || waitpid(child, &status, 0) != child) {
        perror("cannot run a schedule");
        exit(2);
    }
    remove_folder();
    if (WIFSIGNALED(status))
        fprintf(stderr, "seed %" PRIu64 ": %s\n", seed, strsignal(WTERMSIG(status)));
    return status == 0;
}

static bool parse(const char *text, uint64_t *number_p)
{
    char *end;
    *number_p = strtoull(text, &end, 10);
    return text[0] >= '0' && text[0] <= '9' && *end == '\0';
}

int main(int argc, char **argv)
{
    bool verbose = argc > 1 && strcmp(argv[1], "-v") == 0;
    int given = argc - 1 - verbose;
    uint64_t first, count = 1, done = 0, failures = 0;
    if (given < 1 || given > 2 || !parse(argv[1 + verbose], &first) ||
        (given == 2 && (!parse(argv[2 + verbose], &count) || count == 0))) {
        fprintf(stderr, "usage: %s [-v] FIRST_SEED [COUNT]\n", argv[0]);
        return 2;
    }
    if (given == 1) {
        make_folder();
        at_quick_exit(remove_folder);
        dprintf(STDOUT_FILENO, "%016" PRIx64 "\n", schedule_run(first, folder, verbose));
        remove_folder();
        return EXIT_SUCCESS;
    }
    for (; done < count && failures < MAX_FAILURES; done++) {
        if (passes(first + done, verbose))
            continue;
        failures++;
        fprintf(stderr, "to replay it: %s -v %" PRIu64 "\n", argv[0], first + done);
    }
    printf("%" PRIu64 " of %" PRIu64 " schedules passed\n", done - failures, done);
    return failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
