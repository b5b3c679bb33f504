/* NCCL communicators.
 *
 * They are non-blocking, the only kind that can be given up while a rank is missing. A call may
 * then go on in NCCL's own thread, so each is awaited, for no longer than the join's timeout. */
#include "src/device/nccl.h"

#include <inttypes.h>
#include <nccl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>

#include "src/base/dtype.h"
#include "src/base/error.h"
#include "src/base/interrupt.h"
#include "src/base/library.h"
#include "src/base/util.h"
#include "src/device/cuda_context.h"

_Static_assert(sizeof(ncclUniqueId) == SV_NCCL_ID_BYTES, "a unique id fits exactly");

#define LIBRARY "libnccl.so.2"
#define WARM_UP_BYTES (4 * SV_MIB) /* the most for each rank */
#define SPIN_NS SV_NS_PER_MS
#define NAP_NS (200 * SV_NS_PER_US)

#define CALLS(X)                                                                                   \
    X(ncclGetVersion)                                                                              \
    X(ncclGetErrorString)                                                                          \
    X(ncclGetLastError)                                                                            \
    X(ncclGetUniqueId)                                                                             \
    X(ncclCommInitRankConfig)                                                                      \
    X(ncclCommGetAsyncError)                                                                       \
    X(ncclCommAbort)                                                                               \
    X(ncclGroupStart)                                                                              \
    X(ncclGroupEnd)                                                                                \
    X(ncclSend)                                                                                    \
    X(ncclRecv)                                                                                    \
    X(ncclReduceScatter)                                                                           \
    X(ncclAllGather)

struct sv_nccl {
    struct sv_gpu *gpu;    /* its own handle, since an abort may outlast the caller's */
    pthread_mutex_t mutex; /* held for each use of comm, which an abort frees */
    ncclComm_t comm;
    /* It is kept until the abort. A free would wait for other communicators' kernels, after the
     * other ranks have begun to count on this one. */
    void *warm_up_memory;
    bool is_joining;
    uint64_t timeout_ms;
#define DECLARE(name) __typeof__(name) *name;
    CALLS(DECLARE)
#undef DECLARE
};

/* What NCCL calls our dtypes and ops. Those with no name here it cannot reduce. */
/* clang-format off */
#define NAMED(value) { value, #value }
/* clang-format on */
static const struct mapping {
    int value;
    const char *name;
} dtypes[SV_DTYPE_COUNT] = {
    [SV_FLOAT32] = NAMED(ncclFloat32),   [SV_FLOAT16] = NAMED(ncclFloat16),
    [SV_BFLOAT16] = NAMED(ncclBfloat16), [SV_FLOAT64] = NAMED(ncclFloat64),
    [SV_INT32] = NAMED(ncclInt32),       [SV_INT64] = NAMED(ncclInt64),
};
static const struct mapping ops[SV_OP_COUNT] = {
    [SV_OP_SUM] = NAMED(ncclSum), [SV_OP_AVG] = NAMED(ncclSum), [SV_OP_PROD] = NAMED(ncclProd),
    [SV_OP_MAX] = NAMED(ncclMax), [SV_OP_MIN] = NAMED(ncclMin),
};

static int load(struct sv_nccl *nccl)
{
#define LIST(name) { #name, (void **)&nccl->name },
    const struct sv_library_call calls[] = { CALLS(LIST) };
#undef LIST
    if (sv_library_load(LIBRARY, calls, SV_COUNT_OF(calls)) == SV_OK)
        return SV_OK;
    sv_fail_within("cannot load NCCL");
    return sv_fail_adding("; install NCCL 2.14 or later, add its folder to LD_LIBRARY_PATH, or set "
                          "SHARDVAN_LOCAL_REDUCE=off");
}

static int nccl_version(struct sv_nccl *nccl, int *version_p)
{
    ncclResult_t result = nccl->ncclGetVersion(version_p);
    if (result != ncclSuccess)
        return sv_fail(SV_EDEVICE, "ncclGetVersion failed: %s", nccl->ncclGetErrorString(result));
    return SV_OK;
}

/* Turn NCCL's result into a status. The caller prefixes the error with the call's name. */
static int status_of(struct sv_nccl *nccl, ncclResult_t result)
{
    if (result == ncclSuccess)
        return SV_OK;
    const char *detail = nccl->ncclGetLastError(NULL);
    bool detailed = detail != NULL && detail[0] != '\0';
    return sv_fail(SV_EDEVICE, "on GPU %d: %s; %s", nccl->gpu->index,
                   nccl->ncclGetErrorString(result),
                   detailed ? detail : "set NCCL_DEBUG=WARN to see why");
}

