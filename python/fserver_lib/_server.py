"""A server's requests, in each worker's order, and its answers."""

import itertools
import json
import math
import queue
import threading
from collections.abc import Sequence
from contextlib import suppress

import shardvan as sv
import torch
from shardvan import _arguments, _arrays, _exchange

from . import _protocol
from ._protocol import CALL, MAX_TENSORS, MOVE, OWN_KEY, RESERVED_CALL, Plan

Request = tuple[int, list[torch.Tensor], list[int]]
Batch = list[Request]

_FOREVER_MS = _arguments.milliseconds(math.inf)
_KEPT_VIEWS = 4096


class _Lane:
    def __init__(self, channel: sv.Channel, generation: int, gpu: int | None, edition: int) -> None:
        self.channel, self.generation, self.gpu = channel, generation, gpu
        self.edition = edition  # of the registered slices when it opened
        self.views: dict[tuple[object, ...], torch.Tensor] = {}

    def tensor(self, slot: int, parcel: _exchange.Listed) -> torch.Tensor:
        """Views are kept, since making one is slow. The program may reshape its own alias."""
        view = self.views.get(parcel[1:])
        if view is None:
            if len(self.views) == _KEPT_VIEWS:
                self.views.clear()
            with torch.inference_mode(False):
                view = self.views[parcel[1:]] = self.channel._view(slot, parcel, True)
        return view.detach()


