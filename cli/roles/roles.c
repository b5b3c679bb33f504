/* `shardvan scheduler` and `shardvan server`: one role in a process of its own. */
#include <shardvan/service.h>
#include <stdio.h>

#include "cli/args.h"
#include "src/base/settings.h"

enum {
    GO_ON = -1
}; /* no exit status yet */

struct role_command {
    enum sv_role role;
    const char *help, *letters;
    const struct option *options;
};

static int parse_option(int option, struct sv_node_opts *opts)
{
    switch (option) {
    case 'a':
        opts->scheduler = optarg;
        return SV_OK;
    case 'w':
        return sv_parse_int("-w", optarg, 1, SV_MAX_RANKS, &opts->workers);
    case 's':
        return sv_parse_int("-s", optarg, 0, SV_MAX_RANKS, &opts->servers);
    case 'r':
        return sv_parse_int("--rank", optarg, 0, SV_MAX_RANKS - 1, &opts->rank);
    case 'g':
        return sv_parse_gpu_or_cpu("--gpu", optarg, &opts->gpu);
    case 't':
        if (sv_is_one_of(optarg, "auto"))
            return SV_OK;
        return sv_parse_int("--threads", optarg, 1, SV_MAX_THREADS, &opts->threads);
    case 'v':
        opts->van = optarg;
        return SV_OK;
    case 'n':
        opts->nic = optarg;
        return SV_OK;
    default:
        return SV_EINVAL;
    }
}

/* Returns GO_ON, or the exit status. */
static int read_arguments(const struct role_command *command, int argc, char **argv,
                          struct sv_node_opts *opts)
{
    const char *name = sv_role_name(command->role);
    for (int option;
         (option = sv_cli_option(argc, argv, command->letters, command->options)) != -1;) {
        if (option == 'h') {
            fputs(command->help, stdout);
            return SV_EXIT_OK;
        }
        if (parse_option(option, opts) != SV_OK)
            return sv_cli_usage(name, "%s", sv_last_error());
    }
    if (optind < argc)
        return sv_cli_usage(name, "unexpected argument %s", argv[optind]);
    struct sv_settings settings;
    if (sv_settings_read(opts, command->role, &settings) != SV_OK)
        return sv_cli_usage(name, "%s", sv_last_error());
    return GO_ON;
}

int sv_cli_scheduler(int argc, char **argv)
{
    static const struct option options[] = {
        { "listen", required_argument, NULL, 'a' },
        { "workers", required_argument, NULL, 'w' },
        { "servers", required_argument, NULL, 's' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    static const struct role_command command = {
        .role = SV_ROLE_SCHEDULER,
        .help = "Usage: shardvan scheduler [--listen HOST:PORT] [-w WORKERS] [-s SERVERS]\n"
                "\n"
                "Run a job's scheduler, print its address, and exit when the job is over.\n"
                "Beyond loopback it needs SHARDVAN_SECRET.\n"
                "\n"
                "  --listen HOST:PORT  port 0 takes a free one (default: SHARDVAN_SCHEDULER)\n"
                "  -w, --workers N     in the whole job (default: SHARDVAN_WORKERS)\n"
                "  -s, --servers N     in the whole job (default: SHARDVAN_SERVERS)\n",
        .letters = "w:s:h",
        .options = options,
    };
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    int status = read_arguments(&command, argc, argv, &opts);
    if (status != GO_ON)
        return status;
    struct sv_scheduler *scheduler;
    int rc = sv_scheduler_open(&opts, &scheduler);
    if (rc != SV_OK)
        return rc == SV_EINVAL ? sv_cli_usage("scheduler", "%s", sv_last_error())
                               : sv_cli_failed("scheduler");
    puts(sv_scheduler_address(scheduler));
    fflush(stdout);
    status = sv_scheduler_wait(scheduler) == SV_OK ? SV_EXIT_OK : sv_cli_failed("scheduler");
    sv_scheduler_close(scheduler);
    return status;
}

int sv_cli_server(int argc, char **argv)
{
    static const struct option options[] = {
        { "scheduler", required_argument, NULL, 'a' },
        { "rank", required_argument, NULL, 'r' },
        { "gpu", required_argument, NULL, 'g' },
        { "threads", required_argument, NULL, 't' },
        { "van", required_argument, NULL, 'v' },
        { "nic", required_argument, NULL, 'n' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    static const struct role_command command = {
        .role = SV_ROLE_SERVER,
        .help = "Usage: shardvan server [OPTION...]\n"
                "\n"
                "Run one built-in server until every worker has left. Each option defaults to\n"
                "the SHARDVAN_ variable of its name; the job's secret is SHARDVAN_SECRET.\n"
                "\n"
                "  --scheduler HOST:PORT  the job to join\n"
                "  --rank N               among the servers (else the scheduler picks)\n"
                "  --gpu N                keep and reduce the shards on this GPU\n"
                "  --threads N            reducing threads (else its share of the cores)\n"
                "  --van VAN              auto, rdma, shm or tcp\n"
                "  --nic DEVICE           the RDMA device (else the nearest)\n",
        .letters = "h",
        .options = options,
    };
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    int status = read_arguments(&command, argc, argv, &opts);
    if (status != GO_ON)
        return status;
    struct sv_server *server;
    if (sv_server_open(&opts, &server) != SV_OK)
        return sv_cli_failed("server");
    status = sv_server_wait(server) == SV_OK ? SV_EXIT_OK : sv_cli_failed("server");
    sv_server_close(server);
    return status;
}
