/* Requests to servers: writing them, taking their answers, and cancelling them. */
#include <stdlib.h>
#include <string.h>

#include "ps/local/local.h"

/* For more, a server that can map the buffer does better to, than to have it copied four times. */
#define MAPPED_INLINE_BYTES 256

#define BULK_BYTES (16 * SV_MIB)

static int request_open(struct sv_flight *flight, int server, struct sv_request **request_p)
{
    struct sv_node *node = flight->task->node;
    int status = sv_contact_reach(node, server);
    if (status != SV_OK && status != SV_EAGAIN)
        return status;
    struct sv_request *request = malloc(sizeof(*request));
    if (request == NULL)
        return sv_fail_memory();
    *request = (struct sv_request){ .request_id = ++node->last_request_id,
                                    .flight = flight,
                                    .server = server };
    status = sv_index_add(&node->requests_by_request_id, request, sizeof(request->request_id));
    if (status != SV_OK) {
        free(request);
        return status;
    }
    DL_APPEND2(node->requests, request, prev_of_all, next_of_all);
    DL_APPEND(flight->requests, request);
    *request_p = request;
    return SV_OK;
}

/* If it failed, the last error says why. */
static void request_close(struct sv_request *request, bool failed)
{
    struct sv_flight *flight = request->flight;
    struct sv_node *node = flight->task->node;
    sv_index_remove(&node->requests_by_request_id, request, sizeof(request->request_id));
    DL_DELETE2(node->requests, request, prev_of_all, next_of_all);
    DL_DELETE(flight->requests, request);
    if (request->answer_by_ns != 0)
        DL_DELETE2(node->cancelled, request, prev_cancelled, next_cancelled);
    if (request->share != NULL)
        request->share->stage = SV_SHARE_ANSWERED;
    free(request);
    if (failed)
        sv_flight_fail(flight);
    sv_flight_wake(flight);
}

static struct sv_link *link_of(const struct sv_request *request)
{
    return request->flight->task->node->contacts[request->server].link;
}

int sv_request_note(struct sv_flight *flight, int server, uint32_t type, struct sv_round_id round)
{
    struct sv_request *request;
    int status = request_open(flight, server, &request);
    if (status != SV_OK)
        return status;
    struct sv_note note = { .request_id = request->request_id, .round = round };
    request->recalls = type == SV_RECORD_RECALL;
    request->inline_bytes = request->recalls ? sizeof(struct sv_progress) : 0;
    sv_link_send(link_of(request), type, &note, sizeof(note));
    return SV_OK;
}

int sv_request_errand(struct sv_flight *flight, int server, const struct sv_buffer *record,
                      struct sv_buffer *reply)
{
    struct sv_request *request;
    int status = request_open(flight, server, &request);
    if (status != SV_OK)
        return status;
    request->reply = reply;
    ((struct sv_errand_record *)sv_buffer_data(record))->request_id = request->request_id;
    sv_link_send(link_of(request), SV_RECORD_ERRAND, sv_buffer_data(record),
                 sv_buffer_bytes(record));
    return SV_OK;
}

/* One side of a post, whose pieces are in the node's buffer. */
struct draft {
    const struct sv_side *side;
    size_t piece_count;
    uint64_t dense_offset, dense_bytes; /* if they are one run of the region; else no bytes */
    uint32_t inline_bytes;
};

static int draft_holding(struct sv_flight *flight, const struct sv_holding *holding,
                         struct sv_range block, struct draft *draft)
{
    const struct sv_side *side = draft->side;
    uint64_t axes = flight->form.shape.axes, element_bytes = sv_dtype_size(side->dtype);
    struct sv_range range = sv_holding_clip(holding, &flight->form.shape, block);
    if (range.count == 0)
        return SV_OK;
    struct sv_box boxes[SV_MAX_RANGE_BOXES];
    size_t count = (size_t)sv_holding_boxes(holding, axes, range, boxes);
    struct sv_piece *piece = sv_buffer_grow(&flight->task->node->pieces, count * sizeof(*piece));
    if (piece == NULL)
        return sv_error_status();
    for (size_t i = 0; i < count; i++, piece++) {
        *piece = (struct sv_piece){ .box = boxes[i],
                                    .offset = side->offset + holding->origin * element_bytes,
                                    .terms = side->terms,
                                    .order = (uint32_t)side->order,
                                    .dtype = side->dtype };
        for (uint64_t axis = 0; axis < axes; axis++) {
            piece->strides[axis] = holding->strides[axis] * element_bytes;
            piece->offset +=
                (boxes[i].start[axis] - holding->box.start[axis]) * piece->strides[axis];
        }
    }
    draft->dense_offset = side->offset + (holding->origin + range.first) * element_bytes;
    draft->dense_bytes =
        draft->piece_count == 0 && holding->dense ? range.count * element_bytes : 0;
    draft->piece_count += count;
    return SV_OK;
}

