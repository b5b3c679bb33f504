/* A GPU message outside a graph, as a kind of operation: the parent of its round.
 *
 *     send:     copy, mark  ->  round
 *     receive:  round, mark  ->  copy
 *
 * The parent has the program's buffer, and so runs once the earlier operations on that have ended.
 * It ends only when the streams have passed its mark, and its copy if that has been enqueued. */
#include "ps/collective/message.h"

#include <utlist.h>

/* More than this is left to the engine, which needs no buffer of the message's size. */
#define MAX_MESSAGE_BYTES (32 * SV_MIB)
#define MAX_HELD_BYTES SV_GIB

/* A send waits for its offer about as long as the way through pinned memory would take. */
#define PATIENCE_NS (30 * SV_NS_PER_US)
#define PATIENCE_BYTES_PER_NS 25

enum copy_state {
    COPY_PENDING,
    COPY_ENQUEUING, /* by a thread that does not hold the lock */
    COPY_ENQUEUED,
    COPY_DONE,
};

enum mark_state {
    MARK_NONE, /* it has been rung, or none is needed */
    MARK_ENQUEUING,
    MARK_ENQUEUED,
};

struct sv_message {
    struct sv_match match;
    struct sv_messages *messages;
    struct sv_task *task;
    struct sv_message_end end;
    struct sv_bounce *bounce, *gate; /* the gate may be NULL */
    uint64_t *users;                 /* of the program's buffer; or NULL */
    enum copy_state copy;
    enum mark_state mark;
    bool has_round; /* or stands in line for one, or has forfeited it */
    bool has_started_round;
    bool is_deferred; /* a send whose copy is left to the copier */
    bool is_ready;    /* the copy waits for nothing but the mark */
    bool is_released; /* nor for that */
    const struct sv_error *error;
    /* Inside a host: */
    struct sv_peer *placing_peer; /* while an offer is yet to be made or waited for; else NULL */
    uint64_t choose_by_ns;        /* when a send stops waiting; 0 before its mark */
    struct sv_offer *offer;       /* that a receive has made, or NULL */
    struct sv_offered *offered;   /* that a send has taken, until its copy has ended; or NULL */
    enum sv_parked parked;
    uint64_t waits_since_ns; /* when a stream began to wait for the peer: 0 before, never after */
    struct sv_message *prev, *next;
};

static struct sv_message *message_of(const struct sv_operation *operation)
{
    return (struct sv_message *)operation;
}

static struct sv_runtime *runtime_of(const struct sv_message *message)
{
    return message->messages->member->runtime;
}

static void enter(struct sv_message *message, enum copy_state state)
{
    static const char *const names[] = { "pending", "being enqueued", "enqueued", "done" };
    sv_assert(state > message->copy);
    sv_debug(&message->messages->member->settings.log, "the copy of a %s in %s is %s",
             message->end.is_receive ? "receive" : "send", message->end.group->name, names[state]);
    message->copy = state;
}

static bool is_on_stream(const struct sv_message *message)
{
    return message->copy == COPY_ENQUEUING || message->copy == COPY_ENQUEUED;
}

static bool waits_for_peer(const struct sv_message *message)
{
    return message->end.is_receive && is_on_stream(message) && !message->is_released;
}

static bool waits_for_offer(const struct sv_message *message)
{
    return !message->end.is_receive && message->placing_peer != NULL;
}

static struct sv_operation *round_of(const struct sv_message *message)
{
    return sv_operation_first_child(&message->match.operation);
}

static bool is_due_for_copier(const struct sv_message *message)
{
    return (message->end.is_receive || message->is_deferred) && message->copy == COPY_PENDING &&
           message->is_released && message->error == NULL;
}

static void release_copy(struct sv_message *message)
{
    struct sv_bounce_bells *bells = message->bounce->bells;
    message->is_released = true;
    message->placing_peer = NULL;
    if (message->offer != NULL && sv_round_is_placed(round_of(message)))
        bells->place = sv_offer_place(&message->messages->landing, message->offer);
    (message->error != NULL ? sv_doorbell_fail : sv_doorbell_open)(&bells->ready);
    sv_messages_note_step(message->messages);
    if (is_due_for_copier(message))
        sv_messages_summon_copier(message->messages);
}

