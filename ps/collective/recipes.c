/* A collective as rounds. src/layout/route.h has the recipe of each kind. */
#include <inttypes.h>
#include <stdio.h>

#include "ps/collective/internal.h"

/* One round of a collective. A message is a round of a pair, with a root on either side. */
struct ends {
    struct sv_sequence *sequence;
    int from, to; /* the roots, by index */
    uint64_t count;
    const void *in;
    void *out;
    const struct sv_round_frame *frame; /* or NULL */
    bool is_message;
    bool is_unmet;            /* of a message that gets its round later */
    bool has_no_scope;        /* it is no call of the program's */
    struct sv_region *region; /* as in sv_round_spec */
};

static int layout_of(const struct sv_group *group, enum sv_holder holder, int root, enum sv_op op,
                     const struct sv_layout **layout_p)
{
    struct sv_mesh_axis axis = SV_MESH_AXIS_INIT;
    axis.length = holder == SV_ROOT ? 1 : group->size;
    int place = holder == SV_ROOT ? SV_GROUP_LAYOUTS + root : SV_OP_COPY;
    if (holder == SV_TERMS) {
        axis.placement = SV_PARTIAL;
        axis.op = op;
        place = (int)op;
    } else if (holder == SV_ROWS || holder == SV_COLUMNS) {
        axis.placement = SV_SHARD;
        axis.tensor_axis = holder == SV_COLUMNS;
        place = SV_OP_COUNT + axis.tensor_axis;
    }
    const int *ranks = group->ranks + (holder == SV_ROOT ? root : 0);
    struct sv_layout **kept = &group->layouts[place];
    int status = *kept == NULL ? sv_layout_mesh(ranks, &axis, 1, kept) : SV_OK;
    *layout_p = *kept;
    return status;
}

static uint64_t bytes_of(const struct sv_group *group, const struct sv_sharding *sharding,
                         enum sv_holder holder, int root)
{
    uint64_t whole = sharding->blocks.elements * sv_dtype_size(sharding->dtype);
    if (holder == SV_NOBODY || (holder == SV_ROOT && root != group->index))
        return 0;
    return holder == SV_ROWS || holder == SV_COLUMNS ? whole / (uint64_t)group->size : whole;
}

/* A receive gives nothing, even from this member itself, and so need not know its sender. */
static int in_layout_of(struct sv_group *group, const struct sv_collective *collective, int from,
                        const struct sv_layout **layout_p)
{
    if (collective->kind != SV_RECEIVE)
        return layout_of(group, sv_recipe_of(collective->kind)->in, from, collective->op, layout_p);
    if (group->no_boxes == NULL)
        SV_TRY(sv_layout_boxes(1, NULL, 0, SV_OP_COPY, &group->no_boxes));
    *layout_p = group->no_boxes;
    return SV_OK;
}

static void apply_frame(struct sv_round_spec *spec, const struct sv_round_frame *frame)
{
    spec->label = NULL;
    spec->scope = frame->scope;
    spec->order = SV_ORDER_FREE;
    spec->region = frame->region;
    if (spec->is_message)
        return;
    spec->segment = frame->segment;
    spec->agreement = frame->agreement;
    spec->agreement_text = frame->text;
}

