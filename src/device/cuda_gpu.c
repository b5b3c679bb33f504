/* The GPU ops, on CUDA. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "src/base/error.h"
#include "src/device/config.h"
#include "src/device/cuda_context.h"
#include "src/device/nccl.h"
#include "src/topo/topo.h"

_Static_assert(sizeof(cudaIpcMemHandle_t) == SV_GPU_IPC_BYTES, "an IPC handle fits exactly");
_Static_assert(SV_PCI_TEXT_BYTES <= SV_GPU_BUS_ID_BYTES, "a PCI address fits a bus id");

#define MAX_PITCH_BYTES INT32_MAX /* cudaDevAttrMaxPitch, on every GPU */

/* Releasing fails only in a context that is already broken, which the next op reports. The last
 * error stays as it is, since the caller may be unwinding from it. */
#define RELEASE(gpu, call, handle)                                                                 \
    do {                                                                                           \
        SV_KEEP_LAST_ERROR;                                                                        \
        if ((handle) != NULL)                                                                      \
            (void)SV_ON_GPU(gpu, SV_CUDA(gpu, call, handle));                                      \
    } while (0)

static void cuda_close(struct sv_gpu *gpu)
{
    struct sv_cuda *cuda = sv_cuda_of(gpu);
    pthread_mutex_destroy(&cuda->mutex);
    free(cuda);
}

static int cuda_alloc(struct sv_gpu *gpu, uint64_t bytes, void **data_p)
{
    void *data;
    int rc = SV_ON_GPU(gpu, SV_CUDA(gpu, cudaMalloc, &data, sv_max(bytes, 1)));
    if (rc != SV_OK)
        return sv_fail_within("cannot allocate %" PRIu64 " bytes of GPU memory", bytes);
    *data_p = data;
    return SV_OK;
}

static void cuda_free(struct sv_gpu *gpu, void *data)
{
    RELEASE(gpu, cudaFree, data);
}

/* For memory from cuMemMap, the range in a pointer's attributes is the whole reservation, whose
 * mappings come and go one by one. cuMemGetAddressRange gives the mapping, but may not know the
 * memory of another context. */
static int locate(struct sv_gpu *gpu, CUdeviceptr address, struct sv_gpu_allocation *allocation)
{
    struct sv_gpu_allocation found = { 0 };
    unsigned type = 0, is_mapped = 0, is_managed = 0;
    CUpointer_attribute names[] = {
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,      CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
        CU_POINTER_ATTRIBUTE_BUFFER_ID,        CU_POINTER_ATTRIBUTE_MAPPED,
        CU_POINTER_ATTRIBUTE_IS_MANAGED,
    };
    void *values[] = { &type,     &found.gpu, &found.base, &found.bytes,
                       &found.id, &is_mapped, &is_managed };
    SV_TRY(SV_CUDA_DRIVER(gpu, cuPointerGetAttributes, SV_COUNT_OF(names), names, values, address));
    *allocation = (struct sv_gpu_allocation){ .gpu = -1 };
    if (type != CU_MEMORYTYPE_DEVICE)
        return SV_OK;
    found.is_managed = is_managed != 0;
    CUdeviceptr base;
    size_t bytes;
    if (sv_cuda_of(gpu)->cuMemGetAddressRange(&base, &bytes, address) == CUDA_SUCCESS) {
        found.base = (char *)base;
        found.bytes = bytes;
    } else if (!is_mapped) {
        return SV_OK;
    }
    *allocation = found;
    return SV_OK;
}

static int cuda_locate(struct sv_gpu *gpu, const void *data, struct sv_gpu_allocation *allocation)
{
    return SV_ON_GPU(gpu, locate(gpu, (CUdeviceptr)data, allocation));
}

static int cuda_pin(struct sv_gpu *gpu, void *data, uint64_t bytes)
{
    const unsigned flags = cudaHostRegisterPortable | cudaHostRegisterMapped;
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaHostRegister, data, bytes, flags));
}

static void cuda_unpin(struct sv_gpu *gpu, void *data)
{
    RELEASE(gpu, cudaHostUnregister, data);
}

