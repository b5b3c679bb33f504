/* Opening and closing a worker. */
#include <stdlib.h>

#include "ps/local/local.h"
#include "ps/node/internal.h"

/* For the others to learn of a death, so that they blame it and not the server that goes next. */
#define GRACE_MS 2000

static int join(struct sv_node *node, const struct sv_node_opts *opts)
{
    struct sv_member *member = &node->member;
    bool has_nccl;
    SV_TRY(sv_member_open(member, opts, SV_ROLE_WORKER));
    SV_TRY(sv_local_prepare(member, &has_nccl));
    SV_TRY(sv_member_join(member, has_nccl));
    enum sv_van_kind van;
    for (int server = 0; server < member->servers && !node->opens_partly; server++)
        SV_TRY(sv_peer_van(sv_member_server(member, server), &van));

    sv_embedded_watch(node);
    SV_TRY(sv_channel_table_new(member, &node->channels));
    SV_TRY(sv_tasks_open(member, &node->tasks));
    SV_TRY(sv_store_open(member, node->tasks, &node->store));
    SV_TRY(sv_store_server_open(member, NULL, &node->executor));
    SV_TRY(sv_groups_open(member, node->tasks, node->store, node->executor, &node->groups));
    SV_TRY(sv_checkpoint_client_open(member, node->tasks, node->store, node->groups,
                                     &node->checkpoints));
    SV_TRY(sv_member_start(member));
    return sv_local_start(sv_store_local(node->store));
}

static int open_node(const struct sv_node_opts *opts, bool partly, struct sv_node **node_p)
{
    struct sv_node *node;
    SV_TRY(sv_calloc(&node, 1));
    node->opens_partly = partly;
    int status = sv_embedded_open(node, opts, join);
    if (status != SV_OK) {
        sv_node_leave(node);
        sv_node_end_embedded(node, false);
        sv_node_close(node);
        return status;
    }
    *node_p = node;
    return SV_OK;
}

int sv_node_open(const struct sv_node_opts *opts, struct sv_node **node_p)
{
    return open_node(opts, false, node_p);
}

int sv_node_open_partly(const struct sv_node_opts *opts, struct sv_node **node_p)
{
    return open_node(opts, true, node_p);
}

void sv_node_mark_failed(struct sv_node *node)
{
    if (node->member.control != NULL)
        sv_control_mark_failed(node->member.control);
}

/* Leaving waits for the callbacks, and so would wait for itself. */
static bool refuse_in_callback(const struct sv_node *node, const char *call)
{
    if (node->tasks == NULL)
        return false;
    SV_LOCK_GUARD(node->member.runtime);
    if (!sv_callbacks_run_here(node->member.runtime))
        return false;
    (void)sv_fail(SV_EINVAL, "%s does nothing in a task's callback; call it on another thread",
                  call);
    sv_log(&node->member.settings.log, SV_LOG_ERROR, "%s", sv_last_error());
    return true;
}

void sv_node_leave(struct sv_node *node)
{
    if (refuse_in_callback(node, __func__))
        return;
    SV_KEEP_LAST_ERROR;
    sv_groups_cancel_messages(node->groups);
    sv_groups_stop(node->groups);
    sv_tasks_stop(node->tasks);
    sv_groups_stop_messages(node->groups);
    sv_channel_table_close(node->channels);
    sv_local_stop(sv_store_local(node->store));
    /* One more pass, since how long an embedded server stays depends on the scheduler's events. */
    if (node->tasks != NULL) {
        sv_runtime_lock(node->member.runtime);
        sv_runtime_unlock(node->member.runtime);
    }
    sv_member_leave(&node->member);
    sv_store_leave(node->store);
}

void sv_node_end_embedded(struct sv_node *node, int wait)
{
    sv_embedded_end(&node->embedded, wait ? SV_NEVER : 0);
}

void sv_node_close(struct sv_node *node)
{
    if (node == NULL || refuse_in_callback(node, __func__))
        return;
    SV_KEEP_LAST_ERROR;
    sv_node_leave(node);
    free(node->checkpoints);
    sv_groups_close(node->groups);
    sv_store_close(node->store);
    sv_store_server_close(node->executor);
    sv_embedded_end(&node->embedded, node->embedded.dead > 0 ? sv_deadline_ns(GRACE_MS) : SV_NEVER);
    free(node->tasks);
    sv_channel_table_free(node->channels);
    sv_member_close(&node->member);
    free(node);
}