static int define_round(struct sv_operation *round, struct sv_group *group,
                        const struct sv_collective *collective, const struct ends *ends)
{
    const struct sv_recipe *recipe = sv_recipe_of(collective->kind);
    uint64_t shape[] = { (uint64_t)group->size, (uint64_t)group->size, ends->count };
    struct sv_sharding sharding;
    SV_TRY(sv_sharding_make(group->groups->member, collective->dtype, recipe->member_axes + 1,
                            shape + 2 - recipe->member_axes, &sharding));

    /* They must agree on more than the layout that they push. */
    bool is_message = ends->is_message;
    bool has_root =
        collective->kind != SV_ALL_TO_ALL_V && (recipe->in == SV_ROOT || recipe->out == SV_ROOT);
    char text[SV_LAYOUT_TEXT_BYTES];
    if (has_root && !is_message)
        snprintf(text, sizeof(text), "%s with root %d", recipe->name, ends->to);
    uint64_t subject[] = { collective->kind, has_root ? (uint64_t)ends->to : 0 };
    struct sv_round_spec spec = {
        .sequence = ends->sequence,
        .sharding = &sharding,
        .label = group->is_internal ? NULL : recipe->name,
        .scope = ends->has_no_scope ? NULL : &group->scope,
        .region = ends->region,
        .order = collective->kind == SV_BARRIER      ? SV_ORDER_BARRIER
                 : sv_is_send_or_receive(collective) ? SV_ORDER_FREE
                                                     : SV_ORDER_COLLECTIVE,
        .recipe = is_message ? NULL : recipe,
        .is_message = is_message,
        .is_receive = collective->kind == SV_RECEIVE,
        .sender = ends->from,
        .is_unmet = ends->is_unmet,
        .root = is_message ? group->ranks[ends->to]
                : has_root ? ends->to
                           : 0,
        .agreement = is_message ? 0 : sv_hash_bytes(0, subject, sizeof(subject)),
        .agreement_text = is_message                            ? "a message"
                          : collective->kind == SV_ALL_TO_ALL_V ? "an uneven all_to_all"
                          : has_root                            ? text
                                                                : recipe->name,
    };
    if (ends->frame != NULL)
        apply_frame(&spec, ends->frame);

    struct sv_item item = SV_ITEM_INIT;
    item.memory = collective->memory;
    item.in = ends->in;
    item.in_bytes =
        collective->kind == SV_RECEIVE ? 0 : bytes_of(group, &sharding, recipe->in, ends->from);
    item.out = ends->out;
    item.out_bytes =
        collective->kind == SV_SEND ? 0 : bytes_of(group, &sharding, recipe->out, ends->to);
    /* The root of a broadcast in place has its output already. */
    bool has_it = collective->kind == SV_BROADCAST && ends->from == group->index &&
                  (ends->out == NULL || ends->out == ends->in);
    item.action = item.out_bytes == 0 || has_it ? SV_PUSH : SV_PUSH_PULL;
    SV_TRY(in_layout_of(group, collective, ends->from, &item.in_layout));
    SV_TRY(layout_of(group, recipe->out, ends->to, collective->op, &item.out_layout));
    return sv_round_define(round, &spec, &item);
}

static int define_in_pair(struct sv_operation *round, struct sv_group *group,
                          const struct sv_collective *collective, struct ends *ends)
{
    struct sv_pair_key key = { .from = (uint64_t)ends->from,
                               .to = (uint64_t)ends->to,
                               .tag = collective->tag,
                               .whole = collective->kind == SV_ALL_TO_ALL_V
                                            ? sv_sequence_id(ends->sequence)
                                            : 0 };
    ends->is_message = true;
    if (ends->from != SV_ANY_MEMBER) /* else the group's own sequence stands in */
        SV_TRY(sv_group_pair(group, key, collective->kind == SV_RECEIVE, &ends->sequence));
    return define_round(round, group, collective, ends);
}

static int define_message(struct sv_operation *round, struct sv_group *group,
                          const struct sv_collective *collective, struct ends *ends)
{
    ends->is_unmet =
        collective->kind == SV_RECEIVE && sv_match_is_needed(group, ends->from, collective->tag);
    SV_TRY(define_in_pair(round, group, collective, ends));
    return ends->is_unmet ? sv_match_define(round, group, ends->from, collective->tag) : SV_OK;
}

int sv_group_check_open(const struct sv_group *group)
{
    return group->is_aborted ? sv_fail(SV_ECLOSED, "the group has been aborted or closed") : SV_OK;
}

int sv_group_define_unmet(struct sv_operation *round, struct sv_group *group,
                          const struct sv_collective *collective, struct sv_region *region,
                          bool is_programs)
{
    bool sends = collective->kind == SV_SEND;
    struct ends ends = { .sequence = group->sequence,
                         .from = sends ? group->index : collective->peer,
                         .to = sends ? collective->peer : group->index,
                         .count = collective->count,
                         .in = collective->in,
                         .out = collective->out,
                         .is_unmet = true,
                         .has_no_scope = !is_programs,
                         .region = region };
    SV_TRY(is_programs ? sv_group_check_open(group) : SV_OK);
    return define_in_pair(round, group, collective, &ends);
}

/* The first round of an uneven all-to-all is an empty one of the whole group, where a member that
 * posts another kind is found out. The pairs' rounds have the same parent, and so take its number
 * and fail with it. */
static int define_empty_round(struct sv_task *task, struct sv_group *group,
                              const struct ends *whole)
{
    struct sv_collective empty = SV_COLLECTIVE_INIT;
    empty.kind = SV_ALL_TO_ALL_V;
    struct sv_operation *round = sv_task_item(task, 0);
    SV_TRY(define_round(round, group, &empty,
                        &(struct ends){ whole->sequence, .frame = whole->frame }));
    struct sv_operation *parent = sv_operation_new_parent(round, &sv_plain_parent_ops);
    for (size_t i = 1; parent != NULL && i < 2 * (size_t)group->size; i++)
        sv_operation_adopt(parent, sv_task_item(task, i));
    return parent != NULL ? SV_OK : sv_fail_memory();
}