static int cuda_ipc_export(struct sv_gpu *gpu, void *base, uint8_t handle[SV_GPU_IPC_BYTES])
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaIpcGetMemHandle, (cudaIpcMemHandle_t *)handle, base));
}

static int cuda_ipc_open(struct sv_gpu *gpu, const uint8_t handle[SV_GPU_IPC_BYTES], void **base_p)
{
    cudaIpcMemHandle_t ipc;
    memcpy(&ipc, handle, sizeof(ipc));
    return SV_ON_GPU(
        gpu, SV_CUDA(gpu, cudaIpcOpenMemHandle, base_p, ipc, cudaIpcMemLazyEnablePeerAccess));
}

static void cuda_ipc_close(struct sv_gpu *gpu, void *base)
{
    RELEASE(gpu, cudaIpcCloseMemHandle, base);
}

static int cuda_dmabuf_export(struct sv_gpu *gpu, void *data, uint64_t bytes, int *fd_p)
{
    int fd;
    int rc =
        SV_ON_GPU(gpu, SV_CUDA_DRIVER(gpu, cuMemGetHandleForAddressRange, &fd, (CUdeviceptr)data,
                                      bytes, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
    if (rc != SV_OK)
        return sv_fail_within(
            "no dma-buf, which needs NVIDIA's open kernel modules and Linux 5.12");
    if (fcntl(fd, F_SETFD, FD_CLOEXEC) != 0) {
        rc = sv_fail_errno(errno, "cannot set close-on-exec on a dma-buf");
        close(fd);
        return rc;
    }
    *fd_p = fd;
    return SV_OK;
}

static int flush_writes(struct sv_gpu *gpu)
{
    int ordering, ways;
    SV_TRY(SV_CUDA(gpu, cudaDeviceGetAttribute, &ordering, cudaDevAttrGPUDirectRDMAWritesOrdering,
                   gpu->index));
    if (ordering >= cudaGPUDirectRDMAWritesOrderingOwner)
        return SV_OK;
    SV_TRY(SV_CUDA(gpu, cudaDeviceGetAttribute, &ways, cudaDevAttrGPUDirectRDMAFlushWritesOptions,
                   gpu->index));
    /* With no way to flush, submitting the later work is what orders it after the writes. */
    if ((ways & cudaFlushGPUDirectRDMAWritesOptionHost) == 0)
        return SV_OK;
    return SV_CUDA(gpu, cudaDeviceFlushGPUDirectRDMAWrites,
                   cudaFlushGPUDirectRDMAWritesTargetCurrentDevice,
                   cudaFlushGPUDirectRDMAWritesToOwner);
}

static int cuda_flush_nic_writes(struct sv_gpu *gpu)
{
    return SV_ON_GPU(gpu, flush_writes(gpu));
}

static int cuda_stream_open(struct sv_gpu *gpu, void **stream_p)
{
    int lowest, highest;
    cudaStream_t stream;
    SV_TRY(SV_ON_GPU(gpu, SV_CUDA(gpu, cudaDeviceGetStreamPriorityRange, &lowest, &highest)));
    SV_TRY(SV_ON_GPU(
        gpu, SV_CUDA(gpu, cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking, highest)));
    *stream_p = stream;
    return SV_OK;
}

static void cuda_stream_close(struct sv_gpu *gpu, void *stream)
{
    RELEASE(gpu, cudaStreamDestroy, stream);
}

static int cuda_stream_sync(struct sv_gpu *gpu, void *stream)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaStreamSynchronize, stream));
}

/* The status of a stream's operation on a word of pinned host memory. Passing the call on to
 * SV_CUDA_DRIVER would expand cuda.h's macro of that name, and put "_v2" in the message. */
#define ON_WORD(gpu, call, stream, word, ...)                                                      \
    ({                                                                                             \
        void *mapped;                                                                              \
        int found = SV_CUDA(gpu, cudaHostGetDevicePointer, &mapped, word, 0);                      \
        found == SV_OK                                                                             \
            ? sv_cuda_check_driver(                                                                \
                  gpu, #call, sv_cuda_of(gpu)->call(stream, (CUdeviceptr)mapped, __VA_ARGS__))     \
            : found;                                                                               \
    })

static int cuda_stream_wait_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    return SV_ON_GPU(
        gpu, ON_WORD(gpu, cuStreamWaitValue32, stream, flag, value, CU_STREAM_WAIT_VALUE_GEQ));
}

