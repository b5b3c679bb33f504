/* The treap of intervals. */
#include "src/base/intervals.h"

#include "src/base/error.h"
#include "src/base/util.h"

/* A hash of its address. Parents have higher ones, which keeps the tree balanced. */
static uint64_t priority_of(const struct sv_interval *interval)
{
    uint64_t hash = (uintptr_t)interval * UINT64_C(0x9e3779b97f4a7c15);
    return (hash ^ hash >> 32) * UINT64_C(0x9e3779b97f4a7c15);
}

static bool precedes(const struct sv_interval *a, const struct sv_interval *b)
{
    return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static struct sv_interval *updated(struct sv_interval *root)
{
    root->subtree_end =
        sv_max(root->end, sv_max(root->left != NULL ? root->left->subtree_end : 0,
                                 root->right != NULL ? root->right->subtree_end : 0));
    return root;
}

/* Into the intervals that precede the pivot, and the others. */
static void split(struct sv_interval *root, const struct sv_interval *pivot,
                  struct sv_interval **before_p, struct sv_interval **after_p)
{
    if (root == NULL) {
        *before_p = *after_p = NULL;
    } else if (precedes(root, pivot)) {
        split(root->right, pivot, &root->right, after_p);
        *before_p = updated(root);
    } else {
        split(root->left, pivot, before_p, &root->left);
        *after_p = updated(root);
    }
}

static struct sv_interval *join(struct sv_interval *before, struct sv_interval *after)
{
    if (before == NULL || after == NULL)
        return before != NULL ? before : after;
    if (priority_of(before) > priority_of(after)) {
        before->right = join(before->right, after);
        return updated(before);
    }
    after->left = join(before, after->left);
    return updated(after);
}

void sv_intervals_add(struct sv_interval **set, struct sv_interval *interval)
{
    uint64_t priority = priority_of(interval);
    while (*set != NULL && priority_of(*set) > priority) {
        (*set)->subtree_end = sv_max((*set)->subtree_end, interval->end);
        set = precedes(interval, *set) ? &(*set)->left : &(*set)->right;
    }
    split(*set, interval, &interval->left, &interval->right);
    *set = updated(interval);
}

void sv_intervals_remove(struct sv_interval **set, const struct sv_interval *interval)
{
    struct sv_interval *root = *set;
    if (root == interval) {
        *set = join(root->left, root->right);
        return;
    }
    sv_intervals_remove(precedes(interval, root) ? &root->left : &root->right, interval);
    if (root->subtree_end == interval->end)
        updated(root);
}

static void collect(struct sv_interval *root, uintptr_t start, uintptr_t end,
                    struct sv_interval **found_p)
{
    for (; root != NULL && root->subtree_end > start; root = root->right) {
        collect(root->left, start, end, found_p);
        if (root->start >= end)
            return;
        if (root->end > start) {
            root->next_found = *found_p;
            *found_p = root;
        }
    }
}

struct sv_interval *sv_intervals_find(struct sv_interval *set, uintptr_t start, uintptr_t end)
{
    struct sv_interval *found = NULL;
    collect(set, start, end, &found);
    return found;
}

int sv_intervals_cover(struct sv_interval **set, uintptr_t start, uintptr_t end)
{
    struct sv_interval *joined, *other;
    SV_TRY(sv_calloc(&joined, 1));
    while ((other = sv_intervals_find(*set, start - (start > 0), end + 1)) != NULL) {
        start = sv_min(start, other->start);
        end = sv_max(end, other->end);
        sv_intervals_remove(set, other);
        free(other);
    }
    *joined = sv_interval_of(start, end);
    sv_intervals_add(set, joined);
    return SV_OK;
}

void sv_intervals_free(struct sv_interval **set)
{
    if (*set == NULL)
        return;
    sv_intervals_free(&(*set)->left);
    sv_intervals_free(&(*set)->right);
    free(*set);
    *set = NULL;
}
