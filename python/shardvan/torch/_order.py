"""Calls in flight, and the order in which those on host tensors take effect.

The library orders tasks whose buffers overlap, but it sees neither the tensors behind a staged
array nor a call that is not posted yet. A call that conflicts with an earlier one, where either is
hidden in that way, is deferred: a thread posts it once the earlier one has ended, so the caller
goes on. So is a call whose posts depend on each other's results. Later calls of its lane queue
behind it, since members must post in one order.

A call ends once, in whichever thread first sees its tasks end. From then on nothing touches its
tensors. A failed call stays listed until its error is raised, so that what depends on it fails.
"""

from __future__ import annotations

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from .. import _callbacks, _clock, _native
from .._arguments import LONGEST_MS
from .._errors import Cancelled, Closed, Error, Mismatch, Timeout, blaming
from .._task import Task
from ._staging import Staging

Post = Callable[..., Task]  # it may be given a `stream`


class Messages(NamedTuple):
    """The lane of the sends or the receives with one peer and tag. None is any peer."""

    are_sends: bool
    peer: int | None
    tag: int

    def vies_with(self, other: Lane) -> bool:
        """Whether a send could meet a receive of either lane, so that their order matters."""
        if other is None or self.are_sends or other.are_sends or self.tag != other.tag:
            return False
        return (self.peer is None) != (other.peer is None)


Lane = Messages | None
COLLECTIVES = None  # the lane of a group's collectives

NO_TENSORS = Staging()
_NO_TURN = "the time ran out while the call waited for its turn to be posted"
_listed: dict[Call, Staging] = {}  # this process's calls in flight, in the order of posting
hidden: dict[Call, Staging] = {}  # those that are deferred, or have outputs to copy back
_threads: set[threading.Thread] = set()
_starts_until_sweep = 0
_review = 0  # the number of the last callback that was to poll the calls that are reported
_is_review_coming = False


def start_thread(name: str, run: Callable[[], None]) -> None:
    """Start a thread that ends soon after the calls that it waits for."""

    def main() -> None:
        try:
            run()
        finally:
            _threads.discard(thread)

    thread = threading.Thread(target=main, name=name, daemon=True)
    thread.start()
    _threads.add(thread)
    if not thread.is_alive():
        _threads.discard(thread)


