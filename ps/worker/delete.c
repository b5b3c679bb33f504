/* Deleting tensors and sets, and the lifetime of their handles.
 *
 * A handle is refused from the start of its delete, and loses its name once the scheduler has heard
 * of that. It is freed when it has been deleted and has no references. A handle whose claim the
 * scheduler has dropped, such as an attached worker's, is refused too, and loses its name when that
 * is next opened. */
#include "ps/worker/chore.h"

int sv_series_check_live(const struct sv_series *series)
{
    const struct sv_member *member = &series->node->member;
    if ((series->owner != NULL ? series->owner : series)->is_refused || series->set->is_refused)
        return sv_fail(SV_EINVAL, "it has been deleted");
    return sv_id_set_has(&member->deleted, sv_claim_of(series->id))
               ? sv_fail_deleted(sv_member_self(member))
               : SV_OK;
}

int sv_series_check_live_unlocked(const struct sv_series *series)
{
    sv_transport_lock(series->node->member.transport);
    int status = sv_series_check_live(series);
    sv_transport_unlock_briefly(series->node->member.transport);
    return status;
}

bool sv_series_is_outdated(const struct sv_series *known, const struct sv_series *granted)
{
    return sv_id_set_has(&known->node->member.deleted, known->id) ||
           (granted != NULL && granted->id > known->id);
}

void sv_tensor_unname(struct sv_tensor *tensor)
{
    struct sv_series *series = &tensor->series;
    if (!series->is_named)
        return;
    series->is_named = false;
    HASH_DEL(series->node->tensors, tensor);
    if (series->set != series)
        sv_series_named_set(series)->tensor_count--;
}

void sv_set_unname(struct sv_set *set)
{
    if (set->series.is_named)
        HASH_DEL(set->series.node->sets, set);
    set->series.is_named = false;
}

/* A save that another thread began during the delete may point to it. It then goes with the node.
 */
static bool is_unused(const struct sv_series *series)
{
    return series->is_deleted && series->refs == 0 && series->node->chore == NULL;
}

static void free_set_if_unused(struct sv_set *set)
{
    if (!is_unused(&set->series) || set->handle_count > 0)
        return;
    DL_DELETE(set->series.node->set_handles, set);
    sv_set_free(set);
}

/* Another thread may just have been given a handle by opening or listing, and not yet have taken a
 * reference. Whoever deletes the whole set has none to that tensor, so the set's must do. */
static void free_tensor_if_unused(struct sv_tensor *tensor)
{
    struct sv_set *set = sv_series_named_set(&tensor->series);
    if (!is_unused(&tensor->series) ||
        (set != NULL && set->series.is_deleted && set->series.refs > 0))
        return;
    DL_DELETE(tensor->series.node->tensor_handles, tensor);
    sv_tensor_free(tensor);
    if (set != NULL) {
        set->handle_count--;
        free_set_if_unused(set);
    }
}

/* The handles of a tensor's state live and die with the tensor's. */
static struct sv_tensor *whole_of(struct sv_tensor *tensor)
{
    struct sv_series *owner = tensor->series.owner;
    return owner != NULL ? SV_CONTAINER_OF(owner, struct sv_tensor, series) : tensor;
}

static void add_reference(struct sv_series *series)
{
    sv_transport_lock(series->node->member.transport);
    series->refs++;
    sv_transport_unlock_briefly(series->node->member.transport);
}

void sv_tensor_ref(struct sv_tensor *tensor)
{
    add_reference(&whole_of(tensor)->series);
}

void sv_set_ref(struct sv_set *set)
{
    add_reference(&set->series);
}

void sv_tensor_unref(struct sv_tensor *tensor)
{
    struct sv_transport *transport = tensor->series.node->member.transport;
    sv_transport_lock(transport);
    whole_of(tensor)->series.refs--;
    free_tensor_if_unused(whole_of(tensor));
    sv_transport_unlock_briefly(transport);
}

void sv_set_unref(struct sv_set *set)
{
    struct sv_node *node = set->series.node;
    sv_transport_lock(node->member.transport);
    if (--set->series.refs == 0 && set->series.is_deleted) {
        set->handle_count++; /* so that it outlasts the loop */
        struct sv_tensor *tensor, *next;
        DL_FOREACH_SAFE(node->tensor_handles, tensor, next)
            if (tensor->series.set == &set->series)
                free_tensor_if_unused(tensor);
        set->handle_count--;
        free_set_if_unused(set);
    }
    sv_transport_unlock_briefly(node->member.transport);
}

/* The flight that leads it commits for it, and so uses its tensor too. */
static bool uses(const struct sv_flight *flight, const struct sv_series *deleted)
{
    if ((flight->lead != NULL ? flight->lead : flight)->stage == SV_STAGE_ENDED)
        return false;
    const struct sv_series *series = flight->series;
    if (flight->stage == SV_STAGE_ENDED || series == deleted)
        return series == deleted;
    return series->owner == deleted || sv_series_turns(series) == deleted;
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
    const struct sv_series *set = flight->series->set;
    if (flight->stage == SV_STAGE_ENDED || flight->series->owner != NULL)
        return false;
    if (flight->action == 0 || set->node->member.party != 0)
        return flight->action == 0 && flight->label == NULL;
    return sv_series_has_writer(set, set->node->member.rank) &&
           (set->last_whole == 0 ||
            (flight->number != SV_VERSION_NEWEST && flight->number > set->last_whole));
}

