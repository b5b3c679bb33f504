/* Error values, and the thread's last error. */
#include "src/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local struct sv_error last, *diverted;

static const struct sv_error no_memory = { .status = SV_ENOMEM,
                                           .text =
                                               "out of memory, even for the text of this error" };

struct sv_error *sv_error_last(void)
{
    return diverted != NULL ? diverted : &last;
}

struct sv_error *sv_error_slot_divert(struct sv_error *slot)
{
    struct sv_error *outer = diverted;
    slot->status = SV_OK;
    slot->blamed_count = 0;
    slot->text[0] = '\0';
    diverted = slot;
    return outer;
}

void sv_error_slot_restore(struct sv_error *const *outer_p)
{
    diverted = *outer_p;
}

/* Formats aside first, because the arguments and tail may be the old text. */
static void rewrite(struct sv_error *error, const char *format, va_list args, const char *tail)
{
    char text[SV_ERROR_TEXT_BYTES];
    int used = vsnprintf(text, sizeof(text), format, args);
    if (tail != NULL && used >= 0 && (size_t)used < sizeof(text))
        snprintf(text + used, sizeof(text) - (size_t)used, ": %s", tail);
    strcpy(error->text, text); /* NOLINT(clang-analyzer-security.insecureAPI.strcpy): same size */
}

struct sv_error *sv_error_init(struct sv_error *error, int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    rewrite(error, format, args, NULL);
    va_end(args);
    error->status = status;
    error->blamed_count = 0;
    return error;
}

void sv_error_init_errno(struct sv_error *error, int errnum, const char *format, ...)
{
    char reason[128];
    va_list args;
    va_start(args, format);
    rewrite(error, format, args, strerror_r(errnum, reason, sizeof(reason)));
    va_end(args);
    if (errnum == EMFILE && strstr(error->text, "ulimit -n") == NULL)
        sv_error_append(error, "; raise ulimit -n");
    error->status = errnum == ENOMEM ? SV_ENOMEM : SV_ESYSTEM;
    error->blamed_count = 0;
}

struct sv_error *sv_error_prefix(struct sv_error *error, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    rewrite(error, format, args, error->text);
    va_end(args);
    return error;
}

struct sv_error *sv_error_append(struct sv_error *error, const char *format, ...)
{
    size_t used = strlen(error->text);
    va_list args;
    va_start(args, format);
    vsnprintf(error->text + used, sizeof(error->text) - used, format, args);
    va_end(args);
    return error;
}

struct sv_error *sv_error_set_status(struct sv_error *error, int status)
{
    error->status = status;
    return error;
}

struct sv_error *sv_error_blame(struct sv_error *error, sv_peer_id peer)
{
    for (uint32_t i = 0; i < error->blamed_count; i++)
        if (error->blamed[i] == peer)
            return error;
    if (error->blamed_count < SV_ERROR_MAX_BLAMED)
        error->blamed[error->blamed_count++] = peer;
    return error;
}

struct sv_error *sv_error_append_blamed(struct sv_error *error)
{
    enum {
        MAX_RUNS = 24
    };
    const sv_peer_id *blamed = error->blamed;
    uint32_t count = error->blamed_count;
    qsort(error->blamed, count, sizeof(sv_peer_id), sv_compare_ranks);
    for (uint32_t i = 0, runs = 0; i < count; i++) {
        const char *kind = sv_peer_kind(blamed[i]);
        if (runs++ == MAX_RUNS)
            return sv_error_append(error, " and more");
        if (i > 0 && strcmp(sv_peer_kind(blamed[i - 1]), kind) == 0)
            sv_error_append(error, ",");
        else
            sv_error_append(error, "%s %s%s", i > 0 ? " and" : "", kind,
                            i + 1 < count && strcmp(sv_peer_kind(blamed[i + 1]), kind) == 0 ? "s"
                                                                                            : "");
        uint32_t first = i;
        while (i + 1 < count && blamed[i + 1] == blamed[i] + 1)
            i++;
        sv_error_append(error, " %d", sv_peer_rank(blamed[first]));
        if (i > first)
            sv_error_append(error, "%s%d", i > first + 1 ? "-" : ", ", sv_peer_rank(blamed[i]));
    }
    return error;
}

struct sv_error *sv_error_copy(struct sv_error *error, const struct sv_error *from)
{
    error->status = from->status;
    error->blamed_count = from->blamed_count;
    memmove(error->text, from->text, strlen(from->text) + 1);
    memmove(error->blamed, from->blamed, from->blamed_count * sizeof(from->blamed[0]));
    return error;
}

void sv_error_keep(const struct sv_error **kept_p, const struct sv_error *error)
{
    if (*kept_p != NULL || error == NULL)
        return;
    struct sv_error *copy = malloc(sizeof(*copy));
    *kept_p = copy != NULL ? sv_error_copy(copy, error) : &no_memory;
}

void sv_error_replace(const struct sv_error **kept_p, const struct sv_error *error)
{
    const struct sv_error *old = *kept_p;
    *kept_p = NULL;
    sv_error_keep(kept_p, error);
    sv_error_free(old);
}

void sv_error_free(const struct sv_error *kept)
{
    if (kept != &no_memory)
        free((void *)kept);
}

const char *sv_last_error(void)
{
    return sv_error_last()->text;
}

size_t sv_last_error_ranks(enum sv_role role, int *ranks, size_t capacity)
{
    const struct sv_error *error = sv_error_last();
    size_t count = 0;
    for (uint32_t i = 0; i < error->blamed_count; i++) {
        if (sv_peer_role(error->blamed[i]) != role)
            continue;
        if (count < capacity)
            ranks[count] = sv_peer_rank(error->blamed[i]);
        count++;
    }
    return count;
}

const char *sv_status_name(int status)
{
#define NAME(code) [-(code)] = #code
    static const char *const names[] = {
        NAME(SV_OK),        NAME(SV_EINVAL),    NAME(SV_ENOMEM),    NAME(SV_ETIMEDOUT),
        NAME(SV_EPEERLOST), NAME(SV_ECANCELED), NAME(SV_EMISMATCH), NAME(SV_EAUTH),
        NAME(SV_ENODEV),    NAME(SV_EDEVICE),   NAME(SV_ESYSTEM),   NAME(SV_EAGAIN),
        NAME(SV_EVERSION),  NAME(SV_EPROTO),    NAME(SV_ECLOSED),   NAME(SV_ENOJOB),
    };
#undef NAME
    int count = (int)(sizeof(names) / sizeof(names[0]));
    return status <= 0 && status > -count ? names[-status] : "unknown";
}
