/* Sharing memory from cuMemMap, which has no IPC handle, with another process. */
#include <fcntl.h>

#include "src/base/error.h"
#include "src/device/cuda_context.h"

#define HANDLE_TYPE CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR

static int export_step(struct sv_gpu *gpu, void *base, int *fd_p)
{
    CUmemGenericAllocationHandle pages;
    SV_TRY(SV_CUDA_DRIVER(gpu, cuMemRetainAllocationHandle, &pages, base));
    int status = SV_CUDA_DRIVER(gpu, cuMemExportToShareableHandle, fd_p, pages, HANDLE_TYPE, 0);
    (void)sv_cuda_of(gpu)->cuMemRelease(pages);
    if (status == SV_OK)
        (void)fcntl(*fd_p, F_SETFD, FD_CLOEXEC);
    return status;
}

int sv_cuda_step_export(struct sv_gpu *gpu, void *base, int *fd_p)
{
    return SV_ON_GPU(gpu, export_step(gpu, base, fd_p));
}

int sv_cuda_range_open(struct sv_gpu *gpu, uint64_t bytes, void **base_p)
{
    CUdeviceptr base;
    SV_TRY(SV_ON_GPU(gpu, SV_CUDA_DRIVER(gpu, cuMemAddressReserve, &base, bytes, 0, 0, 0)));
    *base_p = (void *)base;
    return SV_OK;
}

static int map_step(struct sv_gpu *gpu, CUdeviceptr at, uint64_t bytes, intptr_t fd)
{
    CUmemGenericAllocationHandle pages;
    SV_TRY(SV_CUDA_DRIVER(gpu, cuMemImportFromShareableHandle, &pages, (void *)fd, HANDLE_TYPE));
    int status = SV_CUDA_DRIVER(gpu, cuMemMap, at, bytes, 0, pages, 0);
    (void)sv_cuda_of(gpu)->cuMemRelease(pages); /* the mapping keeps them */
    SV_TRY(status);
    CUmemAccessDesc access = { .location.type = CU_MEM_LOCATION_TYPE_DEVICE,
                               .location.id = gpu->index,
                               .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE };
    status = SV_CUDA_DRIVER(gpu, cuMemSetAccess, at, bytes, &access, 1);
    if (status != SV_OK)
        (void)sv_cuda_of(gpu)->cuMemUnmap(at, bytes);
    return status;
}

int sv_cuda_range_map(struct sv_gpu *gpu, void *at, uint64_t bytes, int fd)
{
    return SV_ON_GPU(gpu, map_step(gpu, (CUdeviceptr)at, bytes, fd));
}

/* These calls fail only in a context that is already broken, which the next op reports. */
static int close_range(struct sv_gpu *gpu, CUdeviceptr base, uint64_t mapped_bytes, uint64_t bytes)
{
    if (mapped_bytes > 0)
        (void)sv_cuda_of(gpu)->cuMemUnmap(base, mapped_bytes);
    return SV_CUDA_DRIVER(gpu, cuMemAddressFree, base, bytes);
}

void sv_cuda_range_close(struct sv_gpu *gpu, void *base, uint64_t mapped_bytes, uint64_t bytes)
{
    SV_KEEP_LAST_ERROR;
    (void)SV_ON_GPU(gpu, close_range(gpu, (CUdeviceptr)base, mapped_bytes, bytes));
}
