"""Turning a call's tensors into arrays that the library takes, with a copy only where needed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._arrays import DTYPE_NAMES
from .._errors import Invalid

PLAIN = {Tensor, torch.nn.Parameter}
_MOVED = {getattr(torch, name) for name in DTYPE_NAMES if hasattr(torch, name)}
REDUCED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64}
_REDUCED_AS = {
    **{dtype: dtype for dtype in (*REDUCED, torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    torch.uint32: torch.int64,
}


def reduced_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the servers reduce this one. The copy back narrows the result."""
    if dtype not in _REDUCED_AS:
        raise Invalid(f"shardvan cannot reduce {dtype}; convert the tensor first")
    return _REDUCED_AS[dtype]


def movable(array: Tensor) -> Tensor:
    """A contiguous tensor, as bytes if the library lacks its dtype."""
    return array if array.dtype in _MOVED else array.detach().view(-1).view(torch.uint8)


def is_direct(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory holds its values, in row-major order and in that dtype."""
    return (
        tensor.dtype is dtype
        and type(tensor) in PLAIN
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def room(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, list[Tensor]]:
    """Memory for the tensors end to end, and each one's place in it."""
    first = tensors[0]
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise Invalid(f"a tensor has the layout {tensor.layout}; pass its to_dense()")
        if tensor.dtype is not first.dtype or tensor.device != first.device:
            raise Invalid("the tensors of a list must have one dtype and one device")
    counts = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=dtype, device=first.device)
    parts = flat.split_with_sizes(counts)
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def source(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The tensors' values, end to end, in that dtype."""
    if len(tensors) == 1 and is_direct(tensors[0], dtype):
        return tensors[0]
    with torch.no_grad():
        flat, places = room(tensors, dtype)
        for place, tensor in zip(places, tensors, strict=True):
            place.copy_(tensor)
    return flat
