/* The call of an ordered item that is no collective, and so has a model (ps/store/client/client.h).
 *
 * It is one flat segment, even within a host. The ring has an image of each buffer, as far as that
 * is used: the stream copies the input there, the engine runs the model's round on the images, and
 * the stream copies the output back. */
#include "ps/collective/pipeline.h"

#define IMAGE_ALIGNMENT 256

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
    uint64_t bytes = call->ordered.in.end - call->ordered.in.start;
    if (is_output)
        sv_round_model_visit_output(call->ordered.model, copy_out, script);
    else
        SV_WRITE(&script->writer, COPY,
                 .copy = { call->ring->data + skipped, sv_advanced(call->collective.in, skipped),
                           bytes, 1, bytes, bytes });
}

static void guard(void *context, struct sv_runs runs)
{
    struct sv_script *script = context;
    const struct sv_collective *collective = &script->call->collective;
    SV_WRITE(&script->writer, GUARD,
             .guard = { sv_advanced(collective->out, runs.offset), runs.run_bytes,
                        sv_dtype_nan(collective->dtype), runs.rows - 1, runs.stride });
}

void sv_ordered_guard(struct sv_script *script)
{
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
