/* A worker's GPU messages as a module: which way a post takes, the copier, and their rounds. */
#include <utlist.h>

#include "ps/collective/message.h"
#include "src/base/thread.h"

/* A stream that has failed rings no doorbell, so one that is this late has the GPU checked. */
#define PROBE_NS (200 * SV_NS_PER_MS)

static struct sv_messages *messages_of(struct sv_module *module)
{
    return SV_CONTAINER_OF(module, struct sv_messages, module);
}

/* --- Waiting --- */

enum sv_waiting sv_messages_waiting(const struct sv_messages *messages)
{
    const struct sv_member *member = messages->member;
    uint64_t own = sv_peer_info(sv_member_worker(member, member->rank))->gpu_id;
    bool is_shared = false;
    for (int rank = 0; rank < member->workers && !is_shared; rank++)
        is_shared =
            rank != member->rank && sv_peer_info(sv_member_worker(member, rank))->gpu_id == own;
    return is_shared && !member->gpu->has_one_queue ? SV_WAIT_ON_STREAM : SV_WAIT_IN_KERNEL;
}

void sv_message_limit_wait(const struct sv_messages *messages, struct sv_task *task,
                           uint64_t *since_ns_p)
{
    const struct sv_member *member = messages->member;
    if (*since_ns_p == SV_NEVER)
        return;
    uint64_t now_ns = sv_runtime_recent_ns(member->runtime);
    uint64_t waited_ms = (now_ns - sv_min(*since_ns_p, now_ns)) / SV_NS_PER_MS;
    if (waited_ms < sv_task_timeout_ms(task)) {
        sv_runtime_wake_at(member->runtime, sv_deadline_ns(sv_task_timeout_ms(task) - waited_ms));
        return;
    }
    *since_ns_p = SV_NEVER;
    sv_task_cancel_overdue(task);
    sv_runtime_poke(member->runtime);
}

void sv_messages_note_step(struct sv_messages *messages)
{
    messages->active_ns = sv_now_ns();
}

/* --- The copier --- */

/* Any event tells of an error that has ended the process's work on the GPU. */
static int probe(struct sv_gpu *gpu, void *stream, void **event_p)
{
    if (*event_p == NULL) {
        SV_TRY(gpu->ops->event_open(gpu, event_p));
        SV_TRY(gpu->ops->event_record(gpu, *event_p, stream));
    }
    int status = gpu->ops->event_test(gpu, *event_p);
    return status != SV_EAGAIN ? status : SV_OK;
}

static void *run_copier(void *argument)
{
    struct sv_messages *messages = argument;
    struct sv_runtime *runtime = messages->member->runtime;
    struct sv_gpu *gpu = messages->member->gpu;
    const struct sv_error *found = NULL;
    void *event = NULL;
    uint64_t probed_ns = 0;
    for (bool goes_on = true; goes_on;) {
        if (found == NULL)
            (void)sem_wait(&messages->summons);
        sv_runtime_lock(runtime);
        sv_error_keep(&messages->gpu_error, found);
        sv_error_replace(&found, NULL);
        messages->is_summoned = false;
        while (sv_eager_enqueue_due(messages) || sv_areas_tend(messages))
            continue;
        bool probes = probed_ns != messages->probed_ns;
        probed_ns = messages->probed_ns;
        goes_on = messages->has_copier;
        sv_runtime_unlock(runtime);
        if (probes && goes_on)
            sv_error_keep(&found, sv_error_of(probe(gpu, messages->stream, &event)));
    }
    if (event != NULL)
        gpu->ops->event_close(gpu, event);
    return NULL;
}

int sv_messages_start_copier(struct sv_messages *messages)
{
    if (!messages->has_copier)
        SV_TRY(sv_thread_start(&messages->copier, "sv-copier", run_copier, messages));
    messages->has_copier = true;
    return SV_OK;
}

void sv_messages_summon_copier(struct sv_messages *messages)
{
    if (!messages->is_summoned)
        sem_post(&messages->summons);
    messages->is_summoned = true;
}

