"""The products of ``kernels.py`` with gradients, which are such products too, to any order."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._autograd.node import Rule, record
from .._autograd.saving import save_with_pattern, saved_with_pattern
from .._layouts.parts import HALVES
from .._primitives.pattern import Pattern
from .._torch.state import is_tracked
from . import kernels

Gradients = tuple[Tensor | None, Tensor | None]


def apply(rule: Rule, *args: Any) -> Tensor:
    """Run a rule, with a node only if a gradient is wanted. Without one, its `ctx` is None."""
    is_wanted = any(isinstance(x, Tensor) and is_tracked(x) for x in args)
    return record(rule, *args) if is_wanted else rule.forward(None, *args)  # type: ignore[no-any-return]


def _save_factors(ctx: Any, p: Pattern, a: Tensor, b: Tensor, winners: Sequence[Tensor]) -> None:
    """Save each factor only if the other's gradient is wanted."""
    wants_a, wants_b = ctx.needs_input_grad[:2]
    save_with_pattern(ctx, p, a if wants_b else None, b if wants_a else None, *winners)


def _product(
    ctx: Any, values: Tensor, dense: Tensor, p: Pattern, transpose: bool, winners: Sequence[Tensor]
) -> Tensor:
    if ctx:
        ctx.transpose, ctx.heads = transpose, values.shape[1]
        _save_factors(ctx, p, values, dense, winners)
    return kernels.spmm(p, values, dense, transpose, winners)


def _product_gradients(ctx: Any, grad: Tensor, *saved: Any) -> Gradients:
    p, values, dense, *winners = saved_with_pattern(ctx, saved)
    to_values = to_dense = None
    if dense is not None:
        x, y = (dense.conj(), grad) if ctx.transpose else (grad, dense.conj())
        to_values = apply(_DOTS, x, y, p, ctx.heads, winners)
    if values is not None:
        to_dense = apply(_PRODUCT, values.conj(), grad, p, not ctx.transpose, winners)
    return to_values, to_dense


def _dots(
    ctx: Any, x: Tensor, y: Tensor, p: Pattern, heads: int, winners: Sequence[Tensor]
) -> Tensor:
    if ctx:
        _save_factors(ctx, p, x, y, winners)
    return kernels.sddmm(p, x, y, heads, winners)


def _dots_gradients(ctx: Any, grad: Tensor, *saved: Any) -> Gradients:
    p, x, y, *winners = saved_with_pattern(ctx, saved)
    return (
        None if y is None else apply(_PRODUCT, grad, y.conj(), p, False, winners),
        None if x is None else apply(_PRODUCT, grad, x.conj(), p, True, winners),
    )


def _extreme(
    ctx: Any, values: Tensor, dense: Tensor, p: Pattern, initial: Tensor, minimum: bool
) -> Tensor:
    best, ties = kernels.extreme(p, values, dense, initial, minimum)
    if ctx:
        save_with_pattern(ctx, p, values, dense, best, ties)
    return best


def _extreme_gradients(ctx: Any, grad: Tensor, *saved: Any) -> Gradients:
    p, values, dense, best, ties = saved_with_pattern(ctx, saved)
    share, winners = grad / ties, [x.detach() for x in (values, dense, best)]
    wants_values, wants_dense = ctx.needs_input_grad[:2]
    return (
        apply(_DOTS, share, dense, p, values.shape[1], winners) if wants_values else None,
        apply(_PRODUCT, values, share, p, True, winners) if wants_dense else None,
    )


_PRODUCT = Rule(_product, _product_gradients)
_DOTS = Rule(_dots, _dots_gradients)
_EXTREME = Rule(_extreme, _extreme_gradients)


def _widened(*operands: Tensor) -> list[Tensor]:
    return [x.float() if x.dtype in HALVES else x.resolve_neg() for x in operands]


def spmm(p: Pattern, values: Tensor, dense: Tensor, *, transpose: bool = False) -> Tensor:
    """Multiply a matrix with (entries, heads) values by a (columns, heads * span) dense one.

    The operands share a dtype. Repeats count separately, and the entries may be in any order.
    """
    return apply(_PRODUCT, *_widened(values, dense), p, transpose, ()).to(dense.dtype)


def sddmm(p: Pattern, x: Tensor, y: Tensor, heads: int) -> Tensor:
    """Return the (entries, heads) dot products of the heads of ``x[i]`` and ``y[j]``."""
    return apply(_DOTS, *_widened(x, y), p, heads, ()).to(x.dtype)


def extreme(
    p: Pattern, values: Tensor, dense: Tensor, initial: Tensor | None = None, *, minimum: bool
) -> Tensor:
    """Do as `spmm` with a maximum or minimum for the sum, with `scatter_reduce`'s gradient.

    Equal terms share the gradient. An empty row gives `initial`, or 0, which gets no gradient.
    """
    if initial is None:
        initial = torch.zeros(p.shape[0], dense.shape[1], dtype=dense.dtype, device=dense.device)
    *operands, start = _widened(values, dense, initial.detach())
    return apply(_EXTREME, *operands, p, start, minimum).to(dense.dtype)
