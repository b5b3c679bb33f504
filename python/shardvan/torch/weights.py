"""Weight sync: a state_dict as one version of a set.

Between calls this keeps handles and layouts, but no tensor of the caller's, who may free them.
"""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Literal, overload

import numpy as np
import torch

from .. import _arguments, _clock
from .._errors import Invalid, Mismatch, Timeout
from .._group import Group
from .._items import Pull, Push
from .._node import Node
from .._store import TensorSet
from .._task import Task
from . import _pending, _replicas
from ._agreement import chosen, distinct, group_of, together
from ._buffers import buffers_among
from ._parts import Form, no_part
from ._transfer import (
    FLOATS,
    Source,
    Stored,
    Target,
    check_kept,
    check_sources,
    check_targets,
    finish,
    read_sources,
    refuse,
)
from ._values import dtype_name, dtype_named

__all__ = ["fetch", "publish"]

_POLL_SECONDS = 0.1


@dataclass
class _Known:
    """What a node has opened of one set. It goes when the set is deleted."""

    published: tuple[Stored, list[Push]] | None = None  # own keys; empty pushes for the rest
    options: dict[str, object] = field(default_factory=dict)  # of its first publish
    found: TensorSet | None = None
    stored: Stored = field(default_factory=dict)
    forms: dict[str, Form] = field(default_factory=dict)


def _known(node: Node, name: str) -> _Known:
    notes = node._set_notes[name]
    if notes.weight_sync is None:
        notes.weight_sync = _Known()
    known: _Known = notes.weight_sync
    return known


def _listed(weights: TensorSet) -> Stored:
    prefix = f"{weights.name}/"
    return {t.name.removeprefix(prefix): (t, getattr(torch, t.dtype)) for t in weights.tensors()}


def _compare_replicas(
    state_dict: Mapping[str, torch.Tensor], sources: Mapping[str, Source], group: Group, doing: str
) -> None:
    mine = {key: [list(each.shape), dtype_name(each.stored_as)] for key, each in sources.items()}
    forms, unequal = dict[str, Form](), set[str]()
    for theirs in distinct(group, mine).values():
        for key, (shape, dtype) in theirs.items():
            form = Form(tuple(shape), dtype_named(dtype))
            if forms.setdefault(key, form) != form:
                unequal.add(key)  # opening the tensor refuses it
    forms = {key: form for key, form in forms.items() if key not in unequal}
    parts = {key: source.part for key, source in sources.items()}
    if differing := _replicas.compare(group, forms, parts, doing).differing:
        buffers = buffers_among({key: state_dict[key] for key in differing if key in sources})
        for keys in distinct(group, buffers).values():
            for key in keys:
                differing.pop(key, None)
        refuse(_replicas.describe(differing), doing, Mismatch)


def _define(
    weights: TensorSet, sources: Mapping[str, Source], group: Group, doing: str
) -> tuple[Stored, list[Push]]:
    """Open this writer's tensors, and learn of those that only others have."""
    with together(group, doing):
        for key, source in sources.items():
            weights.tensor(f"{weights.name}/{key}", source.shape, source.stored_as)
    stored = _listed(weights)
    if not stored:
        raise Invalid(f"cannot {doing}: the state_dict is empty")
    absent = []
    for key, (tensor, dtype) in stored.items():
        if key not in sources:
            part = no_part(len(tensor.shape), dtype)
            absent.append(Push(tensor, part.array, part.layout))
    return {key: stored[key] for key in sources}, absent


