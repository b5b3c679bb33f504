"""A worker's calls, on channels that grow to fit them."""

import itertools
import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real

import shardvan as sv
import torch
from shardvan import _arguments
from shardvan._exchange import MAX_DEPTH

from . import _protocol
from ._protocol import CALL, HEADER_KEY, LAST_SLOT, MAX_TENSORS, MOVE, RESERVED_CALL, STOP, Spec

_HANDLERS = 128  # the numbers that each call reserves, since each of its tensors has a handler
_KEPT_TRACES = 4096
_MIN_BYTES = 1 << 16
_TRY_MS = 1
_MIN_RESERVED, _MAX_RESERVED = 4, 128  # reserved slots of a channel
_RESERVED_BYTES = 1 << 28  # the memory that they may take, within those two counts
_REMEMBERED_KEYS = 4096

Keys = tuple[int, ...]


def _capacity(old: int, needed: int) -> int:
    return max(old, _MIN_BYTES, 1 << (needed - 1).bit_length())


def _is_expanded(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


class _End:
    """This worker's end of one of its channels, which are numbered by generation."""

    def __init__(self, channel: sv.Channel, spec: Spec, generation: int) -> None:
        self.channel, self.spec, self.generation = channel, spec, generation
        self.free = list(range(spec.depth - 1, LAST_SLOT, -1))  # the last freed is still in cache
        self.reserved: dict[Keys, list[int]] = {}  # the free slots that only these keys use
        fitting = _RESERVED_BYTES // max(spec.request_bytes + spec.answer_bytes, 1)
        self.reservable = min(max(fitting, _MIN_RESERVED), _MAX_RESERVED)
        self.outdated = False  # a server has registered buffers since it opened

    def free_for(self, keys: Keys) -> list[int]:
        return self.reserved.get(keys) or self.free

    def reserve(self, keys: Keys) -> None:
        """Give the keys a shared slot for themselves, unless one of theirs is free."""
        if self.reservable > 0 and not self.reserved.get(keys):
            self.reservable -= 1
            self.reserved.setdefault(keys, []).append(self.free.pop())


class _Call:
    __slots__ = ("arrived", "copies", "handlers", "end", "lock", "pool", "slot")

    def __init__(
        self,
        end: _End,
        pool: list[int],
        slot: int,
        handlers: int,
        copies: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        self.end, self.handlers = end, handlers
        self.pool, self.slot = pool, slot  # the list of free slots that the slot returns to
        self.copies = copies  # each pull tensor that a channel cannot fill, with its stand-in
        self.lock = threading.Lock()
        self.arrived = False  # its answers have; the channel can be waited for only once


class Worker:
    def __init__(self, node: sv.Node, servers: range, table: sv.Node) -> None:
        self._node, self._servers = node, servers
        self._lock = threading.RLock()  # for sending, and for opening and closing ends
        self._sent = self._next_generation = 0
        self._closed_below = 0  # the generation of the oldest open end
        self._pending: dict[int, _Call] = {}
        self._finished: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._retired: list[_End] = []
        self._seen: set[Keys] = set()
        self._end = self._open(Spec(1, 0, 0, False))
        for server in servers:
            threading.Thread(
                target=self._watch_replacements, args=(server, table), name="fserver", daemon=True
            ).start()

    def _watch_replacements(self, server: int, table: sv.Node) -> None:
        """Leave the channel whenever the server replaces a buffer that it may write to."""
        with suppress(sv.Error):
            for number in itertools.count():
                name = _protocol.replacement_name(self._node.rank, server, number)
                _protocol.await_value(table, name)
                with self._lock:
                    self._end.outdated = True
                table.put(name + _protocol.CONFIRMED, b"")

    def _open(self, spec: Spec) -> _End:
        generation = self._next_generation
        name = _protocol.channel_name(self._node.rank, generation)
        self._node.put(name, json.dumps(spec).encode())
        self._next_generation += 1
        channel = self._node.channel(
            name,
            depth=spec.depth,
            request_bytes=spec.request_bytes,
            answer_bytes=spec.answer_bytes,
            workers=[self._node.rank],
            servers=self._servers,
            device="cuda" if spec.on_gpu else "cpu",
        )
        return _End(channel, spec, generation)

    def _header(self, kind: int, detail: int) -> dict[int, object]:
        return {HEADER_KEY: _protocol.numbers_array((self._sent, kind, detail, self._closed_below))}

    def _send_last(self, kind: int, detail: int = 0) -> None:
        self._end.channel.call(self._header(kind, detail), slot=LAST_SLOT, stream=sv.NO_STREAM)
        self._sent += 1

    def _make_room(self, keys: Keys, request_bytes: int, answer_bytes: int, on_gpu: bool) -> None:
        end = self._end
        if not end.free_for(keys):  # the program may never wait
            for number, call in list(self._pending.items()):
                if call.end is end and not self._try_collect(number, call):
                    break
        spec = Spec(
            end.spec.depth if end.free_for(keys) else min(2 * end.spec.depth, MAX_DEPTH),
            _capacity(end.spec.request_bytes, request_bytes),
            _capacity(end.spec.answer_bytes, answer_bytes),
            end.spec.on_gpu or on_gpu,
        )
        if spec != end.spec or end.outdated or not end.free_for(keys):
            larger = self._open(spec)
            self._send_last(MOVE, larger.generation)
            self._retired.append(end)
            self._end = larger

    def _check(
        self,
        pushed: Sequence[torch.Tensor],
        keys: Sequence[int],
        pulled: Sequence[torch.Tensor],
        pull_keys: Sequence[int],
    ) -> None:
        _protocol.check_tensors(pushed, "push_tensors")
        _protocol.check_tensors(pulled, "pull_tensors")
        if len(pushed) != len(keys) or len(pulled) != len(pull_keys):
            raise sv.Invalid(
                f"each tensor needs a key, but there are {len(keys)} for {len(pushed)} push "
                f"tensors, and {len(pull_keys)} for {len(pulled)} pull tensors"
            )
        if len({HEADER_KEY, *keys}) != len(keys) + 1:
            raise sv.Invalid(f"push_keys is {keys}; they must differ, and be below 2**64 - 1")
        for key in pull_keys:
            if type(key) is not int or key < 0:
                _arguments.size(key, "a pull key")
        servers = len(self._servers)
        if len(pulled) % servers != 0:
            raise sv.Invalid(f"{len(pulled)} pull tensors do not divide among {servers} servers")
        if len(pushed) > MAX_TENSORS or len(pulled) > MAX_TENSORS * servers:
            raise sv.Invalid(f"a request or an answer has at most {MAX_TENSORS} tensors; join some")

    def push_pull(
        self,
        pushed: Sequence[torch.Tensor],
        keys: Sequence[int],
        pulled: Sequence[torch.Tensor],
        pull_keys: Sequence[int],
    ) -> int:
        self._check(pushed, keys, pulled, pull_keys)
        keys = tuple(keys)
        share = len(pulled) // len(self._servers)
        request_bytes, answers_bytes, on_gpu = 0, [0] * len(self._servers), False
        for tensor in pushed:
            request_bytes += tensor.nbytes
            on_gpu |= tensor.is_cuda
        for index, tensor in enumerate(pulled):
            answers_bytes[index // share] += tensor.nbytes
            on_gpu |= tensor.is_cuda
        answer_bytes = max(answers_bytes)

        with self._lock:
            end = self._end
            if (
                not end.free_for(keys)
                or end.outdated
                or request_bytes > end.spec.request_bytes
                or answer_bytes > end.spec.answer_bytes
                or on_gpu > end.spec.on_gpu
            ):
                self._make_room(keys, request_bytes, answer_bytes, on_gpu)
                end = self._end
            gpu = self._node.gpu if end.spec.on_gpu else None
            if keys in self._seen:
                end.reserve(keys)
            elif len(self._seen) < _REMEMBERED_KEYS:
                self._seen.add(keys)
            else:
                self._seen = {keys}
            pool = end.free_for(keys)
            request = self._header(CALL if pool is end.free else RESERVED_CALL, share)
            places, copies = {}, []
            for index, tensor in enumerate(pushed):
                request[keys[index]] = _protocol.fitted(tensor, gpu)
            for index, tensor in enumerate(pulled):
                place = _protocol.fitted(tensor, gpu)
                places[index % share, self._servers[index // share]] = place
                if place is not tensor:
                    if _is_expanded(tensor):
                        raise sv.Invalid(f"pull tensor {index} is expanded; pass its clone()")
                    copies.append((tensor.detach(), place.detach()))
            slot = pool[-1]  # other threads may free more meanwhile
            end.channel.call(request, places, slot=slot)
            pool.remove(slot)
            number, self._sent = self._sent, self._sent + 1
            self._pending[number] = _Call(end, pool, slot, len(pushed) + share, copies)
        return number * _HANDLERS

    def _collect(self, number: int, call: _Call, timeout_ms: int) -> None:
        """With the call's lock. The slot is free only once all has been read from it."""
        if number not in self._pending:
            return
        end, native = call.end, call.end.channel._native
        if not call.arrived:
            native.wait(call.slot, timeout_ms)
            call.arrived = True
        for tensor, stand_in in call.copies:
            _protocol.fill(tensor, stand_in)
        for server in self._servers:
            answer = native.received(call.slot, server)
            if answer and answer[-1][0] == HEADER_KEY:
                end.outdated = True
        self._finished[number] = call.handlers, native.timing(call.slot, -1)
        self._finished.pop(number - _KEPT_TRACES, None)
        del self._pending[number]
        call.pool.append(call.slot)

    def _try_collect(self, number: int, call: _Call) -> bool:
        """Collect a call that nobody waits for, if its answers are there."""
        if call.lock.acquire(blocking=False):
            try:
                with suppress(sv.Timeout):
                    self._collect(number, call, _TRY_MS)
            finally:
                call.lock.release()
        return number not in self._pending

    def _close_retired(self, reached: _End) -> None:
        """Servers that have answered on a channel have read the last message of all before it."""
        with self._lock:
            while self._retired and self._retired[0].generation < reached.generation:
                end = self._retired[0]
                if len(end.free) + sum(map(len, end.reserved.values())) < end.spec.depth - 1:
                    return
                self._retired.pop(0).channel.close()
                self._closed_below = end.generation + 1

    def _number(self, handler: int) -> int:
        return (
            _arguments.integer(handler, "the handler", 0, self._sent * _HANDLERS - 1) // _HANDLERS
        )

    def wait(self, handler: int, timeout_ms: int) -> None:
        if not (isinstance(timeout_ms, (int, float, Real)) and timeout_ms >= 0):
            raise sv.Invalid(f"timeout_ms is {timeout_ms!r}; it must be a number from 0")
        number = self._number(handler)
        timeout_ms = _arguments.milliseconds(timeout_ms / 1000)
        call = self._pending.get(number)
        if call is None:
            return
        with call.lock:
            self._collect(number, call, timeout_ms)
        # Some programs wait only for the last of their calls.
        for earlier, other in list(self._pending.items()):
            if earlier > number or not self._try_collect(earlier, other):
                break
        if self._retired:
            self._close_retired(call.end)

    def _record(self, handler: int) -> tuple[int, tuple[int, ...] | None]:
        """A call's count of handlers, and its timing once it has finished."""
        number = self._number(handler)
        call = self._pending.get(number)
        record = self._finished.get(number) if call is None else (call.handlers, None)
        if record is None:
            raise sv.Invalid(f"handler {handler} is not of one of the last {_KEPT_TRACES} calls")
        return record

    def handlers(self, handler: int) -> list[int]:
        first = self._number(handler) * _HANDLERS
        return list(range(first, first + max(self._record(handler)[0], 1)))

    def trace(self, handler: int) -> list[int]:
        stamps = self._record(handler)[1]
        if stamps is None:
            return [0] * 8
        timing = sv.Timing(*stamps)
        request = [timing.called_ns, timing.sent_ns, timing.arrived_ns, timing.taken_ns]
        answer = [timing.answered_ns, timing.answered_ns, timing.returned_ns, timing.collected_ns]
        return request + answer

    def finish(self) -> None:
        """Tell the servers of the stop. If one is gone, the barrier that follows says so."""
        with self._lock, suppress(sv.Error):
            self._send_last(STOP)