/* After any change. Even a failure is released only after the mark, since its copy writes NaN. */
static void review(struct sv_message *message)
{
    if (!message->is_released && message->mark == MARK_NONE &&
        ((message->is_ready && !waits_for_offer(message)) || message->error != NULL))
        release_copy(message);
    bool is_at_gate = message->gate != NULL && message->mark != MARK_NONE;
    bool is_parked = is_at_gate || waits_for_peer(message) || waits_for_offer(message);
    sv_parked_set(runtime_of(message), &message->parked, is_parked ? SV_PARKED_YES : SV_PARKED_NO);
}

/* --- Inside a host --- */

static struct sv_offer_id offer_id(const struct sv_message *message)
{
    return (struct sv_offer_id){ sv_round_sequence_id(round_of(message)),
                                 sv_round_number(round_of(message)) };
}

static void make_offer(struct sv_message *message)
{
    struct sv_landing *landing = &message->messages->landing;
    if (landing->is_full || message->error != NULL || message->is_ready)
        return;
    message->offer =
        sv_offer_make(landing, message->placing_peer, offer_id(message), message->end.bytes);
    if (message->offer == NULL)
        return;
    message->placing_peer = NULL;
    sv_round_allow_placing(round_of(message));
}

static bool take_offer(struct sv_message *message, const struct sv_peer *peer)
{
    message->offered =
        sv_offered_take(message->messages, peer, offer_id(message), message->end.bytes);
    if (message->offered == NULL)
        return false;
    message->bounce->bells->place = sv_offered_place(message->offered);
    sv_round_allow_placing(round_of(message));
    return true;
}

static bool is_out_of_patience(struct sv_message *message)
{
    if (message->mark != MARK_NONE)
        return false;
    uint64_t now_ns = sv_now_ns();
    if (message->choose_by_ns == 0)
        message->choose_by_ns = now_ns + PATIENCE_NS + message->end.bytes / PATIENCE_BYTES_PER_NS;
    sv_runtime_wake_at(runtime_of(message), message->choose_by_ns);
    return now_ns >= message->choose_by_ns;
}

/* Returns whether it has chosen where its copy goes. */
static bool await_offer(struct sv_message *message)
{
    if (message->error != NULL ||
        (!take_offer(message, message->placing_peer) && !is_out_of_patience(message)))
        return false;
    if (message->offered == NULL)
        sv_offered_note_miss(message->messages, message->placing_peer);
    release_copy(message);
    return true;
}

/* For a message that has just taken its round, unless it is a send that is left to the copier. */
static void begin_placing(struct sv_message *message)
{
    struct sv_peer *peer = sv_placing_peer(&message->end);
    if (peer == NULL || message->error != NULL || sv_match_waits(&message->match))
        return;
    if (message->end.is_receive) {
        message->placing_peer = peer;
        make_offer(message);
    } else if (!take_offer(message, peer) && sv_offered_is_likely(message->messages, peer) &&
               sv_member_may_park(message->messages->member, false)) {
        message->placing_peer = peer;
    }
}

/* --- The operation --- */

static void start(struct sv_operation *operation)
{
    struct sv_message *message = message_of(operation);
    DL_APPEND(message->messages->eager, message);
    if (message->users != NULL)
        ++*message->users;
}

static int advance(struct sv_operation *operation)
{
    struct sv_message *message = message_of(operation);
    bool is_receive = message->end.is_receive;
    message->is_ready = !is_receive || message->has_started_round;
    review(message);
    bool has_copied = message->copy == COPY_DONE && message->mark == MARK_NONE;
    if (message->has_started_round)
        return has_copied ? sv_operation_finish(operation) : SV_EAGAIN;
    if (!message->has_round || (is_receive ? sv_match_waits(&message->match) : !has_copied))
        return SV_EAGAIN;
    message->has_started_round = true;
    if (!is_receive)
        sv_operation_let_go_of_buffers(operation);
    return sv_operation_start_children(operation);
}

static bool is_busy(struct sv_operation *operation)
{
    const struct sv_message *message = message_of(operation);
    return message->error != NULL && (message->mark != MARK_NONE || is_on_stream(message));
}

