/* Posting a call: finding it a pipeline that works, and enqueuing or capturing it. */
#include <utlist.h>

#include "ps/collective/pipeline.h"
#include "src/base/thread.h"

/* --- Which collectives are calls. One with a fault is left to the ordinary round, which names it.
 */

static struct sv_address_range range_of(const struct sv_group *group,
                                        const struct sv_collective *collective, bool is_output)
{
    uintptr_t start = (uintptr_t)(is_output ? collective->out : collective->in);
    return (struct sv_address_range){ start,
                                      start + sv_collective_bytes(group, collective, is_output) };
}

static bool is_gpu_buffer(struct sv_gpu *gpu, struct sv_address_range range, const void *data,
                          enum sv_dtype dtype)
{
    return range.start == range.end ||
           (data != NULL && range.start % sv_dtype_size(dtype) == 0 &&
            sv_memory_check(gpu, "item", "it", data, range.end - range.start, true) == SV_OK);
}

/* They are apart, or the smaller one is at this member's place in the larger. */
static bool fit_together(const struct sv_group *group, enum sv_collective_kind kind,
                         struct sv_address_range a, struct sv_address_range b)
{
    uint64_t a_bytes = a.end - a.start, b_bytes = b.end - b.start;
    if (a_bytes > b_bytes)
        return fit_together(group, kind, b, a);
    bool may_overlap = kind != SV_ALL_TO_ALL_V && (kind != SV_ALL_TO_ALL || group->size == 1);
    return a_bytes == 0 || a.end <= b.start || b.end <= a.start ||
           (may_overlap &&
            a.start == b.start + (a_bytes < b_bytes ? (uint64_t)group->index * a_bytes : 0));
}

static bool has_valid_counts(const struct sv_group *group, const struct sv_collective *collective)
{
    const uint64_t *sent = collective->in_counts, *received = collective->out_counts;
    uint64_t most = SV_MAX_TENSOR_BYTES / sv_dtype_size(collective->dtype);
    if (collective->kind != SV_ALL_TO_ALL_V) {
        for (int axis = 0; axis < sv_recipe_of(collective->kind)->member_axes; axis++)
            most /= (uint64_t)group->size;
        return collective->count <= most;
    }
    bool is_valid =
        sent != NULL && received != NULL && sent[group->index] == received[group->index];
    for (int i = 0; i < group->size && is_valid; i++)
        is_valid = sent[i] <= most && received[i] <= most;
    return is_valid;
}

/* It clears the fields that the kind ignores, since members need not agree on those. */
static bool is_call(const struct sv_group *group, struct sv_collective *collective)
{
    struct sv_gpu *gpu = group->groups->member->gpu;
    enum sv_collective_kind kind = collective->kind;
    const struct sv_recipe *recipe = sv_recipe_of(kind);
    if (collective->memory != SV_MEMORY_GPU || gpu == NULL || kind == SV_SEND ||
        kind == SV_RECEIVE || kind == SV_BARRIER || (unsigned)collective->dtype >= SV_DTYPE_COUNT)
        return false;
    if (kind == SV_ALL_TO_ALL_V)
        collective->count = 0;
    if (kind == SV_ALL_TO_ALL_V || (recipe->in != SV_ROOT && recipe->out != SV_ROOT))
        collective->peer = 0;
    if (recipe->in != SV_TERMS)
        collective->op = SV_OP_SUM;
    else if (!sv_op_reduces(collective->op) || !sv_dtype_has_op(collective->dtype, collective->op))
        return false;
    if (collective->peer < 0 || collective->peer >= group->size ||
        !has_valid_counts(group, collective))
        return false;
    struct sv_address_range in = range_of(group, collective, false);
    struct sv_address_range out = range_of(group, collective, true);
    bool is_in_place = in.start == out.start && in.end == out.end;
    return is_gpu_buffer(gpu, in, collective->in, collective->dtype) &&
           (is_in_place || is_gpu_buffer(gpu, out, collective->out, collective->dtype)) &&
           fit_together(group, kind, in, out);
}

static bool all_have_gpus(const struct sv_group *group)
{
    bool all_have = true;
    for (int i = 0; i < group->size && all_have && !group->has_met; i++)
        all_have =
            sv_peer_info(sv_member_worker(group->groups->member, group->ranks[i]))->gpu != NULL;
    return all_have;
}

/* --- Finding it a pipeline. The lock is given up in waits. --- */

static uint64_t last_number(const struct sv_group *group)
{
    return sv_epoch_current(group->groups->member) * SV_EPOCH_ROUNDS + group->calls;
}

