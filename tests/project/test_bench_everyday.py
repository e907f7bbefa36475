"""The everyday family runs, agrees with SciPy, and is made of rows of the grid."""

import pytest
import torch

import torchsparsefix
from bench.cases import everyday as cases
from bench.harness import everyday, matrices, tables, timing
from bench.harness.results import OURS, Results

from ..operators.grid import ROWS


def test_every_call_is_a_row_of_the_grid():
    assert {call.row for call in cases.CALLS.values()} <= ROWS.keys()


def test_every_call_agrees_with_scipy_and_is_reported():
    pytest.importorskip("scipy", "1.15")
    torch.manual_seed(0)
    once = timing.Effort(rounds=1, turn=0, budget=0)
    with torchsparsefix.unpatched():
        plan = everyday.plan("sample", 1, lambda name: True)
        timings = everyday.measure(plan, matrices.scattered(37, 50, 300), once)
    assert all(x.seconds.keys() == {OURS, "SciPy"} for x in timings)
    text = tables.markdown(Results({"device": "cpu"}, timings=timings))
    assert f"| Everyday calls on CSR | {len(cases.CALLS)} |" in text
    assert "| column mask |" in text
