"""PyTorch's handles of calls in flight."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import WorkResult

from .. import _clock
from .._errors import Error
from .._task import Task
from . import _order
from ._order import Call
from ._pytorch import untraced
from ._spans import Span

_SUCCEEDED: torch.futures.Future[WorkResult] = torch.futures.Future()
_SUCCEEDED.set_result(WorkResult.SUCCESS)


@untraced
class Work(dist.Work):
    """A call, its outputs and its timeout. One without a call has succeeded.

    Its waits block the host.
    """

    receives: Sequence[Task] = ()
    """The task of a `recv`, once it is posted."""
    _future: torch.futures.Future[Any] | None = None
    _result: torch.futures.Future[WorkResult] | None = None
    _span: Span | None = None

    def __init__(
        self, call: Call | None, outputs: list[Tensor], seconds: float, is_own: bool = False
    ) -> None:
        dist.Work.__init__(self)
        self._call, self._outputs = call, outputs
        self._seconds, self._is_own = seconds, is_own  # the call's own timeout, or the group's
        self._began = _clock.now()

    def _finish(self, patience: float | None = None) -> list[Tensor]:
        """Wait and raise the call's failure. Only running out of patience leaves the call going."""
        if (call := self._call) is None:
            return self._outputs
        if patience is not None:
            call.await_end(_clock.now() + patience)
        else:
            call.end_by(_clock.now() + self._seconds)
        if call.error is not None:
            call.unlist()
            raise call.error
        if self._span is not None:
            self._span.recorded.wait()  # so that it ends before what follows the wait
        return self._outputs

    def _time_out(self, call: Call) -> None:
        """End a call that nobody has waited for."""
        if (timeout := call.why_overdue(self._seconds)) is not None:
            call.fail(timeout)

    def _patience(self, timeout: timedelta | None) -> float | None:
        """The seconds after which a wait gives up, and leaves the call going."""
        patience = timeout.total_seconds() if timeout else None
        if patience is not None and self._is_own and patience >= self._seconds:
            return None
        return patience

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Raises the call's failure; or after `timeout`, which replaces the group's, `Timeout`."""
        self._finish(self._patience(timeout))
        if self._future is not None:
            self._future.wait()  # C++ reads its value next
        return True

    def synchronize(self) -> None:
        self.wait()

    def block_current_stream(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        """True after a failure too, which `wait` then raises. A message may wait for any time."""
        call = self._call
        if call is None:
            return True
        is_overdue = call.lane is _order.COLLECTIVES and _clock.now() > self._began + self._seconds
        if not call.poll() and is_overdue:
            self._time_out(call)
        self._await_report(call)
        return call.has_ended

    def _await_report(self, call: Call) -> None:
        if call.error is not None and call.has_ended and self._result is not None:
            with suppress(RuntimeError):
                self._result.wait()  # `_patches` reads it next, and another thread may be at it

    def exception(self) -> Error | None:
        if self._call is None or not self.is_completed():
            return None
        self._call.unlist()
        return self._call.error

    def is_success(self) -> bool:
        return self.exception() is None

    def source_rank(self) -> int:
        """The sender's rank in the group, once a `recv` has succeeded. Else -1, as with gloo."""
        sender = self.receives[0].sender if self.receives else None
        return -1 if sender is None else sender

    _source_rank = source_rank

    def result(self) -> list[Tensor]:
        return self._finish()

    def get_future(self) -> torch.futures.Future[Any]:
        """A future of the outputs. It fails once the call's timeout has passed from now."""
        if self._future is None:
            start: torch.futures.Future[None] = torch.futures.Future()
            # Only an error that a callback raises is one to PyTorch's C++ too.
            self._future = start.then(lambda _: self._finish())
            self._at_end(lambda: start.set_result(None), _clock.now() + self._seconds)
        return self._future

    def get_future_result(self) -> torch.futures.Future[WorkResult]:
        """A future of success, which fails with the call. The flight recorder asks for every one.

        It takes any value from Python for success, so a failure cannot be a `WorkResult`.
        """
        if self._result is None:
            if (call := self._call) is None or (call.has_ended and call.error is None):
                return _SUCCEEDED
            start: torch.futures.Future[Error | None] = torch.futures.Future()
            self._result = start.then(_success)
            call.report_to(start.set_result)
        return self._result

    def trace(self, name: str) -> None:
        """Show the call in the profiler's trace."""
        self._span = Span(name)
        self._at_end(self._span.end, math.inf)

    def _at_end(self, callback: Callable[[], object], deadline: float) -> None:
        """Run the callback once the call has ended, which it is made to at the deadline."""
        if (call := self._call) is None or call.has_ended:
            callback()
            return

        def look() -> None:
            if not call.poll() and _clock.now() >= deadline:
                self._time_out(call)
            self._at_end(callback, deadline)

        call.on_progress(look, deadline)


@untraced
class Works(dist.Work):
    """The calls of a coalescing manager's block, as one."""

    def __init__(self, works: list[Work]) -> None:
        dist.Work.__init__(self)
        self._works = works or [Work(None, [], 0)]

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> torch.futures.Future[Any]:
        futures = [work.get_future() for work in self._works]
        return futures[-1].then(lambda _: [output for each in futures for output in each.wait()])


def _success(ended: torch.futures.Future[Error | None]) -> WorkResult:
    if (error := ended.value()) is not None:
        raise _order.like(error, str(error))
    return WorkResult.SUCCESS
