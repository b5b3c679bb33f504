/* A flight's stages, from waiting to its end. */
#include <inttypes.h>
#include <stdlib.h>

#include "ps/checkpoint/job.h"
#include "ps/local/local.h"
#include "ps/op/order.h"

#define BACKLOG_BYTES (32 * SV_KIB)

static void enqueue(struct sv_flight *flight, struct sv_flight **queue)
{
    if (flight->queue != NULL)
        DL_DELETE(*flight->queue, flight);
    flight->queue = queue;
    if (queue != NULL)
        DL_APPEND(*queue, flight);
}

void sv_flight_wake(struct sv_flight *flight)
{
    struct sv_flight **runnable = &flight->task->node->runnable;
    if (flight->stage != SV_STAGE_ENDED && flight->queue != runnable)
        enqueue(flight, runnable);
}

void sv_flight_follow(struct sv_flight *flight, struct sv_flight *lead)
{
    flight->lead = lead;
    lead->followers_flying++;
    LL_PREPEND2(lead->followers, flight, next_follower);
}

static void recount(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    node->early_flights -= flight->is_early;
    flight->is_early = !flight->is_late && (flight->has_turn || flight->holds_state);
    node->early_flights += flight->is_early;
}

void sv_flight_start(struct sv_flight *flight)
{
    struct sv_sequence *set = flight->sequence->set;
    flight->generation = set->node->generation;
    if ((flight->action & SV_PUSH) && set->prev == NULL)
        DL_APPEND(set->node->pushed, set);
    if ((flight->action & SV_PUSH) && flight->lead == NULL)
        set->rounds = sv_sequence_rounds(set) + 1;
    if (flight->action & SV_PUSH)
        flight->number = flight->lead != NULL ? flight->lead->number : set->rounds;
    flight->has_turn = sv_sequence_stored(set) && flight->lead == NULL && flight->action != 0;
    if (flight->has_turn)
        DL_APPEND2(sv_sequence_turns(set)->turns, flight, prev_turn, next_turn);
    flight->is_late = set->node->chore != NULL;
    recount(flight);
    sv_flight_wake(flight);
}

void sv_flight_admit(struct sv_flight *flight)
{
    if (!flight->is_late)
        return;
    flight->is_late = false;
    recount(flight);
    sv_flight_wake(flight);
}

static void give_up_turn(struct sv_flight *flight)
{
    struct sv_sequence *set = sv_sequence_turns(flight->sequence);
    if (!flight->has_turn)
        return;
    flight->has_turn = false;
    recount(flight);
    DL_DELETE2(set->turns, flight, prev_turn, next_turn);
    if (set->turns != NULL)
        sv_flight_wake(set->turns);
}

static void hold_state(struct sv_flight *flight, bool holds)
{
    struct sv_sequence *set = sv_sequence_turns(flight->sequence);
    size_t change = holds ? 1 : (size_t)-1;
    flight->holds_state = holds;
    recount(flight);
    flight->sequence->state_flying += change;
    set->state_flying += change;
    if (set->turns != NULL)
        sv_flight_wake(set->turns);
}

const char *sv_flight_operation(const struct sv_flight *flight)
{
    if (flight->label != NULL && flight->action != 0)
        return flight->label;
    if (flight->action & SV_PUSH)
        return flight->assigns ? "assign" : flight->action == SV_PUSH ? "push" : "push_pull";
    return flight->action != 0 ? "pull" : "version";
}

void sv_flight_describe(const struct sv_flight *flight)
{
    const char *name = flight->sequence->name;
    if (flight->sequence->unnamed)
        return;
    if (flight->label != NULL && flight->action == 0)
        sv_error_prefix(sv_error_last(), "%s \"%s\"", flight->label, name);
    else if (flight->label != NULL)
        sv_error_prefix(sv_error_last(), "%s in %s (round %" PRIu64 ")", flight->label, name,
                        flight->number);
    else if (flight->action & SV_PUSH)
        sv_error_prefix(sv_error_last(), "%s of \"%s\" (round %" PRIu64 ")",
                        sv_flight_operation(flight), name, flight->number);
    else if (flight->action == 0)
        sv_error_prefix(sv_error_last(), "waiting for a version of \"%s\" above %" PRIu64, name,
                        flight->above);
    else if (flight->stage > SV_STAGE_PINNING && flight->sequence->owner == NULL)
        sv_error_prefix(sv_error_last(), "pull of \"%s\" (version %" PRIu64 ")", name,
                        flight->number);
    else
        sv_error_prefix(sv_error_last(), "pull of \"%s\"", name);
}

