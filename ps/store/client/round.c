/* A round as a kind of operation: its stages, its failure, and what is said of it. */
#include <inttypes.h>

#include "ps/store/client/internal.h"

static struct sv_round *round_of(const struct sv_operation *operation)
{
    return (struct sv_round *)operation;
}

static void start(struct sv_operation *operation)
{
    struct sv_round *round = round_of(operation);
    struct sv_sequence *set = round->sequence->set;
    round->generation = sv_member_generation(set->store->member);
    if (!(round->action & SV_PUSH) || round->is_unmet)
        return;
    if (set->prev_pushed == NULL)
        DL_APPEND2(set->store->pushed, set, prev_pushed, next_pushed);
    const struct sv_operation *parent = sv_operation_parent(operation);
    const struct sv_round *first = parent != NULL ? sv_operation_first_child(parent) : round;
    round->number = first == round ? sv_sequence_rounds(set) + 1 : first->number;
    set->rounds = round->number;
    if (round->local != NULL)
        sv_local_stage_number(round->local, round->number);
}

void sv_round_meet(struct sv_operation *operation, struct sv_sequence *sequence, int sender)
{
    struct sv_round *round = round_of(operation);
    sv_assert(round->is_unmet && round->stage == SV_ROUND_READY);
    round->sequence = sequence;
    round->sender = sender;
    round->is_unmet = false;
    start(operation);
}

void sv_round_allow_placing(struct sv_operation *operation)
{
    struct sv_round *round = round_of(operation);
    round->may_be_placed = true;
    round->is_placed = round->sender == SV_UNSET;
}

bool sv_round_is_placed(const struct sv_operation *round)
{
    return round_of(round)->is_placed;
}

uint64_t sv_round_sequence_id(const struct sv_operation *round)
{
    return round_of(round)->sequence->id;
}

static void enter(struct sv_round *round, enum sv_round_stage stage)
{
    static const char *const names[] = { "ready", "narrowing", "posting", "filling" };
    sv_assert((stage == round->stage + 1 || stage == SV_ROUND_READY) && !round->is_converting);
    sv_debug(&round->sequence->store->member->settings.log, "round %" PRIu64 " of \"%s\": %s",
             round->number, round->sequence->name, names[stage]);
    round->stage = stage;
}

/* Pushes go out only as fast as their first server's link takes them. So the servers begin on a
 * call of many tensors while it is being posted, and what is in flight stays in the caches. They
 * wait for no answer, since workers may post in different orders. A set's posts stay together, and
 * a pull stays ahead of the release of its version. */
static bool is_paced(const struct sv_round *round)
{
    const struct sv_operation *parent = sv_operation_parent(&round->operation);
    return (round->action & SV_PUSH) && round->local == NULL && round->leg.is_server &&
           !round->uses_relays &&
           (parent == NULL || sv_operation_next_child(sv_operation_first_child(parent)) == NULL);
}

static int prepare(struct sv_round *round)
{
    if (is_paced(round) && sv_operation_await_room(&round->operation, round->leg.executor))
        return SV_EAGAIN;
    int status = sv_round_reach(round);
    if (status != SV_OK)
        return status != SV_EAGAIN && sv_round_fall_back(round) ? SV_OK : status;
    enter(round, SV_ROUND_NARROWING);
    return sv_round_narrow(round);
}

static int advance(struct sv_operation *operation)
{
    struct sv_round *round = round_of(operation);
    if (round->falls_back) {
        sv_round_go_direct(round);
        enter(round, SV_ROUND_READY);
    }
    switch (round->stage) {
    case SV_ROUND_READY:
        return prepare(round);
    case SV_ROUND_NARROWING:
        enter(round, SV_ROUND_POSTING); /* is_busy posts */
        return SV_OK;
    case SV_ROUND_POSTING: /* the fill comes last, since the output may be the input */
        sv_assert(!round->has_leg);
        enter(round, SV_ROUND_FILLING);
        return sv_round_fill(round);
    case SV_ROUND_FILLING:
        break;
    }
    if (round->out.region != NULL)
        SV_TRY(sv_region_flush(round->sequence->store->member->transport, round->out.region));
    return sv_operation_finish(operation);
}

/* Each answer may make room for more posts. An NCCL stage posts each block as it is ready. */
static bool is_busy(struct sv_operation *operation)
{
    struct sv_round *round = round_of(operation);
    if (round->stage != SV_ROUND_POSTING)
        return round->is_converting;
    if (round->local != NULL)
        return sv_local_stage_advance(round->local);
    if (round->has_leg && sv_round_post_legs(round) != SV_OK && !sv_round_fall_back(round))
        sv_operation_fail(operation, sv_error_caught());
    return false;
}

static void abandon(struct sv_operation *operation, const struct sv_error *why)
{
    sv_local_stage_quit(round_of(operation)->local, why);
    sv_round_abandon_legs(round_of(operation), why);
}

static const char *kind_of(const struct sv_round *round)
{
    if (round->label != NULL)
        return round->label;
    if (round->action & SV_PUSH)
        return round->assigns ? "assign" : round->action == SV_PUSH ? "push" : "push_pull";
    return "pull";
}

