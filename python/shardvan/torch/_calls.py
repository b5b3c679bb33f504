"""The calls of torch.distributed over a `Group`, for `_backend` and `_process_group`. The names of
the methods and of their arguments are PyTorch's.

Each method checks its arguments and stages its tensors at once, and leaves the posting to `_order`,
or for CUDA tensors to `_streams`.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from .. import _arguments, _arrays, _clock, _native
from .._arrays import Stream
from .._errors import Cancelled, Closed, Invalid
from .._group import _ALL_REDUCE, Group
from .._task import Task
from . import _order, _pytorch, _shapes, _staging, _world
from ._order import COLLECTIVES, Call, Lane, Messages, Post
from ._reduction import PLAIN_OPS, Reduction
from ._shapes import only
from ._sparse import SparseReduction
from ._staging import Staging
from ._stream_work import BarrierWork, StreamWork
from ._streams import Streams, refuse_capture
from ._work import Work, Works

NAME = "shardvan"
_REDUCED_CODES = {_arrays.dtype_code(dtype) for dtype in _staging.REDUCED}
_NO_TIMEOUT = dist.AllreduceOptions().timeout
_HAS_CONFIG = hasattr(dist.AllreduceOptions, "config")
_FINISHED = Work(None, [], 0)
Tensors = list[Tensor]


def _seconds(timeout: timedelta) -> float:
    if not isinstance(timeout, timedelta) or timeout <= timedelta(0):
        raise Invalid(f"the timeout is {timeout!r}; it must be a timedelta of more than 0")
    return timeout.total_seconds()


def _check_config(opts: Any) -> None:
    if _HAS_CONFIG and getattr(opts, "config", None) is not None:
        raise Invalid("a call's config is for NCCL; shardvan takes none")


def join(options: Any, backend_options: Any) -> Group:
    """Open the group that `init_process_group` or `new_group` asks for."""
    if backend_options is not None:
        raise Invalid("shardvan takes no pg_options; its settings are the SHARDVAN_ variables")
    if getattr(options, "enable_reconfigure", False):
        raise Invalid("a shardvan group cannot be reconfigured; leave out enable_reconfigure")
    _seconds(options.timeout)
    device = _pytorch.argument("_new_process_group_helper", "device_id")
    index, size, ranks = options.group_rank, options.group_size, options.global_ranks_in_group
    return _world.join(options.store, index, size, ranks, options.timeout, device)


@_pytorch.untraced
class Calls:
    """A class derives from this and from one of PyTorch's, whose methods these then replace."""

    supports_coalescing = supports_time_estimate = False
    options = None
    _streams: Streams | None = None  # once the group has used CUDA
    _coalesced: list[Work] | None = None  # within a coalescing manager's block

    def __init__(self, group: Group, timeout: timedelta) -> None:
        self._group, self._order = group, _order.Order()
        self._collectives = 0  # started so far
        self.set_timeout(timeout)

    def getBackendName(self) -> str:
        return NAME

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    # A group needs no preparation, and nothing of the ranks that are not in it.

    def _set_sequence_number_for_group(self) -> None:
        pass

    def eager_connect_single_device(self, device: torch.device) -> None:
        pass

    def perform_nocolor_split(self, device: torch.device) -> None:
        pass

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = _seconds(timeout)
        self._timeout_ms = _arguments.milliseconds(self._timeout)
        if self._streams is not None:
            self._streams.set_timeout(self._timeout)

    def shutdown(self) -> None:
        self._close(False, "the process group has been destroyed")

    def abort(self) -> None:
        self._close(True, "the process group has been aborted")

    def _close(self, failing: bool, why: str) -> None:
        if self._streams is not None:
            self._streams.close(failing, why)
        self._order.close(why)
        _world.leave(self._group, failing)

    def start_coalescing(self, device: torch.device | None = None) -> None:
        """Calls gain nothing from being posted together, so this only gathers their handles."""
        self._coalesced = []

    def end_coalescing(self, device: torch.device | None = None) -> Works:
        works, self._coalesced = self._coalesced, None
        return Works(works or [])

    def _seconds_for(self, opts: Any) -> tuple[float, bool]:
        """A call's timeout, and whether that is its own."""
        if opts is None or opts.timeout == _NO_TIMEOUT:
            return self._timeout, False
        return _seconds(opts.timeout), True

    def _start(
        self,
        name: str,
        staging: Staging,
        posts: list[Post],
        outputs: Sequence[Tensor],
        opts: Any,
        lane: Lane = COLLECTIVES,
    ) -> Work:
        """Start a call, and obey the options that all calls have. The name is for the profiler."""
        _check_config(opts)
        seconds, is_own = self._seconds_for(opts)
        if staging.is_meta:
            return Work(None, list(outputs), seconds)
        is_async = opts is None or opts.asyncOp
        if staging.is_cuda and self._group.node._gpu != _arrays.HOST:
            self._order.await_turn(lane, seconds)
            streams = self._streams or self._open_streams()
            enqueued = streams.start(lane, staging, posts, seconds, is_async)
            work: Work = StreamWork(streams, enqueued, list(outputs), is_own)
        else:
            work = Work(self._order.start(lane, staging, posts), list(outputs), seconds, is_own)
        return self._started(name, work, lane, is_async)

    def _open_streams(self) -> Streams:
        self._streams = Streams(self._group, self._order, self._timeout)
        return self._streams

    def _started(self, name: str, work: Work, lane: Lane, is_async: bool) -> Work:
        self._collectives += lane is COLLECTIVES
        if profiler._is_profiler_enabled:
            work.trace(f"{NAME}:{name}")
        if not is_async:
            work.wait()
        elif self._coalesced is not None:
            self._coalesced.append(work)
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
        group, op = self._group, PLAIN_OPS.get(hash(opts.reduceOp))
        if (
            op is None
            or type(tensor) not in _staging.PLAIN
            or _order.hidden
            or self._order.refusals
            or self._coalesced is not None
            or profiler._is_profiler_enabled
            or opts.timeout != _NO_TIMEOUT
            or (_HAS_CONFIG and opts.config is not None)
        ):
            return None
        node = group.node
        buffer = _native.try_tensor(tensor, node._gpu)
        if buffer is None or buffer.dtype not in _REDUCED_CODES:
            return None
        self._collectives += 1
        if buffer.gpu != _arrays.HOST:
            streams = self._streams or self._open_streams()
            if group._size == 1 and streams.can_skip(tensor):
                work = Work(None, [tensor], self._timeout)
                work._future = streams.future_of_stream([tensor]) if opts.asyncOp else None
                return work
            post = partial(group._post, _ALL_REDUCE, buffer.size, buffer, buffer, op=op)
            call = streams.start(COLLECTIVES, Staging(tensor), [post], self._timeout, opts.asyncOp)
            return StreamWork(streams, call, [tensor], False)
        if opts.asyncOp:
            task = group._post(_ALL_REDUCE, buffer.size, buffer, buffer, None, op)
            return Work(self._order.adopt(task, Staging(tensor)), [tensor], self._timeout)
        code = _arguments.op_code(op)
        try:
            node._native.all_reduce_now(group._handle, code, buffer, self._timeout_ms)
        except Cancelled:
            if self._order.why_closed is not None:
                raise Closed(self._order.why_closed) from None
            raise
        return _FINISHED

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        if (tensor := only(tensors)).is_sparse:
            sparse = SparseReduction(self._group, tensor, Reduction(opts))
            return self._start("all_reduce", sparse, sparse.posts, tensors, opts)
        if opts is not None and (work := self._reduce_in_place(tensor, opts)) is not None:
            return work
        return self.allreduce_coalesced(tensors, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, reduction, posts = Staging(), Reduction(opts), list[Post]()
        for tensor in tensors:
            terms, result, op = reduction.stage(staging, [tensor], tensor)
            out = None if result is terms else result
            posts.append(partial(self._group.all_reduce, terms, op, out=out))
        return self._start("all_reduce", staging, posts, tensors, opts)

    def _reduce(self, staging: Staging, term: Tensor, output: Tensor, root: int, opts: Any) -> Post:
        mine = output if root == self._group.index else None
        terms, result, op = Reduction(opts).stage(staging, [term], mine)
        return partial(self._group.reduce, terms, root, op, out=result)

    def _reduce_scatter(
        self, staging: Staging, terms: Sequence[Tensor], output: Tensor, opts: Any
    ) -> Post:
        return partial(self._group.reduce_scatter, *Reduction(opts).stage(staging, terms, output))

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, tensor = Staging(), only(tensors)
        post = self._reduce(staging, tensor, tensor, self._root(opts), opts)
        return self._start("reduce", staging, [post], tensors, opts)

    def reduce_scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        staging, output, parts = Staging(), only(output_tensors), self._each(only(input_tensors))
        _shapes.check_alike(output, parts[self._group.index])
        if _shapes.is_even(parts):
            posts = [self._reduce_scatter(staging, parts, output, opts)]
        else:
            posts = [self._reduce(staging, part, output, i, opts) for i, part in enumerate(parts)]
        return self._start("reduce_scatter", staging, posts, output_tensors, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        staging = Staging()
        posts = [
            self._reduce_scatter(staging, [whole], output, opts)
            for output, whole in _shapes.pairs(outputs, inputs)
        ]
        return self._start("reduce_scatter", staging, posts, outputs, opts)

    def reduce_scatter_single(
        self, outputTensor: Tensor, inputTensor: Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([outputTensor], [inputTensor], opts)

    def broadcast(self, tensors: Tensors, opts: Any = None) -> Work:
        staging, tensor, root = Staging(), only(tensors), self._root(opts)
        array = staging.given([tensor]) if root == self._group.index else staging.taken([tensor])
        return self._start(
            "broadcast", staging, [partial(self._group.broadcast, array, root)], tensors, opts
        )

    def _allgather(self, outputs: Sequence[Sequence[Tensor]], inputs: Tensors, opts: Any) -> Work:
        staging, posts = Staging(), list[Post]()
        for parts, mine in _shapes.pairs(outputs, inputs):
            _shapes.check_alike(self._each(parts)[self._group.index], mine)
            if _shapes.is_even(parts):
                given, taken = staging.given([mine]), staging.taken(parts)
                posts.append(partial(self._group.all_gather, given, taken))
            else:
                posts.append(self._exchange(staging, parts, [mine] * len(parts)))
        return self._start(
            "all_gather", staging, posts, [part for parts in outputs for part in parts], opts
        )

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
        return self._start("all_gather", staging, posts, outputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def _gather(self, outputs: Sequence[Tensor], mine: Tensor, root: int, opts: Any) -> Work:
        staging = Staging()
        given, taken = staging.given([mine]), staging.taken(outputs) if outputs else None
        return self._start(
            "gather", staging, [partial(self._group.gather, given, taken, root)], outputs, opts
        )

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

    def scatter(
        self, output_tensors: Tensors, input_tensors: list[Tensors], opts: Any = None
    ) -> Work:
        staging, output, root = Staging(), only(output_tensors), self._root(opts)
        parts = self._root_list(input_tensors, root)
        for part in parts:
            _shapes.check_alike(output, part)
        given, taken = staging.given(parts) if parts else None, staging.taken([output])
        post = partial(self._group.scatter, given, taken, root)
        return self._start("scatter", staging, [post], output_tensors, opts)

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
        return self._start("all_to_all", staging, [post], output_tensors, opts)

    def all_to_all_single(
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
        return self._start("all_to_all", staging, [post], [output], opts)

    def _lane(self, are_sends: bool, peer: int | None, tag: int) -> Messages:
        if peer is not None:
            peer = _arguments.integer(peer, "the peer", 0, self._group.size - 1)
        return Messages(are_sends, peer, _arguments.integer(tag, "the tag"))

    def send(self, tensors: Tensors, dstRank: int, tag: int = 0) -> Work:
        staging, lane = Staging(), self._lane(True, dstRank, tag)
        post = partial(self._group.send, staging.given([only(tensors)]), dstRank, tag=tag)
        return self._start("send", staging, [post], tensors, None, lane)

    def recv(self, tensors: Tensors, srcRank: int | None, tag: int = 0) -> Work:
        staging, lane, posted = Staging(), self._lane(False, srcRank, tag), list[Task]()
        taken = staging.taken([only(tensors)])

        def post(stream: Stream = None) -> Task:
            posted.append(self._group.receive(taken, srcRank, tag=tag, stream=stream))
            return posted[0]

        work = self._start("recv", staging, [post], tensors, None, lane)
        work.receives = posted
        return work

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    def _post_barrier(self) -> Call:
        try:
            return self._order.start(COLLECTIVES, Staging(), [self._group.barrier], True)
        except Cancelled as error:
            raise error if self._streams is None else self._streams.reported(error) from None

    def barrier(self, opts: Any = None) -> Work:
        """It follows the current stream if the group has used CUDA; any `device_ids` will do."""
        _check_config(opts)
        seconds, is_own = self._seconds_for(opts)
        is_async = opts is None or opts.asyncOp
        if (streams := self._streams) is None:
            work = Work(self._post_barrier(), [], seconds, is_own)
        else:
            refuse_capture("a barrier")
            events = streams.mark_all()
            if not is_async:  # so that no peer goes on before this rank's stream has got here
                streams.await_collectives(_clock.now() + seconds)
                events[0].synchronize()
            work = BarrierWork(self._post_barrier(), events, seconds, is_own)
        return self._started("barrier", work, COLLECTIVES, is_async)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """It is not cancelled at its timeout, so that each rank that waits can list the late."""
        self.barrier().wait(timedelta(seconds=self._seconds_for(opts)[0]))