static void abandon_unposted_blocks(struct sv_flight *flight, const struct sv_error *cause)
{
    const struct sv_form *form = &flight->form;
    sv_sequence_reach(flight->sequence, form->first_server, form->blocks.spread);
    sv_fail_with(cause);
    for (; flight->blocks_posted < form->blocks.count; flight->blocks_posted++) {
        int server = sv_flight_server(flight, flight->blocks_posted);
        struct sv_link *link = flight->task->node->contacts[server].link;
        struct sv_note note = { .round = { .context = flight->sequence->id,
                                           .number = flight->number,
                                           .block = flight->blocks_posted } };
        if (link != NULL && !sv_flight_cut_off(flight, server))
            sv_fault_send(link, SV_RECORD_ABANDON, &note, sizeof(note));
    }
}

static void fail_one(struct sv_flight *flight, const struct sv_error *cause)
{
    if (flight->failed || flight->stage == SV_STAGE_ENDED)
        return;
    flight->failed = true;
    sv_requests_cancel(flight);
    if (flight->local != NULL)
        sv_local_round_quit(flight->local);
    if (flight->action & SV_PUSH)
        abandon_unposted_blocks(flight, cause);
    sv_flight_describe(flight);
    flight->task->failed = true;
    sv_error_keep(&flight->task->error, sv_error_last());
    sv_fail_with(cause);
    sv_flight_wake(flight);
}

void sv_flight_fail(struct sv_flight *flight)
{
    if (flight->failed || flight->stage == SV_STAGE_ENDED)
        return;
    sv_node_note_loss(flight->task->node);
    if (sv_error_status() == SV_EPEERLOST)
        flight->task->node->has_failed = true;
    /* The peers get the cause itself, so that every worker's error names the same one. */
    struct sv_error cause;
    sv_error_copy(&cause, sv_error_last());
    struct sv_flight *lead = flight->lead != NULL ? flight->lead : flight, *follower;
    fail_one(flight, &cause);
    if (lead->followers == NULL)
        return;
    /* A peer may hear first of one of the others, and must not take the fault for that one's. */
    struct sv_error passed_on;
    sv_error_prefix(sv_error_last(), "it fails with \"%.256s\"", flight->sequence->name);
    sv_error_copy(&passed_on, sv_error_last());
    fail_one(lead, &passed_on);
    LL_FOREACH2(lead->followers, follower, next_follower)
        fail_one(follower, &passed_on);
    sv_fail_with(&cause);
}

void sv_flight_cancel(struct sv_flight *flight)
{
    /* Once the servers have it all their answers decide, so that all writers get one outcome. */
    if (flight->stage >= SV_STAGE_RUNNING && flight->blocks_posted == flight->form.blocks.count)
        sv_requests_cancel(flight);
    else
        sv_flight_fail(flight);
}

static int pin(struct sv_flight *flight)
{
    const struct sv_sequence *set = flight->sequence->set;
    struct sv_round_id round = { set->id, flight->above, flight->action == SV_PULL };
    flight->stage = SV_STAGE_PINNING;
    flight->number = 0; /* each answer raises it */
    flight->is_committed = true;
    flight->first_pin = set->node->last_request_id + 1;
    int status = SV_OK;
    for (uint32_t step = 0; step < set->spread && status == SV_OK; step++)
        status = sv_request_note(flight, sv_server_after(set->node, set->first_server, step),
                                 SV_RECORD_PIN, round);
    return status;
}

void sv_pins_release(struct sv_sequence *set, uint64_t first_request_id)
{
    for (uint32_t step = 0; first_request_id != 0 && step < set->spread; step++) {
        struct sv_note note = { .request_id = first_request_id + step };
        int server = sv_server_after(set->node, set->first_server, step);
        sv_link_send(set->node->contacts[server].link, SV_RECORD_UNPIN, &note, sizeof(note));
    }
}

static void count_as_whole(const struct sv_flight *flight, uint64_t *by_server)
{
    const struct sv_blocks *blocks = &flight->form.blocks;
    flight->tensor->version = flight->number;
    flight->tensor->steps = flight->step > 0 ? flight->step : flight->tensor->steps;
    for (uint32_t block = 0; block < blocks->spread; block++)
        by_server[sv_flight_server(flight, block)] += blocks->count / blocks->spread;
}