def _pushes(sources: Mapping[str, Source], stored: Stored, doing: str) -> list[Push]:
    pushes, problems = [], []
    fixed = "the first publish fixes names, shapes and dtypes, so publish under another name"
    if sources.keys() != stored.keys():
        problems += [f"{key}: it is missing; {fixed}" for key in stored if key not in sources]
        problems += [f"{key}: it is new; {fixed}" for key in sources if key not in stored]
        refuse(problems, doing)
    for key, source in sources.items():
        tensor, dtype = stored[key]
        if source.shape != tensor.shape or source.stored_as != dtype:
            now = f"{source.stored_as} {tuple(source.shape)}"
            problems.append(f"{key}: it was {dtype} {tensor.shape}, and is now {now}; {fixed}")
            continue
        array, _, layout = source.part
        wire = dtype if array.itemsize > dtype.itemsize else None
        pushes.append(Push(tensor, array, layout, convert=True, wire_dtype=wire))
    refuse(problems, doing)
    return pushes


@overload
def publish(
    state_dict: Mapping[str, torch.Tensor],
    name: str = ...,
    *,
    node: Node | None = ...,
    dtype: torch.dtype | None = ...,
    writers: Iterable[int] | None = ...,
    keep: int | None = ...,
    lease: float | None = ...,
    async_op: Literal[False] = ...,
) -> int: ...


@overload
def publish(
    state_dict: Mapping[str, torch.Tensor],
    name: str = ...,
    *,
    node: Node | None = ...,
    dtype: torch.dtype | None = ...,
    writers: Iterable[int] | None = ...,
    keep: int | None = ...,
    lease: float | None = ...,
    async_op: Literal[True],
) -> Task: ...


def publish(
    state_dict: Mapping[str, torch.Tensor],
    name: str = "model",
    *,
    node: Node | None = None,
    dtype: torch.dtype | None = None,
    writers: Iterable[int] | None = None,
    keep: int | None = None,
    lease: float | None = None,
    async_op: bool = False,
) -> int | Task:
    """Store a state_dict as the next version of `name`, and return that version's number.

    All `writers` call this; by default, every worker of `node`, which by default is the backend's.
    Each gives its part of a DTensor. Where several have the same elements, they are the first
    one's, and the first call refuses those that differ, unless they are a module's buffers. It also
    fixes the keys, shapes and dtypes, the `writers`, and `keep` and `lease` as for
    `Node.tensor_set`. Later calls leave those three out, or give the same.

    `dtype` is what float32, float16 and bfloat16 tensors are stored as. With `async_op` the result
    is a `Task`, which has the `version` once it has ended. Until then it borrows the tensors, and
    the step of an optimizer that has any of them waits for it.
    """
    node, doing = chosen(node), f"publish {name!r}"
    if dtype is not None and dtype not in FLOATS:
        raise Invalid(f"dtype is {dtype!r}; use one of {', '.join(map(str, FLOATS))}")
    known, ranks = _known(node, name), _arguments.ranks(writers)
    given = {"writers": ranks and sorted(ranks), "keep": keep, "lease": lease}
    with torch.no_grad():
        if known.published is not None:
            for option, value in given.items():
                if value not in (None, first := known.options[option]):
                    raise Invalid(
                        f"cannot {doing}: {option} is {value}, but the first publish has fixed it "
                        f"as {first}; publish under another name"
                    )
            sources = read_sources(state_dict, dtype, doing)
        else:
            keep = 2 if keep is None else keep
            if ranks is not None and node.rank not in ranks:
                raise Invalid(f"cannot {doing}: worker {node.rank} is not among writers {ranks}")
            group = group_of(node, ranks)
            with together(group, doing):
                sources = read_sources(state_dict, dtype, doing)
                check_sources(sources, node, doing)
            _compare_replicas(state_dict, sources, group, doing)
            with together(group, doing):
                weights = node.tensor_set(name, keep=keep, writers=ranks, lease=lease)
            known.published = _define(weights, sources, group, doing)
            known.options = {"writers": list(group.ranks), "keep": keep, "lease": lease}
    stored, absent = known.published
    task = node.post(_pushes(sources, stored, doing) + absent)
    if async_op:
        _pending.guard(node, task, (source.part.array for source in sources.values()))
        return task
    finish(task)
    return task.version


