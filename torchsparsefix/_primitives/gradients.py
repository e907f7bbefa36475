"""Backward formulas of the primitives, written with primitives so that they nest to any order.

Each formula takes the forward arguments, the tensors returned, which arguments need a gradient,
and the gradient of the values returned. It gives the gradients by argument position.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import calls
from .calls import Pattern
from .indexing import coordinates, expand, ravel
from .recording import FORMULAS, Arguments, Gradients


def _sum_into(slots: Tensor, terms: Tensor, count: int) -> Tensor:
    """The adjoint of a gather. Slot -1 is dropped."""
    return calls.to_dense(None, (slots + 1)[None], [count + 1], terms)[1:]


def _gather(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    values, positions = args
    return {0: _sum_into(positions, grad, values.shape[0])}


def _segment_sum(
    args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor
) -> Gradients:
    values, order, offsets = args
    spread = calls.gather(grad, expand(offsets, order.shape[0]))
    return {0: _sum_into(order, spread, values.shape[0])}


def _merge(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    grads = {}
    for own, other in ((0, 4), (4, 0)):
        if needs[own + 3]:
            pattern = Pattern(*args[own : own + 3])
            grads[own + 3] = calls.sample(pattern.like(*result), grad, pattern)
            if args[8]:
                factor = calls.canonical(Pattern(*args[other : other + 3]), args[other + 3])
                grads[own + 3] = grads[own + 3] * calls.sample(*factor, pattern).conj()
    return grads


def _to_dense(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    pointers, indices, shape, values = args
    flat = grad.reshape(math.prod(shape), *values.shape[1:])
    return {3: calls.gather(flat, ravel(coordinates(pointers, indices), shape))}


def _spmm(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    *pattern, values, dense, transpose = args
    grads = {}
    if needs[3]:
        x, y = (dense.conj(), grad) if transpose else (grad, dense.conj())
        grads[3] = calls.sddmm(*pattern, x, y)
    if needs[4]:
        grads[4] = calls.spmm(*pattern, values.conj(), grad, not transpose)
    return grads


def _spmm_extreme(
    args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor
) -> Gradients:
    """The whole gradient goes to the first winning entry, as in stock PyTorch."""
    pointers, indices, shape, values, dense, minimum, _ = args
    if indices.shape[0] == 0:
        return {3: torch.zeros_like(values), 4: torch.zeros_like(dense)}
    entry = calls.spmm_extreme(
        pointers, indices, shape, values.detach(), dense.detach(), minimum, True
    )
    empty_row, entry = entry < 0, entry.clamp_min(0)
    cols = indices.long()[entry]
    grad = grad.to(torch.promote_types(grad.dtype, torch.float32))
    grads = {}
    if needs[3]:
        terms = (grad * dense.gather(0, cols)).masked_fill(empty_row, 0)
        total = terms.new_zeros(values.shape).index_add(0, entry.flatten(), terms.flatten())
        grads[3] = total.to(values.dtype)
    if needs[4]:
        factor = values.index_select(0, entry.flatten()).view_as(entry)
        terms = (grad * factor).masked_fill(empty_row, 0)
        grads[4] = terms.new_zeros(dense.shape).scatter_add(0, cols, terms).to(dense.dtype)
    return grads


def _sddmm(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    *pattern, x, y = args
    grads = {}
    if needs[3]:
        grads[3] = calls.spmm(*pattern, grad, y.conj(), False)
    if needs[4]:
        grads[4] = calls.spmm(*pattern, grad, x.conj(), True)
    return grads


def _dot(pattern: Pattern, a: tuple[Pattern, Tensor], b: tuple[Pattern, Tensor]) -> Tensor:
    return calls.sparse_dot(*pattern, *a[0], a[1], *b[0], b[1].conj())


def _spgemm(args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor) -> Gradients:
    a, b = (Pattern(*args[:3]), args[3]), (Pattern(*args[4:7]), args[7])
    g = Pattern(result[0], result[1], (a[0].shape[0], b[0].shape[1])), grad
    grads = {}
    if needs[3]:
        grads[3] = _dot(a[0], g, b)
    if needs[7]:
        left, right = calls.transposed(a[0], a[1].conj()), calls.transposed(g[0], grad.conj())
        grads[7] = _dot(b[0], left, right)
    return grads


def _sparse_dot(
    args: Arguments, result: Arguments, needs: Sequence[bool], grad: Tensor
) -> Gradients:
    a, b = (Pattern(*args[3:6]), args[6]), (Pattern(*args[7:10]), args[10])
    g = calls.canonical(Pattern(*args[:3]), grad)
    grads = {}
    if needs[6]:
        grads[6] = _dot(a[0], g, calls.transposed(*b))
    if needs[10]:
        grads[10] = _dot(b[0], calls.transposed(*g), calls.transposed(*a))
    return grads


for _formula in (
    _gather,
    _segment_sum,
    _merge,
    _to_dense,
    _spmm,
    _spmm_extreme,
    _sddmm,
    _spgemm,
    _sparse_dot,
):
    FORMULAS[_formula.__name__] = _formula
