"""Checkpoints of a model and its torch.optim optimizer, which load onto any sharding.

They pass through stored tensors under a prefix that is a digest of their names, shapes and dtypes.
So the prefix chooses just those tensors, and calls for the same ones share the servers' copy.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from .. import _arguments, _checkpoint
from .._checkpoint import Folder, describe_checkpoint
from .._errors import Invalid, Mismatch
from .._items import Assign
from .._node import Node
from . import layouts
from ._agreement import broadcast, chosen, digest, distinct, group_of, together
from ._state import Contents, ModelState, OptimizerState
from ._transfer import Stored, check_targets, finish, read_sources, refuse
from ._values import to_json

__all__ = ["load", "save"]

_OURS = "shardvan.torch"  # the key in the metadata, and the start of the stored tensors' names


def _open(node: Node, tensors: Mapping[str, tuple[list[int], str]]) -> tuple[str, Stored]:
    prefix, stored = f"{_OURS}/{digest(sorted(tensors.items())).hex()}/", {}
    for name, (shape, dtype) in tensors.items():
        try:
            stored[name] = node.tensor(prefix + name, shape, dtype, keep=1), getattr(torch, dtype)
        except Invalid as error:
            raise Invalid(f"{name}: {error}") from None
    return prefix, stored


def _unite(parts: Mapping[int, Mapping[str, Any]]) -> tuple[Contents, dict[str, int]]:
    """All that the workers have, and the first worker that has each tensor."""
    whole, firsts, grouped = Contents(), dict[str, int](), set[str]()
    for rank, fields in parts.items():
        part = Contents(**fields)
        for name, form in part.tensors.items():
            first, known = firsts.setdefault(name, rank), whole.tensors.setdefault(name, form)
            if form != known:
                raise Mismatch(
                    f"cannot save {name}: worker {first} has {known[1]} {tuple(known[0])}, but "
                    f"worker {rank} has {form[1]} {tuple(form[0])}"
                )
        if len({whole.optimizer, part.optimizer} - {None}) > 1:
            raise Mismatch(f"cannot save both {whole.optimizer} and {part.optimizer} optimizers")
        whole.optimizer = whole.optimizer or part.optimizer
        whole.values = part.values | whole.values
        for each in part.param_groups:
            if names := [name for name in each["params"] if name not in grouped]:
                whole.param_groups.append(each | {"params": names})
                grouped.update(names)
    return whole, firsts


def save(
    folder: Folder,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
    node: Node | None = None,
) -> None:
    """Save a model, its optimizer and worker 0's JSON `metadata`, in place of the folder's last.

    Every worker of `node`, which by default is the backend's, calls this. Each gives its part of a
    DTensor, and the state that its optimizer has. It returns when the checkpoint is on disk.
    """
    node, doing = chosen(node), "save"
    group = group_of(node, None)
    with torch.no_grad(), together(group, doing):
        path = os.fsdecode(_arguments.path(folder, "the folder"))
        _checkpoint.metadata_text(metadata)
        if _OURS in (metadata := dict(metadata or {})):
            raise Invalid(f"the metadata's key {_OURS!r} is reserved")
        weights, mine = ModelState(model), Contents()
        entries = dict(weights.entries)
        if optimizer is not None:
            state = OptimizerState(optimizer, weights)
            entries |= state.entries()
            mine.optimizer, mine.param_groups = state.kind, state.param_groups()
        tensors = {k: v for k, v in entries.items() if isinstance(v, torch.Tensor)}
        mine.values = {k: to_json(v, k) for k, v in entries.items() if k not in tensors}
        for name, tensor in tensors.items():
            mine.tensors[name] = list(tensor.shape), str(tensor.dtype).removeprefix("torch.")
    # With the same arguments everywhere, no worker's save is refused while the others wait for it.
    path, metadata = broadcast(group, [path, metadata])
    whole, firsts = _unite(distinct(group, vars(mine)))
    with torch.no_grad(), together(group, doing):
        # Replicas share the sending, but those of a buffer, such as a running mean, may differ.
        for name in weights.entries.keys() & tensors.keys():
            if firsts[name] != node.rank and not isinstance(tensors[name], nn.Parameter | DTensor):
                del tensors[name]
        parts = {k: (v.array, v.layout) for k, v in read_sources(tensors, None, doing).items()}
        prefix, stored = _open(node, whole.tensors)
        assigns = [
            Assign(tensor, *(parts.get(name) or layouts.no_part(len(tensor.shape), dtype)))
            for name, (tensor, dtype) in stored.items()
        ]
    with together(group, doing):
        finish(node.post(assigns))
    ours = {key: value for key, value in vars(whole).items() if key != "tensors"}
    finish(node.save(path, {**metadata, _OURS: ours}, prefix=prefix))


def load(
    folder: Folder,
    model: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    node: Node | None = None,
) -> dict[str, Any]:
    """Fill a model and its optimizer, which may be new, from a checkpoint. Returns the metadata.

    Every worker of `node`, which by default is the backend's, calls this. The checkpoint may have
    more than they need. If it is at fault, all raise, and no model or optimizer has changed.
    """
    node, doing = chosen(node), "load"
    group = group_of(node, None)
    with together(group, doing):
        path = os.fsdecode(_arguments.path(folder, "the folder"))
        weights = ModelState(model)
        states: list[ModelState | OptimizerState] = [weights]
        if optimizer is not None:
            states.append(OptimizerState(optimizer, weights))
        found = describe_checkpoint(path) if node.rank == 0 else None
    path, found = broadcast(group, [path, found])
    metadata, doing = dict(found["metadata"]), f"load {path}"
    with torch.no_grad():
        with together(group, doing):
            tensors = {t["name"]: (t["shape"], t["dtype"]) for t in found["tensors"] if t["parts"]}
            saved, problems = Contents(tensors, **metadata.pop(_OURS, {})), list[str]()
            targets = {k: v for state in states for k, v in state.prepare(saved, problems).items()}
            refuse(problems, doing)
        wanted = {name for names in distinct(group, list(targets)).values() for name in names}
        with together(group, doing):
            prefix, stored = _open(node, {k: v for k, v in tensors.items() if k in wanted})
            filling = check_targets(targets, stored, None, "saved", doing)
        finish(loading := node.load(path, prefix=prefix))
        if loading.metadata != found["metadata"]:
            raise Mismatch(f"cannot {doing}: another job has just saved there; load it again")
        with together(group, doing):
            filling.fill(node)
            for state in states:
                state.commit()
    return metadata