class _Caller:
    """One worker, as its server sees it."""

    def __init__(self, server: sv.Server, rank: int, servers: range, table: sv.Node) -> None:
        self.rank = rank
        self.slices: dict[int, torch.Tensor] = {}  # of bytes, by key
        self.edition = 0
        self.ready: Request | None = None  # taken for a batch that is not whole yet
        self._server, self._servers, self._table = server, servers, table
        self._replacements = 0
        self._opened: queue.SimpleQueue[tuple[int, _Lane | sv.Error]] = queue.SimpleQueue()
        self._lane: _Lane | None = None
        self._generation = self._taken = 0
        self._early: dict[int, tuple[int, list[_exchange.Listed]]] = {}
        self._retired: list[_Lane] = []
        threading.Thread(target=self._follow, name="fserver", daemon=True).start()

    def _open(self, generation: int, plan: Plan) -> _Lane:
        gpu = self._server.gpu if plan.on_gpu else None
        edition, slices = self.edition, list(self.slices.items())
        on_gpu = gpu is not None
        usable = [(key, part) for key, part in slices if len(part) and part.is_cuda == on_gpu]
        channel = self._server.channel(
            _protocol.channel_name(self.rank, generation),
            depth=plan.depth,
            request_bytes=plan.request_bytes,
            answer_bytes=plan.answer_bytes,
            workers=[self.rank],
            servers=self._servers,
            device="cpu" if gpu is None else "cuda",
            into=[dict(usable[-MAX_TENSORS:])] * plan.depth,
        )
        return _Lane(channel, generation, gpu, edition)

    def _follow(self) -> None:
        """Open each channel that the worker plans. Without the table, it can plan no more."""
        with suppress(sv.Error):
            for generation in itertools.count():
                name = _protocol.channel_name(self.rank, generation)
                plan = _protocol.await_value(self._table, name)
                try:
                    self._opened.put((generation, self._open(generation, Plan(*json.loads(plan)))))
                except sv.Error as error:
                    self._opened.put((generation, error))

    def _current(self) -> _Lane:
        """The worker skips the generations that it has failed to open."""
        while self._lane is None:
            generation, opened = self._opened.get()
            if generation == self._generation:
                if isinstance(opened, sv.Error):
                    self._opened.put((generation, opened))
                    raise opened
                self._lane = opened
        return self._lane

    def _close_retired(self, closed_below: int) -> None:
        """Only after the worker, for whom closing would wait, and once no tensor points there."""
        for lane in list(self._retired):
            if lane.generation < closed_below and lane.channel._close_if_unused():
                self._retired.remove(lane)

    def take(self) -> tuple[_Lane, int, int, int, list[_exchange.Listed]]:
        """The next request's lane, slot, kind, count of answering tensors, and parcels."""
        while True:
            lane = self._current()
            native = lane.channel._native
            while self._taken not in self._early:
                try:
                    slot, _ = native.wait_any(_FOREVER_MS)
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
                return lane, slot, kind, detail, parcels[1:]
            lane.views.clear()
            self._retired.append(lane)
            self._lane, self._generation = None, detail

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
        self._callers = [_Caller(server, rank, servers, table) for rank in workers]
        self._lock = threading.Lock()  # for taking requests
        self._taken = 0
        self._owed: dict[int, tuple[_Caller, _Lane, int, int]] = {}

    def _take(self, caller: _Caller) -> Request:
        lane, slot, kind, answers, parcels = caller.take()
        comm_id, self._taken = self._taken, self._taken + 1
        tensors, keys = [], []
        for parcel in parcels:
            key, tensor = parcel[0], lane.tensor(slot, parcel)
            if key in caller.slices:
                tensor = caller.place(key, tensor)
            elif answers == 0 or kind != RESERVED_CALL:
                tensor = tensor.clone()
            tensors.append(tensor)
            keys.append(key)
        self._owed[comm_id] = caller, lane, slot, answers
        if answers == 0:  # a program need not respond to a call that only pushes
            self.respond([], comm_id)
        return comm_id, tensors, keys

    def get_batch(self) -> Batch:
        with self._lock:
            batch = []
            for caller in self._callers:
                caller.ready = caller.ready or self._take(caller)
                batch.append(caller.ready)
            for caller in self._callers:
                caller.ready = None
            return batch

    def respond(self, tensors: Sequence[torch.Tensor], comm_id: int) -> None:
        _protocol.check_tensors(tensors, "the response")
        owed = self._owed.get(comm_id)
        if owed is None:
            if not tensors and comm_id in range(self._taken):
                return
            raise sv.Invalid(f"comm_id {comm_id!r} is not of a request that awaits any tensors")
        caller, lane, slot, answers = owed
        if len(tensors) != answers:
            count = f"{answers} tensors from this server, but the response has {len(tensors)}"
            raise caller.blame(sv.Invalid(f"pulls {count}"))
        answer: dict[int, object] = {}
        for index, tensor in enumerate(tensors):
            answer[index] = _protocol.fitted(tensor, lane.gpu)
        if lane.edition != caller.edition:
            answer[OWN_KEY] = _protocol.note()
        lane.channel.answer(answer, slot=slot)
        del self._owed[comm_id]

    def register(self, tensor: torch.Tensor, workers: Sequence[int], keys: Sequence[int]) -> None:
        _protocol.check_tensors([tensor], "the buffer")
        if len(workers) != len(keys) or (len(keys) == 0 and tensor.numel() > 0):
            raise sv.Invalid(f"there are {len(workers)} ranks and {len(keys)} keys; give pairs")
        if not tensor.is_contiguous() or tensor.numel() % max(len(keys), 1) != 0:
            raise sv.Invalid(f"the buffer must be contiguous, and divide into {len(keys)} slices")
        if tensor.is_cuda and tensor.device.index != self._gpu:
            raise sv.Invalid(f"the buffer is on {tensor.device}, which is not STEPMESH_GPU")
        last = len(self._callers) - 1
        callers = [self._callers[_arguments.integer(rank, "a rank", 0, last)] for rank in workers]
        keys = [_arguments.integer(key, "a key", 0, OWN_KEY - 1) for key in keys]
        if len(set(zip(callers, keys, strict=True))) < len(keys):
            raise sv.Invalid("a worker's key is given twice; each has one slice")
        whole = tensor.new_empty(0, dtype=torch.uint8)
        if tensor.numel() > 0:
            whole = tensor.detach().view(-1).view(torch.uint8)
        parts = whole.view(len(keys), len(whole) // max(len(keys), 1))
        redirected = set()
        for caller, key, part in zip(callers, keys, parts, strict=True):
            old = caller.slices.get(key)
            if old is None or (old.data_ptr(), len(old)) != (part.data_ptr(), len(part)):
                caller.slices[key] = part
                caller.edition += 1
                if old is not None:
                    redirected.add(caller)
        for caller in redirected:
            caller.redirect()

    def finish(self) -> None:
        """Answers go only when their streams reach them."""
        if self._gpu is not None:
            torch.cuda.synchronize(self._gpu)
