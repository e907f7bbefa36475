"""The autograd rules of the CPU's softmax and attention kernels. Their gradients nest."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._primitives import calls, fused
from .._primitives.indexing import expand
from .._primitives.owned import OwnedPattern
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked, is_transforming
from .node import Rule, record
from .saving import save_with_pattern, saved_with_pattern


def _softmax(ctx: Any, values: Tensor, p: Pattern, is_log: bool) -> Any:
    out = fused.softmax(p.pointers, p.indices, p.shape, values, is_log, p.facts)
    ctx.is_log = is_log
    save_with_pattern(ctx, p, out)
    return out


def _softmax_gradient(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor]:
    p, out = saved_with_pattern(ctx, saved)
    ones = out.new_ones(()).expand(p.shape[1], 1)
    totals = calls.spmm(p, grad if ctx.is_log else grad * out, ones)[:, 0]
    totals = calls.gather(totals, expand(p.pointers, p.count))
    return (grad - out.exp() * totals if ctx.is_log else (grad - totals) * out,)


_SOFTMAX = Rule(_softmax, _softmax_gradient)


def softmax(p: Pattern, values: Tensor, is_log: bool) -> Any:
    """Return the softmax, or its logarithm, over the entries of each row."""
    if is_tracked(values):
        return record(_SOFTMAX, values, p, is_log)
    return fused.softmax(p.pointers, p.indices, p.shape, values, is_log, p.facts)


def _gradients(
    function: Callable[..., Tensor], operands: list[Any], needs: tuple[bool, ...], grad: Tensor
) -> list[Tensor | None]:
    """Return differentiable gradients of the needed operands, by calling `function` again."""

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


def _attention(ctx: Any, reference: Any, p: OwnedPattern, scale: float, *operands: Any) -> Any:
    """Attend, and save the operands alone. The backward pass forms the weights again."""
    ctx.reference, ctx.scale = reference, scale
    save_with_pattern(ctx, p, *operands)
    return fused.attention(p.pointers, p.indices, p.shape, *operands, scale, p.facts)


def _attention_gradients(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    (p, *operands), needs = saved_with_pattern(ctx, saved), ctx.needs_input_grad[3:-1]
    if torch.is_grad_enabled() or not fused.serves(grad):
        reference = functools.partial(ctx.reference, p, ctx.scale)
        return None, None, None, *_gradients(reference, operands, needs, grad)
    flipped, order = p.transposition()
    forward = p.pointers, p.indices, p.shape, *operands, ctx.scale, p.facts
    *heads, to_bias = fused.attention_backward(
        *forward, flipped.pointers, flipped.indices, order, grad, needs[0]
    )
    return None, None, None, to_bias if needs[0] else None, None, *heads


_ATTENTION = Rule(_attention, _attention_gradients, calls_autograd=True)


def attention(reference: Callable[..., Tensor], p: Pattern, scale: float, *operands: Any) -> Any:
    """Compute ``reference(p, scale, bias, kept, q, k, v)``, which gives higher derivatives."""
    if any(x is not None and is_tracked(x) for x in operands):
        owned = p if isinstance(p, OwnedPattern) else OwnedPattern.copy_of(p)
        return record(_ATTENTION, reference, owned, scale, *operands)
    return fused.attention(p.pointers, p.indices, p.shape, *operands, scale, p.facts)
