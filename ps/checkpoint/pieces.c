/* Which stored tensors a save or load takes, and where each lies in the checkpoint. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "ps/checkpoint/job.h"

static int add(struct sv_chore *chore, struct sv_tensor *tensor, const char *name,
               const struct sv_shape *shape, uint64_t first)
{
    char *own_name = strdup(name);
    if (own_name == NULL)
        return sv_fail_memory();
    chore->tensors[chore->count] = tensor;
    chore->places[chore->count++] = (struct sv_saved_place){ own_name, *shape, first };
    return SV_OK;
}

static int add_piece(struct sv_chore *chore, const struct sv_checkpoint_piece *piece)
{
    struct sv_tensor *tensor = piece->tensor;
    if ((tensor == NULL) != chore->only_checks)
        return sv_fail(SV_EINVAL, "a save's pieces all have a tensor, and a load's all or none");
    if (tensor == NULL)
        return add(chore, NULL, piece->name, &(struct sv_shape){ 0 }, 0);
    if (tensor->sequence.node != chore->node || tensor->sequence.keep == 0 ||
        tensor->sequence.rule.kind != 0)
        return sv_fail(SV_EINVAL, "\"%s\" is not a stored tensor of this node without an optimizer",
                       tensor->sequence.name);
    struct sv_form whole;
    int status = sv_form_make(chore->node, tensor->form.dtype, piece->axes, piece->shape, &whole);
    if (status != SV_OK)
        return status;
    if (!sv_range_fits(piece->first, tensor->form.blocks.elements, whole.blocks.elements))
        return sv_fail(SV_EINVAL, "\"%s\" does not fit in it from element %" PRIu64,
                       tensor->sequence.name, piece->first);
    return add(chore, tensor, piece->name, &whole.shape, piece->first);
}

int sv_chore_read_pieces(struct sv_chore *chore, const struct sv_checkpoint_opts *opts)
{
    if (opts->windows == NULL && opts->piece_count == 0)
        return SV_OK;
    if (opts->windows == NULL || opts->pieces == NULL || opts->piece_count == 0 ||
        chore->subject.prefix[0] != '\0')
        return sv_fail(SV_EINVAL, "windows and pieces go together, and without a prefix");
    chore->has_pieces = true;
    chore->only_checks = sv_chore_loads(chore) && opts->pieces[0].tensor == NULL;
    chore->tensors = calloc(opts->piece_count, sizeof(struct sv_tensor *));
    chore->places = calloc(opts->piece_count, sizeof(*chore->places));
    if (chore->tensors == NULL || chore->places == NULL)
        return sv_fail_memory();
    for (size_t i = 0; i < opts->piece_count; i++) {
        const struct sv_checkpoint_piece *piece = &opts->pieces[i];
        if (sv_name_check(piece->name, "saved tensor") != SV_OK)
            return sv_error_status();
        if (add_piece(chore, piece) != SV_OK)
            return sv_fail_within("a piece of \"%s\"", piece->name);
    }
    return SV_OK;
}

/* The list only grows, so the shortest that any worker has got is the start of all of them. */
int sv_chore_list_tensors(struct sv_chore *chore)
{
    size_t count = 0;
    int status = sv_tensors_list(chore->node, &chore->tensors, &count);
    uint64_t shortfall = INT64_MAX - count;
    chore->places = calloc(count + 1, sizeof(*chore->places));
    if (status == SV_OK && chore->places == NULL)
        return sv_fail_memory();
    if (status == SV_OK)
        status = sv_chore_share(chore, SV_ALL_REDUCE, &shortfall, sizeof(shortfall));
    const char *prefix = chore->subject.prefix;
    for (size_t i = 0; i < INT64_MAX - shortfall && status == SV_OK; i++) {
        struct sv_tensor *tensor = chore->tensors[i];
        const char *name = tensor->sequence.name;
        if (tensor->sequence.keep > 0 && strncmp(name, prefix, strlen(prefix)) == 0)
            status = add(chore, tensor, name + strlen(prefix), &tensor->form.shape, 0);
    }
    if (status != SV_OK || chore->count > 0)
        return status;
    if (prefix[0] != '\0')
        return sv_fail(SV_EINVAL, "no stored tensor's name begins with \"%s\"", prefix);
    return sv_fail(SV_EINVAL, "no stored tensor is open; open them first");
}

void sv_chore_free_tensors(struct sv_chore *chore)
{
    for (size_t i = 0; i < chore->count; i++)
        free(chore->places[i].name);
    free(chore->places);
    free(chore->tensors);
    free(chore->rows);
    chore->places = NULL;
    chore->tensors = NULL;
    chore->rows = NULL;
    chore->count = 0;
}
