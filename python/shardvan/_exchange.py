"""Channels between workers and servers that run the user's code."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _arguments, _arrays, _clock, _native
from ._arrays import Array, Stream
from ._errors import Closed, Invalid, is_failure

if TYPE_CHECKING:
    from ._member import Peer

Keyed = Mapping[int, Array] | Mapping[tuple[int, int], Array] | Mapping[Any, Array]
Listed = tuple[int, int, tuple[int, ...], int, int]  # key, dtype, shape, address and bytes
_EVERY = -1
MAX_DEPTH = 256


class Timing(NamedTuple):
    """The stages of a request and its answer, in ns of the clock of the host where each happened.

    The three durations need no common clock. A stage that this end has not seen is 0.
    """

    worker: int
    server: int
    slot: int
    call: int
    called_ns: int
    started_ns: int
    sent_ns: int
    arrived_ns: int
    taken_ns: int
    answered_ns: int
    returned_ns: int
    collected_ns: int
    network_ns: int
    queue_ns: int
    server_ns: int


class _Owner:
    """What the arrays from `received` keep alive."""

    def __init__(self, *kept: object) -> None:
        self.kept = kept


class Channel:
    """One end of a channel. `Node.channel` and `Server.channel` open one.

    In each of its slots, a worker's call is one request to every server, and each answers once.
    Both are dicts of arrays. A key `7` means the same array to every peer, or for `into` one array
    with an equal slice from each; a key `(7, rank)` means that peer alone.

    On a GPU everything is ordered on `stream`, by default PyTorch's current one, and a call with
    its `wait_stream`, or a `wait_stream` with its answer, can be captured in a CUDA graph.
    """

    def __init__(
        self,
        member: Peer,
        name: str,
        sizes: tuple[int, int, int],
        workers: Iterable[int] | None,
        servers: Iterable[int] | None,
        device: Any,
        into: Sequence[Keyed] | None,
        spin: float | None,
        trace_calls: int,
    ) -> None:
        self.name = _arguments.text(name, "the name")
        self.depth = _arguments.integer(sizes[0], "depth", 1, MAX_DEPTH)
        self._member = member
        self._gpu = _arrays.device_gpu(device, member._gpu)
        worker_ranks, server_ranks = _arguments.ranks(workers), _arguments.ranks(servers)
        peers, every = (
            (worker_ranks, member.workers) if member._serves else (server_ranks, member.servers)
        )
        self.peers = tuple(range(every) if peers is None else sorted(peers))

        by_slot = [self._borrow(slot, True) for slot in into] if isinstance(into, Sequence) else []
        if into is not None and (len(by_slot) != self.depth or len(set(map(len, by_slot))) > 1):
            raise Invalid(f"into must have {self.depth} dicts of equal size, one for each slot")
        self._places = [place for slot in by_slot for place in slot]
        # The arrays of the last two messages to each slot and peer. A stream may still use both.
        self._borrowed: dict[tuple[int, int], tuple[object, object]] = {}
        self._captured: list[object] = []
        self._answer_places: dict[int, list[_native.Parcel]] = {}
        self._owners: weakref.WeakSet[_Owner] = weakref.WeakSet()
        self._native = _native.open_channel(
            member._native,
            name,
            self.depth,
            _arguments.byte_count(sizes[1], "request_bytes"),
            _arguments.byte_count(sizes[2], "answer_bytes"),
            worker_ranks,
            server_ranks,
            self._gpu != _arrays.HOST,
            self._places,
            len(self.peers),
            0 if spin is None else max(1, _arguments.milliseconds(spin * 1000)),
            _arguments.size(trace_calls, "trace_calls"),
        )
        member._channels.append(self)

    def _borrow(self, arrays: Keyed, writes: bool) -> list[_native.Parcel]:
        if type(arrays) is not dict and not isinstance(arrays, Mapping):
            raise Invalid(f"a dict of arrays by key is needed, not a {type(arrays).__name__}")
        parcels = []
        for key, array in arrays.items():
            number, peer = key if isinstance(key, tuple) and len(key) == 2 else (key, _EVERY)
            buffer = _native.borrow(array, f"the array with key {key}", writes, self._member._gpu)
            peer = _arguments.integer(peer, "the peer of a key", _EVERY)
            parcels.append((_arguments.size(number, "a key"), peer, buffer))
        return parcels

    def _keep(self, slot: int, peer: int, arrays: object) -> None:
        torch = sys.modules.get("torch") if self._gpu != _arrays.HOST else None
        if torch and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._captured.append(arrays)
        self._borrowed[slot, peer] = arrays, self._borrowed.get((slot, peer), (None,))[0]

    def call(
        self, arrays: Keyed, into: Keyed | None = None, *, slot: int = 0, stream: Stream = None
    ) -> None:
        """Send a request to every server. Their answers land in `into`, or in the channel's memory.

        If the slot's last call has not been waited for, this waits for it first.
        """
        sent = self._borrow(arrays, False)
        places = [] if into is None else self._borrow(into, True)
        handle = _arrays.stream_handle(stream, self._gpu)
        self._native.call(slot, sent, places, len(self.peers), handle)
        self._keep(slot, _EVERY, (sent, places))
        self._answer_places[slot] = places

    def answer(
        self, arrays: Keyed, *, slot: int = 0, worker: int | None = None, stream: Stream = None
    ) -> None:
        """Answer one worker, or the batch. Leave the arrays unchanged until its next request."""
        sent, peer = self._borrow(arrays, False), _EVERY if worker is None else worker
        self._native.answer(slot, peer, sent, _arrays.stream_handle(stream, self._gpu))
        self._keep(slot, peer, sent)

    def wait(self, slot: int = 0, timeout: float | None = None) -> None:
        """Wait for all answers, or on a server for one request from every worker.

        `Closed` is how a server learns that its workers are done.
        """
        self._native.wait(slot, _arguments.milliseconds(timeout))

    def wait_stream(self, slot: int = 0, *, stream: Stream = None) -> None:
        """The same for later work on a stream. A failure releases it too: see `check`."""
        self._native.wait_stream(slot, _arrays.stream_handle(stream, self._gpu))

    def wait_any(self, timeout: float | None = None) -> tuple[int, int]:
        """On a server, wait for the oldest request, and return its slot and its worker."""
        return self._native.wait_any(_arguments.milliseconds(timeout))

    def received(self, peer: int, *, slot: int = 0, torch: bool = False) -> dict[int, Array]:
        """What was last waited for from a peer, by key, with no copy.

        The arrays are NumPy's, or PyTorch's with `torch` and on a GPU. Their contents last until
        this end next calls or answers that peer in this slot.
        """
        for_torch = torch or self._gpu != _arrays.HOST
        parcels = self._native.received(slot, peer)
        return {parcel[0]: self._view(slot, parcel, for_torch) for parcel in parcels}

    def _view(self, slot: int, parcel: Listed, for_torch: bool) -> Array:
        _, dtype, shape, address, nbytes = parcel
        # The owner does not keep the arrays that were sent. Those may be earlier views, whose
        # owners would form a chain that is never freed.
        owner = _Owner(self._member._native, self._places, self._answer_places.get(slot))
        self._owners.add(owner)
        raw = _native.view(address, nbytes, self._gpu, for_torch, owner)
        return _arrays.shaped(raw, _arrays.library_dtype(dtype, for_torch), shape)

    def _close_if_unused(self) -> bool:
        """For a server whose workers have closed: close, unless a received array is still alive."""
        self._borrowed.clear()
        if len(self._owners) > 0:
            return False
        self.close()
        return True

    def check(self) -> None:
        """Raise the error that the channel has failed with, if any."""
        self._native.check()

    def cancel(self) -> None:
        """Fail the channel, which releases its waits and streams. Any thread may call this."""
        with suppress(Closed):
            self._native.cancel()

    def timing(self, slot: int = 0, peer: int | None = None) -> Timing:
        """Of the slot's latest finished call with a peer; by default, with the straggler."""
        return Timing(*self._native.timing(slot, _EVERY if peer is None else peer))

    def save_trace(self, path: _arguments.PathName) -> None:
        """Write the latest `trace_calls` calls as Chrome trace JSON."""
        self._native.save_trace(_arguments.path(path, "the trace's file"))

    def _prepare_close(self, failing: bool) -> None:
        with suppress(Closed):
            if len(self._owners) > 0:
                self._native.keep_memory()
            if failing or self._native.calls > 0:
                self._native.cancel()

    def _close(self, failing: bool) -> None:
        if self not in self._member._channels:
            return
        self._prepare_close(failing)
        _clock.poll_until(lambda: self._native.calls == 0, 1, 0.001)
        # If a signal's handler has interrupted this thread's own call, the node closes it later.
        # After an error it stays listed too, with the arrays that a stopped peer may still touch.
        with suppress(Closed):
            if self._native.close():
                self._member._channels.remove(self)
                self._places, self._borrowed, self._captured = [], {}, []
                self._answer_places = {}

    def close(self) -> None:
        """Let streams finish, and wait until no peer touches this end's arrays.

        Other threads' waits are cancelled. To drop what streams have left, `cancel` first.
        """
        self._close(False)

    def __enter__(self) -> Channel:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._close(is_failure(error))