/* --- The module --- */

static int take(struct sv_module *module, const struct sv_record *record)
{
    struct sv_messages *messages = messages_of(module);
    bool is_offer = record->type == SV_RECORD_PLACE_OFFER;
    if (record->bytes != (is_offer ? sizeof(struct sv_offer_record) : sizeof(struct sv_offer_id)))
        return sv_record_refuse(record->type, record->bytes);
    if (is_offer)
        return sv_offered_add(messages, record);
    if (record->type == SV_RECORD_PLACE_WITHDRAW)
        sv_offered_withdraw(messages, record);
    else
        sv_offer_release(&messages->landing, record);
    return SV_OK;
}

static void hear(struct sv_module *module, const struct sv_event *event)
{
    messages_of(module)->landing.is_full = false; /* a sender that has gone leaves room */
    sv_offered_hear(messages_of(module), event);
}

static bool poll_messages(struct sv_module *module)
{
    struct sv_messages *messages = messages_of(module);
    messages->expects_stream = false;
    bool worked = sv_captured_poll(messages);
    bool awaits_replay = messages->captured != NULL;
    worked |= sv_eager_poll(messages);
    if (messages->has_copier && sv_areas_need_copier(messages))
        sv_messages_summon_copier(messages);
    if (!messages->expects_stream && !awaits_replay)
        return worked;
    uint64_t now_ns = sv_now_ns();
    sv_doorbell_expect(messages->member->runtime, now_ns, messages->active_ns);
    if (messages->expects_stream &&
        now_ns - sv_max(messages->active_ns, messages->probed_ns) > PROBE_NS) {
        messages->probed_ns = now_ns;
        sv_messages_summon_copier(messages);
    }
    return worked;
}

int sv_messages_open(struct sv_groups *groups)
{
    static const struct sv_module_ops ops = { .first_record = SV_RECORD_PLACE_OFFER,
                                              .last_record = SV_RECORD_PLACE_RELEASE,
                                              .take = take,
                                              .hear = hear,
                                              .poll = poll_messages };
    if (groups->member->gpu == NULL)
        return SV_OK;
    SV_TRY(sv_calloc(&groups->messages, 1));
    struct sv_messages *messages = groups->messages;
    messages->member = groups->member;
    sem_init(&messages->summons, 0, 0);
    sv_module_add(groups->member, &messages->module, &ops);
    return SV_OK;
}

void sv_groups_cancel_messages(struct sv_groups *groups)
{
    if (groups == NULL || groups->messages == NULL)
        return;
    SV_LOCK_GUARD(groups->member->runtime);
    groups->messages->is_stopping = true;
    struct sv_group *group;
    DL_FOREACH(groups->open, group)
        sv_captured_abort(group, sv_epoch_why_cancelling(groups->member));
    sv_eager_cancel(groups->messages);
}

void sv_groups_stop_messages(struct sv_groups *groups)
{
    if (groups == NULL || groups->messages == NULL)
        return;
    struct sv_messages *messages = groups->messages;
    sv_runtime_lock(groups->member->runtime);
    struct sv_group *group;
    DL_FOREACH(groups->open, group)
        sv_captured_retire(group);
    bool had_copier = messages->has_copier;
    messages->has_copier = false;
    sv_runtime_unlock(groups->member->runtime);
    sem_post(&messages->summons);
    if (had_copier)
        pthread_join(messages->copier, NULL);
}

void sv_messages_close(struct sv_messages *messages)
{
    if (messages == NULL)
        return;
    sv_captured_close(messages);
    sv_bounces_close(messages);
    sv_areas_close(messages);
    sv_landing_close(messages);
    sem_destroy(&messages->summons);
    sv_error_free(messages->gpu_error);
    free(messages);
}

/* --- Rounds --- */

