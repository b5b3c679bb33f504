/* The arguments of `shardvan launch`. */
#include <stdio.h>
#include <string.h>

#include "cli/args.h"
#include "cli/launch/launch.h"
#include "ps/control/wire/wire.h"
#include "src/base/settings.h"

enum {
    MAX_GPUS = 256
};

static const char help[] =
    "Usage: shardvan launch -w WORKERS -s SERVERS [OPTION...] -- COMMAND...\n"
    "       shardvan launch --scheduler HOST:PORT --attach NAME -w WORKERS -- COMMAND...\n"
    "\n"
    "Run a scheduler, the servers and one COMMAND for each worker on this host.\n"
    "\n"
    "  -w, --workers N        how many workers to start\n"
    "  -s, --servers N        how many servers to start\n"
    "  --van VAN              auto (default), rdma, shm or tcp\n"
    "  --grace SECONDS        how long the others may run on after a failure (default 5)\n"
    "  --server-cmd COMMAND   a shell command to run in place of each built-in server\n"
    "  --worker-gpus LIST     GPUs such as 0,1,2,3, given to the workers in turn\n"
    "  --server-gpus LIST     likewise for the servers\n"
    "\n"
    "For this host's share of a larger job (beyond loopback, set its SHARDVAN_SECRET):\n"
    "  --scheduler HOST:PORT  join this scheduler, and start none\n"
    "  --first-worker RANK    the rank of this host's first worker (default 0)\n"
    "  --first-server RANK    the rank of this host's first server (default 0)\n"
    "\n"
    "For workers that attach to a running job, with --scheduler and no servers:\n"
    "  --attach NAME          the name of their group, which has its own ranks from 0\n"
    "  --group-size N         its workers on all hosts (default: -w)\n";

static const struct option options[] = {
    { "workers", required_argument, NULL, 'w' },
    { "servers", required_argument, NULL, 's' },
    { "van", required_argument, NULL, 'v' },
    { "grace", required_argument, NULL, 'g' },
    { "server-cmd", required_argument, NULL, 'c' },
    { "worker-gpus", required_argument, NULL, 'W' },
    { "server-gpus", required_argument, NULL, 'S' },
    { "scheduler", required_argument, NULL, 'a' },
    { "first-worker", required_argument, NULL, 'f' },
    { "first-server", required_argument, NULL, 'F' },
    { "attach", required_argument, NULL, 'A' },
    { "group-size", required_argument, NULL, 'G' },
    { "help", no_argument, NULL, 'h' },
    { 0 },
};

struct arguments {
    struct sv_launch launch;
    int worker_gpus[MAX_GPUS], server_gpus[MAX_GPUS];
    char *shell[4];
};

static int parse_gpus(const char *what, const char *list, int *gpus, struct sv_launch_role *role)
{
    role->gpus = gpus;
    for (role->gpu_count = 0; list != NULL; role->gpu_count++) {
        if (role->gpu_count == MAX_GPUS)
            return sv_fail(SV_EINVAL, "%s lists more than %d GPUs", what, MAX_GPUS);
        char item[32];
        size_t length = strcspn(list, ",");
        snprintf(item, sizeof(item), "%.*s", (int)length, list);
        if (sv_parse_gpu("an entry", item, &gpus[role->gpu_count]) != SV_OK)
            return sv_fail_within("%s takes a list such as 0,1,2,3", what);
        list = list[length] == ',' ? list + length + 1 : NULL;
    }
    return SV_OK;
}

