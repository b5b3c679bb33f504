"""The library's clock, for deadlines. It leaves out time in which the process was stopped."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from . import _native
from ._arguments import LONGEST_MS

now = _native.now


@contextmanager
def held() -> Iterator[None]:
    """Keep the clock running, for a wait before a node is open. An open node does so itself."""
    _native.hold_clock()
    try:
        yield
    finally:
        _native.release_clock()


def left(deadline: float) -> float:
    return min(max(0, deadline - now()), threading.TIMEOUT_MAX)


def left_ms(deadline: float) -> int:
    """The time left for a native wait: at least 1, since 0 would mean the node's default."""
    left = (deadline - now()) * 1000
    return 1 if left < 1 else round(left) if left < LONGEST_MS else LONGEST_MS


def poll_until(condition: Callable[[], bool], seconds: float, longest_pause: float) -> bool:
    """Whether the condition comes true in time. The pauses between its tests grow from 1 ms."""
    deadline, pause = now() + seconds, 0.0005
    while not condition():
        if now() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, longest_pause))
    return True


def await_event(event: threading.Event, deadline: float) -> bool:
    """Whether the event is set in time. Python's own timeout would count a stop of the process."""
    while not event.wait(left(deadline)):
        if now() >= deadline:
            return False
    return True
