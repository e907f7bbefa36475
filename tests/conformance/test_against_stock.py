"""Wherever stock PyTorch is right, the patched call gives the same answer in the same layout."""

import faulthandler
import os
import signal

import pytest
import torch

import torchsparsefix

from ..samples import seeded
from .grid import FAMILIES
from .test_grid import assert_values


def _report_stock(cases, start, pipe):
    """Runs in a forked child: one line for each case, with the layout if the values are right."""
    faulthandler.disable()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    torch.set_num_threads(1)
    torchsparsefix.unpatch()
    for case in cases[start:]:
        signal.alarm(10)
        try:
            got = case.run()
            assert_values(case, got)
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


def _is_pytorchs(case):
    return not any(
        name in str(getattr(case.call, "__module__", "")) + case.name
        for name in ("sparsefix", "ops.")
    )


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("family", ["add", "mul", "scalar", "unary", "product", "addmm", "reduce"])
def test_patched_agrees_wherever_stock_is_right(family):
    cases = FAMILIES[family](seeded(family, "stock"), "cpu")
    cases = [case for case in cases if case.want is not None and _is_pytorchs(case)]
    compared, differences = 0, []
    for case, layout in zip(cases, stock_layouts(cases), strict=True):
        if layout != "wrong":
            got = case.run()
            assert_values(case, got)
            compared += 1
            # For pairs that it cannot multiply, stock still returns zeros, in a layout of chance.
            by_chance = family in ("product", "addmm") and not case.want.any()
            if str(got.layout) != layout and not by_chance:
                differences.append(f"{case}: stock {layout}, patched {got.layout}")
    assert not differences, "\n".join(differences)
    assert compared > 0
