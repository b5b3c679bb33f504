"""Watch how much memory the servers of a benchmark hold of their own."""

import argparse
import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from rows import UNITS, size_text
from sums import shardvan_rows

SAMPLE_S = 0.01


def descendants(process: Path) -> list[Path]:
    listed = " ".join(path.read_text() for path in process.glob("task/*/children")).split()
    children = [Path("/proc", pid) for pid in listed]
    return children + [deeper for child in children for deeper in descendants(child)]


def own_bytes(server: Path) -> int:
    """Its private pages, the shared memory that it made, and the message rings of its links.
    The workers' buffers are mapped too, but it holds no descriptor of those."""
    anonymous = re.findall(r"RssAnon:\s*(\d+) kB", (server / "status").read_text())
    made = [fd.stat().st_size for fd in server.glob("fd/*") if "memfd:" in str(fd.readlink())]
    rings = re.findall(r"^(\w+)-(\w+) .*shardvan-rings", (server / "maps").read_text(), re.M)
    ring_bytes = sum(int(end, 16) - int(start, 16) for start, end in rings)
    return 1024 * sum(map(int, anonymous)) + sum(made) + ring_bytes


def peak_bytes(command: list[str]) -> int | None:
    """Run `shardvan bench`. The most that any server was seen to hold, or None on a failure."""
    peak = 0
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as bench:
        while bench.poll() is None:
            with suppress(OSError):  # processes and descriptors come and go
                for process in descendants(Path("/proc", str(bench.pid))):
                    if (process / "cmdline").read_bytes().split(b"\0")[1:2] == [b"server"]:
                        peak = max(peak, own_bytes(process))
            time.sleep(SAMPLE_S)
    return peak if bench.returncode == 0 and peak > 0 else None


def report_server_memory(args: argparse.Namespace) -> None:
    found = []
    for count in args.bytes:
        for row in shardvan_rows(args, count):
            peak = peak_bytes(row.command)
            if peak is None:
                sys.exit(f"bench: no server was measured in: {shlex.join(row.command)}")
            found.append({"bytes": count, "van": row.van, "memory": row.memory, "peak": peak})
            if not args.json:
                work = f"{size_text(count)}, {row.van}, {row.memory}"
                print(f"{work}: a server held at most {peak / UNITS['M']:.1f} MiB of its own")
    if args.json:
        print(json.dumps({"rows": found}, indent=2))
