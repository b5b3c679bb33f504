/* A dict finds and lists what a plain array says is there. */
#include "src/base/dict.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/support/suite.h"

struct item {
    union {
        uint64_t words[3];
        char text[24];
    } key;
    size_t key_bytes;
    uint64_t added_at; /* 0 while it is not in the dict */
};

static struct item items[3000];
static uint64_t additions;

/* Keys of 1 to 3 words that differ in one of them, or with 0 words, names of several lengths. */
static void make_items(size_t count, size_t words, uint64_t seed)
{
    for (size_t i = 0; i < count; i++) {
        struct item *item = &items[i];
        *item = (struct item){ .key.words = { seed, seed, seed }, .key_bytes = 8 * words };
        if (words > 0)
            item->key.words[i % words] += (i + 1) << (seed % 48);
        else
            item->key_bytes =
                (size_t)sprintf(item->key.text, "%.*s%zu", (int)(i % 13), "layer.weight.", i);
    }
}

/* Adds the item or removes it, by a copy of its key. Returns whether the dict was right. */
static bool toggle(struct sv_dict *dict, struct item *item)
{
    struct item same = *item, *expected = item->added_at != 0 ? item : NULL;
    item->added_at = expected == NULL ? ++additions : 0;
    return sv_dict_find(dict, &same.key, same.key_bytes) == expected &&
           sv_dict_remove(dict, &same.key, same.key_bytes) == expected &&
           (expected != NULL || sv_dict_add(dict, item, &item->key, item->key_bytes) == SV_OK);
}

/* Few items keep the table small, so that runs of slots wrap around its end. */
START_TEST(items_are_found_until_they_are_removed)
{
    static const size_t counts[] = { 1, 8, 16, 100, 3000 };
    for (uint64_t seed = 1; seed <= 40; seed++) {
        size_t count = counts[seed % SV_COUNT_OF(counts)], wrong = 0, there = 0;
        make_items(count, seed % 4, seed);
        struct sv_dict dict = { 0 };
        uint64_t random = seed;
        for (int turn = 0; turn < 20000 && wrong == 0; turn++)
            wrong += !toggle(&dict, &items[random_next(&random) % count]);
        for (size_t i = 0; i < count; i++)
            there += items[i].added_at != 0;
        ck_assert_uint_eq(wrong, 0);
        ck_assert_uint_eq(sv_dict_count(&dict), there);
        sv_dict_free(&dict, NULL);
    }
}
END_TEST

static struct item *oldest_after(uint64_t added_at, size_t count)
{
    struct item *oldest = NULL;
    for (struct item *item = items; item < items + count; item++)
        if (item->added_at > added_at && (oldest == NULL || item->added_at < oldest->added_at))
            oldest = item;
    return oldest;
}

START_TEST(a_loop_goes_in_the_order_of_adding_while_items_come_and_go)
{
    for (uint64_t seed = 1; seed <= 40; seed++) {
        size_t count = 3 * seed, wrong = 0, visits = 0;
        make_items(count, seed % 4, seed);
        struct sv_dict dict = { 0 };
        for (size_t i = 0; i < count; i += 2)
            wrong += !toggle(&dict, &items[i]);
        uint64_t random = seed, reached = 0;
        struct item *item;
        SV_DICT_EACH(item, &dict) {
            wrong += item != oldest_after(reached, count);
            reached = item->added_at;
            for (int turn = 0; turn < 5 && visits < 200; turn++)
                wrong += !toggle(&dict, &items[random_next(&random) % count]);
            visits++;
        }
        ck_assert_uint_eq(wrong, 0);
        ck_assert_ptr_null(oldest_after(reached, count));
        sv_dict_free(&dict, NULL);
    }
}
END_TEST

static void mark_freed(void *item)
{
    ((struct item *)item)->added_at = 0;
}

START_TEST(items_that_pass_through_need_no_more_memory)
{
    make_items(3000, 1, 1);
    struct sv_dict dict = { 0 };
    const void *memory = NULL;
    for (size_t i = 0; i < 3000; i++) {
        ck_assert(toggle(&dict, &items[i]) && (i < 20 || toggle(&dict, &items[i - 20])));
        memory = i <= 100 ? dict.entries : memory;
        ck_assert_ptr_eq(dict.entries, memory);
    }
    sv_dict_free(&dict, mark_freed);
    ck_assert_ptr_null(oldest_after(0, 3000));
    ck_assert_uint_eq(sv_dict_count(&dict), 0);
}
END_TEST

int main(void)
{
    return SUITE_RUN("dict", items_are_found_until_they_are_removed,
                     a_loop_goes_in_the_order_of_adding_while_items_come_and_go,
                     items_that_pass_through_need_no_more_memory);
}
