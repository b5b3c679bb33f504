/* A set of ranges of addresses, which may overlap, and finding those that overlap a given one in
 * logarithmic time. It is a treap in the order of their starts. The caller owns each interval, and
 * a set is a pointer to its root, NULL when it is empty. */
#ifndef SV_BASE_INTERVALS_H
#define SV_BASE_INTERVALS_H

#include <stdint.h>

struct sv_interval {
    uintptr_t start, end;  /* not empty while it is in a set */
    uintptr_t subtree_end; /* the highest end below it, itself included */
    struct sv_interval *left, *right;
    struct sv_interval *next_found;
};

static inline struct sv_interval sv_interval_of(uintptr_t start, uintptr_t end)
{
    return (struct sv_interval){ .start = start, .end = end };
}

void sv_intervals_add(struct sv_interval **set, struct sv_interval *interval);

/* The interval must be in the set. */
void sv_intervals_remove(struct sv_interval **set, const struct sv_interval *interval);

/* Those that overlap the range, as a list, which the next search may change. */
struct sv_interval *sv_intervals_find(struct sv_interval *set, uintptr_t start, uintptr_t end);

/* For a set that owns its intervals: add the range, as one with all those that it touches. */
int sv_intervals_cover(struct sv_interval **set, uintptr_t start, uintptr_t end);

/* Leave it empty. Each interval must begin a block from malloc. */
void sv_intervals_free(struct sv_interval **set);

static inline struct sv_interval *sv_intervals_next(const struct sv_interval *found)
{
    return found->next_found;
}

#endif