class Call:
    """The tasks of one call of torch.distributed, and the copies around them."""

    has_ended = False
    error: Error | None = None
    _after: Sequence[Call] = ()  # must succeed before this is posted
    _behind: Sequence[threading.Event] = ()  # the _posted of calls of other lanes that come first
    _follows: Sequence[Call] = ()  # must succeed before this does
    _posted: threading.Event | None = None  # only if it was deferred: set once it is posted or ends
    _watchers: Sequence[int] = ()  # callbacks that are due once it has been posted
    _outcome: Callable[[Error | None], object] | None = None  # see report_to

    def __init__(self, order: Order, lane: Lane, staging: Staging, posts: list[Post]) -> None:
        self.order, self.lane = order, lane
        self._staging, self._posts = staging, posts
        self._tasks: list[Task] = []
        self._lock = threading.RLock()

    def _post(self) -> None:
        with self._lock:
            if self.has_ended:
                return
            self._staging.fill()
            for post in self._posts:
                self._tasks.append(post())
            self._posts = []

    def _post_one_by_one(self) -> None:
        """A mismatch is plain to all members, so it leaves them in step."""
        try:
            while True:
                with self._lock:
                    if self.has_ended:
                        return
                    self._tasks.append(task := self._posts[0]())
                    self._posts = self._posts[1:]
                    if not self._posts:
                        return
                task._wait_ms(LONGEST_MS)
        except Mismatch:
            self._posts = []
            raise

    def _post_in_turn(self) -> None:
        """In the lane's thread: wait for the calls that this one must follow, and post it."""
        try:
            for earlier in self._after:
                while not self.has_ended and not earlier.has_ended:
                    with suppress(Timeout):
                        earlier.await_end(_clock.now() + 1)
                self._raise_failure_of(earlier)
            for posted in self._behind:
                while not self.has_ended and not posted.wait(1):
                    pass
            if self._staging.posts_in_turn:
                self._post_one_by_one()
            else:
                self._post()
        except Exception as error:
            self.fail(error)
        self._after = ()
        if not self._staging.copies:
            hidden.pop(self, None)
        with self._lock:
            self._leave_queue()

    def _leave_queue(self) -> None:
        if self._posted is not None:
            self._posted.set()
        for number in self._watchers:
            _native.make_due(number)
        self._watchers = ()

    @staticmethod
    def _raise_failure_of(earlier: Call) -> None:
        if earlier.error is not None:
            earlier.unlist()
            raise like(earlier.error, f"an earlier call has failed: {earlier.error}")

    def unlist(self) -> None:
        _listed.pop(self, None)
        hidden.pop(self, None)

    def _end(self) -> None:
        self.has_ended = True
        self._staging, self._posts, self._tasks = NO_TENSORS, [], []
        self._after = self._follows = ()
        if self._posted is not None:
            self._leave_queue()

    def report_to(self, outcome: Callable[[Error | None], object]) -> None:
        """Have `outcome(error)` called within a moment of the end, by whichever thread sees it."""
        self._outcome = outcome
        if self.has_ended:
            self._report()
        else:
            self._review_soon()

    def _review_soon(self) -> None:
        _review_soon()

    def _report(self) -> None:
        """Once, and without the lock, since it runs the program's callbacks."""
        if self._outcome is not None and (outcome := vars(self).pop("_outcome", None)):
            outcome(self.error)

    def _succeed(self) -> None:
        with self._lock:
            if self.has_ended:
                return
            try:
                self._staging.copy_back()
            except Exception as error:  # the caller may be another call, which only polls this
                self._stop(error)
            else:
                self._end()
                self.unlist()
        self._report()

    def _stop(self, cause: BaseException) -> None:
        self.error = _as_error(cause)
        if self._posted is not None and self._posts:
            self.order.skip(self.lane, self.error)
        for task in reversed(self._tasks):  # or ending one could start the next
            task._stop()
        self._end()

    def fail(self, cause: BaseException) -> None:
        """End the call, unless it has ended, and return when nothing touches its tensors."""
        with self._lock:
            if not self.has_ended:
                self._stop(cause)
        self._report()

    def poll(self) -> bool:
        """Whether the call has ended. It does not wait."""
        if self.has_ended or (self._posted is not None and not self._posted.is_set()):
            return self.has_ended
        follows = self._follows
        try:
            if all(task.done() for task in self._tasks) and all(each.poll() for each in follows):
                for earlier in follows:
                    self._raise_failure_of(earlier)
                self._succeed()
        except Error as error:
            self.fail(error)
        return self.has_ended

    def on_progress(self, callback: Callable[[], None], deadline: float) -> None:
        """Have the callback run once `poll` would get further than now, or at the deadline."""
        self._watch(_callbacks.add(callback, deadline))

    def _watch(self, number: int) -> None:
        with self._lock:
            if self._posted is not None and not self._posted.is_set():
                self._watchers = (*self._watchers, number)
                return
            tasks, follows = self._tasks, self._follows
        with suppress(Error):
            for task in tasks:
                if not task.done():
                    return task._native.on_end(number)
            for earlier in follows:
                if not earlier.has_ended:
                    return earlier._watch(number)
        _native.make_due(number)

    def _first_awaited(self) -> Call:
        """The start of the chain of calls that this one waits for, which may be very long."""
        call = self
        while earlier := next((each for each in call._after if not each.has_ended), None):
            call = earlier
        return call

    def await_end(self, deadline: float) -> None:
        """Wait for success or failure. The deadline raises `Timeout`, and the call goes on."""
        if self._posted is not None and not _clock.await_event(self._posted, deadline):
            if (first := self._first_awaited()) is not self:
                first.await_end(deadline)  # whose Timeout says who is late
            for task in self._tasks[-1:]:  # of a call that is posted one by one
                with suppress(Cancelled, Closed, Mismatch):
                    task._wait_ms(1)
            raise Timeout(_NO_TURN)
        follows = self._follows
        try:
            for task in self._tasks:
                task._wait_ms(_clock.left_ms(deadline))
            for earlier in follows:
                earlier.await_end(deadline)
                self._raise_failure_of(earlier)
            self._succeed()
        except Timeout:
            if not self.poll():
                raise
        except Error as error:
            self.fail(error)

    def end_by(self, deadline: float) -> None:
        """Wait for the end. The caller may have no handle, so what ends the wait ends the call."""
        try:
            self.await_end(deadline)
        except Timeout as error:
            self.fail(error)
        except BaseException as error:
            self.fail(error)
            self.unlist()
            raise

    def why_overdue(self, seconds: float) -> Error | None:
        """Its timeout, unless it has ended. The shortest wait, of 1 ms, says who is late."""
        try:
            self.await_end(0)
        except Timeout as error:
            return like(error, str(error).replace("after 0.001 s", f"after {seconds:g} s", 1))
        return None


def like(error: Error, text: str) -> Error:
    made = type(error)(text)
    made.status = error.status
    return blaming(made, error.workers, error.servers)


def _as_error(cause: BaseException) -> Error:
    if isinstance(cause, Error):
        return like(cause, str(cause))  # without the traceback, whose frames hold tensors
    kind = Error if isinstance(cause, Exception) else Cancelled
    return kind(f"the call was ended by {cause!r}")


def _sweep() -> None:
    """End the calls that nobody waits for, at a constant cost for each call that starts."""
    global _starts_until_sweep
    _starts_until_sweep -= 1
    if _starts_until_sweep <= 0:
        for call in list(_listed):
            call.poll()
        _starts_until_sweep = len(_listed)


def _review_soon() -> None:
    """One timer for all calls that are reported, since a callback for each would cost far more."""
    global _review, _is_review_coming
    if not _is_review_coming:
        _is_review_coming = True
        _review = _callbacks.add(_poll_reported, _clock.now() + 0.1)


