"""Sizes at which the loops over a grid, over panels and over slabs repeat on the GPU at hand.

The reference runs on the GPU too. Values are small whole numbers, so results must be equal.
"""

import pytest
import torch

from torchsparsefix._primitives import facts, reference

from ..kernels.samples import assert_same, computed, results
from .devices import needs_gpu

pytestmark = [needs_gpu, pytest.mark.xdist_group("cuda-sizes")]

ops = torch.ops.sparsefix


@pytest.fixture
def threads(gpu):
    """The threads of the largest grid that strides, as cuda/device.cu sets it."""
    yield 64 * 256 * torch.cuda.get_device_properties(gpu).multi_processor_count
    torch.cuda.empty_cache()


def numbers(*shape):
    return torch.randint(-2, 3, shape, device="cuda").float()


def scattered(shape, count, skew=1):
    draws = [(torch.rand(count, device="cuda").double() ** skew * size).long() for size in shape]
    return None, torch.stack(draws), shape


def compressed(coordinates):
    _, (rows, columns), *_ = reference._sort(*coordinates)
    steps = torch.arange(coordinates[2][0] + 1, device="cuda")
    return torch.searchsorted(rows, steps).int(), columns.int(), coordinates[2]


def valued(pattern):
    return (*pattern, numbers(pattern[1].shape[-1]))


def agree(name, *arguments):
    assert_same(computed(name, arguments), results(name, getattr(reference, name), arguments), name)


@pytest.mark.parametrize("form", ["coordinates", "compressed"])
def test_entries_and_rows_outnumber_the_threads(form, threads):
    shape = [threads + 1000, 40]
    a, b = (scattered(shape, 3 * threads, skew) for skew in (3, 1))
    if form == "compressed":
        a, b = compressed(a), compressed(b)
        agree("_transpose", *a)
        agree("_locate", *a, *b)
        agree("_spmm_extreme", *valued(a), numbers(40, 2), False, True)
    agree("_copy", *a)
    agree("_sort", *a)
    agree("_coalesce", *valued(a))
    agree("_to_dense", *valued(a))
    agree("_sddmm", *a, numbers(shape[0], 8), numbers(40, 8))
    for choice in (False, True):
        agree("_merge", *valued(a), *valued(b), choice)
        for width in (1, 12):
            product = (*valued(a), numbers(shape[not choice], width), choice)
            agree("_spmm", *product)
            agree("_spmm_add", numbers(shape[choice], width), *product, 2.0)


def test_the_check_strides_to_the_last_entry(threads):
    count = 9 * threads  # a thread takes eight entries before the grid stops growing
    indices = torch.arange(count, device="cuda")
    pattern = (torch.tensor([0, count], device="cuda"), indices, [1, count])
    assert ops._check(*pattern) == facts.CANONICAL | (count + 1) << facts.LONGEST_SHIFT
    indices[-1] = 0
    assert ops._check(*pattern) & facts.DISORDERED


def test_a_sparse_product_takes_several_slabs(threads):
    rows = 10 * threads // 900  # a slab holds four products for each thread
    a = compressed(scattered([rows, 3000], 30 * rows))
    b = compressed(scattered([3000, 2000], 30 * 3000))
    assert b[0].diff()[a[1].long()].sum() > 8 * threads
    agree("_spgemm", *valued(a), *valued(b))


def test_a_dense_row_has_more_panels_than_a_grid(threads):
    width = 2**16 * 32 + 33  # odd, so a panel has 32 columns
    columns = torch.arange(5000, device="cuda") % 3
    pointers, values = torch.tensor([0, 2, 5000], device="cuda"), numbers(5000)
    agree("_spmm", pointers, columns, [2, 3], values, numbers(3, width), False)