struct drain {
    const struct sv_series *series;
    flight_test *test;
};

static bool is_drained(void *argument)
{
    const struct drain *drain = argument;
    const struct sv_task *task;
    DL_FOREACH(drain->series->node->tasks, task)
        for (size_t i = 0; task->unended > 0 && i < task->count; i++)
            if (uses(&task->flights[i], drain->series) && drain->test(&task->flights[i]))
                return false;
    return true;
}

static void fail_flights(const struct sv_series *series, flight_test *test)
{
    struct sv_task *task;
    DL_FOREACH(series->node->tasks, task) {
        for (size_t i = 0; task->unended > 0 && i < task->count; i++) {
            struct sv_flight *flight = &task->flights[i];
            if (!uses(flight, series) || !test(flight))
                continue;
            sv_peer_id self = sv_member_self(&series->node->member);
            sv_error_init(sv_error_last(), SV_ECANCELED,
                          SV_PEER_FORMAT " deleted \"%s\" before it had ended", SV_PEER_ARGS(self),
                          series->name);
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
static int drain(struct sv_series *series)
{
    struct sv_node *node = series->node;
    struct sv_transport *transport = node->member.transport;
    uint64_t deadline_ns = sv_deadline_ns(node->member.settings.timeout_ms);
    if (!sv_transport_wait(transport, has_no_chore, node, deadline_ns))
        return sv_fail(SV_ETIMEDOUT, "a save or load is still under way; wait for it first");
    series->is_refused = true;
    struct drain pushes = { series, is_push }, all = { series, any_flight };
    if (sv_transport_wait(transport, is_drained, &pushes, deadline_ns)) {
        fail_flights(series, is_hopeless);
        if (sv_transport_wait(transport, is_drained, &all, deadline_ns))
            return SV_OK;
    }
    fail_flights(series, any_flight);
    sv_transport_wait(transport, is_drained, &all, SV_NEVER);
    return SV_OK;
}

/* The scheduler has told the servers too, so one that cannot be asked is no failure. */
static void await_servers(struct sv_series *series)
{
    struct sv_node *node = series->node;
    struct sv_task *task = series->keep > 0 ? sv_task_new(node, 1) : NULL;
    if (task == NULL)
        return;
    struct sv_flight *flight = task->flights;
    flight->series = series;
    flight->label = "deleting";
    flight->stage = SV_STAGE_PINNING;
    sv_transport_lock(node->member.transport);
    sv_task_start(task, SV_OK, NULL, &task);
    for (uint32_t step = 0; step < series->spread; step++)
        sv_request_note(flight, sv_server_after(node, series->first_server, step), SV_RECORD_DELETE,
                        (struct sv_round_id){ .context = series->id });
    sv_transport_unlock(node->member.transport);
    sv_task_finish(task);
}

/* All but freeing the handle. The caller holds a reference. */
static int delete_series(struct sv_series *series)
{
    const struct sv_member *member = &series->node->member;
    sv_transport_lock(member->transport);
    bool was_deleted = series->is_deleted, is_last = false;
    int status = was_deleted ? SV_OK : drain(series);
    sv_transport_unlock(member->transport);
    if (status == SV_OK && !was_deleted && member->party == 0)
        status = sv_control_delete(member->control, (uint32_t)series->id, &is_last);
    if (is_last)
        await_servers(series);
    return status == SV_OK ? SV_OK : sv_fail_within("cannot delete \"%s\"", series->name);
}

static void finish_tensor(struct sv_tensor *tensor)
{
    sv_tensor_unname(tensor);
    tensor->series.is_refused = tensor->series.is_deleted = true;
    free_tensor_if_unused(tensor);
}

int sv_tensor_delete(struct sv_tensor *tensor)
{
    struct sv_series *series = &tensor->series;
    struct sv_transport *transport = series->node->member.transport;
    if (series->owner != NULL)
        return sv_fail(SV_EINVAL, "\"%s\" is an optimizer's state, and is deleted with \"%s\"",
                       series->name, series->owner->name);
    sv_tensor_ref(tensor);
    int status = delete_series(series);
    sv_transport_lock(transport);
    series->refs--;
    if (status == SV_OK)
        finish_tensor(tensor);
    sv_transport_unlock(transport);
    return status;
}

int sv_set_delete(struct sv_set *set)
{
    struct sv_series *series = &set->series;
    struct sv_node *node = series->node;
    sv_set_ref(set);
    int status = delete_series(series);
    if (status == SV_OK) {
        sv_set_release(set);
        sv_transport_lock(node->member.transport);
        sv_set_unname(set);
        series->is_deleted = true;
        struct sv_tensor *tensor, *next;
        DL_FOREACH_SAFE(node->tensor_handles, tensor, next)
            if (tensor->series.set == series)
                finish_tensor(tensor);
        sv_transport_unlock(node->member.transport);
    }
    sv_set_unref(set);
    return status;
}
