/* The thread's last error. */
#include "src/base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static _Thread_local struct sv_error last;

struct sv_error *sv_error_last(void)
{
    return &last;
}

/* Formats aside first, because the arguments and tail may be the old text. */
static void rewrite(const char *format, va_list args, const char *tail)
{
    char text[SV_ERROR_TEXT_BYTES];
    int used = vsnprintf(text, sizeof(text), format, args);
    if (tail != NULL && used >= 0 && (size_t)used < sizeof(text))
        snprintf(text + used, sizeof(text) - (size_t)used, ": %s", tail);
    strcpy(last.text, text); /* NOLINT(clang-analyzer-security.insecureAPI.strcpy): same size */
}

void sv_error_set(int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    rewrite(format, args, NULL);
    va_end(args);
    last.status = status;
    last.blamed_count = 0;
}

void sv_error_set_errno(int errnum, const char *format, ...)
{
    char reason[128];
    va_list args;
    va_start(args, format);
    rewrite(format, args, strerror_r(errnum, reason, sizeof(reason)));
    va_end(args);
    if (errnum == EMFILE && strstr(last.text, "ulimit -n") == NULL)
        sv_error_append("; raise ulimit -n");
    last.status = errnum == ENOMEM ? SV_ENOMEM : SV_ESYSTEM;
    last.blamed_count = 0;
}

void sv_error_prefix(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    rewrite(format, args, last.text);
    va_end(args);
}

void sv_error_append(const char *format, ...)
{
    size_t used = strlen(last.text);
    va_list args;
    va_start(args, format);
    vsnprintf(last.text + used, sizeof(last.text) - used, format, args);
    va_end(args);
}

void sv_error_blame(sv_peer_id peer)
{
    for (uint32_t i = 0; i < last.blamed_count; i++)
        if (last.blamed[i] == peer)
            return;
    if (last.blamed_count < SV_ERROR_MAX_BLAMED)
        last.blamed[last.blamed_count++] = peer;
}

void sv_error_append_blamed(void)
{
    enum {
        MAX_RUNS = 24
    };
    const sv_peer_id *blamed = last.blamed;
    uint32_t count = last.blamed_count;
    qsort(last.blamed, count, sizeof(sv_peer_id), sv_compare_ranks);
    for (uint32_t i = 0, runs = 0; i < count; i++) {
        const char *kind = sv_peer_kind(blamed[i]);
        if (runs++ == MAX_RUNS) {
            sv_error_append(" and more");
            return;
        }
        if (i > 0 && strcmp(sv_peer_kind(blamed[i - 1]), kind) == 0)
            sv_error_append(",");
        else
            sv_error_append("%s %s%s", i > 0 ? " and" : "", kind,
                            i + 1 < count && strcmp(sv_peer_kind(blamed[i + 1]), kind) == 0 ? "s"
                                                                                            : "");
        uint32_t first = i;
        while (i + 1 < count && blamed[i + 1] == blamed[i] + 1)
            i++;
        sv_error_append(" %d", sv_peer_rank(blamed[first]));
        if (i > first)
            sv_error_append("%s%d", i > first + 1 ? "-" : ", ", sv_peer_rank(blamed[i]));
    }
}

void sv_error_copy(struct sv_error *to, const struct sv_error *from)
{
    to->status = from->status;
    to->blamed_count = from->blamed_count;
    memcpy(to->text, from->text, strlen(from->text) + 1);
    memcpy(to->blamed, from->blamed, from->blamed_count * sizeof(from->blamed[0]));
}

void sv_error_keep(struct sv_error **kept_p)
{
    if (*kept_p == NULL && (*kept_p = malloc(sizeof(last))) != NULL)
        sv_error_copy(*kept_p, &last);
}

int sv_error_raise(const struct sv_error *kept)
{
    if (kept == NULL)
        return sv_fail(SV_ENOMEM, "out of memory, even for the text of this error");
    sv_error_copy(&last, kept);
    return kept->status;
}

const char *sv_last_error(void)
{
    return last.text;
}

size_t sv_last_error_ranks(enum sv_role role, int *ranks, size_t capacity)
{
    size_t count = 0;
    for (uint32_t i = 0; i < last.blamed_count; i++) {
        if (sv_peer_role(last.blamed[i]) != role)
            continue;
        if (count < capacity)
            ranks[count] = sv_peer_rank(last.blamed[i]);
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
