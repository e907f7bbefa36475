"""The rules of `spread` and `total` on the row kernels. Each is the adjoint of the other."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._primitives import calls, rows
from .._primitives.indexing import coordinates
from .._primitives.pattern import Pattern
from .node import Rule, record
from .saving import save_with_pattern, saved_with_pattern

Step = Callable[[Pattern, Tensor, int], Tensor]


def _lines(p: Pattern, axis: int) -> Tensor:
    calls.validate(p)
    return coordinates(p.pointers, p.indices)[axis]


def _spread(p: Pattern, vector: Tensor, axis: int) -> Tensor:
    """Spread by the kernel, unless a tracer or a transform runs the backward pass."""
    return rows.spread(p, vector, axis) if rows.serves(p) else calls.gather(vector, _lines(p, axis))


def _total(p: Pattern, values: Tensor, axis: int) -> Tensor:
    if rows.serves(p) and values.dtype in (torch.float32, torch.float64):
        return rows.total(p, values, axis)
    return calls.to_dense(Pattern(None, _lines(p, axis)[None], (p.shape[axis],)), values)


def _recorded(step: Step, adjoint: Step) -> Callable[..., Any]:
    def forward(ctx: Any, operand: Tensor, p: Pattern, axis: int) -> Tensor:
        save_with_pattern(ctx, p)
        ctx.axis = axis
        return step(p, operand, axis)

    def backward(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor]:
        return (adjoint(saved_with_pattern(ctx, saved)[0], grad, ctx.axis),)

    rule = Rule(forward, backward)
    return lambda *args: record(rule, *args)


def register() -> None:
    """Make `spread` and `total` differentiable."""
    rows.RECORDED["spread"] = _recorded(rows.spread, _total)
    rows.RECORDED["total"] = _recorded(rows.total, _spread)
