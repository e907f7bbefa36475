"""The record of a run, its JSON form and its summaries."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

OURS, STOCK, COPY = "ours", "stock", "copy"
FORCED = "ours, forced"  # on a GPU: our kernels, whichever route the call takes by default
TINY = "tiny"


@dataclass
class Timing:
    """One case: median seconds by contender, and the reason for each contender that has none."""

    row: str
    variant: str
    matrix: str
    threads: int
    seconds: dict[str, float] = field(default_factory=dict)
    excluded: dict[str, str] = field(default_factory=dict)
    unsteady: list[str] = field(default_factory=list)
    first_call: float = 0.0
    bytes: int = 0

    @property
    def name(self) -> str:
        return "/".join(filter(None, (self.row, self.variant, self.matrix)))

    @property
    def best_rival(self) -> str | None:
        """The fastest of all other contenders, if stock is not the only one."""
        rivals = [name for name in self.seconds if name not in (OURS, FORCED, COPY)]
        return min(rivals, key=self.seconds.__getitem__) if set(rivals) - {STOCK} else None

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
    """Over the named contender where it ran, or with None over each case's best rival."""
    found = (timing.speedup(over or timing.best_rival) for timing in timings)
    return [ratio for ratio in found if ratio is not None]


def mean(ratios: list[float]) -> float | None:
    return statistics.geometric_mean(ratios) if ratios else None
