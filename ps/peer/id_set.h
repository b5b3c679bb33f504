/* A set of ids, kept as runs of consecutive ones. Ids are given out in order and never reused, so
 * the deleted ones take no more runs than there are live ones between them. Zeroed, it is empty. */
#ifndef SV_PS_PEER_ID_SET_H
#define SV_PS_PEER_ID_SET_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct sv_id_set {
    struct sv_id_run *runs; /* rising, with gaps between them */
    size_t count, capacity;
};

bool sv_id_set_has(const struct sv_id_set *set, uint64_t id);
int sv_id_set_add(struct sv_id_set *set, uint64_t id);
void sv_id_set_free(struct sv_id_set *set);

#endif
