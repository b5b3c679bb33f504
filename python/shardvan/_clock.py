"""The library's clock, for deadlines. It leaves out time in which the process was stopped."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native
from ._arguments import LONGEST_MS

now = _native.now


@contextmanager
def held() -> Iterator[None]:
    """For waits before a node is open. An open node holds the clock itself."""
    _native.hold_clock()
    try:
        yield
    finally:
        _native.release_clock()


def left(deadline: float) -> float:
    return min(max(0, deadline - now()), threading.TIMEOUT_MAX)


def left_ms(deadline: float) -> int:
    """For a native wait, to which 0 would mean the node's default."""
    left = (deadline - now()) * 1000
    return 1 if left < 1 else round(left) if left < LONGEST_MS else LONGEST_MS


def await_event(event: threading.Event, deadline: float) -> bool:
    """Python's own timeout counts a stop, so it may end early."""
    while not event.wait(left(deadline)):
        if now() >= deadline:
            return False
    return True
