/* Size-first structs. */
#include "src/base/opts.h"

#include <string.h>

#include "src/base/error.h"

static int check_size(const void *full, const void *given, const char *init)
{
    size_t known = *(const size_t *)full, size = *(const size_t *)given;
    if (size < sizeof(size_t))
        return sv_fail(SV_EINVAL, "the size field is %zu; start the struct from %s", size, init);
    if (size > known)
        return sv_fail(SV_EINVAL,
                       "the size field is %zu, but shardvan %s knows %zu bytes; start the struct "
                       "from %s, and run with the library that the program was built against",
                       size, sv_version(), known, init);
    return SV_OK;
}

int sv_opts_read(void *full, const void *given, const char *init)
{
    if (given == NULL)
        return SV_OK;
    SV_TRY(check_size(full, given, init));
    memcpy(full, given, *(const size_t *)given);
    return SV_OK;
}

int sv_opts_write(void *given, const void *full, const char *init)
{
    SV_TRY(check_size(full, given, init));
    memcpy((size_t *)given + 1, (const size_t *)full + 1, *(size_t *)given - sizeof(size_t));
    return SV_OK;
}
