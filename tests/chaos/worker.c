/* The worker: it runs every kind of operation in passes, checks each result that is called a
 * success, and recovers from each failure. SIGUSR1 makes it compute for three heartbeat limits,
 * SIGUSR2 makes it do without the scheduler, SIGHUP makes it stay away from a collective on GPUs,
 * and SIGTERM ends the job. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "tests/chaos/chaos.h"

enum part {
    SUM_LARGE, /* needs every member */
    SUM_SMALL,
    STEP,
    PUBLISH,
    FETCH,
    ALL_REDUCE,
    PARTS,
};

enum {
    LARGE = 300000,
    MEDIUM = 60000,
    SMALL = 100,
    MAX_SERVERS = 8,
};

struct worker {
    struct sv_node *node;
    const char *folder;
    int rank, workers, servers;
    struct sv_tensor *tensors[PARTS];
    struct sv_group *all;
    struct sv_channel *channel;
    struct guarded buffers[2][PARTS]; /* plain and shared take turns */
    struct sv_task *tasks[PARTS];
    struct pass pass;
    bool ends, is_alone; /* as all have agreed */
    uint64_t published;  /* the version of this pass, once it has committed */
};

const struct chaos_gpu *chaos_gpu;

static volatile sig_atomic_t asked[NSIG];

static void note_signal(int number)
{
    asked[number] = true;
}

static void must(int status)
{
    if (status != SV_OK) {
        say("refused", "%s", sv_last_error());
        exit(1);
    }
}

static int report(int status)
{
    if (status == SV_OK)
        return status;
    char blamed[256] = "-";
    int ranks[MAX_SERVERS];
    for (enum sv_role role = SV_ROLE_WORKER; role <= SV_ROLE_SERVER; role++)
        for (size_t i = sv_last_error_ranks(role, ranks, MAX_SERVERS); i-- > 0 && i < MAX_SERVERS;)
            snprintf(blamed + strlen(blamed), sizeof(blamed) - strlen(blamed), ",%s%d",
                     role == SV_ROLE_WORKER ? "worker" : "server", ranks[i]);
    say("failed", "%s %s %s", sv_status_name(status), blamed, sv_last_error());
    return status;
}

static struct sv_tensor *open_tensor(struct worker *worker, const char *name, uint64_t count,
                                     int keep, const struct sv_optimizer *optimizer)
{
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    opts.axes = 1;
    opts.shape = &count;
    opts.keep = keep;
    opts.optimizer = optimizer;
    struct sv_tensor *tensor;
    /* A restarted worker asks the servers, of which another may just be dying. */
    int status;
    while ((status = sv_tensor_open(worker->node, name, &opts, &tensor)) == SV_EPEERLOST &&
           sv_last_error_ranks(SV_ROLE_SERVER, NULL, 0) > 0)
        report(status);
    must(status);
    return tensor;
}

static void open_all(struct worker *worker)
{
    static const uint64_t counts[PARTS] = { LARGE, SMALL, MEDIUM, MEDIUM, MEDIUM, MEDIUM };
    /* The buffer then stays equal to a constant gradient, and shows if it has been lost. */
    struct sv_optimizer sgd = SV_SGD_INIT;
    sgd.lr = 1;
    sgd.momentum = sgd.dampening = 0.5;
    worker->tensors[SUM_LARGE] = open_tensor(worker, "large", LARGE, 0, NULL);
    worker->tensors[SUM_SMALL] = open_tensor(worker, "small", SMALL, 0, NULL);
    worker->tensors[STEP] = open_tensor(worker, "saved/weights", MEDIUM, 1, &sgd);
    worker->tensors[PUBLISH] = worker->tensors[FETCH] =
        open_tensor(worker, "news", MEDIUM, 1, NULL);
    must(sv_group_open(worker->node, NULL, 0, &worker->all));
    for (int i = 0; i < 2 * PARTS; i++)
        worker->buffers[i % 2][i / 2] =
            (struct guarded){ .count = counts[i / 2], .is_shared = i % 2 };
}

static int checkpoint(struct worker *worker, bool loads)
{
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    opts.prefix = "saved/";
    struct sv_task *task;
    int status = (loads ? sv_node_load : sv_node_save)(worker->node, worker->folder, &opts, &task);
    return status == SV_OK ? sv_task_finish(task) : status;
}

