/* What a fuzz target gives to the driver, and gets from it. */
#ifndef SV_TESTS_FUZZ_FUZZ_H
#define SV_TESTS_FUZZ_FUZZ_H

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/buffer.h"
#include "src/base/error.h"
#include "src/base/util.h"

/* The target's. It returns whether the input was taken to its end with no refusal. */
bool fuzz_one(const uint8_t *data, size_t bytes);
void fuzz_write_seeds(void);

enum fuzz_verdict {
    FUZZ_REFUSED,
    FUZZ_TAKEN,
};

/* Check that the input gets this verdict, add it to the corpus, and empty it. So a seed that has
 * gone stale fails the run, and an input that once did harm stays a test. */
void fuzz_seed(const char *name, enum fuzz_verdict verdict, struct sv_buffer *input);

void fuzz_append(struct sv_buffer *input, const void *data, size_t bytes);
/* Append text, with a double quote for each single one. */
void fuzz_print(struct sv_buffer *input, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The next line without its end, or NULL once *at_p has come to end. */
const char *fuzz_line(const uint8_t **at_p, const uint8_t *end, size_t *bytes_p);

extern const char fuzz_checkpoint[]; /* a folder, to be read only */
extern char fuzz_folder[];           /* for scratch files; it goes when the run ends */

/* A path in the scratch folder, valid until the next call. */
const char *fuzz_path(const char *name);
void fuzz_write_file(const char *path, const void *data, size_t bytes);
void fuzz_read_file(const char *path, struct sv_buffer *contents);
void fuzz_remove(const char *path); /* with all that is in it */

/* Read every byte, for the sanitizer to see. */
void fuzz_touch(const void *data, size_t bytes);

_Noreturn void fuzz_fail(const char *what);
#define fuzz_assert(condition) ((condition) ? (void)0 : fuzz_fail(#condition))

#endif
