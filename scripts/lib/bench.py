"""Time one sum of float32 tensors with shardvan, Open MPI's MPI_Allreduce and a bare one-pass
loop: on the same cores, in turns, and with every result checked. --reshard, --exchange, --rdma,
--torch and --train compare other work in the same way."""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

from bench_exchange import report_exchange
from bench_rdma import report_rdma
from bench_reshard import report_reshard
from bench_rows import UNITS, Row, cpu_name, measure_in_turns, mpirun, rounds_for, size_text
from bench_torch import report_torch
from bench_train import report_train
from server_memory import peak_bytes

ROOT = Path(__file__).resolve().parents[2]
SETUP = """
    source "$1/scripts/lib/setup.sh"
    install_tiers "$3"
    if [[ $3 == bench && -e $2/build.ninja && ! -e $2/scripts/peers/mpi_allreduce ]]; then
        quietly meson setup --reconfigure "$2" "$1" # Open MPI came after it was configured
    fi
    build "$2"
"""


def bytes_in(text: str) -> int:
    """Negative if the text is no size."""
    match = re.fullmatch(r"(\d+) ?(?:([KMG])I?)?B?", text.strip().upper())
    return int(match[1]) * UNITS[match[2] or ""] if match else -1


def payload_size(text: str) -> int:
    if not 0 <= bytes_in(text) < 2 * UNITS["G"]:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 0, 8 or 896K, below 2G")
    return bytes_in(text)


def size(text: str) -> int:
    count = bytes_in(text)
    if count % 4 != 0 or not 0 < count < 8 * UNITS["G"]:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a size such as 4096, 256K or 64M: a multiple of 4, below 8G"
        )
    return count


