/* Cutting transfers over a link's strands, and keeping messages behind the writes among them.
 *
 * The primary's own order puts a message behind a write on the primary. On another strand, not even
 * the write's completion says that it has landed. So a read of its last byte follows it, which the
 * peer's NIC answers only after the write, and later messages are held until that is done. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "transport/rails/rails.h"

#define BLOCK_PARTS 128
#define SINK_BYTES 64
#define CUT_ALIGN 256 /* parts of a run share no cache line, if the run starts on one */
#define HELD_BYTES (8 * SV_VAN_MESSAGE_BYTES)

/* A transfer, in its own van_room. One that has failed stays until `disconnect`. */
struct sv_rails_job {
    struct sv_rails_job *prev, *next, **list;
    struct sv_rails_link *link;
    struct sv_transfer *transfer;
    uint64_t number; /* of a striped write */
    int parts;
    bool failed;
};
_Static_assert(sizeof(struct sv_rails_job) <= SV_VAN_TRANSFER_BYTES, "a job fits its transfer");

struct sv_rails_part {
    struct sv_transfer transfer;
    struct sv_key key;
    struct sv_rails_job *job;
    struct sv_rails_part *next; /* while it is free */
};

struct sv_rails_block {
    struct sv_rails_block *next;
    struct sv_rails_part parts[BLOCK_PARTS];
};

struct held_header {
    uint64_t after, bytes; /* the count of striped writes before it */
};

static void give_part(struct sv_rails_van *van, struct sv_rails_part *part)
{
    LL_PREPEND(van->free_parts, part);
    van->free_part_count++;
}

/* Have enough for any one transfer. */
static int reserve_parts(struct sv_rails_van *van)
{
    if (van->free_part_count >= 2 * SV_MAX_RAILS)
        return SV_OK;
    struct sv_rails_block *block = malloc(sizeof(*block));
    if (block == NULL)
        return sv_fail_memory();
    LL_PREPEND(van->blocks, block);
    for (int i = 0; i < BLOCK_PARTS; i++)
        give_part(van, &block->parts[i]);
    return SV_OK;
}

/* The sink is shared memory, which a NIC may use even where forks are not safe. */
int sv_rails_stripes_open(struct sv_rails_van *van)
{
    if (van->rail_count == 1)
        return SV_OK;
    int memfd = van->sink.memfd = memfd_create("shardvan-sink", MFD_CLOEXEC);
    void *base = MAP_FAILED;
    if (memfd >= 0 && ftruncate(memfd, SINK_BYTES) == 0)
        base = mmap(NULL, SINK_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memfd, 0);
    if (base == MAP_FAILED)
        return sv_fail_errno(errno, "cannot make shared memory for the rails");
    van->sink =
        (struct sv_region){ .base = base, .bytes = SINK_BYTES, .lasting = true, .memfd = memfd };
    return reserve_parts(van);
}

void sv_rails_stripes_close(struct sv_rails_van *van)
{
    sv_rails_forget(&van->base, &van->sink);
    if (van->sink.base != NULL)
        munmap(van->sink.base, SINK_BYTES);
    sv_close_fd(van->sink.memfd);
    struct sv_rails_block *block, *next;
    LL_FOREACH_SAFE(van->blocks, block, next) {
        free(block);
    }
}

static void end_job(struct sv_rails_job *job, const struct sv_error *error)
{
    DL_DELETE(*job->list, job);
    job->transfer->done(job->transfer, error);
}

void sv_rails_end_jobs(struct sv_rails_link *link)
{
    while (link->jobs != NULL || link->striped_writes != NULL)
        end_job(link->jobs != NULL ? link->jobs : link->striped_writes,
                sv_error_new(SV_EPEERLOST, "the rdma link was closed"));
}

/* A part fails only when its strand is down or about to be reported so. */
static void on_part_done(struct sv_transfer *transfer, const struct sv_error *error)
{
    struct sv_rails_part *part = SV_CONTAINER_OF(transfer, struct sv_rails_part, transfer);
    struct sv_rails_job *job = part->job;
    give_part(sv_rails_van_of(job->link->base.van), part);
    job->failed |= error != NULL;
    if (--job->parts == 0 && !job->failed)
        end_job(job, NULL);
}

static void start_part(struct sv_rails_job *job, int strand, struct sv_region *local,
                       struct sv_stripes stripes, bool write)
{
    struct sv_rails_van *van = sv_rails_van_of(job->link->base.van);
    struct sv_van_link *wire = job->link->strands[strand].wire;
    struct sv_rails_part *part = van->free_parts;
    van->free_parts = part->next;
    van->free_part_count--;
    part->job = job;
    part->transfer.local = local;
    part->transfer.remote = &part->key;
    part->transfer.stripes = stripes;
    part->transfer.done = on_part_done;
    sv_rails_key_on(job->transfer->remote, strand, &part->key);
    job->parts++;
    int rc = (write ? wire->van->ops->write : wire->van->ops->read)(wire, &part->transfer);
    if (rc != SV_OK)
        on_part_done(&part->transfer, sv_error_caught());
}