/* The earliest that a call posted now can be in its pipeline. */
static uint64_t next_call(const struct sv_pipeline *pipeline)
{
    return sv_max(pipeline->tickets, sv_board_read(&pipeline->seat->report.begun)) + 1;
}

/* Count the call, and fail it for the others too. */
static int refuse(struct sv_group *group, const struct sv_error *why)
{
    struct sv_pipeline *pipeline = group->pipeline;
    group->calls++;
    if (pipeline != NULL)
        sv_pipeline_raise(pipeline, pipeline->is_captured ? 0 : ++pipeline->tickets, why);
    if (pipeline == NULL || !pipeline->is_captured)
        sv_exchange_abandon(group, last_number(group),
                            pipeline != NULL ? sv_first_segment(pipeline->tickets) : 0, why);
    return sv_fail_with(why);
}

static bool is_settled(void *argument)
{
    const struct sv_pipeline *pipeline = ((const struct sv_group *)argument)->pipeline;
    return pipeline == NULL ||
           (pipeline->calls == NULL && pipeline->exchange == NULL && pipeline->why != NULL);
}

/* Its failures are known to the group's scope only once its calls have ended. */
static int retire_if_broken(struct sv_group *group, bool *is_shared_p)
{
    const struct sv_member *member = group->groups->member;
    struct sv_pipeline *pipeline = group->pipeline;
    if (pipeline == NULL)
        return SV_OK;
    if (sv_board_read(&pipeline->seat->report.failed) == 0 &&
        !sv_board_is_due(pipeline->board, next_call(pipeline)))
        return SV_OK;
    sv_pipeline_poll(pipeline);
    if (!sv_runtime_wait(member->runtime, is_settled, group,
                         sv_deadline_ns(member->settings.timeout_ms)))
        return sv_fail(SV_ETIMEDOUT, "an earlier call has failed, and the GPU has not finished the "
                                     "work that was on the stream before it");
    /* If this is the first call to fail, the other hosts have it in the old pipeline. */
    *is_shared_p = group->pipeline != NULL && !pipeline->is_captured &&
                   sv_board_read(&pipeline->board->alarm) == next_call(pipeline);
    if (*is_shared_p)
        return refuse(group, sv_error_clone(pipeline->why));
    if (group->pipeline == NULL || !pipeline->is_captured) {
        group->pipeline = NULL;
        return SV_OK;
    }
    (void)sv_scope_check(group->groups->tasks, &group->scope);
    pipeline->has_told_program = true;
    uint64_t number = next_call(pipeline) + pipeline->refusals++; /* for members with no graphs */
    sv_exchange_abandon(group, pipeline->base + number, 0, pipeline->why);
    return sv_fail_with(sv_error_prefix(
        sv_error_clone(pipeline->why), "%s",
        group->is_of_writers
            ? "ordered items that have been captured in a graph do not go on after a failure, so "
              "call sv_node_recover and capture them again"
            : "a group that has been captured in a graph does not go on after a failure, so open a "
              "new one"));
}

/* Before the members have met, the others wait for it in a round of the group's own. */
static int refuse_next(struct sv_group *group, const struct sv_error *why)
{
    if (group->has_met)
        return refuse(group, why);
    sv_runtime_unlock(group->groups->member->runtime);
    sv_group_abandon(group, why);
    sv_runtime_lock(group->groups->member->runtime);
    return sv_fail_with(why);
}

void sv_call_refuse(struct sv_group *group, const struct sv_error *why)
{
    SV_MUTEX_GUARD(&group->posting);
    SV_LOCK_GUARD(group->groups->member->runtime);
    bool is_shared;
    if (retire_if_broken(group, &is_shared) == SV_OK)
        (void)refuse_next(group, why);
}

/* Once all members have come, waiting for the work that was enqueued before holds none up. */
static int open_pipeline(struct sv_group *group, bool captures)
{
    struct sv_groups *groups = group->groups;
    struct sv_pipeline *pipeline;
    if (sv_calloc(&pipeline, 1) != SV_OK)
        return refuse(group, sv_error_caught());
    *pipeline = (struct sv_pipeline){ .member = groups->member,
                                      .groups = groups,
                                      .base = last_number(group),
                                      .is_posting = true,
                                      .group = group };
    DL_APPEND(groups->pipelines, pipeline);
    group->pipeline = pipeline;
    int status = sv_pipeline_open(pipeline);
    if (status == SV_OK && !captures)
        sv_pipelines_free_spent(groups);
    pipeline->is_posting = false;
    if (group->pipeline == NULL) { /* another thread has begun an epoch */
        sv_pipeline_raise(pipeline, 0, sv_epoch_why_cancelling(groups->member));
        return sv_fail_with(sv_epoch_why_cancelling(groups->member));
    }
    if (status != SV_OK) {
        group->pipeline = NULL;
        group->calls++;
    }
    return status;
}