static void fail(struct sv_operation *operation, const struct sv_error *why)
{
    struct sv_message *message = message_of(operation);
    sv_error_keep(&message->error, why);
    sv_match_leave(&message->match);
    review(message);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    const struct sv_message *message = message_of(operation);
    bool needs_copy = message->end.is_receive ? message->is_ready : message->copy != COPY_DONE;
    if (needs_copy || (message->mark != MARK_NONE && !message->has_round))
        facts->delay = "; the GPU has not finished the work that was on the stream before it";
    sv_match_inspect(&message->match, facts);
}

/* A peer may be waiting for a send that is left to the copier, whose calls a free holds up too. */
static bool needs_gpu(const struct sv_operation *operation)
{
    const struct sv_message *message = message_of(operation);
    return message->is_deferred && message->copy == COPY_PENDING && message->error == NULL;
}

static void *end_event(const struct sv_operation *operation)
{
    const struct sv_message *message = message_of(operation);
    return message->copy >= COPY_ENQUEUED && !message->bounce->is_spoiled ? message->bounce->event
                                                                          : NULL;
}

static void release(struct sv_operation *operation)
{
    struct sv_message *message = message_of(operation);
    sv_assert(message->parked == SV_PARKED_NO);
    DL_DELETE(message->messages->eager, message);
    if (message->users != NULL)
        --*message->users;
    sv_offer_close(&message->messages->landing, message->offer, message->error == NULL,
                   sv_round_is_placed(round_of(message)));
    sv_offered_close(message->messages, message->offered);
    sv_bounce_give_back(message->bounce);
    message->bounce = NULL;
    sv_error_replace(&message->error, NULL);
}

/* --- Watching the streams --- */

static void take_round(struct sv_message *message)
{
    if (message->has_round)
        return;
    message->has_round = true;
    if (message->error != NULL)
        sv_message_forfeit(&message->end, message->error);
    else
        sv_message_take_round(&message->match, &message->end);
}

static void pass_mark(struct sv_message *message)
{
    message->mark = MARK_NONE;
    take_round(message);
    if (message->gate != NULL)
        sv_doorbell_open(&message->gate->bells->ready);
}

/* Part of its stream work may have been enqueued, but nothing will tell of that. */
static void spoil(struct sv_message *message, const struct sv_error *why)
{
    message->bounce->is_spoiled = true;
    sv_operation_fail(&message->match.operation, why);
}

static void note_step(struct sv_message *message)
{
    review(message);
    sv_messages_note_step(message->messages);
    sv_operation_wake(&message->match.operation);
}

static bool watch(struct sv_message *message)
{
    struct sv_messages *messages = message->messages;
    bool is_lost = messages->gpu_error != NULL;
    bool has_marked = message->mark == MARK_ENQUEUED &&
                      (is_lost || sv_doorbell_rung(&message->bounce->bells->mark) != 0);
    bool has_copied =
        message->copy == COPY_ENQUEUED && (is_lost || sv_bounce_has_copied(message->bounce));
    if (is_lost && (has_marked || has_copied))
        spoil(message, messages->gpu_error);
    if (has_marked)
        pass_mark(message);
    if (has_copied) {
        enter(message, COPY_DONE);
        sv_offered_close(messages, message->offered);
        message->offered = NULL;
    }
    if (message->end.is_receive && message->placing_peer != NULL)
        make_offer(message);
    bool has_chosen = waits_for_offer(message) && await_offer(message);
    if (has_marked || has_copied || has_chosen)
        note_step(message);
    if (waits_for_peer(message) && message->mark == MARK_NONE) {
        if (message->waits_since_ns == 0)
            message->waits_since_ns = sv_now_ns();
        sv_message_limit_wait(messages, message->task, &message->waits_since_ns);
    } else {
        messages->expects_stream |= message->mark != MARK_NONE || is_on_stream(message);
    }
    return has_marked || has_copied || has_chosen;
}

bool sv_eager_poll(struct sv_messages *messages)
{
    bool worked = false;
    struct sv_message *message;
    DL_FOREACH(messages->eager, message)
        worked |= watch(message);
    return worked;
}

