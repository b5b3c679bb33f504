/* The seeds of fuzz_server: what workers would send about one tensor of the sample checkpoint. */
#include <shardvan/store.h>

#include "ps/peer/protocol.h"
#include "tests/fuzz/fuzz.h"
#include "tests/fuzz/steps.h"

#define NAME "sgd.weight"
#define GENERATION 1728141960008740
#define TENSOR 1
#define ELEMENTS 15
#define TENSOR_BYTES (ELEMENTS * sizeof(float))

static const struct sv_shape shape = { 2, { 3, 5 } };
static const struct sv_rule sgd = { .kind = SV_SGD,
                                    .states = 1,
                                    .hyper = { 0.1, .momentum = 0.9 } };
static struct sv_buffer input;
static uint64_t request_ids;

static void add(int peer, int type, const void *head, size_t head_bytes, const void *tail,
                size_t tail_bytes)
{
    struct step step = { (uint16_t)peer, (uint16_t)type, (uint32_t)(head_bytes + tail_bytes) };
    fuzz_append(&input, &step, sizeof(step));
    fuzz_append(&input, head, head_bytes);
    fuzz_append(&input, tail, tail_bytes);
    fuzz_append(&input, &(uint64_t){ 0 }, sv_round_up(step.bytes, sizeof(step)) - step.bytes);
}

static void add_note(int peer, int type, uint64_t request_id, uint64_t number, uint64_t block)
{
    struct sv_note note = { request_id, { TENSOR, number, block } };
    struct sv_fault fault = { .status = SV_ECANCELED };
    add(peer, type, &note, sizeof(note), &fault, sizeof(fault));
}

static void begin(bool maps, uint32_t keep, bool trains)
{
    fuzz_append(&input, &(uint64_t){ maps }, sizeof(uint64_t));
    for (int peer = 0; peer < STEP_PEERS; peer++)
        add_note(peer, SV_RECORD_HELLO, 0, 0, 0);
    struct sv_declare_record record = { .context = TENSOR,
                                        .set = TENSOR,
                                        .shard_bytes = TENSOR_BYTES,
                                        .rule = trains ? sgd : (struct sv_rule){ 0 },
                                        .dtype = SV_FLOAT32,
                                        .keep = keep,
                                        .name_bytes = strlen(NAME) };
    add(0, SV_RECORD_DECLARE, &record, offsetof(struct sv_declare_record, writers), NAME,
        strlen(NAME));
}

/* Worker 0 gives its input inline. */
static void add_post(int peer, enum sv_action action, uint64_t number, uint64_t step)
{
    struct {
        struct sv_piece pieces[2];
        float payload[ELEMENTS];
    } tail = { 0 };
    struct sv_post_record record = { .request_id = ++request_ids,
                                     .round = { TENSOR, number, 0 },
                                     .shape = shape,
                                     .range = { 0, ELEMENTS },
                                     .action = action,
                                     .op = action == SV_PULL ? SV_OP_COPY : SV_OP_SUM,
                                     .dtype = SV_FLOAT32,
                                     .piece_count = action == SV_PULL ? 1 : 2,
                                     .terms = 2,
                                     .step = step,
                                     .hyper = sgd.hyper,
                                     .in_bytes = peer == 0 ? TENSOR_BYTES : 0 };
    for (uint32_t i = 0; i < record.piece_count; i++)
        tail.pieces[i] = (struct sv_piece){ .box.size = { 3, 5 },
                                            .strides = { 5 * sizeof(float), sizeof(float) },
                                            .terms = i,
                                            .order = (uint32_t)peer,
                                            .dtype = SV_FLOAT32,
                                            .is_inline = i == 1 && peer == 0,
                                            .key = { .bytes = TENSOR_BYTES, .direct = true } };
    add(peer, SV_RECORD_POST, &record, sizeof(record), &tail,
        record.piece_count * sizeof(struct sv_piece) + record.in_bytes);
}

static void add_round(uint64_t number, uint64_t step)
{
    for (int peer = 0; peer < 2; peer++)
        add_post(peer, SV_PUSH_PULL, number, step);
    for (int peer = 0; peer < 2; peer++)
        add_note(peer, SV_RECORD_COMMIT, ++request_ids, number, 1);
}

static void add_errand(enum sv_errand_kind kind, uint64_t version)
{
    struct sv_errand_record record = { ++request_ids, GENERATION, kind, .entry_count = 1,
                                       .windows = 1 };
    struct {
        struct sv_errand_entry entry;
        char folder[8], name[sizeof(NAME)];
    } tail = { { TENSOR, version, shape, .has_state = true,
                 .saved_elements = sv_shape_elements(&shape), .name_offset = 8 },
               "folder",
               NAME };
    add(0, SV_RECORD_ERRAND, &record, sizeof(record), &tail, sizeof(tail));
}

void fuzz_write_seeds(void)
{
    begin(true, 0, false);
    add_post(0, SV_PUSH_PULL, 1, 0);
    add_note(0, SV_RECORD_EXPLAIN, request_ids, 1, 0);
    add_post(1, SV_PUSH_PULL, 1, 0);
    add_note(1, SV_RECORD_ABANDON, 0, 2, 0);
    fuzz_seed("transient", FUZZ_TAKEN, &input);

    begin(false, 2, false);
    add_note(2, SV_RECORD_PIN, 99, 0, 0);
    add_round(1, 0);
    add_post(2, SV_PULL, 1, 0);
    add_note(2, SV_RECORD_UNPIN, 99, 0, 0);
    add_post(2, SV_PULL, 2, 0);
    add_note(2, SV_RECORD_CANCEL, request_ids, 0, 0);
    fuzz_seed("stored", FUZZ_TAKEN, &input);

    begin(false, 1, false);
    add_post(0, SV_PUSH_PULL, 1, 0);
    add(1, STEP_CUT, NULL, 0, NULL, 0);
    add_note(1, SV_RECORD_RESUME, 1, 0, 0);
    add_note(1, SV_RECORD_FORGO, 0, 1, 0);
    add_note(0, SV_RECORD_RECOVER, 0, 1, 0);
    add_note(0, SV_RECORD_RECALL, ++request_ids, 0, 0);
    fuzz_seed("resumed", FUZZ_TAKEN, &input);

    begin(true, 2, true);
    add_errand(SV_ERRAND_STAGE, 1);
    add_errand(SV_ERRAND_ADOPT, 1);
    add_round(2, 1);
    add_errand(SV_ERRAND_SAVE, 2);
    fuzz_seed("trained", FUZZ_TAKEN, &input);

    begin(true, 0, false);
    add_post(0, SV_PUSH_PULL, SV_EPOCH_ROUNDS, 0);
    fuzz_seed("post-of-an-epoch-to-come", FUZZ_TAKEN, &input);
}
