/* A set of intervals finds what a search through a plain array does. */
#include "src/base/intervals.h"

#include "tests/support/suite.h"

struct item {
    struct sv_interval interval;
    bool is_there;
};

static void add_remove_and_find(uint64_t longest, uint64_t seed)
{
    struct item items[200] = { 0 };
    struct sv_interval *set = NULL;
    size_t wrong = 0, total = 0;
    for (int turn = 0; turn < 5000; turn++) {
        struct item *item = &items[random_next(&seed) % SV_COUNT_OF(items)];
        uintptr_t start = random_next(&seed) % 300, end = start + 1 + random_next(&seed) % longest;
        size_t expected = 0;
        for (const struct item *other = items; other < items + SV_COUNT_OF(items); other++)
            expected +=
                other->is_there && other->interval.start < end && start < other->interval.end;
        total += expected;
        for (struct sv_interval *found = sv_intervals_find(set, start, end); found != NULL;
             found = found->next_found, expected--)
            wrong +=
                !((struct item *)found)->is_there || found->start >= end || found->end <= start;
        wrong += expected != 0;
        if (item->is_there) {
            sv_intervals_remove(&set, &item->interval);
        } else {
            item->interval = (struct sv_interval){ .start = start, .end = end };
            sv_intervals_add(&set, &item->interval);
        }
        item->is_there = !item->is_there;
    }
    ck_assert_uint_gt(total, 0);
    ck_assert_uint_eq(wrong, 0);
}

START_TEST(a_search_gives_each_overlapping_interval_once)
{
    for (uint64_t seed = 1; seed <= 9; seed++)
        add_remove_and_find(UINT64_C(1) << (seed - 1), seed);
}
END_TEST

int main(void)
{
    return SUITE_RUN("intervals", a_search_gives_each_overlapping_interval_once);
}
