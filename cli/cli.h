/* The subcommands of `shardvan`. Each takes its own name as argv[0] and returns the exit status. */
#ifndef SV_CLI_CLI_H
#define SV_CLI_CLI_H

enum {
    SV_EXIT_OK = 0,
    SV_EXIT_FAILED = 1,
    SV_EXIT_USAGE = 2,
};

int sv_cli_launch(int argc, char **argv);
int sv_cli_scheduler(int argc, char **argv);
int sv_cli_server(int argc, char **argv);
int sv_cli_topo(int argc, char **argv);
int sv_cli_plan(int argc, char **argv);
int sv_cli_bench(int argc, char **argv);
int sv_cli_checkpoint(int argc, char **argv);
int sv_cli_doctor(int argc, char **argv);
int sv_cli_status(int argc, char **argv);

#endif
