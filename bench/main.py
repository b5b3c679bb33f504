"""Time one sum of float32 tensors with shardvan, Open MPI's MPI_Allreduce, gloo and a bare
one-pass loop: on the same cores, in turns, and with every result checked. Each of the modes
compares other work in the same way."""

import argparse
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from exchange import report_exchange
from finetune import report_finetune
from gpu import PARTS, report_gpu
from network import DTYPES, LIBRARIES, report_network
from plot import report_plot
from pytorch import report_torch
from rdma import report_rdma
from reshard import report_reshard
from rows import ROOT, UNITS, Failure
from server_memory import report_server_memory
from sums import report_sum
from targets import TARGETS, report_targets
from traffic import OPERATIONS, Shape
from train import report_train

SETUP = """
    source "$1/scripts/lib/setup.sh"
    install_tiers "${@:3}"
    [[ $3 != plot ]] || exit 0 # drawing alone needs no build
    if [[ $3 == bench && -e $2/build.ninja && ! -e $2/bench/peers/mpi_allreduce ]]; then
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


def shape(text: str) -> Shape:
    try:
        return Shape.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


@dataclass
class Mode:
    report: Callable[[argparse.Namespace], None]
    help: str
    takes: str  # the options that it has beside those of every mode
    defaults: dict[str, Any] = field(default_factory=dict)  # in place of DEFAULTS
    tiers: str = "bench"  # of packages; none if it sets itself up
    flag: dict[str, Any] = field(default_factory=lambda: {"action": "store_const", "const": True})


DEFAULTS = {
    "workers": 4,
    "servers": 2,
    "repeat": 3,
    "bytes": sizes("64M"),
    "build": ROOT / "build",
    "in_place": False,
    "device": "cpu",
    "ssh": "ssh",
    "folder": "/var/tmp",
    "rate": 200,
}
JOB = "workers servers bytes van"
SUM = Mode(report_sum, "", f"{JOB} build in_place")
MODES = {
    "targets": Mode(
        report_targets,
        f"judge the targets of speed, or some of: {', '.join(TARGETS)}",
        "bytes build folder",
        {"bytes": sizes("64M,512M")},
        flag={"nargs": "*", "choices": list(TARGETS), "metavar": "NAME"},
    ),
    "plot": Mode(
        report_plot,
        "draw the speed of sums over shm against their size, as .svg or .png",
        "workers servers bytes build in_place from_json",
        {"bytes": sizes("4K,16K,64K,256K,1M,4M,16M,64M,512M"), "van": "shm"},
        "bench plot",
        {"type": Path, "metavar": "FILE"},
    ),
    "server_memory": Mode(report_server_memory, "measure that instead of time", SUM.takes),
    "reshard": Mode(
        report_reshard,
        "time rows to columns, against a bare loop",
        f"{JOB} build",
        {"workers": 6, "bytes": sizes("256M")},
    ),
    "exchange": Mode(
        report_exchange,
        "time round trips, against MPI, a socket, ZeroMQ",
        "van build rounds device send recv",
    ),
    "rdma": Mode(
        report_rdma,
        "time RDMA NICs, against ib_write_bw",
        "bytes build rounds host nic peer_nic ssh",
        tiers="perftest",
    ),
    "torch": Mode(
        report_torch,
        "time torch.distributed's all_reduce, against gloo",
        f"{JOB} device",
        {"servers": None},
        tiers="",
    ),
    "gpu": Mode(
        report_gpu,
        f"judge collectives on one GPU, against NCCL and a bare program; or some of: "
        f"{', '.join(PARTS)}",
        "build device",
        {"device": "cuda", "repeat": 1},
        flag={"nargs": "*", "choices": list(PARTS), "metavar": "NAME"},
    ),
    "train": Mode(
        report_train,
        "time Adam, save and load, against a loop and files",
        f"{JOB} build rounds folder",
        {"bytes": None},
    ),
    "network": Mode(
        report_network,
        f"time collectives on shaped links, against gloo and MPI; or some of: "
        f"{', '.join(OPERATIONS)}",
        "bytes build clusters rate libraries dtypes draw from_json",
        {
            "bytes": sizes("8M,13000004"),
            "clusters": [shape(each) for each in "4x2 2x4 8x1 3,2,1 4x2+4 4x2+2".split()],
            "libraries": LIBRARIES,
            "dtypes": list(DTYPES),
        },
        flag={"nargs": "*", "choices": list(OPERATIONS), "metavar": "NAME"},
    ),
    "finetune": Mode(
        report_finetune,
        "train distilgpt2 on shaped links, against gloo; or only with ddp or fsdp2",
        "clusters rate libraries rounds device seeded",
        {"clusters": [shape("2x2")], "rounds": 4},
        tiers="",
        flag={"nargs": "*", "choices": ["ddp", "fsdp2"], "metavar": "NAME"},
    ),
}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def make_parser(cores: int) -> argparse.ArgumentParser:
    """An option that only some modes take is None unless it is given."""
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    add = parser.add_argument
    add("-w", "--workers", type=positive, help="default: 4, or 6 with --reshard")
    add("-s", "--servers", type=positive, help="default: 2, or with --torch one in each rank")
    add(
        "--bytes",
        type=sizes,
        help="such as 4K,1M; default: 64M; --targets: 64M,512M; --plot: 4K to 512M; "
        "--reshard: 256M; --train: GPT-2; --network: 8M,13000004",
    )
    add("--van", choices=["shm", "tcp"], help="only this one; default: both, or shm with --train")
    add("--in-place", action="store_const", const=True, help="write the result over the input")
    add("--cores", type=positive, default=cores, help=f"how many to use; default: {cores}")
    add("--repeat", type=positive, help="runs of each program; default: 3, or 1 with --gpu")
    add(
        "--rounds",
        type=positive,
        help="of each run, with --exchange, --rdma, --train or --finetune",
    )
    add("--build", type=Path, metavar="DIR", help="default: build")
    add("--no-setup", action="store_true", help="install and build nothing; use DIR as it is")
    add("--device", choices=["cpu", "cuda"], help="with --exchange, --torch, --gpu or --finetune")
    add("--json", action="store_true", help="print one object instead of the table")
    modes = parser.add_argument_group("modes").add_mutually_exclusive_group()
    for name, mode in MODES.items():
        modes.add_argument(flag_of(name), help=mode.help, **mode.flag)
    add = parser.add_argument_group("with --exchange, which has 1 worker and 1 server").add_argument
    add("--send", type=payload_size, metavar="N", help="bytes out; default: 896K, and then 8")
    add("--recv", type=payload_size, metavar="N", help="bytes back; default: 1792K, and then 8")
    add = parser.add_argument_group("with --rdma: 1 worker here, and 1 server").add_argument
    add("--host", help="the server's, with perftest and this same build; default: this host")
    add("--nic", help="the worker's, as in SHARDVAN_NIC; with --host it may be left to choose")
    add("--peer-nic", metavar="NIC", help="the server's, likewise")
    add("--ssh", metavar="COMMAND", help="what reaches HOST; default: ssh")
    add = parser.add_argument_group("with --train or --targets").add_argument
    add("--folder", metavar="DIR", help="for files, and the disk to time; default: /var/tmp")
    add = parser.add_argument_group("with --network or --finetune").add_argument
    add(
        "--clusters",
        type=shape,
        nargs="+",
        metavar="SHAPE",
        help="hosts and their ranks, such as 4x2 or 3,2,1, or 4x2+4 with 4 spare servers; "
        "default: 4x2 2x4 8x1 3,2,1 4x2+4 4x2+2, or 2x2 with --finetune",
    )
    add("--rate", type=positive, metavar="MBIT", help="of each link, in Mbit/s; default: 200")
    libraries = [*LIBRARIES, "nccl"]
    add("--libraries", nargs="+", choices=libraries, help="default: all that can do the work")
    add("--dtypes", nargs="+", choices=list(DTYPES), help="with --network; default: both")
    add("--draw", type=Path, metavar="FILE", help="with --network: its times, as .svg or .png")
    add("--seeded", action="store_const", const=True, help="with --finetune: download no weights")
    add = parser.add_argument_group("with --plot or --network").add_argument
    add("--from-json", type=Path, metavar="FILE", help="measure nothing; draw a run's --json")
    return parser


def parse_arguments(words: list[str]) -> tuple[Mode, argparse.Namespace]:
    cores = len(os.sched_getaffinity(0))
    parser = make_parser(cores)
    args = parser.parse_args(words)
    given = [name for name, value in vars(args).items() if value is not None]
    chosen = next((name for name in given if name in MODES), None)
    mode = MODES[chosen] if chosen else SUM
    for name in given:
        takers = [flag_of(other) for other in MODES if name in MODES[other].takes.split()]
        if takers and name not in mode.takes.split():
            if chosen:
                parser.error(f"{flag_of(name)} does not go with {flag_of(chosen)}")
            parser.error(f"{flag_of(name)} needs {' or '.join(takers)}")
    if args.cores > cores:
        parser.error(f"--cores is {args.cores}, but this process may use only {cores}")
    if (args.send is None) != (args.recv is None):
        parser.error("give both --send and --recv, or neither")
    defaults = DEFAULTS | mode.defaults
    vars(args).update({name: value for name, value in defaults.items() if name not in given})
    args.servers = args.servers or args.workers
    args.build = args.build.resolve()
    return mode, args


def main() -> None:
    mode, args = parse_arguments(sys.argv[1:])
    tiers = ["plot"] if args.from_json else mode.tiers.split() + ["plot"] * bool(args.draw)
    if tiers and not args.no_setup:
        setup = ["bash", "-euo", "pipefail", "-c", SETUP, "bench", str(ROOT), str(args.build)]
        if subprocess.call([*setup, *tiers]):
            sys.exit(1)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.cores])
    os.environ.pop("SHARDVAN_SCHEDULER", None)  # or shardvan would join that job
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or gigabytes would stay behind
    mode.report(args)


if __name__ == "__main__":
    try:
        main()
    except Failure as failure:
        sys.exit(f"bench: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
