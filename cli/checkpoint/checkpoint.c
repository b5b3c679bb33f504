/* `shardvan checkpoint`: its arguments, and the choice of an action. */
#include "cli/checkpoint/checkpoint.h"

#include <stdlib.h>
#include <string.h>

#include "cli/args.h"
#include "src/base/util.h"

static const char help[] =
    "Usage: shardvan checkpoint show DIR [--json]\n"
    "       shardvan checkpoint verify DIR [--json]\n"
    "       shardvan checkpoint merge DIR OUT.safetensors [--optimizer] [--skip PREFIX]...\n"
    "       shardvan checkpoint import SOURCE DIR\n"
    "\n"
    "  show    list a checkpoint's tensors, optimizers and metadata\n"
    "  verify  read and check every byte, and name each damaged file\n"
    "  merge   write its weights as one ordinary safetensors file\n"
    "  import  make a checkpoint, in place of any in DIR, from a safetensors file\n"
    "          or a Hugging Face folder\n"
    "\n"
    "  --json         print one JSON object\n"
    "  --optimizer    also write the optimizers' parts, as PART/NAME\n"
    "  --skip PREFIX  leave out the tensors whose names begin so\n";

static const struct option reading[] = {
    { "json", no_argument, NULL, 'J' },
    { "help", no_argument, NULL, 'h' },
    { 0 },
};
static const struct option merging[] = {
    { "optimizer", no_argument, NULL, 'O' },
    { "skip", required_argument, NULL, 'S' },
    { "help", no_argument, NULL, 'h' },
    { 0 },
};
static const struct option importing[] = {
    { "help", no_argument, NULL, 'h' },
    { 0 },
};

static const struct action {
    const char *name;
    int (*run)(const struct sv_cli_checkpoint_args *args);
    const struct option *options;
    int path_count;
    const char *paths;
} actions[] = {
    { "show", sv_cli_checkpoint_show, reading, 1, "DIR" },
    { "verify", sv_cli_checkpoint_verify, reading, 1, "DIR" },
    { "merge", sv_cli_checkpoint_merge, merging, 2, "DIR and OUT.safetensors" },
    { "import", sv_cli_checkpoint_import, importing, 2, "SOURCE and DIR" },
};

/* Options may stand among the paths, up to a "--". */
static int read_args(const struct action *action, int argc, char **argv,
                     struct sv_cli_checkpoint_args *args, bool *help_p)
{
    int paths = 0, skips = 0;
    for (bool ended = false; optind < argc && !*help_p;) {
        int before = optind;
        int option = ended ? -1 : sv_cli_option(argc, argv, "h", action->options);
        if (option == '?')
            return SV_EINVAL;
        args->json |= option == 'J';
        args->optimizer |= option == 'O';
        *help_p = option == 'h';
        if (option == 'S')
            args->skipped[skips++] = optarg;
        else if (option == -1 && optind > before)
            ended = true;
        else if (option == -1 && paths < action->path_count)
            args->paths[paths++] = argv[optind++];
        else if (option == -1)
            return sv_fail(SV_EINVAL, "unexpected argument \"%s\"", argv[optind]);
    }
    if (paths < action->path_count && !*help_p)
        return sv_fail(SV_EINVAL, "%s needs %s", action->name, action->paths);
    return SV_OK;
}

static int run(const struct action *action, int argc, char **argv, const char **skipped)
{
    struct sv_cli_checkpoint_args args = { .skipped = skipped };
    bool wants_help = false;
    if (read_args(action, argc, argv, &args, &wants_help) != SV_OK)
        return sv_cli_usage("checkpoint", "%s", sv_last_error());
    if (wants_help) {
        fputs(help, stdout);
        return SV_EXIT_OK;
    }
    int rc = action->run(&args);
    sv_cli_progress_clear();
    sv_cli_signals_deliver();
    if (rc != SV_OK)
        sv_cli_checkpoint_say(action->name, sv_error_caught());
    return rc == SV_OK ? SV_EXIT_OK : SV_EXIT_FAILED;
}

int sv_cli_checkpoint(int argc, char **argv)
{
    if (argc < 2)
        return sv_cli_usage("checkpoint", "name an action: show, verify, merge or import");
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0) {
        fputs(help, stdout);
        return SV_EXIT_OK;
    }
    const struct action *action = actions;
    while (strcmp(argv[1], action->name) != 0)
        if (++action == actions + SV_COUNT_OF(actions))
            return sv_cli_usage("checkpoint", "\"%s\" is not show, verify, merge or import",
                                argv[1]);
    const char **skipped = calloc((size_t)argc, sizeof *skipped);
    if (skipped == NULL) {
        (void)sv_fail_memory();
        return sv_cli_failed("checkpoint");
    }
    int status = run(action, argc - 1, argv + 1, skipped);
    free((void *)skipped);
    return status;
}
