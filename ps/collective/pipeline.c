/* Watching a worker's pipelines: their alarms, releasing their streams, and freeing them. */
#include <utlist.h>

#include "ps/collective/pipeline.h"

/* How often a pipeline within a host is looked at while nobody waits for its calls on the host. */
#define LOOK_MS 1

/* How often it is looked at while only a replay can begin, and that needs no engine; or while it
 * waits to be freed. */
#define IDLE_LOOK_MS 50

/* A signal wakes nobody. So an engine with a core of its own polls for this long after the last. */
#define AWAKE_MS 200

void sv_pipeline_enter(struct sv_pipeline *pipeline, enum sv_pipeline_state state)
{
    static const char *const names[] = { "opening", "working", "alarmed", "released" };
    sv_assert(state == pipeline->state + 1);
    sv_debug(&pipeline->member->settings.log, "the pipeline of %s is %s",
             pipeline->group != NULL ? pipeline->group->name : "a closed group", names[state]);
    pipeline->state = state;
    pipeline->active_ns = sv_now_ns();
}

void sv_pipeline_note_parking(struct sv_pipeline *pipeline, int change)
{
    pipeline->parked_calls += change;
    enum sv_parked parked = pipeline->parked_calls > 0 ? SV_PARKED_YES
                            : pipeline->is_captured    ? SV_PARKED_MAYBE
                                                       : SV_PARKED_NO;
    sv_parked_set(pipeline->member->runtime, &pipeline->parked,
                  pipeline->state != SV_PIPELINE_RELEASED ? parked : SV_PARKED_NO);
}

static uint64_t first_unended(const struct sv_seat *seat)
{
    return sv_board_read(&seat->report.ended) + 1;
}

static uint64_t timeout_ms_of(const struct sv_pipeline *pipeline)
{
    return sv_scope_timeout_ms(pipeline->groups->tasks,
                               pipeline->group != NULL ? &pipeline->group->scope : NULL);
}

static int seat_count(const struct sv_pipeline *pipeline)
{
    return pipeline->hosts.team.count;
}

static sv_peer_id peer_at(const struct sv_pipeline *pipeline, int place)
{
    return sv_world_worker(pipeline->member->world, pipeline->hosts.team.ranks[place]);
}

/* --- The alarm --- */

void sv_pipeline_raise(struct sv_pipeline *pipeline, uint64_t call, const struct sv_error *why)
{
    if (pipeline->state == SV_PIPELINE_OPENING)
        return;
    call = call != 0 ? call : first_unended(pipeline->seat);
    if (sv_board_raise(pipeline->board, call, pipeline->seat, why)) {
        pipeline->explained = call;
        sv_error_replace(&pipeline->why, why);
    } else {
        sv_error_keep(&pipeline->why, why); /* a poll looks for a better one */
    }
    sv_runtime_poke(pipeline->member->runtime);
}

void sv_pipeline_give_up(void *argument)
{
    const struct sv_pipeline *pipeline = argument;
    sv_board_raise(pipeline->board, first_unended(pipeline->seat), NULL, NULL);
}

/* A neighbour's note is that of this call if it is in it, or has failed in it. */
static void raise_for_mismatch(struct sv_pipeline *pipeline, uint64_t call)
{
    const struct sv_program_report *own = &pipeline->seat->report;
    char mine[SV_LAYOUT_TEXT_BYTES], theirs[SV_LAYOUT_TEXT_BYTES];
    struct sv_error *why = sv_error_new(SV_EMISMATCH, SV_PEER_FORMAT " has posted %s",
                                        SV_PEER_ARGS(pipeline->member->self),
                                        sv_note_format(pipeline->groups, own->note, mine));
    for (int place = 0; place < seat_count(pipeline) && why->blamed_count == 0; place++) {
        const struct sv_program_report *other = &pipeline->board->seats[place].report;
        if ((sv_board_read(&other->begun) != call && sv_board_read(&other->failed) != call) ||
            memcmp(own->note, other->note, SV_NOTE_CALL * sizeof(*own->note)) == 0)
            continue;
        sv_error_append(why, ", but " SV_PEER_FORMAT " %s", SV_PEER_ARGS(peer_at(pipeline, place)),
                        sv_note_format(pipeline->groups, other->note, theirs));
        sv_error_blame(sv_error_blame(why, pipeline->member->self), peer_at(pipeline, place));
    }
    if (why->blamed_count == 0)
        sv_error_append(why, ", with a count for some member that is not that one's own");
    sv_pipeline_raise(pipeline, call, why);
}

/* Each call that is to fail is told of once: by its exchange if it has had one, or else here. The
 * place of a call among replays is not known, but the first that fails ends the pipeline for good.
 */
