/* An index finds what a plain array says is there. */
#include "src/base/index.h"

#include <stdbool.h>

#include "tests/support/suite.h"

struct item {
    uint64_t key[3];
    bool is_there;
};

/* Few items keep the table small, so that runs of slots wrap around its end. */
static void add_and_remove(size_t count, size_t words, uint64_t seed)
{
    static struct item items[3000];
    ck_assert(count > 0 && count <= SV_COUNT_OF(items));
    size_t key_bytes = words * sizeof(uint64_t);
    for (size_t i = 0; i < count; i++) {
        items[i] = (struct item){ .key = { seed, seed, seed } };
        items[i].key[i % words] += (i + 1) << (seed % 48);
    }
    struct sv_index index = { 0 };
    size_t wrong = 0;
    for (int turn = 0; turn < 20000; turn++) {
        struct item *item = &items[random_next(&seed) % count], same = *item;
        wrong += sv_index_find(&index, same.key, key_bytes) != (item->is_there ? item : NULL);
        if (wrong > 0)
            break;
        if (item->is_there)
            sv_index_remove(&index, item, key_bytes);
        else
            wrong += sv_index_add(&index, item, key_bytes) != SV_OK;
        item->is_there = !item->is_there;
    }
    ck_assert_uint_eq(wrong, 0);
    sv_index_free(&index);
}

START_TEST(items_are_found_until_they_are_removed)
{
    static const size_t counts[] = { 1, 8, 16, 100, 3000 };
    for (uint64_t seed = 1; seed <= 50; seed++)
        add_and_remove(counts[seed % SV_COUNT_OF(counts)], 1 + seed % 3, seed);
}
END_TEST

int main(void)
{
    return SUITE_RUN("index", items_are_found_until_they_are_removed);
}