/* No member knows all the counts, so each pair has a round of its own. */
static int define_uneven(struct sv_task *task, struct sv_group *group,
                         const struct sv_collective *collective, const struct ends *whole)
{
    const uint64_t *sent = collective->in_counts, *received = collective->out_counts;
    int self = group->index;
    if (sent == NULL || received == NULL)
        return sv_fail(SV_EINVAL, "it needs in_counts and out_counts");
    if (sent[self] != received[self])
        return sv_fail(SV_EINVAL, "it sends %" PRIu64 " elements to itself, but receives %" PRIu64,
                       sent[self], received[self]);
    uint64_t element_bytes = sv_dtype_size(collective->dtype), in_bytes = 0, out_bytes = 0;
    size_t next = 1;
    SV_TRY(define_empty_round(task, group, whole));
    for (int other = 0; other < group->size; other++) {
        struct ends send = { whole->sequence,
                             self,
                             other,
                             sent[other],
                             sv_advanced(collective->in, in_bytes),
                             sv_advanced(collective->out, out_bytes),
                             .frame = whole->frame };
        struct ends receive = send;
        receive.from = other;
        receive.to = self;
        receive.count = received[other];
        SV_TRY(define_message(sv_task_item(task, next++), group, collective, &send));
        if (other != self)
            SV_TRY(define_message(sv_task_item(task, next++), group, collective, &receive));
        in_bytes += sent[other] * element_bytes;
        out_bytes += received[other] * element_bytes;
    }
    if (sv_ranges_overlap(collective->in, in_bytes, collective->out, out_bytes))
        return sv_fail(SV_EINVAL, "in and out overlap; they must be apart");
    return SV_OK;
}

struct sv_task *sv_group_task_new(const struct sv_group *group, enum sv_collective_kind kind)
{
    return sv_task_new(group->groups->tasks, &sv_round_ops,
                       kind == SV_ALL_TO_ALL_V ? 2 * (size_t)group->size : 1);
}

int sv_group_define(struct sv_task *task, struct sv_group *group,
                    const struct sv_collective *collective, const struct sv_round_frame *frame)
{
    const struct sv_recipe *recipe = sv_recipe_of(collective->kind);
    int peer = collective->peer, self = group->index;
    struct ends ends = { .sequence = frame != NULL ? frame->sequence : group->sequence,
                         .frame = frame,
                         .from = peer,
                         .to = peer,
                         .count = collective->count,
                         .in = collective->in,
                         .out = collective->out };
    /* The engine's rounds end by their call's alarm, which says that it was cancelled. */
    bool is_engines = frame != NULL && frame->scope == NULL;
    SV_TRY(is_engines ? SV_OK : sv_group_check_open(group));
    if (collective->kind == SV_ALL_TO_ALL_V)
        return define_uneven(task, group, collective, &ends);
    bool is_from_any = collective->kind == SV_RECEIVE && peer == SV_ANY_MEMBER;
    if ((recipe->in == SV_ROOT || recipe->out == SV_ROOT) && !is_from_any &&
        (peer < 0 || peer >= group->size))
        return sv_fail(SV_EINVAL, "peer is %d, but the members are 0 to %d", peer, group->size - 1);
    if (recipe->in == SV_TERMS && !sv_op_reduces(collective->op))
        return sv_fail(SV_EINVAL, "op is %d (%s), which does not reduce", (int)collective->op,
                       sv_op_name(collective->op));
    if (collective->kind == SV_BARRIER)
        ends.count = 0;
    if (!sv_is_send_or_receive(collective))
        return define_round(sv_task_item(task, 0), group, collective, &ends);
    *(collective->kind == SV_SEND ? &ends.from : &ends.to) = self;
    return define_message(sv_task_item(task, 0), group, collective, &ends);
}

void sv_group_abandon(struct sv_group *group, const struct sv_error *why)
{
    struct sv_collective barrier = SV_COLLECTIVE_INIT;
    barrier.kind = SV_BARRIER;
    struct sv_task *task = sv_task_new(group->groups->tasks, &sv_round_ops, 1);
    if (task == NULL)
        return;
    sv_runtime_lock(group->groups->member->runtime);
    int status = sv_task_start(task, sv_group_define(task, group, &barrier, NULL), NULL, &task);
    if (status == SV_OK)
        sv_task_fail(task, why);
    sv_runtime_unlock(group->groups->member->runtime);
    sv_task_free(status == SV_OK ? task : NULL);
}
