"""The targets of collectives on one GPU: the host's time, training steps, graphs and allocators.

With --device cpu, the PyTorch parts run on small CPU tensors, a tiny model and gloo. That tries the
benchmark itself, and its figures say nothing of the targets.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import pytorch
from gpu_jobs import Jobs, Ranks
from rows import UNITS, Failure, Row, cpu_name, size_text, unbuilt
from verdicts import Figure, cost, judge, p50_us, print_verdicts, speed

Args = argparse.Namespace
Figures = Iterator[Figure]
KIB, MIB = UNITS["K"], UNITS["M"]
# The names are those of peers/collectives.py.
MAIN_CALLS = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "send"]
OTHER_CALLS = ["broadcast", "reduce", "gather", "scatter", "all_to_all_uneven"]
LIST_CALLS = ["reduce_scatter_list", "all_gather_list", "all_to_all_list"]
CALLS = {"host_time": 15, "whole_time": 7}  # in a burst
HOST_SIZES, WHOLE_SIZES = [4 * KIB, MIB, 25 * MIB], [4 * KIB, MIB, 64 * MIB]
GRAPH_SIZES = [16 * KIB, 256 * KIB, 4 * MIB, 64 * MIB]
GRAPH_LENGTHS = 20, 1  # calls in a graph, as peers/graph_ranks.cu has them
BARE_WAYS = {
    "waits": "stream waits",
    "spins": "spins on pinned flags",
    "spins-on-gpu": "spins on the GPU's flags",
}
GRAPH_PATIENCE_S = 10
LAYERS, TURNS, STEPS = 24, 5, 4
FEW_LAYERS = 2  # all launches of a step must fit in the queue of a stream that does not move


def sizes_for(args: Args, sizes: list[int]) -> list[int]:
    return sizes if args.device == "cuda" else sizes[:1]


def time_bursts(
    jobs: list[Ranks], line: str, name: str, count: int, style: str, turns: int
) -> list[Row]:
    """A row for each job. They take turns at a burst of calls, which `line` times."""
    rows = [ranks.row(line, name, count, style) for ranks in jobs]
    for _, (ranks, row) in product(range(turns), zip(jobs, rows, strict=True)):
        with ranks.trial(row):
            ranks.expect(f"prepare {name} {count} {CALLS[line]} {style}", "ready")
            row.results.append(ranks.measure(line))
            ranks.expect("check", "right")
    return rows


def time_steps(
    ranks: Ranks, trainers: list[str], layers: int, warm_steps: int, line: str, turns: int
) -> list[Row]:
    """A row for each trainer. They take turns at `line`, with their name in place of {}."""
    rows = [replace(ranks.row(line.format(name), layers), program=name) for name in trainers]
    with ranks.trial(rows[0]):
        for name in trainers:
            ranks.expect(f"build {name} {layers} {warm_steps}", "ready")
        for _, row in product(range(turns), rows):
            row.results.append(ranks.measure(line.format(row.program)))
        for name in trainers:
            ranks.expect(f"drop {name}", "right")
    return rows


def ddp(args: Args, jobs: Jobs) -> Figures:
    """DDP times its first 10 steps, and waits for the GPU to do so."""
    trainers, line = ["ddp/all", f"ddp/{jobs.peer_backend}"], f"step_time {{}} {STEPS}"
    with jobs.add("one rank", "shardvan", (1,)) as ranks:
        rows = time_steps(ranks, trainers, LAYERS, 11, line, TURNS * args.repeat)
    yield cost("a step, one rank", jobs.peer.name, rows, 1.03)


def fsdp2(args: Args, jobs: Jobs) -> Figures:
    """Independent processes train without a wrapper, or with FSDP2 in a group of one."""
    trainers = ["fsdp2/all", *(f"{name}/{jobs.peer_backend}" for name in ("plain", "fsdp2"))]
    with jobs.add("two ranks", "shardvan", (2,)) as ranks:
        rows = time_steps(ranks, trainers, LAYERS, 2, "step_time {} 2", TURNS * args.repeat)
    yield cost("a step, two ranks", "independent processes", rows, 1.7)


def graph_row(args: Args, name: str, *words: str) -> Row:
    """Ranks that wait for each other on the GPU must not share one of its hardware queues."""
    program = args.build / "bench/peers" / name
    command = ["env", "CUDA_DEVICE_MAX_CONNECTIONS=32", str(program), *words]
    row = Row(" ".join([name, *words]), "", "cuda", command + list(map(str, GRAPH_SIZES)))
    row.absent = unbuilt(program) if args.device == "cuda" else "it needs a GPU"
    return row


def graph(args: Args, jobs: Jobs) -> Figures:
    programs = [graph_row(args, "graph_shardvan")]
    programs += [graph_row(args, "graph_bare", way) for way in BARE_WAYS]
    for _, row in product(range(args.repeat), programs):
        try:
            if not (row.absent or row.failure):
                row.measure(GRAPH_PATIENCE_S)
        except Failure as failure:
            row.failure = str(failure).splitlines()[0]
            print(f"bench: {failure}", file=sys.stderr)
    for count, length in product(GRAPH_SIZES, GRAPH_LENGTHS):
        ours, *bare = (
            replace(row, results=[{"p50_us": run[str(count)][str(length)]} for run in row.results])
            for row in programs
        )
        work = f"{size_text(count)}, {length} in a graph"
        if count == 16 * KIB:
            for peer, row in zip(BARE_WAYS.values(), bare, strict=True):
                yield cost(work, peer, [ours, row], 1.25)
        else:
            yield cost(work, "the fastest bare way", [ours, *bare], None)


def host_time(args: Args, jobs: Jobs) -> Figures:
    """A figure for each call and placement: that of its worst size and style."""

    def share_of_limit(times: list[float]) -> float:
        return times[0] / max(100, 2 * times[1])

    def badness(figure: Figure) -> float:
        failed = any(row.failure for row in figure.rows)
        return float("inf") if failed else share_of_limit(list(map(p50_us, figure.rows)))

    names = MAIN_CALLS + OTHER_CALLS + LIST_CALLS * (args.device == "cuda")  # gloo lacks some
    work = [(name, ["blocking", "async"]) for name in names] + [("all_reduce", ["future"])]
    measure = f"host time / max(100 us, 2 x {jobs.peer.name})"
    for name, styles in work:
        figures: dict[str, list[Figure]] = {ranks.name: [] for ranks in jobs.placements}
        for count, style in product(sizes_for(args, HOST_SIZES), styles):
            everyone = [*jobs.placements, jobs.peer]
            *ours, peer = time_bursts(everyone, "host_time", name, count, style, args.repeat)
            for row in ours:
                title = f"{name}, {row.program}: {size_text(count)}, {style}"
                figures[row.program].append(Figure(title, measure, [row, peer], share_of_limit, 1))
        for found in figures.values():
            yield from found if args.json else [max(found, key=badness)]


def host_waits(args: Args, jobs: Jobs) -> Figures:
    def count_waits(row: Row) -> float:
        return float(sum(result["waits"] for result in row.results))

    for ranks, wrapper in product(jobs.placements, ("ddp", "fsdp2")):
        turns = 2 * args.repeat
        rows = time_steps(ranks, [f"{wrapper}/all"], FEW_LAYERS, 3, "step_waits {}", turns)
        measure = f"steps that wait for the stream, of {turns}"
        yield Figure(f"{wrapper}, {ranks.name}", measure, rows, sum, 0, time_us=count_waits)


def whole_time(args: Args, jobs: Jobs) -> Figures:
    for name, count in product(MAIN_CALLS, sizes_for(args, WHOLE_SIZES)):
        everyone = [*jobs.placements, jobs.peer]
        *ours, peer = time_bursts(everyone, "whole_time", name, count, "blocking", args.repeat)
        for row in ours:
            yield speed(
                f"{name}, {size_text(count)}, {row.program}", peer.program, [row, peer], None
            )


def expandable(args: Args, jobs: Jobs) -> Figures:
    count = sizes_for(args, WHOLE_SIZES)[-1]
    others = jobs.add_placements(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    for ranks, default in zip(others, jobs.placements, strict=True):
        with ranks:
            work = "whole_time", "all_reduce", count, "blocking", TURNS * args.repeat
            rows = time_bursts([ranks, default], *work)
            with ranks.trial(rows[0]):
                ranks.expect("allocator", "expandable" if args.device == "cuda" else "default")
        title = f"all_reduce, {size_text(count)}, {ranks.name}"
        yield cost(title, "the default allocator", rows, 1.25)


# Those that need most of the GPU's memory come first, before other jobs hold some.
PARTS: dict[str, Callable[[Args, Jobs], Figures]] = {
    "graph": graph,
    "ddp": ddp,
    "fsdp2": fsdp2,
    "host-time": host_time,
    "host-waits": host_waits,
    "whole-time": whole_time,
    "expandable": expandable,
}


def judge_parts(args: Args, jobs: Jobs) -> list[dict[str, Any]]:
    """An interrupt keeps what has been measured, and fails the part that it ends."""
    verdicts = []
    for name in filter(lambda name: name in (args.gpu or PARTS), PARTS):
        start = time.monotonic()
        try:
            for figure in PARTS[name](args, jobs):
                verdicts.append({"target": name} | judge(figure))
        except KeyboardInterrupt:
            rest = Row(name, "", "", [], failure="interrupted")
            return [*verdicts, {"target": name} | judge(cost("the rest", "-", [rest], None))]
        print(f"{name}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    return verdicts


def report_gpu(args: Args) -> None:
    """A miss is a result. Only a program that fails makes this fail."""
    if args.device == "cuda" and not os.path.exists("/dev/nvidiactl"):
        raise Failure("there is no GPU; --device cpu tries the benchmark itself")
    needs_torch = args.gpu != ["graph"]
    python = pytorch.set_up() if needs_torch and not args.no_setup else sys.executable
    with Jobs(python, args.device) as jobs:
        if needs_torch:
            jobs.forker()  # it imports PyTorch while the first part runs
        verdicts = judge_parts(args, jobs)
    run = {"device": jobs.description, "cpu": cpu_name(), "cores": args.cores}
    if args.json:
        print(json.dumps(run | {"repeat": args.repeat, "targets": verdicts}, indent=2))
    else:
        print("{device}; {cores} cores of {cpu}\n".format(**run))
        print_verdicts(verdicts)
        if args.device == "cpu":
            print("\nThe targets are for a GPU, so these verdicts say nothing of them.")
    if any(found["verdict"] == "failed" for found in verdicts):
        sys.exit(1)
