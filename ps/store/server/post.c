/* A worker's post: checking it on arrival, and answering it. */
#include <stdlib.h>
#include <string.h>

#include "ps/store/server/server.h"
#include "src/base/dtype.h"

static bool piece_valid(const struct sv_server *server, const struct sv_post_record *record,
                        const struct sv_piece *piece)
{
    size_t element_bytes = sv_dtype_size(piece->dtype);
    if (sv_dtype_accumulator(piece->dtype) != sv_dtype_accumulator(record->dtype) ||
        !sv_box_within(&piece->box, &record->shape) || piece->offset % element_bytes != 0 ||
        !(record->action & (piece->terms > 0 ? SV_PUSH : SV_PULL)))
        return false;
    uint64_t end = piece->offset, step;
    for (uint64_t axis = 0; axis < record->shape.axes; axis++)
        if (piece->strides[axis] % element_bytes != 0 ||
            __builtin_mul_overflow(piece->box.size[axis] - 1, piece->strides[axis], &step) ||
            __builtin_add_overflow(end, step, &end))
            return false;
    uint64_t limit = piece->key.bytes;
    if (piece->is_inline)
        limit = piece->terms > 0 ? record->in_bytes : record->out_bytes;
    if (piece->is_inline ? server->member.gpu != NULL : piece->terms == 0 && piece->key.read_only)
        return false;
    return limit >= element_bytes && end <= limit - element_bytes;
}

static bool post_valid(struct sv_server *server, const struct sv_post_record *record, size_t bytes)
{
    if (bytes < sizeof(*record) ||
        bytes != sizeof(*record) + record->piece_count * sizeof(struct sv_piece) + record->in_bytes)
        return false;
    const struct sv_context *context = sv_context_find(server, record->round.context);
    size_t element_bytes = sv_dtype_size(record->dtype);
    bool stored = context != NULL && (context->keep > 0 || context->owner != NULL);
    if (context == NULL || element_bytes == 0 || record->op >= SV_OP_COUNT ||
        (record->op != SV_OP_COPY && !sv_dtype_reducible(record->dtype)) ||
        record->action < SV_PUSH || record->action > SV_PUSH_PULL ||
        (record->action == SV_PULL && (!stored || record->op != SV_OP_COPY)) ||
        (record->step > 0 && (context->rule.kind == 0 || record->action == SV_PULL)) ||
        record->out_bytes > SV_INLINE_BYTES || !sv_shape_valid(&record->shape, element_bytes))
        return false;
    uint64_t elements = sv_shape_elements(&record->shape);
    if (record->range.first > elements || record->range.count > elements - record->range.first ||
        record->text[sizeof(record->text) - 1] != '\0' || record->terms > UINT32_MAX)
        return false;
    if (stored &&
        (record->dtype != context->dtype || record->shard_offset % element_bytes != 0 ||
         record->shard_offset > context->shard_bytes ||
         record->range.count * element_bytes > context->shard_bytes - record->shard_offset))
        return false;
    for (uint32_t i = 0; i < record->piece_count; i++)
        if (!piece_valid(server, record, &record->pieces[i]))
            return false;
    return true;
}

int sv_post_read(struct sv_server *server, struct sv_client *client, const void *data, size_t bytes,
                 struct sv_post **post_p)
{
    const struct sv_post_record *record = data;
    if (!post_valid(server, record, bytes))
        return sv_record_refuse(SV_RECORD_POST, bytes);
    size_t padded = sv_round_up(bytes, sizeof(uint64_t));
    struct sv_post *post = malloc(sizeof(*post) + padded + record->out_bytes);
    if (post == NULL)
        return sv_fail_memory();
    char *tail = memcpy(post + 1, data, bytes);
    *post = (struct sv_post){ .request_id = record->request_id,
                              .client = client,
                              .link = client->link,
                              .record = (void *)tail,
                              .in_payload = tail + bytes - record->in_bytes,
                              .out_payload = memset(tail + padded, 0, record->out_bytes) };
    int status = sv_index_add(&client->posts_by_request_id, post, sizeof(post->request_id));
    if (status != SV_OK) {
        free(post);
        return status;
    }
    DL_APPEND(client->posts, post);
    *post_p = post;
    return SV_OK;
}

struct sv_post *sv_post_find(const struct sv_client *client, uint64_t request_id)
{
    return sv_index_find(&client->posts_by_request_id, &request_id, sizeof(request_id));
}

static void unlist(struct sv_post *post)
{
    sv_index_remove(&post->client->posts_by_request_id, post, sizeof(post->request_id));
    DL_DELETE(post->client->posts, post);
}

void sv_post_free(struct sv_post *post)
{
    if (post != NULL && !post->answered)
        unlist(post);
    free(post);
}

void sv_post_answer(struct sv_post *post)
{
    const struct sv_block_round *round = post->round;
    post->answered = true;
    unlist(post);
    const void *tail = round->failed ? (const void *)round->fault : post->out_payload;
    size_t tail_bytes = round->failed ? round->fault_bytes : post->record->out_bytes;
    struct sv_answer_record *answer =
        sv_link_record(post->link, SV_RECORD_ANSWER, sizeof(*answer) + tail_bytes);
    if (answer == NULL)
        return;
    *answer = (struct sv_answer_record){ .request_id = post->request_id,
                                         .failed = round->failed,
                                         .taken_bytes = post->taken_bytes,
                                         .given_bytes = post->given_bytes };
    if (tail_bytes > 0)
        memcpy(answer + 1, tail, tail_bytes);
}
