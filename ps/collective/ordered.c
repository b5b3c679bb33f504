/* Ordered push_pulls of GPU memory. Each item is a call on the group of its tensor's writers, whose
 * signature includes the tensor. So writers that post another order find out as a group's do.
 *
 * An item that is no collective has a model (ps/store/client/client.h), and is one flat segment
 * even within a host: the stream copies its input to the ring, the engine runs the model's round
 * there, and the stream copies the output back. */
#include <stdlib.h>

#include "ps/collective/pipeline.h"

#define IMAGE_ALIGNMENT 256

/* --- A call that has a model. The ring has an image of each buffer, as far as that is used. --- */

static uint64_t input_image_bytes(const struct sv_ordered *ordered)
{
    return sv_round_up(ordered->in.end - (uintptr_t)ordered->collective.in, IMAGE_ALIGNMENT);
}

static char *output_image(const struct sv_call *call)
{
    return call->ring->data + input_image_bytes(&call->ordered);
}

struct sv_segments sv_ordered_cut(const struct sv_ordered *ordered)
{
    uint64_t out_bytes = ordered->out.end - (uintptr_t)ordered->collective.out;
    return (struct sv_segments){ .is_flat = true,
                                 .count = 1,
                                 .slot_bytes = input_image_bytes(ordered) + out_bytes };
}

static void copy_out(void *context, struct sv_runs runs)
{
    struct sv_script *script = context;
    SV_WRITE(&script->writer, COPY, .is_beside = true,
             .copy = { sv_advanced(script->call->collective.out, runs.offset),
                       output_image(script->call) + runs.offset, runs.run_bytes, runs.rows,
                       runs.stride, runs.stride });
}

void sv_ordered_copy(struct sv_script *script, bool is_output)
{
    const struct sv_call *call = script->call;
    uint64_t skipped = call->ordered.in.start - (uintptr_t)call->collective.in;
    if (is_output)
        sv_round_model_visit_output(call->ordered.model, copy_out, script);
    else
        sv_script_copy(script, call->ring->data + skipped,
                       sv_advanced(call->collective.in, skipped),
                       call->ordered.in.end - call->ordered.in.start);
}

static void guard(void *context, struct sv_runs runs)
{
    struct sv_script *script = context;
    const struct sv_collective *collective = &script->call->collective;
    SV_WRITE(&script->writer, GUARD,
             .guard = { sv_advanced(collective->out, runs.offset), runs.run_bytes,
                        sv_dtype_nan(collective->dtype), runs.rows - 1, runs.stride });
}

void sv_ordered_write(struct sv_script *script)
{
    /* A neighbour that has posted a collective looks for this member on the board alone. */
    if (script->pipeline->hosts.count == 1) {
        script->must_greet = true;
        sv_local_swap(script, (const struct sv_swap[SV_MAX_HOST_WORKERS]){ 0 });
    }
    sv_segments_write(script);
    sv_round_model_visit_output(script->call->ordered.model, guard, script);
}

int sv_ordered_define(struct sv_operation *round, const struct sv_call *call,
                      const struct sv_round_frame *frame)
{
    struct sv_round_spec spec = { .sequence = frame->sequence,
                                  .agreement = frame->agreement,
                                  .agreement_text = frame->text,
                                  .segment = frame->segment,
                                  .region = frame->region };
    return sv_round_model_define(round, call->ordered.model, spec, call->ring->data,
                                 output_image(call));
}

/* --- Posting --- */

struct entry {
    struct sv_ordered ordered;
    struct sv_group *group;
};

static int read_entries(struct sv_groups *groups, const struct sv_item *items, size_t count,
                        struct entry *entries)
{
    int status = SV_OK;
    sv_runtime_lock(groups->member->runtime);
    for (size_t i = 0; i < count && status == SV_OK; i++)
        status = sv_ordered_read(groups->store, items, i, &entries[i].ordered);
    sv_tasks_unlock(groups->tasks);
    for (struct entry *entry = entries; entry < entries + count && status == SV_OK; entry++)
        status = sv_groups_of_writers(groups, &entry->ordered, &entry->group);
    return status;
}

/* After an error the other items fail too, and still count, so that the writers stay in step. */
static int post_entries(struct entry *entries, size_t count, void *stream, struct sv_task **parts)
{
    for (size_t i = 0; i < count; i++) {
        entries[i].ordered.collective.stream = stream;
        if (sv_call_post_ordered(entries[i].group, &entries[i].ordered, &parts[i]) == SV_OK)
            continue;
        const struct sv_error *why = NULL;
        sv_error_keep(&why, sv_error_caught());
        for (size_t later = i + 1; later < count; later++)
            sv_call_refuse(entries[later].group, why);
        (void)sv_fail_with(why);
        sv_error_free(why);
        return sv_fail_within("cannot post \"%s\"", entries[i].ordered.name);
    }
    return SV_OK;
}

static int post_ordered(struct sv_groups *groups, const struct sv_item *items, size_t count,
                        void *stream, struct sv_task **task_p)
{
    struct entry *entries = calloc(count, sizeof(*entries));
    struct sv_task **parts = calloc(count, sizeof(void *));
    if (entries == NULL || parts == NULL) {
        free(entries);
        free(parts);
        return sv_fail_memory();
    }
    int status = read_entries(groups, items, count, entries);
    if (status == SV_OK)
        status = post_entries(entries, count, stream, parts);
    for (size_t i = 0; i < count; i++)
        sv_round_model_free(entries[i].ordered.model);
    free(entries);
    if (status == SV_OK && count == 1)
        *task_p = parts[0];
    else if (status == SV_OK &&
             (status = sv_task_bundle(groups->tasks, parts, count, task_p)) == SV_OK)
        return SV_OK;
    for (size_t i = 0; i < count && status != SV_OK; i++)
        sv_task_free(parts[i]);
    free(parts);
    return status;
}

int sv_groups_post_items(struct sv_groups *groups, const struct sv_item *items, size_t count,
                         void *stream, struct sv_task **task_p)
{
    bool are_ordered;
    SV_TRY(sv_ordered_detect(groups->store, items, count, &are_ordered));
    return are_ordered ? post_ordered(groups, items, count, stream, task_p)
                       : sv_store_post(groups->store, items, count, stream, task_p);
}
