"""Gradients through indexing, joining and changes of shape, in the mode and in plain spelling."""

import contextlib

import pytest
import torch
from torch.testing import assert_close

from torchsparsefix import sparse_mode

from ...support.samples import FORMS, PLAIN_FORMS, arrays, dense_of, rebuilt, seeded, sparse_sample
from .calls import CALLS, PLAIN


def _sample(name, form, pattern):
    return sparse_sample(seeded(name, form), form, (4, 6), torch.float64, pattern, [])


def _loss(result):
    dense = result.to_dense()
    return (dense * torch.arange(1, dense.numel() + 1).view(dense.shape)).sum()


def _assert_dense_gradient(call, a, loss=_loss, context=contextlib.nullcontext):
    leaf, twin = a.tensor.clone().requires_grad_(), a.dense.clone().requires_grad_()
    with context():
        loss(call(leaf)).backward()
    loss(call(twin)).backward()
    assert_close(dense_of(leaf.grad) * a.stored, twin.grad * a.stored)
    return leaf.grad


@pytest.mark.parametrize("name", CALLS)
def test_the_mode_gives_every_layout_its_own_gradient(name):
    for form in FORMS[:7]:
        a = _sample(name, form, "repeated")
        grad = _assert_dense_gradient(CALLS[name], a, context=sparse_mode)
        assert grad.layout is form.layout


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_in_the_mode(name):
    a = _sample(name, seeded(name).choice(PLAIN_FORMS), "unsorted").tensor
    *indices, values = arrays(a)

    @sparse_mode()
    def call(values):
        return CALLS[name](rebuilt(a, *indices, values)).to_dense()

    inputs = [values.clone().requires_grad_()]
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("name", PLAIN)
def test_plain_gradient_is_sparse_for_coo_and_csr(name):
    for form in PLAIN_FORMS[:2]:
        for pattern in ("sorted", "repeated"):
            grad = _assert_dense_gradient(PLAIN[name], _sample(name, form, pattern))
            assert grad.layout is not torch.strided or name == "diagonal"


@pytest.mark.parametrize("name", PLAIN)
def test_plain_gradient_of_other_layouts_is_right_or_refused(name):
    for form in FORMS[2:7]:
        with contextlib.suppress(RuntimeError):
            _assert_dense_gradient(PLAIN[name], _sample(name, form, "unsorted"))


@pytest.mark.parametrize("name", ["rows", "gathered rows", "index_select", "triu", "cat", "flip"])
@pytest.mark.parametrize("product", [torch.mm, torch.sparse.mm])
def test_plain_gradient_through_a_product(name, product):
    def loss(a):
        multiply = torch.mm if a.layout is torch.strided else product
        return multiply(a, torch.arange(a.shape[1] * 2.0).double().view(-1, 2)).square().sum()

    for form in PLAIN_FORMS[:2]:
        _assert_dense_gradient(PLAIN[name], _sample(name, form, "sorted"), loss)


@pytest.mark.parametrize("context", [contextlib.nullcontext, sparse_mode])
def test_dense_tensor_under_a_sparse_mask(context):
    mask = _sample("mask", PLAIN_FORMS[1], "sorted").dense != 0
    x, twin = (torch.arange(24.0).view(4, 6).requires_grad_() for _ in range(2))
    with context():
        got = x[mask.to_sparse_csr()]
    _loss(got).backward()
    _loss(twin[mask]).backward()
    assert_close((got, x.grad), (twin[mask], twin.grad))


def test_a_piece_of_a_gradient_can_be_written_to():
    a, b = (torch.eye(2).to_sparse().requires_grad_() for _ in range(2))
    for _ in range(2):
        torch.cat([a, b]).to_dense().sum().backward()
    assert_close(b.grad.mul_(3).to_dense(), 6 * torch.eye(2))


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
def test_an_empty_piece_keeps_its_gradient_in_the_graph(join):
    empty = torch.zeros(4, 4).to_sparse().requires_grad_()
    with sparse_mode():
        joined = join([empty, torch.eye(4).to_sparse()], 1).to_dense()
    assert torch.autograd.grad(joined.square().sum(), empty, create_graph=True)[0].requires_grad