static bool needs_engine(const struct sv_call *call)
{
    return call->pipeline->hosts.count > 1 || call->ordered.model != NULL;
}

/* What the engine needs later, for such a call. */
static int plan_segments(struct sv_group *group, struct sv_call *call)
{
    struct sv_pipeline *pipeline = call->pipeline;
    struct sv_collective *collective = &call->collective;
    size_t size = (size_t)group->size;
    if (collective->kind == SV_ALL_TO_ALL_V) {
        SV_TRY(sv_calloc(&call->counts, 2 * size));
        collective->in_counts =
            memcpy(call->counts, collective->in_counts, size * sizeof(uint64_t));
        collective->out_counts =
            memcpy(call->counts + size, collective->out_counts, size * sizeof(uint64_t));
    }
    pipeline->has_exchanges = true;
    call->segments = call->ordered.model != NULL
                         ? sv_ordered_cut(&call->ordered)
                         : sv_segments_cut(group, &pipeline->hosts, collective);
    uint64_t bytes = sv_min(call->segments.count, SV_RING_SLOTS) * call->segments.slot_bytes;
    if (pipeline->ring == NULL || pipeline->ring->bytes < bytes)
        SV_TRY(sv_pipeline_grow_ring(pipeline, bytes));
    call->ring = pipeline->ring;
    return SV_OK;
}

/* On success the pipeline is_posting. *is_shared_p says whether the others caused a failure. */
static int find_pipeline(struct sv_group *group, struct sv_call *call, bool captures,
                         bool *is_shared_p)
{
    SV_TRY(sv_group_check_open(group));
    call->number = last_number(group) + 1; /* for an error's text; an epoch may begin in a wait */
    SV_TRY(retire_if_broken(group, is_shared_p));
    if (sv_scope_check(group->groups->tasks, &group->scope) != SV_OK)
        return refuse_next(group, sv_error_caught());
    call->number = last_number(group) + 1;
    *is_shared_p = true;
    if (!group->has_met)
        SV_TRY(sv_group_meet_on_gpus(group, call));
    if (group->pipeline == NULL)
        SV_TRY(open_pipeline(group, captures));
    *is_shared_p = false;
    struct sv_pipeline *pipeline = call->pipeline = group->pipeline;
    pipeline->is_posting = true;
    int status = needs_engine(call) ? plan_segments(group, call) : SV_OK;
    if (status == SV_OK)
        status = sv_group_check_open(group);
    pipeline->is_posting = status == SV_OK;
    return status == SV_OK ? SV_OK : refuse(group, sv_error_caught());
}

/* --- Enqueuing, without the lock --- */

static int follow(const struct sv_pipeline *pipeline, void *follower, void *leader)
{
    struct sv_gpu *gpu = pipeline->member->gpu;
    if (follower == leader)
        return SV_OK;
    SV_TRY(gpu->ops->event_record(gpu, pipeline->fork, leader));
    return gpu->ops->stream_wait_event(gpu, follower, pipeline->fork);
}

/* Where processes take turns at the GPU, the call goes on the caller's own stream. A graph gives
 * work of another priority a queue of its own, and waits between queues keep the GPU from the
 * others. */
static int capture(struct sv_script *script, struct sv_pipeline *pipeline)
{
    const struct sv_collective *collective = &script->call->collective;
    struct sv_gpu *gpu = pipeline->member->gpu;
    uint64_t id;
    SV_TRY(follow(pipeline, pipeline->stream, collective->stream));
    SV_TRY(gpu->ops->capture_id(gpu, pipeline->stream, &id));
    if (pipeline->waiting == SV_WAIT_ON_STREAM)
        script->stream = collective->stream;
    SV_TRY(follow(pipeline, script->stream, pipeline->stream));
    if (pipeline->record_node == NULL || id != pipeline->capture) {
        pipeline->record_node = NULL;
        SV_TRY(gpu->ops->capture_wait(gpu, script->stream, pipeline->last));
    }
    pipeline->has_capture = true;
    pipeline->capture = id;
    SV_TRY(sv_script_write(script, 0, pipeline->waiting));
    SV_TRY(gpu->ops->capture_record(gpu, pipeline->last, script->stream, &pipeline->record_node));
    SV_TRY(follow(pipeline, pipeline->stream, script->stream));
    if (collective->ends_on != SV_ENDS_ON_GROUP_STREAM && script->stream != collective->stream)
        SV_TRY(follow(pipeline, collective->stream, pipeline->stream));
    return script->has_halted ? sv_comm_await(pipeline->comm) : SV_OK;
}

