/* A communicator's life: forming it, and breaking and aborting it when it fails or a member goes.
 *
 * A kernel that waits for a dead member ends only with an abort. Until then any free in the process
 * waits for it, and holds up the runtime's next launch; and an abort itself frees. So each
 * communicator has a thread that forms it and later aborts it, and never takes the runtime's lock.
 */
#include <stdio.h>
#include <unistd.h>

#include "ps/local/internal.h"
#include "src/base/interrupt.h"
#include "src/base/thread.h"

/* How long calls in flight get once it is broken: a member may leave as soon as its own part of the
 * last call is done. An NCCL error waits as long for news of a member's death, which is its usual
 * cause: NCCL may notice the death first, but cannot name the member. */
#define GRACE_MS 500

/* How long a worker that leaves waits for an abort that a graph may be holding up. */
#define CAPTURED_ABORT_MS 2000

#define CHECK_MS 100 /* how often the thread asks NCCL for errors, and looks for departures */

/* A break that came before this worker opened the communicator. */
struct early_break {
    struct sv_comm_id id; /* its key */
    struct sv_error why;
};

bool sv_comm_is_possible(const struct sv_member *member, const int *ranks, int count)
{
    if (count < 2 || count > SV_MAX_HOST_WORKERS)
        return false;
    bool all_on = true, share_a_gpu = false;
    for (int i = 0; i < count; i++) {
        const struct sv_peer_info *info = sv_peer_info(sv_member_worker(member, ranks[i]));
        if (!info->has_nccl)
            return false;
        all_on &= info->local_reduce == SV_SWITCH_ON;
        for (int before = 0; before < i; before++) {
            const struct sv_peer_info *other =
                sv_peer_info(sv_member_worker(member, ranks[before]));
            if (strcmp(info->host_id, other->host_id) != 0)
                return false;
            share_a_gpu |= strcmp(info->gpu, other->gpu) == 0;
        }
    }
    return all_on || !share_a_gpu;
}

/* --- From any thread --- */

static void abort_within(struct sv_comm *comm, uint64_t grace_ms)
{
    uint64_t at_ns = sv_deadline_ns(grace_ms), before_ns = comm->abort_at_ns;
    while (at_ns < before_ns &&
           !atomic_compare_exchange_weak(&comm->abort_at_ns, &before_ns, at_ns))
        continue;
    sem_post(&comm->wakeup);
}

static void halt(struct sv_comm *comm, const struct sv_error *_Atomic *reason_p,
                 const struct sv_error *why)
{
    const struct sv_error *kept = NULL, *none = NULL;
    sv_error_keep(&kept, why);
    if (!atomic_compare_exchange_strong(reason_p, &none, kept))
        sv_error_free(kept);
    abort_within(comm, 0);
    sv_runtime_poke(comm->member->runtime);
}

void sv_comm_abort(struct sv_comm *comm, const struct sv_error *why)
{
    halt(comm, &comm->why_aborted, why);
}

void sv_comm_fail(struct sv_comm *comm)
{
    sv_peer_id self = comm->member->self;
    struct sv_error *error = sv_error_prefix(sv_error_caught(), SV_PEER_FORMAT, SV_PEER_ARGS(self));
    halt(comm, &comm->why_failed, sv_error_blame(error, self));
}

bool sv_comm_is_intact(struct sv_comm *comm)
{
    return comm->phase == SV_COMM_FORMED;
}

/* --- Its thread --- */

/* Whether a member or the scheduler has gone, and no pass has read that yet. */
static bool has_unread_departure(const struct sv_comm *comm)
{
    bool found = sv_member_has_unread_departure(comm->member, sv_peer(SV_ROLE_SCHEDULER, 0));
    for (int index = 0; index < comm->size && !found; index++)
        found = sv_member_has_unread_departure(comm->member, sv_peer_name(comm->peers[index]));
    return found;
}

/* An abort that lasts so long waits for another communicator's kernel. It also holds up the passes
 * that would hear why that kernel waits in vain. */
