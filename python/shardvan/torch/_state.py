"""What a checkpoint of a model and an optimizer has, while it is gathered and while it is loaded.

`_model.py` and `_optimizer.py` each have a class that can `add_to` a save. For a load, its
`prepare` finds the tensors to fill and changes nothing; `commit` follows when they are filled.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._errors import Invalid
from ._parts import Form
from ._values import Packer

FORMAT = 2


@dataclass
class Contents:
    """What a checkpoint has besides its tensors, or a rank has for one. All of it is JSON.

    The first release wrote only `values`, `optimizer` and `param_groups`.
    """

    format: int = 1
    values: dict[str, Any] = field(default_factory=dict)  # the entries that are not tensors
    modules: dict[str, Any] = field(default_factory=dict)  # a state_dict's unusual `_metadata`
    # Of tensors that a load makes anew: "cuda", or the name of a parameter that is sharded alike.
    places: dict[str, str] = field(default_factory=dict)
    optimizer: str | None = None
    param_groups: list[dict[str, Any]] = field(default_factory=list)
    rewrites_state: bool = False  # the optimizer's state_dict has other values than its `state`


class Saving:
    """What this rank has for a save."""

    def __init__(self) -> None:
        self.contents = Contents(FORMAT)
        self.tensors: dict[str, torch.Tensor] = {}
        self.buffers: set[str] = set()  # whose replicas may differ

    def add(self, name: str, value: Any) -> None:
        if name in self.tensors or name in self.contents.values:
            raise Invalid(f"{name}: two entries of the model and the optimizer have that name")
        if isinstance(value, torch.Tensor):
            self.tensors[name] = value
        else:
            self.contents.values[name] = Packer(name, self.tensors).pack(value)


class Loading:
    """What a checkpoint has, and what this rank wants of it."""

    def __init__(
        self,
        contents: Contents,
        forms: dict[str, Form],
        parameter_named: Callable[[str], Any],
        gpu: torch.device,
    ) -> None:
        self.contents, self.forms = contents, forms
        self._parameter_named, self._gpu = parameter_named, gpu
        self.targets: dict[str, torch.Tensor] = {}
        self.problems: list[str] = []
        self.may_fail = False  # a module's own loader may yet refuse what has been filled

    def has(self, name: str) -> bool:
        return name in self.forms or name in self.contents.values

    def packed(self, name: str) -> Any:
        """An entry that it has, for `unpack`."""
        return self.contents.values.get(name, {"saved": name})

    def form(self, name: str) -> Form:
        if name not in self.forms:
            raise Invalid(f"{name}: it was not saved")
        return self.forms[name]

    def allocate(self, name: str, now: Any) -> torch.Tensor:
        """A new tensor of the saved shape and dtype, placed as `now` is, or else as it was."""
        if name in self.targets:
            return self.targets[name]
        (shape, dtype), place = self.form(name), self.contents.places.get(name)
        if not isinstance(now, torch.Tensor) and place not in (None, "cuda"):
            now = self._parameter_named(str(place))
        if isinstance(now, DTensor):
            target = torch.zeros_like(now, dtype=dtype)  # if its shape is another, that is refused
        elif isinstance(now, torch.Tensor):
            target = torch.empty(shape, dtype=dtype, device=now.device)
        else:
            target = torch.empty(shape, dtype=dtype, device="cpu" if place is None else self._gpu)
        return self.targets.setdefault(name, target)