static int agree(struct worker *worker, bool wants_load, bool *loads_p)
{
    int64_t values[] = { worker->pass.number + 1, asked[SIGTERM],
                         asked[SIGUSR2],          wants_load,
                         worker->pass.recoveries, asked[SIGHUP] ? worker->rank : -1 };
    struct sv_collective highest = SV_COLLECTIVE_INIT;
    highest.dtype = SV_INT64;
    highest.op = SV_OP_MAX;
    highest.count = sizeof(values) / sizeof(values[0]);
    highest.in = highest.out = values;
    struct sv_task *task;
    int status = sv_group_post(worker->all, &highest, &task);
    if (status == SV_OK && (status = sv_task_finish(task)) == SV_OK) {
        worker->pass = (struct pass){ values[0], values[4], (int)values[5] };
        worker->ends = values[1] != 0;
        worker->is_alone = values[2] != 0;
        *loads_p = values[3] != 0;
    }
    return status;
}

static struct guarded *buffer_of(struct worker *worker, enum part part)
{
    return &worker->buffers[(worker->pass.number + worker->rank + part) % 2][part];
}

static float pass_value(const struct worker *worker)
{
    return (float)(worker->pass.number % 10000);
}

static int post(struct worker *worker, enum part part)
{
    struct guarded *buffer = buffer_of(worker, part);
    guarded_fill(worker->node, buffer,
                 part == STEP ? 1 : pass_value(worker) + (float)(worker->rank + part));
    struct sv_collective sum = SV_COLLECTIVE_INIT;
    sum.count = buffer->count;
    sum.in = sum.out = buffer->data;
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = worker->tensors[part];
    item.action = part == PUBLISH ? SV_PUSH : part == FETCH ? SV_PULL : SV_PUSH_PULL;
    item.in = item.out = buffer->data;
    item.in_bytes = item.out_bytes = buffer->count * sizeof(float);
    int status = part == ALL_REDUCE ? sv_group_post(worker->all, &sum, &worker->tasks[part])
                                    : sv_post(worker->node, &item, 1, NULL, &worker->tasks[part]);
    if (status != SV_OK)
        guarded_release(worker->node, buffer, false);
    return status;
}

static void check(struct worker *worker, enum part part)
{
    const struct guarded *buffer = buffer_of(worker, part);
    float workers = (float)worker->workers;
    float term = pass_value(worker) + (float)(part == FETCH ? PUBLISH : part);
    uint64_t steps = 0;
    if (part == STEP) {
        must(sv_tensor_steps(worker->tensors[STEP], &steps));
        guarded_expect(buffer, -workers * (float)steps, -workers * (float)steps, "the weights");
    } else if (part != FETCH || sv_task_version(worker->tasks[FETCH], 0) == worker->published) {
        if (part != PUBLISH)
            guarded_expect(buffer, workers * term + workers * (workers - 1) / 2, workers, "a sum");
    } else {
        guarded_expect(buffer, buffer->data[0], workers, "an earlier version");
    }
    if (part == PUBLISH)
        worker->published = sv_task_version(worker->tasks[PUBLISH], 0);
}

static int finish(struct worker *worker, enum part part)
{
    if (worker->tasks[part] == NULL)
        return SV_OK;
    int status = sv_task_wait(worker->tasks[part], SV_WAIT_DEFAULT);
    if (status == SV_ETIMEDOUT)
        wrong("a task hangs", sv_last_error());
    if (status == SV_OK)
        check(worker, part);
    else if (status != SV_ECANCELED)
        report(status);
    sv_task_free(worker->tasks[part]);
    worker->tasks[part] = NULL;
    guarded_release(worker->node, buffer_of(worker, part), status != SV_OK);
    return status;
}

/* In every fifth pass, one worker cancels one of the sums, which is no reason to recover. */
static int run_store(struct worker *worker)
{
    int status = SV_OK;
    worker->published = 0;
    for (enum part part = 0; part < PARTS && status == SV_OK; part++)
        status = report(post(worker, part));
    static const enum part sums[] = { SUM_LARGE, SUM_SMALL, ALL_REDUCE };
    enum part cancelled = worker->pass.number % 5 == 0 ? sums[worker->pass.number % 3] : PARTS;
    if (status == SV_OK && cancelled < PARTS &&
        worker->pass.number / 15 % worker->workers == worker->rank) {
        usleep((useconds_t)(worker->pass.number * 7919 % 1500));
        sv_task_cancel(worker->tasks[cancelled]);
    }
    for (enum part part = 0; part < PARTS && status == SV_OK; part++) {
        status = finish(worker, part);
        status = status == SV_ECANCELED && part == cancelled ? SV_OK : status;
    }
    return status;
}

