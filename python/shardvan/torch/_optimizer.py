"""An optimizer's state_dict, under its parameters' names in place of their numbers."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from .._errors import Invalid
from ._model import ModelState
from ._state import Loading, Saving
from ._transfer import local_of, memory_of
from ._values import Packer, unpack

# These say how this job computes a step, which may not suit the next job's devices.
_NOT_SAVED = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}

# Entries for what a state_dict has besides groups and each parameter's state. No parameter's name
# begins with a dot.
_REST = "optimizer/.state_dict"  # its other keys; or all of it, if its form is not the usual one
_SHARED = "optimizer/.state"  # the keys of its "state" that are no parameter
_ORDER = "optimizer/.parameters"  # the parameters' names by group, if those two may use positions
_EMPTY = ".group{}"  # stands for the parameters of a group that has none, by its index


def _like(now: Any, saved: Any) -> Any:
    """A saved hyperparameter in its present form. A tensor is reused, as a graph may read it."""
    if isinstance(now, torch.Tensor) and isinstance(saved, int | float):
        return now.fill_(saved)
    if isinstance(now, torch.Tensor) and isinstance(saved, torch.Tensor):
        return now.copy_(saved.reshape(now.shape)) if now.numel() == saved.numel() else saved
    if isinstance(now, int | float) and isinstance(saved, torch.Tensor) and saved.numel() == 1:
        return saved.item()
    if type(now) is type(saved) is tuple and len(now) == len(saved):
        return tuple(map(_like, now, saved))
    return saved


def _has_own_methods(optimizer: Optimizer) -> bool:
    """Whether its state_dict or load_state_dict is overridden or has hooks."""
    for method in "state_dict", "load_state_dict":
        if getattr(getattr(optimizer, method), "__func__", None) is not getattr(Optimizer, method):
            return True
        if any(getattr(optimizer, f"_optimizer_{method}_{when}_hooks") for when in ("pre", "post")):
            return True
    return False


def _numbers(state_dict: Any, groups: list[dict[str, Any]]) -> dict[torch.Tensor, Any] | None:
    """Each parameter's key in the "state"; None if the state_dict does not have the usual form."""
    match state_dict:
        case {"state": Mapping(), "param_groups": [*packed]} if len(packed) == len(groups):
            lists = [each.get("params", ()) if isinstance(each, dict) else () for each in packed]
            if all(len(a) == len(b["params"]) for a, b in zip(lists, groups, strict=True)):
                return {
                    param: number
                    for numbers, group in zip(lists, groups, strict=True)
                    for number, param in zip(numbers, group["params"], strict=True)
                }
    return None


