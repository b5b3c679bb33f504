/* Finding a job from one of its processes. Linux shows a process's environment only to those who
 * could debug it, so this gives the secret to nobody who could not already read it. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cli/status/status.h"
#include "src/base/settings.h"
#include "src/base/util.h"

static const char *const variables[] = { "SHARDVAN_SCHEDULER", "SHARDVAN_SECRET" };

/* What that process lacks is unset here too, lest this user's secret go to its address. */
static int copy_variables(pid_t pid)
{
    for (size_t i = 0; i < SV_COUNT_OF(variables); i++)
        unsetenv(variables[i]);
    char path[64], *entry = NULL;
    snprintf(path, sizeof(path), "/proc/%d/environ", (int)pid);
    FILE *file = fopen(path, "re");
    if (file == NULL && errno == ENOENT)
        return sv_fail(SV_ESYSTEM, "there is no process %d on this host", (int)pid);
    if (file == NULL)
        return sv_fail_errno(errno, "cannot read the environment of process %d", (int)pid);
    int rc = SV_OK;
    for (size_t room = 0; rc == SV_OK && getdelim(&entry, &room, '\0', file) > 0;) {
        char *value = entry;
        const char *name = strsep(&value, "=");
        for (size_t i = 0; value != NULL && i < SV_COUNT_OF(variables); i++)
            if (strcmp(name, variables[i]) == 0 && setenv(name, value, 0) != 0)
                rc = sv_fail_memory();
    }
    free(entry);
    fclose(file);
    return rc;
}

/* A launcher makes the address and the secret after it has started, so only its children have them.
 * They come first, because it may itself have inherited those of another job. */
static bool adopt_from_children(pid_t pid)
{
    char path[64], *word = NULL;
    snprintf(path, sizeof(path), "/proc/%d/task/%d/children", (int)pid, (int)pid);
    FILE *file = fopen(path, "re");
    if (file == NULL)
        return false;
    bool found = false;
    for (size_t room = 0; !found && getdelim(&word, &room, ' ', file) > 0;)
        found = sv_status_adopt_job((pid_t)strtol(word, NULL, 10)) == SV_OK;
    free(word);
    fclose(file);
    return found;
}

int sv_status_adopt_job(pid_t pid)
{
    if (adopt_from_children(pid))
        return SV_OK;
    int rc = copy_variables(pid);
    if (rc == SV_OK && !sv_variable_is_set("SHARDVAN_SCHEDULER"))
        return sv_fail(SV_EINVAL,
                       "neither process %d nor a descendant was started with SHARDVAN_SCHEDULER; "
                       "give --scheduler, and set SHARDVAN_SECRET",
                       (int)pid);
    return rc;
}
