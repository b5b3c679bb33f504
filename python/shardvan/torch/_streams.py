"""A group's calls on CUDA tensors, which the calling thread enqueues whole.

The library runs collectives one after another on the group's stream. An asynchronous one is copied
back there too, so that no stream of the program's waits before `wait` says so. A receive is copied
back by whatever waits for it.

Some stream waits for each collective from its post on. So the library hands its failure to the
group's next call, and all members hear of it at the same one.

A watchdog thread sees the calls end, and cancels those that are overdue. It makes no CUDA call and
frees no tensor, either of which could spoil a capture: it leaves those to the group's next call.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .. import _clock
from .._errors import Cancelled, Closed, Invalid, Timeout
from .._group import Enqueue, Group
from . import _cuda, _enqueued
from ._enqueued import Enqueued
from ._order import COLLECTIVES, NO_TENSORS, Call, Lane, Order, Post
from ._staging import Staging

_TICK = 0.1  # seconds between two rounds of the watchdog
_GRACE = 1.0  # seconds that it gets for a call that is overdue


def refuse_capture(what: str) -> None:
    if _cuda.is_capturing():
        raise Invalid(f"{what} waits on the host, so it cannot be captured in a CUDA graph")


class Streams:
    """Made by a group's first call on CUDA tensors."""

    def __init__(self, group: Group, order: Order, timeout: float) -> None:
        self._group, self._order = group, order
        self.set_timeout(timeout)
        self._gpu = group.node._gpu
        self._handle = group.stream
        self._stream = _cuda.external(self._handle, self._gpu)
        self._stream_lock = threading.RLock()  # held while this module enqueues on that stream
        self._devices = [self._stream.device]
        _cuda.spare(self._gpu)  # making PyTorch's pool waits for the GPU, so do it before any call
        self._calls: dict[Enqueued, None] = {}  # those that run; freeing one would cancel it
        self._ended: deque[Enqueued] = deque()  # but may have tensors or an event
        self._last: Enqueued | None = None  # the collective at the end of the group's stream
        self._has_graphs = False
        self._abort_at = math.inf
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="shardvan-watchdog", daemon=True)
        self._watchdog.start()
        group.node._before_close.add(self.close)

    def set_timeout(self, seconds: float) -> None:
        """The library's own limit is for replays, so the watchdog gets to the other calls first."""
        self.timeout = seconds
        self._group.set_timeout(seconds + _GRACE)

    def start(
        self, lane: Lane, staging: Staging, posts: list[Post], seconds: float, is_async: bool
    ) -> Enqueued:
        """Enqueue a call. Unless it `is_async`, the current stream waits for it."""
        call = Enqueued(self._order, lane, self._gpu, seconds, _cuda.is_capturing())
        if self._ended and not call.is_captured:
            self._sweep()
        try:
            if lane is not COLLECTIVES:
                self._post_message(call, staging, posts)
            elif staging.posts_in_turn:
                self._run_in_turn(call, staging, posts)
            else:
                self._post_collective(call, staging, posts, is_async)
        except Cancelled as error:
            raise self.reported(error) from None
        finally:
            if call.is_captured:
                call.has_ended = self._has_graphs = True
                self._ended.append(call)
            else:
                self._calls[call] = None
        return call

    def can_skip(self, tensor: torch.Tensor) -> bool:
        """In a group of one, whether reducing it in place has no call to follow or to capture."""
        if self._closing.is_set() or _cuda.is_capturing():
            return False
        if self._ended:
            self._sweep()
        return not _enqueued.is_in_use(tensor)

    def future_of_stream(self, outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
        """A future that is complete, with an event after the current stream's work."""
        future: torch.futures.Future[Any] = _cuda.Future(self._devices)
        future.set_result(outputs)
        return future

    def reported(self, error: Cancelled) -> BaseException:
        """What to raise for a post that has failed. The calls after it start afresh."""
        cause = _enqueued.with_cause(self._order, error)
        self._order.timed_out = None
        return cause

    @staticmethod
    def _post(call: Enqueued, staging: Staging, posts: list[Post], how: Enqueue) -> None:
        staging.fill()
        for post in posts:
            call._tasks.append(post(stream=how))

    def _post_collective(
        self, call: Enqueued, staging: Staging, posts: list[Post], is_async: bool
    ) -> None:
        earlier = _enqueued.conflicts(staging, None if staging.fills else self._order)
        self._last = None
        if not is_async:
            for each in earlier:
                each.precede_stream()
            self._post(call, staging, posts, Enqueue(call.origin, Enqueue.ENDS_ON_CALLER_STREAM))
            staging.copy_back()
            call.joined = call.origin
        elif earlier:
            with self._stream_lock, self._aside(self._open_stream(), earlier):
                call.hold(staging)
                how = Enqueue(self._handle, Enqueue.ENDS_ON_GROUP_STREAM)
                self._post(call, staging, posts, how)
                staging.copy_back()
                call.event = _cuda.mark(self._stream)
        else:
            call.hold(staging)
            self._post(call, staging, posts, Enqueue(call.origin, Enqueue.ENDS_ON_GROUP_STREAM))
            if staging.copies or call.is_captured:
                with self._stream_lock, _cuda.Using(self._open_stream()):
                    try:
                        staging.copy_back()
                    finally:
                        call.event = _cuda.mark(self._stream)
        self._last = call

    def _open_stream(self) -> _cuda.Stream:
        """The group's stream, which lasts as long as the caller holds its lock."""
        if self._closing.is_set():
            raise Closed("the group has been closed")
        return self._stream

    @contextmanager
    def _aside(self, stream: _cuda.Stream, earlier: list[Enqueued]) -> Iterator[None]:
        """Go on with another stream, which waits for those calls in the current one's place."""
        current = _cuda.current(self._gpu)
        _cuda.mark(current).wait(stream)
        try:
            with _cuda.Using(stream):
                for each in earlier:
                    each.precede_stream()
                yield
        except BaseException:
            _cuda.mark(stream).wait(current)  # since nobody gets a handle to wait with
            raise

    def _post_message(self, call: Enqueued, staging: Staging, posts: list[Post]) -> None:
        """One that must follow another call does so aside, so that later ones can overtake it."""
        if call.waits_on_host:
            refuse_capture("a receive from any rank")
        earlier = _enqueued.conflicts(staging, None)
        call.hold(staging)
        if earlier:
            with self._aside(spare := _cuda.spare(self._gpu), earlier):
                self._post(call, staging, posts, Enqueue(spare.cuda_stream, Enqueue.ENDS_ON_HOST))
        else:
            self._post(call, staging, posts, Enqueue(call.origin, Enqueue.ENDS_ON_HOST))
        call.owes_copy = bool(staging.copies)

    def _run_in_turn(self, call: Enqueued, staging: Staging, posts: list[Post]) -> None:
        """Each post needs the result of the one before on the host."""
        refuse_capture("the all-reduce of a sparse tensor")
        for each in _enqueued.conflicts(staging, None):
            each.precede_stream()
        self._last = None
        for post in posts:
            step = Call(self._order, COLLECTIVES, NO_TENSORS, [post])
            step._post()
            step.end_by(call.deadline)
            if step.error is not None:
                raise step.error
        staging.copy_back()
        call.event = _cuda.mark(_cuda.current(self._gpu))

    def future(self, call: Enqueued, outputs: list[torch.Tensor]) -> torch.futures.Future[Any]:
        """A future that is complete, with an event that follows the call."""
        is_apart = _cuda.is_capturing() or call.is_captured or call.joined is not None
        with self._stream_lock:
            if call is self._last and not is_apart:
                with _cuda.Using(self._stream):
                    return self.future_of_stream(outputs)
        if call.joined == _cuda.current_handle(self._gpu):
            return self.future_of_stream(outputs)
        with self._aside(_cuda.spare(self._gpu), [call]):
            return self.future_of_stream(outputs)

    def _sweep(self) -> None:
        """Let go of the calls that have ended, as far as their copies have too."""
        with suppress(IndexError):
            while True:
                call = self._ended.popleft()
                if call.holds_tensors and not call.is_complete():
                    return self._ended.appendleft(call)
                call.release()

    def _review(self) -> None:
        """Ask the library about all calls at once: each question would make it, and the program's
        threads, hand over their locks."""
        calls = [(call, call._tasks) for call in list(self._calls)]
        tasks = [task._native for _, its in calls for task in its]
        found, now = iter(self._group.node._native.review(tasks)), _clock.now()
        for call, its in calls:
            results = [next(found) for _ in its]
            if all(results):
                call._succeed()
            elif False in results:
                call.poll()
            elif now >= call.deadline:
                call.expire()
            if call.has_ended:
                if call.event is not None or call.holds_tensors:
                    self._ended.append(call)
                self._calls.pop(call, None)

    def _watch(self) -> None:
        with suppress(Closed):
            while not self._closing.wait(_TICK):
                self._review()
                if _clock.now() >= self._abort_at:
                    self._group._abort()

    def mark_all(self) -> list[_cuda.Event]:
        """Events after the current stream's work, and after the copies of the collectives."""
        events = [_cuda.mark(_cuda.current(self._gpu))]
        if (last := self._last) is not None and last.event is not None and not last.is_captured:
            events.append(last.event)
        return events

    def await_collectives(self, deadline: float) -> None:
        """Wait until they have ended, well or badly."""
        if (last := self._last) is not None:
            try:
                last.await_end(deadline)
            except Timeout:
                last.expire()
            self._review()
            self._sweep()

    def _drain(self) -> None:
        """Closing would fail for the peers what the program has long since enqueued. Only a
        receive that nobody has waited for is given up."""
        self._abort_at = deadline = _clock.now() + self.timeout
        for call in list(self._calls):
            is_idle = call.lane is not None and not call.lane.are_sends and not call.is_awaited
            if not is_idle:
                with suppress(Timeout):
                    call.await_end(deadline)
        if self._has_graphs:
            torch.cuda.synchronize(self._gpu)  # a replay may be on any stream

    def close(self, failing: bool, why: str = "the node has been closed") -> None:
        """End every call: at once if `failing`, and else when it is done or overdue."""
        if self._closing.is_set():
            return
        try:
            if not failing:
                self._drain()
        finally:
            self._closing.set()
            self._group.node._before_close.discard(self.close)
            self._end_calls(why)

    def _end_calls(self, why: str) -> None:
        calls = [call for call in list(self._calls) if not call.poll()]
        self._group._abort()  # first, since that releases all the streams at once
        for call in calls:
            call.fail(Closed(why))
        with self._stream_lock:
            self._last = None
            for call in *self._calls.copy(), *self._ended.copy():
                call.finish_copies()
                call.release()
            self._calls.clear()
            self._ended.clear()
        if self._watchdog is not threading.current_thread():
            self._watchdog.join(1)
