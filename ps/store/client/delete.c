/* Deleting tensors and sets, and the lifetime of their handles.
 *
 * A handle is refused from the start of its delete, and loses its name once the scheduler has heard
 * of that. It is freed when it has been deleted and has no references. A handle whose claim the
 * scheduler has dropped, such as an attached worker's, is refused too, and loses its name when that
 * is next opened. */
#include "ps/checkpoint/job.h"

int sv_sequence_check_live(const struct sv_sequence *sequence)
{
    const struct sv_member *member = &sequence->node->member;
    if ((sequence->owner != NULL ? sequence->owner : sequence)->is_refused ||
        sequence->set->is_refused)
        return sv_fail(SV_EINVAL, "it has been deleted");
    return sv_id_set_has(&member->deleted, sv_claim_of(sequence->id))
               ? sv_fail_deleted(sv_member_self(member))
               : SV_OK;
}

int sv_sequence_check_live_unlocked(const struct sv_sequence *sequence)
{
    sv_runtime_lock(sequence->node->member.runtime);
    int status = sv_sequence_check_live(sequence);
    sv_runtime_unlock_briefly(sequence->node->member.runtime);
    return status;
}

bool sv_sequence_is_outdated(const struct sv_sequence *known, const struct sv_sequence *granted)
{
    return sv_id_set_has(&known->node->member.deleted, known->id) ||
           (granted != NULL && granted->id > known->id);
}

void sv_tensor_unname(struct sv_tensor *tensor)
{
    struct sv_sequence *sequence = &tensor->sequence;
    if (!sequence->is_named)
        return;
    sequence->is_named = false;
    HASH_DEL(sequence->node->tensors, tensor);
    if (sequence->set != sequence)
        sv_sequence_named_set(sequence)->tensor_count--;
}

void sv_set_unname(struct sv_set *set)
{
    if (set->sequence.is_named)
        HASH_DEL(set->sequence.node->sets, set);
    set->sequence.is_named = false;
}

/* A save that another thread began during the delete may point to it. It then goes with the node.
 */
static bool is_unused(const struct sv_sequence *sequence)
{
    return sequence->is_deleted && sequence->refs == 0 && sequence->node->chore == NULL;
}

static void free_set_if_unused(struct sv_set *set)
{
    if (!is_unused(&set->sequence) || set->handle_count > 0)
        return;
    DL_DELETE(set->sequence.node->set_handles, set);
    sv_set_free(set);
}

/* Another thread may just have been given a handle by opening or listing, and not yet have taken a
 * reference. Whoever deletes the whole set has none to that tensor, so the set's must do. */
static void free_tensor_if_unused(struct sv_tensor *tensor)
{
    struct sv_set *set = sv_sequence_named_set(&tensor->sequence);
    if (!is_unused(&tensor->sequence) ||
        (set != NULL && set->sequence.is_deleted && set->sequence.refs > 0))
        return;
    DL_DELETE(tensor->sequence.node->tensor_handles, tensor);
    sv_tensor_free(tensor);
    if (set != NULL) {
        set->handle_count--;
        free_set_if_unused(set);
    }
}

/* The handles of a tensor's state live and die with the tensor's. */
static struct sv_tensor *whole_of(struct sv_tensor *tensor)
{
    struct sv_sequence *owner = tensor->sequence.owner;
    return owner != NULL ? SV_CONTAINER_OF(owner, struct sv_tensor, sequence) : tensor;
}

static void add_reference(struct sv_sequence *sequence)
{
    sv_runtime_lock(sequence->node->member.runtime);
    sequence->refs++;
    sv_runtime_unlock_briefly(sequence->node->member.runtime);
}

void sv_tensor_ref(struct sv_tensor *tensor)
{
    add_reference(&whole_of(tensor)->sequence);
}

void sv_set_ref(struct sv_set *set)
{
    add_reference(&set->sequence);
}

