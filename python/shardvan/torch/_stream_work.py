"""PyTorch's handles of calls that involve CUDA streams. They behave as those of NCCL's backend."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
from torch import Tensor

from .. import _clock
from .._errors import Timeout
from . import _cuda
from ._enqueued import Enqueued
from ._order import Call
from ._pytorch import untraced
from ._streams import Streams
from ._work import Work


@untraced
class StreamWork(Work):
    """A call on CUDA tensors. Only a wait with a timeout blocks the host."""

    _call: Enqueued

    def __init__(self, streams: Streams, call: Enqueued, outputs: list[Tensor], is_own: bool):
        Work.__init__(self, call, outputs, call.seconds, is_own)
        self._streams = streams

    def _finish(self, patience: float | None = None) -> list[Tensor]:
        """Make the current stream wait, and raise the call's failure if that is known already."""
        self._call.join()
        if self._call.error is not None:
            raise self._call.error
        return self._outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            call = self._call
            if (patience := self._patience(timeout)) is None:
                call.end_by(_clock.now() + self._seconds)
            else:
                call.await_end(_clock.now() + patience)
            call.finish_copies()
        self._finish()
        return True

    def is_completed(self) -> bool:
        is_complete = self._call.is_complete()
        self._await_report(self._call)
        return is_complete

    def get_future(self) -> torch.futures.Future[Any]:
        """A future that is complete at once. Whatever uses it has its stream wait for the call."""
        if self._future is None and self._call.error is None:
            self._future = self._streams.future(self._call, self._outputs)
        elif self._future is None:
            super().get_future()
        assert self._future is not None
        return self._future


@untraced
class BarrierWork(Work):
    """A barrier that is not over until streams have reached these events."""

    def __init__(self, call: Call, events: list[_cuda.Event], seconds: float, is_own: bool):
        Work.__init__(self, call, [], seconds, is_own)
        self._events = events

    def _have_passed(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self, timeout: timedelta | None = None) -> bool:
        began, patience = _clock.now(), self._patience(timeout)
        super().wait(timeout)
        if patience is None:
            for event in self._events:
                event.synchronize()
        elif not _clock.poll_until(self._have_passed, _clock.left(began + patience), 0.005):
            raise Timeout("the time ran out while the barrier waited for the current stream")
        return True

    def is_completed(self) -> bool:
        return super().is_completed() and self._have_passed()
