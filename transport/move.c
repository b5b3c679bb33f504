/* Moves: choosing a route for each read or write, and the route on which the peer does the work.
 *
 * In order of preference:
 *   mapped  the peer's region is in this address space, and the move is a local copy;
 *   direct  the van reaches both regions;
 *   served  the van cannot reach the peer's region, so the peer is asked to make the opposite
 *           move. This is how plain memory crosses shm, and GPU memory crosses tcp. On shm, GPU
 *           memory that cannot be shared is copied this way without leaving the GPUs;
 *   staged  the van cannot reach the local region, so the move is cut into pieces that pass
 *           through scratch memory, each by one of the routes above.
 *
 * Short runs are packed by their owner, unless the move is one copy within one kind of memory:
 * local ones are staged, and the peer's are served, which makes them local there.
 *
 * Every move ends: a piece is never staged, and what is done for the peer is never served. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "transport/internal.h"

/* The stripes and `write` are as the region's owner sees them. */
struct serve_record {
    uint64_t request_id, region;
    uint64_t write;
    struct sv_stripes stripes;
    struct sv_key key;
};

struct served_record {
    uint64_t request_id;
    int64_t status; /* SV_EAGAIN: the owner cannot map the asker's GPU memory, and did nothing */
    char text[];
};

struct service {
    struct sv_move move;
    struct sv_key key;
};

void sv_move_end(struct sv_move *move, const struct sv_error *error)
{
    sv_error_keep(&move->error, error);
    DL_APPEND(move->link->transport->ended, move);
}

static void report(struct sv_move *move)
{
    struct sv_link *link = move->link;
    const struct sv_error *error = move->error;
    move->done(move, error);
    sv_error_free(error);
    /* A peer with a core of its own can work on this while the next copy is made here. */
    if (sv_link_maps(link) && sv_runtime_has_own_core(link->transport->runtime))
        sv_links_flush(link->transport);
}

bool sv_moves_report(struct sv_transport *transport)
{
    /* Only those that have ended so far: a callback may start and end more, without bound. */
    struct sv_move *ended = transport->ended, *move, *next;
    transport->ended = NULL;
    DL_FOREACH_SAFE(ended, move, next)
        report(move);
    return ended != NULL;
}

static void on_copied(struct sv_fence *fence, const struct sv_error *error)
{
    sv_move_end(SV_CONTAINER_OF(fence, struct sv_move, fence), error);
}

static bool try_mapped(struct sv_move *move)
{
    struct sv_link *link = move->link;
    const struct sv_transfer *transfer = &move->transfer;
    const struct sv_stripes *stripes = &transfer->stripes;
    if (link->ops->map == NULL || !transfer->remote->direct)
        return false;
    /* A served move's other end is the peer's scratch memory, which is worth pinning. */
    bool pin = transfer->local->on_gpu && move->for_peer;
    char *remote = link->ops->map(link->wire, transfer->remote, pin);
    if (remote == NULL)
        return false;
    struct sv_copy_side far = { .data = remote + stripes->remote_offset,
                                .stride = stripes->remote_stride,
                                .on_gpu = transfer->remote->on_gpu };
    struct sv_copy copy = sv_copy_between(transfer->local, stripes, &far, transfer->write);
    int status = sv_copy_start(link->transport->runtime, &copy, &move->fence, on_copied);
    if (status != SV_EAGAIN)
        sv_move_end(move, sv_error_of(status));
    return true;
}

/* End a move whose bytes were written by a NIC or by the peer, and not by a copy of this side's. */
static void end_landed(struct sv_move *move)
{
    int status =
        move->transfer.write ? SV_OK : sv_region_flush(move->link->transport, move->transfer.local);
    sv_move_end(move, sv_error_of(status));
}

static void on_transferred(struct sv_transfer *transfer, const struct sv_error *error)
{
    struct sv_move *move = SV_CONTAINER_OF(transfer, struct sv_move, transfer);
    if (error == NULL) {
        end_landed(move);
        return;
    }
    sv_link_break(move->link, error);
    sv_move_end(move, sv_link_error(move->link));
}

static bool try_direct(struct sv_move *move)
{
    struct sv_link *link = move->link;
    if (link->ops->transfer == NULL || !move->transfer.remote->direct ||
        !sv_link_reaches(link, move->transfer.local))
        return false;
    move->transfer.done = on_transferred;
    if (link->ops->transfer(link->wire, &move->transfer) != SV_OK)
        on_transferred(&move->transfer, sv_error_caught());
    return true;
}

