/* Numbers, sizes, times, choices and addresses from text. Nothing here depends on the locale. */
#include "src/base/parse.h"

#include <stdbool.h>
#include <string.h>
#include <strings.h>

#include "src/base/error.h"
#include "src/base/util.h"

#define SPACES " \t\r\n\v\f"

struct unit {
    const char *name;
    uint64_t scale;
};

const char *sv_trim(const char *text, size_t *length_p)
{
    text += strspn(text, SPACES);
    size_t length = strlen(text);
    while (length > 0 && strchr(SPACES, text[length - 1]) != NULL)
        length--;
    *length_p = length;
    return text;
}

static bool is_word(const char *text, const char *word)
{
    size_t length;
    text = sv_trim(text, &length);
    return length == strlen(word) && strncasecmp(text, word, length) == 0;
}

static bool is_digit(char c)
{
    return c >= '0' && c <= '9';
}

/* Step over digits, if any. Returns false if they overflow. */
static bool read_digits(const char **text_p, uint64_t *value_p)
{
    uint64_t value = 0;
    for (; is_digit(**text_p); ++*text_p)
        if (__builtin_mul_overflow(value, 10, &value) ||
            __builtin_add_overflow(value, **text_p - '0', &value))
            return false;
    *value_p = value;
    return true;
}

static bool read_whole(const char *text, uint64_t *value_p)
{
    return is_digit(*text) && read_digits(&text, value_p) && is_word(text, "");
}

/* A decimal number and one of units, rounded up. *exact_p says whether it needed no rounding. */
static bool read_scaled(const char *text, const struct unit *units, uint64_t *value_p,
                        bool *exact_p)
{
    text += strspn(text, SPACES);
    uint64_t whole;
    if (!is_digit(text[text[0] == '.']) || !read_digits(&text, &whole))
        return false;
    text += *text == '.';
    size_t decimals = strspn(text, "0123456789");
    while (units->name != NULL && !is_word(text + decimals, units->name))
        units++;
    if (units->name == NULL)
        return false;

    /* Long multiplication from the last decimal: exact, however many there are. */
    uint64_t carry = 0;
    *exact_p = true;
    while (decimals-- > 0) {
        carry += (uint64_t)(text[decimals] - '0') * units->scale;
        *exact_p &= carry % 10 == 0;
        carry /= 10;
    }
    return !__builtin_mul_overflow(whole, units->scale, value_p) &&
           !__builtin_add_overflow(*value_p, carry + !*exact_p, value_p);
}

int sv_parse_int(const char *what, const char *text, int min, int max, int *value_p)
{
    const char *start = text + strspn(text, SPACES);
    bool negative = *start == '-';
    uint64_t magnitude;
    if (read_whole(start + (negative || *start == '+'), &magnitude) && magnitude <= UINT32_MAX) {
        int64_t value = negative ? -(int64_t)magnitude : (int64_t)magnitude;
        if (value >= min && value <= max) {
            *value_p = (int)value;
            return SV_OK;
        }
    }
    return sv_fail(SV_EINVAL, "%s is \"%.100s\"; it must be a whole number from %d to %d", what,
                   text, min, max);
}

int sv_parse_seconds(const char *what, const char *text, uint64_t *ms_p)
{
    static const struct unit units[] = { { "", 1000 }, { "s", 1000 }, { "ms", 1 }, { NULL, 0 } };
    uint64_t ms;
    bool exact;
    if (!read_scaled(text, units, &ms, &exact))
        return sv_fail(SV_EINVAL, "%s is \"%.100s\"; it must be in seconds, such as 30 or 0.5",
                       what, text);
    *ms_p = ms;
    return SV_OK;
}