static int cuda_stream_wait_bits(struct sv_gpu *gpu, void *stream, uint64_t *word, uint64_t bits)
{
    return SV_ON_GPU(
        gpu, ON_WORD(gpu, cuStreamWaitValue64, stream, word, bits, CU_STREAM_WAIT_VALUE_AND));
}

/* By default a system-wide fence comes before the store. */
static int cuda_stream_set_flag(struct sv_gpu *gpu, void *stream, uint32_t *flag, uint32_t value)
{
    return SV_ON_GPU(gpu, ON_WORD(gpu, cuStreamWriteValue32, stream, flag, value,
                                  CU_STREAM_WRITE_VALUE_DEFAULT));
}

/* A capture that an error has spoilt counts, since it still runs nothing. */
static int cuda_stream_captures(struct sv_gpu *gpu, void *stream, bool *captures_p)
{
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    /* The default stream never captures, and asking it fails while a blocking stream does. */
    if (stream != NULL)
        SV_TRY(SV_ON_GPU(gpu, SV_CUDA_DRIVER(gpu, cuStreamIsCapturing, stream, &status)));
    *captures_p = status != CU_STREAM_CAPTURE_STATUS_NONE;
    return SV_OK;
}

static int cuda_stream_wait_event(struct sv_gpu *gpu, void *stream, void *event)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaStreamWaitEvent, stream, event, cudaEventWaitDefault));
}

static int copy_rows(struct sv_gpu *gpu, void *stream, struct sv_gpu_copy copy)
{
    if (copy.rows == 0 || copy.run_bytes == 0)
        return SV_OK;
    if (copy.to_stride == copy.run_bytes && copy.from_stride == copy.run_bytes) {
        copy.run_bytes *= copy.rows;
        copy.rows = 1;
    }
    if (copy.rows > 1 && sv_min(copy.to_stride, copy.from_stride) >= copy.run_bytes &&
        sv_max(copy.to_stride, copy.from_stride) <= MAX_PITCH_BYTES)
        return SV_CUDA(gpu, cudaMemcpy2DAsync, copy.to, copy.to_stride, copy.from, copy.from_stride,
                       copy.run_bytes, copy.rows, cudaMemcpyDefault, stream);
    for (uint64_t row = 0; row < copy.rows; row++)
        SV_TRY(SV_CUDA(gpu, cudaMemcpyAsync, (char *)copy.to + row * copy.to_stride,
                       (const char *)copy.from + row * copy.from_stride, copy.run_bytes,
                       cudaMemcpyDefault, stream));
    return SV_OK;
}

static int cuda_copy(struct sv_gpu *gpu, void *stream, const struct sv_gpu_copy *copy)
{
    return SV_ON_GPU(gpu, copy_rows(gpu, stream, *copy));
}

static int cuda_zero(struct sv_gpu *gpu, void *stream, void *data, uint64_t bytes)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaMemsetAsync, data, 0, bytes, stream));
}

static int cuda_sync(struct sv_gpu *gpu)
{
    return SV_ON_GPU(gpu, sv_cuda_check(gpu, "cudaDeviceSynchronize", cudaDeviceSynchronize()));
}

static int cuda_capture_begin(struct sv_gpu *gpu, void *stream)
{
    return SV_ON_GPU(gpu,
                     SV_CUDA(gpu, cudaStreamBeginCapture, stream, cudaStreamCaptureModeRelaxed));
}

static void cuda_graph_close(struct sv_gpu *gpu, void *graph)
{
    RELEASE(gpu, cudaGraphExecDestroy, graph);
}

