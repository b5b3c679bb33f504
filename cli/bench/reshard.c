/* `shardvan bench reshard`: time a weight sync from one layout to another, then check one. */
#include <shardvan/set.h>
#include <stdio.h>
#include <stdlib.h>

#include "cli/bench/model_report.h"
#include "cli/bench/shards.h"
#include "src/base/dtype.h"
#include "src/base/error.h"
#include "src/base/util.h"
#include "src/layout/layout.h"

static const char help[] =
    "Usage: shardvan bench reshard -w W -s S (--bytes N | --model FILE) [OPTION...]\n"
    "\n"
    "Time a weight sync from one layout to another, and check every byte that arrives.\n"
    "Starts a job on this host, or joins the one that SHARDVAN_SCHEDULER names.\n"
    "\n"
    "  -w, --workers W           workers; a job that is joined needs neither -w nor -s\n"
    "  -s, --servers S           servers\n"
    "  --bytes N                 move one matrix of this size; 256M is 8192 x 8192\n"
    "  --dtype TYPE              its type (default: float32)\n"
    "  --model FILE              move a safetensors file, or a model's folder\n"
    "  --from LAYOUT             by default from rows over the first two thirds of the\n"
    "  --to LAYOUT               workers to columns over the others: with -w 6, from\n"
    "                            0-3:S0 to 4-5:S1. A cut of an axis that a tensor\n"
    "                            lacks cuts its last axis; scalars are replicated\n"
    "  --out-dtype TYPE          float32, float16 or bfloat16: what tensors of those\n"
    "                            types arrive as\n"
    "  --keep N                  0 (default): one push_pull, and nothing is stored.\n"
    "                            Else publish a set of N versions, then pull it\n"
    "  --memory shared|plain     buffers from sv_alloc (default), or from malloc or\n"
    "                            cudaMalloc\n"
    "  --device cpu|cuda[:N]     where they are; without N, SHARDVAN_GPU, else 0\n"
    "  --server-device cpu|cuda  where the servers that this command starts copy\n"
    "  --van auto|rdma|shm|tcp\n"
    "  --rounds N                timed rounds (default: a second or two, at least 5)\n"
    "  --json                    print one JSON object\n";

enum {
    DEFAULT_TEXT_BYTES = 32,
};

/* The sources or the destinations. */
struct side {
    const char *text;
    char default_text[DEFAULT_TEXT_BYTES];
    struct sv_layout *layout;
    struct sv_bench_shards shards;
};

struct reshard {
    struct sv_bench_model model;
    struct side from, to;
    struct sv_bench_memory memory;
    struct sv_item *pushes, *pulls; /* one for each tensor, or NULL if this worker makes none */
    uint64_t version;
};

static const char *default_layout(int workers, bool to, char text[DEFAULT_TEXT_BYTES])
{
    int readers = sv_max(workers / 3, 1), writers = sv_max(workers - readers, 1);
    if (to)
        snprintf(text, DEFAULT_TEXT_BYTES, "%d-%d:S1", workers - readers, workers - 1);
    else
        snprintf(text, DEFAULT_TEXT_BYTES, "0-%d:S0", writers - 1);
    return text;
}

/* workers is SV_UNSET if the job is yet to tell. */
static int parse_layout(const char *what, const char *text, int workers,
                        struct sv_layout **layout_p)
{
    if (sv_layout_parse(text, layout_p) != SV_OK)
        return sv_fail_within("%s", what);
    const struct sv_layout_facts *facts = sv_layout_facts(*layout_p);
    if (facts->op != SV_OP_COPY)
        return sv_fail(SV_EINVAL, "%s %s is partial; use S and R, or time a sum with bench sync",
                       what, text);
    int last = facts->ranks[facts->rank_count - 1];
    if (workers != SV_UNSET && last >= workers)
        return sv_fail(SV_EINVAL, "%s %s names worker %d, but the job has %d; give -w %d", what,
                       text, last, workers, last + 1);
    return SV_OK;
}

static int check_options(const struct sv_bench_options *options)
{
    int rc = sv_bench_model_check_options(options);
    if (rc != SV_OK)
        return rc;
    if (options->out_dtype != SV_UNSET && sv_dtype_accumulator(options->out_dtype) != SV_FLOAT32)
        return sv_fail(SV_EINVAL, "--out-dtype is %s; give float32, float16 or bfloat16",
                       sv_dtype_name(options->out_dtype));
    if ((options->from == NULL) != (options->to == NULL))
        return sv_fail(SV_EINVAL, "give both --from and --to, or neither");
    if (options->from == NULL)
        return SV_OK;
    struct sv_layout *from = NULL, *to = NULL;
    rc = parse_layout("--from", options->from, options->workers, &from);
    if (rc == SV_OK)
        rc = parse_layout("--to", options->to, options->workers, &to);
    sv_layout_free(to);
    sv_layout_free(from);
    return rc;
}