static int commit(struct sv_flight *flight)
{
    struct sv_sequence *set = flight->sequence->set;
    flight->stage = SV_STAGE_COMMITTING;
    set->last_whole = flight->number;
    uint64_t *blocks = calloc((size_t)set->node->member.servers, sizeof(*blocks));
    if (blocks == NULL)
        return sv_fail_memory();
    const struct sv_flight *follower;
    count_as_whole(flight, blocks);
    LL_FOREACH2(flight->followers, follower, next_follower)
        count_as_whole(follower, blocks);
    int status = SV_OK;
    for (uint32_t step = 0; step < set->spread && status == SV_OK; step++) {
        int server = sv_server_after(set->node, set->first_server, step);
        struct sv_round_id round = { set->id, flight->number, blocks[server] };
        status = sv_request_note(flight, server, SV_RECORD_COMMIT, round);
    }
    free(blocks);
    return status;
}

/* The number is known from here on. */
static int narrow(struct sv_flight *flight)
{
    flight->stage = SV_STAGE_NARROWING;
    struct sv_flight *follower;
    LL_FOREACH2(flight->followers, follower, next_follower)
        sv_flight_wake(follower);
    return sv_flight_narrow(flight);
}

static int run(struct sv_flight *flight)
{
    flight->stage = SV_STAGE_RUNNING;
    struct sv_span input = sv_flight_input(flight);
    struct sv_side in = sv_plan_side(flight->gives, &input);
    struct sv_side out = sv_plan_side(flight->takes, &flight->out);
    int status = SV_OK;
    while (flight->local == NULL && flight->blocks_posted < flight->form.blocks.count &&
           status == SV_OK)
        status = sv_request_post(flight, &in, &out, NULL);
    return status;
}

static bool must_wait(const struct sv_flight *flight)
{
    if (sv_ordering_waits(flight->ordering))
        return true;
    /* A lead waits for the stream on its followers' behalf, so that they all post at once. */
    if (flight->task->awaits_stream && (flight->on_gpu || flight->followers != NULL))
        return true;
    if (flight->lead != NULL)
        return flight->lead->stage <= SV_STAGE_PINNING;
    if (!flight->has_turn)
        return false;
    const struct sv_sequence *sequence = flight->sequence, *set = sv_sequence_turns(sequence);
    if (sv_chore_delays(flight) || set->turns != flight)
        return true;
    return sequence->owner != NULL ? sequence->state_flying > 0
                                   : (flight->action & SV_PUSH) && set->state_flying > 0;
}

static bool has_backlog(const struct sv_contact *contact)
{
    return contact->link != NULL && sv_link_backlog(contact->link) >= BACKLOG_BYTES;
}

/* Pushes go out only as fast as their first server's link takes them. So the servers begin on a
 * call of many tensors while it is being posted, and what is in flight stays in the caches. They
 * wait for no answer, since workers may post in different orders. A set's posts stay together, and
 * a pull stays ahead of the release of its version. */
static bool hold_back(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    struct sv_contact *contact = &node->contacts[flight->form.first_server];
    if (!(flight->action & SV_PUSH) || flight->local != NULL || !has_backlog(contact) ||
        flight->lead != NULL || flight->followers != NULL)
        return false;
    enqueue(flight, &contact->held);
    node->has_held = true;
    return true;
}

/* Returns SV_EAGAIN while the flight has to go on waiting. */
static int take_off(struct sv_flight *flight)
{
    if (must_wait(flight) || hold_back(flight))
        return SV_EAGAIN;
    struct sv_sequence *set = flight->sequence->set;
    int status =
        flight->lead == NULL ? sv_sequence_reach(set, set->first_server, set->spread) : SV_OK;
    if (status == SV_OK)
        status = sv_sequence_reach(flight->sequence, flight->form.first_server,
                                   flight->form.blocks.spread);
    if (status == SV_EAGAIN)
        enqueue(flight, &set->node->unlinked);
    if (status != SV_OK)
        return status;
    if (flight->lead != NULL) {
        flight->number = flight->lead->number;
        flight->is_committed = flight->lead->is_committed;
    } else if (flight->sequence->owner != NULL) {
        give_up_turn(flight);
        hold_state(flight, true);
        flight->is_committed =
            SV_CONTAINER_OF(flight->sequence->owner, struct sv_tensor, sequence)->steps > 0;
    } else if (!(flight->action & SV_PUSH)) {
        give_up_turn(flight);
        if (flight->number == SV_VERSION_DEFAULT)
            flight->number = set->last_commit != 0 ? set->last_commit : SV_VERSION_NEWEST;
        if (flight->number == SV_VERSION_NEWEST)
            return pin(flight);
        flight->is_committed = flight->number == set->held;
    } else if (sv_flight_number_steps(flight) != SV_OK) {
        return SV_EVERSION;
    }
    return narrow(flight);
}

