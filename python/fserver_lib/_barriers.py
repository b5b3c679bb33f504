"""Barriers that servers can be in.

Only workers have a barrier and the key-value table. So the processes of each barrier also attach to
the job as a group of workers, which moves no tensors and makes no links.
"""

from contextlib import ExitStack, suppress

import shardvan as sv
from shardvan._errors import blaming

from ._settings import Settings


class _Barrier:
    """A barrier of some roles' instances: all of them, or those with this one's index."""

    def __init__(self, settings: Settings, roles: tuple[str, ...], all_instances: bool) -> None:
        self._members = [
            (role, rank) for role in roles for rank in settings.ranks(role, all_instances)
        ]
        index = "all" if all_instances else settings.rank % settings.group_size
        options: sv.Options = {
            **settings.options,
            "attach": f"fserver/{'+'.join(roles)}/{index}",
            "rank": self._members.index((settings.role, settings.rank)),
            "workers": len(self._members),
            "local_reduce": "off",
        }
        self.node = sv.Node(**options)

    def wait(self) -> None:
        try:
            while True:
                with suppress(sv.Timeout):
                    return self.node.barrier()
        except sv.PeerLost as error:
            gone = [self._members[index] for index in error.workers]
            if not gone:
                raise
            names = " and ".join(f"{role} {rank}" for role, rank in gone)
            raise blaming(
                sv.PeerLost(f"{names} died or exited before a barrier or stop"),
                [rank for role, rank in gone if role == "worker"],
                [rank for role, rank in gone if role == "server"],
            ) from error


class Barriers:
    """Every barrier that this process can be in. All form at once, to notice any later death."""

    def __init__(self, settings: Settings, closing: ExitStack) -> None:
        self._role = settings.role
        self._barriers: dict[tuple[bool, bool], _Barrier] = {}
        for both in (True, False):
            roles = ("worker", "server") if both else (settings.role,)
            for all_instances in (True, False):
                if all_instances or settings.group_size > 1:
                    barrier = _Barrier(settings, roles, all_instances)
                    closing.enter_context(barrier.node)
                self._barriers[both, all_instances] = barrier
        self.table = self._barriers[True, True].node

    def wait(self, servers: bool = True, workers: bool = True, all_instances: bool = True) -> None:
        if servers if self._role == "server" else workers:
            self._barriers[servers and workers, all_instances].wait()
