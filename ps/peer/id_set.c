/* A sorted array of runs of ids. */
#include <stdlib.h>
#include <string.h>

#include "ps/peer/internal.h"

struct sv_id_run {
    uint64_t first, last;
};

/* The index of the first run that ends at or after the id, or the count of runs. */
static size_t search(const struct sv_id_set *set, uint64_t id)
{
    size_t low = 0, high = set->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (set->runs[middle].last < id)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

bool sv_id_set_has(const struct sv_id_set *set, uint64_t id)
{
    size_t index = search(set, id);
    return index < set->count && set->runs[index].first <= id;
}

static int insert_run(struct sv_id_set *set, size_t index, uint64_t id)
{
    if (set->count == set->capacity) {
        size_t capacity = 2 * set->capacity + 8;
        struct sv_id_run *runs = reallocarray(set->runs, capacity, sizeof(*runs));
        if (runs == NULL)
            return sv_fail_memory();
        set->runs = runs;
        set->capacity = capacity;
    }
    struct sv_id_run *run = set->runs + index;
    memmove(run + 1, run, (set->count++ - index) * sizeof(*run));
    *run = (struct sv_id_run){ id, id };
    return SV_OK;
}

int sv_id_set_add(struct sv_id_set *set, uint64_t id)
{
    if (sv_id_set_has(set, id))
        return SV_OK;
    size_t next = search(set, id);
    struct sv_id_run *runs = set->runs;
    bool joins_previous = next > 0 && runs[next - 1].last + 1 == id;
    bool joins_next = next < set->count && runs[next].first - 1 == id;
    if (joins_previous && joins_next) {
        runs[next - 1].last = runs[next].last;
        memmove(runs + next, runs + next + 1, (--set->count - next) * sizeof(*runs));
    } else if (joins_previous) {
        runs[next - 1].last = id;
    } else if (joins_next) {
        runs[next].first = id;
    } else {
        return insert_run(set, next, id);
    }
    return SV_OK;
}

void sv_id_set_free(struct sv_id_set *set)
{
    free(set->runs);
    *set = (struct sv_id_set){ 0 };
}