static bool has_stuck_abort(const struct sv_comm *comm, uint64_t now_ns)
{
    uint64_t patience_ns = comm->member->settings.heartbeat_ms * SV_NS_PER_MS;
    return comm->local->aborts > 0 && now_ns >= comm->local->aborting_since_ns + patience_ns &&
           (comm->has_failed == NULL || comm->has_failed(comm->owner));
}

/* Passes that leave a departure unread are held up, most likely by a kernel that waits in vain. */
static int must_abort(void *argument)
{
    struct sv_comm *comm = argument;
    uint64_t now_ns = sv_now_ns();
    if (!has_unread_departure(comm))
        comm->unread_since_ns = 0;
    else if (comm->unread_since_ns == 0)
        comm->unread_since_ns = now_ns;
    else if (now_ns - comm->unread_since_ns >= GRACE_MS * SV_NS_PER_MS)
        return true;
    return now_ns >= comm->abort_at_ns || has_stuck_abort(comm, now_ns);
}

/* The first member makes NCCL's id, and the others get it through the scheduler. */
static int form(struct sv_comm *comm)
{
    const struct sv_member *member = comm->member;
    const struct sv_nccl_ops *ops = member->gpu->ops->nccl;
    uint8_t id[SV_NCCL_ID_BYTES];
    char key[96];
    snprintf(key, sizeof(key), "shardvan/nccl/%u/%" PRIu64 "/%" PRIu64 "/%" PRIx64,
             sv_peer_name(comm->peers[0]), comm->id.group, comm->id.number, comm->id.ranks);
    if (must_abort(comm))
        return sv_fail(SV_ECANCELED, "it was given up");
    SV_TRY(sv_nccl_open(member->gpu, &comm->nccl));
    SV_TRY(comm->index == 0 ? ops->make_id(comm->nccl, id)
                            : sv_control_get(member->control, key, id, sizeof(id), NULL));
    if (comm->index == 0)
        SV_TRY(sv_control_put(member->control, key, id, sizeof(id)));
    return ops->join(comm->nccl, id, comm->index, comm->size, member->settings.timeout_ms);
}

static void enter(struct sv_comm *comm, enum sv_comm_phase phase)
{
    static const char *const names[] = { "forming", "formed", "aborting", "ended" };
    sv_debug(&comm->member->settings.log, "communicator %" PRIu64 " of group %" PRIu64 " is %s",
             comm->id.number, comm->id.group, names[phase]);
    sv_assert(phase > comm->phase);
    comm->phase = phase;
    sv_runtime_poke(comm->member->runtime);
}

/* It returns only with the reason to abort. */
static int form_and_watch(struct sv_comm *comm)
{
    sv_set_interrupt(must_abort, comm);
    comm->has_formed = form(comm) == SV_OK;
    sv_set_interrupt(NULL, NULL);
    if (!comm->has_formed)
        return sv_fail_within("%d GPU workers of host \"%s\" cannot start NCCL together "
                              "(SHARDVAN_LOCAL_REDUCE=off does without it)",
                              comm->size, comm->member->settings.host_id);
    enter(comm, SV_COMM_FORMED);
    while (!must_abort(comm)) {
        SV_TRY(comm->member->gpu->ops->nccl->check(comm->nccl));
        uint64_t until_ns = sv_min(comm->abort_at_ns, sv_deadline_ns(CHECK_MS));
        struct timespec until = sv_timespec(sv_clock_to_monotonic_ns(until_ns));
        sem_clockwait(&comm->wakeup, CLOCK_MONOTONIC, &until);
    }
    return sv_fail(SV_EDEVICE, "its NCCL calls were given up, since a member has gone or failed");
}

