/* A call that has been posted, as a kind of operation: it ends when its stream has passed it. */
#include <inttypes.h>
#include <stdio.h>
#include <utlist.h>

#include "ps/collective/pipeline.h"
#include "src/base/text.h"

/* How long a released stream gets to report, before its event is asked whether the GPU has failed.
 */
#define REPORT_MS 100

/* In a note's first word, whose upper half is then the tensor's id. */
#define NOTE_ORDERED (UINT64_C(1) << 24)
#define NOTE_MODEL (UINT64_C(1) << 25)

static struct sv_call *call_of(const struct sv_operation *operation)
{
    return (struct sv_call *)operation;
}

void sv_call_note(struct sv_call *call)
{
    const struct sv_collective *collective = &call->collective;
    call->note[0] = collective->kind | collective->dtype << 8 | collective->op << 16;
    call->note[1] = (uint64_t)collective->peer;
    call->note[2] = collective->count;
    if (call->ordered.model != NULL) {
        call->note[0] = NOTE_MODEL;
        call->note[2] = call->ordered.agreement;
    }
    if (call->is_ordered)
        call->note[0] |= NOTE_ORDERED | (uint64_t)call->ordered.tensor << 32;
    call->note[SV_NOTE_CALL] = (uintptr_t)call;
    call->signature = sv_hash_bytes(0, call->note, SV_NOTE_CALL * sizeof(*call->note));
}

/* tensor is the name of an ordered item's, or NULL. */
static const char *format(const uint64_t *note, const char *tensor, char text[SV_LAYOUT_TEXT_BYTES])
{
    const struct sv_recipe *recipe = sv_recipe_of((uint8_t)note[0]);
    const size_t room = SV_LAYOUT_TEXT_BYTES;
    const char *dtype = sv_dtype_name((uint8_t)(note[0] >> 8));
    text[0] = '\0';
    if (note[0] & NOTE_ORDERED)
        snprintf(text, room, tensor != NULL ? "\"%s\" as " : "a tensor that is not open here as ",
                 tensor);
    if (note[0] & NOTE_MODEL) {
        sv_text_append(text, room, "a round of host memory");
        return text;
    }
    if (recipe == NULL || (uint8_t)note[0] == SV_ALL_TO_ALL_V) {
        snprintf(text, room, "an uneven all_to_all of %s on GPUs", dtype);
        return text;
    }
    sv_text_append(text, room, "%s", recipe->name);
    if (recipe->in == SV_TERMS)
        sv_text_append(text, room, " (%s)", sv_op_name((uint8_t)(note[0] >> 16)));
    sv_text_append(text, room, " of %" PRIu64 " %s", note[2], dtype);
    if (recipe->in == SV_ROOT || recipe->out == SV_ROOT)
        sv_text_append(text, room, " with root %d", (int)note[1]);
    sv_text_append(text, room, " on GPUs");
    return text;
}

const char *sv_note_format(const struct sv_groups *groups, const uint64_t *note,
                           char text[SV_LAYOUT_TEXT_BYTES])
{
    return format(note, sv_store_name_of(groups->store, (uint32_t)(note[0] >> 32)), text);
}

const char *sv_call_format(const struct sv_call *call, char text[SV_LAYOUT_TEXT_BYTES])
{
    return format(call->note, call->name, text);
}

/* An event's test is a CUDA call, which a free may hold up while some stream is parked. */
static bool has_gpu_failed(const struct sv_call *call)
{
    struct sv_pipeline *pipeline = call->pipeline;
    const struct sv_member *member = pipeline->member;
    if (pipeline->why == NULL)
        return false;
    bool is_safe = pipeline->state == SV_PIPELINE_RELEASED &&
                   sv_runtime_parked(member->runtime) != SV_PARKED_YES;
    uint64_t idle_ms = (sv_now_ns() - pipeline->active_ns) / SV_NS_PER_MS;
    if (idle_ms < (is_safe ? REPORT_MS : 2 * member->settings.timeout_ms))
        return false;
    int status =
        call->event != NULL ? member->gpu->ops->event_test(member->gpu, call->event) : SV_OK;
    if (status != SV_OK && status != SV_EAGAIN)
        sv_pipeline_raise(pipeline, 0, sv_error_caught());
    return status != SV_EAGAIN && (status != SV_OK || call->state == SV_CALL_LOST);
}

static bool poll_call(struct sv_call *call)
{
    struct sv_pipeline *pipeline = call->pipeline;
    const struct sv_program_report *report = &pipeline->seat->report;
    if (call->state == SV_CALL_ENQUEUING || sv_exchange_has(pipeline, call))
        return false;
    uint64_t failed = sv_board_read(&report->failed_ticket);
    if (sv_board_read(&report->good_ticket) >= call->ticket && call->state == SV_CALL_ENQUEUED) {
        sv_operation_wake(&call->operation);
        return true;
    }
    bool is_told = call->is_told || call->ticket <= pipeline->exchanged || pipeline->is_captured ||
                   pipeline->group == NULL || pipeline->group->pipeline != pipeline;
    if (pipeline->why == NULL || !is_told ||
        (call->state == SV_CALL_HALTED && !pipeline->is_captured &&
         !sv_comm_has_ended(pipeline->comm)) ||
        (failed < call->ticket && !has_gpu_failed(call)))
        return false;
    call->has_passed = true;
    sv_operation_fail(&call->operation, pipeline->why);
    sv_operation_wake(&call->operation);
    return true;
}

