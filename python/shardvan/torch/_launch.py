"""PyTorch's default rendezvous, env://, under `shardvan launch`, which sets no MASTER_ADDR."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist
from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import _rendezvous_handlers

from .. import _arguments, _linger
from .._member import variable
from .._rendezvous import address_toward, rank_and_size, reachable_address
from . import _pytorch, _world

Results = Iterator[tuple[Store, int, int]]


def _host_store(host: str, size: int, timeout: timedelta) -> TCPStore:
    """A store has no authentication, so this one listens at one address, not at all of them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener:
        port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore(
        host, port, size, True, timeout, wait_for_workers=False, master_listen_fd=descriptor
    )


def _through_job(timeout: timedelta) -> tuple[Store, int, int]:
    """Rank 0 hosts PyTorch's store, whose address travels through the job's key-value table."""
    rank, size = rank_and_size(None, None)
    device = _pytorch.argument("init_process_group", "device_id")
    node = _world.open_launched(rank, size, timeout, device)
    scheduler = _arguments.split_address(node.scheduler or "")[0]
    node.put(f"torch/host/{rank}", address_toward(scheduler).encode())
    if rank != 0:
        host, port = node.get("torch/store").decode().split()
        return TCPStore(host, int(port), size, False, timeout), rank, size
    host = reachable_address([node.get(f"torch/host/{each}").decode() for each in range(size)])
    store = _host_store(host, size, timeout)
    node.put("torch/store", f"{host} {store.port}".encode())
    return store, rank, size


def _handle(usual: Callable[..., Results], url: str, **options: Any) -> Results:
    if not dist.is_initialized():
        _linger.await_own_jobs()  # or this rank could reach the store of the world before
    if url.startswith("env:") and variable("SHARDVAN_SCHEDULER") and not variable("MASTER_ADDR"):
        yield _through_job(options.get("timeout", default_pg_timeout))
    else:
        yield from usual(url, **options)


def register() -> None:
    for scheme in "env", "tcp":
        _rendezvous_handlers[scheme] = partial(_handle, _rendezvous_handlers[scheme])
