/* A schedule: a small job, drawn from a seed, that works through faults on the simulated cluster.
 *
 * Workers run passes. They first agree on the pass's number, from which each derives the same list
 * of operations and every input, so any worker can tell what each result must be. A worker that
 * meets an error recovers, and a process that ends is started again. A schedule fails if:
 * - a result that is reported as a success is wrong, or belongs to another pass or version;
 * - a task ends twice, or changes its result;
 * - a buffer is touched after its task has ended;
 * - a call fails before any fault, or with a status that no fault explains;
 * - a call times out while the job has a scheduler;
 * - the job does not return to clean passes after the last fault, or does not end in good order. */
#ifndef SV_TESTS_SIM_SCHEDULE_SCHEDULE_H
#define SV_TESTS_SIM_SCHEDULE_SCHEDULE_H

#include "tests/sim/sim.h"

#define TIMEOUT_NS (60 * SV_NS_PER_S)

enum {
    MAX_WORKERS = 5,
    MAX_SERVERS = 3,
    MAX_PASSES = 256,
    SUM_TENSORS = 2,
    SET_TENSORS = 2,
    SET_WRITERS = 2,
    CHANNEL_DEPTH = 2,
    CHANNEL_FLOATS = 3000,
    OPERATION_KINDS = 15,
};

/* The versions of a tensor or set, as far as any worker has seen them. */
struct history {
    uint64_t versions[MAX_PASSES]; /* that each pass has made, or 0 */
    uint64_t newest;
};

/* What the test knows, and the members of a real job would not. */
struct job {
    /* Drawn from the seed. */
    uint64_t seed;
    int hosts, nics, rails, workers, servers, threads;
    const char *van, *local_reduce;
    bool embeds, has_channel, has_checkpoints, has_reader, has_gpus;
    uint64_t sum_counts[SUM_TENSORS], stored_count, set_counts[SET_TENSORS], weight_count;

    const char *folder; /* for checkpoints */
    int pass;           /* the last that workers have agreed on */
    int pass_limit; /* they pause after this one, so that a fault's slow effects cost no passes */
    int posts;      /* of operations, by all workers */
    int starts[MAX_WORKERS]; /* how many processes each worker has had */
    int server_starts;
    bool has_faults;
    bool has_cancelled_on_gpus; /* a collective, so far */
    bool dismisses_reader;      /* so that it has left before the workers do */
    bool is_calm;               /* the last fault and its effects are over */
    bool has_finished;          /* some worker has ended its last pass */
    bool is_over;               /* the scheduler has ended */
    bool has_stepped;           /* since the weights were last assigned or lost */
    bool has_saved;             /* the folder has a checkpoint */
    struct history stored, set;
    int results[MAX_PASSES][OPERATION_KINDS]; /* 1 minus a worker's status; 0 until there is one */
};

/* ---- job.c ---- */

extern struct job job;

/* folder is empty, and its name has the same length in every run. Returns the trace's hash. */
uint64_t schedule_run(uint64_t seed, const char *folder, bool verbose);

/* The options of the calling process's member. */
struct sv_node_opts member_opts(int rank);

/* Fail the schedule unless status is SV_OK, or a fault can explain it. Returns status. */
int vet(int status, const char *what);

/* The same for joining, which a restarted member may have to try again. */
int vet_joining(int status);

/* A size in floats: within a message, or one block, or several, or worth registering. */
uint64_t draw_count(uint64_t *generator);

/* ---- reader.c, server.c and worker.c ---- */

struct worker {
    struct sv_node *node;
    int rank, pass;
    int start;                    /* job.starts for its rank, until it is replaced */
    bool must_restore, has_saved; /* the weights, as all have agreed for this pass */
    struct sv_tensor *sums[SUM_TENSORS], *stored, *weights, *set_tensors[SET_TENSORS];
    struct sv_tensor *temporary;
    struct sv_set *set;
    struct sv_group *groups[2]; /* all workers; and all but worker 0, in reverse order */
    struct sv_channel *channel;
    struct buffer *retired;
    struct ending *endings;
};

/* These return true if the member has ended with the job, and false if it has to be restarted. */
bool reader_run(int rank);
bool server_run(int rank);
bool worker_run(int rank);

struct sv_channel_opts channel_opts(void);
int open_tensor(struct worker *worker, const char *name, uint64_t count, struct sv_tensor_opts opts,
                struct sv_tensor **tensor_p);

/* Returns false if the worker can never recover. */
bool worker_recover(struct worker *worker);

/* ---- buffers.c ---- */

struct buffer {
    float *data;
    uint64_t count;
    enum {
        PLAIN,
        REGISTERED,
        ALLOCATED
    } kind;
    struct buffer *next;
};

/* A buffer of a random kind, full of NaN. */
struct buffer *buffer_open(struct worker *worker, enum sv_memory memory, uint64_t count);

/* Its task has ended. A write to it from now on fails the schedule, and a read gets NaN. */
void buffer_retire(struct worker *worker, struct buffer *buffer);

/* Check and free all retired buffers but the newest `kept`. */
void buffers_check(struct worker *worker, int kept);

/* Every input and result is a ramp of whole numbers, on which float32 arithmetic is exact. */
struct ramp {
    int64_t first, slope;
};

void ramp_fill(float *data, uint64_t count, struct ramp ramp);
void ramp_expect(const float *data, uint64_t count, struct ramp ramp, const char *what);

/* ---- operations.c and pass.c ---- */

struct operation {
    const struct operation_kind *kind;
    uint64_t choice;       /* the same random bits on every worker */
    enum sv_memory memory; /* of its buffers, the same on every worker */
    int canceller;         /* the worker that cancels it, or -1 */
    struct sv_task *task;
    struct sv_task *earlier; /* one that task has to follow, with the same buffers */
    bool was_chained;        /* earlier makes its input, and still ran after the post */
    struct ending *ending;   /* if the task has a callback */
    struct buffer *buffers[2];
    uint64_t newest; /* for a pull: the version that was known to exist when it was posted */
};

struct operation_kind {
    const char *name;
    /* Leaves the task NULL if this worker has no part, or has done it. */
    int (*post)(struct worker *worker, struct operation *operation);
    void (*check)(struct worker *worker, const struct operation *operation); /* after a success */
    enum {
        NEVER,
        FOR_SOME, /* a cancel may leave some workers with a result */
        FOR_ALL,  /* it fails on all workers or on none */
    } cancelled;
    struct history *reads; /* for a pull */
    bool may_use_gpu;
    bool follows; /* it is posted whenever the kind before it is, with the same choice */
};

extern const struct operation_kind operation_kinds[OPERATION_KINDS];
extern const struct operation_kind *const set_pull_kind;

/* Free its tasks, which cancels those that still run, and retire its buffers. */
void operation_free(struct worker *worker, struct operation *operation);

enum outcome {
    CLEAN,
    RECOVERED,
    DROPPED, /* the worker cannot recover */
};

/* Run the worker's part of its current pass, and recover if that fails. */
enum outcome pass_run(struct worker *worker);

/* Once the node has left: check that each task's callback has run once, with the task's result. */
void endings_check(struct worker *worker);

#endif
