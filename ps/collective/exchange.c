/* The engine's part in a call between hosts: a round of host memory for each segment.
 *
 * All of a call's rounds take its number. Its first round in the sequence of the whole group is
 * where members that disagree find out, and where one that has failed tells the others. That is the
 * first segment's own round if every member is in it, and else an empty one beside it. */
#include "ps/collective/pipeline.h"

/* One call's rounds, as the only item of an inner task. */
struct exchange {
    struct sv_operation operation;
    struct sv_pipeline *pipeline;
    const struct sv_call *call;
    uint64_t number;           /* of the call in its pipeline */
    struct sv_sequence *whole; /* of all members */
    uint64_t posted, opened;   /* segments whose rounds have begun, and whose results are given */
    struct sv_task *signature, *rounds[SV_RING_SLOTS];
};

/* A collective among some of the group's members, in place. */
struct inner {
    struct sv_round_frame frame;
    enum sv_collective_kind kind;
    enum sv_dtype dtype;
    enum sv_op op;
    uint64_t count;
    char *data;
    /* All have a row, where there are rows. Only the holders have the whole. */
    const int *ranks, *holders;
    int size, holder_count;
    int own, root; /* indices into ranks */
    bool is_holder;
    struct sv_round_weight weight;
};

struct side {
    struct sv_layout *layout;
    char *data;
    uint64_t bytes;
};

static int side_open(const struct inner *inner, enum sv_holder holder, struct side *side)
{
    uint64_t row_bytes = inner->count * sv_dtype_size(inner->dtype);
    uint64_t rows = sv_recipe_of(inner->kind)->member_axes > 0 ? (uint64_t)inner->size : 1;
    struct sv_mesh_axis axis = SV_MESH_AXIS_INIT;
    if (holder == SV_ROOT) {
        *side = (struct side){ NULL, inner->data, inner->own == inner->root ? row_bytes : 0 };
        return sv_layout_mesh(&inner->ranks[inner->root], &axis, 1, &side->layout);
    }
    if (holder == SV_ROWS) {
        *side = (struct side){ NULL, inner->data + (uint64_t)inner->own * row_bytes, row_bytes };
        axis.length = inner->size;
        axis.placement = SV_SHARD;
        return sv_layout_mesh(inner->ranks, &axis, 1, &side->layout);
    }
    *side = (struct side){ NULL, inner->data, inner->is_holder ? rows * row_bytes : 0 };
    axis.length = inner->holder_count;
    axis.placement = holder == SV_TERMS ? SV_PARTIAL : SV_REPLICATE;
    axis.op = holder == SV_TERMS ? inner->op : SV_OP_SUM;
    return sv_layout_mesh(inner->holders, &axis, 1, &side->layout);
}

static int define_sides(struct sv_operation *round, const struct sv_member *member,
                        const struct inner *inner, struct side *in, struct side *out)
{
    const struct sv_recipe *recipe = sv_recipe_of(inner->kind);
    uint64_t shape[] = { (uint64_t)inner->size, inner->count };
    struct sv_sharding sharding;
    SV_TRY(sv_sharding_make(member, inner->dtype, recipe->member_axes + 1,
                            shape + 1 - recipe->member_axes, &sharding));
    SV_TRY(side_open(inner, recipe->in, in));
    SV_TRY(side_open(inner, recipe->out, out));
    struct sv_round_spec spec = { .sequence = inner->frame.sequence,
                                  .sharding = &sharding,
                                  .agreement = inner->frame.agreement,
                                  .agreement_text = inner->frame.text,
                                  .recipe = recipe,
                                  .root = inner->root,
                                  .segment = inner->frame.segment,
                                  .weight = inner->weight,
                                  .region = inner->frame.region };
    struct sv_item item = SV_ITEM_INIT;
    bool has_it = recipe->in == SV_ROOT && in->bytes > 0;
    item.action = out->bytes == 0 || has_it ? SV_PUSH : SV_PUSH_PULL;
    item.in = in->data;
    item.in_bytes = in->bytes;
    item.in_layout = in->layout;
    item.out = out->data;
    item.out_bytes = out->bytes;
    item.out_layout = out->layout;
    return sv_round_define(round, &spec, &item);
}