void sv_eager_cancel(struct sv_messages *messages)
{
    const struct sv_message *message;
    DL_FOREACH(messages->eager, message)
        sv_task_cancel_locked(message->task);
}

/* --- Enqueuing. These give up the lock meanwhile. --- */

/* The earlier operations on its buffer have ended, or are on streams. */
static int enqueue_copy(struct sv_message *message, void *stream)
{
    bool waits = message->end.is_receive ? !message->is_released || message->error != NULL
                                         : waits_for_offer(message);
    enum sv_waiting waiting = waits ? sv_messages_waiting(message->messages) : SV_WAIT_IN_KERNEL;
    enter(message, COPY_ENQUEUING);
    review(message);
    int status = sv_task_follow_and_unlock(message->task, stream, true);
    if (status == SV_OK)
        status =
            sv_bounce_enqueue_copy(message->bounce, &message->end,
                                   waits ? SV_COPY_WHEN_READY : SV_COPY_AT_ONCE, waiting, stream);
    const struct sv_error *error = sv_error_of(status);
    sv_runtime_lock(runtime_of(message));
    if (error != NULL)
        spoil(message, error);
    enter(message, error == NULL ? COPY_ENQUEUED : COPY_DONE);
    note_step(message);
    return sv_fail_with(error);
}

static int enqueue_mark(struct sv_message *message, void *stream)
{
    const struct sv_messages *messages = message->messages;
    enum sv_waiting waiting = message->gate != NULL && sv_member_may_park(messages->member, false)
                                  ? sv_messages_waiting(messages)
                                  : SV_WAIT_ON_HOST;
    sv_runtime_unlock(runtime_of(message));
    const struct sv_error *error =
        sv_error_of(sv_bounce_enqueue_mark(message->bounce, message->gate, waiting, stream));
    sv_runtime_lock(runtime_of(message));
    message->mark = MARK_ENQUEUED;
    if (error != NULL) {
        spoil(message, error);
        pass_mark(message);
    }
    note_step(message);
    return sv_fail_with(error);
}

bool sv_eager_enqueue_due(struct sv_messages *messages)
{
    struct sv_message *message = messages->eager;
    while (message != NULL && !is_due_for_copier(message))
        message = message->next;
    if (message != NULL)
        (void)enqueue_copy(message, messages->stream); /* an error has failed the message */
    return message != NULL;
}

static bool can_be_waited_for(void *argument)
{
    const struct sv_message *message = argument;
    if (message->bounce == NULL || end_event(&message->match.operation) != NULL)
        return true;
    return message->end.is_receive && message->copy == COPY_PENDING &&
           sv_task_may_follow(message->task) &&
           (message->is_released || sv_member_may_park(message->messages->member, false));
}

static int wait_stream(struct sv_operation *operation, void *stream)
{
    struct sv_message *message = message_of(operation);
    struct sv_gpu *gpu = message->messages->member->gpu;
    void *event = NULL;
    sv_runtime_lock(runtime_of(message));
    int status = sv_task_await(message->task, can_be_waited_for, message);
    if (status == SV_OK && message->bounce != NULL) {
        sv_task_note_unwatched(message->task);
        event = end_event(operation);
        status = event == NULL ? enqueue_copy(message, stream) : SV_OK;
    }
    sv_runtime_unlock(runtime_of(message));
    return event != NULL ? gpu->ops->stream_wait_event(gpu, stream, event) : status;
}

/* --- Posting --- */

static const struct sv_operation_ops message_ops = { .bytes = sizeof(struct sv_message),
                                                     .start = start,
                                                     .advance = advance,
                                                     .is_busy = is_busy,
                                                     .fail = fail,
                                                     .inspect = inspect,
                                                     .needs_gpu = needs_gpu,
                                                     .end_event = end_event,
                                                     .wait_stream = wait_stream,
                                                     .release = release };

/* It takes the bounce. *message_p is NULL unless the task has started, though it may have failed
 * and been freed since. */
