"""PyTorch's current CUDA stream, read and set in the fewest steps.

`torch.cuda.current_stream` and `torch.cuda.stream` take several microseconds each, mostly to parse
the device.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_cuda: Any = torch.cuda
Stream = Any  # a torch.cuda.Stream, whose methods have no types in older releases
Event = Any  # a torch.cuda.Event

Future = _C.Future

# A build of PyTorch without CUDA lacks these, and never comes to call them.
is_capturing: Callable[[], bool] = vars(_C).get("_cuda_isCurrentStreamCapturing")
current_handle: Callable[[int], int] = vars(_C).get("_cuda_getCurrentRawStream")
"""A GPU's current stream, as a cudaStream_t."""


def current(gpu: int) -> Stream:
    stream_id, index, kind = _C._cuda_getCurrentStream(gpu)
    return _cuda.Stream(stream_id=stream_id, device_index=index, device_type=kind)


def external(handle: int, gpu: int) -> Stream:
    """A stream of the library's. Nothing may be allocated on it, since it can be destroyed."""
    return _cuda.ExternalStream(handle, gpu)


def spare(gpu: int) -> Stream:
    """A stream of PyTorch's pool, which takes turns among 32 for each priority. Programs seldom
    use those of high priority, so a wait on this one is unlikely to hold up theirs."""
    return _cuda.Stream(gpu, priority=-1)


def mark(stream: Stream) -> Event:
    """An event after the work that is now on the stream."""
    event = _cuda.Event()
    event.record(stream)
    return event


class Using:
    """Makes a stream and its GPU the current ones, in a `with` block."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __enter__(self) -> None:
        stream = self._stream
        self._device_before = _C._cuda_exchangeDevice(stream.device_index)
        self._stream_before = _C._cuda_getCurrentStream(stream.device_index)
        _C._cuda_setStream(stream.stream_id, stream.device_index, stream.device_type)

    def __exit__(self, *_: object) -> None:
        _C._cuda_setStream(*self._stream_before)
        _C._cuda_maybeExchangeDevice(self._device_before)
