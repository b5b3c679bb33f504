"""The few functions of PyTorch that do not suit a backend in Python, and their replacements.

Each does as before for other backends.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BuiltinCommHookType, Reducer
from torch.autograd import profiler
from torch.nn.parallel import DistributedDataParallel

from .._errors import Error
from . import _pytorch, _spans
from ._calls import NAME
from ._process_group import ProcessGroup

Usual = Callable[..., Any]
_held: weakref.WeakKeyDictionary[Reducer, dist.Work] = weakref.WeakKeyDictionary()


def _replace(owner: Any, name: str, replacement: Usual) -> None:
    """The replacement gets PyTorch's own function first."""
    usual = getattr(owner, name)
    setattr(owner, name, functools.wraps(usual)(lambda *a, **k: replacement(usual, *a, **k)))


def _register_builtin_hook(usual: Usual, model: Any, comm_hook_type: BuiltinCommHookType) -> None:
    """The C++ hook for float16 cannot read a future from Python, so its Python twin stands in."""
    group = model.process_group
    if comm_hook_type != BuiltinCommHookType.FP16_COMPRESS or NAME not in dist.get_backend(group):
        usual(model, comm_hook_type)
        return
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model.register_comm_hook(group, fp16_compress_hook)
    model.logger._set_comm_hook_name(str(comm_hook_type))


def _failure(work: Any) -> Error | None:
    """The Work that a program gets from a `_backend` passes on no question about a failure."""
    try:
        with suppress(NotImplementedError):
            if work.is_completed() and (result := work.get_future_result()).done():
                result.value()
    except RuntimeError:  # which has lost the error's class
        try:
            work.wait()
        except Error as error:
            return error
    return None


def _hand_over(usual: Usual, reducer: Reducer, work: dist.Work, *arguments: Any) -> None:
    """Keep alive the Work that DistributedDataParallel's `join` hands to its reducer.

    C++ holds only the base object, whose `wait` never returns once the Python object has gone.
    """
    _held[reducer] = work
    usual(reducer, work, *arguments)


def _set_timeout(usual: Usual, timeout: timedelta, group: Any = None) -> None:
    """The forerunner of `dist.set_timeout` knows only gloo and NCCL."""
    if isinstance(chosen := group or dist.group.WORLD, ProcessGroup):
        chosen.set_timeout(timeout)
    else:
        usual(timeout, group)


def _stop_profiler(usual: Usual) -> Any:
    profiler._is_profiler_enabled = False  # as PyTorch does next; so no further span begins
    _spans.end_all()
    return usual()


def _extract_tensors(usual: Usual, value: Any) -> Any:
    """A future with devices looks for its tensors by pickling its value, which takes long."""
    if type(value) is list and len(value) == 1 and isinstance(value[0], torch.Tensor):
        return value
    return usual(value)


def apply() -> None:
    _replace(torch._jit_internal, "_extract_tensors", _extract_tensors)
    _replace(profiler, "_disable_profiler", _stop_profiler)
    _replace(DistributedDataParallel, "_register_builtin_comm_hook", _register_builtin_hook)
    if _pytorch.HAS_PYTHON_BACKENDS:
        _replace(dist.Work, "exception", lambda usual, work: _failure(work) or usual(work))
        _replace(dist.Work, "is_success", lambda usual, work: not _failure(work) and usual(work))
    else:
        _replace(Reducer, "_set_forward_pass_work_handle", _hand_over)
    if not hasattr(dist, "set_timeout"):
        _replace(dist.distributed_c10d, "_set_pg_timeout", _set_timeout)
