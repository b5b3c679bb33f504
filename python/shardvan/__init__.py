"""Push tensors in any layout and pull them in any other, over RDMA, shared memory or TCP.

`init` joins or starts a job, and `connect` attaches to another. Both give a `Node`.
"""

from . import _native
from ._arrays import NO_STREAM
from ._checkpoint import Load, describe_checkpoint
from ._errors import Cancelled, Closed, Error, Invalid, Mismatch, PeerLost, Timeout, VersionGone
from ._exchange import Channel, Timing
from ._group import Group
from ._items import NEWEST, Assign, Item, Pull, Push, PushPull
from ._job import connect, init
from ._layout import Box, Layout, LocalPart, Mesh, Partial, Replicate, Shard
from ._member import Options, Registration
from ._node import Node, Stats
from ._optimizer import SGD, Adam, AdamW, Optimizer, Update
from ._service import Scheduler, Server
from ._store import Tensor, TensorSet
from ._task import Task

__version__: str = _native.version

__all__ = [
    "NEWEST",
    "NO_STREAM",
    "SGD",
    "Adam",
    "AdamW",
    "Assign",
    "Box",
    "Cancelled",
    "Channel",
    "Closed",
    "Error",
    "Group",
    "Invalid",
    "Item",
    "Layout",
    "Load",
    "LocalPart",
    "Mesh",
    "Mismatch",
    "Node",
    "Optimizer",
    "Options",
    "Partial",
    "PeerLost",
    "Pull",
    "Push",
    "PushPull",
    "Registration",
    "Replicate",
    "Scheduler",
    "Server",
    "Shard",
    "Stats",
    "Task",
    "Tensor",
    "TensorSet",
    "Timeout",
    "Timing",
    "Update",
    "VersionGone",
    "connect",
    "describe_checkpoint",
    "init",
]
