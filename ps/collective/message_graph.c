/* GPU messages in graphs: capturing them, their gates, and the round that each replay takes.
 *
 *     send:     await ready, copy; mark        the round's end opens `ready` for the next replay
 *     receive:  mark; ...; await ready, copy   the round's end opens `ready` for this one
 *
 * Nothing tells when a graph is destroyed, so a captured message lasts until its group closes. Once
 * a replay of it has failed, all later ones do, since a program's failure lasts. */
#include <utlist.h>

#include "ps/collective/message.h"

#define RETIRED_LOOK_MS 10

struct gate_key {
    uint64_t group, peer, tag, is_receive;
};

struct gate {
    struct gate_key key;
    struct sv_bounce *bounce;
};

struct sv_captured {
    struct sv_message_end end; /* its group is NULL once that has closed */
    struct sv_bounce *bounce, *gate;
    uint64_t capture_id;
    bool has_copy; /* in the graph. A receive gets that when a stream is asked to wait for it */
    const struct sv_error *error;
    struct sv_task *replay; /* that runs, or NULL */
    uint64_t replay_since_ns;
    enum sv_parked parked;
    struct sv_captured *prev, *next;
};

/* --- Gates --- */

static struct gate_key key_of(const struct sv_message_end *end)
{
    return (struct gate_key){ (uintptr_t)end->group, (uint64_t)end->peer, end->tag,
                              end->is_receive };
}

struct sv_bounce *sv_gate_find(const struct sv_message_end *end)
{
    struct gate_key key = key_of(end);
    const struct gate *gate = sv_dict_find(&end->group->groups->messages->gates, &key, sizeof(key));
    return gate != NULL ? gate->bounce : NULL;
}

/* It gives up the lock meanwhile. */
static int take_for_graph(struct sv_messages *messages, const struct sv_message_end *end_or_null,
                          struct sv_bounce **bounce_p)
{
    SV_TRY(sv_bounce_take(messages, end_or_null, bounce_p));
    sv_runtime_unlock(messages->member->runtime);
    int status = sv_bounce_prepare_for_graph(*bounce_p);
    sv_runtime_lock(messages->member->runtime);
    if (status != SV_OK)
        sv_bounce_give_back(*bounce_p);
    return status;
}

static int open_gate(struct sv_messages *messages, const struct sv_message_end *end)
{
    struct sv_bounce *bounce;
    if (sv_gate_find(end) != NULL)
        return SV_OK;
    SV_TRY(take_for_graph(messages, NULL, &bounce));
    struct gate_key key = key_of(end);
    struct gate *gate = sv_dict_obtain(&messages->gates, &key, sizeof(key), sizeof(*gate));
    if (gate == NULL || gate->bounce != NULL) {
        sv_bounce_give_back(bounce);
        return gate != NULL ? SV_OK : sv_fail_memory();
    }
    gate->bounce = bounce;
    sv_doorbell_open(&bounce->bells->ready);
    return SV_OK;
}

/* --- Replays --- */

/* The parent of a round that no task of the program's stands for. */
struct replay {
    struct sv_match match;
    struct sv_group *group;
    struct sv_captured *captured; /* NULL for a round that is forfeited */
};

static struct replay *replay_of(const struct sv_operation *operation)
{
    return (struct replay *)operation;
}

static void tell_next_call(const struct sv_captured *captured)
{
    struct sv_group *group = captured->end.group;
    sv_scope_note_failure(group->groups->tasks, &group->scope,
                          sv_error_prefix(sv_error_clone(captured->error), "%s in a graph",
                                          captured->end.is_receive ? "receive" : "send"));
}

static void start_replay(struct sv_operation *operation)
{
    replay_of(operation)->group->replays++;
}

static int advance_replay(struct sv_operation *operation)
{
    return sv_match_waits(&replay_of(operation)->match) ? SV_EAGAIN
                                                        : sv_plain_parent_ops.advance(operation);
}

static void fail_replay(struct sv_operation *operation, const struct sv_error *why)
{
    struct replay *replay = replay_of(operation);
    sv_match_leave(&replay->match);
    if (replay->captured != NULL)
        sv_error_keep(&replay->captured->error, why);
}

static void inspect_replay(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    sv_match_inspect(&replay_of(operation)->match, facts);
}

static void release_stream(const struct sv_captured *captured)
{
    sv_messages_note_step(captured->bounce->messages);
    if (captured->error == NULL) {
        sv_doorbell_open(&captured->bounce->bells->ready);
        return;
    }
    tell_next_call(captured);
    sv_doorbell_fail(&captured->bounce->bells->ready);
}

static void release_replay(struct sv_operation *operation)
{
    struct replay *replay = replay_of(operation);
    replay->group->replays--;
    if (replay->captured != NULL)
        release_stream(replay->captured);
}

