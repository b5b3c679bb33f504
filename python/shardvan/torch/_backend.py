"""A torch.distributed process group over a `Group`. The methods' names are PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _arguments, _arrays, _native
from .._arguments import Op
from .._errors import Invalid
from .._group import _ALL_REDUCE
from . import _staging, _world
from ._work import Work

NAME = "shardvan"
_NAMES: dict[str, Op] = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MAX": "max",
    "MIN": "min",
    "PREMUL_SUM": "sum",
}
# By number, since comparing two of PyTorch's enums takes a microsecond.
_OPS = {getattr(dist.ReduceOp, name).value: op for name, op in _NAMES.items()}
# Those that need no factor, by hash, which is the quickest thing to ask of a ReduceOp.
_PLAIN_OPS = {
    hash(dist.ReduceOp(getattr(dist.ReduceOp, name))): op
    for name, op in _NAMES.items()
    if name != "PREMUL_SUM"
}
_REDUCED_CODES = {_arrays.dtype_code(dtype) for dtype in _staging.REDUCED}
_FINISHED = Work([], 0)
_Base: Any = dist.ProcessGroup  # whose overloads differ from release to release
Tensors = list[Tensor]


def _given(tensors: Sequence[Tensor]) -> Tensor:
    return _staging.movable(_staging.source(tensors, tensors[0].dtype))


def _taken(work: Work, tensors: Sequence[Tensor]) -> Tensor:
    return _staging.movable(work._target(tensors, tensors[0].dtype))


def _reduction(
    work: Work, inputs: Tensors, output: Tensor | None, opts: Any
) -> tuple[Tensor, Tensor | None, Op]:
    """The terms, the place for the result if this rank gets it, and the op."""
    kind, factor = dist.ReduceOp.SUM, None
    if opts is not None:
        kind, factor = getattr(opts, "reduceOp", opts).__getstate__()
    op, dtype = _OPS.get(kind.value), inputs[0].dtype
    if op is None:
        raise Invalid(f"shardvan has no {kind.name}; it has {', '.join(_NAMES)}")
    if output is not None and output.dtype is not dtype:
        raise Invalid(f"the output has dtype {output.dtype}, but the input has {dtype}")
    if (
        (dtype is torch.bool and op == "avg")
        or (dtype.is_complex and op not in ("sum", "avg"))
        or (factor is not None and not dtype.is_floating_point and not dtype.is_complex)
    ):
        raise Invalid(f"{kind.name} has no meaning for {dtype}")
    wide = _staging.reduced_as(dtype)
    terms = _staging.source(inputs, wide)
    result = None if output is None else work._target([output], wide)
    if factor is not None:
        terms = (terms.detach() * factor).to(wide)
    if dtype.is_complex:
        terms = torch.view_as_real(terms)
        result = None if result is None else torch.view_as_real(result)
    return terms, result, op


def _only(values: Sequence[Any]) -> Any:
    if len(values) != 1:
        raise Invalid(f"the call has {len(values)} tensors for this process; give it one")
    return values[0]


def _is_even(tensors: Tensors) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


class ProcessGroup(_Base):  # type: ignore[misc]
    """What `init_process_group` and `new_group` return."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, options: Any, _backend_options: Any) -> None:
        index, size = options.group_rank, options.group_size
        super().__init__(index, size)
        ranks = options.global_ranks_in_group or range(size)
        self._group = _world.join(options.store, index, ranks, options.timeout)
        self.set_timeout(options.timeout)
        self._name, self._description = options.group_id, ""
        self._store = options.store

    # PyTorch keeps all of these in the C++ backends of a group, and this one has none.

    def getBackendName(self) -> str:
        return NAME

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

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout.total_seconds()
        self._timeout_ms = _arguments.milliseconds(self._timeout)

    def shutdown(self) -> None:
        _world.leave(self._group, False)

    def abort(self) -> None:
        _world.leave(self._group, True)

    def _each(self, tensors: Tensors) -> Tensors:
        if len(tensors) != self._group.size:
            raise Invalid(f"the list has {len(tensors)} tensors for {self._group.size} ranks")
        return tensors

    def _reduce_in_place(self, tensors: Tensors, opts: Any) -> Work | None:
        """The usual call, of one tensor that needs no copy, in the fewest steps. Else None."""
        if type(opts) is not dist.AllreduceOptions or type(tensors[0]) not in _staging.PLAIN:
            return None
        group, op = self._group, _PLAIN_OPS.get(hash(opts.reduceOp))
        node = group.node
        buffer = _native.try_tensor(tensors[0], node._gpu)
        if op is None or buffer is None or buffer.dtype not in _REDUCED_CODES:
            return None
        if opts.asyncOp:
            work = Work(tensors, self._timeout)
            work._tasks.append(group._post(_ALL_REDUCE, buffer.size, buffer, buffer, None, op))
            return work
        code, stream = _arguments.op_code(op), _arrays.stream_handle(None, buffer.gpu)
        node._native.all_reduce_now(
            group._handle, code, buffer, stream, self._timeout_ms, node._running
        )
        return _FINISHED

    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        tensors = tensors if isinstance(tensors, list) else [tensors]
        if len(tensors) == 1 and (work := self._reduce_in_place(tensors, opts)) is not None:
            return work
        work = Work(tensors, self._timeout)
        for tensor in tensors:
            terms, result, op = _reduction(work, [tensor], tensor, opts)
            out = None if result is terms else result
            work._tasks.append(self._group.all_reduce(terms, op, out=out))
        return work

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        work, tensor = Work(tensors, self._timeout), _only(tensors)
        self._reduce(work, tensor, tensor, opts.rootRank, opts)
        return work

    def _reduce(self, work: Work, tensor: Tensor, output: Tensor, root: int, opts: Any) -> None:
        mine = output if root == self._group.index else None
        terms, result, op = _reduction(work, [tensor], mine, opts)
        work._tasks.append(self._group.reduce(terms, root, op, out=result))

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        work, output, parts = Work(outputs, self._timeout), _only(outputs), _only(inputs)
        if _is_even(self._each(parts)):
            work._tasks.append(self._group.reduce_scatter(*_reduction(work, parts, output, opts)))
        else:
            for root, part in enumerate(parts):
                self._reduce(work, part, output, root, opts)
        return work

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        work = Work(outputs, self._timeout)
        for output, whole in zip(outputs, inputs, strict=True):
            work._tasks.append(self._group.reduce_scatter(*_reduction(work, [whole], output, opts)))
        return work

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [whole], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        work, tensor = Work(tensors, self._timeout), _only(tensors)
        root = 0 if opts is None else opts.rootRank
        array = _given([tensor]) if root == self._group.index else _taken(work, [tensor])
        work._tasks.append(self._group.broadcast(array, root))
        return work

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        work = Work([part for parts in outputs for part in parts], self._timeout)
        for parts, mine in zip(outputs, inputs, strict=True):
            given = _given([mine])
            if _is_even(self._each(parts)):
                work._tasks.append(self._group.all_gather(given, _taken(work, parts)))
            else:
                self._exchange(work, parts, [mine] * len(parts))
        return work

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        return self.allgather([list(parts) for parts in zip(*outputs, strict=True)], inputs)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        work = Work(outputs, self._timeout)
        for whole, mine in zip(outputs, inputs, strict=True):
            work._tasks.append(self._group.all_gather(_given([mine]), _taken(work, [whole])))
        return work

    def all_gather_single(self, whole: Tensor, mine: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([whole], [mine])

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = self._each(_only(outputs)) if opts.rootRank == self._group.index else []
        work = Work(parts, self._timeout)
        taken = _taken(work, parts) if parts else None
        work._tasks.append(self._group.gather(_given([_only(inputs)]), taken, opts.rootRank))
        return work

    def gather_single(self, whole: Tensor, mine: Tensor, opts: Any) -> Work:
        work, root = Work([whole], self._timeout), opts.rootRank
        taken = _taken(work, [whole]) if root == self._group.index else None
        work._tasks.append(self._group.gather(_given([mine]), taken, root))
        return work

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        work, root = Work(outputs, self._timeout), opts.rootRank
        given = _given(self._each(_only(inputs))) if root == self._group.index else None
        work._tasks.append(self._group.scatter(given, _taken(work, [_only(outputs)]), root))
        return work

    def _exchange(self, work: Work, outputs: Tensors, inputs: Tensors) -> None:
        given, taken = _given(self._each(inputs)), _taken(work, self._each(outputs))
        sent = [tensor.nbytes // given.itemsize for tensor in inputs]
        received = [tensor.nbytes // taken.itemsize for tensor in outputs]
        work._tasks.append(self._group.all_to_all(given, taken, sent, received))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        work = Work(outputs, self._timeout)
        self._exchange(work, outputs, inputs)
        return work

    def _counts(self, tensor: Tensor, array: Tensor, rows: list[int]) -> list[int]:
        size = self._group.size
        row = math.prod(tensor.shape[1:]) * tensor.itemsize // array.itemsize
        return [count * row for count in rows or [len(tensor) // size] * size]

    def alltoall_base(
        self, output: Tensor, whole: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        work = Work([output], self._timeout)
        given, taken = _given([whole]), _taken(work, [output])
        counts = []
        if sent or received:
            counts = [self._counts(whole, given, sent), self._counts(output, taken, received)]
        work._tasks.append(self._group.all_to_all(given, taken, *counts))
        return work

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        work = Work(tensors, self._timeout)
        work._tasks.append(self._group.send(_given([_only(tensors)]), peer))
        return work

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        work = Work(tensors, self._timeout)
        work._tasks.append(self._group.receive(_taken(work, [_only(tensors)]), peer))
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise Invalid("shardvan cannot receive from any rank; name the sender with src")

    def barrier(self, opts: Any = None) -> Work:
        work = Work([], self._timeout)
        work._tasks.append(self._group.barrier())
        return work

    # The same calls, as other releases and callers spell them.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    all_to_all_single = alltoall_base


def register() -> None:
    dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
