/* What tensors, sets and groups have in common: a name, writers, and the form of a round. */
#include <inttypes.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ps/worker/worker.h"

int sv_series_open(struct sv_series *series, struct sv_node *node, const char *name)
{
    *series = (struct sv_series){
        .node = node, .dtype = SV_FLOAT32, .writer_count = node->member.job_workers, .set = series
    };
    if (node->member.servers == 0)
        return sv_fail(SV_EINVAL, "the job has no servers");
    series->name = strdup(name);
    series->declared = calloc((size_t)node->member.servers, sizeof(*series->declared));
    return series->name != NULL && series->declared != NULL ? SV_OK : sv_fail_memory();
}

void sv_series_close(struct sv_series *series)
{
    if (series->prev != NULL)
        DL_DELETE(series->node->pushed, series);
    sv_error_free(series->stream_failure);
    free(series->declared);
    free(series->writers);
    free(series->name);
}

int sv_series_set_writers(struct sv_series *series, const int *ranks, int count, int workers)
{
    if (ranks == NULL && count == 0)
        return SV_OK;
    if (ranks == NULL || count < 1 || count > SV_MAX_RANKS)
        return sv_fail(SV_EINVAL, "the count of ranks is %d; list 1 to %d, or leave both unset",
                       count, workers);
    int32_t *writers = series->writers = malloc((size_t)count * sizeof(*writers));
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
    series->writer_count = count;
    if (series->party == 0 && count == workers) {
        free(writers);
        series->writers = NULL;
        return SV_OK;
    }
    /* Series with the same writers wait for the same workers, so they may share a lane. */
    uint8_t hash[crypto_generichash_BYTES_MIN];
    crypto_generichash(hash, sizeof(hash), (const uint8_t *)writers,
                       (size_t)count * sizeof(*writers), NULL, 0);
    memcpy(&series->lane, hash, sizeof(series->lane));
    return SV_OK;
}

int sv_series_share_writers(struct sv_series *series, const struct sv_series *other)
{
    return sv_series_set_writers(series, other->writers,
                                 other->writers != NULL ? other->writer_count : 0,
                                 series->node->member.job_workers);
}

bool sv_series_has_writer(const struct sv_series *series, int rank)
{
    if (series->party != series->node->member.party)
        return false;
    if (series->writers == NULL)
        return rank < series->writer_count;
    return bsearch(&rank, series->writers, (size_t)series->writer_count, sizeof(int32_t),
                   sv_compare_ranks) != NULL;
}

int sv_series_check_writer(const struct sv_series *series)
{
    const struct sv_member *member = &series->node->member;
    if (sv_series_has_writer(series, member->rank))
        return SV_OK;
    return sv_fail(SV_EINVAL, SV_PEER_FORMAT " is not one of its writers",
                   SV_PEER_ARGS(sv_member_self(member)));
}

char *sv_series_define(const struct sv_series *series, const char *head)
{
    char *definition = NULL;
    size_t bytes;
    FILE *text = open_memstream(&definition, &bytes);
    if (text == NULL)
        return NULL;
    if (series->set != series) {
        fprintf(text, "%s in the set \"%s\"", head, series->set->name);
    } else {
        fprintf(text, "%s with keep %u", head, series->keep);
        for (int i = 0; series->writers != NULL && i < series->writer_count; i++)
            fprintf(text, i == 0 ? " and writers %d" : ",%d", series->writers[i]);
        if (series->lease_ms != 0)
            fprintf(text, " and a lease of %" PRIu64 " ms", series->lease_ms);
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
