/* Short texts in buffers of a fixed size. What does not fit is cut off. */
#ifndef SV_BASE_TEXT_H
#define SV_BASE_TEXT_H

#include "src/base/error.h"

#define SV_FILE_TEXT_BYTES 4097 /* a page, as sysfs gives at most, and a terminator */

void sv_text_append(char *text, size_t capacity, const char *format, ...) SV_PRINTF(3);

/* The start of a file such as those of /proc and /sys, or "" if it cannot be read. Returns text. */
char *sv_text_read(const char *folder, const char *name, char text[SV_FILE_TEXT_BYTES]);

#endif
