"""PyTorch's default rendezvous, env://, under `shardvan launch`, which sets no MASTER_ADDR."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

from torch._C._distributed_c10d import Store, TCPStore
from torch.distributed.constants import default_pg_timeout
from torch.distributed.rendezvous import _rendezvous_handlers

from .._meeting import _address_toward, own_place
from .._member import variable
from . import _world


def _meet(timeout: timedelta) -> tuple[Store, int, int]:
    """Rank 0 hosts PyTorch's store, whose address travels through the job's key-value table."""
    rank, size = own_place(None, None)
    node = _world.open_node(range(size), timeout, None, rank)
    scheduler = (node.scheduler or "").removeprefix("tcp://").rpartition(":")[0].strip("[]")
    if rank != 0:
        host, port = node.get("torch/store").decode().split()
        if ip_address(host).is_loopback:  # rank 0 is on the scheduler's host
            host = scheduler
        return TCPStore(host, int(port), size, False, timeout), rank, size
    host = _address_toward(scheduler)
    store = TCPStore(host, 0, size, True, timeout, wait_for_workers=False)
    node.put("torch/store", f"{host} {store.port}".encode())
    return store, rank, size


def register() -> None:
    usual = _rendezvous_handlers["env"]

    def handler(url: str, **options: Any) -> Iterator[tuple[Store, int, int]]:
        if variable("SHARDVAN_SCHEDULER") and not variable("MASTER_ADDR"):
            yield _meet(options.get("timeout", default_pg_timeout))
        else:
            yield from usual(url, **options)

    _rendezvous_handlers["env"] = handler
