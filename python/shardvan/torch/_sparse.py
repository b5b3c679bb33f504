"""The all-reduce of a sparse tensor, as three collectives of dense ones.

The members exchange how many entries each has, and then their positions. Each spreads its values
over the union of those, which is reduced as any tensor is. So an entry that many members have
travels once, and every op and dtype gives what it would on dense tensors.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from .._errors import Mismatch, blaming
from .._group import Group
from .._task import Task
from ._order import Post
from ._reduction import Reduction
from ._staging import Staging, copy_all

_Value = TypeVar("_Value")


class SparseReduction(Staging):
    """One call, in place. Each of its `posts` uses what the one before has received."""

    posts_in_turn = True
    is_direct = False

    def __init__(self, group: Group, tensor: Tensor, reduction: Reduction) -> None:
        self._group, self._tensor, self._reduction = group, tensor, reduction
        super().__init__(tensor, *self._in_its_mode(lambda: (tensor._indices(), tensor._values())))
        reduction.dtype_for(tensor.dtype)
        self._sizes = tensor.shape[: tensor.sparse_dim()]
        self._strides = [math.prod(self._sizes[axis + 1 :]) for axis in range(len(self._sizes))]
        self._form = f"{tensor.dtype} {tuple(tensor.shape)} with {len(self._sizes)} sparse axes"

    @property
    def posts(self) -> list[Post]:
        steps = self._share_counts, self._share_positions, self._reduce
        return [partial(self._in_its_mode, step) for step in steps]

    def _in_its_mode(self, step: Callable[[], _Value]) -> _Value:
        """PyTorch fails on a sparse tensor in another mode than the one that it was made in."""
        with torch.inference_mode(self._tensor.is_inference()), torch.no_grad():
            return step()

    def _column(self, numbers: list[int] | torch.Size) -> Tensor:
        return torch.tensor(numbers, dtype=torch.int64, device=self._tensor.device)[:, None]

    def _share_counts(self) -> Task:
        self._mine = self._tensor.detach().coalesce()
        header = self._column([len(self._mine.values()), zlib.crc32(self._form.encode())])[:, 0]
        self._headers = header.new_empty(self._group.size, len(header))
        return self._group.all_gather(header, self._headers)

    def _share_positions(self) -> Task:
        """They count elements in row-major order. -1 pads each member's to the longest."""
        group, (counts, forms) = self._group, self._headers.t().tolist()
        if others := [group.ranks[i] for i, its in enumerate(forms) if its != forms[group.index]]:
            text = f"the sparse tensor is {self._form}, but that of worker {others[0]} is not"
            raise blaming(Mismatch(text), others, ())
        self._positions = (self._mine.indices() * self._column(self._strides)).sum(0)
        padding = 0, max(counts) - counts[group.index]
        padded = torch.nn.functional.pad(self._positions, padding, value=-1)
        self._all_positions = padded.new_empty(group.size * len(padded))
        return group.all_gather(padded, self._all_positions)

    def _reduce(self) -> Task:
        union = torch.unique(self._all_positions[self._all_positions >= 0])
        mine = self._mine.values()
        values = mine.new_zeros(len(union), *mine.shape[1:])
        values[torch.searchsorted(union, self._positions)] = mine
        indices = union // self._column(self._strides) % self._column(self._sizes)
        result = torch.sparse_coo_tensor(
            indices, values, self._tensor.shape, check_invariants=False, is_coalesced=True
        )
        terms, out, op = self._reduction.stage(self, [values], values)
        self.fill()
        self.copies.append((self._tensor, result))
        return self._group.all_reduce(terms, op, out=out)

    def copy_back(self) -> None:
        self._in_its_mode(partial(copy_all, self.copies))
