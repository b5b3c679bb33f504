"""Operations in flight."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import _arguments, _arrays, _callbacks, _native
from ._arrays import Stream
from ._errors import Closed, Error, Invalid, Timeout


class Task:
    """An operation in flight. It keeps its arrays alive, and goes on if you drop it."""

    __slots__ = ("_arrays", "_count", "_native", "_running")

    def __init__(
        self, running: "Running", native: _native.Task, arrays: Any, count: int, stays: bool = True
    ) -> None:
        self._running, self._native, self._arrays, self._count = running, native, arrays, count
        if not stays:  # then its poster keeps it alive
            return
        earlier = list(running.tasks) if len(running.tasks) >= running.sweep_at else None
        running.tasks[self] = None
        if earlier:
            running.sweep(earlier)

    def _ended(self) -> None:
        self._running.tasks.pop(self, None)
        self._arrays = None

    def _forget_if_ended(self) -> None:
        with suppress(Error):
            self.done()

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the end, and raise its error, if any. `timeout` is in seconds.

        Neither `Timeout`, which says who is missing, nor Ctrl-C ends the task.
        """
        self._wait_ms(0 if timeout is None else _arguments.milliseconds(timeout))

    def _wait_ms(self, timeout_ms: int) -> None:
        try:
            self._native.wait(timeout_ms)
        except Timeout:
            raise
        except Error:
            self._forget_if_ended()
            raise
        self._ended()

    def done(self) -> bool:
        """Whether the task has ended. If it has failed, this raises its error."""
        try:
            ended = self._native.test()
        except Error:
            if not self._running.member.closed:  # else it may still be ending
                self._ended()
            raise
        if ended:
            self._ended()
        return ended

    def wait_stream(self, stream: Stream = None) -> None:
        """Make later work on a CUDA stream, by default PyTorch's current one, wait for the end.

        For a group's call or an ordered `push_pull` on GPU arrays this returns at once, also while
        a graph captures both. For other tasks it waits on the host, and raises as `wait` does,
        while this process has GPU work to launch. A failure releases the stream, and the next call
        on that group or tensor raises.
        """
        self._native.wait_stream(_arrays.stream_handle(stream, self._running.gpu))

    def on_end(self, callback: Callable[["Task"], object]) -> None:
        """Have `callback(task)` run once when the task has ended; `done` then gives the result.

        It runs on a thread of shardvan's, in no order with other callbacks, and may post, wait or
        block. An exception in it is printed.
        """
        if not callable(callback):
            raise Invalid(f"on_end needs a function, not {type(callback).__name__}")
        number = _callbacks.add(lambda: callback(self))
        try:
            self._native.on_end(number)
        except BaseException:
            _callbacks.withdraw(number)
            raise

    def cancel(self) -> None:
        """Ask the task to end soon. A cancelled push fails that round for the other writers too."""
        self._native.cancel()

    def _stop(self) -> None:
        """Cancel the task, and return when nothing touches its arrays. It raises nothing."""
        with suppress(Closed):
            self._native.stop()
            self._ended()

    @property
    def versions(self) -> list[int]:
        """The version that each item wrote or read; 0 unless the task has succeeded."""
        return self._native.versions(self._count)

    @property
    def version(self) -> int:
        """That of the first item."""
        return self._native.versions(1)[0]

    @property
    def sender(self) -> int | None:
        """The sender's index in the group; None unless this is a receive that has succeeded."""
        index = self._native.sender()
        return index if index >= 0 else None


class Running:
    """A node's tasks that nobody has seen end, whose arrays must stay."""

    def __init__(self, member: _native.Member) -> None:
        self.member, self.gpu = member, _arrays.HOST
        self.tasks: dict[Task, None] = {}
        self.sweep_at = 1

    def sweep(self, tasks: list[Task]) -> None:
        """Let go of those that have ended. It runs again when the rest have doubled."""
        for task in tasks:
            try:
                task.done()
            except Closed:
                return
            except Error as error:
                warnings.warn(f"a task has failed: {error}", RuntimeWarning, stacklevel=5)
        self.sweep_at = max(1, 2 * (len(self.tasks) - 1))
