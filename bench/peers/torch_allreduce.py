"""Time dist.all_reduce with gloo and with shardvan, in the same ranks, and what Python adds to a
call. scripts/bench --torch runs this: WORKERS BYTES ROUNDS cpu|cuda. It prints one JSON object."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Barrier
from statistics import median
from typing import Any

import shardvan
import shardvan.torch
import torch
import torch.distributed as dist
from torch_ranks import PATIENCE, join, percentiles, run, time_rounds

BURSTS, CALLS = 100, 20


def compare(
    path: str, rank: int, size: int, count: int, rounds: int, device: str, barrier: Barrier
) -> dict[str, Any]:
    join("shardvan", path, rank, size)
    gloo, node = dist.new_group(backend="gloo", timeout=PATIENCE), shardvan.torch.node()
    plain = torch.empty(count, device=device)
    cases = {
        "gloo plain": (plain, gloo),
        "shardvan plain": (plain, None),
        "shardvan shared": (shardvan.torch.empty(count, device=device), None),
    }
    spans = {name: time_rounds(*case, rounds, barrier) for name, case in cases.items()}
    found = {"spans": spans, "van": node.van(0), "servers": node.servers}
    dist.destroy_process_group()
    return found


def time_calls(path: str) -> dict[str, dict[str, float]]:
    """What each call takes beyond its C calls, in a job of one, in microseconds.

    The reference is the binding's post and wait, with their arguments ready. Those and the freeing
    of the task cross into C three times, and a call that finds nothing to do there stands for each
    crossing. A wait would not do: it makes a pass of the engine, which a C program pays for too.
    The peer is gloo's dist.all_reduce.
    """
    for name in "SHARDVAN_SERVERS", "SHARDVAN_GPU":
        os.environ.pop(name, None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    join("shardvan", path, 0, 1)
    node, array = shardvan.torch.node(), torch.ones(4)
    group, tensor, native = node.group(), node.tensor("x", 4, keep=0), node._native
    buffer, fields = group._output(array), [shardvan.PushPull(tensor, array)._fields]
    collective = group._handle, 0, 0, 0, 4, buffer, buffer, None, None, 0, 0, 0
    backend: Any = dist.group.WORLD
    options: Any = dist.AllreduceOptions()
    options.asyncOp = False
    ended = native.post_collective(*collective)
    gloo: Any = dist.new_group(backend="gloo", timeout=PATIENCE)
    calls: dict[str, Callable[[], object]] = {
        "the timer": lambda: None,
        "crossing": lambda: ended.versions(0),
        "collective": lambda: native.post_collective(*collective).wait(0),
        "Group.all_reduce": lambda: group.all_reduce(array).wait(),
        "the backend's allreduce": lambda: backend.allreduce([array], options),
        "dist.all_reduce": lambda: dist.all_reduce(array),
        "dist.all_reduce, async": lambda: dist.all_reduce(array, async_op=True).wait(),
        "post": lambda: native.post(fields, 0).wait(0),
        "Tensor.push_pull": lambda: tensor.push_pull(array).wait(),
        "gloo": lambda: dist.all_reduce(array, group=gloo),
    }
    times: dict[str, list[int]] = {name: [] for name in calls}
    for _ in range(BURSTS):
        for name, call in calls.items():
            for _ in range(CALLS):
                start = time.perf_counter_ns()
                call()
                times[name].append(time.perf_counter_ns() - start)
    if array.tolist() != [1] * 4:
        sys.exit(f"the sum over one rank is {array.tolist()}")
    dist.destroy_process_group()
    us = {name: (median(times[name]) - median(times["the timer"])) / 1000 for name in times}
    references = {"Group.all_reduce": "collective", "Tensor.push_pull": "post"}
    references |= {name: "collective" for name in calls if "dist." in name or "backend" in name}
    return {
        name: {
            "call_us": us[name],
            "added_us": us[name] - us[bare] + 3 * us["crossing"],
            "speed_vs_gloo": us["gloo"] / us[name],
        }
        for name, bare in references.items()
    }


def main() -> None:
    size, count, rounds = map(int, sys.argv[1:4])
    device = sys.argv[4]
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    hidden = {"SHARDVAN_GPU": "", "CUDA_VISIBLE_DEVICES": ""}
    os.environ.update({"SHARDVAN_GPU": "0"} if device == "cuda" else hidden)
    multiprocessing.set_start_method("fork")  # PyTorch is imported once
    barrier = multiprocessing.Barrier(size)
    with tempfile.TemporaryDirectory(prefix="shardvan-bench-") as folder:
        work = size, count // 4, rounds, device, barrier
        ranks = run(compare, [(f"{folder}/ranks", rank, *work) for rank in range(size)])
        (calls,) = run(time_calls, [(f"{folder}/alone",)])
    found = ranks[0] | {"verified": True, "torch": torch.__version__, "calls": calls}
    spans = {name: [rank["spans"][name] for rank in ranks] for name in found.pop("spans")}
    print(json.dumps(found | {"cases": {name: percentiles(spans[name]) for name in spans}}))


if __name__ == "__main__":
    main()
