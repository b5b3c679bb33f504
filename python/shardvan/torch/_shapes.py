"""Checks of a call's lists, shapes and splits. The library itself knows only counts of elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

from .._errors import Invalid

_Value = TypeVar("_Value")


def only(values: Sequence[_Value]) -> _Value:
    if type(values) is not list and isinstance(values, Tensor):  # the first test is quicker
        raise Invalid("the call has a tensor where PyTorch takes a list of tensors")
    if len(values) != 1:
        raise Invalid(f"the call has {len(values)} tensors for this process; give it one")
    return values[0]


def one_for_each(tensors: Sequence[_Value], size: int) -> Sequence[_Value]:
    if len(tensors) != size:
        raise Invalid(f"the list has {len(tensors)} tensors for {size} ranks")
    return tensors


def pairs(outputs: Sequence[_Value], inputs: Sequence[Tensor]) -> list[tuple[_Value, Tensor]]:
    if len(outputs) != len(inputs):
        raise Invalid(f"the call has {len(outputs)} outputs for {len(inputs)} inputs")
    return list(zip(outputs, inputs, strict=True))


def is_even(tensors: Sequence[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def check_dtype(output: Tensor, given: Tensor) -> None:
    if output.dtype is not given.dtype:
        raise Invalid(f"the output has dtype {output.dtype}, but the input has {given.dtype}")


def check_alike(output: Tensor, given: Tensor) -> None:
    """The output must have the input's dtype and shape. Axes of length 1 move no element."""
    check_dtype(output, given)
    if output.shape == given.shape:
        return
    if [n for n in output.shape if n != 1] != [n for n in given.shape if n != 1]:
        shapes = tuple(output.shape), tuple(given.shape)
        raise Invalid(f"an output has the shape {shapes[0]}, but its input has {shapes[1]}")


def split_bytes(tensor: Tensor, rows: Sequence[int], size: int, name: str) -> list[int]:
    """The bytes of each rank's part: these numbers of rows, or equal numbers if there are none."""
    if tensor.dim() == 0:
        raise Invalid(f"the {name} has no axis to split")
    if not rows and len(tensor) % size != 0:
        raise Invalid(
            f"the {name}'s {len(tensor)} rows make no {size} equal parts; give its splits"
        )
    rows = rows or [len(tensor) // size] * size
    if len(rows) != size or min(rows) < 0 or sum(rows) != len(tensor):
        raise Invalid(
            f"the {name}'s splits are {list(rows)}, which do not cut its {len(tensor)} rows into "
            f"{size} parts"
        )
    return [count * math.prod(tensor.shape[1:]) * tensor.itemsize for count in rows]
