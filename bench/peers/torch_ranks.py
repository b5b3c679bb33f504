"""Forked ranks that time dist.all_reduce, and check it."""

import multiprocessing
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.synchronize import Barrier
from statistics import median, quantiles
from typing import Any

import torch
import torch.distributed as dist

Spans = list[tuple[int, int]]
WARM_ROUNDS = 2
PATIENCE = timedelta(seconds=60)


def time_rounds(tensor: torch.Tensor, group: Any, rounds: int, barrier: Barrier) -> Spans:
    """The start and the end of each round. Every round has other values, and all are checked."""
    rank, size = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(len(tensor), dtype=torch.int32, device=tensor.device) % 1021).float()
    expected = torch.empty_like(pattern)
    finish: Callable[[], None] = torch.cuda.synchronize if tensor.is_cuda else lambda: None
    spans = []
    for turn in range(WARM_ROUNDS + rounds):
        torch.add(pattern, rank + turn, out=tensor)
        finish()
        barrier.wait()
        start = time.monotonic_ns()
        dist.all_reduce(tensor, group=group)
        finish()
        spans.append((start, time.monotonic_ns()))
        barrier.wait()
        torch.mul(pattern, size, out=expected).add_(sum(range(size)) + size * turn)
        if not torch.equal(tensor, expected):
            sys.exit(f"rank {rank} has a wrong sum in round {turn} of {dist.get_backend(group)}")
    return spans[WARM_ROUNDS:]


def join(backend: str, path: str, rank: int, size: int) -> None:
    torch.set_num_threads(1)  # as under torchrun
    dist.init_process_group(backend, f"file://{path}", PATIENCE, size, rank)


def run(work: Callable[..., Any], arguments: list[tuple[Any, ...]]) -> list[Any]:
    """The results of work in a forked process for each list of arguments."""
    results: multiprocessing.SimpleQueue[Any] = multiprocessing.SimpleQueue()
    processes = [
        multiprocessing.Process(target=lambda given=given: results.put(work(*given)), daemon=True)
        for given in arguments
    ]
    for process in processes:
        process.start()
    found: list[Any] = []
    while len(found) < len(processes):
        if any(process.exitcode for process in processes):
            sys.exit("a rank has failed")
        time.sleep(0.1)
        while not results.empty():
            found.append(results.get())
    for process in processes:
        process.join()
    return found


def percentiles(ranks: list[Spans]) -> dict[str, float]:
    """A round lasts from the last rank's start to the last rank's end."""
    rounds = [zip(*spans, strict=True) for spans in zip(*ranks, strict=True)]
    us = [(max(ends) - max(starts)) / 1000 for starts, ends in rounds]
    return {"p50_us": median(us), "p99_us": quantiles(us, n=100, method="inclusive")[-1]}
