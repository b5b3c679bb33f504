"""Whole models in memory that needs no copy: the memory pool, and moving a module."""

import copy
import ctypes
import gc

import pytest
import shardvan as sv
import shardvan.torch
import torch.distributed as dist
from ranks import needs_gpu, run_ranks, torch
from torch import nn

MIB = 1 << 20


class Model(nn.Module):
    """Its weights are tied, and two of its parameters are views of one tensor."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(300, 300), nn.BatchNorm1d(300)
        self.last = nn.Linear(300, 300)
        self.last.weight = self.first.weight
        self.whole = nn.Parameter(torch.randn(4, 300))
        self.part = nn.Parameter(self.whole.detach().t()[:, 2])
        self.register_buffer("nothing", torch.empty(0))
        self.register_buffer("sparse", torch.eye(3).to_sparse())

    def forward(self, x):
        return self.last(self.norm(self.first(x * self.part))) * self.whole.sum(0)


def step(model):
    torch.manual_seed(1)
    model.zero_grad(set_to_none=False)
    model(torch.randn(8, 300)).square().mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()


def is_known(tensor):
    """Whether it lies in a buffer that the node has allocated or registered."""
    try:
        shardvan.torch.node().register(tensor.detach()).release()
    except sv.Invalid as error:
        return "overlaps the buffer" in str(error)
    return False


def test_a_moved_module_trains_as_before_and_outlives_the_node():
    def work():
        dist.init_process_group("shardvan")
        torch.manual_seed(0)
        model = Model()
        torch.manual_seed(0)
        twin = Model()
        step(model), step(twin)
        parameters = list(model.parameters())
        tensors = [model.first.weight, model.whole, model.norm.running_var, model.last.bias.grad]
        assert not any(map(is_known, tensors))
        shardvan.torch.move_module(model)
        assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
        assert model.part.data_ptr() == model.whole[2].data_ptr()
        step(model), step(twin)
        assert all(map(is_known, tensors)) and tensors[-1] is model.last.bias.grad
        dist.destroy_process_group()
        gc.collect()
        step(model), step(twin)
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
        assert torch.equal(copy.deepcopy(model).whole, twin.whole)

    run_ranks(work, 1)


def test_a_pool_needs_a_gpu():
    def work():
        dist.init_process_group("shardvan")
        with pytest.raises(sv.Invalid, match="move_module"):
            shardvan.torch.memory_pool()

    run_ranks(work, 1, CUDA_VISIBLE_DEVICES="")


def allocation_at(address):
    """Where it starts, or None."""
    base, size, at = ctypes.c_uint64(), ctypes.c_size_t(), ctypes.c_uint64(address)
    find = ctypes.CDLL("libcuda.so.1").cuMemGetAddressRange_v2
    return base.value if find(ctypes.byref(base), ctypes.byref(size), at) == 0 else None


@needs_gpu
@pytest.mark.gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_a_pools_tensors_are_registered_with_each_node_and_outlive_it(expandable):
    def work():
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{expandable}")
        dist.init_process_group("shardvan")
        pool = shardvan.torch.memory_pool()
        with torch.cuda.use_mem_pool(pool):
            x, small = torch.ones(16 * MIB, device="cuda"), torch.ones(3, device="cuda")
        assert is_known(x) and is_known(small) and not is_known(torch.ones(3, device="cuda"))
        address = x.data_ptr()
        assert allocation_at(address) == address  # as PyTorch's sharing between processes assumes
        shardvan.torch.node().tensor("x", x.shape).push_pull(x).wait()
        dist.all_reduce(x)
        dist.destroy_process_group()
        gc.collect()
        with torch.cuda.use_mem_pool(pool):
            later = x + 1
        assert later.unique().tolist() == [2]

        dist.init_process_group("shardvan", store=dist.HashStore(), rank=0, world_size=1)
        assert not is_known(x)
        second = shardvan.torch.memory_pool()
        assert is_known(x) and is_known(later)
        del x, small, later, pool, second
        gc.collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_snapshot() == []
        assert allocation_at(address) is None
        assert not any(is_known(torch.ones(16 * MIB, device="cuda")) for _ in range(2))

    run_ranks(work, 1)
