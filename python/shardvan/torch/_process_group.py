"""A whole process group, for releases of PyTorch that cannot have a `_backend` in Python.

It does by itself what PyTorch's own would: the names, the store, the short overloads and splitting.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import PrefixStore

from .._group import Group
from . import _calls, _overloads, _pytorch, _world
from ._calls import Calls
from ._overloads import accepting
from ._work import Work

_Base: Any = dist.ProcessGroup  # whose overloads differ from release to release


@_pytorch.untraced
class ProcessGroup(Calls, _Base):  # type: ignore[misc]
    """What `init_process_group` and `new_group` return."""

    supports_splitting = hasattr(_Base, "split_group")  # before that, it took a C++ backend

    def __init__(self, group: Group, timeout: timedelta, store: Any, name: str) -> None:
        _Base.__init__(self, group.index, group.size)
        Calls.__init__(self, group, timeout)
        self._store, self._name, self._description = store, name, ""

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        if self not in dist.distributed_c10d._world.pg_map:
            return []  # or PyTorch, still making the group, would hook into a C++ backend
        return [torch.device("cpu")] + [torch.device("cuda")] * (self._group.node.gpu is not None)

    def _get_backend(self, _device: torch.device) -> ProcessGroup:
        return self

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta,
        group_name: str,
        group_desc: str | None = None,
        **_: Any,
    ) -> ProcessGroup | None:
        if (group := _world.split(self._group, ranks)) is None:
            return None
        store = PrefixStore(f"{group_name}/", self._store)
        child = ProcessGroup(group, timeout, store, group_name)
        child.setGroupDesc(group_desc or f"{self._description}:split")
        return child

    _any_allreduce = accepting(_overloads.allreduce_list, _overloads.allreduce)(Calls.allreduce)

    def allreduce(self, *given: Any, **named: Any) -> Work:
        """The usual form is too quick to be matched against the others."""
        if len(given) == 2 and type(given[1]) is dist.AllreduceOptions and not named:
            tensors = [given[0]] if isinstance(given[0], Tensor) else given[0]
            return Calls.allreduce(self, tensors, given[1])
        work: Work = self._any_allreduce(*given, **named)
        return work

    reduce = accepting(_overloads.reduce)(Calls.reduce)
    reduce_scatter = accepting(_overloads.reduce_scatter)(Calls.reduce_scatter)
    broadcast = accepting(_overloads.broadcast)(Calls.broadcast)
    allgather = accepting(_overloads.allgather)(Calls.allgather)
    gather = accepting(_overloads.gather)(Calls.gather)
    scatter = accepting(_overloads.scatter)(Calls.scatter)
    all_to_all_single = accepting(_overloads.alltoall_base)(Calls.all_to_all_single)
    barrier = accepting(_overloads.barrier)(Calls.barrier)
    monitored_barrier = accepting(_overloads.monitored_barrier)(Calls.monitored_barrier)

    # The same calls, as other releases and callers spell them.
    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    gather_into_tensor = Calls.gather_single
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    _start_coalescing, _end_coalescing = Calls.start_coalescing, Calls.end_coalescing


def create(options: Any, backend_options: Any) -> ProcessGroup:
    group = _calls.join(options, backend_options)
    made = ProcessGroup(group, options.timeout, options.store, options.group_id)
    if made.supports_splitting:  # with a device, a mesh's groups are split from this one
        made.bound_device_id = _pytorch.argument("_new_process_group_helper", "device_id")
    return made
