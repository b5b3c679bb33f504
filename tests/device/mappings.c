/* GPU memory that is mapped in steps. */
#include <dlfcn.h>

#include "src/device/config.h"
#include "tests/device/rig.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/suite.h"

static bool has_private_steps;

void rig_keep_steps_private(void)
{
    has_private_steps = true;
    fake_gpu_keep_steps_private();
}

#ifdef SV_HAVE_CUDA
#include "src/device/cuda_context.h"

static void *find_call(const char *name)
{
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    ck_assert_ptr_nonnull(driver);
    return dlsym(driver, name);
}

#define DRIVER(gpu, call, ...)                                                                     \
    assert_ok(SV_ON_GPU(gpu, sv_cuda_check_driver(                                                 \
                                 gpu, #call, ((__typeof__(&call))find_call(#call))(__VA_ARGS__))))

static void map_on_cuda(struct sv_gpu *gpu, CUdeviceptr at, uint64_t bytes)
{
    int has_gpudirect;
    DRIVER(gpu, cuDeviceGetAttribute, &has_gpudirect,
           CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, gpu->index);
    CUmemLocation location = { .type = CU_MEM_LOCATION_TYPE_DEVICE, .id = gpu->index };
    CUmemAllocationProp kind = { .type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .location = location,
                                 .allocFlags.gpuDirectRDMACapable = has_gpudirect != 0 };
    if (!has_private_steps)
        kind.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    CUmemAccessDesc access = { location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    CUmemGenericAllocationHandle pages;
    DRIVER(gpu, cuMemCreate, &pages, bytes, &kind, 0);
    DRIVER(gpu, cuMemMap, at, bytes, 0, pages, 0);
    DRIVER(gpu, cuMemRelease, pages);
    DRIVER(gpu, cuMemSetAccess, at, bytes, &access, 1);
}
#endif

char *rig_reserve(struct sv_gpu *gpu, uint64_t bytes)
{
    char *range = NULL;
    if (gpu->ops == &fake_gpu_ops)
        range = fake_gpu_reserve(bytes);
#ifdef SV_HAVE_CUDA
    else
        DRIVER(gpu, cuMemAddressReserve, (void *)&range, bytes, 0, 0, 0);
#endif
    return range;
}

void rig_map(struct sv_gpu *gpu, char *at, uint64_t bytes)
{
    if (gpu->ops == &fake_gpu_ops)
        fake_gpu_map(gpu, at, bytes);
#ifdef SV_HAVE_CUDA
    else
        map_on_cuda(gpu, (CUdeviceptr)at, bytes);
#endif
}

void rig_unmap(struct sv_gpu *gpu, char *at, uint64_t bytes)
{
    (void)bytes;
    if (gpu->ops == &fake_gpu_ops)
        gpu->ops->free(gpu, at);
#ifdef SV_HAVE_CUDA
    else
        DRIVER(gpu, cuMemUnmap, (CUdeviceptr)at, bytes);
#endif
}
