"""Time one sum of float32 tensors, with shardvan and with its peers."""

import argparse
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mpi import TunedRow, mpirun
from rows import (
    ROOT,
    UNITS,
    VENV,
    Row,
    cpu_name,
    measure_in_turns,
    present,
    python_with,
    rounds_for,
    size_text,
    unbuilt,
)

MPI, TUNED, GLOO, LOOP = "MPI_Allreduce", "MPI, tuned", "gloo", "one-pass loop"
MOST_TRIAL_BYTES = 64 * UNITS["M"]  # far beyond the caches; a larger sum takes this one's tuning


@dataclass
class Sum:
    """The work, and each program that can do it."""

    build: Path
    cores: int
    workers: int
    servers: int
    count: int  # of bytes
    in_place: bool = False

    def shardvan(self, van: str, memory: str, *options: str, model: Path | None = None) -> Row:
        command = [str(self.build / "cli/shardvan"), "bench", "sync", "--json"]
        command += ["--model", str(model)] if model else ["--bytes", str(self.count)]
        command += ["-w", str(self.workers), "-s", str(self.servers)]
        command += ["--rounds", str(rounds_for(self.count))]
        command += ["--in-place"] if self.in_place else []
        return Row("shardvan", van, memory, [*command, "--van", van, "--memory", memory, *options])

    def peer(self, name: str, count: int, rounds: int) -> list[str]:
        work = [str(self.workers), str(count), str(rounds)]
        program = self.build / "bench/peers" / name
        return [str(program), *work, "in-place" if self.in_place else "separate"]

    def bare(self, program: str, name: str, rounds: int) -> Row:
        command = self.peer(name, self.count, rounds)
        return Row(program, "shm", "shared", command, absent=unbuilt(Path(command[0])))

    def loop(self) -> Row:
        return self.bare(LOOP, "one_pass", max(10, rounds_for(self.count)))

    def mpi(self, van: str) -> Row:
        program = self.peer("mpi_allreduce", self.count, rounds_for(self.count))
        absent = unbuilt(Path(program[0])) if shutil.which("mpirun") else "there is no mpirun"
        command = [*mpirun(self.workers, self.cores, van), *program]
        return Row(MPI, van, "plain", command, absent=absent)

    def tuned_mpi(self) -> Row:
        program = self.peer("mpi_allreduce", self.count, rounds_for(self.count))
        count = min(self.count, MOST_TRIAL_BYTES)
        trial = self.peer("mpi_allreduce", count, max(3, rounds_for(count) // 4))
        row = TunedRow(TUNED, "shm", "plain", program, absent=self.mpi("shm").absent)
        row.ranks, row.cores, row.trial = self.workers, self.cores, trial
        return row

    def gloo(self) -> Row:
        """It works in place and over tcp: PyTorch has no other way."""
        python = python_with("torch", ROOT / VENV / "bin/python")
        work = self.workers, self.count, min(100, rounds_for(self.count))
        command = [python, ROOT / "bench/peers/gloo_allreduce.py", *work]
        absent = None if python else f"neither python3 nor {VENV} has PyTorch"
        return Row(GLOO, "tcp", "plain", list(map(str, command)), absent=absent)


def sum_of(args: argparse.Namespace, count: int) -> Sum:
    return Sum(args.build, args.cores, args.workers, args.servers, count, args.in_place)


def shardvan_rows(args: argparse.Namespace, count: int) -> list[Row]:
    ways = ("shm", "shared"), ("shm", "plain"), ("tcp", "plain")
    return [sum_of(args, count).shardvan(*way) for way in ways if args.van in (None, way[0])]


def plan(args: argparse.Namespace, count: int) -> list[Row]:
    work, rows = sum_of(args, count), shardvan_rows(args, count)
    if args.van != "tcp":
        rows += [work.mpi("shm"), work.tuned_mpi(), work.loop()]
    if args.van != "shm":
        rows.append(work.mpi("tcp"))
    return sorted([*rows, work.gloo()], key=lambda row: row.van)


def summarise(row: Row, rows: list[Row], count: int) -> dict[str, Any]:
    p50_us = row.median_of("p50_us")
    peers = [peer for peer in rows if peer.van == row.van or peer.program == GLOO]
    speed = {peer.program: peer.median_of("p50_us") / p50_us for peer in peers}
    names = {"mpi": MPI, "tuned": TUNED, "gloo": GLOO, "loop": LOOP}
    return row.summary(count) | {f"speed_vs_{key}": speed.get(names[key]) for key in names}


def measure_sums(args: argparse.Namespace, plans: dict[int, list[Row]]) -> dict[str, Any]:
    summaries = []
    for count, planned in plans.items():
        rows = present(planned)
        measure_in_turns(rows, size_text(count), args.repeat)
        summaries += [summarise(row, rows, count) for row in rows]
    keys = "workers", "servers", "cores", "in_place", "repeat"
    return {key: getattr(args, key) for key in keys} | {"cpu": cpu_name(), "rows": summaries}


def print_sums(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(found, indent=2))
        return
    buffers = "in place" if found["in_place"] else "separate input and output"
    print("{workers} workers, {servers} servers, float32,".format(**found), buffers)
    print("{cores} cores of {cpu}; medians of {repeat} runs\n".format(**found))
    line = "{:>8}  {:<14} {:<4} {:<7} {:>11} {:>11} {:>7} {:>7} {:>8} {:>8} {:>8}".format
    peers = "MPI", "tuned", "gloo", "loop"
    titles = [f"vs {peer}" for peer in peers]
    print(line("size", "program", "van", "memory", "p50 us", "p99 us", "spread", *titles))
    for row in found["rows"]:
        names = [size_text(row["bytes"]), row["program"], row["van"], row["memory"]]
        times = [f"{row[key]:,.1f}" for key in ("p50_us", "p99_us")]
        speeds = [row[f"speed_vs_{peer.lower()}"] for peer in peers]
        ratios = [f"{speed:.2f}x" if speed else "-" for speed in speeds]
        print(line(*names, *times, f"{row['spread']:.0%}", *ratios))
    print("\nAbove 1x is faster. The spread is the range of the runs' p50 over its median.")


def report_sum(args: argparse.Namespace) -> None:
    print_sums(measure_sums(args, {count: plan(args, count) for count in args.bytes}), args.json)
