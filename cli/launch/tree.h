/* The launcher's processes as a tree, of which nothing may outlive it. */
#ifndef SV_CLI_LAUNCH_TREE_H
#define SV_CLI_LAUNCH_TREE_H

#include <signal.h>
#include <stdint.h>
#include <sys/resource.h>

struct sv_tree {
    pid_t front;
    sigset_t signals;    /* blocked, and taken by sv_tree_wait */
    sigset_t mask;       /* as it was, for children */
    struct rlimit files; /* likewise */
};

/* Call supervise in a process of its own, and return its exit status. Only that process makes the
 * calls below. */
int sv_tree_run(int (*supervise)(const struct sv_tree *tree, const void *argument),
                const void *argument);

/* Start a program with the present environment, and with no input. */
int sv_tree_spawn(const struct sv_tree *tree, char *const *argv, int stdout_fd, int stderr_fd,
                  pid_t *pid_p);

/* Sleep until a child may have ended, or deadline_ns. Returns 0, or a signal that ends the job. */
int sv_tree_wait(const struct sv_tree *tree, uint64_t deadline_ns);

/* End and reap every descendant: wait for patience_ms, then ask, and soon kill. */
int sv_tree_stop(uint64_t patience_ms);

#endif
