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

from . import _protocol
from ._protocol import CALL, LAST_SLOT, MAX_TENSORS, MOVE, OWN_KEY, RESERVED_CALL, STOP, Plan

_HANDLERS = 128  # set aside for each call, whose tensors have one each
_KEPT_TRACES = 4096
_MIN_BYTES = 1 << 16
_MAX_DEPTH = 256
_GLANCE_MS = 1
_MIN_RESERVED, _MAX_RESERVED = 4, 128  # slots of a channel
_RESERVED_BYTES = 1 << 28  # between those counts, what the reserved slots may take
_REMEMBERED_KEYS = 4096

Keys = tuple[int, ...]


def _capacity(old: int, needed: int) -> int:
    return max(old, _MIN_BYTES, 1 << (needed - 1).bit_length())


def _is_expanded(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in axes)


class _Lane:
    def __init__(self, channel: sv.Channel, plan: Plan, generation: int) -> None:
        self.channel, self.plan, self.generation = channel, plan, generation
        self.free = list(range(plan.depth - 1, LAST_SLOT, -1))  # the last freed is still in cache
        self.reserved: dict[Keys, list[int]] = {}  # the free slots that only these keys use
        fitting = _RESERVED_BYTES // max(plan.request_bytes + plan.answer_bytes, 1)
        self.reservable = min(max(fitting, _MIN_RESERVED), _MAX_RESERVED)
        self.outdated = False

    def free_for(self, keys: Keys) -> list[int]:
        return self.reserved.get(keys) or self.free

    def reserve(self, keys: Keys) -> None:
        """Give the keys a shared slot for themselves, unless one of theirs is free."""
        if self.reservable > 0 and not self.reserved.get(keys):
            self.reservable -= 1
            self.reserved.setdefault(keys, []).append(self.free.pop())


class _Call:
    __slots__ = ("arrived", "copies", "handlers", "lane", "lock", "pool", "slot")

    def __init__(
        self,
        lane: _Lane,
        pool: list[int],
        slot: int,
        handlers: int,
        copies: list[tuple[torch.Tensor, torch.Tensor]],
    ) -> None:
        self.lane, self.handlers = lane, handlers
        self.pool, self.slot = pool, slot  # the slot goes back to those free ones
        self.copies = copies  # each pull tensor that a channel cannot fill, with its stand-in
        self.lock = threading.Lock()
        self.arrived = False  # a channel reports that only once