static int enqueue(struct sv_script *script, struct sv_call *call)
{
    const struct sv_pipeline *pipeline = call->pipeline;
    struct sv_gpu *gpu = pipeline->member->gpu;
    if (call->event == NULL)
        SV_TRY(gpu->ops->event_open(gpu, &call->event));
    if (pipeline->has_capture)
        SV_TRY(gpu->ops->stream_wait_event(gpu, pipeline->stream, pipeline->last));
    SV_TRY(follow(pipeline, pipeline->stream, call->collective.stream));
    SV_TRY(sv_script_write(script, call->ticket,
                           call->is_parked ? pipeline->waiting : SV_WAIT_ON_HOST));
    SV_TRY(gpu->ops->event_record(gpu, pipeline->last, pipeline->stream));
    SV_TRY(gpu->ops->event_record(gpu, call->event, pipeline->stream));
    if (call->collective.ends_on != SV_ENDS_ON_CALLER_STREAM)
        return SV_OK;
    struct sv_end end = sv_call_end(call);
    return sv_stream_await_end(gpu, call->collective.stream, &end);
}

/* --- Posting. These take the lock from their caller, and give it up. --- */

static void script_start(struct sv_script *script, const struct sv_group *group,
                         const struct sv_call *call)
{
    script->pipeline = call->pipeline;
    script->group = group;
    script->call = call;
    script->stream = call->pipeline->stream;
}

/* The engine may meet it in any replay, so a call that needs it stays with its pipeline. */
static int post_captured(struct sv_group *group, struct sv_call *call, struct sv_task **task_p)
{
    struct sv_pipeline *pipeline = call->pipeline;
    bool is_kept = needs_engine(call);
    pipeline->is_captured = true;
    if (pipeline->comm != NULL)
        sv_comm_note_capture(pipeline->comm);
    sv_pipeline_note_parking(pipeline, 0);
    if (is_kept)
        LL_PREPEND(pipeline->captured, call);
    int status = is_kept ? sv_watchdog_start(pipeline) : SV_OK;
    sv_runtime_unlock(pipeline->member->runtime);
    struct sv_script script;
    script_start(&script, group, call);
    if (status == SV_OK)
        status = capture(&script, pipeline);
    if (!is_kept)
        sv_call_free(call);
    pipeline->is_posting = false;
    return status == SV_OK ? sv_task_of_capture(group->groups->tasks, task_p) : status;
}

static void join_pipeline(struct sv_group *group, struct sv_call *call)
{
    struct sv_pipeline *pipeline = call->pipeline;
    call->event = sv_runtime_take_event(pipeline->member->runtime);
    group->calls++;
    call->ticket = ++pipeline->tickets;
    call->is_parked = (group->size > 1 || needs_engine(call)) &&
                      sv_member_may_park(pipeline->member, pipeline->parked == SV_PARKED_YES);
    if (pipeline->calls == NULL)
        pipeline->active_ns = sv_now_ns();
    DL_APPEND(pipeline->calls, call);
    sv_pipeline_note_parking(pipeline, call->is_parked);
    pipeline->is_posting = false;
    bool has_model = call->ordered.model != NULL;
    struct sv_operation_uses uses = {
        .in = has_model ? call->ordered.in : range_of(group, &call->collective, false),
        .out = has_model ? call->ordered.out : range_of(group, &call->collective, true),
        .scope = &group->scope,
        .order = SV_ORDER_COLLECTIVE,
        .writes = true
    };
    sv_operation_define(&call->operation, &uses);
    call->users[0] = sv_buffers_use(pipeline->member->buffers, uses.in.start, uses.in.end);
    call->users[1] = sv_buffers_use(pipeline->member->buffers, uses.out.start, uses.out.end);
}

