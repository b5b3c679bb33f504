/* For the tests of collectives on GPU memory: every way in which a group's members can be placed.
 *
 * Each program is built twice: for a real GPU, and with the stand-ins. Its argument names the van.
 * A process takes a second or more to start CUDA, so one job for each placement runs all of a
 * program's checks. CK_RUN_CASE picks a placement, and CK_RUN_CHECK a check. */
#ifndef SV_TESTS_COLLECTIVE_PLACEMENTS_H
#define SV_TESTS_COLLECTIVE_PLACEMENTS_H

#include "tests/collective/exercise.h"
#include "tests/device/rig.h"

struct placement {
    const char *name;
    const char *hosts;   /* a letter for each worker */
    const char *members; /* of the group, in its order: all workers */
    const char *local_reduce;
    bool embeds;      /* a server in each worker, as with PyTorch; otherwise one on another host */
    bool are_threads; /* of one process */
    bool refuses_ipc; /* on the stand-in only */
    bool has_one_connection; /* all of a process's streams share a hardware queue */
    bool is_extra;           /* a real GPU runs it only when it is picked, to save time */
    bool takes_large_calls;  /* which are too slow for all placements */
};

extern const struct placement *placement; /* of the running test */

struct job_plan placement_plan(void);

/* Whether starting NCCL anew takes a second, so that a check should try fewer failures. */
bool placement_restarts_slowly(void);

/* Run test once for each placement. Returns main's status. */
int placements_run(int argc, char **argv, const char *name, void (*test)(void));

struct check {
    const char *name;
    /* The team has all workers and has run a call. The check leaves it usable. */
    void (*run)(struct worker *worker, const struct team *team);
    bool needs_processes; /* it waits for the whole GPU, and so for other threads' streams */
};
#define CHECK(function, ...)                                                                       \
    {                                                                                              \
        .name = #function, .run = function, __VA_ARGS__                                            \
    }

/* Run a job whose workers go through the checks, up to one with no name, and meet after each. */
void checks_run(struct job_plan plan, const struct check *checks);

/* Fail the test, with this name, unless the process is through or calls this again in a minute,
 * or in the seconds of CK_DEFAULT_TIMEOUT. */
void check_begin(const char *name);

#define GPU_KINDS (SV_GATHER + 1) /* the kinds that are enqueued whole come first */

/* A group's first call meets the other members on the host; this makes it. */
struct team team_warm(struct worker *worker, const char *ranks);

/* Close a group of all workers when none has a stream parked, since that frees GPU memory. */
void team_close(struct worker *worker, const struct team *team);

void exercise_post(const struct team *team, struct exercise *exercise);

/* Post it once more, and return the error of the post or else the task's result. */
int exercise_try(const struct team *team, const struct exercise *exercise);

/* Open one of each kind, drawn from the seed. */
void exercises_open(struct worker *worker, const struct team *team,
                    struct exercise exercises[GPU_KINDS], uint64_t count, uint64_t seed);

/* Post the exercises while the worker's stream is captured. Returns the graph. */
void *exercises_capture(struct worker *worker, const struct team *team, struct exercise *exercises,
                        size_t count);

void graph_launch(struct worker *worker, void *graph);
void graph_close(struct worker *worker, void *graph);

/* Keep the worker's stream busy until it is let go. For use in a check. */
void stream_hold(struct worker *worker);
void stream_let_go(void);

void stream_sync(struct worker *worker, void *stream);

/* Assert that the work now on the stream stays unfinished for a while. */
void assert_stream_waits(struct worker *worker, void *stream);

/* It waits for every stream, and meanwhile holds up the CUDA calls of other threads. */
void gpu_free_something(struct worker *worker);

#endif
