"""The rows for indexing and reductions are exact, and keep stock from what it gets wrong."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import torchsparsefix
from torchsparsefix import sparse_mode
from torchsparsefix._primitives import backends
from torchsparsefix._stock.table import rows_of

from ...support.samples import (
    COO,
    FORMS,
    assert_canonical,
    assert_equal,
    seeded,
    sparse_sample,
)

CALLS = {
    "select": (torch.select, [(0, 1), (1, -1), (-1, 2), (-2, 0)]),
    "unbind": (lambda a, dim: a.unbind(dim)[-1], [(0,), (-1,)]),
    "getitem": (torch.Tensor.__getitem__, [(1,), ((0, ...),), ((slice(None), 1),), ((None, 0),)]),
    "transpose": (torch.transpose, [(0, 1), (-1, 0), (1, 1), (-1, -2)]),
    "permute": (torch.permute, [([1, 0],), ([0, 2, 1],), ([1, 0, 2],), ([2, 0, 1],)]),
    "index_select": (torch.index_select, [(d, torch.tensor([1, 0, 1])) for d in (0, -1)]),
    "unsqueeze": (torch.unsqueeze, [(0,), (-1,)]),
    "t": (torch.t, [()]),
}


@pytest.mark.parametrize("name", CALLS)
def test_stock_is_right_wherever_a_row_says_so(name):
    (function, choices), served = CALLS[name], []
    patterns = "sorted", "full", "repeated"
    for form, shape, pattern in itertools.product(FORMS, [(4, 6), (2, 4, 6)], patterns):
        if not form.holds(shape):
            continue
        a = sparse_sample(seeded(name, form), form, shape, torch.float32, pattern)
        for given in choices:
            try:
                want = function(a.dense, *given)
            except (IndexError, RuntimeError):
                continue
            if any(row.serves(a.tensor, *given, out=None) for row in rows_of(name)):
                served.append(((a.tensor, *given), want))
    assert len(served) >= 3
    with torchsparsefix.unpatched():
        results = [(function(*arguments), want) for arguments, want in served]
    for got, want in results:
        assert_equal(got, want)
        if got.layout is COO and got.is_coalesced():
            assert_canonical(got)


def test_a_row_with_repeated_columns_is_summed():
    a = torch.sparse_csr_tensor([0, 3], [1, 0, 1], [0.5, 2.0, 0.5], (1, 2))
    assert (a[0].indices().tolist(), a[0].long().values().tolist()) == ([[0, 1]], [2, 1])


def test_a_permutation_that_keeps_the_first_dimension_is_sorted():
    dense = torch.arange(1.0, 13).view(2, 2, 3)
    got = dense.to_sparse().permute(0, 2, 1)
    assert got.values().tolist() == dense.permute(0, 2, 1).flatten().tolist()


def test_what_stock_refuses_for_its_arguments_alone_is_served():
    dense = torch.arange(12.0).view(4, 3) % 2
    index = torch.tensor([3, 0], dtype=torch.int32)
    assert_equal(dense.to_sparse().index_select(0, index), dense[index])
    assert_equal(dense.to_sparse(1).t(), dense.t())


def test_padding_with_a_number_raises_what_stock_raises():
    with pytest.raises(NotImplementedError, match="to_dense"):
        torch.nn.functional.pad(torch.eye(2).to_sparse(), (1, 1), value=-1.0)


@pytest.mark.parametrize(
    "call",
    [lambda a: a.sum(1, keepdim=True), lambda a: a[0], lambda a: a[:, 1], lambda a: a.amax(1)],
)
def test_a_bad_pointer_is_named(call):
    a = torch.sparse_csr_tensor([0, 10**9, 2], [0, 1], [1.0, 1.0], (2, 2), check_invariants=False)
    with pytest.raises(RuntimeError, match=r"crow_indices\[1\] is 1000000000"):
        call(a)


def test_a_long_row_does_not_drift():
    n = 10**6
    a = torch.sparse_csr_tensor([0, n], torch.arange(n), torch.full((n,), 0.1), (1, n))
    totals = [a.sum(1, keepdim=True).to_dense(), a.sum(1), a.sum(), a.norm(1), a.t().sum(0)]
    assert [round(x.item()) for x in totals] == [10**5] * 5


@pytest.mark.parametrize("layout", [COO, torch.sparse_csr], ids=str)
def test_totals_are_the_same_on_any_number_of_threads(layout):
    """This rests on PyTorch never cutting one of several rows among threads."""
    dense = torch.randn(500, 500, generator=torch.Generator().manual_seed(0))
    a, found, before = dense.to_sparse(layout=layout), set(), torch.get_num_threads()
    calls = torch.sum, torch.mean, torch.norm, torch.sparse.sum, lambda a: a.sum((0, 1))
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            found.add(tuple(call(a * scale).item() for call in calls for scale in (1, 1.7, 0.3)))
    finally:
        torch.set_num_threads(before)
    assert len(found) == 1


def test_a_false_flag_does_not_count_a_boolean_twice():
    a = torch.sparse_coo_tensor([[1, 1]], [True, True], (3,), check_invariants=False)
    assert a._coalesced_(True).sum() == 1


def test_the_least_magnitude_has_a_gradient_in_the_mode_alone():
    a = torch.tensor([[0.0, 3], [2, 0]]).to_sparse().requires_grad_()
    with pytest.raises(NotImplementedError, match="sparse_mode"):
        torch.linalg.vector_norm(a, -math.inf)
    with sparse_mode():
        torch.linalg.vector_norm(a, -math.inf).backward()
    assert_equal(a.grad, torch.zeros(2, 2))


def test_a_gpu_takes_our_column_sums_and_our_gradient_of_sparse_sum():
    dense = torch.arange(12.0).view(4, 3) % 5
    a, twin = dense.to_sparse().requires_grad_(), dense.clone().requires_grad_()
    with backends.emulated_gpu(None), torch.profiler.profile(record_shapes=True) as profile:
        assert_equal(dense.to_sparse_csr().sum(0, keepdim=True), dense.sum(0, keepdim=True))
        assert_equal(dense.bool().to_sparse_csr().amin(1), dense.bool().amin(1))
        (dense[:, 0] + torch.sparse.sum(a, 1)).square().sum().backward()
    (dense[:, 0] + twin.sum(1)).square().sum().backward()
    assert_close(a.grad.to_dense(), twin.grad * (dense != 0))
    events = profile.profiler.kineto_results.events()
    assert not [x for x in events if "_sparse_csr_sum" in x.name()]
    assert not [x for x in events if "scatter_reduce" in x.name() and x.dtypes()[0] == "bool"]


def test_a_negative_norm_keeps_a_nan_beside_a_zero():
    dense = torch.tensor([[math.nan, 0], [2, 0], [2, 2]])
    assert_close(dense.to_sparse_csr().norm(-1, 1), dense.norm(-1, 1), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16], ids=str)
def test_narrow_integers_are_summed_over_a_dense_dimension(dtype):
    dense = torch.arange(12).view(2, 2, 3)
    a = dense.to_sparse(1)
    assert_equal(a.sum(-1, dtype=dtype), dense.sum(-1, dtype=dtype))
    assert_equal(a.sum((0, 1), dtype=dtype), dense.sum((0, 1), dtype=dtype))
    assert_equal(torch.sparse.sum(a.to(dtype), 1), dense.to(dtype).sum(1))