static int plan_side(const struct sv_bench_options *options, struct reshard *reshard,
                     struct side *side, int workers, int rank)
{
    bool to = side == &reshard->to;
    const char *what = to ? "--to" : "--from", *text = to ? options->to : options->from;
    if (text == NULL)
        text = default_layout(workers, to, side->default_text);
    side->text = text;
    int rc = parse_layout(what, text, workers, &side->layout);
    if (rc == SV_OK &&
        sv_bench_shards_open(&reshard->model, text, to ? options->out_dtype : SV_UNSET, rank,
                             &side->shards) != SV_OK)
        rc = sv_fail_within("%s", what);
    return rc;
}

static int plan(const struct sv_bench_options *options, struct reshard *reshard, int workers,
                int rank)
{
    int rc = sv_bench_model_open(options, true, &reshard->model);
    if (rc == SV_OK)
        rc = plan_side(options, reshard, &reshard->from, workers, rank);
    if (rc == SV_OK)
        rc = plan_side(options, reshard, &reshard->to, workers, rank);
    if (rc != SV_OK || options->out_dtype == SV_UNSET)
        return rc;
    for (size_t i = 0; i < reshard->model.count; i++)
        if (sv_dtype_accumulator(reshard->model.tensors[i].dtype) == SV_FLOAT32)
            return SV_OK;
    return sv_fail(SV_EINVAL, "no tensor is float32, float16 or bfloat16, so --out-dtype converts "
                              "nothing; leave it out");
}

static void side_close(struct side *side, struct sv_bench_memory *memory)
{
    sv_bench_free(memory, side->shards.buffer);
    sv_bench_shards_close(&side->shards);
    sv_layout_free(side->layout);
}

static void reshard_close(struct reshard *reshard)
{
    free(reshard->pulls);
    free(reshard->pushes);
    side_close(&reshard->to, &reshard->memory);
    side_close(&reshard->from, &reshard->memory);
    sv_bench_memory_close(&reshard->memory);
    sv_bench_model_close(&reshard->model);
}

/* The default layouts fit any tensor, so one worker stands for any number. */
static int check_files(const struct sv_bench_options *options)
{
    struct reshard reshard = { 0 };
    int rc = plan(options, &reshard, options->from != NULL ? options->workers : 1, 0);
    reshard_close(&reshard);
    return rc;
}

static bool has_rank(const struct side *side, int rank)
{
    const struct sv_layout_facts *facts = sv_layout_facts(side->layout);
    for (int i = 0; i < facts->rank_count; i++)
        if (facts->ranks[i] == rank)
            return true;
    return false;
}

/* If the servers keep no version, only writers get the result, so every reader must be one. */
static bool writes(const struct reshard *reshard, int keep, int rank)
{
    return has_rank(&reshard->from, rank) || (keep == 0 && has_rank(&reshard->to, rank));
}

static struct sv_item make_item(const struct reshard *reshard, size_t index,
                                struct sv_tensor *tensor, enum sv_action action)
{
    struct sv_item item = SV_ITEM_INIT;
    item.tensor = tensor;
    item.action = action;
    item.memory = reshard->memory.kind;
    if (action & SV_PUSH) {
        const struct sv_bench_shard *in = &reshard->from.shards.shards[index];
        item.in = reshard->from.shards.buffer + in->offset;
        item.in_bytes = in->bytes;
        item.in_layout = in->layout;
    }
    if (action & SV_PULL) {
        const struct sv_bench_shard *out = &reshard->to.shards.shards[index];
        item.out = reshard->to.shards.buffer + out->offset;
        item.out_bytes = out->bytes;
        item.out_layout = out->layout;
        item.out_dtype = (int)out->dtype;
    }
    return item;
}

