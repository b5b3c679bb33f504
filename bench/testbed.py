"""Jobs on hosts behind shaped links, whose ranks take each step when they are told to.

A rank connects to a Unix socket and says its number. Then it answers each line with a line. So the
clock and the links' counters are read in one place for every library, the barriers around a round
cross no link, and a job that waits for its turn takes no CPU time.
"""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from mpi import Words, mca
from rows import ROOT, Failure
from traffic import Shape

sys.path.append(str(ROOT / "scripts/lib"))
from hosts import NETWORKS, Cluster, Host, Unavailable  # noqa: E402

START_PATIENCE_S = 180
LOG_TAIL = 4000
# All that a command starts ends with it, or with this process. Open MPI's daemons would stay for
# ever if their network went first.
TETHER = ["setpriv", "--pdeathsig=KILL", "unshare", "--pid", "--kill-child"]


def congestion_controls(library: str) -> list[str | None]:
    """None is the host's. shardvan replaces BBR with Reno by itself, so its peers get both."""
    is_bbr = Path("/proc/sys/net/ipv4/tcp_congestion_control").read_text().startswith("bbr")
    return [None, "reno"] if is_bbr and library != "shardvan" else [None]


@dataclass
class Round:
    seconds: float  # from before the first rank starts until the last has ended
    link_bytes: int  # on the busiest link, one way
    answers: list[str]


class Job(ExitStack):
    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.name, self.size = name, size
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="shardvan-")))
        self.log, self.address = self.folder / "log", self.folder / "socket"
        self.log.touch()
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(self.address))
        self._listener.listen(size)
        self._ranks: dict[int, tuple[socket.socket, TextIO]] = {}

    def failure(self, what: str) -> Failure:
        said = self.log.read_text(errors="replace")[-LOG_TAIL:]
        return Failure(f"{self.name}: {what}\n{said}".strip())

    def gather(self, launcher: subprocess.Popen[str]) -> None:
        """Wait until all ranks have come, and have joined each other."""
        deadline = time.monotonic() + START_PATIENCE_S
        self._listener.settimeout(0.2)
        while len(self._ranks) < self.size:
            if launcher.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"only {len(self._ranks)} of {self.size} ranks have started")
            with suppress(TimeoutError):
                connection = self.enter_context(self._listener.accept()[0])
                lines = self.enter_context(connection.makefile())
                self._ranks[int(lines.readline())] = connection, lines
        self.expect("join", "ready", START_PATIENCE_S)

    def ask(self, line: str, patience_s: float) -> list[str]:
        deadline, answers = time.monotonic() + patience_s, []
        for connection, _ in self._ranks.values():
            with suppress(OSError):  # the lack of an answer tells
                connection.sendall(f"{line}\n".encode())
        for rank, (connection, lines) in sorted(self._ranks.items()):
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                answers.append(lines.readline().strip())
            except TimeoutError:
                raise self.failure(f"rank {rank} took over {patience_s:.0f} s to {line}") from None
            except ConnectionError:
                answers.append("")
            if not answers[-1]:
                raise self.failure(f"rank {rank} ended when it was to {line}")
        return answers

    def expect(self, line: str, wanted: str, patience_s: float) -> None:
        for rank, answer in enumerate(self.ask(line, patience_s)):
            if answer != wanted:
                raise self.failure(f"rank {rank} answered {line!r} with {answer!r}")


class Forker(ExitStack):
    """The process of peers/forker.py, which imports a module of ranks once for all their jobs."""

    def __init__(
        self, python: str | Path, module: str, early: list[str] | None, gpu: bool = False
    ) -> None:
        """`early` has the arguments of the module's `load`. Without it each rank does its own
        imports. With it the ranks see no GPU, unless `gpu` says that loading leaves CUDA alone."""
        super().__init__()
        command = [str(python), str(ROOT / "bench/peers/forker.py"), module, json.dumps(early)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}  # as under torchrun
        if early is not None and not gpu:
            environment["CUDA_VISIBLE_DEVICES"] = ""
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, text=True, env=environment, preexec_fn=os.setpgrp
        )
        self.enter_context(self.process)
        self.callback(os.killpg, self.process.pid, signal.SIGKILL)

    def fork(self, job: Job, **order: Any) -> None:
        assert self.process.stdin is not None and self.process.stdout is not None
        order |= {"log": str(job.log), "address": str(job.address)}
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), f"{json.dumps(order)}\n".encode())
        if not (pid := self.process.stdout.readline()):
            raise Failure("cannot load the ranks' program")
        job.callback(
            os.kill, int(pid), signal.SIGKILL
        )  # it is never reaped, so its id stays its own


