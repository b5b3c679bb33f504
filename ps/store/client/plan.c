/* Plans: a layout worked out for this worker and one shape. A tensor keeps the last few. */
#include <stdlib.h>
#include <string.h>

#include "ps/local/local.h"

enum {
    CACHED_PLANS = 8
};

void sv_plan_put(struct sv_plan *plan)
{
    if (plan == NULL || --plan->users > 0)
        return;
    free(plan->own);
    free(plan);
}

/* Every writer gives a whole term or an equal copy; this worker takes the whole. */
static int default_layout(const struct sv_sequence *sequence, enum sv_op op,
                          enum sv_direction direction, struct sv_layout **layout_p)
{
    struct sv_mesh_axis axis = SV_MESH_AXIS_INIT;
    if (direction == SV_TAKES)
        return sv_layout_mesh(&sequence->node->member.rank, &axis, 1, layout_p);
    int *ranks = malloc((size_t)sequence->writer_count * sizeof(*ranks));
    if (ranks == NULL)
        return sv_fail_memory();
    for (int i = 0; i < sequence->writer_count; i++)
        ranks[i] = sequence->writers != NULL ? sequence->writers[i] : i;
    axis.length = sequence->writer_count;
    if (op != SV_OP_COPY) {
        axis.placement = SV_PARTIAL;
        axis.op = op;
    }
    int status = sv_layout_mesh(ranks, &axis, 1, layout_p);
    free(ranks);
    return status;
}

static int check_ranks(const struct sv_sequence *sequence, const struct sv_layout_facts *facts,
                       enum sv_direction direction)
{
    int workers = sequence->node->member.workers;
    for (int i = 0; i < facts->rank_count; i++) {
        if (facts->ranks[i] >= workers)
            return sv_fail(SV_EINVAL, "the layout %s has rank %d, but the workers are 0 to %d",
                           facts->text, facts->ranks[i], workers - 1);
        if (direction == SV_GIVES && !sv_sequence_has_writer(sequence, facts->ranks[i]))
            return sv_fail(SV_EINVAL,
                           "the layout %s has rank %d, which is not one of its %d writers",
                           facts->text, facts->ranks[i], sequence->writer_count);
    }
    return SV_OK;
}

bool sv_holdings_alike(const struct sv_holdings *a, const struct sv_holdings *b)
{
    return a->count == 1 && b->count == 1 &&
           memcmp(&a->holdings->box, &b->holdings->box, sizeof(struct sv_box)) == 0 &&
           memcmp(&a->holdings->range, &b->holdings->range, sizeof(struct sv_range)) == 0;
}

static int find_alike(const struct sv_host *host, const struct sv_layout *layout,
                      const struct sv_shape *shape, struct sv_plan *plan)
{
    plan->alike_order[false] = plan->alike_order[true] = plan->own->order;
    for (int index = 0; index < host->size; index++) {
        struct sv_holdings *other;
        int status = sv_layout_holdings(layout, shape, host->ranks[index], plan->direction, &other);
        if (status != SV_OK)
            return status;
        if (sv_holdings_alike(plan->own, other)) {
            plan->alike |= UINT64_C(1) << index;
            for (int on_gpu = 0; on_gpu < 2; on_gpu++)
                if (sv_members_have(host->able[on_gpu], index) &&
                    other->order < plan->alike_order[on_gpu])
                    plan->alike_order[on_gpu] = other->order;
        }
        free(other);
    }
    return SV_OK;
}

static int work_out(const struct sv_flight *flight, const struct sv_layout *layout,
                    struct sv_plan *plan)
{
    const struct sv_node *node = flight->task->node;
    const struct sv_layout_facts *facts = sv_layout_facts(layout);
    plan->op = facts->op;
    plan->terms = facts->terms != 0 ? facts->terms : (uint64_t)flight->sequence->writer_count;
    plan->agreement = facts->agreement;
    plan->is_explicit = facts->is_explicit;
    memcpy(plan->text, facts->text, strlen(facts->text));
    int status = check_ranks(flight->sequence, facts, plan->direction);
    if (status == SV_OK)
        status = sv_layout_holdings(layout, &flight->form.shape, node->member.rank, plan->direction,
                                    &plan->own);
    if (status == SV_OK && node->host != NULL && !facts->is_explicit)
        status = find_alike(node->host, layout, &flight->form.shape, plan);
    return status;
}

/* Take the plan out of the cache, or make room there. */
static struct sv_plan *take_cached(struct sv_plan **cache, uint64_t identity,
                                   enum sv_direction direction)
{
    for (int place = 1; *cache != NULL; cache = &(*cache)->next, place++) {
        struct sv_plan *plan = *cache;
        bool found = plan->identity == identity && plan->direction == direction;
        if (!found && place < CACHED_PLANS)
            continue;
        *cache = plan->next;
        if (found)
            return plan;
        sv_plan_put(plan);
        break;
    }
    return NULL;
}

static int plan_open(const struct sv_flight *flight, const struct sv_layout *layout, enum sv_op op,
                     enum sv_direction direction, struct sv_plan **plan_p)
{
    struct sv_plan *plan = malloc(sizeof(*plan));
    if (plan == NULL)
        return sv_fail_memory();
    *plan = (struct sv_plan){ .users = 1, .direction = direction };
    struct sv_layout *made = NULL;
    int status = layout == NULL ? default_layout(flight->sequence, op, direction, &made) : SV_OK;
    if (status == SV_OK)
        status = work_out(flight, layout != NULL ? layout : made, plan);
    sv_layout_free(made);
    if (status != SV_OK) {
        sv_plan_put(plan);
        return status;
    }
    if (layout == NULL && direction == SV_TAKES)
        plan->alike = UINT64_MAX;
    *plan_p = plan;
    return SV_OK;
}

int sv_plan_get(const struct sv_flight *flight, const struct sv_layout *layout, enum sv_op op,
                enum sv_direction direction, struct sv_plan **cache, struct sv_plan **plan_p)
{
    uint64_t identity = layout != NULL ? sv_layout_facts(layout)->identity : op;
    struct sv_plan *plan = cache != NULL ? take_cached(cache, identity, direction) : NULL;
    int status = plan == NULL ? plan_open(flight, layout, op, direction, &plan) : SV_OK;
    if (status != SV_OK)
        return status;
    plan->identity = identity;
    if (cache != NULL) {
        plan->users++;
        LL_PREPEND(*cache, plan);
    }
    *plan_p = plan;
    return SV_OK;
}