static void *run(void *argument)
{
    struct sv_comm *comm = argument;
    (void)form_and_watch(comm);
    sv_comm_fail(comm);
    if (comm->giving_up != NULL)
        comm->giving_up(comm->owner);
    bool counts = !comm->is_captured; /* as stuck, if it lasts */
    if (comm->local->aborts == 0)
        comm->local->aborting_since_ns = sv_now_ns();
    comm->local->aborts += counts;
    const struct sv_nccl_ops *ops = comm->member->gpu->ops->nccl;
    enter(comm, SV_COMM_ABORTING);
    if (comm->nccl != NULL)
        ops->abort(comm->nccl);
    if (atomic_exchange(&comm->is_left, true))
        return NULL;
    comm->local->aborts -= counts;
    enter(comm, SV_COMM_ENDED);
    return NULL;
}

/* --- With the runtime's lock --- */

static void send_break(const struct sv_comm *comm, int index)
{
    sv_record_send(sv_peer_link(comm->peers[index]), SV_RECORD_BREAK, &comm->id, sizeof(comm->id),
                   comm->why_broken);
}

/* Each member tells all the others. So one that now leaves is not blamed in place of the cause. */
void sv_comm_break(struct sv_comm *comm, const struct sv_error *why)
{
    if (comm->why_broken != NULL || comm->is_closed)
        return;
    sv_debug(&comm->member->settings.log,
             "communicator %" PRIu64 " of group %" PRIu64 " is broken: %s", comm->id.number,
             comm->id.group, why->text);
    sv_error_keep(&comm->why_broken, why);
    abort_within(comm, GRACE_MS);
    for (int index = 0; index < comm->size; index++)
        if (index != comm->index)
            send_break(comm, index);
    sv_runtime_poke(comm->member->runtime);
}

/* A link tells of a member's death even without a scheduler, and carries the news of a break. */
static int reach_members(const struct sv_comm *comm)
{
    for (int index = 0; index < comm->size; index++)
        (void)sv_peer_reach(comm->peers[index]);
    for (int index = 0; index < comm->size; index++) {
        struct sv_peer *peer = comm->peers[index];
        if (sv_peer_info(peer)->incarnation > sv_epoch_current(comm->member))
            return sv_fail_with(sv_error_restarted(&(struct sv_error){ 0 }, sv_peer_name(peer)));
        int status = sv_peer_reach(peer);
        if (status != SV_OK && status != SV_EAGAIN)
            return status;
    }
    return SV_OK;
}

static void comm_free(struct sv_comm *comm)
{
    sem_destroy(&comm->wakeup);
    sv_error_free(comm->why_broken);
    sv_error_free(comm->why_aborted);
    sv_error_free(comm->why_failed);
    free(comm);
}

int sv_comm_open(struct sv_local *local, const struct sv_comm_spec *spec, struct sv_comm **comm_p)
{
    const struct sv_member *member = local->member;
    struct sv_comm *comm;
    SV_TRY(sv_calloc(&comm, 1));
    uint64_t ranks = sv_hash_bytes(0, spec->ranks, (size_t)spec->count * sizeof(*spec->ranks));
    *comm = (struct sv_comm){ .id = { spec->group, spec->number, ranks },
                              .local = local,
                              .member = member,
                              .size = spec->count,
                              .changed = spec->changed,
                              .giving_up = spec->giving_up,
                              .has_failed = spec->has_failed,
                              .owner = spec->owner,
                              .break_at_ns = SV_NEVER,
                              .abort_at_ns = SV_NEVER };
    for (int index = 0; index < spec->count; index++) {
        comm->peers[index] = sv_member_worker(member, spec->ranks[index]);
        if (spec->ranks[index] == member->rank)
            comm->index = index;
    }
    sv_assert(spec->ranks[comm->index] == member->rank);
    sem_init(&comm->wakeup, 0, 0);
    struct early_break *early = sv_dict_remove(&local->early_breaks, &comm->id, sizeof(comm->id));
    int reached = reach_members(comm);
    if (early != NULL || reached != SV_OK) {
        sv_comm_break(comm, early != NULL ? &early->why : sv_error_caught());
        abort_within(comm, 0);
    }
    free(early);
    if (sv_thread_start(&comm->thread, "sv-nccl", run, comm) != SV_OK) {
        sv_comm_break(comm, sv_error_caught());
        comm_free(comm);
        return sv_error_status();
    }
    LL_PREPEND(local->comms, comm);
    *comm_p = comm;
    return SV_OK;
}

