/* Programs: lists of waits, copies, reductions and signals that one kernel runs.
 *
 * One launch costs the host 4 us, however much it does. And where streams share a hardware queue,
 * a kernel that waits holds up the others only if more work follows it on its own stream.
 *
 * A program holds only constants, so a graph can replay it. Programs that share a state run one at
 * a time, and make up numbered calls: each call has a BEGIN and an END, and may span launches.
 *
 * A call *fails* at a wait that finds a failed doorbell, a signal other than the one expected, or
 * an alarm that is due. From then on, for good, the state's programs do only what BEGIN, GUARD and
 * END say of that case. So a stream that has been released sends nothing more. */
#ifndef SV_KERNELS_PROGRAM_H
#define SV_KERNELS_PROGRAM_H

#include "src/kernels/reduce.h"

SV_BEGIN_DECLS

/* rows runs of run_bytes each, between any two of GPU and pinned host memory. */
struct sv_gpu_copy {
    void *to;
    const void *from;
    uint64_t run_bytes, rows, to_stride, from_stride;
};

#define SV_CALL_NOTE_WORDS 4

/* What the stream tells the host, in pinned memory. It starts zeroed. Calls count from 1. */
struct sv_program_report {
    uint64_t begun, ended;               /* how many calls have */
    uint64_t note[SV_CALL_NOTE_WORDS];   /* of the last that began before any had failed */
    uint64_t failed;                     /* the first call that has, or 0 */
    uint64_t good_ticket, failed_ticket; /* of the last call that had one and ended so */
    uint32_t passed, unused; /* the lower half of either, for another stream to wait at */
};

/* GPU memory for the kernel alone. It starts zeroed. */
#define SV_PROGRAM_STATE_BYTES 256

/* Doorbells (see runtime.h) in pinned memory: for each bit i of the mask, first[i * stride]. */
struct sv_bell_set {
    uint64_t *first;
    uint64_t mask;
    uint32_t stride;
    uint32_t signal; /* odd, so that it opens a doorbell */
};

/* A reduction with the bits of reduce.h, of adjacent elements of one dtype. Term `own` is at
 * own_term, and the others are in order at `terms`, stride bytes apart. */
struct sv_program_sum {
    void *out; /* the same elements as a term, or apart from all */
    const char *terms, *own_term;
    uint64_t stride, count;
    uint8_t term_count, own;
    uint8_t dtype, op;
    uint8_t divisor;                /* for SV_OP_AVG; 1 leaves the sum */
    uint8_t combine, element_bytes; /* for the launcher to set */
};

/* Floating-point elements, to be made NaN. */
struct sv_program_guard {
    void *data;
    uint64_t bytes;
    uint64_t pattern;         /* from sv_dtype_nan */
    uint64_t repeats, stride; /* how many more runs of those bytes follow, and how far apart */
};

enum sv_action_kind {
    SV_ACTION_BEGIN,  /* count a call, and report it; with its note unless one has failed */
    SV_ACTION_AWAIT,  /* look at the alarm; wait until the doorbells are open, and close them */
    SV_ACTION_SIGNAL, /* store the signal in the doorbells. Whoever sees it sees earlier writes */
    SV_ACTION_COPY,   /* at any alignment. The host or another GPU may have written the source */
    SV_ACTION_FETCH,  /* read an address from pinned memory, for a later copy's side that is NULL */
    SV_ACTION_SUM,
    SV_ACTION_GUARD, /* only after a failure */
    SV_ACTION_END,   /* report the call's end, also after a failure; and the ticket unless 0 */
};

/* Calls may take turns at two slots, of which each has half of a doorbell's signal and a place of
 * its own in memory. A graph cannot know whose turn it is, so the state does. */
enum sv_slotted {
    SV_SLOTTED_NO,
    SV_SLOTTED,        /* the doorbells, a copy's source, or a sum's other terms */
    SV_SLOTTED_TARGET, /* a copy's */
};
#define SV_SLOT_SIGNAL_BITS 16

struct sv_program_action {
    uint8_t kind;
    bool is_beside; /* a copy or sum that may run together with the one just before it */
    /* For the launcher to set: how many thread blocks share it. With 0, the one block that ran the
     * action before it goes on to this. */
    uint16_t parts;
    uint8_t slotted;
    /* A slotted action has slot (turn + the state's turn) % 2. An END adds it to the state's. */
    uint8_t turn;
    union {
        uint64_t note[SV_CALL_NOTE_WORDS];
        struct sv_bell_set bells;
        struct sv_gpu_copy copy;
        struct sv_program_sum sum;
        struct sv_program_guard guard;
        uint64_t ticket;
        char *const *address;
    };
};

#define SV_PROGRAM_ACTIONS 72 /* so that a program fits in a kernel's 4 KiB of arguments */

struct sv_program {
    void *state;
    struct sv_program_report *report;
    const uint64_t *alarm; /* pinned: the first call that is to fail, or 0 */
    uint64_t slot_bytes;   /* from the first slot's memory to the second's */
    uint32_t max_blocks;   /* each keeps a multiprocessor from other work, also in a wait */
    uint32_t count;
    uint32_t parts; /* for the launcher to set: those of all actions */
    struct sv_program_action actions[SV_PROGRAM_ACTIONS];
};

SV_END_DECLS

#endif
