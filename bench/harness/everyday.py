"""The everyday family: its rows and targets, and the loop that times it beside SciPy."""

from collections.abc import Callable, Iterator

import torch

from ..cases import everyday as cases
from ..rivals.peers import SciPy
from .matrices import Matrix, scattered
from .results import Timing
from .targets import Baseline, Row, Target
from .timing import Effort, measure_together

SHARE = 0.95  # of a row's cases should reach its `least`
_TOGETHER = 12  # cases, whose expected results are in memory at once


def _row(key: str, title: str, target: float | None, least: float) -> Row:
    return Row(key, title, {}, {"cpu": Target(target)}, least, Baseline("SciPy", SciPy.name))


CALLS = {
    "csr": _row("everyday-csr", "Everyday calls on CSR", 1.6, 0.5),
    "coo": _row("everyday-coo", "Everyday calls on coalesced COO", 0.8, 0.25),
}
JOBS = {
    "csr": _row("everyday-job-csr", "Single-cell preprocessing on CSR", 1.5, 0),
    "coo": _row("everyday-job-coo", "Single-cell preprocessing on coalesced COO", None, 0),
}

Plan = list[tuple[cases.Call, str, Timing]]


def long_rows(scale: float) -> dict[str, Callable[[], Matrix]]:
    """Return a matrix of cells by genes, with 2 million entries times `scale`, and 500 a row."""
    cells = round(4000 * scale)
    return {"cells": lambda: scattered(cells, 20_000, 500 * cells)}


def _every_case(matrix: str, threads: int) -> Iterator[tuple[cases.Call, str, Timing]]:
    for layout in cases.LAYOUTS:
        for variant, call in cases.CALLS.items():
            yield call, layout, Timing(CALLS[layout].key, variant, matrix, threads)
        yield cases.JOB, layout, Timing(JOBS[layout].key, "", matrix, threads)


def plan(matrix: str, threads: int, is_chosen: Callable[[str], object]) -> Plan:
    """List the chosen cases on one matrix."""
    return [x for x in _every_case(matrix, threads) if is_chosen(x[2].name)]


def measure(chosen: Plan, a: Matrix, effort: Effort) -> list[Timing]:
    """Time the cases of one plan. PyTorch must be unpatched."""
    torch.manual_seed(1)
    given = cases.operands(a)
    for start in range(0, len(chosen), _TOGETHER):
        some = chosen[start : start + _TOGETHER]
        timed = [(cases.case(call, given, layout), timing) for call, layout, timing in some]
        measure_together(timed, effort, "cpu")
    return [timing for _, _, timing in chosen]
