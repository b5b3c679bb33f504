/* The rules of the format that the reader and the writer share. */
#ifndef SV_SAFETENSORS_FORMAT_H
#define SV_SAFETENSORS_FORMAT_H

#include "src/safetensors/safetensors.h"

#define SV_SAFETENSORS_LENGTH_BYTES sizeof(uint64_t)
#define SV_SAFETENSORS_METADATA "__metadata__"

/* For "%.*s": a name, cut so that the rest of a message has room. */
#define SV_SAFETENSORS_NAME(name) sv_safetensors_shown_bytes(name), (name)
int sv_safetensors_shown_bytes(const char *name);

/* The reverse of sv_dtype_code. */
int sv_safetensors_dtype_parse(const char *name, enum sv_dtype *dtype_p);

/* Sizes as a JSON list, or NULL without memory. */
json_t *sv_safetensors_shape(const uint64_t *sizes, size_t axes);

/* Read the list of whole numbers that is a field of a JSON object. */
int sv_safetensors_read_sizes(json_t *entry, const char *field, size_t capacity, uint64_t *sizes,
                              int *count_p);

/* A header counts F4's 4-bit numbers, and a tensor their bytes. These turn a header's shape into
 * the tensor's, in place, and back. */
int sv_safetensors_pack_shape(struct sv_safetensor *tensor);
int sv_safetensors_unpack_shape(const struct sv_safetensor *tensor, uint64_t sizes[SV_MAX_AXES]);

/* Fails unless tensor->bytes is what its shape and dtype need. */
int sv_safetensors_check_size(const struct sv_safetensor *tensor);

int sv_safetensors_check_metadata(json_t *metadata);

#endif
