/* `shardvan bench save` and `bench load`: time checkpoints of a model that the servers train.
 *
 * A step comes before each round, so the servers never hold what the folder does. The check pulls
 * the loaded weights and then takes one more step, which is right only with the saved state. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <shardvan/checkpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/bench/report.h"
#include "cli/bench/workload.h"
#include "ps/checkpoint/checkpoint.h"
#include "src/base/error.h"

#define DEFAULT_ROUNDS 5
#define MARK "shardvan_bench" /* in the metadata of a checkpoint that may be replaced */

#define OPTIONS_HELP                                                                               \
    "Starts a job on this host, or joins the one that SHARDVAN_SCHEDULER names.\n"                 \
    "\n"                                                                                           \
    "  -w, --workers W           workers; a job that is joined needs neither -w nor -s\n"          \
    "  -s, --servers S           servers\n"                                                        \
    "  --folder DIR              where the checkpoint goes, and stays afterwards\n"                \
    "  --bytes N                 train one tensor of this size, such as 64M\n"                     \
    "  --dtype TYPE              its type (default: float32)\n"                                    \
    "  --model FILE              train a model, as bench sync does\n"                              \
    "  --optimizer sgd|adam|adamw  (default: adam)\n"                                              \
    "  --device cpu|cuda         where the workers' buffers are\n"                                 \
    "  --server-device cpu|cuda  where the servers that this command starts keep it\n"             \
    "  --van auto|rdma|shm|tcp\n"                                                                  \
    "  --rounds N                timed rounds (default: 5)\n"                                      \
    "  --json                    print one JSON object\n"

static const char save_help[] =
    "Usage: shardvan bench save -w W -s S --folder DIR (--bytes N | --model FILE) [OPTION...]\n"
    "\n"
    "Time saves of a model and its optimizer, and check one.\n" OPTIONS_HELP
    "  --replace                 also time the deletion of the last save's files\n";

static const char load_help[] =
    "Usage: shardvan bench load -w W -s S --folder DIR (--bytes N | --model FILE) [OPTION...]\n"
    "\n"
    "Save a model and its optimizer, time loads of them, and check one.\n" OPTIONS_HELP
    "  --cold                    first drop the files from the workers' page caches\n";

struct trial {
    const struct sv_bench_options *options;
    struct sv_bench_workload workload;
    uint64_t saved_steps;
    uint64_t file_bytes; /* of the shards; worker 0 has it */
};

static int check_options(const struct sv_bench_options *options)
{
    if (options->folder == NULL)
        return sv_fail(SV_EINVAL, "give --folder DIR, on the file system that is to be timed");
    return sv_bench_model_check_options(options);
}

static int check_files(const struct sv_bench_options *options)
{
    char path[PATH_MAX];
    if (sv_bench_model_check_file(options) != SV_OK ||
        sv_path_join(options->folder, SV_MANIFEST_NAME, path) != SV_OK)
        return sv_error_status();
    if (access(path, F_OK) != 0)
        return SV_OK;
    struct sv_checkpoint *checkpoint = NULL;
    int rc = sv_checkpoint_open(options->folder, &checkpoint);
    if (rc == SV_OK && json_object_get(sv_checkpoint_metadata(checkpoint), MARK) == NULL)
        rc =
            sv_fail(SV_EINVAL, "%s has a checkpoint, which this would replace; name another folder",
                    options->folder);
    sv_checkpoint_close(checkpoint);
    return rc;
}

static int save(void *context)
{
    struct trial *trial = context;
    struct sv_checkpoint_opts opts = SV_CHECKPOINT_OPTS_INIT;
    opts.metadata = "{\"" MARK "\": true}";
    trial->saved_steps = trial->workload.training.steps;
    struct sv_task *task;
    int rc = sv_node_save(trial->workload.memory.node, trial->options->folder, &opts, &task);
    return rc == SV_OK ? sv_task_finish(task) : rc;
}

static int load(void *context)
{
    struct trial *trial = context;
    trial->workload.training.steps = trial->saved_steps;
    struct sv_task *task;
    int rc = sv_node_load(trial->workload.memory.node, trial->options->folder, NULL, &task);
    return rc == SV_OK ? sv_task_finish(task) : rc;
}

static int count_file(struct trial *trial, const char *path)
{
    struct stat status;
    if (stat(path, &status) != 0)
        return sv_fail_errno(errno, "stat");
    trial->file_bytes += (uint64_t)status.st_size;
    return SV_OK;
}

static int drop_from_cache(struct trial *trial, const char *path)
{
    (void)trial;
    int fd = -1;
    uint64_t bytes;
    if (sv_file_open(path, &fd, &bytes) != SV_OK)
        return sv_error_status();
    int error = posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED);
    close(fd);
    return error == 0 ? SV_OK : sv_fail_errno(error, "posix_fadvise");
}

static int remove_file(struct trial *trial, const char *path)
{
    (void)trial;
    return unlink(path) == 0 ? SV_OK : sv_fail_errno(errno, "unlink");
}

static int for_each_shard(struct trial *trial, int (*visit)(struct trial *, const char *path))
{
    const char *folder = trial->options->folder;
    struct sv_checkpoint *checkpoint = NULL;
    int rc = sv_checkpoint_open(folder, &checkpoint);
    size_t count = 0;
    const struct sv_shard *shards = rc == SV_OK ? sv_checkpoint_shards(checkpoint, &count) : NULL;
    for (size_t i = 0; rc == SV_OK && i < count; i++) {
        char path[PATH_MAX];
        rc = sv_path_join(folder, shards[i].name, path);
        if (rc == SV_OK && visit(trial, path) != SV_OK)
            rc = sv_fail_within("%s", path);
    }
    sv_checkpoint_close(checkpoint);
    return rc;
}

