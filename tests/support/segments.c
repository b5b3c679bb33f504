/* ThreadSanitizer does not see shmat, and so would keep the accesses to whatever was mapped at that
 * address before. It forgets them at an mmap, which the segment then replaces. */
#include <stddef.h>
#include <sys/mman.h>
#include <sys/shm.h>

__typeof__(shmat) __real_shmat, __wrap_shmat;

void *__wrap_shmat(int id, const void *address, int flags)
{
    struct shmid_ds segment;
    if (address != NULL || shmctl(id, IPC_STAT, &segment) != 0)
        return __real_shmat(id, address, flags);
    void *base =
        mmap(NULL, segment.shm_segsz, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return base != MAP_FAILED ? __real_shmat(id, base, flags | SHM_REMAP) : base;
}
