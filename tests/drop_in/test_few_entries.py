"""A few entries cause no copy, cast or transposition of a large dense operand."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

import torchsparsefix
from bench.cases import few, footprint
from bench.harness import answers

from .common import over

# More than malloc ever takes from its heap, so that a copy always needs fresh pages.
SIZE = 36 << 20

pytestmark = pytest.mark.skipif(
    not footprint.can_measure("cpu"), reason="needs Linux's peak resident size"
)


def _resident(field):
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


def _peak(call):
    """The result, and the most memory that the call added."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident("VmRSS")
    return call(), _resident("VmHWM") - before


@pytest.fixture(scope="module", params=few.DTYPES)
def operands(request):
    torch.manual_seed(0)
    return few.Operands.of(request.param, SIZE)


def test_a_copy_of_the_dense_operand_shows_in_the_peak(operands):
    assert _peak(lambda: operands.table.clone().numel())[1] > SIZE * 0.9


@over("row", list(few.SPELLINGS))
def test_the_peak_is_no_higher_than_stocks(operands, row):
    """Where stock lacks the call, ours may take the allowance alone."""
    dtype = str(operands.table.dtype).removeprefix("torch.")
    layouts = [layout for layout in ("coo", "csr") if few.exists(f"{row}-{layout}", dtype)]
    if not layouts:
        pytest.skip("stock has no mean of this dtype")
    for layout in layouts:
        case = few.SPELLINGS[row](operands, layout)
        call = case.contenders[0].call
        case.reset()
        result, ours = _peak(call)
        assert answers.difference(result, case.expected) is None, layout
        if ours > SIZE / 4:
            with torchsparsefix.unpatched():
                assert ours <= _stocks_peak(call) + SIZE / 4, layout


def _stocks_peak(call):
    try:
        return _peak(call)[1]
    except NotImplementedError:
        return 0
