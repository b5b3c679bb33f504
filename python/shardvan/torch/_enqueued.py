"""A call on CUDA tensors, from its posting until nothing needs its tensors.

PyTorch's allocator reuses freed memory at once for later work on the stream that allocated it. So a
call holds its tensors until a stream has been made to wait for it, or until it has ended.
"""

from __future__ import annotations

import math
from contextlib import suppress

from torch import Tensor

from .. import _clock
from .._errors import Cancelled, Error, Invalid
from . import _cuda
from ._order import COLLECTIVES, NO_TENSORS, Call, Lane, Order, like
from ._overlap import Footprint
from ._staging import Staging

_holding: dict[Enqueued, Staging] = {}  # this process's calls that hold their tensors
_staged: dict[Enqueued, Staging] = {}  # those whose tensors the library does not see


def conflicts(staging: Staging, ordered: Order | None) -> list[Enqueued]:
    """The calls that one with these tensors must follow, where the library cannot tell.

    It leaves out the collectives of `ordered`, which the call follows anyway.
    """
    if not (held := _staged if staging.is_direct else _holding):
        return []
    return [
        call
        for call, its in held.copy().items()
        if (call.order is not ordered or call.lane is not COLLECTIVES)
        and (not call.has_ended or call.event is not None or call.owes_copy or call.is_captured)
        and staging.footprint.conflicts(its.footprint)
    ]


def is_in_use(tensor: Tensor) -> bool:
    """Whether a call that no stream has waited for may have any of the tensor's memory."""
    if not _holding:
        return False
    footprint = Footprint([], [tensor])
    return any(footprint.conflicts(its.footprint) for its in _holding.copy().values())


class Enqueued(Call):
    """As a `Call` it is only the library's tasks, which any thread may poll without calling CUDA.

    The methods here do call CUDA, so only the program's own threads use them. A call that a graph
    has captured counts as ended, but keeps its tasks for the waits within that capture.
    """

    deadline = math.inf
    """When its watchdog cancels it. A message has none until something waits for it."""
    event: _cuda.Event | None = None
    """Marks its end in place of the tasks, if a copy follows them or a graph has them."""
    owes_copy = False
    """Whether it is a staged receive, whose output has yet to be copied back."""
    is_awaited = False
    """Whether a stream has been made to wait for it."""
    joined: int | None = None
    """The last such stream, if it has also been given the tensors back."""

    def __init__(
        self, order: Order, lane: Lane, gpu: int, seconds: float, is_captured: bool
    ) -> None:
        Call.__init__(self, order, lane, NO_TENSORS, [])
        self.gpu, self.seconds, self.is_captured = gpu, seconds, is_captured
        self.origin = _cuda.current_handle(gpu)
        if lane is COLLECTIVES:
            self.deadline = _clock.now() + seconds

    def hold(self, staging: Staging) -> None:
        _holding[self] = staging
        if not staging.is_direct:
            _staged[self] = staging

    def release(self) -> None:
        _holding.pop(self, None)
        _staged.pop(self, None)

    @property
    def holds_tensors(self) -> bool:
        return self in _holding

    @property
    def waits_on_host(self) -> bool:
        """Whether it is a receive from any rank, whose caller asks for the sender next."""
        return self.lane is not None and self.lane.peer is None

    def _stop(self, cause: BaseException) -> None:
        super()._stop(with_cause(self.order, cause))

    def _review_soon(self) -> None:
        """The group's watchdog polls it."""

    def precede_stream(self) -> None:
        """Make the current stream wait for the call. A failure that is known goes to `error`."""
        if self.is_captured != _cuda.is_capturing():
            # A graph and the work outside it cannot wait for each other's events.
            if self.is_captured:
                return
            if self.owes_copy:
                raise Invalid("the receive was posted before the capture; wait for it before, too")
            self.end_by(_clock.now() + self.seconds)
        elif self.event is not None:
            self.event.wait(_cuda.current(self.gpu))
        else:
            self._wait_stream()

    def _wait_stream(self) -> None:
        if not self.is_awaited and self.lane is not COLLECTIVES:
            self.deadline = _clock.now() + self.seconds
        self.is_awaited = True
        if self.waits_on_host:
            self.end_by(self.deadline)
        try:
            for task in self._tasks:
                task._native.wait_stream(_cuda.current_handle(self.gpu))
        except Error as error:
            if self.is_captured:
                raise
            self.fail(error)
        if self.owes_copy and self.error is None:
            self.owes_copy = False
            _holding[self].copy_back()
            self.event = _cuda.mark(_cuda.current(self.gpu))

    def join(self) -> None:
        """Make the current stream wait for the call, and give the tensors back to the program."""
        if (handle := _cuda.current_handle(self.gpu)) == self.joined:
            return
        self.precede_stream()
        if handle != self.origin and (staging := _holding.get(self)) is not None:
            stream = _cuda.current(self.gpu)
            for tensor in staging.memory():
                tensor.record_stream(stream)
        self.joined = handle
        self.release()

    def is_complete(self) -> bool:
        """Whether the call has ended on the GPU, with its copies. It does not wait."""
        if not self.poll():
            return False
        if self.is_captured or _cuda.is_capturing():  # asking an event would spoil the capture
            return True
        if self.owes_copy:
            self._wait_stream()
        return self.event is None or bool(self.event.query())

    def finish_copies(self) -> None:
        """Once the call has ended: wait on the host until its outputs are in place."""
        if not self.is_complete() and self.event is not None:
            self.event.synchronize()

    def expire(self) -> None:
        """Cancel the call for its timeout, without waiting for the stream to pass it."""
        self.deadline = math.inf
        if (timeout := self.why_overdue(self.seconds)) is None:
            return
        self.order.timed_out = self.order.timed_out or timeout
        with suppress(Error):
            for task in self._tasks:
                task.cancel()


def with_cause(order: Order, error: BaseException) -> BaseException:
    """The library reports a call that a watchdog has cancelled as cancelled, not as overdue."""
    if isinstance(error, Cancelled) and (timeout := order.timed_out) is not None:
        return like(timeout, str(timeout))
    return error
