/* Starting and ending the launcher's processes.
 *
 * The launcher is two processes, so that one is left to clean up if the other is killed. The front
 * is the one that the user started: it passes signals on, and suspends and continues the job. Its
 * child, the supervisor, runs the job from another process group. Both adopt orphans, so a process
 * that the job started stays their descendant even if it makes itself a daemon. */
#include "cli/launch/tree.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <shardvan/clock.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/args.h"
#include "src/base/thread.h"
#include "src/base/util.h"

enum {
    TERM_MS = 2000,  /* from SIGTERM to SIGKILL */
    KILL_MS = 30000, /* unpinning much memory takes a while */
    ROUND_MS = 100,
    SUPERVISOR_MS = 5000, /* to stop the job; it may be stuck on output that nobody reads */
};

/* 0 if there is no such process. */
static pid_t parent_of(pid_t pid)
{
    char text[256];
    snprintf(text, sizeof(text), "/proc/%d/stat", (int)pid);
    int fd = open(text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return 0;
    ssize_t length = read(fd, text, sizeof(text) - 1);
    close(fd);
    text[length > 0 ? length : 0] = '\0';
    const char *name_end = strrchr(text, ')'); /* "pid (name) state parent ..." */
    return name_end != NULL ? (pid_t)strtol(name_end + strlen(") S"), NULL, 10) : 0;
}

static void signal_descendants(int number)
{
    DIR *processes = opendir("/proc");
    if (processes == NULL)
        return;
    pid_t self = getpid();
    for (struct dirent *entry; (entry = readdir(processes)) != NULL;) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10), ancestor = parent_of(pid);
        while (ancestor > 0 && ancestor != self)
            ancestor = parent_of(ancestor);
        if (ancestor == self)
            kill(pid, number);
    }
    closedir(processes);
}

/* Returns 0 if none came. */
static int take_signal(const sigset_t *signals, uint64_t deadline_ns)
{
    uint64_t now_ns = sv_now_ns(), left_ns = sv_max(deadline_ns, now_ns) - now_ns;
    struct timespec left = sv_timespec(left_ns);
    int number = sigtimedwait(signals, NULL, deadline_ns == SV_NEVER ? NULL : &left);
    return number > 0 ? number : 0;
}

/* Returns whether no child is left. */
static bool reap_for(uint64_t timeout_ms)
{
    sigset_t child;
    sigemptyset(&child);
    sigaddset(&child, SIGCHLD);
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    pid_t pid;
    while ((pid = waitpid(-1, NULL, WNOHANG)) >= 0) {
        if (pid == 0 && sv_now_ns() >= deadline_ns)
            return false;
        if (pid == 0)
            take_signal(&child, deadline_ns);
    }
    return true;
}

int sv_tree_stop(uint64_t patience_ms)
{
    if (reap_for(patience_ms))
        return SV_OK;
    signal_descendants(SIGTERM);
    signal_descendants(SIGCONT);
    if (reap_for(TERM_MS))
        return SV_OK;
    for (int round = 0; round < KILL_MS / ROUND_MS; round++) {
        signal_descendants(SIGKILL);
        if (reap_for(ROUND_MS))
            return SV_OK;
    }
    return sv_fail(SV_ESYSTEM, "some processes survive SIGKILL; they belong to another user, or "
                               "are stuck in a driver");
}

int sv_tree_wait(const struct sv_tree *tree, uint64_t deadline_ns)
{
    int number = take_signal(&tree->signals, deadline_ns);
    if (getppid() != tree->front)
        return SIGKILL;
    return number == SIGCHLD || number == SIGTSTP || number == SIGCONT ? 0 : number;
}

