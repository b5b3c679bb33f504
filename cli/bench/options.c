/* The options of all benchmarks, so that each is spelled and checked in one way. */
#include <errno.h>
#include <libgen.h>
#include <limits.h>
#include <shardvan/exchange.h>
#include <shardvan/store.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cli/args.h"
#include "cli/bench/bench.h"
#include "src/base/settings.h"
#include "src/base/util.h"

#define MAX_COMPUTE_US 1000000

/* By default a call carries a microbatch in fp8, and its answer the same in bfloat16. */
enum {
    TOKENS = 128,
    TOKEN_VALUES = 7168,
};

static const struct option all_options[] = {
    { "workers", required_argument, NULL, 'w' },
    { "servers", required_argument, NULL, 's' },
    { "help", no_argument, NULL, 'h' },
    { "from", required_argument, NULL, 'A' },
    { "bytes", required_argument, NULL, 'B' },
    { "trace", required_argument, NULL, 'C' },
    { "device", required_argument, NULL, 'D' },
    { "recv", required_argument, NULL, 'E' },
    { "model", required_argument, NULL, 'F' },
    { "server-device", required_argument, NULL, 'G' },
    { "graph", no_argument, NULL, 'H' },
    { "in-place", no_argument, NULL, 'I' },
    { "json", no_argument, NULL, 'J' },
    { "keep", required_argument, NULL, 'K' },
    { "local-reduce", required_argument, NULL, 'L' },
    { "memory", required_argument, NULL, 'M' },
    { "send", required_argument, NULL, 'N' },
    { "dump", required_argument, NULL, 'O' },
    { "depth", required_argument, NULL, 'P' },
    { "optimizer", required_argument, NULL, 'Q' },
    { "rounds", required_argument, NULL, 'R' },
    { "folder", required_argument, NULL, 'S' },
    { "dtype", required_argument, NULL, 'T' },
    { "out-dtype", required_argument, NULL, 'U' },
    { "van", required_argument, NULL, 'V' },
    { "cold", no_argument, NULL, 'W' },
    { "kernel", no_argument, NULL, 'X' },
    { "replace", no_argument, NULL, 'Y' },
    { "to", required_argument, NULL, 'Z' },
    { "compute", required_argument, NULL, 'c' },
};

static int read_name(const char *what, const char *const *names, const char **name_p)
{
    int index;
    int rc = sv_parse_choice(what, optarg, names, &index);
    if (rc == SV_OK)
        *name_p = names[index];
    return rc;
}

static int read_either(const char *what, const char *off, const char *on, bool *on_p)
{
    int index;
    int rc = sv_parse_choice(what, optarg, (const char *const[]){ off, on, NULL }, &index);
    if (rc == SV_OK)
        *on_p = index == 1;
    return rc;
}

/* Workers and servers share one GPU, which either's flag may name. */
static int read_device(const char *what, bool *on_gpu_p, int *gpu_p)
{
    int gpu;
    int rc = sv_parse_device(what, optarg, &gpu);
    if (rc != SV_OK)
        return rc;
    if (gpu >= 0 && *gpu_p != SV_UNSET && gpu != *gpu_p)
        return sv_fail(SV_EINVAL, "%s is cuda:%d, but the benchmark has cuda:%d and uses one GPU",
                       what, gpu, *gpu_p);
    *on_gpu_p = gpu != SV_NO_GPU;
    *gpu_p = gpu >= 0 ? gpu : *gpu_p;
    return SV_OK;
}

static int read_path(const char *what, const char **path_p)
{
    *path_p = optarg;
    return optarg[0] != '\0' ? SV_OK : sv_fail(SV_EINVAL, "%s needs a file name", what);
}

static int read_payload_size(const char *what, uint64_t *bytes_p)
{
    int rc = sv_parse_size(what, optarg, bytes_p);
    if (rc == SV_OK && (*bytes_p == 0 || *bytes_p > PTRDIFF_MAX))
        return sv_fail(SV_EINVAL, "%s is \"%s\"; give a size above 0 that fits in memory", what,
                       optarg);
    return rc;
}

/* The size is limited, since an end holds a payload of it for each peer and slot. */
static int read_call_size(const char *what, uint64_t *bytes_p)
{
    int rc = sv_parse_size(what, optarg, bytes_p);
    if (rc == SV_OK && *bytes_p > PTRDIFF_MAX / SV_MAX_RANKS / SV_MAX_DEPTH)
        return sv_fail(SV_EINVAL, "%s is \"%s\"; give a size that fits in memory", what, optarg);
    return rc;
}

static int read_out_dtype(int *dtype_p)
{
    enum sv_dtype dtype;
    if (sv_dtype_parse(optarg, &dtype) != SV_OK)
        return sv_fail_within("--out-dtype");
    *dtype_p = (int)dtype;
    return SV_OK;
}

static int read_optimizer(enum sv_optimizer_kind *kind_p)
{
    static const char *const names[] = { "sgd", "adam", "adamw", NULL };
    int index;
    int rc = sv_parse_choice("--optimizer", optarg, names, &index);
    if (rc == SV_OK)
        *kind_p = (enum sv_optimizer_kind)(SV_SGD + index);
    return rc;
}