static int draft_side(struct sv_flight *flight, struct sv_range block, struct draft *draft)
{
    int status = SV_OK;
    for (size_t i = 0; i < draft->side->count && status == SV_OK; i++)
        status = draft_holding(flight, &draft->side->holdings[i], block, draft);
    return status;
}

/* Give the pieces their key, or their place in a payload. */
static void finish_draft(struct sv_request *request, struct draft *draft, struct sv_piece *pieces)
{
    if (draft->piece_count == 0)
        return;
    const struct sv_peer_info *server = sv_member_peer_info(
        &request->flight->task->node->member, sv_peer(SV_ROLE_SERVER, request->server));
    struct sv_key key = { 0 };
    const struct sv_region *region = draft->side->region;
    bool gets_mapped = region->memfd >= 0 && sv_link_maps(link_of(request));
    if (draft->dense_bytes <= (gets_mapped ? MAPPED_INLINE_BYTES : SV_INLINE_BYTES) &&
        !region->on_gpu && server->gpu == NULL)
        draft->inline_bytes = (uint32_t)draft->dense_bytes;
    if (draft->inline_bytes == 0)
        sv_link_offer(link_of(request), draft->side->region, &key);
    request->lends |= key.direct != 0;
    request->lends_output |=
        key.direct != 0 && draft->side->terms == 0 && region == request->flight->out.region;
    request->flight->is_served |= draft->inline_bytes == 0 && !gets_mapped;
    for (size_t i = 0; i < draft->piece_count; i++) {
        pieces[i].key = key;
        pieces[i].is_inline = draft->inline_bytes > 0;
        pieces[i].offset -= draft->inline_bytes > 0 ? draft->dense_offset : 0;
    }
}

static void describe_round(const struct sv_flight *flight, uint64_t block,
                           struct sv_post_record *record)
{
    const struct sv_form *form = &flight->form;
    *record = (struct sv_post_record){
        .round = { .context = flight->sequence->id, .number = flight->number, .block = block },
        .shape = form->shape,
        .range = sv_blocks_range(&form->blocks, block),
        .shard_offset = sv_blocks_place(&form->blocks, block) * sv_dtype_size(form->dtype),
        .action = flight->action,
        .op = SV_OP_COPY,
        .dtype = form->dtype,
        .is_bulk = flight->task->bytes >= BULK_BYTES,
        .is_committed = flight->is_committed,
        .step = flight->step,
        .hyper = flight->hyper,
    };
    if (flight->gives != NULL) {
        const struct sv_flight *lead = flight->lead != NULL ? flight->lead : flight;
        record->set_size = lead->set_size;
        record->set_steps = lead->set_steps;
        record->op = flight->gives->op;
        record->terms = flight->gives->terms;
        record->agreement = flight->gives->agreement;
        memcpy(record->text, flight->gives->text, sizeof(record->text));
    }
}

int sv_request_post(struct sv_flight *flight, const struct sv_side *in, const struct sv_side *out,
                    struct sv_share *share)
{
    struct sv_buffer *drafted = &flight->task->node->pieces;
    uint64_t block = flight->blocks_posted;
    int server = sv_flight_server(flight, block);
    if (sv_flight_cut_off(flight, server))
        return sv_fail_with(flight->task->node->contacts[server].why_lost);
    struct sv_range range = sv_blocks_range(&flight->form.blocks, block);
    struct draft input = { .side = in }, output = { .side = out };
    sv_buffer_consume(drafted, sv_buffer_bytes(drafted));
    int status = draft_side(flight, range, &input);
    if (status == SV_OK)
        status = draft_side(flight, range, &output);
    /* A pull that takes nothing at all still asks one server, whether its version exists. */
    bool needless = flight->action == SV_PULL && output.piece_count == 0 &&
                    (flight->has_posted || block + 1 < flight->form.blocks.count);
    struct sv_request *request = NULL;
    if (status == SV_OK && !needless)
        status = request_open(flight, server, &request);
    flight->blocks_posted += status == SV_OK;
    if (request == NULL)
        return status;
    flight->has_posted = true;
    request->share = share;

