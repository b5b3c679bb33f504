/* Options and error lines of the subcommands. */
#include "cli/args.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

int sv_cli_option(int argc, char **argv, const char *letters, const struct option *options)
{
    char quiet[64];
    snprintf(quiet, sizeof(quiet), "+:%s", letters);
    const char *word = argv[optind > 0 ? optind : 1];
    int option = getopt_long(argc, argv, quiet, options, NULL);
    if (option != ':' && option != '?')
        return option;
    if (option == ':')
        (void)sv_fail(SV_EINVAL, "%s needs a value", word);
    else if (optopt != 0 && strncmp(word, "--", 2) == 0)
        (void)sv_fail(SV_EINVAL, "%.*s takes no value", (int)strcspn(word, "="), word);
    else
        (void)sv_fail(SV_EINVAL, "unknown option %s", word);
    return '?';
}

int sv_cli_usage(const char *command, const char *format, ...)
{
    char text[SV_ERROR_TEXT_BYTES];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof(text), format, args);
    va_end(args);
    fprintf(stderr, "shardvan %s: %s\nTry 'shardvan %s --help'.\n", command, text, command);
    return SV_EXIT_USAGE;
}

int sv_cli_failed(const char *command)
{
    fprintf(stderr, "shardvan %s: %s\n", command, sv_last_error());
    return SV_EXIT_FAILED;
}

struct rlimit sv_cli_raise_file_limit(void)
{
    struct rlimit before = { 0 };
    if (getrlimit(RLIMIT_NOFILE, &before) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){ before.rlim_max, before.rlim_max });
    return before;
}
