"""Products, masks and softmax on bad indices, disorder, huge shapes and what they refuse."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from torchsparsefix import ops, prepare, sparse_mode

from ..drop_in.common import build, dense, features, over, sparse, unsorted_arrays
from ..support.samples import COO, CSR

X = torch.ones(2, 2)


def _csr(pointers, columns, values=None):
    values = torch.ones(len(columns)) if values is None else values
    return torch.sparse_csr_tensor(pointers, columns, values, (2, 2))


def _coo(rows, columns, **flags):
    return torch.sparse_coo_tensor([rows, columns], torch.ones(len(rows)), (2, 2), **flags)


@over("a", {"column": _csr([0, 1, 2], [0, 10**9]), "pointer": _csr([0, 10**9, 2], [0, 1])})
@over(
    "call",
    {
        "sampled_addmm": lambda a: torch.sparse.sampled_addmm(a, X, X),
        "learnable": lambda a: torch.sparse.sampled_addmm(a.detach().requires_grad_(), X, X),
        "out": lambda a: torch.sparse.sampled_addmm(a, X, X, out=X.to_sparse_csr()),
        "triangular_solve": lambda a: torch.triangular_solve(X, a),
        "reduce": lambda a: torch.ops.aten._sparse_mm_reduce_impl(a, X, "sum"),
        "sparse_mask": X.sparse_mask,
    },
)
def test_bad_compressed_indices_are_refused(call, a):
    with pytest.raises(RuntimeError, match="is 1000000000, out of bounds"):
        call(a)


@over("a", {"row": _coo([0, 10**9], [0, 1]), "column": _coo([0, 1], [0, 10**9], is_coalesced=True)})
@over(
    "call",
    {
        "softmax": lambda a: torch.sparse.softmax(a, 1),
        "log_softmax": lambda a: torch.sparse.log_softmax(a, 0),
        "hspmm": lambda a: torch.hspmm(a, X),
        "smm": lambda a: torch.smm(a, X),
        "sspaddmm": lambda a: torch.sspaddmm(X.to_sparse(), a, X),
        "masked": lambda a: a.sparse_mask(X.to_sparse()),
        "mask": lambda a: X.to_sparse().sparse_mask(a),
        "mask of dense": X.sparse_mask,
    },
)
def test_bad_coordinates_are_refused(call, a):
    with pytest.raises(RuntimeError, match="is 1000000000, out of bounds"):
        call(a)


@over(
    "call",
    {
        "softmax": lambda a: torch.sparse.softmax(a, 1),
        "hspmm": lambda a: torch.hspmm(a, features()),
        "smm": lambda a: torch.smm(a, features()),
        "masked": lambda a: a.sparse_mask(dense().T.to_sparse()),
        "mask": lambda a: dense().T.to_sparse().sparse_mask(a),
    },
)
def test_a_false_flag_changes_nothing(call):
    flagged = build(COO, *unsorted_arrays(COO), is_coalesced=True)
    assert_close(call(flagged).to_dense(), call(sparse(COO)).to_dense())


def test_a_coo_mask_keeps_its_entries_in_their_order():
    found = (X * torch.tensor([1.0, 2.0])).to_sparse().sparse_mask(_coo([1, 0, 1], [1, 0, 1]))
    assert found._indices().tolist() == [[1, 0, 1]] * 2 and found._values().tolist() == [2, 1, 2]


def test_sampled_addmm_gives_each_unsorted_repeat_the_product():
    a = _csr([0, 3, 3], [1, 0, 1], torch.tensor([1.0, 2.0, 3.0]))
    found = torch.sparse.sampled_addmm(a, X, X * torch.tensor([1.0, 10.0]), beta=2, alpha=3)
    assert found.col_indices().tolist() == [1, 0, 1] and found.values().tolist() == [62, 10, 66]


@pytest.mark.filterwarnings("ignore:torch.triangular_solve")
def test_a_triangular_solve_sums_unsorted_repeats():
    a = _csr([0, 3, 5], [1, 0, 0, 1, 1])
    assert_close(torch.triangular_solve(X, a)[0], torch.triangular_solve(X, a.to_dense())[0])


def test_softmax_of_a_long_row_does_not_drift():
    a = torch.full((1, 10**6), 0.1).index_fill_(1, torch.tensor(0), 0.7).to_sparse()
    assert abs(torch.sparse.softmax(a, 1).values().double().sum() - 1) < 1e-5


@over(
    "call",
    {
        "softmax": lambda a: torch.sparse.softmax(a, 1),
        "log_softmax": lambda a: torch.sparse.log_softmax(a, 0),
        "square": lambda a: torch.sparse.mm(a, a),
        "addmm": lambda a: torch.sparse.addmm(a, a, a),
        "mask": lambda a: a.sparse_mask(a.detach().t().coalesce()),
        "einsum": sparse_mode()(lambda a: torch.einsum("ij,kj->ik", a, a)),
    },
)
@over("how", {"constant": False, "learnable": True})
def test_a_huge_shape_costs_nothing(how, call):
    found = []
    for step in (1, 3 * 10**8):
        values = sparse(COO).values().requires_grad_(how)
        a = torch.sparse_coo_tensor(sparse(COO).indices() * step, values, (6 * step, 6 * step))
        out = call(a.coalesce()).coalesce().values()
        found.append((out, torch.autograd.grad(out.square().sum(), values) if how else ()))
    assert_close(*found)


@over("dtype", [torch.bool, torch.uint8, torch.int32])
@pytest.mark.parametrize("equation", ["ij->j", "ij->", "ij->ji", "ij,kl->ik", "ij,ik->ik"])
def test_einsum_widens_the_integer_sums_that_dense_does(equation, dtype):
    operands = [torch.full((3, 3), 100).to(dtype)] * (equation.count(",") + 1)
    with sparse_mode():
        found = torch.einsum(equation, operands[0].to_sparse(), *operands[1:])
    assert_close(found.to_dense(), torch.einsum(equation, *operands))


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min, -1e4])
def test_an_additive_mask_that_lost_its_zeros_warns(hidden):
    x, mask = features(), torch.zeros(6, 6).masked_fill(dense() == 0, hidden)
    with pytest.warns(UserWarning, match="convert `mask == 0` instead"):
        F.scaled_dot_product_attention(x, x, x, prepare(mask.to_sparse()))
    kept = prepare((mask == 0).to_sparse()), prepare((mask + 1).to_sparse())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for good in kept:
            F.scaled_dot_product_attention(x, x, x, good)


REFUSED = {
    "mean": (lambda a: torch.sparse.mm(a.long(), features().long(), "mean"), "floating-point"),
    "amax": (lambda a: torch.sparse.mm(a.cfloat(), features().cfloat(), "amax"), "needs an order"),
    "two sparse": (lambda a: ops.spmm(a, a, "amax"), "one sparse and one dense"),
    "softmax": (lambda a: torch.sparse.softmax(a.long(), 1), "not implemented for 'Long'"),
    "sampled": (lambda a: torch.sparse.sampled_addmm(a, a, a), "must be dense"),
    "query": (sparse_mode()(lambda a: F.scaled_dot_product_attention(a, a, a)), "must be dense"),
}


@over("refused", REFUSED)
@over("layout", [COO, CSR])
def test_what_is_lacking_raises_stocks_type(refused, layout):
    with pytest.raises(NotImplementedError, match=refused[1]):
        refused[0](sparse(layout))


@over("reduce", ["sum", "amax"])
@over("right", {"one matrix": features(), "batch": torch.stack([features(), features() + 1])})
def test_a_csr_batch_multiplies_as_its_matrices_do(right, reduce):
    batch = torch.stack([dense(), dense().flip(0)])
    pairs = zip(batch, right.expand(2, 6, 3), strict=True)
    want = torch.stack([ops.spmm(a.to_sparse_csr(), x, reduce) for a, x in pairs])
    assert_close(ops.spmm(batch.to_sparse_csr(), right, reduce), want)