static int take_round(const struct sv_message_end *end, struct sv_captured *captured,
                      struct sv_task **task_p)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct replay),
                                                 .start = start_replay,
                                                 .advance = advance_replay,
                                                 .fail = fail_replay,
                                                 .inspect = inspect_replay,
                                                 .release = release_replay };
    struct sv_task *task;
    void *parent;
    int status = sv_message_define(end, captured != NULL ? captured->bounce : NULL, &ops, false,
                                   &task, &parent);
    struct replay *replay = parent;
    if (replay == NULL)
        return task != NULL ? sv_task_start(task, status, NULL, &task) : status;
    replay->group = end->group;
    replay->captured = captured;
    SV_TRY(sv_task_start_within(task, SV_OK, NULL, captured != NULL ? &captured->replay : NULL));
    sv_message_take_round(&replay->match, end);
    *task_p = task;
    return SV_OK;
}

/* If not even that can be done, the worker is leaving or recovers, and the peer hears of that. */
void sv_message_forfeit(const struct sv_message_end *end, const struct sv_error *why)
{
    struct sv_task *task = NULL;
    if (!end->group->groups->messages->is_stopping && take_round(end, NULL, &task) == SV_OK)
        sv_task_fail(task, why);
}

static int begin_replay(struct sv_captured *captured)
{
    struct sv_task *task;
    SV_TRY(sv_fail_with(captured->error));
    if (!captured->has_copy)
        return sv_fail(SV_EINVAL, "no stream waits for it in the graph; call sv_task_wait_stream "
                                  "before the capture ends");
    captured->replay_since_ns = sv_now_ns();
    return take_round(&captured->end, captured, &task);
}

static bool watch(struct sv_messages *messages, struct sv_captured *captured)
{
    union sv_doorbell *mark = &captured->bounce->bells->mark;
    if (captured->replay != NULL) {
        sv_message_limit_wait(messages, captured->replay, &captured->replay_since_ns);
        return false;
    }
    if (sv_doorbell_rung(mark) == 0)
        return false;
    sv_doorbell_close(mark);
    if (begin_replay(captured) != SV_OK) {
        sv_error_keep(&captured->error, sv_error_caught());
        sv_message_forfeit(&captured->end, captured->error);
        release_stream(captured);
    }
    sv_messages_note_step(messages);
    sv_doorbell_open(&captured->gate->bells->ready);
    return true;
}

/* Its doorbell has failed, so no copy that begins from now on touches the buffer. */
static void drain(struct sv_messages *messages, struct sv_captured *retired)
{
    const struct sv_program_report *report = &retired->bounce->bells->report;
    uint64_t begun = __atomic_load_n(&report->begun, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&report->ended, __ATOMIC_SEQ_CST) >= begun || messages->gpu_error != NULL)
        sv_bounce_drop_buffer(retired->bounce);
    else
        sv_runtime_wake_at(messages->member->runtime, sv_deadline_ns(RETIRED_LOOK_MS));
}

bool sv_captured_poll(struct sv_messages *messages)
{
    bool worked = false;
    struct sv_captured *captured, *next;
    DL_FOREACH(messages->captured, captured)
        worked |= watch(messages, captured);
    DL_FOREACH_SAFE(messages->draining, captured, next) {
        drain(messages, captured);
        if (captured->bounce->buffer != NULL)
            continue;
        DL_DELETE(messages->draining, captured);
        DL_APPEND(messages->retired, captured);
    }
    return worked;
}

/* --- Ending --- */

void sv_captured_abort(const struct sv_group *group, const struct sv_error *why)
{
    const struct sv_messages *messages = group->groups->messages;
    struct sv_captured *captured;
    if (messages == NULL)
        return;
    DL_FOREACH(messages->captured, captured) {
        if (captured->end.group != group)
            continue;
        sv_error_keep(&captured->error, why);
        if (captured->replay != NULL)
            sv_task_cancel_locked(captured->replay);
    }
}

static bool has_no_replay(void *group)
{
    return ((const struct sv_group *)group)->replays == 0;
}

/* The doorbells stay until the node closes, for replays that are yet to come to them. */
void sv_captured_retire(struct sv_group *group)
{
    struct sv_messages *messages = group->groups->messages;
    if (messages == NULL)
        return;
    struct sv_runtime *runtime = messages->member->runtime;
    sv_runtime_wait(runtime, has_no_replay, group, SV_NEVER);
    struct sv_captured *captured, *next;
    DL_FOREACH_SAFE(messages->captured, captured, next) {
        if (captured->end.group != group)
            continue;
        captured->end.group = NULL;
        sv_doorbell_fail(&captured->bounce->bells->ready);
        sv_parked_set(runtime, &captured->parked, SV_PARKED_NO);
        DL_DELETE(messages->captured, captured);
        DL_APPEND(messages->draining, captured);
    }
    struct gate *gate;
    SV_DICT_EACH(gate, &messages->gates) {
        if (gate->key.group != (uintptr_t)group)
            continue;
        sv_doorbell_fail(&gate->bounce->bells->ready);
        free(sv_dict_remove(&messages->gates, &gate->key, sizeof(gate->key)));
    }
}