    size_t piece_bytes = sv_buffer_bytes(drafted);
    struct sv_piece *pieces = (void *)sv_buffer_data(drafted);
    finish_draft(request, &input, pieces);
    finish_draft(request, &output, input.piece_count > 0 ? pieces + input.piece_count : pieces);
    request->inline_bytes = output.inline_bytes;
    if (output.inline_bytes > 0)
        request->inline_out = out->region->base + output.dense_offset;
    struct sv_post_record *record = sv_link_record(
        link_of(request), SV_RECORD_POST, sizeof(*record) + piece_bytes + input.inline_bytes);
    if (record == NULL)
        return SV_OK; /* the link's end will close the request */
    describe_round(flight, block, record);
    record->request_id = request->request_id;
    record->piece_count = (uint32_t)(input.piece_count + output.piece_count);
    record->in_bytes = input.inline_bytes;
    record->out_bytes = output.inline_bytes;
    if (piece_bytes > 0)
        memcpy(record->pieces, pieces, piece_bytes);
    if (input.inline_bytes > 0)
        memcpy(record->pieces + record->piece_count, in->region->base + input.dense_offset,
               input.inline_bytes);
    return SV_OK;
}

static void take_progress(struct sv_flight *flight, const struct sv_answer_record *answer)
{
    const struct sv_progress *progress = (const void *)(answer + 1);
    if (answer->version <= flight->number)
        return;
    flight->number = answer->version;
    flight->step = progress->steps;
    flight->hyper = progress->hyper;
}

int sv_request_take_answer(struct sv_node *node, const void *data, size_t bytes)
{
    const struct sv_answer_record *answer = data;
    struct sv_request *request = NULL;
    if (bytes >= sizeof(*answer))
        request = sv_index_find(&node->requests_by_request_id, &answer->request_id,
                                sizeof(answer->request_id));
    if (request != NULL && request->reply != NULL && !answer->failed && bytes > sizeof(*answer)) {
        request->inline_bytes = bytes - sizeof(*answer);
        request->inline_out = sv_buffer_grow(request->reply, request->inline_bytes);
        if (request->inline_out == NULL)
            return sv_error_status();
    }
    if (request == NULL || (!answer->failed && bytes != sizeof(*answer) + request->inline_bytes))
        return sv_record_refuse(SV_RECORD_ANSWER, bytes);
    if (answer->failed) {
        sv_fault_raise(data, bytes, sizeof(*answer));
    } else if (request->recalls) {
        take_progress(request->flight, answer);
    } else {
        if (request->inline_bytes > 0)
            memcpy(request->inline_out, answer + 1, request->inline_bytes);
        if (request->flight->stage == SV_STAGE_PINNING)
            request->flight->number = sv_max(request->flight->number, answer->version);
        node->stats.pushed_bytes += answer->taken_bytes;
        node->stats.pulled_bytes += answer->given_bytes;
    }
    request_close(request,
                  answer->failed != 0 || (request->lends_output &&
                                          sv_span_check_attached(&request->flight->out) != SV_OK));
    return SV_OK;
}

void sv_requests_cancel(struct sv_flight *flight)
{
    struct sv_node *node = flight->task->node;
    struct sv_request *request;
    DL_FOREACH(flight->requests, request) {
        if (request->answer_by_ns != 0)
            continue;
        struct sv_note note = { .request_id = request->request_id };
        sv_fault_send(link_of(request), SV_RECORD_CANCEL, &note, sizeof(note));
        request->answer_by_ns = sv_deadline_ns(node->member.settings.heartbeat_ms);
        DL_APPEND2(node->cancelled, request, prev_cancelled, next_cancelled);
    }
}

static void put_on_loan(struct sv_request *request)
{
    struct sv_flight *flight = request->flight;
    bool has_input_back = sv_span_take_back(&flight->in);
    bool has_output_back = sv_span_take_back(&flight->out);
    if (flight->narrowed != NULL)
        flight->narrowed->on_loan = true;
    if (request->share != NULL && request->share->scratch != NULL)
        request->share->scratch->on_loan = true;
    if (!(has_input_back && has_output_back) && flight->task->borrower == SV_UNSET)
        flight->task->borrower = request->server;
}

void sv_requests_lose(struct sv_node *node, int server)
{
    struct sv_link *link = node->contacts[server].link;
    struct sv_request *request, *next;
    DL_FOREACH_SAFE2(node->requests, request, next, next_of_all) {
        if (request->server != server)
            continue;
        if (request->lends && sv_link_on_loan(link))
            put_on_loan(request);
        request_close(request, true);
    }
}

bool sv_requests_poll(struct sv_node *node)
{
    const struct sv_request *oldest = node->cancelled;
    if (oldest == NULL)
        return false;
    if (sv_now_ns() < oldest->answer_by_ns) {
        sv_runtime_wake_at(node->member.runtime, oldest->answer_by_ns);
        return false;
    }
    sv_error_init(sv_error_last(), SV_EPEERLOST,
                  "server %d left a cancel unanswered for %g s, and was cut off", oldest->server,
                  (double)node->member.settings.heartbeat_ms / 1000);
    sv_error_blame(sv_error_last(), sv_peer(SV_ROLE_SERVER, oldest->server));
    sv_link_close(link_of(oldest), sv_error_last());
    return true;
}
