/* A member for the launcher's tests: joins in its SHARDVAN_ROLE and says where it stands. A worker
 * then passes a barrier and leaves; a server stays until every worker is gone. With the
 * argument "put" or "get", it does that to one key before it leaves. */
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/control/client/client.h"

static void count_gone(void *context, const struct sv_member_event *event)
{
    if (event->kind == SV_EVENT_GONE && sv_peer_role(event->peer) == SV_ROLE_WORKER)
        sem_post(context);
}

int main(int argc, char **argv)
{
    static const struct sv_control_events events = { .event = count_gone };
    const char *role = getenv("SHARDVAN_ROLE");
    bool is_server = role != NULL && strcmp(role, "server") == 0;
    sem_t workers_gone;
    sem_init(&workers_gone, 0, 0);
    struct sv_settings settings;
    struct sv_control *control = NULL;
    int rc = sv_settings_read(NULL, is_server ? SV_ROLE_SERVER : SV_ROLE_WORKER, &settings);
    if (rc == SV_OK)
        rc = sv_control_open(&settings, NULL, &events, &workers_gone, &control);
    if (rc == SV_OK) {
        const struct sv_job_roster *roster = sv_control_roster(control);
        printf("rank %d, %d workers, %d servers\n", roster->rank, roster->workers, roster->servers);
        for (int i = 0; is_server && i < roster->workers; i++)
            sem_wait(&workers_gone);
        if (!is_server)
            rc = sv_control_barrier(control, SV_ARRIVAL_PLAIN, 0, &(uint64_t){ 0 });
        if (rc == SV_OK && argc > 1)
            rc = strcmp(argv[1], "put") == 0 ? sv_control_put(control, "go", NULL, 0)
                                             : sv_control_get(control, "go", NULL, 0, NULL);
    }
    if (rc != SV_OK)
        fprintf(stderr, "%s\n", sv_last_error());
    sv_control_close(control);
    return rc == SV_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