void sv_captured_close(struct sv_messages *messages)
{
    sv_assert(messages->captured == NULL);
    struct sv_captured *captured, *next;
    DL_CONCAT(messages->retired, messages->draining);
    DL_FOREACH_SAFE(messages->retired, captured, next) {
        sv_error_free(captured->error);
        free(captured);
    }
    sv_dict_free(&messages->gates, free);
}

/* --- Capturing --- */

/* The item of the task that a captured post returns. It ends at once. */
struct stub {
    struct sv_operation operation;
    struct sv_captured *captured;
};

static int capture_copy(struct sv_captured *captured, void *stream)
{
    struct sv_messages *messages = captured->bounce->messages;
    sv_runtime_lock(messages->member->runtime);
    bool is_closed = captured->end.group == NULL;
    enum sv_waiting waiting = sv_messages_waiting(messages);
    captured->has_copy = !is_closed;
    sv_runtime_unlock(messages->member->runtime);
    if (is_closed)
        return sv_fail(SV_ECLOSED, "the group has been closed");
    return sv_bounce_enqueue_copy(captured->bounce, &captured->end, SV_COPY_IN_GRAPH, waiting,
                                  stream);
}

static int wait_stream(struct sv_operation *operation, void *stream)
{
    struct sv_captured *captured = ((struct stub *)operation)->captured;
    struct sv_gpu *gpu = captured->bounce->messages->member->gpu;
    bool captures;
    uint64_t id = 0;
    SV_TRY(gpu->ops->stream_captures(gpu, stream, &captures));
    SV_TRY(captures ? gpu->ops->capture_id(gpu, stream, &id) : SV_OK);
    if (!captures || id != captured->capture_id)
        return captured->has_copy ? SV_OK
                                  : sv_fail(SV_EINVAL, "a receive that has been captured must be "
                                                       "waited for by a stream of that capture");
    SV_TRY(gpu->ops->stream_wait_event(gpu, stream, captured->bounce->event));
    return captured->has_copy ? SV_OK : capture_copy(captured, stream);
}

static int add_captured(const struct sv_message_end *end, struct sv_captured *captured)
{
    struct sv_messages *messages = end->group->groups->messages;
    SV_LOCK_GUARD(messages->member->runtime);
    SV_TRY(sv_span_find(messages->member->buffers,
                        &(struct sv_span){ .data = end->data, .bytes = end->bytes }));
    SV_TRY(open_gate(messages, end));
    SV_TRY(take_for_graph(messages, end, &captured->bounce));
    if (sv_group_check_open(end->group) != SV_OK) {
        sv_bounce_give_back(captured->bounce);
        return sv_error_status();
    }
    captured->end = *end;
    captured->gate = sv_gate_find(end);
    if (!end->is_receive)
        sv_doorbell_open(&captured->bounce->bells->ready);
    sv_parked_set(messages->member->runtime, &captured->parked, SV_PARKED_MAYBE);
    DL_APPEND(messages->captured, captured);
    return SV_OK;
}

static int capture(struct sv_captured *captured, void *stream, void *joiner)
{
    struct sv_bounce *bounce = captured->bounce;
    const struct sv_member *member = bounce->messages->member;
    struct sv_gpu *gpu = member->gpu;
    sv_runtime_lock(member->runtime);
    enum sv_waiting waiting = sv_messages_waiting(bounce->messages);
    sv_runtime_unlock(member->runtime);
    SV_TRY(gpu->ops->capture_id(gpu, stream, &captured->capture_id));
    SV_TRY(captured->end.is_receive ? SV_OK : capture_copy(captured, stream));
    SV_TRY(sv_bounce_enqueue_mark(bounce, captured->gate, waiting, stream));
    SV_TRY(gpu->ops->event_record(gpu, bounce->event, stream));
    return joiner != NULL ? gpu->ops->stream_wait_event(gpu, joiner, bounce->event) : SV_OK;
}

int sv_captured_post(const struct sv_message_end *end, void *stream, void *joiner,
                     struct sv_task **task_p)
{
    static const struct sv_operation_ops ops = { .bytes = sizeof(struct stub),
                                                 .advance = sv_operation_finish,
                                                 .wait_stream = wait_stream };
    const struct sv_groups *groups = end->group->groups;
    if (end->peer == SV_ANY_MEMBER)
        return sv_fail(SV_EINVAL, "a receive from any member cannot be captured in a graph");
    struct sv_captured *captured;
    SV_TRY(sv_calloc(&captured, 1));
    int status = add_captured(end, captured);
    if (status != SV_OK) {
        free(captured);
        return status;
    }
    SV_TRY(capture(captured, stream, joiner));
    struct sv_task *task = sv_task_new(groups->tasks, &ops, 1);
    if (task == NULL)
        return sv_fail_memory();
    ((struct stub *)sv_task_item(task, 0))->captured = captured;
    sv_task_note_captured(task);
    SV_LOCK_GUARD(groups->member->runtime);
    return sv_task_start(task, SV_OK, NULL, task_p);
}
