"""`compat.SparseTensor`, against dense matrices and torch_sparse's conventions."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from torchsparsefix.compat import SparseTensor, matmul

DENSE = tensor([[1.0, 0, 2, 0], [0, 0, 0, 0], [3, 4, 5, 0]])


@pytest.fixture
def a():
    row, col = tensor([2, 0, 2, 0, 2]), tensor([2, 2, 0, 0, 1])
    return SparseTensor(row=row, col=col, value=DENSE[row, col], sparse_sizes=(3, 4))


def lists(arrays):
    return [None if x is None else x.tolist() for x in arrays]


def test_entries_are_sorted_and_sizes_inferred(a):
    assert lists(a.coo()) == [[0, 0, 2, 2, 2], [0, 2, 0, 1, 2], [1, 2, 3, 4, 5]]
    assert lists(a.csr())[0] == [0, 2, 2, 5]
    assert lists(a.csc()) == [[0, 2, 3, 5, 5], [0, 2, 2, 0, 2], [1, 3, 4, 2, 5]]
    assert a.set_value(a.csc()[2], layout="csc") == a != a.set_value(None)
    assert SparseTensor.from_edge_index(torch.stack(a.coo()[:2])).sparse_sizes() == (3, 3)
    assert SparseTensor(rowptr=tensor([0, 1, 1]), col=tensor([4])).sizes() == [2, 5]
    assert repr(a) == "SparseTensor(size=(3, 4), nnz=5, dtype=torch.float32)"
    for index in (*a.coo()[:2], *a.csr()[:2]):
        index.fill_(10**9)
    assert_close((a.to_dense(), a.t().to_dense()), (DENSE, DENSE.T))


def test_conversions_go_there_and_back(a):
    twins = [SparseTensor.from_dense(DENSE), copy.deepcopy(a), pickle.loads(pickle.dumps(a))]
    twins += [SparseTensor.from_torch_sparse_coo_tensor(a.to_torch_sparse_coo_tensor())]
    twins += [SparseTensor.from_torch_sparse_csr_tensor(a.to_torch_sparse_csr_tensor())]
    for layout in ("coo", "csr", "csc"):
        theirs = a.to_scipy(layout)
        assert theirs.format == layout and theirs.toarray().tolist() == DENSE.tolist()
        twins.append(SparseTensor.from_scipy(theirs))
    assert all(twin == a for twin in twins)
    bare = SparseTensor.from_dense(DENSE, has_value=False).to(torch.float64)
    assert not bare.has_value() and a.to(torch.float64).dtype() is torch.float64
    assert_close(bare.to_dense(torch.int64), (DENSE != 0).long())
    assert a.to("meta").device().type == "meta"


@pytest.mark.parametrize("has_value", [True, False])
@pytest.mark.parametrize("reduce", ["sum", "add", "mean", "min", "max"])
def test_product_counts_each_repeated_entry(reduce, has_value):
    row, col = tensor([2, 0, 2, 0, 2]), tensor([1, 3, 1, 0, 2])
    value, x = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ([5], [2, 4, 3]))
    a = SparseTensor(row=row, col=col, value=value if has_value else None)
    assert a.nnz() == 5 and not a.is_coalesced() and a.coalesce().nnz() == 4
    terms = x[:, col] * (value[:, None] if has_value else 1)
    function = getattr(torch, {"add": "sum", "min": "amin", "max": "amax"}.get(reduce, reduce))
    rows = [function(terms[:, row == i], 1) for i in (0, 2)]
    got, want = matmul(a, x, reduce), torch.stack([rows[0], 0 * rows[0], rows[1]], 1)
    assert_close(got, want)
    leaves = (x, value) if has_value else (x,)
    assert_close(*(torch.autograd.grad(y.square().sum(), leaves) for y in (got, want)))


def test_boolean_values_multiply_any_dtype(a):
    edges, x = a.set_value(a.coo()[2] > 1), torch.randn(4, 2)
    assert_close(edges @ x, (DENSE > 1).float() @ x)
    assert_close(edges @ (x > 0), (DENSE > 1).float() @ (x > 0).float() > 0)
    assert_close((edges @ edges.t()).to_dense(), (DENSE > 1).float() @ (DENSE > 1).float().T > 0)


def test_sparse_product_has_values_if_either_factor_does(a):
    bare = a.set_value(None)
    assert_close((a @ bare.t()).to_dense(), DENSE @ (DENSE != 0).float().T)
    assert not (bare @ bare.t()).has_value()


def test_a_sorted_parameter_stays_the_values_and_the_product_compiles(a):
    row, col, value = a.coo()
    value, x = torch.nn.Parameter(value), torch.randn(4, 2)
    a = SparseTensor(row=row, col=col, value=value, sparse_sizes=(3, 4))
    value.data.mul_(2)
    call = torch.compile(lambda a, x, d: a.mul(d).matmul(x), fullgraph=True, backend="aot_eager")
    out = call(a, x, torch.ones(3, 1))
    out.sum().backward()
    assert_close((out, value.grad), (2 * DENSE @ x, x.sum(1)[col]))


def test_dense_operands_act_at_the_stored_entries(a):
    column, row, stored = torch.randn(3, 1), torch.randn(1, 4), DENSE != 0
    for other in (column, row):
        for matrix, dense in ((a, DENSE), (a.set_value(None), stored.float())):
            assert_close((matrix * other).to_dense(), dense * other)
            assert_close((other + matrix).to_dense(), (dense + other) * stored)


def test_sparse_operands_grow_to_the_larger_size(a):
    padded = torch.cat([DENSE, torch.zeros(1, 4)])
    assert_close((a + a.t()).to_dense(), padded + padded.T)
    assert_close((a * a.t()).to_dense(), padded * padded.T)
    assert (a * a.t()).nnz() == 4 and not (a + a.set_value(None)).has_value()
    assert a.to_symmetric() == a + a.t()
    assert_close(a.to_symmetric("max").to_dense(), padded.maximum(padded.T))


def test_reductions_range_over_stored_entries(a):
    assert lists([a.sum(), a.sum(0), a.sum(-1)]) == [15, [4, 4, 7, 0], [3, 0, 12]]
    assert lists([a.mean(), a.mean(0), a.mean(1)]) == [3, [2, 4, 3.5, 0], [1.5, 0, 4]]
    bare = a.set_value(None)
    assert lists([bare.sum(), bare.sum(1), bare.mean(1)]) == [5, [2, 0, 3], [1, 1, 1]]


def test_each_index_selects_along_its_own_dimension(a):
    picks, mask = tensor([2, 0, 2]), tensor([True, False, True, True])
    for got, want in (
        (a[-1], DENSE[2:]),
        (a[1:, :3], DENSE[1:, :3]),
        (a[..., 2], DENSE[:, 2:3]),
        (a[picks, picks], DENSE[picks][:, picks]),
        (a[[2, 1], mask], DENSE[[2, 1]][:, mask]),
        (a[picks.numpy()], DENSE[picks]),
        (a[:0], DENSE[:0]),
    ):
        assert_close(got.to_dense(), want)


@pytest.mark.parametrize("k", [-4, -2, -1, 0, 1, 2, 5])
def test_diagonals(a, k):
    count = len(DENSE.diagonal(k))
    for got, diagonal in (
        (a.remove_diag(k), torch.zeros(count)),
        (a.set_diag(k=k), torch.ones(count)),
        (a.set_diag(torch.arange(count) + 7, k), torch.arange(count) + 7.0),
        (a.fill_diag(-2, k), torch.full([count], -2.0)),
    ):
        want = DENSE.clone()
        want.diagonal(k).copy_(diagonal)
        assert got == SparseTensor.from_dense(want)
    assert a.set_value(None).fill_diag(-2, k) == a.set_diag(k=k).set_value(None)


def test_a_diagonal_goes_into_unsorted_rows():
    a = SparseTensor(None, tensor([0, 2, 5]), tensor([2, 0, 2, 1, 0]), torch.arange(5), None, True)
    assert lists(a.fill_diag(9).coo()) == [[0, 0, 1, 1, 1], [0, 2, 0, 1, 2], [9, 0, 4, 9, 2]]


def test_bad_input_is_named(a):
    one = tensor([1])
    for error, message, call in (
        (TypeError, "needs `col`", lambda: SparseTensor(row=one)),
        (RuntimeError, "not valid", lambda: SparseTensor(-one, None, one, trust_data=True)),
        (RuntimeError, "not valid", lambda: SparseTensor(one, None, one, None, (2, 1))),
        (RuntimeError, "'rowptr' and 'col'", lambda: SparseTensor(None, tensor([0, 2]), one)),
        (RuntimeError, "int64 vector", lambda: SparseTensor(one.float(), None, one)),
        (RuntimeError, "one item for each", lambda: a.set_value(torch.ones(4, 2))),
        (RuntimeError, "cannot be multiplied", lambda: a @ a),
        (ValueError, r"\(3, 1\) or \(1, 4\)", lambda: a * DENSE),
        (IndexError, "out of bounds", lambda: a[3]),
        (NotImplementedError, "reduce='max'", lambda: matmul(a, a.t(), "max")),
    ):
        with pytest.raises(error, match=message):
            call()


def test_autocast_lowers_neither_degrees_nor_products():
    a = SparseTensor(row=torch.zeros(257, dtype=torch.long), col=torch.arange(257))
    with torch.autocast("cpu", torch.bfloat16):
        found = [a.sum(1), a.t().sum(0), a.fill_value(257.0).mean(1), a @ torch.ones(257)]
    assert_close(found, [tensor([257.0])] * 4, rtol=0, atol=0)


def test_is_sorted_keeps_the_order_within_rows():
    index, value = tensor([[0, 0, 1], [1, 0, 1]]), tensor([10.0, 20.0, 30.0])
    for bare in (
        SparseTensor(row=index[0], col=index[1], is_sorted=True),
        SparseTensor(rowptr=tensor([0, 2, 3]), col=index[1], is_sorted=True),
        SparseTensor.from_edge_index(index, is_sorted=True),
    ):
        a = copy.deepcopy(bare).set_value(value, layout="coo")
        assert lists(a.coo()) == [*index.tolist(), value.tolist()]
        for dense in (a.to_dense(), a @ torch.eye(2), a.t().to_dense().T):
            assert dense.tolist() == [[20, 10], [0, 30]]
    with pytest.warns(UserWarning, match="is_sorted=True, but 'row' decreases"):
        a = SparseTensor.from_edge_index(index.flip(0), value, is_sorted=True)
    assert a.to_dense().tolist() == [[20, 0], [10, 30]]


def test_files_load_with_default_safety_and_are_checked(a, tmp_path):
    torch.save(a, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == a
    assert torch.load(Path(__file__).parent / "saved/sparse_tensor.pt") == [a, a.set_value(None)]

    class Damaged:
        def __reduce__(self):
            return SparseTensor, (None, tensor([0, 1]), tensor([7]), None, (1, 2), True, True)

    torch.save(Damaged(), tmp_path / "damaged.pt")
    with pytest.raises(RuntimeError, match="is 7, out of bounds for size 2"):
        torch.load(tmp_path / "damaged.pt")
