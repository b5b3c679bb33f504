/* For ThreadSanitizer, which knows memory by its address. Two nodes in one process map a ring at
 * two addresses, so it cannot see that a message is read after it was written. */
#include <sanitizer/tsan_interface.h>

#include "transport/shm/ring.h"

static char any_ring;

__typeof__(sv_shm_ring_put) __real_sv_shm_ring_put, __wrap_sv_shm_ring_put;
__typeof__(sv_shm_ring_peek) __real_sv_shm_ring_peek, __wrap_sv_shm_ring_peek;

bool __wrap_sv_shm_ring_put(struct sv_shm_ring *ring, const void *data, size_t bytes)
{
    __tsan_release(&any_ring);
    return __real_sv_shm_ring_put(ring, data, bytes);
}

const void *__wrap_sv_shm_ring_peek(struct sv_shm_ring *ring, size_t *bytes_p)
{
    __tsan_acquire(&any_ring);
    return __real_sv_shm_ring_peek(ring, bytes_p);
}
