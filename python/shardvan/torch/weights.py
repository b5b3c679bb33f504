"""Weight sync: a state_dict as one version of a set.

Between calls this keeps handles and layouts, but no tensor of the caller's, who may free them.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, overload

import torch

from .. import _arguments, _native
from .._errors import Invalid, Timeout
from .._group import Group
from .._items import Push
from .._node import Node
from .._store import TensorSet
from .._task import Task
from . import layouts
from ._agreement import chosen, group_of, together
from ._transfer import FLOATS, Source, Stored, Target, check_targets, finish, read_sources, refuse

__all__ = ["fetch", "publish"]

_POLL_SECONDS = 0.1


@dataclass
class _Known:
    """What a node has opened for weight sync."""

    published: dict[str, tuple[Stored, list[Push]]] = field(default_factory=dict)
    found: dict[str, tuple[TensorSet, Stored]] = field(default_factory=dict)


def _known(node: Node) -> _Known:
    known: _Known = vars(node).setdefault("_weight_sync", _Known())
    return known


def _listed(weights: TensorSet) -> Stored:
    prefix = f"{weights.name}/"
    return {t.name.removeprefix(prefix): (t, getattr(torch, t.dtype)) for t in weights.tensors()}


def _define(weights: TensorSet, sources: Mapping[str, Source], group: Group, doing: str) -> None:
    """Open this writer's tensors, and learn of those that only others have."""
    node = weights.node
    with together(group, doing):
        for key, source in sources.items():
            weights.tensor(f"{weights.name}/{key}", source.shape, source.stored_as)
    stored = _listed(weights)
    if not stored:
        raise Invalid(f"cannot {doing}: the state_dict is empty")
    absent = [
        Push(tensor, *layouts.no_part(len(tensor.shape), dtype))
        for key, (tensor, dtype) in stored.items()
        if key not in sources
    ]
    _known(node).published[weights.name] = {key: stored[key] for key in sources}, absent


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
        wire = dtype if source.array.itemsize > dtype.itemsize else None
        pushes.append(Push(tensor, source.array, source.layout, convert=True, wire_dtype=wire))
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
    keep: int = ...,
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
    keep: int = ...,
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
    keep: int = 2,
    lease: float | None = None,
    async_op: bool = False,
) -> int | Task:
    """Store a state_dict as the next version of `name`, and return that version's number.

    All `writers` call this; by default, every worker of `node`, which by default is the backend's.
    Each gives its part of a DTensor. A plain tensor is the same on all that have its key. The first
    call fixes the keys, shapes and dtypes, and `keep` and `lease` as for `Node.tensor_set`.

    `dtype` is what float32, float16 and bfloat16 tensors are stored as. With `async_op` the result
    is a `Task`, which has the `version` once it has ended. Until then, change no tensor.
    """
    node, doing = chosen(node), f"publish {name!r}"
    if dtype is not None and dtype not in FLOATS:
        raise Invalid(f"dtype is {dtype!r}; use one of {', '.join(map(str, FLOATS))}")
    published = _known(node).published
    with torch.no_grad():
        if name in published:
            sources = read_sources(state_dict, dtype, doing)
        else:
            ranks = _arguments.ranks(writers)
            if ranks is not None and node.rank not in ranks:
                raise Invalid(f"cannot {doing}: worker {node.rank} is not among writers {ranks}")
            group = group_of(node, ranks)
            with together(group, doing):
                sources = read_sources(state_dict, dtype, doing)
                for key, source in sources.items():
                    _native.borrow(source.array, _arguments.text(key, "a key"), False, node._gpu)
                weights = node.tensor_set(name, keep=keep, writers=ranks, lease=lease)
            _define(weights, sources, group, doing)
    stored, absent = published[name]
    task = node.post(_pushes(sources, stored, doing) + absent)
    if async_op:
        return task
    finish(task)
    return task.version


def _find(node: Node, name: str, timeout: float | None) -> tuple[TensorSet, Stored]:
    found = _known(node).found
    if name not in found:
        if timeout is not None:  # find_set knows only the node's own
            deadline = time.monotonic() + timeout
            while not any(tensor.name.startswith(f"{name}/") for tensor in node.tensors()):
                if (left := deadline - time.monotonic()) <= 0:
                    raise Timeout(f"nothing has been published as {name!r} after {timeout:g} s")
                time.sleep(min(left, _POLL_SECONDS))
        found[name] = node.find_set(name), {}
    return found[name]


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
    node's, for a version above `newer_than`.

    All of `group` call this; by default, every worker of `node`, which by default is the backend's.
    They get the same version or all raise. After `Invalid`, no target has changed on any of them.
    """
    if group is None:
        group = group_of(chosen(node), None)
    elif node is not None and group.node is not node:
        raise Invalid("the group belongs to another node")
    _arguments.milliseconds(timeout)
    doing, began = f"fetch {name!r}", time.monotonic()
    with together(group, doing):
        weights, stored = _find(group.node, name, timeout)
    left = None if timeout is None else max(0, timeout - (time.monotonic() - began))
    with weights.holding(newer_than, group=group, timeout=left) as version, torch.no_grad():
        with together(group, doing):
            if not stored:
                stored.update(_listed(weights))
            filling = check_targets(targets, stored, version, "published", doing)
        with together(group, doing):
            filling.fill(group.node)
    return version
