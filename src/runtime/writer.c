/* Writing programs, and launching them around the waits that a kernel must not make. */
#include <sched.h>

#include "src/base/interrupt.h"
#include "src/runtime/internal.h"

#define YIELDING_NS (200 * SV_NS_PER_US)
#define NAP_NS (50 * SV_NS_PER_US)

void sv_writer_start(struct sv_writer *writer, const struct sv_writer_spec *spec)
{
    struct sv_program *program = &writer->program;
    writer->spec = *spec;
    writer->status = SV_OK;
    program->state = spec->state;
    program->report = spec->report;
    program->alarm = spec->alarm;
    program->max_blocks = spec->max_blocks;
    program->slot_bytes = spec->slot_bytes;
    program->count = 0;
}

int sv_writer_flush(struct sv_writer *writer)
{
    struct sv_gpu *gpu = writer->spec.gpu;
    if (writer->status == SV_OK && writer->program.count > 0)
        writer->status = gpu->ops->run_program(gpu, writer->spec.stream, &writer->program);
    writer->program.count = 0;
    return writer->status;
}

static int await_on_host(const union sv_doorbell *bell)
{
    uint64_t since_ns = sv_now_ns();
    while (__atomic_load_n(&bell->signal, __ATOMIC_ACQUIRE) == 0 &&
           __atomic_load_n(&bell->failed, __ATOMIC_ACQUIRE) == 0) {
        uint64_t now_ns = sv_now_ns();
        if (now_ns >= sv_interrupt_pause_ns(SV_UNTIL_INTERRUPTED) && sv_interrupted())
            return sv_fail(SV_ETIMEDOUT, "interrupted while it waited for its peers");
        if (now_ns - since_ns < YIELDING_NS)
            sched_yield();
        else
            nanosleep(&(struct timespec){ .tv_nsec = NAP_NS }, NULL);
    }
    return SV_OK;
}

/* Until the stream is idle, a doorbell may be open from its last use. Either slot ends
 * the wait. They are used in turn, so the kernel seldom has to wait on for the other. */
static int await_outside_kernel(struct sv_writer *writer, const struct sv_program_action *action)
{
    const struct sv_bell_set *bells = &action->bells;
    const struct sv_program *program = &writer->program;
    const union sv_doorbell passable = { .signal = SV_DOORBELL_OPEN_SLOTS, .failed = 1 };
    struct sv_gpu *gpu = writer->spec.gpu;
    void *stream = writer->spec.stream;
    /* A call's first wait at a slot is only for the call before it, and so can save a launch. */
    bool comes_first = action->slotted != SV_SLOTTED_NO && program->count == 1 &&
                       program->actions[0].kind == SV_ACTION_BEGIN;
    SV_TRY(comes_first ? writer->status : sv_writer_flush(writer));
    if (writer->spec.waiting == SV_WAIT_ON_HOST)
        SV_TRY(gpu->ops->stream_sync(gpu, stream));
    for (uint64_t left = bells->mask; left != 0; left &= left - 1) {
        uint64_t *word = bells->first + (uint64_t)__builtin_ctzll(left) * bells->stride;
        SV_TRY(writer->spec.waiting == SV_WAIT_ON_HOST
                   ? await_on_host((const union sv_doorbell *)word)
                   : gpu->ops->stream_wait_bits(gpu, stream, word, passable.word));
    }
    return SV_OK;
}

static bool is_empty(const struct sv_program_action *action)
{
    switch (action->kind) {
    case SV_ACTION_SIGNAL:
        return action->bells.mask == 0;
    case SV_ACTION_COPY:
        return action->copy.rows == 0 || action->copy.run_bytes == 0 ||
               action->copy.to == action->copy.from;
    case SV_ACTION_SUM:
        return action->sum.count == 0;
    case SV_ACTION_GUARD:
        return action->guard.bytes == 0 || action->guard.pattern == 0;
    default:
        return false;
    }
}

void sv_writer_add(struct sv_writer *writer, const struct sv_program_action *action)
{
    struct sv_program *program = &writer->program;
    bool waits = action->kind == SV_ACTION_AWAIT;
    if (is_empty(action))
        return;
    if (waits && action->bells.mask != 0 && writer->spec.waiting != SV_WAIT_IN_KERNEL)
        writer->status = await_outside_kernel(writer, action);
    if (program->count == SV_PROGRAM_ACTIONS)
        (void)sv_writer_flush(writer);
    if (program->count == 0 && !waits && action->kind != SV_ACTION_BEGIN)
        program->actions[program->count++] = (struct sv_program_action){ .kind = SV_ACTION_AWAIT };
    struct sv_program_action *added = &program->actions[program->count++];
    *added = *action;
    added->is_beside = added->is_beside && added > program->actions &&
                       added[-1].kind == added->kind &&
                       (added->kind == SV_ACTION_COPY || added->kind == SV_ACTION_SUM);
}
