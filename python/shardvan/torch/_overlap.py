"""Whether the tensors of two calls share memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_WORK: Any = 1 << 20  # for NumPy's exact test, which is exponential in the worst case


class _Extent(NamedTuple):
    """A tensor and the addresses that it spans. CUDA's addresses differ from the host's."""

    start: int
    end: int
    written: bool
    tensor: Tensor


def holders(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """The tensors that hold the memory. A wrapper such as AsyncCollectiveTensor has none itself."""
    for tensor in tensors:
        if hasattr(tensor, "__tensor_flatten__"):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            yield from holders(each for each in inner if isinstance(each, Tensor))
        elif tensor.is_sparse or (tensor.layout is torch.strided and tensor.numel() > 0):
            yield tensor


def _extent(tensor: Tensor, written: bool) -> _Extent:
    if tensor.is_sparse:  # a result replaces its memory, so the object's address stands for that
        return _Extent(tensor._cdata, tensor._cdata + 1, written, tensor)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return _Extent(start, start + (last + 1) * tensor.itemsize, written, tensor)


def _addresses(extent: _Extent) -> np.ndarray:
    """An array at the tensor's addresses, which may be a GPU's: never read its elements."""
    tensor = extent.tensor
    interface = {
        "version": 3,
        "data": (extent.start, True),
        "typestr": f"|V{tensor.itemsize}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share_elements(one: _Extent, other: _Extent) -> bool:
    """Exact, since an exchange of two columns of one matrix would hang if they were ordered."""
    if one.tensor.is_sparse:
        return True
    try:
        return bool(np.shares_memory(_addresses(one), _addresses(other), _MAX_WORK))
    except RuntimeError:  # NumPy's TooHardError
        return True


class Footprint:
    """The memory that a call reads and writes."""

    def __init__(self, reads: Iterable[Tensor], writes: Iterable[Tensor]) -> None:
        self._extents = [_extent(tensor, False) for tensor in holders(reads)]
        self._extents += [_extent(tensor, True) for tensor in holders(writes)]
        self._start = min((extent.start for extent in self._extents), default=0)
        self._end = max((extent.end for extent in self._extents), default=0)

    def conflicts(self, other: Footprint) -> bool:
        """Whether one of the two writes an element that the other reads or writes."""
        if self._end <= other._start or other._end <= self._start:
            return False
        sides = [(extent, 0) for extent in self._extents]
        sides += [(extent, 1) for extent in other._extents]
        begun: list[list[_Extent]] = [[], []]
        for extent, side in sorted(sides, key=lambda pair: pair[0].start):
            rivals = begun[1 - side] = [each for each in begun[1 - side] if each.end > extent.start]
            for rival in rivals:
                if (extent.written or rival.written) and _share_elements(extent, rival):
                    return True
            begun[side].append(extent)
        return False
