"""Reductions and elementwise calls that run on sparse and dense operands alike."""

import torch
import torch.nn.functional as F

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
    "var": _of_one(lambda a: a.var(0)),
    "std": _of_one(lambda a: a.std(1, correction=0, keepdim=True)),
    "var_mean": _of_one(lambda a: torch.stack(torch.var_mean(a))),
    "topk": _of_one(lambda a: a.topk(2, 0).values),
    "trace": _of_one(torch.trace),
    "softmax": _softmax("softmax", -1),
    "log_softmax": _softmax("log_softmax", -2),
    "sampled_addmm": _sampled_addmm,
    "sparse_mask": lambda a, b, row: a * (b != 0) if _is_dense(a) else a.sparse_mask(b),
}