static int define_inner(struct sv_operation *round, const struct sv_member *member,
                        const struct inner *inner)
{
    struct side in = { 0 }, out = { 0 };
    int status = define_sides(round, member, inner, &in, &out);
    sv_layout_free(in.layout);
    sv_layout_free(out.layout);
    return status;
}

/* The place in the rail of the one who stands for the root's host. */
static int root_in(const struct sv_call *call, const struct sv_group_rail *rail)
{
    const struct sv_group_seat *seats = call->pipeline->hosts.seats;
    int host = seats[call->collective.peer].host, place = 0;
    for (int i = 0; seats[i].host != host || seats[i].place != rail->index; i++)
        place += seats[i].place == rail->index;
    return place;
}

/* The executor of a block divides an average. It adds a mean once for each of its terms, so those
 * are counted in the largest unit that all hosts' sizes have in common. */
static struct sv_round_weight weight_of_host(const struct sv_call *call)
{
    const struct sv_group_hosts *hosts = &call->pipeline->hosts;
    bool is_mean = sv_collective_sends_mean(&call->collective);
    int unit = is_mean ? hosts->rails[true].count : 1;
    return (struct sv_round_weight){ (uint32_t)(hosts->team.count / unit),
                                     (uint32_t)(call->pipeline->group->size / unit), is_mean };
}

static struct inner rail_part(const struct sv_call *call, const struct sv_round_frame *frame,
                              uint64_t segment)
{
    const struct sv_group_hosts *hosts = &call->pipeline->hosts;
    const struct sv_group_rail *rail = &hosts->rails[call->segments.has_rows];
    const struct sv_collective *collective = &call->collective;
    struct inner part = { .frame = *frame,
                          .kind = collective->kind,
                          .dtype = collective->dtype,
                          .op = collective->op,
                          .count = sv_segment_rail_count(call, segment),
                          .data = sv_segment_slot(call, segment),
                          .ranks = rail->ranks,
                          .holders = rail->holders,
                          .size = rail->size,
                          .holder_count = hosts->count,
                          .own = rail->own,
                          .is_holder = hosts->place == rail->index };
    if (part.kind == SV_BROADCAST || part.kind == SV_REDUCE)
        part.root = root_in(call, rail);
    if (sv_recipe_of(part.kind)->in == SV_TERMS)
        part.weight = weight_of_host(call);
    return part;
}

/* The sequence of a segment's round, or NULL if this member has no part in one. */
static struct sv_sequence *sequence_of(const struct exchange *exchange, uint64_t segment)
{
    const struct sv_call *call = exchange->call;
    if (call->segments.is_flat)
        return exchange->whole;
    const struct sv_group_rail *rail = &exchange->pipeline->hosts.rails[call->segments.has_rows];
    return sv_segment_rail_count(call, segment) > 0 ? rail->sequence : NULL;
}

static int start_round(struct exchange *exchange, uint64_t segment, bool is_signature,
                       struct sv_task **task_p)
{
    const struct sv_pipeline *pipeline = exchange->pipeline;
    const struct sv_call *call = exchange->call;
    struct sv_group *group = pipeline->group;
    char text[SV_LAYOUT_TEXT_BYTES];
    struct sv_round_frame frame = { is_signature ? exchange->whole : sequence_of(exchange, segment),
                                    sv_first_segment(exchange->number) + segment, call->signature,
                                    sv_call_format(call, text), .region = call->ring->region };
    if (frame.sequence == NULL)
        return SV_OK;
    struct sv_collective whole = SV_COLLECTIVE_INIT;
    if (is_signature)
        frame.region = NULL;
    else if (call->segments.is_flat && call->ordered.model == NULL)
        whole = sv_segment_flat(group, call, segment);
    struct sv_task *task = sv_group_task_new(group, whole.kind);
    if (task == NULL)
        return sv_fail_memory();
    int status;
    if (call->ordered.model != NULL) {
        status = sv_ordered_define(sv_task_item(task, 0), call, &frame);
    } else if (is_signature || call->segments.is_flat) {
        status = sv_group_define(task, group, &whole, &frame);
    } else {
        struct inner part = rail_part(call, &frame, segment);
        status = define_inner(sv_task_item(task, 0), pipeline->member, &part);
    }
    sv_sequence_skip_to(frame.sequence, pipeline->base + exchange->number - 1);
    return sv_task_start_within(task, status, &exchange->operation, task_p);
}

