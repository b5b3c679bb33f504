"""A torch.distributed process group over a `Group`. The names of the methods and of their
arguments are PyTorch's.

Each method checks its arguments and stages its tensors at once, and leaves the posting to `_order`.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _arguments, _arrays, _native
from .._arguments import Op
from .._errors import Cancelled, Closed, Invalid
from .._group import _ALL_REDUCE
from . import _order, _overloads, _pytorch, _shapes, _staging, _world
from ._order import COLLECTIVES, Post
from ._overloads import accepting
from ._shapes import only
from ._staging import Staging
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
_NO_TIMEOUT = dist.AllreduceOptions().timeout
_HAS_CONFIG = hasattr(dist.AllreduceOptions, "config")
_FINISHED = Work(None, [], 0)
_Base: Any = dist.ProcessGroup  # whose overloads differ from release to release
Tensors = list[Tensor]


def _reduction(
    staging: Staging, inputs: Sequence[Tensor], output: Tensor | None, opts: Any
) -> tuple[Tensor, Tensor | None, Op]:
    """The terms, the place for the result if this rank gets it, and the op."""
    kind, factor = (dist.ReduceOp.SUM, None) if opts is None else opts.reduceOp.__getstate__()
    op, dtype = _OPS.get(kind.value), inputs[0].dtype
    if op is None:
        raise Invalid(f"shardvan has no {kind.name}; it has {', '.join(_NAMES)}")
    if output is not None:
        _shapes.check_dtype(output, inputs[0])
    if (
        (dtype is torch.bool and op == "avg")
        or (dtype.is_complex and op not in ("sum", "avg"))
        or (factor is not None and not dtype.is_floating_point and not dtype.is_complex)
    ):
        raise Invalid(f"{kind.name} has no meaning for {dtype}")
    wide = _staging.reduced_as(dtype)
    terms = staging.source(inputs, wide, factor)
    result = None if output is None else staging.target([output], wide)
    if dtype.is_complex:
        terms = torch.view_as_real(terms)
        result = None if result is None else torch.view_as_real(result)
    return terms, result, op


def _seconds(timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise Invalid(f"the timeout is {timeout!r}; it must be a timedelta of more than 0")
    return timeout.total_seconds()


@_pytorch.untraced
class ProcessGroup(_Base):  # type: ignore[misc]
    """What `init_process_group` and `new_group` return."""

    supports_splitting = supports_coalescing = supports_time_estimate = False

    def __init__(self, options: Any, backend_options: Any) -> None:
        index, size = options.group_rank, options.group_size
        super().__init__(index, size)
        if backend_options is not None:
            raise Invalid("shardvan takes no pg_options; its settings are the SHARDVAN_ variables")
        if getattr(options, "enable_reconfigure", False):
            raise Invalid("a shardvan group cannot be reconfigured; leave out enable_reconfigure")
        self.set_timeout(options.timeout)
        self._name, self._description = options.group_id, ""
        self._store, self._order = options.store, _order.Order()
        device = _pytorch.argument("_new_process_group_helper", "device_id")
        ranks = options.global_ranks_in_group
        self._group = _world.join(options.store, index, size, ranks, options.timeout, device)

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
        self._timeout = _seconds(timeout)
        self._timeout_ms = _arguments.milliseconds(self._timeout)

    def shutdown(self) -> None:
        self._order.close("the process group has been destroyed")
        _world.leave(self._group, False)

    def abort(self) -> None:
        self._order.close("the process group has been aborted")
        _world.leave(self._group, True)

    def _start(
        self,
        staging: Staging,
        posts: list[Post],
        outputs: Sequence[Tensor],
        opts: Any,
        lane: Hashable = COLLECTIVES,
        is_barrier: bool = False,
    ) -> Work:
        """Start a call, and obey the options that all calls have."""
        if getattr(opts, "config", None) is not None:
            raise Invalid("a call's config is for NCCL; shardvan takes none")
        is_own = opts is not None and opts.timeout != _NO_TIMEOUT
        seconds = _seconds(opts.timeout) if is_own else self._timeout
        call = self._order.start(lane, staging, posts, is_barrier)
        work = Work(call, list(outputs), seconds, is_own)
        if opts is not None and not opts.asyncOp:
            work.wait()
        return work

    def _each(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return _shapes.one_for_each(tensors, self._group.size)

    def _root(self, opts: Any) -> int:
        if getattr(opts, "rootTensor", 0) != 0:
            raise Invalid(f"rootTensor is {opts.rootTensor}, but a call has one tensor")
        root = 0 if opts is None else opts.rootRank
        return _arguments.integer(root, "the root", 0, self._group.size - 1)

    def _root_list(self, lists: list[Tensors], root: int) -> Sequence[Tensor]:
        """The list of a gather or a scatter, which only the root has."""
        if root == self._group.index:
            return self._each(only(lists))
        if any(len(tensors) > 0 for tensors in lists):
            raise Invalid(f"only the root, {root}, gives a list of tensors")
        return []

    def _reduce_in_place(self, tensor: Tensor, opts: Any) -> Work | None:
        """The usual call, of one tensor that needs no copy, in the fewest steps. Else None."""
        group, op = self._group, _PLAIN_OPS.get(hash(opts.reduceOp))
        node = group.node
        buffer = _native.try_tensor(tensor, node._gpu) if type(tensor) in _staging.PLAIN else None
        if op is None or buffer is None or buffer.dtype not in _REDUCED_CODES:
            return None
        if (
            _order.hidden
            or self._order.refusals
            or opts.timeout != _NO_TIMEOUT
            or (_HAS_CONFIG and opts.config is not None)
        ):
            post = partial(group._post, _ALL_REDUCE, buffer.size, buffer, buffer, None, op)
            return self._start(Staging(tensor), [post], [tensor], opts)
        if opts.asyncOp:
            task = group._post(_ALL_REDUCE, buffer.size, buffer, buffer, None, op)
            return Work(self._order.adopt(task, Staging(tensor)), [tensor], self._timeout)
        code, stream = _arguments.op_code(op), _arrays.stream_handle(None, buffer.gpu)
        try:
            node._native.all_reduce_now(group._handle, code, buffer, stream, self._timeout_ms)
        except Cancelled:
            if self._order.why_closed is not None:
                raise Closed(self._order.why_closed) from None
            raise
        return _FINISHED

    def allreduce(self, *given: Any, **named: Any) -> Work:
        if len(given) == 2 and type(given[1]) is dist.AllreduceOptions and not named:
            tensors, opts = given
            is_one = type(tensors) is list and len(tensors) == 1
            if is_one and (work := self._reduce_in_place(tensors[0], opts)) is not None:
                return work
        general: Work = self._allreduce(*given, **named)
        return general

    @accepting(_overloads.allreduce_list, _overloads.allreduce)
    def _allreduce(self, tensors: Tensors | Tensor, opts: Any) -> Work:
        tensor = tensors if isinstance(tensors, Tensor) else only(tensors)
        return self.allreduce_coalesced([tensor], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, posts = Staging(), list[Post]()
        for tensor in tensors:
            terms, result, op = _reduction(staging, [tensor], tensor, opts)
            out = None if result is terms else result
            posts.append(partial(self._group.all_reduce, terms, op, out=out))
        return self._start(staging, posts, tensors, opts)

    def _reduce(self, staging: Staging, term: Tensor, output: Tensor, root: int, opts: Any) -> Post:
        mine = output if root == self._group.index else None
        terms, result, op = _reduction(staging, [term], mine, opts)
        return partial(self._group.reduce, terms, root, op, out=result)

    @accepting(_overloads.reduce)
    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, tensor = Staging(), only(tensors)
        post = self._reduce(staging, tensor, tensor, self._root(opts), opts)
        return self._start(staging, [post], tensors, opts)

    @accepting(_overloads.reduce_scatter)
    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        staging, output, parts = Staging(), only(output_tensors), self._each(only(input_tensors))
        _shapes.check_alike(output, parts[self._group.index])
        posts: list[Post]
        if _shapes.is_even(parts):
            posts = [partial(self._group.reduce_scatter, *_reduction(staging, parts, output, opts))]
        else:
            posts = [self._reduce(staging, part, output, i, opts) for i, part in enumerate(parts)]
        return self._start(staging, posts, output_tensors, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        staging = Staging()
        posts: list[Post] = [
            partial(self._group.reduce_scatter, *_reduction(staging, [whole], output, opts))
            for output, whole in _shapes.pairs(outputs, inputs)
        ]
        return self._start(staging, posts, outputs, opts)

    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    @accepting(_overloads.broadcast)
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, tensor, root = Staging(), only(tensors), self._root(opts)
        array = staging.given([tensor]) if root == self._group.index else staging.taken([tensor])
        return self._start(staging, [partial(self._group.broadcast, array, root)], tensors, opts)

    def _allgather(self, outputs: Sequence[Sequence[Tensor]], inputs: Tensors, opts: Any) -> Work:
        staging, posts = Staging(), list[Post]()
        for parts, mine in _shapes.pairs(outputs, inputs):
            _shapes.check_alike(self._each(parts)[self._group.index], mine)
            if _shapes.is_even(parts):
                given, taken = staging.given([mine]), staging.taken(parts)
                posts.append(partial(self._group.all_gather, given, taken))
            else:
                posts.append(self._exchange(staging, parts, [mine] * len(parts)))
        return self._start(staging, posts, [part for parts in outputs for part in parts], opts)

    @accepting(_overloads.allgather)
    def allgather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Work:
        return self._allgather([only(output_tensors)], [only(input_tensors)], opts)

    def allgather_coalesced(
        self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None
    ) -> Work:
        for outputs in _shapes.one_for_each(output_lists, self._group.size):
            _shapes.pairs(outputs, input_list)
        return self._allgather(list(zip(*output_lists, strict=True)), input_list, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        staging, posts = Staging(), list[Post]()
        for whole, mine in _shapes.pairs(outputs, inputs):
            _shapes.check_dtype(whole, mine)
            given, taken = staging.given([mine]), staging.taken([whole])
            posts.append(partial(self._group.all_gather, given, taken))
        return self._start(staging, posts, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def _gather(self, outputs: Sequence[Tensor], mine: Tensor, root: int, opts: Any) -> Work:
        staging = Staging()
        given, taken = staging.given([mine]), staging.taken(outputs) if outputs else None
        return self._start(
            staging, [partial(self._group.gather, given, taken, root)], outputs, opts
        )

    @accepting(_overloads.gather)
    def gather(
        self, output_tensors: list[Tensors], input_tensors: Tensors, opts: Any = None
    ) -> Work:
        mine, root = only(input_tensors), self._root(opts)
        parts = self._root_list(output_tensors, root)
        for part in parts:
            _shapes.check_alike(part, mine)
        return self._gather(parts, mine, root, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        if (root := self._root(opts)) != self._group.index:
            return self._gather([], input, root, opts)
        _shapes.check_dtype(output, input)
        return self._gather([output], input, root, opts)

    @accepting(_overloads.scatter)
    def scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        staging, output, root = Staging(), only(output_tensors), self._root(opts)
        parts = self._root_list(input_tensors, root)
        for part in parts:
            _shapes.check_alike(output, part)
        given, taken = staging.given(parts) if parts else None, staging.taken([output])
        post = partial(self._group.scatter, given, taken, root)
        return self._start(staging, [post], output_tensors, opts)

    def _exchange(
        self, staging: Staging, outputs: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Post:
        given, taken = staging.given(inputs), staging.taken(outputs)
        sent = [tensor.nbytes // given.itemsize for tensor in inputs]
        received = [tensor.nbytes // taken.itemsize for tensor in outputs]
        return partial(self._group.all_to_all, given, taken, sent, received)

    def alltoall(self, output_tensors: Tensors, input_tensors: Tensors, opts: Any = None) -> Work:
        staging, index = Staging(), self._group.index
        _shapes.check_alike(self._each(output_tensors)[index], self._each(input_tensors)[index])
        post = self._exchange(staging, output_tensors, input_tensors)
        return self._start(staging, [post], output_tensors, opts)

    @accepting(_overloads.alltoall_base)
    def alltoall_base(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        opts: Any = None,
    ) -> Work:
        _shapes.check_dtype(output, input)
        sent = _shapes.split_bytes(input, input_split_sizes, self._group.size, "input")
        received = _shapes.split_bytes(output, output_split_sizes, self._group.size, "output")
        staging, counts = Staging(), []
        given, taken = staging.given([input]), staging.taken([output])
        if input_split_sizes or output_split_sizes:
            counts = [[part // given.itemsize for part in parts] for parts in (sent, received)]
        post = partial(self._group.all_to_all, given, taken, *counts)
        return self._start(staging, [post], [output], opts)

    def _lane(self, direction: str, peer: int, tag: int) -> Hashable:
        peer = _arguments.integer(peer, "the peer", 0, self._group.size - 1)
        return direction, peer, _arguments.integer(tag, "the tag")

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        staging, lane = Staging(), self._lane("to", dstRank, tag)
        post = partial(self._group.send, staging.given([only(tensors)]), dstRank, tag=tag)
        return self._start(staging, [post], tensors, None, lane)

    def recv(self, tensors: Tensors, srcRank: int, tag: int = 0) -> Work:
        staging, lane = Staging(), self._lane("from", srcRank, tag)
        post = partial(self._group.receive, staging.taken([only(tensors)]), srcRank, tag=tag)
        return self._start(staging, [post], tensors, None, lane)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> NoReturn:
        raise Invalid("shardvan cannot receive from any rank; name the sender with src")

    @accepting(_overloads.barrier)
    def barrier(self, opts: Any) -> Work:
        """It uses no device, so any `device_ids` will do."""
        return self._start(Staging(), [self._group.barrier], [], opts, is_barrier=True)

    # The same calls, as other releases and callers spell them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    gather_into_tensor = gather_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    all_to_all_single = alltoall_base


def _obey_set_pg_timeout() -> None:
    """In releases without `dist.set_timeout`, its forerunner knows only gloo and NCCL."""
    usual = dist.distributed_c10d._set_pg_timeout

    @functools.wraps(usual)
    def set_pg_timeout(timeout: timedelta, group: Any = None) -> None:
        if isinstance(chosen := group or dist.group.WORLD, ProcessGroup):
            chosen.set_timeout(timeout)
        else:
            usual(timeout, group)

    dist.distributed_c10d._set_pg_timeout = set_pg_timeout


def register() -> None:
    dist.Backend.register_backend(NAME, ProcessGroup, extended_api=True, devices=["cpu", "cuda"])
    if not hasattr(dist, "set_timeout"):
        _obey_set_pg_timeout()
