/* `shardvan checkpoint verify`: reads every shard, and names each that is damaged. */
#include "cli/checkpoint/checkpoint.h"
#include "src/base/error.h"

static int note_damage(json_t *damaged, const char *file, const struct sv_error *error)
{
    json_t *entry = json_pack("{s:s, s:o}", "file", file, "error", sv_cli_json_string(error->text));
    return json_array_append_new(damaged, entry) == 0 ? SV_OK : sv_fail_memory();
}

static int verify_shards(struct sv_checkpoint *checkpoint, json_t *damaged, size_t *count_p)
{
    const struct sv_shard *shards = sv_checkpoint_shards(checkpoint, count_p);
    const struct sv_access access = { .progress = sv_cli_progress_add };
    for (size_t i = 0; i < *count_p; i++) {
        const struct sv_error *error = sv_error_of(sv_checkpoint_verify(checkpoint, i, &access));
        if (error == NULL)
            continue;
        sv_cli_checkpoint_say("verify", error);
        if (note_damage(damaged, shards[i].name, error) != SV_OK)
            return SV_ENOMEM;
    }
    if (json_array_size(damaged) > 0)
        return sv_fail(SV_EINVAL, "damaged shards: %zu of %zu", json_array_size(damaged), *count_p);
    return SV_OK;
}

int sv_cli_checkpoint_verify(const struct sv_cli_checkpoint_args *args)
{
    struct sv_checkpoint *checkpoint = NULL;
    json_t *damaged = json_array();
    char size[SV_CLI_SIZE_TEXT_BYTES];
    size_t shards = 0;
    uint64_t bytes = 0;
    int rc = sv_checkpoint_open(args->paths[0], &checkpoint);
    if (rc == SV_OK) {
        bytes = sv_cli_checkpoint_bytes(checkpoint);
        sv_cli_progress_begin("verifying", bytes);
        rc = verify_shards(checkpoint, damaged, &shards);
        sv_cli_progress_clear();
    } else if (args->json) {
        json_t *text = sv_cli_json_string(sv_last_error()); /* standard error gets the same text */
        rc = text != NULL ? sv_fail(rc, "%s", json_string_value(text)) : rc;
        json_decref(text);
        (void)note_damage(damaged, SV_MANIFEST_NAME, sv_error_caught());
    }
    sv_checkpoint_close(checkpoint);

    json_t *report = json_pack("{s:b, s:I, s:I, s:o}", "verified", rc == SV_OK, "shards",
                               (json_int_t)shards, "bytes", (json_int_t)bytes, "damaged", damaged);
    if (report == NULL)
        return sv_fail_memory();
    if (args->json && json_dumpf(report, stdout, 0) == 0)
        putchar('\n');
    else if (!args->json && rc == SV_OK)
        printf("verified: %s in %zu shard%s\n", sv_cli_size_text(bytes, size), shards,
               shards == 1 ? "" : "s");
    json_decref(report);
    return rc;
}
