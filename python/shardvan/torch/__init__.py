"""shardvan for PyTorch. Importing this registers the torch.distributed backend "shardvan"."""

from . import _backend, _launch, _patches
from ._memory import memory_pool, move_module
from ._transfer import Slice
from ._world import empty, node
from .checkpoints import load, save
from .weights import fetch, publish

_backend.register()
_launch.register()
_patches.apply()

__all__ = [
    "Slice",
    "empty",
    "fetch",
    "load",
    "memory_pool",
    "move_module",
    "node",
    "publish",
    "save",
]