static int end_capture(struct sv_gpu *gpu, void *stream, void **graph_p)
{
    cudaGraph_t captured;
    cudaGraphExec_t graph;
    SV_TRY(SV_CUDA(gpu, cudaStreamEndCapture, stream, &captured));
    int status = SV_CUDA(gpu, cudaGraphInstantiateWithFlags, &graph, captured, 0);
    RELEASE(gpu, cudaGraphDestroy, captured);
    SV_TRY(status);
    status = SV_CUDA(gpu, cudaGraphUpload, graph, stream);
    if (status == SV_OK)
        *graph_p = graph;
    else
        cuda_graph_close(gpu, graph);
    return status;
}

static int cuda_capture_end(struct sv_gpu *gpu, void *stream, void **graph_p)
{
    return SV_ON_GPU(gpu, end_capture(gpu, stream, graph_p));
}

static int cuda_graph_launch(struct sv_gpu *gpu, void *graph, void *stream)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaGraphLaunch, graph, stream));
}

static int cuda_capture_id(struct sv_gpu *gpu, void *stream, uint64_t *id_p)
{
    CUstreamCaptureStatus status;
    return SV_ON_GPU(
        gpu, SV_CUDA_DRIVER(gpu, cuStreamGetCaptureInfo, stream, &status, id_p, NULL, NULL, NULL));
}

static int cuda_capture_wait(struct sv_gpu *gpu, void *stream, void *event)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaStreamWaitEvent, stream, event, cudaEventWaitExternal));
}

/* The stream's last captured work is one kernel. */
static int record_aside(struct sv_gpu *gpu, void *event, void *stream, CUgraphNode *node_p)
{
    CUstreamCaptureStatus status;
    CUgraph graph;
    const CUgraphNode *last;
    CUgraphNode earlier;
    size_t count, one = 1;
    SV_TRY(
        SV_CUDA_DRIVER(gpu, cuStreamGetCaptureInfo, stream, &status, NULL, &graph, &last, &count));
    if (status != CU_STREAM_CAPTURE_STATUS_ACTIVE || count != 1)
        return sv_fail(SV_EDEVICE, "the capture of the graph has failed");
    CUgraphNode kernel = *last;
    if (*node_p == NULL)
        return SV_CUDA_DRIVER(gpu, cuGraphAddEventRecordNode, node_p, graph, &kernel, 1, event);
    SV_TRY(SV_CUDA_DRIVER(gpu, cuGraphNodeGetDependencies, *node_p, &earlier, &one));
    SV_TRY(SV_CUDA_DRIVER(gpu, cuGraphRemoveDependencies, graph, &earlier, node_p, 1));
    return SV_CUDA_DRIVER(gpu, cuGraphAddDependencies, graph, &kernel, node_p, 1);
}

static int cuda_capture_record(struct sv_gpu *gpu, void *event, void *stream, void **node_p)
{
    return SV_ON_GPU(gpu, record_aside(gpu, event, stream, (CUgraphNode *)node_p));
}

static int cuda_event_open(struct sv_gpu *gpu, void **event_p)
{
    cudaEvent_t event;
    SV_TRY(SV_ON_GPU(gpu, SV_CUDA(gpu, cudaEventCreateWithFlags, &event, cudaEventDisableTiming)));
    *event_p = event;
    return SV_OK;
}

static void cuda_event_close(struct sv_gpu *gpu, void *event)
{
    RELEASE(gpu, cudaEventDestroy, event);
}

static int cuda_event_record(struct sv_gpu *gpu, void *event, void *stream)
{
    return SV_ON_GPU(gpu, SV_CUDA(gpu, cudaEventRecord, event, stream));
}

/* Through the driver, which keeps no last error for "not ready" to replace. */
static int test_event(struct sv_gpu *gpu, void *event)
{
    CUresult result = sv_cuda_of(gpu)->cuEventQuery(event);
    return result == CUDA_ERROR_NOT_READY ? SV_EAGAIN
                                          : sv_cuda_check_driver(gpu, "cuEventQuery", result);
}

static int cuda_event_test(struct sv_gpu *gpu, void *event)
{
    return SV_ON_GPU(gpu, test_event(gpu, event));
}

