/* Bounce buffers: their pool, and the stream work that fills and empties them. */
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>
#include <utlist.h>

#include "ps/collective/message.h"

#define BATCH_BOUNCES 128
#define COPY_BLOCKS 32 /* enough to fill NVLink */
#define MARK 1         /* the number that is rung */

struct sv_bounce_batch {
    struct sv_bounce bounces[BATCH_BOUNCES];
    void *states;
    struct sv_bounce_batch *next;
};

/* Whole pages, so that taking one back from a peer that has stopped affects no other. */
static int allocate_pinned(const struct sv_member *member, uint64_t bytes,
                           struct sv_allocation **allocation_p)
{
    return sv_allocation_new_unlocking(member->transport, SV_HEAP_PINNED,
                                       sv_round_up(sv_max(bytes, 1), (uint64_t)getpagesize()),
                                       allocation_p);
}

/* Without the lock. */
static int open_on_gpu(struct sv_messages *messages, struct sv_bounce_batch *batch)
{
    struct sv_gpu *gpu = messages->member->gpu;
    void *opened = NULL, *none = NULL;
    if (messages->stream == NULL)
        SV_TRY(gpu->ops->stream_open(gpu, &opened));
    if (opened != NULL && !atomic_compare_exchange_strong(&messages->stream, &none, opened))
        gpu->ops->stream_close(gpu, opened);
    return gpu->ops->alloc(gpu, (uint64_t)BATCH_BOUNCES * SV_PROGRAM_STATE_BYTES, &batch->states);
}

static int add_batch(struct sv_messages *messages)
{
    const struct sv_member *member = messages->member;
    struct sv_bounce_batch *batch;
    struct sv_allocation *pinned = NULL;
    SV_TRY(sv_calloc(&batch, 1));
    int status = allocate_pinned(member, BATCH_BOUNCES * sizeof(struct sv_bounce_bells), &pinned);
    if (status == SV_OK) {
        sv_runtime_unlock(member->runtime);
        status = open_on_gpu(messages, batch);
        sv_runtime_lock(member->runtime);
    }
    if (status != SV_OK) {
        sv_allocation_free(member->transport, pinned);
        free(batch);
        return status;
    }
    struct sv_bounce_bells *bells = memset(pinned->data, 0, pinned->bytes);
    for (size_t i = 0; i < BATCH_BOUNCES; i++) {
        struct sv_bounce *bounce = &batch->bounces[i];
        bounce->messages = messages;
        bounce->bells = &bells[i];
        bounce->state = (char *)batch->states + i * SV_PROGRAM_STATE_BYTES;
        DL_APPEND(messages->idle, bounce);
    }
    LL_PREPEND(messages->batches, batch);
    return SV_OK;
}

int sv_bounce_take(struct sv_messages *messages, const struct sv_message_end *end_or_null,
                   struct sv_bounce **bounce_p)
{
    struct sv_allocation *buffer = NULL;
    if (end_or_null != NULL)
        SV_TRY(allocate_pinned(messages->member, end_or_null->bytes, &buffer));
    int status = messages->idle == NULL ? add_batch(messages) : SV_OK;
    if (status != SV_OK) {
        sv_allocation_free(messages->member->transport, buffer);
        return status;
    }
    struct sv_bounce *bounce = *bounce_p = messages->idle;
    DL_DELETE(messages->idle, bounce);
    bounce->buffer = buffer;
    bounce->bells->place = buffer != NULL ? buffer->data : NULL;
    messages->held_bytes += buffer != NULL ? buffer->bytes : 0;
    return SV_OK;
}

void sv_bounce_drop_buffer(struct sv_bounce *bounce)
{
    struct sv_messages *messages = bounce->messages;
    messages->held_bytes -= bounce->buffer != NULL ? bounce->buffer->bytes : 0;
    sv_allocation_free(messages->member->transport, bounce->buffer);
    bounce->buffer = NULL;
}

void sv_bounce_give_back(struct sv_bounce *bounce)
{
    if (bounce == NULL)
        return;
    sv_bounce_drop_buffer(bounce);
    if (bounce->is_spoiled)
        return;
    bounce->is_zeroed &= sv_doorbell_quiet(&bounce->bells->ready); /* a program's failure lasts */
    bounce->bells->mark = bounce->bells->ready = (union sv_doorbell){ 0 };
    DL_APPEND(bounce->messages->idle, bounce);
}

/* The doorbells go with the transport's heap. */
void sv_bounces_close(struct sv_messages *messages)
{
    struct sv_gpu *gpu = messages->member->gpu;
    struct sv_bounce_batch *batch, *next;
    LL_FOREACH_SAFE(messages->batches, batch, next) {
        gpu->ops->free(gpu, batch->states);
        for (size_t i = 0; i < BATCH_BOUNCES; i++)
            if (batch->bounces[i].event != NULL)
                gpu->ops->event_close(gpu, batch->bounces[i].event);
        free(batch);
    }
    if (messages->stream != NULL)
        gpu->ops->stream_close(gpu, messages->stream);
}

