"""Starting Open MPI: as installed, or with the settings that win a trial on this machine."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache

from rows import Failure, Row

Words = tuple[str, ...]
TRIAL_PATIENCE_S = 60


def mca(**settings: object) -> Words:
    return tuple(word for name, value in settings.items() for word in ("--mca", name, str(value)))


def mpirun(ranks: int, cores: int, van: str, tuning: Words = ()) -> list[str]:
    """Open MPI as installed, except that it keeps to these cores and to this host."""
    command = ["mpirun", "-n", str(ranks), "--oversubscribe"]
    if "--bind-to" not in tuning:
        command += ["--bind-to", "none"]
    if os.geteuid() == 0:
        command.append("--allow-run-as-root")
    command += mca(oob_tcp_if_include="lo", btl_tcp_if_include="lo")
    if ranks > cores:
        # It counts the host's cores, not ours, and would spin through whole time slices.
        command += mca(mpi_yield_when_idle=1)
    if van == "tcp":
        command += mca(pml="ob1", btl="tcp,self")
    return [*command, *tuning]


def algorithm(name: str, segment_bytes: int = 0) -> Words:
    return mca(
        coll_tuned_use_dynamic_rules=1,
        coll_tuned_allreduce_algorithm=name,
        coll_tuned_allreduce_algorithm_segmentsize=segment_bytes,
    )


def two_copies(fragment_bytes: int) -> Words:
    """Through shared fragments, and not through the kernel. Open MPI 5 calls vader sm, but knows
    both names, and has the single copy in smsc."""
    return mca(
        pml="ob1",
        smsc="^cma,knem,xpmem",
        btl_vader_single_copy_mechanism="none",
        btl_vader_max_send_size=fragment_bytes,
        btl_vader_segment_size=128 * fragment_bytes,
    )


def knobs(ranks: int, cores: int) -> list[list[Words]]:
    """The settings of one knob exclude each other."""
    rings = [algorithm("segmented_ring", size) for size in (128 << 10, 1 << 20)]
    # Some algorithms allocate a buffer in every call, which glibc would map and fault in anew.
    keep_heap = ("-x", "MALLOC_MMAP_MAX_=0", "-x", f"MALLOC_TRIM_THRESHOLD_={1 << 40}")
    found: list[list[Words]] = [
        [keep_heap],
        [algorithm("ring"), *rings, algorithm("rabenseifner")],
        [two_copies(32 << 10), two_copies(256 << 10)],
    ]
    if ranks <= cores == os.cpu_count():  # it would bind to any of the host's cores
        found.append([("--bind-to", "core")])
    return found


def climb(choices: list[list[Words]], time_us: Callable[[Words], float]) -> Words:
    """Turn one knob after another, and keep a setting if it is the fastest so far."""
    best: Words = ()
    times = {best: time_us(best)}
    for knob in choices:
        for tuning in [best + setting for setting in knob]:
            try:
                times[tuning] = time_us(tuning)
            except Failure as failure:  # releases differ in what they accept
                print(f"bench: leaving out a tuning of Open MPI: {failure}", file=sys.stderr)
        best = min(times, key=times.__getitem__)
    return best


@cache
def best_tuning(ranks: int, cores: int, trial: Words) -> Words:
    def time_us(tuning: Words) -> float:
        row = Row("trial", "shm", "plain", [*mpirun(ranks, cores, "shm", tuning), *trial])
        row.measure(TRIAL_PATIENCE_S)
        return row.median_of("p50_us")

    return climb(knobs(ranks, cores), time_us)


@dataclass
class TunedRow(Row):
    """Its command lacks the launcher until the first run, which begins with the trial. The trial's
    own times are not reported: the best of several is partly luck."""

    ranks: int = 0
    cores: int = 0
    trial: list[str] = field(default_factory=list)

    def measure(self, patience_s: float | None = None) -> None:
        if not self.results:
            tuning = best_tuning(self.ranks, self.cores, tuple(self.trial))
            self.command = [*mpirun(self.ranks, self.cores, self.van, tuning), *self.command]
        super().measure(patience_s)
