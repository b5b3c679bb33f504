/* Opening a GPU and flushing a NIC's writes to it, with stand-ins for the runtime calls. */
#include <cuda_runtime_api.h>
#include <stdio.h>

#include "src/device/cuda_context.h"
#include "tests/support/suite.h"

static const char *const bus_ids[] = { "0000:1B:00.0", "00000000:CB:00.0", "10DE1:0A:1F.7",
                                       "0002:00:01.0", "1B:00.0" };
static cudaError_t count_result = cudaSuccess;

cudaError_t __wrap_cudaGetDeviceCount(int *count);
cudaError_t __wrap_cudaDeviceGetPCIBusId(char *text, int bytes, int index);

cudaError_t __wrap_cudaGetDeviceCount(int *count)
{
    *count = SV_COUNT_OF(bus_ids);
    return count_result;
}

cudaError_t __wrap_cudaDeviceGetPCIBusId(char *text, int bytes, int index)
{
    snprintf(text, (size_t)bytes, "%s", bus_ids[index]);
    return cudaSuccess;
}

START_TEST(the_bus_id_is_the_configured_gpus_as_sysfs_spells_it)
{
    const char *const spelled[] = { "0000:1b:00.0", "0000:cb:00.0", "10de1:0a:1f.7",
                                    "0002:00:01.0" };
    for (int index = 0; index < (int)SV_COUNT_OF(spelled); index++) {
        struct sv_gpu *gpu;
        assert_ok(sv_gpu_open(index, &gpu));
        ck_assert_int_eq(gpu->index, index);
        ck_assert_str_eq(gpu->bus_id, spelled[index]);
        ck_assert_int_eq(gpu->uuid[15], index + 1);
        gpu->ops->close(gpu);
    }
}
END_TEST

START_TEST(what_cannot_be_opened_is_explained)
{
    struct sv_gpu *gpu = NULL;
    assert_fails(sv_gpu_open(4, &gpu), SV_EDEVICE, "\"1B:00.0\"");
    assert_fails(sv_gpu_open(5, &gpu), SV_ENODEV, "no GPU 5: this process sees 5");
    assert_fails(sv_gpu_open(-1, &gpu), SV_ENODEV, "no GPU -1");
    count_result = cudaErrorInsufficientDriver;
    assert_fails(sv_gpu_open(0, &gpu), SV_ENODEV, "cudaErrorInsufficientDriver");
    assert_error_says("nvidia-smi");
    ck_assert_ptr_null(gpu);
}
END_TEST

static int ordering, ways, flushes;

__typeof__(sv_cuda_enter) __wrap_sv_cuda_enter;
int __wrap_sv_cuda_enter(struct sv_gpu *gpu, struct sv_cuda_visit *visit)
{
    (void)gpu, (void)visit;
    return SV_OK;
}

__typeof__(sv_cuda_leave) __wrap_sv_cuda_leave;
int __wrap_sv_cuda_leave(struct sv_cuda_visit *visit, int rc)
{
    (void)visit;
    return rc;
}

__typeof__(cudaDeviceGetAttribute) __wrap_cudaDeviceGetAttribute;
cudaError_t __wrap_cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int index)
{
    ck_assert_int_eq(index, 3);
    ck_assert(attribute == cudaDevAttrGPUDirectRDMAWritesOrdering ||
              attribute == cudaDevAttrGPUDirectRDMAFlushWritesOptions);
    *value = attribute == cudaDevAttrGPUDirectRDMAWritesOrdering ? ordering : ways;
    return cudaSuccess;
}

__typeof__(cudaDeviceFlushGPUDirectRDMAWrites) __wrap_cudaDeviceFlushGPUDirectRDMAWrites;
cudaError_t
__wrap_cudaDeviceFlushGPUDirectRDMAWrites(enum cudaFlushGPUDirectRDMAWritesTarget target,
                                          enum cudaFlushGPUDirectRDMAWritesScope scope)
{
    ck_assert_int_eq(target, cudaFlushGPUDirectRDMAWritesTargetCurrentDevice);
    ck_assert_int_eq(scope, cudaFlushGPUDirectRDMAWritesToOwner);
    flushes++;
    return cudaSuccess;
}

static int flushes_of(int its_ordering, int its_ways)
{
    ordering = its_ordering;
    ways = its_ways;
    flushes = 0;
    struct sv_gpu *gpu;
    assert_ok(sv_gpu_open(3, &gpu));
    assert_ok(gpu->ops->flush_nic_writes(gpu));
    gpu->ops->close(gpu);
    return flushes;
}

START_TEST(only_a_gpu_that_needs_and_has_a_flush_gets_one)
{
    int host = cudaFlushGPUDirectRDMAWritesOptionHost;
    int stream = cudaFlushGPUDirectRDMAWritesOptionMemOps;
    ck_assert_int_eq(flushes_of(cudaGPUDirectRDMAWritesOrderingNone, host), 1);
    ck_assert_int_eq(flushes_of(cudaGPUDirectRDMAWritesOrderingNone, host | stream), 1);
    ck_assert_int_eq(flushes_of(cudaGPUDirectRDMAWritesOrderingNone, stream), 0);
    ck_assert_int_eq(flushes_of(cudaGPUDirectRDMAWritesOrderingOwner, host), 0);
    ck_assert_int_eq(flushes_of(cudaGPUDirectRDMAWritesOrderingAllDevices, host), 0);
}
END_TEST

int main(void)
{
    return SUITE_RUN("gpu_open", the_bus_id_is_the_configured_gpus_as_sysfs_spells_it,
                     only_a_gpu_that_needs_and_has_a_flush_gets_one,
                     what_cannot_be_opened_is_explained);
}