class OptimizerState:
    def __init__(self, optimizer: Optimizer, model: ModelState) -> None:
        if not isinstance(optimizer, Optimizer):
            raise Invalid(f"the optimizer is {optimizer!r}, not a torch.optim.Optimizer")
        self._outer = self._local = optimizer
        # ZeroRedundancyOptimizer has the hyperparameters, and one inside it has this rank's state.
        if any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__):
            if not isinstance(inner := getattr(optimizer, "optim", None), Optimizer):
                raise Invalid("a ZeroRedundancyOptimizer with overlap_with_ddp hides its state")
            self._local = inner
        self._model = model
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if not model.names_of(param):
                raise Invalid(
                    f"the optimizer has a parameter of shape {tuple(param.size())} that is not "
                    "in the model's state_dict; make the optimizer after sharding the model"
                )
        # For a load: its own state_dict if that is to be called, and what was saved for its parts.
        self._now: Any = None
        self._options: list[dict[str, Any]] = []
        self._saved_names: dict[torch.Tensor, str] = {}
        self._claimed: set[object] = set()

    def _names(self, group: dict[str, Any]) -> list[str]:
        return [self._model.names_of(param)[0] for param in group["params"]]

    def add_to(self, saving: Saving) -> None:
        contents, whole = saving.contents, self._local.state_dict()
        contents.optimizer = type(self._local).__name__
        numbers = _numbers(whole, self._local.param_groups)
        is_packed = numbers is not None and self._local is self._outer
        groups = self._outer.param_groups
        pairs = zip(groups, whole["param_groups"] if is_packed else groups, strict=True)
        for index, (group, packed) in enumerate(pairs):
            names, options = self._names(group) or [_EMPTY.format(index)], {}
            for key in (key for key in packed if key not in _NOT_SAVED):
                name, what = f"optimizer/{names[0]}/param_group/{key}", f"the optimizer's {key!r}"
                if not isinstance(key, str):
                    raise Invalid(f"{what}: the keys of a param_group must be strings")
                options[key] = Packer(name, saving.tensors, what, inline=True).pack(packed[key])
            contents.param_groups.append({"params": names, "options": options})
        rest, shared = whole, {}
        if numbers is not None:
            shared = dict(whole["state"])
            rest = {
                key: item for key, item in whole.items() if key not in ("state", "param_groups")
            }
            for param, number in numbers.items():
                self._add_state(saving, param, shared.pop(number, {}))
        for name, value in (_REST, rest), (_SHARED, shared):
            if value:
                saving.add(name, value)
        others = [*rest.values(), *shared.values()]
        if any(not isinstance(item, int | float | str | None) for item in others):
            saving.add(_ORDER, [self._names(group) for group in self._local.param_groups])

    def _add_state(self, saving: Saving, param: torch.Tensor, state: Any) -> None:
        owner, live = (
            f"optimizer/{self._model.names_of(param)[0]}",
            self._local.state.get(param, {}),
        )
        if not isinstance(state, Mapping):
            raise Invalid(f"{owner}: its state is a {type(state).__name__}, not a dict")
        for key, value in state.items():
            if not isinstance(key, str) or "/" in key:
                raise Invalid(f"{owner}/{key}: the key {key!r} must be a str without a slash")
            saving.contents.rewrites_state |= value is not live.get(key)
            is_plain = isinstance(value, torch.Tensor) and not isinstance(value, DTensor)
            if is_plain and value.ndim > 0 and isinstance(param, DTensor):
                raise Invalid(
                    f"{owner}/{key}: it is no DTensor, so its part of the whole is unknown"
                )
            saving.add(f"{owner}/{key}", value)

    def _match_groups(self, loading: Loading) -> None:
        """Find each group's hyperparameters, and the parameters' saved names."""
        saved = loading.contents.param_groups
        options = {name: each["options"] for each in saved for name in each["params"]}
        for index, group in enumerate(self._outer.param_groups):
            first = None if group["params"] else _EMPTY.format(index)
            for param in group["params"]:
                names = self._model.names_of(param)
                name = self._saved_names[param] = next((n for n in names if n in options), names[0])
                if name not in options:
                    loading.problems.append(f"{name}: the saved optimizer did not have it")
                elif first is None:
                    first = name
                elif options[name] != options[first]:
                    loading.problems.append(
                        f"{name}: it shares a param_group with {first}, but was saved with other "
                        "hyperparameters"
                    )
            self._options.append(options.get(first, {}))

    def prepare(self, loading: Loading) -> None:
        saved = loading.contents
        if saved.format == 1:  # that format saved the inner `optim` of any wrapper
            inner = getattr(self._outer, "optim", None)
            self._local = inner if isinstance(inner, Optimizer) else self._outer
        elif _has_own_methods(self._local):
            self._now = self._local.state_dict()
        if saved.optimizer != (kind := type(self._local).__name__):
            has = "no optimizer" if saved.optimizer is None else f"the state of {saved.optimizer}"
            loading.problems.append(f"it has {has}, so load the model without the {kind}")
            return
        self._match_groups(loading)
        names = [
            [self._saved_names[p] for p in each["params"]] for each in self._local.param_groups
        ]
        if saved.values.get(_ORDER, names) != names:
            loading.problems.append(
                f"the {kind} has state of its own, so it needs the parameters that it was saved "
                "with, in the same groups and order"
            )
        elif self._now is None and (loading.has(_REST) or saved.rewrites_state):
            loading.problems.append(
                f"the {kind} was saved with state_dict hooks; register them before the load"
            )
        else:
            self._unpack_options(loading)
            self._unpack_rest(loading)
            self._unpack_states(loading)

    def _claim(self, tensor: torch.Tensor) -> bool:
        """Whether a state tensor may be filled in place: not if it is an alias of another."""
        place = memory_of(local := local_of(tensor)), local.storage_offset()
        is_free = place not in self._claimed and not self._model.has_tensor(tensor)
        self._claimed.add(place)
        return is_free

    def _allocate(
        self, loading: Loading, param: torch.Tensor, on_device: bool, name: str, now: Any
    ) -> torch.Tensor:
        """A tensor for a part of a parameter's state, where torch.optim would have put it."""
        if name in loading.targets:
            return loading.targets[name]
        (shape, dtype), is_step = loading.form(name), name.endswith("/step")
        weights = loading.forms.get(self._saved_names[param])
        if (shape, dtype) == weights and not is_step and not loading.contents.rewrites_state:
            dtype = param.dtype
        fits = isinstance(now, torch.Tensor) and (now.shape, now.dtype) == (shape, dtype)
        if fits and not loading.may_fail and self._now is None and self._claim(now):
            target = now
        elif is_step and not shape:
            target = torch.zeros((), dtype=dtype, device=param.device if on_device else "cpu")
        elif is_lazy(param) or not shape:
            target = torch.empty(shape, dtype=dtype, device=param.device)
        elif shape == param.shape:
            target = torch.zeros_like(param, dtype=dtype)
        else:
            target = param.new_zeros(shape, dtype=dtype)
        return loading.targets.setdefault(name, target)

    def _unpack_states(self, loading: Loading) -> dict[torch.Tensor, dict[str, Any]]:
        keys, states = defaultdict(list), {}
        for entry in (*loading.forms, *loading.contents.values):
            owner, _, key = entry.rpartition("/")
            keys[owner].append(key)
        for group in self._local.param_groups:
            on_device = bool(group.get("fused") or group.get("capturable"))
            for param in group["params"]:
                owner, now = (
                    f"optimizer/{self._saved_names[param]}",
                    self._local.state.get(param, {}),
                )
                allocate = functools.partial(self._allocate, loading, param, on_device)
                if keys[owner]:
                    states[param] = {
                        key: unpack(loading.packed(f"{owner}/{key}"), now.get(key), allocate)
                        for key in keys[owner]
                    }
        return states

    def _unpack_options(self, loading: Loading) -> list[dict[str, Any]]:
        return [
            {
                key: unpack(packed, group.get(key), loading.allocate)
                for key, packed in options.items()
            }
            for group, options in zip(self._outer.param_groups, self._options, strict=True)
        ]

    def _unpack_rest(self, loading: Loading) -> list[Any]:
        return [
            unpack(loading.packed(name), now, loading.allocate) if loading.has(name) else {}
            for name, now in [(_REST, self._now), (_SHARED, self._local.state)]
        ]

    def commit(self, loading: Loading) -> None:
        states, options = self._unpack_states(loading), self._unpack_options(loading)
        rest, shared = self._unpack_rest(loading)
        local, groups = self._local, self._outer.param_groups
        numbers = _numbers(self._now, local.param_groups)
        if self._now is not None and numbers is None:
            local.load_state_dict(rest)
            return
        if numbers is None:
            # All that the usual load_state_dict does, without its rounding of the state to the
            # parameter's dtype. The groups stay the same objects.
            local.state.clear()
            local.state.update(states | shared)
            for group, saved in zip(groups, options, strict=True):
                group.update({key: _like(group.get(key), value) for key, value in saved.items()})
            if loading.contents.format > 1:
                local.__setstate__({"state": local.state, "param_groups": local.param_groups})
            return
        state = {numbers[param]: dict(each) for param, each in states.items()} | shared
        packed = [
            now | saved for now, saved in zip(self._now["param_groups"], options, strict=True)
        ]
        before = [dict(group) for group in groups]
        local.load_state_dict({**rest, "state": state, "param_groups": packed})
        for group, old, new in zip(
            self._outer.param_groups, before, local.param_groups, strict=True
        ):
            group.update({k: _like(old.get(k), v) for k, v in new.items() if k not in _NOT_SAVED})
        if not loading.contents.rewrites_state:
            self._undo_casts(states)

    def _undo_casts(self, states: Mapping[torch.Tensor, Mapping[str, Any]]) -> None:
        """load_state_dict gives all tensors their parameter's dtype, and garbles strings."""
        for param, saved in states.items():
            now = self._local.state.get(param, {})
            for key in saved.keys() & now.keys():
                value = saved[key]
                if isinstance(value, str) or getattr(value, "dtype", None) != getattr(
                    now[key], "dtype", None
                ):
                    now[key] = value
