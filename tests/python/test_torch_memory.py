"""What the vans and the registration cache assume of PyTorch's GPU memory."""

import ctypes
import os
from ctypes import byref, c_int, c_size_t, c_uint64

import pytest
import ranks
import shardvan as sv
import torch

BUFFER_ID = 7  # CU_POINTER_ATTRIBUTE_BUFFER_ID
DMA_BUF_SUPPORTED = 124  # CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED
DMA_BUF_FD = 1  # CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
BYTES = 50 << 20  # a mapping of an expandable segment has 20 MiB

pytestmark = [ranks.needs_gpu, pytest.mark.gpu]


def allocation_at(driver, address):
    """Its start, end and id, or None."""
    base, size, buffer_id = c_uint64(), c_size_t(), c_uint64()
    if driver.cuMemGetAddressRange_v2(byref(base), byref(size), c_uint64(address)) != 0:
        return None
    assert driver.cuPointerGetAttribute(byref(buffer_id), BUFFER_ID, c_uint64(address)) == 0
    return base.value, base.value + size.value, buffer_id.value


def allocations_of(driver, tensor):
    found = [allocation_at(driver, tensor.data_ptr())]
    while found[-1][1] < tensor.data_ptr() + tensor.nbytes:
        found.append(allocation_at(driver, found[-1][1]))
    return found


def run_with(expandable, work):
    def main():
        torch._C._accelerator_setAllocatorSettings(setting)  # it was imported before the fork
        return work(ctypes.CDLL("libcuda.so.1"))

    setting = f"expandable_segments:{expandable}"
    return ranks.run_processes([(main, {"PYTORCH_CUDA_ALLOC_CONF": setting})])[0]


def new_tensor():
    return torch.ones(BYTES, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize("expandable", [False, True])
def test_ids_last_until_pytorch_gives_the_memory_back(expandable):
    def work(driver):
        first = allocations_of(driver, new_tensor())
        assert (len(first) > 1) == expandable
        assert allocations_of(driver, new_tensor()) == first
        torch.cuda.empty_cache()
        assert [allocation_at(driver, start) for start, _, _ in first] == [None] * len(first)
        second = allocations_of(driver, new_tensor())
        assert len({buffer_id for _, _, buffer_id in first + second}) == 2 * len(first)

    run_with(expandable, work)


@pytest.mark.parametrize("expandable", [False, True])
def test_one_dmabuf_covers_all_of_a_tensors_allocations(expandable):
    def work(driver):
        tensor = new_tensor()
        found = allocations_of(driver, tensor)
        supported, fd = c_int(), c_int()
        assert driver.cuDeviceGetAttribute(byref(supported), DMA_BUF_SUPPORTED, 0) == 0
        if not supported.value:
            return False
        start, size = found[0][0], found[-1][1] - found[0][0]
        export = driver.cuMemGetHandleForAddressRange
        assert export(byref(fd), c_uint64(start), c_size_t(size), DMA_BUF_FD, c_uint64(0)) == 0
        assert os.lseek(fd.value, 0, os.SEEK_END) == size
        return True

    if not run_with(expandable, work):
        pytest.skip("the driver has no dma-buf")


def test_a_peer_maps_an_expandable_segment():
    def work():
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        with sv.init(gpu=0, local_reduce="off") as node:
            x = torch.ones(BYTES, device="cuda")
            tensor = node.tensor("x", (BYTES // 4,))
            tensor.push_pull(x[1000 : 1000 + BYTES // 4]).wait()
            assert x.sum(dtype=torch.float64).item() == x.numel() + BYTES // 4
            assert node.stats().staged_bytes == 0

    ranks.run_ranks(work, 2)
