"""Checkpoints of a model and its torch.optim optimizer, which load onto any sharding."""

import json
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _arguments, _arrays, _checkpoint
from .._checkpoint import Folder, describe_checkpoint
from .._errors import Invalid, Mismatch
from .._group import Group
from .._node import Node
from . import _replicas, _windows
from ._agreement import broadcast, chosen, distinct, group_of, together
from ._model import ModelState
from ._optimizer import OptimizerState
from ._parts import Form
from ._state import FORMAT, Contents, Loading, Saving
from ._transfer import check_sources, check_targets, read_sources, refuse
from ._values import byte_tensor, dtype_name, dtype_named

__all__ = ["load", "save"]

_OURS = "shardvan.torch"  # the key in the metadata
_SPILLED = "shardvan.torch/contents"  # the tensor that has its JSON, if that is large
_METADATA_BYTES = 4 << 20


def _differing(what: str, first: int, second: int) -> Mismatch:
    return Mismatch(
        f"cannot save {what}: workers {first} and {second} have different values, and a checkpoint "
        "has one for all ranks"
    )


class _Union:
    """All that the workers have for a save. They must agree on what several of them have."""

    def __init__(self) -> None:
        self.contents = Contents(FORMAT)
        self.forms: dict[str, Form] = {}
        self.buffers: set[str] = set()
        self._firsts: dict[str, tuple[int, Any]] = {}

    def _agree(self, what: str, rank: int, value: Any) -> bool:
        """Refuse a value that differs from an earlier worker's. Returns whether it is the first."""
        first, known = self._firsts.setdefault(what, (rank, value))
        if json.dumps(known) != json.dumps(value):
            raise _differing(what, first, rank)
        return first == rank

    def add(
        self, rank: int, fields: Mapping[str, Any], forms: Mapping[str, Any], buffers: list[str]
    ) -> None:
        whole, part = self.contents, Contents(**fields)
        for name, (shape, dtype) in forms.items():
            first, known = self._firsts.setdefault(name, (rank, [shape, dtype]))
            if name in whole.values:
                raise _differing(name, first, rank)
            if known != [shape, dtype]:
                raise Mismatch(
                    f"cannot save {name}: worker {first} has {known[1]} {tuple(known[0])}, but "
                    f"worker {rank} has {dtype} {tuple(shape)}"
                )
            self.forms[name] = Form(tuple(shape), dtype_named(dtype))
        self.buffers.update(buffers)
        if len({whole.optimizer, part.optimizer} - {None}) > 1:
            raise Mismatch(f"cannot save both {whole.optimizer} and {part.optimizer} optimizers")
        whole.optimizer = whole.optimizer or part.optimizer
        whole.rewrites_state |= part.rewrites_state
        for name, value in part.values.items():
            self._agree(name, rank, value)
        for name, value in part.modules.items():
            self._agree(f"the metadata of the module {name!r}", rank, value)
        whole.values |= part.values
        whole.modules |= part.modules
        whole.places = part.places | whole.places
        for each in part.param_groups:
            names = [
                name
                for name in each["params"]
                if self._agree(f"the hyperparameters of {name}", rank, each["options"])
            ]
            if names:
                whole.param_groups.append(each | {"params": names})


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
    DTensor, and the state that its optimizer has. What several workers have must be the same, but
    for buffers, which are the first one's. It returns when the checkpoint is on disk.
    """
    node, doing = chosen(node), "save"
    group = group_of(node, None)
    with torch.no_grad(), together(group, doing):
        path = os.fsdecode(_arguments.path(folder, "the folder"))
        _checkpoint.metadata_text(metadata)
        if _OURS in (metadata := dict(metadata or {})):
            raise Invalid(f"the metadata's key {_OURS!r} is reserved")
        weights, saving = ModelState(model), Saving()
        weights.add_to(saving)
        if optimizer is not None:
            OptimizerState(optimizer, weights).add_to(saving)
        weights.note_places(saving)
        forms = {k: (list(v.shape), dtype_name(v.dtype)) for k, v in saving.tensors.items()}
    # With the same arguments everywhere, no worker's save is refused while the others wait for it.
    path, metadata = broadcast(group, [path, metadata])
    whole, mine = _Union(), [vars(saving.contents), forms, sorted(saving.buffers & forms.keys())]
    for rank, theirs in distinct(group, mine).items():
        whole.add(rank, *theirs)
    ours = vars(whole.contents)
    if len(text := json.dumps(ours)) > _METADATA_BYTES:
        ours = {"format": FORMAT, "in": _SPILLED}
        whole.forms[_SPILLED] = Form((len(text),), torch.uint8)
        if node.rank == 0:
            saving.tensors[_SPILLED] = byte_tensor(text.encode())
    if not whole.forms:
        raise Invalid("cannot save: the model has no tensor")
    with torch.no_grad():
        with together(group, doing):
            sources = read_sources(saving.tensors, None, doing)
            check_sources(sources, node, doing)
        parts = {name: source.part for name, source in sources.items()}
        # The servers take each element of a buffer from the first worker that has it.
        same = {name: form for name, form in whole.forms.items() if name not in whole.buffers}
        differing, everywhere = _replicas.compare(group, same, parts, doing)
        refuse(_replicas.describe(differing), doing, Mismatch)
        _windows.write(group, path, whole.forms, parts, everywhere, {**metadata, _OURS: ours})


def _read_contents(
    group: Group, path: str, generation: int, forms: Mapping[str, Form], ours: Mapping[str, Any]
) -> Contents:
    if ours.get("format", 1) > FORMAT:
        raise Invalid(f"cannot load {path}: a newer release of shardvan has saved it; use that")
    if "in" in ours:
        text = torch.empty(forms[_SPILLED].shape, dtype=torch.uint8, device="cpu")
        filling = check_targets({_SPILLED: text}, forms, group.node, "saved", f"load {path}")
        _windows.read(group, path, generation, forms, filling)
        ours = json.loads(text.numpy().tobytes())
    return Contents(**ours)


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
        state = None if optimizer is None else OptimizerState(optimizer, weights)
        found = describe_checkpoint(path) if node.rank == 0 else None
    path, found = broadcast(group, [path, found])
    metadata, generation, doing = dict(found["metadata"]), found["generation"], f"load {path}"
    saved = (each for each in found["tensors"] if each["parts"])
    forms = {each["name"]: Form(tuple(each["shape"]), dtype_named(each["dtype"])) for each in saved}
    contents = _read_contents(group, path, generation, forms, metadata.pop(_OURS, {}))
    gpu = torch.device("cpu" if node._gpu == _arrays.HOST else f"cuda:{node._gpu}")
    loading = Loading(contents, forms, weights.entry, gpu)
    with torch.no_grad():
        with together(group, doing):
            weights.prepare(loading)
        loading.may_fail = any(distinct(group, loading.may_fail).values())
        with together(group, doing):
            if state is not None:
                state.prepare(loading)
            refuse(loading.problems, doing)
            filling = check_targets(loading.targets, forms, node, "saved", doing)
            weights.keep_copy(loading)
        _windows.read(group, path, generation, forms, filling)
        try:
            with together(group, doing):
                weights.commit(loading)
        except Exception:
            weights.undo()
            raise
        with together(group, doing):
            if state is not None:
                state.commit(loading)
    return metadata
