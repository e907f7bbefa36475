"""The record of a run, its JSON form and its summaries."""

import json
import re
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

OURS, STOCK, COPY = "ours", "stock", "copy"
FORCED = "ours, forced"  # on a GPU: our kernels, whichever route the call takes by default
ANY = ".*"
TINY = "tiny"
BYTES, MULTIPLY_ADDS = "bytes", "multiply-adds"


@dataclass
class Timing:
    """One case: median seconds by contender, and the reason for each contender that has none.

    The `floor` is the seconds of a copy of `bytes`, or of `multiply_adds` at a dense product's
    rate, whichever is longer. `bound` names that one, and `distance` is our time over the floor.
    """

    row: str
    variant: str
    matrix: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)
    unsteady: list[str] = field(default_factory=list)
    first_call: float = 0.0
    bytes: int = 0
    multiply_adds: int = 0
    floor: float | None = None
    bound: str | None = None
    distance: float | None = None

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.row, self.variant, self.matrix)))

    def fastest(self, names: str) -> str | None:
        """The fastest of the other contenders whose names match this regular expression."""
        rivals = (name for name in self.seconds if name not in (OURS, FORCED, COPY))
        matching = (name for name in rivals if re.fullmatch(names, name))
        return min(matching, key=self.seconds.__getitem__, default=None)

    @property
    def best_rival(self) -> str | None:
        """The fastest of all other contenders, if stock is not the only one."""
        return self.fastest(ANY) if self.seconds.keys() - {OURS, FORCED, COPY, STOCK} else None

    def speedup(self, over: str | None, of: str = OURS) -> float | None:
        if over not in self.seconds or of not in self.seconds:
            return None
        return self.seconds[over] / self.seconds[of]


class Usage(NamedTuple):
    """The peak is what a call adds to the memory in use; the total includes PyTorch and inputs."""

    entries: int
    seconds: float
    peak: int
    total: int
    result: int


@dataclass
class Results:
    setup: dict[str, str]
    matrices: dict[str, list[int]] = field(default_factory=dict)  # rows, columns and entries
    timings: list[Timing] = field(default_factory=list)
    growth: dict[str, list[Usage]] = field(default_factory=dict)  # a tenth of the size, then all
    imports: dict[str, float] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)  # our own, by case, on a GPU

    def save(self, path: Path) -> None:
        record = asdict(self)
        record["growth"] = {k: [usage._asdict() for usage in v] for k, v in self.growth.items()}
        path.write_text(json.dumps(record, indent=1) + "\n")

    @staticmethod
    def load(path: Path) -> "Results":
        results = Results(**(record := json.loads(path.read_text())))
        results.timings = [Timing(**timing) for timing in record["timings"]]
        results.growth = {k: [Usage(**usage) for usage in v] for k, v in record["growth"].items()}
        return results

    def update(self, other: "Results") -> None:
        """Adds another slice of the same benchmark. Its figures replace those of the same cases."""
        for key in sorted({*self.setup, *other.setup}):
            if (mine := self.setup.get(key)) != (theirs := other.setup.get(key)):
                raise ValueError(f"the runs differ in {key}: {mine} and {theirs}")
        timings = {(timing.name, timing.threads): timing for timing in self.timings + other.timings}
        self.timings = list(timings.values())
        self.matrices |= other.matrices
        self.growth |= other.growth
        self.imports |= other.imports
        self.failures |= other.failures

    @property
    def thread_counts(self) -> list[int]:
        return sorted({timing.threads for timing in self.timings}, reverse=True)

    def of(self, row: str, threads: int, tiny: bool = False) -> list[Timing]:
        return [
            timing
            for timing in self.timings
            if (timing.row, timing.threads, timing.matrix == TINY) == (row, threads, tiny)
        ]


def speedups(timings: list[Timing], over: str | None) -> list[float]:
    """Over the fastest contender that `over` matches, or with None over each case's best rival."""
    found = (t.speedup(t.fastest(over) if over else t.best_rival) for t in timings)
    return [ratio for ratio in found if ratio is not None]


def mean(ratios: list[float]) -> float | None:
    return statistics.geometric_mean(ratios) if ratios else None