bool sv_calls_poll(struct sv_pipeline *pipeline)
{
    bool worked = false;
    for (struct sv_call *call = pipeline->calls; call != NULL; call = call->next) {
        if (call->has_passed)
            continue;
        if (!poll_call(call))
            break;
        worked = call->has_passed = true;
        sv_pipeline_note_parking(pipeline, -call->is_parked);
    }
    return worked;
}

bool sv_calls_are_pending(const struct sv_pipeline *pipeline)
{
    return pipeline->calls != NULL && !pipeline->calls->prev->has_passed;
}

static int advance(struct sv_operation *operation)
{
    return call_of(operation)->has_passed ? sv_operation_finish(operation) : SV_EAGAIN;
}

static bool is_busy(struct sv_operation *operation)
{
    return !call_of(operation)->has_passed;
}

/* Its place among replays is not known, so then all that have yet to end fail with it. */
static void fail(struct sv_operation *operation, const struct sv_error *why)
{
    const struct sv_call *call = call_of(operation);
    if (!call->has_passed &&
        sv_board_read(&call->pipeline->seat->report.good_ticket) < call->ticket)
        sv_pipeline_raise(call->pipeline, call->pipeline->is_captured ? 0 : call->ticket, why);
}

/* The stream decides, so that a call that has ended well counts as that. */
static void cancel(struct sv_operation *operation)
{
    const struct sv_call *call = call_of(operation);
    if (!call->has_passed)
        fail(operation, sv_epoch_why_cancelling(call->pipeline->member));
}

void sv_call_describe(const struct sv_call *call, uint64_t number, struct sv_error *error)
{
    if (call->is_ordered)
        sv_error_prefix(error, "push_pull of \"%s\" (ordered call %" PRIu64 ")", call->name,
                        number);
    else
        sv_error_prefix(error, "%s in %s (call %" PRIu64 " on GPUs)",
                        sv_recipe_of(call->collective.kind)->name, call->name, number);
}

static void describe(const struct sv_operation *operation, struct sv_error *error)
{
    sv_call_describe(call_of(operation), call_of(operation)->number, error);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    const struct sv_call *call = call_of(operation), *first;
    const struct sv_pipeline *pipeline = call->pipeline;
    *facts =
        (struct sv_operation_facts){ call->is_ordered ? "push_pull"
                                                      : sv_recipe_of(call->collective.kind)->name,
                                     call->name, .round.number = call->number };
    if (call->has_passed || call->prev == NULL)
        return;
    for (first = pipeline->calls; first->has_passed;)
        first = first->next;
    if (first != call)
        facts->blocker = &first->operation;
    else if (pipeline->exchange != NULL)
        facts->blocker = sv_task_item(pipeline->exchange, 0);
    else if (sv_board_read(&pipeline->seat->report.begun) ==
             sv_board_read(&pipeline->seat->report.ended))
        facts->delay = "; the GPU has not finished the work that was on the stream before it";
}

static void explain(const struct sv_operation *operation, struct sv_error *finding)
{
    const struct sv_call *call = call_of(operation);
    if (!call->has_passed)
        sv_pipeline_blame_late(call->pipeline, finding);
}

static void *end_event(const struct sv_operation *operation)
{
    const struct sv_call *call = call_of(operation);
    return call->state == SV_CALL_ENQUEUED || call->state == SV_CALL_HALTED ? call->event : NULL;
}

struct sv_end sv_call_end(const struct sv_call *call)
{
    const struct sv_pipeline *pipeline = call->pipeline;
    bool takes_turns = pipeline->waiting == SV_WAIT_ON_STREAM;
    return (struct sv_end){ call->event, takes_turns ? &pipeline->seat->report.passed : NULL,
                            (uint32_t)call->ticket };
}

static struct sv_end end(const struct sv_operation *operation)
{
    return sv_call_end(call_of(operation));
}

static bool is_ahead(const struct sv_operation *operation)
{
    const struct sv_call *call = call_of(operation);
    if (call->has_passed)
        return false;
    const struct sv_program_report *report = &call->pipeline->seat->report;
    return sv_max(sv_board_read(&report->good_ticket), sv_board_read(&report->failed_ticket)) <
           call->ticket;
}

static void release(struct sv_operation *operation)
{
    struct sv_call *call = call_of(operation);
    free(call->counts);
    sv_round_model_free(call->ordered.model);
    if (call->prev == NULL)
        return;
    struct sv_pipeline *pipeline = call->pipeline;
    DL_DELETE(pipeline->calls, call);
    for (size_t i = 0; i < SV_COUNT_OF(call->users); i++)
        if (call->users[i] != NULL)
            --*call->users[i];
    sv_runtime_spare_event(pipeline->member->runtime, call->event);
}

void sv_call_free(struct sv_call *call)
{
    free(call->counts);
    sv_round_model_free(call->ordered.model);
    free(call);
}

const struct sv_operation_ops sv_call_ops = { .bytes = sizeof(struct sv_call),
                                              .advance = advance,
                                              .is_busy = is_busy,
                                              .fail = fail,
                                              .cancel = cancel,
                                              .describe = describe,
                                              .inspect = inspect,
                                              .explain = explain,
                                              .end_event = end_event,
                                              .end = end,
                                              .is_ahead = is_ahead,
                                              .release = release };
