/* A model in safetensors files, laid out as Hugging Face's libraries do it. */
#ifndef SV_CLI_MODEL_H
#define SV_CLI_MODEL_H

#include "src/safetensors/safetensors.h"

struct sv_model_file {
    char *path;
    struct sv_safetensors content;
};

struct sv_model {
    struct sv_model_file *files;
    size_t file_count;
    struct sv_safetensor *tensors; /* of all files, in the order of the files and their data */
    size_t count;
    uint64_t bytes;   /* of all tensors */
    json_t *metadata; /* the first file that has a key gives its value; NULL if none has any */
};

/* Map a model's files and check their headers. source is a file, an index, or a folder that holds
 * one model.
 * Ownership: the caller calls sv_model_close, after a failure too. */
int sv_model_open(const char *source, struct sv_model *model);
void sv_model_close(struct sv_model *model);

#endif