void sv_comm_close(struct sv_comm *comm)
{
    if (comm == NULL)
        return;
    if (comm->local == NULL) {
        if (sv_comm_has_ended(comm)) /* or else its thread still has it */
            comm_free(comm);
        return;
    }
    sv_peer_id self = comm->member->self;
    if (comm->phase == SV_COMM_FORMING)
        sv_comm_break(comm,
                      sv_error_blaming(self, SV_ECLOSED, SV_PEER_FORMAT " has closed the group",
                                       SV_PEER_ARGS(self)));
    comm->is_closed = true;
    abort_within(comm, GRACE_MS);
    sv_runtime_poke(comm->member->runtime);
}

const struct sv_error *sv_comm_error(const struct sv_comm *comm)
{
    return comm->why_broken;
}

void sv_comm_note_capture(struct sv_comm *comm)
{
    comm->is_captured = true;
}

bool sv_comm_has_ended(const struct sv_comm *comm)
{
    return comm->phase == SV_COMM_ENDED;
}

bool sv_comm_is_forming(const struct sv_comm *comm)
{
    return comm->phase_seen == SV_COMM_FORMING;
}

bool sv_comm_works(const struct sv_comm *comm)
{
    return comm->phase == SV_COMM_FORMED && comm->abort_at_ns == SV_NEVER;
}

static bool works_or_is_broken(void *argument)
{
    const struct sv_comm *comm = argument;
    return sv_comm_works(comm) || comm->why_broken != NULL;
}

int sv_comm_await(struct sv_comm *comm)
{
    if (sv_comm_works(comm))
        return SV_OK;
    SV_LOCK_GUARD(comm->member->runtime);
    if (!sv_runtime_wait(comm->member->runtime, works_or_is_broken, comm, SV_UNTIL_INTERRUPTED))
        return sv_fail(SV_ETIMEDOUT, "interrupted while the host's workers were starting NCCL");
    return sv_fail_with(comm->why_broken);
}

static bool has_formed_or_failed(void *argument)
{
    const struct sv_comm *comm = argument;
    return !sv_comm_is_forming(comm) && (comm->has_formed || comm->why_broken != NULL);
}

int sv_comm_await_forming(struct sv_comm *comm)
{
    /* Each step of forming has a deadline of its own. */
    sv_runtime_wait(comm->member->runtime, has_formed_or_failed, comm, SV_NEVER);
    return comm->has_formed ? SV_OK : sv_fail_with(comm->why_broken);
}

/* --- All of a worker's --- */

static int index_of(const struct sv_comm *comm, sv_peer_id peer)
{
    for (int index = 0; index < comm->size; index++)
        if (sv_peer_name(comm->peers[index]) == peer)
            return index;
    return -1;
}

/* Any worker's recovery ends the epoch, and so every communicator. A break that was sent while a
 * link was down has not arrived. */
void sv_comms_hear(struct sv_local *local, const struct sv_event *event)
{
    bool is_loss = event->kind == SV_ON_LOSS || event->kind == SV_ON_LEFT;
    for (struct sv_comm *comm = local->comms; comm != NULL; comm = comm->next) {
        int index = index_of(comm, event->peer);
        if (event->kind == SV_ON_RECOVERY || (is_loss && index >= 0))
            sv_comm_break(comm, event->why);
        else if (event->kind == SV_ON_RELINKING && index >= 0 && comm->why_broken != NULL)
            send_break(comm, index);
    }
}

