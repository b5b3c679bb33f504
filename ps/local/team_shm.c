/* A team's calls on host memory. Each member offers every other its part of the call, reads theirs
 * once all are there, and says that it has. The call ends when all have said so. Members only ever
 * read each other's memory: an input where it lies if they can map it, else a copy; and results in
 * scratch memory.
 *
 * Invariants:
 * - Calls are offered, read and ended in the order announced, so records need no numbers.
 * - A broken team's calls end once every other member has said that it reads no more, or is lost,
 *   or GRACE_MS have passed. A member that was stopped may therefore read on later, which is
 *   harmless. An unfinished scatter fails and its block is never posted, so that member's sum is
 *   never used. An unfinished gather's memory is never reused, so what it reads is right. */
#include "ps/local/internal.h"
#include "src/base/buffer.h"

/* The calls on offer at one time: enough to keep every member busy, and a bound on the copies. */
#define WINDOW_BYTES (2 * SV_MAX_BLOCK_BYTES)

#define GRACE_MS 1000

/* A gather of a block this large bypasses the cache, where it would only push other things out. */
#define STREAMED_BYTES SV_MIB

/* Another member of the team. */
struct teammate {
    struct sv_link *link;   /* that its parts came on, and that maps them */
    struct sv_buffer parts; /* its sv_part_records that are yet to be read */
    uint64_t calls_taken;   /* of which it has read the parts */
};

struct shm_team {
    struct sv_team base;
    struct sv_local_share *calls;              /* in flight, oldest first */
    struct sv_local_share *unread, *unoffered; /* the first such in that list, or NULL */
    uint64_t calls_ended, offered_bytes;
    uint64_t halted;    /* the members that read no more */
    uint64_t end_by_ns; /* for a broken team's calls; 0 until this worker has sent HALTED */
    struct teammate mates[SV_MAX_HOST_WORKERS]; /* by index on the host */
};

static struct shm_team *team_of(struct sv_team *base)
{
    return SV_CONTAINER_OF(base, struct shm_team, base);
}

static uint64_t others_of(const struct shm_team *team)
{
    return team->base.id.members & ~(UINT64_C(1) << team->base.local->index);
}

/* A loop over the other members, by their indices on the host. */
#define EACH_MATE(team, i)                                                                         \
    for (int i = 0; (i) < (team)->base.local->size; (i)++)                                         \
        if (sv_members_have(others_of(team), i))

static bool scatters(const struct sv_local_share *share)
{
    return share->state == SV_SHARE_SCATTERING;
}

static uint64_t bytes_of(const struct sv_local_share *share)
{
    return share->block.count * sv_dtype_size(share->stage->spec.in.dtype);
}

static void tell_mates(const struct shm_team *team, uint32_t type)
{
    struct sv_reader_record record = { team->base.id };
    sv_local_send(team->base.local, others_of(team), type, &record, sizeof(record), NULL);
}

static void break_team(struct sv_team *base, struct sv_error *error)
{
    sv_error_prefix(error, "%d workers of host \"%s\" cannot reduce through shared memory",
                    base->size, base->local->member->settings.host_id);
    sv_team_break_for_all(base, error);
}

static int shm_form(struct sv_team *base)
{
    int status = SV_OK;
    EACH_MATE(team_of(base), index)
        if (status == SV_OK || status == SV_EAGAIN)
            status = sv_peer_reach(base->local->peers[index]);
    if (status != SV_OK && status != SV_EAGAIN)
        break_team(base, sv_error_caught());
    return SV_OK;
}

static void shm_call(struct sv_team *base, struct sv_local_share *share)
{
    struct shm_team *team = team_of(base);
    DL_APPEND2(team->calls, share, prev_call, next_call);
    team->unread = team->unread != NULL ? team->unread : share;
    team->unoffered = team->unoffered != NULL ? team->unoffered : share;
}

