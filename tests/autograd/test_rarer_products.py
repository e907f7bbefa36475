"""The gradients of `smm` and its kin, of `multi_dot`, and of `lobpcg`, beside dense PyTorch's."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torchsparsefix import prepare, sparse_mode

from ..drop_in.common import dense, features, over
from ..support.samples import COO, CSR

ROW_PRODUCTS = {
    "smm": (torch.smm, torch.mm),
    "hspmm": (torch.hspmm, torch.mm),
    "sspaddmm": (
        lambda a, x: torch.sspaddmm(x.to_sparse(), a, x, beta=2, alpha=3),
        lambda a, x: torch.addmm(x, a, x, beta=2, alpha=3),
    ),
}


@over("calls", ROW_PRODUCTS)
@over("layout", [COO, CSR])
def test_a_product_with_a_sparse_result_has_gradients(calls, layout):
    found = []
    for call, a in zip(calls, (dense().to_sparse(layout=layout), dense()), strict=True):
        leaves = a.requires_grad_(), (features() + 100).requires_grad_()
        to_a, to_x = torch.autograd.grad(call(*leaves).to_dense().square().sum(), leaves)
        found.append((to_a.to_dense() * (dense() != 0), to_x))
    assert_close(*found)


@over("call", {"smm": torch.smm, "hspmm": torch.hspmm})
def test_such_a_product_does_not_drift_on_a_long_row(call):
    n = 10**6
    a = torch.full((1, n), 0.1).to_sparse()
    assert_close(call(a, torch.ones(n, 2)).to_dense(), torch.full((1, 2), 1e5), rtol=1e-5, atol=0)


def test_a_chain_of_huge_prepared_matrices_has_no_dense_gradient():
    side = 10**6  # which would be 4 TB
    p = prepare(torch.sparse_coo_tensor([[0, 5], [5, 9]], [2.0, 3.0], (side, side)))
    values = p.values().clone().requires_grad_()
    a = p.with_values(values)
    torch.linalg.multi_dot([a, a, torch.ones(side)]).sum().backward()
    assert values.grad.tolist() == [3, 2]


def test_a_layer_with_only_a_learnable_bias_saves_nothing():
    bias = torch.zeros(6, requires_grad=True)
    with sparse_mode():
        loss = F.linear(features().T, dense().to_sparse_csr(), bias).sum()
    loss.backward()
    loss.backward()
    assert bias.grad.tolist() == [6] * 6


def _symmetric():
    torch.manual_seed(0)
    upper = torch.rand(24, 24, dtype=torch.float64).triu() * (torch.rand(24, 24) < 0.2)
    return upper + upper.T + torch.arange(24.0).diag()


def _spectral_loss(values, vectors):
    weights = torch.arange(48.0).view(24, 2).sin()
    return (values * torch.tensor([1, 2])).sum() + (weights * vectors.square()).sum()


@pytest.mark.parametrize(("layout", "largest"), [(COO, None), (COO, False), (CSR, True)], ids=str)
def test_lobpcg_gives_a_sparse_matrix_its_gradient(layout, largest):
    twin, a = _symmetric().requires_grad_(), _symmetric().to_sparse(layout=layout).requires_grad_()
    chosen = [0, 1] if largest is False else [-1, -2]
    values, vectors = torch.linalg.eigh((twin + twin.T) / 2)
    _spectral_loss(values[chosen], vectors[:, chosen]).backward()
    with contextlib.nullcontext() if largest is None else sparse_mode():
        pairs = torch.lobpcg(a, k=2, largest=largest, tol=1e-12)
    _spectral_loss(*pairs).backward()
    assert a.grad.layout is layout
    assert_close(a.grad.to_dense(), twin.grad * (twin != 0), atol=1e-6, rtol=1e-6)


def test_lobpcg_of_a_dense_matrix_keeps_its_gradient_under_a_checkpoint():
    a = _symmetric().requires_grad_()
    checkpoint(
        lambda a: torch.lobpcg(a, k=2, tol=1e-12)[0], a, use_reentrant=False
    ).sum().backward()
    vectors = torch.linalg.eigh(a.detach())[1][:, -2:]
    assert_close(a.grad, vectors @ vectors.T, atol=1e-6, rtol=1e-6)
