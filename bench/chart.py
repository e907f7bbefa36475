"""The speed-ups as a chart: a bar for each row's geometric mean, and a dot for each case."""

from pathlib import Path
from typing import Any

from examples.gcn import BadInput

from . import rows
from .results import STOCK, Results, mean, speedups
from .tables import threads_in_words, times

_FASTER, _SLOWER, _INK, _MUTED = "#7fb2dd", "#f0a35e", "#1f2933", "#6b7580"
_TICKS = 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000


def _panel(axes: Any, title: str, ratios: list[list[float]]) -> None:
    everything = [ratio for row in ratios for ratio in row]
    low, high = min(0.3, *everything) / 1.15, max(3, *everything) * 1.15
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
        average = mean(row)
        if average is not None:
            colour = _FASTER if average >= 1 else _SLOWER
            axes.barh(place, average - 1, left=1, height=0.68, color=colour)
            dots = [_INK if ratio >= 1 else "#c2410c" for ratio in row]
            axes.scatter(row, [place] * len(row), s=9, c=dots, linewidths=0, alpha=0.75, zorder=3)
        axes.text(
            1.01,
            place,
            times(average) or "no peer",
            transform=axes.get_yaxis_transform(),
            va="center",
            color=_INK if average else _MUTED,
            fontweight="bold" if average else "normal",
        )


def draw(results: Results, path: Path) -> None:
    """Shows the largest thread count, in the format that the path's suffix names."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    threads = max(results.thread_counts, default=0)
    chosen = {row.title: results.of(row.key, threads) for row in (*rows.OPERATIONS, rows.TRAINING)}
    chosen = {title: timings for title, timings in chosen.items() if timings}
    panels = {
        title: ratios
        for title, over in (
            ("Against stock PyTorch", STOCK),
            ("Against the best peer or route", None),
        )
        if any(ratios := [speedups(timings, over) for timings in chosen.values()])
    }
    if not panels:
        raise BadInput("there is no speed-up to chart: these results time none of the operations")

    with rc_context({"font.size": 9.5, "svg.hashsalt": "bench"}):
        figure = Figure(figsize=(10.5, 1.3 + 0.29 * len(chosen)), layout="constrained")
        all_axes = figure.subplots(
            1, len(panels), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.04}
        )[0]
        for axes, (title, ratios) in zip(all_axes, panels.items(), strict=True):
            _panel(axes, title, ratios)
        all_axes[0].set_yticks(range(len(chosen)), list(chosen))
        all_axes[0].set_ylim(len(chosen) - 0.4, -0.6)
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