def _find(node: Node, name: str, timeout: float | None) -> TensorSet:
    known = _known(node, name)
    if known.found is None:
        if timeout is not None:  # find_set would wait for the node's timeout instead
            deadline = _clock.now() + timeout
            while not any(tensor.name.startswith(f"{name}/") for tensor in node.tensors()):
                if (left := deadline - _clock.now()) <= 0:
                    raise Timeout(f"nothing has been published as {name!r} after {timeout:g} s")
                time.sleep(min(left, _POLL_SECONDS))
        known.found = node.find_set(name)
    return known.found


def _held(group: Group, name: str, newer_than: int, doing: str) -> int:
    """The version that all of the group hold already, or 0."""
    held = group.node._set_notes[name].held
    bounds = np.array([held, -held], np.int64)
    finish(group.all_reduce(bounds, "max"))
    if bounds[0] != -bounds[1]:
        raise Mismatch(
            f"cannot {doing}: one worker holds version {bounds[0]}, and another "
            f"{-bounds[1] or 'none'}; hold it with the group that fetches"
        )
    if 0 < held <= newer_than:
        raise Invalid(
            f"cannot {doing}: version {held} is held, which is not newer than {newer_than}; "
            "release it first"
        )
    return held


@contextmanager
def _forgetting_if_invalid(known: _Known) -> Iterator[None]:
    """Another job may have deleted the set, so the next fetch looks for it again."""
    try:
        yield
    except Invalid:
        known.found, known.stored = None, {}
        raise


def fetch(
    targets: Mapping[str, Target | Sequence[Target]],
    name: str = "model",
    *,
    node: Node | None = None,
    newer_than: int = 0,
    timeout: float | None = None,
    group: Group | None = None,
) -> int:
    """Fill tensors in place from the newest version of `name`, and return that version's number.

    `targets` has any of the published keys, each with a tensor, a DTensor, a `Slice` or a list of
    them. float32, float16 and bfloat16 convert to each other. It waits `timeout` seconds, or the
    node's, for a version above `newer_than`. Inside `TensorSet.holding` it reads the held version.

    All of `group` call this; by default, every worker of `node`, which by default is the backend's.
    They get the same version or all raise. After `Invalid`, no target has changed on any of them.
    """
    if group is None:
        group = group_of(chosen(node), None)
    elif node is not None and group.node is not node:
        raise Invalid("the group belongs to another node")
    _arguments.milliseconds(timeout)
    node, doing, began = group.node, f"fetch {name!r}", _clock.now()
    with together(group, doing):
        weights = _find(node, name, timeout)
        newer_than = _arguments.size(newer_than, "newer_than")
    known, held = _known(node, name), _held(group, name, newer_than, doing)
    left = None if timeout is None else max(0, timeout - (_clock.now() - began))
    hold: AbstractContextManager[int] = (
        nullcontext(held) if held else weights.holding(newer_than, group=group, timeout=left)
    )
    with _forgetting_if_invalid(known), hold as version, torch.no_grad():
        stored = known.stored
        with together(group, doing):
            if not stored:
                stored.update(_listed(weights))
                known.forms = {key: Form(t.shape, dtype) for key, (t, dtype) in stored.items()}
            filling = check_targets(targets, known.forms, node, "published", doing)
            problems = [
                tie.problem("published")
                for tie in filling.ties
                if not tie.holds(stored[tie.first][0], stored[tie.second][0], version)
            ]
            refuse(problems, doing)
        with together(group, doing):
            pulls = [
                Pull(stored[key][0], part.array, part.layout, version=version, convert=True)
                for key, parts in filling.parts.items()
                for part in parts
            ]
            filling.begin()
            finish(node.post(pulls))
            shared = sorted(filling.overlapping())
            filled = ((key, stored[key][0], part) for key in shared for part in filling.parts[key])
            check_kept(filled, version, doing)
    return version
