#include "tests/support/fake_program.h"

#include <string.h>

#include "src/runtime/runtime.h"

#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_SEQ_CST)
#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_SEQ_CST)

struct state {
    uint64_t calls;
    uint32_t turn;
    bool has_failed;
    char *fetched;
};

/* A doorbell's signal, or one slot's half of it. */
static void *signal_of(const struct fake_run *run, const struct sv_program_action *action,
                       uint32_t slot, uint64_t left)
{
    uint64_t *word = action->bells.first + (uint64_t)__builtin_ctzll(left) * action->bells.stride;
    return (uint16_t *)run->reach(word, sizeof(*word)) + slot;
}

static void signal_all(const struct fake_run *run, const struct sv_program_action *action,
                       uint32_t slot, uint32_t signal)
{
    for (uint64_t left = action->bells.mask; left != 0; left &= left - 1)
        if (action->slotted != SV_SLOTTED_NO)
            STORE(*(uint16_t *)signal_of(run, action, slot, left), signal);
        else
            STORE(*(uint32_t *)signal_of(run, action, slot, left), signal);
}

static bool await(const struct fake_run *run, const struct sv_program_action *action, uint32_t slot,
                  struct state *state)
{
    uint64_t alarm = LOAD(*run->program.alarm);
    bool is_due = alarm != 0 && alarm <= state->calls, fails = is_due;
    for (uint64_t left = action->bells.mask; left != 0 && !is_due; left &= left - 1) {
        union sv_doorbell *bell = signal_of(run, action, 0, left);
        uint32_t signal = action->slotted != SV_SLOTTED_NO
                              ? LOAD(*(uint16_t *)signal_of(run, action, slot, left))
                              : LOAD(bell->signal);
        uint32_t failed = LOAD(bell->failed);
        if (signal == 0 && failed == 0)
            return false;
        fails |= signal != action->bells.signal || failed != 0;
    }
    signal_all(run, action, slot, 0);
    state->has_failed = fails;
    if (fails)
        STORE(run->program.report->failed, state->calls);
    return true;
}

static void copy(const struct fake_run *run, const struct sv_program_action *action,
                 uint64_t offset, char *fetched)
{
    const struct sv_gpu_copy *what = &action->copy;
    uint64_t bytes = what->run_bytes, to_offset = action->slotted == SV_SLOTTED_TARGET ? offset : 0;
    char *to = what->to != NULL ? (char *)what->to + to_offset : fetched;
    const char *from = what->from != NULL ? (const char *)what->from + offset - to_offset : fetched;
    for (uint64_t row = 0; row < what->rows; row++)
        memcpy(run->reach(to + row * what->to_stride, bytes),
               run->reach(from + row * what->from_stride, bytes), bytes);
}

static void add(const struct fake_run *run, const struct sv_program_sum *sum, uint64_t offset)
{
    uint64_t bytes = sum->count * sv_dtype_size(sum->dtype);
    struct sv_operand in[UINT8_MAX], out = { run->reach(sum->out, bytes), 0, sum->dtype };
    for (uint32_t i = 0; i < sum->term_count; i++) {
        const char *term = i == sum->own ? sum->own_term
                                         : sum->terms + offset + (i - (i > sum->own)) * sum->stride;
        in[i] = (struct sv_operand){ run->reach(term, bytes), 0, sum->dtype };
    }
    struct sv_reduction reduction = { .dtype = sum->dtype,
                                      .op = sum->op,
                                      .divisor = sum->divisor,
                                      .rows = 1,
                                      .run = sum->count,
                                      .in_count = sum->term_count,
                                      .out_count = 1,
                                      .in = in,
                                      .out = &out };
    sv_reduce_cpu(sv_isa_best(), &reduction);
}

static void fill(const struct fake_run *run, const struct sv_program_guard *guard)
{
    for (uint64_t row = 0; row <= guard->repeats; row++) {
        char *data = run->reach((char *)guard->data + row * guard->stride, guard->bytes);
        for (uint64_t at = 0; at < guard->bytes; at += sizeof(guard->pattern))
            memcpy(data + at, &guard->pattern, sv_min(guard->bytes - at, sizeof(guard->pattern)));
    }
}

static bool act(const struct fake_run *run, const struct sv_program_action *action)
{
    struct state *state = run->reach(run->program.state, SV_PROGRAM_STATE_BYTES);
    struct sv_program_report *report = run->reach(run->program.report, sizeof(*report));
    bool works = !state->has_failed;
    uint32_t slot = action->slotted != SV_SLOTTED_NO ? (action->turn + state->turn) % 2 : 0;
    uint64_t offset = slot * run->program.slot_bytes;
    if (action->kind == SV_ACTION_BEGIN) {
        for (int i = 0; i < SV_CALL_NOTE_WORDS && works; i++)
            STORE(report->note[i], action->note[i]);
        STORE(report->begun, ++state->calls);
    } else if (action->kind == SV_ACTION_END) {
        STORE(report->ended, state->calls);
        state->turn += action->turn;
        if (action->ticket != 0) {
            STORE(*(works ? &report->good_ticket : &report->failed_ticket), action->ticket);
            STORE(report->passed, action->ticket);
        }
    } else if (action->kind == SV_ACTION_AWAIT && works) {
        return await(run, action, slot, state);
    } else if (action->kind == SV_ACTION_SIGNAL && works) {
        signal_all(run, action, slot, action->bells.signal);
    } else if (action->kind == SV_ACTION_COPY && works && !run->is_hollow) {
        copy(run, action, offset, state->fetched);
    } else if (action->kind == SV_ACTION_FETCH && works) {
        state->fetched = *(char **)run->reach(action->address, sizeof(char *));
    } else if (action->kind == SV_ACTION_SUM && works && !run->is_hollow) {
        add(run, &action->sum, offset);
    } else if (action->kind == SV_ACTION_GUARD && !works && !run->is_hollow) {
        fill(run, &action->guard);
    }
    return true;
}

bool fake_run_advance(void *argument)
{
    struct fake_run *run = argument;
    while (run->next < run->program.count && act(run, &run->program.actions[run->next]))
        run->next++;
    return run->next == run->program.count;
}
