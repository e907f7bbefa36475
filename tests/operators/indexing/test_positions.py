"""`gather`, `topk`, `index_add_` and `fill_diagonal_`: ties, aliases, huge shapes and refusals."""

import pytest
import torch

from torchsparsefix import sparse_mode

from ...support.samples import assert_equal

DENSE = torch.tensor([[0.0, -1, 2, 0], [3, 3, 0, 0], [0, 0, -4, 0]])
T = torch.tensor
both_layouts = pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)


@both_layouts
def test_topk_counts_unstored_zeros_and_lists_ties_in_order(layout):
    values, columns = DENSE.to_sparse(layout=layout).topk(3)
    assert values.tolist() == [[2, 0, 0], [3, 3, 0], [0, 0, 0]]
    assert columns.tolist() == [[2, 0, 3], [0, 1, 2], [0, 1, 3]]


def test_a_huge_shape_costs_only_its_entries_and_the_result():
    a = torch.sparse_coo_tensor([[1, 1], [0, 10**12 - 1]], [-1.0, 5.0], (2, 10**12))
    assert a.topk(2).indices.tolist() == [[0, 1], [10**12 - 1, 1]]
    assert a.t().topk(0).values.shape == (10**12, 0)
    assert a.gather(1, T([[3], [10**12 - 1]])).tolist() == [[0], [5]]
    assert a.var(1, correction=0).tolist() == pytest.approx([0, 26e-12])
    assert a.sum(0).indices().tolist() == [[0, 10**12 - 1]]
    assert a.coalesce()[:, 1:].indices().tolist() == [[1], [10**12 - 2]]
    assert a.coalesce().t()[5:].indices().tolist() == [[10**12 - 6], [1]]


@both_layouts
def test_fill_diagonal_with_zero_reaches_an_alias_and_invalidates_a_saved_matrix(layout):
    a = DENSE.to_sparse(layout=layout)
    with sparse_mode():
        a.detach().fill_diagonal_(0)
    assert_equal(a, DENSE.clone().fill_diagonal_(0))
    assert a._nnz() == 5
    loss = torch.sparse.mm(a, torch.ones(4, 1, requires_grad=True)).sum()
    with sparse_mode():
        a.fill_diagonal_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@both_layouts
def test_index_add_into_a_dense_tensor_passes_the_gradient_on(layout):
    a, index = DENSE.to_sparse(layout=layout).requires_grad_(), T([1, 0, 1])
    total = torch.ones(2, 4).index_add_(0, index, a, alpha=2)
    total.backward(torch.arange(8.0).view(2, 4))
    assert_equal(total.detach(), torch.ones(2, 4).index_add_(0, index, DENSE, alpha=2))
    assert_equal(a.grad, 2 * torch.arange(8.0).view(2, 4)[index])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: a.gather(1, T([[4]])), RuntimeError, "index 4 is out of bounds"),
        (lambda a: a.gather(1, T([[0]] * 4)), RuntimeError, "does not fit"),
        (lambda a: a.topk(5), RuntimeError, "k out of range"),
        (lambda a: DENSE.index_add(0, T([0, 1, 3]), a), IndexError, "index 3 is out of bounds"),
        (lambda a: DENSE.index_add(0, T([0, 1]), a), RuntimeError, "must have the shape"),
        (lambda a: DENSE.double().index_add(0, T([0, 1, 2]), a), RuntimeError, "one dtype"),
        (lambda a: a.long().var(), RuntimeError, "floating point"),
        (sparse_mode()(lambda a: a[:2].fill_diagonal_(1)), RuntimeError, "would not reach"),
        (
            sparse_mode()(lambda a: (a.requires_grad_() * 2).fill_diagonal_(0)),
            NotImplementedError,
            "no gradient",
        ),
    ],
)
@both_layouts
def test_bad_arguments_are_refused(call, error, message, layout):
    with pytest.raises(error, match=message):
        call(DENSE.to_sparse(layout=layout))
