/* A tensor of 5 GiB on one server, so that offsets pass 32 bits at both ends. Worker 0 has plain
 * memory, and worker 1 memory from sv_alloc. */
#include <stdio.h>
#include <stdlib.h>

#include "tests/scale/scale.h"

#define BYTES (UINT64_C(5) << 30)
#define WORDS (BYTES / sizeof(uint32_t))

enum variant {
    TRANSIENT,
    STORED,
    STORED_BYTES, /* more than 2^32 elements */
};

/* No two words are alike, so one that lands in another's place shows. */
static void fill(uint32_t *words, uint32_t factor)
{
    for (uint64_t i = 0; i < WORDS; i++)
        words[i] = (uint32_t)(i + 1) * factor;
}

static bool holds(const uint32_t *words, uint32_t factor)
{
    uint32_t wrong = 0;
    for (uint64_t i = 0; i < WORDS; i++)
        wrong |= words[i] ^ (uint32_t)(i + 1) * factor;
    return wrong == 0;
}

static double time_item(struct sv_node *node, const struct sv_item *item)
{
    must(sv_node_barrier(node));
    double began_s = now_s();
    run_items(node, item, 1);
    return now_s() - began_s;
}

static void move_large(struct job *job, struct sv_node *node)
{
    static const char *const names[] = { "int32 summed, keep 0", "int32 summed, keep 1",
                                         "uint8 copied, keep 1" };
    int rank = sv_node_rank(node);
    bool sums = job->variant != STORED_BYTES, stored = job->variant != TRANSIENT;
    void *words = NULL;
    if (rank == 0)
        words = must_allocate(BYTES);
    else
        must(sv_alloc(node, SV_MEMORY_HOST, BYTES, &words));
    struct sv_tensor *tensor =
        open_vector(node, "large", sums ? SV_INT32 : SV_UINT8, sums ? WORDS : BYTES, stored);
    struct sv_item item = item_in_place(tensor, stored ? SV_PUSH : SV_PUSH_PULL, words);
    item.op = sums ? SV_OP_SUM : SV_OP_COPY;
    fill(words, sums ? (uint32_t)rank + 1 : 3);
    double seconds = time_item(node, &item);
    if (stored) {
        fill(words, 0);
        item.action = SV_PULL;
        seconds += time_item(node, &item);
    }
    expect(holds(words, 3), "every word of the tensor to be right");
    if (rank == 0) {
        printf("  %s: 5 GiB pushed and pulled by 2 workers in %.1f s\n", names[job->variant],
               seconds);
        free(words);
    }
}

bool try_large(const char *van)
{
    bool passed = true;
    for (int variant = TRANSIENT; passed && variant <= STORED_BYTES; variant++)
        passed =
            job_run(&(struct job){ .workers = 2, .servers = 1, .van = van, .variant = variant },
                    move_large);
    return passed;
}
