/* Text for terminals and for JSON. */
#include "cli/text.h"

#include <float.h>
#include <stdlib.h>

#include "src/base/error.h"
#include "src/base/util.h"

void sv_cli_print_text(FILE *stream, const char *text)
{
    for (const unsigned char *next = (const unsigned char *)text; *next != '\0'; next++) {
        if (*next < ' ' || *next == 0x7f)
            fprintf(stream, "\\x%02x", *next);
        else if (next[0] == 0xc2 && next[1] >= 0x80 && next[1] < 0xa0) /* U+0080 to U+009F */
            fprintf(stream, "\\x%02x", *++next);
        else
            fputc(*next, stream);
    }
}

char *sv_cli_json_text(json_t *value)
{
    char *text = json_dumps(value, JSON_ENCODE_ANY | JSON_REAL_PRECISION(DBL_DIG));
    json_t *again = json_loads(text, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    if (!json_equal(value, again)) {
        free(text);
        text = json_dumps(value, JSON_ENCODE_ANY);
    }
    json_decref(again);
    return text;
}

const char *sv_cli_size_text(uint64_t bytes, char text[SV_CLI_SIZE_TEXT_BYTES])
{
    static const char *const units[] = { "bytes", "KiB", "MiB", "GiB", "TiB" };
    double value = (double)bytes;
    size_t unit = 0;
    for (; value >= SV_KIB && unit + 1 < SV_COUNT_OF(units); unit++)
        value /= SV_KIB;
    snprintf(text, SV_CLI_SIZE_TEXT_BYTES, "%.*f %s", unit > 0, value, units[unit]);
    return text;
}

json_t *sv_cli_json_string(const char *text)
{
    json_t *string = json_string(text);
    if (string != NULL)
        return string;
    char plain[SV_ERROR_TEXT_BYTES];
    snprintf(plain, sizeof plain, "%s", text);
    for (char *at = plain; *at != '\0'; at++)
        *at = (unsigned char)*at < 0x80 ? *at : '?';
    return json_string(plain);
}

double sv_cli_json_number(const json_t *object, const char *field)
{
    return json_number_value(json_object_get(object, field));
}