int sv_parse_size(const char *what, const char *text, uint64_t *bytes_p)
{
    static const struct unit units[] = {
        { "", 1 },         { "B", 1 },       { "K", SV_KIB },   { "KB", SV_KIB },
        { "KiB", SV_KIB }, { "M", SV_MIB },  { "MB", SV_MIB },  { "MiB", SV_MIB },
        { "G", SV_GIB },   { "GB", SV_GIB }, { "GiB", SV_GIB }, { NULL, 0 },
    };
    uint64_t bytes;
    bool exact;
    if (!read_scaled(text, units, &bytes, &exact) || !exact)
        return sv_fail(SV_EINVAL,
                       "%s is \"%.100s\"; it must be a whole number of bytes below 2^64, such as "
                       "4096, 64K, 1.5M or 2GiB",
                       what, text);
    *bytes_p = bytes;
    return SV_OK;
}

/* Step over a number and the spaces around it. */
static bool read_spaced(const char **text_p, uint64_t *value_p)
{
    *text_p += strspn(*text_p, SPACES);
    bool read = is_digit(**text_p) && read_digits(text_p, value_p);
    *text_p += strspn(*text_p, SPACES);
    return read;
}

/* Step over "4" or "4-7". */
static bool read_range(const char **text_p, uint64_t *first_p, uint64_t *last_p)
{
    if (!read_spaced(text_p, first_p))
        return false;
    *last_p = *first_p;
    if (**text_p != '-')
        return true;
    ++*text_p;
    return read_spaced(text_p, last_p) && *last_p >= *first_p;
}

int sv_parse_ports(const char *what, const char *text, uint16_t *first_p, uint16_t *last_p)
{
    const char *at = text;
    uint64_t first, last;
    if (!read_range(&at, &first, &last) || *at != '\0' || first == 0 || last > UINT16_MAX)
        return sv_fail(SV_EINVAL,
                       "%s is \"%.100s\"; it must be FIRST-LAST with ports from 1 to 65535, such "
                       "as 9401-9499",
                       what, text);
    *first_p = (uint16_t)first;
    *last_p = (uint16_t)last;
    return SV_OK;
}

int sv_parse_cores(const char *what, const char *text, cpu_set_t *cores)
{
    CPU_ZERO(cores);
    uint64_t first, last;
    for (const char *at = text; read_range(&at, &first, &last) && last < CPU_SETSIZE; at++) {
        for (uint64_t core = first; core <= last; core++)
            CPU_SET(core, cores);
        if (*at == '\0')
            return SV_OK;
        if (*at != ',')
            break;
    }
    return sv_fail(SV_EINVAL, "%s is \"%.100s\"; it must list cores below %d, such as 4-7,12", what,
                   text, CPU_SETSIZE);
}

int sv_parse_choice(const char *what, const char *text, const char *const *names, int *index_p)
{
    for (int i = 0; names[i] != NULL; i++) {
        if (is_word(text, names[i])) {
            *index_p = i;
            return SV_OK;
        }
    }
    sv_error_set(SV_EINVAL, "%s is \"%.100s\"; it must be", what, text);
    for (int i = 0; names[i] != NULL; i++)
        sv_error_append("%s %s", i == 0 ? "" : names[i + 1] != NULL ? "," : " or", names[i]);
    return SV_EINVAL;
}

int sv_parse_address(const char *what, const char *text, char *host, size_t capacity,
                     uint16_t *port_p)
{
    static const char scheme[] = "tcp://";
    const char *start = text + strspn(text, SPACES);
    if (strncasecmp(start, scheme, strlen(scheme)) == 0)
        start += strlen(scheme);
    bool bracketed = *start == '[';
    start += bracketed;
    size_t length = strcspn(start, bracketed ? "]" SPACES : ":/" SPACES);
    const char *separator = bracketed ? "]:" : ":";
    uint64_t port;
    if (length == 0 || length >= capacity ||
        strncmp(start + length, separator, strlen(separator)) != 0 ||
        !read_whole(start + length + strlen(separator), &port) || port > UINT16_MAX)
        return sv_fail(SV_EINVAL,
                       "%s is \"%.100s\"; it must be HOST:PORT with a port up to 65535, such as "
                       "node0:9400 or [::1]:9400",
                       what, text);
    memcpy(host, start, length);
    host[length] = '\0';
    *port_p = (uint16_t)port;
    return SV_OK;
}
