/* A whole job for one test: the scheduler, each server and each worker in a process of its own. */
#ifndef SV_TESTS_SUPPORT_JOB_H
#define SV_TESTS_SUPPORT_JOB_H

#include <shardvan.h>
#include <sys/types.h>

#include "src/device/gpu.h"
#include "tests/support/suite.h"

#define JOB_MAX_MEMBERS 8

struct worker;
struct server;

struct job_plan {
    int workers, servers;
    const char *hosts; /* a letter for each worker; servers are then on a host of their own */
    bool worker_gpus, server_gpus; /* all on GPU 0 */
    bool embeds;                   /* the first workers have the servers in their processes */
    bool workers_are_threads;      /* of one process, each with its node */
    const char *local_reduce;
    int threads;
    uint64_t heartbeat_ms;
    uint64_t timeout_ms;                  /* of workers and servers; default 60 s */
    void (*serve)(struct server *server); /* run in every server, before it waits for the workers */
    void (*configure)(struct sv_node_opts *opts, enum sv_role role, int rank);
    int attached;      /* workers in a group that attaches, and runs attached_work */
    int restarts;      /* of that group, each when all its processes have ended */
    int server_status; /* that sv_server_wait gives */
    bool revives;      /* a worker or server that is killed is started again */
    void (*attached_work)(struct worker *worker);
};

/* In memory that all processes of the job share. */
struct job_pids {
    pid_t scheduler, servers[JOB_MAX_MEMBERS], workers[JOB_MAX_MEMBERS];
    pid_t attached[JOB_MAX_MEMBERS];
    _Atomic int meetings;
};

/* What a worker of the job sees. */
struct worker {
    struct sv_node *node;
    struct sv_node_opts opts;
    int rank, workers;
    bool is_thread;
    int restart; /* how often it, or its attached group, has been started before */
    struct sv_gpu *gpu;
    void *stream;
    struct job_pids *pids;
    int met;
};

/* What a plan's serve sees. */
struct server {
    struct sv_server *server; /* set it to NULL after closing it */
    int rank, workers, servers;
    struct sv_gpu *gpu;
    void *stream;
    struct job_pids *pids;
    int met;
};

/* The van of every job, from the program's argument. */
extern const char *job_van;

/* Sets job_van. Returns false, having said why, if this machine cannot run it. */
bool job_choose_van(int argc, char **argv);

/* A plan's `configure`, for tests that count registrations. With several NICs, the library's own
 * slabs are registered on each only when a transfer first takes its lane. */
void job_choose_one_nic(struct sv_node_opts *opts, enum sv_role role, int rank);

/* Open in this process the scheduler of one worker and one server. They join with *opts. */
struct sv_scheduler *job_scheduler_here(struct sv_node_opts *opts);

/* Two servers, and GPU workers on these hosts that reduce through NCCL. */
struct job_plan job_nccl_plan(const char *hosts);

/* Run work in every worker, and assert that each process ends well or by SIGKILL. */
void job_run(struct job_plan plan, void (*work)(struct worker *worker));

/* Wait, without the scheduler, until `count` more arrivals have been made. member is a worker or a
 * server. One that misses a meeting can take part in no later one. */
#define job_meet(member, count) job_meet_at((member)->pids, (member)->met += (count))
void job_meet_at(struct job_pids *pids, int arrivals);

struct sv_tensor *job_tensor(struct worker *worker, const char *name, enum sv_dtype dtype,
                             uint64_t elements, int keep);

/* A summing push_pull in place, in host memory. */
struct sv_item job_item(struct sv_tensor *tensor, void *data);

struct sv_task *job_post(struct worker *worker, const struct sv_item *item);
struct sv_stats job_stats(struct worker *worker);

/* Copy and wait. on_gpu says whether either side is in the worker's GPU. */
void job_copy(struct worker *worker, bool on_gpu, void *to, const void *from, uint64_t bytes);

/* Let waits for the task time out until one gives this reason. On a slow machine the first ones
 * may end before links are up, posts have arrived or a server has explained itself. */
void job_await_reason(struct sv_task *task, const char *words);

/* The last error blames this rank of the role, and no other. */
void assert_blames(enum sv_role role, int rank);

#endif
