/* Starting and reaping a test's job. */
#include "tests/support/job.h"

#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "src/topo/nic.h"

enum {
    ADDRESS_BYTES = 64
};

const char *job_van = "auto";

struct board {
    struct job_pids pids;
    char address[ADDRESS_BYTES];
    _Atomic bool listening;
};

void job_choose_one_nic(struct sv_node_opts *opts, enum sv_role role, int rank)
{
    (void)role, (void)rank;
    static char name[SV_NIC_NAME_BYTES + 1];
    struct sv_nic_choice nics;
    if (strcmp(job_van, "rdma") != 0)
        return;
    assert_ok(sv_nic_choose(&(struct sv_settings){ .sysfs = "/sys" }, NULL, 0, &nics));
    snprintf(name, sizeof(name), "=%s", nics.rails[0].name);
    opts->nic = name;
}

bool job_choose_van(int argc, char **argv)
{
    job_van = argc > 1 ? argv[1] : "auto";
    struct sv_nic_choice nic;
    if (strcmp(job_van, "rdma") != 0 ||
        sv_nic_choose(&(struct sv_settings){ .sysfs = "/sys" }, NULL, 0, &nic) == SV_OK)
        return true;
    suite_skip(sv_last_error());
    return false;
}

static pid_t spawn(void)
{
    pid_t pid = fork();
    ck_assert_int_ge(pid, 0);
    if (pid == 0)
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return pid;
}

static struct sv_node_opts opts_for(const struct job_plan *plan, const char *address,
                                    enum sv_role role, int rank)
{
    static _Thread_local char host[2];
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.scheduler = address;
    opts.secret = "a test's secret";
    opts.workers = plan->workers;
    opts.servers = plan->servers;
    opts.timeout_ms = plan->timeout_ms > 0 && role != SV_ROLE_SCHEDULER ? plan->timeout_ms : 60000;
    opts.heartbeat_ms = plan->heartbeat_ms;
    if (role == SV_ROLE_SCHEDULER)
        return opts;
    opts.rank = rank;
    opts.rejoin_ms = 1; /* many tests end by killing a worker */
    opts.van = job_van;
    opts.local_reduce = plan->local_reduce;
    opts.embed = plan->embeds ? "server" : NULL;
    opts.threads = plan->threads > 0 ? plan->threads : SV_UNSET;
    opts.gpu = (role == SV_ROLE_WORKER ? plan->worker_gpus : plan->server_gpus) ? 0 : SV_UNSET;
    if (plan->hosts != NULL) {
        host[0] = (char)(role == SV_ROLE_WORKER ? plan->hosts[rank] : 'S');
        opts.host_id = host;
        opts.van = strcmp(job_van, "shm") == 0 ? "auto" : job_van;
    }
    if (plan->configure != NULL)
        plan->configure(&opts, role, rank);
    return opts;
}

static void run_scheduler(const struct job_plan *plan, struct board *board)
{
    struct sv_node_opts opts = opts_for(plan, "127.0.0.1:0", SV_ROLE_SCHEDULER, 0);
    struct sv_scheduler *scheduler;
    assert_ok(sv_scheduler_open(&opts, &scheduler));
    snprintf(board->address, ADDRESS_BYTES, "%s", sv_scheduler_address(scheduler));
    board->listening = true;
    sv_scheduler_wait(scheduler); /* which fails if the test kills a member */
    sv_scheduler_close(scheduler);
}

static void open_gpu(struct sv_gpu **gpu_p, void **stream_p)
{
    assert_ok(sv_gpu_open(0, gpu_p));
    assert_ok((*gpu_p)->ops->stream_open(*gpu_p, stream_p));
}

static void close_gpu(struct sv_gpu *gpu, void *stream)
{
    if (gpu == NULL)
        return;
    gpu->ops->stream_close(gpu, stream);
    gpu->ops->close(gpu);
}

static void run_server(const struct job_plan *plan, struct board *board, int rank)
{
    struct sv_node_opts opts = opts_for(plan, board->address, SV_ROLE_SERVER, rank);
    struct server server = {
        .rank = rank, .workers = plan->workers, .servers = plan->servers, .pids = &board->pids
    };
    assert_ok(sv_server_open(&opts, &server.server));
    if (plan->serve != NULL) {
        if (plan->server_gpus)
            open_gpu(&server.gpu, &server.stream);
        plan->serve(&server);
    }
    if (server.server != NULL)
        ck_assert_int_eq(sv_server_wait(server.server), plan->server_status);
    sv_server_close(server.server);
    close_gpu(server.gpu, server.stream);
}