def _poll_reported() -> None:
    global _is_review_coming
    _is_review_coming = False
    for call in _listed.copy():
        if call._outcome is not None:
            _review_soon()  # first, since a callback of the program's may block this thread
            call.poll()


def _conflicts(staging: Staging) -> list[Call]:
    """The calls that one with these tensors must follow, where the library cannot tell."""
    found, implied = [], set[Call]()
    for call, its in reversed((hidden if staging.is_direct else _listed).copy().items()):
        if call not in implied:
            if not staging.footprint.conflicts(its.footprint):
                continue
            if not call.poll() or call.error is not None:
                found.append(call)
        implied.update(call._after)  # so that the calls of a long chain are not all compared
    return found


class Order:
    """The calls of one group."""

    def __init__(self) -> None:
        self.refusals: dict[Lane, Error] = {}
        """By lane, why it takes no more calls."""
        self.why_closed: str | None = None
        self.timed_out: Error | None = None
        """Why its watchdog has cancelled a call on CUDA tensors, until a later call says so."""
        self._deferred: dict[Lane, deque[Call]] = {}
        self._lock = threading.RLock()

    def _calls(self) -> list[Call]:
        return [call for call in list(_listed) if call.order is self]

    def _check_open(self, lane: Lane) -> None:
        if (refusal := self.refusals.get(lane)) is not None:
            raise like(refusal, str(refusal))

    def start(
        self, lane: Lane, staging: Staging, posts: list[Post], is_barrier: bool = False
    ) -> Call:
        """Post a call now, or have it posted in its turn."""
        self._check_open(lane)
        call = Call(self, lane, staging, posts)
        if _listed:
            _sweep()
            call._after = _conflicts(staging)
        if is_barrier:
            call._follows = [each for each in self._calls() if each.lane is COLLECTIVES]
        if lane is not None and self._deferred:
            call._behind = self._last_deferred(lane.vies_with)
        if call._after or call._behind or staging.posts_in_turn or lane in self._deferred:
            self._defer(call, staging)
            return call
        self._check_open(lane)  # its thread may have skipped a call meanwhile
        try:
            call._post()
        except BaseException as error:
            call.fail(error)
            raise
        _listed[call] = staging
        if staging.copies:
            hidden[call] = staging
        return call

    def _last_deferred(self, is_chosen: Callable[[Lane], bool]) -> list[threading.Event]:
        with self._lock:
            lasts = [queue[-1] for lane, queue in self._deferred.items() if is_chosen(lane)]
        return [call._posted for call in lasts if call._posted is not None]

    def await_turn(self, lane: Lane, seconds: float) -> None:
        """Wait until a call that cannot be deferred may be posted."""
        if self._deferred:
            deadline = _clock.now() + seconds
            for posted in self._last_deferred(
                lambda other: other == lane or (lane is not None and lane.vies_with(other))
            ):
                if not _clock.await_event(posted, deadline):
                    raise Timeout(_NO_TURN)
        if self.refusals:
            self._check_open(lane)

    def adopt(self, task: Task, staging: Staging) -> Call:
        """As `start`, for a direct collective that was posted while no call was `hidden`."""
        if _listed:
            _sweep()
        call = Call(self, COLLECTIVES, staging, [])
        call._tasks.append(task)
        _listed[call] = staging
        return call

    def _defer(self, call: Call, staging: Staging) -> None:
        call._posted = threading.Event()
        _listed[call] = hidden[call] = staging
        with self._lock:
            queue = self._deferred.setdefault(call.lane, deque())
            queue.append(call)
            if len(queue) == 1:
                start_thread("shardvan-order", lambda: self._drain(call.lane, queue))

    def _drain(self, lane: Lane, queue: deque[Call]) -> None:
        while True:
            if lane in self.refusals:
                queue[0].fail(self.refusals[lane])
            queue[0]._post_in_turn()
            with self._lock:
                queue.popleft()
                if not queue:
                    del self._deferred[lane]
                    return

    def skip(self, lane: Lane, cause: Error) -> None:
        """A deferred call will never be posted, so the lane's next would meet the wrong one."""
        if lane is not None and lane.peer is None:
            return
        text = f"the group is out of step with its other members, so make a new one: {cause}"
        self.refusals.setdefault(lane, like(cause, text))

    def close(self, why: str) -> None:
        """End every call. Those whose tasks have succeeded keep their results."""
        calls, self.why_closed = self._calls(), why
        for call in calls:
            call.poll()
        for call in reversed(calls):  # or ending one could start the next
            call.fail(Closed(why))
            call.unlist()


@atexit.register
def _end_all() -> None:
    """A thread that is still inside PyTorch when the interpreter ends aborts the process."""
    for call in reversed(list(_listed)):
        call.fail(Closed("the program has ended"))
    _callbacks.withdraw(_review)
    deadline = _clock.now() + 1
    for thread in list(_threads):
        thread.join(_clock.left(deadline))


def _forget_all() -> None:
    global _is_review_coming
    _is_review_coming = False
    for kept in _listed, hidden, _threads:
        kept.clear()


os.register_at_fork(after_in_child=_forget_all)