static void tell_of_failures(struct sv_pipeline *pipeline, uint64_t alarm)
{
    struct sv_group *group = pipeline->group;
    const struct sv_program_report *report = &pipeline->seat->report;
    uint64_t first = sv_max(alarm, pipeline->exchanged + 1);
    struct sv_call *call;
    DL_FOREACH(pipeline->calls, call) {
        if (pipeline->is_captured || call->is_told || call->ticket < first)
            continue;
        call->is_told = true;
        sv_exchange_abandon(group, call->number, sv_first_segment(call->ticket), pipeline->why);
    }
    if (!pipeline->is_captured)
        return;
    if (!pipeline->has_told_others && sv_board_read(&report->begun) >= first) {
        pipeline->has_told_others = true;
        sv_exchange_abandon(group, pipeline->base + first, sv_first_segment(first), pipeline->why);
    }
    if (!pipeline->has_told_program && sv_board_read(&report->begun) >= alarm) {
        pipeline->has_told_program = true;
        sv_scope_note_failure(pipeline->groups->tasks, &group->scope, pipeline->why);
        sv_epoch_note_loss(pipeline->member, pipeline->why, true);
    }
}

/* If no call of this member's is to fail, its neighbours may still need NCCL to finish theirs. */
static void release(struct sv_pipeline *pipeline, uint64_t alarm)
{
    sv_seat_release(pipeline->seat);
    sv_pipeline_enter(pipeline, SV_PIPELINE_RELEASED);
    sv_pipeline_note_parking(pipeline, 0);
    if (pipeline->comm == NULL || pipeline->why == NULL)
        return;
    if (pipeline->tickets >= alarm || sv_board_read(&pipeline->seat->report.begun) >= alarm)
        sv_comm_abort(pipeline->comm, pipeline->why);
    else
        sv_comm_break(pipeline->comm, pipeline->why);
}

/* An alarm has no reason at first if a communicator has raised it. */
static bool review_alarm(struct sv_pipeline *pipeline)
{
    enum sv_pipeline_state before = pipeline->state;
    uint64_t failed = sv_board_read(&pipeline->seat->report.failed);
    if (failed != 0 && !sv_board_is_due(pipeline->board, failed))
        raise_for_mismatch(pipeline, failed);
    uint64_t alarm = sv_board_read(&pipeline->board->alarm);
    if (alarm == 0)
        return false;
    if (pipeline->state == SV_PIPELINE_WORKING)
        sv_pipeline_enter(pipeline, SV_PIPELINE_ALARMED);
    struct sv_error given;
    if (pipeline->explained != alarm &&
        sv_board_reason(pipeline->board, seat_count(pipeline), &given) != NULL) {
        pipeline->explained = alarm;
        sv_error_replace(&pipeline->why, &given);
    }
    if (pipeline->comm != NULL)
        sv_error_keep(&pipeline->why, sv_comm_error(pipeline->comm));
    if (pipeline->why != NULL && pipeline->group != NULL && pipeline->group->pipeline == pipeline)
        tell_of_failures(pipeline, alarm);
    if (pipeline->state == SV_PIPELINE_ALARMED && first_unended(pipeline->seat) >= alarm)
        release(pipeline, alarm);
    return pipeline->state != before;
}

void sv_pipeline_blame_late(const struct sv_pipeline *pipeline, struct sv_error *error)
{
    uint64_t call = sv_board_read(&pipeline->seat->report.begun);
    struct sv_error *late = sv_error_new(SV_ETIMEDOUT, "; it has not been posted by");
    for (int place = 0; place < seat_count(pipeline); place++)
        if (sv_board_read(&pipeline->board->seats[place].report.begun) < call)
            sv_error_blame(late, peer_at(pipeline, place));
    for (uint32_t i = 0; i < late->blamed_count; i++)
        sv_error_blame(error, late->blamed[i]);
    if (late->blamed_count > 0)
        sv_error_append(error, "%s, or waits there for earlier GPU work",
                        sv_error_append_blamed(late)->text);
}

/* A stream must not stay parked for ever, whether or not the program waits. Unless a neighbour is
 * late, the executors are first asked who is. */
