"""Figures that have a limit: measuring the programs behind them, and judging each."""

import shlex
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rows import Failure, Row

PATIENCE_S = 150  # for one run of one program, so that a hang costs only its own figures


def p50_us(row: Row) -> float:
    return row.median_of("p50_us")


def call_us(row: Row) -> float:
    """The time per call. With several in flight, it is less than the time that each takes."""
    return 1e6 / row.median_of("calls_per_s")


@dataclass
class Figure:
    work: str
    measure: str
    rows: list[Row]  # ours first
    formula: Callable[[list[float]], float]  # of the rows' times
    limit: float | None  # None for a figure that has no target
    at_least: bool = False
    time_us: Callable[[Row], float] = p50_us


def speed(work: str, peer: str, rows: list[Row], least: float | None) -> Figure:
    """The speed of the first row, against the fastest of the others."""
    return Figure(work, f"speed against {peer}", rows, lambda t: min(t[1:]) / t[0], least, True)


def cost(
    work: str,
    peer: str,
    rows: list[Row],
    most: float | None,
    time_us: Callable[[Row], float] = p50_us,
) -> Figure:
    """The time of the first row, against that of the fastest of the others."""
    return Figure(
        work, f"time against {peer}", rows, lambda t: t[0] / min(t[1:]), most, time_us=time_us
    )


def growth(work: str, ours: list[Row], loops: list[Row], most: float) -> Figure:
    """Each list has the smaller work, and then the larger."""
    measure = "growth against the loop's"
    return Figure(work, measure, ours + loops, lambda t: (t[1] / t[0]) / (t[3] / t[2]), most)


def latency(work: str, row: Row, most_us: float) -> Figure:
    return Figure(work, "p50, us", [row], lambda t: t[0], most_us)


def share_rows(figures: list[Figure]) -> list[tuple[str, Row]]:
    """Give figures that need the same command one row for it. Returns the rows worth running,
    each with the first work that needs it."""
    shared: dict[tuple[str, ...], tuple[str, Row]] = {}
    for figure in figures:
        if not any(row.absent for row in figure.rows):
            for index, row in enumerate(figure.rows):
                _, figure.rows[index] = shared.setdefault(tuple(row.command), (figure.work, row))
    return list(shared.values())


def run_once(row: Row, title: str) -> None:
    start = time.monotonic()
    try:
        row.measure(PATIENCE_S)
    except Failure as failure:
        row.failure = str(failure).splitlines()[0]
        print(f"bench: {failure}", file=sys.stderr)
    else:
        outcome = f"{row.results[-1]['p50_us']:,.1f} us (in {time.monotonic() - start:.0f} s)"
        print(f"{title}: {row.program}, {outcome}", file=sys.stderr)


def measure(figures: list[Figure], repeat: int) -> None:
    """A failure or an interrupt keeps whatever else has been measured."""
    rows = share_rows(figures)
    try:
        for repetition in range(repeat):
            for work, row in rows:
                if not row.failure:
                    run_once(row, f"run {repetition + 1} of {repeat}: {work}")
    except KeyboardInterrupt:
        for _, row in rows:
            if not row.results:
                row.failure = row.failure or "interrupted"


def judge(figure: Figure) -> dict[str, Any]:
    found: dict[str, Any] = {"work": figure.work, "measure": figure.measure}
    found["at_least" if figure.at_least else "at_most"] = figure.limit
    for row in figure.rows:
        if row.absent or row.failure:
            verdict = "skipped" if row.absent else "failed"
            return found | {"verdict": verdict, "reason": row.absent or row.failure}
    value = figure.formula([figure.time_us(row) for row in figure.rows])
    verdict = "measured"
    if figure.limit is not None:
        met = value >= figure.limit if figure.at_least else value <= figure.limit
        verdict = "met" if met else "missed"
    rows = [
        {
            "program": row.program,
            "time_us": figure.time_us(row),
            "runs_p50_us": [result["p50_us"] for result in row.results],
            "command": shlex.join(row.command),
        }
        for row in figure.rows
    ]
    return found | {"verdict": verdict, "value": value, "rows": rows}


def print_verdicts(verdicts: list[dict[str, Any]]) -> None:
    table = [["target", "work", "measure", "figure", "limit", "verdict", "times, us"]]
    for found in verdicts:
        sign, bound = (">=", found["at_least"]) if "at_least" in found else ("<=", found["at_most"])
        limit = "-" if bound is None else f"{sign} {bound:g}"
        value = f"{found['value']:.2f}" if "value" in found else "-"
        note = found.get("reason") or "  ".join(f"{r['time_us']:,.1f}" for r in found["rows"])
        names = [found[key] for key in ("target", "work", "measure")]
        table.append([*names, value, limit, found["verdict"], note])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for cells in table:
        print("  ".join(map(str.ljust, cells, widths)).rstrip())