/* Runs between fork and exec in a program with threads. Returns an errno. */
static int become(const struct sv_tree *tree, pid_t supervisor, char *const *argv, int stdout_fd,
                  int stderr_fd)
{
    /* A group of its own, so that a script's `kill 0` ends that script alone. */
    int null_fd = open("/dev/null", O_RDONLY | O_CLOEXEC);
    if (null_fd >= 0 && setpgid(0, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 &&
        getppid() == supervisor && dup2(null_fd, STDIN_FILENO) >= 0 &&
        dup2(stdout_fd, STDOUT_FILENO) >= 0 && dup2(stderr_fd, STDERR_FILENO) >= 0 &&
        setrlimit(RLIMIT_NOFILE, &tree->files) == 0 &&
        sigprocmask(SIG_SETMASK, &tree->mask, NULL) == 0)
        execvp(argv[0], argv);
    return errno;
}

int sv_tree_spawn(const struct sv_tree *tree, char *const *argv, int stdout_fd, int stderr_fd,
                  pid_t *pid_p)
{
    int verdict[2], errnum = 0; /* exec closes the pipe; a failure is written to it */
    if (pipe2(verdict, O_CLOEXEC) != 0)
        return sv_fail_errno(errno, "cannot make a pipe");
    sv_threads_reserve(0, ""); /* a process counts against the limit that members are checking */
    pid_t supervisor = getpid(), pid = fork();
    if (pid == 0) {
        errnum = become(tree, supervisor, argv, stdout_fd, stderr_fd);
        _exit(write(verdict[1], &errnum, sizeof(errnum)) < 0 ? 126 : 127);
    }
    if (pid < 0)
        errnum = errno;
    sv_threads_unreserve();
    close(verdict[1]);
    if (pid > 0 && TEMP_FAILURE_RETRY(read(verdict[0], &errnum, sizeof(errnum))) < 0)
        errnum = errno;
    close(verdict[0]);
    if (pid < 0)
        return sv_fail_thread_limit(errnum, "a process");
    if (errnum != 0)
        return sv_fail_errno(errnum, "cannot run %s", argv[0]);
    *pid_p = pid;
    return SV_OK;
}

/* Stop the job and then this process, for which the shell waits, unless SIGCONT has come meanwhile.
 * Nothing else stops this process: whoever stops the others also continues them. */
static void suspend(pid_t supervisor)
{
    kill(supervisor, SIGSTOP); /* first, so that it starts no more processes */
    signal_descendants(SIGSTOP);
    sigset_t pending;
    if (sigpending(&pending) == 0 && !sigismember(&pending, SIGCONT))
        raise(SIGSTOP);
}

static int front(const struct sv_tree *tree, pid_t supervisor)
{
    uint64_t kill_ns = SV_NEVER;
    int status;
    (void)sv_clock_hold(); /* if threads have run out, the supervisor reports that */
    while (waitpid(supervisor, &status, WNOHANG) != supervisor) {
        int number = take_signal(&tree->signals, kill_ns);
        if (number == SIGTSTP) {
            suspend(supervisor);
        } else if (number == SIGCONT) {
            signal_descendants(SIGCONT);
        } else if (number != 0 && number != SIGCHLD) {
            kill(supervisor, number);
            kill_ns = sv_min(kill_ns, sv_deadline_ns(SUPERVISOR_MS));
        } else if (sv_now_ns() >= kill_ns) {
            kill(supervisor, SIGKILL);
            kill_ns = sv_deadline_ns(SUPERVISOR_MS);
        }
    }
    if (WIFEXITED(status))
        return WEXITSTATUS(status);
    sv_tree_stop(0);
    if (kill_ns == SV_NEVER)
        fprintf(stderr, "shardvan launch: its supervisor was killed by signal %d (%s)\n",
                WTERMSIG(status), strsignal(WTERMSIG(status)));
    return SV_EXIT_FAILED;
}

static void take_over_signals(struct sv_tree *tree)
{
    static const int taken[] = { SIGCHLD, SIGCONT, SIGINT, SIGPIPE, SIGQUIT, SIGTERM, SIGTSTP };
    sigemptyset(&tree->signals);
    for (size_t i = 0; i < SV_COUNT_OF(taken); i++)
        sigaddset(&tree->signals, taken[i]);
    struct sigaction hang_up;
    if (sigaction(SIGHUP, NULL, &hang_up) == 0 && hang_up.sa_handler != SIG_IGN) /* nohup */
        sigaddset(&tree->signals, SIGHUP);
    signal(SIGCHLD, SIG_DFL); /* if ignored, children would leave no status */
    signal(SIGTTOU, SIG_IGN); /* the job writes to the terminal from outside its foreground */
    sigprocmask(SIG_BLOCK, &tree->signals, &tree->mask);
}

int sv_tree_run(int (*supervise)(const struct sv_tree *tree, const void *argument),
                const void *argument)
{
    /* A closed standard descriptor would be given to a pipe or a socket. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDWR);
    struct sv_tree tree = { .front = getpid(), .files = sv_cli_raise_file_limit() };
    take_over_signals(&tree);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    fflush(NULL);
    pid_t supervisor = fork();
    if (supervisor < 0) {
        sv_fail_thread_limit(errno, "a process");
        return sv_cli_failed("launch");
    }
    if (supervisor > 0)
        return front(&tree, supervisor);
    setpgid(0, 0);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    prctl(PR_SET_PDEATHSIG, SIGCONT); /* wakes sv_tree_wait, even if it is stopped */
    if (sv_clock_hold() != SV_OK)
        exit(sv_cli_failed("launch"));
    exit(getppid() == tree.front ? supervise(&tree, argument) : SV_EXIT_FAILED);
}
