"""Putting whole models where every van reaches them without a copy."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from .. import _native
from .._errors import Invalid
from ._world import empty, node


def _cuda_call(name: str) -> int:
    """The address of a function of the CUDA runtime that PyTorch has loaded."""
    function = getattr(ctypes.CDLL(torch._C.__file__), name)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@functools.cache  # PyTorch goes on using it after its pools are gone, and keeps no reference
def _allocator() -> Any:
    return torch._C._cuda_customAllocator(_native.allocate_segment, _native.free_segment)


def memory_pool() -> "torch.cuda.MemPool":
    """A new pool for `torch.cuda.use_mem_pool`, whose memory is registered with the node.

    Its tensors stay valid after the node has closed.
    """
    if node().gpu is None:
        raise Invalid("a memory pool needs a node with a GPU; for CPU tensors use move_module")
    _native.serve_pools(node()._native, _cuda_call("cudaMalloc"), _cuda_call("cudaFree"))
    with torch.cuda.device(node().gpu):
        return torch.cuda.MemPool(_allocator())


def _plain_cpu_tensors(module: nn.Module) -> Iterator[torch.Tensor]:
    parameters = list(module.parameters())
    gradients = [each.grad for each in parameters if each.grad is not None]
    for tensor in (*parameters, *module.buffers(), *gradients):
        is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and tensor.is_cpu and not tensor.is_quantized:
            yield tensor


def move_module(module: nn.Module) -> None:
    """Move a module's CPU parameters, buffers and gradients into shardvan's buffers, in place.

    Those that share memory still do afterwards; other views keep the old memory. Sparse tensors and
    subclasses, such as DTensors, stay where they are.
    """
    by_storage: dict[int, list[torch.Tensor]] = {}
    for tensor in _plain_cpu_tensors(module):
        by_storage.setdefault(tensor.untyped_storage()._cdata, []).append(tensor)
    for tensors in by_storage.values():
        moved = empty(tensors[0].untyped_storage().nbytes(), torch.uint8).untyped_storage()
        moved.copy_(tensors[0].untyped_storage())
        for tensor in tensors:
            view = tensor.new_empty(0)
            tensor.data = view.set_(moved, tensor.storage_offset(), tensor.shape, tensor.stride())
