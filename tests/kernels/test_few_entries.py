"""A few entries against a large dense operand: the cost follows the entries, on the CPU."""

import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import torch

from ..support.settings import threads
from .samples import (
    FORMS,
    assert_same,
    assert_same_bits,
    computed,
    entries,
    expected,
    inexact,
    mapped,
    numbers,
    pattern,
)

ops = torch.ops.sparsefix

VIEWS = {
    "transposed": lambda dense: dense.t().contiguous().t(),
    "sliced": lambda dense: dense.repeat_interleave(2, 1)[:, 1::2],
    "expanded": lambda dense: dense[:, :1].expand_as(dense),
}


def calls(dense, count):
    """Every primitive that reads rows of `dense`, with about `count` entries."""
    rows, width = dense.shape

    def filled(*shape):
        return inexact(numbers(dense.dtype, *shape))

    for form, order in product(FORMS, ("canonical", "shuffled")):
        wide, tall = (pattern(form, s, count, order, skew=2) for s in ((9, rows), (rows, 9)))
        for p, transpose in ((wide, False), (tall, True)):
            operands = (*p, filled(entries(p)), dense, transpose)
            yield "_spmm", operands
            yield "_spmm_add", (filled(9, width), *operands, 1.0)
        yield "_sddmm", (*wide, filled(9, width), dense)
        yield "_sddmm", (*tall, dense, filled(9, width))
        for positions in (False, True) if form != "coordinates" and not dense.is_complex() else ():
            yield "_spmm_extreme", (*wide, filled(entries(wide)), dense, False, positions)
        if form != "coordinates":
            yield "_gather", (dense, wide.indices - 1)
        if form == "int64":
            yield "_segment_sum", (dense, wide.indices, wide.pointers)


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.complex128, torch.int8], ids=str
)
@pytest.mark.parametrize(("rows", "width", "count"), [(900, 37, 150), (30_000, 5, 5000)])
def test_picked_rows_give_the_bits_of_a_contiguous_copy(rows, width, count, dtype, view):
    dense = VIEWS[view](inexact(numbers(dtype, rows, width)))
    for name, arguments in calls(dense, count):
        wanted = computed(name, mapped(torch.Tensor.contiguous, arguments))
        with threads(2):
            assert_same_bits(computed(name, arguments), wanted, name)


def test_rows_of_several_dimensions_are_picked():
    values = numbers(torch.float32, 5, 7, 300, 3).permute(2, 1, 3, 0)
    order = torch.tensor([299, 0, 7, 7])
    for name, arguments in (
        ("_gather", (values, order - 1)),
        ("_segment_sum", (values, order, torch.tensor([0, 1, 1, 4]))),
    ):
        assert_same(computed(name, arguments), expected(name, arguments), name)


def test_a_row_to_be_picked_is_checked_first():
    for name, arguments in calls(VIEWS["transposed"](torch.ones(900, 4)), 20):
        # The indices come after the pointers, and the order before the offsets.
        slot = 2 if name == "_spmm_add" else 1
        broken = (*arguments[:slot], arguments[slot] + 900, *arguments[slot + 1 :])
        with pytest.raises(RuntimeError, match="out of bounds"):
            computed(name, broken)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("order", ["canonical", "shuffled"])
@pytest.mark.parametrize("count", [0, 400])
def test_a_product_whose_rows_are_nearly_all_empty(form, order, count):
    for transpose, width in product((False, True), (1, 20)):
        p = pattern(form, (7, 20_000) if transpose else (20_000, 7), count, order, skew=3)
        operands = (*p, numbers(torch.float32, entries(p)), numbers(torch.float32, 7, width))
        out = numbers(torch.float32, 20_000, width)
        for name, arguments in (
            ("_spmm", (*operands, transpose)),
            ("_spmm_add", (out, *operands, transpose, 2.0)),
        ):
            assert_same(computed(name, arguments), expected(name, arguments), name)


def test_coordinates_need_no_scratch_for_an_inner_dimension_beyond_any_memory():
    inner, dense = 2**50, torch.tensor([[1.0, 2.0]])
    coords = torch.tensor([[1, 0, 1], [inner - 1, 5, 0]])
    for indices, shape, transpose in (
        (coords, [2, inner], False),
        (coords.flip(0), [inner, 2], True),
    ):
        operands = (None, indices, shape, torch.ones(3), dense.expand(inner, 2), transpose)
        out = ops._spmm(*operands)
        ops._spmm_add(out, *operands, 1.0)
        assert out.tolist() == [[2, 4], [4, 8]]


def peak_growth() -> None:
    """Prints the most KiB by which any of the calls raises this process's resident memory."""

    def status(field):
        return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])

    def growth(name, *arguments):
        Path("/proc/self/clear_refs").write_text("5")
        before = status("VmRSS")
        getattr(ops, name)(*arguments)
        return status("VmHWM") - before

    torch.set_num_threads(1)
    block, rows = torch.ones(2**24), 2**18
    views = (
        block.view(64, rows).t(),
        block.view(rows, 64)[:, ::2],
        block[:rows, None].expand(-1, 64),
    )
    sizes = [growth(name, *arguments) for dense in views for name, arguments in calls(dense, 300)]
    tall = pattern("coordinates", (2**23, 9), 300, "shuffled")
    out = block.view(2, 2**23).t()
    sizes.append(growth("_spmm_add", out, *tall, torch.ones(300), torch.ones(9, 2), False, 1.0))
    square = pattern("coordinates", (rows, rows), 300, "shuffled")
    sizes.append(growth("_spmm_add", views[0], *square, torch.ones(300), views[0], False, 1.0))
    print(max(sizes), growth("_gather", views[0], torch.arange(rows)))


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux's peak reset")
def test_peak_memory_is_far_below_the_size_of_the_dense_operand():
    source = f"from {__name__} import peak_growth; peak_growth()"
    result = subprocess.run(
        [sys.executable, "-c", source],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    few, every_row = map(int, result.stdout.split())
    assert few < 8 * 1024 < 64 * 1024 <= every_row
