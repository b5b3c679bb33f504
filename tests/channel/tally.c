/* The wrappers that count. */
#include "tests/channel/tally.h"

#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static _Atomic uint64_t allocations, mappings, registrations;

struct tally tally_now(void)
{
    return (struct tally){ allocations, mappings, registrations };
}

static void count(_Atomic uint64_t *counter)
{
    char thread[16] = "";
    prctl(PR_GET_NAME, thread);
    if (strcmp(thread, "sv-control") != 0)
        (*counter)++;
}

#define COUNTED(counter, type, name, parameters, ...)                                              \
    type __real_##name parameters;                                                                 \
    type __wrap_##name parameters;                                                                 \
    type __wrap_##name parameters                                                                  \
    {                                                                                              \
        count(&counter);                                                                           \
        return __real_##name(__VA_ARGS__);                                                         \
    }

COUNTED(allocations, void *, malloc, (size_t bytes), bytes)
COUNTED(allocations, void *, calloc, (size_t items, size_t bytes), items, bytes)
COUNTED(allocations, void *, realloc, (void *data, size_t bytes), data, bytes)
COUNTED(allocations, void *, aligned_alloc, (size_t unit, size_t bytes), unit, bytes)
COUNTED(allocations, char *, strdup, (const char *text), text)
COUNTED(mappings, int, memfd_create, (const char *name, unsigned flags), name, flags)
/* With 64-bit file offsets, which Meson asks for, this is the symbol behind mmap. */
COUNTED(mappings, void *, mmap64,
        (void *at, size_t bytes, int rights, int flags, int fd, off_t from), at, bytes, rights,
        flags, fd, from)
COUNTED(registrations, struct ibv_mr *, ibv_reg_mr,
        (struct ibv_pd * pd, void *data, size_t bytes, int rights), pd, data, bytes, rights)
COUNTED(registrations, struct ibv_mr *, ibv_reg_mr_iova2,
        (struct ibv_pd * pd, void *data, size_t bytes, uint64_t iova, unsigned rights), pd, data,
        bytes, iova, rights)
