/* NCCL in a build without its header: no communicator can be opened. */
#include "src/base/error.h"
#include "src/device/nccl.h"

static int absent(void)
{
    return sv_fail(SV_ENODEV, "this build has no NCCL; install the CUDA toolkit and nccl.h "
                              "(libnccl-dev) and build again, or set SHARDVAN_LOCAL_REDUCE=off");
}

int sv_nccl_open(struct sv_gpu *gpu, struct sv_nccl **nccl_p)
{
    (void)gpu, (void)nccl_p;
    return absent();
}

int sv_nccl_version(struct sv_nccl *nccl, int *version_p)
{
    (void)nccl, (void)version_p;
    return absent();
}

int sv_nccl_make_id(struct sv_nccl *nccl, uint8_t id[SV_NCCL_ID_BYTES])
{
    (void)nccl, (void)id;
    return absent();
}

int sv_nccl_join(struct sv_nccl *nccl, const uint8_t id[SV_NCCL_ID_BYTES], int rank, int size,
                 uint64_t timeout_ms)
{
    (void)nccl, (void)id, (void)rank, (void)size, (void)timeout_ms;
    return absent();
}

int sv_nccl_reduce_scatter(struct sv_nccl *nccl, const void *in, void *out, uint64_t count,
                           enum sv_dtype dtype, enum sv_op op, void *stream)
{
    (void)nccl, (void)in, (void)out, (void)count, (void)dtype, (void)op, (void)stream;
    return absent();
}

int sv_nccl_all_gather(struct sv_nccl *nccl, const void *in, void *out, uint64_t bytes,
                       void *stream)
{
    (void)nccl, (void)in, (void)out, (void)bytes, (void)stream;
    return absent();
}

int sv_nccl_check(struct sv_nccl *nccl)
{
    (void)nccl;
    return absent();
}

void sv_nccl_abort(struct sv_nccl *nccl)
{
    (void)nccl;
}

void sv_nccl_close(struct sv_nccl *nccl)
{
    (void)nccl;
}
