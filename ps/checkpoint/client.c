/* The worker's module for saves and loads. */

#include "ps/checkpoint/job.h"

static int take_progress(struct sv_module *module, const struct sv_record *record)
{
    (void)record;
    sv_tasks_note_progress(SV_CONTAINER_OF(module, struct sv_checkpoint_client, module)->tasks);
    return SV_OK;
}

static void hear(struct sv_module *module, const struct sv_event *event)
{
    if (event->kind == SV_ON_EPOCH)
        SV_CONTAINER_OF(module, struct sv_checkpoint_client, module)->job_count = 0;
}

int sv_checkpoint_client_open(const struct sv_member *member, struct sv_tasks *tasks,
                              struct sv_store *store, struct sv_groups *groups,
                              struct sv_checkpoint_client **client_p)
{
    static const struct sv_module_ops ops = { SV_RECORD_PROGRESS, SV_RECORD_PROGRESS,
                                              .take = take_progress, .hear = hear };
    SV_TRY(sv_calloc(client_p, 1));
    struct sv_checkpoint_client *client = *client_p;
    *client = (struct sv_checkpoint_client){
        .member = member, .tasks = tasks, .store = store, .groups = groups
    };
    sv_module_add(member, &client->module, &ops);
    return SV_OK;
}
