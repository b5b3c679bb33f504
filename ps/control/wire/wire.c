/* Values and errors of the control protocol. */
#include "ps/control/wire/wire.h"

#include <string.h>

#define BASE64 sodium_base64_VARIANT_ORIGINAL

json_t *sv_wire_from_bytes(const void *data, size_t bytes)
{
    size_t capacity = sodium_base64_encoded_len(bytes, BASE64);
    char *encoded = malloc(capacity);
    if (encoded == NULL)
        return NULL;
    sodium_bin2base64(encoded, capacity, bytes > 0 ? data : "", bytes, BASE64);
    json_t *value = json_string_nocheck(encoded);
    free(encoded);
    return value;
}

json_t *sv_wire_from_text(const char *text)
{
    return sv_wire_from_bytes(text, strlen(text));
}

const void *sv_wire_decode(json_t *message, const char *field, size_t *bytes_p)
{
    json_t *value = json_object_get(message, field);
    size_t length = json_string_length(value), bytes = 0;
    char *data = malloc(length + 1);
    int rc = SV_OK;
    if (data != NULL && (!json_is_string(value) ||
                         sodium_base642bin((uint8_t *)data, length, json_string_value(value),
                                           length, NULL, &bytes, NULL, BASE64) != 0))
        rc = sv_fail(SV_EPROTO, "a control message lacks a value, or has one that is not base64");
    else if (data == NULL || json_string_setn_nocheck(value, data, bytes) != 0)
        rc = sv_fail_memory();
    free(data);
    if (bytes_p != NULL)
        *bytes_p = bytes;
    return rc == SV_OK ? json_string_value(value) : NULL;
}

json_t *sv_wire_from_error(const struct sv_error *error)
{
    json_t *blamed = json_array();
    for (uint32_t i = 0; i < error->blamed_count; i++)
        json_array_append_new(blamed, json_integer(error->blamed[i]));
    return json_pack("{si so so}", "status", error->status, "text", sv_wire_from_text(error->text),
                     "blamed", blamed);
}

int sv_wire_to_error(json_t *value)
{
    const char *text = sv_wire_decode(value, "text", NULL);
    if (text == NULL)
        return sv_error_status();
    struct sv_error *error =
        sv_error_new(sv_status_of_failure(sv_wire_int(value, "status")), "%s", text);
    const json_t *blamed = json_object_get(value, "blamed");
    for (size_t i = 0; i < json_array_size(blamed); i++)
        sv_error_blame(error, (sv_peer_id)json_integer_value(json_array_get(blamed, i)));
    return sv_fail_with(error);
}

bool sv_wire_bool(const json_t *message, const char *field)
{
    return json_is_true(json_object_get(message, field));
}

json_int_t sv_wire_int(const json_t *message, const char *field)
{
    return json_integer_value(json_object_get(message, field));
}

const char *sv_wire_string(const json_t *message, const char *field)
{
    const char *text = json_string_value(json_object_get(message, field));
    return text != NULL ? text : "";
}

bool sv_wire_is(const json_t *message, const char *type)
{
    return strcmp(sv_wire_string(message, "type"), type) == 0;
}

json_t *sv_wire_gone(sv_peer_id peer, bool in_order, const char *how)
{
    return json_pack("{ss sI sb ss}", "type", "gone", "peer", (json_int_t)peer, "in_order",
                     in_order, "how", how);
}
