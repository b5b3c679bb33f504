"""What a worker and its servers agree on.

Each worker has a channel of its own to its servers. When a call does not fit, it puts the spec of
a larger one in the key-value table, where a thread of each server waits to open the other end. So
growing needs nothing of a server's program or of other workers, and calls in flight stay where
they are.

A request is a header and the pushed tensors. Headers number a worker's messages, which keeps their
order across slots. Slot 0 is kept for a channel's last message, which tells of the next channel or
of the worker's stop. An answer's keys count from 0.

A server's tensor keeps its contents until its key is pushed again. So the worker reserves slots for
the lists of keys that it repeats, and the server uses such a request where it landed. The other
slots are shared by all keys, and the server copies their requests out.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import shardvan as sv
import torch

MAX_TENSORS = 63  # of a request or an answer, beside its header
# An answer has this key only to ask the worker for a new channel, which gets the latest places.
HEADER_KEY = (1 << 64) - 1
LAST_SLOT = 0
CONFIRMED = "/confirmed"
# The kinds of message: a request in a shared or a reserved slot, and a channel's last message.
CALL, RESERVED_CALL, MOVE, STOP = range(4)


class Spec(NamedTuple):
    """The options of a channel, which its worker chooses."""

    depth: int
    request_bytes: int
    answer_bytes: int
    on_gpu: bool


def channel_name(worker: int, generation: int) -> str:
    return f"fserver/{worker}/{generation}"


def replacement_name(worker: int, server: int, number: int) -> str:
    """Under this key a server says that it has replaced a registered buffer. The worker confirms
    under the key with CONFIRMED added, once its calls no longer go to the old one."""
    return f"fserver/{worker}/replaced/{server}/{number}"


def await_value(table: sv.Node, key: str) -> bytes:
    """Wait for an entry of the job's key-value table, with no deadline."""
    while True:
        with suppress(sv.Timeout):
            return table.get(key)


def numbers_array(numbers: tuple[int, ...] = ()) -> object:
    """An empty array whose shape carries the numbers. It has no bytes, so it suits any device."""
    return np.empty((0, *numbers), np.uint8)


def check_tensors(tensors: Sequence[object], what: str) -> None:
    if not isinstance(tensors, (list, tuple)):
        raise sv.Invalid(f"{what} is a {type(tensors).__name__}; pass a list of tensors")
    for tensor in tensors:
        if not isinstance(tensor, torch.Tensor):
            raise sv.Invalid(f"{what} has a {type(tensor).__name__}; pass PyTorch tensors")
        if tensor.layout is not torch.strided:
            raise sv.Invalid(f"{what} has a tensor that is {tensor.layout}; pass its to_dense()")


def fill(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """Copy into a tensor of the program's, even one that another thread made in inference mode."""
    with torch.inference_mode():
        tensor.copy_(source)


def fitted(tensor: torch.Tensor, gpu: int | None) -> torch.Tensor:
    """The tensor itself if an end on that GPU, or on the host, can use it; else a copy."""
    if tensor.is_cuda != (gpu is not None):
        tensor = tensor.to("cpu" if gpu is None else f"cuda:{gpu}")
    return tensor.contiguous()
