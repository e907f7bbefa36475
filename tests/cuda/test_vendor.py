"""The primitives on PyTorch's own kernels, which a GPU takes first, equal the reference."""

from itertools import islice

import pytest
import torch

from torchsparsefix._primitives import backends, vendor

from ..kernels.corruptions import broken, replaced
from ..kernels.samples import SAMPLES, assert_same, computed, dtypes_of, expected
from .devices import patterns_among, with_facts

pytestmark = pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL plays cuSPARSE")

PRODUCTS = ("_spmm", "_sddmm", "_spgemm")


@pytest.fixture(autouse=True)
def without_the_library():
    with backends.emulated_gpu("it is switched off"):
        yield


@pytest.mark.filterwarnings("error:torchsparsefix runs without")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param(name, dtype, marks=[] if dtype is torch.float32 else [pytest.mark.sweep])
        for name in vendor.KERNELS
        for dtype in dtypes_of(name)
        if name not in PRODUCTS or dtype.is_floating_point or dtype.is_complex
    ],
    ids=str,
)
def test_a_primitive_equals_the_reference(name, dtype):
    for label, arguments in SAMPLES[name](dtype, False):
        if name == "_spgemm" and max(arguments[6]) >= 2**31:  # more columns than cuSPARSE takes
            continue
        want = expected(name, arguments)
        for known in ("nothing", "everything"):
            assert_same(computed(name, with_facts(name, arguments, known)), want, label)


@pytest.mark.parametrize(
    "name", ["_check", "_sort", "_coalesce", "_transpose", "_locate", "_merge", "_to_dense"]
)
def test_a_primitive_that_is_no_product_refuses_a_broken_pattern(name):
    for _, arguments in islice(SAMPLES[name](torch.float32, False), 0, None, 11):
        for slot, valid in patterns_among(arguments).items():
            for offset, item in broken(*valid):
                if (item.shape, item.dtype) == (valid[offset].shape, valid[offset].dtype):
                    with pytest.raises(RuntimeError, match=r"(pointers|indices)\["):
                        computed(name, replaced(arguments, slot + offset, item))


def test_many_repeats_do_not_drift():
    indices, values = torch.zeros(1, 100_000, dtype=torch.int64), torch.full((100_000,), 0.1)
    want = values.double().sum().float()
    assert computed("_coalesce", (None, indices, [1], values))[0] == want
    assert computed("_to_dense", (None, indices, [1], values))[0] == want


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex128], ids=str)
def test_a_block_product_equals_the_dense_one(dtype):
    dense = torch.arange(24.0).view(4, 6).triu().to(dtype)
    a, x = dense.to_sparse_bsr(2), torch.arange(18.0).view(3, 6).to(dtype).mH
    assert vendor.has_block_kernel(a.values(), x)
    got = vendor.block_product(a.crow_indices(), a.col_indices(), (2, 3), a.values(), x)
    assert torch.equal(got, dense @ x)
