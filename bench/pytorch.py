"""Time dist.all_reduce with shardvan and with gloo, and what Python adds to a call."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from rows import ROOT, VENV, Row, cpu_name, measure_in_turns, rounds_for, size_text

BUILD = Path("build-bench-python")  # not the tests' build-python, which has assertions
SETUP = """
    source scripts/lib/setup.sh
    install_tiers test
    install_python_tools || die "cannot install PyTorch from PyPI"
    quietly "$1" -m pip install --no-deps --no-build-isolation --upgrade --target "$2/bench" \\
        --config-settings=build-dir="$2" .
"""


def set_up() -> Path:
    """Build the package, put it on PYTHONPATH, and return the Python that has PyTorch."""
    python = Path(sys.executable) if os.environ.get("NO_INSTALL") else ROOT / VENV / "bin/python"
    search_path = os.pathsep.join([str(python.parent), os.environ["PATH"]])
    os.environ.update(PATH=search_path, PYTHONPATH=str(ROOT / BUILD / "bench"))
    if subprocess.call(["bash", "-euo", "pipefail", "-c", SETUP, "bench", python, BUILD], cwd=ROOT):
        sys.exit(1)
    return python


def summarise(job: Row, count: int) -> list[dict[str, Any]]:
    """A row for each case that the job timed. Gloo's comes first."""
    rows = []
    for case in job.results[0]["cases"]:
        program, memory = case.split()
        van = "tcp" if program == "gloo" else job.van
        rows.append(Row(program, van, memory, job.command, [r["cases"][case] for r in job.results]))
    gloo_us = rows[0].median_of("p50_us")
    return [
        row.summary(count) | {"speed_vs_gloo": gloo_us / row.median_of("p50_us")} for row in rows
    ]


def print_tables(found: dict[str, Any]) -> None:
    print("{workers} ranks, {servers} servers, float32 on {device}, torch {torch}".format(**found))
    print("{cores} cores of {cpu}; medians of {repeat} runs\n".format(**found))
    line = "{:>8}  {:<9} {:<4} {:<7} {:>11} {:>11} {:>7} {:>8}".format
    print(line("size", "backend", "van", "memory", "p50 us", "p99 us", "spread", "vs gloo"))
    for row in found["rows"]:
        names = [size_text(row["bytes"]), row["program"], row["van"], row["memory"]]
        times = [f"{row[key]:,.1f}" for key in ("p50_us", "p99_us")]
        print(line(*names, *times, f"{row['spread']:.0%}", f"{row['speed_vs_gloo']:.2f}x"))
    print("\nAbove 1x is faster. The spread is the range of the runs' p50 over its median.\n")
    line = "{:<26} {:>9} {:>15} {:>8}".format
    print(line("16 host bytes, one rank", "p50 us", "beyond C, us", "vs gloo"))
    for name, call in found["calls"].items():
        times = [f"{call[key]:.1f}" for key in ("call_us", "added_us")]
        print(line(name, *times, f"{call['speed_vs_gloo']:.2f}x"))


def report_torch(args: argparse.Namespace) -> None:
    python = sys.executable if args.no_setup else set_up()
    van, rows, results = args.van or "shm", [], []
    os.environ.update(SHARDVAN_VAN=van, SHARDVAN_SERVERS=str(args.servers))
    for count in args.bytes:
        work = [args.workers, count, min(100, rounds_for(count)), args.device]
        command = [python, ROOT / "bench/peers/torch_allreduce.py", *work]
        job = Row("torch", van, args.device, list(map(str, command)))
        measure_in_turns([job], size_text(count), args.repeat)
        rows += summarise(job, count)
        results += job.results
    calls = {
        name: {key: median(result["calls"][name][key] for result in results) for key in call}
        for name, call in results[0]["calls"].items()
    }
    found = {key: getattr(args, key) for key in ("workers", "device", "cores", "repeat")}
    found |= {key: results[0][key] for key in ("servers", "torch")}
    found |= {"cpu": cpu_name(), "rows": rows, "calls": calls}
    if args.json:
        print(json.dumps(found, indent=2))
    else:
        print_tables(found)