static bool try_served(struct sv_move *move)
{
    struct sv_link *link = move->link;
    const struct sv_transfer *transfer = &move->transfer;
    const struct sv_stripes *own = &transfer->stripes;
    /* A peer whose own region is on the host may have no GPU to map this side's into. */
    bool needs_gpu = link->ops->map != NULL && transfer->local->on_gpu;
    if (move->for_peer || (needs_gpu && (!transfer->remote->on_gpu || link->peer_maps_no_gpu)))
        return false;
    struct serve_record request = { .region = transfer->remote->id,
                                    .write = !move->transfer.write };
    sv_link_offer(link, transfer->local, &request.key);
    if (!request.key.direct)
        return false;
    request.request_id = move->request_id = link->next_request_id++;
    request.stripes = (struct sv_stripes){ .run_bytes = own->run_bytes,
                                           .rows = own->rows,
                                           .local_offset = own->remote_offset,
                                           .local_stride = own->remote_stride,
                                           .remote_offset = own->local_offset,
                                           .remote_stride = own->local_stride };
    sv_link_send(link, SV_RECORD_SERVE, &request, sizeof(request));
    DL_APPEND(link->asked, move);
    return true;
}

static int check_move(const struct sv_move *move)
{
    const struct sv_transfer *transfer = &move->transfer;
    const struct sv_stripes *stripes = &transfer->stripes;
    if (!sv_link_up(move->link))
        return sv_link_ended(move->link) ? sv_fail_with(sv_link_error(move->link))
                                         : sv_fail(SV_EINVAL, "a move came before its link was up");
    if (stripes->rows == 0 || stripes->run_bytes == 0 ||
        (stripes->rows > 1 &&
         sv_min(stripes->local_stride, stripes->remote_stride) < stripes->run_bytes))
        return sv_fail(SV_EINVAL, "a move's runs are empty or overlap");
    uint64_t local_end = sv_stripes_end(stripes, stripes->local_offset, stripes->local_stride);
    uint64_t remote_end = sv_stripes_end(stripes, stripes->remote_offset, stripes->remote_stride);
    if (local_end > transfer->local->bytes || remote_end > transfer->remote->bytes ||
        remote_end == UINT64_MAX) /* an overflow, whatever size the key claims */
        return sv_fail(SV_EINVAL,
                       "a move ends outside its regions: at %" PRIu64 " of %" PRIu64
                       " bytes here, and %" PRIu64 " of %" PRIu64 " at " SV_PEER_FORMAT,
                       local_end, transfer->local->bytes, remote_end, transfer->remote->bytes,
                       SV_PEER_ARGS(move->link->peer));
    if (move->transfer.write ? transfer->remote->read_only : transfer->local->read_only)
        return sv_fail(SV_EINVAL, "a move would write to a read-only region");
    return SV_OK;
}

/* Returns false if the move is to be staged. */
static bool try_unstaged(struct sv_move *move)
{
    const struct sv_transfer *transfer = &move->transfer;
    const struct sv_stripes *stripes = &transfer->stripes;
    bool one_copy =
        move->link->ops->map != NULL && transfer->local->on_gpu == (transfer->remote->on_gpu != 0);
    if (!one_copy && sv_runs_short(stripes->run_bytes, stripes->rows, stripes->local_stride))
        return false;
    if (!one_copy && !move->for_peer &&
        sv_runs_short(stripes->run_bytes, stripes->rows, stripes->remote_stride))
        return try_served(move);
    return try_mapped(move) || try_direct(move) || try_served(move);
}

/* Runs that touch on both sides are one. */
static void collapse(struct sv_stripes *stripes)
{
    if (stripes->local_stride == stripes->run_bytes &&
        stripes->remote_stride == stripes->run_bytes) {
        stripes->run_bytes *= stripes->rows;
        stripes->local_stride = stripes->remote_stride = stripes->run_bytes;
        stripes->rows = 1;
    }
}

void sv_move_start(struct sv_link *link, struct sv_move *move)
{
    move->link = link;
    if (check_move(move) != SV_OK) {
        sv_move_end(move, sv_error_caught());
        return;
    }
    collapse(&move->transfer.stripes);
    if (try_unstaged(move))
        return;
    if (!move->is_piece)
        sv_stage(move);
    else
        sv_move_end(move, sv_error_new(
                              SV_ENOMEM,
                              "the %s van cannot share even its scratch memory with " SV_PEER_FORMAT
                              "; raise ulimit -l and ulimit -n",
                              sv_link_van_name(link), SV_PEER_ARGS(link->peer)));
}