static int step(struct trial *trial)
{
    return sv_bench_workload_post(&trial->workload, SV_PUSH_PULL);
}

static int before_save(void *context)
{
    struct trial *trial = context;
    bool removes = !trial->options->replace && sv_node_rank(trial->workload.memory.node) == 0;
    int rc = step(trial);
    return rc == SV_OK && removes ? for_each_shard(trial, remove_file) : rc;
}

static int before_load(void *context)
{
    struct trial *trial = context;
    int rc = step(trial);
    return rc == SV_OK && trial->options->cold ? for_each_shard(trial, drop_from_cache) : rc;
}

/* A wrong result goes to *wrong_p and ends nothing, since the other workers need this one. */
static int check(struct trial *trial, bool any_order, const struct sv_error **wrong_p)
{
    static const enum sv_action actions[] = { SV_PULL, SV_PUSH_PULL };
    for (size_t i = 0; i < SV_COUNT_OF(actions); i++) {
        if (sv_bench_workload_poison(&trial->workload) != SV_OK ||
            sv_bench_workload_post(&trial->workload, actions[i]) != SV_OK)
            return sv_error_status();
        sv_error_keep(wrong_p, sv_error_of(sv_bench_workload_verify(&trial->workload, any_order)));
    }
    return SV_OK;
}

static double gb_per_s(const struct sv_bench_report *report)
{
    const struct trial *trial = report->details;
    return (double)trial->file_bytes / (double)sv_max(report->timing->p50_ns, 1);
}

static json_t *details_json(const struct sv_bench_report *report)
{
    const struct trial *trial = report->details;
    /* clang-format off */
    return json_pack("{sI sI sI sf ss sb}",
        "tensors", (json_int_t)trial->workload.model.count,
        "bytes", (json_int_t)trial->workload.model.bytes,
        "file_bytes", (json_int_t)trial->file_bytes,
        "gb_per_s", gb_per_s(report),
        "optimizer", sv_optimizer_kind_name(report->options->optimizer),
        "cold", report->options->cold);
    /* clang-format on */
}

static void print_details(const struct sv_bench_report *report)
{
    const struct trial *trial = report->details;
    const struct sv_bench_timing *timing = report->timing;
    printf("data      %" PRIu64 " bytes of weights; with the state of %s, %" PRIu64 " in files%s\n",
           trial->workload.model.bytes, sv_optimizer_kind_name(report->options->optimizer),
           trial->file_bytes, report->options->cold ? ", not cached" : "");
    printf("round     p50 %.1f us, p99 %.1f us, of %d; %.3f GB/s\n", sv_bench_us(timing->p50_ns),
           sv_bench_us(timing->p99_ns), timing->rounds, gb_per_s(report));
    printf("verified  %s\n",
           report->verified ? "yes: a sample of the loaded weights, and of the next step's" : "NO");
}

static int run(const struct sv_bench_options *options, struct sv_node *node,
               int (*timed)(void *context))
{
    struct trial trial = { .options = options };
    struct sv_bench_timing timing = { 0 };
    struct sv_bench_round round = { node, timed == save ? before_save : before_load, timed, &trial,
                                    .is_warm = true };
    struct sv_bench_report report = {
        .options = options,
        .timing = &timing,
        .details = &trial,
        .details_json = details_json,
        .print_details = print_details,
    };
    const struct sv_error *wrong = NULL;
    int rc = sv_bench_workload_open(options, node, &trial.workload);
    if (rc == SV_OK)
        rc = sv_bench_workload_fill(&trial.workload);
    if (rc == SV_OK)
        rc = step(&trial);
    if (rc == SV_OK)
        rc = save(&trial);
    if (rc == SV_OK)
        rc =
            sv_bench_time(&round, options->rounds != 0 ? options->rounds : DEFAULT_ROUNDS, &timing);
    if (rc == SV_OK && timed == save && (rc = step(&trial)) == SV_OK)
        rc = load(&trial);
    if (rc == SV_OK && sv_node_rank(node) == 0)
        rc = for_each_shard(&trial, count_file);
    if (rc == SV_OK)
        rc = check(&trial, timing.used_nccl, &wrong);
    if (rc == SV_OK)
        rc = sv_bench_conclude(node, wrong, &report);
    sv_error_free(wrong);
    free(timing.workers);
    sv_bench_workload_close(&trial.workload);
    return rc;
}

static int run_saves(const struct sv_bench_options *options, struct sv_node *node)
{
    return run(options, node, save);
}

static int run_loads(const struct sv_bench_options *options, struct sv_node *node)
{
    return run(options, node, load);
}

const struct sv_bench sv_bench_save = {
    .name = "save",
    .summary = "save a model and its optimizer",
    .help = save_help,
    .letters = "wshBDFGJQRSTVY",
    .optimizer = SV_ADAM,
    .check_options = check_options,
    .check_files = check_files,
    .run = run_saves,
};

const struct sv_bench sv_bench_load = {
    .name = "load",
    .summary = "load a model and its optimizer",
    .help = load_help,
    .letters = "wshBDFGJQRSTVW",
    .optimizer = SV_ADAM,
    .check_options = check_options,
    .check_files = check_files,
    .run = run_loads,
};
