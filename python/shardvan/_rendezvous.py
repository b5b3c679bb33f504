"""How workers that were started with no scheduler learn where theirs will be.

They meet in PyTorch's store, which anyone who reaches its port can read. So each worker publishes a
new public key there, and rank 0 seals the job's secret to each key.
"""

import importlib
import ipaddress
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from . import _arguments, _clock, _native
from ._errors import Error, Invalid, PeerLost, Timeout, blaming
from ._member import integer_variable, variable

_LOOPBACK = "127.0.0.1"


def _process_group() -> Any:
    """torch.distributed, if the program has started it."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed is not None and distributed.is_initialized() else None


def rank_and_size(rank: int | None, size: int | None) -> tuple[int, int]:
    """This process's rank and the number of workers: as given, by its launcher, or 0 and 1."""
    found = 0, 1
    own = "SHARDVAN_RANK", "SHARDVAN_WORKERS"
    names = own if all(map(variable, own)) else _native.launcher_variables()
    if names is not None:
        found = integer_variable(names[0]), integer_variable(names[1])
    elif (distributed := _process_group()) is not None:
        found = distributed.get_rank(), distributed.get_world_size()
    if rank is None:
        rank = 0 if size == 1 else found[0]
    size = _arguments.integer(found[1] if size is None else size, "workers", 1)
    return _arguments.integer(rank, "rank", 0, size - 1), size


def _seconds(timeout: float | None) -> float:
    """The deadline of waits, as the library will read it."""
    if timeout is not None:
        return _arguments.milliseconds(timeout) / 1000
    if (text := variable("SHARDVAN_TIMEOUT")) is None:
        return _native.default_timeout_ms / 1000
    if (milliseconds := _native.parse_ms("SHARDVAN_TIMEOUT", text)) == 0:
        raise Invalid(f'SHARDVAN_TIMEOUT is "{text}"; it must be more than 0 seconds')
    return milliseconds / 1000


def _comes_true(condition: Callable[[], bool], seconds: float) -> bool:
    """It polls, because PyTorch's own waits do not answer Ctrl-C."""
    with _clock.held():
        return _clock.poll_until(condition, seconds, 0.1)


@contextmanager
def store_errors() -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except RuntimeError as error:
        raise Error(f"the workers cannot meet through PyTorch's store: {error}") from error


def address_toward(host: str) -> str:
    """This host's address on the route to another. Connecting a UDP socket sends nothing."""
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise Invalid(f"there is no route to {host!r} ({error}); check MASTER_ADDR") from None