bool sv_bounce_has_copied(const struct sv_bounce *bounce)
{
    const struct sv_program_report *report = &bounce->bells->report;
    return __atomic_load_n(&report->good_ticket, __ATOMIC_ACQUIRE) == bounce->ticket ||
           __atomic_load_n(&report->failed_ticket, __ATOMIC_ACQUIRE) == bounce->ticket;
}

/* The kernel of the last copy may still use the state for a moment after it has given its ticket.
 */
static int prepare_state(struct sv_bounce *bounce, void *stream)
{
    struct sv_gpu *gpu = bounce->messages->member->gpu;
    SV_TRY(bounce->event != NULL ? gpu->ops->stream_wait_event(gpu, stream, bounce->event)
                                 : gpu->ops->event_open(gpu, &bounce->event));
    if (!bounce->is_zeroed)
        SV_TRY(gpu->ops->zero(gpu, stream, bounce->state, SV_PROGRAM_STATE_BYTES));
    bounce->is_zeroed = true;
    return SV_OK;
}

int sv_bounce_prepare_for_graph(struct sv_bounce *bounce)
{
    struct sv_gpu *gpu = bounce->messages->member->gpu;
    SV_TRY(prepare_state(bounce, bounce->messages->stream));
    return gpu->ops->stream_sync(gpu, bounce->messages->stream);
}

static void start_writer(struct sv_writer *writer, const struct sv_bounce *bounce,
                         enum sv_waiting waiting, void *stream)
{
    sv_writer_start(writer, &(struct sv_writer_spec){ .gpu = bounce->messages->member->gpu,
                                                      .stream = stream,
                                                      .waiting = waiting,
                                                      .state = bounce->state,
                                                      .report = &bounce->bells->report,
                                                      .alarm = &bounce->bells->alarm,
                                                      .max_blocks = COPY_BLOCKS });
}

static void add_bell(struct sv_writer *writer, enum sv_action_kind kind, union sv_doorbell *bell,
                     uint32_t signal)
{
    struct sv_bell_set bells = { .first = (uint64_t *)bell, .mask = 1, .signal = signal };
    sv_writer_add(writer, &(struct sv_program_action){ kind, .bells = bells });
}

int sv_bounce_enqueue_copy(struct sv_bounce *bounce, const struct sv_message_end *end,
                           enum sv_copy_kind kind, enum sv_waiting waiting, void *stream)
{
    struct sv_gpu *gpu = bounce->messages->member->gpu;
    char *place = kind != SV_COPY_WHEN_READY ? bounce->bells->place : NULL;
    struct sv_gpu_copy copy = { .to = end->is_receive ? end->data : place,
                                .from = end->is_receive ? place : end->data,
                                .run_bytes = end->bytes,
                                .rows = 1 };
    struct sv_program_guard guard = { end->data, end->bytes, .pattern = sv_dtype_nan(end->dtype) };
    struct sv_writer writer;
    start_writer(&writer, bounce, waiting, stream);
    if (kind == SV_COPY_IN_GRAPH)
        sv_writer_add(&writer, &(struct sv_program_action){ .kind = SV_ACTION_BEGIN });
    else
        SV_TRY(prepare_state(bounce, stream));
    if (kind != SV_COPY_AT_ONCE)
        add_bell(&writer, SV_ACTION_AWAIT, &bounce->bells->ready, SV_DOORBELL_OPEN);
    if (place == NULL)
        sv_writer_add(&writer, &(struct sv_program_action){ SV_ACTION_FETCH,
                                                            .address = &bounce->bells->place });
    sv_writer_add(&writer, &(struct sv_program_action){ SV_ACTION_COPY, .copy = copy });
    if (kind != SV_COPY_AT_ONCE && end->is_receive)
        sv_writer_add(&writer, &(struct sv_program_action){ SV_ACTION_GUARD, .guard = guard });
    sv_writer_add(&writer,
                  &(struct sv_program_action){ SV_ACTION_END, .ticket = ++bounce->ticket });
    SV_TRY(sv_writer_flush(&writer));
    return gpu->ops->event_record(gpu, bounce->event, stream);
}

int sv_bounce_enqueue_mark(struct sv_bounce *bounce, struct sv_bounce *gate,
                           enum sv_waiting waiting, void *stream)
{
    if (gate == NULL)
        return sv_doorbell_ring(bounce->messages->member->runtime, &bounce->bells->mark, stream,
                                MARK);
    struct sv_writer writer;
    start_writer(&writer, gate, waiting, stream);
    add_bell(&writer, SV_ACTION_AWAIT, &gate->bells->ready, SV_DOORBELL_OPEN);
    add_bell(&writer, SV_ACTION_SIGNAL, &bounce->bells->mark, MARK << 1 | SV_DOORBELL_OPEN);
    return sv_writer_flush(&writer);
}
