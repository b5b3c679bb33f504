"""Joining a job, or making one whose scheduler and servers live inside its workers."""

from __future__ import annotations

import secrets
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from . import _arguments, _rendezvous
from ._errors import Invalid
from ._member import Options, forget, integer_variable, variable
from ._node import Node
from ._service import Scheduler

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _server_count(given: int | None, workers: int) -> int:
    if given is None:
        given = integer_variable("SHARDVAN_SERVERS") if variable("SHARDVAN_SERVERS") else workers
    if (count := _arguments.integer(given, "servers")) > workers:
        raise Invalid(f"servers is {count}, but each of {workers} workers hosts at most one")
    return count


def _join_timeout(options: Options) -> float | None:
    """In seconds. The rendezvous through a store is part of forming the job."""
    for what, time in (
        ("join_timeout", options.get("join_timeout")),
        ("SHARDVAN_JOIN_TIMEOUT", variable("SHARDVAN_JOIN_TIMEOUT")),
        ("timeout", options.get("timeout")),
    ):
        if time is not None:
            return _arguments.deadline_ms(time, what) / 1000
    return None


def _listening_address(given: str | None) -> str | None:
    """It is checked here, because the library's error would name the option `scheduler`."""
    name, address = ("listen", given) if given else ("SHARDVAN_LISTEN", variable("SHARDVAN_LISTEN"))
    if address is not None:
        _, colon, port = _arguments.text(address, name).strip().rpartition(":")
        if not (colon and port.isdecimal() and int(port) <= 65535):
            raise Invalid(f"{name} is {address!r}; it must be HOST:PORT, such as 0.0.0.0:9400")
    return address


def _new_secret(rendezvous: _rendezvous.Rendezvous) -> str | None:
    return secrets.token_hex(32) if rendezvous.rank == 0 else None


def _host(
    rendezvous: _rendezvous.Rendezvous,
    listen: str | None,
    servers: int,
    made: str | None,
    options: Options,
) -> Node:
    """Open a worker that hosts a server, and on rank 0 the scheduler too.

    Rank 0's count of servers holds for all, and so does the secret that it has `made`, if any.
    """
    options = {**options, "rank": rendezvous.rank, "workers": rendezvous.size, "servers": servers}
    options["embed"] = "server"
    options["secret"] = options.get("secret") or made
    scheduler = None
    with ExitStack() as undoing:
        # The library does not embed this one, since the others must be told the port that it takes.
        with _rendezvous.store_errors(), rendezvous.exchange(listen, servers, made) as info:
            if info.listen is not None:
                own: Options = {**options, "scheduler": info.listen, "rank": None}
                scheduler = undoing.enter_context(Scheduler(**own))
                info.port = _arguments.split_address(scheduler.address)[1]
        options["scheduler"], options["servers"] = info.address, info.servers
        options["secret"] = options["secret"] or info.secret
        node = Node(**options)
        undoing.pop_all()
    if scheduler is not None:
        forget(scheduler)
        node._hosted = scheduler
    return node


def init(*, store: Any = None, listen: str | None = None, **options: Unpack[Options]) -> Node:
    """Open this process's worker, and return when the whole job has joined.

    With a scheduler's address, as under `shardvan launch`, it joins that job, and hosts what
    `embed` says. Otherwise rank 0 hosts the scheduler and every worker a server, or the first
    `servers` of them. Under torchrun they meet through PyTorch's store, or through `store` with the
    options `rank` and `workers`. A program that runs alone is a job of one.

    `listen`, or SHARDVAN_LISTEN, is the "host:port" of a hosted scheduler, for jobs that `connect`.
    What a worker hosts stays until the others have left, unless its program fails.
    """
    if scheduler := options.get("scheduler") or variable("SHARDVAN_SCHEDULER"):
        if listen:
            raise Invalid(f"listen is {listen!r}, but the job has a scheduler, at {scheduler}")
        return Node(**options)
    if options.get("attach") or variable("SHARDVAN_ATTACH"):
        raise Invalid("attaching to a job needs its address; set SHARDVAN_SCHEDULER")
    rank, size = _rendezvous.rank_and_size(options.get("rank"), options.get("workers"))
    listen = _listening_address(listen)
    restarts = variable("TORCHELASTIC_RESTART_COUNT")
    rendezvous = _rendezvous.find(store, rank, size, _join_timeout(options), restarts)
    has_secret = bool(options.get("secret") or variable("SHARDVAN_SECRET"))
    servers = _server_count(options.get("servers"), size)
    return _host(
        rendezvous, listen, servers, None if has_secret else _new_secret(rendezvous), options
    )


def init_apart(store: Any, options: Options) -> Node:
    """Open a worker of a further job, with the options `rank` and `workers`.

    Its workers may belong to different jobs, so it takes neither address nor secret from theirs.
    """
    rank, size = _rendezvous.rank_and_size(options["rank"], options["workers"])
    rendezvous = _rendezvous.find(store, rank, size, _join_timeout(options), None)
    return _host(rendezvous, None, size, _new_secret(rendezvous), options)


def connect(address: str | None = None, /, **options: Unpack[Options]) -> Node:
    """Attach to the running job whose scheduler is at `address`, to read its tensors.

    It needs that job's `secret`, or SHARDVAN_SECRET. The processes of one torchrun, mpirun, srun or
    `shardvan launch` attach together, under the name `attach`, and have their own ranks.
    """
    rank, size = _rendezvous.rank_and_size(options.get("rank"), options.get("workers"))
    options = {
        **options,
        "scheduler": address or options.get("scheduler"),
        "attach": options.get("attach") or variable("SHARDVAN_ATTACH") or "readers",
        "rank": rank,
        "workers": size,
    }
    return Node(**options)