/* Whatever the others have posted, they find this at its first block. */
static void abandon(struct sv_group *group, const struct inner *empty, uint64_t number,
                    const struct sv_error *why)
{
    SV_KEEP_LAST_ERROR;
    struct sv_task *task = sv_group_task_new(group, SV_ALL_REDUCE);
    if (task == NULL)
        return;
    int status = define_inner(sv_task_item(task, 0), group->groups->member, empty);
    sv_sequence_skip_to(empty->frame.sequence, number - 1);
    if (sv_task_start_within(task, status, NULL, NULL) == SV_OK)
        sv_task_fail(task, why);
}

static struct inner empty_round(struct sv_sequence *sequence, uint64_t segment, const int *ranks,
                                int size)
{
    return (struct inner){ .frame = { sequence, .segment = segment },
                           .ranks = ranks,
                           .holders = ranks,
                           .size = size,
                           .holder_count = size };
}

void sv_exchange_abandon(struct sv_group *group, uint64_t number, uint64_t segment,
                         const struct sv_error *why)
{
    SV_KEEP_LAST_ERROR;
    struct inner empty = empty_round(NULL, segment, group->ranks, group->size);
    if (sv_group_call_sequence(group, group->ranks, group->size, &empty.frame.sequence) == SV_OK)
        abandon(group, &empty, number, why);
}

/* --- The kind of operation. The pipeline's polls advance it, since a signal wakes nobody. --- */

static int advance(struct sv_operation *operation)
{
    const struct exchange *exchange = (struct exchange *)operation;
    return exchange->opened == exchange->call->segments.count ? sv_operation_finish(operation)
                                                              : SV_EAGAIN;
}

/* The others of the rail stop at the first round that fails. */
static void fail(struct sv_operation *operation, const struct sv_error *why)
{
    struct exchange *exchange = (struct exchange *)operation;
    struct sv_pipeline *pipeline = exchange->pipeline;
    const struct sv_call *call = exchange->call;
    if (exchange->signature != NULL)
        sv_task_fail(exchange->signature, why);
    for (int i = 0; i < SV_RING_SLOTS; i++)
        if (exchange->rounds[i] != NULL)
            sv_task_fail(exchange->rounds[i], why);
    uint64_t next = exchange->posted, number = pipeline->base + exchange->number;
    struct sv_sequence *sequence = next < call->segments.count ? sequence_of(exchange, next) : NULL;
    uint64_t segment = sv_first_segment(exchange->number) + next;
    const struct sv_group_rail *rail = &pipeline->hosts.rails[call->segments.has_rows];
    struct inner empty = empty_round(sequence, segment, rail->ranks, rail->size);
    if (sequence == exchange->whole)
        sv_exchange_abandon(pipeline->group, number, segment, why);
    else if (sequence != NULL)
        abandon(pipeline->group, &empty, number, why);
    sv_pipeline_raise(pipeline, exchange->number, why);
}

static void inspect(const struct sv_operation *operation, struct sv_operation_facts *facts)
{
    const struct exchange *exchange = (const struct exchange *)operation;
    facts->inner = exchange->signature != NULL ? exchange->signature
                                               : exchange->rounds[exchange->opened % SV_RING_SLOTS];
}