static int open_items(struct reshard *reshard, struct sv_tensor_opts *opts)
{
    struct sv_node *node = reshard->memory.node;
    size_t count = reshard->model.count;
    bool pushes = writes(reshard, opts->keep, sv_node_rank(node));
    bool pulls = opts->keep > 0 && has_rank(&reshard->to, sv_node_rank(node));
    reshard->pushes = pushes ? calloc(count, sizeof(struct sv_item)) : NULL;
    reshard->pulls = pulls ? calloc(count, sizeof(struct sv_item)) : NULL;
    if ((pushes && reshard->pushes == NULL) || (pulls && reshard->pulls == NULL))
        return sv_fail_memory();
    for (size_t i = 0; i < count; i++) {
        struct sv_tensor *tensor;
        int rc = sv_bench_model_tensor(&reshard->model, i, node, opts, &tensor);
        if (rc != SV_OK)
            return rc;
        if (pushes)
            reshard->pushes[i] =
                make_item(reshard, i, tensor, opts->keep > 0 ? SV_PUSH : SV_PUSH_PULL);
        if (pulls)
            reshard->pulls[i] = make_item(reshard, i, tensor, SV_PULL);
    }
    return SV_OK;
}

static int open_tensors(struct reshard *reshard, int keep)
{
    struct sv_node *node = reshard->memory.node;
    int *writers = calloc((size_t)sv_node_workers(node), sizeof *writers);
    if (writers == NULL)
        return sv_fail_memory();
    struct sv_tensor_opts opts = SV_TENSOR_OPTS_INIT;
    struct sv_set_opts set = SV_SET_OPTS_INIT;
    for (int rank = 0; rank < sv_node_workers(node); rank++)
        if (writes(reshard, keep, rank))
            writers[set.writer_count++] = rank;
    opts.keep = set.keep = keep;
    opts.writers = set.writers = writers;
    opts.writer_count = set.writer_count;
    int rc = keep > 0 ? sv_set_open(node, "<the model>", &set, &opts.set) : SV_OK;
    if (rc == SV_OK)
        rc = open_items(reshard, &opts);
    free(writers);
    return rc;
}

static int allocate(struct sv_bench_shards *shards, struct sv_bench_memory *memory)
{
    void *buffer = NULL;
    int rc = sv_bench_alloc(memory, shards->span, &buffer);
    shards->buffer = buffer;
    return rc;
}

static int reshard_open(const struct sv_bench_options *options, struct sv_node *node,
                        struct reshard *reshard)
{
    int rc = plan(options, reshard, sv_node_workers(node), sv_node_rank(node));
    if (rc == SV_OK)
        rc = sv_bench_memory_open(options, node, NULL, &reshard->memory);
    if (rc == SV_OK)
        rc = allocate(&reshard->from.shards, &reshard->memory);
    if (rc == SV_OK)
        rc = allocate(&reshard->to.shards, &reshard->memory);
    if (rc == SV_OK)
        rc = sv_bench_shards_fill(&reshard->from.shards, &reshard->memory);
    return rc == SV_OK ? open_tensors(reshard, options->keep) : rc;
}

static int post(struct reshard *reshard, const struct sv_item *items)
{
    if (items == NULL)
        return SV_OK;
    struct sv_task *task;
    int rc =
        sv_post(reshard->memory.node, items, reshard->model.count, reshard->memory.stream, &task);
    return rc == SV_OK ? sv_task_finish(task) : rc;
}

static int sync_weights(void *context)
{
    struct reshard *reshard = context;
    reshard->version++;
    for (size_t i = 0; reshard->pulls != NULL && i < reshard->model.count; i++)
        reshard->pulls[i].version = reshard->version;
    int rc = post(reshard, reshard->pushes);
    return rc == SV_OK ? post(reshard, reshard->pulls) : rc;
}

static int run(const struct sv_bench_options *options, struct sv_node *node)
{
    struct reshard reshard = { 0 };
    struct sv_bench_timing timing = { 0 };
    struct sv_bench_round round = { .node = node, .run = sync_weights, .context = &reshard };
    int rc = reshard_open(options, node, &reshard);
    if (rc == SV_OK)
        rc = sv_bench_time(&round, options->rounds, &timing);
    if (rc == SV_OK)
        rc = sv_bench_shards_poison(&reshard.to.shards, &reshard.memory);
    if (rc == SV_OK)
        rc = sv_bench_run_once(&round);
    struct sv_bench_moved moved = { &reshard.model, reshard.from.text, reshard.to.text };
    if (rc == SV_OK)
        rc = sv_bench_conclude_model(
            options, node, &timing, &moved,
            sv_error_of(sv_bench_shards_verify(&reshard.to.shards, &reshard.memory)));
    free(timing.workers);
    reshard_close(&reshard);
    return rc;
}

const struct sv_bench sv_bench_reshard = {
    .name = "reshard",
    .summary = "move a model's tensors from one layout to another",
    .help = help,
    .letters = "wshABDFGJKMRTUVZ",
    .check_options = check_options,
    .check_files = check_files,
    .run = run,
};
