/* Errors and names in records. */
#include <string.h>

#include "ps/peer/internal.h"

void sv_record_send(struct sv_link *link, uint32_t type, const void *head, size_t head_bytes,
                    const struct sv_error *error)
{
    size_t blame_bytes = error != NULL ? error->blamed_count * sizeof(sv_peer_id) : 0;
    size_t text_bytes = error != NULL ? strlen(error->text) : 0;
    size_t tail_bytes = error != NULL ? sizeof(struct sv_wire_error) + blame_bytes + text_bytes : 0;
    char *record = link != NULL ? sv_link_record(link, type, head_bytes + tail_bytes) : NULL;
    if (record != NULL && head_bytes > 0)
        memcpy(record, head, head_bytes);
    if (record == NULL || error == NULL)
        return;
    struct sv_wire_error *sent = (void *)(record + head_bytes);
    *sent = (struct sv_wire_error){ error->status, error->blamed_count };
    memcpy(sent->blamed, error->blamed, blame_bytes);
    memcpy(sent->blamed + error->blamed_count, error->text, text_bytes);
}

struct sv_error *sv_record_read_error(const struct sv_record *record, size_t head_bytes,
                                      struct sv_error *error)
{
    if (record->bytes < head_bytes + sizeof(struct sv_wire_error))
        return sv_error_init(error, SV_EPROTO, "it failed, and the reason was lost");
    const struct sv_wire_error *sent = (const void *)((const char *)record->data + head_bytes);
    size_t rest = record->bytes - head_bytes - sizeof(*sent);
    if (sent->status >= SV_OK || sent->blamed_count > rest / sizeof(sv_peer_id))
        return sv_error_init(error, SV_EPROTO, "it failed, and the reason is garbled");
    sv_error_init(error, sv_status_of_failure(sent->status), "%.*s",
                  (int)(rest - sent->blamed_count * sizeof(sv_peer_id)),
                  (const char *)(sent->blamed + sent->blamed_count));
    for (uint32_t i = 0; i < sent->blamed_count; i++)
        sv_error_blame(error, sent->blamed[i]);
    return error;
}

int sv_record_refuse(uint32_t type, size_t bytes)
{
    return sv_fail(SV_EPROTO, "it sent a malformed record (type %u, %zu bytes)", type, bytes);
}

int sv_name_check(const char *name, const char *what)
{
    if (name == NULL || strnlen(name, SV_MAX_NAME_BYTES + 1) > SV_MAX_NAME_BYTES)
        return sv_fail(SV_EINVAL, "a %s needs a name of at most %d bytes", what, SV_MAX_NAME_BYTES);
    return SV_OK;
}