static int parse_option(int option, struct arguments *arguments)
{
    struct sv_launch *launch = &arguments->launch;
    char host[SV_SETTING_BYTES];
    uint16_t port;
    enum sv_van_kind van;
    switch (option) {
    case 'w':
        return sv_parse_int("-w", optarg, 0, SV_MAX_RANKS, &launch->workers.count);
    case 's':
        return sv_parse_int("-s", optarg, 0, SV_MAX_RANKS, &launch->servers.count);
    case 'v':
        if (sv_van_parse(optarg, &van) != SV_OK)
            return SV_EINVAL;
        launch->van = sv_van_name(van);
        return SV_OK;
    case 'g':
        return sv_parse_seconds("--grace", optarg, &launch->grace_ms);
    case 'c':
        arguments->shell[2] = optarg;
        launch->servers.argv = arguments->shell;
        return optarg[0] != '\0' ? SV_OK : sv_fail(SV_EINVAL, "--server-cmd is empty");
    case 'W':
        return parse_gpus("--worker-gpus", optarg, arguments->worker_gpus, &launch->workers);
    case 'S':
        return parse_gpus("--server-gpus", optarg, arguments->server_gpus, &launch->servers);
    case 'a':
        launch->scheduler = optarg;
        return sv_parse_address("--scheduler", optarg, host, sizeof(host), &port);
    case 'f':
        return sv_parse_int("--first-worker", optarg, 0, SV_MAX_RANKS - 1,
                            &launch->workers.first_rank);
    case 'F':
        return sv_parse_int("--first-server", optarg, 0, SV_MAX_RANKS - 1,
                            &launch->servers.first_rank);
    case 'A': {
        size_t length;
        sv_trim(optarg, &length);
        launch->attach = optarg;
        if (length == 0 || length >= SV_SETTING_BYTES)
            return sv_fail(SV_EINVAL, "--attach takes a name of 1 to %d bytes",
                           SV_SETTING_BYTES - 1);
        return SV_OK;
    }
    case 'G':
        return sv_parse_int("--group-size", optarg, 1, SV_MAX_RANKS, &launch->group_size);
    default:
        return SV_EINVAL;
    }
}

/* Fills in what an attaching group may leave out. Returns what is wrong, or NULL. */
static const char *complete_group(struct sv_launch *launch)
{
    if (launch->attach == NULL)
        return launch->group_size > 0 ? "--group-size needs --attach" : NULL;
    if (launch->scheduler == NULL)
        return "--attach needs --scheduler, with the address of the running job";
    if (launch->servers.count > 0)
        return "a group that attaches uses the job's servers; leave out -s";
    if (launch->workers.count < 1)
        return "give the number of workers that attach, such as -w 2";
    launch->servers.count = 0;
    if (launch->group_size == 0)
        launch->group_size = launch->workers.count;
    if (launch->workers.first_rank + launch->workers.count > launch->group_size)
        return "these workers' ranks lie beyond the group; give its size on all hosts with "
               "--group-size";
    return NULL;
}

/* A name that does not resolve is left to the members to report. */
static bool is_beyond_loopback(const char *scheduler)
{
    struct sv_settings settings = { 0 };
    struct sv_address address;
    return sv_parse_address("--scheduler", scheduler, settings.scheduler_host,
                            sizeof(settings.scheduler_host), &settings.scheduler_port) == SV_OK &&
           sv_address_resolve(&settings, &address) == SV_OK && !address.loopback;
}

/* What is wrong with the arguments as a whole, or NULL. */
static const char *objection(const struct sv_launch *launch)
{
    const struct sv_launch_role *workers = &launch->workers, *servers = &launch->servers;
    if (workers->count == SV_UNSET || servers->count == SV_UNSET)
        return "give the numbers of workers and servers, such as -w 4 -s 2";
    if (workers->count == 0 && (launch->scheduler == NULL || servers->count == 0))
        return "-w is 0; only a host that adds servers to a job, with --scheduler, has no workers";
    if (workers->count > 0 && workers->argv[0] == NULL)
        return "give the workers' command after --";
    if (launch->scheduler == NULL && workers->first_rank + servers->first_rank > 0)
        return "--first-worker and --first-server need --scheduler";
    if (launch->scheduler != NULL && !sv_variable_is_set("SHARDVAN_SECRET") &&
        is_beyond_loopback(launch->scheduler))
        return "--scheduler beyond loopback needs the job's secret; set SHARDVAN_SECRET to the "
               "scheduler's";
    return NULL;
}

int sv_cli_launch(int argc, char **argv)
{
    struct arguments arguments = {
        .launch = { .workers.count = SV_UNSET,
                    .servers.count = SV_UNSET,
                    .grace_ms = SV_LAUNCH_GRACE_MS },
        .shell = { "/bin/sh", "-c" },
    };
    for (int option; (option = sv_cli_option(argc, argv, "w:s:h", options)) != -1;) {
        if (option == 'h') {
            fputs(help, stdout);
            return SV_EXIT_OK;
        }
        if (parse_option(option, &arguments) != SV_OK)
            return sv_cli_usage("launch", "%s", sv_last_error());
    }
    arguments.launch.workers.argv = argv + optind;
    const char *wrong = complete_group(&arguments.launch);
    if (wrong == NULL)
        wrong = objection(&arguments.launch);
    return wrong != NULL ? sv_cli_usage("launch", "%s", wrong) : sv_launch_run(&arguments.launch);
}
