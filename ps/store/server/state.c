/* The optimizer state of a tensor: master weights and moments.
 *
 * A step or an assign writes each part into a second block, and the two change places when its
 * round commits. So a round that fails changes nothing, and a step's state commits exactly where
 * its version does. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"
#include "transport/pages.h"

/* A part counts the rounds that assign it apart from its tensor's. */
#define OWN_ROUND (UINT64_C(1) << 63)

int sv_updates_read(struct sv_server *server, const struct sv_node_opts *opts)
{
    if (opts->update_count < 0 || (opts->update_count > 0 && opts->updates == NULL))
        return sv_fail(SV_EINVAL, "update_count is %d, and updates is %p", opts->update_count,
                       (const void *)opts->updates);
    if (opts->update_count > 0 && server->member.gpu != NULL)
        return sv_fail(SV_EINVAL, "updates run on the CPU, but this server has a GPU");
    server->updates = calloc((size_t)opts->update_count + 1, sizeof(*server->updates));
    if (server->updates == NULL)
        return sv_fail_memory();
    for (int i = 0; i < opts->update_count; i++) {
        const struct sv_update *given = &opts->updates[i];
        struct sv_known_update *update = &server->updates[i];
        if (given->run == NULL || given->name == NULL || given->name[0] == '\0' ||
            strlen(given->name) >= sizeof(update->name))
            return sv_fail(SV_EINVAL, "update %d needs a function, and a name of 1 to %d bytes", i,
                           SV_MAX_UPDATE_NAME_BYTES);
        *update = (struct sv_known_update){ .run = given->run, .context = given->context };
        memcpy(update->name, given->name, strlen(given->name));
    }
    return SV_OK;
}

static const struct sv_known_update *find_update(const struct sv_server *server, const char *name)
{
    const struct sv_known_update *update = server->updates;
    while (update->run != NULL && strcmp(update->name, name) != 0)
        update++;
    return update->run != NULL ? update : NULL;
}

int sv_part_alloc(struct sv_server *server, const struct sv_context *tensor, int part,
                  struct sv_allocation **block_p)
{
    const struct sv_member *member = &server->member;
    uint64_t bytes = tensor->shard_bytes / sv_dtype_size(tensor->dtype) *
                     sv_dtype_size(sv_part_dtype(tensor->dtype, part));
    if (sv_allocation_new(member->transport, member->gpu != NULL ? SV_HEAP_GPU : SV_HEAP_HOST,
                          bytes, block_p) != SV_OK)
        return sv_fail_within("server %d cannot store it", member->rank);
    return SV_OK;
}

static int zero(struct sv_member *member, const struct sv_allocation *block)
{
    if (member->gpu == NULL) {
        sv_pages_prepare(block->data, block->bytes);
        memset(block->data, 0, block->bytes);
        return SV_OK;
    }
    /* A pull may be sent from it with no kernel in between, so the stream's order is not enough. */
    void *stream;
    int status = sv_runtime_stream(member->runtime, SV_STREAM_MAIN, &stream);
    if (status == SV_OK)
        status = member->gpu->ops->zero(member->gpu, stream, block->data, block->bytes);
    return status == SV_OK ? member->gpu->ops->stream_sync(member->gpu, stream) : status;
}

int sv_state_reach(struct sv_server *server, struct sv_context *tensor, int part)
{
    struct sv_state *state = &tensor->states[part];
    if (state->memory != NULL)
        return SV_OK;
    int status = sv_part_alloc(server, tensor, part, &state->memory);
    if (status == SV_OK && (status = zero(&server->member, state->memory)) != SV_OK) {
        sv_allocation_free(server->member.transport, state->memory);
        state->memory = NULL;
    }
    return status;
}

/* On a server that has been restarted, a part that has no memory may not stand for zeros. */
int sv_state_check_not_lost(const struct sv_server *server, const struct sv_context *tensor,
                            int part)
{
    if (server->member.incarnation == 0 || tensor->states[part].memory != NULL)
        return SV_OK;
    return sv_fail(SV_EVERSION,
                   "server %d has been restarted, and has no \"%s\"; load a checkpoint, or assign "
                   "the weights and the state",
                   server->member.rank, sv_part_name(&tensor->rule, tensor->dtype, part));
}

/* Give the part's second block to this round. */
static int begin_change(struct sv_server *server, struct sv_context *tensor, int part,
                        uint64_t number)
{
    struct sv_state *state = &tensor->states[part];
    if (state->next == NULL) {
        int status = sv_part_alloc(server, tensor, part, &state->next);
        if (state->next == NULL)
            return status;
        if (server->member.gpu == NULL && state->next->bytes >= SV_FEW_PAGES_BYTES)
            sv_pages_prepare(state->next->data, state->next->bytes);
    }
    state->next_round = number;
    return SV_OK;
}

