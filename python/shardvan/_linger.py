"""What becomes of the server and the scheduler that a worker hosts, once that worker has left.

The other workers need them until they have left too, so they go on in the background. A process
that exits with status 0 waits for that. One that fails does not, so its launcher hears at once.
"""

from __future__ import annotations

import math
import os
import sys
import threading
from dataclasses import dataclass
from typing import NoReturn

from . import _arguments, _clock, _native
from ._errors import is_failure

_GRACE = 2  # seconds for which closing waits, so that ranks that close together free all at once
_real_exit = os._exit


@dataclass(eq=False)
class _Hosted:
    native: _native.Lingering
    scheduler: str
    exit_patience: float

    def ends_within(self, seconds: float) -> bool:
        """It waits 100 ms at a time, so that Python can run its signal handlers."""
        deadline = _clock.now() + seconds
        while not self.native.wait(int(min(100, _clock.left(deadline) * 1000))):
            if _clock.now() >= deadline:
                return False
        _hosted.discard(self)
        return True


_hosted: set[_Hosted] = set()


def begin(
    node: _native.Member, scheduler: _native.Member | None, address: str | None, patience: float
) -> _Hosted:
    """Take over what a node hosts. An exit will wait for it for `patience` seconds at most."""
    for earlier in list(_hosted):
        earlier.ends_within(0)
    native = _native.linger(node, scheduler, _arguments.milliseconds(patience))
    _hosted.add(hosted := _Hosted(native, str(address), patience))
    return hosted


def await_briefly(hosted: _Hosted) -> None:
    """The last step of closing a node: give what it hosts a moment to end. Ctrl-C ends that now."""
    may_be_failing = is_failure(sys.exc_info()[1]) or not threading.main_thread().is_alive()
    try:
        has_ended = hosted.ends_within(0 if may_be_failing else _GRACE)
    except BaseException:
        hosted.native.stop()
        raise
    if not has_ended:
        _native.watch_exit()
        os._exit = _exit


def await_job_at(address: str, any_host: bool) -> None:
    """Wait until this process's earlier job at that address is over, before a new one starts."""
    port = _arguments.split_address(address)[1]
    for hosted in list(_hosted):
        same_port = _arguments.split_address(hosted.scheduler)[1] == port
        if hosted.scheduler == address or (any_host and same_port):
            hosted.ends_within(math.inf)


def await_own_jobs() -> None:
    """Wait for the end of the hosted jobs that an exit would wait for without limit."""
    for hosted in list(_hosted):
        if hosted.exit_patience == math.inf:
            hosted.ends_within(math.inf)


def _exit(status: int) -> NoReturn:
    """Wraps `os._exit`, which ends multiprocessing's children and runs no exit handler."""
    try:
        for hosted in list(_hosted) if status == 0 else ():
            hosted.ends_within(hosted.exit_patience)
    finally:
        _real_exit(status)