static int offer_part(struct sv_team *base, struct sv_local_share *share, int index)
{
    struct sv_link *link = sv_peer_link(base->local->peers[index]);
    struct sv_region *region = share->result.side.region;
    struct sv_operand part = share->result.at;
    if (scatters(share)) {
        int member = sv_members_before(base->id.members, index);
        struct sv_range range = sv_share_range(share, member);
        region = share->stage->spec.in.region;
        part = sv_side_element(&share->stage->spec.in, range.first);
        if (!sv_link_reaches(link, region)) {
            uint64_t size = sv_dtype_size(part.dtype), room = share->elements * size;
            if (share->input_copy == NULL)
                SV_TRY(sv_allocation_new(base->local->member->transport, SV_HEAP_SCRATCH,
                                         room * (uint64_t)(base->size - 1), &share->input_copy));
            char *copy =
                share->input_copy->data + room * (uint64_t)(member - (member > base->index));
            part.data = memcpy(copy, part.data, range.count * size);
            region = share->input_copy->region;
        }
    }
    struct sv_part_record record = { .team = base->id,
                                     .offset = (uint64_t)((char *)part.data - region->base),
                                     .dtype = part.dtype };
    sv_link_offer(link, region, &record.key);
    sv_link_send(link, SV_RECORD_PART, &record, sizeof(record));
    return SV_OK;
}

static bool may_offer(const struct shm_team *team)
{
    if (team->unoffered == NULL ||
        (team->offered_bytes > 0 && team->offered_bytes + bytes_of(team->unoffered) > WINDOW_BYTES))
        return false;
    EACH_MATE(team, index)
        if (!sv_link_up(sv_peer_link(team->base.local->peers[index])))
            return false;
    return true;
}

static int offer(struct shm_team *team)
{
    struct sv_local_share *share = team->unoffered;
    team->unoffered = share->next_call;
    team->offered_bytes += bytes_of(share);
    EACH_MATE(team, index)
        SV_TRY(offer_part(&team->base, share, index));
    return SV_OK;
}

static bool may_read(const struct shm_team *team)
{
    EACH_MATE(team, index)
        if (sv_buffer_bytes(&team->mates[index].parts) == 0)
            return false;
    return team->unread != team->unoffered;
}

/* Take the teammate's next part, which has count elements of a type that converts to dtype. */
static int map_part(struct teammate *mate, uint64_t count, enum sv_dtype dtype,
                    struct sv_operand *part)
{
    struct sv_part_record record;
    memcpy(&record, sv_buffer_data(&mate->parts), sizeof(record));
    sv_buffer_consume(&mate->parts, sizeof(record));
    enum sv_dtype given = (enum sv_dtype)record.dtype;
    if (sv_dtype_accumulator(given) != sv_dtype_accumulator(dtype) || record.key.on_gpu ||
        record.offset % sv_dtype_size(given) != 0 ||
        !sv_range_fits(record.offset, count * sv_dtype_size(given), record.key.bytes))
        return sv_record_refuse(SV_RECORD_PART, sizeof(record));
    if (sv_link_error(mate->link) != NULL)
        return sv_fail_with(sv_link_error(mate->link));
    char *base = sv_link_map(mate->link, &record.key);
    if (base == NULL)
        return sv_fail(SV_ESYSTEM,
                       "the memory of " SV_PEER_FORMAT " cannot be mapped (see ulimit -n)",
                       SV_PEER_ARGS(sv_link_peer(mate->link)));
    *part = (struct sv_operand){ .data = base + record.offset, .dtype = given };
    return SV_OK;
}

/* Here and in gather, parts are by index in the team, and this worker's is yet to be filled in. */
static void reduce(const struct sv_team *team, const struct sv_local_share *share,
                   struct sv_operand *parts)
{
    const struct sv_local_spec *spec = &share->stage->spec;
    struct sv_range own = sv_share_range(share, team->index);
    parts[team->index] = sv_side_element(&spec->in, own.first);
    /* The server divides an average, once, by the writers of all hosts. */
    struct sv_reduction reduction = { .dtype = share->stage->terms.scatter_dtype,
                                      .op = spec->op == SV_OP_AVG ? SV_OP_SUM : spec->op,
                                      .rows = 1,
                                      .run = own.count,
                                      .in_count = (uint32_t)team->size,
                                      .out_count = 1,
                                      .in = parts,
                                      .out = &share->sum.at };
    sv_runtime_reduce(team->local->member->runtime, &reduction, true);
}

static void gather(const struct sv_team *team, const struct sv_local_share *share,
                   struct sv_operand *parts)
{
    parts[team->index] = share->result.at;
    for (int member = 0; member < team->size; member++) {
        struct sv_range range = sv_share_range(share, member);
        struct sv_operand output = sv_side_element(&share->stage->spec.out, range.first);
        struct sv_reduction copy = sv_conversion(&parts[member], &output, range.count);
        copy.bypass_cache = bytes_of(share) >= STREAMED_BYTES;
        sv_runtime_reduce(team->local->member->runtime, &copy, true);
    }
}

