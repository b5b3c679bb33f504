"""Time round trips between one worker and one server, with shardvan and with its peers."""

import argparse
import json
from typing import Any

from mpi import mpirun
from rows import Row, cpu_name, measure_in_turns, present, size_text, unbuilt

MICROBATCH = (917504, 1835008)  # 128 tokens of 7,168 values: out in fp8, and back in bfloat16
ONE_WORD = (8, 8)
KERNELS = "kernels"


def shardvan_row(args: argparse.Namespace, sizes: tuple[int, int], van: str, way: str) -> Row:
    """A way is a kind of memory on the host, and says what drives the rounds on a GPU."""
    memory = "plain" if way == "plain" else "shared"
    command = [str(args.build / "cli/shardvan"), "bench", "exchange", "--json", "-w", "1"]
    command += ["-s", "1", "--send", str(sizes[0]), "--recv", str(sizes[1]), "--van", van]
    command += ["--memory", memory, "--device", args.device]
    command += ["--rounds", str(args.rounds)] if args.rounds else []
    command += ["--graph"] if "graph" in way else []
    command += ["--kernel"] if KERNELS in way else []
    return Row(f"shardvan, {way}", van, memory, command)


def peer_rows(args: argparse.Namespace, sizes: tuple[int, int], van: str) -> list[Row]:
    if args.device == "cuda":
        peers = [(f"bare CUDA, {way}", "cuda", [way]) for way in ("host", "graph")]
    elif van == "shm":
        peers = [("MPI_Send and MPI_Recv", "mpi", [])]
    else:
        peers = [(f"bare socket, {way}", "socket", [way]) for way in ("blocking", "polling")]
        peers.append(("ZeroMQ", "zmq", []))
    rows = []
    for name, kind, way in peers:
        program = args.build / f"bench/peers/{kind}_exchange"
        command = [str(program), *map(str, sizes), str(args.rounds or 0), *way]
        launcher = mpirun(2, args.cores, van) if kind == "mpi" else []
        rows.append(Row(name, van, "plain", [*launcher, *command], absent=unbuilt(program)))
    return rows


def compare(args: argparse.Namespace, sizes: tuple[int, int], van: str) -> list[dict[str, Any]]:
    ways = ["shared", "plain"]
    if args.device == "cuda":
        ways = ["host", "graph", f"host, {KERNELS}", f"graph, {KERNELS}"]
    peers = present(peer_rows(args, sizes, van))
    rows = [shardvan_row(args, sizes, van, way) for way in ways] + peers
    measure_in_turns(rows, f"{sizes_text(*sizes)} over {van}", args.repeat)
    summaries = []
    for row in rows:
        # The fastest peer is the yardstick; on a GPU, the one that is driven in the same way.
        alike = [peer for peer in peers if ("graph" in peer.program) == ("graph" in row.program)]
        against = min(alike, key=lambda peer: peer.median_of("p50_us"), default=None)
        p50_us = row.median_of("p50_us")
        summaries.append(
            row.summary(sum(sizes))
            | {
                "send_bytes": sizes[0],
                "recv_bytes": sizes[1],
                "against": against.program if against else None,
                "time_vs": {peer.program: p50_us / peer.median_of("p50_us") for peer in peers},
            }
        )
    return summaries


def sizes_text(send: int, recv: int) -> str:
    return f"{size_text(send)} out, {size_text(recv)} back"


def print_table(args: argparse.Namespace, tables: list[list[dict[str, Any]]]) -> None:
    print(f"1 worker, 1 server, {'GPU' if args.device == 'cuda' else 'host'} memory")
    print(f"{args.cores} cores of {cpu_name()}; medians of {args.repeat} runs")
    line = "{:<33} {:>9} {:>9} {:>7} {:>7} {:>7}  {}".format
    for rows in tables:
        title = f"{rows[0]['van']}, {sizes_text(rows[0]['send_bytes'], rows[0]['recv_bytes'])}"
        print("\n" + line(title, "p50 us", "p99 us", "spread", "time", "speed", "against"))
        for row in rows:
            times = [f"{row[key]:,.2f}" for key in ("p50_us", "p99_us")]
            ratio = row["time_vs"].get(row["against"])
            ratios = [f"{ratio:.2f}x", f"{1 / ratio:.2f}x"] if ratio else ["-", "-"]
            spread = f"{row['spread']:.0%}"
            print(line(f"  {row['program']}", *times, spread, *ratios, row["against"] or "-"))
    print("\nThe ratios are of p50. The spread is the range of the runs' p50 over its median.")


def report_exchange(args: argparse.Namespace) -> None:
    on_gpu = args.device == "cuda"
    all_sizes = [MICROBATCH] if on_gpu else [MICROBATCH, ONE_WORD]
    if args.send is not None:
        all_sizes = [(args.send, args.recv)]
    vans = [args.van] if args.van else ["shm"] if on_gpu else ["shm", "tcp"]
    tables = [compare(args, sizes, van) for van in vans for sizes in all_sizes]
    if args.json:
        settings = {key: getattr(args, key) for key in ("device", "cores", "repeat")}
        rows = [row for table in tables for row in table]
        print(json.dumps({**settings, "cpu": cpu_name(), "rows": rows}, indent=2))
    else:
        print_table(args, tables)