def _own_address(store: Any) -> str:
    """This host's address on the route to the store, or the best guess at it."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    if host := getattr(store, "host", None) or variable("MASTER_ADDR"):
        return address_toward(host)
    with suppress(Invalid):  # a container's name often does not resolve
        return address_toward(socket.gethostname())
    return _LOOPBACK


def reachable_address(hosts: list[str]) -> str:
    """An address of rank 0 that all reach, given each rank's. Rank 0's own may be loopback."""
    remote = [host for host in hosts if not ipaddress.ip_address(host).is_loopback]
    if not remote or len(set(hosts)) == 1:
        return _LOOPBACK
    return address_toward(next((host for host in remote if host != hosts[0]), remote[0]))


@dataclass
class JobInfo:
    """What rank 0 tells the others. It alone gets `listen`, and fills in `port`."""

    servers: int
    secret: str | None
    listen: str | None = None
    port: str = ""
    address: str = ""


@dataclass
class Rendezvous:
    rank: int
    size: int
    store: Any  # a torch.distributed.Store; None for a job of one
    prefix: str
    seconds: float

    def _worker_keys(self) -> list[str]:
        return [f"{self.prefix}worker/{rank}" for rank in range(self.size)]

    def _await(self, keys: list[str]) -> list[Any]:
        if not _comes_true(lambda: self.store.check(keys), self.seconds):
            came = [self.store.check([key]) for key in self._worker_keys()]
            late = [rank for rank in range(self.size) if not came[rank]] or [0]
            who = f"worker{'s' * (len(late) > 1)} {', '.join(map(str, late))}"
            raise blaming(Timeout(f"waited {self.seconds:g} s for {who} to begin the job"), late)
        return [json.loads(self.store.get(key)) for key in keys]

    def _read_outcome(self, info: JobInfo, keys: _native.KeyPair) -> None:
        (outcome,) = self._await([self.prefix + "job"])
        if outcome.get("late"):
            raise blaming(Timeout(outcome["error"]), outcome["late"])
        if "error" in outcome:
            raise blaming(PeerLost(f"worker 0 cannot host the scheduler: {outcome['error']}"), [0])
        info.address, info.servers = outcome["address"], outcome["servers"]
        if outcome["is_sealed"]:
            box = self.store.get(f"{self.prefix}secret/{self.rank}")
            info.secret = keys.unseal(box).decode()

    @contextmanager
    def exchange(self, listen: str | None, servers: int, secret: str | None) -> Iterator[JobInfo]:
        """Rank 0 opens the scheduler inside the `with` block. If that fails, all ranks do."""
        info, keys = JobInfo(servers, secret), _native.KeyPair()
        if self.store is not None:
            mine = {"host": _own_address(self.store), "key": keys.public_key.hex()}
            self.store.set(self._worker_keys()[self.rank], json.dumps(mine))
        if self.rank != 0:
            yield info
            self._read_outcome(info, keys)
            return
        outcome: dict[str, Any] = {"error": "it was interrupted"}
        try:
            workers = [] if self.store is None else self._await(self._worker_keys())
            host = _arguments.split_address(listen or "")[0]
            if host in ("", "*", "0.0.0.0", "::"):
                host = reachable_address([worker["host"] for worker in workers])
            info.listen = listen or _arguments.join_address(host, "0")
            yield info
            info.address = _arguments.join_address(host, info.port)
            if secret is not None:
                for rank in range(1, self.size):
                    box = _native.seal(secret.encode(), bytes.fromhex(workers[rank]["key"]))
                    self.store.set(f"{self.prefix}secret/{rank}", box)
            outcome = {"address": info.address, "servers": servers, "is_sealed": bool(secret)}
        except Error as error:
            outcome = {"error": str(error), "late": error.workers}
            raise
        finally:
            if self.store is not None:
                self.store.set(self.prefix + "job", json.dumps(outcome))


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


@cache
def _tcp_store(host: str, port: int, serves: bool, pid: int) -> Any:
    """The store is cached for this process's later jobs, and for workers that still read it."""
    try:
        distributed = importlib.import_module("torch.distributed")
    except ImportError:
        raise Invalid("meeting at MASTER_ADDR needs PyTorch; or set SHARDVAN_SCHEDULER") from None
    return distributed.TCPStore(host, port, None, serves, wait_for_workers=False, multi_tenant=True)


def _default_store(rank: int, size: int, seconds: float) -> Any:
    if (distributed := _process_group()) is not None:
        return distributed.distributed_c10d._get_default_store()
    if not ((host := variable("MASTER_ADDR")) and variable("MASTER_PORT")):
        raise Invalid(
            f"this is worker {rank} of {size}, but nothing says where the others are; use torchrun "
            "or shardvan launch, or set SHARDVAN_SCHEDULER, or MASTER_ADDR and MASTER_PORT"
        )
    port = _arguments.integer(integer_variable("MASTER_PORT"), "MASTER_PORT", 1, 65535)
    serves = rank == 0 and variable("TORCHELASTIC_USE_AGENT_STORE") != "True"
    if not serves and not _comes_true(lambda: _is_listening(host, port), seconds):
        why = f"waited {seconds:g} s for worker 0 at {host}:{port} (MASTER_ADDR and MASTER_PORT)"
        raise blaming(Timeout(why), [0])
    return _tcp_store(host, port, serves, os.getpid())


def find(
    store: Any, rank: int, size: int, timeout: float | None, restarts: str | None
) -> Rendezvous:
    """A store can outlive a job, so each rank counts its jobs there, and each job has its own keys.

    Each restart by torchrun counts anew, since the earlier ranks may have counted unevenly.
    """
    if size == 1:
        return Rendezvous(rank, size, None, "", 0)
    seconds, run = _seconds(timeout), f"shardvan/{restarts or 0}"
    with store_errors():
        if store is None:
            store = _default_store(rank, size, seconds)
        job = store.add(f"{run}/jobs/{rank}", 1)
    return Rendezvous(rank, size, store, f"{run}/{job}/", seconds)
