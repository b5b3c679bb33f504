/* What a worker tells `shardvan status`. */
#include "ps/checkpoint/job.h"

json_t *sv_node_report(struct sv_member *member, struct sv_waits *waits)
{
    struct sv_node *node = SV_CONTAINER_OF(member, struct sv_node, member);
    uint64_t now_ns = sv_now_ns();
    const struct sv_task *stuck[SV_REPORT_MAX_WAITS], *task;
    size_t count = 0;
    json_int_t running = 0;
    sv_hub_report(&node->hub, waits, now_ns);
    DL_FOREACH(node->tasks, task) {
        if (task->unended == 0 || (node->chore != NULL && task == node->chore->inner))
            continue;
        running++;
        if (sv_waits_admit(waits, task->since_ns, now_ns))
            stuck[count++] = task;
    }
    json_t *counters = json_pack(
        "{sI sI sI sI sI sI}", "tasks_running", running, "tasks_done", (json_int_t)node->tasks_done,
        "tasks_failed", (json_int_t)node->tasks_failed, "pushed_bytes",
        (json_int_t)node->stats.pushed_bytes, "pulled_bytes", (json_int_t)node->stats.pulled_bytes,
        "nccl_calls", (json_int_t)node->stats.nccl_calls);
    if (count > 0)
        sv_tasks_report(stuck, count, waits, now_ns);
    return counters;
}
