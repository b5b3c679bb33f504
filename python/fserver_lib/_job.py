"""This process's part in a job, from init to stop."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import shardvan as sv
import torch
from shardvan._member import variable

from ._barriers import Barriers
from ._server import Server
from ._settings import Settings
from ._worker import Worker

_REMINDER_S = 120


def _member_options(settings: Settings) -> sv.Options:
    options: sv.Options = {
        **settings.options,
        "workers": settings.workers,
        "servers": settings.servers,
    }
    if settings.role == "scheduler":
        return options
    if variable("SHARDVAN_JOIN_TIMEOUT") is None:
        options["join_timeout"] = math.inf  # a peer may load its model before it calls init
    # Without such a GPU, STEPMESH_GPU only numbers the instances.
    if variable("SHARDVAN_GPU") is None and settings.gpu < torch.cuda.device_count():
        options["gpu"] = settings.gpu
    return {**options, "rank": settings.rank, "threads": 1, "local_reduce": "off"}


@contextmanager
def _reminder(address: str | None) -> Iterator[None]:
    """A wrong address looks like a scheduler that is late, so a long wait is reported once."""
    text = f"fserver_lib: still waiting for the job at {address}; `shardvan status` says for whom"
    timer = threading.Timer(_REMINDER_S, print, [text], {"file": sys.stderr})
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


class Process:
    def __init__(self) -> None:
        self._role = ""
        self._part: Worker | Server | sv.Scheduler | None = None
        self._barriers: Barriers | None = None
        self._closing = ExitStack()

    def join(self, settings: Settings) -> None:
        if self._part is not None:
            raise sv.Invalid("init has been called already; call stop first")
        options = _member_options(settings)
        self._role = settings.role
        if settings.role == "scheduler":
            self._part = self._closing.enter_context(sv.Scheduler(**options))
            return
        with ExitStack() as closing:
            with _reminder(options["scheduler"]):
                member = sv.Node(**options) if settings.role == "worker" else sv.Server(**options)
            closing.enter_context(member)
            barriers = Barriers(settings, closing)
            if member.gpu is not None:
                torch.cuda.set_device(member.gpu)
            workers, servers = settings.ranks("worker"), settings.ranks("server")
            part: Worker | Server
            if isinstance(member, sv.Node):
                part = Worker(member, servers, barriers.table)
            else:
                part = Server(member, workers, servers, barriers.table)
            barriers.wait()
            self._part, self._barriers, self._closing = part, barriers, closing.pop_all()

    def leave(self) -> None:
        part, barriers, self._part, self._barriers = self._part, self._barriers, None, None
        with self._closing:
            if isinstance(part, sv.Scheduler):
                part.wait()
            elif part is not None and barriers is not None:
                part.finish()
                barriers.wait()

    def _refusal(self, role: str) -> sv.Error:
        if self._part is None:
            return sv.Closed("this process is not in a job; call init first")
        return sv.Invalid(f"that call is for a {role}, but DMLC_ROLE is {self._role}")

    def barrier(self, servers: bool, workers: bool, all_instances: bool) -> None:
        if self._part is None:
            raise self._refusal("member")
        if self._barriers is not None:
            self._barriers.wait(servers, workers, all_instances)

    def worker(self) -> Worker:
        if not isinstance(self._part, Worker):
            raise self._refusal("worker")
        return self._part

    def server(self) -> Server:
        if not isinstance(self._part, Server):
            raise self._refusal("server")
        return self._part