/* On success, the caller unlocks the mutex. */
static int lock_comm(struct sv_nccl *nccl)
{
    pthread_mutex_lock(&nccl->mutex);
    if (nccl->comm != NULL)
        return SV_OK;
    pthread_mutex_unlock(&nccl->mutex);
    return sv_fail(SV_EDEVICE, "the NCCL communicator of GPU %d has not joined or was given up",
                   nccl->gpu->index);
}

static int read_state(struct sv_nccl *nccl, ncclResult_t *state_p)
{
    SV_TRY(lock_comm(nccl));
    ncclResult_t result = nccl->ncclCommGetAsyncError(nccl->comm, state_p);
    pthread_mutex_unlock(&nccl->mutex);
    return status_of(nccl, result);
}

/* Pass a little time between two polls of something that began at since_ns. */
static int pause_until(struct sv_nccl *nccl, uint64_t since_ns, uint64_t deadline_ns)
{
    uint64_t now_ns = sv_now_ns();
    if (now_ns >= deadline_ns)
        return sv_fail(SV_ETIMEDOUT,
                       "not every rank took part within %" PRIu64 " ms; check that all workers of "
                       "this host are running, or raise SHARDVAN_TIMEOUT",
                       nccl->timeout_ms);
    /* Later calls are made under the caller's lock, where no interrupt's check may run. */
    if (nccl->is_joining && now_ns >= sv_interrupt_pause_ns(deadline_ns) && sv_interrupted())
        return sv_fail(SV_ETIMEDOUT, "it was given up before every rank had taken part");
    if (now_ns - since_ns < SPIN_NS)
        sched_yield();
    else
        nanosleep(&(struct timespec){ .tv_nsec = NAP_NS }, NULL);
    return SV_OK;
}

/* A failure of the abort is ignored, since there is nothing else to try. */
static void nccl_abort(struct sv_nccl *nccl)
{
    pthread_mutex_lock(&nccl->mutex);
    ncclComm_t comm = nccl->comm;
    void *memory = nccl->warm_up_memory;
    nccl->comm = NULL;
    nccl->warm_up_memory = NULL;
    pthread_mutex_unlock(&nccl->mutex);
    SV_KEEP_LAST_ERROR;
    if (comm != NULL)
        (void)SV_ON_GPU(nccl->gpu, status_of(nccl, nccl->ncclCommAbort(comm)));
    if (memory != NULL)
        nccl->gpu->ops->free(nccl->gpu, memory);
}

/* Wait until a call that returned this result is no longer in progress. */
static int await(struct sv_nccl *nccl, ncclResult_t result, uint64_t deadline_ns)
{
    uint64_t since_ns = sv_now_ns();
    while (result == ncclInProgress) {
        SV_TRY(read_state(nccl, &result));
        if (result == ncclInProgress)
            SV_TRY(pause_until(nccl, since_ns, deadline_ns));
    }
    return status_of(nccl, result);
}

/* On success, the caller makes one call and passes its result to leave_comm. */
static int enter_comm(struct sv_nccl *nccl, struct sv_cuda_visit *visit)
{
    SV_TRY(sv_cuda_enter(nccl->gpu, visit));
    int status = lock_comm(nccl);
    return status == SV_OK ? SV_OK : sv_cuda_leave(visit, status);
}

static int leave_comm(struct sv_nccl *nccl, struct sv_cuda_visit *visit, ncclResult_t result)
{
    pthread_mutex_unlock(&nccl->mutex);
    return sv_cuda_leave(visit, await(nccl, result, sv_deadline_ns(nccl->timeout_ms)));
}

static int nccl_make_id(struct sv_nccl *nccl, uint8_t id[SV_NCCL_ID_BYTES])
{
    int rc = SV_ON_GPU(nccl->gpu, status_of(nccl, nccl->ncclGetUniqueId((ncclUniqueId *)id)));
    return rc == SV_OK ? SV_OK : sv_fail_within("ncclGetUniqueId failed");
}

