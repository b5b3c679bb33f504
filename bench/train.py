"""Time an Adam round on the servers against a bare fused loop, and a save and a load against plain
files; then measure the memory that merging the checkpoint takes."""

import argparse
import json
import os
import shlex
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models import gpt2_parameters, write_model
from rows import UNITS, Row, cpu_name, measure_in_turns, rounds_for, size_text

ADAM_PARTS = 3  # the weights and two moments
FILE_ROUNDS = 3


@dataclass
class Pair:
    work: str
    ours: Row
    peer: Row

    def summary(self, count: int) -> dict[str, Any]:
        ratio = self.ours.median_of("p50_us") / self.peer.median_of("p50_us")
        own = {"work": self.work, "peer": self.peer.summary(count), "time_vs_peer": ratio}
        return self.ours.summary(count) | own


def plan(args: argparse.Namespace, model: list[str], count: int, folder: Path) -> list[Pair]:
    van, peers = args.van or "shm", args.build / "bench/peers"

    def shardvan(*words: str) -> Row:
        job = ["-w", str(args.workers), "-s", str(args.servers), "--van", van, "--json", *model]
        return Row(
            "shardvan", van, "shared", [str(args.build / "cli/shardvan"), "bench", *words, *job]
        )

    steps = str(args.rounds or rounds_for(count))
    loop = [str(peers / "fused_adam"), str(args.workers), str(count), steps]
    fused = Row("fused loop", "shm", "shared", [*loop, "separate"])
    pairs = [Pair("Adam round", shardvan("sync", "--optimizer", "adam", "--rounds", steps), fused)]
    rounds = str(args.rounds or FILE_ROUNDS)
    files = [str(peers / "plain_files"), str(args.servers), str(ADAM_PARTS * count), rounds]
    for work, bench, peer, way in [
        ("save", ["save"], "write and fsync", "write"),
        ("load, cold", ["load", "--cold"], "read", "cold-read"),
        ("load, warm", ["load"], "read", "warm-read"),
    ]:
        ours = shardvan(*bench, "--folder", str(folder / "checkpoint"), "--rounds", rounds)
        pairs.append(Pair(work, ours, Row(peer, van, "plain", [*files, way, str(folder)])))
    huge = Row("read, huge pages", van, "plain", [*files, "huge-read", str(folder)])
    return [*pairs, Pair(pairs[-1].work, pairs[-1].ours, huge)]


def merge_peak_bytes(args: argparse.Namespace, folder: Path) -> int:
    """The kernel's figure, which is never below what this script held when it started the child."""
    command = [str(args.build / "cli/shardvan"), "checkpoint", "merge", "--optimizer"]
    command += [str(folder / "checkpoint"), str(folder / "merged.safetensors")]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
    )
    if status != 0:
        sys.exit(f"bench: this failed: {shlex.join(command)}")
    return usage.ru_maxrss * UNITS["K"]


def measure(args: argparse.Namespace, count: int | None, folder: Path) -> dict[str, Any]:
    """With no count, the model is GPT-2."""
    title, model = size_text(count or 0), ["--bytes", str(count)]
    if count is None:
        title, model = "GPT-2", ["--model", str(folder / "gpt2.safetensors")]
        count = write_model(Path(model[1]), gpt2_parameters())
    pairs = plan(args, model, count, folder)
    programs = {id(row): row for pair in pairs for row in (pair.ours, pair.peer)}  # each once
    measure_in_turns(list(programs.values()), title, args.repeat)
    rows = [pair.summary(count) for pair in pairs]
    return {"model": title, "rows": rows, "merge_peak_bytes": merge_peak_bytes(args, folder)}


def print_table(found: dict[str, Any]) -> None:
    line = "{:<11} {:>12} {:>7}  {:<16} {:>10} {:>7} {:>13}".format
    print(
        line(found["model"], "shardvan ms", "spread", "peer", "peer ms", "spread", "time vs peer")
    )
    for row in found["rows"]:
        ours, peer = (
            [f"{r['p50_us'] / 1000:,.1f}", f"{r['spread']:.0%}"] for r in (row, row["peer"])
        )
        print(
            line(row["work"], *ours, row["peer"]["program"], *peer, f"{row['time_vs_peer']:.2f}x")
        )
    print(f"merge held at most {found['merge_peak_bytes'] / UNITS['M']:.1f} MiB\n")


def report_train(args: argparse.Namespace) -> None:
    models = []
    for count in args.bytes or [None]:
        try:
            with tempfile.TemporaryDirectory(prefix="shardvan-bench-", dir=args.folder) as folder:
                models.append(measure(args, count, Path(folder)))
        except OSError as error:
            sys.exit(f"bench: {error}")
    if args.json:
        settings = {key: getattr(args, key) for key in ("workers", "servers", "cores", "repeat")}
        print(json.dumps({**settings, "cpu": cpu_name(), "models": models}, indent=2))
        return
    print(f"{args.workers} workers, {args.servers} servers, float32, files in {args.folder}")
    print(f"{args.cores} cores of {cpu_name()}; medians of {args.repeat} runs\n")
    for found in models:
        print_table(found)
    print("Below 1x is faster. The spread is the range of the runs' p50 over its median.")