int sv_comms_take_break(struct sv_local *local, const struct sv_record *record)
{
    const struct sv_comm_id *id = record->data;
    if (record->bytes < sizeof(*id))
        return sv_record_refuse(record->type, record->bytes);
    const struct sv_error *why = sv_record_error(record, sizeof(*id));
    for (struct sv_comm *comm = local->comms; comm != NULL; comm = comm->next)
        if (memcmp(&comm->id, id, sizeof(*id)) == 0) {
            sv_comm_break(comm, why);
            return SV_OK;
        }
    struct early_break *early =
        sv_dict_obtain(&local->early_breaks, id, sizeof(*id), sizeof(*early));
    if (early == NULL)
        return SV_ENOMEM;
    if (early->why.status == SV_OK)
        sv_error_copy(&early->why, why);
    return SV_OK;
}

/* Break it for what other threads have found. Returns whether its owner has news. */
static bool catch_up(struct sv_comm *comm)
{
    if (comm->why_aborted != NULL)
        sv_comm_break(comm, comm->why_aborted);
    if (comm->why_failed != NULL && comm->why_broken == NULL && !comm->is_closed) {
        comm->break_at_ns = sv_min(comm->break_at_ns, sv_deadline_ns(GRACE_MS));
        sv_runtime_wake_at(comm->member->runtime, comm->break_at_ns);
        if (sv_now_ns() >= comm->break_at_ns)
            sv_comm_break(comm, comm->why_failed);
    }
    enum sv_comm_phase phase = comm->phase;
    bool is_broken = comm->why_broken != NULL;
    bool has_news = phase != comm->phase_seen || is_broken != comm->is_seen_broken;
    comm->phase_seen = phase;
    comm->is_seen_broken = is_broken;
    return has_news;
}

/* Its thread has ended, or is about to. One that is still open stays for its owner to close. */
static void release(struct sv_comm *comm)
{
    LL_DELETE(comm->local->comms, comm);
    pthread_join(comm->thread, NULL);
    comm->member->gpu->ops->nccl->close(comm->nccl);
    comm->local = NULL;
    if (comm->is_closed)
        comm_free(comm);
}

bool sv_comms_poll(struct sv_local *local)
{
    bool worked = false;
    struct sv_comm *comm, *next;
    LL_FOREACH_SAFE(local->comms, comm, next) {
        bool has_news = catch_up(comm);
        if (has_news && !comm->is_closed && comm->changed != NULL)
            comm->changed(comm->owner);
        if (comm->is_closed && comm->phase_seen == SV_COMM_ENDED)
            release(comm);
        worked |= has_news;
    }
    return worked;
}

bool sv_comms_are_forming(const struct sv_local *local)
{
    const struct sv_comm *comm;
    LL_SEARCH_SCALAR(local->comms, comm, phase_seen, SV_COMM_FORMING);
    return comm != NULL;
}

static bool none_is_forming(void *local)
{
    return !sv_comms_are_forming(local);
}

void sv_comms_stop_forming(struct sv_local *local)
{
    for (struct sv_comm *comm = local->comms; comm != NULL; comm = comm->next)
        if (comm->phase == SV_COMM_FORMING)
            abort_within(comm, 0);
    sv_runtime_wait(local->member->runtime, none_is_forming, local, SV_NEVER);
}

/* A program may close its node before it destroys its graphs, or never do that. */
static bool leave_to_its_thread(struct sv_comm *comm)
{
    uint64_t until_ns = sv_deadline_ns(CAPTURED_ABORT_MS);
    while (comm->is_captured && !comm->is_left &&
           (comm->phase < SV_COMM_ABORTING || sv_now_ns() < until_ns))
        usleep(1000);
    if (!comm->is_captured || atomic_exchange(&comm->is_left, true))
        return false;
    LL_DELETE(comm->local->comms, comm);
    pthread_detach(comm->thread);
    comm->local = NULL;
    return true;
}

void sv_comms_end(struct sv_local *local)
{
    /* Abort all at once, since each abort waits for the kernels of the others. */
    for (struct sv_comm *comm = local->comms; comm != NULL; comm = comm->next)
        abort_within(comm, 0);
    while (local->comms != NULL)
        if (!leave_to_its_thread(local->comms))
            release(local->comms);
    sv_dict_free(&local->early_breaks, free);
}
