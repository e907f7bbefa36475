"""Zeros that mean something, and dense tensors that nobody asked for."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F

import torchsparsefix

from ..support.samples import COO, CSR
from .common import assert_stands_for, dense, features, in_mode, over, sparse

# Its dense form needs 4 TB, so a call that forms one fails.
HUGE = 1_000_000


def test_a_padded_batch_warns_once_and_a_level_one_does_not():
    a, eye = sparse(CSR), torch.eye(6).to_sparse_csr()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", "Sparse")
        torch.stack([a, a]), torch.stack([a.to_sparse(), eye.to_sparse()])
        assert not caught
        torch.stack([a, eye])
    assert ["padded" in str(x.message) and "COO" in str(x.message) for x in caught] == [True]


FILLING = {
    "addcmul": lambda a, t: torch.addcmul(t, a, a),
    "maximum": lambda a, t: torch.maximum(a, t),
    "minimum": lambda a, t: torch.minimum(a, t),
    "where": lambda a, t: torch.where(a > 0, a, t),
    "lerp": lambda a, t: torch.lerp(a, t, 0.5),
    "clamp": lambda a, t: a.clamp(min=t),
}


@over("spelling", {"plain": lambda f: f, "mode": in_mode})
@over("shape", {"scalar": (), "row": (6,), "column": (6, 1)})
@over("function", FILLING)
def test_a_learnable_zero_that_would_fill_the_result_is_refused(function, shape, spelling):
    a, zero = sparse(COO), torch.zeros(shape)
    assert_stands_for(spelling(function)(a, zero), function(dense(), zero))
    with pytest.raises(NotImplementedError, match="once a learnable operand leaves 0"):
        spelling(function)(a, zero.requires_grad_())


@over(
    "function",
    {
        "addcmul": lambda a, t: torch.addcmul(a, a, t),
        "lerp": lambda a, t: torch.lerp(a, a * 3, t),
        "where": lambda a, t: torch.where(a > 0, t, a),
    },
)
def test_a_learnable_zero_that_only_scales_gets_its_gradient(function):
    t, twin = (torch.zeros(6, requires_grad=True) for _ in range(2))
    in_mode(lambda: (function(sparse(CSR), t) @ features()).sum())().backward()
    (function(dense(), twin) @ features()).sum().backward()
    assert_stands_for(t.grad, twin.grad)


def _few(values, side=HUGE):
    return torch.sparse_coo_tensor([[0, 0, 2, 3], [1, 3, 0, 0]], values, (side, side)).coalesce()


LEARNED = {
    "symmetrised": lambda a: a + a.t(),
    "row-normalised": lambda a: a / a.sum(1, keepdim=True).clamp_min(1e-3),
    "column-scaled": lambda a: a * a.sum(0),
    "normalised": lambda a: F.normalize(a, dim=1),
    "maximum": lambda a: torch.maximum(a, a.t()),
    "log1p": torch.log1p,
    "expm1": torch.expm1,
    "atanh": lambda a: (a / 5).atanh(),
}


@over("how", ["plain", "mode", "prepared"])
@over("function", LEARNED)
@pytest.mark.filterwarnings("ignore:log1p_backward")
def test_learnable_values_need_no_dense_gradient(function, how):
    values, twin = (torch.tensor([1.0, 2, 3, 4], requires_grad=True) for _ in range(2))
    a = _few(values)
    if how == "prepared":
        a = torchsparsefix.prepare(a.detach()).with_values(values)
    with torchsparsefix.sparse_mode() if how == "mode" else contextlib.nullcontext():
        loss = torch.sparse.mm(function(a), torch.arange(float(HUGE))[:, None]).sum()
    try:
        loss.backward()
    except RuntimeError as error:
        assert how == "plain" and "sparse_mode" in str(error)
        return
    (function(_few(twin, 4).to_dense()) @ torch.arange(4.0)).sum().backward()
    assert_stands_for(values.grad, twin.grad)


@over(
    "function",
    {
        "div": lambda a: a / a.sum(1, keepdim=True),
        "normalize": in_mode(lambda a: F.normalize(a, 1.0, 0)),
        "gt": lambda a: a > a.sum(1, keepdim=True) / 2,
        "minimum": lambda a: torch.minimum(a, a.sum(0, keepdim=True) - a.sum(0, keepdim=True) / 2),
    },
)
def test_a_sparse_row_or_column_of_a_huge_matrix_stays_sparse(function):
    values = torch.tensor([1.0, 2, 3, 4])
    got, want = function(_few(values, 2**31)).coalesce(), function(_few(values, 4))
    assert torch.equal(got.values(), want.coalesce().values())


@over(
    "call",
    {
        "exp": torch.exp,
        "dense source": lambda a: a.copy_(dense()),
        "dense result": lambda a: a.addcmul_(dense(), dense()),
        "maximum": lambda a: torch.maximum(a, torch.ones(6)),
    },
)
def test_a_refusal_is_caught_as_stocks_is(call):
    with torchsparsefix.unpatched(), pytest.raises(RuntimeError) as stocks:
        call(sparse(COO))
    with pytest.raises(stocks.type):
        call(sparse(COO))


@over(
    "call",
    {"abs": torch.abs, "abs_": torch.abs_, "long": torch.Tensor.long, "pow": lambda a: a**2},
)
def test_a_false_flag_is_not_trusted(call):
    a = torch.sparse_coo_tensor([[1, 1]], [-1.5, 0.75], (3,), is_coalesced=True)
    assert_stands_for(call(a), call(torch.tensor([0, -0.75, 0])))


@over("divisor", {"dense": lambda x: x, "sparse": torch.Tensor.to_sparse})
def test_duplicates_are_summed_before_a_division_by_zero(divisor):
    a = torch.sparse_coo_tensor([[0, 1, 0]], [2.0, 3.0, -1.0], (2,))
    quotient = a / divisor(torch.tensor([0.0, 2.0]))
    assert quotient.to_dense().tolist() == [torch.inf, 1.5]
    assert torch.equal(quotient._indices(), a._indices())


def test_a_compiler_learns_that_a_function_keeps_zeros():
    def function(a, x):
        return (torch.maximum(a, a * 2).clamp(max=9) ** 2 * (a > 2)) @ x

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    got = compiled(torchsparsefix.prepare(sparse(CSR)), features())
    assert_stands_for(got, function(dense(), features()))
