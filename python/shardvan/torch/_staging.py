"""Turning a call's tensors into arrays that the library takes, with a copy only where needed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from .._arrays import DTYPE_NAMES
from .._errors import Invalid
from ._overlap import Footprint, holders

_InferenceMode: Any = torch._C._InferenceMode  # without the wrapper, which takes longer
PLAIN = {Tensor, torch.nn.Parameter}
_MOVED = {getattr(torch, name) for name in DTYPE_NAMES if hasattr(torch, name)}
REDUCED = {torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32, torch.int64}
_REDUCED_AS = {
    **{dtype: dtype for dtype in (*REDUCED, torch.complex64, torch.complex128)},
    **dict.fromkeys((torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16), torch.int32),
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), torch.float32),
    **dict.fromkeys((torch.float8_e4m3fnuz, torch.float8_e5m2fnuz), torch.float32),
    torch.uint32: torch.int64,
}


def reduced_as(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which the servers reduce this one. The copy back narrows the result."""
    if dtype not in _REDUCED_AS:
        raise Invalid(f"shardvan cannot reduce {dtype}; convert the tensor first")
    return _REDUCED_AS[dtype]


def _movable(array: Tensor) -> Tensor:
    """A contiguous tensor, as bytes if the library lacks its dtype."""
    return array if array.dtype in _MOVED else array.detach().view(-1).view(torch.uint8)


def _is_direct(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether the tensor's memory holds its values, in row-major order and in that dtype."""
    return (
        tensor.dtype is dtype
        and type(tensor) in PLAIN
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_conj()
        and not tensor.is_neg()
    )


def _allocate(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, Sequence[Tensor]]:
    """Memory for the tensors end to end, and each one's place in it."""
    first = tensors[0]
    shape, device = first.shape, first.device
    for tensor in tensors:
        if tensor.layout is not torch.strided:
            raise Invalid(f"a tensor has the layout {tensor.layout}; pass its to_dense()")
        if tensor.dtype is not first.dtype or tensor.device != device:
            raise Invalid("the tensors of a list must have one dtype and one device")
        if type(tensor) not in PLAIN and tensor.is_cuda and hasattr(tensor, "trigger_wait"):
            tensor.trigger_wait()  # a lazy result makes only one stream wait: the caller's must
    if len(tensors) == 1:
        return (flat := torch.empty(shape, dtype=dtype, device=device)), [flat]
    if all(tensor.shape == shape for tensor in tensors):
        flat = torch.empty((len(tensors), *shape), dtype=dtype, device=device)
        return flat, flat.unbind()
    counts = [tensor.numel() for tensor in tensors]
    flat = torch.empty(sum(counts), dtype=dtype, device=device)
    parts = flat.split_with_sizes(counts)
    return flat, [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copy the second of each pair to the first. On a GPU, a whole list can take one kernel."""
    dtype = pairs[0][0].dtype
    if (
        len(pairs) > 1
        and pairs[0][0].is_cuda
        and dtype in REDUCED
        and all(_is_direct(tensor, dtype) for pair in pairs for tensor in pair)
    ):
        torch._foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])
    else:
        for to, source in pairs:
            to.copy_(source)


class Staging:
    """The tensors of one call. `source` and `target` allocate; the copies come later, in turn."""

    posts_in_turn = False
    """Whether each of the call's posts needs the result of the one before."""

    def __init__(self, *in_place: Tensor) -> None:
        self._reads: list[Tensor] = []
        self._writes = list(in_place)
        self.fills: list[tuple[Tensor, Tensor]] = []
        """What `fill` will copy, to and from."""
        self._scales: list[tuple[Tensor, Tensor | float]] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        """What `copy_back` will copy, to and from."""

    def source(
        self, tensors: Sequence[Tensor], dtype: torch.dtype, factor: Tensor | float | None = None
    ) -> Tensor:
        """An array that after `fill` has these inputs times the factor, end to end."""
        self._reads += tensors
        if factor is None and len(tensors) == 1 and _is_direct(tensors[0], dtype):
            return tensors[0]
        flat, places = _allocate(tensors, dtype)
        self.fills += zip(places, tensors, strict=True)
        if factor is not None:
            self._scales.append((flat, factor))
            self._reads += [factor] if isinstance(factor, Tensor) else []
        return flat

    def target(self, tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """An array to receive these outputs in, end to end."""
        self._writes += tensors
        if len(tensors) == 1 and _is_direct(tensors[0], dtype):
            return tensors[0]
        flat, places = _allocate(tensors, dtype)
        self.copies += zip(tensors, places, strict=True)
        return flat

    def given(self, tensors: Sequence[Tensor]) -> Tensor:
        """As `source`, for a call that only moves them."""
        return _movable(self.source(tensors, tensors[0].dtype))

    def taken(self, tensors: Sequence[Tensor]) -> Tensor:
        """As `target`, for a call that only moves them."""
        return _movable(self.target(tensors, tensors[0].dtype))

    @property
    def is_direct(self) -> bool:
        """Whether the library gets the caller's own tensors, and so can order the call itself."""
        return not self.fills and not self.copies

    @property
    def is_meta(self) -> bool:
        """Whether the tensors have shapes but no values, so that there is nothing to do."""
        tensors = self._reads or self._writes
        return bool(tensors) and (tensors[0].is_meta or type(tensors[0]) is FakeTensor)

    @property
    def is_cuda(self) -> bool:
        tensors = self._writes or self._reads
        return bool(tensors) and tensors[0].is_cuda

    @cached_property
    def footprint(self) -> Footprint:
        """The caller's memory that the call has yet to read or write."""
        return Footprint(self._reads, self._writes)

    def memory(self) -> Iterator[Tensor]:
        """The tensors that hold all the CUDA memory that the call uses."""
        staged = [place for place, _ in self.fills] + [place for _, place in self.copies]
        return (each for each in holders(self._reads + self._writes + staged) if each.is_cuda)

    def fill(self) -> None:
        """Copy the staged inputs. The call then no longer reads them."""
        if not self.fills:
            return
        with _InferenceMode(True):
            copy_all(self.fills)
            for flat, factor in self._scales:
                flat.mul_(factor)
        if self.is_cuda:  # where the copies are only enqueued
            return
        copied = {id(tensor) for _, tensor in self.fills}
        self._reads = [tensor for tensor in self._reads if id(tensor) not in copied]
        vars(self).pop("footprint", None)

    def copy_back(self) -> None:
        """Copy the staged outputs to their place."""
        if self.copies:
            with _InferenceMode(True):
                copy_all(self.copies)