void sv_tensor_unref(struct sv_tensor *tensor)
{
    struct sv_runtime *runtime = tensor->sequence.node->member.runtime;
    sv_runtime_lock(runtime);
    whole_of(tensor)->sequence.refs--;
    free_tensor_if_unused(whole_of(tensor));
    sv_runtime_unlock_briefly(runtime);
}

void sv_set_unref(struct sv_set *set)
{
    struct sv_node *node = set->sequence.node;
    sv_runtime_lock(node->member.runtime);
    if (--set->sequence.refs == 0 && set->sequence.is_deleted) {
        set->handle_count++; /* so that it outlasts the loop */
        struct sv_tensor *tensor, *next;
        DL_FOREACH_SAFE(node->tensor_handles, tensor, next)
            if (tensor->sequence.set == &set->sequence)
                free_tensor_if_unused(tensor);
        set->handle_count--;
        free_set_if_unused(set);
    }
    sv_runtime_unlock_briefly(node->member.runtime);
}

/* The flight that leads it commits for it, and so uses its tensor too. */
static bool uses(const struct sv_flight *flight, const struct sv_sequence *deleted)
{
    if ((flight->lead != NULL ? flight->lead : flight)->stage == SV_STAGE_ENDED)
        return false;
    const struct sv_sequence *sequence = flight->sequence;
    if (flight->stage == SV_STAGE_ENDED || sequence == deleted)
        return sequence == deleted;
    return sequence->owner == deleted || sv_sequence_turns(sequence) == deleted;
}

typedef bool flight_test(const struct sv_flight *flight);

static bool any_flight(const struct sv_flight *flight)
{
    (void)flight;
    return true;
}

static bool is_push(const struct sv_flight *flight)
{
    return flight->action & SV_PUSH;
}

/* Whether it waits for a version that would take another push of this worker's. */
static bool is_hopeless(const struct sv_flight *flight)
{
    const struct sv_sequence *set = flight->sequence->set;
    if (flight->stage == SV_STAGE_ENDED || flight->sequence->owner != NULL)
        return false;
    if (flight->action == 0 || set->node->member.world != 0)
        return flight->action == 0 && flight->label == NULL;
    return sv_sequence_has_writer(set, set->node->member.rank) &&
           (set->last_whole == 0 ||
            (flight->number != SV_VERSION_NEWEST && flight->number > set->last_whole));
}

struct drain {
    const struct sv_sequence *sequence;
    flight_test *test;
};

static bool is_drained(void *argument)
{
    const struct drain *drain = argument;
    const struct sv_task *task;
    DL_FOREACH(drain->sequence->node->tasks, task)
        for (size_t i = 0; task->unended > 0 && i < task->count; i++)
            if (uses(&task->flights[i], drain->sequence) && drain->test(&task->flights[i]))
                return false;
    return true;
}

static void fail_flights(const struct sv_sequence *sequence, flight_test *test)
{
    struct sv_task *task;
    DL_FOREACH(sequence->node->tasks, task) {
        for (size_t i = 0; task->unended > 0 && i < task->count; i++) {
            struct sv_flight *flight = &task->flights[i];
            if (!uses(flight, sequence) || !test(flight))
                continue;
            sv_peer_id self = sv_member_self(&sequence->node->member);
            sv_error_init(sv_error_last(), SV_ECANCELED,
                          SV_PEER_FORMAT " deleted \"%s\" before it had ended", SV_PEER_ARGS(self),
                          sequence->name);
            sv_error_blame(sv_error_last(), self);
            sv_flight_fail(flight->stage != SV_STAGE_ENDED ? flight : flight->lead);
        }
    }
}

static bool has_no_chore(void *node)
{
    return ((const struct sv_node *)node)->chore == NULL;
}

