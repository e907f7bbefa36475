"""Gradients of reductions, elementwise functions and attention, in the mode and outside it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

from torchsparsefix import ops, sparse_mode

from ..samples import PLAIN_FORMS, arrays, dense_of, rebuilt, seeded, sparse_sample

_ACTIVATIONS = "celu elu gelu hardshrink hardswish hardtanh leaky_relu mish relu6 selu silu"
_UNARY = "abs asin asinh atan atanh deg2rad erf erfinv expm1 floor log1p nan_to_num neg sin sinh"


def _is_dense(a):
    return a.layout is torch.strided


def _softmax(name, dim):
    def call(a, b, row):
        if not _is_dense(a):
            return getattr(torch.sparse, name)(a, dim)
        return getattr(torch, name)(a.masked_fill(a == 0, -1e9), dim) * (a != 0)

    return call


def _sampled_addmm(a, b, row):
    x, y = row[:4, None].expand(4, 2), row.expand(2, 6)
    if _is_dense(a):
        return (3 * a + 2 * x @ y) * (a != 0)
    return torch.sparse.sampled_addmm(a, x, y, beta=3, alpha=2)


def _of_one(function):
    return lambda a, b, row: function(a)


# Each takes two sparse matrices and a positive dense row.
CALLS = {
    **{name: _of_one(getattr(F, name)) for name in _ACTIVATIONS.split()},
    **{name: _of_one(getattr(torch, name)) for name in f"{_UNARY} square tan tanh".split()},
    "sqrt": _of_one(lambda a: a.abs().sqrt()),
    "pow": _of_one(lambda a: a**3),
    "first power": _of_one(lambda a: a**1),
    "clamp": _of_one(lambda a: a.clamp(-0.2, 0.3)),
    "clamp_min": _of_one(lambda a: a.clamp_min(-0.2)),
    "clamp_max": _of_one(lambda a: a.clamp_max(0.2)),
    "halve": _of_one(lambda a: a / 2),
    "div by row": lambda a, b, row: a / row,
    "div by column": lambda a, b, row: a / row[:4, None],
    "div by degree": _of_one(lambda a: a / (a.abs().sum(1).to_dense()[:, None] + 1)),
    "div by sums": _of_one(
        lambda a: a / (a * a).sum(1, keepdim=True).clamp_min(0).to_dense().add(1)
    ),
    "maximum": lambda a, b, row: torch.maximum(a, b),
    "minimum with row": lambda a, b, row: torch.minimum(a, row),
    "addcmul": lambda a, b, row: torch.addcmul(a, b, row, value=2),
    "lerp": lambda a, b, row: torch.lerp(a, b, 0.25),
    "where": lambda a, b, row: torch.where(b > 0, a, b),
    "masked_fill": lambda a, b, row: a.masked_fill(b > 0, 2),
    "normalize": _of_one(F.normalize),
    "sum": _of_one(lambda a: a.sum()),
    "row sums": _of_one(lambda a: a.sum(1).to_dense()),
    "sparse.sum": _of_one(lambda a: a.sum(0) if _is_dense(a) else torch.sparse.sum(a, 0)),
    "mean": _of_one(lambda a: a.mean(0, keepdim=True)),
    "amax": _of_one(lambda a: a.amax(1)),
    "amin": _of_one(lambda a: a.amin((0, 1))),
    "max": _of_one(lambda a: a.max()),
    "min with positions": _of_one(lambda a: a.min(0).values),
    "norm": _of_one(lambda a: a.norm(dim=1)),
    "1-norm": _of_one(lambda a: torch.linalg.vector_norm(a, 1, 0)),
    "3-norm": _of_one(lambda a: torch.linalg.vector_norm(a, 3, 1, True)),
    "max-norm": _of_one(lambda a: torch.linalg.vector_norm(a, torch.inf, 1)),
    "whole norm": _of_one(torch.linalg.vector_norm),
    "trace": _of_one(torch.trace),
    "softmax": _softmax("softmax", -1),
    "log_softmax": _softmax("log_softmax", -2),
    "sampled_addmm": _sampled_addmm,
    "sparse_mask": lambda a, b, row: a * (b != 0) if _is_dense(a) else a.sparse_mask(b),
}
# PyTorch's formulas for these need a dense matrix, or a layout that autograd refuses.
NEED_THE_MODE = {
    "atanh": "memory format",
    "maximum": "sparse_mode",
    "minimum with row": "sparse_mode",
    "normalize of csr": "invalid gradient",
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
