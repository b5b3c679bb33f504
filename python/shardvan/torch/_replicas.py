"""Checking that the workers which hold the same elements of a tensor have the same values."""

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .. import _arrays, _native
from .._group import Group
from ._agreement import distinct, together
from ._parts import Form, Part, bits, cut
from ._transfer import finish

_CHUNK_BYTES = 8 << 20  # that are copied at a time, from a GPU or a strided view


class Replicas(NamedTuple):
    differing: dict[str, tuple[int, int]]
    """For each tensor whose replicas are not the same, two workers that disagree."""
    everywhere: set[str]
    """The tensors that every member has whole."""


def _checksum(part: Part, start: Sequence[int], shape: Sequence[int], form: Form) -> int:
    """The checksum of a region that lies in one of the part's boxes, in the stored dtype."""
    checksum = 0
    for at, sizes in cut(shape, _CHUNK_BYTES // form.dtype.itemsize):
        box = next(part.clip([a + b for a, b in zip(start, at, strict=True)], sizes))
        array = bits(part.view(box).to(form.dtype)).contiguous().cpu()
        checksum = _native.checksum(_native.borrow(array, "a part", False, _arrays.HOST), checksum)
    return checksum


def _cells(part: Part, edges: Sequence[Sequence[int]]) -> Iterator[tuple[list[int], list[int]]]:
    """The starts and shapes that result from cutting the part's boxes at each axis's edges."""
    for box in part.boxes:
        axes = [
            itertools.pairwise(at[bisect.bisect_left(at, first) : bisect.bisect(at, first + size)])
            for at, first, size in zip(edges, box.start, box.shape, strict=True)
        ]
        for cell in itertools.product(*axes):
            yield [low for low, _ in cell], [high - low for low, high in cell]


def _edges(group: Group, parts: Mapping[str, Part]) -> dict[str, list[list[int]]]:
    """For each axis of these tensors, where any member's boxes begin or end."""
    mine = {key: [[box.start, box.shape] for box in part.boxes] for key, part in parts.items()}
    found = {key: [set[int]() for _ in part.boxes[0].shape] for key, part in parts.items()}
    for theirs in distinct(group, mine).values():
        for key in theirs.keys() & found.keys():
            for start, shape in theirs[key]:
                for axis, first, size in zip(found[key], start, shape, strict=True):
                    axis.update((first, first + size))
    return {key: [sorted(axis) for axis in axes] for key, axes in found.items()}


def compare(
    group: Group, forms: Mapping[str, Form], parts: Mapping[str, Part], doing: str
) -> Replicas:
    """All members give the same `forms`, in one order, and the parts that they have of those.

    Members may have cut a tensor differently, so they compare the cells into which all their boxes
    divide it. A tensor whose elements are each held once is not read.
    """
    if group.size == 1 or not forms:
        return Replicas({}, set())
    boxes = (parts[key].boxes if key in parts else () for key in forms)
    held = np.array([sum(math.prod(box.shape) for box in each) for each in boxes], np.int64)
    finish(group.all_reduce(held))
    shared, everywhere = {}, set()
    for (key, form), count in zip(forms.items(), held.tolist(), strict=True):
        if count > math.prod(form.shape) and key in parts and parts[key].boxes:
            shared[key] = parts[key]
        if count == group.size * math.prod(form.shape):
            everywhere.add(key)
    edges = _edges(group, shared)
    with together(group, doing):
        mine = [
            [key, start, _checksum(part, start, shape, forms[key])]
            for key, part in shared.items()
            for start, shape in _cells(part, edges[key])
        ]
    firsts, differing = dict[object, tuple[int, int]](), dict[str, tuple[int, int]]()
    for index, theirs in distinct(group, mine).items():
        for key, start, checksum in theirs:
            first, known = firsts.setdefault((key, *start), (index, checksum))
            if checksum != known:
                differing.setdefault(key, (group.ranks[first], group.ranks[index]))
    return Replicas(differing, everywhere)


def describe(differing: Mapping[str, tuple[int, int]]) -> list[str]:
    return [
        f"{key}: workers {a} and {b} have different values, but count as replicas; make it a "
        "DTensor, or give each its own key"
        for key, (a, b) in differing.items()
    ]
