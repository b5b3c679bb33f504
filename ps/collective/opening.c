/* Opening a pipeline: the members meet twice, first to show each other their memory and then to say
 * what they could map. From those answers all work out alike how each host shares. */
#include <inttypes.h>
#include <sodium.h>
#include <stdlib.h>
#include <unistd.h>
#include <utlist.h>

#include "ps/collective/pipeline.h"

#define MIN_RING_BYTES SV_MIB

/* Thread blocks of a call: enough for PCIe, for NVLink, and for the GPU's own memory. Those that
 * wait in a kernel keep their multiprocessors, so the members in one process divide the last. */
#define BLOCKS_BETWEEN_HOSTS 16
#define BLOCKS_WITHIN_HOST 32
#define MOST_BLOCKS 112

struct offer {
    uint64_t process; /* the same for the members in one */
    uint8_t gpu[SV_GPU_UUID_BYTES];
    struct sv_board_name board; /* from the first member of a host */
    char *room;                 /* NULL unless it wants to share through rooms */
    uint8_t handle[SV_GPU_IPC_BYTES];
};

struct verdict {
    uint8_t has_board, has_rooms;
};

struct opening {
    struct sv_group *group;
    struct sv_pipeline *pipeline;
    struct sv_host_team team;
    int place;
    bool wants_rooms, may_use_nccl;
    struct offer *offers; /* by index, as is the next */
    struct verdict *verdicts;
};

static uint64_t process_token(void)
{
    static _Atomic uint64_t token; /* a pid may be that of another container's process too */
    uint64_t fresh, none = 0;
    randombytes_buf(&fresh, sizeof(fresh));
    atomic_compare_exchange_strong(&token, &none, fresh);
    return token + (uint64_t)getpid();
}

static int run_round(struct sv_group *group, const struct sv_collective *collective,
                     const struct sv_round_frame *frame)
{
    struct sv_task *task = sv_group_task_new(group, collective->kind);
    if (task == NULL)
        return sv_fail_memory();
    int status = sv_task_run_and_unlock(task, sv_group_define(task, group, collective, frame),
                                        SV_WAIT_DEFAULT);
    sv_runtime_lock(group->groups->member->runtime);
    return status;
}

/* A link that breaks can fail a round for some members only. The others go on to the next one. */
static int pass_on_loss(struct sv_group *group, uint64_t number, uint64_t next_round, int status)
{
    if (status == SV_EPEERLOST)
        sv_exchange_abandon(group, number, next_round, sv_error_caught());
    return status;
}

int sv_group_meet_on_gpus(struct sv_group *group, const struct sv_call *call)
{
    const struct sv_collective empty = SV_COLLECTIVE_INIT;
    char text[SV_LAYOUT_TEXT_BYTES];
    int status =
        run_round(group, &empty,
                  &(struct sv_round_frame){ group->sequence, 0, call->signature,
                                            sv_call_format(call, text), .scope = &group->scope });
    bool has_epoch_ended = sv_epoch_of(call->number) != sv_epoch_current(group->groups->member);
    if (has_epoch_ended || (status != SV_OK && status != SV_EPEERLOST))
        return status;
    group->has_met = true;
    group->calls += status != SV_OK;
    return pass_on_loss(group, call->number, 0, status);
}

/* status is that of filling in this member's entry. */
static int gather(struct opening *opening, uint64_t round, int status, void *entries, size_t bytes)
{
    struct sv_group *group = opening->group;
    struct sv_round_frame frame = { NULL, round, 0,
                                    "a new start on GPUs, since an earlier call has failed for it",
                                    .scope = &group->scope };
    struct sv_collective all = SV_COLLECTIVE_INIT;
    all.kind = SV_ALL_GATHER;
    all.dtype = SV_UINT8;
    all.count = bytes;
    all.in = sv_advanced(entries, (uint64_t)group->index * bytes);
    all.out = entries;
    if (status == SV_OK)
        status = sv_group_call_sequence(group, group->ranks, group->size, &frame.sequence);
    if (status != SV_OK) {
        sv_exchange_abandon(group, opening->pipeline->base + 1, round, sv_error_caught());
        return status;
    }
    sv_sequence_skip_to(frame.sequence, opening->pipeline->base);
    return pass_on_loss(group, opening->pipeline->base + 1, round + 1,
                        run_round(group, &all, &frame));
}

