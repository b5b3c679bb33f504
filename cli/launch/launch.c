/* Running a job on this host: what each process is told, and when the job is over. */
#include "cli/launch/launch.h"

#include <errno.h>
#include <limits.h>
#include <sodium.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "cli/args.h"
#include "cli/launch/output.h"
#include "cli/launch/tree.h"
#include "ps/control/scheduler/scheduler.h"
#include "src/base/settings.h"
#include "src/base/util.h"

enum {
    LOOK_MS = 10,      /* between looks at servers that have no workers left */
    LEFTOVER_MS = 200, /* for a process's helpers, such as tee, to finish after it */
    MAX_REPORTED = 16,
};

struct process {
    sv_peer_id peer;
    pid_t pid;
};

struct job {
    const struct sv_launch *launch;
    const struct sv_tree *tree;
    struct sv_scheduler *scheduler; /* NULL if it runs elsewhere */
    struct sv_tagger *tagger;
    struct process *processes;
    int started, running[2], failures;
    uint64_t stop_ns; /* when the grace is over */
};

/* NULL removes the variable. */
static int set_text(const char *name, const char *value)
{
    if ((value != NULL ? setenv(name, value, 1) : unsetenv(name)) != 0)
        return sv_fail_errno(errno, "cannot set %s", name);
    return SV_OK;
}

static int set_number(const char *name, int value)
{
    char text[16];
    snprintf(text, sizeof(text), "%d", value);
    return set_text(name, text);
}

static int make_secret(void)
{
    uint8_t bytes[SV_JOB_KEY_BYTES];
    char text[2 * sizeof(bytes) + 1];
    if (sodium_init() < 0)
        return sv_fail(SV_ESYSTEM, "libsodium cannot start");
    randombytes_buf(bytes, sizeof(bytes));
    return set_text("SHARDVAN_SECRET", sodium_bin2hex(text, sizeof(text), bytes, sizeof(bytes)));
}

static int start_scheduler(struct job *job)
{
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = "127.0.0.1:0";
    if (!sv_variable_is_set("SHARDVAN_LOG"))
        opts.log =
            "error"; /* the members and the launcher already report what the scheduler warns of */
    int rc = sv_variable_is_set("SHARDVAN_SECRET") ? SV_OK : make_secret();
    if (rc == SV_OK)
        rc = set_number("SHARDVAN_WORKERS", job->launch->workers.count);
    if (rc == SV_OK)
        rc = set_number("SHARDVAN_SERVERS", job->launch->servers.count);
    if (rc == SV_OK)
        rc = sv_scheduler_open(&opts, &job->scheduler);
    return rc;
}

/* The scheduler, and the environment that all share. */
static int prepare(struct job *job)
{
    const struct sv_launch *launch = job->launch;
    int rc = launch->van != NULL ? set_text("SHARDVAN_VAN", launch->van) : SV_OK;
    if (rc == SV_OK && !sv_variable_is_set("PYTHONUNBUFFERED"))
        rc = set_text("PYTHONUNBUFFERED", "1"); /* or a stopped worker's last lines are lost */
    if (rc == SV_OK && launch->workers.count > 0 && !sv_variable_is_set("SHARDVAN_REJOIN"))
        rc = set_text("SHARDVAN_REJOIN", "0"); /* no worker is restarted here */
    if (rc == SV_OK)
        rc = set_text("SHARDVAN_EMBED", NULL); /* the servers and the scheduler are started here */
    if (rc == SV_OK)
        rc = set_text("SHARDVAN_ATTACH", launch->attach);
    if (rc == SV_OK && launch->attach != NULL)
        rc = set_number("SHARDVAN_WORKERS", launch->group_size);
    if (rc == SV_OK && launch->scheduler == NULL)
        rc = start_scheduler(job);
    if (rc != SV_OK)
        return rc;
    return set_text("SHARDVAN_SCHEDULER", launch->scheduler != NULL
                                              ? launch->scheduler
                                              : sv_scheduler_address(job->scheduler));
}

static int start_process(struct job *job, sv_peer_id peer, char *const *argv)
{
    char tag[32];
    snprintf(tag, sizeof(tag), "[" SV_PEER_FORMAT "] ", SV_PEER_ARGS(peer));
    bool untagged = job->launch->untagged_stdout && sv_peer_role(peer) == SV_ROLE_WORKER;
    /* What servers print would spoil the workers' clean output. */
    int destination = job->launch->untagged_stdout ? STDERR_FILENO : STDOUT_FILENO;
    int stdout_fd = -1, stderr_fd = -1;
    struct process *process = &job->processes[job->started];
    int rc = untagged ? SV_OK : sv_tagger_add(job->tagger, tag, destination, &stdout_fd);
    if (rc == SV_OK)
        rc = sv_tagger_add(job->tagger, tag, STDERR_FILENO, &stderr_fd);
    if (rc == SV_OK)
        rc = sv_tree_spawn(job->tree, argv, untagged ? STDOUT_FILENO : stdout_fd, stderr_fd,
                           &process->pid);
    if (stdout_fd >= 0)
        close(stdout_fd);
    if (stderr_fd >= 0)
        close(stderr_fd);
    if (rc != SV_OK)
        return sv_fail_within(SV_PEER_FORMAT, SV_PEER_ARGS(peer));
    process->peer = peer;
    job->started++;
    job->running[sv_peer_role(peer)]++;
    return SV_OK;
}