/* CUDA writes upper case and may pad the domain to eight digits; sysfs pads it to four. */
static int read_bus_id(struct sv_gpu *gpu)
{
    char text[SV_GPU_BUS_ID_BYTES] = "";
    SV_TRY(SV_CUDA(gpu, cudaDeviceGetPCIBusId, text, sizeof(text) - 1, gpu->index));
    uint64_t address = sv_pci_parse(text, strlen(text));
    if (address == SV_PCI_NONE)
        return sv_fail(SV_EDEVICE,
                       "cudaDeviceGetPCIBusId gave \"%s\" for GPU %d, which is not "
                       "domain:bus:device.function",
                       text, gpu->index);
    sv_pci_format(address, gpu->bus_id);
    return SV_OK;
}

static int cuda_open(int index, struct sv_gpu **gpu_p)
{
    struct sv_gpu gpu = { .ops = &sv_cuda_ops, .index = index };
    int count = 0;
    if (SV_CUDA(&gpu, cudaGetDeviceCount, &count) != SV_OK)
        return sv_fail(SV_ENODEV,
                       "%s; check that nvidia-smi lists a GPU and a driver for CUDA %d or later, "
                       "and that CUDA_VISIBLE_DEVICES does not hide it",
                       sv_last_error(), CUDART_VERSION / 1000);
    if (index < 0 || index >= count)
        return sv_fail(SV_ENODEV,
                       "there is no GPU %d: this process sees %d, numbered from 0; check "
                       "SHARDVAN_GPU and CUDA_VISIBLE_DEVICES",
                       index, count);
    SV_TRY(read_bus_id(&gpu));
    struct cudaDeviceProp properties;
    SV_TRY(SV_CUDA(&gpu, cudaGetDeviceProperties, &properties, index));
    memcpy(gpu.uuid, &properties.uuid, sizeof(gpu.uuid));
    const char *queues = getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    gpu.has_one_queue = queues != NULL && strtol(queues, NULL, 10) == 1;
    struct sv_cuda *cuda;
    SV_TRY(sv_calloc(&cuda, 1));
    cuda->gpu = gpu;
    pthread_mutex_init(&cuda->mutex, NULL);
    *gpu_p = &cuda->gpu;
    return SV_OK;
}

const struct sv_gpu_ops sv_cuda_ops = {
    .open = cuda_open,
    .close = cuda_close,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .locate = cuda_locate,
    .pin = cuda_pin,
    .unpin = cuda_unpin,
    .ipc_export = cuda_ipc_export,
    .ipc_open = cuda_ipc_open,
    .ipc_close = cuda_ipc_close,
    .step_export = sv_cuda_step_export,
    .range_open = sv_cuda_range_open,
    .range_map = sv_cuda_range_map,
    .range_close = sv_cuda_range_close,
    .dmabuf_export = cuda_dmabuf_export,
    .flush_nic_writes = cuda_flush_nic_writes,
    .stream_open = cuda_stream_open,
    .stream_close = cuda_stream_close,
    .stream_sync = cuda_stream_sync,
    .stream_wait_flag = cuda_stream_wait_flag,
    .stream_wait_bits = cuda_stream_wait_bits,
    .stream_set_flag = cuda_stream_set_flag,
    .stream_captures = cuda_stream_captures,
    .stream_wait_event = cuda_stream_wait_event,
    .copy = cuda_copy,
    .zero = cuda_zero,
    .sync = cuda_sync,
    .capture_begin = cuda_capture_begin,
    .capture_end = cuda_capture_end,
    .graph_launch = cuda_graph_launch,
    .graph_close = cuda_graph_close,
    .capture_id = cuda_capture_id,
    .capture_wait = cuda_capture_wait,
    .capture_record = cuda_capture_record,
    .event_open = cuda_event_open,
    .event_close = cuda_event_close,
    .event_record = cuda_event_record,
    .event_test = cuda_event_test,
    .load_kernels = sv_cuda_load_kernels,
    .reduce = sv_cuda_reduce,
    .copy_list = sv_cuda_copy_list,
    .run_program = sv_cuda_run_program,
#ifdef SV_HAVE_NCCL
    .nccl = &sv_cuda_nccl_ops,
#endif
};
