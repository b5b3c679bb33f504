/* A stand-in GPU over host memory, for testing the logic around a GPU where there is none.
 *
 * Its memory is inaccessible at the address that callers see, so code that reads a GPU pointer on
 * the host crashes. Work on a stream happens only when an event or a sync asks for it, and then
 * late, so code that forgets to wait sees old bytes. But once a stream has been given
 * stream_set_flag, stream_wait_bits or a program, by which it talks to the host, it advances by
 * itself.
 *
 * As on a real GPU, freeing, unmapping and unpinning memory and loading a kernel wait for all of
 * the process's streams, and meanwhile hold up the calls of its other threads. And memory stays
 * allocated for as long as any process has it mapped. */
#ifndef SV_TESTS_SUPPORT_FAKE_GPU_H
#define SV_TESTS_SUPPORT_FAKE_GPU_H

#include <sys/types.h>

#include "src/device/gpu.h"

/* Its kernels abort if they are given host memory that is not pinned. */
extern const struct sv_gpu_ops fake_gpu_ops;

/* Close it with its `close` op. IPC handles open in other processes of the same user. */
struct sv_gpu *fake_gpu_open(int index);

/* From now on this process maps no other's memory, and counts its refusals here. */
void fake_gpu_refuse_ipc(_Atomic int *refusals);

/* As cuMemAddressReserve and cuMemMap, in whole pages. The op `free` undoes a mapping. */
char *fake_gpu_reserve(uint64_t bytes);
void fake_gpu_map(struct sv_gpu *gpu, char *at, uint64_t bytes);

/* From now on those mappings give no descriptor, as if they had been made without asking for one.
 */
void fake_gpu_keep_steps_private(void);

/* From now on, new memory can be touched at its own address. So a NIC can register it, as through
 * peermem, and then keeps those pages whatever becomes of the address. */
void fake_gpu_expose(void);

/* What loading a kernel does, or any call that frees: see above. */
void fake_gpu_stall(void);

/* How much GPU memory a process keeps allocated, its own or by mapping another's. */
uint64_t fake_gpu_held_bytes(pid_t pid);

/* Where the bytes behind a fake GPU's pointer are. Any other pointer is returned as it is. */
void *fake_gpu_bytes(const void *data);

/* Put a call on a stream, to be repeated until it returns true. It gets a copy of argument. */
void fake_gpu_enqueue(void *stream, bool (*run)(void *argument), const void *argument,
                      size_t bytes);

#endif
