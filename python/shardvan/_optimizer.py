"""Optimizers that run on the servers. Their formulas and defaults are those of torch.optim."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from . import _arguments, _native
from ._errors import Invalid


@dataclass(frozen=True)
class Optimizer:
    """What `SGD`, `Adam`, `AdamW` and `Update` have in common. Give one to `Node.tensor`."""

    _kind: ClassVar[int] = 0


@dataclass(frozen=True)
class SGD(Optimizer):
    """Its state is "momentum_buffer", unless `momentum` is 0."""

    _kind = 1
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False


@dataclass(frozen=True)
class Adam(Optimizer):
    """Its state is "exp_avg" and "exp_avg_sq"."""

    _kind = 2
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0


@dataclass(frozen=True)
class AdamW(Adam):
    """`Adam` with the weight decay apart from the gradient."""

    _kind = 3
    weight_decay: float = 0.01


@dataclass(frozen=True)
class Update(Optimizer):
    """An update function that a server written in C supplies under `name`, and its numbers.

    It keeps `states` numbers for each weight, which are "state0" and so on.
    """

    _kind = 4
    name: str
    states: int = 0
    lr: float = 1e-3
    momentum: float = 0.0
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


def _number(value: Any, what: str) -> float:
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if hasattr(value, "__float__"):
            return float(value)
    raise Invalid(f"{what} is {value!r}, which is not a number")


def to_native(optimizer: Optimizer) -> _native.Optimizer:
    if isinstance(optimizer, type) and issubclass(optimizer, Optimizer):
        name = optimizer.__name__
        raise Invalid(f"the optimizer is the class {name}; call it, as in {name}(lr=1e-3)")
    if not isinstance(optimizer, Optimizer) or optimizer._kind == 0:
        raise Invalid(f"the optimizer is {optimizer!r}; use shardvan's SGD, Adam, AdamW or Update")
    full = Update(**{"name": "", **vars(optimizer)})
    try:
        beta1, beta2 = full.betas
    except (TypeError, ValueError):
        raise Invalid(f"betas is {full.betas!r}, which is not a pair") from None
    return (
        optimizer._kind,
        _arguments.text(full.name, "the update's name"),
        _arguments.integer(full.states, "states"),
        bool(full.nesterov),
        _number(full.lr, "lr"),
        _number(full.weight_decay, "weight_decay"),
        _number(full.momentum, "momentum"),
        _number(full.dampening, "dampening"),
        _number(beta1, "beta1"),
        _number(beta2, "beta2"),
        _number(full.eps, "eps"),
    )


def from_native(found: _native.Optimizer) -> Optimizer:
    kind, name, states, nesterov, lr, decay, momentum, dampening, beta1, beta2, eps = found
    full = Update(name, states, lr, momentum, dampening, decay, nesterov, (beta1, beta2), eps)
    made: type[Optimizer] = next(each for each in (SGD, Adam, AdamW, Update) if each._kind == kind)
    return made(**{field.name: getattr(full, field.name) for field in fields(made)})
