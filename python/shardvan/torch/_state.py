"""A model's and an optimizer's state, under names that no wrapper, rank or sharding changes.

Each class gives its `entries` for a save. For a load, `prepare` finds the tensors to fill and
changes nothing; `commit` follows when they have been filled.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer

from .._errors import Invalid
from ._values import from_json, to_json

# These say how this job computes a step, which may not suit the next job's devices.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


@dataclass
class Contents:
    """What a checkpoint has, or a rank has for one. All of it is JSON."""

    tensors: dict[str, tuple[list[int], str]] = field(default_factory=dict)  # shape and dtype
    values: dict[str, Any] = field(default_factory=dict)  # the entries that are not tensors
    optimizer: str | None = None
    param_groups: list[dict[str, Any]] = field(default_factory=list)


def _unwrapped(model: nn.Module, key: str) -> str:
    kept, module = [], model
    for part in key.split("."):
        is_parallel = isinstance(module, DistributedDataParallel | DataParallel)
        if part != "_orig_mod" and not (is_parallel and part == "module"):
            kept.append(part)
        module = getattr(module, part, module)
    return ".".join(kept)


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise Invalid(f"the model is a {type(model).__name__}, not a torch.nn.Module")
        self._model, self._state = model, model.state_dict(keep_vars=True)
        self._keys = {_unwrapped(model, key): key for key in self._state}
        self.entries = {name: self._state[key] for name, key in self._keys.items()}
        self._names: dict[int, list[str]] = defaultdict(list)
        for name, value in self.entries.items():
            self._names[id(value)].append(name)

    def names_of(self, tensor: torch.Tensor) -> list[str]:
        """A tied weight has several."""
        return self._names[id(tensor)]

    def prepare(self, saved: Contents, problems: list[str]) -> dict[str, torch.Tensor]:
        targets = {}
        for name, value in self.entries.items():
            if name in saved.values:
                self._state[self._keys[name]] = from_json(saved.values[name])
            elif not isinstance(value, torch.Tensor):
                problems.append(f"{name}: it was not saved")
            else:
                names = self.names_of(value)
                targets[next((n for n in names if n in saved.tensors), names[0])] = value
        return targets

    def commit(self) -> None:
        """Weights are in place already, but a module may compute entries of its state_dict."""
        self._model.load_state_dict(self._state)


def _like(now: Any, saved: Any) -> Any:
    """A hyperparameter stays a number, or stays the same tensor, which a CUDA graph may read."""
    if isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor | int | float):
        return now.fill_(float(saved))
    if isinstance(now, int | float) and isinstance(saved, torch.Tensor):
        return saved.item()
    if isinstance(now, tuple) and isinstance(saved, tuple) and len(now) == len(saved):
        return tuple(map(_like, now, saved))
    return saved


def _room(
    param: torch.Tensor, key: str, shape: list[int], dtype: torch.dtype, group: dict[str, Any]
) -> torch.Tensor:
    """A tensor for a part of a parameter's state, where torch.optim would have put it."""
    if key == "step" and not shape:
        on_device = group.get("fused") or group.get("capturable")
        return torch.zeros((), dtype=dtype, device=param.device if on_device else "cpu")
    if shape == list(param.shape):
        return torch.zeros_like(param, dtype=dtype)
    if shape:
        return param.new_zeros(shape, dtype=dtype)
    return torch.zeros((), dtype=dtype, device=param.device)


