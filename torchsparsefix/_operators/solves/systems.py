"""Turn a solve with any layout and any batches into one system, and differentiate that.

With ``x = solve(A, b)``, the gradient of `b` is the solution of the adjoint system, for which the
factors are used again. That of `A` is minus its product with ``x.mH``, at the stored entries only.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ..._autograd.node import Rule, record
from ..._autograd.saving import save_with_pattern, saved_with_pattern
from ..._layouts.convert import convert
from ..._layouts.elements import broadcast, broadcast_shapes, elements
from ..._layouts.parts import CSC, CSR, Format, Parts, from_coordinates
from ..._primitives import calls
from ..._primitives.indexing import coordinates, ravel
from ..._primitives.pattern import Pattern
from ..._torch.state import is_tracked, without_autograd
from . import solvers
from .solvers import System


def solve(a: Parts, b: Tensor, system: System, receipt: Tensor | None = None) -> Tensor:
    """Solve for the columns of `b`. The batches of `a` and `b` broadcast.

    Calls that pass one `receipt` with one matrix share its factors.
    """
    receipt = solvers.new_receipt() if receipt is None else receipt
    is_recorded = is_tracked(a.values) or is_tracked(b)
    if solvers.has_block_solver(a, system) and not is_recorded:
        matrix = a.canonical()
    else:
        if a.dim() > 2:
            a = broadcast(a, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:]))
        matrix = _as_one_matrix(a)
    if a.dim() == b.dim() == 2:
        return _solved(matrix, b, system, receipt)
    if a.dim() == 2:  # the batches are more right sides
        b = b.movedim(-2, 0)
        x = _solved(matrix, b.flatten(1), system, receipt)
        return x.view(b.shape).movedim(0, -2).contiguous()
    b = b.expand(*a.shape[:-1], b.shape[-1])
    return _solved(matrix, b.flatten(0, -2), system, receipt).view(b.shape)


def _as_one_matrix(a: Parts) -> Parts:
    """Return a canonical CSR matrix that has the batches of `a` along its diagonal."""
    if a.is_matrix and a.layout in (CSR, CSC):
        return convert(a, a.format._replace(layout=CSR)).canonical()
    a = elements(a, 0)
    if a.dim() > 2:
        *batch, row, col = range(a.dim())
        lines = [ravel(a.pattern.indices, a.shape, [*batch, side]) for side in (row, col)]
        size = math.prod(a.shape[:-1])
        a = from_coordinates(torch.stack(lines), a.values, (size, size), a.order_facts)
    return convert(a, Format(CSR))


def _solved(a: Parts, b: Tensor, system: System, receipt: Tensor) -> Tensor:
    if is_tracked(a.values) or is_tracked(b):
        return record(_SOLVE, a.values, b, a.pattern, system, receipt)  # type: ignore[no-any-return]
    with without_autograd():  # which cannot take views of values that inference mode made
        return solvers.solve(a, b, system, receipt)


def _forward(
    ctx: Any, values: Tensor, b: Tensor, p: Pattern, system: System, receipt: Tensor
) -> Tensor:
    with without_autograd():
        x = solvers.solve(Parts(CSR, p.shape, p, values), b, system, receipt)
    ctx.system = system
    save_with_pattern(ctx, p, values, receipt, x if ctx.needs_input_grad[0] else None)
    return x


def _backward(ctx: Any, grad: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    p, values, receipt, x = saved_with_pattern(ctx, saved)
    a, system = Parts(CSR, p.shape, p, values).canonical(), ctx.system
    of_b = _solved(a, grad.conj(), system.transposed(), receipt).conj().resolve_conj()
    if x is None:
        return None, of_b
    sides = (x.conj(), -of_b) if system.is_transposed else (-of_b, x.conj())
    of_values = calls.sddmm(p, *sides)
    if system.upper is not None:
        rows, cols = coordinates(p.pointers, p.indices)
        distance = cols - rows if system.upper else rows - cols
        of_values = of_values.masked_fill(distance < int(system.has_unit_diagonal), 0)
    return of_values, of_b


_SOLVE = Rule(_forward, _backward)
