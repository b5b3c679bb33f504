/* Trials of scale. Each is a job on this host, with a process for every node. */
#ifndef SV_TESTS_SCALE_SCALE_H
#define SV_TESTS_SCALE_SCALE_H

#include <shardvan.h>
#include <stdbool.h>
#include <sys/types.h>

#define JOB_MAX_NODES 512

/* In memory that all processes of the job share. */
struct job {
    int workers, servers;
    const char *van, *local_reduce;
    int variant;                   /* the trial's own */
    pid_t pids[1 + JOB_MAX_NODES]; /* the scheduler, the servers, the workers */
    char address[64];
    _Atomic bool listening;
    double began_s;
    double findings[JOB_MAX_NODES]; /* the trial's own */
};

/* Run work in every worker. Returns whether every process ended well; *job is then as they left
 * it. */
bool job_run(struct job *job, void (*work)(struct job *job, struct sv_node *node));

struct usage {
    uint64_t resident_kib;
    int descriptors;
    double cpu_s;
};

/* Of the process at this index of pids. */
struct usage job_usage(const struct job *job, int index);
void job_print_name(const struct job *job, int index);

double now_s(void);

/* These end the process, and so the trial, on a failure. */
void must(int status);
#define expect(holds, what) ((holds) ? (void)0 : fail_expecting(what))
_Noreturn void fail_expecting(const char *what);
void *must_allocate(uint64_t bytes);
struct sv_tensor *open_vector(struct sv_node *node, const char *name, enum sv_dtype dtype,
                              uint64_t elements, int keep);
void run_items(struct sv_node *node, const struct sv_item *items, size_t count);

struct sv_item item_in_place(struct sv_tensor *tensor, enum sv_action action, void *data);

/* Each prints its figures, and returns whether they are within its bounds. */
bool try_large(const char *van);
bool try_many(const char *van);
bool try_nodes(const char *van);
bool try_soak(const char *van);
bool try_idle(const char *van);

#endif
