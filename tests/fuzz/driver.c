/* libFuzzer's entry points: the scratch folder, the seeds, and mutations that aim at bounds. */
#include <ctype.h>
#include <ftw.h>
#include <inttypes.h>
#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/stat.h>

#include "src/base/thread.h"
#include "tests/fuzz/fuzz.h"

int LLVMFuzzerInitialize(int *argc_p, char ***argv_p);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t bytes, size_t room);

const char fuzz_checkpoint[] = FUZZ_CHECKPOINT;
char fuzz_folder[PATH_MAX];
static char seed_folder[PATH_MAX];

static void *do_nothing(void *data)
{
    return data;
}

/* Only callers drive an engine, so that an input does the same every time. Other threads keep
 * their signals, or the sanitizer could not report their crashes. */
__typeof__(sv_thread_start) __wrap_sv_thread_start;
int __wrap_sv_thread_start(pthread_t *thread, const char *name, void *(*run)(void *), void *data)
{
    run = strcmp(name, "sv-engine") == 0 ? do_nothing : run;
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, SV_MIB); /* the sanitizer clears all of it */
    fuzz_assert(pthread_create(thread, &attributes, run, data) == 0);
    pthread_attr_destroy(&attributes);
    return SV_OK;
}

void fuzz_fail(const char *what)
{
    fprintf(stderr, "failed: %s; the last error is: %s\n", what, sv_last_error());
    abort();
}

void fuzz_append(struct sv_buffer *input, const void *data, size_t bytes)
{
    fuzz_assert(bytes == 0 || sv_buffer_append(input, data, bytes) == SV_OK);
}

void fuzz_print(struct sv_buffer *input, const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    fuzz_assert(vasprintf(&text, format, arguments) >= 0);
    va_end(arguments);
    for (char *quote = text; (quote = strchr(quote, '\'')) != NULL;)
        *quote = '"';
    fuzz_append(input, text, strlen(text));
    free(text);
}

const char *fuzz_line(const uint8_t **at_p, const uint8_t *end, size_t *bytes_p)
{
    const uint8_t *line = *at_p;
    if (line == end)
        return NULL;
    const uint8_t *stop = memchr(line, '\n', (size_t)(end - line));
    *bytes_p = (size_t)((stop != NULL ? stop : end) - line);
    *at_p = stop != NULL ? stop + 1 : end;
    return (const char *)line;
}

const char *fuzz_path(const char *name)
{
    static char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", fuzz_folder, name);
    return path;
}

void fuzz_write_file(const char *path, const void *data, size_t bytes)
{
    remove(path); /* some file systems flush a file that is cut and written again */
    FILE *file = fopen(path, "w");
    fuzz_assert(file != NULL && fwrite(data, 1, bytes, file) == bytes && fclose(file) == 0);
}

void fuzz_read_file(const char *path, struct sv_buffer *contents)
{
    FILE *file = fopen(path, "r");
    fuzz_assert(file != NULL);
    char part[4096];
    for (size_t bytes; (bytes = fread(part, 1, sizeof(part), file)) > 0;)
        fuzz_append(contents, part, bytes);
    fclose(file);
}

static int remove_one(const char *path, const struct stat *status, int kind, struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

void fuzz_remove(const char *path)
{
    nftw(path, remove_one, 4, FTW_DEPTH | FTW_PHYS);
}

void fuzz_touch(const void *data, size_t bytes)
{
    void *volatile copy = malloc(bytes + 1);
    fuzz_assert(copy != NULL);
    if (bytes > 0)
        memcpy(copy, data, bytes);
    free(copy);
}

void fuzz_seed(const char *name, enum fuzz_verdict verdict, struct sv_buffer *input)
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", seed_folder, name);
    fuzz_write_file(path, sv_buffer_data(input), sv_buffer_bytes(input));
    if (fuzz_one((uint8_t *)sv_buffer_data(input), sv_buffer_bytes(input)) !=
        (verdict == FUZZ_TAKEN)) {
        fprintf(stderr, "the seed \"%s\" has the wrong verdict\n", name);
        fuzz_fail("a seed");
    }
    sv_buffer_free(input);
    *input = (struct sv_buffer){ 0 };
}

