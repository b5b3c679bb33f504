/* The launcher: runs a job's processes on this host, and sees them all end. */
#ifndef SV_CLI_LAUNCH_LAUNCH_H
#define SV_CLI_LAUNCH_LAUNCH_H

#include <stdbool.h>
#include <stdint.h>

/* The processes of one role. */
struct sv_launch_role {
    int count;         /* on this host */
    int first_rank;    /* of this host's share */
    char *const *argv; /* ends with NULL; for servers, NULL means the built-in one */
    const int *gpus;   /* given out in turn as SHARDVAN_GPU */
    int gpu_count;
};

/* Zero is the default of every field but the counts and the workers' argv. */
struct sv_launch {
    struct sv_launch_role workers, servers;
    const char *van;       /* SHARDVAN_VAN for all; NULL leaves it as it is */
    const char *scheduler; /* "host:port" to join; NULL starts one on a free loopback port */
    const char *attach;    /* the name under which the workers attach to that job, or NULL */
    int group_size;        /* of the attaching group, on all hosts */
    uint64_t grace_ms;     /* how long the others may run on after a failure */
    bool untagged_stdout;  /* pass the workers' standard output on as it is */
};
#define SV_LAUNCH_GRACE_MS 5000

/* This program, as an argv[0]. */
#define SV_LAUNCH_SELF "/proc/self/exe"

/* Run the job, report any failure on standard error, and return the exit status. Call it once,
 * from a process with no other threads or children: it takes over signals and the environment. */
int sv_launch_run(const struct sv_launch *launch);

#endif
