/* Errors and names on the wire. */
#include "ps/peer/protocol.h"

#include <jansson.h>
#include <shardvan/store.h>
#include <stdlib.h>
#include <string.h>

static size_t fault_bytes(const struct sv_error *error)
{
    return sizeof(struct sv_fault) + error->blamed_count * sizeof(sv_peer_id) + strlen(error->text);
}

static void fault_write(const struct sv_error *error, struct sv_fault *fault)
{
    fault->status = error->status;
    fault->blamed_count = error->blamed_count;
    memcpy(fault->blamed, error->blamed, error->blamed_count * sizeof(sv_peer_id));
    memcpy(fault->blamed + error->blamed_count, error->text, strlen(error->text));
}

void sv_fault_send(struct sv_link *link, uint32_t type, const void *head, size_t head_bytes)
{
    const struct sv_error *error = sv_error_last();
    char *record = sv_link_record(link, type, head_bytes + fault_bytes(error));
    if (record == NULL)
        return;
    memcpy(record, head, head_bytes);
    fault_write(error, (void *)(record + head_bytes));
}

struct sv_fault *sv_fault_keep(size_t *bytes_p)
{
    const struct sv_error *error = sv_error_last();
    struct sv_fault *fault = malloc(fault_bytes(error));
    if (fault != NULL)
        fault_write(error, fault);
    *bytes_p = fault != NULL ? fault_bytes(error) : 0;
    return fault;
}

int sv_fault_raise(const void *record, size_t record_bytes, size_t head_bytes)
{
    if (record_bytes < head_bytes + sizeof(struct sv_fault))
        return sv_fail(SV_EPROTO, "it failed, and the reason was lost");
    const struct sv_fault *fault = (const void *)((const char *)record + head_bytes);
    size_t rest = record_bytes - head_bytes - sizeof(*fault);
    if (fault->status >= SV_OK || fault->blamed_count > rest / sizeof(sv_peer_id))
        return sv_fail(SV_EPROTO, "it failed, and the reason is garbled");
    sv_error_init(sv_error_last(), sv_status_of_failure(fault->status), "%.*s",
                  (int)(rest - fault->blamed_count * sizeof(sv_peer_id)),
                  (const char *)(fault->blamed + fault->blamed_count));
    for (uint32_t i = 0; i < fault->blamed_count; i++)
        sv_error_blame(sv_error_last(), fault->blamed[i]);
    return sv_error_status();
}

int sv_name_check(const char *name, const char *what)
{
    if (name == NULL || strnlen(name, SV_MAX_NAME_BYTES + 1) > SV_MAX_NAME_BYTES)
        return sv_fail(SV_EINVAL, "a %s needs a name of at most %d bytes", what, SV_MAX_NAME_BYTES);
    return SV_OK;
}

int sv_tensor_name_check(const char *name)
{
    if (sv_name_check(name, "tensor") != SV_OK)
        return SV_EINVAL;
    json_error_t error;
    json_t *string = json_pack_ex(&error, 0, "s", name);
    if (string == NULL && json_error_code(&error) == json_error_invalid_utf8)
        return sv_fail(SV_EINVAL, "cannot open the tensor \"%s\": the name is not UTF-8", name);
    json_decref(string);
    return SV_OK;
}

int sv_fail_deleted(sv_peer_id user)
{
    return sv_fail(
        SV_EINVAL,
        sv_peer_world(user) == 0
            ? "it has been deleted"
            : "the job has deleted it, or has opened its name with other options; open it again");
}

int sv_record_refuse(uint32_t type, size_t bytes)
{
    return sv_fail(SV_EPROTO, "it sent a malformed record (type %u, %zu bytes)", type, bytes);
}