static int begin_step(struct sv_block_round *round)
{
    struct sv_server *server = round->server;
    struct sv_context *tensor = round->context;
    round->last_shard = sv_version_shard(sv_version_newest(tensor->set), tensor);
    if (round->last_shard == NULL)
        return sv_fail(SV_EVERSION, "server %d has no weights to step; assign or load them first",
                       server->member.rank);
    if (tensor->rule.kind == SV_CUSTOM && find_update(server, tensor->rule.update) == NULL)
        return sv_fail(SV_EINVAL,
                       "server %d has no update named \"%s\"; list it in the options of every "
                       "server",
                       server->member.rank, tensor->rule.update);
    int status = SV_OK;
    for (int part = SV_PART_MASTER; part < SV_PART_COUNT && status == SV_OK; part++) {
        if (!sv_context_has_part(tensor, part))
            continue;
        status = round->first_post->record->step > 1 ? sv_state_check_not_lost(server, tensor, part)
                                                     : SV_OK;
        if (status == SV_OK)
            status = sv_state_reach(server, tensor, part);
        if (status == SV_OK)
            status = begin_change(server, tensor, part, round->id.number);
    }
    return status;
}

int sv_state_acquire(struct sv_block_round *round)
{
    struct sv_server *server = round->server;
    struct sv_context *context = round->context, *owner = context->owner;
    int status;
    if (owner != NULL) {
        if (round->is_pull &&
            (owner->set->committed == NULL || round->first_post->record->is_committed) &&
            sv_state_check_not_lost(server, owner, context->part) != SV_OK)
            return SV_EVERSION;
        status = round->is_pull
                     ? sv_state_reach(server, owner, context->part)
                     : begin_change(server, owner, context->part, round->id.number | OWN_ROUND);
        const struct sv_state *state = &owner->states[context->part];
        round->shard = round->is_pull ? state->memory : state->next;
    } else if (round->first_post->record->step > 0) {
        status = begin_step(round);
    } else if (!round->is_pull && sv_context_has_part(context, SV_PART_MASTER)) {
        status = begin_change(server, context, SV_PART_MASTER, round->id.number);
    } else {
        return SV_OK;
    }
    round->uses_state = true;
    server->state_rounds++;
    if (status == SV_OK && !round->is_pull)
        sv_errands_note_change(server);
    return status;
}

/* Returns whether that round has written the part. */
static bool switch_over(struct sv_state *state, uint64_t number)
{
    if (state->next_round != number)
        return false;
    struct sv_allocation *old = state->memory;
    state->memory = state->next;
    state->next = old;
    state->next_round = 0;
    return true;
}

void sv_state_commit(struct sv_context *context, uint64_t number)
{
    if (context->owner == NULL) {
        for (int part = SV_PART_MASTER; part < SV_PART_COUNT; part++)
            switch_over(&context->states[part], number);
    } else if (switch_over(&context->owner->states[context->part], number | OWN_ROUND)) {
        context->last_assign = number;
    }
}

/* The elements of a chunk, in a part that lies as the stored version does. */
static struct sv_operand operand_in(const struct sv_chunk *chunk,
                                    const struct sv_allocation *memory)
{
    const struct sv_block_round *round = chunk->round;
    const struct sv_part *stored = &chunk->parts[chunk->cell->in_count];
    uint64_t widening = sizeof(float) / sv_dtype_size(round->context->dtype);
    return (struct sv_operand){ memory->data + (stored->offset - round->shard->offset) * widening,
                                stored->local_stride * widening, SV_FLOAT32 };
}

static void run_update(void *context, struct sv_step *step)
{
    struct sv_step_plan *plan = context;
    step->tensor = plan->tensor;
    step->optimizer = &plan->optimizer;
    int result = plan->update->run(plan->update->context, step);
    if (result != 0)
        atomic_store(&plan->result, result);
}

void sv_state_describe(const struct sv_chunk *chunk, struct sv_operand *spare,
                       struct sv_step_plan *plan, struct sv_reduction *reduction)
{
    const struct sv_block_round *round = chunk->round;
    const struct sv_context *tensor = round->context;
    const struct sv_post_record *terms = round->first_post->record;
    const struct sv_state *master = &tensor->states[SV_PART_MASTER];
    if (terms->step == 0) {
        reduction->dtype = SV_FLOAT32;
        *spare = operand_in(chunk, master->next);
        reduction->out_count++;
        return;
    }
    struct sv_stepping *stepping = &plan->stepping;
    *stepping = (struct sv_stepping){
        .rule = tensor->rule,
        .number = terms->step,
        .weights = operand_in(chunk, master->memory != NULL ? master->memory : round->last_shard),
        .bypass_cache = sv_block_round_outgrows_cache(round),
        .custom = run_update,
        .context = plan,
    };
    stepping->rule.hyper = terms->hyper;
    if (master->memory != NULL)
        stepping->new_weights = operand_in(chunk, master->next);
    for (uint32_t i = 0; i < tensor->rule.states; i++) {
        stepping->state[i] = operand_in(chunk, tensor->states[SV_PART_STATE + i].memory);
        stepping->new_state[i] = operand_in(chunk, tensor->states[SV_PART_STATE + i].next);
    }
    plan->tensor = tensor->name;
    plan->optimizer = sv_rule_optimizer(&stepping->rule);
    plan->update = find_update(round->server, tensor->rule.update);
    atomic_init(&plan->result, 0);
    reduction->stepping = stepping;
}

int sv_state_check_step(const struct sv_server *server, struct sv_step_plan *plan)
{
    int result = atomic_load(&plan->result);
    if (result == 0)
        return SV_OK;
    sv_error_init(sv_error_last(), SV_EINVAL, "the update \"%s\" returned %d on server %d",
                  plan->update->name, result, server->member.rank);
    sv_error_blame(sv_error_last(), sv_member_self(&server->member));
    return SV_EINVAL;
}