static void describe(const struct sv_operation *operation, struct sv_error *error)
{
    const struct sv_round *round = round_of(operation);
    const char *name = round->sequence->name;
    if (round->is_unmet)
        sv_error_prefix(error, "%s in %s", kind_of(round), name);
    else if (round->label != NULL)
        sv_error_prefix(error, "%s in %s (round %" PRIu64 ")", round->label, name, round->number);
    else if (round->tensor == NULL)
        return;
    else if (round->number == 0)
        sv_error_prefix(error, "pull of \"%s\"", name);
    else
        sv_error_prefix(error, "%s of \"%s\" (%s %" PRIu64 ")", kind_of(round), name,
                        round->action & SV_PUSH ? "round" : "version", round->number);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    const struct sv_round *round = round_of(operation);
    *facts = (struct sv_operation_facts){ .kind = kind_of(round),
                                          .name = round->sequence->name,
                                          .round = { round->sequence->id, round->number, 0 },
                                          .delay = sv_local_stage_delay(round->local),
                                          .holder = sv_local_stage_leader(round->local) };
    const struct sv_post_note *oldest = sv_operation_oldest_note(operation);
    if (oldest != NULL && oldest->executor != NULL) {
        facts->holder = oldest->executor;
        facts->round.block = oldest->block;
        facts->is_relayed = true;
    }
}

/* It does not once it has been posted whole, to servers that have its buffers mapped. */
static bool needs_gpu(const struct sv_operation *operation)
{
    const struct sv_round *round = round_of(operation);
    if (!round->on_gpu || round->stage != SV_ROUND_POSTING)
        return round->on_gpu && (round->stage < SV_ROUND_POSTING || round->is_converting);
    return round->local != NULL || round->has_leg || round->executes ||
           (round->takes != NULL && round->takes->own->takes_identity) ||
           !sv_operation_peers_map(operation, sv_round_in_side(round).region) ||
           !sv_operation_peers_map(operation, round->out.region);
}

static void release(struct sv_operation *operation)
{
    struct sv_round *round = round_of(operation);
    if (round->sequence == NULL)
        return;
    const struct sv_member *member = round->sequence->store->member;
    /* It has failed, and what a NIC wrote must not land after the program's own next write. */
    if (round->stage == SV_ROUND_POSTING && round->out.region != NULL)
        (void)sv_region_flush(member->transport, round->out.region);
    sv_local_stage_close(round->local);
    round->local = NULL;
    sv_allocation_free(member->transport, round->narrowed);
    sv_span_close(member->buffers, &round->in);
    sv_span_close(member->buffers, &round->out);
    sv_view_put(round->gives);
    sv_view_put(round->takes);
    sv_cluster_put(round->cluster);
}

const struct sv_operation_ops sv_round_ops = { .bytes = sizeof(struct sv_round),
                                               .note_bytes = sizeof(struct sv_post_note),
                                               .start = start,
                                               .advance = advance,
                                               .is_busy = is_busy,
                                               .take_answer = sv_round_take_answer,
                                               .fail = abandon,
                                               .describe = describe,
                                               .inspect = inspect,
                                               .needs_gpu = needs_gpu,
                                               .release = release };

uint64_t sv_task_version(struct sv_task *task, size_t index)
{
    const struct sv_round *round = sv_task_outcome(task, index, &sv_round_ops);
    return round != NULL ? round->number : 0;
}

int sv_task_sender(struct sv_task *task)
{
    const struct sv_round *round = sv_task_outcome(task, 0, &sv_round_ops);
    return round != NULL ? round->sender : SV_UNSET;
}

static void wake_owner(void *round)
{
    sv_operation_wake(round);
}

static void fail_owner(void *round, const struct sv_error *error)
{
    sv_operation_fail(round, error);
}

int sv_round_open_local(struct sv_round *round)
{
    static const struct sv_local_stage_ops ops = { sv_round_post, wake_owner, fail_owner };
    const struct sv_sequence *sequence = round->sequence;
    if (sequence->store->local == NULL || round->gives == NULL || round->tensor == NULL ||
        !round->on_gpu)
        return SV_OK;
    struct sv_local_spec spec = { .sequence = sequence->id,
                                  .name = sequence->name,
                                  .shape = &round->sharding.shape,
                                  .blocks = &round->sharding.blocks,
                                  .in = sv_round_in_side(round),
                                  .out = sv_round_out_side(round),
                                  .in_match = round->gives->match,
                                  .op = round->gives->op,
                                  .agreement = round->gives->agreement,
                                  .wire_dtype = round->wire_dtype,
                                  .ops = &ops,
                                  .owner = round };
    if (round->takes != NULL)
        spec.out_match = round->takes->match;
    return sv_local_stage_open(sequence->store->local, &spec, &round->local);
}

/* Its team would wait for a worker that recovers, apart from any server. */
void sv_round_give_up_local(struct sv_operation *operation, const struct sv_error *why)
{
    const struct sv_round *round = round_of(operation);
    if (sv_operation_is(operation, &sv_round_ops) && round->local != NULL && round->has_leg)
        sv_operation_fail(operation, why);
}