static int start_task(const struct sv_message_end *end, struct sv_bounce *bounce,
                      struct sv_message **message_p)
{
    const struct sv_groups *groups = end->group->groups;
    struct sv_span span = { .data = end->data, .bytes = end->bytes };
    struct sv_task *task = NULL;
    void *parent = NULL;
    int status = sv_span_find(groups->member->buffers, &span);
    if (status == SV_OK)
        status = sv_message_define(end, bounce, &message_ops, true, &task, &parent);
    struct sv_message *message = *message_p = parent;
    if (message == NULL) {
        sv_bounce_give_back(bounce);
        return task != NULL ? sv_task_start(task, status, NULL, &task) : status;
    }
    message->messages = groups->messages;
    message->task = task;
    message->end = *end;
    message->bounce = bounce;
    message->gate = sv_gate_find(end);
    message->users = sv_user_buffer_users(span.buffer);
    struct sv_operation_uses uses = { .writes = true };
    *(end->is_receive ? &uses.out : &uses.in) =
        (struct sv_address_range){ (uintptr_t)end->data, (uintptr_t)end->data + end->bytes };
    sv_operation_define(&message->match.operation, &uses);
    return sv_task_start(task, SV_OK, NULL, &task);
}

/* The post has returned an earlier call's failure. Replays that are ahead of it on the stream take
 * their rounds first. */
static int forfeit_in_turn(const struct sv_message_end *end, void *stream)
{
    const struct sv_member *member = end->group->groups->member;
    const struct sv_error *why = sv_error_caught();
    if (sv_gate_find(end) != NULL) {
        sv_runtime_unlock(member->runtime);
        (void)member->gpu->ops->stream_sync(member->gpu, stream);
        sv_runtime_lock(member->runtime);
        (void)sv_captured_poll(end->group->groups->messages);
        (void)sv_eager_poll(end->group->groups->messages);
    }
    sv_message_forfeit(end, why);
    return sv_fail_with(why);
}

/* A mark that numbers a send follows its copy. One that has the engine choose a place comes first.
 * Any other send needs none, since the end of its copy says as much. */
static int enqueue(struct sv_message *message, void *stream)
{
    bool is_send = !message->end.is_receive, has_gate = message->gate != NULL;
    message->is_deferred = is_send && !sv_task_may_follow(message->task);
    message->mark = MARK_ENQUEUING;
    if (!has_gate)
        take_round(message);
    if (!has_gate && !message->is_deferred)
        begin_placing(message);
    review(message);
    if (!is_send || message->is_deferred)
        return enqueue_mark(message, stream);
    if (has_gate) {
        const struct sv_error *error = sv_error_of(enqueue_copy(message, stream));
        SV_TRY(enqueue_mark(message, stream));
        return sv_fail_with(error);
    }
    if (waits_for_offer(message))
        SV_TRY(enqueue_mark(message, stream));
    else
        message->mark = MARK_NONE;
    return enqueue_copy(message, stream);
}

/* *task_p may be set after an error too. */
static int post(const struct sv_message_end *end, void *stream, struct sv_task **task_p)
{
    struct sv_messages *messages = end->group->groups->messages;
    SV_LOCK_GUARD(messages->member->runtime);
    bool has_gate = sv_gate_find(end) != NULL;
    if (!has_gate &&
        (end->bytes > MAX_MESSAGE_BYTES || messages->held_bytes + end->bytes > MAX_HELD_BYTES))
        return SV_OK;
    if (end->is_receive && !has_gate && sv_placing_peer(end) != NULL)
        sv_landing_open(messages);
    struct sv_bounce *bounce;
    int status = sv_messages_start_copier(messages);
    if (status == SV_OK)
        status = sv_bounce_take(messages, end, &bounce);
    if (status != SV_OK)
        return has_gate ? status : SV_OK;
    struct sv_message *message;
    status = start_task(end, bounce, &message);
    if (status != SV_OK)
        return message != NULL ? forfeit_in_turn(end, stream) : status;
    *task_p = message->task;
    return enqueue(message, stream);
}

int sv_eager_post(const struct sv_message_end *end, void *stream, struct sv_task **task_p)
{
    int status = post(end, stream, task_p);
    if (status != SV_OK)
        sv_task_free(*task_p);
    return status;
}