def sizes(text: str) -> list[int]:
    return [size(part) for part in text.split(",")]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    cores = len(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("-w", "--workers", type=positive, help="default: 4, or 6 with --reshard")
    add("-s", "--servers", type=positive, help="default: 2, or with --torch one in each rank")
    add("--bytes", type=sizes, help="such as 4K,1M; default: 64M; --reshard: 256M; --train: GPT-2")
    add("--van", choices=["shm", "tcp"], help="only this one; default: both, or shm with --train")
    add("--in-place", action="store_true", help="write the result over the input")
    add("--cores", type=positive, default=cores, help=f"how many to use; default: {cores}")
    add("--repeat", type=positive, default=3, help="runs of each program; default: 3")
    add("--rounds", type=positive, help="of each run, with --exchange, --rdma or --train")
    add("--build", type=Path, default=ROOT / "build", metavar="DIR", help="default: build")
    add("--no-setup", action="store_true", help="install and build nothing; use DIR as it is")
    add("--server-memory", action="store_true", help="measure that instead of time")
    add("--reshard", action="store_true", help="time rows to columns, against a bare loop")
    add("--exchange", action="store_true", help="time round trips, against MPI, a socket, ZeroMQ")
    add("--rdma", action="store_true", help="time RDMA NICs, against ib_write_bw")
    add("--torch", action="store_true", help="time torch.distributed's all_reduce, against gloo")
    add("--train", action="store_true", help="time Adam, save and load, against a loop and files")
    add("--device", choices=["cpu", "cuda"], help="of the data, with --exchange or --torch")
    add("--json", action="store_true", help="print one object instead of the table")
    add = parser.add_argument_group("with --exchange, which has 1 worker and 1 server").add_argument
    add("--send", type=payload_size, metavar="N", help="bytes out; default: 896K, and then 8")
    add("--recv", type=payload_size, metavar="N", help="bytes back; default: 1792K, and then 8")
    add = parser.add_argument_group("with --rdma: 1 worker here, and 1 server").add_argument
    add("--host", help="the server's, with perftest and this same build; default: this host")
    add("--nic", help="the worker's, as in SHARDVAN_NIC; with --host it may be left to choose")
    add("--peer-nic", metavar="NIC", help="the server's, likewise")
    add("--ssh", default="ssh", metavar="COMMAND", help="what reaches HOST; default: ssh")
    add = parser.add_argument_group("with --train").add_argument
    add(
        "--folder", default="/var/tmp", metavar="DIR", help="on the disk to time; default: /var/tmp"
    )
    args = parser.parse_args()
    if args.cores > cores:
        parser.error(f"--cores is {args.cores}, but this process may use only {cores}")
    if args.reshard and (args.in_place or args.server_memory):
        parser.error("--reshard goes with neither --in-place nor --server-memory")
    sums = ["workers", "servers", "in_place", "server_memory", "reshard"]
    own = {"exchange": ["send", "recv"], "rdma": ["host", "nic", "peer_nic", "ssh"], "torch": []}
    foreign = {"exchange": [*sums, "bytes", "rdma"], "rdma": [*sums, "van"]}
    foreign["torch"] = ["in_place", "server_memory", "reshard", "exchange", "rdma", "build"]
    own["train"] = ["folder"]
    foreign["train"] = ["in_place", "server_memory", "reshard", "exchange", "rdma", "torch"]
    for mode in own:
        for name in foreign[mode] if getattr(args, mode) else own[mode]:
            if getattr(args, name) != parser.get_default(name):
                relation = "does not go with" if getattr(args, mode) else "needs"
                parser.error(f"--{name.replace('_', '-')} {relation} --{mode}")
    if args.rounds and not (args.exchange or args.rdma or args.train):
        parser.error("--rounds needs --exchange, --rdma or --train")
    if args.device and not (args.exchange or args.torch):
        parser.error("--device needs --exchange or --torch")
    if (args.send is None) != (args.recv is None):
        parser.error("give both --send and --recv, or neither")
    args.device = args.device or "cpu"
    args.workers = args.workers or (6 if args.reshard else 4)
    args.servers = args.servers or (args.workers if args.torch else 2)
    if not args.train:
        args.bytes = args.bytes or sizes("256M" if args.reshard else "64M")
    args.build = args.build.resolve()
    return args


def plan(args: argparse.Namespace, count: int) -> list[Row]:
    peers = args.build / "scripts/peers"
    rounds = rounds_for(count)
    work = [str(args.workers), str(count), str(rounds), "in-place" if args.in_place else "separate"]
    sync = [str(args.build / "cli/shardvan"), "bench", "sync", "--json", "--bytes", str(count)]
    sync += ["-w", str(args.workers), "-s", str(args.servers)]
    sync += ["--in-place"] if args.in_place else []
    rows = []
    for van in [args.van] if args.van else ["shm", "tcp"]:
        for memory in ["shared", "plain"] if van == "shm" else ["plain"]:
            rows.append(Row("shardvan", van, memory, [*sync, "--van", van, "--memory", memory]))
        mpi = [*mpirun(args.workers, args.cores, van), str(peers / "mpi_allreduce"), *work]
        rows.append(Row("MPI_Allreduce", van, "plain", mpi))
        if van == "shm":
            rows.append(Row("one-pass loop", van, "shared", [str(peers / "one_pass"), *work]))
    return rows


def summarise(row: Row, rows: list[Row], count: int) -> dict[str, Any]:
    p50_us = row.median_of("p50_us")
    speed = {r.program: r.median_of("p50_us") / p50_us for r in rows if r.van == row.van}
    return row.summary(count) | {
        "speed_vs_mpi": speed["MPI_Allreduce"],
        "speed_vs_loop": speed.get("one-pass loop"),
    }


def print_table(args: argparse.Namespace, summaries: list[dict[str, Any]]) -> None:
    buffers = "in place" if args.in_place else "separate input and output"
    print(f"{args.workers} workers, {args.servers} servers, float32, {buffers}")
    print(f"{args.cores} cores of {cpu_name()}; medians of {args.repeat} runs\n")
    line = "{:>8}  {:<14} {:<4} {:<7} {:>11} {:>11} {:>7} {:>7} {:>8}".format
    print(
        line("size", "program", "van", "memory", "p50 us", "p99 us", "spread", "vs MPI", "vs loop")
    )
    for row in summaries:
        names = [size_text(row["bytes"]), row["program"], row["van"], row["memory"]]
        times = [f"{row[key]:,.1f}" for key in ("p50_us", "p99_us")]
        speeds = [f"{row[k]:.2f}x" if row[k] else "-" for k in ("speed_vs_mpi", "speed_vs_loop")]
        print(line(*names, *times, f"{row['spread']:.0%}", *speeds))
    print("\nAbove 1x is faster. The spread is the range of the runs' p50 over its median.")


def report_server_memory(args: argparse.Namespace) -> None:
    found = []
    for count in args.bytes:
        for row in (row for row in plan(args, count) if row.program == "shardvan"):
            peak = peak_bytes(row.command)
            if peak is None:
                sys.exit(f"bench: no server was measured in: {shlex.join(row.command)}")
            found.append({"bytes": count, "van": row.van, "memory": row.memory, "peak": peak})
            if not args.json:
                work = f"{size_text(count)}, {row.van}, {row.memory}"
                print(f"{work}: a server held at most {peak / UNITS['M']:.1f} MiB of its own")
    if args.json:
        print(json.dumps({"rows": found}, indent=2))


def main() -> None:
    args = parse_arguments()
    if not args.no_setup and not args.torch:
        setup = ["bash", "-euo", "pipefail", "-c", SETUP, "bench", str(ROOT), str(args.build)]
        if subprocess.call([*setup, "perftest" if args.rdma else "bench"]):
            sys.exit(1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ.pop("SHARDVAN_SCHEDULER", None)  # or shardvan would join that job
    if args.server_memory:
        report_server_memory(args)
        return
    if args.torch:
        report_torch(args)
        return
    if args.reshard:
        report_reshard(args)
        return
    if args.train:
        report_train(args)
        return
    if args.rdma:
        report_rdma(args)
        return
    if args.exchange:
        report_exchange(args)
        return
    summaries = []
    for count in args.bytes:
        rows = plan(args, count)
        measure_in_turns(rows, size_text(count), args.repeat)
        summaries += [summarise(row, rows, count) for row in rows]
    if args.json:
        keys = ("workers", "servers", "cores", "in_place", "repeat")
        settings = {key: getattr(args, key) for key in keys}
        print(json.dumps({**settings, "cpu": cpu_name(), "rows": summaries}, indent=2))
    else:
        print_table(args, summaries)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