class Testbed(ExitStack):
    def __init__(self, shape: Shape, megabits: int | None, congestion: str | None = None) -> None:
        """Without a rate there are no links: the hosts are only names, on loopback."""
        super().__init__()
        self.shape, self.congestion = shape, congestion
        self.hosts: list[Host] = []
        if megabits is not None:
            try:
                self._cluster = self.enter_context(Cluster(len(shape.ranks) + shape.spare))
                self.hosts = self._cluster.hosts
                for host in self.hosts:
                    host.shape(megabits)
                    if congestion:
                        host.use_congestion_control(congestion)
            except Unavailable as error:
                self.close()
                raise Failure(f"cannot make shaped links: {error}") from None

    def time(self, job: Job, line: str, patience_s: float) -> Round:
        before, start = self._counters(), time.monotonic()
        answers = job.ask(line, patience_s)
        seconds = time.monotonic() - start
        moved = [now - then for then, now in zip(before, self._counters(), strict=True)]
        return Round(seconds, max(moved, default=0), answers)

    def _counters(self) -> list[int]:
        return [count for host in self.hosts for count in host.counters()]

    def _place(self, host: int, rank: int) -> dict[str, Any]:
        """Where a process goes, and what a launcher would tell it there."""
        if self.hosts:
            variables = {"MASTER_ADDR": self.hosts[0].address(), "GLOO_SOCKET_IFNAME": NETWORKS[0]}
            return {"host": self.hosts[host].pid, "variables": variables}
        variables = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        variables |= {"SHARDVAN_HOST_ID": f"host{host}", "SHARDVAN_LOCAL_REDUCE": "on"}
        # NCCL refuses two ranks on one GPU, unless each seems to have its own host.
        variables |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
        return {"host": None, "variables": variables | {"NCCL_IB_DISABLE": "1"}}

    @contextmanager
    def torch_job(
        self, forker: Forker, backend: str, *arguments: str, **variables: str
    ) -> Iterator[Job]:
        """shardvan's servers are on the spare hosts. Without any, they are as under torchrun."""
        shape, spare = self.shape, self.shape.spare if backend == "shardvan" else 0
        settings = {}
        if spare:
            master = self._place(0, 0)["variables"]["MASTER_ADDR"]
            settings = {
                "SHARDVAN_SCHEDULER": f"{master}:9400",
                "SHARDVAN_SECRET": secrets.token_hex(),
                "SHARDVAN_SERVERS": str(spare),
            }
        with Job(backend, shape.size) as job:
            for server in range(spare):
                place = self._place(len(shape.ranks) + server, shape.size + server)
                place["variables"] |= settings
                forker.fork(job, **place, server=server)
            if spare:
                settings["SHARDVAN_EMBED"] = "scheduler"
            work = {"backend": backend, "hosts": shape.host_of_ranks(), "arguments": arguments}
            for rank, host in enumerate(shape.host_of_ranks()):
                place = self._place(host, rank)
                place["variables"] |= settings | variables
                forker.fork(job, **place, **work, rank=rank)
            job.gather(forker.process)
            yield job

    @contextmanager
    def mpi_job(self, program: Path, name: str, tuning: Words) -> Iterator[Job]:
        """Open MPI takes shared memory inside a host, and TCP between hosts."""
        slots = zip(self.hosts, self.shape.ranks, strict=False)
        with Job(name, self.shape.size) as job, job.log.open("a") as log:
            command = [*self._cluster.mpirun(job.folder), "-n", str(job.size), *tuning]
            command += ["--host", ",".join(f"{host.name}:{count}" for host, count in slots)]
            command += mca(pml="ob1", btl="self,vader,tcp", btl_tcp_if_include=NETWORKS[0])
            command += mca(mpi_yield_when_idle=1, btl_vader_backing_directory=job.folder)
            command = self.hosts[0].command(*TETHER, *command, program, job.address)
            launcher = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, text=True
            )
            job.enter_context(launcher)
            job.callback(launcher.kill)
            job.gather(launcher)
            yield job
