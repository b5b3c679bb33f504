/* A team's calls on host memory. Each member offers every other its part of the call, reads theirs
 * once all are there, and says that it has. The call ends when all have said so. Members only ever
 * read each other's memory: an input where it lies if they can map it, else a copy; and results in
 * scratch memory.
 *
 * Invariants:
 * - Calls are offered, read and ended in the order announced, so records need no numbers.
 * - A broken team's calls end once every other member has said that it reads no more, or is lost,
 *   or has had its time. One that was stopped may thus read on. But an unfinished scatter fails and
 *   its block is never posted, so that member's sum is never used; and an unfinished gather's
 *   memory is never reused, so what it reads is right. */
#include <string.h>

#include "ps/local/local.h"
#include "src/base/dtype.h"

/* The calls on offer at one time: enough to keep every member busy, and a bound on the copies. */
#define WINDOW_BYTES (2 * SV_MAX_BLOCK_BYTES)

#define GRACE_MS 1000

#define STREAMED_BYTES                                                                             \
    SV_MIB /* a block this large would only push other things out of the cache                     \
            */

struct mate {
    int index;              /* on the host */
    struct sv_link *link;   /* that its parts came on, and that maps them */
    struct sv_buffer parts; /* sv_part_record, yet to be read */
    uint64_t calls_taken;
    bool halted;
};

struct shm_team {
    struct sv_team base;
    struct sv_share *calls, *unread, *unoffered; /* the last two lie in the first list */
    uint64_t calls_ended, offered_bytes;
    uint64_t give_up_at_ns;                 /* 0 until it has told the others that it has halted */
    struct mate mates[SV_MAX_HOST_WORKERS]; /* by index in the team; this worker's is unused */
};

static struct shm_team *team_of(struct sv_team *base)
{
    return SV_CONTAINER_OF(base, struct shm_team, base);
}

static struct sv_runtime *runtime_of(const struct shm_team *team)
{
    return team->base.host->node->member.runtime;
}

static struct sv_transport *transport_of(const struct shm_team *team)
{
    return team->base.host->node->member.transport;
}

static struct sv_link *link_to(const struct shm_team *team, int member)
{
    return team->base.host->leaders[team->mates[member].index];
}

/* The member after this one, leaving out this worker. Begin with -1, and stop at the team's size.
 */
static int next_mate(const struct shm_team *team, int member)
{
    return member + 1 + (member + 1 == team->base.index);
}

#define EACH_MATE(team, member)                                                                    \
    for (int member = next_mate(team, -1); (member) < (team)->base.size;                           \
         (member) = next_mate(team, member))

static bool scatters(const struct sv_share *share)
{
    return share->stage == SV_SHARE_SCATTERING;
}

static uint64_t bytes_of(const struct sv_share *share)
{
    return share->block.count * sv_dtype_size(share->round->flight->in.dtype);
}

static void tell_mates(const struct shm_team *team, uint32_t type)
{
    EACH_MATE(team, member)
        if (link_to(team, member) != NULL)
            sv_link_send(link_to(team, member), type, &team->base.id, sizeof(team->base.id));
}

static void give_up(struct shm_team *team)
{
    sv_error_prefix(sv_error_last(),
                    "%d workers of host \"%s\" cannot reduce through shared memory",
                    team->base.size, team->base.host->node->member.settings.host_id);
    sv_team_break_for_all(&team->base);
}

static int shm_form(struct sv_team *base)
{
    struct shm_team *team = team_of(base);
    uint64_t members = base->id.members;
    for (int member = 0; member < base->size; member++, members &= members - 1)
        team->mates[member].index = __builtin_ctzll(members);
    EACH_MATE(team, member)
        if (!base->broken && sv_host_connect(base->host, team->mates[member].index) != SV_OK)
            give_up(team);
    return SV_OK;
}

static bool shm_call(struct sv_share *share, enum sv_phase phase)
{
    struct shm_team *team = team_of(share->round->team);
    (void)phase; /* the share's stage will tell */
    DL_APPEND2(team->calls, share, prev_call, next_call);
    team->unread = team->unread != NULL ? team->unread : share;
    team->unoffered = team->unoffered != NULL ? team->unoffered : share;
    return true;
}