static int start_role(struct job *job, enum sv_role role, const struct sv_launch_role *share,
                      const char *inherited_gpu)
{
    char self[PATH_MAX];
    char *const built_in[] = { self, "server", NULL };
    if (share->argv == NULL && realpath(SV_LAUNCH_SELF, self) == NULL)
        return sv_fail_errno(errno, "cannot find this program, to start servers from");
    int rc = set_text("SHARDVAN_ROLE", sv_role_name(role));
    for (int i = 0; i < share->count && rc == SV_OK; i++) {
        rc = share->gpu_count > 0 ? set_number("SHARDVAN_GPU", share->gpus[i % share->gpu_count])
                                  : set_text("SHARDVAN_GPU", inherited_gpu);
        if (rc == SV_OK)
            rc = set_number("SHARDVAN_RANK", share->first_rank + i);
        if (rc == SV_OK)
            rc = start_process(job, sv_peer(role, share->first_rank + i),
                               share->argv != NULL ? share->argv : built_in);
    }
    return rc;
}

static int start(struct job *job)
{
    const char *variable = getenv("SHARDVAN_GPU");
    char *gpu = variable != NULL ? strdup(variable) : NULL;
    int rc = variable != NULL && gpu == NULL ? sv_fail_memory() : prepare(job);
    if (rc == SV_OK)
        rc = start_role(job, SV_ROLE_WORKER, &job->launch->workers, gpu);
    if (rc == SV_OK)
        rc = start_role(job, SV_ROLE_SERVER, &job->launch->servers, gpu);
    free(gpu);
    return rc == SV_OK ? sv_tagger_start(job->tagger) : rc;
}

static void note_end(struct job *job, struct process *process, int status)
{
    pid_t pid = process->pid;
    process->pid = 0;
    job->running[sv_peer_role(process->peer)]--;
    if (WIFEXITED(status) && WEXITSTATUS(status) == 0)
        return;
    job->stop_ns = sv_min(job->stop_ns, sv_deadline_ns(job->launch->grace_ms));
    if (job->failures++ >= MAX_REPORTED)
        return;
    const char *order = job->failures == 1 ? "" : "then ";
    if (WIFEXITED(status))
        sv_tagger_say(job->tagger, "%s" SV_PEER_FORMAT " (pid %d) exited with status %d", order,
                      SV_PEER_ARGS(process->peer), (int)pid, WEXITSTATUS(status));
    else
        sv_tagger_say(job->tagger, "%s" SV_PEER_FORMAT " (pid %d) was killed by signal %d (%s)",
                      order, SV_PEER_ARGS(process->peer), (int)pid, WTERMSIG(status),
                      strsignal(WTERMSIG(status)));
}

static void reap(struct job *job)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;)
        for (int i = 0; i < job->started; i++)
            if (job->processes[i].pid == pid)
                note_end(job, &job->processes[i], status);
}

/* Returns the exit status, once whatever still runs should be stopped. */
static int watch(struct job *job)
{
    for (;;) {
        reap(job);
        int status = job->failures > 0 ? SV_EXIT_FAILED : SV_EXIT_OK;
        int workers = job->running[SV_ROLE_WORKER], servers = job->running[SV_ROLE_SERVER];
        if (workers + servers == 0)
            return status;

        /* If the workers ended without joining, servers that have joined would wait in vain. */
        uint64_t wake_ns = job->stop_ns;
        if (workers == 0 && job->scheduler != NULL) {
            struct sv_job_progress progress = sv_scheduler_progress(job->scheduler);
            if (!progress.formed && progress.joined[SV_ROLE_SERVER] >= servers)
                return status;
            if (!progress.formed) {
                job->stop_ns = sv_min(job->stop_ns, sv_deadline_ns(job->launch->grace_ms));
                wake_ns = sv_min(job->stop_ns, sv_deadline_ns(LOOK_MS));
            }
        }
        if (sv_now_ns() >= job->stop_ns) {
            sv_tagger_say(job->tagger, "the grace of %g s is over; stopping the %d still running",
                          (double)job->launch->grace_ms / 1000, workers + servers);
            return status;
        }

        int number = sv_tree_wait(job->tree, wake_ns);
        if (number != 0) {
            sv_tagger_say(job->tagger, "stopping the job on signal %d (%s)", number,
                          strsignal(number));
            return SV_EXIT_FAILED;
        }
    }
}

static int supervise(const struct sv_tree *tree, const void *argument)
{
    struct job job = { .launch = argument, .tree = tree, .stop_ns = SV_NEVER };
    size_t count = (size_t)job.launch->workers.count + (size_t)job.launch->servers.count;
    job.processes = calloc(count, sizeof(*job.processes));
    if ((job.processes == NULL ? sv_fail_memory() : sv_tagger_open(2 * count, &job.tagger)) !=
        SV_OK) {
        free(job.processes);
        return sv_cli_failed("launch");
    }

    int status = SV_EXIT_FAILED;
    if (start(&job) == SV_OK)
        status = watch(&job);
    else
        sv_tagger_say(job.tagger, "%s", sv_last_error());
    bool all_ended = job.running[SV_ROLE_WORKER] + job.running[SV_ROLE_SERVER] == 0;
    if (sv_tree_stop(all_ended ? LEFTOVER_MS : 0) != SV_OK) {
        sv_tagger_say(job.tagger, "%s", sv_last_error());
        status = SV_EXIT_FAILED;
    }
    sv_scheduler_close(job.scheduler);
    free(job.processes);
    return sv_tagger_close(job.tagger) == SV_OK ? status : sv_cli_failed("launch");
}

int sv_launch_run(const struct sv_launch *launch)
{
    return sv_tree_run(supervise, launch);
}
