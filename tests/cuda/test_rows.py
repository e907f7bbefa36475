"""Which calls the table leaves to stock's CUDA kernels, where no CPU kernel can play them."""

import pytest
import torch

import torchsparsefix
from torchsparsefix._primitives import backends
from torchsparsefix._stock.table import rows_of

from ..support.profiling import primitives_run_by
from ..support.samples import assert_equal

D = torch.tensor([[1.0, 2, 0, 0], [0, 3, 0, 0], [4, 0, 5, 0], [0, 0, 0, 6]])
COO, CSR, BSR = D.to_sparse(), D.to_sparse_csr(), D.to_sparse_bsr(2)
BATCH, MIXED = torch.stack([D, 2 * D]), torch.stack([D[1:], -D.flip(1)[1:]])
SHARED = torch.sparse_csr_tensor(CSR.crow_indices(), CSR.col_indices(), CSR.values(), (2, 4, 4))
UNSORTED = torch.sparse_csr_tensor([0, 2, 2, 2, 2], [1, 0], [1.0, 2.0], (4, 4))
CROWDED = torch.sparse_csr_tensor([0, 2], [0, 0], [1.0, 2.0], (1, 1))
LONG = torch.sparse_coo_tensor([[0], [2**31]], [1.0], (1, 2**31 + 1))


def ones(*shape):
    return torch.ones(()).expand(shape)


STOCKS = {
    "linear with half BSR": ("mm", D.half(), BSR.half().t()),
    "linear with BSR and a bias": ("addmm", D[0], D, BSR.t()),
    "CSR times its transpose": ("mm", CSR, CSR.t()),
    "the widest COO product": ("mm", COO, ones(4, 1_048_560)),
    "a wider CSR product": ("mm", CSR, ones(4, 1_048_561)),
    "COO bmm": ("bmm", BATCH.to_sparse(), ones(2, 4, 2)),
    "bmm of one shared CSR matrix": ("bmm", SHARED, BATCH),
    "bmm of batched CSR arrays": ("bmm", BATCH.to_sparse_csr(), BATCH),
    "float32 coalesce": ("coalesce", COO.t()),
    "sorted CSR + CSR": ("add", CSR, CSR),
}
OURS = {
    "a wider COO product": ("mm", COO, ones(4, 1_048_561)),
    "a COO index past int32": ("mm", LONG, ones(2**31 + 1, 1)),
    "more entries than positions": ("mm", CROWDED, ones(1, 2)),
    "oblong blocks": ("mm", D.to_sparse_bsr((1, 2)), D),
    "blocks of one element": ("mm", D.to_sparse_bsr(1), D),
    "dense @ BSR": ("mm", D, BSR),
    "half BSR times a vector": ("mv", BSR.half(), D[0].half()),
    "half COO": ("mm", COO.half(), D.half()),
    "addmm of dense and COO": ("addmm", D, D, COO),
    "COO bmm with one column": ("bmm", BATCH.to_sparse(), ones(2, 4, 1)),
    "complex COO bmm": ("bmm", BATCH.cfloat().to_sparse(), BATCH.cfloat()),
    "unsorted CSR + CSR": ("add", CSR, UNSORTED),
}


@pytest.mark.parametrize("name", STOCKS | OURS)
def test_a_row_says_what_stocks_cuda_source_does(name):
    operator, *arguments = (STOCKS | OURS)[name]
    rows = [row for row in rows_of(operator) if row.gpu_only]
    assert any(row.serves(*arguments, out=None) for row in rows) == (name in STOCKS)


@pytest.mark.parametrize("is_coalesced", [True, False])
def test_one_hybrid_entry_with_a_wide_stride_is_not_left_to_stock(is_coalesced):
    values = torch.tensor([[1.0, 2.0, 3.0, 4.0]])[:, :2]
    a = torch.sparse_coo_tensor([[0]], values, (3, 2), is_coalesced=is_coalesced)
    want = torch.tensor([[1.0, 2], [0, 0], [0, 0]])
    with backends.emulated_gpu(None):
        assert_equal(a.to_dense(), want)
        assert_equal(torch.zeros(3, 2).add_(a), want)
        assert_equal(a + a, 2 * want)


def _learnable_square():
    a = COO.clone().requires_grad_()
    return torch.autograd.grad(torch.sparse.mm(a, a).to_dense().sum(), a)[0]


def _under_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        return torch.sparse.mm(CSR, D).float()


_ONES = torch.ones(4, 4)
NEED_NO_LIBRARY = {
    "csr @ csr.t()": (lambda: CSR @ CSR.t(), D @ D.T),
    "learnable coo @ coo": (_learnable_square, (_ONES @ D.T + D.T @ _ONES) * (D != 0)),
    "sparse.mm under autocast": (_under_autocast, D @ D),
    "batched csr bmm": (lambda: torch.bmm(MIXED.to_sparse_csr(), BATCH), MIXED @ BATCH),
    "unsorted csr + csr": (lambda: CSR + UNSORTED, D + UNSORTED.to_dense()),
}


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL plays cuSPARSE")
@pytest.mark.filterwarnings("error:torchsparsefix runs without")
@pytest.mark.parametrize("fault", [None, "it is switched off"])
@pytest.mark.parametrize("name", NEED_NO_LIBRARY)
def test_a_call_that_stock_serves_takes_neither_our_kernels_nor_the_reference(name, fault):
    call, want = NEED_NO_LIBRARY[name]
    with backends.emulated_gpu(fault):
        assert primitives_run_by(lambda: assert_equal(call(), want)) == set()


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="MKL plays cuSPARSE")
@pytest.mark.parametrize("fault", [None, "it has no kernel for this GPU"])
def test_the_operator_that_a_compiled_product_calls_takes_cusparse(fault):
    p = torchsparsefix.prepare(CSR)
    arguments = CSR.crow_indices(), CSR.col_indices(), (4, 4), p.values(), D, False
    with backends.emulated_gpu(fault), torch.profiler.profile() as profile:
        assert_equal(torch.ops.sparsefix._spmm(*arguments), D @ D)
    assert "aten::_sparse_compressed_tensor_unsafe" in {event.name for event in profile.events()}


def test_an_error_on_stocks_route_is_not_swallowed():
    with backends.emulated_gpu(None), pytest.raises(RuntimeError, match="expanded size"):
        torch.addmm(torch.ones(3), CSR, D)
