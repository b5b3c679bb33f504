"""A job of tests/chaos's programs, whose processes can be killed, stopped and started again."""

import os
import secrets
import select
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from hosts import Host

WORKERS, SERVERS = 3, 2
PATIENCE = 60.0
"""Seconds after which whatever is awaited counts as hanging."""
MEMBERS = {
    None: "tests/chaos/chaos_member",
    "cuda": "tests/chaos/chaos_member_cuda",
    "stand-in": "tests/node/chaos_member_stand_in",
}
"""The members' program in a build, by the kind of GPU."""


class Violation(Exception):
    """The job has broken a promise; the text says which."""


@dataclass
class Event:
    time: float
    word: str
    rest: str


@dataclass(eq=False)
class Process:
    name: str
    popen: "subprocess.Popen[bytes]"
    host: Host | None
    events: list[Event] = field(default_factory=list)
    unread: bytes = b""
    doomed: bool = False
    """It may end in any way but a crash."""

    def said(self, word: str, since: float = 0) -> list[Event]:
        return [event for event in self.events if event.word == word and event.time >= since]

    def descriptors(self) -> int:
        return len(os.listdir(f"/proc/{self.popen.pid}/fd"))


class Job(ExitStack):
    """With hosts, the scheduler has the first, and every member one of its own."""

    def __init__(
        self,
        build: Path,
        folder: Path,
        env: dict[str, str],
        heartbeat: float,
        hosts: list[Host] | None,
    ) -> None:
        super().__init__()
        self.build, self.folder, self.hosts = build, folder, hosts
        self.names = [f"worker{rank}" for rank in range(WORKERS)]
        self.names += [f"server{rank}" for rank in range(SERVERS)]
        self.nics: dict[str, str] = {}
        """By role, where the members are not to choose."""
        self.gpu: str | None = None
        """A key of MEMBERS. All workers share GPU 0."""
        self.host_ids: dict[str, str] = {}
        """By name, where the members are to simulate hosts."""
        self.members: dict[str, Process] = {}
        self.started: list[Process] = []
        self.log = self.enter_context((folder / "log").open("ab"))
        self.env = {k: v for k, v in os.environ.items() if not k.startswith("SHARDVAN_")} | {
            "SHARDVAN_SECRET": secrets.token_hex(16),
            "SHARDVAN_WORKERS": str(WORKERS),
            "SHARDVAN_SERVERS": str(SERVERS),
            **env,
            "SHARDVAN_HEARTBEAT": str(heartbeat),
            "SHARDVAN_TIMEOUT": str(PATIENCE / 2),
            "SHARDVAN_REJOIN": str(PATIENCE),
            "TMPDIR": str(folder / "tmp"),
        }
        (folder / "tmp").mkdir()
        self.callback(self._kill_all)

    def launch(self) -> None:
        host = self.hosts[0] if self.hosts else None
        listen = f"{host.address() if host else '127.0.0.1'}:0"
        command = [str(self.build / "cli/shardvan"), "scheduler", "--listen", listen]
        self.scheduler = self._spawn("scheduler", command, host, {})
        assert self.scheduler.popen.stdout is not None
        self.env["SHARDVAN_SCHEDULER"] = self.scheduler.popen.stdout.readline().decode().strip()
        for name in self.names:
            self.start(name)
        self.await_passes(0)

    def _spawn(
        self, name: str, command: list[str], host: Host | None, env: dict[str, str]
    ) -> Process:
        popen = subprocess.Popen(
            host.command(*command) if host else command,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self.log,
            start_new_session=True,  # a group with a stopped process is hung up when it is orphaned
        )
        self.started.append(Process(name, popen, host))
        return self.started[-1]

    def start(self, name: str) -> Process:
        role, rank = name[:6], name[6:]
        command = [str(self.build / MEMBERS[self.gpu])]
        command += [str(self.folder / "checkpoint")] if role == "worker" else []
        host = self.hosts[1 + self.names.index(name)] if self.hosts else None
        env = {"SHARDVAN_ROLE": role, "SHARDVAN_RANK": rank}
        env |= {"SHARDVAN_NIC": self.nics[role]} if self.nics else {}
        env |= {"SHARDVAN_HOST_ID": self.host_ids[name]} if self.host_ids else {}
        if self.gpu and role == "worker":
            # NCCL takes several ranks on one GPU only if each seems to be a host of its own.
            env |= {"SHARDVAN_GPU": "0", "NCCL_HOSTID": name}
            env |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        self.members[name] = self._spawn(name, command, host, env)
        return self.members[name]

    def restart(self, name: str) -> None:
        """Its rank is taken until the scheduler has noticed the loss."""
        deadline = time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            process = self.start(name)
            process.doomed = True
            self.await_("a restart", lambda: bool(self.members[name].events))
            if process.said("joined"):
                process.doomed = False
                return
            if "taken twice" not in process.events[0].rest:
                break
        raise Violation(f"{name} cannot rejoin: {process.events[0].rest}")

    def workers(self) -> list[Process]:
        return [self.members[name] for name in self.names[:WORKERS]]

    def _read(self, process: Process) -> None:
        assert process.popen.stdout is not None
        data = os.read(process.popen.stdout.fileno(), 1 << 16)
        *lines, process.unread = (process.unread + data).split(b"\n")
        for line in lines:
            when, word, rest = line.decode(errors="replace").split(" ", 2)
            process.events.append(Event(float(when), word, rest))
            if word == "wrong" and not (process.doomed and "hangs" in rest):
                raise Violation(f"{process.name}: {rest}")
        if not data:
            process.popen.stdout.close()
            status = process.popen.wait()
            if status not in ((0, 1, 3, -9) if process.doomed else ()):
                last = process.events[-1].rest if process.events else ""
                raise Violation(f"{process.name} has ended with status {status}: {last}")

    def listen(self, seconds: float) -> None:
        """Take in what the processes say for that long."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            pipes = {p.popen.stdout: p for p in self.started if p.popen.stdout}
            for pipe in select.select([pipe for pipe in pipes if not pipe.closed], [], [], left)[0]:
                self._read(pipes[pipe])

    def await_(self, what: str, happened: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not happened():
            if time.monotonic() > deadline:
                raise Violation(f"{what} hangs")
            self.listen(0.01)

    def await_passes(self, since: float, word: str = "passed") -> None:
        self.await_("the job", lambda: all(len(w.said(word, since)) > 1 for w in self.workers()))

    def await_ends(self) -> None:
        self.await_(
            "the job's end",
            lambda: all(p.popen.stdout and p.popen.stdout.closed for p in self.started),
        )

    def story(self) -> str:
        """For a report: the latest events, passes apart, and the end of the log."""
        told = [(e.time, p.name, e) for p in self.started for e in p.events if e.word != "passed"]
        lines = [f"{t:.3f} {name} {e.word} {e.rest}" for t, name, e in sorted(told, key=first)]
        log = (self.folder / "log").read_text(errors="replace").splitlines()
        return "\n".join([*lines[-40:], *log[-25:]])

    def _kill_all(self) -> None:
        for process in self.started:
            process.popen.kill()
            process.popen.wait()
            if process.popen.stdout is not None:
                process.popen.stdout.close()


def first(entry: tuple[float, str, Event]) -> float:
    return entry[0]