/* A host's sum would change the bits that local_reduce=off promises, unless it is the whole sum. */
static bool may_share(const struct sv_group *group, const struct sv_host_team *team)
{
    bool is_off = false;
    for (int place = 0; place < team->count; place++) {
        const struct sv_peer *peer = sv_member_worker(group->groups->member, team->ranks[place]);
        is_off |= sv_peer_info(peer)->local_reduce == SV_SWITCH_OFF;
    }
    return team->count > 1 && (!is_off || team->count == group->size);
}

/* With one hardware queue, only a call that is a single kernel lets other streams run beside it. */
static void consider_host(struct opening *opening)
{
    const struct sv_member *member = opening->pipeline->member;
    struct sv_host_team *team = &opening->team;
    sv_group_neighbours(opening->group, team);
    opening->may_use_nccl = sv_comm_is_possible(member, team->ranks, team->count);
    opening->wants_rooms =
        may_share(opening->group, team) &&
        (!opening->may_use_nccl ||
         (member->gpu->has_one_queue && member->settings.local_reduce != SV_SWITCH_ON));
    for (int place = 0; place < team->count; place++) {
        struct sv_peer *peer = sv_member_worker(member, team->ranks[place]);
        enum sv_van_kind van;
        if (team->ranks[place] == member->rank) {
            opening->place = place;
            continue;
        }
        opening->wants_rooms &= sv_peer_van(peer, &van) == SV_OK && van == SV_VAN_SHM;
        (void)sv_peer_reach(peer); /* a link tells of its death even without a scheduler */
    }
}

/* --- The steps that make CUDA calls, and so run without the lock --- */

static int unlocked(struct opening *opening, int (*step)(struct opening *opening))
{
    struct sv_runtime *runtime = opening->pipeline->member->runtime;
    sv_runtime_unlock(runtime);
    int status = step(opening);
    sv_runtime_lock(runtime);
    return status;
}

static int make_offer(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    struct sv_gpu *gpu = pipeline->member->gpu;
    SV_TRY(sv_calloc(&opening->offers, (size_t)opening->group->size));
    SV_TRY(sv_calloc(&opening->verdicts, (size_t)opening->group->size));
    struct offer *offer = &opening->offers[opening->group->index];
    offer->process = process_token();
    memcpy(offer->gpu, gpu->uuid, sizeof(offer->gpu));
    if (!opening->wants_rooms && !opening->may_use_nccl)
        return SV_OK;
    if (opening->place == 0)
        SV_TRY(sv_board_create(opening->team.count, &pipeline->board, &offer->board));
    SV_TRY(gpu->ops->alloc(gpu, SV_ROOM_BYTES, &pipeline->room));
    if (opening->wants_rooms && gpu->ops->ipc_export(gpu, pipeline->room, offer->handle) == SV_OK)
        offer->room = pipeline->room;
    return SV_OK;
}

static bool are_on_one_gpu(const struct offer *a, const struct offer *b)
{
    return memcmp(a->gpu, b->gpu, sizeof(a->gpu)) == 0;
}

static bool map_room(struct opening *opening, int place)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    struct sv_gpu *gpu = pipeline->member->gpu;
    const struct offer *own = &opening->offers[opening->group->index];
    const struct offer *offer = &opening->offers[opening->team.indexes[place]];
    if (offer->process == own->process) {
        pipeline->rooms[place] = offer->room;
        return are_on_one_gpu(own, offer);
    }
    void *base;
    if (gpu->ops->ipc_open(gpu, offer->handle, &base) != SV_OK) {
        sv_log(&pipeline->member->settings.log, SV_LOG_WARN,
               "cannot map the GPU memory of a neighbour in %s, so its collectives are slower: %s",
               opening->group->name, sv_last_error());
        return false;
    }
    pipeline->rooms[place] = base;
    pipeline->mapped_rooms |= UINT64_C(1) << place;
    return true;
}

static int take_offers(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    const struct sv_host_team *team = &opening->team;
    const struct offer *own = &opening->offers[opening->group->index];
    pipeline->shares_process = false;
    for (const struct offer *offer = opening->offers;
         offer < opening->offers + opening->group->size; offer++)
        pipeline->shares_process |= offer != own && offer->process == own->process;
    if (opening->place > 0 && pipeline->room != NULL)
        pipeline->board = sv_board_attach(&opening->offers[team->indexes[0]].board);
    bool has_rooms = pipeline->board != NULL;
    for (int place = 0; place < team->count; place++)
        has_rooms &= opening->offers[team->indexes[place]].room != NULL;
    for (int place = 0; place < team->count && has_rooms; place++)
        has_rooms = map_room(opening, place);
    opening->verdicts[opening->group->index] =
        (struct verdict){ pipeline->board != NULL, has_rooms };
    return SV_OK;
}