static void raise_for_timeout(struct sv_pipeline *pipeline)
{
    const struct sv_member *member = pipeline->member;
    struct sv_error *why = sv_error_new(
        SV_ECANCELED, SV_PEER_FORMAT " cancelled it after its stream had waited for %g s",
        SV_PEER_ARGS(member->self), (double)timeout_ms_of(pipeline) / 1000);
    sv_pipeline_blame_late(pipeline, why);
    if (why->blamed_count == 0 && pipeline->exchange != NULL && pipeline->inquiry == NULL)
        pipeline->inquiry = sv_inquiry_begin(pipeline->exchange);
    if (!sv_inquiry_is_settled(pipeline->inquiry))
        return;
    sv_inquiry_end(&pipeline->inquiry, why);
    if (why->blamed_count == 0)
        sv_error_blame(why, member->self);
    sv_pipeline_raise(pipeline, 0,
                      sv_error_append(why, "; check that the others post it, or raise "
                                           "SHARDVAN_TIMEOUT"));
}

/* --- Passes --- */

/* On a grid, so that most passes find the runtime's timer set already. */
static uint64_t next_look_ns(uint64_t now_ns, uint64_t period_ms)
{
    return sv_round_up(now_ns + 1, period_ms * SV_NS_PER_MS);
}

static void keep_watch(struct sv_pipeline *pipeline, bool has_worked)
{
    const struct sv_member *member = pipeline->member;
    const struct sv_program_report *report = &pipeline->seat->report;
    uint64_t ended = sv_board_read(&report->ended), begun = sv_board_read(&report->begun);
    uint64_t now_ns = sv_now_ns();
    if (has_worked || pipeline->progress != begun + ended)
        pipeline->active_ns = now_ns;
    pipeline->progress = begun + ended;
    bool is_live = pipeline->state != SV_PIPELINE_RELEASED;
    if (is_live && begun > ended &&
        (now_ns - pipeline->active_ns) / SV_NS_PER_MS >= timeout_ms_of(pipeline))
        raise_for_timeout(pipeline);
    else
        sv_inquiry_end(&pipeline->inquiry, NULL);
    bool needs_engine = is_live && pipeline->has_exchanges;
    if (needs_engine || (pipeline->calls != NULL && sv_runtime_is_awaited(member->runtime)))
        sv_doorbell_expect(member->runtime, now_ns, pipeline->active_ns);
    else
        sv_runtime_wake_at(member->runtime,
                           next_look_ns(now_ns, pipeline->calls != NULL ? LOOK_MS : IDLE_LOOK_MS));
    if (needs_engine && sv_runtime_has_own_core(member->runtime))
        sv_runtime_stay_awake(member->runtime, pipeline->active_ns + AWAKE_MS * SV_NS_PER_MS);
}

bool sv_pipeline_poll(struct sv_pipeline *pipeline)
{
    if (pipeline->state == SV_PIPELINE_OPENING)
        return false;
    atomic_store_explicit(&pipeline->watchdog.was_polled, true, memory_order_relaxed);
    bool worked = review_alarm(pipeline);
    if (pipeline->has_exchanges && pipeline->group != NULL)
        worked |= sv_exchange_poll(pipeline);
    worked |= sv_calls_poll(pipeline);
    if (pipeline->calls != NULL || pipeline->is_captured)
        keep_watch(pipeline, worked);
    return worked;
}

/* A graph may replay until its group closes. Freeing waits for every stream, and a member in
 * this process could not then enqueue what one of those waits for. */
static bool is_spent(const struct sv_pipeline *pipeline)
{
    const struct sv_group *group = pipeline->group;
    return (group == NULL || (group->pipeline != pipeline && !pipeline->is_captured)) &&
           !pipeline->shares_process;
}

static bool can_free(const struct sv_pipeline *pipeline)
{
    return (pipeline->state == SV_PIPELINE_OPENING || pipeline->state == SV_PIPELINE_RELEASED) &&
           !pipeline->is_posting && pipeline->calls == NULL && pipeline->exchange == NULL &&
           (pipeline->comm == NULL || sv_comm_has_ended(pipeline->comm));
}

void sv_pipelines_free_spent(struct sv_groups *groups)
{
    struct sv_runtime *runtime = groups->member->runtime;
    while (sv_runtime_parked(runtime) == SV_PARKED_MAYBE &&
           sv_member_may_park(groups->member, false)) {
        struct sv_pipeline *pipeline = groups->pipelines;
        while (pipeline != NULL && !(is_spent(pipeline) && can_free(pipeline)))
            pipeline = pipeline->next;
        if (pipeline == NULL)
            return;
        sv_pipeline_detach(pipeline);
        sv_runtime_unlock(runtime);
        sv_pipeline_free(pipeline);
        sv_runtime_lock(runtime);
    }
}

static struct sv_groups *groups_of(struct sv_module *module)
{
    return SV_CONTAINER_OF(module, struct sv_groups, module);
}