static int post_eagerly(struct sv_group *group, struct sv_task *task, struct sv_task **task_p)
{
    struct sv_call *call = sv_task_item(task, 0);
    struct sv_pipeline *pipeline = call->pipeline;
    bool is_watched = sv_calls_are_pending(pipeline);
    join_pipeline(group, call);
    sv_task_start_enqueued(task);
    if (call->collective.ends_on != SV_ENDS_ON_HOST)
        sv_task_note_unwatched(task);
    struct sv_script script;
    script_start(&script, group, call);
    int status = sv_task_follow_and_unlock(task, pipeline->stream, !is_watched);
    if (status == SV_OK)
        status = enqueue(&script, call);
    if (status == SV_OK) {
        call->state = script.has_halted ? SV_CALL_HALTED : SV_CALL_ENQUEUED;
        *task_p = task;
        return SV_OK;
    }
    const struct sv_error *error = sv_error_caught();
    sv_runtime_lock(pipeline->member->runtime);
    call->state = SV_CALL_LOST;
    sv_task_fail(task, error);
    sv_runtime_unlock(pipeline->member->runtime);
    sv_task_free(task);
    return sv_fail_with(error);
}

/* What the other members have caused comes as the task's result, as it does without a meeting. */
static int post_failure(struct sv_group *group, struct sv_task *task, bool is_shared,
                        struct sv_task **task_p)
{
    const struct sv_error *error = sv_error_caught();
    struct sv_call *call = sv_task_item(task, 0);
    int status = error->status;
    call->has_passed = true;
    if (is_shared && call->collective.ends_on == SV_ENDS_ON_HOST &&
        (status == SV_EMISMATCH || status == SV_ECANCELED || status == SV_EPEERLOST))
        status = SV_OK;
    if (sv_task_start(task, status, NULL, task_p) == SV_OK)
        sv_task_fail(task, error);
    sv_runtime_unlock(group->groups->member->runtime);
    return status == SV_OK ? SV_OK : sv_fail_with(error);
}

static int check_streams(struct sv_group *group, void *callers, bool *captures_p)
{
    struct sv_gpu *gpu = group->groups->member->gpu;
    bool is_joined = false;
    void *own;
    SV_TRY(gpu->ops->stream_captures(gpu, callers, captures_p));
    SV_TRY(sv_group_stream(group, &own));
    if (!*captures_p)
        SV_TRY(gpu->ops->stream_captures(gpu, own, &is_joined));
    return is_joined
               ? sv_fail(SV_EINVAL, "the group's stream is being captured in a graph, and the "
                                    "stream of this call is not")
               : SV_OK;
}

/* ordered is NULL for a group's own collective. */
static int post(struct sv_group *group, const struct sv_collective *collective,
                struct sv_ordered *ordered, struct sv_task **task_p)
{
    struct sv_runtime *runtime = group->groups->member->runtime;
    bool captures, is_shared = false;
    SV_MUTEX_GUARD(&group->posting);
    SV_TRY(check_streams(group, collective->stream, &captures));
    struct sv_task *task = captures ? NULL : sv_task_new(group->groups->tasks, &sv_call_ops, 1);
    struct sv_call *call = task != NULL ? sv_task_item(task, 0)
                           : captures   ? calloc(1, sizeof(*call))
                                        : NULL;
    if (call == NULL)
        return sv_fail_memory();
    call->collective = *collective;
    call->is_ordered = ordered != NULL;
    if (ordered != NULL) {
        call->ordered = *ordered;
        ordered->model = NULL;
    }
    const char *name = ordered != NULL ? ordered->name : group->name;
    memcpy(call->name, name, strnlen(name, sizeof(call->name) - 1));
    sv_call_note(call);
    sv_runtime_lock(runtime);
    bool is_for_rounds = ordered == NULL && !all_have_gpus(group);
    int status = is_for_rounds ? sv_fail(SV_EINVAL, "only a group whose members all have GPUs can "
                                                    "be captured in a graph")
                               : find_pipeline(group, call, captures, &is_shared);
    if (status == SV_OK)
        return captures ? post_captured(group, call, task_p) : post_eagerly(group, task, task_p);
    if (!captures) {
        status = post_failure(group, task, is_shared, task_p);
        return is_for_rounds ? SV_OK : status;
    }
    sv_runtime_unlock(runtime);
    sv_call_free(call);
    return status;
}

int sv_call_post(struct sv_group *group, const struct sv_collective *given, struct sv_task **task_p)
{
    struct sv_collective collective = *given;
    *task_p = NULL;
    return is_call(group, &collective) ? post(group, &collective, NULL, task_p) : SV_OK;
}

int sv_call_post_ordered(struct sv_group *group, struct sv_ordered *ordered,
                         struct sv_task **task_p)
{
    return post(group, &ordered->collective, ordered, task_p);
}