static int nccl_reduce_scatter(struct sv_nccl *nccl, const void *in, void *out, uint64_t count,
                               enum sv_dtype dtype, enum sv_op op, void *stream)
{
    if ((unsigned)dtype >= SV_DTYPE_COUNT || (unsigned)op >= SV_OP_COUNT ||
        dtypes[dtype].name == NULL || ops[op].name == NULL)
        return sv_fail(SV_EINVAL, "ncclReduceScatter cannot take the %s of %s", sv_op_name(op),
                       sv_dtype_name(dtype));
    struct sv_cuda_visit visit;
    int rc = enter_comm(nccl, &visit);
    if (rc == SV_OK) {
        ncclResult_t result =
            nccl->ncclReduceScatter(in, out, count, (ncclDataType_t)dtypes[dtype].value,
                                    (ncclRedOp_t)ops[op].value, nccl->comm, stream);
        rc = leave_comm(nccl, &visit, result);
    }
    if (rc != SV_OK)
        return sv_fail_within("ncclReduceScatter (%s of %" PRIu64 " %s) failed", ops[op].name,
                              count, dtypes[dtype].name);
    return SV_OK;
}

static int nccl_all_gather(struct sv_nccl *nccl, const void *in, void *out, uint64_t bytes,
                           void *stream)
{
    struct sv_cuda_visit visit;
    int rc = enter_comm(nccl, &visit);
    if (rc == SV_OK) {
        ncclResult_t result = nccl->ncclAllGather(in, out, bytes, ncclUint8, nccl->comm, stream);
        rc = leave_comm(nccl, &visit, result);
    }
    return rc == SV_OK ? SV_OK : sv_fail_within("ncclAllGather of %" PRIu64 " bytes failed", bytes);
}

static bool is_failure(ncclResult_t result)
{
    return result != ncclSuccess && result != ncclInProgress;
}

static ncclResult_t group_transfers(struct sv_nccl *nccl, const struct sv_nccl_transfer *transfers,
                                    size_t count, void *stream)
{
    ncclResult_t result = nccl->ncclGroupStart();
    if (is_failure(result))
        return result;
    for (size_t i = 0; i < count && !is_failure(result); i++) {
        const struct sv_nccl_transfer *one = &transfers[i];
        if (one->bytes > 0 && one->is_send)
            result =
                nccl->ncclSend(one->data, one->bytes, ncclUint8, one->rank, nccl->comm, stream);
        else if (one->bytes > 0)
            result =
                nccl->ncclRecv(one->data, one->bytes, ncclUint8, one->rank, nccl->comm, stream);
    }
    ncclResult_t ended = nccl->ncclGroupEnd();
    return is_failure(result) ? result : ended;
}

static int nccl_exchange(struct sv_nccl *nccl, const struct sv_nccl_transfer *transfers,
                         size_t count, void *stream)
{
    struct sv_cuda_visit visit;
    int rc = enter_comm(nccl, &visit);
    if (rc == SV_OK)
        rc = leave_comm(nccl, &visit, group_transfers(nccl, transfers, count, stream));
    return rc == SV_OK ? SV_OK
                       : sv_fail_within("a group of %zu ncclSend and ncclRecv failed", count);
}

static int nccl_check(struct sv_nccl *nccl)
{
    ncclResult_t state;
    SV_TRY(read_state(nccl, &state));
    if (state != ncclInProgress && status_of(nccl, state) != SV_OK)
        return sv_fail_within("ncclCommGetAsyncError reports a failure");
    return SV_OK;
}

static int await_stream(struct sv_nccl *nccl, void *stream, uint64_t deadline_ns)
{
    struct sv_gpu *gpu = nccl->gpu;
    uint64_t since_ns = sv_now_ns();
    void *event;
    SV_TRY(gpu->ops->event_open(gpu, &event));
    int status = gpu->ops->event_record(gpu, event, stream);
    while (status == SV_OK && (status = gpu->ops->event_test(gpu, event)) == SV_EAGAIN) {
        status = nccl_check(nccl);
        if (status == SV_OK)
            status = pause_until(nccl, since_ns, deadline_ns);
    }
    gpu->ops->event_close(gpu, event);
    return status;
}

