"""The targets of speed: for each, the programs that are compared and the limit on their ratio."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from exchange import MICROBATCH, ONE_WORD, peer_rows, shardvan_row
from models import gpt2_file, write_model
from rows import UNITS, Failure, Row, cpu_name, size_text
from sums import sum_of
from verdicts import (
    Figure,
    call_us,
    cost,
    growth,
    judge,
    latency,
    measure,
    print_verdicts,
    speed,
)

Args = argparse.Namespace
Figures = Iterator[Figure]
SMALL_SIZES = [size * UNITS["K"] for size in (4, 16, 64, 256, 1024)]
GROWTH, MOST_GROWTH = 10, 1.2
FEW_TENSORS, TENSOR_BYTES = 1000, 64 * UNITS["K"]
GPU_ROUNDS, GPU_CALLS = 20, 2000
COMPUTE_US = 200


def on_gpu(row: Row) -> Row:
    return row if Path("/dev/nvidiactl").exists() else replace(row, absent="there is no GPU")


def shared_buffers(args: Args, folder: Path) -> Figures:
    for count in args.bytes:
        work, name = sum_of(args, count), f"{size_text(count)}, sv_alloc"
        ours, mpi = work.shardvan("shm", "shared"), work.mpi("shm")
        yield cost(name, "the loop", [ours, work.loop()], 1.25)
        yield speed(name, "MPI", [ours, mpi], 5)
        yield speed(name, "tuned MPI", [ours, work.tuned_mpi(), mpi], 4)


def plain_buffers(args: Args, folder: Path) -> Figures:
    for count in args.bytes:
        work, name = sum_of(args, count), f"{size_text(count)}, malloc"
        ours = work.shardvan("shm", "plain")
        yield speed(name, "MPI", [ours, work.mpi("shm")], 2.5)
        in_place = replace(work, in_place=True).shardvan("shm", "plain")  # as gloo is
        yield speed(f"{name}, in place", "gloo", [in_place, work.gloo()], 2.5)


def over_tcp(args: Args, folder: Path) -> Figures:
    for count in args.bytes:
        work = sum_of(args, count)
        rows = [work.shardvan("tcp", "plain"), work.mpi("tcp")]
        yield speed(f"{size_text(count)}, tcp", "MPI over TCP", rows, 1)


def small_sums(args: Args, folder: Path) -> Figures:
    """In place, so that each round's inputs are fresh, and not left in a server's caches."""
    for count in SMALL_SIZES:
        work = replace(sum_of(args, count), in_place=True)
        ours = work.shardvan("shm", "shared")
        if args.cores < args.workers + args.servers:
            ours.absent = "it needs a core for each worker and server"
        most = 1 if count >= 64 * UNITS["K"] else 3
        yield cost(f"{size_text(count)}, in place", "MPI", [ours, work.mpi("shm")], most)


def whole_model(args: Args, folder: Path) -> Figures:
    path, shapes = folder / "gpt2.safetensors", gpt2_file()
    work = sum_of(args, write_model(path, shapes))
    rows = [work.shardvan("shm", "shared", model=path), work.shardvan("shm", "shared")]
    yield cost(f"GPT-2's {len(shapes)} tensors", "one tensor", rows, 1.1)


def short_floats(args: Args, folder: Path) -> Figures:
    work = sum_of(args, min(args.bytes))
    for dtype in "bfloat16", "float16":
        rows = [work.shardvan("shm", "shared", "--dtype", name) for name in (dtype, "float32")]
        yield cost(f"{size_text(work.count)}, {dtype}", "float32", rows, 1.15)


def gpu_server(args: Args, folder: Path) -> Figures:
    """The job has one server, since processes take turns on a GPU."""
    work = replace(sum_of(args, max(args.bytes)), servers=1)
    ours = work.shardvan("shm", "shared", "--device", "cuda", "--server-device", "cuda")
    rows = [on_gpu(ours), work.bare("bare kernel", "cuda_sum", GPU_ROUNDS)]
    yield cost(f"{size_text(work.count)}, GPU server", "a bare kernel", rows, 1.2)


def gpu_workers(args: Args, folder: Path) -> Figures:
    """Both move the same bytes over the link, so the ratio of times is that of rates."""
    work = sum_of(args, max(args.bytes))
    ours = work.shardvan("shm", "shared", "--device", "cuda")
    rows = [on_gpu(ours), work.bare("bare copies", "cuda_copies", GPU_ROUNDS)]
    yield speed(f"{size_text(work.count)}, GPU to CPU servers", "PCIe copies", rows, 0.8)


def exchange(args: Args, folder: Path) -> Figures:
    def rows(sizes: tuple[int, int], van: str) -> list[Row]:
        peers = [row for row in peer_rows(args, sizes, van) if row.program != "ZeroMQ"]
        return [shardvan_row(args, sizes, van, "shared"), *peers]

    yield speed("microbatch, shm", "MPI", rows(MICROBATCH, "shm"), 1.5)
    yield cost("8 bytes, shm", "MPI", rows(ONE_WORD, "shm"), 4)
    yield cost("microbatch, tcp", "a bare socket", rows(MICROBATCH, "tcp"), 1.15)


def gpu_exchange(args: Args, folder: Path) -> Figures:
    args = Args(**vars(args) | {"device": "cuda", "rounds": GPU_CALLS})
    for way, most_us in ("host", 35), ("graph", 25):
        row = on_gpu(shardvan_row(args, MICROBATCH, "shm", way))
        yield latency(f"microbatch, GPU, {way}", row, most_us)


def overlap(args: Args, folder: Path) -> Figures:
    """With no overlap the ratio is 1. If the two ends never wait, it is about a half."""
    for van in "shm", "tcp":
        rows = [shardvan_row(args, MICROBATCH, van, "shared") for _ in range(2)]
        for row, depth in zip(rows, (3, 1), strict=True):
            row.command += ["--depth", str(depth), "--compute", str(COMPUTE_US)]
        yield cost(f"microbatch, {van}, depth 3", "depth 1", rows, 0.7, call_us)


def more_bytes(args: Args, folder: Path) -> Figures:
    sums = [sum_of(args, min(args.bytes) * factor) for factor in (1, GROWTH)]
    ours = [work.shardvan("shm", "shared") for work in sums]
    name = " to ".join(size_text(work.count) for work in sums)
    yield growth(name, ours, [work.loop() for work in sums], MOST_GROWTH)


def more_tensors(args: Args, folder: Path) -> Figures:
    """The loop has the same bytes in one piece."""
    ours, loops = [], []
    for tensors in FEW_TENSORS, FEW_TENSORS * GROWTH:
        path = folder / f"{tensors}.safetensors"
        shapes = {f"t{index}": [TENSOR_BYTES // 4] for index in range(tensors)}
        work = sum_of(args, write_model(path, shapes))
        ours.append(work.shardvan("shm", "shared", model=path))
        loops.append(work.loop())
    yield growth(f"{FEW_TENSORS:,} to {FEW_TENSORS * GROWTH:,} tensors", ours, loops, MOST_GROWTH)


def more_workers(args: Args, folder: Path) -> Figures:
    sums = [replace(sum_of(args, min(args.bytes)), workers=2 * factor) for factor in (1, GROWTH)]
    ours = [work.shardvan("shm", "shared") for work in sums]
    name = f"{sums[0].workers} to {sums[1].workers} workers"
    yield growth(name, ours, [work.loop() for work in sums], MOST_GROWTH)


TARGETS: dict[str, Callable[[Args, Path], Figures]] = {
    "sync": shared_buffers,
    "malloc": plain_buffers,
    "tcp": over_tcp,
    "small": small_sums,
    "gpt2": whole_model,
    "dtypes": short_floats,
    "gpu-server": gpu_server,
    "gpu-workers": gpu_workers,
    "exchange": exchange,
    "gpu-exchange": gpu_exchange,
    "overlap": overlap,
    "bytes": more_bytes,
    "tensors": more_tensors,
    "workers": more_workers,
}


def report_targets(args: Args) -> None:
    """A miss is a result. Only a program that fails makes this fail."""
    names = dict.fromkeys(args.targets or TARGETS)
    try:
        with tempfile.TemporaryDirectory(prefix="shardvan-bench-", dir=args.folder) as folder:
            plan = [(name, f) for name in names for f in TARGETS[name](args, Path(folder))]
            measure([figure for _, figure in plan], args.repeat)
    except OSError as error:
        raise Failure(error) from None
    verdicts = [{"target": name} | judge(figure) for name, figure in plan]
    if args.json:
        settings = {key: getattr(args, key) for key in ("workers", "servers", "cores", "repeat")}
        print(json.dumps({**settings, "cpu": cpu_name(), "targets": verdicts}, indent=2))
    else:
        print(f"{args.cores} cores of {cpu_name()}; medians of {args.repeat} runs\n")
        print_verdicts(verdicts)
    if any(found["verdict"] == "failed" for found in verdicts):
        sys.exit(1)
