/* Checksums of bytes and of JSON values, and their spelling in a manifest. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>
#ifdef SV_XXH_DISPATCH
#include <xxh_x86dispatch.h>
#endif

#include "ps/checkpoint/contents.h"

static const char digits[] = "0123456789abcdef";

uint64_t sv_sum_bytes(const void *data, size_t bytes)
{
    return XXH3_64bits(data, bytes);
}

json_t *sv_sums_to_json(const uint64_t *sums, size_t count)
{
    char *text = malloc(count * SV_SUM_DIGITS + 1);
    if (text == NULL)
        return NULL;
    for (size_t i = 0; i < count * SV_SUM_DIGITS; i++)
        text[i] = digits[sums[i / SV_SUM_DIGITS] << 4 * (i % SV_SUM_DIGITS) >> 60];
    json_t *string = json_stringn_nocheck(text, count * SV_SUM_DIGITS);
    free(text);
    return string;
}

bool sv_sums_from_json(json_t *text, uint64_t *sums, size_t count)
{
    const char *next = json_string_value(text);
    if (next == NULL || json_string_length(text) != count * SV_SUM_DIGITS ||
        strspn(next, digits) != count * SV_SUM_DIGITS)
        return false;
    for (size_t i = 0; i < count; i++) {
        sums[i] = 0;
        for (int digit = 0; digit < SV_SUM_DIGITS; digit++, next++)
            sums[i] = sums[i] << 4 | (uint64_t)(*next <= '9' ? *next - '0' : *next - 'a' + 10);
    }
    return true;
}

uint64_t sv_sum_next(uint64_t before, uint64_t element)
{
    return XXH3_64bits_withSeed(&element, sizeof element, before);
}

uint64_t sv_sum_member(const char *name, uint64_t value)
{
    return XXH3_64bits_withSeed(name, strlen(name), value);
}

/* Programs that print JSON again turn 1.0 into 1. */
static uint64_t sum_number(json_t *value)
{
    double real = json_real_value(value);
    if (json_is_integer(value))
        return sv_sum_next('i', (uint64_t)json_integer_value(value));
    if (real == trunc(real) && fabs(real) < 0x1p63)
        return sv_sum_next('i', (uint64_t)(int64_t)real);
    return XXH3_64bits_withSeed(&real, sizeof real, 'r');
}

uint64_t sv_sum_json(json_t *value)
{
    uint64_t sum = 0;
    const char *name;
    size_t index;
    json_t *inner;
    switch (json_typeof(value)) {
    case JSON_OBJECT:
        json_object_foreach(value, name, inner)
            sum += sv_sum_member(name, sv_sum_json(inner));
        return sum;
    case JSON_ARRAY:
        json_array_foreach(value, index, inner)
            sum = sv_sum_next(sum, sv_sum_json(inner));
        return sum;
    case JSON_STRING:
        return XXH3_64bits_withSeed(json_string_value(value), json_string_length(value), 's');
    case JSON_INTEGER:
    case JSON_REAL:
        return sum_number(value);
    default:
        return json_is_null(value) ? 'n' : json_is_true(value) ? 't' : 'f';
    }
}
