/* The handles of tensors and sets: their names, references and lifetime.
 *
 * A handle is refused from the start of its delete, and loses its name once the scheduler has heard
 * of that. It is freed when it has been deleted and has no references. A handle whose claim the
 * scheduler has dropped, such as an attached worker's, is refused too, and loses its name when that
 * is next opened. */
#include <string.h>

#include "ps/store/client/internal.h"

/* The handles of a tensor's optimizer state live and die with the tensor's. */
static struct sv_sequence *whole_of(const struct sv_sequence *sequence)
{
    return sequence->owner != NULL ? sequence->owner : (struct sv_sequence *)sequence;
}

int sv_sequence_check_live(const struct sv_sequence *sequence)
{
    const struct sv_member *member = sequence->store->member;
    if (whole_of(sequence)->state != SV_HANDLE_OPEN || sequence->set->state != SV_HANDLE_OPEN)
        return sv_fail(SV_EINVAL, "it has been deleted");
    return sv_member_knows_deleted(member, sv_claim_of(sequence->id))
               ? sv_fail(SV_EINVAL, "%s", sv_deleted_text(member->self))
               : SV_OK;
}

int sv_sequence_check_live_unlocked(const struct sv_sequence *sequence)
{
    sv_runtime_lock(sv_sequence_runtime(sequence));
    int status = sv_sequence_check_live(sequence);
    sv_runtime_unlock_briefly(sv_sequence_runtime(sequence));
    return status;
}

void sv_handle_set_state(struct sv_sequence *sequence, enum sv_handle_state state)
{
    static const char *const names[] = { "open", "being deleted", "deleted" };
    sequence->state = state > sequence->state ? state : sequence->state;
    sv_debug(&sequence->store->member->settings.log, "\"%s\" is %s", sequence->name,
             names[sequence->state]);
}

static void unname(struct sv_handles *handles, struct sv_sequence *sequence)
{
    if (!sequence->is_named)
        return;
    sequence->is_named = false;
    sv_dict_remove(&handles->by_name, sequence->name, strlen(sequence->name));
    if (sequence->set != sequence)
        sv_sequence_named_set(sequence)->tensor_count--;
}

static bool add(struct sv_handles *handles, struct sv_sequence *sequence)
{
    if (sv_dict_add(&handles->by_name, sequence, sequence->name, strlen(sequence->name)) != SV_OK)
        return false;
    DL_APPEND(handles->all, sequence);
    sequence->is_named = true;
    if (sequence->set != sequence) {
        sv_sequence_named_set(sequence)->handle_count++;
        sv_sequence_named_set(sequence)->tensor_count++;
    }
    return true;
}

void *sv_handle_look_up(struct sv_store *store, struct sv_handles *handles, const char *name,
                        struct sv_sequence *added)
{
    SV_LOCK_GUARD(store->member->runtime);
    sv_member_catch_up(store->member);
    struct sv_sequence *known = sv_dict_find(&handles->by_name, name, strlen(name));
    /* Ids rise, so a higher one means that the name has been deleted and opened again. */
    if (known != NULL && (sv_member_knows_deleted(store->member, known->id) ||
                          (added != NULL && added->id > known->id))) {
        unname(handles, known);
        known = NULL;
    }
    return known == NULL && added != NULL && add(handles, added) ? added : known;
}

void sv_tensor_free(struct sv_tensor *tensor)
{
    if (tensor == NULL)
        return;
    for (int part = 0; part < SV_PART_COUNT; part++)
        sv_tensor_free(tensor->states[part]);
    struct sv_view *view, *next;
    LL_FOREACH_SAFE(tensor->views, view, next)
        sv_view_put(view);
    sv_sequence_free(&tensor->sequence);
}

void sv_handles_free(struct sv_store *store)
{
    sv_dict_free(&store->tensors.by_name, NULL);
    sv_dict_free(&store->sets.by_name, NULL);
    struct sv_sequence *sequence, *next;
    DL_FOREACH_SAFE(store->tensors.all, sequence, next)
        sv_tensor_free((struct sv_tensor *)sequence);
    DL_FOREACH_SAFE(store->sets.all, sequence, next)
        sv_sequence_free(sequence);
}

/* A save that another thread began during the delete may point to it. It then goes with the store.
 */
static bool is_unused(const struct sv_sequence *sequence)
{
    return sequence->state == SV_HANDLE_DELETED && sequence->refs == 0 &&
           sv_queues_paused(sequence->store->tasks) == SV_PAUSE_NONE;
}

static void free_set_if_unused(struct sv_set *set)
{
    struct sv_sequence *sequence = &set->sequence;
    if (!is_unused(sequence) || set->handle_count > 0)
        return;
    DL_DELETE(sequence->store->sets.all, sequence);
    sv_sequence_free(sequence);
}

/* Another thread may just have been given a handle by opening or listing, and not yet have taken a
 * reference. Whoever deletes the whole set has none to that tensor, so the set's must do. */
static void free_tensor_if_unused(struct sv_sequence *sequence)
{
    struct sv_set *set = sv_sequence_named_set(sequence);
    if (!is_unused(sequence) ||
        (set != NULL && set->sequence.state == SV_HANDLE_DELETED && set->sequence.refs > 0))
        return;
    DL_DELETE(sequence->store->tensors.all, sequence);
    sv_tensor_free((struct sv_tensor *)sequence);
    if (set != NULL) {
        set->handle_count--;
        free_set_if_unused(set);
    }
}

void sv_tensor_retire(struct sv_tensor *tensor)
{
    unname(&tensor->sequence.store->tensors, &tensor->sequence);
    sv_handle_set_state(&tensor->sequence, SV_HANDLE_DELETED);
    free_tensor_if_unused(&tensor->sequence);
}

void sv_set_retire(struct sv_set *set)
{
    struct sv_sequence *tensor, *next;
    unname(&set->sequence.store->sets, &set->sequence);
    sv_handle_set_state(&set->sequence, SV_HANDLE_DELETED);
    set->handle_count++; /* so that it outlasts the loop */
    DL_FOREACH_SAFE(set->sequence.store->tensors.all, tensor, next)
        if (tensor->set == &set->sequence)
            sv_tensor_retire((struct sv_tensor *)tensor);
    set->handle_count--;
    free_set_if_unused(set);
}

static void add_reference(struct sv_sequence *sequence)
{
    sv_runtime_lock(sv_sequence_runtime(sequence));
    sequence->refs++;
    sv_runtime_unlock_briefly(sv_sequence_runtime(sequence));
}

void sv_tensor_ref(struct sv_tensor *tensor)
{
    add_reference(whole_of(&tensor->sequence));
}

void sv_set_ref(struct sv_set *set)
{
    add_reference(&set->sequence);
}

void sv_tensor_unref(struct sv_tensor *tensor)
{
    struct sv_runtime *runtime = sv_sequence_runtime(&tensor->sequence);
    sv_runtime_lock(runtime);
    whole_of(&tensor->sequence)->refs--;
    free_tensor_if_unused(whole_of(&tensor->sequence));
    sv_runtime_unlock_briefly(runtime);
}

void sv_set_unref(struct sv_set *set)
{
    struct sv_runtime *runtime = sv_sequence_runtime(&set->sequence);
    sv_runtime_lock(runtime);
    if (--set->sequence.refs == 0 && set->sequence.state == SV_HANDLE_DELETED)
        sv_set_retire(set);
    sv_runtime_unlock_briefly(runtime);
}
