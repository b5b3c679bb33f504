/* `shardvan status`: its arguments, and asking the job. */
#include "cli/status/status.h"

#include <float.h>
#include <limits.h>
#include <stdio.h>

#include "cli/args.h"
#include "ps/control/status/status.h"

enum {
    DEFAULT_TIMEOUT_MS = 3000
};

static const char help[] =
    "Usage: shardvan status [--scheduler HOST:PORT | --pid PID] [--timeout SECONDS] [--json]\n"
    "\n"
    "Show who has joined a running job, what each member waits for, its links and its counters.\n"
    "The job's secret is SHARDVAN_SECRET, or else this user's default.\n"
    "\n"
    "  --scheduler HOST:PORT  the job (default: SHARDVAN_SCHEDULER)\n"
    "  --pid PID              take the address and the secret from this process of yours: a\n"
    "                         worker, a server, or the launcher\n"
    "  --timeout SECONDS      for the scheduler to answer, and then the members (default 3)\n"
    "  --json                 print one JSON object\n";

static int show(const struct sv_settings *settings, bool as_json)
{
    json_t *status;
    if (sv_survey(settings, &status) != SV_OK)
        return sv_cli_failed("status");
    json_object_set_new(status, "findings", sv_status_findings(status));
    if (as_json) {
        json_dumpf(status, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(DBL_DIG));
        putchar('\n');
    } else {
        sv_status_print(status);
    }
    json_decref(status);
    return SV_EXIT_OK;
}

int sv_cli_status(int argc, char **argv)
{
    static const struct option options[] = {
        { "scheduler", required_argument, NULL, 'a' },
        { "pid", required_argument, NULL, 'p' },
        { "timeout", required_argument, NULL, 't' },
        { "json", no_argument, NULL, 'j' },
        { "help", no_argument, NULL, 'h' },
        { 0 },
    };
    struct sv_node_opts opts = SV_NODE_OPTS_INIT;
    opts.timeout_ms = DEFAULT_TIMEOUT_MS;
    int pid = 0, rc = SV_OK;
    bool as_json = false;
    for (int option; rc == SV_OK && (option = sv_cli_option(argc, argv, "h", options)) != -1;) {
        if (option == 'h') {
            fputs(help, stdout);
            return SV_EXIT_OK;
        }
        if (option == 'a')
            opts.scheduler = optarg;
        else if (option == 'j')
            as_json = true;
        else if (option == 'p')
            rc = sv_parse_int("--pid", optarg, 1, INT_MAX, &pid);
        else if (option == 't')
            rc = sv_parse_seconds("--timeout", optarg, &opts.timeout_ms);
        else
            rc = SV_EINVAL;
    }
    if (rc != SV_OK)
        return sv_cli_usage("status", "%s", sv_last_error());
    if (optind < argc)
        return sv_cli_usage("status", "unexpected argument %s", argv[optind]);
    if (opts.timeout_ms == 0)
        return sv_cli_usage("status", "--timeout must be more than 0 seconds");
    if (pid != 0 && opts.scheduler != NULL)
        return sv_cli_usage("status", "give --scheduler or --pid, not both");
    if (pid == 0 && opts.scheduler == NULL && !sv_variable_is_set("SHARDVAN_SCHEDULER"))
        return sv_cli_usage("status", "which job? Give --scheduler HOST:PORT, or --pid with the "
                                      "process id of one of its workers or of its launcher");
    if (pid != 0 && sv_status_adopt_job(pid) != SV_OK)
        return sv_cli_failed("status");
    struct sv_settings settings;
    if (sv_settings_read(&opts, SV_ROLE_SERVER, &settings) != SV_OK)
        return sv_cli_usage("status", "%s", sv_last_error());
    return show(&settings, as_json);
}
