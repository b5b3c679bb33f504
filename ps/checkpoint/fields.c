/* A manifest's fields, tensors and optimizers, to and from JSON. */
#include <string.h>

#include "ps/checkpoint/contents.h"

enum {
    SGD = 1 << SV_SGD | 1 << SV_CUSTOM,
    ADAM = 1 << SV_ADAM | 1 << SV_ADAMW | 1 << SV_CUSTOM,
};

static const struct {
    const char *name;
    size_t offset;
    unsigned kinds; /* that use it */
} numbers[] = {
    { "lr", offsetof(struct sv_optimizer, lr), SGD | ADAM },
    { "weight_decay", offsetof(struct sv_optimizer, weight_decay), SGD | ADAM },
    { "momentum", offsetof(struct sv_optimizer, momentum), SGD },
    { "dampening", offsetof(struct sv_optimizer, dampening), SGD },
    { "beta1", offsetof(struct sv_optimizer, beta1), ADAM },
    { "beta2", offsetof(struct sv_optimizer, beta2), ADAM },
    { "eps", offsetof(struct sv_optimizer, eps), ADAM },
};

static double *number_in(struct sv_optimizer *optimizer, size_t index)
{
    return (double *)(void *)((char *)optimizer + numbers[index].offset);
}

static int fail_field(const char *field, const char *wanted)
{
    return sv_fail(SV_EINVAL, "\"%s\" is missing, or is not %s", field, wanted);
}

int sv_field_number(json_t *object, const char *field, uint64_t *number_p)
{
    json_t *value = json_object_get(object, field);
    if (!json_is_integer(value) || json_integer_value(value) < 0)
        return fail_field(field, "a whole number of 0 or more");
    *number_p = (uint64_t)json_integer_value(value);
    return SV_OK;
}

int sv_field_text(json_t *object, const char *field, const char **text_p)
{
    json_t *value = json_object_get(object, field);
    if (!json_is_string(value) || strlen(json_string_value(value)) != json_string_length(value))
        return fail_field(field, "a string without NUL");
    *text_p = json_string_value(value);
    return SV_OK;
}

int sv_field_sum(json_t *object, const char *field, uint64_t *sum_p)
{
    return sv_sums_from_json(json_object_get(object, field), sum_p, 1)
               ? SV_OK
               : fail_field(field, "16 hexadecimal digits");
}

static json_t *rule_to_json(const struct sv_rule *rule)
{
    if (rule->kind == 0)
        return json_null();
    struct sv_optimizer optimizer = sv_rule_optimizer(rule);
    json_auto_t *object = json_pack("{s:s}", "kind", sv_optimizer_kind_name(rule->kind));
    int failed = 0;
    if (rule->kind == SV_CUSTOM) {
        failed |= json_object_set_new(object, "update", json_string(rule->update));
        failed |= json_object_set_new(object, "states", json_integer(rule->states));
    }
    for (size_t i = 0; i < SV_COUNT_OF(numbers); i++)
        if (numbers[i].kinds & 1U << rule->kind)
            failed |=
                json_object_set_new(object, numbers[i].name, json_real(*number_in(&optimizer, i)));
    if (SGD & 1U << rule->kind)
        failed |= json_object_set_new(object, "nesterov", json_boolean(optimizer.nesterov));
    return failed == 0 ? json_incref(object) : NULL;
}

static int read_kind(json_t *object, struct sv_optimizer *optimizer)
{
    const char *name = "";
    uint64_t states = 0;
    uint32_t kind = SV_SGD;
    SV_TRY(sv_field_text(object, "kind", &name));
    while (sv_optimizer_kind_name(kind) != NULL && strcmp(sv_optimizer_kind_name(kind), name) != 0)
        kind++;
    if (sv_optimizer_kind_name(kind) == NULL)
        return sv_fail(SV_EINVAL, "\"%.*s\" is not a known kind", SV_SAFETENSORS_NAME(name));
    if (kind == SV_CUSTOM && (sv_field_text(object, "update", &optimizer->update) != SV_OK ||
                              sv_field_number(object, "states", &states) != SV_OK))
        return SV_EINVAL;
    optimizer->kind = (enum sv_optimizer_kind)kind;
    optimizer->states = (int)sv_min(states, INT_MAX);
    return SV_OK;
}

static int rule_from_json(json_t *object, struct sv_rule *rule)
{
    struct sv_optimizer optimizer = SV_SGD_INIT;
    if (json_is_null(object))
        return SV_OK;
    SV_TRY(read_kind(object, &optimizer));
    for (size_t i = 0; i < SV_COUNT_OF(numbers); i++) {
        json_t *value = json_object_get(object, numbers[i].name);
        if (json_is_number(value))
            *number_in(&optimizer, i) = json_number_value(value);
        else if (numbers[i].kinds & 1U << optimizer.kind)
            return fail_field(numbers[i].name, "a number");
    }
    json_t *nesterov = json_object_get(object, "nesterov");
    if (SGD & 1U << optimizer.kind && !json_is_boolean(nesterov))
        return fail_field("nesterov", "true or false");
    optimizer.nesterov = json_is_true(nesterov);
    return sv_rule_read(&optimizer, rule);
}

json_t *sv_saved_to_json(const struct sv_saved *tensor)
{
    return json_pack("{s:s, s:s, s:o, s:I, s:I, s:o}", "name", tensor->name, "dtype",
                     sv_dtype_name(tensor->dtype), "shape",
                     sv_safetensors_shape(tensor->shape.size, tensor->shape.axes), "version",
                     (json_int_t)tensor->version, "steps", (json_int_t)tensor->steps, "optimizer",
                     rule_to_json(&tensor->rule));
}

int sv_saved_from_json(json_t *entry, struct sv_saved *tensor)
{
    const char *dtype = "";
    int axes = 0;
    *tensor = (struct sv_saved){ .name = "" };
    if (sv_field_text(entry, "name", &tensor->name) != SV_OK)
        return sv_fail_within("a tensor");
    if (sv_field_text(entry, "dtype", &dtype) != SV_OK ||
        sv_dtype_parse(dtype, &tensor->dtype) != SV_OK ||
        sv_safetensors_read_sizes(entry, "shape", SV_MAX_AXES, tensor->shape.size, &axes) !=
            SV_OK ||
        sv_field_number(entry, "version", &tensor->version) != SV_OK ||
        sv_field_number(entry, "steps", &tensor->steps) != SV_OK)
        return sv_fail_in_tensor(tensor->name);
    tensor->shape.axes = (uint64_t)axes;
    if (rule_from_json(json_object_get(entry, "optimizer"), &tensor->rule) != SV_OK)
        return sv_fail_within("tensor \"%.*s\": optimizer", SV_SAFETENSORS_NAME(tensor->name));
    return SV_OK;
}

json_t *sv_shard_to_json(const struct sv_shard *shard)
{
    return json_pack("{s:s, s:I, s:o}", "name", shard->name, "size", (json_int_t)shard->bytes,
                     "header_xxh3", sv_sums_to_json(&shard->header_sum, 1));
}
