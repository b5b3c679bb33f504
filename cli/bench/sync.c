/* `shardvan bench sync`: time a summing push_pull of a whole model, then check one. */
#include <stdlib.h>
#include <sys/stat.h>

#include "cli/bench/model_report.h"
#include "cli/bench/workload.h"
#include "src/base/error.h"

static const char help[] =
    "Usage: shardvan bench sync -w W -s S (--bytes N | --model FILE) [OPTION...]\n"
    "\n"
    "Time a summing push_pull of all tensors, and check its result on every worker.\n"
    "Starts a job on this host, or joins the one that SHARDVAN_SCHEDULER names.\n"
    "\n"
    "  -w, --workers W           workers; a job that is joined needs neither -w nor -s\n"
    "  -s, --servers S           servers\n"
    "  --bytes N                 sync one tensor of this size, such as 64M\n"
    "  --dtype TYPE              its type (default: float32)\n"
    "  --model FILE              sync a safetensors file, an index of such files or a\n"
    "                            model's folder. Worker r contributes its\n"
    "                            floats times r + 1, and its int32 and int64 as they\n"
    "                            are; other types are replicated, not summed\n"
    "  --dump FILE               save what the last worker pulled, as safetensors\n"
    "  --memory shared|plain     buffers from sv_alloc (default), or from malloc or\n"
    "                            cudaMalloc\n"
    "  --device cpu|cuda[:N]     where they are; without N, SHARDVAN_GPU, else 0\n"
    "  --server-device cpu|cuda  where the servers that this command starts reduce\n"
    "  --van auto|rdma|shm|tcp\n"
    "  --local-reduce auto|on|off\n"
    "  --in-place                one buffer for input and output, refilled untimed\n"
    "  --optimizer sgd|adam|adamw\n"
    "                            the sums of float32 and 16-bit floats are gradients:\n"
    "                            the servers step the model, and return its weights\n"
    "  --keep N                  versions that the servers store (default: 0, or 2\n"
    "                            with an optimizer)\n"
    "  --rounds N                timed rounds (default: a second or two, at least 5)\n"
    "  --json                    print one JSON object\n";

/* A model that cannot be read is reported later, by check_files. */
static bool is_file_of(const char *path, const char *source)
{
    struct stat target, own;
    if (stat(path, &target) != 0)
        return false;
    struct sv_model model;
    (void)sv_model_open(source, &model);
    bool found = false;
    for (size_t i = 0; i <= model.file_count && !found; i++)
        found = stat(i < model.file_count ? model.files[i].path : source, &own) == 0 &&
                own.st_dev == target.st_dev && own.st_ino == target.st_ino;
    sv_model_close(&model);
    return found;
}

static int check_options(const struct sv_bench_options *options)
{
    if (sv_bench_model_check_options(options) != SV_OK)
        return sv_error_status();
    if (options->optimizer != 0 && options->keep == 0)
        return sv_fail(SV_EINVAL, "--optimizer needs stored weights; give --keep 1 or more");
    if (options->model != NULL && options->dump != NULL &&
        is_file_of(options->dump, options->model))
        return sv_fail(SV_EINVAL, "--dump %s would overwrite the model; name another file",
                       options->dump);
    return SV_OK;
}

static int check_files(const struct sv_bench_options *options)
{
    int rc = sv_bench_model_check_file(options);
    /* In a job that is joined, the folder need only be on the last worker's host. */
    if (rc == SV_OK && options->dump != NULL && !options->joins)
        rc = sv_bench_check_output(options->dump);
    return rc;
}

static int refill(void *workload)
{
    return sv_bench_workload_fill(workload);
}

static int sync_all(void *workload)
{
    return sv_bench_workload_post(workload, SV_PUSH_PULL);
}

static int run(const struct sv_bench_options *options, struct sv_node *node)
{
    struct sv_bench_workload workload;
    struct sv_bench_timing timing = { 0 };
    struct sv_bench_round round = {
        .node = node,
        .prepare = options->in_place ? refill : NULL,
        .run = sync_all,
        .context = &workload,
    };
    bool dumps = options->dump != NULL && sv_node_rank(node) == sv_node_workers(node) - 1;

    int rc = sv_bench_workload_open(options, node, &workload);
    if (rc == SV_OK && dumps)
        rc = sv_bench_check_output(options->dump);
    if (rc == SV_OK && !options->in_place)
        rc = sv_bench_workload_fill(&workload);
    if (rc == SV_OK)
        rc = sv_bench_time(&round, options->rounds, &timing);
    if (rc == SV_OK && !options->in_place)
        rc = sv_bench_workload_poison(&workload);
    if (rc == SV_OK)
        rc = sv_bench_run_once(&round);
    if (rc == SV_OK)
        rc = sv_bench_conclude_model(
            options, node, &timing, &(struct sv_bench_moved){ .model = &workload.model },
            sv_error_of(sv_bench_workload_verify(&workload, timing.used_nccl)));
    if (rc == SV_OK && dumps)
        rc = sv_bench_workload_dump(&workload, options->dump);
    free(timing.workers);
    sv_bench_workload_close(&workload);
    return rc;
}

const struct sv_bench sv_bench_sync = {
    .name = "sync",
    .summary = "sum a model's tensors over all workers, or step an optimizer with them",
    .help = help,
    .letters = "wshBDFGIJKLMOQRTV",
    .check_options = check_options,
    .check_files = check_files,
    .run = run,
};
