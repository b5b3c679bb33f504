/* Starting a trial's job, and looking at its processes. */
#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "tests/scale/scale.h"

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    expect(clock_gettime(clock, &time) == 0, "a clock to read");
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

double now_s(void)
{
    return seconds_on(CLOCK_MONOTONIC);
}

void must(int status)
{
    if (status == SV_OK)
        return;
    fprintf(stderr, "  %s\n", sv_last_error());
    _exit(EXIT_FAILURE);
}

void fail_expecting(const char *what)
{
    fprintf(stderr, "  expected %s\n", what);
    _exit(EXIT_FAILURE);
}

void *must_allocate(uint64_t bytes)
{
    void *data = calloc(1, bytes);
    expect(data != NULL, "more memory");
    return data;
}

struct sv_tensor *open_vector(struct sv_node *node, const char *name, enum sv_dtype dtype,
                              uint64_t elements, int keep)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = dtype;
    opts.axes = 1;
    opts.shape = &elements;
    opts.keep = keep;
    struct sv_tensor *tensor;
    must(sv_tensor_open(node, name, &opts, &tensor));
    return tensor;
}

struct sv_item item_in_place(struct sv_tensor *tensor, enum sv_action action, void *data)
{
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = tensor;
    item.action = action;
    item.in = item.out = data;
    item.in_bytes = item.out_bytes = sv_tensor_bytes(tensor);
    return item;
}

void run_items(struct sv_node *node, const struct sv_item *items, size_t count)
{
    struct sv_task *task;
    must(sv_post(node, items, count, NULL, &task));
    must(sv_task_finish(task));
}

static void run_node(struct job *job, int index, void (*work)(struct job *, struct sv_node *))
{
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = index == 0 ? "127.0.0.1:0" : job->address;
    opts.secret = "a trial's secret";
    opts.workers = job->workers;
    opts.servers = job->servers;
    opts.van = job->van;
    opts.local_reduce = job->local_reduce;
    if (index == 0) {
        struct sv_scheduler *scheduler;
        must(sv_scheduler_open(&opts, &scheduler));
        snprintf(job->address, sizeof(job->address), "%s", sv_scheduler_address(scheduler));
        job->listening = true;
        must(sv_scheduler_wait(scheduler));
        sv_scheduler_close(scheduler);
    } else if (index <= job->servers) {
        struct sv_server *server;
        opts.rank = index - 1;
        must(sv_server_open(&opts, &server));
        must(sv_server_wait(server));
        sv_server_close(server);
    } else {
        struct sv_node *node;
        opts.rank = index - 1 - job->servers;
        must(sv_node_open(&opts, &node));
        work(job, node);
        must(sv_node_barrier(node));
        sv_node_close(node);
    }
}

/* After the first failure the others are ended, so that its message is the last. */
static bool reap(struct job *job, int count)
{
    bool well = true;
    int status;
    for (pid_t pid; (pid = wait(&status)) > 0; well &= status == 0)
        for (int index = 0; index < count; index++)
            if (job->pids[index] == pid)
                job->pids[index] = 0;
            else if (status != 0 && well && job->pids[index] > 0)
                kill(job->pids[index], SIGKILL);
    return well;
}

bool job_run(struct job *given, void (*work)(struct job *job, struct sv_node *node))
{
    struct job *job =
        mmap(NULL, sizeof(*job), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    expect(job != MAP_FAILED, "shared memory");
    *job = *given;
    job->began_s = now_s();
    int count = 1 + job->servers + job->workers;
    for (int index = 0; index < count; index++) {
        pid_t pid = fork();
        expect(pid >= 0, "room for another process");
        if (pid == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            job->pids[index] = getpid();
            run_node(job, index, work);
            exit(EXIT_SUCCESS);
        }
        job->pids[index] = pid;
        for (; !job->listening; usleep(1000))
            expect(waitpid(pid, NULL, WNOHANG) == 0, "the scheduler to start");
    }
    bool well = reap(job, count);
    *given = *job;
    munmap(job, sizeof(*job));
    return well;
}

struct usage job_usage(const struct job *job, int index)
{
    struct usage usage = { 0 };
    char path[64], line[256];
    snprintf(path, sizeof(path), "/proc/%d/status", job->pids[index]);
    FILE *status = fopen(path, "re");
    expect(status != NULL, path);
    while (fgets(line, sizeof(line), status) != NULL)
        if (strncmp(line, "VmRSS:", 6) == 0)
            usage.resident_kib = strtoull(line + 6, NULL, 10);
    fclose(status);
    expect(usage.resident_kib > 0, "the resident memory in /proc");

    snprintf(path, sizeof(path), "/proc/%d/fd", job->pids[index]);
    DIR *descriptors = opendir(path);
    expect(descriptors != NULL, path);
    for (const struct dirent *entry; (entry = readdir(descriptors)) != NULL;)
        usage.descriptors += entry->d_name[0] != '.';
    closedir(descriptors);

    clockid_t clock;
    expect(clock_getcpuclockid(job->pids[index], &clock) == 0, "the process's CPU clock");
    usage.cpu_s = seconds_on(clock);
    return usage;
}

void job_print_name(const struct job *job, int index)
{
    if (index == 0)
        printf("  scheduler:");
    else if (index <= job->servers)
        printf("  server %d: ", index - 1);
    else
        printf("  worker %d: ", index - 1 - job->servers);
}
