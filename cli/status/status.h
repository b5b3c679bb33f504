/* The parts of `shardvan status`. They work on the object that --json prints. */
#ifndef SV_CLI_STATUS_STATUS_H
#define SV_CLI_STATUS_STATUS_H

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

#include "src/base/error.h"

/* process.c. Take over the job's address and secret from the environment of that process, or
 * of a descendant. */
int sv_status_adopt_job(pid_t pid);

/* findings.c. An array of sentences, the likeliest causes first; empty if all is well. */
json_t *sv_status_findings(const json_t *status);

/* text.c */
void sv_status_print(const json_t *status);

/* tally.c. A tally is an object: for each text, the members of which it has been said. */
void sv_tally_add(json_t *tally, json_t *member, const char *format, ...) SV_PRINTF(3);

/* Add a line for each text, such as "workers 0-3: TEXT", up to a cap. Frees the tally. */
void sv_tally_flush(json_t *tally, json_t *lines);

bool sv_status_is(const json_t *object, const char *field, const char *value);

/* Whether the member is among a run of peers. */
bool sv_status_in_run(const json_t *member, const json_t *run);

#endif