static int read_parts(struct shm_team *team)
{
    struct sv_local_share *share = team->unread;
    struct sv_operand parts[SV_MAX_HOST_WORKERS];
    EACH_MATE(team, index) {
        int member = sv_members_before(team->base.id.members, index);
        uint64_t count = sv_share_range(share, scatters(share) ? team->base.index : member).count;
        SV_TRY(map_part(&team->mates[index], count, share->stage->terms.scatter_dtype,
                        &parts[member]));
    }
    (scatters(share) ? reduce : gather)(&team->base, share, parts);
    team->unread = share->next_call;
    tell_mates(team, SV_RECORD_TAKEN);
    return SV_OK;
}

/* Whether every member, this one too, has read the parts of the oldest call. */
static bool may_end(const struct shm_team *team)
{
    EACH_MATE(team, index)
        if (team->mates[index].calls_taken <= team->calls_ended)
            return false;
    return team->calls != team->unread;
}

/* End the oldest call. Only in a broken team may some member not have read it. */
static void end_call(struct shm_team *team)
{
    struct sv_local_share *share = team->calls;
    bool is_read_by_all = may_end(team), is_read = share != team->unread;
    bool is_offered = share != team->unoffered;
    sv_assert((is_offered || !is_read) && (is_read_by_all || team->base.state == SV_TEAM_BROKEN));
    if (!is_read_by_all && is_offered && !scatters(share))
        sv_allocation_abandon(share->scratch);
    team->unread = is_read ? team->unread : share->next_call;
    team->unoffered = is_offered ? team->unoffered : share->next_call;
    team->offered_bytes -= is_offered ? bytes_of(share) : 0;
    team->calls_ended++;
    DL_DELETE2(team->calls, share, prev_call, next_call);
    sv_allocation_free(team->base.local->member->transport, share->input_copy);
    share->input_copy = NULL;
    sv_share_end_call(share, is_read_by_all || (is_read && !scatters(share)));
}

static bool poll_broken(struct shm_team *team)
{
    const struct sv_local *local = team->base.local;
    if (team->end_by_ns == 0) {
        team->end_by_ns = sv_deadline_ns(GRACE_MS);
        tell_mates(team, SV_RECORD_HALTED);
        return true;
    }
    if (team->calls == NULL)
        return false;
    if ((others_of(team) & ~team->halted & ~local->lost) != 0 && sv_now_ns() < team->end_by_ns) {
        sv_runtime_wake_at(local->member->runtime, team->end_by_ns);
        return false;
    }
    while (team->calls != NULL)
        end_call(team);
    return true;
}

static bool shm_poll(struct sv_team *base)
{
    struct shm_team *team = team_of(base);
    if (base->state == SV_TEAM_BROKEN)
        return poll_broken(team);
    if (team->calls == NULL)
        return false;
    bool worked = false;
    for (; may_end(team); worked = true)
        end_call(team);
    int status = SV_OK;
    for (; status == SV_OK && may_offer(team); worked = true)
        status = offer(team);
    /* Send the offers now, so that the others read while this worker does. */
    worked |= status == SV_OK && sv_links_flush(base->local->member->transport);
    for (; status == SV_OK && may_read(team); worked = true)
        status = read_parts(team);
    if (status != SV_OK)
        break_team(base, sv_error_caught());
    return worked;
}

int sv_shm_team_take(struct sv_team *base, int sender, const struct sv_record *record)
{
    if (base->id.on_gpu ||
        record->bytes != (record->type == SV_RECORD_PART ? sizeof(struct sv_part_record)
                                                         : sizeof(struct sv_reader_record)))
        return sv_record_refuse(record->type, record->bytes);
    struct shm_team *team = team_of(base);
    team->mates[sender].calls_taken += record->type == SV_RECORD_TAKEN;
    team->halted |= (uint64_t)(record->type == SV_RECORD_HALTED) << sender;
    if (record->type != SV_RECORD_PART || base->state == SV_TEAM_BROKEN)
        return SV_OK;
    team->mates[sender].link = record->link;
    return sv_buffer_append(&team->mates[sender].parts, record->data, record->bytes);
}

static void shm_close(struct sv_team *base)
{
    sv_assert(team_of(base)->calls == NULL);
    for (int index = 0; index < base->local->size; index++)
        sv_buffer_free(&team_of(base)->mates[index].parts);
}

const struct sv_team_ops sv_shm_team_ops = {
    .bytes = sizeof(struct shm_team),
    .form = shm_form,
    .call = shm_call,
    .poll = shm_poll,
    .close = shm_close,
};
