/* What CUDA code shares: entering a GPU's context, the driver's functions, and checked calls. */
#ifndef SV_DEVICE_CUDA_CONTEXT_H
#define SV_DEVICE_CUDA_CONTEXT_H

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime_api.h>

#include "src/base/thread.h"
#include "src/base/util.h"
#include "src/device/gpu.h"

/* Each with the version of its signature. The runtime finds them, so libcuda is not linked. */
#define SV_CUDA_DRIVER_CALLS(X)                                                                    \
    X(cuGetErrorString, 6000)                                                                      \
    X(cuDeviceGet, 2000)                                                                           \
    X(cuDevicePrimaryCtxRetain, 7000)                                                              \
    X(cuCtxPushCurrent, 4000)                                                                      \
    X(cuCtxPopCurrent, 4000)                                                                       \
    X(cuThreadExchangeStreamCaptureMode, 10010)                                                    \
    X(cuPointerGetAttributes, 7000)                                                                \
    X(cuMemRetainAllocationHandle, 11000)                                                          \
    X(cuMemRelease, 10020)                                                                         \
    X(cuMemExportToShareableHandle, 10020)                                                         \
    X(cuMemImportFromShareableHandle, 10020)                                                       \
    X(cuMemAddressReserve, 10020)                                                                  \
    X(cuMemAddressFree, 10020)                                                                     \
    X(cuMemMap, 10020)                                                                             \
    X(cuMemSetAccess, 10020)                                                                       \
    X(cuMemUnmap, 10020)                                                                           \
    X(cuMemGetAddressRange, 3020)                                                                  \
    X(cuEventQuery, 2000)                                                                          \
    X(cuStreamWaitValue32, 11070)                                                                  \
    X(cuStreamWaitValue64, 11070)                                                                  \
    X(cuStreamWriteValue32, 11070)                                                                 \
    X(cuStreamGetCaptureInfo, 11030)                                                               \
    X(cuGraphAddEventRecordNode, 11010)                                                            \
    X(cuGraphNodeGetDependencies, 10000)                                                           \
    X(cuGraphAddDependencies, 10000)                                                               \
    X(cuGraphRemoveDependencies, 10000)                                                            \
    X(cuStreamIsCapturing, 10000)                                                                  \
    X(cuMemGetHandleForAddressRange, 11070)

struct sv_cuda {
    struct sv_gpu gpu;
    pthread_mutex_t mutex; /* for the first entry, which fills in the rest */
    _Atomic bool started;
    CUcontext context;
#define SV_CUDA_DECLARE(name, version) PFN_##name##_v##version name;
    SV_CUDA_DRIVER_CALLS(SV_CUDA_DECLARE)
#undef SV_CUDA_DECLARE
};

static inline struct sv_cuda *sv_cuda_of(struct sv_gpu *gpu)
{
    return SV_CONTAINER_OF(gpu, struct sv_cuda, gpu);
}

/* One stay in a GPU's context, by one thread. */
struct sv_cuda_visit {
    struct sv_gpu *gpu;
    CUstreamCaptureMode callers_mode;
};

/* Make the GPU's primary context current, starting it if need be. Stays may nest. */
int sv_cuda_enter(struct sv_gpu *gpu, struct sv_cuda_visit *visit);

/* Restore what was current. Returns the stay's status, unless only the restoring failed. */
int sv_cuda_leave(struct sv_cuda_visit *visit, int status);

/* The status of an expression that is evaluated between those two. */
#define SV_ON_GPU(gpu, expression)                                                                 \
    ({                                                                                             \
        struct sv_cuda_visit visit;                                                                \
        int entered = sv_cuda_enter(gpu, &visit);                                                  \
        entered == SV_OK ? sv_cuda_leave(&visit, expression) : entered;                            \
    })

/* Turn a call's result into a status and a message, and clear the runtime's last error. */
int sv_cuda_check(const struct sv_gpu *gpu, const char *call, cudaError_t result);
int sv_cuda_check_driver(struct sv_gpu *gpu, const char *call, CUresult result);

/* cuda_steps.c: the ops of these names. */
int sv_cuda_step_export(struct sv_gpu *gpu, void *base, int *fd_p);
int sv_cuda_range_open(struct sv_gpu *gpu, uint64_t bytes, void **base_p);
int sv_cuda_range_map(struct sv_gpu *gpu, void *at, uint64_t bytes, int fd);
void sv_cuda_range_close(struct sv_gpu *gpu, void *base, uint64_t mapped_bytes, uint64_t bytes);

/* cuda_launch.c: the ops load_kernels, reduce, copy_list and run_program. */
int sv_cuda_load_kernels(struct sv_gpu *gpu);
int sv_cuda_reduce(struct sv_gpu *gpu, void *stream, const struct sv_reduction *reduction);
int sv_cuda_copy_list(struct sv_gpu *gpu, void *stream, const struct sv_copy_list *list, void *room,
                      uint64_t usual_bytes);
int sv_cuda_run_program(struct sv_gpu *gpu, void *stream, struct sv_program *program);

#define SV_CUDA(gpu, call, ...) sv_cuda_check(gpu, #call, call(__VA_ARGS__))
#define SV_CUDA_DRIVER(gpu, call, ...)                                                             \
    sv_cuda_check_driver(gpu, #call, sv_cuda_of(gpu)->call(__VA_ARGS__))

#endif
