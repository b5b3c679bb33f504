/* What the tests that need a GPU share. CUDA does not survive fork, so fork before using it. */
#ifndef SV_TESTS_DEVICE_RIG_H
#define SV_TESTS_DEVICE_RIG_H

#include "src/device/gpu.h"

/* Run probe in a child. If it fails, say why and exit with the status that counts as skipped. */
void rig_skip_unless(int (*probe)(struct sv_gpu *gpu));

/* Whether the program's second argument is "gpu". If so, as rig_skip_unless too. */
bool rig_choose_gpu(int argc, char **argv, int (*probe)(struct sv_gpu *gpu));

/* A probe: whether NCCL can be loaded. */
int rig_load_nccl(struct sv_gpu *gpu);

/* GPU 0 and a stream on it. */
struct rig {
    struct sv_gpu *gpu;
    const struct sv_gpu_ops *ops;
    void *stream;
};

struct rig rig_open(void);
void rig_close(struct rig *rig);

/* Copy between any two memories, and wait. */
void rig_copy(struct rig *rig, void *to, const void *from, uint64_t bytes);

/* New GPU memory with these contents. */
void *rig_upload(struct rig *rig, const void *from, uint64_t bytes);

/* mappings.c: memory that is mapped in steps, as PyTorch's expandable segments are, on CUDA or on
 * the stand-in. Sizes are multiples of RIG_STEP_BYTES. A reservation lasts. */
#define RIG_STEP_BYTES (UINT64_C(2) << 20)
char *rig_reserve(struct sv_gpu *gpu, uint64_t bytes);
void rig_map(struct sv_gpu *gpu, char *at, uint64_t bytes);
void rig_unmap(struct sv_gpu *gpu, char *at, uint64_t bytes);
void rig_keep_steps_private(void); /* from now on, no other process can map a new step */

/* New pinned host memory, zeroed and aligned to a page. */
void *rig_pinned(struct rig *rig, uint64_t bytes);
void rig_free_pinned(struct rig *rig, void *data);

/* Assert that a stream soon stores this value to the flag, with no call that could prompt it. */
void rig_await_flag(const uint32_t *flag, uint32_t value);

/* Run member(rank, size, shared) in `size` processes, and assert that all succeed.
 * shared is a page of zeros that they have in common. */
void rig_run_processes(int size, void (*member)(int rank, int size, void *shared));

/* Add one to a shared counter, and wait until it has reached count. */
void rig_meet(_Atomic int *counter, int count);

#endif
