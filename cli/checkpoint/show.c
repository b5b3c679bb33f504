/* `shardvan checkpoint show`: what a manifest says. */
#include <inttypes.h>
#include <shardvan/checkpoint.h>
#include <stdlib.h>
#include <string.h>

#include "cli/checkpoint/checkpoint.h"
#include "src/base/error.h"
#include "src/base/util.h"

uint64_t sv_cli_checkpoint_bytes(const struct sv_checkpoint *checkpoint)
{
    size_t count;
    const struct sv_saved *tensors = sv_checkpoint_tensors(checkpoint, &count);
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        for (int part = 0; part < SV_PART_COUNT; part++)
            bytes += sv_saved_bytes(&tensors[i], part);
    return bytes;
}

/* Tensors share few optimizers, so rows give a label, and legend maps each optimizer's text to its
 * label. NULL without memory. */
static const char *label_rule(json_t *legend, const struct sv_rule *rule)
{
    char text[SV_RULE_TEXT_BYTES];
    if (rule->kind == 0)
        return "-";
    sv_rule_format(rule, text);
    if (json_object_get(legend, text) == NULL)
        json_object_set_new(legend, text,
                            json_sprintf("%s #%zu", sv_optimizer_kind_name(rule->kind),
                                         json_object_size(legend) + 1));
    return json_string_value(json_object_get(legend, text));
}

static int print_tensors(const struct sv_saved *tensors, size_t count, json_t *legend)
{
    char shape[SV_SHAPE_TEXT_BYTES];
    int dtype_width = (int)strlen("dtype"), shape_width = (int)strlen("shape");
    for (size_t i = 0; i < count; i++) {
        dtype_width = (int)sv_max(dtype_width, strlen(sv_dtype_name(tensors[i].dtype)));
        shape_width = (int)sv_max(shape_width, strlen(sv_shape_format(&tensors[i].shape, shape)));
    }
    printf("\n%-*s  %-*s  %8s  %8s  %-10s  name\n", dtype_width, "dtype", shape_width, "shape",
           "version", "steps", "optimizer");
    for (const struct sv_saved *tensor = tensors; tensor < tensors + count; tensor++) {
        const char *label = label_rule(legend, &tensor->rule);
        if (label == NULL)
            return sv_fail_memory();
        printf("%-*s  %-*s  %8" PRIu64 "  %8" PRIu64 "  %-10s  ", dtype_width,
               sv_dtype_name(tensor->dtype), shape_width, sv_shape_format(&tensor->shape, shape),
               tensor->version, tensor->steps, label);
        sv_cli_print_text(stdout, tensor->name);
        putchar('\n');
    }
    const char *text;
    json_t *label;
    if (json_object_size(legend) > 0)
        putchar('\n');
    json_object_foreach(legend, text, label) {
        printf("%-10s  ", json_string_value(label));
        sv_cli_print_text(stdout, text);
        putchar('\n');
    }
    return SV_OK;
}

static int print_summary(const struct sv_checkpoint *checkpoint)
{
    char size[SV_CLI_SIZE_TEXT_BYTES];
    size_t tensor_count, shard_count;
    const struct sv_saved *tensors = sv_checkpoint_tensors(checkpoint, &tensor_count);
    sv_checkpoint_shards(checkpoint, &shard_count);
    char *metadata = sv_cli_json_text(sv_checkpoint_metadata(checkpoint));
    json_t *legend = json_object();
    int rc = metadata != NULL && legend != NULL ? SV_OK : sv_fail_memory();
    if (rc == SV_OK) {
        printf("tensors   %zu\nshards    %zu\nsize      %s\nmetadata  ", tensor_count, shard_count,
               sv_cli_size_text(sv_cli_checkpoint_bytes(checkpoint), size));
        sv_cli_print_text(stdout, metadata);
        putchar('\n');
    }
    if (rc == SV_OK && tensor_count > 0)
        rc = print_tensors(tensors, tensor_count, legend);
    json_decref(legend);
    free(metadata);
    return rc;
}

int sv_cli_checkpoint_show(const struct sv_cli_checkpoint_args *args)
{
    struct sv_checkpoint *checkpoint = NULL;
    char *description = NULL;
    int rc = args->json ? sv_checkpoint_describe(args->paths[0], &description)
                        : sv_checkpoint_open(args->paths[0], &checkpoint);
    if (description != NULL)
        fputs(description, stdout);
    if (checkpoint != NULL)
        rc = print_summary(checkpoint);
    sv_checkpoint_close(checkpoint);
    free(description);
    return rc;
}
