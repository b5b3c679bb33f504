"""Making an optimizer's step wait for a publish that still reads its parameters."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._node import Node
from .._task import Task
from ._transfer import memory_of

_nodes: weakref.WeakSet[Node] = weakref.WeakSet()


def _reading(node: Node) -> dict[Task, set[int]]:
    """The node's publishes that nobody has seen end, and the memory that each reads."""
    tasks: dict[Task, set[int]] = vars(node).setdefault("_pending_publishes", {})
    for task in [task for task in tasks if task not in node._running.tasks]:
        del tasks[task]
    return tasks


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    tasks = [pair for node in _nodes for pair in _reading(node).items()]
    if tasks:
        changing = {memory_of(p) for group in optimizer.param_groups for p in group["params"]}
        for task, memory in tasks:
            if not memory.isdisjoint(changing):
                task.wait()


@functools.cache
def _watch_steps() -> None:
    hook: Any = torch.compiler.disable(_before_step)  # type: ignore[no-untyped-call]
    register_optimizer_step_pre_hook(hook)


def guard(node: Node, task: Task, arrays: Iterable[torch.Tensor]) -> None:
    _watch_steps()
    _nodes.add(node)
    _reading(node)[task] = set(map(memory_of, arrays))
