"""Time a reshard of a float32 matrix, from rows to columns, with shardvan and with a bare loop."""

import argparse
import json
from typing import Any

from rows import Row, cpu_name, measure_in_turns, rounds_for, size_text


def plan(args: argparse.Namespace, count: int) -> list[Row]:
    """The loop comes first."""
    work = [str(args.workers), str(count), str(rounds_for(count)), "separate"]
    loop = [str(args.build / "bench/peers/rows_to_columns"), *work]
    reshard = [str(args.build / "cli/shardvan"), "bench", "reshard", "--json"]
    reshard += ["--bytes", str(count), "-w", str(args.workers), "-s", str(args.servers)]
    rows = [Row("bare loop", "shm", "shared", loop)]
    for van, memory in ("shm", "shared"), ("shm", "plain"), ("tcp", "plain"):
        if args.van in (None, van):
            rows.append(Row("shardvan", van, memory, [*reshard, "--van", van, "--memory", memory]))
    return rows


def report_reshard(args: argparse.Namespace) -> None:
    summaries: list[dict[str, Any]] = []
    for count in args.bytes:
        rows = plan(args, count)
        measure_in_turns(rows, size_text(count), args.repeat)
        loop_us = rows[0].median_of("p50_us")
        summaries += [
            row.summary(count) | {"time_vs_loop": row.median_of("p50_us") / loop_us} for row in rows
        ]
    layouts = {key: rows[-1].results[0][key] for key in ("from", "to")}
    if args.json:
        settings = {key: getattr(args, key) for key in ("workers", "servers", "cores", "repeat")}
        print(json.dumps({**settings, **layouts, "cpu": cpu_name(), "rows": summaries}, indent=2))
        return
    print(f"from {layouts['from']} to {layouts['to']}, {args.servers} servers, float32")
    print(f"{args.cores} cores of {cpu_name()}; medians of {args.repeat} runs\n")
    line = "{:>8}  {:<10} {:<4} {:<7} {:>11} {:>11} {:>7} {:>13}".format
    print(line("size", "program", "van", "memory", "p50 us", "p99 us", "spread", "time vs loop"))
    for row in summaries:
        names = [size_text(row["bytes"]), row["program"], row["van"], row["memory"]]
        times = [f"{row[key]:,.1f}" for key in ("p50_us", "p99_us")]
        print(line(*names, *times, f"{row['spread']:.0%}", f"{row['time_vs_loop']:.2f}x"))
    print("\nBelow 1x is faster. The spread is the range of the runs' p50 over its median.")