static void remove_scratch(void)
{
    fuzz_remove(fuzz_folder);
}

/* The seeds become the last corpus, unless the arguments name single inputs to run. */
int LLVMFuzzerInitialize(int *argc_p, char ***argv_p)
{
    const char *parent = getenv("TMPDIR");
    snprintf(fuzz_folder, PATH_MAX, "%s/shardvan-fuzz-XXXXXX", parent != NULL ? parent : "/tmp");
    fuzz_assert(mkdtemp(fuzz_folder) != NULL && atexit(remove_scratch) == 0);
    snprintf(seed_folder, PATH_MAX, "%s", fuzz_path("seeds"));
    fuzz_assert(mkdir(seed_folder, S_IRWXU) == 0);
    fuzz_write_seeds();

    static char **arguments;
    arguments = calloc((size_t)*argc_p + 2, sizeof(char *));
    fuzz_assert(arguments != NULL);
    for (int i = 0; i < *argc_p; i++) {
        struct stat status;
        arguments[i] = (*argv_p)[i];
        if (i > 0 && stat(arguments[i], &status) == 0 && S_ISREG(status.st_mode))
            return 0;
    }
    arguments[(*argc_p)++] = seed_folder;
    *argv_p = arguments;
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
    fuzz_one(data, bytes);
    return 0;
}

/* A small number, or one next to a power of two, or the negative of either. */
static uint64_t edge_number(unsigned *seed)
{
    uint64_t power = UINT64_C(1) << rand_r(seed) % (rand_r(seed) % 2 ? 4 : 64);
    uint64_t number = power + (uint64_t)(rand_r(seed) % 3) - 1;
    return rand_r(seed) % 8 == 0 ? -number : number;
}

static size_t replace_digits(uint8_t *data, size_t bytes, size_t room, size_t at, uint64_t number)
{
    while (at < bytes && !(isdigit(data[at]) && (at == 0 || strchr(":,[\n", data[at - 1]))))
        at++;
    size_t end = at;
    while (end < bytes && isdigit(data[end]))
        end++;
    char digits[24];
    size_t length = (size_t)snprintf(digits, sizeof(digits), "%" PRId64, (int64_t)number);
    if (at == end || bytes - (end - at) + length > room)
        return bytes;
    memmove(data + at + length, data + end, bytes - end);
    memcpy(data + at, digits, length);
    return bytes - (end - at) + length;
}

static size_t copy_line(uint8_t *data, size_t bytes, size_t room, size_t at, size_t to)
{
    while (at > 0 && data[at - 1] != '\n')
        at--;
    while (to > 0 && data[to - 1] != '\n')
        to--;
    const uint8_t *end = data + at;
    size_t length;
    fuzz_line(&end, data + bytes, &length);
    length = (size_t)(end - data) - at;
    if (bytes + length > room)
        return bytes;
    memmove(data + to + length, data + to, bytes - to);
    memmove(data + to, data + at + (at >= to ? length : 0), length);
    return bytes + length;
}

/* libFuzzer's own mutations seldom leave JSON readable, or the fields of a record in place. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t bytes, size_t room, unsigned seed)
{
    int choice = rand_r(&seed) % 8;
    if (bytes < sizeof(uint64_t) || choice < 2)
        return LLVMFuzzerMutate(data, bytes, room);
    size_t at = (size_t)rand_r(&seed) % bytes;
    uint64_t number = edge_number(&seed);
    if (memmem(data, bytes, "\":", 2) != NULL)
        return choice < 4 ? copy_line(data, bytes, room, at, (size_t)rand_r(&seed) % bytes)
                          : replace_digits(data, bytes, room, at, number);
    size_t width = choice < 4 ? sizeof(uint32_t) : sizeof(uint64_t);
    at = sv_min(at, bytes - width) / width * width;
    memcpy(data + at, &number, width);
    return bytes;
}
