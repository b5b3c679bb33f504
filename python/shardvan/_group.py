"""Collectives among an ordered subset of the workers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from . import _arguments, _arrays, _native
from ._arguments import Op
from ._arrays import Array, Stream
from ._errors import Closed, Invalid
from ._task import Task

if TYPE_CHECKING:
    from ._node import Node

(
    _ALL_REDUCE,
    _REDUCE_SCATTER,
    _ALL_GATHER,
    _ALL_TO_ALL,
    _ALL_TO_ALL_V,
    _BROADCAST,
    _REDUCE,
    _SCATTER,
    _GATHER,
    _SEND,
    _RECEIVE,
    _BARRIER,
) = range(12)
_ANY_MEMBER = -0x7FFFFFFF


class Enqueue:
    """A `stream` for the PyTorch backend, which keeps the task and its arrays alive by itself."""

    __slots__ = ("cuda_stream", "ends_on")
    ENDS_ON_HOST, ENDS_ON_CALLER_STREAM, ENDS_ON_GROUP_STREAM = range(3)

    def __init__(self, cuda_stream: int, ends_on: int) -> None:
        self.cuda_stream, self.ends_on = cuda_stream, ends_on


def _expect(name: str, buffer: _native.Buffer | None, elements: int) -> None:
    if buffer is not None and buffer.size != elements:
        raise Invalid(f"{name} has {buffer.size} elements, but must have {elements}")


def _tag(tag: int) -> int:
    return _arguments.size(tag, "the tag")


class Group:
    """Workers that run collectives together. `Node.group` opens one.

    Members post them in the same order, and they take effect in that order.
    Roots and peers are named by their index in the group.
    An input and an output are apart, or the smaller lies at this member's place in the larger.
    GPU arrays are used after the work now on `stream`, by default PyTorch's current one.
    """

    def __init__(self, node: Node, ranks: Iterable[int] | None) -> None:
        listed = _arguments.ranks(ranks)
        self._handle, self._size, self._index = node._native.open_group(listed)
        self.node = node
        self.ranks = tuple(range(node.size) if listed is None else listed)

    @property
    def size(self) -> int:
        """How many members it has."""
        return self._size

    @property
    def index(self) -> int:
        """This worker's place in `ranks`."""
        return self._index

    @property
    def stream(self) -> int:
        """The group's own cudaStream_t, which can be made to wait for its tasks."""
        return self.node._native.group_stream(self._handle)

    def set_timeout(self, timeout: float | None) -> None:
        """Give the group's waits and streams these seconds in place of the node's; or None."""
        timeout_ms = 0 if timeout is None else _arguments.milliseconds(timeout)
        self.node._native.set_group_timeout(self._handle, timeout_ms)

    def close(self) -> None:
        """Cancel this worker's tasks in the group, wait until they have ended, and free the group.

        No member waits for another, and any thread may call it. Later calls raise `Closed`.
        """
        with suppress(Closed):
            self.node._native.close_group(self._handle)

    def _abort(self) -> None:
        """As `close`, but the group's stream lives on."""
        with suppress(Closed):
            self.node._native.abort_group(self._handle)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _input(self, array: Array) -> _native.Buffer:
        return _native.borrow(array, "the input", False, self.node._gpu)

    def _output(self, array: Array) -> _native.Buffer:
        return _native.borrow(array, "the output", True, self.node._gpu)

    def _is(self, root: int) -> bool:
        return _arguments.integer(root, "the root", 0, self.size - 1) == self.index

    def _post(
        self,
        kind: int,
        count: int,
        source: _native.Buffer | None,
        out: _native.Buffer | None,
        stream: Stream,
        op: Op = "sum",
        peer: int = 0,
        counts: tuple[Sequence[int], Sequence[int]] | tuple[None, None] = (None, None),
        tag: int = 0,
    ) -> Task:
        if source is not None and out is not None and source is not out:
            if source.dtype != out.dtype:
                names = [_arrays.DTYPE_NAMES[buffer.dtype] for buffer in (out, source)]
                raise Invalid(f"the output has dtype {names[0]}, but the input has {names[1]}")
            if source.gpu != out.gpu:
                raise Invalid("the input and the output are on different devices")
        node, code, (sent, received) = self.node, _arguments.op_code(op), counts
        if type(stream) is Enqueue:
            handle, ends_on, arrays = stream.cuda_stream, stream.ends_on, None
        else:
            either = source or out
            handle = 0 if either is None else _arrays.stream_handle(stream, either.gpu)
            ends_on, arrays = Enqueue.ENDS_ON_HOST, (source, out)
        native = node._native.post_collective(
            self._handle, kind, code, peer, count, source, out, sent, received, handle, tag, ends_on
        )
        return Task(node._running, native, arrays, 0, arrays is not None)

    def all_reduce(
        self, array: Array, op: Op = "sum", *, out: Array = None, stream: Stream = None
    ) -> Task:
        """Give every member the reduction of all arrays: in `out`, or else in place."""
        given = taken = self._output(array if out is None else out)
        if out is not None:
            given = self._input(array)
            _expect("the output", taken, given.size)
        return self._post(_ALL_REDUCE, given.size, given, taken, stream, op)

    def reduce_scatter(
        self, array: Array, out: Array, op: Op = "sum", *, stream: Stream = None
    ) -> Task:
        """Give member i the i-th of the reduction's equal parts."""
        given, taken = self._input(array), self._output(out)
        _expect("the input", given, taken.size * self.size)
        return self._post(_REDUCE_SCATTER, taken.size, given, taken, stream, op)

    def all_gather(self, array: Array, out: Array, *, stream: Stream = None) -> Task:
        """Give every member all arrays, end to end."""
        given, taken = self._input(array), self._output(out)
        _expect("the output", taken, given.size * self.size)
        return self._post(_ALL_GATHER, given.size, given, taken, stream)

    def all_to_all(
        self,
        array: Array,
        out: Array,
        in_counts: Sequence[int] | None = None,
        out_counts: Sequence[int] | None = None,
        *,
        stream: Stream = None,
    ) -> Task:
        """Send part i to member i. The parts are equal, or have these numbers of elements."""
        given, taken = self._input(array), self._output(out)
        if in_counts is None and out_counts is None:
            if given.size % self.size != 0:
                raise Invalid(f"the input's {given.size} elements make no {self.size} equal parts")
            _expect("the output", taken, given.size)
            return self._post(_ALL_TO_ALL, given.size // self.size, given, taken, stream)
        sent = _arguments.sizes(() if in_counts is None else in_counts, "in_counts")
        received = _arguments.sizes(() if out_counts is None else out_counts, "out_counts")
        if not len(sent) == len(received) == self.size:
            raise Invalid(f"in_counts and out_counts must each have {self.size} entries")
        _expect("the input", given, sum(sent))
        _expect("the output", taken, sum(received))
        return self._post(_ALL_TO_ALL_V, 0, given, taken, stream, counts=(sent, received))

    def broadcast(self, array: Array, root: int = 0, *, stream: Stream = None) -> Task:
        """Overwrite every member's array with the root's."""
        if self._is(root):
            given = self._input(array)
            return self._post(_BROADCAST, given.size, given, None, stream, peer=root)
        taken = self._output(array)
        return self._post(_BROADCAST, taken.size, None, taken, stream, peer=root)

    def reduce(
        self,
        array: Array,
        root: int = 0,
        op: Op = "sum",
        *,
        out: Array = None,
        stream: Stream = None,
    ) -> Task:
        """Give the root the reduction of all arrays: in `out`, or else in place."""
        taken = self._output(array if out is None else out) if self._is(root) else None
        given = self._input(array)
        _expect("the output", taken, given.size)
        return self._post(_REDUCE, given.size, given, taken, stream, op, root)

    def scatter(self, array: Array, out: Array, root: int = 0, *, stream: Stream = None) -> Task:
        """Give member i the i-th equal part of the root's array. The others' array is ignored."""
        given, taken = self._input(array) if self._is(root) else None, self._output(out)
        _expect("the input", given, taken.size * self.size)
        return self._post(_SCATTER, taken.size, given, taken, stream, peer=root)

    def gather(self, array: Array, out: Array, root: int = 0, *, stream: Stream = None) -> Task:
        """Give the root all arrays, end to end. The others' `out` is ignored."""
        given, taken = self._input(array), self._output(out) if self._is(root) else None
        _expect("the output", taken, given.size * self.size)
        return self._post(_GATHER, given.size, given, taken, stream, peer=root)

    def send(self, array: Array, peer: int, *, tag: int = 0, stream: Stream = None) -> Task:
        """Send to one member, or to oneself. The task ends when that one has received it."""
        given, peer = self._input(array), _arguments.integer(peer, "the peer")
        return self._post(_SEND, given.size, given, None, stream, peer=peer, tag=_tag(tag))

    def receive(
        self, out: Array, peer: int | None = None, *, tag: int = 0, stream: Stream = None
    ) -> Task:
        """Receive that member's next send with this tag, or with no peer that of any member.

        The task's `sender` then says whose it was.
        """
        taken = self._output(out)
        peer = _ANY_MEMBER if peer is None else _arguments.integer(peer, "the peer")
        return self._post(_RECEIVE, taken.size, None, taken, stream, peer=peer, tag=_tag(tag))

    def barrier(self) -> Task:
        """A task that ends when every member has posted this and ended its earlier collectives."""
        return self._post(_BARRIER, 0, None, None, None)
