"""Autograd keeps only what the wanted gradients need."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import torchsparsefix
from torchsparsefix import ops

from ..support.samples import COO, CSC, CSR
from .common import (
    LAYOUTS,
    SIDE,
    assert_stands_for,
    dense,
    features,
    in_mode,
    indices_of,
    over,
    sparse,
    values_of,
)

# Each is `a @ x`, at times with a term that does not depend on `x`.
STOCK_PRODUCTS = {
    "matmul": lambda a, x: a @ x,
    "addmm": lambda a, x: torch.addmm(torch.zeros_like(x), a, x),
    "linear": lambda a, x: F.linear(x.T, a).T,
    "sparse.mm": torch.sparse.mm,
    "sparse.addmm": lambda a, x: torch.sparse.addmm(torch.zeros_like(x), a, x),
}
OUR_PRODUCTS = {
    "ops": ops.spmm,
    "torch.ops": lambda a, x: torch.ops.sparsefix.spmm(a, x),
    "mode": in_mode(lambda a, x: a @ x),
}
PRODUCTS = STOCK_PRODUCTS | OUR_PRODUCTS


def _size(tensor):
    if tensor.layout is torch.strided:
        return tensor.nbytes
    return sum(array.nbytes for array in (*indices_of(tensor), values_of(tensor.detach())))


def _saved_bytes(call, *operands):
    sizes = []

    def pack(tensor):
        sizes.append(_size(tensor))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        assert call(*operands).requires_grad
    return sum(sizes)


@over("multiply", PRODUCTS)
@over("layout", LAYOUTS)
def test_a_residual_may_be_added_in_place(multiply, layout, device):
    a, start = sparse(layout, device=device), features(device=device).requires_grad_()
    upstream, hidden = features(device=device) + 2, start.clone()
    for _ in range(2):
        hidden += multiply(a, hidden)
    hidden.backward(upstream)
    layer = torch.eye(SIDE, device=device) + dense(device=device)
    torch.testing.assert_close(start.grad, layer.T @ layer.T @ upstream)


@over("layout", [COO, CSR, CSC])
@over("multiply", {"sparse.mm": torch.sparse.mm, "ops": ops.spmm, "matmul": torch.matmul})
def test_the_left_factor_may_change_after_dense_times_a_constant(multiply, layout):
    start = features().T.clone().requires_grad_()
    hidden = start.clone()
    hidden += multiply(hidden, sparse(layout))
    hidden.sum().backward()
    torch.testing.assert_close(start.grad, 1 + dense().sum(1).expand(3, -1))


@over("layout", LAYOUTS)
@over("learnt", ["bias", "matrix", "features"])
def test_the_added_term_and_the_result_may_change_after_addmm(learnt, layout):
    operands = {"bias": features() + 1, "matrix": sparse(layout), "features": features()}
    leaf = operands[learnt].requires_grad_()
    bias = operands["bias"].clone()
    out = torch.sparse.addmm(bias, operands["matrix"], operands["features"], beta=2)
    bias.zero_()
    out.mul_(3).sum().backward()
    ones = torch.ones(SIDE, 3)
    stored = sparse(layout)
    values_of(stored).fill_(1)
    want = {
        "bias": 6 * ones,
        "matrix": 3 * (ones @ features().T) * stored.to_dense(),
        "features": 3 * dense().T @ ones,
    }
    assert_stands_for(leaf.grad, want[learnt])


@over("layout", [COO, CSR])
@over("reduce", ["sum", "mean"])
def test_the_features_may_change_after_a_linear_reduction(reduce, layout):
    start = features().requires_grad_()
    hidden = start.clone()
    out = ops.spmm(sparse(layout), hidden, reduce)
    hidden.zero_()
    out.sum().backward()
    counts = (dense() != 0).sum(1, keepdim=True).clamp_min(1) if reduce == "mean" else 1
    torch.testing.assert_close(start.grad, (dense() / counts).T @ torch.ones(SIDE, 3))


@over("multiply", PRODUCTS)
@over("layout", [COO, CSR])
def test_a_factor_that_a_gradient_needs_must_not_change(multiply, layout):
    x = features()
    out = multiply(sparse(layout).requires_grad_(), x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@over("multiply", PRODUCTS)
@over("layout", LAYOUTS)
def test_an_activation_is_freed_after_a_product_with_a_constant(multiply, layout, device):
    activation = features(device=device).requires_grad_() * 2
    memory = StorageWeakRef(activation.untyped_storage())
    out = multiply(sparse(layout, device=device), activation)
    del activation
    assert memory.expired() and out.grad_fn is not None


@over(
    "call",
    {
        "x + a": lambda a, x: x + a,
        "a * x": lambda a, x: a * x,
        "ops.add": ops.add,
        "ops.mul": ops.mul,
        "add in the mode": in_mode(lambda a, x: x + a),
        "mul in the mode": in_mode(lambda a, x: a * x),
        "added term": lambda a, x: torch.sparse.addmm(x, a, dense()),
    },
)
@over("layout", [COO, CSR])
def test_an_activation_is_freed_after_other_calls_with_a_constant(call, layout):
    activation = dense().requires_grad_() * 2
    memory = StorageWeakRef(activation.untyped_storage())
    out = call(sparse(layout), activation)
    del activation
    assert memory.expired() and out.grad_fn is not None


@pytest.mark.sampled(15)
@over("multiply", STOCK_PRODUCTS)
@over("layout", [COO, CSR, CSC])
@over("learnt", ["matrix", "features", "both"])
def test_no_more_bytes_are_saved_than_in_stock(learnt, multiply, layout):
    """The allowance is one more copy of the matrix, which is a hundredth of the features."""
    a = sparse(layout).requires_grad_(learnt != "features")
    x = features(width=1000).requires_grad_(learnt != "matrix")
    with torchsparsefix.unpatched():
        stock = _saved_bytes(multiply, a, x)
    assert _saved_bytes(multiply, a, x) <= stock + _size(a)


@over("multiply", OUR_PRODUCTS)
@over("layout", LAYOUTS)
def test_our_spellings_save_the_features_only_for_a_learnable_matrix(multiply, layout):
    a, x = sparse(layout), features(width=1000).requires_grad_()
    assert _saved_bytes(multiply, a, x) < x.nbytes / 10
    assert x.nbytes <= _saved_bytes(multiply, a.requires_grad_(), x) < 1.1 * x.nbytes


@over("multiply", {name: PRODUCTS[name] for name in ("sparse.mm", "sparse.addmm", *OUR_PRODUCTS)})
@over("layout", LAYOUTS)
@over("dtype", [torch.complex64, torch.complex128])
@over("context", {"plain": contextlib.nullcontext, "hooks": torch.autograd.graph.save_on_cpu})
def test_a_complex_constant_lets_the_features_learn(context, dtype, multiply, layout):
    x, upstream = features(dtype).requires_grad_(), features(dtype) * (1 + 3j)
    with context():
        out = multiply(sparse(layout, dtype), x)
    out.backward(upstream)
    torch.testing.assert_close(x.grad, dense(dtype).mH @ upstream)