void sv_flight_release(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    sv_local_round_close(flight->local);
    flight->local = NULL;
    sv_allocation_free(node->member.transport, flight->narrowed);
    sv_span_close(&node->member, &flight->in);
    sv_span_close(&node->member, &flight->out);
    sv_plan_put(flight->gives);
    sv_plan_put(flight->takes);
}

/* It comes before the commit, and before a lead's followers have ended, which may wait for it. */
static void finish_with_buffers(struct sv_flight *flight)
{
    if (flight->out.region != NULL &&
        sv_region_flush(flight->task->node->member.transport, flight->out.region) != SV_OK)
        sv_flight_fail(flight);
    sv_ordering_end(flight);
}

static void land(struct sv_flight *flight)
{
    struct sv_sequence *set = flight->sequence->set;
    if (flight->stage == SV_STAGE_COMMITTING && !flight->failed)
        set->last_commit = flight->number;
    if (flight->action == 0 && flight->first_pin != 0 && !flight->failed)
        set->held_pin = flight->first_pin;
    else
        sv_pins_release(set, flight->first_pin);
    flight->stage = SV_STAGE_ENDED;
    enqueue(flight, NULL);
    give_up_turn(flight);
    if (flight->holds_state)
        hold_state(flight, false);
    sv_flight_release(flight);
    if (flight->lead != NULL && --flight->lead->followers_flying == 0)
        sv_flight_wake(flight->lead);
    if (flight->failed && flight->task->doorbell != NULL)
        sv_task_keep_stream_failure(flight);
    sv_task_end_flight(flight->task);
}

/* Begin the next stage. Returns SV_EAGAIN if there is nothing more to do for now. */
static int step(struct sv_flight *flight)
{
    enum sv_stage stage = flight->failed ? SV_STAGE_ENDED : flight->stage;
    if (stage == SV_STAGE_WAITING)
        return take_off(flight);
    if (stage == SV_STAGE_PINNING && flight->action != 0)
        return narrow(flight);
    if (stage == SV_STAGE_NARROWING)
        return run(flight);
    if (stage == SV_STAGE_RUNNING) {
        flight->stage = SV_STAGE_FILLING; /* last, since the output may be the input */
        return sv_flight_fill(flight);
    }
    if (!flight->is_done_with_buffers)
        finish_with_buffers(flight);
    if (flight->followers_flying > 0)
        return SV_EAGAIN;
    if (stage == SV_STAGE_FILLING && !flight->failed &&
        (flight->has_turn || (flight->holds_state && (flight->action & SV_PUSH))))
        return commit(flight);
    land(flight);
    return SV_EAGAIN;
}

static void advance(struct sv_flight *flight)
{
    for (int status = SV_OK; status != SV_EAGAIN;) {
        if (status != SV_OK)
            sv_flight_fail(flight);
        bool busy = flight->local != NULL && flight->stage == SV_STAGE_RUNNING &&
                    sv_local_round_advance(flight->local);
        if (busy || flight->requests != NULL || flight->converting)
            return;
        status = step(flight);
    }
}

static bool advance_runnable(struct sv_node *node)
{
    bool worked = node->runnable != NULL;
    while (node->runnable != NULL) {
        struct sv_flight *flight = node->runnable;
        enqueue(flight, NULL);
        advance(flight);
    }
    return worked;
}

static bool release_held(struct sv_node *node)
{
    bool worked = false;
    node->has_held = false;
    for (int server = 0; server < node->member.servers; server++) {
        const struct sv_contact *contact = &node->contacts[server];
        while (contact->held != NULL && !has_backlog(contact)) {
            sv_flight_wake(contact->held);
            worked |= advance_runnable(node);
        }
        node->has_held |= contact->held != NULL;
    }
    return worked;
}

bool sv_flights_poll(struct sv_node *node)
{
    bool worked = advance_runnable(node);
    return (node->has_held && release_held(node)) || worked;
}
