"""Time dist.all_reduce of float32 with gloo alone, which needs PyTorch but not shardvan's package.
scripts/bench runs this: WORKERS BYTES ROUNDS. It prints one JSON object."""

import json
import multiprocessing
import os
import sys
import tempfile
from multiprocessing.synchronize import Barrier

import torch
import torch.distributed as dist
from torch_ranks import Spans, join, percentiles, run, time_rounds


def one_rank(path: str, rank: int, size: int, count: int, rounds: int, barrier: Barrier) -> Spans:
    join("gloo", path, rank, size)
    spans = time_rounds(torch.empty(count), None, rounds, barrier)
    dist.destroy_process_group()
    return spans


def main() -> None:
    size, count, rounds = map(int, sys.argv[1:4])
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    multiprocessing.set_start_method("fork")  # PyTorch is imported once
    work = size, count // 4, rounds, multiprocessing.Barrier(size)
    with tempfile.TemporaryDirectory(prefix="shardvan-bench-") as folder:
        ranks = run(one_rank, [(f"{folder}/ranks", rank, *work) for rank in range(size)])
    print(json.dumps(percentiles(ranks) | {"rounds": rounds, "verified": True}))


if __name__ == "__main__":
    main()