class Worker:
    def __init__(self, node: sv.Node, servers: range, table: sv.Node) -> None:
        self._node, self._servers = node, servers
        self._lock = threading.RLock()  # for sending, and for opening and closing lanes
        self._sent = self._planned = 0
        self._closed_below = 0  # the generation of the oldest open lane
        self._pending: dict[int, _Call] = {}
        self._finished: dict[int, tuple[int, tuple[int, ...]]] = {}
        self._retired: list[_Lane] = []
        self._seen: set[Keys] = set()
        self._lane = self._open(Plan(1, 0, 0, False))
        for server in servers:
            threading.Thread(
                target=self._follow, args=(server, table), name="fserver", daemon=True
            ).start()

    def _follow(self, server: int, table: sv.Node) -> None:
        """Leave the channel whenever the server replaces a buffer that it may write to."""
        with suppress(sv.Error):
            for number in itertools.count():
                name = _protocol.replacement_name(self._node.rank, server, number)
                _protocol.await_value(table, name)
                with self._lock:
                    self._lane.outdated = True
                table.put(name + _protocol.CONFIRMED, b"")

    def _open(self, plan: Plan) -> _Lane:
        generation = self._planned
        name = _protocol.channel_name(self._node.rank, generation)
        self._node.put(name, json.dumps(plan).encode())
        self._planned += 1
        channel = self._node.channel(
            name,
            depth=plan.depth,
            request_bytes=plan.request_bytes,
            answer_bytes=plan.answer_bytes,
            workers=[self._node.rank],
            servers=self._servers,
            device="cuda" if plan.on_gpu else "cpu",
        )
        return _Lane(channel, plan, generation)

    def _header(self, kind: int, detail: int) -> dict[int, object]:
        return {OWN_KEY: _protocol.note((self._sent, kind, detail, self._closed_below))}

    def _send_last(self, kind: int, detail: int = 0) -> None:
        self._lane.channel.call(self._header(kind, detail), slot=LAST_SLOT, stream=sv.NO_STREAM)
        self._sent += 1

    def _make_room(self, keys: Keys, request_bytes: int, answer_bytes: int, on_gpu: bool) -> None:
        lane = self._lane
        if not lane.free_for(keys):  # the program may never wait
            for number, call in list(self._pending.items()):
                if call.lane is lane and not self._glance(number, call):
                    break
        plan = Plan(
            lane.plan.depth if lane.free_for(keys) else min(2 * lane.plan.depth, _MAX_DEPTH),
            _capacity(lane.plan.request_bytes, request_bytes),
            _capacity(lane.plan.answer_bytes, answer_bytes),
            lane.plan.on_gpu or on_gpu,
        )
        if plan != lane.plan or lane.outdated or not lane.free_for(keys):
            larger = self._open(plan)
            self._send_last(MOVE, larger.generation)
            self._retired.append(lane)
            self._lane = larger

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
        if len({OWN_KEY, *keys}) != len(keys) + 1:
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
            lane = self._lane
            if (
                not lane.free_for(keys)
                or lane.outdated
                or request_bytes > lane.plan.request_bytes
                or answer_bytes > lane.plan.answer_bytes
                or on_gpu > lane.plan.on_gpu
            ):
                self._make_room(keys, request_bytes, answer_bytes, on_gpu)
                lane = self._lane
            gpu = self._node.gpu if lane.plan.on_gpu else None
            if keys in self._seen:
                lane.reserve(keys)
            elif len(self._seen) < _REMEMBERED_KEYS:
                self._seen.add(keys)
            else:
                self._seen = {keys}
            pool = lane.free_for(keys)
            request = self._header(CALL if pool is lane.free else RESERVED_CALL, share)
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
            lane.channel.call(request, places, slot=slot)
            pool.remove(slot)
            number, self._sent = self._sent, self._sent + 1
            self._pending[number] = _Call(lane, pool, slot, len(pushed) + share, copies)
        return number * _HANDLERS

    def _collect(self, number: int, call: _Call, timeout_ms: int) -> None:
        """With the call's lock. The slot is free only once all has been read from it."""
        if number not in self._pending:
            return
        lane, native = call.lane, call.lane.channel._native
        if not call.arrived:
            native.wait(call.slot, timeout_ms)
            call.arrived = True
        for tensor, stand_in in call.copies:
            _protocol.fill(tensor, stand_in)
        for server in self._servers:
            answer = native.received(call.slot, server)
            if answer and answer[-1][0] == OWN_KEY:
                lane.outdated = True
        self._finished[number] = call.handlers, native.timing(call.slot, -1)
        self._finished.pop(number - _KEPT_TRACES, None)
        del self._pending[number]
        call.pool.append(call.slot)

    def _glance(self, number: int, call: _Call) -> bool:
        """Collect a call that nobody waits for, if its answers are there."""
        if call.lock.acquire(blocking=False):
            try:
                with suppress(sv.Timeout):
                    self._collect(number, call, _GLANCE_MS)
            finally:
                call.lock.release()
        return number not in self._pending

    def _close_retired(self, reached: _Lane) -> None:
        """Servers that have answered on a lane have read the last message of all before it."""
        with self._lock:
            while self._retired and self._retired[0].generation < reached.generation:
                lane = self._retired[0]
                if len(lane.free) + sum(map(len, lane.reserved.values())) < lane.plan.depth - 1:
                    return
                self._retired.pop(0).channel.close()
                self._closed_below = lane.generation + 1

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
            if earlier > number or not self._glance(earlier, other):
                break
        if self._retired:
            self._close_retired(call.lane)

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
        """A server that is gone is reported by the barrier that follows."""
        with self._lock, suppress(sv.Error):
            self._send_last(STOP)
