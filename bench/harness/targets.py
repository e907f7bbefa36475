"""A row of the benchmark: its cases, its baseline and the speed-up that it aims for."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .results import STOCK
from .timing import Case


class Target(NamedTuple):
    """Geometric means of the speed-up over the row's baseline, and over the best peer or route."""

    baseline: float | None = None
    best: float | None = None


class Baseline(NamedTuple):
    """In each case, the fastest of the contenders that the regular expression `names` matches."""

    title: str
    names: str


_STOCK = Baseline("stock", STOCK)


@dataclass(frozen=True)
class Row:
    """A row runs on the devices for which it has a target. No case may be under `least` x stock.

    A processor takes the target of its vendor, if the row has one, in place of that of "cpu".
    """

    key: str
    title: str
    variants: dict[str, Callable[..., Case]]
    targets: dict[str, Target]
    least: float
    baseline: Baseline

    def target(self, setup: dict[str, str]) -> Target:
        general = self.targets[device := setup["device"]]
        return self.targets.get(setup.get("vendor", ""), general) if device == "cpu" else general


def make_row(
    key: str,
    title: str,
    build: Callable[..., Case] | Mapping[str, Callable[..., Case]],
    least: float = 0.9,
    baseline: Baseline = _STOCK,
    **targets: Target,
) -> Row:
    variants = dict(build) if isinstance(build, Mapping) else {"": build}
    return Row(key, title, variants, targets or {"cpu": Target()}, least, baseline)