static void describe(const struct sv_operation *operation, struct sv_error *error)
{
    const struct exchange *exchange = (const struct exchange *)operation;
    sv_call_describe(exchange->call, exchange->pipeline->base + exchange->number, error);
}

static void explain(const struct sv_operation *operation, struct sv_error *finding)
{
    sv_pipeline_blame_late(((const struct exchange *)operation)->pipeline, finding);
}

static const struct sv_operation_ops exchange_ops = { .bytes = sizeof(struct exchange),
                                                      .advance = advance,
                                                      .fail = fail,
                                                      .describe = describe,
                                                      .inspect = inspect,
                                                      .explain = explain };

/* A stream that has not failed stays in the call that it has reported, until the engine is done. */
static bool begin(struct sv_pipeline *pipeline)
{
    const struct sv_program_report *report = &pipeline->seat->report;
    if (!sv_doorbell_take(&pipeline->seat->arrival))
        return false;
    uint64_t number = sv_board_read(&report->begun);
    const struct sv_call *call = (void *)(uintptr_t)sv_board_read(&report->note[SV_NOTE_CALL]);
    if (sv_board_is_due(pipeline->board, number) || sv_board_read(&report->failed) != 0)
        return true;
    struct sv_group *group = pipeline->group;
    struct sv_task *task = sv_task_new(group->groups->tasks, &exchange_ops, 1);
    if (task == NULL) {
        sv_pipeline_raise(pipeline, number, sv_error_of(sv_fail_memory()));
        return true;
    }
    struct exchange *exchange = sv_task_item(task, 0);
    exchange->pipeline = pipeline;
    exchange->call = call;
    exchange->number = number;
    int status = sv_group_call_sequence(group, group->ranks, group->size, &exchange->whole);
    if (sv_task_start_within(task, status, NULL, &pipeline->exchange) != SV_OK) {
        sv_pipeline_raise(pipeline, number, sv_error_caught());
        return true;
    }
    pipeline->exchanged = number;
    if (sequence_of(exchange, 0) != exchange->whole &&
        start_round(exchange, 0, true, &exchange->signature) != SV_OK)
        sv_operation_fail(&exchange->operation, sv_error_caught());
    return true;
}

static bool take_step(struct exchange *exchange)
{
    struct sv_seat *seat = exchange->pipeline->seat;
    uint64_t count = exchange->call->segments.count, slot = exchange->posted % SV_RING_SLOTS;
    if (exchange->posted < count && sv_doorbell_take(&seat->segments[slot])) {
        int status = start_round(exchange, exchange->posted, false, &exchange->rounds[slot]);
        exchange->posted += status == SV_OK;
        if (status != SV_OK)
            sv_operation_fail(&exchange->operation, sv_error_caught());
        return true;
    }
    slot = exchange->opened % SV_RING_SLOTS;
    if (exchange->opened == exchange->posted || exchange->signature != NULL ||
        exchange->rounds[slot] != NULL)
        return false;
    sv_doorbell_open(&seat->results[slot]);
    if (++exchange->opened == count)
        sv_operation_wake(&exchange->operation);
    return true;
}

bool sv_exchange_has(const struct sv_pipeline *pipeline, const struct sv_call *call)
{
    return pipeline->exchange != NULL &&
           ((const struct exchange *)sv_task_item(pipeline->exchange, 0))->call == call;
}

/* A round that fails raises the alarm as it ends, so no result is given for it. */
bool sv_exchange_poll(struct sv_pipeline *pipeline)
{
    bool worked = pipeline->exchange == NULL && begin(pipeline);
    if (pipeline->exchange == NULL)
        return worked;
    struct exchange *exchange = sv_task_item(pipeline->exchange, 0);
    for (;; worked = true) {
        bool is_due = sv_board_is_due(pipeline->board, exchange->number);
        if (is_due && pipeline->why != NULL)
            sv_operation_fail(&exchange->operation, pipeline->why);
        if (is_due || !take_step(exchange))
            return worked;
    }
}
