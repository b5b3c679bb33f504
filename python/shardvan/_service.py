"""The server and the scheduler, each on threads of its own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from ._exchange import Channel, Keyed
from ._member import SCHEDULER, SERVER, Member, Options, Peer

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Server(Peer):
    """A server, which keeps its share of the store and can serve channels.

    Opening returns when the whole job has joined. With a GPU, it keeps and reduces shards there.
    """

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(SERVER, options)

    def channel(
        self,
        name: str,
        *,
        request_bytes: int,
        answer_bytes: int,
        depth: int = 1,
        workers: Iterable[int] | None = None,
        servers: Iterable[int] | None = None,
        device: Any = "cpu",
        into: Sequence[Keyed] | None = None,
        spin: float | None = None,
        trace_calls: int = 0,
    ) -> Channel:
        """As `Node.channel`. `into` has a dict for each slot, of where the requests land."""
        sizes = depth, request_bytes, answer_bytes
        return Channel(self, name, sizes, workers, servers, device, into, spin, trace_calls)

    def wait(self) -> None:
        """Serve until every worker has left, or has died and was not restarted in time.

        It raises `PeerLost` if the scheduler has died, or has declared this server lost.
        """
        self._native.wait()


class Scheduler(Member):
    """Listens at `scheduler` for `workers` and `servers`; `address` has the port that it took."""

    def __init__(self, **options: Unpack[Options]) -> None:
        super().__init__(SCHEDULER, options)
        self.address = self._native.address()

    def wait(self) -> None:
        """Wait until the job is over. If a member did not leave in good order, raise an error."""
        self._native.wait()
