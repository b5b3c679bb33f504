/* What the subcommands share in reading their arguments and reporting errors.
 *
 * Values are read by src/base/parse.h:
 *     if (sv_parse_size("--bytes", optarg, &bytes) != SV_OK)
 *         return sv_cli_usage("bench sync", "%s", sv_last_error());
 */
#ifndef SV_CLI_ARGS_H
#define SV_CLI_ARGS_H

#include <getopt.h>
#include <sys/resource.h>

#include "cli/cli.h"
#include "src/base/error.h"
#include "src/base/parse.h"

/* As getopt_long, but silent, and stopping at the first argument that is no option. A wrong option
 * fails as sv_fail does, but returns '?'. letters is such as "w:s:h". */
int sv_cli_option(int argc, char **argv, const char *letters, const struct option *options);

/* Print what is wrong and how to get help. command is such as "launch". Returns SV_EXIT_USAGE. */
int sv_cli_usage(const char *command, const char *format, ...) SV_PRINTF(2);

/* Print the last error. Returns SV_EXIT_FAILED. */
int sv_cli_failed(const char *command);

/* Allow as many open files as the hard limit does. Returns the limit as it was. */
struct rlimit sv_cli_raise_file_limit(void);

#endif
