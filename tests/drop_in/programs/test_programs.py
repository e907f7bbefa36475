"""A quick run of the programs, and checks that the comparison sees what it should."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from . import compare
from .generate import verified
from .world import Line, read

COUNT = 250
MATRIX = "torch.tensor([[0.0, 2.0], [3.0, 0.0]])"
LINES = [
    Line(f"t0 = {MATRIX}.to_sparse_csr()", f"t0 = {MATRIX}"),
    Line("t1 = like(t0, values(t0) * 2)", "t1 = t0 * 2"),
    Line("t2 = t1 @ torch.eye(2)", "t2 = t1 @ torch.eye(2)"),
]


def test_programs_that_are_right_on_stock_are_right_when_patched():
    """In a fresh interpreter, since autograd's device threads do not survive a fork."""
    command = [sys.executable, "-m", "tests.drop_in.programs", "--count", str(COUNT), "--show", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    programs, lines = re.search(r"(\d+) programs of .*\n.* (\d+) lines", done.stdout).groups()
    assert int(programs) > 0.95 * COUNT and int(lines) > 6 * COUNT


def test_a_program_is_refused_once_it_departs_from_its_twin():
    assert verified(LINES) is not None
    assert verified([*LINES, Line("t0.mul_(2)", "t0.mul_(3)")]) is None


@pytest.mark.parametrize(
    ("code", "variable"),
    [
        ("t1 = like(t0, values(t0) * 3)", "t1"),
        ("t1 = like(t0, values(t0) * 2).to_sparse()", "t1"),
        ("t1 = like(t0, values(t0) * 2).requires_grad_()", "t1"),
        ("t1 = like(t0, values(t0) * 2); t0.neg_()", "t0"),
        ("t1 = like(t0, values(t0) * 2); t0.grad = t1", "t0.grad"),
    ],
)
def test_a_difference_is_found_and_printed_as_a_script_that_fails(code, variable):
    right = verified(LINES)
    wrong = right._replace(lines=[LINES[0], LINES[1]._replace(code=code), LINES[2]])
    failure = compare.failure_of(wrong)
    assert compare.failure_of(right) is None and (failure.line, failure.variable) == (1, variable)
    exec(compare.source(right, failure), {})
    with pytest.raises(AssertionError):
        exec(compare.source(wrong, failure), {})


def test_a_false_coalesced_flag_is_seen():
    repeated = torch.sparse_coo_tensor([[1, 1]], [1.0, 2.0], (3,))
    assert read(repeated).elements.tolist() == [0, 3, 0]
    with pytest.raises(ValueError, match="flagged as coalesced"):
        read(repeated._coalesced_(True))