/* NCCL takes several ranks on one GPU only if each seems to be a host of its own. */
static void set_nccl_host(const char *kind, int rank)
{
    char nccl_host[32];
    snprintf(nccl_host, sizeof(nccl_host), "%s-%d", kind, rank);
    setenv("NCCL_HOSTID", nccl_host, 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
}

static void run_worker(const struct job_plan *plan, struct board *board, struct worker worker,
                       bool attaches, void (*work)(struct worker *))
{
    if (!worker.is_thread)
        set_nccl_host(attaches ? "attached" : "worker", worker.rank);
    struct sv_node_opts opts = opts_for(plan, board->address, SV_ROLE_WORKER, worker.rank);
    opts.attach = attaches ? "readers" : NULL;
    opts.workers = worker.workers = attaches ? plan->attached : plan->workers;
    worker.opts = opts;
    worker.pids = &board->pids;
    (attaches ? board->pids.attached : board->pids.workers)[worker.rank] = getpid();
    assert_ok(sv_node_open(&opts, &worker.node));
    if (plan->worker_gpus)
        open_gpu(&worker.gpu, &worker.stream);
    work(&worker);
    sv_node_close(worker.node);
    close_gpu(worker.gpu, worker.stream);
}

struct worker_thread {
    pthread_t thread;
    const struct job_plan *plan;
    struct board *board;
    int rank;
    void (*work)(struct worker *);
};

static void *run_worker_thread(void *argument)
{
    const struct worker_thread *own = argument;
    run_worker(own->plan, own->board, (struct worker){ .rank = own->rank, .is_thread = true },
               false, own->work);
    return NULL;
}

static void run_worker_threads(const struct job_plan *plan, struct board *board,
                               void (*work)(struct worker *))
{
    struct worker_thread threads[JOB_MAX_MEMBERS];
    for (int rank = 0; rank < plan->workers; rank++) {
        struct worker_thread *one = &threads[rank];
        *one = (struct worker_thread){ .plan = plan, .board = board, .rank = rank, .work = work };
        ck_assert_int_eq(pthread_create(&one->thread, NULL, run_worker_thread, one), 0);
    }
    for (int rank = 0; rank < plan->workers; rank++)
        ck_assert_int_eq(pthread_join(threads[rank].thread, NULL), 0);
}

/* The next process that has been killed, or 0 when all have ended. */
static pid_t reap_until_killed(void)
{
    int status;
    for (pid_t pid; (pid = wait(&status)) > 0;) {
        if (WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL)
            return pid;
        ck_assert_msg(status == 0, "process %d of the job ended with status %#x", pid, status);
    }
    return 0;
}

static void reap_all(void)
{
    while (reap_until_killed() != 0)
        continue;
}

/* The servers come first. */
static pid_t start_member(const struct job_plan *plan, struct board *board, int index, int restart,
                          void (*work)(struct worker *))
{
    pid_t pid = spawn();
    if (pid == 0 && index < plan->servers)
        run_server(plan, board, index);
    else if (pid == 0 && plan->workers_are_threads)
        run_worker_threads(plan, board, work);
    else if (pid == 0)
        run_worker(plan, board,
                   (struct worker){ .rank = index - plan->servers, .restart = restart }, false,
                   work);
    if (pid == 0)
        exit(EXIT_SUCCESS);
    if (index < plan->servers)
        board->pids.servers[index] = pid;
    return pid;
}

static void run_attached(const struct job_plan *plan, struct board *board)
{
    for (int restart = 0; restart <= plan->restarts; restart++) {
        for (int rank = 0; rank < plan->attached; rank++) {
            if (spawn() != 0)
                continue;
            run_worker(plan, board, (struct worker){ .rank = rank, .restart = restart }, true,
                       plan->attached_work);
            exit(EXIT_SUCCESS);
        }
        reap_all();
    }
}

struct job_plan job_nccl_plan(const char *hosts)
{
    return (struct job_plan){ .workers = (int)strlen(hosts),
                              .servers = 2,
                              .hosts = hosts,
                              .worker_gpus = true,
                              .local_reduce = "on" };
}

void job_run(struct job_plan plan, void (*work)(struct worker *worker))
{
    struct board *board =
        mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    ck_assert_ptr_ne(board, MAP_FAILED);
    pid_t pid = spawn();
    if (pid == 0) {
        run_scheduler(&plan, board);
        exit(EXIT_SUCCESS);
    }
    board->pids.scheduler = pid;
    while (!board->listening)
        usleep(1000);
    pid_t members[2 * JOB_MAX_MEMBERS] = { 0 };
    int restarts[2 * JOB_MAX_MEMBERS] = { 0 };
    int processes = plan.servers + (plan.workers_are_threads ? 1 : plan.workers);
    for (int i = plan.embeds ? plan.servers : 0; i < processes; i++)
        members[i] = start_member(&plan, board, i, 0, work);
    if (plan.attached > 0 && spawn() == 0) {
        run_attached(&plan, board);
        exit(EXIT_SUCCESS);
    }
    while ((pid = reap_until_killed()) != 0)
        for (int i = 0; plan.revives && i < plan.servers + plan.workers; i++)
            if (members[i] == pid)
                members[i] = start_member(&plan, board, i, ++restarts[i], work);
    munmap(board, sizeof(*board));
}

void job_meet_at(struct job_pids *pids, int arrivals)
{
    pids->meetings++;
    while (pids->meetings < arrivals)
        usleep(500);
}

struct sv_scheduler *job_scheduler_here(struct sv_node_opts *opts)
{
    *opts = (struct sv_node_opts)SV_NODE_OPTS_INIT;
    opts->scheduler = "127.0.0.1:0";
    opts->workers = opts->servers = 1;
    opts->van = job_van;
    struct sv_scheduler *scheduler;
    assert_ok(sv_scheduler_open(opts, &scheduler));
    opts->scheduler = sv_scheduler_address(scheduler);
    return scheduler;
}

struct sv_tensor *job_tensor(struct worker *worker, const char *name, enum sv_dtype dtype,
                             uint64_t elements, int keep)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.dtype = dtype;
    opts.axes = 1;
    opts.shape = &elements;
    opts.keep = keep;
    struct sv_tensor *tensor;
    assert_ok(sv_tensor_open(worker->node, name, &opts, &tensor));
    return tensor;
}

