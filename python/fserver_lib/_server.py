"""A server's requests, in each worker's order, and its answers."""

import itertools
import json
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

import shardvan as sv
import torch
from shardvan import _arguments, _arrays, _exchange
from shardvan._arguments import LONGEST_MS

from . import _protocol
from ._protocol import CALL, HEADER_KEY, MAX_TENSORS, MOVE, RESERVED_CALL, Spec

Request = tuple[int, list[torch.Tensor], list[int]]
Batch = list[Request]

_KEPT_VIEWS = 4096


class _End:
    """This server's end of one of a worker's channels, which are numbered by generation."""

    def __init__(
        self, channel: sv.Channel, generation: int, gpu: int | None, slices_version: int
    ) -> None:
        self.channel, self.generation, self.gpu = channel, generation, gpu
        self.slices_version = slices_version  # the peer's, when the channel opened
        self.views: dict[tuple[object, ...], torch.Tensor] = {}

    def tensor(self, slot: int, parcel: _exchange.Listed) -> torch.Tensor:
        """Views are cached, since making one is slow. The program gets an alias, to reshape."""
        view = self.views.get(parcel[1:])
        if view is None:
            if len(self.views) == _KEPT_VIEWS:
                self.views.clear()
            with torch.inference_mode(False):
                view = self.views[parcel[1:]] = self.channel._view(slot, parcel, True)
        return view.detach()


class _Peer:
    """One worker, as its server sees it."""

    def __init__(self, server: sv.Server, rank: int, servers: range, table: sv.Node) -> None:
        self.rank = rank
        self.slices: dict[int, torch.Tensor] = {}  # the registered buffers, as bytes, by key
        self.slices_version = 0  # counts their changes
        self.ready: Request | None = None  # taken for a batch that is not whole yet
        self._server, self._servers, self._table = server, servers, table
        self._replacements = 0
        self._opened: queue.SimpleQueue[tuple[int, _End | sv.Error]] = queue.SimpleQueue()
        self._end: _End | None = None
        self._generation = self._taken = 0
        # Requests that have overtaken an earlier one, by number: their slots and parcels.
        self._early: dict[int, tuple[int, list[_exchange.Listed]]] = {}
        self._retired: list[_End] = []
        threading.Thread(target=self._open_channels, name="fserver", daemon=True).start()

    def _open(self, generation: int, spec: Spec) -> _End:
        gpu = self._server.gpu if spec.on_gpu else None
        slices_version, slices = self.slices_version, list(self.slices.items())
        on_gpu = gpu is not None
        usable = [(key, part) for key, part in slices if len(part) and part.is_cuda == on_gpu]
        channel = self._server.channel(
            _protocol.channel_name(self.rank, generation),
            depth=spec.depth,
            request_bytes=spec.request_bytes,
            answer_bytes=spec.answer_bytes,
            workers=[self.rank],
            servers=self._servers,
            device="cpu" if gpu is None else "cuda",
            into=[dict(usable[-MAX_TENSORS:])] * spec.depth,
        )
        return _End(channel, generation, gpu, slices_version)

    def _open_channels(self) -> None:
        """Open each channel that the worker announces, until the table is gone."""
        with suppress(sv.Error):
            for generation in itertools.count():
                name = _protocol.channel_name(self.rank, generation)
                spec = _protocol.await_value(self._table, name)
                try:
                    self._opened.put((generation, self._open(generation, Spec(*json.loads(spec)))))
                except sv.Error as error:
                    self._opened.put((generation, error))

    def _current(self) -> _End:
        """The channel that the worker calls on now. It skips those that it has failed to open."""
        while self._end is None:
            generation, opened = self._opened.get()
            if generation == self._generation:
                if isinstance(opened, sv.Error):
                    self._opened.put((generation, opened))
                    raise opened
                self._end = opened
        return self._end

    def _close_retired(self, closed_below: int) -> None:
        """Close old channels that no tensor points into, once the worker has closed its ends."""
        for end in list(self._retired):
            if end.generation < closed_below and end.channel._close_if_unused():
                self._retired.remove(end)

    def take(self) -> tuple[_End, int, int, int, list[_exchange.Listed]]:
        """The next request's channel end, slot, kind, count of answering tensors, and parcels."""
        while True:
            end = self._current()
            native = end.channel._native
            while self._taken not in self._early:
                try:
                    slot, _ = native.wait_any(LONGEST_MS)
                except sv.Closed as error:
                    if self._server._native.closed:
                        raise
                    raise self.blame(sv.Closed("has left the job")) from error
                parcels = native.received(slot, self.rank)
                self._early[parcels[0][2][1]] = slot, parcels
            slot, parcels = self._early[self._taken]
            _, _, kind, detail, closed_below = parcels[0][2]
            if kind not in (CALL, RESERVED_CALL, MOVE):
                raise self.blame(sv.Closed("has called stop, so no more batches will come"))
            del self._early[self._taken]
            self._taken += 1
            if self._retired:
                self._close_retired(closed_below)
            if kind != MOVE:
                return end, slot, kind, detail, parcels[1:]
            end.views.clear()
            self._retired.append(end)
            self._end, self._generation = None, detail

    def redirect(self) -> None:
        """Return once the worker's next call will go to a channel with the latest slices."""
        name = _protocol.replacement_name(self.rank, self._server.rank, self._replacements)
        self._replacements += 1
        self._table.put(name, b"")
        try:
            self._table.get(name + _protocol.CONFIRMED)
        except sv.Timeout as error:
            raise self.blame(sv.Timeout("has not confirmed the new buffer")) from error

    def blame(self, error: sv.Error) -> sv.Error:
        error.args, error.workers = (f"worker {self.rank} {error}",), [self.rank]
        return error

    def place(self, key: int, tensor: torch.Tensor) -> torch.Tensor:
        """Bring a tensor to its registered slice, if the channel has not."""
        part = self.slices[key]
        if tensor.data_ptr() == part.data_ptr() or tensor.nbytes == 0:
            return tensor
        if tensor.nbytes > len(part):
            sizes = f"{tensor.nbytes} bytes with key {key}, whose registered slice has {len(part)}"
            raise self.blame(sv.Invalid(f"has pushed {sizes}"))
        start = part[: tensor.nbytes]
        _protocol.fill(start, tensor.view(-1).view(torch.uint8))
        placed: torch.Tensor = _arrays.shaped(start, tensor.dtype, tensor.shape)
        return placed