static void choose_waiting(const struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    const struct offer *own = &opening->offers[opening->group->index];
    uint32_t in_process = 0, elsewhere = 0;
    for (int i = 0; i < opening->group->size; i++)
        if (are_on_one_gpu(own, &opening->offers[i]))
            *(opening->offers[i].process == own->process ? &in_process : &elsewhere) += 1;
    bool takes_turns = elsewhere > 0 && !pipeline->member->gpu->has_one_queue;
    pipeline->waiting = takes_turns ? SV_WAIT_ON_STREAM : SV_WAIT_IN_KERNEL;
    pipeline->max_blocks = sv_min(pipeline->hosts.count > 1 ? BLOCKS_BETWEEN_HOSTS
                                  : takes_turns             ? MOST_BLOCKS
                                                            : BLOCKS_WITHIN_HOST,
                                  sv_max(MOST_BLOCKS / sv_max(in_process, 1), 1));
}

static int equip(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    struct sv_gpu *gpu = pipeline->member->gpu;
    int seats = pipeline->hosts.team.count;
    choose_waiting(opening);
    SV_TRY(gpu->ops->pin(gpu, pipeline->board, sv_board_bytes(seats)));
    pipeline->has_pinned_board = true;
    uint64_t packed_bytes = sv_segments_packed_bytes(&pipeline->hosts);
    SV_TRY(gpu->ops->alloc(gpu, SV_PROGRAM_STATE_BYTES + packed_bytes, &pipeline->program_state));
    pipeline->packed = (char *)pipeline->program_state + SV_PROGRAM_STATE_BYTES;
    pipeline->stream = opening->group->stream;
    SV_TRY(gpu->ops->zero(gpu, pipeline->stream, pipeline->program_state, SV_PROGRAM_STATE_BYTES));
    SV_TRY(gpu->ops->event_open(gpu, &pipeline->fork));
    SV_TRY(gpu->ops->event_open(gpu, &pipeline->last));
    return gpu->ops->event_record(gpu, pipeline->last, pipeline->stream);
}

static int await_comm(struct opening *opening)
{
    return sv_comm_await(opening->pipeline->comm);
}

/* --- The whole --- */

static enum sv_sharing choose_sharing(const struct sv_host_team *team, void *context)
{
    const struct opening *opening = context;
    bool has_board = true, has_rooms = true;
    for (int place = 0; place < team->count; place++) {
        has_board &= opening->verdicts[team->indexes[place]].has_board != 0;
        has_rooms &= opening->verdicts[team->indexes[place]].has_rooms != 0;
    }
    if (has_rooms)
        return SV_SHARING_ROOMS;
    return has_board && sv_comm_is_possible(opening->pipeline->member, team->ranks, team->count)
               ? SV_SHARING_NCCL
               : SV_SHARING_NONE;
}

static int take_seat(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    SV_TRY(sv_group_hosts_open(opening->group, choose_sharing, opening, &pipeline->hosts));
    if (pipeline->hosts.sharing == SV_SHARING_NONE) {
        sv_board_detach(pipeline->board);
        SV_TRY(sv_board_create(1, &pipeline->board, &(struct sv_board_name){ 0 }));
    }
    pipeline->seat = &pipeline->board->seats[pipeline->hosts.place];
    sv_pipeline_enter(pipeline, SV_PIPELINE_WORKING);
    return SV_OK;
}

static bool has_alarm(void *pipeline)
{
    return sv_board_read(&((const struct sv_pipeline *)pipeline)->board->alarm) != 0;
}

static int start_nccl(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    const struct sv_host_team *team = &pipeline->hosts.team;
    struct sv_comm_spec spec = { team->ranks,
                                 team->count,
                                 sv_sequence_id(opening->group->sequence),
                                 pipeline->base + 1,
                                 .giving_up = sv_pipeline_give_up,
                                 .has_failed = has_alarm,
                                 .owner = pipeline };
    SV_TRY(sv_comm_open(sv_store_local(pipeline->groups->store), &spec, &pipeline->comm));
    return unlocked(opening, await_comm);
}

/* A graph can hold up the abort of its own communicator for as long as it exists. */
static bool have_aborts_ended(void *argument)
{
    const struct sv_groups *groups = argument;
    const struct sv_pipeline *each;
    DL_FOREACH(groups->pipelines, each)
        if (each->state >= SV_PIPELINE_ALARMED && each->comm != NULL && !each->is_captured &&
            !sv_comm_has_ended(each->comm))
            return false;
    return true;
}

/* An abort frees memory. If it did so between two launches of a post, that post would return only
 * when the other members had posted theirs. */
