"""Moving a dict of PyTorch's tensors to and from stored ones, with every problem in one error."""

import difflib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from .. import _arguments, _native
from .._errors import Error, Invalid, Mismatch, Timeout
from .._layout import Box, Layout
from .._node import Node
from .._store import Tensor
from .._task import Task
from . import layouts
from ._parts import Form, Part, bits, cut

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_LISTED_PROBLEMS = 10
_COMPARED_BYTES = 32 << 20  # of each of two tensors at a time


@dataclass(frozen=True, eq=False)
class Slice:
    """A target of `fetch` that acts as `out.copy_(published[index])`. `out` may be any view.

    `index` has integers, slices of step 1 and `...`, as `numpy.s_[:, 64:128]` makes them.
    """

    out: torch.Tensor
    index: Any


Target = torch.Tensor | Slice
Stored = dict[str, tuple[Tensor, torch.dtype]]


def converts(saved: torch.dtype, wanted: torch.dtype) -> bool:
    return saved == wanted or (saved in FLOATS and wanted in FLOATS)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def memory_of(tensor: torch.Tensor) -> int:
    """A number that is the same for all views of one storage, even an empty one."""
    local = local_of(tensor)
    return int(local.untyped_storage()._cdata) if local.layout is torch.strided else id(local)


def finish(task: Task) -> None:
    """Wait for the task, and cancel it if that fails, so that its tensors are free afterwards."""
    try:
        task.wait()
    except BaseException as error:
        task._stop()
        with suppress(Error):
            if isinstance(error, Timeout) and task.done():
                return  # it has succeeded after all, and so the other workers go on
        raise


def refuse(problems: Sequence[str], doing: str, kind: type[Error] = Invalid) -> None:
    if problems:
        lines = list(problems[:_LISTED_PROBLEMS])
        if len(problems) > len(lines):
            lines.append(f"and {len(problems) - len(lines)} more")
        raise kind("\n  ".join([f"cannot {doing}:", *lines]))


def _items(given: Any, doing: str) -> Iterable[tuple[str, Any]]:
    if not hasattr(given, "items"):
        kind = type(given).__name__
        raise Invalid(f"cannot {doing}: it takes a dict, such as model.state_dict(), not a {kind}")
    items: Iterable[tuple[str, Any]] = given.items()
    return items


@dataclass(slots=True)
class Source:
    part: Part
    shape: tuple[int, ...]
    stored_as: torch.dtype


def read_sources(
    state_dict: Mapping[str, torch.Tensor], dtype: torch.dtype | None, doing: str
) -> dict[str, Source]:
    reader, sources, problems = layouts.Reader(), {}, []
    for key, value in _items(state_dict, doing):
        try:
            part = reader.source(value)
        except Invalid as error:
            problems.append(f"{key}: {error}")
            continue
        stored_as = dtype if dtype is not None and value.dtype in FLOATS else value.dtype
        sources[key] = Source(part, value.shape, stored_as)
    refuse(problems, doing)
    return sources


def check_sources(sources: Mapping[str, Source], node: Node, doing: str) -> None:
    """Refuse those that the node cannot read, before anything is sent."""
    problems = []
    for key, source in sources.items():
        try:
            _native.borrow(source.part.array, _arguments.text(key, "a key"), False, node._gpu)
        except Invalid as error:
            problems.append(str(error))
    refuse(problems, doing)


