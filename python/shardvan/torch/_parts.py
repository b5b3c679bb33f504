"""A rank's part of a tensor, as boxes that lie in an array, and cutting tensors into pieces."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .._layout import Box, Layout

Sizes = tuple[int, ...]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Form(NamedTuple):
    shape: Sizes
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Part(NamedTuple):
    """The boxes count their offsets from the array's first element. `layout` is made of them."""

    array: torch.Tensor
    boxes: Sequence[Box]
    layout: Layout

    def clip(self, start: Sequence[int], shape: Sequence[int]) -> Iterator[Box]:
        """Its boxes, cut down to that region. Their starts count from the region's start."""
        for box in self.boxes:
            strides = box.strides or ()
            low = [max(pair) for pair in zip(box.start, start, strict=True)]
            ends = zip(box.start, box.shape, start, shape, low, strict=True)
            sizes = [min(a + m, b + n) - first for a, m, b, n, first in ends]
            if all(size > 0 for size in sizes):
                offset = box.offset + _dot(_minus(low, box.start), strides)
                yield Box(_minus(low, start), sizes, offset, strides)

    def within(self, start: Sequence[int], shape: Sequence[int]) -> "Part":
        """Its elements in that region, as a part of a tensor that consists of the region alone."""
        if not (found := list(self.clip(start, shape))):
            return no_part(len(shape), self.array.dtype)
        # A van may register the whole array, so it spans no more than the boxes do.
        first = min(box.offset for box in found)
        last = max(b.offset + _dot([n - 1 for n in b.shape], b.strides or ()) for b in found)
        array = self.array.detach()
        array = array.as_strided((last + 1 - first,), (1,), array.storage_offset() + first)
        boxes = [Box(box.start, box.shape, box.offset - first, box.strides) for box in found]
        return Part(array, boxes, Layout.boxes(boxes))

    def view(self, box: Box) -> torch.Tensor:
        array = self.array.detach()
        return array.as_strided(box.shape, box.strides or (), array.storage_offset() + box.offset)


def _minus(left: Sequence[int], right: Sequence[int]) -> list[int]:
    return [a - b for a, b in zip(left, right, strict=True)]


def _dot(left: Sequence[int], right: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(left, right, strict=True))


@functools.cache
def no_part(axes: int, dtype: torch.dtype) -> Part:
    """The part of a rank that holds nothing of a tensor."""
    return Part(torch.empty(0, dtype=dtype, device="cpu"), (), Layout.boxes([], axes=axes))


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor as integers, which compare bit for bit and have all of PyTorch's kernels."""
    return tensor.view(_INTEGERS[tensor.itemsize])


def cut(shape: Sequence[int], elements: int) -> Iterator[tuple[Sizes, Sizes]]:
    """The starts and shapes of boxes of at most that many elements, in row-major order.

    Each is a run of adjacent elements.
    """
    if math.prod(shape) <= elements:
        yield (0,) * len(shape), tuple(shape)
        return
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) <= elements)
    inner = tuple(shape[axis + 1 :])
    step = elements // math.prod(inner)
    for outer in itertools.product(*map(range, shape[:axis])):
        for first in range(0, shape[axis], step):
            rows = min(step, shape[axis] - first)
            yield (*outer, first, *[0] * len(inner)), (*[1] * axis, rows, *inner)
