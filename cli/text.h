/* What the subcommands share in printing text that others have written, sizes and JSON. */
#ifndef SV_CLI_TEXT_H
#define SV_CLI_TEXT_H

#include <jansson.h>
#include <stdint.h>
#include <stdio.h>

#define SV_CLI_SIZE_TEXT_BYTES 32

/* Print text with its control characters escaped. */
void sv_cli_print_text(FILE *stream, const char *text);

/* A value as JSON text, to be freed, with 0.1 as 0.1; NULL without memory. */
char *sv_cli_json_text(json_t *value);

/* Such as "1.5 GiB". Returns text. */
const char *sv_cli_size_text(uint64_t bytes, char text[SV_CLI_SIZE_TEXT_BYTES]);

/* A JSON string of any bytes. If they are not UTF-8, those above 127 become '?'. */
json_t *sv_cli_json_string(const char *text);

/* An object's field; 0 if it has none. */
double sv_cli_json_number(const json_t *object, const char *field);

#endif
