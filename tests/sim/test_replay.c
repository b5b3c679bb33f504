/* A schedule repeats exactly: in another process, at other addresses, and with its logs on.
 * Usage: test_replay SCHEDULES, the path of that program. */
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/suite.h"

enum {
    SEEDS = 16
};

static char *program;

static uint64_t trace_hash(int seed, bool verbose)
{
    char number[16], printed[32] = "";
    char *plain[] = { program, number, NULL }, *logged[] = { program, "-v", number, NULL };
    posix_spawn_file_actions_t actions;
    FILE *output = tmpfile();
    pid_t child;
    int status;
    snprintf(number, sizeof(number), "%d", seed);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fileno(output), STDOUT_FILENO);
    if (verbose)
        posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    ck_assert_int_eq(
        posix_spawn(&child, program, &actions, NULL, verbose ? logged : plain, environ), 0);
    posix_spawn_file_actions_destroy(&actions);
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_msg(status == 0, "the schedule of seed %d fails", seed);
    ck_assert_int_gt(pread(fileno(output), printed, sizeof(printed) - 1, 0), 0);
    fclose(output);
    return strtoull(printed, NULL, 16);
}

START_TEST(a_seed_has_one_trace_and_no_other_seed_has_it)
{
    uint64_t hashes[SEEDS];
    for (int seed = 0; seed < SEEDS; seed++) {
        hashes[seed] = trace_hash(seed, false);
        ck_assert_msg(trace_hash(seed, true) == hashes[seed], "seed %d does not repeat", seed);
        for (int other = 0; other < seed; other++)
            ck_assert_uint_ne(hashes[other], hashes[seed]);
    }
}
END_TEST

int main(int argc, char **argv)
{
    if (argc != 2)
        return EXIT_FAILURE;
    program = argv[1];
    return SUITE_RUN("sim-replay", a_seed_has_one_trace_and_no_other_seed_has_it);
}
