"""StepMesh's Python module, on shardvan's exchange.

A job is a scheduler, workers and servers, each a process that the DMLC_* variables describe. Every
failure is a `shardvan.Error`.
"""

import time as _time
from collections.abc import Sequence as _Sequence
from typing import NoReturn as _NoReturn

import shardvan as _sv
import torch as _torch

from . import _job, _protocol, _settings
from ._server import Batch as _Batch

__all__ = [
    "SimpleNotify",
    "barrier",
    "fetch_trace",
    "get_all_handlers",
    "get_batch",
    "get_nanosecond",
    "init",
    "map_pinned_tensor",
    "push_pull",
    "register_recv_buffer",
    "respond",
    "respond_vec",
    "seq_add_one",
    "stop",
    "wait",
    "wait_flag",
    "write_flag",
]

_settings.adopt_launch()  # programs read DMLC_ROLE before they call init
_process = _job.Process()


def init() -> None:
    """Join the job. A worker or a server returns when all have joined, however late."""
    _process.join(_settings.read())


def stop() -> None:
    """Wait until every worker and server has called this, and leave the job."""
    _process.leave()


def barrier(include_server: bool, include_client: bool, instance_barrier: bool = True) -> None:
    """Wait for all servers, all workers or both. A process of another role passes at once.

    Without `instance_barrier`, wait only for the instance of each group that has this one's index.
    """
    _process.barrier(bool(include_server), bool(include_client), bool(instance_barrier))


def push_pull(
    push_tensors: _Sequence[_torch.Tensor],
    push_keys: _Sequence[int],
    pull_tensors: _Sequence[_torch.Tensor],
    pull_keys: _Sequence[int],
    need_event: bool = True,
) -> int:
    """Send tensors to every server, after the work on the current stream, and return a handler.

    `pull_tensors` has those for the first server's answer, then as many for the next, and so on.
    Leave all tensors alone until `wait`.
    """
    return _process.worker().push_pull(push_tensors, push_keys, pull_tensors, pull_keys)


def wait(handler: int, timeout_ms: int = 10000) -> None:
    """Wait until a call's pull tensors are filled. After `shardvan.Timeout` it can be repeated."""
    _process.worker().wait(handler, timeout_ms)


def get_batch() -> _Batch:
    """Wait, with no deadline, for the next `(comm_id, tensors, keys)` of each worker, by rank.

    A tensor keeps its contents until its worker pushes its key again.
    """
    return _process.server().get_batch()


def respond(tensors: _Sequence[_torch.Tensor], handler: int, need_event: bool = False) -> None:
    """Answer the request whose `comm_id` is `handler`, after the work on the current stream.

    The tensors may be read until the worker has them, so leave them unchanged until then.
    """
    _process.server().respond(tensors, handler)


def respond_vec(
    ret_buffer: _torch.Tensor, tensors_vec: _Sequence[_torch.Tensor], handler_vec: _Sequence[int]
) -> None:
    """Answer each request with the first rows of `ret_buffer`, as many as its tensor has."""
    server = _process.server()
    if len(tensors_vec) != len(handler_vec):
        raise _sv.Invalid(f"there are {len(tensors_vec)} tensors for {len(handler_vec)} comm_ids")
    _protocol.check_tensors([ret_buffer, *tensors_vec], "respond_vec")
    if any(tensor.dim() == 0 for tensor in (ret_buffer, *tensors_vec)):
        raise _sv.Invalid("respond_vec counts rows, but a tensor has no axis")
    if (rows := max(map(len, tensors_vec), default=0)) > len(ret_buffer):
        raise _sv.Invalid(f"a request has {rows} rows, but ret_buffer has only {len(ret_buffer)}")
    for tensor, handler in zip(tensors_vec, handler_vec, strict=True):
        server.respond([ret_buffer[: len(tensor)]], handler)


def register_recv_buffer(
    tensor: _torch.Tensor, worker_ranks: _Sequence[int], push_keys: _Sequence[int]
) -> None:
    """Cut a tensor into equal slices; slice i receives `push_keys[i]` from `worker_ranks[i]`.

    Calls that are made after this has returned leave a key's previous slice alone.
    """
    _process.server().register(tensor, worker_ranks, push_keys)


def get_all_handlers(handler: int) -> list[int]:
    """A call's handlers: one for each pushed tensor, then one for each tensor of an answer."""
    return _process.worker().handlers(handler)


def fetch_trace(handler: int) -> list[int]:
    """Eight times of a recent call with its slowest server, in ns; zeros before `wait`.

    The request was made, sent, received and handed over; then the same four for the answer. The
    middle four are by the server's clock.
    """
    return _process.worker().trace(handler)


def get_nanosecond() -> int:
    """The time by the clock of `fetch_trace`."""
    return _time.monotonic_ns()


def _refuse_flags(name: str) -> _NoReturn:
    raise _sv.Invalid(
        f"{name} belongs to StepMesh's GPU flags, which shardvan does not have; use "
        "shardvan.Channel, whose call and wait_stream are ordered on a stream and can be captured "
        "in a CUDA graph"
    )


def map_pinned_tensor(tensor: _torch.Tensor, device_index: int) -> _NoReturn:
    """Not supported: use `shardvan.Channel`."""
    _refuse_flags("map_pinned_tensor")


def write_flag(flag: _torch.Tensor, seq: object) -> _NoReturn:
    """Not supported: use `shardvan.Channel.call`."""
    _refuse_flags("write_flag")


def wait_flag(flag: _torch.Tensor, seq: object) -> _NoReturn:
    """Not supported: use `shardvan.Channel.wait_stream`."""
    _refuse_flags("wait_flag")


def seq_add_one(seq: _torch.Tensor) -> _NoReturn:
    """Not supported: use `shardvan.Channel`."""
    _refuse_flags("seq_add_one")


class SimpleNotify:
    """Orders a stream's later work after an arrival, here by waiting on the host."""

    def __init__(self) -> None:
        self._batches: list[_Batch] = []

    def init(self) -> None:
        """Nothing needs preparing."""

    def stream_wait_event(self, handler: int) -> None:
        """Wait for a call's answers."""
        wait(handler)

    def wait_event_done(self) -> None:
        """That wait has ended already."""

    def block_now_stream_and_get_batch(self) -> None:
        """Wait for a batch, which `get_future_batch_data` returns."""
        self._batches.append(get_batch())

    def get_future_batch_data(self) -> _Batch:
        """The oldest batch that has been waited for."""
        if not self._batches:
            raise _sv.Invalid("there is no batch; call block_now_stream_and_get_batch first")
        return self._batches.pop(0)

    def block_now_stream(self) -> _NoReturn:
        """Not supported: use `shardvan.Channel.wait_stream`."""
        _refuse_flags("block_now_stream")