static bool poll_pipelines(struct sv_module *module)
{
    struct sv_groups *groups = groups_of(module);
    bool worked = false;
    struct sv_pipeline *pipeline, *next;
    DL_FOREACH_SAFE(groups->pipelines, pipeline, next) {
        worked |= sv_pipeline_poll(pipeline);
        if (is_spent(pipeline) && can_free(pipeline) &&
            sv_runtime_parked(groups->member->runtime) == SV_PARKED_NO) {
            sv_pipeline_detach(pipeline);
            sv_pipeline_free(pipeline);
        } else if (is_spent(pipeline)) {
            sv_runtime_wake_at(groups->member->runtime, sv_deadline_ns(IDLE_LOOK_MS));
        }
    }
    if (worked)
        sv_tasks_advance(groups->tasks);
    return worked;
}

/* --- Events, and closing --- */

/* What a neighbour has finished before it went needs nothing more of it. Nor is a call failed
 * that this member has finished: it may be the one that goes, and the other still at work. */
static void take_loss(struct sv_pipeline *pipeline, const struct sv_event *event)
{
    for (int place = 0; pipeline->seat != NULL && place < seat_count(pipeline); place++)
        if (peer_at(pipeline, place) == event->peer)
            sv_pipeline_raise(pipeline,
                              sv_max(first_unended(&pipeline->board->seats[place]),
                                     first_unended(pipeline->seat)),
                              event->why);
}

/* A member that has been restarted may be on another host or GPU. */
static void hear(struct sv_module *module, const struct sv_event *event)
{
    struct sv_groups *groups = groups_of(module);
    struct sv_pipeline *pipeline;
    DL_FOREACH(groups->pipelines, pipeline) {
        if (event->kind == SV_ON_LOSS || event->kind == SV_ON_LEFT)
            take_loss(pipeline, event);
        else if (event->kind == SV_ON_RECOVERY)
            sv_pipeline_raise(pipeline, 0, event->why);
        else if (event->kind == SV_ON_EPOCH)
            sv_pipeline_raise(pipeline, 0, sv_epoch_why_cancelling(groups->member));
    }
    for (struct sv_group *group = groups->open; event->kind == SV_ON_EPOCH && group != NULL;
         group = group->next) {
        group->pipeline = NULL;
        group->calls = 0;
        group->has_met = false;
    }
}

void sv_pipelines_open(struct sv_groups *groups)
{
    static const struct sv_module_ops ops = { .poll = poll_pipelines, .hear = hear };
    sv_module_add(groups->member, &groups->module, &ops);
}

static bool have_no_exchange(void *argument)
{
    const struct sv_group *group = argument;
    const struct sv_pipeline *pipeline;
    DL_FOREACH(group->groups->pipelines, pipeline)
        if (pipeline->group == group && pipeline->exchange != NULL)
            return false;
    return true;
}

/* why is for the calls of others, unless this member has some of its own to cancel. */
static void stop(struct sv_group *group, const struct sv_error *why)
{
    struct sv_pipeline *pipeline;
    DL_FOREACH(group->groups->pipelines, pipeline) {
        if (pipeline->group != group)
            continue;
        sv_pipeline_poll(pipeline);
        sv_pipeline_raise(pipeline, 0,
                          sv_calls_are_pending(pipeline) ? sv_epoch_why_cancelling(pipeline->member)
                                                         : why);
        sv_pipeline_poll(pipeline);
    }
    sv_runtime_wait(group->groups->member->runtime, have_no_exchange, group, SV_NEVER);
}

void sv_pipelines_abort(struct sv_group *group)
{
    sv_peer_id self = group->groups->member->self;
    stop(group, sv_error_blaming(self, SV_ECANCELED, SV_PEER_FORMAT " has closed the group",
                                 SV_PEER_ARGS(self)));
}

void sv_pipelines_let_go(struct sv_group *group)
{
    struct sv_pipeline *pipeline;
    DL_FOREACH(group->groups->pipelines, pipeline)
        if (pipeline->group == group)
            pipeline->group = NULL;
}

void sv_groups_stop(struct sv_groups *groups)
{
    if (groups == NULL || groups->member->gpu == NULL)
        return;
    sv_peer_id self = groups->member->self;
    SV_LOCK_GUARD(groups->member->runtime);
    struct sv_group *group;
    DL_FOREACH(groups->open, group)
        stop(group, sv_error_blaming(self, SV_EPEERLOST, SV_PEER_FORMAT " left the job",
                                     SV_PEER_ARGS(self)));
}

void sv_pipelines_close(struct sv_groups *groups)
{
    struct sv_pipeline *pipeline, *next;
    DL_FOREACH_SAFE(groups->pipelines, pipeline, next) {
        sv_pipeline_detach(pipeline);
        sv_pipeline_free(pipeline);
    }
}
