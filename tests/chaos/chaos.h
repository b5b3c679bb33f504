/* A worker and a server that scripts/chaos kills, stops and cuts off. They report on standard
 * output, a line for each event: the time, a word, and the rest. */
#ifndef SV_TESTS_CHAOS_CHAOS_H
#define SV_TESTS_CHAOS_CHAOS_H

#include <shardvan.h>
#include <stdbool.h>

enum {
    MESSAGE_FLOATS = 3000 /* of a request, and of an answer */
};

void say(const char *word, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Say what is wrong, and exit. */
_Noreturn void wrong(const char *what, const char *detail);

struct sv_channel_opts chaos_channel(void);
int chaos_work(const char *folder);

/* What the workers have agreed on for one pass. */
struct pass {
    int64_t number;
    int64_t recoveries; /* the most that a worker knows of */
    int absent;         /* the worker that leaves the others' streams parked, or -1 */
};

/* The GPU mode. NULL unless the program has gpu.c. */
extern const struct chaos_gpu {
    int (*probe)(void);                                        /* whether GPU 0 and NCCL open */
    int (*run)(struct sv_node *node, const struct pass *pass); /* its part of a pass */
    void (*close)(void);                                       /* before the node closes */
} * chaos_gpu;

/* A buffer that shows whether anything writes to it between the tasks that use it. */
struct guarded {
    float *data;
    uint64_t count;
    bool is_shared; /* from sv_alloc */
};

/* Check the buffer, or make it, and fill it with value plus a little for each element. */
void guarded_fill(struct sv_node *node, struct guarded *buffer, float value);
void guarded_expect(const struct guarded *buffer, float value, float slope, const char *what);

/* Its task has ended. After a failure it is watched for good. */
void guarded_release(struct sv_node *node, struct guarded *buffer, bool failed);
void guarded_check_retired(void);

#endif
