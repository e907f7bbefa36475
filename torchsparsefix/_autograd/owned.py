"""Products with an owned pattern. They keep the pattern itself for the backward pass.

So that pass checks nothing, and multiplies by the kept transposition.
"""

from typing import Any

import torch
from torch import Tensor

from .._primitives import calls, fused
from .._primitives.backends import KERNELS
from .._primitives.owned import OwnedPattern
from .._torch.state import is_tracked, is_transforming, without_autograd
from .saving import backward_context, save


def _product(p: OwnedPattern, values: Tensor, dense: Tensor, transpose: bool) -> Tensor:
    is_scattered = transpose and dense.shape[1] == 1 and fused.serves(values)
    if transpose and not is_scattered:
        p, order = p.transposition()
        values = KERNELS["_gather"](values, order)
    return KERNELS["_spmm"](p.pointers, p.indices, p.shape, values, dense, is_scattered, p.facts)  # type: ignore[no-any-return]


def _samples(p: OwnedPattern, x: Tensor, y: Tensor) -> Tensor:
    return KERNELS["_sddmm"](p.pointers, p.indices, p.shape, x, y, p.facts)  # type: ignore[no-any-return]


def _save_for_each_other(ctx: Any, a: Tensor, b: Tensor) -> None:
    """Each factor is needed only for the other's gradient."""
    wants_a, wants_b = ctx.needs_input_grad[1:3]
    save(ctx, a if wants_b else None, b if wants_a else None)


class SparsefixProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: OwnedPattern, values: Tensor, dense: Tensor, flip: bool) -> Tensor:
        ctx.pattern, ctx.flip = p, flip
        _save_for_each_other(ctx, values, dense)
        with without_autograd():
            return _product(p, values, dense, flip)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        to_values = to_dense = None
        if grad is not None:
            values, dense = ctx.saved_tensors
            grad = grad if grad.layout is torch.strided else grad.to_dense()
            with backward_context():
                if dense is not None:
                    x, y = (dense.conj(), grad) if ctx.flip else (grad, dense.conj())
                    to_values = _sddmm(ctx.pattern, x, y)
                if values is not None:
                    to_dense = _spmm(ctx.pattern, values.conj(), grad, not ctx.flip)
        return None, to_values, to_dense, None


class SparsefixSamples(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: OwnedPattern, x: Tensor, y: Tensor) -> Tensor:
        ctx.pattern = p
        _save_for_each_other(ctx, x, y)
        with without_autograd():
            return _samples(p, x, y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        x, y = ctx.saved_tensors
        with backward_context():
            to_x = None if y is None else _spmm(ctx.pattern, grad, y.conj(), False)
            to_y = None if x is None else _spmm(ctx.pattern, grad, x.conj(), True)
        return None, to_x, to_y


def _spmm(p: OwnedPattern, values: Tensor, dense: Tensor, transpose: bool) -> Tensor:
    if is_transforming():
        q, values = calls.transpose(p, values) if transpose else (p, values)
        operands = q.pointers, q.indices, q.shape, values, dense
        return calls.TRANSFORMED["_spmm"](*operands, False, q.facts)  # type: ignore[no-any-return]
    if is_tracked(dense) or is_tracked(values):
        return SparsefixProduct.apply(p, values, dense, transpose)  # type: ignore[no-any-return]
    with without_autograd():
        return _product(p, values, dense, transpose)


def _sddmm(p: OwnedPattern, x: Tensor, y: Tensor) -> Tensor:
    if is_transforming():
        return calls.TRANSFORMED["_sddmm"](p.pointers, p.indices, p.shape, x, y, p.facts)  # type: ignore[no-any-return]
    if is_tracked(x) or is_tracked(y):
        return SparsefixSamples.apply(p, x, y)  # type: ignore[no-any-return]
    with without_autograd():
        return _samples(p, x, y)


def register() -> None:
    calls.OWNED.update(_spmm=_spmm, _sddmm=_sddmm)
