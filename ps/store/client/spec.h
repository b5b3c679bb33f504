/* The options of a tensor or set as the scheduler keeps them, for workers that open it by name. */
#ifndef SV_PS_STORE_CLIENT_SPEC_H
#define SV_PS_STORE_CLIENT_SPEC_H

#include "ps/node/worker.h"

/* The name of a tensor's set, with its zero byte, follows the writers. */
struct sv_spec {
    struct sv_shape shape;
    uint64_t lease_ms;
    struct sv_rule rule;
    int32_t dtype, keep;
    uint32_t set_name_bytes;
    int32_t writer_count; /* 0 for all */
    int32_t writers[];
};

/* Tell the scheduler, which checks that all workers agree, and take the id and first server that
 * it grants. form is NULL for a set. */
int sv_spec_claim(struct sv_sequence *sequence, const struct sv_form *form, const char *definition);

/* The spec in what the scheduler gave, or NULL with the last error set. */
const struct sv_spec *sv_spec_read(const void *data, size_t bytes);

#endif
