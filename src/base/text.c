/* Appending to short texts, and reading them from files. */
#include "src/base/text.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void sv_text_append(char *text, size_t capacity, const char *format, ...)
{
    size_t used = strlen(text);
    va_list args;
    va_start(args, format);
    vsnprintf(text + used, capacity - used, format, args);
    va_end(args);
}

char *sv_text_read(const char *folder, const char *name, char text[SV_FILE_TEXT_BYTES])
{
    char path[PATH_MAX];
    snprintf(path, sizeof(path), "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    text[file != NULL ? fread(text, 1, SV_FILE_TEXT_BYTES - 1, file) : 0] = '\0';
    if (file != NULL)
        fclose(file);
    return text;
}
