/* The parts of `shardvan checkpoint`. Each action returns a status. */
#ifndef SV_CLI_CHECKPOINT_CHECKPOINT_H
#define SV_CLI_CHECKPOINT_CHECKPOINT_H

#include "cli/text.h"
#include "ps/checkpoint/checkpoint.h"
#include "src/base/error.h"

struct sv_cli_checkpoint_args {
    const char *paths[2];
    bool json, optimizer;
    const char **skipped; /* prefixes, ending with NULL */
};

int sv_cli_checkpoint_show(const struct sv_cli_checkpoint_args *args);
int sv_cli_checkpoint_verify(const struct sv_cli_checkpoint_args *args);
int sv_cli_checkpoint_merge(const struct sv_cli_checkpoint_args *args);
int sv_cli_checkpoint_import(const struct sv_cli_checkpoint_args *args);

/* Of all tensors' parts together. */
uint64_t sv_cli_checkpoint_bytes(const struct sv_checkpoint *checkpoint);

/* --- terminal.c --- */

/* A line on standard error, with its control characters escaped. */
void sv_cli_checkpoint_say(const char *action, const struct sv_error *error);

/* The process's one line of progress. It is drawn on standard error, if that is a terminal. */
void sv_cli_progress_begin(const char *doing, uint64_t total_bytes);
void sv_cli_progress_clear(void);

/* The `progress` of a struct sv_access. It fails once a signal has been deferred. */
int sv_cli_progress_add(void *unused, uint64_t bytes);

/* Between these two, a signal to stop makes the work fail, so that its files are removed. The
 * second then ends the process by that signal. */
void sv_cli_signals_defer(void);
void sv_cli_signals_deliver(void);

#endif
