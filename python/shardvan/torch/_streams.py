"""A group's calls on CUDA tensors, which the calling thread enqueues whole.

The library runs collectives one after another on the group's stream. Their copies go there too, so
each sees the outputs of those before it, and no stream of the program's waits before `wait` says
so. A message is posted from the current stream, and a receive is copied back by whatever waits.

A watchdog thread cancels the calls that are overdue. It makes no CUDA call and frees no tensor,
either of which could spoil a capture: later calls on the group let go of the earlier ones.
"""

from __future__ import annotations

import math
import threading
from collections import deque
from contextlib import suppress
from typing import Any

import torch

from .. import _clock
from .._errors import Cancelled, Closed, Invalid, Timeout
from .._group import Group
from . import _cuda, _enqueued
from ._enqueued import Enqueued
from ._order import COLLECTIVES, NO_TENSORS, Call, Lane, Order, Post
from ._staging import Staging

_TICK = 0.1  # seconds between two rounds of the watchdog


def refuse_capture(what: str) -> None:
    if _cuda.is_capturing():
        raise Invalid(f"{what} waits on the host, so it cannot be captured in a CUDA graph")


class Streams:
    """Made by a group's first call on CUDA tensors."""

    def __init__(self, group: Group, order: Order, timeout: float) -> None:
        self._group, self._order, self.timeout = group, order, timeout
        self._gpu = group.node._gpu
        self._handle = group.stream
        self._stream = _cuda.external(self._handle, self._gpu)
        self._stream_lock = threading.RLock()  # held while this module enqueues on that stream
        self._calls: deque[Enqueued] = deque()  # until they are complete; freeing one cancels it
        self._captured: list[Enqueued] = []  # until their capture is known to be over
        self._sweep_lock = threading.RLock()
        self._last: Enqueued | None = None  # the collective at the end of the group's stream
        self._has_graphs = False
        self._abort_at = math.inf
        self._closing = threading.Event()
        self._watchdog = threading.Thread(target=self._watch, name="shardvan-watchdog", daemon=True)
        self._watchdog.start()
        group.node._before_close.add(self.close)

    def start(
        self, lane: Lane, staging: Staging, posts: list[Post], seconds: float, is_async: bool
    ) -> Enqueued:
        """Enqueue a call. Unless it `is_async`, the caller joins it next."""
        call = Enqueued(self._order, lane, self._gpu, seconds, _cuda.is_capturing())
        if not call.is_captured:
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
                self._captured.append(call)
            else:
                self._calls.append(call)
        return call

    def reported(self, error: Cancelled) -> BaseException:
        """What to raise for a post that has failed. The calls after it start afresh."""
        cause = _enqueued.with_cause(self._order, error)
        self._order.timed_out = None
        return cause

    @staticmethod
    def _post(call: Enqueued, posts: list[Post]) -> None:
        for post in posts:
            call._tasks.append(task := post())
            task._disown()

    def _post_collective(
        self, call: Enqueued, staging: Staging, posts: list[Post], is_async: bool
    ) -> None:
        """The library hands the failure of a task that a stream has waited for to the group's next
        call. So some stream waits for each, and all members hear of it at the same call."""
        earlier = list(_enqueued.conflicts(staging, self._order))
        call.hold(staging)
        self._last = None
        if staging.is_direct and not earlier and not (is_async and call.is_captured):
            self._post(call, posts)
            if is_async:
                self._watch_from_stream(call)
        else:
            with self._stream_lock:
                if self._closing.is_set():
                    raise Closed("the group has been closed")
                self._post_on(self._stream, earlier, call, staging, posts)
        self._last = call

    def _watch_from_stream(self, call: Enqueued) -> None:
        with self._stream_lock:
            for task in () if self._closing.is_set() else call._tasks:
                task._native.wait_stream(self._handle)

    def _post_on(
        self,
        stream: _cuda.Stream,
        earlier: list[Enqueued],
        call: Enqueued,
        staging: Staging,
        posts: list[Post],
    ) -> None:
        """Post from another stream than the current one, which then waits for nothing."""
        staging.await_lazy_tensors()
        _cuda.mark(_cuda.current(self._gpu)).wait(stream)
        try:
            with _cuda.Using(stream):
                for each in earlier:
                    each.precede_stream()
                staging.fill()
                self._post(call, posts)
                if call.lane is COLLECTIVES:
                    self._watch_from_stream(call)
                    staging.copy_back()
                    call.event = _cuda.mark(stream)
        except BaseException:
            _cuda.mark(stream).wait(_cuda.current(self._gpu))  # nobody else will
            call.release()
            raise

    def _post_message(self, call: Enqueued, staging: Staging, posts: list[Post]) -> None:
        """One that must follow another call does so aside, so that later ones can overtake it."""
        if call.waits_on_host:
            refuse_capture("a receive from any rank")
        earlier = list(_enqueued.conflicts(staging, None))
        call.hold(staging)
        if earlier:
            self._post_on(_cuda.spare(self._gpu), earlier, call, staging, posts)
        else:
            staging.fill()
            self._post(call, posts)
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
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[self._stream.device])
        is_capturing = _cuda.is_capturing()
        with self._stream_lock:
            if call is self._last and not (is_capturing or call.is_captured):
                with _cuda.Using(self._stream):
                    future.set_result(outputs)
                return future
        spare = _cuda.spare(self._gpu)
        if is_capturing:
            _cuda.mark(_cuda.current(self._gpu)).wait(spare)  # which brings it into the capture
        with _cuda.Using(spare):
            call.precede_stream()
            future.set_result(outputs)
        return future

    def _sweep(self) -> None:
        """Let go of the calls that are complete, and ask the library about two at most."""
        calls, polls = self._calls, 2
        with self._sweep_lock:
            while self._captured:
                self._captured.pop().release()
            while calls and (polls := polls - (not calls[0].has_ended)) >= 0:
                call = calls[0]
                if not (call.is_complete() if call.holds_tensors else call.poll()):
                    if call.lane is not COLLECTIVES:  # it may wait for any time
                        calls.rotate(-1)
                    return
                call.release()
                calls.popleft()

    def _watch(self) -> None:
        while not self._closing.wait(_TICK):
            now, is_stalled = _clock.now(), False
            for call in self._calls.copy():
                if call.has_ended:
                    continue
                if now >= call.deadline:
                    call.expire()
                elif call.lane is not COLLECTIVES:
                    call.poll()
                elif not is_stalled:
                    is_stalled = not call.poll()
            if now >= self._abort_at:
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

    def _drain(self) -> None:
        """Closing would fail for the peers what the program has long since enqueued. Only a
        receive that nobody has waited for is given up."""
        self._abort_at = deadline = _clock.now() + self.timeout
        for call in self._calls.copy():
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
        calls = [call for call in self._calls.copy() if not call.poll()]
        self._group._abort()  # first, since that releases all the streams at once
        for call in calls:
            call.fail(Closed(why))
        with self._stream_lock, self._sweep_lock:
            self._last = None
            for call in *self._calls, *self._captured:
                call.finish_copies()
                call.release()
            self._calls.clear()
            self._captured.clear()
        if self._watchdog is not threading.current_thread():
            self._watchdog.join(1)