/* Refuse new calls, and end those under way. */
static int drain(struct sv_sequence *sequence)
{
    struct sv_node *node = sequence->node;
    struct sv_runtime *runtime = node->member.runtime;
    uint64_t deadline_ns = sv_deadline_ns(node->member.settings.timeout_ms);
    if (!sv_runtime_wait(runtime, has_no_chore, node, deadline_ns))
        return sv_fail(SV_ETIMEDOUT, "a save or load is still under way; wait for it first");
    sequence->is_refused = true;
    struct drain pushes = { sequence, is_push }, all = { sequence, any_flight };
    if (sv_runtime_wait(runtime, is_drained, &pushes, deadline_ns)) {
        fail_flights(sequence, is_hopeless);
        if (sv_runtime_wait(runtime, is_drained, &all, deadline_ns))
            return SV_OK;
    }
    fail_flights(sequence, any_flight);
    sv_runtime_wait(runtime, is_drained, &all, SV_NEVER);
    return SV_OK;
}

/* The scheduler has told the servers too, so one that cannot be asked is no failure. */
static void await_servers(struct sv_sequence *sequence)
{
    struct sv_node *node = sequence->node;
    struct sv_task *task = sequence->keep > 0 ? sv_task_new(node, 1) : NULL;
    if (task == NULL)
        return;
    struct sv_flight *flight = task->flights;
    flight->sequence = sequence;
    flight->label = "deleting";
    flight->stage = SV_STAGE_PINNING;
    sv_runtime_lock(node->member.runtime);
    sv_task_start(task, SV_OK, NULL, &task);
    for (uint32_t step = 0; step < sequence->spread; step++)
        sv_request_note(flight, sv_server_after(node, sequence->first_server, step),
                        SV_RECORD_DELETE, (struct sv_round_id){ .context = sequence->id });
    sv_runtime_unlock(node->member.runtime);
    sv_task_finish(task);
}

/* All but freeing the handle. The caller holds a reference. */
static int delete_sequence(struct sv_sequence *sequence)
{
    const struct sv_member *member = &sequence->node->member;
    sv_runtime_lock(member->runtime);
    bool was_deleted = sequence->is_deleted, is_last = false;
    int status = was_deleted ? SV_OK : drain(sequence);
    sv_runtime_unlock(member->runtime);
    if (status == SV_OK && !was_deleted && member->world == 0)
        status = sv_control_delete(member->control, (uint32_t)sequence->id, &is_last);
    if (is_last)
        await_servers(sequence);
    return status == SV_OK ? SV_OK : sv_fail_within("cannot delete \"%s\"", sequence->name);
}

static void finish_tensor(struct sv_tensor *tensor)
{
    sv_tensor_unname(tensor);
    tensor->sequence.is_refused = tensor->sequence.is_deleted = true;
    free_tensor_if_unused(tensor);
}

int sv_tensor_delete(struct sv_tensor *tensor)
{
    struct sv_sequence *sequence = &tensor->sequence;
    struct sv_runtime *runtime = sequence->node->member.runtime;
    if (sequence->owner != NULL)
        return sv_fail(SV_EINVAL, "\"%s\" is an optimizer's state, and is deleted with \"%s\"",
                       sequence->name, sequence->owner->name);
    sv_tensor_ref(tensor);
    int status = delete_sequence(sequence);
    sv_runtime_lock(runtime);
    sequence->refs--;
    if (status == SV_OK)
        finish_tensor(tensor);
    sv_runtime_unlock(runtime);
    return status;
}

int sv_set_delete(struct sv_set *set)
{
    struct sv_sequence *sequence = &set->sequence;
    struct sv_node *node = sequence->node;
    sv_set_ref(set);
    int status = delete_sequence(sequence);
    if (status == SV_OK) {
        sv_set_release(set);
        sv_runtime_lock(node->member.runtime);
        sv_set_unname(set);
        sequence->is_deleted = true;
        struct sv_tensor *tensor, *next;
        DL_FOREACH_SAFE(node->tensor_handles, tensor, next)
            if (tensor->sequence.set == sequence)
                finish_tensor(tensor);
        sv_runtime_unlock(node->member.runtime);
    }
    sv_set_unref(set);
    return status;
}
