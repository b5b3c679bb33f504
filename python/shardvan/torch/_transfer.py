"""Moving a dict of PyTorch's tensors to and from stored ones, with every problem in one error."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from .._errors import Error, Invalid
from .._items import Pull
from .._layout import Layout
from .._node import Node
from .._store import Tensor
from .._task import Task
from . import layouts

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LISTED_PROBLEMS = 10


@dataclass(frozen=True, eq=False)
class Slice:
    """A target of `fetch` that acts as `out.copy_(published[index])`. `out` may be any view.

    `index` has integers, slices of step 1 and `...`, as `numpy.s_[:, 64:128]` makes them.
    """

    out: torch.Tensor
    index: Any


Target = torch.Tensor | Slice
Stored = dict[str, tuple[Tensor, torch.dtype]]


def finish(task: Task) -> None:
    """Wait. However that ends, the caller may change the tensors afterwards."""
    try:
        task.wait()
    except BaseException:
        with suppress(Error):
            task.cancel()
            task.wait()
        raise


def refuse(problems: Sequence[str], doing: str) -> None:
    if problems:
        lines = list(problems[:_LISTED_PROBLEMS])
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        raise Invalid("\n  ".join([f"cannot {doing}:", *lines]))


def _items(given: Any, doing: str) -> Iterable[tuple[str, Any]]:
    if not hasattr(given, "items"):
        kind = type(given).__name__
        raise Invalid(f"cannot {doing}: it takes a dict, such as model.state_dict(), not a {kind}")
    items: Iterable[tuple[str, Any]] = given.items()
    return items


@dataclass(slots=True)
class Source:
    array: torch.Tensor
    layout: Layout
    shape: tuple[int, ...]
    stored_as: torch.dtype


def read_sources(
    state_dict: Mapping[str, torch.Tensor], dtype: torch.dtype | None, doing: str
) -> dict[str, Source]:
    reader, sources, problems = layouts.Reader(), {}, []
    for key, value in _items(state_dict, doing):
        try:
            array, layout = reader.source(value)
        except Invalid as error:
            problems.append(f"{key}: {error}")
            continue
        stored_as = dtype if dtype is not None and array.dtype in FLOATS else array.dtype
        sources[key] = Source(array, layout, value.shape, stored_as)
    refuse(problems, doing)
    return sources


class Filling:
    """The checked targets of one call. `verb` says how their values came to be stored."""

    def __init__(self, version: int | None, verb: str) -> None:
        self._version, self._verb, self._reader = version, verb, layouts.Reader()
        self._pulls: dict[tuple[object, ...], Pull] = {}  # by place, which tied weights share
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._outs: list[torch.Tensor] = []

    def add(self, tensor: Tensor, dtype: torch.dtype, target: Target) -> None:
        if isinstance(target, Slice):
            out, window = target.out, layouts.window(tensor.shape, target.index)
            shape = tuple(len(part) for part in window if isinstance(part, range))
        else:
            out, window, shape = target, None, tensor.shape
        if not isinstance(out, torch.Tensor):
            raise Invalid(f"the target is a {type(out).__name__}, not a tensor or a Slice of one")
        if out.shape != shape:
            whole = f"it was {self._verb} with"
            what = whole if window is None else f"its slice of {tensor.shape} has"
            raise Invalid(f"{what} shape {shape}, but the target has {tuple(out.shape)}")
        if out.dtype != dtype and not (dtype in FLOATS and out.dtype in FLOATS):
            raise Invalid(f"it was {self._verb} as {dtype}, which does not convert to {out.dtype}")
        array, layout = self._reader.target(out, window)
        self._outs.append(out)
        if isinstance(layout, int):
            self._constants.append((array, layout))
        else:
            pull = Pull(tensor, array, layout, version=self._version, convert=True)
            self._pulls[array.data_ptr(), array.dtype, layout] = pull

    def fill(self, node: Node) -> None:
        torch.autograd.graph.increment_version(self._outs)
        finish(node.post(self._pulls.values()))
        for local, number in self._constants:
            local.fill_(number)


def check_targets(
    targets: Mapping[str, Target | Sequence[Target]],
    stored: Stored,
    version: int | None,
    verb: str,
    doing: str,
) -> Filling:
    filling = Filling(version, verb)
    problems: list[str] = []
    for key, wanted in _items(targets, doing):
        try:
            if key not in stored:
                is_listed = len(problems) < _LISTED_PROBLEMS
                like = difflib.get_close_matches(str(key), stored, 1) if is_listed else []
                raise Invalid(f"it was not {verb}" + "".join(f", but {k} was" for k in like))
            for target in wanted if isinstance(wanted, list | tuple) else (wanted,):
                filling.add(*stored[key], target)
        except Invalid as error:
            problems.append(f"{key}: {error}")
    refuse(problems, doing)
    return filling
