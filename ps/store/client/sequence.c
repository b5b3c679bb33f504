/* What tensors, sets and groups have in common: a name, writers, and the form of a round. */
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/node/worker.h"

int sv_sequence_open(struct sv_sequence *sequence, struct sv_node *node, const char *name)
{
    *sequence = (struct sv_sequence){
        .node = node, .dtype = SV_FLOAT32, .writer_count = node->member.job_workers, .set = sequence
    };
    if (node->member.servers == 0)
        return sv_fail(SV_EINVAL, "the job has no servers");
    sequence->name = strdup(name);
    sequence->declared = calloc((size_t)node->member.servers, sizeof(*sequence->declared));
    return sequence->name != NULL && sequence->declared != NULL ? SV_OK : sv_fail_memory();
}

void sv_sequence_close(struct sv_sequence *sequence)
{
    if (sequence->prev != NULL)
        DL_DELETE(sequence->node->pushed, sequence);
    sv_error_free(sequence->stream_failure);
    free(sequence->declared);
    free(sequence->writers);
    free(sequence->name);
}

int sv_sequence_set_writers(struct sv_sequence *sequence, const int *ranks, int count, int workers)
{
    if (ranks == NULL && count == 0)
        return SV_OK;
    if (ranks == NULL || count < 1 || count > SV_MAX_RANKS)
        return sv_fail(SV_EINVAL, "the count of ranks is %d; list 1 to %d, or leave both unset",
                       count, workers);
    int32_t *writers = sequence->writers = malloc((size_t)count * sizeof(*writers));
    if (writers == NULL)
        return sv_fail_memory();
    for (int i = 0; i < count; i++) {
        writers[i] = ranks[i];
        if (ranks[i] < 0 || ranks[i] >= workers)
            return sv_fail(SV_EINVAL, "rank %d is not one of the workers, 0 to %d", ranks[i],
                           workers - 1);
    }
    qsort(writers, (size_t)count, sizeof(*writers), sv_compare_ranks);
    for (int i = 1; i < count; i++)
        if (writers[i] == writers[i - 1])
            return sv_fail(SV_EINVAL, "rank %d is listed twice", writers[i]);
    sequence->writer_count = count;
    if (sequence->world == 0 && count == workers) {
        free(writers);
        sequence->writers = NULL;
        return SV_OK;
    }
    /* Sequence with the same writers wait for the same workers, so they may share a lane. */
    uint8_t hash[crypto_generichash_BYTES_MIN];
    crypto_generichash(hash, sizeof(hash), (const uint8_t *)writers,
                       (size_t)count * sizeof(*writers), NULL, 0);
    memcpy(&sequence->lane, hash, sizeof(sequence->lane));
    return SV_OK;
}

int sv_sequence_share_writers(struct sv_sequence *sequence, const struct sv_sequence *other)
{
    return sv_sequence_set_writers(sequence, other->writers,
                                   other->writers != NULL ? other->writer_count : 0,
                                   sequence->node->member.job_workers);
}

bool sv_sequence_has_writer(const struct sv_sequence *sequence, int rank)
{
    if (sequence->world != sequence->node->member.world)
        return false;
    if (sequence->writers == NULL)
        return rank < sequence->writer_count;
    return bsearch(&rank, sequence->writers, (size_t)sequence->writer_count, sizeof(int32_t),
                   sv_compare_ranks) != NULL;
}

int sv_sequence_check_writer(const struct sv_sequence *sequence)
{
    const struct sv_member *member = &sequence->node->member;
    if (sv_sequence_has_writer(sequence, member->rank))
        return SV_OK;
    return sv_fail(SV_EINVAL, SV_PEER_FORMAT " is not one of its writers",
                   SV_PEER_ARGS(sv_member_self(member)));
}

char *sv_sequence_define(const struct sv_sequence *sequence, const char *head)
{
    char *definition = NULL;
    size_t bytes;
    FILE *text = open_memstream(&definition, &bytes);
    if (text == NULL)
        return NULL;
    if (sequence->set != sequence) {
        fprintf(text, "%s in the set \"%s\"", head, sequence->set->name);
    } else {
        fprintf(text, "%s with keep %u", head, sequence->keep);
        for (int i = 0; sequence->writers != NULL && i < sequence->writer_count; i++)
            fprintf(text, i == 0 ? " and writers %d" : ",%d", sequence->writers[i]);
        if (sequence->lease_ms != 0)
            fprintf(text, " and a lease of %" PRIu64 " ms", sequence->lease_ms);
    }
    if (fclose(text) == 0)
        return definition;
    free(definition);
    return NULL;
}

int sv_form_make(const struct sv_node *node, enum sv_dtype dtype, int axes, const uint64_t *shape,
                 struct sv_form *form)
{
    size_t element_bytes = sv_dtype_size(dtype);
    if (element_bytes == 0)
        return sv_fail(SV_EINVAL, "%d is not a dtype", (int)dtype);
    if (axes < 0 || axes > SV_MAX_AXES)
        return sv_fail(SV_EINVAL, "it has %d axes, and the limit is %d", axes, SV_MAX_AXES);
    if (axes > 0 && shape == NULL)
        return sv_fail(SV_EINVAL, "it has %d axes, but shape is NULL", axes);
    *form = (struct sv_form){ .dtype = dtype, .shape.axes = (uint64_t)axes };
    for (int axis = 0; axis < axes; axis++)
        form->shape.size[axis] = shape[axis];
    char text[SV_SHAPE_TEXT_BYTES];
    if (!sv_shape_valid(&form->shape, element_bytes))
        return sv_fail(SV_EINVAL, "the size of the shape %s overflows",
                       sv_shape_format(&form->shape, text));
    form->blocks = sv_blocks_cut(&form->shape, element_bytes, node->member.servers);
    if (form->blocks.elements * element_bytes > SV_MAX_TENSOR_BYTES)
        return sv_fail(SV_EINVAL, "the shape %s takes %" PRIu64 " bytes, and the limit is %" PRIu64,
                       sv_shape_format(&form->shape, text), form->blocks.elements * element_bytes,
                       SV_MAX_TENSOR_BYTES);
    return SV_OK;
}