static int run_exchange(struct worker *worker)
{
    static float request[MESSAGE_FLOATS];
    struct sv_channel_opts opts = chaos_channel();
    int status = worker->channel == NULL
                     ? sv_channel_open(worker->node, "messages", &opts, &worker->channel)
                     : SV_OK;
    float value = pass_value(worker) + (float)worker->rank;
    for (size_t i = 0; i < MESSAGE_FLOATS; i++)
        request[i] = value;
    struct sv_parcel parcel = { 1, SV_EVERY, SV_FLOAT32, 1, { MESSAGE_FLOATS }, request };
    if (status == SV_OK)
        status = sv_channel_call(worker->channel, 0, &parcel, 1, NULL, 0, NULL);
    if (status == SV_OK)
        status = sv_channel_wait(worker->channel, 0, SV_WAIT_DEFAULT);
    for (int server = 0; server < worker->servers && status == SV_OK; server++) {
        const struct sv_parcel *answer;
        size_t count;
        status = sv_channel_received(worker->channel, 0, server, &answer, &count);
        if (status == SV_OK)
            guarded_expect(&(struct guarded){ answer->data, MESSAGE_FLOATS, false },
                           value + (float)server, 0, "an answer");
    }
    return status;
}

static void compute(void)
{
    const char *limit = getenv("SHARDVAN_HEARTBEAT");
    time_t until = time(NULL) + 1 + (time_t)(3 * strtod(limit != NULL ? limit : "20", NULL));
    while (time(NULL) < until)
        continue;
    asked[SIGUSR1] = false;
    say("computed", "%s", "");
}

static int run_pass(struct worker *worker, bool *wants_load_p)
{
    bool loads = false;
    if (asked[SIGUSR1])
        compute();
    int status = report(agree(worker, *wants_load_p, &loads));
    if (status == SV_OK && loads)
        status = report(checkpoint(worker, true));
    if (status == SV_OK) {
        status = run_store(worker);
        *wants_load_p = status == SV_EVERSION;
    }
    if (status == SV_OK)
        status = report(run_exchange(worker));
    if (status == SV_OK && chaos_gpu != NULL)
        status = report(chaos_gpu->run(worker->node, &worker->pass));
    if (status == SV_OK && !worker->is_alone && (worker->pass.number % 7 == 0 || worker->ends))
        status = report(checkpoint(worker, false));
    if (status == SV_ETIMEDOUT)
        wrong("a call hangs", sv_last_error());
    return status;
}

static void recover(struct worker *worker)
{
    int status;
    do {
        status = report(sv_node_recover(worker->node));
        if (status == SV_ETIMEDOUT)
            wrong("a recovery hangs", sv_last_error());
    } while (status != SV_OK && sv_last_error_ranks(SV_ROLE_SERVER, NULL, 0) > 0);
    for (enum part part = 0; part < PARTS; part++)
        finish(worker, part);
    sv_channel_close(worker->channel);
    worker->channel = NULL;
    worker->pass.recoveries++;
    guarded_check_retired();
    must(status);
}

int chaos_work(const char *folder)
{
    static struct worker worker;
    static const float zeros[MEDIUM];
    const int signals[] = { SIGTERM, SIGUSR1, SIGUSR2, SIGHUP };
    for (size_t i = 0; i < sizeof(signals) / sizeof(signals[0]); i++)
        signal(signals[i], note_signal);
    must(sv_node_open(NULL, &worker.node));
    say("joined", "%s", "");
    worker.folder = folder;
    worker.rank = sv_node_rank(worker.node);
    worker.workers = sv_node_workers(worker.node);
    worker.servers = sv_node_servers(worker.node);
    open_all(&worker);
    struct sv_task *task;
    if (sv_node_restarted(worker.node)) {
        recover(&worker);
    } else {
        must(sv_assign(worker.tensors[STEP], zeros, sizeof(zeros), &task));
        must(sv_task_finish(task));
        must(checkpoint(&worker, false));
    }
    for (bool wants_load = false;;) {
        if (run_pass(&worker, &wants_load) != SV_OK) {
            recover(&worker);
            continue;
        }
        say(worker.is_alone ? "alone" : "passed", "%lld", (long long)worker.pass.number);
        if (worker.ends)
            break;
    }
    guarded_check_retired();
    if (chaos_gpu != NULL)
        chaos_gpu->close();
    sv_node_close(worker.node);
    return 0;
}
