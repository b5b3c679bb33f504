"""Each collective of torch.distributed between two ranks, with its tensors and its right result.

Each function gets this rank's number and both ranks' inputs, which it may overwrite. An input is as
large as the largest tensor of the call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Inputs = list[Tensor]


@dataclass
class Call:
    start: Callable[..., Any]  # takes async_op
    output: Tensor
    expected: Tensor | None  # None on a rank that gets no result


def halves(tensor: Tensor) -> list[Tensor]:
    return list(tensor.chunk(2))


def blank(like: Tensor) -> Tensor:
    return torch.full_like(like, -1)


def all_reduce(rank: int, inputs: Inputs) -> Call:
    return Call(partial(dist.all_reduce, inputs[rank]), inputs[rank], inputs[0] + inputs[1])


def reduce(rank: int, inputs: Inputs) -> Call:
    expected = inputs[0] + inputs[1] if rank == 0 else None
    return Call(partial(dist.reduce, inputs[rank], 0), inputs[rank], expected)


def broadcast(rank: int, inputs: Inputs) -> Call:
    return Call(partial(dist.broadcast, inputs[rank], 0), inputs[rank], inputs[0].clone())


def all_gather(rank: int, inputs: Inputs, listed: bool = False) -> Call:
    parts, output = [halves(each)[0] for each in inputs], blank(inputs[0])
    start = partial(dist.all_gather_into_tensor, output, parts[rank])
    if listed:
        start = partial(dist.all_gather, halves(output), parts[rank])
    return Call(start, output, torch.cat(parts))


def reduce_scatter(rank: int, inputs: Inputs, listed: bool = False) -> Call:
    expected = halves(inputs[0] + inputs[1])[rank]
    output = blank(expected)
    start = partial(dist.reduce_scatter_tensor, output, inputs[rank])
    if listed:
        start = partial(dist.reduce_scatter, output, halves(inputs[rank]))
    return Call(start, output, expected)


def all_to_all(rank: int, inputs: Inputs, listed: bool = False) -> Call:
    output = blank(inputs[0])
    start = partial(dist.all_to_all_single, output, inputs[rank])
    if listed:
        start = partial(dist.all_to_all, halves(output), halves(inputs[rank]))
    return Call(start, output, torch.cat([halves(each)[rank] for each in inputs]))


def all_to_all_uneven(rank: int, inputs: Inputs) -> Call:
    """Each rank keeps a quarter."""
    output, quarter = blank(inputs[0]), len(inputs[0]) // 4
    splits = [[quarter, 3 * quarter], [3 * quarter, quarter]]
    start = partial(dist.all_to_all_single, output, inputs[rank], splits[rank], splits[rank])
    parts = [torch.split(inputs[peer], splits[peer])[rank] for peer in range(2)]
    return Call(start, output, torch.cat(parts))


def gather(rank: int, inputs: Inputs) -> Call:
    parts, output = [halves(each)[0] for each in inputs], blank(inputs[0])
    start = partial(dist.gather, parts[rank], halves(output) if rank == 0 else None, 0)
    return Call(start, output, torch.cat(parts) if rank == 0 else None)


def scatter(rank: int, inputs: Inputs) -> Call:
    parts = halves(inputs[0])
    output = blank(parts[rank])
    start = partial(dist.scatter, output, parts if rank == 0 else None, 0)
    return Call(start, output, parts[rank].clone())


def send(rank: int, inputs: Inputs) -> Call:
    """Rank 0 sends, and rank 1 receives."""
    blocking, asynchronous = [(dist.send, dist.isend), (dist.recv, dist.irecv)][rank]

    def start(async_op: bool) -> Any:
        return (asynchronous if async_op else blocking)(inputs[rank], 1 - rank)

    return Call(start, inputs[rank], inputs[0].clone())


def make(name: str, count: int, turn: int, device: str) -> Call:
    """`name` is one of the functions above, with "_list" for its form that takes lists. The values
    are small integers, and differ in each rank and turn."""
    pattern = (torch.arange(count, dtype=torch.int32, device=device) % 1021).float()
    inputs = [pattern * (rank + 1) + (2 * turn + rank) for rank in range(2)]
    options = {"listed": True} if name.endswith("_list") else {}
    call: Call = globals()[name.removesuffix("_list")](dist.get_rank(), inputs, **options)
    return call