class Server:
    def __init__(self, server: sv.Server, workers: range, servers: range, table: sv.Node) -> None:
        self._gpu = server.gpu
        self._peers = [_Peer(server, rank, servers, table) for rank in workers]
        self._lock = threading.Lock()  # for taking requests
        self._taken = 0
        self._unanswered: dict[int, tuple[_Peer, _End, int, int]] = {}

    def _take(self, peer: _Peer) -> Request:
        end, slot, kind, answers, parcels = peer.take()
        comm_id, self._taken = self._taken, self._taken + 1
        tensors, keys = [], []
        for parcel in parcels:
            key, tensor = parcel[0], end.tensor(slot, parcel)
            if key in peer.slices:
                tensor = peer.place(key, tensor)
            elif answers == 0 or kind != RESERVED_CALL:
                tensor = tensor.clone()
            tensors.append(tensor)
            keys.append(key)
        self._unanswered[comm_id] = peer, end, slot, answers
        if answers == 0:  # a program need not respond to a call that only pushes
            self.respond([], comm_id)
        return comm_id, tensors, keys

    def get_batch(self) -> Batch:
        with self._lock:
            batch = []
            for peer in self._peers:
                peer.ready = peer.ready or self._take(peer)
                batch.append(peer.ready)
            for peer in self._peers:
                peer.ready = None
            return batch

    def respond(self, tensors: Sequence[torch.Tensor], comm_id: int) -> None:
        _protocol.check_tensors(tensors, "the response")
        unanswered = self._unanswered.get(comm_id)
        if unanswered is None:
            if not tensors and comm_id in range(self._taken):
                return
            raise sv.Invalid(f"comm_id {comm_id!r} is not of a request that awaits any tensors")
        peer, end, slot, answers = unanswered
        if len(tensors) != answers:
            count = f"{answers} tensors from this server, but the response has {len(tensors)}"
            raise peer.blame(sv.Invalid(f"pulls {count}"))
        answer: dict[int, object] = {}
        for index, tensor in enumerate(tensors):
            answer[index] = _protocol.fitted(tensor, end.gpu)
        if end.slices_version != peer.slices_version:
            answer[HEADER_KEY] = _protocol.numbers_array()
        end.channel.answer(answer, slot=slot)
        del self._unanswered[comm_id]

    def register(self, tensor: torch.Tensor, workers: Sequence[int], keys: Sequence[int]) -> None:
        _protocol.check_tensors([tensor], "the buffer")
        if len(workers) != len(keys) or (len(keys) == 0 and tensor.numel() > 0):
            raise sv.Invalid(f"there are {len(workers)} ranks and {len(keys)} keys; give pairs")
        if not tensor.is_contiguous() or tensor.numel() % max(len(keys), 1) != 0:
            raise sv.Invalid(f"the buffer must be contiguous, and divide into {len(keys)} slices")
        if tensor.is_cuda and tensor.device.index != self._gpu:
            raise sv.Invalid(f"the buffer is on {tensor.device}, which is not STEPMESH_GPU")
        last = len(self._peers) - 1
        peers = [self._peers[_arguments.integer(rank, "a rank", 0, last)] for rank in workers]
        keys = [_arguments.integer(key, "a key", 0, HEADER_KEY - 1) for key in keys]
        if len(set(zip(peers, keys, strict=True))) < len(keys):
            raise sv.Invalid("a worker's key is given twice; each has one slice")
        whole = tensor.new_empty(0, dtype=torch.uint8)
        if tensor.numel() > 0:
            whole = tensor.detach().view(-1).view(torch.uint8)
        parts = whole.view(len(keys), len(whole) // max(len(keys), 1))
        redirected = set()
        for peer, key, part in zip(peers, keys, parts, strict=True):
            old = peer.slices.get(key)
            if old is None or (old.data_ptr(), len(old)) != (part.data_ptr(), len(part)):
                peer.slices[key] = part
                peer.slices_version += 1
                if old is not None:
                    redirected.add(peer)
        for peer in redirected:
            peer.redirect()

    def finish(self) -> None:
        """Before stopping: an answer is sent only when its stream reaches it."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
