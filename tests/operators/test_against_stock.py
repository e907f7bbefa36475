"""Wherever stock PyTorch is right, the patched call gives the same answer in the same layout."""

import faulthandler
import os
import signal

import pytest
import torch

import torchsparsefix

from ..support.samples import Sample
from .grid import assert_values, grid


def _report_stock(cases, start, pipe):
    """Runs in a forked child: one line for each case, with the layout if the values are right."""
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    torchsparsefix.unpatch()
    for spelling, case in cases[start:]:
        signal.alarm(10)
        try:
            got = spelling.call(*case.arguments, **case.options)
            assert_values(case, got)
            assert got.dtype is case.want.dtype
            line = str(got.layout)
        except Exception:
            line = "wrong"
        os.write(pipe, f"{line}\n".encode())


def stock_layouts(cases):
    """Stock crashes on some cases, so it runs in a child that is restarted after each crash."""
    lines = []
    while len(lines) < len(cases):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                _report_stock(cases, len(lines), writer)
            finally:
                os._exit(0)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            lines += pipe.read().split()
        os.waitpid(child, 0)
        lines += ["wrong"] * (len(lines) < len(cases))
    return lines


PRODUCTS = ["mm", "mv", "bmm", "addmm", "addmv", "sparse_addmm", "sparse_mm"]
OTHERS = ["add", "sub", "mul", "to_dense", "coalesce", "to_sparse"]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", PRODUCTS + OTHERS)
def test_patched_agrees_wherever_stock_is_right(name):
    cases = [x for x in grid(name, "stock", "cpu", ["plain"]) if not isinstance(x[1].want, str)]
    compared, differences = 0, []
    for (spelling, case), layout in zip(cases, stock_layouts(cases), strict=True):
        if layout != "wrong":
            got = spelling.call(*case.arguments, **case.options)
            assert_values(case, got)
            compared += 1
            # Stock passes over a product of zeros that it cannot form, in a layout of chance.
            factors = [x.dense for x in case.operands if isinstance(x, Sample)][-2:]
            by_chance = name in PRODUCTS and not all(x.any() for x in (case.want, *factors))
            if str(got.layout) != layout and not by_chance:
                differences.append(f"{case}: stock {layout}, patched {got.layout}")
    assert not differences, "\n".join(differences)
    assert compared > 0