/* Long runs are cut lengthwise, and short ones are dealt out whole. */
static struct sv_stripes share(struct sv_stripes whole, uint64_t index, uint64_t count)
{
    struct sv_stripes part = whole;
    if (whole.rows < count || whole.run_bytes >= count * SV_RAILS_PART_BYTES) {
        uint64_t each = whole.run_bytes / count / CUT_ALIGN * CUT_ALIGN, skipped = index * each;
        part.run_bytes = index + 1 < count ? each : whole.run_bytes - skipped;
        part.local_offset += skipped;
        part.remote_offset += skipped;
    } else {
        uint64_t first = whole.rows * index / count;
        part.rows = whole.rows * (index + 1) / count - first;
        part.local_offset += first * whole.local_stride;
        part.remote_offset += first * whole.remote_stride;
    }
    return part;
}

static struct sv_stripes last_byte(const struct sv_stripes *part)
{
    uint64_t end = sv_stripes_end(part, part->remote_offset, part->remote_stride);
    return (struct sv_stripes){ .run_bytes = 1, .rows = 1, .remote_offset = end - 1 };
}

/* Whether a part on this strand is followed by a read into the sink. */
static bool needs_flush(int strand, bool write)
{
    return write && strand > 0;
}

/* List the strands that reach both ends of the transfer, and return their number. They take turns
 * at being first, for transfers that have fewer parts than there are strands. */
static int find_strands(struct sv_rails_link *link, struct sv_transfer *transfer, bool write,
                        int *found)
{
    struct sv_region *sink = &sv_rails_van_of(link->base.van)->sink;
    uint64_t most = transfer->stripes.run_bytes * transfer->stripes.rows / SV_RAILS_PART_BYTES;
    unsigned first = most < 2 ? 0 : link->turn++;
    int count = 0;
    for (int i = 0; i < link->strand_count && (uint64_t)count < sv_max(most, 1); i++) {
        int index = (int)((first + (unsigned)i) % (unsigned)link->strand_count);
        struct sv_rails_strand *strand = &link->strands[index];
        if (strand->state == SV_RAILS_CARRYING && sv_rails_key_has(transfer->remote, index) &&
            sv_rails_offer_on(strand, transfer->local, NULL) &&
            (!needs_flush(index, write) || sv_rails_offer_on(strand, sink, NULL)))
            found[count++] = index;
    }
    return count;
}

static int start(struct sv_rails_link *link, struct sv_transfer *transfer, bool write)
{
    if (link->state == SV_RAILS_DOWN)
        return sv_fail(SV_EPEERLOST, "the rdma link is down");
    struct sv_van_link *primary = link->strands[0].wire;
    if (link->strand_count == 1)
        return (write ? primary->van->ops->write : primary->van->ops->read)(primary, transfer);

    struct sv_rails_van *van = sv_rails_van_of(link->base.van);
    int strands[SV_MAX_RAILS];
    int count = link->state == SV_RAILS_UP ? find_strands(link, transfer, write, strands) : 0;
    bool striped_write = write && count > 1;
    int rc = reserve_parts(van);
    if (rc == SV_OK && striped_write && link->striped_write_count == 0)
        rc = sv_buffer_reserve(&link->held, HELD_BYTES);
    if (rc != SV_OK)
        return rc;
    struct sv_rails_job *job = (void *)transfer->van_room;
    *job = (struct sv_rails_job){ .list = striped_write ? &link->striped_writes : &link->jobs,
                                  .link = link,
                                  .transfer = transfer,
                                  .number = link->striped_write_count };
    link->striped_write_count += striped_write;
    DL_APPEND(*job->list, job);
    for (int i = 0; i < count; i++) {
        struct sv_stripes part = share(transfer->stripes, (uint64_t)i, (uint64_t)count);
        start_part(job, strands[i], transfer->local, part, write);
        if (needs_flush(strands[i], write))
            start_part(job, strands[i], &van->sink, last_byte(&part), false);
    }
    return SV_OK;
}

int sv_rails_read(struct sv_van_link *link, struct sv_transfer *transfer)
{
    return start(sv_rails_link_of(link), transfer, false);
}

int sv_rails_write(struct sv_van_link *link, struct sv_transfer *transfer)
{
    return start(sv_rails_link_of(link), transfer, true);
}

/* A held message is copied, or it would also wait for the writes that start while it waits. */
bool sv_rails_send(struct sv_van_link *base, const void *data, size_t bytes)
{
    struct sv_rails_link *link = sv_rails_link_of(base);
    if (link->state != SV_RAILS_UP || !link->said_hello || link->gathering)
        return false;
    struct sv_van_link *primary = link->strands[0].wire;
    if (link->striped_writes == NULL && sv_buffer_bytes(&link->held) == 0)
        return primary->van->ops->send(primary, data, bytes);

    struct held_header header = { link->striped_write_count, bytes };
    if (sv_buffer_bytes(&link->held) + sizeof(header) + bytes > HELD_BYTES)
        return false;
    char *room = sv_buffer_grow(&link->held, sizeof(header) + bytes);
    if (room == NULL)
        return false;
    memcpy(mempcpy(room, &header, sizeof(header)), data, bytes);
    sv_due_add(&link->base);
    return true;
}

bool sv_rails_release(struct sv_rails_link *link)
{
    struct sv_van_link *primary = link->strands[0].wire;
    bool any = false;
    while (link->state == SV_RAILS_UP && sv_buffer_bytes(&link->held) > 0) {
        const char *oldest = sv_buffer_data(&link->held);
        struct held_header header;
        memcpy(&header, oldest, sizeof(header));
        if ((link->striped_writes != NULL && link->striped_writes->number < header.after) ||
            !primary->van->ops->send(primary, oldest + sizeof(header), header.bytes))
            break;
        sv_buffer_consume(&link->held, sizeof(header) + header.bytes);
        any = true;
    }
    return any;
}
