"""Draw the chart on standard input, from plot.py. Usage: draw.py FILE

It is a program of its own, since the Python that has matplotlib may not be the one on the path.
"""

import json
import sys
from typing import Any

from matplotlib import figure, rcParams, ticker  # type: ignore[import-not-found, unused-ignore]
from rows import size_text

INK = "#79828c"  # with no background, it must be legible on white and on black


def draw(chart: dict[str, Any], path: str) -> None:
    for name in "text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color":
        rcParams[name] = INK
    rcParams["svg.hashsalt"] = "shardvan"  # the same run gives the same file
    page = figure.Figure(figsize=(7.2, 4), layout="constrained")
    axes = page.subplots()
    for line in chart["lines"]:
        axes.plot(*zip(*line["points"], strict=True), linewidth=2, markersize=5, **line["look"])
    sizes = sorted({size for line in chart["lines"] for size, _ in line["points"]})
    axes.set(xscale="log", yscale="log", xlabel="size of the tensor", ylabel="GB/s for each worker")
    axes.set_xticks(sizes, [size_text(size) for size in sizes], fontsize=9)
    axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(axis="y", color=INK, alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(chart["title"], fontsize=10, loc="left")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncol=3, frameon=False)
    page.savefig(path, transparent=True, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    try:
        draw(json.load(sys.stdin), sys.argv[1])
    except (OSError, ValueError) as error:
        sys.exit(f"bench: {error}")