struct sv_item job_item(struct sv_tensor *tensor, void *data)
{
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = tensor;
    item.in = item.out = data;
    item.in_bytes = item.out_bytes = sv_tensor_bytes(tensor);
    return item;
}

struct sv_task *job_post(struct worker *worker, const struct sv_item *item)
{
    struct sv_task *task;
    assert_ok(sv_post(worker->node, item, 1, worker->stream, &task));
    return task;
}

void job_copy(struct worker *worker, bool on_gpu, void *to, const void *from, uint64_t bytes)
{
    if (!on_gpu) {
        memcpy(to, from, bytes);
        return;
    }
    /* A copy of pageable memory that waits for its stream holds up other threads' CUDA calls. */
    if (worker->is_thread)
        assert_ok(worker->gpu->ops->stream_sync(worker->gpu, worker->stream));
    struct sv_gpu_copy copy = { to, from, bytes, 1, bytes, bytes };
    assert_ok(worker->gpu->ops->copy(worker->gpu, worker->stream, &copy));
    assert_ok(worker->gpu->ops->stream_sync(worker->gpu, worker->stream));
}

struct sv_stats job_stats(struct worker *worker)
{
    struct sv_stats stats = { .size = sizeof(stats) };
    assert_ok(sv_node_stats(worker->node, &stats));
    return stats;
}

void job_await_reason(struct sv_task *task, const char *words)
{
    int status = sv_task_wait(task, 100);
    for (int i = 0; i < 200 && status == SV_ETIMEDOUT && !strstr(sv_last_error(), words); i++)
        status = sv_task_wait(task, 100);
    assert_fails(status, SV_ETIMEDOUT, words);
}

void assert_blames(enum sv_role role, int rank)
{
    int blamed = SV_UNSET;
    size_t count = sv_last_error_ranks(role, &blamed, 1);
    ck_assert_msg(count == 1 && blamed == rank, "%s %d is not the one blamed by: %s",
                  sv_role_name(role), rank, sv_last_error());
}
