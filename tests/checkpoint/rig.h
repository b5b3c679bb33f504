/* A sample checkpoint, the one that format-1/ holds, and a folder to work in. */
#ifndef SV_TESTS_CHECKPOINT_RIG_H
#define SV_TESTS_CHECKPOINT_RIG_H

#include "ps/checkpoint/checkpoint.h"
#include "tests/support/suite.h"

enum {
    SAMPLE_TENSORS = 7,
    SAMPLE_SHARDS = 3, /* the first two have half of each part, and the last has nothing */
};

#define SAMPLE_METADATA "{\"epoch\": 3, \"note\": \"a sample\", \"loss\": [0.1, 2.0]}"

/* Make a new folder the current one. It goes when the test's process ends. */
void enter_scratch(void);

/* Element i of part p of tensor t is t + i + p / 1024. */
const struct sv_saved *sample_tensors(void);

int sample_write_shard(const char *folder, const struct sv_draft *draft, int index,
                       json_t *receipts);

/* Returns the generation. */
uint64_t sample_save(const char *folder);

/* The folder has the sample, which verifies, and this many other files. */
void assert_sample(const char *folder, int other_files);

/* Valid until the next call. */
const char *shard_path(const char *folder, uint64_t generation, int index, int count);

void write_text(const char *path, const char *text);
void flip_byte(const char *path, long offset); /* from the end if negative */

#endif