static int offer_part(struct shm_team *team, struct sv_share *share, int member)
{
    struct sv_link *link = link_to(team, member);
    struct sv_region *region = share->result.side.region;
    struct sv_operand part = sv_share_operand(&share->result);
    if (scatters(share)) {
        struct sv_range range = sv_share_range(share, member);
        region = sv_flight_input(share->round->flight).region;
        part = sv_share_input(share, range.first);
        if (!sv_link_reaches(link, region)) {
            uint64_t size = sv_dtype_size(part.dtype), room = share->elements * size;
            if (share->staged == NULL &&
                sv_allocation_new(transport_of(team), SV_HEAP_SCRATCH,
                                  room * (uint64_t)(team->base.size - 1), &share->staged) != SV_OK)
                return sv_error_status();
            char *copy =
                share->staged->data + room * (uint64_t)(member - (member > team->base.index));
            part.data = memcpy(copy, part.data, range.count * size);
            region = share->staged->region;
        }
    }
    struct sv_part_record record = { .team = team->base.id,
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
    EACH_MATE(team, member)
        if (!sv_link_up(link_to(team, member)))
            return false;
    return true;
}

static int offer(struct shm_team *team)
{
    struct sv_share *share = team->unoffered;
    team->unoffered = share->next_call;
    team->offered_bytes += bytes_of(share);
    EACH_MATE(team, member)
        if (offer_part(team, share, member) != SV_OK)
            return sv_error_status();
    return SV_OK;
}

static bool may_read(const struct shm_team *team)
{
    EACH_MATE(team, member)
        if (sv_buffer_bytes(&team->mates[member].parts) == 0)
            return false;
    return team->unread != team->unoffered;
}

/* Take the mate's next part, which has count elements of a type that converts to dtype. */
static int map_part(struct mate *mate, uint64_t count, enum sv_dtype dtype, struct sv_operand *part)
{
    struct sv_part_record record;
    memcpy(&record, sv_buffer_data(&mate->parts), sizeof(record));
    sv_buffer_consume(&mate->parts, sizeof(record));
    enum sv_dtype given = (enum sv_dtype)record.dtype;
    if (sv_dtype_accumulator(given) != sv_dtype_accumulator(dtype) || record.key.on_gpu ||
        record.offset % sv_dtype_size(given) != 0 || record.offset > record.key.bytes ||
        count * sv_dtype_size(given) > record.key.bytes - record.offset)
        return sv_record_refuse(SV_RECORD_PART, sizeof(record));
    if (sv_fail_with(sv_link_error(mate->link)) != SV_OK)
        return sv_error_status();
    char *base = sv_link_map(mate->link, &record.key);
    if (base == NULL)
        return sv_fail(SV_ESYSTEM,
                       "the memory of " SV_PEER_FORMAT " cannot be mapped (see ulimit -n)",
                       SV_PEER_ARGS(sv_link_peer(mate->link)));
    *part = (struct sv_operand){ .data = base + record.offset, .dtype = given };
    return SV_OK;
}

static void reduce(struct sv_runtime *runtime, const struct sv_share *share,
                   struct sv_operand *parts)
{
    const struct sv_team *team = share->round->team;
    struct sv_range mine = sv_share_range(share, team->index);
    struct sv_operand sum = sv_share_operand(&share->sum);
    enum sv_op op = share->round->flight->gives->op;
    parts[team->index] = sv_share_input(share, mine.first);
    /* The server divides an average, once, by the writers of all hosts. */
    struct sv_reduction reduction = { .dtype = share->round->dtype,
                                      .op = op == SV_OP_AVG ? SV_OP_SUM : op,
                                      .rows = 1,
                                      .run = mine.count,
                                      .in_count = (uint32_t)team->size,
                                      .out_count = 1,
                                      .in = parts,
                                      .out = &sum };
    sv_runtime_reduce(runtime, &reduction, true);
}

static void gather(struct sv_runtime *runtime, const struct sv_share *share,
                   struct sv_operand *parts)
{
    const struct sv_team *team = share->round->team;
    parts[team->index] = sv_share_operand(&share->result);
    for (int member = 0; member < team->size; member++) {
        struct sv_range range = sv_share_range(share, member);
        struct sv_operand output = sv_share_output(share, range.first);
        struct sv_reduction copy = sv_conversion(&parts[member], &output, range.count);
        copy.bypass_cache = bytes_of(share) >= STREAMED_BYTES;
        sv_runtime_reduce(runtime, &copy, true);
    }
}

static int read_parts(struct shm_team *team)
{
    struct sv_share *share = team->unread;
    struct sv_operand parts[SV_MAX_HOST_WORKERS];
    EACH_MATE(team, member) {
        uint64_t count = sv_share_range(share, scatters(share) ? team->base.index : member).count;
        if (map_part(&team->mates[member], count, share->round->dtype, &parts[member]) != SV_OK)
            return sv_error_status();
    }
    if (scatters(share))
        reduce(runtime_of(team), share, parts);
    else
        gather(runtime_of(team), share, parts);
    team->unread = share->next_call;
    tell_mates(team, SV_RECORD_TAKEN);
    return SV_OK;
}

static bool may_end(const struct shm_team *team)
{
    EACH_MATE(team, member)
        if (team->mates[member].calls_taken <= team->calls_ended)
            return false;
    return team->calls != team->unread;
}

static void end_call(struct shm_team *team)
{
    struct sv_share *share = team->calls;
    bool settled = may_end(team), is_read = share != team->unread,
         is_offered = share != team->unoffered;
    if (!settled && is_offered && !scatters(share))
        share->scratch->on_loan = true;
    team->unread = is_read ? team->unread : share->next_call;
    team->unoffered = is_offered ? team->unoffered : share->next_call;
    team->offered_bytes -= is_offered ? bytes_of(share) : 0;
    team->calls_ended++;
    DL_DELETE2(team->calls, share, prev_call, next_call);
    sv_allocation_free(transport_of(team), share->staged);
    share->staged = NULL;
    sv_local_round_end_call(share, settled || (is_read && !scatters(share)));
}

static bool all_halted(const struct shm_team *team)
{
    EACH_MATE(team, member)
        if (!team->mates[member].halted &&
            !sv_members_have(team->base.host->lost, team->mates[member].index))
            return false;
    return true;
}

static bool wind_down(struct shm_team *team)
{
    if (team->give_up_at_ns == 0) {
        team->give_up_at_ns = sv_deadline_ns(GRACE_MS);
        tell_mates(team, SV_RECORD_HALTED);
        return true;
    }
    if (team->calls == NULL)
        return false;
    if (!all_halted(team) && sv_now_ns() < team->give_up_at_ns) {
        sv_runtime_wake_at(runtime_of(team), team->give_up_at_ns);
        return false;
    }
    while (team->calls != NULL)
        end_call(team);
    return true;
}

static bool shm_poll(struct sv_team *base)
{
    struct shm_team *team = team_of(base);
    if (base->broken)
        return base->begun && wind_down(team);
    if (team->calls == NULL)
        return false;
    bool worked = false;
    for (; may_end(team); worked = true)
        end_call(team);
    int status = SV_OK;
    for (; status == SV_OK && may_offer(team); worked = true)
        status = offer(team);
    worked |= sv_links_flush(transport_of(team)); /* the others can read while this one does */
    for (; status == SV_OK && may_read(team); worked = true)
        status = read_parts(team);
    if (status != SV_OK)
        give_up(team);
    return worked;
}

int sv_shm_team_take(struct sv_host *host, struct sv_link *link, uint32_t type, const void *data,
                     size_t bytes)
{
    const struct sv_team_id *id = data;
    int index = sv_host_index(host, sv_link_peer(link));
    if (bytes != (type == SV_RECORD_PART ? sizeof(struct sv_part_record) : sizeof(*id)) ||
        id->on_gpu || !sv_members_have(id->members, index))
        return sv_record_refuse(type, bytes);
    struct sv_team *base = sv_team_get(host, id);
    if (base == NULL)
        return sv_error_status();
    struct mate *mate =
        &team_of(base)->mates[__builtin_popcountll(id->members & ((UINT64_C(1) << index) - 1))];
    mate->link = link;
    mate->calls_taken += type == SV_RECORD_TAKEN;
    mate->halted |= type == SV_RECORD_HALTED;
    if (type != SV_RECORD_PART || base->broken)
        return SV_OK;
    return sv_buffer_append(&mate->parts, data, bytes);
}

static void shm_close(struct sv_team *base)
{
    for (int member = 0; member < base->size; member++)
        sv_buffer_free(&team_of(base)->mates[member].parts);
}

const struct sv_team_ops sv_shm_team_ops = {
    .bytes = sizeof(struct shm_team),
    .form = shm_form,
    .call = shm_call,
    .poll = shm_poll,
    .close = shm_close,
};