void sv_move_init(struct sv_move *move, const struct sv_move_spec *spec, sv_move_done *done)
{
    move->transfer.local = spec->local;
    move->transfer.remote = spec->remote;
    move->transfer.stripes = spec->stripes;
    move->transfer.write = spec->write;
    move->done = done;
    move->error = NULL;
    move->for_peer = move->is_piece = false;
}

void sv_link_move(struct sv_link *link, struct sv_move *move, const struct sv_move_spec *spec,
                  sv_move_done *done)
{
    sv_move_init(move, spec, done);
    sv_move_start(link, move);
}

static void on_served(struct sv_move *move, const struct sv_error *error)
{
    const char *text = error != NULL ? error->text : "";
    size_t text_bytes = strlen(text);
    struct served_record *record =
        sv_link_record(move->link, SV_RECORD_SERVED, sizeof(*record) + text_bytes);
    if (record != NULL) {
        record->request_id = move->request_id;
        record->status = error != NULL ? error->status : SV_OK;
        memcpy(record->text, text, text_bytes);
    }
    free(SV_CONTAINER_OF(move, struct service, move));
}

static int serve(struct sv_link *link, const struct serve_record *request)
{
    struct sv_region *region = sv_region_find(link->transport, request->region);
    if (region == NULL)
        return sv_fail(SV_EPROTO, "it asked for a region that is closed");
    if (request->key.on_gpu && sv_link_maps(link) && sv_link_map(link, &request->key) == NULL) {
        struct served_record refusal = { request->request_id, SV_EAGAIN };
        sv_link_send(link, SV_RECORD_SERVED, &refusal, sizeof(refusal));
        return SV_OK;
    }
    struct service *service = malloc(sizeof(*service));
    if (service == NULL)
        return sv_fail_memory();
    service->key = request->key;
    struct sv_move_spec spec = { region, &service->key, request->stripes, request->write != 0 };
    sv_move_init(&service->move, &spec, on_served);
    service->move.request_id = request->request_id;
    service->move.for_peer = true;
    link->transport->staged_bytes += request->stripes.run_bytes * request->stripes.rows;
    sv_move_start(link, &service->move);
    struct sv_move **ended = &link->transport->ended;
    if (*ended != NULL && (*ended)->prev == &service->move) { /* it was one copy in host memory */
        DL_DELETE(*ended, &service->move);
        report(&service->move);
    }
    return SV_OK;
}

static int take_answer(struct sv_link *link, const struct served_record *record, size_t text_bytes)
{
    struct sv_move *move;
    DL_SEARCH_SCALAR(link->asked, move, request_id, record->request_id);
    if (move == NULL)
        return sv_fail(SV_EPROTO, "it answered a request that was not made");
    DL_DELETE(link->asked, move);
    if (record->status == SV_OK) {
        end_landed(move);
    } else if (record->status == SV_EAGAIN && move->transfer.local->on_gpu && sv_link_maps(link)) {
        link->peer_maps_no_gpu = true;
        sv_move_start(link, move);
    } else {
        sv_move_end(move,
                    sv_error_blaming(link->peer, sv_status_of_failure(record->status),
                                     SV_PEER_FORMAT " could not copy its buffer: %.*s",
                                     SV_PEER_ARGS(link->peer), (int)text_bytes, record->text));
    }
    return SV_OK;
}

int sv_move_record(struct sv_link *link, uint32_t type, const void *data, size_t bytes)
{
    if (type == SV_RECORD_SERVE && bytes == sizeof(struct serve_record))
        return serve(link, data);
    if (type == SV_RECORD_SERVED && bytes >= sizeof(struct served_record))
        return take_answer(link, data, bytes - sizeof(struct served_record));
    return sv_fail(SV_EPROTO, "it sent a record of type %u with %zu bytes", type, bytes);
}

void sv_moves_fail(struct sv_link *link)
{
    struct sv_move *move, *next;
    DL_FOREACH_SAFE(link->asked, move, next) {
        DL_DELETE(link->asked, move);
        sv_move_end(move, link->error);
    }
    sv_stage_resume(link);
}
