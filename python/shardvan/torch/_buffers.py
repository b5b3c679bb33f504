"""Telling which tensors of a state_dict are buffers, which the state_dict itself does not say."""

import gc
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ._transfer import memory_of

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}


def _buffers_among(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    memory, buffer_names, parameter_names = set[int](), set(_STATISTICS), set[str]()
    for fields in map(vars, modules):
        parameter_names.update(name for name, _ in fields.get("_parameters", {}).items())
        for name, buffer in fields.get("_buffers", {}).items():
            if buffer is not None and not is_lazy(buffer):
                memory.add(memory_of(buffer))
                buffer_names.add(name)
    names = buffer_names - parameter_names
    return [
        key
        for key, tensor in tensors.items()
        if memory_of(tensor) in memory or key.rpartition(".")[2] in names
    ]


def buffers_among(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The keys of those that share memory with a buffer of any module in this process.

    A copy counts too, if its key ends in a name that only buffers have. This visits all of Python's
    objects, so it is for rare use.
    """
    found = _buffers_among(tensors)
    if len(found) < len(tensors) and gc.get_freeze_count() > 0:
        gc.unfreeze()  # gc.get_objects skips those that the program has frozen
        found = _buffers_among(tensors)
        gc.freeze()
    return found