static void await_aborts(const struct sv_pipeline *pipeline)
{
    const struct sv_member *member = pipeline->member;
    (void)sv_runtime_wait(member->runtime, have_aborts_ended, pipeline->groups,
                          sv_deadline_ns(member->settings.heartbeat_ms));
}

/* Once the members have met, the others expect the first call. */
static int finish(struct opening *opening)
{
    struct sv_pipeline *pipeline = opening->pipeline;
    int status = take_seat(opening);
    if (status == SV_OK)
        status = unlocked(opening, equip);
    if (status == SV_OK && pipeline->hosts.sharing == SV_SHARING_NCCL)
        status = start_nccl(opening);
    if (status == SV_OK)
        await_aborts(pipeline);
    if (status != SV_OK) {
        sv_pipeline_raise(pipeline, 1, sv_error_caught());
        sv_exchange_abandon(opening->group, pipeline->base + 1, SV_OPENING_ROUNDS,
                            sv_error_caught());
    }
    return status;
}

int sv_pipeline_open(struct sv_pipeline *pipeline)
{
    struct opening opening = { .group = pipeline->group, .pipeline = pipeline };
    pipeline->shares_process = sv_process_has_several_gpu_workers();
    consider_host(&opening);
    int status = unlocked(&opening, make_offer);
    status = gather(&opening, 0, status, opening.offers, sizeof(*opening.offers));
    if (status == SV_OK)
        status = gather(&opening, 1, unlocked(&opening, take_offers), opening.verdicts,
                        sizeof(*opening.verdicts));
    if (status == SV_OK)
        status = finish(&opening);
    free(opening.offers);
    free(opening.verdicts);
    return status;
}

/* --- The ring, and freeing --- */

int sv_pipeline_grow_ring(struct sv_pipeline *pipeline, uint64_t bytes)
{
    const struct sv_member *member = pipeline->member;
    struct sv_ring *ring;
    SV_TRY(sv_calloc(&ring, 1));
    for (ring->bytes = MIN_RING_BYTES; ring->bytes < bytes;)
        ring->bytes *= 2;
    ring->data = aligned_alloc((size_t)getpagesize(), ring->bytes);
    sv_runtime_unlock(member->runtime);
    int status = ring->data != NULL ? member->gpu->ops->pin(member->gpu, ring->data, ring->bytes)
                                    : sv_fail_memory();
    sv_runtime_lock(member->runtime);
    if (status != SV_OK) {
        free(ring->data);
        free(ring);
        return sv_fail_within("cannot pin %" PRIu64 " bytes", bytes);
    }
    ring->next = pipeline->ring;
    pipeline->ring = ring;
    SV_TRY(sv_region_open(member->transport, ring->data, ring->bytes, false, false, &ring->region));
    sv_region_keep_own(ring->region);
    return SV_OK;
}

void sv_pipeline_detach(struct sv_pipeline *pipeline)
{
    DL_DELETE(pipeline->groups->pipelines, pipeline);
    sv_watchdog_stop(pipeline);
    for (struct sv_ring *ring = pipeline->ring; ring != NULL; ring = ring->next)
        sv_region_close(pipeline->member->transport, ring->region);
    for (struct sv_call *call; (call = pipeline->captured) != NULL; sv_call_free(call))
        pipeline->captured = call->next;
    sv_comm_close(pipeline->comm);
    sv_group_hosts_close(&pipeline->hosts);
    sv_inquiry_end(&pipeline->inquiry, NULL);
}

/* The first free waits until the stream has passed all that uses the rest. */
void sv_pipeline_free(struct sv_pipeline *pipeline)
{
    struct sv_gpu *gpu = pipeline->member->gpu;
    if (pipeline->program_state != NULL)
        gpu->ops->free(gpu, pipeline->program_state);
    for (int place = 0; place < SV_MAX_HOST_WORKERS; place++)
        if (pipeline->mapped_rooms >> place & 1)
            gpu->ops->ipc_close(gpu, pipeline->rooms[place]);
    if (pipeline->room != NULL)
        gpu->ops->free(gpu, pipeline->room);
    for (struct sv_ring *ring; (ring = pipeline->ring) != NULL; free(ring)) {
        pipeline->ring = ring->next;
        gpu->ops->unpin(gpu, ring->data);
        free(ring->data);
    }
    if (pipeline->has_pinned_board)
        gpu->ops->unpin(gpu, pipeline->board);
    sv_board_detach(pipeline->board);
    gpu->ops->event_close(gpu, pipeline->fork);
    gpu->ops->event_close(gpu, pipeline->last);
    sv_error_free(pipeline->why);
    free(pipeline);
}
