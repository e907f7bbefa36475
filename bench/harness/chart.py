"""The whole jobs as a chart: a bar for each job's geometric mean, and a dot for each case."""

import statistics
import textwrap
from collections import Counter
from pathlib import Path
from typing import Any

from examples.gcn import BadInput

from . import rows
from .cells import threads_in_words, times
from .results import Results, Timing, speedups

_FASTER, _SLOWER, _INK, _MUTED = "#7fb2dd", "#f0a35e", "#1f2933", "#6b7580"
_TICKS = 0.01, 0.03, 0.1, 0.3, 0.5, 1, 2, 3, 5, 10, 30, 100, 300, 1000


def _panel(axes: Any, title: str, ratios: list[list[float]]) -> None:
    everything = [ratio for row in ratios for ratio in row]
    low, high = min(0.5, *everything) / 1.15, max(3, *everything) * 1.15
    axes.set_xscale("log")
    ticks = [tick for tick in _TICKS if low <= tick <= high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_xlim(low, high)
    axes.minorticks_off()
    axes.tick_params(length=0, labelcolor=_INK)
    axes.spines[:].set_visible(False)
    axes.set_axisbelow(True)
    axes.grid(axis="x", color="#e4e7eb")
    axes.axvline(1, color=_INK, linewidth=1)
    axes.set_title(title, loc="left", fontweight="bold", color=_INK)
    for place, row in enumerate(ratios):
        average = statistics.geometric_mean(row)
        colour = _FASTER if average >= 1 else _SLOWER
        axes.barh(place, average - 1, left=1, height=0.6, color=colour)
        dots = [_INK if ratio >= 1 else "#c2410c" for ratio in row]
        axes.scatter(row, [place] * len(row), s=14, c=dots, linewidths=0, alpha=0.75, zorder=3)
        axes.text(
            1.01,
            place,
            times(average),
            transform=axes.get_yaxis_transform(),
            va="center",
            color=_INK,
            fontweight="bold",
        )


def _label(row: rows.Row, timings: list[Timing]) -> str:
    """The job, and each contender that was the strongest in some case."""
    winners = Counter(filter(None, (timing.fastest(row.baseline.names) for timing in timings)))
    rivals = "against " + "; ".join(name for name, _ in winners.most_common())
    return f"{row.title}\n{textwrap.fill(rivals, 42)}"


def draw(results: Results, path: Path) -> None:
    """Shows the largest thread count, in the format that the path's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    threads = max(results.thread_counts, default=0)
    jobs = {
        _label(row, timings): ratios
        for row in rows.WHOLE
        if (ratios := speedups(timings := results.of(row.key, threads), row.baseline.names))
    }
    if not jobs:
        raise BadInput("there is no speed-up to chart: these results time no whole job (-k ^whole)")

    with rc_context({"font.size": 9.5, "svg.hashsalt": "bench"}):
        figure = Figure(figsize=(9, 1.2 + 0.65 * len(jobs)), layout="constrained")
        axes = figure.subplots()
        _panel(axes, "Whole jobs, against the strongest alternative", list(jobs.values()))
        axes.set_yticks(range(len(jobs)), list(jobs))
        axes.set_ylim(len(jobs) - 0.4, -0.6)
        setup = results.setup
        machine = (
            setup.get("GPU") or f"{setup['CPU']}, {threads_in_words(threads)}, {setup['backend']}"
        )
        figure.supxlabel(
            "Speed-up, on a log scale. Bars are geometric means and dots are single cases; "
            f"left of the line is a loss.\n{machine}, PyTorch {setup['torch']}",
            fontsize=8.5,
            color=_MUTED,
        )
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)
