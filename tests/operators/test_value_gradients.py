"""Gradients of reductions, elementwise functions and attention, in the mode and outside it."""

import contextlib

import pytest
import torch

from torchsparsefix import ops, sparse_mode

from ..support.samples import PLAIN_FORMS, arrays, dense_of, rebuilt, seeded, sparse_sample
from .differentiable_calls import (
    CALLS,
)

# PyTorch's formulas for these need a dense matrix, or a layout that autograd refuses.
NEED_THE_MODE = {
    "atanh": "sparse_mode",
    "maximum": "sparse_mode",
    "minimum with row": "sparse_mode",
}


def _operands(form, device, pattern):
    rng, found = seeded(form, pattern), []
    for _ in range(2):
        a = sparse_sample(rng, form, (4, 6), torch.float64, pattern, [], device).tensor
        *indices, values = arrays(a)
        found.append(rebuilt(a, *indices, torch.rand_like(values) * 0.6 - 0.3))
    return *found, torch.rand(6, dtype=torch.float64, device=device) + 0.1


def _gradients(call, operands, densify):
    leaves = [x.clone().requires_grad_() for x in operands]
    result = densify(call(*leaves))
    weights = torch.arange(1, result.numel() + 1, device=result.device).view(result.shape)
    return torch.autograd.grad((result * weights).sum(), leaves, allow_unused=True)


def _assert_dense_gradients(name, operands, context):
    dense = [dense_of(x).to(x.device) for x in operands]
    with context():
        got = _gradients(CALLS[name], operands, ops.to_dense)
    wanted = _gradients(CALLS[name], dense, lambda result: result)
    for found, want, operand in zip(got, wanted, dense, strict=True):
        stored = operand.cpu() != 0
        found, want = (torch.zeros_like(operand) if x is None else x for x in (found, want))
        torch.testing.assert_close(dense_of(found)[stored], want.cpu()[stored])
    return got


@pytest.mark.parametrize("name", CALLS)
def test_the_mode_gives_the_dense_gradient_at_the_stored_entries(name, device):
    for form in PLAIN_FORMS:
        operands = _operands(form, device, "repeated" if name != "sampled_addmm" else "unsorted")
        assert _assert_dense_gradients(name, operands, sparse_mode)[0].layout is form.layout


@pytest.mark.filterwarnings("ignore:log1p_backward")
@pytest.mark.parametrize("form", PLAIN_FORMS[:2], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_pytorchs_formula_gives_it_too_or_raises(name, form, device):
    for pattern in ("sorted", "unsorted"):
        operands = _operands(form, device, pattern)
        error = NEED_THE_MODE.get(name) or NEED_THE_MODE.get(f"{name} of {form}")
        with pytest.raises(RuntimeError, match=error) if error else contextlib.nullcontext():
            _assert_dense_gradients(name, operands, contextlib.nullcontext)


@pytest.mark.parametrize("name", CALLS)
def test_gradcheck_to_second_order(name, device):
    a, b, row = _operands(PLAIN_FORMS[seeded(name).randrange(2)], device, "unsorted")

    @sparse_mode()
    def call(values, row):
        return CALLS[name](rebuilt(a, *arrays(a)[:-1], values), b, row).to_dense()

    inputs = arrays(a)[-1].clone().requires_grad_(), row.requires_grad_()
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
