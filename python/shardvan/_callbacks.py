"""Running callbacks on a few shared threads.

A callback has a number, and runs once: when `_native.make_due` or a task's end names that number,
or at its deadline. While any callback waits, one thread stays free to run it, so a callback may
block, even for another. Threads that have nothing to do end.
"""

import itertools
import math
import os
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from . import _clock, _native

_TICK_MS = 100  # how often deadlines and idleness are looked at
_MAX_FREE = 4  # free threads take turns, so under steady load none would ever find itself idle
_numbers = itertools.count(1)


class _Pool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: dict[int, tuple[Callable[[], object], float]] = {}
        self.free = self.busy = 0  # threads outside and inside a callback
        self.review_at = 0.0

    def keep_one_free(self) -> None:
        if self.free == 0:
            threading.Thread(target=self.serve, name="shardvan-callbacks", daemon=True).start()
            self.free += 1

    def run(self, number: int) -> None:
        with self.lock:
            if (found := self.waiting.pop(number, None)) is None:
                return
            self.free, self.busy = self.free - 1, self.busy + 1
            if self.waiting:
                with suppress(RuntimeError):  # without a new thread, they wait for this one
                    self.keep_one_free()
        try:
            found[0]()
        except BaseException:
            traceback.print_exc()
        del found  # which may free tensors, so the thread is busy until now
        with self.lock:
            self.free, self.busy = self.free + 1, self.busy - 1

    def serve(self) -> None:
        while True:
            if (number := _native.take_due(_TICK_MS)) is not None:
                self.run(number)
            with self.lock:
                if (now := _clock.now()) >= self.review_at:
                    self.review_at = now + _TICK_MS / 1000
                    for late in [key for key, its in self.waiting.copy().items() if its[1] <= now]:
                        _native.make_due(late)
                needless = number is None and (self.free > 1 or not self.waiting)
                if needless or self.free > _MAX_FREE:
                    self.free -= 1
                    return


_pool = _Pool()
os.register_at_fork(after_in_child=lambda: globals().update(_pool=_Pool()))


def add(callback: Callable[[], object], deadline: float = math.inf) -> int:
    """Returns the callback's number."""
    with _pool.lock:
        _pool.keep_one_free()
        number = next(_numbers)
        _pool.waiting[number] = callback, deadline
        return number


def withdraw(number: int) -> None:
    with _pool.lock:
        _pool.waiting.pop(number, None)


def await_all() -> None:
    """At exit, for up to a second: a thread still inside PyTorch would abort the process."""
    deadline = _clock.now() + 1
    while _clock.now() < deadline:
        with _pool.lock:
            if not _pool.waiting and _pool.busy == 0:
                return
        time.sleep(0.002)