class OptimizerState:
    def __init__(self, optimizer: Optimizer, model: ModelState) -> None:
        if not isinstance(optimizer, Optimizer):
            raise Invalid(f"the optimizer is {optimizer!r}, not a torch.optim.Optimizer")
        # ZeroRedundancyOptimizer has the hyperparameters, and one inside it has this rank's state.
        inner = getattr(optimizer, "optim", None)
        self._local = inner if isinstance(inner, Optimizer) else optimizer
        self._groups, self._model = optimizer.param_groups, model
        self.kind = type(self._local).__name__
        self._options: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._states: dict[torch.Tensor, dict[str, Any]] = {}
        for group in self._groups:
            for param in group["params"]:
                if not model.names_of(param):
                    raise Invalid(
                        f"the optimizer has a parameter of shape {tuple(param.shape)} that is not "
                        "in the model's state_dict; make the optimizer after sharding the model"
                    )

    def entries(self) -> dict[str, Any]:
        found = {}
        for param in (param for group in self._groups for param in group["params"]):
            for key, value in self._local.state.get(param, {}).items():
                name = f"optimizer/{self._model.names_of(param)[0]}/{key}"
                if not isinstance(key, str) or "/" in key:
                    raise Invalid(f"{name}: the key {key!r} must be a str without a slash")
                is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
                if is_plain and value.ndim > 0 and isinstance(param, DTensor):
                    raise Invalid(f"{name}: it is no DTensor, so its part of the whole is unknown")
                found[name] = value
        return found

    def param_groups(self) -> list[dict[str, Any]]:
        return [
            {
                "params": [self._model.names_of(param)[0] for param in group["params"]],
                "options": {
                    key: to_json(value, f"the optimizer's {key!r}")
                    for key, value in group.items()
                    if key not in _NOT_SAVED
                },
            }
            for group in self._groups
        ]

    def _match_groups(self, saved: Contents, problems: list[str]) -> dict[torch.Tensor, str]:
        """Find each group's hyperparameters, and return the parameters' saved names."""
        options = {name: each["options"] for each in saved.param_groups for name in each["params"]}
        found = {}
        for group in self._groups:
            first = None
            for param in group["params"]:
                names = self._model.names_of(param)
                name = found[param] = next((n for n in names if n in options), names[0])
                if name not in options:
                    problems.append(f"{name}: the saved optimizer did not have it")
                elif first is None:
                    first = name
                    chosen = {key: from_json(value) for key, value in options[name].items()}
                    self._options.append((group, chosen))
                elif options[name] != options[first]:
                    problems.append(
                        f"{name}: it shares a param_group with {first}, but was saved with other "
                        "hyperparameters"
                    )
        return found

    def prepare(self, saved: Contents, problems: list[str]) -> dict[str, torch.Tensor]:
        if saved.optimizer != self.kind:
            has = "no optimizer" if saved.optimizer is None else f"the state of {saved.optimizer}"
            problems.append(f"it has {has}, so load the model without the {self.kind}")
            return {}
        names, keys, targets = self._match_groups(saved, problems), defaultdict(list), {}
        for entry in (*saved.tensors, *saved.values):
            owner, _, key = entry.rpartition("/")
            keys[owner].append(key)
        for group, param in ((g, p) for g in self._local.param_groups for p in g["params"]):
            owner = f"optimizer/{names[param]}"
            weights_dtype = saved.tensors.get(names[param], ([], ""))[1]
            for key in keys[owner]:
                entry, state = f"{owner}/{key}", self._states.setdefault(param, {})
                if entry in saved.values:
                    state[key] = from_json(saved.values[entry])
                    continue
                shape, dtype_name = saved.tensors[entry]
                follows = dtype_name == weights_dtype and key != "step" and shape == [*param.shape]
                dtype = param.dtype if follows else getattr(torch, dtype_name)
                now = self._local.state.get(param, {}).get(key)
                fits = isinstance(now, torch.Tensor) and ([*now.shape], now.dtype) == (shape, dtype)
                targets[entry] = state[key] = (
                    now if fits else _room(param, key, shape, dtype, group)
                )
        return targets

    def commit(self) -> None:
        """Not by load_state_dict, which would round float32 state to a 16-bit parameter's dtype."""
        self._local.state.clear()
        self._local.state.update(self._states)
        for group, options in self._options:
            group.update({key: _like(group.get(key), value) for key, value in options.items()})
