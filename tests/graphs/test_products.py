"""Products with several numbers an entry, against the same terms formed one by one."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix._geometric import products
from torchsparsefix._primitives.pattern import Pattern

from ..support.settings import threads, without_fast_paths

SHAPE = 37, 23


def pattern(form, count):
    """Unsorted columns with repeats, and an empty last row. Also each entry's coordinates."""
    rows, cols = torch.randint(SHAPE[0] - 1, (count,)), torch.randint(SHAPE[1], (count,))
    if form == "coordinates":
        return Pattern(None, torch.stack([rows, cols]), SHAPE), rows, cols
    rows = rows.sort().values
    pointers = torch.searchsorted(rows, torch.arange(SHAPE[0] + 1))
    return Pattern(pointers.int(), cols.int(), SHAPE), rows, cols


def ours(name, p, values, x, y):
    if name == "sddmm":
        return products.sddmm(p, x, y, values.shape[1])
    if name.startswith("a"):
        return products.extreme(p, values, y, minimum=name == "amin")
    return products.spmm(p, values, x if name == "transposed" else y, transpose=name != "spmm")


def by_terms(name, rows, cols, values, x, y):
    heads = values.shape[1]
    if name == "sddmm":
        return (x[rows] * y[cols]).unflatten(1, (heads, -1)).sum(2)
    if name == "transposed":
        rows, cols, x, y = cols, rows, y, x
    terms = y[cols] * values.repeat_interleave(y.shape[1] // heads, 1)
    index, reduce = rows[:, None].expand_as(terms), name if name.startswith("a") else "sum"
    return torch.zeros_like(x).scatter_reduce(0, index, terms, reduce, include_self=False)


def operands(count, heads, span):
    """Small whole numbers, so that terms tie and every sum is exact."""
    shapes = (count, heads), (SHAPE[0], heads * span), (SHAPE[1], heads * span)
    return [torch.randint(-3, 4, shape).double().requires_grad_() for shape in shapes]


NAMES = "spmm", "transposed", "sddmm", "amax", "amin"


@pytest.mark.parametrize("route", [contextlib.nullcontext, without_fast_paths])
@pytest.mark.parametrize("form", ["coordinates", "compressed"])
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(10)
def test_results_and_gradients_are_those_of_the_terms(name, form, route):
    sizes = (0, 2, 3), (90, 1, 1), (90, 11, 1), (90, 3, 13), (90, 2, 40), (6000, 8, 8)
    for count, heads, span in (*sizes, (90, 2, 2), (90, 3, 4), (90, 2, 7), (90, 4, 16)):
        (p, rows, cols), given = pattern(form, count), operands(count, heads, span)
        with route(), threads(2):
            found, expected = ours(name, p, *given), by_terms(name, rows, cols, *given)
            upstream = torch.randn_like(expected)
            gradients = [
                torch.autograd.grad(out, given, upstream, materialize_grads=True)
                for out in (found, expected)
            ]
            assert torch.equal(ours(name, p, *(x.float() for x in given)), expected.float())
        assert torch.equal(found, expected)
        assert_close(*gradients)


@pytest.mark.parametrize("name", NAMES[:3])
def test_complex_products_have_gradients_to_second_order(name):
    p, _, _ = pattern("coordinates", 9)
    given = [torch.randn_like(x, dtype=torch.cdouble).requires_grad_() for x in operands(9, 2, 2)]
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *args: ours(name, p, *args), given, fast_mode=True)


@pytest.mark.parametrize("route", [contextlib.nullcontext, without_fast_paths])
@pytest.mark.parametrize("form", ["coordinates", "compressed"])
@pytest.mark.parametrize("name", NAMES)
def test_a_bad_index_is_named(name, form, route):
    p, _, _ = pattern(form, 20)
    p.indices.view(-1)[-1] = 99
    with route(), pytest.raises(RuntimeError, match="99"):
        ours(name, p, *operands(20, 2, 3))
