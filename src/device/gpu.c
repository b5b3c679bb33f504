/* Choosing the backend, and what a build says that has none. */
#include "src/base/error.h"
#include "src/device/config.h"
#include "src/device/nccl.h"

#ifdef SV_HAVE_CUDA
const struct sv_gpu_ops *sv_gpu_backend = &sv_cuda_ops;
#else
const struct sv_gpu_ops *sv_gpu_backend;
#endif

int sv_gpu_open(int index, struct sv_gpu **gpu_p)
{
    if (sv_gpu_backend != NULL)
        return sv_gpu_backend->open(index, gpu_p);
    return sv_fail(SV_ENODEV,
                   "cannot use GPU %d: this build has no CUDA; install the CUDA toolkit and build "
                   "with -Dcuda=enabled",
                   index);
}

int sv_nccl_open(struct sv_gpu *gpu, struct sv_nccl **nccl_p)
{
    const struct sv_gpu_ops *ops = gpu != NULL ? gpu->ops : sv_gpu_backend;
    if (ops != NULL && ops->nccl != NULL)
        return ops->nccl->open(gpu, nccl_p);
    return sv_fail(SV_ENODEV, "this build has no NCCL; install the CUDA toolkit and nccl.h "
                              "(libnccl-dev) and build again, or set SHARDVAN_LOCAL_REDUCE=off");
}
