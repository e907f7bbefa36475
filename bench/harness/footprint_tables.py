"""The tables of memory, of growth with size, and of import time."""

from collections.abc import Iterator

from ..cases import footprint
from ..cases import operators as cases
from . import rows
from .cells import duration, marked, section, times
from .results import Results, Usage


def _growth(results: Results) -> Iterator[list[str]]:
    for name, (small, large) in results.growth.items():
        missed = name == "learnable" and large.total > rows.MOST_LEARNABLE_BYTES
        yield [
            footprint.WORKLOADS[name][0],
            f"{large.entries:,}",
            duration(large.seconds),
            times(large.seconds / small.seconds),
            f"{large.peak / 1e6:,.0f} MB",
            times(large.peak / small.peak if small.peak else None),
            f"{large.result / 1e6:,.0f} MB",
            marked(f"{large.total / 1e6:,.0f} MB", missed),
        ]


def _time_growth(*workloads: list[Usage]) -> float:
    small, large = (sum(usage.seconds for usage in size) for size in zip(*workloads, strict=True))
    return large / small


def _cache(results: Results) -> Iterator[list[str]]:
    for name, keys in footprint.YARDSTICKS.items():
        if {name, *keys} <= results.growth.keys():
            yardsticks = [results.growth[key] for key in keys]
            own, together = _time_growth(results.growth[name]), _time_growth(*yardsticks)
            ratios = own, *map(_time_growth, yardsticks), together, own / together
            yield [footprint.WORKLOADS[name][0], *map(times, ratios)]


def _imports(results: Results) -> Iterator[list[str]]:
    for name, seconds in results.imports.items():
        missed = name != "torch" and seconds > rows.MOST_IMPORT_SECONDS
        yield [f"`import {name}`", marked(duration(seconds), missed)]


def sections(results: Results) -> list[str]:
    return [
        section(
            "Memory and growth",
            f"Ten entries per row, width {cases.WIDTH}. Growth is from a tenth of the entries. The "
            "peak is what the call adds, its result included. The total counts the inputs too, and "
            "on the CPU the whole process; the training step's should stay under "
            f"{rows.MOST_LEARNABLE_BYTES / 1e9} GB.",
            ("Operation", "Entries", "Time", "Growth", "Peak", "Growth", "Result", "Total"),
            _growth(results),
        ),
        section(
            "Growth that the cache explains",
            "The growth of time at ten times the entries, beside that of a plain gather and a copy "
            "of the same data. What is left is the operation's growth over theirs together: at 1x "
            "or less, the cache explains all of it.",
            ("Operation", "Growth", "A gather", "A copy", "Together", "Left"),
            _cache(results),
        ),
        section(
            "Import time",
            f"One after the other, in a fresh process. Ours should add under "
            f"{rows.MOST_IMPORT_SECONDS} s.",
            ("Statement", "Time"),
            _imports(results),
        ),
    ]
