"""Runs one benchmark case once, on a small matrix."""

import torch

from bench.harness import matrices, timing
from bench.harness.results import Timing

ONCE = timing.Effort(rounds=1, turn=0, budget=0, attempts=1)


def measure(case, device="cpu", effort=ONCE):
    record = Timing("csr-dense", "", "sample", threads=1)
    timing.measure(case, record, effort, device)
    return record


def oblong():
    """With empty rows and columns, and sides that are no multiple of a block."""
    return matrices.Matrix.of(torch.randint(30, (150,)), torch.randint(45, (150,)), (37, 50))