/* all has that many bytes for each rank. */
static int make_each_call(struct sv_nccl *nccl, int rank, int size, char *all, uint64_t bytes,
                          void *stream)
{
    char *mine = all + (uint64_t)rank * bytes;
    SV_TRY(
        nccl_reduce_scatter(nccl, all, mine, bytes / sizeof(float), SV_FLOAT32, SV_OP_SUM, stream));
    SV_TRY(nccl_all_gather(nccl, mine, all, bytes, stream));
    struct sv_nccl_transfer *transfers;
    SV_TRY(sv_calloc(&transfers, 2 * (size_t)size));
    size_t count = 0;
    for (int other = 0; other < size; other++) {
        if (other == rank)
            continue;
        transfers[count++] = (struct sv_nccl_transfer){ other, true, mine, bytes };
        transfers[count++] =
            (struct sv_nccl_transfer){ other, false, all + (uint64_t)other * bytes, bytes };
    }
    int status = nccl_exchange(nccl, transfers, count, stream);
    free(transfers);
    return status;
}

/* NCCL picks an algorithm by the size, and connects each when it is first picked. */
static int warm_up(struct sv_nccl *nccl, int rank, int size, uint64_t deadline_ns)
{
    struct sv_gpu *gpu = nccl->gpu;
    void *stream = NULL;
    SV_TRY(gpu->ops->alloc(gpu, (uint64_t)size * WARM_UP_BYTES, &nccl->warm_up_memory));
    int status = gpu->ops->stream_open(gpu, &stream);
    for (uint64_t bytes = WARM_UP_BYTES; bytes >= sizeof(float) && status == SV_OK; bytes /= 16)
        status = make_each_call(nccl, rank, size, nccl->warm_up_memory, bytes, stream);
    if (status == SV_OK)
        status = await_stream(nccl, stream, deadline_ns);
    if (status != SV_OK)
        nccl_abort(nccl); /* NCCL's thread may still use the stream */
    gpu->ops->stream_close(gpu, stream);
    return status;
}

static int init_comm(struct sv_nccl *nccl, const uint8_t id[SV_NCCL_ID_BYTES], int rank, int size,
                     uint64_t deadline_ns)
{
    ncclUniqueId unique;
    memcpy(&unique, id, sizeof(unique));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = nccl->ncclCommInitRankConfig(&nccl->comm, size, unique, rank, &config);
    if (await(nccl, result == ncclSuccess ? ncclInProgress : result, deadline_ns) != SV_OK)
        return sv_fail_within("ncclCommInitRankConfig failed");
    return SV_OK;
}

static int nccl_join(struct sv_nccl *nccl, const uint8_t id[SV_NCCL_ID_BYTES], int rank, int size,
                     uint64_t timeout_ms)
{
    if (rank < 0 || rank >= size || nccl->comm != NULL)
        return sv_fail(SV_EINVAL, "cannot join NCCL as rank %d of %d%s", rank, size,
                       nccl->comm != NULL ? " a second time" : "");
    uint64_t deadline_ns = sv_deadline_ns(timeout_ms);
    nccl->timeout_ms = timeout_ms;
    nccl->is_joining = true;
    int rc = SV_ON_GPU(nccl->gpu, init_comm(nccl, id, rank, size, deadline_ns));
    if (rc == SV_OK)
        rc = warm_up(nccl, rank, size, deadline_ns);
    nccl->is_joining = false;
    if (rc == SV_OK)
        return SV_OK;
    nccl_abort(nccl);
    return sv_fail_within("cannot join NCCL as rank %d of %d", rank, size);
}

static void nccl_close(struct sv_nccl *nccl)
{
    if (nccl == NULL)
        return;
    nccl_abort(nccl);
    pthread_mutex_destroy(&nccl->mutex);
    if (nccl->gpu != NULL)
        nccl->gpu->ops->close(nccl->gpu);
    free(nccl);
}

static int nccl_open(struct sv_gpu *gpu, struct sv_nccl **nccl_p)
{
    struct sv_nccl loaded = { 0 };
    SV_TRY(load(&loaded));
    SV_TRY(sv_calloc(nccl_p, 1));
    **nccl_p = loaded;
    pthread_mutex_init(&(*nccl_p)->mutex, NULL);
    int status = gpu != NULL ? sv_cuda_ops.open(gpu->index, &(*nccl_p)->gpu) : SV_OK;
    if (status != SV_OK) {
        nccl_close(*nccl_p);
        *nccl_p = NULL;
    }
    return status;
}

const struct sv_nccl_ops sv_cuda_nccl_ops = {
    .open = nccl_open,
    .version = nccl_version,
    .make_id = nccl_make_id,
    .join = nccl_join,
    .reduce_scatter = nccl_reduce_scatter,
    .all_gather = nccl_all_gather,
    .exchange = nccl_exchange,
    .check = nccl_check,
    .abort = nccl_abort,
    .close = nccl_close,
};
