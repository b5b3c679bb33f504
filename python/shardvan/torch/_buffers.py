"""Telling which tensors of a state_dict are buffers, which the state_dict itself does not say."""

import gc
from collections.abc import Mapping

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ._transfer import memory_of

_STATISTICS = {"running_mean", "running_var", "num_batches_tracked"}


def buffers_among(tensors: Mapping[str, torch.Tensor]) -> list[str]:
    """The keys of those that share memory with a buffer of any module in this process.

    BatchNorm's statistics are known by their names too, so copies of them count. This visits all of
    Python's objects, so it is for rare use.
    """
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    memory = {
        memory_of(buffer)
        for module in modules
        for _, buffer in vars(module).get("_buffers", {}).items()
        if buffer is not None and not is_lazy(buffer)
    }
    return [
        key
        for key, tensor in tensors.items()
        if memory_of(tensor) in memory or key.rpartition(".")[2] in _STATISTICS
    ]