int sv_message_define(const struct sv_message_end *end, const struct sv_bounce *bounce,
                      const struct sv_operation_ops *ops, bool is_programs, struct sv_task **task_p,
                      void **parent_p)
{
    struct sv_collective on_host = SV_COLLECTIVE_INIT;
    on_host.kind = end->is_receive ? SV_RECEIVE : SV_SEND;
    on_host.dtype = end->dtype;
    on_host.peer = end->peer;
    on_host.tag = end->tag;
    if (bounce != NULL) {
        on_host.count = end->count;
        on_host.in = on_host.out = bounce->buffer->data;
    }
    *parent_p = NULL;
    *task_p = sv_task_new(end->group->groups->tasks, &sv_round_ops, 1);
    if (*task_p == NULL)
        return sv_fail_memory();
    struct sv_operation *round = sv_task_item(*task_p, 0);
    SV_TRY(sv_group_define_unmet(round, end->group, &on_host,
                                 bounce != NULL ? bounce->buffer->region : NULL, is_programs));
    *parent_p = sv_operation_new_parent(round, ops);
    return *parent_p != NULL ? SV_OK : sv_fail_memory();
}

static int number_send(struct sv_operation *round, const struct sv_message_end *end)
{
    struct sv_pair_key key = { (uint64_t)end->group->index, (uint64_t)end->peer, end->tag, false };
    struct sv_sequence *pair;
    SV_TRY(sv_group_pair(end->group, key, false, &pair));
    sv_round_meet(round, pair, SV_UNSET);
    return SV_OK;
}

void sv_message_take_round(struct sv_match *parent, const struct sv_message_end *end)
{
    int status = end->is_receive ? sv_match_seek(parent, end->group, end->peer, end->tag)
                                 : number_send(sv_operation_first_child(&parent->operation), end);
    if (status != SV_OK)
        sv_operation_fail(&parent->operation, sv_error_caught());
}

/* --- Posting --- */

/* A call that has a fault is left to the ordinary round, which names it. */
static bool read_end(struct sv_group *group, const struct sv_collective *collective,
                     struct sv_message_end *end)
{
    bool is_receive = collective->kind == SV_RECEIVE;
    uint64_t element_bytes = sv_dtype_size(collective->dtype);
    if (element_bytes == 0 || collective->count > SV_MAX_TENSOR_BYTES / element_bytes)
        return false;
    *end = (struct sv_message_end){ .group = group,
                                    .is_receive = is_receive,
                                    .peer = collective->peer,
                                    .dtype = collective->dtype,
                                    .tag = collective->tag,
                                    .count = collective->count,
                                    .bytes = collective->count * element_bytes,
                                    .data = is_receive ? collective->out : (char *)collective->in };
    bool has_peer =
        (end->peer >= 0 && end->peer < group->size) || (is_receive && end->peer == SV_ANY_MEMBER);
    return has_peer &&
           (end->bytes == 0 || (end->data != NULL && (uintptr_t)end->data % element_bytes == 0 &&
                                sv_memory_check(group->groups->member->gpu, "item", "it", end->data,
                                                end->bytes, true) == SV_OK));
}

int sv_message_post(struct sv_group *group, const struct sv_collective *collective,
                    struct sv_task **task_p)
{
    struct sv_gpu *gpu = group->groups->member->gpu;
    struct sv_message_end end;
    bool captures;
    *task_p = NULL;
    if ((collective->kind != SV_SEND && collective->kind != SV_RECEIVE) || gpu == NULL ||
        collective->memory != SV_MEMORY_GPU || !read_end(group, collective, &end))
        return SV_OK;
    SV_TRY(gpu->ops->stream_captures(gpu, collective->stream, &captures));
    if (!captures)
        return sv_eager_post(&end, collective->stream, task_p);
    void *joiner = NULL;
    if (collective->ends_on == SV_ENDS_ON_GROUP_STREAM)
        SV_TRY(sv_group_stream(group, &joiner));
    return sv_captured_post(&end, collective->stream, joiner, task_p);
}
