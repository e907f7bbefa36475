"""The fused CPU kernels, in the autograd graph if an operand is. Their gradients nest."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._primitives import calls, fused
from .._primitives.indexing import coordinates, expand
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from .._torch.state import hide_from_compiler, is_tracked, is_transforming
from .saving import backward_context, save


def _save(ctx: Any, p: Pattern, *tensors: Tensor | None) -> None:
    """An owned pattern is kept as it is. Any other is saved, and checked again."""
    ctx.pattern, ctx.shape = p if p.is_owned else None, p.shape
    save(ctx, *((None, None) if p.is_owned else (p.pointers, p.indices)), *tensors)


def _saved(ctx: Any) -> tuple[Any, ...]:
    pointers, indices, *tensors = ctx.saved_tensors
    return ctx.pattern or Pattern(pointers, indices, ctx.shape), *tensors


def _dense(grad: Tensor) -> Tensor:
    return grad if grad.layout is torch.strided else grad.to_dense()


def _product(p: Pattern, values: Tensor, x: Tensor, bias: Tensor | None, is_linear: bool) -> Any:
    if is_linear:
        return fused.linear(p.pointers, p.indices, p.shape, values, x, bias, p.facts)
    return fused.block_product(p.pointers, p.indices, p.shape, values, x, p.facts)


def _elements(p: Pattern, block: tuple[int, ...]) -> Pattern:
    """The place of each of the values, in their order."""
    if not block:
        return p
    corners = coordinates(p.pointers, p.indices)[:, :, None, None]
    rows = corners[0] * block[0] + torch.arange(block[0], device=corners.device)[:, None]
    cols = corners[1] * block[1] + torch.arange(block[1], device=corners.device)
    coords = torch.stack(torch.broadcast_tensors(rows, cols)).flatten(1)
    return Pattern(None, coords, (p.shape[0] * block[0], p.shape[1] * block[1]))


def _by_tokens(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # batched gradients lack `flatten`


def _transposed_product(p: Pattern, values: Tensor, x: Tensor, is_linear: bool) -> Any:
    block = tuple(values.shape[1:])
    if fused.serves(x):
        flipped, values = calls.transpose(p, values)
        return _recorded_product(flipped, values.mT if block else values, x, None, is_linear)
    columns = _by_tokens(x).mT if is_linear else x
    out = calls.spmm(_elements(p, block), values.flatten(), columns, transpose=True)
    return out.mT.reshape(*x.shape[:-1], out.shape[0]) if is_linear else out


class SparsefixTiledProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, p: Pattern, values: Tensor, x: Tensor, bias: Tensor | None, is_linear: bool
    ) -> Any:
        wants_values, wants_x = ctx.needs_input_grad[1:3]
        ctx.block, ctx.is_linear = tuple(values.shape[1:]), is_linear
        _save(ctx, p, values if wants_x else None, x if wants_values else None)
        return _product(p, values, x, bias, is_linear)

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        to_values = to_x = to_bias = None
        if grad is not None:
            (p, values, x), grad = _saved(ctx), _dense(grad)
            with backward_context():
                if x is not None:
                    sides = (_by_tokens(grad).mT, _by_tokens(x).mT) if ctx.is_linear else (grad, x)
                    to_values = calls.sddmm(_elements(p, ctx.block), *sides)
                    to_values = to_values.view(p.count, *ctx.block) if ctx.block else to_values
                if values is not None:
                    to_x = _transposed_product(p, values, grad, ctx.is_linear)
                if ctx.needs_input_grad[3]:
                    to_bias = _by_tokens(grad).sum(0)
        return None, to_values, to_x, to_bias, None


def _recorded_product(
    p: Pattern, values: Tensor, x: Tensor, bias: Tensor | None, is_linear: bool
) -> Any:
    if is_tracked(x) or is_tracked(values) or (bias is not None and is_tracked(bias)):
        return SparsefixTiledProduct.apply(p, values, x, bias, is_linear)
    return _product(p, values, x, bias, is_linear)


def linear(p: Pattern, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """``x @ matrix.T + bias``, for a matrix of elements or of blocks."""
    return _recorded_product(p, values, x, bias, True)  # type: ignore[no-any-return]


def block_product(p: Pattern, values: Tensor, dense: Tensor) -> Tensor:
    """``matrix @ dense``, for a matrix of blocks."""
    return _recorded_product(p, values, dense, None, False)  # type: ignore[no-any-return]


class SparsefixSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, p: Pattern, values: Tensor, is_log: bool) -> Any:
        out = fused.softmax(p.pointers, p.indices, p.shape, values, is_log, p.facts)
        ctx.is_log = is_log
        _save(ctx, p, out)
        return out

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        (p, out), grad = _saved(ctx), _dense(grad)
        with backward_context():
            ones = out.new_ones(()).expand(p.shape[1], 1)
            totals = calls.spmm(p, grad if ctx.is_log else grad * out, ones)[:, 0]
            totals = calls.gather(totals, expand(p.pointers, p.count))
            return None, grad - out.exp() * totals if ctx.is_log else (grad - totals) * out, None


def softmax(p: Pattern, values: Tensor, is_log: bool) -> Any:
    """Over the entries of each row."""
    if is_tracked(values):
        return SparsefixSoftmax.apply(p, values, is_log)
    return fused.softmax(p.pointers, p.indices, p.shape, values, is_log, p.facts)


def _gradients(
    function: Callable[..., Tensor], operands: list[Any], needs: tuple[bool, ...], grad: Tensor
) -> list[Tensor | None]:
    """By calling `function` again. They can be differentiated in turn."""

    def among(some: Iterable[Tensor], others: Iterable[Any]) -> list[Any]:
        given = iter(some)
        return [next(given) if is_needed else x for x, is_needed in zip(others, needs, strict=True)]

    wanted, nests = list(itertools.compress(operands, needs)), torch.is_grad_enabled()
    if is_transforming():
        found = torch.func.vjp(lambda *some: function(*among(some, operands)), *wanted)[1](grad)
    else:
        with torch.enable_grad():
            wanted = [x.view_as(x) for x in wanted]  # two of them may be one tensor
            out = function(*among(wanted, operands))
        found = torch.autograd.grad(out, wanted, grad, create_graph=nests)
    return among(found, [None] * len(needs))


class SparsefixAttention(torch.autograd.Function):
    """It saves its operands alone, and finds the weights again."""

    @staticmethod
    def forward(ctx: Any, reference: Any, p: OwnedPattern, scale: float, *operands: Any) -> Any:
        ctx.reference, ctx.scale = reference, scale
        _save(ctx, p, *operands)
        return fused.attention(p.pointers, p.indices, p.shape, *operands, scale, p.facts)

    @staticmethod
    @hide_from_compiler
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 8
        (p, *operands), grad, needs = _saved(ctx), _dense(grad), ctx.needs_input_grad[3:]
        if torch.is_grad_enabled() or not fused.serves(grad):
            reference = functools.partial(ctx.reference, p, ctx.scale)
            return None, None, None, *_gradients(reference, operands, needs, grad)
        flipped, order = p.transposition()
        forward = p.pointers, p.indices, p.shape, *operands, ctx.scale, p.facts
        *heads, to_bias = fused.attention_backward(
            *forward, flipped.pointers, flipped.indices, order, grad, needs[0]
        )
        return None, None, None, to_bias if needs[0] else None, None, *heads


def attention(reference: Callable[..., Tensor], p: Pattern, scale: float, *operands: Any) -> Any:
    """As ``reference(p, scale, bias, kept, q, k, v)``, which gives the higher derivatives."""
    if any(x is not None and is_tracked(x) for x in operands):
        owned = p if isinstance(p, OwnedPattern) else OwnedPattern.copy_of(p)
        return SparsefixAttention.apply(reference, owned, scale, *operands)
    return fused.attention(p.pointers, p.indices, p.shape, *operands, scale, p.facts)