static int read_option(int letter, struct sv_bench_options *options)
{
    static const char *const vans[] = { "auto", "rdma", "shm", "tcp", NULL };
    static const char *const switches[] = { "auto", "on", "off", NULL };
    switch (letter) {
    case 'w':
        return sv_parse_int("-w", optarg, 1, SV_MAX_RANKS, &options->workers);
    case 's':
        return sv_parse_int("-s", optarg, 1, SV_MAX_RANKS, &options->servers);
    case 'h':
        options->help = true;
        return SV_OK;
    case 'A':
        options->from = optarg;
        return SV_OK;
    case 'B':
        return read_payload_size("--bytes", &options->bytes);
    case 'C':
        return read_path("--trace", &options->trace);
    case 'D':
        return read_device("--device", &options->on_gpu, &options->gpu);
    case 'E':
        return read_call_size("--recv", &options->recv_bytes);
    case 'F':
        return read_path("--model", &options->model);
    case 'G':
        return read_device("--server-device", &options->servers_on_gpu, &options->gpu);
    case 'H':
        options->graph = true;
        return SV_OK;
    case 'I':
        options->in_place = true;
        return SV_OK;
    case 'J':
        options->json = true;
        return SV_OK;
    case 'K':
        return sv_parse_int("--keep", optarg, 0, SV_MAX_KEEP, &options->keep);
    case 'L':
        return read_name("--local-reduce", switches, &options->local_reduce);
    case 'M':
        return read_either("--memory", "shared", "plain", &options->plain_memory);
    case 'N':
        return read_call_size("--send", &options->send_bytes);
    case 'O':
        return read_path("--dump", &options->dump);
    case 'P':
        return sv_parse_int("--depth", optarg, 1, SV_MAX_DEPTH, &options->depth);
    case 'Q':
        return read_optimizer(&options->optimizer);
    case 'R':
        return sv_parse_int("--rounds", optarg, 1, SV_BENCH_MAX_ROUNDS, &options->rounds);
    case 'S':
        return read_path("--folder", &options->folder);
    case 'T':
        options->has_dtype = true;
        return sv_dtype_parse(optarg, &options->dtype) == SV_OK ? SV_OK : sv_fail_within("--dtype");
    case 'U':
        return read_out_dtype(&options->out_dtype);
    case 'V':
        return read_name("--van", vans, &options->van);
    case 'W':
        options->cold = true;
        return SV_OK;
    case 'X':
        options->kernel = true;
        return SV_OK;
    case 'Y':
        options->replace = true;
        return SV_OK;
    case 'Z':
        options->to = optarg;
        return SV_OK;
    case 'c':
        return sv_parse_int("--compute", optarg, 0, MAX_COMPUTE_US, &options->compute_us);
    default:
        return sv_error_status();
    }
}

static int read_gpu(struct sv_bench_options *options)
{
    if (options->servers_on_gpu && !options->on_gpu)
        return sv_fail(SV_EINVAL, "--server-device cuda needs --device cuda");
    int rc = SV_OK;
    if (options->gpu == SV_UNSET && sv_variable_is_set("SHARDVAN_GPU"))
        rc = sv_parse_gpu_or_cpu("SHARDVAN_GPU", getenv("SHARDVAN_GPU"), &options->gpu);
    if (options->gpu < 0)
        options->gpu = options->on_gpu ? 0 : SV_UNSET;
    return rc;
}

static int read_role(struct sv_bench_options *options)
{
    static const char *const roles[] = { "worker", "server", NULL };
    int role = 0, rc = SV_OK;
    if (sv_variable_is_set("SHARDVAN_ROLE"))
        rc = sv_parse_choice("SHARDVAN_ROLE", getenv("SHARDVAN_ROLE"), roles, &role);
    options->serves = role == 1;
    return rc;
}

int sv_bench_check_output(const char *path)
{
    struct stat status;
    bool exists = stat(path, &status) == 0;
    if (path[strlen(path) - 1] == '/' || (exists && S_ISDIR(status.st_mode)))
        return sv_fail(SV_EINVAL, "cannot write %s: it is a folder; name a file", path);
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", path);
    if (access(exists ? path : dirname(folder), W_OK) != 0)
        return sv_fail_errno(errno, "cannot write %s", path);
    return SV_OK;
}

int sv_bench_options_read(const struct sv_bench *bench, int argc, char **argv,
                          struct sv_bench_options *options)
{
    struct option taken[SV_COUNT_OF(all_options) + 1] = { 0 };
    for (size_t i = 0, count = 0; i < SV_COUNT_OF(all_options); i++) {
        if (strchr(bench->letters, all_options[i].val) != NULL)
            taken[count++] = all_options[i];
    }
    *options = (struct sv_bench_options){
        .workers = SV_UNSET,
        .servers = SV_UNSET,
        .dtype = SV_FLOAT32,
        .gpu = SV_UNSET,
        .keep = SV_UNSET,
        .out_dtype = SV_UNSET,
        .optimizer = bench->optimizer,
        .send_bytes = TOKENS * TOKEN_VALUES,
        .recv_bytes = TOKENS * TOKEN_VALUES * 2,
        .depth = 1,
    };
    for (int letter; (letter = sv_cli_option(argc, argv, "w:s:h", taken)) != -1;) {
        int rc = read_option(letter, options);
        if (rc != SV_OK || options->help)
            return rc;
    }
    if (optind < argc)
        return sv_fail(SV_EINVAL, "unexpected argument \"%s\"", argv[optind]);
    if (options->keep == SV_UNSET)
        options->keep =
            options->optimizer != 0 ? ((struct sv_tensor_opts)SV_TENSOR_OPTS_INIT).keep : 0;
    const char *scheduler = getenv("SHARDVAN_SCHEDULER");
    options->joins = scheduler != NULL && scheduler[0] != '\0';
    if (!options->joins && (options->workers == SV_UNSET || options->servers == SV_UNSET))
        return sv_fail(SV_EINVAL,
                       "give -w WORKERS and -s SERVERS, or set SHARDVAN_SCHEDULER to join a job");
    if (options->joins && bench->serve != NULL && read_role(options) != SV_OK)
        return sv_error_status();
    return read_gpu(options);
}