def _read(
    tensor: Tensor, part: Part, version: int | None
) -> Iterator[tuple[list[int], torch.Tensor]]:
    """The bits that the part would be filled with, in chunks, and where each chunk starts."""
    for box in part.boxes:
        for at, shape in cut(box.shape, _COMPARED_BYTES // part.array.itemsize):
            start = [a + b for a, b in zip(box.start, at, strict=True)]
            out, layout = part.array.new_empty(shape), Layout.boxes([Box(start, shape)])
            finish(tensor.pull(out, layout, version=version, convert=True))
            yield start, bits(out)


def check_kept(filled: Iterable[tuple[str, Tensor, Part]], version: int | None, doing: str) -> None:
    """Refuse if any of these parts has been overwritten with another key's values."""
    problems = []
    for key, tensor, part in filled:
        for start, expected in _read(tensor, part, version):
            chunk = part.within(start, expected.shape)
            if not torch.equal(bits(chunk.view(chunk.boxes[0])), expected):
                problems.append(
                    f"{key}: its target shares memory with another key's, which has other values; "
                    "untie the targets"
                )
                break
    refuse(problems, doing, Mismatch)


class Tie(NamedTuple):
    """Two stored tensors that go to one target, and the parts of them that do."""

    first: str
    second: str
    parts: tuple[Part, Part]

    def within(self, start: Sequence[int], shape: Sequence[int]) -> "Tie":
        one, other = (part.within(start, shape) for part in self.parts)
        return Tie(self.first, self.second, (one, other))

    def holds(self, first: Tensor, second: Tensor, version: int | None = None) -> bool:
        """Whether both would give the target the same bits. The target does not change."""
        one, other = _read(first, self.parts[0], version), _read(second, self.parts[1], version)
        pairs = zip(one, other, strict=True)
        return all(torch.equal(a.view(-1), b.view(-1)) for (_, a), (_, b) in pairs)

    def problem(self, verb: str) -> str:
        return (
            f"{self.second}: its target is tied to that of {self.first}, but they were {verb} with "
            "different values; untie the targets"
        )


class Filling:
    """The checked targets of one call. `verb` says how their values came to be stored."""

    def __init__(self, node: Node, verb: str) -> None:
        self._node, self._verb, self._reader = node, verb, layouts.Reader()
        self.parts: dict[str, list[Part]] = {}  # by key; a shared target is listed only once
        self.ties: list[Tie] = []
        self._places: dict[tuple[object, ...], tuple[str, Part]] = {}
        self._constants: list[tuple[torch.Tensor, int]] = []
        self._outs: list[torch.Tensor] = []

    def add(self, key: str, form: Form, target: Target) -> None:
        if isinstance(target, Slice):
            out, window = target.out, layouts.window(form.shape, target.index)
            shape = tuple(len(part) for part in window if isinstance(part, range))
        else:
            out, window, shape = target, None, form.shape
        if not isinstance(out, torch.Tensor):
            raise Invalid(f"the target is a {type(out).__name__}, not a tensor or a Slice of one")
        if out.shape != shape:
            whole = f"it was {self._verb} with"
            what = whole if window is None else f"its slice of {form.shape} has"
            raise Invalid(f"{what} shape {shape}, but the target has {tuple(out.shape)}")
        if not converts(form.dtype, out.dtype):
            was = f"it was {self._verb} as {form.dtype}"
            raise Invalid(f"{was}, which does not convert to {out.dtype}")
        part = self._reader.target(out, window)
        self._outs.append(out)
        if not isinstance(part, Part):
            self._constants.append(part)
            return
        if not part.boxes:
            return
        _native.borrow(part.array, "the target", True, self._node._gpu)
        place = part.array.data_ptr(), out.dtype, shape, out.stride(), part.array.shape
        first, known = self._places.setdefault(place, (key, part))
        if known is part:
            self.parts.setdefault(key, []).append(part)
        elif (first, known.boxes) != (key, part.boxes):
            self.ties.append(Tie(first, key, (known, part)))

    def overlapping(self) -> set[str]:
        """The keys whose targets share memory in other ways than a `Tie`, as a transpose does.

        They need `check_kept`. Views that only interleave, as in a fused weight, do not count.
        """
        found, last, solid = set[str](), (0, ""), (0, "")  # an address, and its key
        spans = []
        for key, part in self._places.values():
            has_gaps = sum(math.prod(box.shape) for box in part.boxes) < part.array.numel()
            spans.append((part.array.data_ptr(), has_gaps, part.array.nbytes, key))
        for start, has_gaps, size, key in sorted(spans):
            if start < solid[0] or start == last[0]:
                found.update((key, solid[1] if start < solid[0] else last[1]))
            last = start, key
            if not has_gaps:
                solid = max(solid, (start + size, key))
        return found

    def begin(self) -> None:
        """Call this when nothing is left to refuse, and before the parts are filled."""
        torch.autograd.graph.increment_version(self._outs)
        for local, number in self._constants:
            local.fill_(number)
        self._outs, self._constants = [], []


def check_targets(
    targets: Mapping[str, Target | Sequence[Target]],
    forms: Mapping[str, Form],
    node: Node,
    verb: str,
    doing: str,
) -> Filling:
    filling = Filling(node, verb)
    problems: list[str] = []
    for key, wanted in _items(targets, doing):
        try:
            if key not in forms:
                is_listed = len(problems) < _LISTED_PROBLEMS
                like = difflib.get_close_matches(str(key), forms, 1) if is_listed else []
                raise Invalid(f"it was not {verb}" + "".join(f", but {k} was" for k in like))
            for target in wanted if isinstance(wanted, list | tuple) else (wanted,):
                filling.add(key, forms[key], target)
        except Invalid as error:
            problems.append(f"{key}: {error}")
    refuse(problems, doing)
    return filling
